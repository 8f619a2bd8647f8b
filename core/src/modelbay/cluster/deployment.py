"""Bringing a prepared model onto workers: their code, their libraries, their weights."""

import collections
import contextlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import numpy as np

from modelbay import cache, progress
from modelbay.cluster import cutting, versions
from modelbay.cluster.crew import Crew, Member, Sent
from modelbay.cluster.errors import WorkerLostError
from modelbay.cluster.parts import Split
from modelbay.cluster.placement import Claim
from modelbay.cluster.runner import ClusterRunner
from modelbay.cluster.worker import Offer, Order
from modelbay.errors import ModelbayError, describe
from modelbay.pipeline.prepare import Prepared
from modelbay.quantization.schemes import Scheme

_SENT_AT_ONCE = 2


class Deployment:
    """Once it is made, each worker has compiled its part. `start` gives them their weights."""

    def __init__(self, prepared: Prepared, split: Split, claim: Claim) -> None:
        self._prepared, self._claim = prepared, claim
        self.threads = claim.threads
        self.crew = Crew(split.parts(prepared.library.manifest), claim)
        self._offers: dict[Member, Offer] = {}
        with progress.bar("Starting the workers", split.workers) as bar:
            self._with_each(self._compile, bar)
        targets = sorted({offer.manifest.target for offer in self._offers.values()})
        nodes = len({member.node for member in self.crew.members})
        progress.notice(
            f"Workers: {split.workers} ({', '.join(targets)}); nodes: {nodes}; "
            f"threads each: {claim.threads}."
        )

    def tightest_cache(self) -> tuple[int, int]:
        """For the worker with room for the fewest pages: a page's bytes, and its free bytes."""
        rooms = [(o.manifest.page_bytes, self._room(member)) for member, o in self._offers.items()]
        return max(rooms, key=lambda room: room[0] / max(room[1], 1))

    def start(self, pages: int) -> ClusterRunner:
        with progress.bar("Loading the workers", len(self._offers)) as bar:
            self._with_each(self._send_weights, bar)
        meeting = f"modelbay/{os.urandom(12).hex()}"
        self._with_each(lambda member: self.crew.ask(member, "start", pages, meeting))
        on_cards = all(offer.device.is_gpu for offer in self._offers.values())
        return ClusterRunner(self._prepared, self.crew, pages, chooses_tokens=on_cards)

    def report(self) -> list[dict[str, Any]]:
        """What each worker holds, and has used so far."""
        members = self.crew.members
        used = self.crew.results([self.crew.send(member, "report") for member in members])
        return [
            {
                "part": str(member.part),
                "node": member.node,
                "host": member.host,
                "pid": member.pid,
                "target": self._offers[member].manifest.target,
                "threads": self.threads,
                "blocks": len(member.part.blocks),
                "weight_bytes": self._offers[member].manifest.weight_bytes,
                **figures,
            }
            for member, figures in zip(members, used, strict=True)
        ]

    def _with_each(self, work: Callable[[Member], object], bar: Any = None) -> None:
        """Side by side: a worker may wait for another engine's, which fills the same cache."""

        def explained(member: Member) -> None:
            with _naming(member):
                work(member)

        with futures.ThreadPoolExecutor(len(self.crew.members)) as pool:
            try:
                for done in futures.as_completed(
                    pool.submit(explained, member) for member in self.crew.members
                ):
                    done.result()
                    if bar is not None:
                        bar.update()
            except BaseException:
                self.crew.close()
                raise

    def _compile(self, member: Member) -> None:
        source, scheme = self._prepared.source, self._prepared.scheme
        plugin = source.family.plugin.name
        member.node, member.host, member.pid, theirs = self.crew.ask(member, "introduce", plugin)
        versions.check_same(str(member), theirs, versions.installed(plugin))
        order = Order(
            name=source.name,
            model_type=source.model_type,
            plugin=plugin,
            config=pickle.dumps(source.config),
            scheme=Scheme(scheme.name, scheme.layout),  # The rounding may be a plugin's closure.
            device=self._claim.device,
            threads=self._claim.threads,
        )
        self._offers[member] = self.crew.ask(member, "compile", order, member.part)

    def _room(self, member: Member) -> int:
        """Its share of what the weights leave free."""
        offer = self._offers[member]
        on_cpu = [other for other, each in self._offers.items() if not each.device.is_gpu]
        sharing = [m for m in on_cpu if m.node == member.node] if member in on_cpu else [member]
        needed = sum(self._offers[other].manifest.weight_bytes for other in sharing)
        if needed > offer.free:
            raise ModelbayError(
                f"The weights on {member.host} take {progress.in_bytes(needed)}, but only "
                f"{progress.in_bytes(offer.free)} is free on {offer.device.name} there. Split the "
                "model over more machines, or choose a smaller quantization."
            )
        share = (offer.free - needed) // max(len(sharing), self._claim.crowd)
        return min(share, offer.device.largest_cache(offer.manifest))

    def _send_weights(self, member: Member) -> None:
        whole, file = self._prepared.library.manifest, self._prepared.weights
        part = self._offers[member].manifest
        cuts = [parameter for parameter in part.parameters if parameter.cut]
        code = cache.code_digest(Path(cutting.__file__))
        # The file's folder is named for all that its content depends on.
        key = cache.key_of("part", file.parent.name, part.weights, cuts, code)
        if self.crew.ask(member, "wants_weights", key):
            sent: collections.deque[Sent] = collections.deque()
            for pieces in _bundles(cutting.cut_weights(whole, file, part)):
                sent.append(self.crew.send(member, "write_weights", pieces))
                if len(sent) > _SENT_AT_ONCE:
                    self.crew.results([sent.popleft()])
            self.crew.results(sent)
        self.crew.ask(member, "seal_weights")


def _bundles(pieces: Iterable[tuple[int, np.ndarray]]) -> Iterator[list[tuple[int, np.ndarray]]]:
    bundle, size = [], 0
    for offset, piece in pieces:
        bundle.append((offset, piece))
        if (size := size + piece.nbytes) >= cutting.PIECE_BYTES:
            yield bundle
            bundle, size = [], 0
    yield bundle


@contextlib.contextmanager
def _naming(member: Member) -> Iterator[None]:
    try:
        yield
    except WorkerLostError as error:
        raise ModelbayError(error.cause) from error
    except ModelbayError as error:
        if not str(error).startswith("The worker"):
            error.args = (f"{member}: {error}",)
        raise
    except Exception as error:
        raise ModelbayError(f"{member} failed to load ({describe(error)}).") from error
