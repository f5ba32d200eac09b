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

_parent_ends: set[int] = set()


def create() -> tuple[int, int]:
    """The worker's end and the parent's end of a new lifeline."""
    worker_end, parent_end = os.pipe()
    _parent_ends.add(parent_end)
    return worker_end, parent_end


def release(parent_end: int) -> None:
    """Close the parent's end of a lifeline, unless it is closed already."""
    if parent_end in _parent_ends:
        _parent_ends.discard(parent_end)
        os.close(parent_end)


def _release_in_fork() -> None:
    """Close a fork's copies of the parent's ends, which would keep the workers alive after the parent."""
    for parent_end in list(_parent_ends):
        release(parent_end)


os.register_at_fork(after_in_child=_release_in_fork)


def die_with_parent(worker_end: int) -> None:
    """End this process as soon as the parent's end closes."""
    if sys.platform == "linux":
        # The kernel sends the signal, so this works while native code holds the interpreter's lock.
        fcntl.fcntl(worker_end, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(worker_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(worker_end, fcntl.F_SETFL, fcntl.fcntl(worker_end, fcntl.F_GETFL) | os.O_ASYNC)
    threading.Thread(target=_exit_when_closed, args=(worker_end,), name="lifeline", daemon=True).start()


def _exit_when_closed(worker_end: int) -> None:
    poller = select.poll()
    poller.register(worker_end, select.POLLIN)
    poller.poll()
    os._exit(0)
