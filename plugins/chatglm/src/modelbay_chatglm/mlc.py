"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings

_RULES = (Rename("^transformer.embedding", "transformer.embedding.word_embeddings"),)
_GLM4_VOCABULARY = 151552
_CHATGLM3_RATIOS = {32768: 50, 131072: 500}


def read_mlc(settings: Settings) -> MlcImport:
    vocab_size, context = settings.size("vocab_size"), settings.size("max_position_embeddings")
    config = {"padded_vocab_size": vocab_size, "seq_length": context, **settings.values}
    if "rope_ratio" in settings:
        return MlcImport(config=config, rules=_RULES)
    if vocab_size == _GLM4_VOCABULARY:
        ratio = 10000 if context > 131072 else 500
    else:
        ratio = _CHATGLM3_RATIOS.get(context, 1)
    warning = (
        f'MLC-LLM does not record "rope_ratio", so {ratio} is assumed, as in the published chat '
        "model of this size and context. Copy the value from the original config.json (1 if it has "
        'none) into "model_config" in mlc-chat-config.json.'
    )
    return MlcImport(config=config | {"rope_ratio": ratio}, rules=_RULES, warnings=[warning])
