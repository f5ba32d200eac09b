"""Telling Keras's passes over a data set from its probes. All that leans on how Keras behaves is here.

Keras asks for indices in an order of its own, probes before it starts, calls the epoch hooks extra times, and
with `steps_per_epoch` spreads one pass over several epochs. But it reads `num_batches` as each pass starts.
So that read ends any open pass and, between the hooks, opens a new one. Within a pass, the k-th distinct index
asked for gets the k-th planned batch.
"""

from __future__ import annotations

import inspect
import threading
from types import FrameType
from typing import Any

from tensorgen.batches.stream import Place, Reading, Stream
from tensorgen.order.order import Position

# A pass that ends unfinished after no more batches than this was a probe.
_PROBE_BATCHES = 2
_DEEPEST_CALLER = 12


def keras_caller(*names: str) -> FrameType | None:
    """The frame of a Keras function with one of these names, if this thread is just inside one."""
    frame = inspect.currentframe()
    for _ in range(_DEEPEST_CALLER):
        frame = frame and frame.f_back
        if frame and frame.f_code.co_name in names and frame.f_globals["__name__"].startswith("keras"):
            return frame
    return None


class _Pass:
    def __init__(self, *, endless: bool) -> None:
        self.endless = endless
        self.opener = threading.get_ident()
        self.reading: Reading | None = None
        self.before: Place | None = None
        self.start = Position(0, 0)
        self.given = 0
        #: Which of the pass's batches each index got.
        self.turns: dict[int, int] = {}


class Passes:
    def __init__(self, stream: Stream) -> None:
        #: Whether Keras last asked the endless view, and not the generator itself, for its length.
        self.endless = False
        #: The batch after the last one trained on, while a callback follows `fit`.
        self.trained: Position | None = None
        self._stream = stream
        self._lock = threading.RLock()  # On TensorFlow, requests come from another thread.
        self._pass: _Pass | None = None
        self._between_hooks = False
        self._building = False
        self._steps_left_over = False
        self._keras_was_last = False

    @property
    def under_way(self) -> bool:
        """Whether Keras may hold batches that it has not trained on."""
        current = self._pass
        if current is None or not current.given or not self._keras_was_last:
            return False
        return self._between_hooks or self._steps_left_over or not self._is_finished(current)

    def epoch_begins(self) -> None:
        self._between_hooks, self.trained = True, None
        # With one or two batches, the probe that builds a model would look like a whole pass.
        self._building = keras_caller("_symbolic_build", "_maybe_symbolic_build") is not None

    def epoch_ends(self) -> None:
        self._between_hooks = self._building = False
        # As an epoch ends, PyTorch and JAX read the length for a pass that they will open again when it starts.
        current = self._pass
        if current and not current.given and not current.endless and current.opener == threading.get_ident():
            self.end()
        # TensorFlow may have fetched a whole pass while `steps_per_epoch` has let only some of it be used.
        frame = keras_caller("_enumerate_iterator")
        self._steps_left_over = bool(frame and getattr(frame.f_locals.get("self"), "_steps_seen", 0))

    def length_read(self, *, endless: bool) -> None:
        with self._lock:
            self.end()
            self.endless = endless
            if self._between_hooks and not self._building:
                self._pass = _Pass(endless=endless)

    def end(self) -> None:
        with self._lock:
            current, self._pass = self._pass, None
            if current is None or current.before is None or self._stream.place.chosen:
                return
            if current.given <= _PROBE_BATCHES and not self._is_finished(current) and self._keras_was_last:
                self._stream.place = current.before

    def abandon(self) -> None:
        """`fit` is over, though it may have ended without its last hook."""
        with self._lock:
            self._pass, self._between_hooks, self.trained = None, False, None

    def step_aside(self) -> None:
        """The user iterates, so the stream's own position is the true one until Keras asks again."""
        self.trained, self._keras_was_last = None, False

    def give(self, index: int, *, endless: bool) -> Any | None:
        """The batch for an index, or None if no pass is under way."""
        with self._lock:
            current, stream = self._pass, self._stream
            if current is None or current.endless != endless or self._is_finished(current):
                return None
            if current.reading is None:
                current.before, current.start = stream.place, stream.place.start
                current.reading, self._keras_was_last = stream.begin(), True
            turn = index if endless else current.turns.get(index, current.given)
            if turn != current.given:
                return stream.peek(current.start.plus(turn, len(stream))).batch
            batch = current.reading.next().batch
            current.given += 1
            self._keras_was_last = True
            if not endless:
                current.turns[index] = turn
            if self._is_finished(current) and not stream.place.chosen:
                # A pass that began in the middle of an epoch ends in the middle of the next.
                stream.place = stream.place._replace(start=current.reading.position)
            return batch

    def _is_finished(self, current: _Pass) -> bool:
        return not current.endless and current.given == len(self._stream)
