"""How long a sequence may be and how many KV pages there are, from the options and the memory."""

import math
from typing import Self

import attrs

from modelbay.engine.options import Options
from modelbay.errors import ModelbayError, RequestError
from modelbay.plugin import ModelConfig
from modelbay.progress import in_bytes, notice
from modelbay.target import PAGE

_IDLE_TOKENS = 32768


@attrs.frozen(kw_only=True)
class Budget:
    context: int
    pages: int
    idle_pages: int
    """How many pages of finished sequences are kept for the prefix cache."""

    @classmethod
    def plan(cls, options: Options, config: ModelConfig, page_bytes: int, free: int) -> Self:
        longest = longest_context(config)
        asked, total = options.context_window_size, options.max_total_seq_length
        if asked and asked > longest:
            raise RequestError(
                f"context_window_size is {asked}, but this model's context is {longest} tokens."
            )
        if asked and total and total < asked:
            raise RequestError(
                f"max_total_seq_length is {total}, which is less than context_window_size, {asked}."
            )
        required = pages_for(total or asked or 1)
        if required * page_bytes > free:
            raise ModelbayError(
                f"A KV cache of {required * PAGE} tokens takes {in_bytes(required * page_bytes)}, "
                f"but the weights leave {in_bytes(max(free, 0))} free. Choose a smaller "
                "context_window_size, max_total_seq_length or quantization."
            )
        context = asked or min(longest, total or longest)
        fitting = max(required, int(free * options.gpu_memory_utilization) // max(page_bytes, 1))
        pages = required if total else min(fitting, options.max_num_sequence * pages_for(context))
        if pages * PAGE < context:
            notice(f"Memory limits the context to {pages * PAGE} of this model's {context} tokens.")
            context = pages * PAGE
        if (options.attention_sink_size or 0) > context // 2:
            raise RequestError(
                f"attention_sink_size is {options.attention_sink_size}, but may be at most half "
                f"of the context, which is {context} tokens."
            )
        idle = pages_for(max(context, min(4 * context, _IDLE_TOKENS)))
        caching = options.prefix_cache_mode != "disable"
        return cls(context=context, pages=pages, idle_pages=idle if caching else 0)


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE)


def longest_context(config: ModelConfig) -> int:
    """Dynamic rope and yarn are made to run past the length that some configs state."""
    rope = config.rope
    if rope is not None and rope.scaling in ("dynamic", "yarn"):
        return max(config.context_length, int(rope.original_context * rope.factor))
    return config.context_length
