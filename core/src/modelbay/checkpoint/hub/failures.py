"""Turns the exceptions of huggingface_hub into errors that say what to do."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from modelbay.checkpoint.hub.names import HubName
from modelbay.errors import CheckpointError, describe


@contextlib.contextmanager
def explained(name: HubName) -> Iterator[None]:
    from huggingface_hub import constants

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "Not enough free disk space")  # An error follows.
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        of_network = isinstance(error, ConnectionError | TimeoutError)
        if isinstance(error, OSError) and error.errno and not of_network:
            raise CheckpointError(
                f"Cannot write to the Hugging Face cache at {constants.HF_HUB_CACHE}: "
                f"{error.strerror}. Make room there, or set HF_HOME to another folder."
            ) from error
        raise CheckpointError(_explanation(name, error)) from error


def _explanation(name: HubName, error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # It only wraps what went wrong.
        error = error.__cause__ or error
    status, repository = (
        getattr(getattr(error, "response", None), "status_code", None),
        name.repository,
    )
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"The hub does not have that revision of {repository}. Check its name, or take the "
            f"newest:\n  modelbay pull {repository}"
        )
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"{repository} is not a folder here, and the hub does not give it to you"
            f"{f' (HTTP {status})' if status else ''}. Check the name; for a private model, "
            "log in with `hf auth login`."
        )
    cause, advice = describe(error), "Check the connection"
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause, advice = "the files are not in the cache", "Unset HF_HUB_OFFLINE"
    elif status == 429:
        cause, advice = "the hub limits your requests", "Wait, or log in with `hf auth login`,"
    elif status:
        cause, advice = f"HTTP {status}", "Wait a while"
    return (
        f"{name} is not a folder here, and cannot be downloaded ({cause}). {advice} and run the "
        "command again; what has arrived is kept."
    )
