"""What a plugin says about a folder that MLC-LLM converted."""

from collections.abc import Mapping
from typing import Any

import attrs

from modelbay.manifest.converters import as_tuple
from modelbay.plugin.mapping import Rule


@attrs.frozen(kw_only=True)
class MlcImport:
    """How to read a folder that MLC-LLM converted as a checkpoint of this family."""

    config: Mapping[str, Any]
    """The values of the config.json that `parse_config` is given; the core adds `model_type`."""
    rules: tuple[Rule, ...] = attrs.field(default=(), converter=as_tuple)
    """Applied before those of `parameter_map`. A quantized matrix is one `weight` by then."""
    missing: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """Keys that change the maths and that the folder does not determine, such as `rope_scaling`.

    If there are any, the folder runs only with `--original-config`, which then replaces `config`.
    """
