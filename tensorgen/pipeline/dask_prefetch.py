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
from tensorgen.plan.plan import Plan
from tensorgen.plan.tasks import BatchResult, BatchTask, BufferRows, ComponentRows, DecodeTask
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

    def __init__(self, shelving: BlockPlacement, slot: Slot) -> None:
        self.shelving = shelving
        self.shelf = shelving.shelf(slot)
        self.decode = DecodeTask(self.shelf, shelving.runs(slice(None)), 0, 1)
        self.call: DaskCall | None = None
        self.counted = False

    def draw(self, members: Integers, places: Integers | None) -> BufferRows:
        return BufferRows(
            self.shelf, self.shelving.rows_of(members).tobytes(), None if places is None else places.tobytes()
        )


class _BatchCall(NamedTuple):
    position: Position
    planned: list[BatchIndices]
    call: DaskCall
    windows: list[_DaskBlockBuffer]


class DaskPrefetcher:
    def __init__(self, engine: DaskEngine, plan: Plan) -> None:
        recipe = plan.recipe
        self._engine = engine
        self._plan = plan
        self._numbers = itertools.count()
        self._resident = [
            [
                self._shelved(BlockPlacement(recipe, number, blocks, blocks.starts[:-1], np.diff(blocks.starts)))
                for blocks in part.staging.resident
            ]
            for number, part in enumerate(plan.parts)
        ]
        engine.load(BatchJob.to_send(recipe), {s.shelf.slot: s.decode for each in self._resident for s in each})
        self._windows: weakref.WeakValueDictionary[Hashable, _DaskBlockBuffer] = weakref.WeakValueDictionary()
        self._queue: deque[_BatchCall] = deque()
        self._arrived: deque[tuple[Position, LoadedBatch]] = deque()
        self._bytes_ahead = 0
        self._follow(plan.order, Position(0, 0))
        self._batch_bytes = max(recipe.batch_bytes, 1)
        #: How long a batch takes. Until that is known, and how large a transform makes it, each goes by itself.
        self._seconds: float | None = None

    def take(self, order: Order, position: Position) -> LoadedBatch:
        """That batch, with those after it made ahead."""
        if order is not self._order or not self._arrived or self._arrived[0][0] != position:
            self._arrived.clear()
            follows = order is self._order and self._queue and self._queue[0].position == position
            if not follows or (position.batch == 0 and self._is_stale()):
                self._seek(order, position)
            self._top_up()
            deliveries = self._deliveries(self._queue[0], topping_up=True)
            self._arrived += ((position.plus(n, len(order)), each) for n, each in enumerate(deliveries))
            self._bytes_ahead -= self._queue.popleft().call.size
            self._top_up()
        return self._arrived.popleft()[1]

    def peek(self, order: Order, position: Position) -> LoadedBatch:
        """That batch, leaving what is being made ahead as it is."""
        planned = order.batch(*position)
        keys = _window_keys(order, planned)
        windows = {key: window for key in keys if (window := self._windows.get(key)) is not None}
        group = self._submit(order, position, [planned], windows if len(windows) == len(keys) else {})
        return self._deliveries(group, topping_up=False)[0]

    def abandon(self) -> None:
        self._queue.clear()
        self._arrived.clear()
        self._bytes_ahead = 0

    def _follow(self, order: Order, position: Position) -> None:
        self._order, self._cursor = order, position
        own = order is self._plan.order
        self._window_bytes = sum(part.window_bytes(part.order if own else order) for part in self._plan.parts)

    def _seek(self, order: Order, position: Position) -> None:
        old = list(self._queue)  # Their windows may serve the new groups.
        self.abandon()
        self._follow(order, position)
        self._top_up()
        del old

    def _is_stale(self) -> bool:
        """Whether a file has changed since batches were made from it ahead."""
        samples = np.concatenate([planned.samples for group in self._queue for planned in group.planned])
        return self._plan.recipe.samples.has_changed(samples)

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
        if self._order is not self._plan.order and not self._cursor.batch:  # A tour has no next epoch.
            return False
        if len(queue) < _GROUPS_A_THREAD * threads:
            return True
        near = self._seconds is not None and self._cursor.epoch <= queue[0].position.epoch + 1
        return near and self._bytes_ahead < (threads + 1) * self._window_bytes

    def _next_group(self) -> _BatchCall:
        """Consecutive batches of one epoch, which need no window that the first does not."""
        order, (epoch, first) = self._order, self._cursor
        most = min(_GROUP_BYTES // self._batch_bytes, int(_GROUP_SECONDS / (self._seconds or 1)), _GROUP_BATCHES)
        planned = [order.batch(epoch, first)]
        keys = _window_keys(order, planned[0])
        for index in range(first + 1, min(first + most, len(order))):
            if not set(_window_keys(order, following := order.batch(epoch, index))) <= set(keys):
                break
            planned.append(following)
        group = self._submit(order, self._cursor, planned, {key: self._window(key) for key in keys})
        self._cursor = self._cursor.plus(len(planned), len(order))
        return group

    def _window(self, key: tuple[int, Order, int, int]) -> _DaskBlockBuffer:
        if (window := self._windows.get(key)) is None:
            part, order, epoch, number = key
            blocks = self._plan.parts[part].staging.windowed
            assert blocks is not None
            window = self._shelved(BlockPlacement(self._plan.recipe, part, blocks, *order.windows(epoch).runs(number)))
            window.call = self._engine.call([window.decode], [window.shelf.slot])
            self._windows[key] = window
        return window

    def _shelved(self, shelving: BlockPlacement) -> _DaskBlockBuffer:
        return _DaskBlockBuffer(shelving, self._slot(shelving.packing.size))

    def _slot(self, size: int) -> Slot:
        return Slot(next(self._numbers), size, 0, size)

    def _submit(
        self, order: Order, first: Position, planned: list[BatchIndices], windows: dict[Any, _DaskBlockBuffer]
    ) -> _BatchCall:
        recipe, mode, tasks = self._plan.recipe, self._plan.mode_of(order), []
        for index, each in enumerate(planned, first.batch):
            pieces = []
            for part, places, source, drawn in order.portions(each):
                draws = [shelved.draw(drawn.samples, None) for shelved in self._resident[part]]
                for epoch, number, span in drawn.spans if windows else ():
                    some = None if len(drawn.spans) == 1 else np.arange(span.start, span.stop)
                    draws.append(windows[part, source, epoch, number].draw(drawn.samples[span], some))
                pieces.append(ComponentRows(part, None if places is None else places.tobytes(), draws, None))
            # A batch of unknown size comes back in its result, with no byte to spare.
            slot = self._slot(recipe.packing(len(each.samples)).size if recipe.fixed else 0)
            tasks.append(BatchTask.of(Position(first.epoch, index), recipe.settings, each, slot, pieces, mode))
        inputs = {window.shelf.slot: window.call for window in windows.values() if window.call is not None}
        call = self._engine.call(tasks, [task.slot for task in tasks], inputs)
        call.size = self._batch_bytes * len(tasks)  # A transform's output is in no slot.
        return _BatchCall(first, planned, call, [*windows.values()])

    def _deliveries(self, group: _BatchCall, *, topping_up: bool) -> list[LoadedBatch]:
        outcome = self._engine.outcome(group.call, self._top_up if topping_up else lambda: None)
        decoded = list(outcome.standing)
        for window, results in zip(group.windows, outcome.inherited, strict=True):
            decoded += [] if window.counted else results
            window.counted = True
        tallies = [ReadCounters(*result) for result in decoded]
        made: list[BatchResult] = outcome.results
        seconds = max(outcome.seconds / len(made), 1e-6)
        self._seconds = seconds if self._seconds is None else (3 * self._seconds + seconds) / 4
        self._batch_bytes = max([self._batch_bytes, *(each.contents.packing.size for each in made if each.contents)])
        return [
            unpack(self._plan.recipe, planned, each, tallies, partial(_usable, buffer))
            for planned, each, buffer in zip(group.planned, made, outcome.buffers, strict=True)
        ]


def _window_keys(order: Order, planned: BatchIndices) -> list[tuple[int, Order, int, int]]:
    return [(p.part, p.order, epoch, window) for p in order.portions(planned) for epoch, window, _ in p.planned.spans]


def _usable(buffer: Array, _: int) -> Array:
    return buffer if buffer.flags.writeable and not buffer.ctypes.data % _ALIGNMENT else buffer.copy()
