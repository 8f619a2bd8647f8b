"""Reads tool calls in any `ToolSyntax`."""

import json
import re
from collections.abc import Callable, Mapping

from modelbay.json_types import Json
from modelbay.plugin import ToolSyntax
from modelbay.text.reply.format import ID, TAG, words
from modelbay.text.reply.literals import LiteralReader, as_json, escaped
from modelbay.text.reply.output import EventBuffer
from modelbay.text.reply.scanner import MismatchError, Reading, Scanner
from modelbay.text.reply.schema_types import argument_types, typed

Schemas = Mapping[str, Mapping[str, Json]]
"""For each tool that may be called, the schema of its arguments."""

_BETWEEN_CALLS = re.compile(r"[\s;]*")
_LONGEST_CONSTANT = 16
"""A longer value cannot be a boolean or null, even with some whitespace around it."""


class CallReader:
    """Parses tool calls from a `Scanner` into an `EventBuffer`. It accepts up to `most` calls."""

    def __init__(
        self,
        scanner: Scanner,
        output: EventBuffer,
        syntax: ToolSyntax,
        schemas: Schemas,
        most: float,
    ) -> None:
        self._scanner, self._output, self._syntax = scanner, output, syntax
        self._schemas, self._most = schemas, most
        self._names = sorted(schemas, key=len, reverse=True)
        quote = syntax.quote if syntax.form == "braces" else '"'
        self._literals = LiteralReader(scanner, quote, loose_quotes=syntax.form == "python")
        self._types: dict[tuple[str, str], set[str]] = {}
        self.broken = False
        """Whether a call was reported and then never completed."""

    def entries(self, lenient: bool) -> dict[str, str]:
        """The marks that can open the first call, each under its first word.

        Models often skip an outer mark. If `lenient`, an inner tag is therefore enough.
        """
        parts = words(self._syntax.opening + self._syntax.start)
        inner = [i for i, word in enumerate(parts) if re.match(rf"{TAG}|<\w+=", word)]
        starts = [0, *inner] if lenient else [0]
        return {parts[i]: " ".join(parts[i:]) for i in reversed(starts)} if parts else {}

    def attempt(self, reader: Callable[[], Reading[None]]) -> Reading[str]:
        """Run a reader of calls. Returns any consumed text that proved to be no call."""
        scanner, output = self._scanner, self._output
        scanner.record = []
        try:
            yield from reader()
            unread = ""
        except MismatchError:
            unread = "" if output.calling else "".join(scanner.record)
            self.broken |= output.calling
            output.drop_call()
        scanner.record = None
        return unread

    def run(self, entry: str) -> Reading[None]:
        """Read consecutive calls, the first of which opens with the mark `entry`."""
        scanner, syntax = self._scanner, self._syntax
        again = (syntax.separator or "") + syntax.start
        yield from scanner.expect(entry)
        while True:
            yield from self._body()
            yield from scanner.accept_words(syntax.end)
            yield from scanner.span(_BETWEEN_CALLS)
            self._drop_consumed()
            closing, following = words(syntax.closing)[:1], words(again)[:1]
            first = yield from scanner.sees(*sorted({*closing, *following}, key=len, reverse=True))
            if first and first not in following:
                yield from scanner.accept_words(syntax.closing)
                yield from scanner.blank()
                return
            if not first and (following or not (yield from scanner.peek())):
                return
            yield from scanner.expect(again)

    def named(self, name: str) -> Reading[None]:
        """Read the JSON arguments of a call whose name is already known."""
        self._name(name)
        yield from self._json_arguments()
        self._finish()

    def _body(self) -> Reading[None]:
        scanner, form = self._scanner, self._syntax.form
        yield from scanner.blank()
        if form not in ("object", "array", "python"):
            yield from self._after_name((yield from self._read_name()))
            return
        one, before = self._python if form == "python" else self._object, self._output.calls
        if not (yield from scanner.accept("[")):
            yield from one()
            return
        yield from self._literals.each("]", one, len)
        if self._output.calls == before:
            raise MismatchError

    def _after_name(self, name: str) -> Reading[None]:
        scanner, syntax = self._scanner, self._syntax
        if syntax.form == "braces":
            yield from scanner.expect("{")
            yield from self._literals.members("}", self._output.arguments)
        elif syntax.form == "tags":
            yield from scanner.expect(syntax.after_name)
            yield from self._tags(name)
        else:
            if syntax.after_name == "\n" and "\n" not in (yield from scanner.blank()):
                raise MismatchError
            yield from self._after_name_mark()
            yield from self._json_arguments()
        self._finish()

    def _after_name_mark(self) -> Reading[None]:
        """Consume the mark after a name. A model may omit its id, and the tag before the id."""
        parts = words(self._syntax.after_name)
        short = parts[parts.index(ID) + 1 :] if ID in parts else ()
        yield from self._scanner.blank()
        skips = short and (yield from self._scanner.sees(short[0]))
        yield from self._scanner.expect(" ".join(short if skips else parts))

    def _python(self) -> Reading[None]:
        yield from self._read_name()
        yield from self._scanner.expect("(")
        yield from self._literals.members(")", self._output.arguments)
        self._finish()

    def _object(self) -> Reading[None]:
        syntax, found = self._syntax, set()

        def member() -> Reading[None]:
            key = json.loads((yield from self._literals.key()))
            is_arguments = key in (syntax.arguments_key, "arguments", "parameters")
            if is_arguments and "arguments" not in found:
                found.add("arguments")
                yield from self._json_arguments()
                return
            written: list[str] = []
            yield from self._literals.value(written.append)
            if key == syntax.name_key and "name" not in found:
                found.add("name")
                self._name(json.loads("".join(written)))

        yield from self._scanner.expect("{")
        yield from self._literals.each("}", member, len)
        if "name" not in found:
            raise MismatchError
        if "arguments" not in found:
            self._output.arguments("{}")
        self._finish()

    def _json_arguments(self) -> Reading[None]:
        scanner, write = self._scanner, self._output.arguments
        yield from scanner.blank()
        if (yield from scanner.accept("{")):
            yield from self._literals.members("}", write)
            return
        written: list[str] = []
        yield from self._literals.value(written.append)
        value = json.loads("".join(written))  # Arguments may be a JSON string, as with OpenAI.
        if not isinstance(value, str | None) or (text := as_json(value or "{}"))[0] != "{":
            raise MismatchError
        write(text.encode(errors="backslashreplace").decode())

    def _tags(self, name: str) -> Reading[None]:
        scanner, syntax, write = self._scanner, self._syntax, self._output.arguments
        begins = words(syntax.before_key)[0]
        ends = words(syntax.end + syntax.closing)[:1]
        write("{")
        yield from scanner.blank()
        comma = ""
        while (yield from scanner.sees(begins)):
            yield from scanner.expect(syntax.before_key)
            written: list[str] = []
            yield from scanner.until([words(syntax.before_value)[0], "\n"], written.append)
            key = "".join(written).strip()
            types = yield from self._before_value(name, key)
            write(f'{comma}"{escaped(key)}": ')
            yield from self._unquoted(types, [begins, *ends])
            comma = ", "
        if ends and not (yield from scanner.sees(*ends)):
            raise MismatchError  # The call is cut off, and may lack arguments.
        write("}")

    def _before_value(self, name: str, key: str) -> Reading[set[str]]:
        """Consume the mark before a value, and return the JSON types that the value may have."""
        scanner, syntax = self._scanner, self._syntax
        if syntax.before_json is not None:
            marks = sorted([syntax.before_value, syntax.before_json], key=len, reverse=True)
            if (mark := (yield from scanner.accept(*marks))) is None:
                raise MismatchError
            return {"string"} if mark == syntax.before_value else {"object"}
        yield from scanner.expect(syntax.before_value)
        yield from scanner.accept(syntax.before_value[len(syntax.before_value.rstrip()) :])
        if (name, key) not in self._types:
            self._types[name, key] = argument_types(self._schemas[name], key)
        return self._types[name, key]

    def _unquoted(self, types: set[str], following: list[str]) -> Reading[None]:
        """Read an unquoted value, its end mark, and the whitespace after that.

        A long string is streamed. Json other value is held until its end, when its type is known.
        """
        scanner, write = self._scanner, self._output.arguments
        held: list[str] = []
        streams = "string" in types and types <= {"string", "boolean", "null"}
        length = 0

        def add(text: str) -> None:
            nonlocal length
            before, length = length, length + len(text)
            held.append(text)
            if streams and length > _LONGEST_CONSTANT:
                write(('"' if before <= _LONGEST_CONSTANT else "") + escaped("".join(held)))
                held.clear()

        end = self._syntax.after_value
        while mark := (yield from scanner.until([end.rstrip(), end.strip()], add)):
            scanner.take(len(mark))
            blank = yield from scanner.blank()
            if (yield from scanner.sees(*following)) or not (yield from scanner.peek()):
                streamed = streams and length > _LONGEST_CONSTANT
                write('"' if streamed else typed("".join(held), types))
                return
            add(mark + blank)  # The value only mentions the mark.
        raise MismatchError

    def _read_name(self) -> Reading[str]:
        name = yield from self._scanner.accept(*self._names)
        self._name(name)
        return name or ""

    def _name(self, name: object) -> None:
        if not (
            isinstance(name, str) and name in self._schemas and self._output.calls < self._most
        ):
            raise MismatchError
        self._output.name(name)

    def _finish(self) -> None:
        self._output.finish_call()
        self._drop_consumed()

    def _drop_consumed(self) -> None:
        """Drop the consumed text: it belongs to a call, so it will not come back as plain text."""
        self._scanner.record = []
