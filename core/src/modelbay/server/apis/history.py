"""Builds the messages of an OpenAI chat from another API's items or blocks."""

from modelbay.json_types import JsonObject
from modelbay.server.apis.responder import IncomingRequest

Part = JsonObject


class ChatBuilder:
    def __init__(self, incoming: IncomingRequest) -> None:
        self._incoming = incoming
        self.messages: list[JsonObject] = []

    @property
    def ends_in_a_reply(self) -> bool:
        """Whether the last message is the assistant's text, which the model should continue."""
        is_text = self._last_is("content") and not self._last_is("tool_calls")
        return is_text and self.messages[-1]["role"] == "assistant"

    def add_message(self, role: str, parts: list[Part]) -> None:
        self.messages.append({"role": role, "content": parts or ""})

    def add_thinking(self, text: str) -> None:
        turn = self._turn(ended_by=("content", "tool_calls"))
        turn["reasoning_content"] = "\n".join(filter(None, [turn.get("reasoning_content"), text]))

    def add_text(self, parts: list[Part]) -> None:
        if parts:
            self._turn().setdefault("content", []).extend(parts)

    def add_call(self, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def add_result(self, id: str | None, parts: list[Part], name: str | None = None) -> None:
        """Add a tool's result. Templates have no place for its pictures, so a user message follows.

        A text model is told that there was a picture. An agent cannot take a result back, so a
        refusal would fail every later request.
        """
        texts = [part for part in parts if part["type"] == "text"]
        pictures = [part for part in parts if part["type"] != "text"]
        if pictures and not self._incoming.model.takes_pictures:
            self._incoming.notice("Left out a picture in a tool's result: this is a text model.")
            texts.append(text_part("[A picture, which you cannot see.]"))
            pictures = []
        result = {"role": "tool", "tool_call_id": id, "name": name, "content": texts or ""}
        # Results must directly follow their calls, so earlier results' pictures move after this.
        shown = self.messages.pop()["content"] if self._last_is("from_tools") else []
        self.messages.append(result)
        if shown or pictures:
            shown += pictures
            self.messages.append({"role": "user", "content": shown, "from_tools": True})

    def turn_starts(self) -> list[int]:
        """The indices at which the chat can be cut without separating a call from its result."""
        numbered = enumerate(self.messages)
        return [i for i, m in numbered if m["role"] == "user" and not m.get("from_tools")]

    def from_turn(self, start: int) -> list[JsonObject]:
        """The messages from `start` on, after any system messages that came before."""
        return [m for m in self.messages[:start] if m["role"] == "system"] + self.messages[start:]

    def _last_is(self, key: str) -> bool:
        return bool(self.messages and self.messages[-1].get(key))

    def _turn(self, ended_by: tuple[str, ...] = ()) -> JsonObject:
        """The assistant message being built. A new one starts if it has any key of `ended_by`."""
        going_on = self.messages and self.messages[-1]["role"] == "assistant"
        if not going_on or any(map(self._last_is, ended_by)):
            self.messages.append({"role": "assistant"})
        return self.messages[-1]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def picture_part(url: str, detail: str | None = None) -> Part:
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


def base64_picture_part(data: str) -> Part:
    return picture_part(f"data:;base64,{data}")
