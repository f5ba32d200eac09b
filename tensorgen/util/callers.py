"""Which library is calling, as the stack shows it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType


def frames_in(*modules: str) -> Iterator[FrameType]:
    """This thread's frames that run code of these modules, innermost first."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back
