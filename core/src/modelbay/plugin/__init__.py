"""What a plugin imports: the hook marker and the values that hooks take and return.

Nothing here imports TVM. The hooks themselves are specified in `modelbay.plugin.hookspecs`.
"""

from modelbay.errors import CheckpointError, RequestError
from modelbay.manifest.formats import Format, Quantized
from modelbay.manifest.rope import Rope
from modelbay.plugin.config import Checkpoint, ModelConfig, Settings
from modelbay.plugin.conversation import (
    Channels,
    ChatFormat,
    ChatTemplate,
    Conversation,
    Infill,
    Message,
    PictureSlot,
    Prompt,
    Thinking,
    Tool,
    ToolSyntax,
)
from modelbay.plugin.gguf import GgufImport, unpair_rotary_rows
from modelbay.plugin.hookspecs import hookimpl
from modelbay.plugin.mapping import (
    Fuse,
    Ignore,
    Logarithm,
    Regroup,
    Rename,
    Reorder,
    Reshape,
    Rule,
    Shift,
    Split,
    Stack,
    Transpose,
    clip_rules,
    expert_rules,
)
from modelbay.plugin.mlc import MlcImport
from modelbay.plugin.pictures import PictureInput, Placement
from modelbay.plugin.precision import Precision, Role
from modelbay.plugin.quantization import Quantization
from modelbay.plugin.rope_config import read_rope
from modelbay.plugin.sizes import Latent, Routing, StateSpaceSizes, read_step_limits
from modelbay.plugin.tokenizer import TokenizerReaders, Vocabulary

__all__ = [
    "Channels",
    "ChatFormat",
    "ChatTemplate",
    "Checkpoint",
    "CheckpointError",
    "Conversation",
    "Format",
    "Fuse",
    "GgufImport",
    "Ignore",
    "Infill",
    "Latent",
    "Logarithm",
    "Message",
    "MlcImport",
    "ModelConfig",
    "PictureInput",
    "PictureSlot",
    "Placement",
    "Precision",
    "Prompt",
    "Quantization",
    "Quantized",
    "Regroup",
    "Rename",
    "Reorder",
    "RequestError",
    "Reshape",
    "Role",
    "Rope",
    "Routing",
    "Rule",
    "Settings",
    "Shift",
    "Split",
    "Stack",
    "StateSpaceSizes",
    "Thinking",
    "TokenizerReaders",
    "Tool",
    "ToolSyntax",
    "Transpose",
    "Vocabulary",
    "clip_rules",
    "expert_rules",
    "hookimpl",
    "read_rope",
    "read_step_limits",
    "unpair_rotary_rows",
]
