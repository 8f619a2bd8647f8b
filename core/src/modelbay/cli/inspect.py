"""`modelbay inspect`: a model's sizes and memory needs, from its config alone."""

import click

from modelbay.cli import options
from modelbay.errors import CheckpointError
from modelbay.progress import in_bytes, notice

_SIZES = ("layers", "hidden_size", "heads", "kv_heads", "head_dim", "vocab_size", "context_length")
# A recommendation leaves room for so many tokens, and for other programs.
_USUAL_TOKENS, _SHARE_OF_MEMORY = 8192, 0.85


@click.command()
@options.model()
@options.plugin
@options.original_config
@options.as_json
def inspect(model: str, plugin: str | None, original_config: str | None, as_json: bool) -> None:
    """Describe MODEL from its config.json alone."""
    from modelbay.pipeline.library.compile import list_parameters, state_size
    from modelbay.pipeline.schemes import best_that_fits, default_of, weight_sizes
    from modelbay.pipeline.source import Source
    from modelbay.runtime.device import open_device

    source = Source.open(model, plugin, original_config)
    config, count = source.config, sum(parameter.size for parameter in list_parameters(source))
    memory, default = weight_sizes(source), None
    scheme = default_of(source)
    try:
        stored = source.folder.stored_scheme()
        scheme = stored or scheme
        default = scheme.name
        if stored:
            memory[stored.name] = sum(map(stored.layout.bytes_of, list_parameters(source)))
    except CheckpointError as error:  # What cannot run can still be described.
        notice(str(error))
    report = {
        "plugin": source.family.plugin.name,
        "model_type": source.model_type,
        **{name: getattr(config, name) for name in _SIZES},
        "rope_theta": config.rope and config.rope.theta,
        "rope_type": config.rope and config.rope.scaling,
        "parameters": count,
        "default_quantization": default,
    }
    size = state_size(source)
    state = {
        "kv_cache": size.cache_bytes(config.context_length, scheme.layout.cache_dtype),
        "recurrent": size.slot_bytes,
    }
    usual = size.cache_bytes(min(config.context_length, _USUAL_TOKENS), "float16") + size.slot_bytes
    room = _SHARE_OF_MEMORY * open_device("auto").free_memory() - usual
    if default is not None and stored and stored.layout.body.has_codes:  # More bits gain nothing.
        report["recommended_quantization"] = default if memory[default] < room else None
    else:
        report["recommended_quantization"] = best_that_fits(memory, room) if default else None
    if as_json:
        return options.print_json(report | {"memory": memory, "state": state})
    rows = report | {"parameters": f"{count:,}"}
    rows |= {f"memory in {name}": in_bytes(size) for name, size in memory.items()}
    if state["kv_cache"]:
        label = f"KV cache of a full context, in {scheme.layout.cache_dtype}"
        rows[label] = in_bytes(state["kv_cache"])
    if state["recurrent"]:
        rows["recurrent state of a sequence"] = in_bytes(state["recurrent"])
    return options.print_table([(name, "none" if v is None else v) for name, v in rows.items()])
