"""Pausing Python's automatic garbage collection while requests are under way.

h5py holds its lock while it waits for a read, and needs that lock to free any of its objects. A collection starts in
whichever thread happens to allocate. If that is a thread which the read needs, neither could ever go on.
"""

from __future__ import annotations

import gc
import os
import threading

_lock = threading.RLock()
#: Whatever has paused the collector. It is empty if the program had turned that off itself.
_holders: set[object] = set()


def pause_collection(holder: object) -> None:
    """Turn automatic collection off, until each holder has resumed it."""
    with _lock:
        if _holders or gc.isenabled():
            _holders.add(holder)
            gc.disable()


def resume_collection(holder: object) -> None:
    """End a holder's pause, if it has one. While others go on, as in Dask's threads, this thread does what is due."""
    with _lock:
        if holder not in _holders:
            return
        _holders.remove(holder)
        if not _holders:
            gc.enable()
            return
    is_due = [count > threshold > 0 for count, threshold in zip(gc.get_count(), gc.get_threshold(), strict=True)]
    if is_due[0]:
        gc.collect(max(generation for generation, due in enumerate(is_due) if due))


def _resume_in_fork() -> None:
    global _lock
    _lock = threading.RLock()
    if _holders:
        _holders.clear()
        gc.enable()


os.register_at_fork(after_in_child=_resume_in_fork)
