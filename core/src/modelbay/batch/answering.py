"""Runs a batch's unanswered lines, with enough in flight to keep the engine's batch full."""

import asyncio
import collections
from collections.abc import Callable, Iterable, Mapping

import attrs

from modelbay import progress
from modelbay.batch.lines import Line, Lines
from modelbay.batch.results import Results
from modelbay.engine.api.asynchronous import AsyncEngine
from modelbay.engine.mlc_names import request_fields
from modelbay.errors import RequestError
from modelbay.json_types import Json, JsonObject
from modelbay.loading.options import Options
from modelbay.server.encoding import encode_reply
from modelbay.server.failure import HttpError
from modelbay.server.settings import ServedModel

_WAITING_CHARACTERS = 256 << 20


@attrs.frozen(kw_only=True)
class Defaults:
    """The values that the command's flags give to lines that do not set their own."""

    sampling: Mapping[str, object]
    system: str | None
    allow_control_tokens: bool


@attrs.define
class Tally:
    """The outcome of a batch, for its final report."""

    total: int
    earlier: int
    """The number of lines that an earlier run answered."""
    statuses: collections.Counter[int] = attrs.field(factory=collections.Counter)
    """How many of this run's lines ended with each HTTP status."""
    first_error: str | None = None

    @property
    def failed(self) -> int:
        return self.statuses.total() - self.statuses[200]


def run_batch(
    model: ServedModel, defaults: Defaults, lines: Lines, results: Results, *, resume: bool
) -> Tally:
    keys = dict.fromkeys(line.key for line in lines)
    if not keys:
        raise RequestError("The input is empty. Put a request or a prompt on each line.")
    if resume:
        results.resume(keys)
    tally = Tally(len(keys), len(results))
    if tally.earlier:
        progress.notice(f"{tally.earlier:,} of {tally.total:,} lines were answered earlier.")
    if tally.earlier < tally.total:
        engine = AsyncEngine(model.source, **model.options)
        results.arrange(keys)  # Only now, so that a model that cannot load costs no result.
        asyncio.run(_Batch(engine, model, defaults).run(lines, results, tally))
    results.arrange(line.key for line in lines)
    return tally


class _Batch:
    def __init__(self, engine: AsyncEngine, model: ServedModel, defaults: Defaults) -> None:
        self._engine, self._model, self._defaults = engine, model, defaults
        self._at_once = 2 * Options.read(model.options).max_num_sequence

    async def run(self, lines: Lines, results: Results, tally: Tally) -> None:
        def keep(line: Line, outcome: bytes | HttpError | None) -> None:
            results.add(line, outcome)
            status = 200 if isinstance(outcome, bytes) else getattr(outcome, "status", 400)
            tally.statuses[status] += 1
            if not isinstance(outcome, bytes) and tally.first_error is None:
                tally.first_error = line.fault or f"Line {line.number}: {outcome}"
            bar.update()

        async with self._engine:
            with progress.bar("Answering", tally.total, initial=tally.earlier, unit="line") as bar:
                await self._answer_all((line for line in lines if line not in results), keep)

    async def _answer_all(
        self, lines: Iterable[Line], keep: Callable[[Line, bytes | HttpError | None], None]
    ) -> None:
        running: dict[asyncio.Task[bytes | HttpError], Line] = {}
        refused: list[Line] = []

        async def collect() -> None:
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                line, outcome = running.pop(task), task.result()
                if isinstance(outcome, HttpError) and outcome.code == "overloaded":
                    refused.append(line)
                else:
                    keep(line, outcome)

        async def catch_up() -> None:
            """Finish the running lines, then retry one by one those that the engine refused."""
            while running:
                await collect()
            while refused:
                keep(line := refused.pop(), await self._answer(line))

        for line in lines:
            if line.fault:
                keep(line, None)
                continue
            running[asyncio.create_task(self._answer(line))] = line
            while len(running) >= self._at_once or _size(running.values()) > _WAITING_CHARACTERS:
                await collect()
            if refused:
                await catch_up()
        await catch_up()

    async def _answer(self, line: Line) -> bytes | HttpError:
        engine = self._engine
        try:
            call, body = self._request(line)
            endpoint = engine.chat.completions if call == "chat" else getattr(engine, call)
            return encode_reply(await endpoint.create(extra_body=body))
        except Exception as error:
            return HttpError.of(error)

    def _request(self, line: Line) -> tuple[str, JsonObject]:
        call, body, defaults = line.call, request_fields(line.body), self._defaults
        for name in ("stream", "stream_options", "request_id"):  # They change no reply.
            body.pop(name, None)
        if call is None:
            chats = self._engine.tokenizer.has_chat_template or defaults.system is not None
            call = "chat" if chats else "completions"
            if chats:
                turns = (("system", defaults.system), ("user", body.pop("prompt")))
                body["messages"] = [{"role": r, "content": t} for r, t in turns if t is not None]
        usual = {} if call in ("embeddings", "rerank") else dict(defaults.sampling)
        if call == "chat":
            usual["allow_control_tokens"] = defaults.allow_control_tokens
        given = {name: value for name, value in body.items() if value is not None}
        return call, usual | given | {"model": self._id_for(body.get("model"))}

    def _id_for(self, name: Json) -> str:
        """The model or adapter that serves a line whose `model` is `name`.

        Most unknown names are accepted, since a file written for OpenAI names one of its models. As
        in the server, a hub id, a path, or any name where there are adapters must match.
        """
        model = self._model
        if not isinstance(name, str):
            return model.name
        if name and (model.adapters or "/" in name) and not model.answers_to(name):
            message = (
                f"The model {name!r:.200} is not in this batch. Leave it out, or choose from: "
                f"{', '.join([model.name, *model.adapters])}."
            )
            raise HttpError(404, message, "model_not_found", "model")
        return model.id_for(name)


def _size(lines: Iterable[Line]) -> int:
    return sum(line.size for line in lines)
