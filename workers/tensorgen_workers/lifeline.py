"""Ties a worker's life to its parent's, by a pipe that only the parent holds open.

`PR_SET_PDEATHSIG` would not do, since it fires when the *thread* that started the worker ends.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
import sys
import threading

_held: set[int] = set()


def create() -> tuple[int, int]:
    """The worker's end and the parent's end of a new lifeline."""
    theirs, ours = os.pipe()
    _held.add(ours)
    return theirs, ours


def release(ours: int) -> None:
    if ours in _held:
        _held.discard(ours)
        os.close(ours)


def _release_in_fork() -> None:
    for ours in list(_held):
        release(ours)


os.register_at_fork(after_in_child=_release_in_fork)


def die_with_parent(theirs: int) -> None:
    """End this process as soon as the parent's end closes."""
    if sys.platform == "linux":
        # The kernel sends the signal, so this works while native code holds the interpreter's lock.
        fcntl.fcntl(theirs, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(theirs, fcntl.F_SETFL, fcntl.fcntl(theirs, fcntl.F_GETFL) | os.O_ASYNC)
    threading.Thread(target=_watch, args=(theirs,), name="lifeline", daemon=True).start()


def _watch(theirs: int) -> None:
    poller = select.poll()
    poller.register(theirs, select.POLLIN)
    poller.poll()
    os._exit(0)
