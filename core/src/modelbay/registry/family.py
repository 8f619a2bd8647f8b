"""Calls one plugin's hooks, guarding each call and checking each result."""

from __future__ import annotations

import difflib
import functools
import importlib
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import attrs
import numpy as np
import pluggy

from modelbay.errors import PluginError
from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Checkpoint,
    Conversation,
    GgufImport,
    HeadConfig,
    Message,
    MlcImport,
    ModelConfig,
    PictureInput,
    PictureSlot,
    Placement,
    Precision,
    Prompt,
    Quantization,
    Role,
    Rope,
    Rule,
    Settings,
    TokenizerReaders,
    Tool,
    Vocabulary,
    hookspecs,
)
from modelbay.registry.discovery import PluginInfo
from modelbay.registry.guard import fault, guarded

if TYPE_CHECKING:
    from types import UnionType

    from PIL.Image import Image

_Model = TypeVar("_Model")
_REQUIRED = ("parse_config", "build_model")
_SIZES = ("layers", "hidden_size", "heads", "kv_heads", "head_dim", "vocab_size", "context_length")


class Family:
    """A loaded plugin. Its own pluggy manager keeps other plugins from altering its calls."""

    def __init__(self, plugin: PluginInfo, model_type: str) -> None:
        self.plugin = plugin
        if reason := plugin.incompatibility():
            raise PluginError(reason)
        manager = pluggy.PluginManager("modelbay")
        manager.add_hookspecs(hookspecs)
        self._hooks = manager.hook
        known = list(vars(manager.hook))
        with guarded(plugin, "import"):
            module = importlib.import_module(plugin.claims[model_type])
            manager.register(module)
        for name in sorted(vars(manager.hook).keys() - set(known)):
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]}?" if close else f"the hooks are {', '.join(known)}."
            raise fault(plugin, "import", f"there is no hook named {name}; {hint}")
        for name in known:
            if not self.implements(name) and (name in _REQUIRED or hasattr(module, name)):
                raise fault(plugin, "import", f"it has no {name} that is marked @hookimpl")

    def implements(self, hook: str) -> bool:
        return bool(getattr(self._hooks, hook).get_hookimpls())

    def parse_config(
        self, settings: Settings, checkpoint: Checkpoint, target: ModelConfig | None = None
    ) -> ModelConfig:
        arguments = {"settings": settings, "checkpoint": checkpoint, "target": target}
        config = self._call("parse_config", HeadConfig if target else ModelConfig, **arguments)
        sizes = {name: getattr(config, name) for name in _SIZES}
        wrong = {n: size for n, size in sizes.items() if type(size) is not int or size < 0}
        self._expect("parse_config", not wrong, wrong, "whole numbers as sizes")
        self._expect("parse_config", isinstance(config.rope, Rope | None), config.rope, "a Rope")
        # The repr is part of the cache keys, so it must show every field by value.
        by_value = "__attrs_attrs__" in vars(type(config)) and " at 0x" not in repr(config)
        self._expect("parse_config", by_value, config, "a frozen attrs class of plain values")
        return config

    def build_model(self, config: ModelConfig, kind: type[_Model]) -> _Model:
        return self._call("build_model", kind, config=config)

    def parameter_map(self, config: ModelConfig) -> Sequence[Rule]:
        rules = self._call("parameter_map", list | tuple | None, config=config) or ()
        self._expect_rules("parameter_map", rules)
        return rules

    def migrate_parameters(self, config: ModelConfig, version: tuple[int, ...]) -> Sequence[Rule]:
        hook = "migrate_parameters"
        rules = self._call(hook, list | tuple | None, config=config, version=version) or ()
        self._expect_rules(hook, rules)
        return rules

    def quantization_map(self, config: ModelConfig, name: str) -> Mapping[Role | str, Precision]:
        least = self._call("quantization_map", Mapping | None, config=config, quantization=name)
        for pair in (least or {}).items():
            fits = isinstance(pair[0], Role | str) and isinstance(pair[1], Precision)
            self._expect("quantization_map", fits, pair, "roles or patterns mapped to a Precision")
        return least or {}

    def quantizations(self, config: ModelConfig) -> Sequence[Quantization]:
        hook = "quantizations"
        offered = self._call(hook, list | tuple | None, config=config) or ()
        for own in offered:
            self._expect(hook, isinstance(own, Quantization), own, "a list of Quantization")
        return offered

    def default_quantization(self, config: ModelConfig) -> str | None:
        name: str | None = self._call("default_quantization", str | None, config=config)
        return name

    def load_tokenizer(
        self, config: ModelConfig, checkpoint: Checkpoint, readers: TokenizerReaders
    ) -> Vocabulary:
        arguments = {"config": config, "checkpoint": checkpoint, "readers": readers}
        vocabulary = self._call("load_tokenizer", Vocabulary | None, **arguments)
        if vocabulary is None:
            return readers.default()
        if type(vocabulary).__module__.startswith("modelbay."):
            return vocabulary
        return cast(Vocabulary, _GuardedVocabulary(self.plugin, vocabulary))

    def conversation_template(
        self, config: ModelConfig, vocabulary: Vocabulary, template: ChatTemplate | None
    ) -> Conversation:
        hook = "conversation_template"
        arguments = {"config": config, "vocabulary": vocabulary, "template": template}
        conversation = self._call(hook, Conversation | None, **arguments)
        if conversation is None:
            return Conversation(render=template)
        for token in conversation.stop_tokens:
            self._expect(hook, isinstance(token, str | int), token, "names or ids as stop tokens")

        def render(messages: Sequence[Message], tools: Sequence[Tool] | None) -> Prompt:
            with guarded(self.plugin, hook):
                prompt = conversation.render(messages, tools)
            for part in prompt if isinstance(prompt, list | tuple) else [prompt]:
                fits = isinstance(part, str | int | PictureSlot)
                self._expect(hook, fits, part, "a prompt of texts, ids and picture slots")
            return prompt

        return attrs.evolve(conversation, render=conversation.render and render)

    def chat_formats(self) -> Mapping[str, ChatFormat | None]:
        hook = "chat_formats"
        formats = self._call(hook, Mapping | None) or {}
        for name, format in formats.items():
            fits = isinstance(name, str) and isinstance(format, ChatFormat | None)
            self._expect(hook, fits, (name, format), "names mapped to a ChatFormat or None")
            if format is None:
                continue
            optional = format.first_user, format.tool, format.other
            for turn in (format.system, format.user, format.assistant, *filter(None, optional)):
                self._expect(hook, isinstance(turn, str) and "{content}" in turn, turn, "{content}")
            for text in (format.reply, format.default_system):
                self._expect(hook, isinstance(text, str), text, "a text")
            for token in (*format.prefix, *format.stops):
                self._expect(hook, isinstance(token, str | int), token, "names or ids as tokens")
        return formats

    def import_mlc(self, settings: Settings, checkpoint: Checkpoint) -> MlcImport | None:
        hook = "import_mlc"
        made = self._call(hook, MlcImport | None, settings=settings, checkpoint=checkpoint)
        if made is None:
            return None
        self._expect_rules(hook, made.rules)
        for key in made.missing:
            self._expect(hook, isinstance(key, str), key, "names of keys as missing")
        with guarded(self.plugin, hook):  # A converted folder will hold it as JSON.
            return attrs.evolve(made, config=json.loads(json.dumps(dict(made.config))))

    def import_gguf(self, settings: Settings, checkpoint: Checkpoint) -> GgufImport | None:
        hook = "import_gguf"
        made = self._call(hook, GgufImport | None, settings=settings, checkpoint=checkpoint)
        if made is None:
            return None
        self._expect_rules(hook, made.rules)
        with guarded(self.plugin, hook):  # A converted folder will hold them as JSON.
            config, keys = json.loads(json.dumps([dict(made.config), dict(made.keys)]))
            return attrs.evolve(made, config=config, keys=keys)

    def preprocess_image(
        self, config: ModelConfig, checkpoint: Checkpoint, image: Image, detail: str = "auto"
    ) -> PictureInput | None:
        hook = "preprocess_image"
        arguments = {"config": config, "checkpoint": checkpoint, "image": image, "detail": detail}
        made = self._call(hook, PictureInput | None, **arguments)
        if made is not None:
            counted = isinstance(made.tokens, int | np.integer) and int(made.tokens) > 0
            self._expect(hook, counted, made.tokens, "a token count above 0")
            arrays = made.arrays.values() if isinstance(made.arrays, Mapping) else [made.arrays]
            for array in arrays:
                self._expect(hook, isinstance(array, np.ndarray), array, "NumPy arrays by name")
                whole = type(made.tiles) is int and made.tiles > 0
                whole = whole and (made.tiles == 1 or len(array) % made.tiles == 0)
                self._expect(hook, whole, made.tiles, "tiles that divide each array")
            counts = [part for part in made.layout or [made.tokens] if not isinstance(part, str)]
            fits = all(isinstance(n, int | np.integer) and n > 0 for n in counts)
            fits = fits and sum(counts) == made.tokens
            self._expect(hook, fits, made.layout, "a layout of texts and counts of all its tokens")
        return made

    def place_tokens(
        self, config: ModelConfig, length: int, pictures: Mapping[int, PictureInput]
    ) -> Placement:
        hook = "place_tokens"
        made = self._call(hook, Placement | None, config=config, length=length, pictures=pictures)
        if made is None:
            return Placement()
        with guarded(self.plugin, hook):
            positions = None if made.positions is None else np.asarray(made.positions)
            spans = [(operator.index(start), operator.index(stop)) for start, stop in made.spans]
        fits = positions is None or (
            positions.shape == (length, 3) and positions.dtype.kind in "iu"
        )
        self._expect(hook, fits, positions, f"whole positions of [{length}, 3]")
        edges = [0, *(edge for span in spans for edge in span), length]
        ordered = edges == sorted(edges) and all(start < stop for start, stop in spans)
        self._expect(hook, ordered, spans, f"spans in order within {length} tokens")
        return Placement(positions=positions, spans=spans)

    def _call(self, hook: str, kind: type | UnionType, **arguments: object) -> Any:
        """Call a hook, and check that the result is an instance of `kind`, a class or a union."""
        with guarded(self.plugin, hook):
            result = getattr(self._hooks, hook)(**arguments)
            fits = isinstance(result, kind)
        names = (
            each.__name__.replace("NoneType", "None") for each in getattr(kind, "__args__", [kind])
        )
        self._expect(hook, fits, result, " or ".join(names))
        return result

    def _expect_rules(self, hook: str, rules: Sequence[object]) -> None:
        for rule in rules:
            self._expect(hook, isinstance(rule, Rule), rule, "rules such as Rename")

    def _expect(self, hook: str, holds: bool, got: object, expected: str) -> None:
        if not holds:
            raise fault(self.plugin, hook, f"it returned {got!r:.80}, but must give {expected}")


@attrs.frozen
class _GuardedVocabulary:
    """Guards a plugin's own vocabulary, whose methods run long after the hook has returned."""

    _plugin: PluginInfo
    _inner: Vocabulary

    def __getattr__(self, name: str) -> object:
        with guarded(self._plugin, "load_tokenizer"):
            value = getattr(self._inner, name)
        return functools.partial(self._run, value) if callable(value) else value

    def _run(self, method: Callable[..., object], *args: object, **kwargs: object) -> object:
        with guarded(self._plugin, "load_tokenizer"):
            return method(*args, **kwargs)
