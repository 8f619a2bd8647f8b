"""Rewrites a request to Ollama's API as a chat, a completion or an embeddings request."""

import collections
import json

from modelbay.fields import Fields
from modelbay.server.apis.history import Part, base64_picture_part, text_part
from modelbay.server.apis.responder import IncomingRequest
from modelbay.server.apis.rewriting import RewrittenRequest, required_text

_NAMES = {
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    "reasoning_effort": "think",
    "response_format": "format",
    "response_format.json_schema.schema": "format",
}
_FOR_LOADING = (
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram"),
    *("f16_kv", "logits_all", "vocab_only", "use_mmap", "use_mlock", "embedding_only"),
)
"""Options about loading a model. They are ignored: the server's operator decides that."""


def read_chat(incoming: IncomingRequest) -> RewrittenRequest:
    request = _generating(incoming)
    fields = request.fields
    _read_messages(request, fields.sections("messages"))
    request.set(continue_final_message=request.chat.ends_in_a_reply or None)
    request.set(tools=fields.get("tools"))
    request.may_truncate = fields.flag("truncate")
    return _with_options(request)


def read_generate(incoming: IncomingRequest) -> RewrittenRequest:
    request = _generating(incoming)
    fields = request.fields
    prompt = required_text(fields, "prompt") if "prompt" in fields else ""
    system, suffix, pictures = fields.text("system"), fields.text("suffix"), _pictures(fields)
    fields.only("template", "")
    if fields.get("context"):
        raise fields.error("context", "is not supported; use /api/chat for a conversation")
    if not (fields.flag("raw") or suffix) and incoming.model.tokenizer.has_chat_template:
        if system:
            request.chat.add_message("system", [text_part(required_text(fields, "system"))])
        request.chat.add_message("user", [*pictures, text_part(prompt)])
    elif pictures or system:
        reason = "needs a chat template, so it cannot go with raw, suffix or a model without one"
        raise fields.error("images" if pictures else "system", reason)
    else:
        request.kind = "completions"
        request.set(prompt=prompt, suffix=suffix or None)
    return _with_options(request)


def read_embed(incoming: IncomingRequest, name: str) -> RewrittenRequest:
    request = RewrittenRequest(incoming, {"input": name})
    request.kind, fields = "embeddings", request.fields
    request.set(
        input=fields.get(name),
        dimensions=fields.integer("dimensions", 0, 0) or None,
        truncate_prompt_tokens=-1 if fields.flag("truncate") else None,
    )
    fields.ignore("options", "keep_alive")
    fields.finish()
    return request


def _generating(incoming: IncomingRequest) -> RewrittenRequest:
    request = RewrittenRequest(incoming, _NAMES)
    request.fields.ignore("stream", "keep_alive", "truncate", "shift")
    return request


def _read_messages(request: RewrittenRequest, messages: list[Fields]) -> None:
    """Tool calls may lack ids here. A result then belongs to the oldest unanswered call of the tool
    that it names, or of the first tool with such a call."""
    waiting: dict[str, collections.deque[str]] = {}
    for number, message in enumerate(messages):
        role = required_text(message, "role").lower()
        text = required_text(message, "content") if "content" in message else ""
        parts = _pictures(message) + ([text_part(text)] if text else [])
        if role == "tool":
            name = message.text("tool_name") or message.text("name") or next(iter(waiting), None)
            id = waiting[name].popleft() if name in waiting else None
            if name in waiting and not waiting[name]:
                del waiting[name]
            request.chat.add_result(message.text("tool_call_id") or id, parts, name)
        elif role == "assistant":
            waiting = {}
            if message.text("thinking"):
                request.chat.add_thinking(required_text(message, "thinking"))
            request.chat.add_text(parts)
            for index, call in enumerate(message.sections("tool_calls")):
                function, id = call.section("function"), call.text("id") or f"call_{number}_{index}"
                name, arguments = required_text(function, "name"), function.get("arguments", {})
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                request.chat.add_call(id, name, arguments)
                waiting.setdefault(name, collections.deque()).append(id)
        else:
            request.chat.add_message(role, parts)


def _pictures(fields: Fields) -> list[Part]:
    pictures = fields.get("images", [])
    if not isinstance(pictures, list) or not all(isinstance(each, str) for each in pictures):
        raise fields.error("images", "must be a list of pictures in base64")
    return list(map(base64_picture_part, pictures))


def _with_options(request: RewrittenRequest) -> RewrittenRequest:
    """Read the fields that chat and generate share: `format`, `think`, logprobs and `options`."""
    fields, options = request.fields, request.fields.section("options")
    match fields.get("format", ""):
        case "":
            pass
        case "json":
            request.set(response_format={"type": "json_object"})
        case dict(schema):
            request.set(response_format={"type": "json_schema", "json_schema": {"schema": schema}})
        case _:
            raise fields.error("format", 'must be "json" or a JSON schema')
    if not isinstance(think := fields.get("think"), bool | str | None):
        raise fields.error("think", "must be true, false or a level such as low")
    scored, top = fields.flag("logprobs"), fields.integer("top_logprobs", 0, 0)
    if request.kind == "chat":
        request.set(reasoning_effort={True: "medium", False: "none"}.get(think, think))  # type: ignore[arg-type]
        request.set(logprobs=scored or None, top_logprobs=top or None)
    elif scored:
        request.set(logprobs=top)
    limit, seed = options.integer("num_predict", None, -2), options.integer("seed", -1, -(2**63))
    request.set(
        max_tokens=None if limit is None else limit if limit > 0 else -1,
        seed=None if seed == -1 else seed,
    )
    window, penalty = options.integer("repeat_last_n", -1, -1), options.get("repeat_penalty")
    request.set(repetition_penalty=penalty if window else 1)
    if window > 0 and penalty not in (None, 1):
        request.incoming.notice(
            "repeat_penalty holds for the whole context, not for repeat_last_n."
        )
    options.only("mirostat", 0)
    options.only("tfs_z", 1)
    options.ignore("mirostat_tau", "mirostat_eta", "penalize_newline", *_FOR_LOADING)
    request.pass_on(options)
    request.pass_on(fields)
    return request
