"""Prefetching: keeping local workers ahead of the trainer, and handing their batches over in order."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorgen.order.order import BatchIndices, Order, Position
from tensorgen.pipeline.bundles import bundle_size, unbundle
from tensorgen.pipeline.loaded_batch import LoadedBatch, unpack, with_each_leaf
from tensorgen.pipeline.shared_caches import SharedCaches
from tensorgen.pipeline.shuffle_buffer import ShuffleBuffer
from tensorgen.plan.chunk_sharing import ChunkCacheRef
from tensorgen.plan.plan import Plan, Traversal
from tensorgen.plan.tasks import BatchResult, BatchTask, Mode
from tensorgen.util.counters import ReadCounters
from tensorgen.util.progress import ProgressBar
from tensorgen.util.sizes import GiB, MiB
from tensorgen_workers.arena import Buffer
from tensorgen_workers.engine import Engine, Task
from tensorgen_workers.resources import usable_memory

# The most batches that are prefetched for each worker, unless two bundles have more.
_BATCHES_PER_WORKER = 16
# Prefetching stops at the usual size. It goes on towards the most only to give each worker two batches.
_USUAL_BYTES = 256 * MiB
_MOST_BYTES = 1 * GiB


class InFlightBatch(NamedTuple):
    """A batch, or a bundle of consecutive batches, that has been submitted to the workers and not yet collected."""

    #: The position of the first batch, and how many there are.
    position: Position
    batches: int
    indices: BatchIndices
    task: Task
    #: The shared memory that the worker writes to.
    buffer: Buffer
    #: The counters of the block buffers that it draws on.
    counters: list[ReadCounters]


class Prefetcher:
    """The queue of batches that local workers are making before the trainer asks for them.

    It runs in the trainer's process, for a `PipelineRunner`, or in a server, for one client. It submits each batch's
    task together with the decoding that the batch needs, and starts afresh when it is asked for another position than
    the next.

    Args:
        engine: What runs the tasks. It must have loaded the plan's job.
        check: Called during every wait, and may raise to end it.
        shared_caches: The lasting block buffers and row caches, if they are shared with other prefetchers.
        most_bytes: The most to prefetch, though two batches are always allowed.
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
        self._own_caches = None
        if shared_caches is None:
            shared_caches = self._own_caches = SharedCaches(engine)
        self._shuffle_buffers = {
            number: ShuffleBuffer(engine, shared_caches, job_spec, number, component.block_plan, component.cached)
            for number, component in plan.read_plans.items()
        }
        #: The CPU time that this process has spent on seeing whether files have changed.
        self.checking_seconds = 0.0
        self._engine = engine
        self._plan = plan
        self._check = check
        self._caches = {
            number: shared_caches.row_cache(job_spec, number, component.cached_sources, component.cached)
            for number, component in plan.read_plans.items()
            if component.cached and component.cached_sources
        }
        self._ragged_caches = {
            number: shared_caches.ragged_cache(number, component)
            for number, component in plan.read_plans.items()
            if component.ragged_cache_bytes
        }
        shared_bytes, private_bytes = plan.chunk_cache_bytes
        self._chunk_buffer = shared_caches.chunk_buffer(job_spec, shared_bytes) if shared_bytes else None
        self._chunk_cache = None
        if shared_bytes or private_bytes:
            slot = self._chunk_buffer.buffer.slot if self._chunk_buffer else None
            self._chunk_cache = ChunkCacheRef(slot, shared_bytes, private_bytes // max(engine.size, 1))
        self._queue: deque[InFlightBatch] = deque()
        #: The rest of a bundle whose first batch has been taken.
        self._unbundled: deque[tuple[Position, LoadedBatch]] = deque()
        self._traversal = plan.traversal(Mode.TRAIN)
        #: The task that `try_get` last found unfinished, so that asking again does not check its files again.
        self._awaited: Task | None = None
        #: The next batch to ask the workers for, and the last one that was.
        self._cursor = Position(0, 0)
        self._last_submitted: BatchIndices | None = None
        self._most_bytes = min(most_bytes, _MOST_BYTES, usable_memory() // (8 * job_spec.settings.node_ranks))
        self._slot_bytes = job_spec.batch_bytes
        # Batches whose size is not known beforehand are bundled once the first has shown it.
        self._batches_per_task = bundle_size(plan, self._slot_bytes, self._most_bytes) if job_spec.fixed else 1
        self._has_bundle_failed = False
        self._set_depth(known=job_spec.fixed)

    @property
    def batches_per_task(self) -> int:
        return self._batches_per_task

    @property
    def batches_ahead(self) -> int:
        """The most batches that are prefetched at a time."""
        return self._batches_per_task * self._depth

    @property
    def batch_bytes(self) -> int:
        """The most bytes that a batch is known to take."""
        return self._slot_bytes

    @property
    def bytes_ahead(self) -> int:
        """The most bytes that a full queue takes, with the task whose batches are being delivered."""
        return self._slot_bytes * self._batches_per_task * (self._depth_for(known=True) + 1)

    def get(self, traversal: Traversal, position: Position) -> LoadedBatch:
        """Wait for the batch at `position`, and prefetch those after it."""
        while (loaded := self.try_get(traversal, position)) is None:
            self._wait(self._queue[0].task)
        return loaded

    def try_get(self, traversal: Traversal, position: Position) -> LoadedBatch | None:
        """Like `get`, but return None if the batch is not ready yet. This never blocks."""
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
        in_flight = queue.popleft()
        self._awaited = None
        if in_flight.batches == 1:
            return self.collect(in_flight)
        loaded = self._unpack(in_flight)
        if loaded.result.failed:  # What becomes of a failed sample is decided batch by batch.
            self._batches_per_task, self._has_bundle_failed = 1, True
            self._set_depth(known=True)
        else:
            batches = unbundle(in_flight.position, in_flight.batches, loaded, self._plan.job_spec.mixture.template)
            unbundled += [(its_position, self._lent(in_flight, batch)) for its_position, batch in batches]
        return self.try_get(traversal, position)

    def get_without_prefetch(self, traversal: Traversal, position: Position) -> LoadedBatch:
        """Wait for the batch at `position`, and leave the prefetched batches as they are."""
        in_flight = self.submit_one(traversal, position)
        try:
            self._wait(in_flight.task)
        except BaseException:
            if self._engine.at_rest:
                self._engine.cancel([in_flight.task])
            raise
        return self.collect(in_flight)

    def submit_one(self, traversal: Traversal, position: Position) -> InFlightBatch:
        """Submit one batch outside the prefetch queue. Pass the result to `collect` once its task is done."""
        order = traversal.order
        indices = self._plan.batch(order, position)
        idle = not self._queue and not self._cursor.batch  # Otherwise the shuffle groups belong to an epoch under way.
        if idle:
            self._make_room(order, indices, idle=True)
        use_groups = idle or all(
            self._shuffle_buffers[component].holds(component_order, component_indices)
            for component, _, component_order, component_indices in order.components(indices)
        )
        return self._submit(traversal, position, 1, indices, use_groups=use_groups)

    def cancel(self, count: int | None = None) -> None:
        """Drop the first `count` tasks of the prefetch queue, or all of them."""
        self._engine.cancel([self._queue.popleft().task for _ in range(count or len(self._queue))])
        self._last_submitted = None

    def abandon(self) -> None:
        """Drop all work, so that the engine can take another job."""
        self.cancel()
        for shuffle_buffer in self._shuffle_buffers.values():
            shuffle_buffer.abandon()
        if self._own_caches is not None:
            self._own_caches.abandon()

    def _seek(self, traversal: Traversal, position: Position) -> None:
        """Make `position` the next batch, keeping the queue from there on if it has that position."""
        positions = [in_flight.position for in_flight in self._queue] if traversal == self._traversal else []
        if position in positions:
            self.cancel(positions.index(position))
        elif self._queue or traversal != self._traversal or position != self._cursor:
            self.cancel()
            self._traversal, self._cursor = traversal, position

    def _is_stale(self) -> bool:
        """Whether a file has changed since this epoch's first batches were prefetched from it, in the epoch before."""
        began = time.thread_time()
        samples = np.concatenate([in_flight.indices.samples for in_flight in self._queue])
        stale = self._plan.job_spec.mixture.has_changed(samples)
        self.checking_seconds += time.thread_time() - began
        return stale

    def _depth_for(self, *, known: bool) -> int:
        """How many tasks to keep in the queue. `known` says whether the size of a batch is known."""
        workers = self._engine.size
        task_bytes = max(self._slot_bytes, 1) * self._batches_per_task
        usual = min(_USUAL_BYTES, self._most_bytes) // task_bytes
        two_for_each_worker = min(2 * workers, self._most_bytes // task_bytes)
        depth = max(usual, two_for_each_worker, 2)
        # Until a transform has shown how large its batches are, each worker makes only one.
        limit = max(_BATCHES_PER_WORKER // self._batches_per_task, 2) * workers if known else workers
        return max(min(depth, limit), 1)

    def _set_depth(self, *, known: bool) -> None:
        self._depth = self._depth_for(known=known)
        workers = self._engine.size
        # Tasks go out several to a message, where the queue is deep enough to spare them.
        self._low_water = self._depth - max((self._depth - 2 * workers) // 2, 1)
        self._size_is_known = known

    def _top_up(self) -> None:
        """Refill the queue if it has fallen to its low-water mark, and keep the next shuffle groups decoding."""
        order, queue, is_one_epoch = self._traversal.order, self._queue, self._traversal.is_one_epoch
        if len(queue) <= self._low_water:
            batches, full_batches = len(order), order.full_batches
            while len(queue) < self._depth and self._may_go_on(is_one_epoch):
                position = self._cursor
                count = max(min(self._batches_per_task, full_batches - position.batch), 1)
                indices = self._plan.batch(order, position, count)
                if not self._make_room(order, indices, idle=not queue) and queue:
                    break
                queue.append(self._submit(self._traversal, position, count, indices, use_groups=True))
                self._cursor = position.plus(count, batches)
                self._last_submitted = indices
                self._fill_next(is_one_epoch)
        self._fill_next(is_one_epoch)

    def _make_room(self, order: Order, indices: BatchIndices, *, idle: bool) -> bool:
        """Make room for a batch in each component's shuffle buffer, and say whether all of them have it."""
        has_room = [
            self._shuffle_buffers[component].make_room(component_order, component_indices, idle=idle)
            for component, _, component_order, component_indices in order.components(indices)
        ]
        return all(has_room)

    def _fill_next(self, is_one_epoch: bool) -> None:
        """Have each component decode the shuffle group after the one that the last submitted batch draws on."""
        if self._last_submitted is None:
            return
        for component, _, order, indices in self._traversal.order.components(self._last_submitted):
            self._shuffle_buffers[component].fill_next(order, indices, last_epoch=is_one_epoch or not self._engine.size)

    def _may_go_on(self, is_one_epoch: bool) -> bool:
        """Whether the batch at the cursor may be submitted. Only an epoch's first batch is ever held back."""
        if self._cursor.batch or not self._queue:
            return True
        # The next epoch waits for rows that are on their way into the cache, so as not to read them again.
        has_writers = (cache.writers for caches in (self._caches, self._ragged_caches) for cache in caches.values())
        return not is_one_epoch and not any(has_writers)

    def _submit(
        self, traversal: Traversal, position: Position, count: int, indices: BatchIndices, *, use_groups: bool
    ) -> InFlightBatch:
        """Submit one task for `count` batches, to run once the blocks that they need are decoded."""
        order, mode = traversal
        buffer = self._engine.arena.allocate(self._slot_bytes * count)
        components = []
        buffers = [buffer, self._chunk_buffer.buffer] if self._chunk_buffer else [buffer]
        decode_tasks = []
        block_counters = []
        callbacks = []
        for component, batch_rows, component_order, component_indices in order.components(indices):
            shuffle_buffer = self._shuffle_buffers[component]
            needs = shuffle_buffer.dependencies(component_order, component_indices, use_groups=use_groups)
            selected, rows = (
                component_indices.samples,
                self._plan.component_rows(component, batch_rows, component_indices, needs.buffer_rows),
            )
            # Prediction may deliver a sample without all its fields, so it does not use the caches.
            if component in self._caches and mode != Mode.PREDICT:
                samples = indices.samples if batch_rows is None else indices.samples[batch_rows]
                cache_request, callback = self._caches[component].use(selected, samples)
                rows = rows._replace(cache=cache_request)
                callbacks.append(callback)
            if component in self._ragged_caches and mode != Mode.PREDICT:
                ragged_requests, callback = self._ragged_caches[component].use(selected)
                rows = rows._replace(ragged_caches=ragged_requests)
                callbacks.append(callback)
            components.append(rows)
            buffers += needs.buffers
            decode_tasks += needs.tasks
            block_counters += needs.counters
        payload = BatchTask.of(
            position, self._plan.job_spec.settings, indices, buffer.slot, components, mode, self._chunk_cache, count
        )
        on_done = partial(_call_each, list(filter(None, callbacks))) if any(callbacks) else None
        task = self._engine.submit(payload, buffers, decode_tasks, on_done)
        return InFlightBatch(position, count, indices, task, buffer, block_counters)

    def _progress(self) -> tuple[int, int]:
        done, totals = zip(
            *(shuffle_buffer.progress() for shuffle_buffer in self._shuffle_buffers.values()), strict=True
        )
        return sum(done), sum(totals)

    def _wait(self, task: Task) -> None:
        """Run the engine until `task` is done, with a progress bar while it waits for blocks to be decoded."""
        with ProgressBar("Filling the shuffle buffer", self._progress) as bar:
            while not task.done:
                self._check()
                if task.blockers:
                    bar.tick()
                self._engine.step()
                if self._queue:
                    self._top_up()

    def collect(self, in_flight: InFlightBatch) -> LoadedBatch:
        """The batch of a task that is done."""
        return self._lent(in_flight, self._unpack(in_flight))

    def _lent(self, in_flight: InFlightBatch, loaded: LoadedBatch) -> LoadedBatch:
        """One of a task's batches, with arrays that the program may keep, each without the others."""
        contents = in_flight.task.result.contents
        if contents is None or contents.overflow is None:
            return with_each_leaf(loaded, partial(self._engine.arena.lend, in_flight.buffer.slot))
        return with_each_leaf(loaded, np.ndarray.copy)

    def _unpack(self, in_flight: InFlightBatch) -> LoadedBatch:
        """What a task has made, as views of its memory. Later slots grow to its size, if it is the largest so far."""
        result: BatchResult = in_flight.task.result
        batch_bytes = 0 if result.contents is None else -(-result.contents.packing.size // in_flight.batches)
        if result.contents is not None and (batch_bytes > self._slot_bytes or not self._size_is_known):
            self._slot_bytes = max(self._slot_bytes, batch_bytes)
            if not self._has_bundle_failed:
                self._batches_per_task = bundle_size(self._plan, self._slot_bytes, self._most_bytes)
            self._set_depth(known=True)
        return unpack(self._plan.job_spec, in_flight.indices, result, in_flight.counters, np.asarray(in_flight.buffer))


def _call_each(functions: list[Callable[[Task], None]], task: Task) -> None:
    for function in functions:
        function(task)
