"""A delivery's weights: those that the destination has, or newly converted ones.

New ones wait in the cache until they are published, so a delivery that is killed or refused does
not convert them again.
"""

import importlib.metadata
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import attrs

from modelbay import cache
from modelbay.cache import inventory
from modelbay.checkpoint.checksums import small_checksum
from modelbay.checkpoint.converted import MANIFEST
from modelbay.checkpoint.files import decode_text, parse_object
from modelbay.checkpoint.folder import CHAT_CONFIG
from modelbay.pipeline import origin, shareable
from modelbay.pipeline.convert import WeightOptions, convert
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.calibrate import calibration_text
from modelbay.plugin import Settings
from modelbay.quantization.schemes import Scheme
from modelbay.shipping.delivery.destination import Destination
from modelbay.shipping.delivery.record import Checksum, File, is_converted_with_weights, is_weights

_KIND = "deliveries"


@attrs.frozen(kw_only=True)
class Converted:
    """Weights with the files that were converted with them."""

    manifest: Settings
    new: Mapping[str, File] = attrs.field(factory=dict)
    present: Mapping[str, Checksum] = attrs.field(factory=dict)
    """The files that stay in the destination."""

    @property
    def origin(self) -> Settings:
        return self.manifest.section("origin")

    def manifest_beside(self, config: Mapping[str, bytes], source: Source) -> bytes:
        """The manifest that `convert` would write for these weights and these other files."""
        listed = self.manifest.section("checksums").values
        checksums = {name: listed[name] for name in listed if is_converted_with_weights(name)}
        checksums |= {n: small_checksum(data) for n, data in config.items() if n != CHAT_CONFIG}
        renewed = {
            "origin": {**self.origin.values, "settings": origin.settings_digest(source.folder)},
            "checksums": dict(sorted(checksums.items())),
        }
        return shareable.as_json({**self.manifest.values, **renewed})


def weights_in(destination: Destination, *, overwrite: bool) -> Converted | None:
    """The weights of an earlier delivery, if they are complete and unchanged."""
    if destination.record is None or not destination.delivered_as(MANIFEST):
        return None
    where = f"{MANIFEST} in {destination}"
    manifest = Settings(parse_object(decode_text(destination.read(MANIFEST), where), where), where)
    present = {}
    for name, expected in manifest.section("checksums").values.items():
        if not is_converted_with_weights(name):
            continue
        checksum = destination.record.files.get(name)
        if checksum is None or checksum.sha256 != expected or name not in destination.names:
            return None
        may_be_edited = not (overwrite or is_weights(name) or destination.delivered_as(name))
        if not may_be_edited and not destination.holds(name, checksum):
            return None
        present[name] = checksum
    return Converted(manifest=manifest, present=present)


class Conversion:
    """The conversion of one source to one quantization."""

    def __init__(self, source: Source, scheme: Scheme, dataset: str | None) -> None:
        self._source, self._scheme, self._holds = source, scheme, cache.Holds()
        self._dataset = dataset if scheme.calibrated else None  # It is given for the whole task.
        self._text = calibration_text(source, scheme, self._dataset)

    def fits(self, converted: Converted) -> bool:
        """Whether `converted` has this plugin, config and quantization."""
        return (
            converted.manifest.text("quantization") == self._scheme.name
            and converted.manifest.section("plugin").text("name") == self._source.family.plugin.name
            and converted.origin.text("config") == origin.config_digest(self._source.folder)
        )

    def produced(self, converted: Converted, checkpoint: str) -> bool:
        """Whether `converted` came from this checkpoint digest and this calibration text."""
        return converted.origin.text("weights") == origin.inputs_digest(
            checkpoint, None, self._text
        )

    def run(self, checkpoint: str, threads: int) -> Converted:
        def make(entry: Path) -> None:
            weights, folder = (
                WeightOptions(threads=threads, dataset=self._dataset),
                entry / "converted",
            )
            convert(self._source, self._scheme.name, folder, chat=None, weights=weights)
            for file in list(folder.iterdir()):
                if file.name == MANIFEST or is_converted_with_weights(file.name):
                    file.rename(entry / file.name)
            shutil.rmtree(folder)

        about = {"model": self._source.name, "form": self._scheme.name}
        with self._holds.collecting():
            entry = cache.entry(_KIND, self._key(checkpoint), make, about)
        manifest = Settings(json.loads((entry / MANIFEST).read_bytes()), MANIFEST)
        new = {}
        for name, sha256 in manifest.section("checksums").values.items():
            if is_weights(name):
                size = (entry / name).stat().st_size
                new[name] = File(Checksum(size=size, sha256=sha256), entry / name)
            elif is_converted_with_weights(name):
                new[name] = File.of((entry / name).read_bytes())
        return Converted(manifest=manifest, new=new)

    def discard(self, checkpoint: str) -> None:
        """Free the cache of what `run` made, in this process or in one that was killed."""
        self._holds.release()
        entry = cache.home() / _KIND / self._key(checkpoint)
        if not entry.exists():
            return
        with cache.locked(entry):  # A removal that was killed leaves it unsealed, and so unlisted.
            (entry / cache.SEAL).touch()
        for each in inventory.entries([_KIND]):
            if each.path == entry:
                each.remove()

    def _key(self, checkpoint: str) -> str:
        code = importlib.metadata.version("modelbay"), self._source.family.plugin.code_digest()
        config = origin.config_digest(self._source.folder)
        return cache.key_of(checkpoint, config, self._scheme.name, self._text, code)
