"""The common fill-in-the-middle (FIM) prompt formats, recognised by a vocabulary's tokens."""

import re

from modelbay.plugin import Infill, Vocabulary

_ENDS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "<|repo_name|>",
)
_USUAL = (
    Infill(pattern="<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>", stop_tokens=_ENDS),
    Infill(pattern="<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>", stop_tokens=_ENDS),
    Infill(pattern="<fim-prefix>{prefix}<fim-suffix>{suffix}<fim-middle>", stop_tokens=_ENDS),
    Infill(pattern="<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>"),
    Infill(pattern="<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>"),
    Infill(pattern="▁<PRE>{prefix}▁<SUF>{suffix}▁<MID>", stop_tokens=["▁<EOT>"]),
    Infill(pattern="[SUFFIX]{suffix}[PREFIX]{prefix}", stop_tokens=["[MIDDLE]"]),
)


def marks_of(infill: Infill) -> list[str]:
    """The names of the tokens in a FIM pattern, without `{prefix}` and `{suffix}`."""
    return [mark for mark in re.split(r"\{prefix\}|\{suffix\}", infill.pattern) if mark]


def usual_infill(vocabulary: Vocabulary) -> Infill | None:
    """The first known FIM format for which the vocabulary has all the tokens."""
    for infill in _USUAL:
        if all(vocabulary.token_id(mark) is not None for mark in marks_of(infill)):
            return infill
    return None
