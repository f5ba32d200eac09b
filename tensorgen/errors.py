"""The errors that tensorgen raises, and its record of one that it went past."""

from __future__ import annotations

from dataclasses import dataclass


class TensorgenError(Exception):
    """The base of every error that tensorgen raises."""


class ConfigError(TensorgenError, ValueError):
    """An argument is wrong, or does not fit the files."""


class DataError(TensorgenError):
    """A file or a sample cannot be read, or a function of the user's failed on it.

    `path`, `dataset` and `sample` (an id) say where, and are None where they do not apply.
    """

    def __init__(
        self, message: str, *, path: str | None = None, dataset: str | None = None, sample: str | None = None
    ) -> None:
        super().__init__(message)
        self.path = path
        self.dataset = dataset
        self.sample = sample


class WorkerError(TensorgenError):
    """Workers cannot be started, or keep dying."""


class WorkerTimeout(WorkerError, TimeoutError):
    """Workers keep making no progress."""


class DeviceError(TensorgenError):
    """A device was asked for that the framework does not have."""


class DeadlySample(DataError, WorkerError):
    """A sample kills every worker that takes it."""


class StallingSample(DataError, WorkerTimeout):
    """A sample stalls every worker that takes it."""


@dataclass(frozen=True)
class Fault:
    """What is wrong with a file or a sample. `file`, `dataset` and `sample` are None if they do not apply."""

    file: str | None
    dataset: str | None
    sample: str | None
    cause: str

    def __str__(self) -> str:
        places = [
            f"sample {self.sample!r}" if self.sample is not None else "",
            f"dataset {self.dataset!r}" if self.dataset is not None else "",
            self.file,
        ]
        return f"{', '.join(filter(None, places))}: {self.cause}" if any(places) else self.cause


def fault_to_json(fault: Fault) -> dict[str, str | None]:
    """A fault as the commands' reports have it."""
    return {"file": fault.file, "dataset": fault.dataset, "sample": fault.sample, "cause": fault.cause}


def error_for(fault: Fault, kind: type[DataError] = DataError, preface: str = "") -> DataError:
    return kind(f"{preface}{fault}", path=fault.file, dataset=fault.dataset, sample=fault.sample)


NO_FILE = "the file does not exist"


class ReadError(Exception):
    """A file or a dataset cannot be read. The message says why, and the catcher knows where."""


# h5py turns HDF5's errors into any of these.
READ_ERRORS = (ReadError, OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)


def explain(error: BaseException) -> str:
    if isinstance(error, ReadError):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return NO_FILE
    if isinstance(error, PermissionError):
        return "there is no permission to read the file"
    return f"reading failed ({type(error).__name__}: {error})"
