"""The arena: all the memory that tasks write to. The parent process owns it, and workers map it."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray

from tensorgen_workers.job import Slot
from tensorgen_workers.temporary import in_temporary_folder

_FIRST_SEGMENT_BYTES = 64 << 20
_MOST_GROWTH_BYTES = 1 << 30
# Freed slots keep their pages up to this many bytes, since a page costs more to fault in than to fill.
_SPARE_BYTES = 1 << 30
# A program may hold this much, or this many buffers, before it is handed copies.
_LOAN_BYTES = 256 << 20
_LOAN_COUNT = 4


def nameless_file(label: str) -> int:
    """A descriptor of an empty file that has no name, so that nothing can outlive its processes."""
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create(label)
    descriptor, path = in_temporary_folder(lambda folder: tempfile.mkstemp(prefix=label, dir=folder))
    os.unlink(path)
    return descriptor


class Buffer:
    """A slot of the arena, which is free again once nothing refers to this object.

    Tasks refer to the buffers that they use, and so does every array over a lent buffer, through its
    chain of bases. The guarantee ends at a raw pointer that is kept without its array.
    """

    __slots__ = ("__array_interface__", "__weakref__", "_freed", "_segment", "lent", "slot")

    def __init__(self, slot: Slot, segment: NDArray[np.uint8], address: int, freed: _FreedSlots) -> None:
        self.slot = slot
        #: Whether `Arena.lend` has handed it to the user's program.
        self.lent = False
        self._segment = segment  # Keeps the mapping alive.
        self._freed = freed
        self.__array_interface__ = {
            "data": (address + slot.offset, False),
            "shape": (slot.size,),
            "typestr": "|u1",
            "version": 3,
        }

    def __del__(self) -> None:
        # This runs on any thread, at any point of it, so it may only append to a deque.
        self._freed.append((self.slot, self.lent))


#: The slots whose buffers have been garbage-collected, each with whether it was on loan.
_FreedSlots = deque[tuple[Slot, bool]]


class Arena:
    """Growable memory, in one nameless file that workers inherit, or private to this process.

    It grows by segments that are never moved, so an array stays valid after growth and after `close`.
    Allocating never waits for a slot to come back.
    """

    def __init__(self, *, shared: bool) -> None:
        self.descriptor = nameless_file("tensorgen-arena") if shared else -1
        # By each segment's start: its mapping, and an array over it with that array's address.
        self._maps: dict[int, mmap.mmap] = {}
        self._arrays: dict[int, tuple[NDArray[np.uint8], int]] = {}
        self._size = 0
        # The end of the newest segment, from which new slots are cut.
        self._unused = Slot(0, 0, 0, 0)
        # Free slots by size. Those that still have their pages are reused first, and add up to `_spare_bytes`.
        self._free_with_pages: defaultdict[int, list[Slot]] = defaultdict(list)
        self._free_without_pages: defaultdict[int, list[Slot]] = defaultdict(list)
        self._spare_bytes = 0
        self._freed: _FreedSlots = deque()
        self._loans: set[Slot] = set()
        self._loan_bytes = 0

    def allocate(self, size: int) -> Buffer:
        """A page-aligned buffer of at least `size` bytes, with any contents."""
        self._reclaim_freed()
        size = _size_class(size)
        if with_pages := self._free_with_pages[size]:
            slot = with_pages.pop()
            self._spare_bytes -= size
        elif without_pages := self._free_without_pages[size]:
            slot = without_pages.pop()
        else:
            slot = self._new_slot(size)
        return Buffer(slot, *self._arrays[slot.segment], self._freed)

    def lend(self, buffer: Buffer, size: int) -> NDArray[np.uint8]:
        """A buffer's bytes as an array that the caller may keep for as long as it likes.

        The array is a view of the buffer. Once too much is on loan, it is a copy of the first `size` bytes instead.
        """
        self._reclaim_freed()
        array: NDArray[np.uint8] = np.asarray(buffer)
        if len(self._loans) >= _LOAN_COUNT and self._loan_bytes + buffer.slot.size > _LOAN_BYTES:
            return array[:size].copy()
        buffer.lent = True
        self._loans.add(buffer.slot)
        self._loan_bytes += buffer.slot.size
        return array

    def trim(self) -> None:
        """Give back the pages of the slots that are free."""
        self._reclaim_freed()
        for size, slots in self._free_with_pages.items():
            for slot in slots:
                self._release_pages(self._maps[slot.segment], slot.offset, slot.size)
            self._free_without_pages[size] += slots
        self._free_with_pages.clear()
        self._spare_bytes = 0

    def segment(self, slot: Slot) -> mmap.mmap:
        """The mapping of the segment that holds a slot."""
        return self._maps[slot.segment]

    def close(self) -> None:
        """Give back all memory but the buffers on loan. No task may be running."""
        self._reclaim_freed()
        for start, segment in self._maps.items():
            position = 0
            for loan in sorted(slot for slot in self._loans if slot.segment == start):
                self._release_pages(segment, position, loan.offset - position)
                position = loan.offset + loan.size
            self._release_pages(segment, position, len(segment) - position)
        self._maps.clear()
        self._arrays.clear()
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    def _reclaim_freed(self) -> None:
        """Put the slots of garbage-collected buffers on the free lists."""
        while self._freed:
            slot, lent = self._freed.popleft()
            if lent:
                self._loans.discard(slot)
                self._loan_bytes -= slot.size
            if self._spare_bytes < _SPARE_BYTES:
                self._free_with_pages[slot.size].append(slot)
                self._spare_bytes += slot.size
            else:
                self._release_pages(self._maps[slot.segment], slot.offset, slot.size)
                self._free_without_pages[slot.size].append(slot)

    def _new_slot(self, size: int) -> Slot:
        if self._unused.size < size:
            self._grow(max(size, min(max(self._size, _FIRST_SEGMENT_BYTES), _MOST_GROWTH_BYTES)))
        unused = self._unused
        self._unused = unused._replace(offset=unused.offset + size, size=unused.size - size)
        return unused._replace(size=size)

    def _grow(self, size: int) -> None:
        """Add a segment of `size` bytes, from which new slots are then cut."""
        start = self._size
        if self.descriptor >= 0:
            os.ftruncate(self.descriptor, start + size)
            segment = mmap.mmap(self.descriptor, size, offset=start)
        else:
            segment = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        array = np.frombuffer(segment, np.uint8)
        self._maps[start] = segment
        self._arrays[start] = array, array.ctypes.data
        self._size += size
        self._unused = Slot(start, size, 0, size)

    def _release_pages(self, segment: mmap.mmap, offset: int, size: int) -> None:
        advice = getattr(mmap, "MADV_REMOVE" if self.descriptor >= 0 else "MADV_DONTNEED", None)
        if size and advice is not None:
            with contextlib.suppress(OSError):
                segment.madvise(advice, offset, size)


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that buffers of about one size take each other's slots."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return max(-(-size // step), 1) * step
