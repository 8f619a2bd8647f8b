"""MLC-LLM's classes, so that a program for it changes only its import."""

import dataclasses
import json
import os
import types
from collections.abc import Sequence
from typing import Any, Self

from modelbay.engine import mlc_names
from modelbay.engine.api.asynchronous import AsyncEngine
from modelbay.engine.api.sync import Engine
from modelbay.errors import RequestError
from modelbay.pipeline.source import ModelName


# A dataclass, as in MLC: programs call `dataclasses.replace` on it, and assign to its fields.
@dataclasses.dataclass(kw_only=True)
class EngineConfig:
    """MLC's settings. `None` leaves one to the engine."""

    model: str | None = None
    model_lib: str | None = None
    additional_models: Sequence[str | tuple[str, str]] = dataclasses.field(default_factory=list)
    mode: str | None = None
    tensor_parallel_shards: int | None = None
    pipeline_parallel_stages: int | None = None
    opt: str | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_page_size: int | None = None
    max_num_sequence: int | None = None
    max_total_sequence_length: int | None = None
    max_single_sequence_length: int | None = None
    prefill_chunk_size: int | None = None
    sliding_window_size: int | None = None
    attention_sink_size: int | None = None
    max_history_size: int | None = None
    kv_state_kind: str | None = None
    speculative_mode: str | None = None
    spec_draft_length: int | None = None
    spec_tree_width: int | None = None
    prefix_cache_mode: str | None = None
    prefix_cache_max_num_recycling_seqs: int | None = None
    prefill_mode: str | None = None
    verbose: bool = True

    def asjson(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, json_str: str) -> Self:
        return cls(**json.loads(json_str))


class _MLCBase:
    _KIND: type[Engine] | type[AsyncEngine]

    def __init__(
        self,
        model: ModelName,
        device: Any = "auto",
        *,
        model_lib: str | None = None,
        mode: str | None = None,
        engine_config: EngineConfig | None = None,
        enable_tracing: bool = False,
        **options: Any,
    ) -> None:
        """Further `options` are `Engine`'s, such as `quantization`."""
        given: dict[str, Any] = {"model": os.fspath(model), "model_lib": model_lib, "mode": mode}
        given |= {"device": str(device).removesuffix(":0"), "enable_tracing": enable_tracing}
        options = _options(engine_config or EngineConfig(), given | options)
        self._engine: Any = self._KIND(model, **options)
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
    def __init__(self, endpoint: Any) -> None:
        self._endpoint = endpoint

    def create(self, *, extra_body: dict[str, Any] | None = None, **fields: Any) -> Any:
        return self._endpoint.create(**mlc_names.request_fields(fields | (extra_body or {})))


def _options(config: EngineConfig, arguments: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in vars(config).items() if value is not None}
    for name, value in arguments.items():
        if value is not None and given.setdefault(name, value) != value:
            raise RequestError(
                f"{name} is {value!r}, but engine_config.{name} is {given[name]!r}. Set only one."
            )
    del given["model"], given["verbose"]
    listed = given.pop("additional_models", [])
    additional: list[Any] = [
        (entry, None) if isinstance(entry, str) else tuple(entry) for entry in listed
    ]
    options = mlc_names.engine_options({"mode": "local"} | given)
    if mlc_names.take_draft_model(options, additional):
        raise RequestError(
            "An engine takes one additional model, as the draft of the speculative mode "
            "small_draft. Create an engine for each other model."
        )
    return options
