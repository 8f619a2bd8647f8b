"""What a new plugin starts from: a checkpoint's config and tensor names, or else Llama's shape."""

import contextlib
import re
from collections.abc import Mapping
from typing import Self

import attrs

from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.kinds import locate
from modelbay.errors import CheckpointError
from modelbay.json_types import Json
from modelbay.testing import reference
from modelbay.testing.examples import PUBLISHED, TENSORS
from modelbay.testing.scaffold.keys import ConfigKeys
from modelbay.testing.scaffold.kinds import LayerKinds
from modelbay.testing.scaffold.layout import TensorLayout
from modelbay.testing.seeded import Shapes

_PLAIN_CONFIG = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
}
_PLAIN_PARTS = [
    *("model.embed_tokens", "model.norm", "lm_head"),
    *(f"model.layers.{{}}.{name}_layernorm" for name in ("input", "post_attention")),
    *(f"model.layers.{{}}.self_attn.{name}_proj" for name in "qkvo"),
    *(f"model.layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down")),
]


@attrs.frozen
class CheckpointSurvey:
    model_type: str
    keys: ConfigKeys
    layout: TensorLayout
    example: dict[str, Mapping[str, Json]]
    """The example's JSON files, by name."""
    notes: list[str]
    config: Mapping[str, Json] = attrs.field(factory=dict)
    shapes: Shapes = attrs.field(factory=dict)
    """The checkpoint's config and tensors, if there is one."""

    @classmethod
    def plain(cls, model_type: str) -> Self:
        """The survey of a plain Llama-like decoder, for when no checkpoint is given."""
        keys = ConfigKeys({"model_type": model_type} | _PLAIN_CONFIG)
        config = keys.shrunk(LayerKinds({}, 2))
        example = {"config.json": config, reference.OVERRIDES: {"model_type": "llama"}}
        note = (
            "The model is a plain rotary decoder, and its example is compared with one: delete "
            f"{reference.OVERRIDES} from the example once yours differs."
        )
        return cls(model_type, keys, _plain_layout(), dict(example), [note])

    @classmethod
    def of(cls, model: str) -> Self:
        """Survey a checkpoint, given as a folder or a hub id."""
        path, remote = locate(model)
        folder = Folder(path)
        if not folder.has_file("config.json"):
            raise CheckpointError(
                f"{model} has no config.json. Give a checkpoint in transformers' format."
            )
        settings = folder.settings("config.json")
        if not re.fullmatch(r"\w[\w.-]*", model_type := settings.text("model_type"), re.ASCII):
            raise settings.error("model_type", "it must be made of letters, digits, _ . and -")
        keys, notes = ConfigKeys(settings.values), []
        if missing := keys.missing():
            notes.append(f"config.py reads {', '.join(missing)}, which this config.json lacks.")
        if not (shapes := _tensor_shapes(folder, remote.name.repository if remote else None)):
            notes.append("No tensor names were to be had, so the commonest ones are assumed.")
        layers, types = settings.size(keys.name["layers"], 2), reference.layer_types(folder)
        layout = TensorLayout(shapes, keys.size("hidden_size")) if shapes else _plain_layout(layers)
        seen = [(layout.names_in_block(n), "".join(types[n : n + 1])) for n in range(layers)]
        kinds = LayerKinds(settings.values, layers, seen)
        tiny = keys.shrunk(kinds)
        # Record every integer, so that the file stays right if the author shrinks more sizes.
        real = {
            key: value
            for key, value in settings.values.items()
            if key in tiny and (tiny[key] != value or type(value) is int)
        }
        real = {"_name_or_path": str(remote.name) if remote else path.resolve().name} | real
        example: dict[str, Mapping[str, Json]] = {"config.json": tiny, PUBLISHED: real}
        if any(re.search(r"query_key_value|wqkv", name) for name in shapes):
            notes.append("If the fused queries, keys and values go head by head, add a Regroup.")
        if not reference.knows(folder):
            notes.append(
                "transformers does not know this type. `plugin check` passes only once "
                "examples/reference.py holds a forward pass, written from the publisher's code."
            )
            if shapes:
                sizes = dict(zip(_sizes(keys), _sizes(ConfigKeys(tiny)), strict=True))
                example[TENSORS] = _shrunk_shapes(shapes, layout.blocks, kinds.kept, sizes)
                notes.append(
                    f"In the example's {TENSORS}, a size that the config does not explain is only "
                    "a guess. Hold each shape against the example's config."
                )
        return cls(model_type, keys, layout, example, notes, settings.values, shapes)


def _plain_layout(layers: int = 1) -> TensorLayout:
    names = (part.format(n) for part in _PLAIN_PARTS for n in range(layers))
    return TensorLayout({f"{name}.weight": (1, 1) for name in names}, hidden_size=1)


def _tensor_shapes(folder: Folder, hub_id: str | None) -> Shapes:
    """From the weights if they are here, from their headers on the hub, or from transformers."""
    if shapes := folder.tensor_shapes():
        return shapes
    if hub_id is not None:
        import huggingface_hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        with contextlib.suppress(Exception):  # Whatever the cause, there is another way below.
            files = huggingface_hub.get_safetensors_metadata(hub_id).files_metadata.values()
            return {name: tuple(t.shape) for file in files for name, t in file.tensors.items()}
    return {} if reference.obstacle(folder) else reference.tensor_shapes(folder)


def _shrunk_shapes(
    shapes: Shapes, blocks: str, kept: list[int], sizes: Mapping[int, int]
) -> dict[str, list[int]]:
    """The example's tensor shapes, with only the `kept` blocks.

    `sizes` maps each size that the config explains to the example's. Others are capped at 64.
    """
    tiny = {}
    for name, shape in shapes.items():
        if found := re.fullmatch(rf"{re.escape(blocks)}\.(\d+)\.(.*)", name):
            if int(found[1]) not in kept:
                continue
            in_all = all(shapes.get(f"{blocks}.{n}.{found[2]}") == shape for n in kept)
            name = f"{blocks}.{'{n}' if in_all else kept.index(int(found[1]))}.{found[2]}"
        tiny[name] = [sizes.get(size, min(size, 64)) for size in shape]
    return tiny


def _sizes(keys: ConfigKeys) -> list[int]:
    """The dimensions that tensors may have. If two are equal, the later is the likelier meaning."""
    hidden, heads = keys.size("hidden_size", 64), keys.size("heads", 4)
    head, inner = keys.size("head_dim", hidden // heads), keys.size("intermediate_size", 4 * hidden)
    q, kv = heads * head, keys.size("kv_heads", heads) * head
    context, vocabulary = keys.size("context_length"), keys.size("vocab_size")
    return [context, head, 2 * inner, q + 2 * kv, kv, q, inner, vocabulary, hidden]
