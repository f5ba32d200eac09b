"""A loader's place in its endless run of epochs."""

from __future__ import annotations

import logging
import time
from typing import NamedTuple

from tensorgen.batches.feed import Delivery
from tensorgen.batches.runtime import Runtime
from tensorgen.batches.stats import FaultLog, Ledger, Stats
from tensorgen.order.order import Position

logger = logging.getLogger("tensorgen")

# From this many requests for consecutive batches on, the next ones are made ahead.
_RUN_TO_READ_AHEAD = 3
# Keras may fetch this far ahead of its step, where epochs are tiny.
_REMEMBERED_EPOCHS = 256


class Place(NamedTuple):
    #: The batch after the last one delivered, and how many samples of its epoch have failed so far.
    position: Position
    failed: int
    #: Where the next iteration begins.
    start: Position
    #: Whether the user has put it here, and nothing has been delivered since.
    chosen: bool = False


class Stream:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.place = Place(Position(0, 0), 0, Position(0, 0))
        self.stats = Stats()
        #: All the time that has been spent waiting for batches.
        self.wait_seconds = 0.0
        self.fault_log = FaultLog()
        #: How often the position has been set from outside. An iteration from before then no longer moves it.
        self.moves = 0
        #: For recent epochs in which samples failed: how many had, before each batch at which that changed.
        self.failures: dict[int, dict[int, int]] = {}
        self._run: tuple[Position | None, int] = None, 0

    def __len__(self) -> int:
        return len(self.runtime.plan.order)

    def move_to(self, position: Position, failed: int = 0) -> None:
        self.put(Place(position, failed, position, chosen=True))

    def put(self, place: Place) -> None:
        self.place = place
        self.moves += 1

    def failed_before(self, position: Position) -> int:
        """How many samples of an epoch had failed before a batch that has recently been delivered."""
        counts = self.failures.get(position.epoch, {})
        return max((count for batch, count in list(counts.items()) if batch <= position.batch), default=0)

    def begin(self) -> Reading:
        """Start an iteration, after which the next one begins with the next epoch."""
        place = self.place
        failed = place.failed if place.start == place.position else 0
        self.place = Place(place.start, failed, Position(place.start.epoch + 1, 0))
        return Reading(self, place.start, failed)

    def peek(self, position: Position) -> Delivery:
        expected, run = self._run
        run = run + 1 if position == expected else 1
        self._run = position.plus(1, len(self)), run
        between_epochs = self.place.position == self.place.start
        ahead = run >= _RUN_TO_READ_AHEAD and between_epochs
        return self.runtime.fetch(self.runtime.plan.order, position, ahead=ahead)


class Reading:
    """Consecutive batches from some position on, counted in the statistics of their epochs."""

    def __init__(self, stream: Stream, position: Position, failed: int) -> None:
        self.position = position
        self._stream = stream
        self._batches = len(stream)
        self._failed = failed
        self._ledger: Ledger | None = None
        self._moves = stream.moves

    @property
    def leads(self) -> bool:
        """Whether the stream's position follows this iteration."""
        return self._moves == self._stream.moves

    def next(self) -> Delivery:
        stream, position = self._stream, self.position
        ledger = self._ledger
        if ledger is None:
            plan = stream.runtime.plan
            size = len(plan.order.share)
            ledger = self._ledger = Ledger(plan.recipe, size, position.epoch, self._failed, stream.fault_log)
            stream.failures.pop(position.epoch, None)
            stream.failures.pop(position.epoch - _REMEMBERED_EPOCHS, None)
            if self._failed:
                stream.failures[position.epoch] = {position.batch: self._failed}
        began = time.perf_counter()
        delivery = stream.runtime.fetch(stream.runtime.plan.order, position, ahead=True)
        waited = time.perf_counter() - began
        ledger.wait_seconds += waited
        stream.wait_seconds += waited
        ledger.enter(delivery)
        if delivery.made.failures:
            stream.failures.setdefault(position.epoch, {})[position.batch + 1] = ledger.failed
        self.position = position.plus(1, self._batches)
        self._failed = ledger.failed if self.position.batch else 0
        if self.leads:
            start = max(stream.place.start, Position(position.epoch + 1, 0))
            stream.place = Place(self.position, self._failed, start)
        if not self.position.batch:
            self._ledger = None
            stream.stats = ledger.close(*stream.runtime.take_figures())
            logger.info("%s", stream.stats)
        return delivery
