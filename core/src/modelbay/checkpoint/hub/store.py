"""Reads and writes one repository in the Hugging Face cache, in the hub's documented layout."""

import contextlib
import os
import re
from pathlib import Path

from modelbay import cache, progress
from modelbay.cache.integrity import checksum_of
from modelbay.errors import CheckpointError

COMMIT = re.compile(r"[0-9a-f]{40}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
"""A large file's blob is named by this checksum."""


def hub_cache() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


class HubCache:
    def __init__(self, repository: str) -> None:
        self.repository = repository
        self.path = hub_cache() / f"models--{repository.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self.path / "snapshots" / commit

    def files(self, commit: str) -> list[str]:
        found = filter(os.path.isfile, (snapshot := self.snapshot(commit)).rglob("*"))
        return sorted(file.relative_to(snapshot).as_posix() for file in found)

    def commit_of(self, revision: str) -> str | None:
        """The commit that `revision` meant when a tool last asked the hub."""
        if COMMIT.fullmatch(revision):
            return revision
        with contextlib.suppress(OSError, ValueError):
            if COMMIT.fullmatch(commit := (self.path / "refs" / revision).read_text().strip()):
                return commit
        return None

    def create(self, commit: str, *, private: bool) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.mkdir(cache.PRIVATE if private else 0o777, exist_ok=True)
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)

    def point(self, revision: str, commit: str) -> None:
        """Make the ref `revision` name `commit`."""
        if self.commit_of(revision) != commit:
            (ref := self.path / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            (partial := self.path / f"ref.{os.getpid()}.incomplete").write_text(commit)
            partial.replace(ref)

    def is_damaged(self, commit: str, name: str) -> bool:
        """Hash a whole file, and compare that with its blob's name. Other files count as intact."""
        file = self.snapshot(commit) / name
        blob = Path(os.readlink(file)).name if file.is_symlink() else ""
        return bool(_SHA256.fullmatch(blob)) and checksum_of(file) != blob

    def download(self, commit: str, name: str, *, again: bool = False) -> None:
        import huggingface_hub

        if not again:
            self._download_blob(commit, name)
        huggingface_hub.hf_hub_download(
            self.repository, name, revision=commit, force_download=again
        )

    def _download_blob(self, commit: str, name: str) -> None:
        """Download a large file's blob resumably, so that the hub's client only has to link it.

        The client itself would start over after a kill or a lost connection.
        """
        import huggingface_hub
        from huggingface_hub import constants, file_download

        url = huggingface_hub.hf_hub_url(self.repository, name, revision=commit)
        about = huggingface_hub.get_hf_file_metadata(url, timeout=30)
        size, etag = about.size or 0, about.etag or ""
        if not _SHA256.fullmatch(etag) or not 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            return
        blob, partial = (
            self.path / "blobs" / etag,
            self.path / "blobs" / f"{etag}.resume.incomplete",
        )
        lock = self.path.parent / ".locks" / self.path.name / f"{etag}.lock"
        for folder in (blob.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        with cache.file_lock(lock, f"downloading {name}"):
            if blob.exists():
                return
            with partial.open("ab") as file:
                if had := file.tell():
                    progress.notice(f"Going on with {name} after {progress.in_bytes(had)}.")
                file_download.http_get(
                    url,
                    file,
                    resume_size=min(had, size),
                    expected_size=size,
                    headers=huggingface_hub.utils.build_hf_headers(),  # type: ignore[attr-defined]
                    displayed_filename=name,
                )
            if checksum_of(partial) != etag:
                partial.unlink()
                raise CheckpointError(
                    f"{name} of {self.repository} arrived damaged, and is discarded. Run the "
                    "command again."
                )
            partial.replace(blob)
