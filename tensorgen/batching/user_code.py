"""Calling the user's functions, with their errors turned into faults."""

from __future__ import annotations

import signal
import traceback
from collections.abc import Callable
from typing import Any

from tensorgen.faults import Cause, FaultKind, ReadError


class FunctionFailed(ReadError):
    """The error for a user's function that raised, or returned something that cannot be used."""


def call(name: str, function: Callable[..., Any], *arguments: Any, kind: FaultKind = FaultKind.USER_CODE) -> Any:
    """Call a function of the user's. Whatever it raises is a fault of this `kind`."""
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and _is_from_signal_handler(error):
            raise
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        stack = traceback.extract_tb(frames)
        raised_at = f" ({stack[-1].filename}:{stack[-1].lineno})" if stack else ""
        problem = f"{name} raised {type(error).__name__}: {error}"
        raise FunctionFailed(Cause(kind, problem, detail=f"\n{trace}", short_detail=raised_at)) from None


def _is_from_signal_handler(error: BaseException) -> bool:
    """Whether the program's own handler of a signal raised it, which merely happened to run within the function."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = {getattr(each, "__code__", None) or getattr(type(each).__call__, "__code__", None) for each in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
