"""What `import_mlc` returns for a folder that MLC-LLM converted."""

from collections.abc import Mapping

import attrs

from modelbay.manifest.converters import as_tuple
from modelbay.plugin.mapping import Rule


@attrs.frozen(kw_only=True)
class MlcImport:
    """How to read a folder that MLC-LLM converted as a checkpoint of this family."""

    config: Mapping[str, object]
    """The config.json values that `parse_config` receives; the core adds `model_type`."""
    rules: tuple[Rule, ...] = attrs.field(default=(), converter=as_tuple)
    """Rules that run before `parameter_map`'s. They see a quantized matrix as one `weight`."""
    missing: tuple[str, ...] = attrs.field(default=(), converter=as_tuple)
    """Keys that change the maths and that the folder does not determine, such as `rope_scaling`.

    If there are any, the folder runs only with `--original-config`, which then replaces `config`.
    """
