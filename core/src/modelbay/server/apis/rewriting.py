"""Builds a request for the engine out of one in another API."""

import bisect
import contextlib
import re
from collections.abc import Iterator, Mapping

from modelbay.engine.api.call import ApiCall
from modelbay.engine.batching.loop import cancel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.json_types import Json, JsonObject
from modelbay.server.apis.history import ChatBuilder
from modelbay.server.apis.responder import IncomingRequest
from modelbay.server.tokens import tokenize
from modelbay.text.messages import check_text

_NOT_PASSED_ON = ("n", "messages", "tools", "functions", "function_call", "return_token_ids")
"""Chat fields that other APIs may not pass through: they could not show the effect, or have their
own field for it."""
_PROMPT_FIELDS = (
    *("messages", "tools", "tool_choice", "reasoning_effort", "chat_template_kwargs"),
    *("continue_final_message", "allow_control_tokens"),
)
_VENDOR_TOOLS = re.compile(
    "web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution|image_generation"
    "|computer|browser|text_editor|apply_patch|local_shell|shell|bash|memory|mcp"
)


class RewrittenRequest:
    """A request in another API, being rewritten for the engine.

    `fields` reads the client's request, and `values` and `chat` collect the engine's.
    """

    def __init__(self, incoming: IncomingRequest, names: Mapping[str, str] | None = None) -> None:
        """`names` maps the engine's field names to the client's, for error messages."""
        self.incoming, self.fields = incoming, incoming.read(incoming.values)
        self.fields.ignore("model")
        self.kind = "chat"
        self.values: JsonObject = {}
        self.chat = ChatBuilder(incoming)
        self.may_truncate = False
        self._names = dict(names or {})
        self._tools: list[JsonObject] = []

    def set(self, **values: object) -> None:
        self.values |= {name: value for name, value in values.items() if value is not None}

    def pass_on(self, fields: Fields) -> None:
        """Pass unread fields, such as `seed`, through to the engine, which refuses unknown ones."""
        for name, value in fields.unread().items():
            if name in _NOT_PASSED_ON or name in self.values:
                raise fields.error(name, "is not supported on this route; leave it out")
            self.values[name] = value
            self._names[name] = f"{fields.place}.{name}".removeprefix(".")

    def add_tool(
        self, tool: Fields, name: str, description: str | None, schema: tuple[str, Json]
    ) -> None:
        """`schema` is the client's name for the field with the JSON schema, and that schema."""
        ours = f"tools[{len(self._tools)}].function"
        self._names |= {ours: tool.place, f"{ours}.parameters": f"{tool.place}.{schema[0]}"}
        function: JsonObject = {"name": name, "description": description, "parameters": schema[1]}
        function["strict"] = tool.flag("strict") or None
        function = {key: value for key, value in function.items() if value is not None}
        self._tools.append({"type": "function", "function": function})
        self.values["tools"] = self._tools

    def leave_out(self, kind: str) -> None:
        """Drop a vendor's built-in tool, or a use of one, with a notice. Only the vendor can run
        it, or has trained its models on it."""
        name = match[0] if (match := _VENDOR_TOOLS.match(kind)) else "a tool of an unknown type"
        self.incoming.notice(f"Left out {name}, which needs its vendor's service or models.")

    def start(self) -> ApiCall:
        """Make the engine call. It always streams, so a whole reply cannot differ from a stream."""
        if self.kind != "embeddings":
            self.set(stream=True, stream_options={"include_usage": True})
        with self._with_client_field_names():
            try:
                return self.incoming.call(self.kind, self._request(self.chat.messages))
            except RequestError as error:
                if not (self.may_truncate and error.code == "context_length_exceeded"):
                    raise
            self._drop_oldest_turns()
            return self.incoming.call(self.kind, self._request(self.chat.messages))

    def count_tokens(self) -> int:
        with self._with_client_field_names():
            return self._count(self.chat.messages)

    def _request(self, messages: list[JsonObject]) -> JsonObject:
        return self.values | {"messages": messages} if self.kind == "chat" else self.values

    def _count(self, messages: list[JsonObject]) -> int:
        request = {k: v for k, v in self._request(messages).items() if k in _PROMPT_FIELDS}
        parts = (part for message in messages for part in message.get("content", ()))
        if all(part["type"] == "text" for part in parts):  # This also counts past the context.
            return int(tokenize(self.incoming.model, self.incoming.engine_fields(request))["count"])
        jobs = self.incoming.call("chat", request).jobs
        cancel(jobs)
        return jobs[0].prompt_tokens

    def _drop_oldest_turns(self) -> None:
        """Drop the fewest turns that leave room for a reply. System messages and the last turn
        always stay."""
        context = self.incoming.model.budget.context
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
            self.incoming.notice("Left out the oldest turns, which did not fit in the context.")

    @contextlib.contextmanager
    def _with_client_field_names(self) -> Iterator[None]:
        """Rename the field in an engine's error to what the client's API calls it."""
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
