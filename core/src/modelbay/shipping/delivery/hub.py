"""A repository on the hub as a destination.

A delivery is one commit, so it is there whole or not at all. The hub keeps the large files that
arrived before a kill, and its client does not send those again.
"""

import contextlib
import logging
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars

from modelbay import progress
from modelbay.errors import ModelbayError, RequestError, causes, describe
from modelbay.shipping.delivery.destination import Changes, Destination
from modelbay.shipping.delivery.record import RECORD, Checksum

_LOG_IN = "Log in with `hf auth login`, or set HF_TOKEN"
_SHA1_DIGITS = 40


def is_repository(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return "/" in name and name.isascii()


def logged_in_user() -> str:
    if get_token() is None:
        raise RequestError(
            f"A destination needs your name on the hub. {_LOG_IN}, or add --username."
        )
    with _explained("ask the hub for your name"):
        return str(HfApi().whoami()["name"])


class HubDestination(Destination):
    def __init__(self, repository: str, *, private: bool) -> None:
        """`private` is for a repository that does not exist yet."""
        self.repository, self._private, self._api = repository, private, HfApi()
        self._commit: str | None = None
        self._files: dict[str, RepoFile] = {}

    def __str__(self) -> str:
        return self.repository

    def check_login(self) -> None:
        if get_token() is None:
            raise RequestError(f"Delivering to {self} needs a token that may write. {_LOG_IN}.")

    def _list(self) -> Collection[str]:
        self._commit, self.is_public, self._files = None, None, {}
        with _explained(f"read {self}"):
            try:
                info = self._api.model_info(self.repository, timeout=30)
            except errors.RepositoryNotFoundError as error:
                if isinstance(error, errors.GatedRepoError):
                    raise
                return ()
            self._commit, self.is_public = info.sha, not info.private
            tree = self._api.list_repo_tree(self.repository, recursive=True, revision=info.sha)
            self._files = {each.path: each for each in tree if isinstance(each, RepoFile)}
        return self._files.keys()

    def read(self, name: str) -> bytes:
        with _explained(f"read {self}"), tempfile.TemporaryDirectory() as folder:
            file = self._api.hf_hub_download(
                self.repository, name, revision=self._commit, local_dir=folder
            )
            return Path(file).read_bytes()

    def holds(self, name: str, checksum: Checksum) -> bool:
        if (file := self._files.get(name)) is None or file.size != checksum.size:
            return False
        if file.lfs is not None:
            return file.lfs.sha256 == checksum.sha256
        if checksum.git and file.xet_hash is None and len(file.blob_id) == _SHA1_DIGITS:
            return file.blob_id == checksum.git
        # The hub lists neither checksum for this file, as in a repository of Xet's version 2.
        return self.record is not None and self.record.files.get(name) == checksum

    def publish(self, changes: Changes, message: str) -> None:
        if not self.needs(changes):
            return
        files = {**changes.written, RECORD: changes.record.as_file()}
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, file.content) for name, file in files.items()),
            *(CommitOperationDelete(name, is_folder=False) for name in changes.removed),
        ]
        if self.is_public is None:
            # This fails if someone has created it meanwhile, since its files were not checked.
            with _explained(f"create {self}"):
                self._api.create_repo(self.repository, private=self._private)
        with _explained(f"upload to {self}"):
            self._api.create_commit(
                self.repository, operations, commit_message=message, parent_commit=self._commit
            )
        self.refresh()
        if lost := [name for name in files if name not in self.names]:
            raise ModelbayError(
                f"The hub left {', '.join(lost)} out of {self}. Change the repository's "
                ".gitignore so that it lets them in, and deliver again."
            )


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    """Silence the hub's client, and turn its errors into messages with advice."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not progress.on_terminal():
        disable_progress_bars()
    try:
        yield
    except Exception as error:
        raise ModelbayError(f"Cannot {action}{_explanation(error)}.") from error


def _explanation(error: Exception) -> str:
    if any(isinstance(each, errors.OfflineModeIsEnabled) for each in causes(error)):
        return " while offline. Unset HF_HUB_OFFLINE"
    refusal = next((e for e in causes(error) if isinstance(e, errors.HfHubHTTPError)), None)
    if isinstance(error, ValueError) and not isinstance(error, errors.HfHubHTTPError):
        return f": {' '.join(str(error).split()):.300}".rstrip(".")  # Such as a card's metadata.
    if refusal is None:
        return f" ({describe(error)}). Check the connection, and run the command again"
    # The client's own message is left out, since it can quote a signed address.
    status, said = refusal.response.status_code, refusal.server_message
    cause = f" (HTTP {status}{f': {said:.200}' if said else ''})"
    if status in (401, 403):
        return f"{cause}. {_LOG_IN}, with a token that may write there"
    if status == 409:
        return f"{cause}. Check that your token may read it, and run the command again"
    if status == 412:
        return f"{cause}. Someone has changed it meanwhile: run the command again"
    return f"{cause}. Run the command again later; what has arrived is kept"
