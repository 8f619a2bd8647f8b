"""Every hook that a plugin can implement.

A plugin is a module with functions of these names, each marked `@hookimpl`. An implementation
declares only the arguments that it needs, so a later core can add arguments without breaking it.
Only the plugin that claims a checkpoint's `model_type` is called. Where a hook has a default,
leaving it out or returning `None` selects the default.

Raise `CheckpointError` or `RequestError` to refuse an input: the user sees that message. Any other
exception is reported as a fault of the plugin, with its name, its version and the hook.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel
    from modelbay.plugin.config import Checkpoint, ModelConfig, Settings
    from modelbay.plugin.conversation import ChatFormat, ChatTemplate, Conversation
    from modelbay.plugin.gguf import GgufImport
    from modelbay.plugin.mapping import Rule
    from modelbay.plugin.mlc import MlcImport
    from modelbay.plugin.pictures import PictureInput, Placement
    from modelbay.plugin.precision import Precision, Role
    from modelbay.plugin.quantization import Quantization
    from modelbay.plugin.tokenizer import TokenizerReaders, Vocabulary

hookspec = pluggy.HookspecMarker("modelbay")
hookimpl = pluggy.HookimplMarker("modelbay")


@hookspec(firstresult=True)
def parse_config(
    settings: Settings, checkpoint: Checkpoint, target: ModelConfig | None
) -> ModelConfig:
    """Read the architecture from `settings`, which is `config.json`. Required.

    Called first, for every command, also where there are no weights. Return a frozen attrs
    subclass of `ModelConfig`. It describes the maths and nothing about deployment; its `repr` is
    part of every cache key. A key that changes the maths must be understood or refused by name
    (`settings.require`). `checkpoint` gives side files and, where there are weights, tensor shapes.
    For a draft head, `target` is the model that it guesses for, and the result is a `HeadConfig`.
    """


@hookspec(firstresult=True)
def build_model(config: ModelConfig) -> LanguageModel:
    """Build the model from `modelbay.layers` and any `tvm.relax.frontend.nn` operator. Required.

    Called in the compiler's process only, and not at all once the library is cached. Import the
    model's module inside this function, so that no other hook pays for importing TVM.
    """


@hookspec(firstresult=True)
def parameter_map(config: ModelConfig) -> Sequence[Rule] | None:
    """The rules that turn the checkpoint's tensors into the model's parameters, applied in order.

    Called before conversion. The core streams, casts and quantizes, and refuses a checkpoint in
    which a parameter is missing or a tensor is left unclaimed. Default: the names are the same.
    """


@hookspec(firstresult=True)
def migrate_parameters(config: ModelConfig, version: tuple[int, ...]) -> Sequence[Rule] | None:
    """The rules that turn the parameters of an earlier `version` of this plugin into today's.

    Called for a folder that the plugin converted, with that version's numbers, such as (0, 1, 0).
    List the rules of every change since, the oldest first. Rules that move whole rows keep a
    matrix's codes. Default: no parameter was renamed or rearranged.
    """


@hookspec(firstresult=True)
def quantization_map(
    config: ModelConfig, quantization: str
) -> Mapping[Role | str, Precision] | None:
    """The least precision that some matrices need under the named quantization.

    A key is a `Role` or a pattern of parameter names (see `modelbay.plugin.mapping`); where
    several match, the highest precision holds. Called before compiling. Raise `CheckpointError`
    to refuse a quantization. Default: the quantization's own choice for each role.
    """


@hookspec(firstresult=True)
def quantizations(config: ModelConfig) -> Sequence[Quantization] | None:
    """Quantizations that this family has beside the core's, each under a name of its own.

    Each can bring weight formats of its own, as `Format` descriptors, for which the core generates
    the kernels. Called when a quantization is chosen; `quantization_map` applies to these too, but
    not to their `exceptions`. A folder that was converted with one runs without it. Default: none.
    """


@hookspec(firstresult=True)
def default_quantization(config: ModelConfig) -> str | None:
    """The name of the quantization for a user who chooses none, where the core's choice harms
    this family. Weights that are quantized already stay as they are. Default: the core's choice.
    """


@hookspec(firstresult=True)
def conversation_template(
    config: ModelConfig, vocabulary: Vocabulary, template: ChatTemplate | None
) -> Conversation | None:
    """How messages become a prompt, and which tokens end a turn.

    Called once, after `load_tokenizer`. `template` is the checkpoint's own Jinja template, or
    `None` if it has none. Default: that template, and the stop tokens that the checkpoint lists.
    """


@hookspec(firstresult=True)
def chat_formats() -> Mapping[str, ChatFormat | None] | None:
    """The formats that `--conv-template` can name. `None` stands for the model's own.

    Called when a name is given. The model's plugin comes first, then the core; only for a name
    that neither has are the other plugins asked, and one that fails is skipped. If the plugin
    places pictures without a `picture_tag`, the format reaches `conversation_template` as its
    `template`. Default: none.
    """


@hookspec(firstresult=True)
def preprocess_image(
    config: ModelConfig, checkpoint: Checkpoint, image: Image, detail: str
) -> PictureInput | None:
    """Turn one picture into the arguments of the model's `embed_picture`, and count its tokens.

    Called for each picture of each request, with an upright RGB image that is within the core's
    limits. `detail` is the request's: "auto", "low" for few tokens, or "high" for all that the
    checkpoint allows. Default: the model takes no pictures.
    """


@hookspec(firstresult=True)
def place_tokens(
    config: ModelConfig, length: int, pictures: Mapping[int, PictureInput]
) -> Placement | None:
    """The positions of a prompt's `length` tokens, and the spans that see themselves both ways.

    Called for each prompt that has pictures, given in order by the index of their first row.
    Default: a token's position is its index, and it sees those before it.
    """


@hookspec(firstresult=True)
def load_tokenizer(
    config: ModelConfig, checkpoint: Checkpoint, readers: TokenizerReaders
) -> Vocabulary | None:
    """The tokenizer, for a family whose files do not say all that is needed to read them.

    Called once, also where there are no weights. `readers` holds the core's reader for each
    format. Default: the format is chosen by the content of the files.
    """


@hookspec(firstresult=True)
def import_mlc(settings: Settings, checkpoint: Checkpoint) -> MlcImport | None:
    """Read a folder that MLC-LLM converted. `settings` is `model_config` in its chat config.

    Called before `parse_config`, for such a folder only. The core decodes the weights, drops the
    values 0 and -1, which mean unset, and gives `rope_theta` and `max_position_embeddings` their
    usual names. MLC keeps only the keys that it uses, so assume none: list as `missing` those
    that the folder does not determine.
    Default: the folder is refused.
    """


@hookspec(firstresult=True)
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport | None:
    """Read a GGUF file whose architecture the plugin claims in the entry points `modelbay.gguf`.

    Called before `parse_config`, for such a file only. `settings` has the file's keys without the
    architecture's name, its `general.name`, and the config.json that the core makes of the usual
    keys. Where only some layers have attention, that lists them as `attention_layers`. The tensors
    have the names of most decoders, such as `model.layers.0.self_attn.q_proj.weight`; one without
    such a name keeps the file's, as in `model.layers.0.ssm_a`. After the rules, the core gives each
    expert a tensor of its own. Default: the file is refused.
    """
