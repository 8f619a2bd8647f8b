"""Names for JSON whose shape someone else decides: a checkpoint's files, or a client's request."""

from typing import Any, TypeAlias

Json: TypeAlias = Any
"""Whatever `json.loads` returns. Check its type before using it."""
JsonObject: TypeAlias = dict[str, Json]
