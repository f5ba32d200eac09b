"""The arena: all the memory that tasks write to. The parent process owns it, and workers map it."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import tempfile
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgen_workers.job import Slot
from tensorgen_workers.temporary import in_temporary_folder

_FIRST_SEGMENT_BYTES = 64 << 20
_MOST_GROWTH_BYTES = 1 << 30
# Freed slots keep their pages up to this many bytes, since a page costs more to fault in than to fill.
_SPARE_BYTES = 1 << 30
# A program may hold this much, or arrays of this many slots, before it is handed copies.
_LOAN_BYTES = 256 << 20
_LOAN_SLOTS = 4
# A smaller array is always copied, which costs less than keeping its slot.
_LEAST_LOAN_BYTES = 64 << 10
# Slots of which only a part is still held keep their other pages up to this many bytes. Most are soon free anyway.
_PARTLY_HELD_BYTES = 64 << 20
_PARTLY_HELD_SLOTS = 2
# TensorFlow and JAX take an array without copying it only if it is aligned so.
_ALIGNMENT = 64


def nameless_file(label: str) -> int:
    """A descriptor of an empty file that has no name, so that nothing can outlive its processes."""
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create(label)
    descriptor, path = in_temporary_folder(lambda folder: tempfile.mkstemp(prefix=label, dir=folder))
    os.unlink(path)
    return descriptor


class Buffer:
    """Some bytes of a slot of the arena. The slot is free again once nothing refers to any of its buffers.

    Tasks refer to the buffers that they use, and so does every array over a buffer, through its chain of bases. The
    guarantee ends at a raw pointer that is kept without its array.
    """

    __slots__ = ("__array_interface__", "__weakref__", "_segment", "slot")

    def __init__(self, slot: Slot, segment: NDArray[np.uint8], address: int, size: int) -> None:
        self.slot = slot
        self._segment = segment  # Keeps the mapping alive.
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}


class _Span(NamedTuple):
    """The bytes of a segment that one buffer covers, and whether the user's program holds them."""

    start: int
    stop: int
    is_loan: bool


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
        # Each buffer is watched through a weak reference, whose callback is `deque.append`. That is safe on any thread,
        # and runs no Python code, in which a KeyboardInterrupt would be lost.
        self._collected: deque[weakref.ref[Buffer]] = deque()
        self._slot_of: dict[weakref.ref[Buffer], Slot] = {}
        self._spans: dict[Slot, dict[weakref.ref[Buffer], _Span]] = {}
        #: The slots that have lost a buffer and still have others, oldest first.
        self._partly_held: dict[Slot, None] = {}
        self._loan_counts: Counter[Slot] = Counter()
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
        self._spans[slot] = {}
        return self._new_buffer(slot, _Span(slot.offset, slot.offset + slot.size, is_loan=False))

    def lend(self, slot: Slot, array: NDArray[Any]) -> NDArray[Any]:
        """A contiguous array over a slot's buffer, as one that the caller may keep at about the cost of its own size.

        It is a view of the same bytes, unless the array is small or too much is on loan.
        """
        size = array.nbytes
        if size < _LEAST_LOAN_BYTES or not self._may_lend(size):
            return _aligned_copy(array)
        start = array.ctypes.data - self._arrays[slot.segment][1]
        assert slot.offset <= start <= slot.offset + slot.size - size
        self._loan_counts[slot] += 1
        self._loan_bytes += size
        buffer = self._new_buffer(slot, _Span(start, start + size, is_loan=True))
        return np.ndarray(array.shape, array.dtype, np.asarray(buffer))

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
            spans = (span for slot, held in self._spans.items() if slot.segment == start for span in held.values())
            self._release_all_but(segment, 0, len(segment), (span for span in spans if span.is_loan))
        self._slot_of.clear()
        self._maps.clear()
        self._arrays.clear()
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    def _may_lend(self, size: int) -> bool:
        if self._loan_bytes + size > _LOAN_BYTES:
            self._reclaim_freed()
        return self._loan_bytes + size <= _LOAN_BYTES or len(self._loan_counts) < _LOAN_SLOTS

    def _new_buffer(self, slot: Slot, span: _Span) -> Buffer:
        segment, address = self._arrays[slot.segment]
        buffer = Buffer(slot, segment, address + span.start, span.stop - span.start)
        reference = weakref.ref(buffer, self._collected.append)
        self._spans[slot][reference] = span
        self._slot_of[reference] = slot
        return buffer

    def _reclaim_freed(self) -> None:
        """Free the slots whose buffers have all been garbage-collected, and shrink those that are held in part."""
        if not self._collected:
            return
        while self._collected:
            reference = self._collected.popleft()
            if (slot := self._slot_of.pop(reference, None)) is None:
                continue
            span = self._spans[slot].pop(reference)
            if span.is_loan:
                self._loan_bytes -= span.stop - span.start
                self._loan_counts[slot] -= 1
                if not self._loan_counts[slot]:
                    del self._loan_counts[slot]
            if self._spans[slot]:
                self._partly_held[slot] = None
            else:
                self._free(slot)
        partly_held = self._partly_held
        while len(partly_held) > _PARTLY_HELD_SLOTS and sum(slot.size for slot in partly_held) > _PARTLY_HELD_BYTES:
            del partly_held[slot := next(iter(partly_held))]
            kept = self._spans[slot].values()
            self._release_all_but(self._maps[slot.segment], slot.offset, slot.offset + slot.size, kept)

    def _free(self, slot: Slot) -> None:
        del self._spans[slot]
        self._partly_held.pop(slot, None)
        if self._spare_bytes < _SPARE_BYTES:
            self._free_with_pages[slot.size].append(slot)
            self._spare_bytes += slot.size
        else:
            self._release_pages(self._maps[slot.segment], slot.offset, slot.size)
            self._free_without_pages[slot.size].append(slot)

    def _release_all_but(self, segment: mmap.mmap, start: int, stop: int, kept: Iterable[_Span]) -> None:
        """Give back the pages from `start` to `stop` that none of these spans touches."""
        for span in (*sorted(kept), _Span(stop, stop, is_loan=False)):
            self._release_pages(segment, start, max(span.start - span.start % mmap.PAGESIZE - start, 0))
            start = max(start, span.stop + -span.stop % mmap.PAGESIZE)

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


def _aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    memory = np.zeros(array.nbytes + _ALIGNMENT, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))  # Asking NumPy takes three times as long.
    copy: NDArray[Any] = np.ndarray(array.shape, array.dtype, memory, -address % _ALIGNMENT)
    copy[...] = array
    return copy


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that buffers of about one size take each other's slots."""
    step = max(mmap.PAGESIZE, 1 << max(size.bit_length() - 4, 0))
    return max(-(-size // step), 1) * step
