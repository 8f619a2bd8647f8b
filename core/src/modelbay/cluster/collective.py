"""All-reduce (sum) and all-gather (join) among the shards of one stage, over torch's Gloo."""

import datetime
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
import tvm_ffi
from ray.experimental import internal_kv
from torch import distributed

from modelbay.manifest import JOIN_SHARDS, SUM_SHARDS, share_of
from modelbay.runtime import ffi

_MEETING_SECONDS = 120
_NEVER = datetime.timedelta(days=1)  # A dead peer closes its socket, and the driver watches too.


class ProcessGroup:
    """Registers the collectives that the compiled model calls. All of a stage's shards must create
    theirs at about the same time. `host` is this node's address."""

    def __init__(self, name: str, rank: int, count: int, host: str) -> None:
        torch.set_num_threads(1)
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname=host)]
        options._threads, options._timeout = 1, _NEVER
        self._count, self._store = count, _RayStore(name)
        self._gloo = distributed.ProcessGroupGloo(self._store, rank, count, options)
        self._gloo.barrier().wait()
        self._store.clear()
        self.seconds = 0.0
        """Time spent in sums and joins so far, waiting included."""
        for function, method in ((SUM_SHARDS, self._sum), (JOIN_SHARDS, self._join)):
            tvm_ffi.register_global_func(function, self._timed(method), override=True)

    def _timed(
        self, method: Callable[[np.ndarray, np.ndarray], None]
    ) -> Callable[[ffi.Tensor, ffi.Tensor], None]:
        def call(own: ffi.Tensor, result: ffi.Tensor) -> None:
            start = time.perf_counter()
            with ffi.writing(result) as array:
                method(ffi.read(own), array)
            self.seconds += time.perf_counter() - start

        return call

    def _sum(self, own: np.ndarray, result: np.ndarray) -> None:
        result[...] = own
        self._gloo.allreduce([torch.from_numpy(result)]).wait()

    def _join(self, own: np.ndarray, result: np.ndarray) -> None:
        spans = [share_of(result.shape[1], rank, self._count) for rank in range(self._count)]
        widest = max(stop - start for start, stop in spans)
        padded = np.pad(own, ((0, 0), (0, widest - own.shape[1])))
        shares = np.empty((self._count, *padded.shape), np.float32)
        self._gloo.allgather([list(torch.from_numpy(shares))], [torch.from_numpy(padded)]).wait()
        for (start, stop), share in zip(spans, shares, strict=True):
            result[:, start:stop] = share[:, : stop - start]


class _RayStore(distributed.Store):
    """The rendezvous store for Gloo, in Ray's key-value store. Torch's own would listen on every
    interface."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._own = name, list[str]()

    def set(self, key: str, value: bytes) -> None:
        self._own.append(key)
        internal_kv._internal_kv_put(f"{self._name}/{key}", value)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + _MEETING_SECONDS
        while (value := internal_kv._internal_kv_get(f"{self._name}/{key}")) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("another shard did not come")
            time.sleep(0.01)
        return bytes(value)

    def wait(self, keys: Sequence[str], *_: object) -> None:
        for key in keys:
            self.get(key)

    def clear(self) -> None:
        for key in self._own:
            internal_kv._internal_kv_del(f"{self._name}/{key}")
