"""Locks between processes that a killed holder gives up, and that nobody waits for without end."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0002, 0.05


@contextlib.contextmanager
def locked(path: str | os.PathLike[str], seconds: float) -> Iterator[int | None]:
    """Hold a file's lock, and give its descriptor. Give None if somebody else holds it for all of `seconds`."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield descriptor if _acquire(descriptor, time.monotonic() + seconds) else None
    finally:
        with contextlib.suppress(OSError):  # Closing is not enough, if the process has been forked in the meantime.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _acquire(descriptor: int, deadline: float) -> bool:
    pause = _FIRST_PAUSE_SECONDS
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
