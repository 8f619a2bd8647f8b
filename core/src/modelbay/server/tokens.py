"""`/tokenize` and `/detokenize`, with the field names of both vLLM and llama.cpp."""

from typing import Any

from modelbay.engine.api.call import read_ids
from modelbay.engine.api.tools.describe import fit_to_template
from modelbay.engine.api.tools.offer import Offer
from modelbay.engine.fields import Fields
from modelbay.engine.model import LoadedModel
from modelbay.errors import RequestError
from modelbay.text.messages import read_messages


def tokenize(model: LoadedModel, fields: Fields) -> dict[str, Any]:
    if sum(name in fields for name in ("prompt", "content", "messages")) != 1:
        raise RequestError("Give exactly one of prompt, content and messages.", param="prompt")
    if "messages" in fields:
        ids = _chat_ids(model, fields)
    elif "prompt" in fields:
        ids = model.tokenizer.encode(fields.text("prompt"), fields.flag("add_special_tokens", True))
    else:
        ids = model.tokenizer.encode(fields.text("content"), fields.flag("add_special"))
    fields.ignore("model")
    fields.finish()
    return {"tokens": ids, "count": len(ids), "max_model_len": model.budget.context}


def detokenize(model: LoadedModel, fields: Fields) -> dict[str, Any]:
    if (ids := read_ids(fields.get("tokens"))) is None:
        raise fields.error("tokens", "must be a list of token ids")
    model.check_ids(ids, "tokens")
    text = model.tokenizer.decode(ids, fields.flag("skip_special_tokens"))
    fields.ignore("model")
    fields.finish()
    return {"prompt": text, "content": text}


def _chat_ids(model: LoadedModel, fields: Fields) -> list[int]:
    messages, pictures = read_messages(fields.get("messages"))
    if pictures:
        raise RequestError(
            "A picture has no token ids. To count its tokens, ask for a chat completion with "
            "max_tokens 0.",
            param="messages",
        )
    fields.only("add_generation_prompt", True)
    offer = Offer.read(fields)
    fitted = fit_to_template(model.tokenizer, messages, offer.tools if offer else None)
    return model.tokenizer.apply_chat_template(*fitted)
