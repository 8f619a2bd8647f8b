"""Reads a checkpoint's generation_config.json, and applies a request's sampling fields to it."""

import attrs

from modelbay.checkpoint.folder import Folder
from modelbay.engine.decoding.bans import Bans
from modelbay.engine.decoding.sampling import Sampling
from modelbay.errors import CheckpointError, RequestError
from modelbay.fields import Fields
from modelbay.json_types import Json
from modelbay.plugin import Settings

_FILE = "generation_config.json"
_TRANSFORMERS_TOP_K = 50
"""The default in transformers, for a checkpoint that samples and states no `top_k`."""
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "top_h": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "token_healing": False,
    "watermarking_config": None,
}
"""Keys that change which tokens transformers chooses, each with its neutral value."""


@attrs.frozen(kw_only=True)
class GenerationConfig:
    sampling: Sampling
    """What transformers' `generate` does with the checkpoint."""
    states_top_k: bool = False
    """Whether the checkpoint sets `top_k` itself. If not, a request's temperature turns it off."""
    max_new_tokens: int | None = None
    stop_strings: tuple[str, ...] = ()
    unsupported: str | None = None
    """A description of a setting that cannot be applied, for the error message."""

    def for_request(self, fields: Fields, vocab_size: int) -> Sampling:
        base = self.sampling
        temperature = fields.number("temperature", None, 0, 100)
        if temperature is None and self.unsupported:
            raise RequestError(
                f"{self.unsupported}, which is not supported. Give a temperature (0 takes the "
                "likeliest token) to decode without it, or remove it from that file.",
                param="temperature",
            )
        if temperature is not None and not self.states_top_k:
            base = attrs.evolve(base, top_k=0)
        if temperature == 0:  # Plain argmax, among the tokens that the checkpoint allows at all.
            bans = attrs.evolve(base.bans, no_repeat_ngram_size=0, sequence_bias=())
            base = Sampling(bans=bans)
        sampling = attrs.evolve(
            _with_filters(base, fields),
            repetition_penalty=_repetition_penalty(fields, base.repetition_penalty),
            frequency_penalty=fields.number("frequency_penalty", 0.0, -2, 2),
            presence_penalty=fields.number("presence_penalty", 0.0, -2, 2),
            logit_bias=_read_bias(fields, vocab_size),
            seed=fields.integer("seed", None, -(2**63), 2**64 - 1),
        )
        if temperature is None:
            # A request that cuts off unlikely tokens expects the others to be sampled.
            asks_to_sample = sampling.truncates and not base.truncates
            temperature = base.temperature or float(asks_to_sample)
        return attrs.evolve(sampling, temperature=temperature)


def read_generation_config(folder: Folder) -> GenerationConfig:
    settings = folder.settings(_FILE)
    if not folder.has_file(_FILE):  # Older checkpoints keep these keys among the model's.
        source = settings.source if settings.values else "config.json"
        settings = Settings({**folder.settings("config.json").values, **settings.values}, source)
    try:
        return _read(settings)
    except RequestError as error:
        raise CheckpointError(f"In {settings.source}, {error}") from error


def _read(settings: Settings) -> GenerationConfig:
    def numbers(*names: str) -> Fields:
        given = {name: settings.number(name) for name in names if name in settings}
        return Fields({name: int(n) if n % 1 == 0 else n for name, n in given.items()})

    sampling = Sampling(temperature=0)
    if settings.flag("do_sample", False):
        own = numbers("temperature", "top_k", "top_p", "min_p")
        more = numbers("typical_p", "epsilon_cutoff", "eta_cutoff")
        sampling = Sampling(
            temperature=own.number("temperature", 1.0, 0, 100),
            top_k=_TRANSFORMERS_TOP_K,
            typical_p=more.number("typical_p", 1.0, 0, 1),
            epsilon_cutoff=more.number("epsilon_cutoff", 0.0, 0, 1),
            eta_cutoff=more.number("eta_cutoff", 0.0, 0, 1),
        )
        sampling = _with_filters(sampling, own)
    lengths = numbers("no_repeat_ngram_size", "min_length", "min_new_tokens", "max_new_tokens")
    bans = Bans(
        suppress_tokens=_ids(settings, "suppress_tokens", settings.values.get("suppress_tokens")),
        begin_suppress_tokens=_ids(
            settings, "begin_suppress_tokens", settings.values.get("begin_suppress_tokens")
        ),
        bad_words_ids=_bad_words(settings),
        sequence_bias=_sequence_bias(settings),
        no_repeat_ngram_size=lengths.integer("no_repeat_ngram_size", 0, 0),
        min_length=lengths.integer("min_length", 0, 0),
        min_new_tokens=lengths.integer("min_new_tokens", 0, 0),
    )
    penalty = _repetition_penalty(numbers("repetition_penalty"), 1.0)
    unsupported = (
        f"The model's {settings.source} sets {key} to {settings.values[key]!r:.40}"
        for key, neutral in _UNSUPPORTED.items()
        if settings.values.get(key) not in (None, neutral)
    )
    return GenerationConfig(
        sampling=attrs.evolve(sampling, repetition_penalty=penalty, bans=bans),
        states_top_k="top_k" in settings,
        max_new_tokens=lengths.integer("max_new_tokens", None, 1),
        stop_strings=_stop_strings(settings),
        unsupported=next(unsupported, None),
    )


def _with_filters(base: Sampling, fields: Fields) -> Sampling:
    return attrs.evolve(
        base,
        top_p=fields.number("top_p", base.top_p, 0, 1),
        top_k=max(0, fields.integer("top_k", base.top_k, -1)),
        min_p=fields.number("min_p", base.min_p, 0, 1),
    )


def _repetition_penalty(fields: Fields, default: float) -> float:
    return fields.number("repetition_penalty", default, 0.01, 100)


def _read_bias(fields: Fields, vocab_size: int) -> dict[int, float]:
    section, bias = fields.section("logit_bias"), {}
    for key in fields.get("logit_bias", ()):
        if not str(key).isdecimal() or len(str(key)) > 9 or int(key) >= vocab_size:
            raise RequestError(
                f"logit_bias has the key {key!r:.20}, but ids run from 0 to {vocab_size - 1}.",
                param="logit_bias",
            )
        bias[int(key)] = section.number(key, 0.0, -100, 100)
    return bias


def _list(settings: Settings, key: str, value: Json) -> list[Json]:
    if not isinstance(value, list | None):
        raise settings.error(key, "it must be a list, as transformers writes it")
    return value or []


def _ids(settings: Settings, key: str, value: Json) -> tuple[int, ...]:
    ids = tuple(_list(settings, key, value))
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise settings.error(key, "it must hold token ids")
    return ids


def _bad_words(settings: Settings) -> tuple[tuple[int, ...], ...]:
    """As in transformers, an end token alone is never a bad word."""
    key, ends = "bad_words_ids", settings.values.get("eos_token_id")
    exempt = [[], *([end] for end in (ends if isinstance(ends, list) else [ends]))]
    words = _list(settings, key, settings.values.get(key))
    return tuple(_ids(settings, key, word or []) for word in words if (word or []) not in exempt)


def _sequence_bias(settings: Settings) -> tuple[tuple[tuple[int, ...], float], ...]:
    key, pairs = "sequence_bias", []
    for pair in _list(settings, key, settings.values.get(key)):
        match pair:
            case [[_, *_] as ids, float(bias) | int(bias)] if bias < 1e30:
                pairs.append((_ids(settings, key, ids), float(max(bias, -1e30))))
            case _:
                raise settings.error(key, "it must hold pairs of token ids and a number")
    return tuple(pairs)


def _stop_strings(settings: Settings) -> tuple[str, ...]:
    given = settings.values.get("stop_strings")
    stops = [given] if isinstance(given, str) else _list(settings, "stop_strings", given)
    if not all(isinstance(stop, str) for stop in stops):
        raise settings.error("stop_strings", "it must hold strings")
    return tuple(stops)
