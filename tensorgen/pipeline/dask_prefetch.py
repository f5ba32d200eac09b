"""Prefetching batches on a Dask cluster.

Decoding a shuffle group is one Dask task, whose result stays on the cluster. Its batches are tasks that need that
result, so Dask runs them where it lies, and the cores are kept busy by having several shuffle groups under way.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorgen.batching.job import BatchJob
from tensorgen.order.order import BatchIndices, Order, Position
from tensorgen.pipeline.block_buffer import BlockPlacement
from tensorgen.pipeline.loaded_batch import LoadedBatch, unpack, with_separate_leaves
from tensorgen.plan.chunk_sharing import ChunkCacheRef
from tensorgen.plan.plan import Plan, Traversal
from tensorgen.plan.tasks import BatchResult, BatchTask, BufferRows, DecodeTask, Mode
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import ReadCounters
from tensorgen.util.sizes import MiB
from tensorgen_workers.job import Slot

if TYPE_CHECKING:
    from tensorgen_workers.dask_engine import DaskCall, DaskEngine

# Dask spends about a millisecond on a task, so one call makes batches until it reaches one of these limits.
_CALL_BYTES = 16 * MiB
_CALL_SECONDS = 0.25
_CALL_BATCHES = 64
# So many calls are kept under way for each of the cluster's threads, whatever their size.
_CALLS_PER_THREAD = 3
# So much is brought to this process before it is due, and one call at least.
_FETCHED_BYTES = 128 * MiB
_FETCHED_CALLS = 8
# The most calls that one top-up submits.
_CALLS_PER_TOP_UP = 16
_ALIGNMENT = 16

#: A shuffle group: its component, that component's order, its epoch and its number in the epoch.
_GroupKey = tuple[int, Order, int, int]


class _DaskBlockBuffer:
    """A block buffer that lies on the cluster, as the trainer's process knows it."""

    def __init__(self, placement: BlockPlacement, slot: Slot) -> None:
        self.placement = placement
        self.ref = placement.ref(slot)
        self.decode = DecodeTask(self.ref, placement.runs(slice(None)), 0, 1)
        #: The call that decodes it. None for resident blocks, which each worker decodes for itself.
        self.call: DaskCall | None = None
        #: Whether the work of decoding it has gone into the statistics.
        self.counted = False

    def rows_for(self, selected: Integers, batch_rows: Integers | None) -> BufferRows:
        return BufferRows(
            self.ref, self.placement.rows_of(selected).tobytes(), None if batch_rows is None else batch_rows.tobytes()
        )


class _BatchCall(NamedTuple):
    """One Dask task under way, which makes several consecutive batches."""

    #: The position of the first batch.
    position: Position
    #: The samples of each batch.
    indices: list[BatchIndices]
    call: DaskCall
    #: The shuffle groups that it draws on. This reference keeps them on the cluster.
    buffers: list[_DaskBlockBuffer]


class DaskPrefetcher:
    """The prefetcher for a Dask cluster, which keeps it making the batches that the trainer will ask for next.

    `PipelineRunner` uses it in place of `Prefetcher`, in the trainer's process, since a cluster shares no memory.
    """

    def __init__(self, engine: DaskEngine, plan: Plan) -> None:
        job_spec = plan.job_spec
        self._engine = engine
        self._plan = plan
        self._slot_numbers = itertools.count()
        self._resident = {
            number: [
                self._new_buffer(BlockPlacement(job_spec, number, blocks, blocks.starts[:-1], np.diff(blocks.starts)))
                for blocks in component.block_plan.resident
            ]
            for number, component in plan.read_plans.items()
        }
        # No memory is shared there, so each thread keeps the chunks that it has used last.
        chunk_bytes = sum(plan.chunk_cache_bytes)
        self._chunk_cache = ChunkCacheRef(None, 0, chunk_bytes // max(engine.size, 1)) if chunk_bytes else None
        per_worker_tasks = {buffer.ref.slot: buffer.decode for buffers in self._resident.values() for buffer in buffers}
        engine.load(BatchJob.to_send(job_spec), per_worker_tasks)
        self._group_buffers: weakref.WeakValueDictionary[Hashable, _DaskBlockBuffer] = weakref.WeakValueDictionary()
        self._queue: deque[_BatchCall] = deque()
        #: The batches of the last finished call that have not been delivered yet.
        self._arrived: deque[tuple[Position, LoadedBatch]] = deque()
        self._bytes_ahead = 0
        self._follow(plan.traversal(Mode.TRAIN), Position(0, 0))
        self._batch_bytes = max(job_spec.batch_bytes, 1)
        #: How long a batch takes. Until that is known, and how large a transform makes it, a call makes only one.
        self._batch_seconds: float | None = None

    def get(self, traversal: Traversal, position: Position) -> LoadedBatch:
        """Return the batch at `position`, and prefetch those after it."""
        if traversal != self._traversal or not self._arrived or self._arrived[0][0] != position:
            self._arrived.clear()
            is_next = traversal == self._traversal and self._queue and self._queue[0].position == position
            if not is_next or (position.batch == 0 and self._is_stale()):
                self._seek(traversal, position)
            self._top_up()
            loaded_batches = self._wait_for(self._queue[0], topping_up=True)
            self._arrived += (
                (position.plus(offset, len(traversal.order)), loaded) for offset, loaded in enumerate(loaded_batches)
            )
            self._bytes_ahead -= self._queue.popleft().call.result_bytes
            self._top_up()
        _, loaded = self._arrived.popleft()
        return loaded

    def get_without_prefetch(self, traversal: Traversal, position: Position) -> LoadedBatch:
        """Return the batch at `position`, and leave the prefetched batches as they are.

        It uses decoded shuffle groups only if all that it needs are on the cluster already.
        """
        indices = self._plan.batch(traversal.order, position)
        keys = _group_keys(traversal.order, indices)
        decoded = {key: buffer for key in keys if (buffer := self._group_buffers.get(key)) is not None}
        batch_call = self._submit(traversal, position, [indices], decoded if len(decoded) == len(keys) else {})
        return self._wait_for(batch_call, topping_up=False)[0]

    def abandon(self) -> None:
        """Drop all prefetched batches, finished or not."""
        self._queue.clear()
        self._arrived.clear()
        self._bytes_ahead = 0

    def _follow(self, traversal: Traversal, position: Position) -> None:
        """Make `position` of `traversal` the next batch to submit."""
        self._traversal, self._cursor = traversal, position
        training = traversal.mode == Mode.TRAIN
        self._group_bytes = sum(
            component.group_bytes(component.order if training else traversal.order)
            for component in self._plan.read_plans.values()
        )

    def _seek(self, traversal: Traversal, position: Position) -> None:
        """Start prefetching afresh from `position`."""
        old_calls = list(self._queue)  # This keeps their shuffle groups, which may serve the new calls.
        self.abandon()
        self._follow(traversal, position)
        self._top_up()
        del old_calls

    def _is_stale(self) -> bool:
        """Whether a file has changed since batches were prefetched from it."""
        samples = np.concatenate([indices.samples for batch_call in self._queue for indices in batch_call.indices])
        return self._plan.job_spec.mixture.has_changed(samples)

    def _top_up(self) -> None:
        """Submit more calls while there is room, and start fetching the results that are due first."""
        self._engine.poll()
        for _ in range(_CALLS_PER_TOP_UP):
            if not self._has_room():
                break
            self._queue.append(self._submit_next())
            self._bytes_ahead += self._queue[-1].call.result_bytes
        size = 0
        for batch_call in itertools.islice(self._queue, _FETCHED_CALLS):
            if size <= _FETCHED_BYTES:
                self._engine.fetch(batch_call.call)
            size += batch_call.call.result_bytes

    def _has_room(self) -> bool:
        """Whether to submit another call: to keep every thread busy, or to have a shuffle group under way for each."""
        queue = self._queue
        threads = self._engine.size
        if not queue:
            return self._cursor.batch >= self._traversal.order.first_batch
        if self._traversal.is_one_epoch and not self._cursor.batch:
            return False
        if len(queue) < _CALLS_PER_THREAD * threads:
            return True
        within_next_epoch = self._batch_seconds is not None and self._cursor.epoch <= queue[0].position.epoch + 1
        return within_next_epoch and self._bytes_ahead < (threads + 1) * self._group_bytes

    def _submit_next(self) -> _BatchCall:
        """Submit consecutive batches of one epoch from the cursor on, which need no shuffle group but the first's."""
        order = self._traversal.order
        epoch, first = self._cursor
        most = min(_CALL_BYTES // self._batch_bytes, int(_CALL_SECONDS / (self._batch_seconds or 1)), _CALL_BATCHES)
        indices = [self._plan.batch(order, self._cursor)]
        keys = _group_keys(order, indices[0])
        for index in range(first + 1, min(first + most, len(order))):
            following = self._plan.batch(order, Position(epoch, index))
            if not set(_group_keys(order, following)) <= set(keys):
                break
            indices.append(following)
        batch_call = self._submit(
            self._traversal, self._cursor, indices, {key: self._group_buffer(key) for key in keys}
        )
        self._cursor = self._cursor.plus(len(indices), len(order))
        return batch_call

    def _group_buffer(self, key: _GroupKey) -> _DaskBlockBuffer:
        """A shuffle group's buffer. Its decoding is submitted unless the cluster has it already."""
        if (group_buffer := self._group_buffers.get(key)) is None:
            component, order, epoch, number = key
            blocks = self._plan.components[component].block_plan.shuffled
            assert blocks is not None
            group_buffer = self._new_buffer(
                BlockPlacement(self._plan.job_spec, component, blocks, *order.shuffle_groups(epoch).runs(number))
            )
            group_buffer.call = self._engine.call([group_buffer.decode], [group_buffer.ref.slot])
            self._group_buffers[key] = group_buffer
        return group_buffer

    def _new_buffer(self, placement: BlockPlacement) -> _DaskBlockBuffer:
        return _DaskBlockBuffer(placement, self._new_slot(placement.packing.size))

    def _new_slot(self, size: int) -> Slot:
        """A slot with a number of its own. On a cluster, a slot only names a buffer and gives its size."""
        return Slot(next(self._slot_numbers), size, 0, size)

    def _submit(
        self,
        traversal: Traversal,
        first: Position,
        indices: list[BatchIndices],
        group_buffers: dict[_GroupKey, _DaskBlockBuffer],
    ) -> _BatchCall:
        """Submit batches as one call. With no `group_buffers`, the worker reads those sources from the files."""
        job_spec = self._plan.job_spec
        order, mode = traversal
        tasks = []
        for index, batch_indices in enumerate(indices, first.batch):
            components = []
            for component, batch_rows, component_order, component_indices in order.components(batch_indices):
                buffer_rows = [
                    resident.rows_for(component_indices.samples, None) for resident in self._resident[component]
                ]
                if group_buffers:
                    for epoch, number, span in component_indices.group_spans:
                        span_rows = (
                            None if len(component_indices.group_spans) == 1 else np.arange(span.start, span.stop)
                        )
                        group_buffer = group_buffers[component, component_order, epoch, number]
                        buffer_rows.append(group_buffer.rows_for(component_indices.samples[span], span_rows))
                components.append(self._plan.component_rows(component, batch_rows, component_indices, buffer_rows))
            # A batch of unknown size comes back in its result, with no byte to spare.
            slot = self._new_slot(job_spec.packing(len(batch_indices.samples)).size if job_spec.fixed else 0)
            tasks.append(
                BatchTask.of(
                    Position(first.epoch, index),
                    job_spec.settings,
                    batch_indices,
                    slot,
                    components,
                    mode,
                    self._chunk_cache,
                )
            )
        inputs = {
            group_buffer.ref.slot: group_buffer.call
            for group_buffer in group_buffers.values()
            if group_buffer.call is not None
        }
        call = self._engine.call(tasks, [task.slot for task in tasks], inputs)
        call.result_bytes = self._batch_bytes * len(tasks)  # A transform's output is in no slot.
        return _BatchCall(first, indices, call, [*group_buffers.values()])

    def _wait_for(self, batch_call: _BatchCall, *, topping_up: bool) -> list[LoadedBatch]:
        """Wait for a call's batches, and learn from them how long a batch takes and how large it is."""
        if topping_up:
            outcome = self._engine.wait_for_result(batch_call.call, meanwhile=self._top_up)
        else:
            outcome = self._engine.wait_for_result(batch_call.call)
        decode_results = list(outcome.per_worker_results)
        for group_buffer, inherited in zip(batch_call.buffers, outcome.input_results, strict=True):
            if not group_buffer.counted:
                decode_results += inherited
                group_buffer.counted = True
        block_counters = [ReadCounters(*counts) for counts in decode_results]
        results: list[BatchResult] = outcome.results
        seconds = max(outcome.seconds / len(results), 1e-6)
        self._batch_seconds = seconds if self._batch_seconds is None else (3 * self._batch_seconds + seconds) / 4
        sizes = [result.contents.packing.size for result in results if result.contents]
        self._batch_bytes = max([self._batch_bytes, *sizes])
        job_spec = self._plan.job_spec
        return [
            with_separate_leaves(unpack(job_spec, indices, result, block_counters, _writable_and_aligned(buffer)))
            for indices, result, buffer in zip(batch_call.indices, results, outcome.buffers, strict=True)
        ]


def _group_keys(order: Order, indices: BatchIndices) -> list[_GroupKey]:
    """The shuffle groups that a batch draws on."""
    return [
        (component, component_order, epoch, number)
        for component, _, component_order, component_indices in order.components(indices)
        for epoch, number, _ in component_indices.group_spans
    ]


def _writable_and_aligned(buffer: Array) -> Array:
    """A buffer that came from the cluster, copied if it is read-only or misaligned."""
    return buffer if buffer.flags.writeable and not buffer.ctypes.data % _ALIGNMENT else buffer.copy()
