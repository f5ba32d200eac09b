"""Tracking a loader's position in its endless run of epochs, and iterating from there."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorgen.errors import ConfigError, TensorgenError
from tensorgen.order.order import Position
from tensorgen.pipeline.batch_source import BatchSource
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.local_source import LocalBatchSource
from tensorgen.pipeline.overlaps import OverlapDetector
from tensorgen.pipeline.stats import EpochCounter, FaultLog, Stats
from tensorgen.plan.checkpoint import SavedState

logger = logging.getLogger("tensorgen")

T = TypeVar("T")

# From this many requests for consecutive batches on, `peek` prefetches the next ones.
_PEEKS_TO_PREFETCH = 3
# Keras may fetch this far ahead of its step, where epochs are tiny.
_REMEMBERED_EPOCHS = 256
# No more batches than this are prefetched for each local worker, with the rest of a bundle that has been begun.
_MOST_PREFETCHED_PER_WORKER = 48


class Cursor(NamedTuple):
    """A loader's position in its epochs: how far it has come, and where its next iteration begins."""

    #: The batch after the last one delivered, and how many samples of its epoch have failed so far.
    position: Position
    failed: int
    #: Where the next iteration begins.
    start: Position
    #: Whether the user has put it here, and nothing has been delivered since.
    set_by_user: bool = False


@dataclass
class FrameworkQueueCount:
    """The count of batches into and out of a framework's own prefetch queue, such as that of `tf.data`.

    An iteration that fills such a queue runs ahead of the trainer, so a checkpoint needs this count to tell how far the
    trainer itself has come.
    """

    #: Where the iteration began.
    start: Position
    #: How many batches the queue can hold.
    capacity: int
    #: How many batches have gone into the queue.
    fetched: int = 0
    #: How many the trainer has taken out. It falls behind if the trainer takes them in a way that is not counted.
    received: int = 0


@dataclass
class EarlyBatch:
    """The first batch of an iteration, which the iteration before it fetched so as to start its copy to a device.

    It has left the prefetch queue, so the tracker keeps it for whichever iteration comes next, of any kind.
    """

    position: Position
    loaded: LoadedBatch
    #: The batch source's description and the process, as they were when it was fetched.
    description: dict[str, Any]
    pid: int
    #: For the device that it is being copied to, the function that gives the copy.
    copies: dict[object, Callable[[], Any]]

    def is_current(self, batch_source: BatchSource) -> bool:
        """Whether the source would still give this batch. A loaded state or a changed file may have ended that."""
        batch_source.require_open()
        if self.pid != os.getpid() or self.description != batch_source.describe():
            return False
        return not (isinstance(batch_source, LocalBatchSource) and self._files_have_changed(batch_source))

    def _files_have_changed(self, batch_source: LocalBatchSource) -> bool:
        """Whether a file of this batch, or of one that is prefetched behind it, is no longer as it was scanned.

        The prefetcher checks this when an epoch's first batch is fetched, which was before the last epoch ended.
        """
        plan = batch_source.runner.plan
        if not plan.order.has_next_epoch:
            return True
        epoch, first = self.position
        stop = min(first + _MOST_PREFETCHED_PER_WORKER * max(len(batch_source.pids), 1), len(plan.order))
        samples = np.concatenate([plan.order.batch(epoch, batch).samples for batch in range(first, stop)])
        return plan.job_spec.mixture.has_changed(samples)


class EpochTracker:
    """The keeper of a loader's cursor and of its last epoch's statistics.

    Each `Loader` has one, in the trainer's process. It starts an `EpochIterator` for each iteration, which reports back
    to it, and it says which position a checkpoint should save.
    """

    def __init__(self, batch_source: BatchSource) -> None:
        self.batch_source = batch_source
        self.cursor = Cursor(Position(0, 0), 0, Position(0, 0))
        self.stats = Stats()
        #: All the time that has been spent waiting for batches.
        self.wait_seconds = 0.0
        self.fault_log = FaultLog()
        self.overlaps = OverlapDetector()
        #: How often the position has been set from outside. An iteration from before then no longer moves it.
        self.moves = 0
        #: For recent epochs in which samples failed: how many had, before each batch at which that changed.
        self.failures: dict[int, dict[int, int]] = {}
        #: The first batch of the next iteration, if that has been fetched already.
        self.early_batch: EarlyBatch | None = None
        self._queue_count: FrameworkQueueCount | None = None
        #: The position after the last that `peek` was asked for, and how many consecutive ones led up to it.
        self._next_peek: Position | None = None
        self._consecutive_peeks = 0

    def __len__(self) -> int:
        return self.batch_source.batch_spec.batches

    def start_epoch(self, epoch: int) -> None:
        """Make the next iteration the whole of an epoch."""
        if self.batch_source.resized is not None:
            self.batch_source.resized = self.early_batch = None
        self.move_to(Position(epoch, 0))

    def resume(self, state: SavedState, seed: int | None) -> None:
        """Make the next iteration go on from a state. `seed` replaces the batch source's own, unless it is None."""
        position = self.batch_source.resume(state, seed)
        if self.batch_source.resized is not None:
            self.early_batch = None
        self.move_to(position, state.failed if position.epoch == state.position.epoch else 0)

    def move_to(self, position: Position, failed: int = 0) -> None:
        """Make the next iteration begin at a position that the user chose, with `failed` samples counted already."""
        self.set_cursor(Cursor(position, failed, position, set_by_user=True))

    def set_cursor(self, cursor: Cursor) -> None:
        """Replace the cursor. Iterations that began earlier no longer move it."""
        self.cursor = cursor
        self.moves += 1
        self.overlaps.forget()
        self._queue_count = None
        if self.early_batch is not None and self.early_batch.position != cursor.start:
            self.early_batch = None

    def failed_before(self, position: Position) -> int:
        """How many samples of an epoch had failed before a batch that has recently been delivered."""
        counts = self.failures.get(position.epoch, {})
        return max((count for batch, count in list(counts.items()) if batch <= position.batch), default=0)

    def begin(self) -> EpochIterator:
        """Start an iteration, after which the next one begins with the next epoch."""
        cursor = self.cursor
        self._queue_count = None
        failed = cursor.failed if cursor.start == cursor.position else 0
        self.cursor = Cursor(cursor.start, failed, Position(cursor.start.epoch + 1, 0))
        early_batch, self.early_batch = self.early_batch, None
        return EpochIterator(self, cursor.start, failed, early_batch)

    def count_framework_queue(self, iterator: EpochIterator, most_ahead: int) -> FrameworkQueueCount:
        """Start the count for a framework's queue of `most_ahead` batches, which `iterator` fills."""
        self._queue_count = FrameworkQueueCount(iterator.position, most_ahead)
        return self._queue_count

    def received(self) -> tuple[Position, int]:
        """The batch after the last that the trainer has had, and how many samples of its epoch had failed by then."""
        cursor, queue_count = self.cursor, self._queue_count
        if (
            queue_count is not None
            and queue_count.received
            and queue_count.fetched - queue_count.received <= queue_count.capacity
        ):
            position = queue_count.start.plus(queue_count.received, len(self))
            return position, self.failed_before(position)
        if queue_count is not None and queue_count.fetched and cursor.position.batch:
            raise ConfigError(
                "tf.data fetches batches ahead of the trainer, so in the middle of an epoch the loader knows how far "
                "that has come only if you iterate over the very dataset from to_tf(). Save at an epoch's end, or "
                "for fit() use a TensorGenerator and its callback."
            )
        return cursor.position, cursor.failed

    def peek(self, position: Position) -> LoadedBatch:
        """Fetch any batch, without moving the cursor or counting it in the statistics.

        A run of consecutive requests starts prefetching, unless that would disturb an epoch that is under way.
        """
        self._consecutive_peeks = self._consecutive_peeks + 1 if position == self._next_peek else 1
        self._next_peek = position.plus(1, len(self))
        between_epochs = self.cursor.position == self.cursor.start
        prefetch = self._consecutive_peeks >= _PEEKS_TO_PREFETCH and between_epochs
        return self.batch_source.fetch(position, prefetch=prefetch)


class EpochIterator:
    """One iteration over a loader: consecutive batches from some position on, counted in their epochs' statistics.

    `EpochTracker.begin` makes it. It runs on into the next epoch, so its user decides where to stop.
    """

    def __init__(self, tracker: EpochTracker, position: Position, failed: int, early_batch: EarlyBatch | None) -> None:
        self.position = position
        #: Whether its batches come with their ids.
        self.with_ids = False
        self._tracker = tracker
        self._batches = len(tracker)
        self._failed = failed
        self._early_batch = early_batch
        self._epoch_counter: EpochCounter | None = None
        self._moves_at_start = tracker.moves
        self._progress = tracker.overlaps.begin(self)

    @property
    def moves_cursor(self) -> bool:
        """Whether the tracker's cursor follows this iteration, as it does until it is set from outside."""
        return self._moves_at_start == self._tracker.moves

    def next(self) -> LoadedBatch:
        loaded = self.fetch(self.position)
        self.accept(loaded)
        return loaded

    def fetch(self, position: Position) -> LoadedBatch:
        """Fetch the next batch, or a later one of its epoch. It is not counted as delivered until it is accepted."""
        if self._early_batch is not None and (early_batch := self.take_early_batch(position)):
            return early_batch.loaded
        return self.wait_for(lambda: self._tracker.batch_source.fetch(position, prefetch=True, with_ids=self.with_ids))

    def wait_for(self, work: Callable[[], T]) -> T:
        """Call `work`, and count its time as the current epoch's waiting, even if it fails."""
        epoch_counter = self._current_counter()
        began = time.perf_counter()
        try:
            return work()
        finally:
            waited = time.perf_counter() - began
            epoch_counter.wait_seconds += waited
            self._tracker.wait_seconds += waited

    def take_early_batch(self, position: Position) -> EarlyBatch | None:
        """The batch that was fetched before this iteration began, if it can serve for `position`. It is given once."""
        early_batch, self._early_batch = self._early_batch, None
        if early_batch is None or early_batch.position != position or self.with_ids:
            return None
        return early_batch if self.wait_for(lambda: early_batch.is_current(self._tracker.batch_source)) else None

    def fetch_early_batch(self, device: object, start_copy: Callable[[Any], Callable[[], Any]]) -> None:
        """Fetch the next iteration's first batch, start its copy to `device`, and leave it with the tracker."""
        tracker, batch_source = self._tracker, self._tracker.batch_source
        # A Dask cluster prefetches whole shuffle groups, which is further than `EarlyBatch` looks for changed files.
        if isinstance(batch_source, LocalBatchSource) and batch_source.runner._cluster is not None:
            return
        position = tracker.cursor.start
        try:
            loaded = self.fetch(position)
            copies = {device: self.wait_for(lambda: start_copy(loaded.batch))}
        except TensorgenError:  # That iteration, if there is one, will ask again and meet the error itself.
            return
        tracker.early_batch = EarlyBatch(position, loaded, self.wait_for(batch_source.describe), os.getpid(), copies)

    def accept(self, loaded: LoadedBatch) -> None:
        """Count the next batch as delivered and move on. At an epoch's end, publish and log its statistics."""
        tracker, position = self._tracker, self.position
        epoch_counter = self._current_counter()
        epoch_counter.add(loaded)
        if loaded.faults:
            tracker.failures.setdefault(position.epoch, {})[position.batch + 1] = epoch_counter.failed
        self.position = position.plus(1, self._batches)
        self._failed = epoch_counter.failed if self.position.batch else 0
        if self.moves_cursor:
            start = max(tracker.cursor.start, Position(position.epoch + 1, 0))
            tracker.cursor = Cursor(self.position, self._failed, start)
            tracker.overlaps.count_batch(self._progress, in_mid_epoch=self.position.batch > 0)
        if not self.position.batch:
            self._epoch_counter = None
            tracker.stats = epoch_counter.close(*tracker.batch_source.take_counters())
            logger.info("%s", tracker.stats)

    def _current_counter(self) -> EpochCounter:
        """The counter of the current epoch, which is started on first use."""
        if self._epoch_counter is None:
            tracker, position = self._tracker, self.position
            self._epoch_counter = EpochCounter(
                tracker.batch_source.batch_spec, position.epoch, self._failed, tracker.fault_log
            )
            tracker.failures.pop(position.epoch, None)
            tracker.failures.pop(position.epoch - _REMEMBERED_EPOCHS, None)
            if self._failed:
                tracker.failures[position.epoch] = {position.batch: self._failed}
        return self._epoch_counter
