"""Compares a real checkpoint with transformers: token ids, the prompt, and logits."""

from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from modelbay.errors import CheckpointError, ModelbayError, PluginError, RequestError, describe
from modelbay.manifest import LOGITS
from modelbay.pipeline.export import dump_stages
from modelbay.pipeline.prepare import Prepared, prepare
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import ModelName, Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.pipeline.weights.calibrate import calibration_text
from modelbay.progress import notice
from modelbay.quantization.schemes import Scheme
from modelbay.target import choose_isa, usable_cores
from modelbay.testing import reference
from modelbay.testing.divergence import Divergence, find_divergence
from modelbay.testing.quality import quality_figures, summary
from modelbay.testing.results import EXACT, Result
from modelbay.testing.rounding import QuantizedRun, describe_costs
from modelbay.testing.running import PROSE, error_of, running
from modelbay.text.tokenizer import Tokenizer

_AWKWARD_TEXTS = (
    "Hello, world!",
    " A leading space, and a trailing one ",
    "def f(x):\n\treturn  x ** 2\n\n\n    # 12345.678",
    "Ünïcödé, 日本語, العربية and 🙂",
)
_CHAT = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "And of Peru?"},
]


@attrs.define
class Verification:
    """The report of `modelbay verify`."""

    model: str
    plugin: str
    quantization: str
    results: list[Result] = attrs.field(factory=list)
    figures: dict[str, float] = attrs.field(factory=dict)
    divergence: Divergence | None = None
    rounding_costs: dict[str, float] = attrs.field(factory=dict)
    """For each kind of matrix, the logits' relative error when it alone is rounded."""

    @property
    def passed(self) -> bool:
        return not any(result.is_failure for result in self.results)

    def note(self, check: str, passed: bool, message: str) -> None:
        self.results.append(Result(check, "passed" if passed else "failed", message))

    def skip(self, check: str, message: str) -> None:
        self.results.append(Result(check, "skipped", message))

    def unavailable(self, check: str, message: str) -> None:
        self.results.append(Result(check, "unavailable", message))


def verify(
    model: ModelName,
    *,
    quantization: str = "q0f32",
    dataset: str | None = None,
    plugin: str | None = None,
    text: str | None = None,
    tokens: int = 256,
    threads: int | None = None,
    debug_dump: Path | None = None,
) -> Verification:
    """Compare a checkpoint with transformers, and then measure what `quantization` costs.

    The maths is always compared in float32, since rounding would hide small faults.
    """
    source, threads = Source.open(model, plugin), threads or usable_cores()
    if stored := source.folder.stored_scheme():
        raise RequestError(
            f"{source.name} is already in {stored.name}. Verify the original checkpoint."
        )
    scheme = choose_scheme(source, quantization)
    calibration_text(source, scheme, dataset)
    if debug_dump is not None:
        dump_stages(source, scheme, choose_isa(), debug_dump)
    if obstacle := reference.obstacle(source.folder):
        if obstacle != reference.NEEDS_TORCH:
            obstacle += " A checkpoint's own Python never runs. Use `modelbay plugin check`."
        raise ModelbayError(f"There is nothing to compare {source.name} with: {obstacle}")
    source = source.fetched(weights=False)
    tokenizer = tokenizer_of(source, None)
    text = PROSE.read_text(encoding="utf-8") if text is None else text
    ids = tokenizer.encode(text)[: min(tokens, source.config.context_length)]
    if len(ids) < 2:
        raise RequestError("The text is too short to compare on. Give at least two tokens.")

    found = Verification(source.name, str(source.family.plugin), scheme.name)
    _compare_tokenizers(found, source, tokenizer, [*_AWKWARD_TEXTS, text])
    exact = prepare(source, "q0f32", "cpu", threads)
    source, logits = exact.source, _logits(exact, ids, threads)
    notice("Running transformers...")
    oracle = reference.Reference(source.folder)
    expected = oracle.logits(ids)
    if not _compare_logits(found, logits, expected, ids):
        notice("Looking for the first difference...")
        found.divergence = find_divergence(source, oracle, ids, threads)
        message = f"{found.results[-1].message}.\n{found.divergence or ''}"
        found.results[-1] = attrs.evolve(found.results[-1], message=message.rstrip())
    elif scheme.name != "q0f32":
        del oracle  # Free its memory for the quantized runs.
        run = QuantizedRun(exact, scheme.name, ids, threads=threads, dataset=dataset)
        try:
            found.note("kernels", True, f"{run.check_kernels()} against the decoded weights")
        except PluginError as error:
            found.note("kernels", False, str(error))
        notice("Rounding one kind of matrix at a time...")
        found.rounding_costs = run.costs()
        _compare_quantized(found, scheme, run.logits, expected, ids)
    return found


def _logits(model: Prepared, ids: list[int], threads: int) -> np.ndarray:
    """Compute the logits as a real run does: a prefill, then decode steps for the last tokens."""
    if not model.has_head or LOGITS not in model.library.manifest.entry_points:
        raise CheckpointError(
            f"{model.source.name} is an embedding model, which has no logits to compare. Verify a "
            "language model of the same family, or use `modelbay plugin check`."
        )
    if max(ids) >= model.source.config.vocab_size:
        raise CheckpointError(
            f"The tokenizer gives the id {max(ids)}, which the model lacks. Use its own tokenizer."
        )
    with running(model, len(ids), threads=threads) as run:
        return run.logits(ids, range(max(len(ids) - 8, 1), len(ids)))


def _compare_tokenizers(
    found: Verification, source: Source, ours: Tokenizer, texts: Sequence[str]
) -> None:
    try:
        theirs, encoded = reference.load_tokenizer(source.folder, texts)
    except CheckpointError as error:
        for check in ("token ids", "prompt"):
            found.unavailable(check, str(error))
        return None
    pairs = zip(map(ours.encode, texts), encoded, strict=True)
    differences = (_difference(ours, *pair) for pair in pairs)
    difference = next(filter(None, differences), None)
    advice = f"{difference} Check the plugin's load_tokenizer, and tokenizer_config.json."
    found.note(
        "token ids", not difference, advice if difference else f"equal for {len(texts)} texts"
    )
    if not theirs.chat_template:
        return found.skip("prompt", "transformers has no chat template for this model.")
    if not ours.has_chat_template:
        return found.note("prompt", False, "transformers has a chat template; modelbay finds none.")
    try:
        expected = theirs.apply_chat_template(_CHAT, add_generation_prompt=True, return_dict=False)
    except Exception as error:
        return found.unavailable(
            "prompt", f"transformers cannot render a chat ({describe(error)})."
        )
    difference = _difference(ours, ours.apply_chat_template(_CHAT), expected)
    advice = f"{difference} Check the plugin's conversation_template."
    return found.note(
        "prompt", not difference, advice if difference else f"equal, {len(expected)} tokens"
    )


def _difference(tokenizer: Tokenizer, ours: list[int], theirs: list[int]) -> str | None:
    if ours == theirs:
        return None
    pairs = enumerate(zip(ours, theirs, strict=False))
    at = next((place for place, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    shown = [
        f"{ids[at : at + 4]} ({tokenizer.decode(ids[at : at + 4])!r})" for ids in (ours, theirs)
    ]
    return f"From token {at} on, modelbay has {shown[0]} and transformers {shown[1]}."


def _compare_logits(
    found: Verification, logits: np.ndarray, expected: np.ndarray, ids: list[int]
) -> bool:
    if logits.shape != expected.shape:
        raise CheckpointError(
            f"The model has {logits.shape[1]} logits a token, and {expected.shape[1]} in "
            "transformers. Check the vocab_size that the plugin reads."
        )
    error, largest = error_of(logits, expected), float(np.abs(logits - expected).max())
    found.figures |= {"tokens": len(ids), "logits_error": error, "largest_difference": largest}
    message = f"relative error {error:.1e} (limit {EXACT:g}) over {len(ids)} tokens"
    found.note("logits", error <= EXACT, f"{message}, largest difference {largest:.1e}")
    return error <= EXACT


def _compare_quantized(
    found: Verification, scheme: Scheme, logits: np.ndarray, expected: np.ndarray, ids: list[int]
) -> None:
    figures = summary(quality_figures(logits, expected, ids))
    found.figures |= figures
    # Several times what a sound quantization costs the smallest models, which suffer the most.
    bits = scheme.layout.body.bits
    limit = 0.005 if bits >= 16 else 0.05 if bits >= 8 else 0.75 if bits >= 4 else 3
    message = (
        "perplexity {perplexity:.3f} against {reference_perplexity:.3f}, KL divergence "
        "{kl_divergence:.4f} (limit {limit:g}), same top token {same_top_token:.1%}"
    ).format(limit=limit, **figures)
    message += f"; {describe_costs(found.rounding_costs)}"
    if not (passed := figures["kl_divergence"] <= limit):
        message += (
            ".\nChoose more bits, or raise the precision of those matrices in the plugin's "
            "quantization_map."
        )
    found.note(scheme.name, passed, message)
