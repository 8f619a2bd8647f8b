"""The checks that run on one example's seeded checkpoint.

Each returns what it saw, or raises: `NotApplicableError`, `UnavailableError`, or any other
`ModelbayError` with what to change.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError, PluginError
from modelbay.manifest import LOGITS, SCORES, STATES, TOKENS, Manifest, ParameterInfo
from modelbay.pipeline.prepare import Prepared, prepare
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.plugin.mapping import find
from modelbay.quantization.schemes import SCHEMES
from modelbay.testing import reference
from modelbay.testing.check.pictures import PictureChecks
from modelbay.testing.check.state import StateChecks, StepChecks
from modelbay.testing.check.tensors import tensor_problems
from modelbay.testing.divergence import find_divergence
from modelbay.testing.examples import TENSORS, Example, SeededCheckpoint, seeded_checkpoint
from modelbay.testing.oracle import OWN, Oracle
from modelbay.testing.results import EXACT, NotApplicableError, UnavailableError, within
from modelbay.testing.rounding import QuantizedRun, describe_costs
from modelbay.testing.running import PROSE, StepDriver, error_of, main_entry_point, running
from modelbay.text.tokenizer import Tokenizer

_LENGTHS = (75, 11)  # One sequence crosses a page of the KV cache; one is short for longrope.
_CHAT = [
    {"role": "user", "content": "First question"},
    {"role": "assistant", "content": "First answer"},
    {"role": "user", "content": "Second question"},
]


class ExampleChecks:
    def __init__(self, example: Example, plugin: str) -> None:
        self.example, self._plugin = example, plugin

    @functools.cached_property
    def bare(self) -> Source:
        """The example as it is shipped, without weights."""
        return Source.open(self.example.folder, self._plugin)

    @functools.cached_property
    def _checkpoint(self) -> SeededCheckpoint:
        return seeded_checkpoint(self.example, self.bare)

    @functools.cached_property
    def source(self) -> Source:
        return Source.open(self._checkpoint.folder, self._plugin)

    def config(self) -> str:
        family, config = self.bare.family, self.bare.config
        folder = Folder(self.example.folder)
        if repr(family.parse_config(folder.settings("config.json"), folder)) != repr(config):
            raise PluginError(
                "parse_config gives different results for the same files, so nothing would stay "
                "cached. Let it depend on its arguments alone."
            )
        if config.vocab_size < 260 or config.context_length < 128:
            raise CheckpointError(
                "The example is too small for the kit's tokenizer and sequences. Give it a "
                "vocabulary of 320 and a context of 128 or more."
            )
        if config.vocab_size * config.hidden_size > 1 << 22 or config.layers > 64:
            raise CheckpointError(
                "The example is too large to check quickly. Give it a vocabulary of 320, a hidden "
                "size near 64, and one layer of each kind."
            )
        family.parameter_map(config)
        return f"model type {self.bare.model_type}"

    def tensors(self, parameters: Sequence[ParameterInfo]) -> str:
        family, config, origin = self.source.family, self.source.config, self._checkpoint.origin
        tensors = self.source.folder.tensors()
        if problems := tensor_problems(tensors, family.parameter_map(config), parameters):
            if origin == "the model":
                problems = [
                    f"{reference.obstacle(self.source.folder)} parameter_map needs the tensors "
                    f"that a checkpoint has: list their names and shapes in {TENSORS}."
                ]
            elif origin == TENSORS:
                problems.append(
                    f"The tensors' names and shapes are those in the example's {TENSORS}."
                )
            raise PluginError("\n".join(problems))
        for name in SCHEMES:
            with contextlib.suppress(CheckpointError):
                for key in family.quantization_map(config, name):
                    names = (each for parameter in parameters for each in parameter.names)
                    if isinstance(key, str) and not any(find(key, each) for each in names):
                        raise PluginError(
                            f"The pattern {key!r} in quantization_map matches no parameter. Use "
                            "the model's names, which are those after parameter_map."
                        )
        if origin == "the model":
            raise UnavailableError(
                f"{reference.obstacle(self.source.folder)} The weights have the model's own "
                f"names; {TENSORS} can list the checkpoint's."
            )
        return f"all {len(tensors)} from {origin} are claimed"

    def runs(self) -> str:
        for entry_point in self._manifest.entry_points.keys() - {TOKENS}:
            self._outputs(entry_point)
        return f"{sum(_LENGTHS)} tokens give finite {self.entry_points[0]}"

    @property
    def entry_points(self) -> list[str]:
        """The entry points to compare with a reference, the main one first.

        If the model has logits, the hidden states and sampled tokens need no comparison of their
        own.
        """
        names = dict.fromkeys([main_entry_point(self._manifest), *self._manifest.entry_points])
        return [name for name in names if name not in (STATES, TOKENS) or LOGITS not in names]

    @functools.cached_property
    def state(self) -> StateChecks | StepChecks:
        if self._manifest.whole_sequences or LOGITS not in self._manifest.entry_points:
            return StepChecks(self._float32, self._sequences)
        try:
            self._tokenizer()
        except NotApplicableError as error:  # The engine starts only with a tokenizer.
            raise UnavailableError(str(error)) from error
        return StateChecks(self.source, self._sequences)

    def compare(self, entry_point: str) -> str:
        oracle, name = self.oracle, self.oracle.name_for(entry_point)
        expected = oracle.outputs(entry_point, self._sequences)
        errors = list(map(error_of, self._outputs(entry_point), expected))
        advice = f"The {entry_point} differ from those of {name}."
        if max(errors) > EXACT and name != OWN and entry_point != SCORES:
            ids = self._sequences[int(np.argmax(errors))]
            advice += f" {find_divergence(self.source, oracle.transformers, ids) or ''}"
        return within(max(errors), advice.rstrip()) + oracle.overrides

    def template(self) -> str:
        tokenizer = self._tokenizer()
        if not tokenizer.has_chat_template:
            raise NotApplicableError("The model has no chat format.")
        ids = tokenizer.apply_chat_template(_CHAT)
        if outside := [i for i in ids if not 0 <= i < self.source.config.vocab_size]:
            raise PluginError(
                f"The prompt holds the id {outside[0]}, which is outside the vocabulary. In "
                "conversation_template, look tokens up with `vocabulary.token_id`."
            )
        text = tokenizer.decode(ids)
        places = [text.find(message["content"]) for message in _CHAT]
        if min(places) < 0 or places != sorted(places):
            raise PluginError(
                f"A chat of three messages became {text!r}. The `render` of conversation_template "
                "must write the content of each, in order."
            )
        if not tokenizer.stop_token_ids:
            raise PluginError("No token ends a reply. Name one in the Conversation's stop_tokens.")
        return f"a chat is {len(ids)} tokens"

    @functools.cached_property
    def pictures(self) -> PictureChecks:
        return PictureChecks(self._float32, self.oracle, self._tokenizer)

    def quantization(self, name: str) -> str:
        try:
            scheme = choose_scheme(self.source, name)
        except CheckpointError as error:
            raise NotApplicableError(f"The plugin refuses it: {error}") from error
        dataset = None
        if scheme.calibrated:
            self._tokenizer()  # Without one, this check is skipped as well.
            # With the byte tokenizer a short text has enough tokens, and is much quicker.
            dataset = None if self.example.has_tokenizer else PROSE
        run = QuantizedRun(self._float32, name, self._sequences[0], dataset=dataset)
        run.check_weights()
        return f"{run.check_kernels()}; {describe_costs(run.costs())}"

    @functools.cached_property
    def _float32(self) -> Prepared:
        return prepare(self.source, "q0f32", "cpu", 1)

    @functools.cached_property
    def _sequences(self) -> list[list[int]]:
        random = np.random.default_rng(0)
        return [random.integers(0, 256, length).tolist() for length in _LENGTHS]

    @property
    def _manifest(self) -> Manifest:
        return self._float32.library.manifest

    def _outputs(self, entry_point: str) -> list[np.ndarray]:
        with self._running(self._float32) as run:
            if entry_point == SCORES and self.oracle.reads_pairs:
                outputs = [run.score(ids, len(ids) // 2) for ids in self._sequences]
            else:
                outputs = [run.outputs(ids, entry_point=entry_point) for ids in self._sequences]
        if not all(np.isfinite(rows).all() for rows in outputs):
            raise PluginError(
                f"The {entry_point} hold NaN or infinity. Look for a division, a root or an "
                "exponential in the model that random weights can take out of its range."
            )
        return outputs

    @functools.cached_property
    def oracle(self) -> Oracle:
        return Oracle(self.example.folder, self._checkpoint.folder)

    @contextlib.contextmanager
    def _running(self, model: Prepared) -> Iterator[StepDriver]:
        with running(model, max(_LENGTHS)) as run:
            yield run

    def _tokenizer(self) -> Tokenizer:
        try:
            return tokenizer_of(self.source, None)
        except CheckpointError as error:
            if self.example.has_tokenizer:
                raise
            raise NotApplicableError(
                f"The plugin does not accept the kit's byte tokenizer ({error}) Put a tiny one "
                "into the example, or list its control tokens as additional_special_tokens in a "
                "tokenizer_config.json there."
            ) from error
