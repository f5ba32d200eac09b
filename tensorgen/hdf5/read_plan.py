"""Read plans: arrays that say which bytes of which files go where in memory.

`planner.py` makes them from the index and does no reading. `execute.py` carries them out, and knows nothing of shards,
layouts or chunk tables.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tensorgen.codecs.registry import ChunkDecoder
from tensorgen.storage.base import ByteRanges
from tensorgen.util.arrays import Array, DType, Flags, Integers, Shape
from tensorgen.util.axis_indices import Takes
from tensorgen.util.sizes import KiB

#: Up to this size, handling a range by itself costs more than copying it.
SMALL_RANGE_BYTES = 16 * KiB
#: In place of a piece's first range: nothing was ever written there, so it reads as the dataset's fill value.
NO_RANGE = -1


class CopyRule(NamedTuple):
    """How the stored bytes of a piece become an array, and which of its elements go where. Many pieces share one."""

    #: The array that the bytes are, once decoded: its type, its shape, and how many bytes it spans.
    dtype: DType
    shape: Shape
    size: int
    #: NumPy indexes, for `target[target_index] = array[source_index]`. With none, the bytes go to the target as they
    #: are, and are read or decoded straight into it.
    source_index: tuple[Any, ...] | None = None
    target_index: tuple[Any, ...] | None = None
    #: For a whole chunk, which is read with one call and counted as decoded. Other pieces are plain bytes.
    decoder: ChunkDecoder | None = None
    #: What is still to be taken from `array[source_index]`, along the axes whose positions are no range.
    source_takes: Takes = ()
    #: The array's strides, unless it lies in C order with no gaps.
    strides: Shape | None = None
    #: How many ranges of equal size make the piece, end to end.
    range_count: int = 1
    #: Whether its range is a view of a memory map, of which only the indexed elements are touched.
    is_view: bool = False
    #: Whether `target[target_index]` is a view of the shape that is copied, which a kernel can then fill.
    fills_box: bool = False
    #: For a piece that was never written, the bytes of one element.
    fill: bytes = b""

    def dense_range(self) -> tuple[int, int]:
        """The offset and the size of the bytes that a view touches, or a size of 0 if it touches under half of them."""
        box = [range(size)[index] for size, index in zip(self.shape, (self.source_index or ())[:-1], strict=False)]
        box += map(range, self.shape[len(box) :])
        first = last = 0
        for axis, size in zip(box, self.shape, strict=True):
            first, last = first * size + axis[0], last * size + axis[-1]
        count = last - first + 1 if 2 * math.prod(map(len, box)) > last - first else 0
        return first * self.dtype.itemsize, count * self.dtype.itemsize


class ReadPlan(NamedTuple):
    """The direct reads of one dataset for one task, as pieces. A piece is a chunk, or a stretch of plain bytes.

    Each array from `sample` to `target_offset` has an entry for each piece.
    """

    #: The sample that is to blame if the piece fails or kills its worker, as a row of the array that was asked for.
    sample: Integers
    #: Its first range in `ranges`, or `NO_RANGE`.
    first_range: Integers
    #: For a whole chunk, its line in the dataset's chunk table.
    line: Integers
    #: Bit i is set if the dataset's filter i was not applied to its chunk.
    filter_mask: Integers
    #: Its numbers in `rules` and in `targets`.
    rule: Integers
    target: Integers
    #: For a rule with no indexes, where its bytes begin in the target.
    target_offset: Integers
    ranges: ByteRanges
    rules: list[CopyRule]
    targets: list[Array]

    def ranges_to_prefetch(self, cached: Flags | None = None) -> ByteRanges:
        """Its ranges, but of each view only what is worth reading ahead, and none of a chunk that is `cached`."""
        files, offsets, sizes = (column.copy() for column in self.ranges)
        if cached is not None:
            is_chunk = np.array([rule.decoder is not None for rule in self.rules])[self.rule]
            sizes[self.first_range[cached & is_chunk & (self.first_range != NO_RANGE)]] = 0
        for first_range, rule in zip(self.first_range.tolist(), self.rule.tolist(), strict=True):
            if self.rules[rule].is_view:
                skipped, sizes[first_range] = self.rules[rule].dense_range()
                offsets[first_range] += skipped
        return ByteRanges(files[sizes > 0], offsets[sizes > 0], sizes[sizes > 0])


class GatherPlan(NamedTuple):
    """Reads of plain bytes that go to one array as they are. They need no rules, so a batch can be one kernel call.

    `ranges`, `samples` and `target_offsets` have an entry for each range.
    """

    ranges: ByteRanges
    #: The sample that is to blame for the range.
    samples: Integers
    #: The stored type. If the target has another, the bytes go to an array of its shape and are then converted.
    dtype: DType
    target: Array
    target_offsets: Integers
    #: The rows of the target that are filled, unless all are.
    target_rows: Integers | None = None

    def ranges_to_prefetch(self) -> ByteRanges:
        """Its ranges in file order, as they are read."""
        order = np.lexsort((self.ranges.offsets, self.ranges.files))
        return ByteRanges(*(column[order] for column in self.ranges))


class PlanBuilder:
    """A `ReadPlan` that is being put together, piece by piece."""

    def __init__(self) -> None:
        # Rows of the plan's arrays, end to end.
        self._pieces: list[int] = []
        self._ranges: list[int] = []
        self._rules: list[CopyRule] = []
        self._targets: list[Array] = []

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def set_target(self, target: Array) -> None:
        """Name the array that the following pieces go to."""
        self._targets.append(target)

    def add(
        self, sample: int, rule: CopyRule, file: int, offset: int, size: int, filter_mask: int = 0, line: int = 0
    ) -> None:
        """Add a piece that is one range."""
        self._pieces += sample, len(self._ranges) // 3, line, filter_mask, len(self._rules), len(self._targets) - 1, 0
        self._rules.append(rule)
        self._ranges += file, offset, size

    def add_ranges(self, sample: int, rule: CopyRule, file: int, offsets: Iterable[int]) -> None:
        """Add a piece that is `rule.range_count` ranges."""
        first, *others = offsets
        size = rule.size // rule.range_count
        self.add(sample, rule, file, first, size)
        for offset in others:
            self._ranges += file, offset, size

    def add_fill(self, sample: int, rule: CopyRule, fill: bytes) -> None:
        """Add a piece that was never written."""
        self._pieces += sample, NO_RANGE, 0, 0, len(self._rules), len(self._targets) - 1, 0
        self._rules.append(rule._replace(fill=fill))

    def build(self) -> ReadPlan:
        sample, first, line, filter_mask, rule, target, offset = np.array(self._pieces, np.int64).reshape(-1, 7).T
        ranges = ByteRanges(*np.array(self._ranges, np.int64).reshape(-1, 3).T)
        return ReadPlan(sample, first, line, filter_mask, rule, target, offset, ranges, self._rules, self._targets)
