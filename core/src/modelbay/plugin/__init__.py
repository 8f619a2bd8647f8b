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
    PictureTag,
    Prompt,
    Thinking,
    Tool,
    ToolSyntax,
)
from modelbay.plugin.gguf import GgufImport, unpair_rotary_rows
from modelbay.plugin.grid_tower import GridSizes
from modelbay.plugin.heads import HeadConfig, MultiTokenConfig, next_layer_rules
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
    expert_rules,
)
from modelbay.plugin.mlc import MlcImport
from modelbay.plugin.pictures import PictureInput, Placement, spans_of
from modelbay.plugin.pixels import Pixels, cut_patches, image_settings, patch_places
from modelbay.plugin.precision import Precision, Role
from modelbay.plugin.quantization import Quantization
from modelbay.plugin.rope_config import read_rope, read_rope_of_three_axes
from modelbay.plugin.sizes import (
    Latent,
    Routing,
    StateSpaceSizes,
    is_cross_encoder,
    read_step_limits,
)
from modelbay.plugin.tokenizer import TokenizerReaders, Vocabulary
from modelbay.plugin.towers import TowerSizes, axial_rope, clip_rules, siglip_rules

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
    "GridSizes",
    "HeadConfig",
    "Ignore",
    "Infill",
    "Latent",
    "Logarithm",
    "Message",
    "MlcImport",
    "ModelConfig",
    "MultiTokenConfig",
    "PictureInput",
    "PictureSlot",
    "PictureTag",
    "Pixels",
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
    "TowerSizes",
    "Transpose",
    "Vocabulary",
    "axial_rope",
    "clip_rules",
    "cut_patches",
    "expert_rules",
    "hookimpl",
    "image_settings",
    "is_cross_encoder",
    "next_layer_rules",
    "patch_places",
    "read_rope",
    "read_rope_of_three_axes",
    "read_step_limits",
    "siglip_rules",
    "spans_of",
    "unpair_rotary_rows",
]
