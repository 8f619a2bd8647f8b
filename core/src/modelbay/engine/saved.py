"""The options that `gen_config` and `compile` saved with a model."""

from collections.abc import Mapping
from typing import Any

from modelbay.pipeline.source import Source


def with_saved_options(source: Source, given: Mapping[str, Any]) -> dict[str, Any]:
    return dict(given)
