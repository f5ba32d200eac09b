"""The errors that tensorgen raises."""

from __future__ import annotations


class Message(str):
    """The text of an error or a warning, with its wordings for the command line.

    Args:
        for_terminal: With no traceback, and naming commands where the text names a loader's members.
        with_flags: The same, for somebody who described the samples with flags and not in a recipe.
    """

    for_terminal: str
    with_flags: str

    def __new__(cls, text: str, for_terminal: str | None = None, with_flags: str | None = None) -> Message:
        message = super().__new__(cls, text)
        message.for_terminal = for_terminal or text
        message.with_flags = with_flags or message.for_terminal
        return message


def message_of(error: Exception) -> Message:
    return error.args[0] if error.args and isinstance(error.args[0], Message) else Message(str(error))


class TensorgenError(Exception):
    """The base of every error that tensorgen raises."""


class ConfigError(TensorgenError, ValueError):
    """An argument is wrong or does not fit the files, or the loader is closed."""


class DataError(TensorgenError):
    """A file, a sample or an object store cannot be read, or a function of yours failed on a sample.

    `path`, `dataset` and `sample` (an id) say where, and are None where they do not apply.
    """

    def __init__(
        self, message: str, *, path: str | None = None, dataset: str | None = None, sample: str | None = None
    ) -> None:
        super().__init__(message)
        self.path = path
        self.dataset = dataset
        self.sample = sample
        self._cause: str | None = None


class WorkerError(TensorgenError):
    """Workers cannot be started, or keep dying.

    The error for a sample that kills or stalls every worker is both this and a `DataError`.
    """


class WorkerTimeout(WorkerError, TimeoutError):
    """Workers keep making no progress, or a server or a cluster does not answer."""


class DeviceError(TensorgenError):
    """A device was asked for that the framework does not have."""


class StoreError(DataError):
    """An object store or a web server cannot be reached, or refuses a request. No sample is to blame."""


class DeadlySample(DataError, WorkerError):
    """A sample kills every worker that takes it."""


class StallingSample(DataError, WorkerTimeout):
    """A sample stalls every worker that takes it."""
