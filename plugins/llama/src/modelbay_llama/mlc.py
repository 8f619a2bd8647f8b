"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Settings

_LONGEST_PLAIN = 4096


def read_mlc(settings: Settings) -> MlcImport:
    """The tensors need no rules: MLC fuses them as this plugin does."""
    config = {**settings.values, "sliding_window": settings.values.get("sliding_window_size")}
    plain = settings.positive("rope_theta", 10000) == 10000 and "rope_scaling" not in settings
    context = settings.size("max_position_embeddings", _LONGEST_PLAIN)
    if not plain or context <= _LONGEST_PLAIN:
        return MlcImport(config=config)
    warning = (
        f"The folder gives a context of {context} tokens with plain rope at base 10000. MLC-LLM "
        'drops "rope_parameters", and a "rope_scaling" that has no "rope_type". If the original '
        'config.json has either, copy "rope_theta" and "rope_scaling" from it into "model_config" '
        "in mlc-chat-config.json."
    )
    return MlcImport(config=config, warnings=[warning])
