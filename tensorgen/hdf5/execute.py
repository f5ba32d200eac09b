"""The one loop that carries out read plans: it reads, decodes and copies."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorgen.faults import READ_ERRORS, Cause, cause_of
from tensorgen.hdf5.read_plan import NO_RANGE, CopyRule, GatherPlan, ReadPlan
from tensorgen.storage.base import RangeReader, RangeReads
from tensorgen.util.arrays import Array, Bytes
from tensorgen.util.counters import DECODE, READ, ReadCounters


def execute(
    plan: ReadPlan | GatherPlan, files: RangeReader, counters: ReadCounters, working_on: Callable[[int], None]
) -> dict[int, Cause]:
    """Carry out a plan, and give the cause for each sample that failed. The other samples are whole.

    `working_on` is told a piece's sample before the piece is touched, so that a crash or a stall can be blamed on it.
    """
    if isinstance(plan, GatherPlan):
        _gather(plan, files, counters)
        return {}
    return _Execution(plan, files.read_ranges(plan.ranges), counters).run(working_on)


def _gather(plan: GatherPlan, files: RangeReader, counters: ReadCounters) -> None:
    maps, target, size = files.maps, plan.target, plan.contiguous.row_bytes
    assert maps is not None
    counters.bytes_read += size * len(plan.rows)
    goes_straight = plan.is_reused and plan.target_rows is None and plan.dtype == target.dtype
    if goes_straight and maps.gather_into(plan.contiguous, plan.runs, plan.rows, target):
        return
    offsets = plan.contiguous.offsets[plan.runs] + plan.rows * size
    rows = maps.gather(plan.contiguous.files[plan.runs], offsets, size).view(plan.dtype)
    target[... if plan.target_rows is None else plan.target_rows] = rows.reshape(-1, *target.shape[1:])


class _Execution:
    """One run through the pieces of a `ReadPlan`."""

    def __init__(self, plan: ReadPlan, reads: RangeReads, counters: ReadCounters) -> None:
        self._plan = plan
        self._reads = reads
        self._counters = counters
        self._scratch = memoryview(b"")

    def run(self, working_on: Callable[[int], None]) -> dict[int, Cause]:
        plan, reads, counters, enter_phase = self._plan, self._reads, self._counters, self._counters.enter_phase
        failures: dict[int, Cause] = {}
        flat_number, flat = -1, self._scratch
        columns = plan.sample, plan.first_range, plan.filter_mask, plan.rule, plan.target, plan.target_offset
        pieces = zip(*(column.tolist() for column in columns), strict=True)
        for piece, (sample, first_range, filter_mask, rule_number, target_number, offset) in enumerate(pieces):
            if sample in failures:
                continue
            working_on(sample)
            rule, target = plan.rules[rule_number], plan.targets[target_number]
            decoder, size = rule.decoder, rule.size
            if first_range == NO_RANGE:
                target[rule.target_index or ...] = np.frombuffer(plan.fills[piece], rule.dtype)[0]
                continue
            if rule.target_index is None and target_number != flat_number:
                flat_number, flat = target_number, target.reshape(-1).view(np.uint8).data
            phase = enter_phase(READ)
            try:
                if decoder is not None:
                    stored = reads.read(first_range)
                    enter_phase(DECODE if decoder.has_filters else READ)
                    if rule.target_index is None:
                        decoder.decode_into(stored, filter_mask, flat[offset : offset + size])
                    else:
                        _copy(decoder.decode(stored, filter_mask, self._room(size)), rule, target)
                    counters.bytes_read += len(stored)
                    counters.inflation += size - len(stored)
                    counters.chunks_decoded += 1
                elif rule.target_index is None:
                    reads.read_into(first_range, flat[offset : offset + size])
                    counters.bytes_read += size
                else:
                    copied = _copy(self._plain_bytes(rule, first_range), rule, target)
                    counters.bytes_read += copied if rule.is_view else size
            except READ_ERRORS as error:
                failures[sample] = cause_of(error)
            enter_phase(phase)
        return failures

    def _plain_bytes(self, rule: CopyRule, first_range: int) -> Bytes:
        if rule.is_view:
            return self._reads.view(first_range)
        room, size = self._room(rule.size), rule.size // rule.range_count
        for number in range(rule.range_count):
            self._reads.read_into(first_range + number, room[number * size : (number + 1) * size])
        return room

    def _room(self, size: int) -> memoryview:
        """A buffer for one piece, which the next piece will use again."""
        if len(self._scratch) < size:
            self._scratch = np.empty(size, np.uint8).data
        return self._scratch[:size]


def _copy(data: Bytes, rule: CopyRule, target: Array) -> int:
    """Copy the elements that a rule takes from a piece's decoded bytes, and give their size."""
    values = np.ndarray(rule.shape, rule.dtype, data, 0, rule.strides)[rule.source_index]
    if rule.run_type is None:
        target[rule.target_index] = values
    else:
        target[rule.target_index].view(rule.run_type)[...] = values.view(rule.run_type)
    return int(values.nbytes)
