"""Keeping the workers ahead of the trainer, and handing their batches over."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorgen.order.order import BatchIndices, Order, Position
from tensorgen.pipeline.loaded_batch import LoadedBatch, unpack
from tensorgen.pipeline.shared_caches import SharedCaches
from tensorgen.pipeline.shuffle_buffer import ShuffleBuffer
from tensorgen.plan.plan import Plan, Traversal
from tensorgen.plan.tasks import BatchResult, BatchTask, ComponentRows, Mode
from tensorgen.util.counters import ReadCounters
from tensorgen.util.progress import ProgressBar
from tensorgen.util.sizes import GiB, MiB
from tensorgen.util.tree import Template, build, leaves_of
from tensorgen_workers.arena import Buffer
from tensorgen_workers.engine import Engine, Task
from tensorgen_workers.resources import usable_memory

_BATCHES_A_WORKER = 16
# Reading ahead stops at the first size, unless that would leave a worker without two batches.
_USUAL_BYTES, _MOST_BYTES = 256 * MiB, 1 * GiB
# Handling a task costs as much as copying a megabyte, so batches of a fixed form go several to a task.
_BUNDLE_BATCHES, _BUNDLE_BYTES = 8, 16 * MiB
_NO_WORK = BatchResult(0, 0)


class InFlightBatch(NamedTuple):
    position: Position
    batches: int
    indices: BatchIndices
    task: Task
    buffer: Buffer
    counters: list[ReadCounters]


class Prefetcher:
    """An engine's work on one plan, whose job it has loaded. `check` is called during every wait, and may raise.

    With `shared_caches`, it shares the lasting stores with other feeds.
    It reads at most `most_bytes` ahead, or two batches.
    """

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        check: Callable[[], None] = lambda: None,
        shared_caches: SharedCaches | None = None,
        most_bytes: int = _MOST_BYTES,
    ) -> None:
        job_spec = plan.job_spec
        self._own_commons = None
        if shared_caches is None:
            shared_caches = self._own_commons = SharedCaches(engine)
        self._shuffle_buffers = [
            ShuffleBuffer(engine, shared_caches, job_spec, n, p.block_plan, p.cached)
            for n, p in enumerate(plan.components)
        ]
        #: The CPU time that this process has spent on seeing whether files have changed.
        self.checking_seconds = 0.0
        self._engine = engine
        self._plan = plan
        self._check = check
        self._caches = {
            number: shared_caches.row_cache(job_spec, number, component.cached_sources, component.cached)
            for number, component in enumerate(plan.components)
            if component.cached and component.cached_sources
        }
        self._queue: deque[InFlightBatch] = deque()
        #: The rest of a bundle whose first batch has been taken.
        self._unbundled: deque[tuple[Position, LoadedBatch]] = deque()
        self._traversal = plan.traversal(Mode.TRAIN)
        self._awaited: Task | None = None
        #: The next batch to ask the workers for, and the last one that was.
        self._cursor = Position(0, 0)
        self._newest: BatchIndices | None = None
        self._most_bytes = min(most_bytes, _MOST_BYTES, usable_memory() // 8)
        self._slot_bytes = job_spec.batch_bytes
        fit = min(_BUNDLE_BYTES, self._most_bytes // 4) // max(self._slot_bytes, 1) if job_spec.fixed else 1
        fit = (
            1 if any(sample_set.calls_functions for sample_set in job_spec.mixture.sample_sets) else fit
        )  # Those take any time.
        if plan.order.blocks is not None:  # A bundle must not hold more windows open than its batches would.
            fit = min(fit, plan.order.group_size // (4 * plan.order.batch_size))
        self._bundle = max(min(fit, _BUNDLE_BATCHES, plan.order.full_batches), 1)
        self._set_depth(known=job_spec.fixed)

    @property
    def batches_a_task(self) -> int:
        return self._bundle

    @property
    def batches_ahead(self) -> int:
        return self._bundle * self._depth

    @property
    def batch_bytes(self) -> int:
        """The most that a batch is known to take."""
        return self._slot_bytes

    @property
    def bytes_ahead(self) -> int:
        return self._slot_bytes * self._bundle * (self._depth_for(known=True) + 1)

    def get(self, traversal: Traversal, position: Position) -> LoadedBatch:
        """That batch, with those after it made ahead."""
        while (loaded := self.try_get(traversal, position)) is None:
            self._wait(self._queue[0].task)
        return loaded

    def try_get(self, traversal: Traversal, position: Position) -> LoadedBatch | None:
        """The same if it is ready, and otherwise None. This never blocks."""
        queue, unbundled = self._queue, self._unbundled
        if unbundled and traversal == self._traversal and unbundled[0][0] == position:
            self._engine.poll()
            return unbundled.popleft()[1]
        unbundled.clear()
        if traversal != self._traversal or not queue or queue[0].position != position:
            self._seek(traversal, position)
        elif position.batch == 0 and queue[0].task is not self._awaited and self._is_stale():
            self.cancel()
            self._seek(traversal, position)
        self._top_up()
        self._engine.poll()
        if not queue[0].task.done:
            self._awaited = queue[0].task
            return None
        pending, self._awaited = queue.popleft(), None
        loaded = self.collect(pending)
        if pending.batches == 1:
            return loaded
        if loaded.result.failed:  # What becomes of a failed sample is decided batch by batch.
            self._bundle = 1
            self._set_depth(known=True)
        else:
            unbundled += _unbundle(pending, loaded, self._plan.job_spec.mixture.template)
        return self.try_get(traversal, position)

    def get_without_prefetch(self, traversal: Traversal, position: Position) -> LoadedBatch:
        """That batch, leaving what is being made ahead as it is."""
        pending = self.submit_one(traversal, position)
        try:
            self._wait(pending.task)
        except BaseException:
            if self._engine.at_rest:
                self._engine.cancel([pending.task])
            raise
        return self.collect(pending)

    def submit_one(self, traversal: Traversal, position: Position) -> InFlightBatch:
        """Begin a `peek`, which `deliver` ends once its task is done."""
        order = traversal.order
        indices = order.batch(*position)
        idle = not self._queue and not self._cursor.batch  # Otherwise the windows belong to an epoch under way.
        if idle:
            self._make_room(order, indices, idle=True)
        windows = idle or all(
            self._shuffle_buffers[p.component].holds(p.order, p.indices) for p in order.components(indices)
        )
        return self._submit(traversal, position, 1, indices, windows=windows)

    def cancel(self, count: int | None = None) -> None:
        """Drop the first `count` batches that are being made ahead, or all."""
        self._engine.cancel([self._queue.popleft().task for _ in range(count or len(self._queue))])
        self._newest = None

    def abandon(self) -> None:
        """Drop all work, so that the engine can take another job."""
        self.cancel()
        for shuffle_buffer in self._shuffle_buffers:
            shuffle_buffer.abandon()
        if self._own_commons is not None:
            self._own_commons.abandon()

    def _seek(self, traversal: Traversal, position: Position) -> None:
        positions = [pending.position for pending in self._queue] if traversal == self._traversal else []
        if position in positions:
            self.cancel(positions.index(position))
        elif self._queue or traversal != self._traversal or position != self._cursor:
            self.cancel()
            self._traversal, self._cursor = traversal, position

    def _is_stale(self) -> bool:
        """Whether a file has changed since the start of this epoch was read from it, in the last one."""
        began, samples = time.thread_time(), np.concatenate([each.indices.samples for each in self._queue])
        stale = self._plan.job_spec.mixture.has_changed(samples)
        self.checking_seconds += time.thread_time() - began
        return stale

    def _depth_for(self, *, known: bool) -> int:
        workers, size = self._engine.size, max(self._slot_bytes, 1) * self._bundle
        depth = max(min(_USUAL_BYTES, self._most_bytes) // size, min(2 * workers, self._most_bytes // size), 2)
        # Until a transform has shown how large its batches are, each worker makes only one.
        return max(min(depth, _BATCHES_A_WORKER // self._bundle * workers if known else workers), 1)

    def _set_depth(self, *, known: bool) -> None:
        self._depth, workers = self._depth_for(known=known), self._engine.size
        # Tasks go out several to a message, where the queue is deep enough to spare them.
        self._low_water = self._depth - max((self._depth - 2 * workers) // 2, 1)
        self._size_is_known = known

    def _top_up(self) -> None:
        (order, mode), queue = self._traversal, self._queue
        once = mode != Mode.TRAIN
        if len(queue) <= self._low_water:
            batches, full = len(order), order.full_batches
            while len(queue) < self._depth and self._may_go_on(once):
                position = self._cursor
                count = max(min(self._bundle, full - position.batch), 1)
                indices = order.batch(*position, count)
                if not self._make_room(order, indices, idle=not queue) and queue:
                    break
                queue.append(self._submit(self._traversal, position, count, indices, windows=True))
                self._cursor, self._newest = position.plus(count, batches), indices
                self._fill_next(once)
        self._fill_next(once)

    def _make_room(self, order: Order, indices: BatchIndices, *, idle: bool) -> bool:
        room = [
            self._shuffle_buffers[p.component].make_room(p.order, p.indices, idle=idle)
            for p in order.components(indices)
        ]
        return all(room)

    def _fill_next(self, once: bool) -> None:
        for component_indices in self._traversal.order.components(self._newest) if self._newest is not None else ():
            self._shuffle_buffers[component_indices.component].fill_next(
                component_indices.order, component_indices.indices, last_epoch=once or not self._engine.size
            )

    def _may_go_on(self, once: bool) -> bool:
        if self._cursor.batch or not self._queue:
            return True
        # The next epoch waits for rows that are on their way into the cache, so as not to read them again.
        return not once and not any(cache.writers for cache in self._caches.values())

    def _submit(
        self, traversal: Traversal, position: Position, count: int, indices: BatchIndices, *, windows: bool
    ) -> InFlightBatch:
        (order, mode), buffer = traversal, self._engine.arena.allocate(self._slot_bytes * count)
        components, buffers, after, block_counters, endings = [], [buffer], [], [], []
        for component, batch_rows, order_of_component, drawn in order.components(indices):
            needs = self._shuffle_buffers[component].dependencies(order_of_component, drawn, windows=windows)
            cache, ending = None, None
            if (
                component in self._caches and mode != Mode.PREDICT
            ):  # There, a sample is delivered without all its fields.
                cache, ending = self._caches[component].use(drawn.samples)
            components.append(
                ComponentRows(component, None if batch_rows is None else batch_rows.tobytes(), needs.buffer_rows, cache)
            )
            buffers += needs.buffers
            after += needs.tasks
            block_counters += needs.counters
            endings += [ending] if ending else []
        payload = BatchTask.of(
            position, self._plan.job_spec.settings, indices, buffer.slot, components, mode, count > 1
        )
        task = self._engine.submit(payload, buffers, after, partial(_call_each, endings) if endings else None)
        return InFlightBatch(position, count, indices, task, buffer, block_counters)

    def _progress(self) -> tuple[int, int]:
        done, totals = zip(*(shuffle_buffer.progress() for shuffle_buffer in self._shuffle_buffers), strict=True)
        return sum(done), sum(totals)

    def _wait(self, task: Task) -> None:
        with ProgressBar("Filling the shuffle buffer", self._progress) as bar:
            while not task.done:
                self._check()
                if task.blockers:
                    bar.tick()
                self._engine.step()
                if self._queue:
                    self._top_up()

    def collect(self, pending: InFlightBatch) -> LoadedBatch:
        result: BatchResult = pending.task.result
        if result.contents is not None and (result.contents.packing.size > self._slot_bytes or not self._size_is_known):
            self._slot_bytes = max(self._slot_bytes, result.contents.packing.size)
            self._set_depth(known=True)
        lend = partial(self._engine.arena.lend, pending.buffer)
        return unpack(self._plan.job_spec, pending.indices, result, pending.counters, lend)


def _call_each(functions: list[Callable[[Task], None]], task: Task) -> None:
    for function in functions:
        function(task)


def _unbundle(pending: InFlightBatch, whole: LoadedBatch, template: Template) -> Iterator[tuple[Position, LoadedBatch]]:
    leaves, size = leaves_of(template, whole.batch), len(whole.samples) // pending.batches
    epoch, first = pending.position
    for number in range(pending.batches):
        rows = slice(number * size, (number + 1) * size)
        batch = build(template, [leaf[rows] for leaf in leaves])
        result = _NO_WORK if number else whole.result
        yield (
            Position(epoch, first + number),
            LoadedBatch(batch, whole.samples[rows], result, 0, whole.block_counters, whole.summary_rows[rows]),
        )
