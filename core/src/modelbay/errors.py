"""The failures that modelbay expects. Each message names the cause and the way out."""


class ModelbayError(Exception):
    """Any expected failure; the command line prints it without a traceback."""


class CheckpointError(ModelbayError):
    """A model's files are missing, damaged, or ask for something that is not supported."""


class PluginError(ModelbayError):
    """A plugin is missing, does not fit this core, or failed."""


class RequestError(ModelbayError):
    """A request or an option cannot be honoured as it was given."""

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code
        """The field at fault and OpenAI's code for the fault, where they are known."""


def describe(error: BaseException) -> str:
    """A one-line summary of an unexpected exception."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return type(error).__name__ + (f": {lines[0][:300]}" if lines else "")


def causes(error: BaseException | None) -> list[BaseException]:
    """An exception, and those that led to it."""
    found: list[BaseException] = []
    while error is not None and error not in found:
        found.append(error)
        error = error.__cause__ or error.__context__
    return found


def was_interrupted(error: BaseException) -> bool:
    """Whether Ctrl-C caused the error. An interrupted import often raises another exception."""
    return any(isinstance(cause, KeyboardInterrupt) for cause in causes(error))


class WorkerLostError(ModelbayError):
    """A worker died or failed, and its part of every sequence's state is lost."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Send the request again, which starts new workers.")
        self.cause = cause
