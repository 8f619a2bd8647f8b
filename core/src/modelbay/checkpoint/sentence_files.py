"""Reads sentence-transformers' files, which say how hidden states become an embedding."""

import json
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from modelbay.checkpoint.folder import DENSE_FOLDERS, WEIGHT_FILES, Folder
from modelbay.checkpoint.pickled import open_pickled
from modelbay.checkpoint.tensors import open_safetensors
from modelbay.errors import CheckpointError, describe
from modelbay.plugin import Settings

_MODULES, _POOLING = "modules.json", "1_Pooling"
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""Pooling modes by the suffix of their flag in older files, in the order of concatenation."""
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
}


@attrs.frozen(eq=False)
class Dense:
    name: str
    weight: np.ndarray
    bias: np.ndarray | float
    activation: Callable[[np.ndarray], np.ndarray]

    def __call__(self, vector: np.ndarray) -> np.ndarray:
        return self.activation(self.weight @ vector + self.bias)


def normalize(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-30)


@attrs.frozen(kw_only=True, eq=False)
class EmbeddingRecipe:
    """How to embed a text: its prompt, the pooling, and the layers after that."""

    poolings: Sequence[str]
    """The pooling modes, whose results are concatenated."""
    pools_prompt: bool
    """Whether the prompt's tokens take part in the pooling."""
    layers: Sequence[Callable[[np.ndarray], np.ndarray]]
    """The Dense and Normalize layers after the pooling."""
    prompts: Mapping[str, str]
    """Texts to put before the input, by name."""
    default_prompt: str
    longest: int | None
    """The maximum length of an input, in tokens."""
    lower_case: bool

    def dimensions(self, width: int) -> int:
        """The size of an embedding, for hidden states of this width."""
        size = width * len(self.poolings)
        for layer in (each for each in self.layers if isinstance(each, Dense)):
            if layer.weight.shape[1] != size:
                raise CheckpointError(
                    f"{layer.name} takes {layer.weight.shape[1]} numbers, but gets {size}. Restore "
                    "the publisher's files."
                )
            size = len(layer.weight)
        return size


def read_recipe(folder: Folder, *, is_encoder: bool) -> EmbeddingRecipe:
    """Without pooling settings, an encoder gets mean pooling and a decoder last-token pooling."""
    modules, pooling = _modules(folder), folder.settings(f"{_POOLING}/config.json")
    if modules and not pooling.values and (_POOLING, "Pooling") in modules:
        folder.read_bytes(f"{_POOLING}/config.json")  # Raises if it is missing.
    text, own = (
        folder.settings(f"{n}.json")
        for n in ("sentence_bert_config", "config_sentence_transformers")
    )
    listed = own.section("prompts")
    prompts = {name: listed.text(name, "") for name in listed.values}
    default = own.choice("default_prompt_name", prompts) if "default_prompt_name" in own else None
    longest = text.optional_size("max_seq_length")
    if longest is None and (modules or is_encoder):  # Newer releases keep it with the tokenizer.
        longest = int(folder.settings("tokenizer_config.json").number("model_max_length", 0))
    return EmbeddingRecipe(
        poolings=_poolings(pooling, "mean" if is_encoder or pooling.values else "lasttoken"),
        pools_prompt=pooling.flag("include_prompt", True),
        layers=[
            _dense(folder, path) if kind == "Dense" else normalize for path, kind in modules[2:]
        ],
        prompts=prompts,
        default_prompt="" if default is None else prompts[default],
        longest=longest if longest and longest > 0 else None,
        lower_case=text.flag("do_lower_case", False),
    )


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """The folder and the type of each module in modules.json."""
    if not folder.has_file(_MODULES):
        return []
    try:
        listed = json.loads(folder.read_text(_MODULES))
        modules = [(each.get("path", ""), each["type"].rpartition(".")[2]) for each in listed]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{_MODULES} is not a list of modules with a type each ({describe(error)}). "
            "Download it again."
        ) from error
    for number, (path, kind) in enumerate(modules):
        kinds = ("Transformer", "Pooling")[number : number + 1] or ("Dense", "Normalize")
        places = {"Pooling": (_POOLING,), "Dense": DENSE_FOLDERS}.get(kind, (path,))
        if kind not in kinds or path not in places:
            raise CheckpointError(
                f"{_MODULES} has a {kind:.80} in {path!r:.80}, which is not supported. Choose a "
                f"model that has a Transformer, {_POOLING}, and then only Dense and Normalize."
            )
    return modules


def _poolings(settings: Settings, default: str) -> Sequence[str]:
    if isinstance(modes := settings.values.get("pooling_mode"), list) and modes:
        return settings.choices("pooling_mode", _POOLINGS.values(), len(modes))
    if "pooling_mode" in settings:
        return [settings.choice("pooling_mode", _POOLINGS.values())]
    flagged = [m for key, m in _POOLINGS.items() if settings.flag(f"pooling_mode_{key}", False)]
    return flagged or [default]


def _dense(folder: Folder, path: str) -> Dense:
    folder.read_bytes(f"{path}/config.json", 64)  # Explains a missing file, or a pointer to one.
    settings = folder.settings(f"{path}/config.json")
    settings.require("use_residual", False)
    for key in ("module_input_name", "module_output_name"):
        settings.require(key, "sentence_embedding")
    activation = settings.text("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise settings.error("activation_function", f"only {', '.join(_ACTIVATIONS)} are supported")
    files = [f"{path}/{name}" for name in WEIGHT_FILES]
    folder.read_bytes(name := next(filter(folder.has_file, files), files[0]), 64)
    tensors = (open_pickled if name.endswith(".bin") else open_safetensors)(folder.path_of(name))
    shapes = {"linear.weight": (settings.size("out_features"), settings.size("in_features"))}
    biases = {"linear.bias": shapes["linear.weight"][:1]} if settings.flag("bias", True) else {}
    if {key: tensor.shape for key, tensor in tensors.items()} != shapes | biases:
        raise CheckpointError(f"{name} does not fit {settings.source}. Download both again.")
    weight, bias = (
        tensors["linear.weight"].whole(),
        tensors["linear.bias"].whole() if biases else 0.0,
    )
    return Dense(path, np.array(weight), np.array(bias), _ACTIVATIONS[activation])
