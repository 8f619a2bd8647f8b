"""`/tokenize` and `/detokenize`, with the field names of both vLLM and llama.cpp."""

from modelbay.engine.api.call import read_ids
from modelbay.engine.api.limits import prompt_limit
from modelbay.engine.api.prompt import Chat
from modelbay.engine.api.tools.tool_set import ToolSet
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.json_types import JsonObject
from modelbay.text.encoding import PromptLimit


def tokenize(model: RunningModel, fields: Fields) -> JsonObject:
    given = [name for name in ("prompt", "content", "messages") if name in fields]
    if len(given) != 1:
        raise RequestError("Give exactly one of prompt, content and messages.", param="prompt")
    limit = prompt_limit(model, name := given[0], past_context=True)
    if name == "messages":
        ids = _chat_ids(model, fields, limit)
    else:
        framed = (
            fields.flag("add_special_tokens", True)
            if name == "prompt"
            else fields.flag("add_special")
        )
        ids = model.tokenizer._encode_within(fields.text(name), limit, framed)
    if len(ids) > limit.tokens:
        raise limit.exceeded()
    fields.ignore("model", "user", "cache_salt")
    fields.finish()
    return {"tokens": ids, "count": len(ids), "max_model_len": model.budget.context}


def detokenize(model: RunningModel, fields: Fields) -> JsonObject:
    given, limit = fields.get("tokens"), prompt_limit(model, "tokens", past_context=True)
    if isinstance(given, list) and len(given) > limit.tokens:
        raise limit.exceeded()
    if (ids := read_ids(given)) is None:
        raise fields.error("tokens", "must be a list of token ids")
    model.check_ids(ids, "tokens")
    text = model.tokenizer.decode(ids, fields.flag("skip_special_tokens"))
    fields.ignore("model", "user", "cache_salt")
    fields.finish()
    return {"prompt": text, "content": text}


def _chat_ids(model: RunningModel, fields: Fields, limit: PromptLimit) -> list[int]:
    chat = Chat.read(fields)
    if chat.pictures:
        raise RequestError(
            "A picture has no token ids. To count its tokens, ask for a chat completion with "
            "max_tokens 0.",
            param="messages",
        )
    offer = ToolSet.read(fields)
    endless = model.longest > model.budget.context
    parts, _ = chat.encode(
        model.tokenizer, offer.tools if offer else None, limit, system_first=endless
    )
    return [part for part in parts if isinstance(part, int)]
