"""An engine's options: `EngineOptions` as a user gives them, and `Options` once checked."""

import os
from collections.abc import Collection, Mapping
from typing import Literal, Self, TypedDict, get_args

import attrs

from modelbay.cluster.local import split_address
from modelbay.fields import Fields
from modelbay.registry.discovery import head_names

Mode = Literal["interactive", "local", "server"]
PictureSource = Literal["file", "url", "public_url"]
KvCacheDtype = Literal["auto", "int8", "float16", "float32"]
PrefixCacheMode = Literal["radix", "disable"]
_Path = str | os.PathLike[str]

MODES: dict[str, int] = {"interactive": 1, "local": 4, "server": 128}
"""How many sequences each mode runs at once."""
SPECULATIVE_MODES = ("disable", "small_draft", "prompt_lookup")
"""The built-in modes. Plugins add one for each kind of draft head."""
MAX_ADAPTERS = 256
_USUAL_SINK = 4


class EngineOptions(TypedDict, total=False):
    """The keywords of `Engine` and `AsyncEngine`. `None` leaves one at its default."""

    quantization: str | None
    """Such as `q4`, `q8` or `q4f16_1`. Default: as stored, or by size."""
    dataset: _Path | None
    """Your own text for a calibrated quantization."""
    device: str | None
    """`auto`, `cpu` or `cuda[:N]`."""
    threads: int | None
    """Default: every core."""
    plugin: str | None
    """Which plugin, if several claim the model's type."""
    revision: str | None
    """For a model on the hub: a branch, a tag or a commit."""
    original_config: _Path | None
    """For a folder of MLC-LLM's: the hub id, folder or config.json that it was made from."""
    model_lib: _Path | None
    """A library from `modelbay compile`."""
    conv_template: str | None
    """Another chat format: a name such as `chatml`, or a Jinja file."""
    lora_modules: Mapping[str, _Path] | None
    """LoRA adapters that a request's `model` may name, each a folder or a hub id."""
    mode: Mode | None
    """Sequences at once: `interactive` 1, `local` 4, `server` (the default) 128."""
    max_num_sequence: int | None
    """The same, as a number."""
    context_window_size: int | None
    """The longest prompt plus reply. Default: the model's."""
    max_total_seq_length: int | None
    """Tokens in the KV cache."""
    kv_cache_dtype: KvCacheDtype | None
    """Default: `int8` on a CPU with integer weights, and else floats."""
    gpu_memory_utilization: float | None
    """The share of the memory left by the weights that the KV cache may take, on a CPU too."""
    prefill_chunk_size: int | None
    """Prompt tokens in one step."""
    prefix_cache_mode: PrefixCacheMode | None
    attention_sink_size: int | None
    """Makes the context a window that never fills, and keeps this many first tokens in it."""
    sliding_window_size: int | None
    """MLC's spelling of a context with sinks."""
    speculative_mode: str | None
    """`disable`, `prompt_lookup`, `small_draft`, or a draft head's, such as `eagle` or `mtp`."""
    draft_model: _Path | None
    """A smaller model with the same tokenizer, or a draft head."""
    draft_model_lib: _Path | None
    spec_draft_length: int | None
    """How many tokens are guessed for one step. Default: as many as measure faster."""
    spec_tree_width: int | None
    """How many branches the guesses have. Default: as many as measure faster."""
    picture_sources: Collection[PictureSource] | None
    """Where a picture may come from, besides its own bytes."""
    random_weights: bool | None
    """For measuring: only config.json is needed."""
    pipeline_parallel_stages: int | None
    """Workers that each hold a range of blocks."""
    tensor_parallel_shards: int | None
    """Workers that split every block."""
    ray_address: str | None
    """A Ray cluster for the workers. Default: a local one."""
    ray_engines: int | None
    """How many engines like this one share the cluster. Each leaves the others their cores."""


@attrs.frozen(kw_only=True)
class Options:
    """`EngineOptions`, checked and with the defaults filled in."""

    quantization: str | None
    device: str
    threads: int | None
    plugin: str | None
    revision: str | None
    original_config: str | None
    model_lib: str | None
    conv_template: str | None
    lora_modules: Mapping[str, str]
    mode: str
    max_num_sequence: int
    context_window_size: int | None
    max_total_seq_length: int | None
    kv_cache_dtype: str
    prefill_chunk_size: int
    prefix_cache_mode: str
    picture_sources: Collection[str]
    gpu_memory_utilization: float
    attention_sink_size: int | None
    speculative_mode: str
    draft_model: str | None
    draft_model_lib: str | None
    spec_draft_length: int
    """The draft tokens for one step; only an upper limit if `adapts_draft`."""
    adapts_draft: bool
    spec_tree_width: int | None
    dataset: str | None
    random_weights: bool
    pipeline_parallel_stages: int
    tensor_parallel_shards: int
    ray_address: str | None
    ray_engines: int

    @property
    def uses_ray(self) -> bool:
        workers = self.pipeline_parallel_stages * self.tensor_parallel_shards
        return workers > 1 or self.ray_address is not None

    @classmethod
    def read(cls, values: Mapping[str, object]) -> Self:
        fields = Fields(values)
        mode = fields.choice("mode", get_args(Mode), "server")
        sources = fields.get("picture_sources", ("public_url",))
        if not isinstance(sources, list | tuple | set) or any(
            source not in get_args(PictureSource) for source in sources
        ):
            raise fields.error(
                "picture_sources", f"must be a list out of {get_args(PictureSource)}"
            )
        # MLC writes -1 for "unused". Its sliding window is our context with attention sinks.
        window = max(fields.integer("sliding_window_size", 0, -1), 0) or None
        sink = fields.integer("attention_sink_size", -1, -1)
        if window and "context_window_size" in fields:
            raise fields.error("sliding_window_size", "replaces context_window_size; give one")
        speculation, draft = _read_speculation(fields)
        cache = fields.choice("kv_cache_dtype", get_args(KvCacheDtype), "auto")
        if cache != "auto" and "model_lib" in fields:
            raise fields.error("kv_cache_dtype", "is fixed in model_lib; give it to `compile`")
        if (address := fields.text("ray_address")) not in (None, "auto"):
            split_address(address)
        longest_draft = 12 if speculation == "prompt_lookup" else 6
        options = cls(
            quantization=fields.text("quantization"),
            device=fields.text("device", "auto"),
            threads=fields.integer("threads", None, 1, 256),
            plugin=fields.text("plugin"),
            revision=fields.text("revision"),
            original_config=fields.path("original_config"),
            model_lib=fields.path("model_lib"),
            conv_template=fields.text("conv_template"),
            lora_modules=_read_adapters(fields),
            mode=mode,
            max_num_sequence=fields.integer("max_num_sequence", MODES[mode], 1, 4096),
            context_window_size=fields.integer("context_window_size", window, 2),
            max_total_seq_length=fields.integer("max_total_seq_length", None, 2),
            kv_cache_dtype=cache,
            prefill_chunk_size=fields.integer("prefill_chunk_size", 512, 1, 65536),
            prefix_cache_mode=fields.choice(
                "prefix_cache_mode", get_args(PrefixCacheMode), "radix"
            ),
            picture_sources=sources,
            gpu_memory_utilization=fields.number("gpu_memory_utilization", 0.6, 0.001, 1),
            attention_sink_size=sink if sink >= 0 else window and _USUAL_SINK,
            speculative_mode=speculation,
            draft_model=draft,
            draft_model_lib=fields.path("draft_model_lib"),
            dataset=fields.path("dataset"),
            random_weights=fields.flag("random_weights"),
            spec_draft_length=fields.integer("spec_draft_length", longest_draft, 1, 32),
            adapts_draft="spec_draft_length" not in fields,
            spec_tree_width=fields.integer("spec_tree_width", None, 1, 8),
            pipeline_parallel_stages=fields.integer("pipeline_parallel_stages", 1, 1, 256),
            tensor_parallel_shards=fields.integer("tensor_parallel_shards", 1, 1, 256),
            ray_address=address,
            ray_engines=fields.integer("ray_engines", 1, 1, 4096),
        )
        fields.finish()
        return options


def needs_draft_model(speculative_mode: object) -> bool:
    """Whether the mode needs `draft_model`. A head in the model's own checkpoint does not."""
    if speculative_mode in SPECULATIVE_MODES:
        return speculative_mode == "small_draft"
    return isinstance(speculative_mode, str) and speculative_mode in head_names()


def _read_speculation(fields: Fields) -> tuple[str, str | None]:
    """The mode, and the draft model."""
    mode, draft = fields.text("speculative_mode", "disable"), fields.path("draft_model")
    if mode not in SPECULATIVE_MODES:
        heads = sorted({name.partition(".")[0] for name in head_names()})
        fields.choice("speculative_mode", [*SPECULATIVE_MODES, *heads], "disable")
    if draft is None and needs_draft_model(mode):
        raise fields.error("draft_model", f"goes together with speculative_mode {mode}")
    if draft is not None and mode in ("disable", "prompt_lookup"):
        raise fields.error(
            "draft_model", "goes together with speculative_mode small_draft, or a head's"
        )
    if "draft_model_lib" in fields and mode != "small_draft":
        raise fields.error("draft_model_lib", "goes together with speculative_mode small_draft")
    return mode, draft


def _read_adapters(fields: Fields) -> dict[str, str]:
    given = fields.get("lora_modules", {})
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str)
        and name.strip()
        and name.isprintable()
        and isinstance(place, str | os.PathLike)
        for name, place in given.items()
    ):
        raise fields.error("lora_modules", "must map printable names to folders or hub ids")
    if len(given) > MAX_ADAPTERS:
        raise fields.error("lora_modules", f"may hold up to {MAX_ADAPTERS} adapters")
    if given and "model_lib" in fields:
        raise fields.error("model_lib", "was compiled without lora_modules; leave it out")
    return {name: os.fspath(place) for name, place in given.items()}
