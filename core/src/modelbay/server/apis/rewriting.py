"""Builds a request for the engine out of one in another API."""

import bisect
import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from modelbay.engine.api.call import ApiCall
from modelbay.engine.batching.loop import cancel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.server.apis.answer import Question
from modelbay.server.apis.history import ChatBuilder
from modelbay.server.tokens import tokenize
from modelbay.text.messages import check_text

_WITHOUT_A_PLACE = ("n", "messages", "tools", "functions", "function_call", "return_token_ids")
"""The chat route's fields that another API could not show the effect of, or has its own way for."""
_SHAPE_THE_PROMPT = (
    *("messages", "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"),
    *("continue_final_message", "allow_control_tokens"),
)
_VENDOR_TOOLS = re.compile(
    "web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution|image_generation"
    "|computer|browser|text_editor|apply_patch|local_shell|shell|bash|memory|mcp"
)


class Rewritten:
    """`values` is the engine's request, and `fields` the client's."""

    def __init__(self, question: Question, names: Mapping[str, str] | None = None) -> None:
        """`names` has the client's name for each of the engine's fields, where they differ."""
        self.question, self.fields = question, question.read(question.values)
        self.fields.ignore("model")
        self.kind = "chat"
        self.values: dict[str, Any] = {}
        self.chat = ChatBuilder(question)
        self.may_truncate = False
        self._names = dict(names or {})
        self._tools: list[dict[str, Any]] = []

    def set(self, **values: Any) -> None:
        self.values |= {name: value for name, value in values.items() if value is not None}

    def pass_on(self, fields: Fields) -> None:
        """Unread fields are the engine's own, such as `seed`, or else it refuses them."""
        for name, value in fields.unread().items():
            if name in _WITHOUT_A_PLACE or name in self.values:
                raise fields.error(name, "is not supported on this route; leave it out")
            self.values[name] = value
            self._names[name] = f"{fields.place}.{name}".removeprefix(".")

    def add_tool(self, tool: Fields, name: str, description: Any, schema: tuple[str, Any]) -> None:
        """`schema` has the client's name for the field that holds it, and its value."""
        ours = f"tools[{len(self._tools)}].function"
        self._names |= {ours: tool.place, f"{ours}.parameters": f"{tool.place}.{schema[0]}"}
        function = {"name": name, "description": description, "parameters": schema[1]}
        function["strict"] = tool.flag("strict") or None
        function = {key: value for key, value in function.items() if value is not None}
        self._tools.append({"type": "function", "function": function})
        self.values["tools"] = self._tools

    def leave_out(self, kind: str) -> None:
        """Drop a tool that only its vendor can run or has taught to its models, or a use of one."""
        name = match[0] if (match := _VENDOR_TOOLS.match(kind)) else "a tool of an unknown type"
        self.question.notice(f"Left out {name}, which needs its vendor's service or models.")

    def start(self) -> ApiCall:
        """A reply is always streamed from the engine, so that a whole one cannot differ."""
        if self.kind != "embeddings":
            self.set(stream=True, stream_options={"include_usage": True})
        with self._in_the_clients_words():
            try:
                return self.question.call(self.kind, self._request(self.chat.messages))
            except RequestError as error:
                if not (self.may_truncate and error.code == "context_length_exceeded"):
                    raise
            self._drop_oldest_turns()
            return self.question.call(self.kind, self._request(self.chat.messages))

    def count_tokens(self) -> int:
        with self._in_the_clients_words():
            return self._count(self.chat.messages)

    def _request(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        return self.values | {"messages": messages} if self.kind == "chat" else self.values

    def _count(self, messages: list[dict[str, Any]]) -> int:
        request = {k: v for k, v in self._request(messages).items() if k in _SHAPE_THE_PROMPT}
        parts = (part for message in messages for part in message.get("content", ()))
        if all(part["type"] == "text" for part in parts):  # This also counts past the context.
            return int(tokenize(self.question.model, self.question.engine_fields(request))["count"])
        jobs = self.question.call("chat", request).jobs
        cancel(jobs)
        return jobs[0].prompt_tokens

    def _drop_oldest_turns(self) -> None:
        """As few as leave room for a reply. System messages and the last turn stay."""
        context = self.question.model.budget.context
        asked = self.values.get("max_tokens")
        room = min(asked, context // 4) if type(asked) is int and asked > 0 else context // 4

        def fits(start: int) -> bool:
            try:
                return self._count(self.chat.from_turn(start)) + room <= context
            except RequestError as error:
                if error.code != "context_length_exceeded":
                    raise
                return False

        if starts := self.chat.turn_starts():
            first = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
            self.chat.messages = self.chat.from_turn(starts[first])
            self.question.notice("Left out the oldest turns, which did not fit in the context.")

    @contextlib.contextmanager
    def _in_the_clients_words(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            param, message = error.param or "", str(error)
            starts = [param[: end.start()] for end in re.finditer(r"[.\[]|$", param)]
            if (ours := next((s for s in reversed(starts) if s in self._names), None)) is None:
                raise
            theirs = self._names[ours]
            message = theirs + message[len(ours) :] if message.startswith(ours) else message
            raise RequestError(
                message, param=theirs + param[len(ours) :], code=error.code
            ) from None


def required_text(fields: Fields, name: str) -> str:
    if (text := fields.text(name)) is None:
        raise fields.error(name, "is required")
    try:
        return check_text(text, "It")
    except RequestError:
        raise fields.error(name, "is not valid Unicode: it has half a character") from None
