"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Settings
from modelbay_gemma.norms import SUBTRACT_ONE

_RENAMED = {
    "position_embedding_base": "rope_theta",
    "context_window_size": "max_position_embeddings",
    "sliding_window_size": "sliding_window",
}


def read_mlc(settings: Settings) -> MlcImport:
    if "text_config" not in settings:
        return MlcImport(config=settings.values, rules=SUBTRACT_ONE)
    # Gemma 3's keys are nested, also for a model without pictures.
    own = settings.section("text_config").values
    text = {_RENAMED.get(key, key): value for key, value in own.items() if value not in (0, -1)}
    text["vocab_size"] = settings.size("vocab_size")
    missing = [key for key in ("sliding_window_pattern", "rope_local_base_freq") if key not in own]
    return MlcImport(config={**text, "text_config": text}, rules=SUBTRACT_ONE, missing=missing)
