"""Telling Keras's passes over a data set from its probes.

Keras asks for indices in an order of its own, probes before it starts, calls the epoch hooks extra times, and
with `steps_per_epoch` spreads one pass over several epochs. But it reads `num_batches` as each pass starts.
So that read ends any open pass and, between the hooks, opens a new one. Within a pass, the k-th distinct index
asked for gets the k-th planned batch.

Each `fit`, `evaluate` and `predict` calls through a data adapter of its own, so the rule is applied to each
adapter apart, and the user's own requests disturb no pass. Where no adapter is found on the stack, all calls
count as one caller's. `versions.py` lists the names that are looked for, and warns where Keras lacks them.
"""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from tensorgen.frameworks.keras.calls import keras_frame, keras_frames
from tensorgen.order.order import Position
from tensorgen.pipeline.epochs import Cursor, EpochIterator, EpochTracker

# A pass that is broken off after no more batches than this was a probe.
_PROBE_BATCHES = 2


def is_signature_probe() -> bool:
    """Whether TensorFlow's back end is asking, to learn the shapes and types of all batches."""
    return keras_frame("get_tf_dataset") is not None


def is_end_of_step() -> bool:
    """Whether Keras is calling the callbacks for the end of a training step."""
    return keras_frame("on_train_batch_end", "_on_train_batch_end") is not None


@dataclass
class _KerasPass:
    """One pass of Keras over a generator: an epoch's worth of batches, or no end of them for `repeat()`."""

    endless: bool
    start: Position
    #: The loader's cursor before the pass, which is put back if the pass proves to be a probe.
    cursor_before: Cursor
    iterator: EpochIterator
    batches_given: int = 0
    #: Which of the pass's batches each index got.
    number_of_index: dict[int, int] = field(default_factory=dict)
    #: Whether Keras has come to the end of one of its epochs in it, which a probe never does.
    reached_epoch_end: bool = False


@dataclass
class _Caller:
    """The state of one of Keras's data adapters, and so of one call of `fit`, `evaluate` or `predict`."""

    #: Whether it has called `on_epoch_begin`, and not yet `on_epoch_end`.
    between_hooks: bool = False
    #: Whether it is reading batches only to build the model.
    building_model: bool = False
    #: Whether its last epoch ended in the middle of a pass, because of `steps_per_epoch`.
    steps_left_over: bool = False
    #: If its next request will begin a pass, whether that pass is endless. Otherwise None.
    opened_endless: bool | None = None
    current_pass: _KerasPass | None = None


class KerasPassTracker:
    """The part of a `TensorGenerator` that turns Keras's requests by index into the loader's planned batches.

    The generator forwards Keras's calls to it, and it applies the rule in this module's docstring.
    """

    def __init__(self, tracker: EpochTracker) -> None:
        #: Whether Keras last asked the endless view, and not the generator itself, for its length.
        self.endless = False
        #: While a callback follows `fit`: the batch after the last finished step, and after the step under way.
        self.trained: tuple[Position, Position] | None = None
        self._tracker = tracker
        self._lock = threading.RLock()  # On TensorFlow, requests come from another thread.
        self._caller_of_adapter: weakref.WeakKeyDictionary[object, _Caller] = weakref.WeakKeyDictionary()
        self._unknown_caller = _Caller()
        #: Who moved the loader's cursor last, unless the user did.
        self._last_caller: _Caller | None = None

    @property
    def under_way(self) -> bool:
        """Whether Keras may hold batches that it has not trained on."""
        last_caller = self._last_caller
        if last_caller is None or last_caller.current_pass is None:
            return False
        return (
            last_caller.between_hooks or last_caller.steps_left_over or not self._is_finished(last_caller.current_pass)
        )

    def epoch_begins(self) -> None:
        caller = self._caller()
        caller.between_hooks = True
        self.trained = None
        # With one or two batches, the probe that builds a model would look like a whole pass.
        caller.building_model = keras_frame("_symbolic_build", "_maybe_symbolic_build") is not None

    def epoch_ends(self) -> None:
        caller = self._caller()
        frame = keras_frame("_enumerate_iterator")
        caller.between_hooks = caller.building_model = False
        if frame and caller.current_pass:
            caller.current_pass.reached_epoch_end = True
        # TensorFlow may have fetched a whole pass while `steps_per_epoch` has let only some of it be used.
        caller.steps_left_over = bool(frame and getattr(frame.f_locals.get("self"), "_steps_seen", 0))

    def on_length_read(self, *, endless: bool) -> None:
        """End the caller's pass, undoing it if it was a probe. Between the epoch hooks, open a new one."""
        with self._lock:
            caller = self._caller()
            self.endless = endless
            ended_pass, caller.current_pass = caller.current_pass, None
            caller.opened_endless = endless if caller.between_hooks and not caller.building_model else None
            if ended_pass is None or not self._was_probe(ended_pass):
                return
            if self._last_caller is caller and ended_pass.iterator.moves_cursor:
                self._tracker.cursor = ended_pass.cursor_before

    def batch_in_pass(self, index: int, *, endless: bool) -> Any | None:
        """The batch for an index, or None if the caller is in no pass."""
        caller = self._caller()
        tracker = self._tracker
        if caller.current_pass is None and caller.opened_endless is None:
            return None
        with self._lock:
            if caller.opened_endless == endless:
                cursor_before = tracker.cursor
                caller.current_pass = _KerasPass(endless, cursor_before.start, cursor_before, tracker.begin())
                caller.opened_endless = None
            current_pass = caller.current_pass
            if current_pass is None or current_pass.endless != endless or self._is_finished(current_pass):
                return None
            number = index if endless else current_pass.number_of_index.get(index, current_pass.batches_given)
            if number != current_pass.batches_given:  # Out of turn, so it does not move the cursor.
                return tracker.peek(current_pass.start.plus(number, len(tracker))).batch
            batch = current_pass.iterator.next().batch
            current_pass.batches_given += 1
            if not endless:
                current_pass.number_of_index[index] = number
            if current_pass.iterator.moves_cursor:
                self._last_caller = caller
                if self._is_finished(current_pass):  # If it began in the middle of an epoch, so does the next.
                    tracker.cursor = tracker.cursor._replace(start=current_pass.iterator.position)
            return batch

    def defer_to_cursor(self) -> None:
        """Take the loader's own cursor as the true position, until Keras asks again."""
        self.trained = self._last_caller = None

    def _caller(self) -> _Caller:
        """The state of the data adapter that is calling, found on the stack."""
        frame = next(keras_frames(), None)
        if frame is None or ".data_adapters." not in frame.f_globals["__name__"]:
            return self._unknown_caller
        adapter = frame.f_locals.get("self")
        if adapter is None:  # In a comprehension, which only the probe for shapes is.
            return _Caller()
        return self._caller_of_adapter.get(adapter) or self._caller_of_adapter.setdefault(adapter, _Caller())

    def _was_probe(self, ended_pass: _KerasPass) -> bool:
        broken_off = not ended_pass.reached_epoch_end and not self._is_finished(ended_pass)
        return broken_off and ended_pass.batches_given <= _PROBE_BATCHES

    def _is_finished(self, keras_pass: _KerasPass) -> bool:
        return not keras_pass.endless and keras_pass.batches_given == len(self._tracker)
