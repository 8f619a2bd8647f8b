"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings

_RULES = (Rename("^transformer.embedding", "transformer.embedding.word_embeddings"),)


def read_mlc(settings: Settings) -> MlcImport:
    vocab_size, context = settings.size("vocab_size"), settings.size("max_position_embeddings")
    config = {"padded_vocab_size": vocab_size, "seq_length": context, **settings.values}
    missing = [] if "rope_ratio" in settings else ["rope_ratio"]
    return MlcImport(config=config, rules=_RULES, missing=missing)
