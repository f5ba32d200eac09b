"""Keeping the workers ahead of the trainer, and handing their batches over."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorgen.batches.job import BatchJob
from tensorgen.batches.messages import Made, MakeBatch
from tensorgen.batches.plan import Plan
from tensorgen.batches.recipe import Recipe
from tensorgen.batches.row_cache import RowCache
from tensorgen.batches.stage import Stage
from tensorgen.hdf5.index import Integers
from tensorgen.hdf5.tally import Tally
from tensorgen.order.order import Order, Planned, Position
from tensorgen.progress import ProgressBar
from tensorgen.samples.structure import Template, build, leaves_of
from tensorgen.sizes import GiB, MiB
from tensorgen_workers.arena import Buffer
from tensorgen_workers.engine import Engine, Task
from tensorgen_workers.machine import usable_memory

_BATCHES_A_WORKER = 16
# Reading ahead stops at the first size, unless that would leave a worker without two batches.
_USUAL_BYTES, _MOST_BYTES = 256 * MiB, 1 * GiB
# Handling a task costs as much as copying a megabyte, so batches that are just their rows go several to a task.
_BUNDLE_BATCHES, _BUNDLE_BYTES = 8, 16 * MiB
_NO_WORK = Made(0, 0)


class Delivery(NamedTuple):
    batch: Any
    samples: Integers
    made: Made
    #: How many of the samples are there in place of others.
    repeated: int
    #: The work done for the stores that it drew on.
    tallies: Sequence[Tally] = ()


class _Pending(NamedTuple):
    position: Position
    batches: int
    planned: Planned
    task: Task
    buffer: Buffer
    tallies: list[Tally]


class Feed:
    """One engine's work on one plan. `check` is called during every wait, and may raise to end it."""

    def __init__(self, engine: Engine, plan: Plan, check: Callable[[], None]) -> None:
        recipe = plan.recipe
        engine.load(BatchJob(Recipe(recipe.samples.for_workers(), recipe.settings)))
        self.stage = Stage(engine, recipe, plan.staging, plan.cached)
        self._engine = engine
        self._plan = plan
        self._check = check
        self._cache: RowCache | None = None
        if plan.cached and plan.cached_sources:
            self._cache = RowCache(engine.arena, recipe, plan.cached_sources, plan.cached)
        self._queue: deque[_Pending] = deque()
        #: The rest of a bundle whose first batch has been taken.
        self._unbundled: deque[tuple[Position, Delivery]] = deque()
        self._order = plan.order
        #: The next batch to ask the workers for, and the last one that was.
        self._cursor = Position(0, 0)
        self._newest: tuple[int, Planned] | None = None
        self._most_bytes = min(_MOST_BYTES, usable_memory() // 8)
        self._slot_bytes = recipe.packing(min(recipe.settings.batch_size, len(recipe.samples))).size
        fit = _BUNDLE_BYTES // max(self._slot_bytes, 1) if recipe.as_stored else 1
        if plan.order.blocks is not None:  # A bundle must not hold more windows open than its batches would.
            fit = min(fit, plan.order.window // (4 * plan.order.batch_size))
        self._bundle = max(min(fit, _BUNDLE_BATCHES, plan.order.full_batches), 1)
        self._set_depth(known=recipe.as_stored)

    def take(self, order: Order, position: Position) -> Delivery:
        """That batch, with those after it made ahead."""
        queue, unbundled = self._queue, self._unbundled
        if unbundled and order is self._order and unbundled[0][0] == position:
            self._engine.poll()
            return unbundled.popleft()[1]
        unbundled.clear()
        if order is not self._order or not queue or queue[0].position != position:
            self._seek(order, position)
        elif position.batch == 0 and self._is_stale():
            self.cancel()
            self._seek(order, position)
        self._top_up()
        self._engine.poll()
        if not queue[0].task.done:
            self._wait(queue[0].task)
        pending = queue.popleft()
        delivery = self._deliver(pending)
        if pending.batches == 1:
            return delivery
        if delivery.made.refused:  # What becomes of a failed sample is decided batch by batch.
            self._bundle = 1
            self._set_depth(known=True)
        else:
            unbundled += _unbundle(pending, delivery, self._plan.recipe.samples.request.template)
        return self.take(order, position)

    def peek(self, order: Order, position: Position) -> Delivery:
        """That batch, leaving what is being made ahead as it is."""
        planned = order.batch(*position)
        idle = not self._queue and not self._cursor.batch  # Otherwise the windows belong to an epoch under way.
        if idle:
            self.stage.make_room(order, position.epoch, planned, idle=True)
        windows = idle or self.stage.holds(order, position.epoch, planned)
        pending = self._submit(order, position, 1, planned, windows=windows)
        try:
            self._wait(pending.task)
        except BaseException:
            if self._engine.at_rest:
                self._engine.cancel([pending.task])
            raise
        return self._deliver(pending)

    def cancel(self, count: int | None = None) -> None:
        """Drop the first `count` batches that are being made ahead, or all."""
        self._engine.cancel([self._queue.popleft().task for _ in range(count or len(self._queue))])
        self._newest = None

    def _seek(self, order: Order, position: Position) -> None:
        positions = [pending.position for pending in self._queue] if order is self._order else []
        if position in positions:
            self.cancel(positions.index(position))
        elif self._queue or order is not self._order or position != self._cursor:
            self.cancel()
            self._order, self._cursor = order, position

    def _is_stale(self) -> bool:
        """Whether a file has changed since the start of this epoch was read from it, in the last one."""
        samples = self._plan.recipe.samples
        shards = samples.locate(np.concatenate([pending.planned.samples for pending in self._queue]))[0]
        return any(map(samples.index.changed, np.unique(shards).tolist()))

    def _set_depth(self, *, known: bool) -> None:
        workers, size = self._engine.size, max(self._slot_bytes, 1) * self._bundle
        depth = max(_USUAL_BYTES // size, min(2 * workers, self._most_bytes // size), 2)
        # Until a transform has shown how large its batches are, each worker makes only one.
        self._depth = max(min(depth, _BATCHES_A_WORKER // self._bundle * workers if known else workers), 1)
        # Tasks go out several to a message, where the queue is deep enough to spare them.
        self._low_water = self._depth - max((self._depth - 2 * workers) // 2, 1)
        self._size_is_known = known

    def _top_up(self) -> None:
        order, queue = self._order, self._queue
        predicting = order is self._plan.prediction_order
        if len(queue) <= self._low_water:
            batches, full = len(order), order.full_batches
            while len(queue) < self._depth and self._may_go_on(predicting):
                position = self._cursor
                count = max(min(self._bundle, full - position.batch), 1)
                planned = order.batch(*position, count)
                if not self.stage.make_room(order, position.epoch, planned, idle=not queue) and queue:
                    break
                queue.append(self._submit(order, position, count, planned, windows=True))
                self._cursor, self._newest = position.plus(count, batches), (position.epoch, planned)
                self.stage.fill_next(order, *self._newest, last_epoch=predicting or not self._engine.size)
        if self._newest is not None:
            self.stage.fill_next(order, *self._newest, last_epoch=predicting or not self._engine.size)

    def _may_go_on(self, predicting: bool) -> bool:
        if self._cursor.batch or not self._queue:
            return True
        # The next epoch waits for rows that are on their way into the cache, so as not to read them again.
        return not predicting and not (self._cache and self._cache.writers)

    def _submit(self, order: Order, position: Position, count: int, planned: Planned, *, windows: bool) -> _Pending:
        needs = self.stage.needs(order, position.epoch, planned, windows=windows)
        buffer = self._engine.arena.allocate(self._slot_bytes * count)
        cache, on_done = self._cache.use(planned.samples) if self._cache else (None, None)
        predicting = order is self._plan.prediction_order
        payload = MakeBatch(
            *position, planned.samples.tobytes(), buffer.slot, needs.draws, cache, predicting, count > 1
        )
        task = self._engine.submit(payload, [buffer, *needs.buffers], needs.tasks, on_done)
        return _Pending(position, count, planned, task, buffer, needs.tallies)

    def _wait(self, task: Task) -> None:
        with ProgressBar("Filling the shuffle buffer", self.stage.progress) as bar:
            while not task.done:
                self._check()
                if task.blockers:
                    bar.tick()
                self._engine.step()
                if self._queue:
                    self._top_up()

    def _deliver(self, pending: _Pending) -> Delivery:
        made: Made = pending.task.result
        samples, contents = pending.planned.samples, made.contents
        repeated = int(pending.planned.padding)
        if made.refused:
            return Delivery(None, samples, made, 0)
        if contents is None:
            template, packing = (
                self._plan.recipe.samples.request.template,
                self._plan.recipe.packing(len(samples)),
            )
        else:
            template, packing = contents.template, contents.packing
            samples, repeated = np.frombuffer(contents.samples, np.int64), max(repeated, contents.repeated)
            if packing.size > self._slot_bytes or not self._size_is_known:
                self._slot_bytes = max(self._slot_bytes, packing.size)
                self._set_depth(known=True)
        memory: Any = contents.overflow if contents else None
        if memory is None:
            memory = self._engine.arena.lend(pending.buffer, packing.size)
        return Delivery(build(template, packing.arrays(memory)), samples, made, repeated, pending.tallies)


def _unbundle(pending: _Pending, whole: Delivery, template: Template) -> Iterator[tuple[Position, Delivery]]:
    leaves, size = leaves_of(template, whole.batch), len(whole.samples) // pending.batches
    epoch, first = pending.position
    for number in range(pending.batches):
        rows = slice(number * size, (number + 1) * size)
        batch = build(template, [leaf[rows] for leaf in leaves])
        made = _NO_WORK if number else whole.made
        yield Position(epoch, first + number), Delivery(batch, whole.samples[rows], made, 0, whole.tallies)
