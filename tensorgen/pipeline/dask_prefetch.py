"""Keeping a Dask cluster ahead of the trainer.

Decoding a window is one task, whose result stays on the cluster. Its batches are tasks that need that result, so Dask
runs them where it lies, and the cores are kept busy by having several windows under way.
"""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorgen.batching.job import BatchJob
from tensorgen.order.order import BatchIndices, Order, Position
from tensorgen.pipeline.block_buffer import BlockPlacement
from tensorgen.pipeline.loaded_batch import LoadedBatch, unpack
from tensorgen.plan.plan import Plan, Traversal
from tensorgen.plan.tasks import BatchResult, BatchTask, BufferRows, ComponentRows, DecodeTask, Mode
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.counters import ReadCounters
from tensorgen.util.sizes import MiB
from tensorgen_workers.job import Slot

if TYPE_CHECKING:
    from tensorgen_workers.dask_engine import DaskCall, DaskEngine

# Dask spends about a millisecond on a task, so batches are grouped up to the first of these.
_GROUP_BYTES, _GROUP_SECONDS, _GROUP_BATCHES = 16 * MiB, 0.25, 64
_GROUPS_A_THREAD = 3
# So much is brought to this process before it is due, and one group at least.
_FETCHED_BYTES, _FETCHED_GROUPS = 128 * MiB, 8
_GROUPS_A_TURN = 16
_ALIGNMENT = 16


class _DaskBlockBuffer:
    """Decoded blocks on the cluster. With no call, each worker has decoded them for itself."""

    def __init__(self, placement: BlockPlacement, slot: Slot) -> None:
        self.placement = placement
        self.ref = placement.ref(slot)
        self.decode = DecodeTask(self.ref, placement.runs(slice(None)), 0, 1)
        self.call: DaskCall | None = None
        self.counted = False

    def rows_for(self, members: Integers, batch_rows: Integers | None) -> BufferRows:
        return BufferRows(
            self.ref, self.placement.rows_of(members).tobytes(), None if batch_rows is None else batch_rows.tobytes()
        )


class _BatchCall(NamedTuple):
    position: Position
    indices: list[BatchIndices]
    call: DaskCall
    buffers: list[_DaskBlockBuffer]


class DaskPrefetcher:
    def __init__(self, engine: DaskEngine, plan: Plan) -> None:
        job_spec = plan.job_spec
        self._engine = engine
        self._plan = plan
        self._numbers = itertools.count()
        self._resident = [
            [
                self._shelved(BlockPlacement(job_spec, number, blocks, blocks.starts[:-1], np.diff(blocks.starts)))
                for blocks in component.block_plan.resident
            ]
            for number, component in enumerate(plan.components)
        ]
        engine.load(BatchJob.to_send(job_spec), {s.ref.slot: s.decode for each in self._resident for s in each})
        self._windows: weakref.WeakValueDictionary[Hashable, _DaskBlockBuffer] = weakref.WeakValueDictionary()
        self._queue: deque[_BatchCall] = deque()
        self._arrived: deque[tuple[Position, LoadedBatch]] = deque()
        self._bytes_ahead = 0
        self._follow(plan.traversal(Mode.TRAIN), Position(0, 0))
        self._batch_bytes = max(job_spec.batch_bytes, 1)
        #: How long a batch takes. Until that is known, and how large a transform makes it, each goes by itself.
        self._seconds: float | None = None

    def get(self, traversal: Traversal, position: Position) -> LoadedBatch:
        """That batch, with those after it made ahead."""
        if traversal != self._traversal or not self._arrived or self._arrived[0][0] != position:
            self._arrived.clear()
            follows = traversal == self._traversal and self._queue and self._queue[0].position == position
            if not follows or (position.batch == 0 and self._is_stale()):
                self._seek(traversal, position)
            self._top_up()
            loaded_batches = self._loaded_batches(self._queue[0], topping_up=True)
            self._arrived += ((position.plus(n, len(traversal.order)), each) for n, each in enumerate(loaded_batches))
            self._bytes_ahead -= self._queue.popleft().call.size
            self._top_up()
        return self._arrived.popleft()[1]

    def get_without_prefetch(self, traversal: Traversal, position: Position) -> LoadedBatch:
        """That batch, leaving what is being made ahead as it is."""
        indices = traversal.order.batch(*position)
        keys = _window_keys(traversal.order, indices)
        windows = {key: window for key in keys if (window := self._windows.get(key)) is not None}
        group = self._submit(traversal, position, [indices], windows if len(windows) == len(keys) else {})
        return self._loaded_batches(group, topping_up=False)[0]

    def abandon(self) -> None:
        self._queue.clear()
        self._arrived.clear()
        self._bytes_ahead = 0

    def _follow(self, traversal: Traversal, position: Position) -> None:
        self._traversal, self._cursor = traversal, position
        training = traversal.mode == Mode.TRAIN
        self._window_bytes = sum(
            component.group_bytes(component.order if training else traversal.order)
            for component in self._plan.components
        )

    def _seek(self, traversal: Traversal, position: Position) -> None:
        old = list(self._queue)  # Their windows may serve the new groups.
        self.abandon()
        self._follow(traversal, position)
        self._top_up()
        del old

    def _is_stale(self) -> bool:
        """Whether a file has changed since batches were made from it ahead."""
        samples = np.concatenate([indices.samples for group in self._queue for indices in group.indices])
        return self._plan.job_spec.mixture.has_changed(samples)

    def _top_up(self) -> None:
        self._engine.poll()
        for _ in range(_GROUPS_A_TURN):
            if not self._has_room():
                break
            self._queue.append(self._next_group())
            self._bytes_ahead += self._queue[-1].call.size
        size = 0
        for group in itertools.islice(self._queue, _FETCHED_GROUPS):
            if size <= _FETCHED_BYTES:
                self._engine.fetch(group.call)
            size += group.call.size

    def _has_room(self) -> bool:
        queue, threads = self._queue, self._engine.size
        if not queue:
            return True
        if self._traversal.mode != Mode.TRAIN and not self._cursor.batch:  # A full pass has no next epoch.
            return False
        if len(queue) < _GROUPS_A_THREAD * threads:
            return True
        near = self._seconds is not None and self._cursor.epoch <= queue[0].position.epoch + 1
        return near and self._bytes_ahead < (threads + 1) * self._window_bytes

    def _next_group(self) -> _BatchCall:
        """Consecutive batches of one epoch, which need no window that the first does not."""
        order, (epoch, first) = self._traversal.order, self._cursor
        most = min(_GROUP_BYTES // self._batch_bytes, int(_GROUP_SECONDS / (self._seconds or 1)), _GROUP_BATCHES)
        indices = [order.batch(epoch, first)]
        keys = _window_keys(order, indices[0])
        for index in range(first + 1, min(first + most, len(order))):
            if not set(_window_keys(order, following := order.batch(epoch, index))) <= set(keys):
                break
            indices.append(following)
        group = self._submit(self._traversal, self._cursor, indices, {key: self._window(key) for key in keys})
        self._cursor = self._cursor.plus(len(indices), len(order))
        return group

    def _window(self, key: tuple[int, Order, int, int]) -> _DaskBlockBuffer:
        if (window := self._windows.get(key)) is None:
            component, order, epoch, number = key
            blocks = self._plan.components[component].block_plan.shuffled
            assert blocks is not None
            window = self._shelved(
                BlockPlacement(self._plan.job_spec, component, blocks, *order.shuffle_groups(epoch).runs(number))
            )
            window.call = self._engine.call([window.decode], [window.ref.slot])
            self._windows[key] = window
        return window

    def _shelved(self, placement: BlockPlacement) -> _DaskBlockBuffer:
        return _DaskBlockBuffer(placement, self._slot(placement.packing.size))

    def _slot(self, size: int) -> Slot:
        return Slot(next(self._numbers), size, 0, size)

    def _submit(
        self, traversal: Traversal, first: Position, indices: list[BatchIndices], windows: dict[Any, _DaskBlockBuffer]
    ) -> _BatchCall:
        job_spec, (order, mode), tasks = self._plan.job_spec, traversal, []
        for index, each in enumerate(indices, first.batch):
            components = []
            for component, batch_rows, order_of_component, drawn in order.components(each):
                draws = [shelved.rows_for(drawn.samples, None) for shelved in self._resident[component]]
                for epoch, number, span in drawn.spans if windows else ():
                    some = None if len(drawn.spans) == 1 else np.arange(span.start, span.stop)
                    draws.append(
                        windows[component, order_of_component, epoch, number].rows_for(drawn.samples[span], some)
                    )
                components.append(
                    ComponentRows(component, None if batch_rows is None else batch_rows.tobytes(), draws, None)
                )
            # A batch of unknown size comes back in its result, with no byte to spare.
            slot = self._slot(job_spec.packing(len(each.samples)).size if job_spec.fixed else 0)
            tasks.append(BatchTask.of(Position(first.epoch, index), job_spec.settings, each, slot, components, mode))
        inputs = {window.ref.slot: window.call for window in windows.values() if window.call is not None}
        call = self._engine.call(tasks, [task.slot for task in tasks], inputs)
        call.size = self._batch_bytes * len(tasks)  # A transform's output is in no slot.
        return _BatchCall(first, indices, call, [*windows.values()])

    def _loaded_batches(self, group: _BatchCall, *, topping_up: bool) -> list[LoadedBatch]:
        outcome = self._engine.outcome(group.call, self._top_up if topping_up else lambda: None)
        decoded = list(outcome.per_worker_tasks)
        for window, results in zip(group.buffers, outcome.inherited, strict=True):
            decoded += [] if window.counted else results
            window.counted = True
        block_counters = [ReadCounters(*result) for result in decoded]
        result: list[BatchResult] = outcome.results
        seconds = max(outcome.seconds / len(result), 1e-6)
        self._seconds = seconds if self._seconds is None else (3 * self._seconds + seconds) / 4
        self._batch_bytes = max([self._batch_bytes, *(each.contents.packing.size for each in result if each.contents)])
        return [
            unpack(self._plan.job_spec, indices, each, block_counters, partial(_usable, buffer))
            for indices, each, buffer in zip(group.indices, result, outcome.buffers, strict=True)
        ]


def _window_keys(order: Order, indices: BatchIndices) -> list[tuple[int, Order, int, int]]:
    return [
        (p.component, p.order, epoch, window) for p in order.components(indices) for epoch, window, _ in p.indices.spans
    ]


def _usable(buffer: Array, _: int) -> Array:
    return buffer if buffer.flags.writeable and not buffer.ctypes.data % _ALIGNMENT else buffer.copy()
