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

    Called first, for every command, even when the weights are absent. Return a frozen attrs
    subclass of `ModelConfig`. It describes the maths and nothing about deployment; its `repr` is
    part of every cache key. A key that changes the maths must be understood or refused by name
    (`settings.require`). `checkpoint` gives the other files and, if there are weights, the tensors'
    shapes. For a draft head, `target` is the config of the model that it drafts for, and the result
    must be a `HeadConfig`.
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

    Called for a converted folder, with the version of the plugin that converted it, such as
    (0, 1, 0). List the rules of every change since then, oldest first. Rules that only move whole
    rows keep a matrix's quantized values. Default: no parameter was renamed or rearranged.
    """


@hookspec(firstresult=True)
def quantization_map(
    config: ModelConfig, quantization: str
) -> Mapping[Role | str, Precision] | None:
    """The minimum precision that some matrices need under the named quantization.

    A key is a `Role` or a pattern of parameter names (see `modelbay.plugin.mapping`); where several
    match, the highest precision wins. Called before compiling. Raise `CheckpointError` to refuse a
    quantization. Default: the quantization's own choice for each role.
    """


@hookspec(firstresult=True)
def quantizations(config: ModelConfig) -> Sequence[Quantization] | None:
    """Extra quantizations that this family offers, each under a new name.

    Each can define weight formats as `Format` descriptors, for which the core generates the
    kernels. Called when a quantization is chosen. `quantization_map` applies to these too, but not
    to their `exceptions`. A folder that was converted with one still runs if the plugin no longer
    offers it. Default: none.
    """


@hookspec(firstresult=True)
def default_quantization(config: ModelConfig) -> str | None:
    """The quantization to use when the user names none.

    Implement this if the core's default costs this family too much accuracy. Weights that are
    already quantized stay as they are. Default: the core's choice.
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
    """The chat formats that `--conv-template` can name. `None` selects the model's own format.

    Called when a name is given. The model's plugin is asked first, then the core. The other plugins
    are asked only for a name that neither has, and one that fails is skipped. If the plugin takes
    pictures but has no `picture_tag`, the chosen format is passed to `conversation_template` as its
    `template`. Default: none.
    """


@hookspec(firstresult=True)
def preprocess_image(
    config: ModelConfig, checkpoint: Checkpoint, image: Image, detail: str
) -> PictureInput | None:
    """Turn one picture into the arguments of the model's `embed_picture`, and count its tokens.

    Called for each picture of each request, with an upright RGB image that is within the core's
    limits. `detail` comes from the request: "auto", "low" for few tokens, or "high" for as many as
    the checkpoint allows. Default: the model takes no pictures.
    """


@hookspec(firstresult=True)
def place_tokens(
    config: ModelConfig, length: int, pictures: Mapping[int, PictureInput]
) -> Placement | None:
    """The position ids of a prompt's `length` tokens, and the spans with bidirectional attention.

    Called for each prompt that has pictures. `pictures` maps the index of each picture's first
    token to that picture, in the prompt's order. Default: a token's position is its index, and
    attention is causal.
    """


@hookspec(firstresult=True)
def load_tokenizer(
    config: ModelConfig, checkpoint: Checkpoint, readers: TokenizerReaders
) -> Vocabulary | None:
    """The tokenizer, for a family whose files lack something needed to read them.

    Called once, even when the weights are absent. `readers` has the core's reader for each format.
    Default: the format is detected from the files' content.
    """


@hookspec(firstresult=True)
def import_mlc(settings: Settings, checkpoint: Checkpoint) -> MlcImport | None:
    """Read a folder that MLC-LLM converted. `settings` is `model_config` in its chat config.

    Called before `parse_config`, for such a folder only. The core decodes the weights, drops config
    values of 0 and -1, which mean unset, and restores the usual names of `rope_theta` and
    `max_position_embeddings`. MLC keeps only the keys that it uses, so do not assume that an absent
    key had its default: list as `missing` the keys that the folder does not determine. Default: the
    folder is refused.
    """


@hookspec(firstresult=True)
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport | None:
    """Read a GGUF file whose architecture the plugin claims in the entry points `modelbay.gguf`.

    Called before `parse_config`, for such a file only. `settings` holds the file's keys without the
    architecture's prefix, its `general.name`, and the config.json values that the core derives from
    the common keys. If only some layers have attention, `attention_layers` lists them.

    Tensors arrive under the names that most decoders use in transformers, such as
    `model.layers.0.self_attn.q_proj.weight`. A tensor without such a name keeps its GGUF name, as
    in `model.layers.0.ssm_a`. After the rules, the core splits stacked experts into one tensor
    each. Default: the file is refused.
    """
