"""The stores of decoded blocks that batches draw on: resident, cached, and two windows at a time."""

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

_GroupKey = tuple[Order, int, int]

_GROUPS_HELD = 2
# The next window is asked for bit by bit, and wholly once this share of the present one has been drawn.
_FILLED_BY = 0.8


@dataclass
class BatchDependencies:
    """What a batch takes from the stores."""

    buffer_rows: list[BufferRows] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    counters: list[ReadCounters] = field(default_factory=list)


class ShuffleBuffer:
    def __init__(
        self,
        engine: Engine,
        shared_caches: SharedCaches,
        job_spec: JobSpec,
        component: int,
        block_plan: BlockPlan,
        cached: range,
    ) -> None:
        """It serves one selection. `cached` is the members whose windowed fields may be kept between epochs."""
        self._engine = engine
        self._job_spec = job_spec
        self._component = component
        self._blocks = block_plan.shuffled
        everything = range(len(job_spec.mixture.components[component]))
        self._resident = [
            shared_caches.block_buffer(job_spec, component, blocks, everything) for blocks in block_plan.resident
        ]
        self._cached = range(0)
        self._cache: BlockBuffer | None = None
        if self._blocks is not None and cached:
            starts = self._blocks.starts
            self._cached = range(cached.start, int(starts[starts.searchsorted(cached.stop, "right") - 1]))
            self._cache = (
                shared_caches.block_buffer(job_spec, component, self._blocks, self._cached) if self._cached else None
            )
        self._windows: dict[_GroupKey, BlockBuffer | None] = {}
        # A window's memory is free only once the last task that uses it has finished.
        self._occupied: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def make_room(self, order: Order, indices: BatchIndices, *, idle: bool) -> bool:
        """Let go of the windows before this batch, and say whether there is room for those that it needs.

        `idle` says that no batch is waiting for any window, so that their decoding can be stopped.
        """
        if not indices.spans:
            return True
        needed = [(order, epoch, window) for epoch, window, _ in indices.spans]
        for key in self._windows.keys() - {*needed, _following(needed[-1])}:
            buffer = self._windows.pop(key)
            if buffer is not None and idle:
                buffer.abandon()
            del buffer
        missing = sum(key not in self._windows for key in needed)
        return not missing or len(self._occupied) + missing <= _GROUPS_HELD

    def holds(self, order: Order, indices: BatchIndices) -> bool:
        return all((order, epoch, window) in self._windows for epoch, window, _ in indices.spans)

    def dependencies(self, order: Order, indices: BatchIndices, *, windows: bool) -> BatchDependencies:
        """Have this batch's blocks decoded. Without `windows`, it is left to read those fields itself."""
        needs = BatchDependencies()
        if not self._resident and self._blocks is None:
            return needs
        samples = indices.samples

        def draw(buffer: BlockBuffer | None, batch_rows: Integers | None) -> None:
            if buffer is not None and (batch_rows is None or len(batch_rows)):
                batch_rows = None if batch_rows is None or len(batch_rows) == len(samples) else batch_rows
                drawn, tasks = buffer.rows_for(samples if batch_rows is None else samples[batch_rows], batch_rows)
                needs.buffer_rows.append(drawn)
                needs.buffers.append(buffer.buffer)
                needs.tasks += tasks
                needs.counters.append(buffer.counters)

        for buffer in self._resident:
            draw(buffer, None)
        if windows and indices.spans:
            outside = (samples < self._cached.start) | (samples >= self._cached.stop)
            draw(self._cache, np.flatnonzero(~outside))
            for epoch, window, span in indices.spans:
                draw(self._window((order, epoch, window)), span.start + np.flatnonzero(outside[span]))
        return needs

    def fill_next(self, order: Order, indices: BatchIndices, *, last_epoch: bool) -> None:
        """Decode the next window in step with the drawing of this one, so that neither waits for the other."""
        if not indices.spans:
            return
        epoch, window, _ = indices.spans[-1]
        key = _following((order, epoch, window))
        if (key in self._windows or len(self._occupied) < _GROUPS_HELD) and not (last_epoch and key[1] > epoch):
            buffer = self._window(key)
            if buffer is not None:
                buffer.advance(indices.drawn / _FILLED_BY)

    def progress(self) -> tuple[int, int]:
        counts = [buffer.progress() for buffer in self._buffers()]
        return sum(done for done, _ in counts), sum(total for _, total in counts)

    def abandon(self) -> None:
        """Stop decoding the windows. The other stores are the commons'."""
        for buffer in filter(None, self._windows.values()):
            buffer.abandon()

    def _buffers(self) -> list[BlockBuffer]:
        return [buffer for buffer in (*self._resident, self._cache, *self._windows.values()) if buffer is not None]

    def _window(self, key: _GroupKey) -> BlockBuffer | None:
        """A window's store, or None if all its blocks are in the cache."""
        if key not in self._windows:
            assert self._blocks is not None
            order, epoch, window = key
            starts, sizes = order.shuffle_groups(epoch).runs(window)
            outside = (starts < self._cached.start) | (starts + sizes > self._cached.stop)
            self._windows[key] = None
            if outside.any():
                placement = BlockPlacement(
                    self._job_spec, self._component, self._blocks, starts[outside], sizes[outside]
                )
                buffer = BlockBuffer(self._engine, placement)
                self._windows[key] = buffer
                self._occupied.add(buffer.buffer)
        return self._windows[key]


def _following(key: _GroupKey) -> _GroupKey:
    order, epoch, window = key
    return (order, epoch, window + 1) if window + 1 < len(order.shuffle_groups(epoch)) else (order, epoch + 1, 0)
