"""How much one request may ask for."""

from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.text.encoding import PromptLimit

MAX_SEQUENCES = 4096
"""The prompts times `n`."""
MAX_REQUEST_TOKENS = 1 << 22
"""The tokens of all prompts, times `n`."""
MAX_PROMPT_TOKENS = 1 << 19
"""The longest prompt where the context sets no limit: with attention sinks, and in `/tokenize`."""


def prompt_limit(model: RunningModel, param: str, *, past_context: bool = False) -> PromptLimit:
    context = model.budget.context
    endless = past_context or model.longest > context
    return PromptLimit(max(context, MAX_PROMPT_TOKENS) if endless else context, param)


def read_truncation(model: RunningModel, fields: Fields, reply: int) -> int | None:
    """Read `truncate_prompt_tokens`: how many tokens of a prompt to keep, or `None` for all.

    -1 keeps as many as leave `reply` tokens free, and at least half of the context.
    """
    kept: int | None = fields.integer("truncate_prompt_tokens", None, -1)
    if kept == 0:
        raise fields.error("truncate_prompt_tokens", "must be 1 or more, or -1 for the context")
    context = model.budget.context
    return context - min(reply, context // 2) if kept == -1 else kept


def check_total(model: RunningModel, tokens: int, param: str) -> None:
    if tokens > (most := max(MAX_REQUEST_TOKENS, model.budget.context)):
        raise RequestError(
            f"A request's prompts, times n, may have up to {most:,} tokens. Send several requests.",
            param=param,
        )
