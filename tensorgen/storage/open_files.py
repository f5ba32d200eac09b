"""The files that a reader holds open, within the process's limit."""

from __future__ import annotations

import os
import resource
from collections import OrderedDict
from collections.abc import Sequence

from tensorgen.util.counters import OPEN, ReadCounters


def descriptor_limit() -> int:
    """How many files this process may have open."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else 1 << 20


def descriptors_in_use() -> int:
    """At least this many are in use, since they are given lowest first."""
    try:
        lowest_free = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return descriptor_limit()
    os.close(lowest_free)
    return lowest_free


class OpenFiles:
    """Descriptors of files by their numbers, of which the least recently used is closed first."""

    def __init__(self, paths: Sequence[str], capacity: int, counters: ReadCounters) -> None:
        self._paths = paths
        self._capacity = capacity
        self._counters = counters
        self._open: OrderedDict[int, int] = OrderedDict()

    def descriptor(self, file: int) -> int:
        """A descriptor that stays open until `capacity` other files have been asked for."""
        descriptor = self._open.get(file)
        if descriptor is not None:
            self._open.move_to_end(file)
            return descriptor
        phase = self._counters.enter_phase(OPEN)
        if len(self._open) >= self._capacity:
            os.close(self._open.popitem(last=False)[1])
        # Whether this is still the file that was scanned is checked afterwards, with what was read from it.
        descriptor = self._open[file] = os.open(self._paths[file], os.O_RDONLY | os.O_NONBLOCK)
        self._counters.enter_phase(phase)
        return descriptor

    def forget(self, file: int) -> None:
        if file in self._open:
            os.close(self._open.pop(file))

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
