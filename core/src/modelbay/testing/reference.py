"""Runs a checkpoint in transformers, in float32, as the reference for our results.

A checkpoint's own Python code is never run.
"""

import contextlib
import copy
import functools
import hashlib
import importlib.util
import inspect
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError, ModelbayError, describe
from modelbay.json_types import JsonObject
from modelbay.plugin import Settings, is_cross_encoder
from modelbay.registry.discovery import transformers_types

if TYPE_CHECKING:
    from types import ModuleType

    from PIL.Image import Image
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

OVERRIDES = "transformers.json"
"""Keys that transformers is given in place of those in `config.json`."""
NEEDS_TORCH = "torch is not installed (in a clone of the repository: pip install './core[torch]')."


def versions() -> list[str]:
    names = ("transformers", "torch")
    return [metadata.version(name) for name in names if importlib.util.find_spec(name)]


def knows(folder: Folder) -> bool:
    return _settings(folder).get("model_type") in transformers_types()


def obstacle(folder: Folder) -> str | None:
    """Why transformers cannot run this checkpoint, if it cannot."""
    if not knows(folder):
        return f"transformers does not know the model type {_settings(folder).get('model_type')!r}."
    return None if importlib.util.find_spec("torch") else NEEDS_TORCH


def tensor_shapes(folder: Folder) -> dict[str, tuple[int, ...]]:
    """The shapes of a config's tensors, under the names that published checkpoints use.

    No weights are allocated, so the model may be of any size.
    """
    with _transformers("build") as transformers:
        import torch
        from transformers.core_model_loading import revert_weight_conversion

        config = _config(transformers, folder)
        with torch.device("meta"):
            model = _auto_class(transformers, config).from_config(config, trust_remote_code=False)
        tied = model.all_tied_weights_keys
        own = {name: value for name, value in model.state_dict().items() if name not in tied}
        # As when it saves, this undoes its renaming and fusing of tensors.
        return {name: tuple(v.shape) for name, v in revert_weight_conversion(model, own).items()}


def layer_types(folder: Folder) -> list[str]:
    """The `layer_types` of transformers' config, stated or by default. Empty if it has none."""
    if not knows(folder):
        return []
    with contextlib.suppress(CheckpointError), _transformers("read") as transformers:
        return list(getattr(_config(transformers, folder), "layer_types", None) or ())
    return []


def load_tokenizer(
    folder: Folder, texts: Sequence[str]
) -> tuple["PreTrainedTokenizerBase", list[list[int]]]:
    """The checkpoint's tokenizer in transformers, and the ids that it gives each text."""
    with _transformers("read the tokenizer of") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder.path, trust_remote_code=False)
        return tokenizer, [tokenizer.encode(text) for text in texts]


@attrs.frozen(eq=False)
class Activation:
    """One module's input and output as [tokens, width], or `None` where it has no such shape."""

    name: str
    input: np.ndarray | None
    output: np.ndarray | None

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(0 if each is None else each.size for each in (self.input, self.output))


class Reference:
    """A checkpoint's model in transformers, loaded when it is first needed."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    @functools.cached_property
    def _model(self) -> "PreTrainedModel":
        with _transformers("load") as transformers:
            config = _config(transformers, self._folder)
            model, report = _auto_class(transformers, config).from_pretrained(
                self._folder.path,
                config=config,
                dtype="float32",
                attn_implementation="eager",  # The other implementations skip the soft cap.
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):
            raise CheckpointError(
                f"transformers finds no {', '.join(missing[:3])} in the checkpoint, and would run "
                "with random values there. Check that config.json belongs to these weights."
            )
        return model.eval().requires_grad_(False)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        return _run(self._model, ids, "logits")

    def states(self, ids: Sequence[int]) -> np.ndarray:
        return _run(self._model.base_model, ids, "last_hidden_state")

    def scores(self, ids: Sequence[int]) -> np.ndarray:
        """A cross-encoder's score as [1, 1], with the two halves of `ids` as the pair of texts."""
        types = [int(place >= len(ids) // 2) for place in range(len(ids))]
        typed = getattr(self._model.config, "type_vocab_size", 0) > 1
        others = {"token_type_ids": types} if typed else {}
        return _run(self._model, ids, "logits", **others)[None]

    def picture_embeddings(self, image: "Image") -> np.ndarray:
        model = self._model
        with _transformers("embed a picture with"):
            features = model.get_image_features(**self._pixels([image]))
            rows = getattr(features, "pooler_output", features)[0]
            return rows.reshape(-1, rows.shape[-1]).numpy()

    def logits_with_pictures(self, ids: Sequence[int], images: Sequence["Image"]) -> np.ndarray:
        """The logits of a prompt in which negative `ids` stand for the pictures' tokens."""
        model, marks = self._model, [int(token < 0) for token in ids]
        with _transformers("run a prompt with pictures through"):
            ids = [model.config.image_token_id if token < 0 else token for token in ids]
            taken = inspect.signature(model.forward).parameters
            types = {
                name: marks for name in ("token_type_ids", "mm_token_type_ids") if name in taken
            }
            return _run(model, ids, "logits", **types, **self._pixels(images))

    def _pixels(self, images: Sequence["Image"]) -> dict[str, object]:
        """The image processor's outputs for one prompt, without those that only count tokens."""
        with _transformers("prepare a picture with") as transformers:
            processor = transformers.AutoImageProcessor.from_pretrained(
                self._folder.path, trust_remote_code=False, backend="pil"
            )
            made = processor(images=[list(images)], return_tensors="pt")
        return {name: value for name, value in made.items() if not name.startswith("num_")}

    def block_names(self, count: int) -> list[str]:
        """The names of the decoder's blocks. Empty if no list in the model has `count` modules."""
        for name, module in self._model.named_modules():
            is_list = type(module).__name__ == "ModuleList" and len(module) == count
            if is_list and not re.search("vision|visual|experts", name):
                return [f"{name}.{number}" for number in range(count)]
        return []

    def activations(
        self, ids: Sequence[int], names: Sequence[str], inside: bool = False
    ) -> list[Activation]:
        """Record each call of the named modules, and with `inside` of their submodules too."""
        seen: list[Activation] = []

        def record(
            name: str, _: object, args: Sequence[object], kwargs: dict[str, object], output: object
        ) -> None:
            given = [*args, *kwargs.values()]
            seen.append(Activation(name, _rows(given, len(ids)), _rows(output, len(ids))))

        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if name in names or (inside and name.startswith(tuple(f"{n}." for n in names))):
                    hook = functools.partial(record, name)
                    hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            self.states(ids)
        return seen

    def intermediates(
        self, ids: Sequence[int], name: str, sizes: Collection[int]
    ) -> list[np.ndarray]:
        """The results of torch's functions inside a module, where their size is one of `sizes`.

        Hooks on modules miss these: a convolution, a scan or a router is often no module of its
        own.
        """
        from torch.overrides import TorchFunctionMode

        seen: dict[bytes, np.ndarray] = {}
        within: list[bool] = []

        class Recorder(TorchFunctionMode):
            def __torch_function__(
                self, function: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                result = function(*args, **kwargs or {})
                for each in result if isinstance(result, tuple) else [result]:
                    wanted = within and hasattr(each, "numel") and each.numel() in sizes
                    if wanted and (rows := _rows(each, len(ids))) is not None:
                        seen[hashlib.sha256(rows.data).digest()] = rows
                return result

        module = self._model.get_submodule(name)
        with (
            module.register_forward_pre_hook(lambda *_: within.append(True)),
            module.register_forward_hook(lambda *_: within.clear()),
            Recorder(),
        ):
            self.states(ids)
        return list(seen.values())


def _run(model: "PreTrainedModel", ids: Sequence[int], field: str, **others: object) -> np.ndarray:
    """Run one sequence, and return a `field` of the output. Lists in `others` are per token."""
    with _transformers("run"):
        import torch

        given = {"input_ids": list(ids), **others}
        tensors = {k: torch.tensor([x]) if isinstance(x, list) else x for k, x in given.items()}
        return getattr(model(**tensors, use_cache=False), field)[0].numpy()


def _rows(value: Any, tokens: int) -> np.ndarray | None:
    """A module's argument or result as [tokens, width], or `None` if it has no such shape."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if not hasattr(value, "numpy") or not value.is_floating_point():
        return None
    # The tokens may share their axis with the heads.
    axes = sorted((size, axis) for axis, size in enumerate(value.shape) if size % tokens == 0)
    if not axes or not value.numel():
        return None
    return value.movedim(axes[0][1], 0).reshape(tokens, -1).numpy().copy()


def _settings(folder: Folder) -> JsonObject:
    values = {**folder.settings("config.json").values, **folder.settings(OVERRIDES).values}
    return copy.deepcopy({key: value for key, value in values.items() if key != "auto_map"})


def _config(transformers: "ModuleType", folder: Folder) -> "PreTrainedConfig":
    settings = _settings(folder)
    return transformers.CONFIG_MAPPING[settings.pop("model_type")].from_dict(settings)


def _auto_class(transformers: "ModuleType", config: "PreTrainedConfig") -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:  # An encoder.
        scores = is_cross_encoder(Settings(config.to_dict()))
        return transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModel


@contextlib.contextmanager
def _transformers(verb: str) -> Iterator["ModuleType"]:
    """Yield the transformers module, silenced. A failure in the block is reported as "transformers
    cannot `verb` this model"."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    except ModelbayError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or describe(error)
        raise CheckpointError(
            f"transformers cannot {verb} this model ({type(error).__name__}: {cause}). If it "
            f"needs other settings than config.json has, put them in {OVERRIDES} beside that file."
        ) from error
