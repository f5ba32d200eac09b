"""What can be wrong with a file or a sample: its kind, its cause in words, and where it lies.

Code decides by a fault's kind, and never by its words, which are for people and may quote the user's own errors.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tensorgen.errors import DataError, DeadlySample, Message, StallingSample


class FaultKind(Enum):
    """The sort of thing that is wrong."""

    #: The file does not exist.
    NO_FILE = auto()
    #: The file is sound, but has no such dataset, attribute or group.
    ABSENT = auto()
    #: The dataset or the table is there, but has no value for this sample or this member.
    NO_VALUE = auto()
    #: An output is missing in a way that its field allows, and so has been built all the same.
    ALLOWED_MISSING = auto()
    #: A shape or a length does not fit the field, or the other shards.
    SHAPE = auto()
    #: A type does not fit the other shards.
    TYPE = auto()
    #: A stored value is refused, by a cast, by the classes or by the field's `validate`.
    VALUE = auto()
    #: Records hold text or sequences, and so can only be read a member at a time.
    MIXED_RECORDS = auto()
    #: Stored bytes do not decode, or reading them failed.
    DAMAGED = auto()
    #: The file is no longer as it was scanned.
    CHANGED = auto()
    #: A `read`, `augment` or transform of the user's raised, or returned something that cannot be used.
    USER_CODE = auto()
    #: The sample kills, or stalls, every worker that takes it.
    KILLS_WORKER = auto()
    STALLS_WORKER = auto()
    #: A link was not followed, though the file may be sound.
    NOT_FOLLOWED = auto()
    #: Any other reason why something cannot be read as it was asked for.
    UNREADABLE = auto()
    #: The fault came from a server. The protocol carries only its words.
    REMOTE = auto()


class Cause(str):
    """The reason for a failure: a string for people, which also has its `kind` and its parts for code.

    It is a string because users see it as `Fault.cause`.

    Args:
        problem: What is wrong.
        advice: What to do about it, where a report that lists many faults may leave that out.
        detail: What differs from sample to sample, such as a traceback. It brings its own separator.
        short_detail: What a terminal shows in place of `detail`.
        flags_advice: `advice` for somebody who gave command-line flags.
    """

    kind: FaultKind
    problem: str
    advice: str
    detail: str
    short_detail: str
    flags_advice: str

    def __new__(
        cls,
        kind: FaultKind,
        problem: str,
        advice: str = "",
        detail: str = "",
        short_detail: str | None = None,
        flags_advice: str | None = None,
    ) -> Cause:
        cause = super().__new__(cls, _with_advice(problem, advice) + detail)
        cause.kind, cause.problem, cause.advice, cause.detail = kind, problem, advice, detail
        cause.short_detail = detail if short_detail is None else short_detail
        cause.flags_advice = advice if flags_advice is None else flags_advice
        return cause

    def __reduce__(self) -> tuple[Any, ...]:
        return Cause, (self.kind, self.problem, self.advice, self.detail, self.short_detail, self.flags_advice)

    def extended(self, before: str = "", after: str = "") -> Cause:
        """The same cause, with more words around it."""
        detail, short_detail = self.detail + after, self.short_detail + after
        return Cause(self.kind, before + self.problem, self.advice, detail, short_detail, self.flags_advice)

    def without_detail(self) -> Cause:
        return Cause(self.kind, self.problem, self.advice)


def _with_advice(problem: str, advice: str) -> str:
    return f"{problem}. {advice}" if advice else problem


@dataclass(frozen=True)
class Fault:
    """A failure of a file or a sample, with its cause. `file`, `dataset` and `sample` are None if they do not apply."""

    file: str | None
    dataset: str | None
    sample: str | None
    cause: Cause

    def __str__(self) -> str:
        return f"{_location(self)}{self.cause}"


def _location(fault: Fault) -> str:
    names = [
        f"sample {fault.sample!r}" if fault.sample is not None else "",
        f"dataset {fault.dataset!r}" if fault.dataset is not None else "",
        fault.file,
    ]
    return f"{', '.join(filter(None, names))}: " if any(names) else ""


def fault_to_json(fault: Fault) -> dict[str, str | None]:
    """A fault as the commands' reports have it."""
    return {"file": fault.file, "dataset": fault.dataset, "sample": fault.sample, "cause": fault.cause}


def fault_message(fault: Fault, preface: str = "") -> Message:
    """A fault in words, for an error or a warning."""
    cause, start = fault.cause, preface + _location(fault)
    return Message(
        start + cause,
        for_terminal=start + _with_advice(cause.problem, cause.advice) + cause.short_detail,
        with_flags=start + _with_advice(cause.problem, cause.flags_advice) + cause.short_detail,
    )


def error_type_of(fault: Fault) -> type[DataError]:
    return _ERROR_TYPES.get(fault.cause.kind, DataError)


_ERROR_TYPES: dict[FaultKind, type[DataError]] = {
    FaultKind.KILLS_WORKER: DeadlySample,
    FaultKind.STALLS_WORKER: StallingSample,
}


def error_for(fault: Fault, preface: str = "") -> DataError:
    """The error that a fault is, where it is not passed over."""
    message = fault_message(fault, preface)
    error = error_type_of(fault)(message, path=fault.file, dataset=fault.dataset, sample=fault.sample)
    error._cause = fault.cause
    return error


class ReadError(Exception):
    """The internal error for a file, a dataset or a value that cannot be read.

    It never reaches users: whoever catches it knows the file and the sample, and makes it a `Fault`.
    """

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


#: What reading a file may raise. h5py turns HDF5's errors into any of these.
READ_ERRORS = (ReadError, OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)


def cause_of(error: BaseException) -> Cause:
    """The cause of one of `READ_ERRORS`, or of a `DataError`."""
    if isinstance(error, ReadError):
        return error.cause
    if isinstance(error, DataError):
        return error._cause if isinstance(error._cause, Cause) else Cause(FaultKind.UNREADABLE, str(error))
    if isinstance(error, FileNotFoundError):
        return Cause(FaultKind.NO_FILE, "the file does not exist")
    if isinstance(error, PermissionError):
        return Cause(FaultKind.UNREADABLE, "there is no permission to read the file")
    return Cause(FaultKind.DAMAGED, f"reading failed ({type(error).__name__}: {error})")
