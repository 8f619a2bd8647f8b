"""MLC-LLM's engine classes, so that a program written for MLC-LLM changes only its import."""

import dataclasses
import types
from typing import Any

from modelbay.engine import mlc_names
from modelbay.engine.api.asynchronous import AsyncEndpoint, AsyncEngine
from modelbay.engine.api.sync import Endpoint, Engine
from modelbay.errors import RequestError
from modelbay.json_types import JsonObject
from modelbay.loading.model import ModelName


# A dataclass, as in MLC: programs call `dataclasses.replace` on it, and assign to its fields.
@dataclasses.dataclass(kw_only=True)
class EngineConfig:
    """MLC's settings that are options of `Engine` too. `None` leaves one to the engine."""

    model_lib: str | None = None
    mode: str | None = None
    tensor_parallel_shards: int | None = None
    pipeline_parallel_stages: int | None = None
    gpu_memory_utilization: float | None = None
    max_num_sequence: int | None = None
    prefill_chunk_size: int | None = None
    sliding_window_size: int | None = None
    attention_sink_size: int | None = None
    speculative_mode: str | None = None
    spec_draft_length: int | None = None
    spec_tree_width: int | None = None
    prefix_cache_mode: str | None = None


class _MLCBase:
    _KIND: type[Engine] | type[AsyncEngine]

    def __init__(
        self,
        model: ModelName,
        device: object = "auto",
        *,
        model_lib: str | None = None,
        mode: str | None = None,
        engine_config: EngineConfig | None = None,
        enable_tracing: bool = False,
        **options: object,
    ) -> None:
        """Further `options` are `Engine`'s, such as `quantization`."""
        given: dict[str, object] = {"model_lib": model_lib, "mode": mode}
        given |= {"device": str(device).removesuffix(":0"), "enable_tracing": enable_tracing}
        translated = _options(engine_config or EngineConfig(), given | options)
        self._engine: Any = self._KIND(model, **translated)
        self.tokenizer = self._engine.tokenizer
        self.chat = types.SimpleNamespace(completions=_Endpoint(self._engine.chat.completions))
        self.completions = _Endpoint(self._engine.completions)


class MLCEngine(_MLCBase):
    _KIND = Engine

    def abort(self, request_id: str) -> None:
        self._engine.abort(request_id)

    def metrics(self) -> dict[str, int]:
        return self._engine.metrics()

    def terminate(self) -> None:
        self._engine.close()


class AsyncMLCEngine(_MLCBase):
    _KIND = AsyncEngine

    async def abort(self, request_id: str) -> None:
        await self._engine.abort(request_id)

    async def metrics(self) -> dict[str, int]:
        return self._engine.metrics()

    def terminate(self) -> None:
        self._engine._engine.close()  # MLC's is not a coroutine.


class _Endpoint:
    def __init__(self, endpoint: Endpoint | AsyncEndpoint) -> None:
        self._endpoint = endpoint

    def create(self, *, extra_body: JsonObject | None = None, **fields: object) -> Any:
        return self._endpoint.create(**mlc_names.request_fields(fields | (extra_body or {})))


def _options(config: EngineConfig, arguments: dict[str, object]) -> dict[str, Any]:
    given = {name: value for name, value in vars(config).items() if value is not None}
    for name, value in arguments.items():
        if value is not None and given.setdefault(name, value) != value:
            raise RequestError(
                f"{name} is {value!r}, but engine_config.{name} is {given[name]!r}. Set only one."
            )
    return mlc_names.engine_options({"mode": "local"} | given)
