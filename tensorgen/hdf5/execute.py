"""The one loop that carries out read plans: it reads, decodes and copies."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorgen import kernels
from tensorgen.faults import READ_ERRORS, Cause, cause_of
from tensorgen.hdf5.chunk_cache import ChunkCache
from tensorgen.hdf5.gather import gather
from tensorgen.hdf5.read_plan import NO_RANGE, CopyRule, GatherPlan, ReadPlan
from tensorgen.storage.base import RangeReader, RangeReads
from tensorgen.util.arrays import Array, Bytes, Integers
from tensorgen.util.counters import DECODE, READ, ReadCounters
from tensorgen_workers.job import Context


def execute(
    plan: ReadPlan | GatherPlan,
    files: RangeReader,
    counters: ReadCounters,
    context: Context,
    items: Integers | None,
    cache: ChunkCache | None = None,
) -> dict[int, Cause]:
    """Carry out a plan, and give the cause for each sample that failed. The other samples are whole.

    Before a piece is touched, the engine is told its sample, so that a crash or a stall can be blamed on that. `items`
    has the number by which the engine knows each sample, unless that is the plan's own.
    """
    if isinstance(plan, GatherPlan):
        return gather(plan, files, counters, lambda row: context.working_on(row if items is None else items.item(row)))
    execution = _Execution(plan, files.read_ranges(plan.ranges), counters, cache)
    return execution.run(plan.sample if items is None else items[plan.sample], context.working_on)


class _TargetBytes(dict[int, memoryview]):
    """A plan's targets as flat bytes, by their numbers. Only those that are asked for need be contiguous."""

    def __init__(self, targets: list[Array]) -> None:
        self._targets = targets

    def __missing__(self, number: int) -> memoryview:
        flat = self[number] = self._targets[number].reshape(-1).view(np.uint8).data
        return flat


class _Execution:
    """One run through the pieces of a `ReadPlan`."""

    def __init__(self, plan: ReadPlan, reads: RangeReads, counters: ReadCounters, cache: ChunkCache | None) -> None:
        self._plan = plan
        self._cache = cache
        self._reads = reads
        self._counters = counters
        self._bytes_of = _TargetBytes(plan.targets)
        self._scratch = memoryview(b"")

    def run(self, items: Integers, working_on: Callable[[int], None]) -> dict[int, Cause]:
        plan, read, enter_phase = self._plan, self._reads.read, self._counters.enter_phase
        rules, targets, cache = plan.rules, plan.targets, self._cache
        failures: dict[int, Cause] = {}
        chunks = stored_bytes = decoded_bytes = 0
        lines, shared_rows = ([], []) if cache is None else (plan.line.tolist(), cache.shared_rows(plan.line).tolist())
        columns = plan.sample, items, plan.first_range, plan.filter_mask, plan.rule, plan.target, plan.target_offset
        pieces = zip(range(len(items)), *[column.tolist() for column in columns], strict=True)
        for piece, sample, item, first_range, filter_mask, rule_number, target_number, offset in pieces:
            if sample in failures:
                continue
            working_on(item)
            rule, phase = rules[rule_number], enter_phase(READ)
            try:
                if first_range == NO_RANGE:
                    targets[target_number][rule.target_index or ...] = np.frombuffer(rule.fill, rule.dtype)[0]
                elif (decoder := rule.decoder) is None:
                    self._read_plain(rule, first_range, target_number, offset)
                elif cache is not None and (kept := cache.get(lines[piece], shared_rows[piece], rule.size)) is not None:
                    _copy(kept, rule, targets[target_number])
                else:
                    stored, size = read(first_range), rule.size
                    enter_phase(DECODE if decoder.has_filters else READ)
                    if rule.target_index is None:
                        decoder.decode_into(stored, filter_mask, self._bytes_of[target_number][offset : offset + size])
                    else:
                        decoded = decoder.decode(stored, filter_mask, self._scratch_buffer(size))
                        _copy(decoded, rule, targets[target_number])
                        if cache is not None:
                            cache.put(lines[piece], shared_rows[piece], decoded)
                    chunks, stored_bytes, decoded_bytes = chunks + 1, stored_bytes + len(stored), decoded_bytes + size
            except READ_ERRORS as error:
                failures[sample] = cause_of(error)
            enter_phase(phase)
        self._counters.chunks_decoded += chunks
        self._counters.bytes_read += stored_bytes
        self._counters.bytes_gained += decoded_bytes - stored_bytes
        return failures

    def _read_plain(self, rule: CopyRule, first_range: int, target_number: int, offset: int) -> None:
        target, size = self._plan.targets[target_number], rule.size
        if rule.target_index is None:
            self._reads.read_into(first_range, self._bytes_of[target_number][offset : offset + size])
        elif rule.is_view:
            size = _copy(self._reads.view(first_range), rule, target).nbytes
        else:
            scratch, step = self._scratch_buffer(size), size // rule.range_count
            for number in range(rule.range_count):
                self._reads.read_into(first_range + number, scratch[number * step : (number + 1) * step])
            _copy(scratch, rule, target)
        self._counters.bytes_read += size

    def _scratch_buffer(self, size: int) -> memoryview:
        """A buffer for one piece, which the next piece will use again."""
        if len(self._scratch) < size:
            self._scratch = np.empty(size, np.uint8).data
        return self._scratch[:size]


def _copy(data: Bytes, rule: CopyRule, target: Array) -> Array:
    """Copy the elements that a rule takes from a piece's decoded bytes, and give them."""
    values: Array = np.ndarray(rule.shape, rule.dtype, data, 0, rule.strides)[rule.source_index]
    for axis, positions in rule.source_takes:
        values = values.take(positions, axis)
    if rule.fills_box and rule.dtype == target.dtype:
        kernels.scatter(values, target[rule.target_index])
    else:
        target[rule.target_index] = values
    return values
