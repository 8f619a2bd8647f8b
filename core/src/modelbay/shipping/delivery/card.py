"""The model card of a delivery, and the licence files that go with it."""

import logging
import re

from huggingface_hub import ModelCard, ModelCardData

from modelbay.checkpoint.files import decode_text
from modelbay.errors import CheckpointError, describe
from modelbay.progress import notice
from modelbay.shipping.delivery.checkpoint import SourceCheckpoint
from modelbay.shipping.delivery.record import CARD
from modelbay.shipping.delivery.spec import Delivery

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
"""The only keys copied from the source's card. Its evaluation results are not this model's, and
trainers leave local paths in other keys. That includes `base_model`, where a path such as
`outputs/checkpoint-500` cannot be told from a hub id."""


def documents_for(delivery: Delivery, checkpoint: SourceCheckpoint) -> dict[str, bytes]:
    licences = {name: data for name, data in checkpoint.documents.items() if name != CARD}
    theirs = _metadata(checkpoint)
    inherited = {key: theirs.get(key) for key in _INHERITED}
    if isinstance(languages := inherited["language"], list):
        # YAML reads the code for Norwegian as false.
        inherited["language"] = ["no" if each is False else each for each in languages]
    if (link := inherited["license_link"]) is not None:
        link = str(link).removeprefix("./")
        inherited["license_link"] = (
            link if link in licences or re.match("https?://", link) else None
        )
    if not licences and not inherited["license"]:
        notice(f"{delivery.model_id} states no licence, so its card names none.")
    original = delivery.base_model or checkpoint.repository
    data = ModelCardData(
        base_model=original,
        base_model_relation="quantized" if original else None,
        library_name="modelbay",
        tags=["modelbay", delivery.quantization],
        **inherited,
    )
    text = _text(delivery, original, sorted(licences))
    return licences | {CARD: ModelCard(f"---\n{data.to_yaml()}\n---\n{text}").content.encode()}


def _metadata(checkpoint: SourceCheckpoint) -> ModelCardData:
    if CARD not in checkpoint.documents:
        return ModelCardData()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # A card need have no metadata.
    where = f"The {CARD} of {checkpoint.source.name}"
    text = decode_text(checkpoint.documents[CARD], where)
    try:
        return ModelCard(text, ignore_metadata_errors=True).data  # type: ignore[return-value]
    except Exception as error:  # The YAML parser's, or whatever a value of the wrong type causes.
        raise CheckpointError(
            f"{where} has metadata that cannot be read ({describe(error)}), so its licence is "
            "unknown. Correct the lines between its two ---."
        ) from error


def _text(delivery: Delivery, original: str | None, licences: list[str]) -> str:
    place = delivery.destination if isinstance(delivery.destination, str) else "FOLDER"
    lines = [
        "",
        f"# {delivery}",
        "",
        f"This is {f'`{original}`' if original else delivery.model_id}, converted to the "
        f"quantization `{delivery.quantization}` by modelbay. It runs on any device that modelbay "
        "supports, without the original:",
        "",
        "```sh",
        f"modelbay serve {place}",
        "```",
    ]
    if saved := {name: value for name, value in delivery.overrides.items() if value != -1}:
        lines += ["", "| Saved option | Value |", "|---|---|"]
        lines += [f"| `{name}` | {value} |" for name, value in saved.items()]
    links = ", ".join(f"[{name}]({name})" for name in licences)
    lines += ["", f"The licence of the original applies{f': see {links}' if links else ''}.", ""]
    return "\n".join(lines)
