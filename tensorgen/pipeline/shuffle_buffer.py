"""The shuffle buffer: the decoded blocks that a component's batches are drawn from."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field

import numpy as np

from tensorgen.order.blocks import BlockPlan
from tensorgen.order.order import BatchIndices, Order
from tensorgen.pipeline.block_buffer import BlockBuffer, BlockPlacement
from tensorgen.pipeline.shared_caches import SharedCaches
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import BufferRows
from tensorgen.util.arrays import Integers
from tensorgen.util.counters import ReadCounters
from tensorgen_workers.arena import Buffer
from tensorgen_workers.engine import Engine, Task

#: A shuffle group: its order, its epoch and its number in the epoch.
_GroupKey = tuple[Order, int, int]

_GROUPS_HELD = 2
# The next shuffle group is asked for bit by bit, and wholly once this share of the present one has been drawn.
_FILLED_BY = 0.8


@dataclass
class BatchDependencies:
    """What one batch needs from a `ShuffleBuffer`, which `Prefetcher` puts into the batch's task."""

    #: The rows that the worker copies from each block buffer.
    buffer_rows: list[BufferRows] = field(default_factory=list)
    #: The memory of those block buffers, which must last until the task ends.
    buffers: list[Buffer] = field(default_factory=list)
    #: The decode tasks that must finish first.
    tasks: list[Task] = field(default_factory=list)
    #: The work done for those block buffers, for the statistics.
    counters: list[ReadCounters] = field(default_factory=list)


class ShuffleBuffer:
    """The block buffers that one component's batches draw on, and the rules for when each is decoded and freed.

    A `Prefetcher` has one for each component, in the trainer's process. Resident blocks are decoded once and kept, and
    so are the shuffled blocks that the cache has room for. The rest are decoded in every epoch, in shuffle groups, of
    which two are held at a time: one is drawn on while the next is filled.
    """

    def __init__(
        self,
        engine: Engine,
        shared_caches: SharedCaches,
        job_spec: JobSpec,
        component: int,
        block_plan: BlockPlan,
        cached: range,
    ) -> None:
        """`cached` is the selected indices whose shuffled blocks may be kept between epochs."""
        self._engine = engine
        self._job_spec = job_spec
        self._component = component
        self._blocks = block_plan.shuffled
        everything = range(len(job_spec.mixture.selection(component)))
        self._resident = [
            shared_caches.block_buffer(job_spec, component, blocks, everything) for blocks in block_plan.resident
        ]
        self._cached = range(0)
        self._cache: BlockBuffer | None = None
        if self._blocks is not None and cached:
            starts = self._blocks.starts
            self._cached = range(cached.start, int(starts[starts.searchsorted(cached.stop, "right") - 1]))
            if self._cached:
                self._cache = shared_caches.block_buffer(job_spec, component, self._blocks, self._cached)
        self._groups: dict[_GroupKey, BlockBuffer | None] = {}
        # A shuffle group's memory is free only once the last task that uses it has finished.
        self._occupied: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def make_room(self, order: Order, indices: BatchIndices, *, idle: bool) -> bool:
        """Let go of the shuffle groups before this batch, and say whether there is room for those that it needs.

        `idle` says that no batch is waiting for any group, so that their decoding can be stopped.
        """
        if not indices.group_spans:
            return True
        needed = [(order, epoch, group) for epoch, group, _ in indices.group_spans]
        for key in self._groups.keys() - {*needed, _following(needed[-1])}:
            buffer = self._groups.pop(key)
            if buffer is not None and idle:
                buffer.abandon()
            del buffer  # Otherwise this reference would keep its memory among the occupied.
        missing = sum(key not in self._groups for key in needed)
        return not missing or len(self._occupied) + missing <= _GROUPS_HELD

    def holds(self, order: Order, indices: BatchIndices) -> bool:
        """Whether every shuffle group that this batch draws on is held."""
        return all((order, epoch, group) in self._groups for epoch, group, _ in indices.group_spans)

    def dependencies(self, order: Order, indices: BatchIndices, *, use_groups: bool) -> BatchDependencies:
        """Start decoding a batch's blocks, and return what its task needs.

        Without `use_groups`, no shuffled blocks are used, and the worker reads those sources from the files itself.
        """
        needs = BatchDependencies()
        if not self._resident and self._blocks is None:
            return needs
        samples = indices.samples

        def draw_from(buffer: BlockBuffer | None, batch_rows: Integers | None) -> None:
            if buffer is not None and (batch_rows is None or len(batch_rows)):
                batch_rows = None if batch_rows is None or len(batch_rows) == len(samples) else batch_rows
                selected = samples if batch_rows is None else samples[batch_rows]
                # In a shuffled order, the cache's next blocks may be another rank's.
                read_ahead = buffer is not self._cache or not order.shuffle
                buffer_rows, tasks = buffer.rows_for(selected, batch_rows, read_ahead=read_ahead)
                needs.buffer_rows.append(buffer_rows)
                needs.buffers.append(buffer.buffer)
                needs.tasks += tasks
                needs.counters.append(buffer.counters)

        for buffer in self._resident:
            draw_from(buffer, None)
        if use_groups and indices.group_spans:
            uncached = (samples < self._cached.start) | (samples >= self._cached.stop)
            draw_from(self._cache, np.flatnonzero(~uncached))
            for epoch, group, span in indices.group_spans:
                draw_from(self._group_buffer((order, epoch, group)), span.start + np.flatnonzero(uncached[span]))
        return needs

    def fill_next(self, order: Order, indices: BatchIndices, *, last_epoch: bool) -> None:
        """Decode the next shuffle group in step with the drawing of this one, so that neither waits for the other.

        With `last_epoch`, a group of the next epoch is not begun.
        """
        if not indices.group_spans:
            return
        epoch, group, _ = indices.group_spans[-1]
        key = _following((order, epoch, group))
        _, next_epoch, _ = key
        has_room = key in self._groups or len(self._occupied) < _GROUPS_HELD
        if has_room and not (last_epoch and next_epoch > epoch):
            buffer = self._group_buffer(key)
            if buffer is not None:
                buffer.advance(indices.group_share_drawn / _FILLED_BY)

    def progress(self) -> tuple[int, int]:
        """How many units of all its block buffers are decoded, and how many have been asked for."""
        counts = [buffer.progress() for buffer in self._buffers()]
        return sum(done for done, _ in counts), sum(total for _, total in counts)

    def abandon(self) -> None:
        """Stop decoding the shuffle groups. The other block buffers belong to `SharedCaches`."""
        for buffer in filter(None, self._groups.values()):
            buffer.abandon()

    def _buffers(self) -> list[BlockBuffer]:
        return [buffer for buffer in (*self._resident, self._cache, *self._groups.values()) if buffer is not None]

    def _group_buffer(self, key: _GroupKey) -> BlockBuffer | None:
        """A shuffle group's block buffer, allocated on first use, or None if all its blocks are in the cache."""
        if key not in self._groups:
            assert self._blocks is not None
            order, epoch, group = key
            starts, sizes = order.shuffle_groups(epoch).runs(group)
            uncached = (starts < self._cached.start) | (starts + sizes > self._cached.stop)
            self._groups[key] = None
            if uncached.any():
                placement = BlockPlacement(
                    self._job_spec, self._component, self._blocks, starts[uncached], sizes[uncached]
                )
                buffer = BlockBuffer(self._engine, placement)
                self._groups[key] = buffer
                self._occupied.add(buffer.buffer)
        return self._groups[key]


def _following(key: _GroupKey) -> _GroupKey:
    """The next shuffle group, which after an epoch's last is the first of the next epoch."""
    order, epoch, group = key
    return order, *order.group_after(epoch, group)
