"""Telling Keras's passes over a data set from its probes. All that leans on how Keras behaves is here.

Keras asks for indices in an order of its own, probes before it starts, calls the epoch hooks extra times, and
with `steps_per_epoch` spreads one pass over several epochs. But it reads `num_batches` as each pass starts.
So that read ends any open pass and, between the hooks, opens a new one. Within a pass, the k-th distinct index
asked for gets the k-th planned batch.

Each `fit`, `evaluate` and `predict` calls through a data adapter of its own, so the rule is applied to each
adapter apart, and the user's own requests disturb no pass. Where no adapter is found on the stack, all calls
count as one caller's.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from tensorgen.order.order import Position
from tensorgen.pipeline.epochs import Cursor, EpochIterator, EpochTracker

# A pass that is broken off after no more batches than this was a probe.
_PROBE_BATCHES = 2


def _keras_frames() -> Iterator[FrameType]:
    """The innermost run of this thread's frames that are Keras's, innermost first."""
    frame, found = inspect.currentframe(), False
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("keras."):
            found = True
            yield frame
        elif found:
            return


def _keras_frame(*names: str) -> FrameType | None:
    return next((frame for frame in _keras_frames() if frame.f_code.co_name in names), None)


def is_signature_probe() -> bool:
    """Whether TensorFlow's back end is asking, to learn the shapes and types of all batches."""
    return _keras_frame("get_tf_dataset") is not None


def is_end_of_step() -> bool:
    return _keras_frame("on_train_batch_end", "_on_train_batch_end") is not None


@dataclass
class _KerasPass:
    endless: bool
    start: Position
    before: Cursor
    iterator: EpochIterator
    given: int = 0
    #: Which of the pass's batches each index got.
    turns: dict[int, int] = field(default_factory=dict)
    #: Whether Keras has come to the end of one of its epochs in it, which a probe never does.
    used: bool = False


@dataclass
class _Caller:
    between_hooks: bool = False
    building: bool = False
    steps_left_over: bool = False
    #: None, or whether the pass that the next request will begin is endless.
    opened: bool | None = None
    current: _KerasPass | None = None


class KerasPassTracker:
    def __init__(self, tracker: EpochTracker) -> None:
        #: Whether Keras last asked the endless view, and not the generator itself, for its length.
        self.endless = False
        #: While a callback follows `fit`: the batch after the last finished step, and after the one under way.
        self.trained: tuple[Position, Position] | None = None
        self._tracker = tracker
        self._lock = threading.RLock()  # On TensorFlow, requests come from another thread.
        self._adapters: weakref.WeakKeyDictionary[object, _Caller] = weakref.WeakKeyDictionary()
        self._unknown = _Caller()
        #: Who moved the stream last, unless the user did.
        self._last: _Caller | None = None

    @property
    def under_way(self) -> bool:
        """Whether Keras may hold batches that it has not trained on."""
        last = self._last
        if last is None or last.current is None:
            return False
        return last.between_hooks or last.steps_left_over or not self._is_finished(last.current)

    def epoch_begins(self) -> None:
        caller = self._caller()
        caller.between_hooks, self.trained = True, None
        # With one or two batches, the probe that builds a model would look like a whole pass.
        caller.building = _keras_frame("_symbolic_build", "_maybe_symbolic_build") is not None

    def epoch_ends(self) -> None:
        caller, frame = self._caller(), _keras_frame("_enumerate_iterator")
        caller.between_hooks = caller.building = False
        if frame and caller.current:
            caller.current.used = True
        # TensorFlow may have fetched a whole pass while `steps_per_epoch` has let only some of it be used.
        caller.steps_left_over = bool(frame and getattr(frame.f_locals.get("self"), "_steps_seen", 0))

    def length_read(self, *, endless: bool) -> None:
        with self._lock:
            caller, self.endless = self._caller(), endless
            ended, caller.current = caller.current, None
            caller.opened = endless if caller.between_hooks and not caller.building else None
            if ended is None or ended.used or self._is_finished(ended) or ended.given > _PROBE_BATCHES:
                return
            if self._last is caller and ended.iterator.leads:
                self._tracker.cursor = ended.before

    def give(self, index: int, *, endless: bool) -> Any | None:
        """The batch for an index, or None if the caller is in no pass."""
        caller, tracker = self._caller(), self._tracker
        if caller.current is None and caller.opened is None:
            return None
        with self._lock:
            if caller.opened == endless:
                before = tracker.cursor
                caller.opened, caller.current = None, _KerasPass(endless, before.start, before, tracker.begin())
            current = caller.current
            if current is None or current.endless != endless or self._is_finished(current):
                return None
            turn = index if endless else current.turns.get(index, current.given)
            if turn != current.given:
                return tracker.peek(current.start.plus(turn, len(tracker))).batch
            batch = current.iterator.next().batch
            current.given += 1
            if not endless:
                current.turns[index] = turn
            if current.iterator.leads:
                self._last = caller
                if self._is_finished(current):  # If it began in the middle of an epoch, so does the next.
                    tracker.cursor = tracker.cursor._replace(start=current.iterator.position)
            return batch

    def step_aside(self) -> None:
        """The stream's own position is the true one, until Keras asks again."""
        self.trained = self._last = None

    def _caller(self) -> _Caller:
        frame = next(_keras_frames(), None)
        if frame is None or ".data_adapters." not in frame.f_globals["__name__"]:
            return self._unknown
        adapter = frame.f_locals.get("self")
        if adapter is None:  # In a comprehension, which only the probe for shapes is.
            return _Caller()
        return self._adapters.get(adapter) or self._adapters.setdefault(adapter, _Caller())

    def _is_finished(self, current: _KerasPass) -> bool:
        return not current.endless and current.given == len(self._tracker)
