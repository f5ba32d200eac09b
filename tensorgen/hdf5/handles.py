"""The files that a reader holds open, within a bound, and the watch on whether they have changed."""

from __future__ import annotations

import os
import resource
from collections import OrderedDict

from tensorgen.faults import (
    Cause,
    FaultKind,
    ReadError,
)
from tensorgen.hdf5.index import ShardIndex
from tensorgen.util.counters import OPEN, ReadCounters


def descriptor_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else 1 << 20


class OpenFiles:
    """Descriptors of the shards' files, with the least recently used closed first.

    `sharers` is how many of these divide the process's descriptors among them.
    """

    def __init__(self, index: ShardIndex, sharers: int, counters: ReadCounters, *, isolated: bool) -> None:
        self.index = index
        self._counters = counters
        self._home = index.file_of_shard.item
        # In the user's own process, most descriptors are not ours to take.
        self.capacity = max(min(descriptor_limit() // (4 if isolated else 16), 4096) // sharers, 1)
        self._open: OrderedDict[int, int] = OrderedDict()

    def require_unchanged(self, shard: int) -> None:
        path = self.index.changed_file(shard)
        if path is not None:
            what = "the file" if path == self.index.paths[shard] else f"{path}, which it draws on,"
            if not os.path.exists(path):
                raise ReadError(Cause(FaultKind.CHANGED, f"{what} has been removed since it was scanned"))
            cure = "make a new loader, or start its server again, to read it as it is"
            raise ReadError(Cause(FaultKind.CHANGED, f"{what} has changed since it was scanned; {cure}"))

    def descriptor(self, shard: int) -> int:
        """A descriptor that stays open until `capacity` other files have been asked for."""
        shard = self._home(shard)
        descriptor = self._open.get(shard)
        if descriptor is not None:
            self._open.move_to_end(shard)
            return descriptor
        phase = self._counters.enter_phase(OPEN)
        if len(self._open) >= self.capacity:
            os.close(self._open.popitem(last=False)[1])
        # What was opened is checked afterwards, with what was read from it.
        descriptor = self._open[shard] = os.open(self.index.paths[shard], os.O_RDONLY | os.O_NONBLOCK)
        self._counters.enter_phase(phase)
        return descriptor

    def forget(self, file: int) -> None:
        if file in self._open:
            os.close(self._open.pop(file))

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])
