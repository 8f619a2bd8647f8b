"""The driver's side of a model whose blocks run on workers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from modelbay.cluster.crew import Crew, Sent
from modelbay.manifest import Manifest
from modelbay.pipeline.prepare import Prepared
from modelbay.plugin import Rope
from modelbay.runtime.runner import Chunk, Runner


class ClusterRunner:
    """Unlike a `Runner`'s, its calls return at once. Every worker takes steps in the order sent.

    The embedding stays here. A step reads only a few of its rows, and one that is tied to the head
    would otherwise take a worker's memory twice.
    """

    def __init__(self, prepared: Prepared, crew: Crew, pages: int, chooses_tokens: bool) -> None:
        self.chooses_tokens = chooses_tokens
        whole = prepared.library.manifest
        front = attrs.evolve(whole, blocks=[], finish=None, head=None, picture=None)
        library = attrs.evolve(prepared.library, manifest=front)
        self._front: Runner = attrs.evolve(prepared, library=library).start(pages)
        self._crew, self._ropes = crew, _ropes(whole)
        shards = crew.members[0].part.split.shards
        self._stages = [crew.members[n : n + shards] for n in range(0, len(crew.members), shards)]

    def is_long(self, length: int) -> bool:
        return any(rope.is_long(length) for rope in self._ropes)

    def forward(self, chunks: Sequence[Chunk]) -> list[Sent]:
        hidden: Any = self._front.to_host(self._front.forward(chunks))
        bare, calls = [attrs.evolve(chunk, embedded=()) for chunk in chunks], []
        for stage in self._stages:
            hidden, *others = (self._crew.send(member, "forward", bare, hidden) for member in stage)
            calls += others  # Rows between stages are not fetched; a failure travels with them.
        return [hidden, *calls]

    def later(self, method: str, x: list[Sent], *arguments: Any) -> Callable[[], Any]:
        """Ask now, before the next step, for what `Runner.method` makes of this one."""
        calls = [self._crew.send(member, "read", method, *arguments) for member in self._stages[-1]]

        def result() -> Any:
            value = self._crew.results([*calls, *x])[0]
            return (
                np.array(value) if isinstance(value, np.ndarray) else value
            )  # Ray's is read-only.

        return result

    def wait(self, x: list[Sent]) -> None:
        self._crew.results(x)

    def close(self) -> None:
        self._crew.close()

    def embed_picture(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.array(self._crew.ask(self._stages[0][0], "embed_picture", dict(arrays)))


def _ropes(manifest: Manifest) -> list[Rope]:
    needs = [need for call in manifest.blocks for need in call.inputs if need["kind"] == "angles"]
    return [Rope(**need["rope"]) for n, need in enumerate(needs) if need not in needs[:n]]
