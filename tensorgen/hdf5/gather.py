"""Carrying out a `GatherPlan`: copying plain ranges from memory maps, or reading neighbours together."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorgen import kernels
from tensorgen.faults import READ_ERRORS, Cause, cause_of
from tensorgen.hdf5.read_plan import SMALL_RANGE_BYTES, GatherPlan
from tensorgen.storage.base import ByteRanges, RangeReader
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import ReadCounters
from tensorgen.util.sizes import KiB, MiB

# Reading across a gap this small costs less than another system call.
_GAP = 2 * KiB
_LONGEST_JOINED_READ = 1 * MiB
# Mapped ranges are copied in one call. Larger ones get a call each, so that a slow disk still shows progress.
_LARGEST_MEAN_RANGE = 256 * KiB


def gather(
    plan: GatherPlan, files: RangeReader, counters: ReadCounters, working_on_sample: Callable[[int], None]
) -> dict[int, Cause]:
    """Fill a plan's target, and give the cause for each sample that failed."""
    ranges, target = plan.ranges, plan.target
    stored = target if plan.dtype == target.dtype else np.zeros(target.shape, plan.dtype)
    stored_bytes = stored.reshape(-1).view(np.uint8)
    total = int(ranges.sizes.sum())
    failures: dict[int, Cause] = {}
    if files.maps is not None and files.maps.has_all(ranges.files):
        if total <= _LARGEST_MEAN_RANGE * len(ranges.sizes):
            kernels.gather(files.maps.views, *ranges, stored_bytes, plan.target_offsets)
        else:
            for number, sample in enumerate(plan.samples.tolist()):
                working_on_sample(sample)
                one = slice(number, number + 1)
                one_range = ranges.files[one], ranges.offsets[one], ranges.sizes[one]
                kernels.gather(files.maps.views, *one_range, stored_bytes, plan.target_offsets[one])
    else:
        reader = _JoiningReader(plan, stored_bytes, files, working_on_sample)
        reader.read(np.lexsort((ranges.offsets, ranges.files)), joining=True)
        failures = reader.failures
    counters.bytes_read += total
    if stored is not target:
        filled = ... if plan.target_rows is None else plan.target_rows
        target[filled] = stored[filled]
    return failures


class _JoiningReader:
    """The reader of a `GatherPlan`'s ranges in file order, which joins small ones that lie close into one read."""

    def __init__(
        self, plan: GatherPlan, target: Array, files: RangeReader, working_on_sample: Callable[[int], None]
    ) -> None:
        self.failures: dict[int, Cause] = {}
        self._plan = plan
        self._target = target
        self._files = files
        self._working_on_sample = working_on_sample

    def read(self, chosen: Integers, *, joining: bool) -> None:
        """Read the ranges with these numbers, which are in file order."""
        plan = self._plan
        chosen = chosen[plan.ranges.sizes[chosen] > 0]
        if not len(chosen):
            return
        ranges = ByteRanges(*(column[chosen] for column in plan.ranges))
        firsts = _first_of_each_read(ranges) if joining else np.arange(len(chosen))
        starts = ranges.offsets[firsts]
        sizes = np.maximum.reduceat(ranges.offsets + ranges.sizes, firsts) - starts
        counts = np.diff(firsts, append=len(chosen))
        reads = self._files.read_ranges(ByteRanges(ranges.files[firsts], starts, sizes))
        target, target_offsets = self._target.data, plan.target_offsets[chosen]
        joined: dict[int, memoryview] = {}
        columns = firsts, counts, sizes, plan.samples[chosen[firsts]], target_offsets[firsts]
        for number, (first, count, size, sample, at) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            self._working_on_sample(sample)
            try:
                if count == 1:
                    reads.read_into(number, target[at : at + size])
                else:
                    buffer = np.empty(size, np.uint8).data
                    reads.read_into(number, buffer)
                    joined[number] = buffer
            except READ_ERRORS as error:
                if count == 1:
                    self.failures.setdefault(sample, cause_of(error))
                else:  # A sound sample must not fail with its neighbour.
                    self.read(chosen[first : first + count], joining=False)
        if joined:
            is_joined = np.zeros(len(firsts), bool)
            is_joined[list(joined)] = True
            left = is_joined.repeat(counts)
            numbers = np.arange(len(firsts)).repeat(counts)[left]
            offsets = ranges.offsets[left] - starts[numbers]
            kernels.gather(joined, numbers, offsets, ranges.sizes[left], self._target, target_offsets[left])


def _first_of_each_read(ranges: ByteRanges) -> Integers:
    """Which of these sorted ranges begin a read. Each of the others is joined to the one before it."""
    files, offsets, sizes = ranges
    is_small, stretches = sizes <= SMALL_RANGE_BYTES, offsets // _LONGEST_JOINED_READ
    begins = np.ones(len(files), bool)
    is_close = (files[1:] == files[:-1]) & (offsets[1:] - offsets[:-1] - sizes[:-1] <= _GAP)
    begins[1:] = ~(is_close & is_small[1:] & is_small[:-1] & (stretches[1:] == stretches[:-1]))
    return np.flatnonzero(begins)
