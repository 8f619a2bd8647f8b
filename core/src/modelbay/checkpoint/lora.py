"""A LoRA adapter as PEFT saves it, merged into a checkpoint's tensors while they are read."""

import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence

import attrs
import numpy as np

from modelbay.checkpoint import limits
from modelbay.checkpoint.folder import ADAPTER_CONFIG, Folder
from modelbay.checkpoint.mapping import is_transposed, renamed
from modelbay.checkpoint.tensors import FLOAT_DTYPES, StoredTensor
from modelbay.checkpoint.tied import EMBEDDING, HEAD
from modelbay.errors import CheckpointError
from modelbay.plugin import Rule

CONFIG = ADAPTER_CONFIG
_UNMERGEABLE = (
    *("alora_invocation_tokens", "arrow_config", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "use_bdlora", "use_qalora", "kasa_config", "monteclora_config"),
)
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Values of `init_lora_weights` that keep the base weights. Others, such as PiSSA, change them."""
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+?)\.(lora_.+|base_layer\.\w+|\w+)")
_ADVICE = "Check that the adapter was trained on this model."
_CHUNK_VALUES = 1 << 22
"""About how many values are read at once."""

Parts = dict[str, StoredTensor]
"""One module's tensors, by the rest of their names, such as `lora_A.weight`."""


@attrs.frozen
class LoraPair:
    """What an adapter adds to one matrix: `up @ down * scale`."""

    down: StoredTensor
    up: StoredTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]


class Adapter(Folder):
    """The folder of a PEFT adapter."""

    weight_names = ("adapter_model.safetensors", "adapter_model.bin")

    def check(self) -> None:
        """Refuse an adapter whose config asks for something that modelbay cannot merge."""
        if not self.has_file(CONFIG):
            raise CheckpointError(f"{self.path} has no {CONFIG}. Give the folder that PEFT saved.")
        config = self.settings(CONFIG)
        config.require("peft_type", "LORA")
        config.require("task_type", "CAUSAL_LM", "FEATURE_EXTRACTION")
        advice = "modelbay cannot merge that. Save the model after PEFT's merge_and_unload()"
        if config.values.get("init_lora_weights", True) not in _KEEPS_THE_BASE:
            raise config.error("init_lora_weights", advice)
        for key in _UNMERGEABLE:
            if config.values.get(key):
                raise config.error(key, advice)

    def changes_embedding_or_head(self, rules: Sequence[Rule]) -> bool:
        names = {renamed(f"{module}.weight", rules) for module in self.modules()}
        return bool(names & {EMBEDDING, HEAD})

    def merged(
        self, base: Mapping[str, StoredTensor], rules: Sequence[Rule], untie: bool
    ) -> dict[str, StoredTensor]:
        """The base's tensors with the adapter merged in. Nothing is computed until they are read.

        With `untie`, the head gets a copy of the embedding before either is changed.
        """
        tensors, modules = dict(base), self.modules()
        # The names in a file may lack a prefix that the modules have, which the rules remove.
        names = {renamed(name, rules): name for name in tensors}
        if untie and (shared := names.get(EMBEDDING) or names.get(HEAD)):
            for module, parts in modules.items():
                if renamed(f"{module}.weight", rules) in (EMBEDDING, HEAD):
                    tensors[shared] = _replaced(tensors[shared], parts.get("base_layer.weight"))
            for name in (EMBEDDING, HEAD):
                tensors[names.setdefault(name, name)] = tensors[shared]

        def stored_name(name: str) -> str:
            if (found := name if name in tensors else names.get(renamed(name, rules))) is None:
                raise missing_tensor(name)
            return found

        for module, parts in modules.items():
            for part in [part for part in parts if not part.startswith("lora_")]:
                name = stored_name(f"{module}.{part.removeprefix('base_layer.')}")
                tensors[name] = _replaced(tensors[name], parts.pop(part))
            if parts:
                name = stored_name(f"{module}.weight")
                transposed = is_transposed(name, rules) and not tensors[name].outputs_first
                tensors[name], scale = self._updated(module, tensors[name], parts, transposed)
                if bias := parts.pop("lora_B.bias", None):
                    name = stored_name(f"{module}.bias")
                    tensors[name] = _shifted(tensors[name], bias, scale)
            if parts:
                unknown = next(iter(parts.values())).name
                raise CheckpointError(f"The adapter holds {unknown}, which plain LoRA does not.")
        return tensors

    def modules(self) -> dict[str, Parts]:
        """The adapter's tensors, grouped by the module that they change."""
        modules: dict[str, Parts] = {}
        for name, tensor in self.stored_tensors().items():
            if not (found := _TENSOR.fullmatch(name)) or tensor.dtype not in FLOAT_DTYPES:
                raise CheckpointError(f"The adapter holds {name}, which plain LoRA does not.")
            part = found[2].replace("magnitude_vector.weight", "magnitude_vector")
            modules.setdefault(found[1], {})[part] = tensor
        if not modules:
            raise CheckpointError(f"The adapter in {self.path} is empty. Save it again.")
        return modules

    def take_pair(self, module: str, parts: Parts, shape: Sequence[int] | None = None) -> LoraPair:
        """Remove a module's A and B factors from `parts`, and return them with their scale.

        `shape` is the base matrix's (outputs, inputs), if that is known.
        """
        embedding = "lora_embedding_A" in parts
        names = [f"lora_embedding_{n}" if embedding else f"lora_{n}.weight" for n in "AB"]
        down, up = (_take(module, parts, name) for name in names)
        rank = int(self._setting(module, "r", "rank_pattern"))
        outputs, inputs = shape or (math.prod(up.shape[:1]), math.prod(down.shape[-1:]))
        for tensor, wanted in ((down, (rank, inputs)), (up, (outputs, rank))):
            if tensor.shape != wanted:
                raise shape_mismatch(tensor, wanted)
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        stable = self.settings(CONFIG).flag("use_rslora", False)
        return LoraPair(down, up, alpha / (math.sqrt(rank) if stable else rank))

    def _updated(
        self, module: str, weight: StoredTensor, parts: Parts, transposed: bool
    ) -> tuple[StoredTensor, float]:
        """The merged weight and the pair's scale. The tensors used are removed from `parts`.

        `transposed` says that the weight is stored as [inputs, outputs].
        """
        transposed = transposed or "lora_embedding_A" in parts
        shape = weight.shape[:: -1 if transposed else 1] if len(weight.shape) == 2 else (0, 0)
        pair = self.take_pair(module, parts, shape)

        def read(start: int, stop: int) -> np.ndarray:
            down, up = pair.down.whole(), pair.up.whole()
            left, right = (down.T, up.T) if transposed else (up, down)
            return weight.read(start, stop) + left[start:stop] @ right * np.float32(pair.scale)

        merged = attrs.evolve(weight, read=read, coding=None)
        if self.settings(CONFIG).flag("use_dora", False):
            if (magnitudes := _take(module, parts, "lora_magnitude_vector")).shape != shape[:1]:
                raise shape_mismatch(magnitudes, shape[:1])
            merged = _with_magnitudes(merged, magnitudes, transposed)
        return merged, pair.scale

    def _setting(self, module: str, key: str, patterns: str) -> float:
        """A module's rank or alpha: from the first matching key in `patterns`, or else `key`."""
        import regex  # Unlike re, it has a timeout against catastrophic backtracking.

        config = self.settings(CONFIG)
        exceptions = config.section(patterns)
        for pattern in exceptions.values:
            if re.search(r"\{[\d,]*\d", pattern):  # Compiling it would unroll each repetition.
                raise exceptions.error(pattern, "a counted repetition is not supported in its key")
            try:
                if regex.match(rf"(.*\.)?({pattern})$", module, timeout=limits.PATTERN_SECONDS):
                    return exceptions.size(pattern) if key == "r" else exceptions.number(pattern)
            except (regex.error, TimeoutError, RecursionError) as error:
                raise exceptions.error(pattern, f"its key cannot be matched ({error})") from error
        return config.size(key, 8) if key == "r" else config.number(key, 8)


def _take(module: str, parts: Parts, name: str) -> StoredTensor:
    if name not in parts:
        raise CheckpointError(f"The adapter lacks {module}.{name}. Download it again.")
    return parts.pop(name)


def missing_tensor(name: str) -> CheckpointError:
    return CheckpointError(f"The adapter changes {name}, which the model lacks. {_ADVICE}")


def shape_mismatch(tensor: StoredTensor, shape: Collection[int]) -> CheckpointError:
    return CheckpointError(
        f"The adapter's {tensor.name} has the shape {list(tensor.shape)}, but the model and "
        f"{CONFIG} imply {list(shape)}. {_ADVICE} If it adds tokens, merge it with PEFT."
    )


def _replaced(tensor: StoredTensor, new: StoredTensor | None) -> StoredTensor:
    if new is not None and new.shape != tensor.shape:
        raise shape_mismatch(new, tensor.shape)
    return new or tensor


def _shifted(bias: StoredTensor, shift: StoredTensor, scale: float) -> StoredTensor:
    if shift.shape != bias.shape:
        raise shape_mismatch(shift, bias.shape)
    return StoredTensor(
        bias.name, bias.shape, bias.dtype, lambda *r: bias.read(*r) + shift.read(*r) * scale
    )


def _with_magnitudes(
    tensor: StoredTensor, magnitudes: StoredTensor, transposed: bool
) -> StoredTensor:
    """DoRA: normalize each output's weights, and scale them by its learned magnitude."""
    rows, step = tensor.shape[0], max(1, _CHUNK_VALUES // tensor.shape[1])

    @functools.cache
    def column_factors() -> np.ndarray:
        chunks = (tensor.read(at, min(at + step, rows)) for at in range(0, rows, step))
        return magnitudes.whole() / np.sqrt(sum(np.square(chunk).sum(0) for chunk in chunks))

    def read(start: int, stop: int) -> np.ndarray:
        values = tensor.read(start, stop)
        if transposed:
            return values * column_factors()
        return values * (magnitudes.read(start, stop) / np.linalg.norm(values, axis=1))[:, None]

    return attrs.evolve(tensor, read=read)
