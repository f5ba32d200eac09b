"""A loader's place in its endless run of epochs."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import NamedTuple

from tensorgen.errors import ConfigError
from tensorgen.order.order import Position
from tensorgen.pipeline.batch_source import BatchSource
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.stats import EpochCounter, FaultLog, Stats

logger = logging.getLogger("tensorgen")

# From this many requests for consecutive batches on, the next ones are made ahead.
_RUN_TO_READ_AHEAD = 3
# Keras may fetch this far ahead of its step, where epochs are tiny.
_REMEMBERED_EPOCHS = 256


class Cursor(NamedTuple):
    #: The batch after the last one delivered, and how many samples of its epoch have failed so far.
    position: Position
    failed: int
    #: Where the next iteration begins.
    start: Position
    #: Whether the user has put it here, and nothing has been delivered since.
    chosen: bool = False


@dataclass
class FrameworkQueueCount:
    """An iteration that feeds a framework's own queue, and so runs ahead of the trainer."""

    start: Position
    #: How many batches the queue can hold.
    most_ahead: int
    fetched: int = 0
    #: It stays behind where the trainer takes batches by a way that does not count them.
    received: int = 0


class EpochTracker:
    def __init__(self, supply: BatchSource) -> None:
        self.supply = supply
        self.place = Cursor(Position(0, 0), 0, Position(0, 0))
        self.stats = Stats()
        #: All the time that has been spent waiting for batches.
        self.wait_seconds = 0.0
        self.fault_log = FaultLog()
        #: How often the position has been set from outside. An iteration from before then no longer moves it.
        self.moves = 0
        #: For recent epochs in which samples failed: how many had, before each batch at which that changed.
        self.failures: dict[int, dict[int, int]] = {}
        self._passing: FrameworkQueueCount | None = None
        self._run: tuple[Position | None, int] = None, 0

    def __len__(self) -> int:
        return self.supply.manifest.batches

    def move_to(self, position: Position, failed: int = 0) -> None:
        self.put(Cursor(position, failed, position, chosen=True))

    def put(self, place: Cursor) -> None:
        self.place = place
        self.moves += 1
        self._passing = None

    def failed_before(self, position: Position) -> int:
        """How many samples of an epoch had failed before a batch that has recently been delivered."""
        counts = self.failures.get(position.epoch, {})
        return max((count for batch, count in list(counts.items()) if batch <= position.batch), default=0)

    def begin(self) -> EpochIterator:
        """Start an iteration, after which the next one begins with the next epoch."""
        place, self._passing = self.place, None
        failed = place.failed if place.start == place.position else 0
        self.place = Cursor(place.start, failed, Position(place.start.epoch + 1, 0))
        return EpochIterator(self, place.start, failed)

    def hand_on(self, reading: EpochIterator, most_ahead: int) -> FrameworkQueueCount:
        self._passing = FrameworkQueueCount(reading.position, most_ahead)
        return self._passing

    def received(self) -> tuple[Position, int]:
        """The batch after the last that the trainer has had, and how many samples of its epoch had failed by then."""
        place, passing = self.place, self._passing
        if passing is not None and passing.received and passing.fetched - passing.received <= passing.most_ahead:
            position = passing.start.plus(passing.received, len(self))
            return position, self.failed_before(position)
        if passing is not None and passing.fetched and place.position.batch:
            raise ConfigError(
                "tf.data fetches batches ahead of the trainer, so in the middle of an epoch the loader knows how far "
                "that has come only if you iterate over the very dataset from to_tf(). Save at an epoch's end, or "
                "for fit() use a TensorGenerator and its callback."
            )
        return place.position, place.failed

    def peek(self, position: Position) -> LoadedBatch:
        expected, run = self._run
        run = run + 1 if position == expected else 1
        self._run = position.plus(1, len(self)), run
        between_epochs = self.place.position == self.place.start
        ahead = run >= _RUN_TO_READ_AHEAD and between_epochs
        return self.supply.fetch(position, ahead=ahead)


class EpochIterator:
    """Consecutive batches from some position on, counted in the statistics of their epochs."""

    def __init__(self, stream: EpochTracker, position: Position, failed: int) -> None:
        self.position = position
        #: Whether its batches come with their ids.
        self.named = False
        self._stream = stream
        self._batches = len(stream)
        self._failed = failed
        self._ledger: EpochCounter | None = None
        self._moves = stream.moves

    @property
    def leads(self) -> bool:
        """Whether the stream's position follows this iteration."""
        return self._moves == self._stream.moves

    def next(self) -> LoadedBatch:
        delivery = self.fetch(self.position)
        self.accept(delivery)
        return delivery

    def fetch(self, position: Position) -> LoadedBatch:
        """The next batch or a later one of its epoch, which counts for nothing until it is accepted."""
        stream, ledger = self._stream, self._opened()
        began = time.perf_counter()
        delivery = stream.supply.fetch(position, ahead=True, named=self.named)
        waited = time.perf_counter() - began
        ledger.wait_seconds += waited
        stream.wait_seconds += waited
        return delivery

    def accept(self, delivery: LoadedBatch) -> None:
        """Count the next batch as delivered."""
        stream, position, ledger = self._stream, self.position, self._opened()
        ledger.enter(delivery)
        if delivery.lost:
            stream.failures.setdefault(position.epoch, {})[position.batch + 1] = ledger.failed
        self.position = position.plus(1, self._batches)
        self._failed = ledger.failed if self.position.batch else 0
        if self.leads:
            start = max(stream.place.start, Position(position.epoch + 1, 0))
            stream.place = Cursor(self.position, self._failed, start)
        if not self.position.batch:
            self._ledger = None
            stream.stats = ledger.close(*stream.supply.take_figures())
            logger.info("%s", stream.stats)

    def _opened(self) -> EpochCounter:
        if self._ledger is None:
            stream, position = self._stream, self.position
            self._ledger = EpochCounter(stream.supply.manifest, position.epoch, self._failed, stream.fault_log)
            stream.failures.pop(position.epoch, None)
            stream.failures.pop(position.epoch - _REMEMBERED_EPOCHS, None)
            if self._failed:
                stream.failures[position.epoch] = {position.batch: self._failed}
        return self._ledger
