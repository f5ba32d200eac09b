"""The callback that tells a generator how far `fit` has really come."""

from __future__ import annotations

import math
from typing import Any

from tensorgen.frameworks.keras.base import Callback
from tensorgen.frameworks.keras.passes import KerasPassTracker
from tensorgen.order.order import Position
from tensorgen.pipeline.epochs import Cursor, EpochTracker

Logs = dict[str, Any] | None


class PositionCallback(Callback):  # type: ignore[misc]
    """The Keras callback that keeps a generator's position in step with `fit`, from `TensorGenerator.callback`.

    Keras fetches batches ahead of its steps, so only a callback can know how many have been trained on.
    """

    def __init__(self, tracker: EpochTracker, passes: KerasPassTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self._passes = passes
        self._before_first_epoch = True
        self._endless = False
        self._steps_per_execution = 1
        self._wait_seconds_before_epoch = 0.0
        self._pass_start = Position(0, 0)
        # Batches of the pass that have been trained on: before this epoch of Keras's, so far, and after this step.
        self._trained_before_epoch = 0
        self._trained = 0
        self._trained_after_step = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> PositionCallback:
        """A new callback for the same generator. KerasTuner copies the callbacks for each trial, but not the data."""
        return type(self)(self._tracker, self._passes)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._before_first_epoch = True
        self._endless = self._passes.endless
        self._steps_per_execution = self.model.steps_per_execution

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        tracker = self._tracker
        # Only here is the first epoch known, since BackupAndRestore sets it in its own on_train_begin.
        if self._before_first_epoch and epoch and not tracker.cursor.set_by_user:
            tracker.move_to(Position(0, 0).plus(self._batches_before(epoch), len(tracker)))
        if self._before_first_epoch or (not self._endless and self._trained >= len(tracker)):
            self._pass_start = tracker.cursor.start
            self._trained = 0
        self._before_first_epoch = False
        self._wait_seconds_before_epoch = tracker.wait_seconds
        self._trained_before_epoch = self._trained
        self._trained_after_step = self._trained
        self._publish_positions()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._trained_after_step = self._trained_before_epoch + batch + self._steps_per_execution
        if not self._endless:
            self._trained_after_step = min(self._trained_after_step, len(self._tracker))
        self._publish_positions()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._trained = self._trained_after_step
        self._publish_positions()

    def on_test_end(self, logs: Logs = None) -> None:
        if not self._before_first_epoch:  # Validation may have been a pass over the same generator.
            self._publish_positions()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["data_wait_seconds"] = self._tracker.wait_seconds - self._wait_seconds_before_epoch

    def on_train_end(self, logs: Logs = None) -> None:
        tracker = self._tracker
        if not self._before_first_epoch and not tracker.cursor.set_by_user:
            position = self._pass_start.plus(self._trained, len(tracker))
            start = Position(position.epoch + 1, 0) if position.batch else position
            tracker.set_cursor(Cursor(position, tracker.failed_before(position), start))
        self._passes.defer_to_cursor()
        self._before_first_epoch = True

    def _publish_positions(self) -> None:
        """Tell the pass tracker how far training has come, for `state_dict`."""
        length = len(self._tracker)
        after_last_step = self._pass_start.plus(self._trained, length)
        after_current_step = self._pass_start.plus(self._trained_after_step, length)
        self._passes.trained = after_last_step, after_current_step

    def _batches_before(self, epoch: int) -> int:
        """How many batches a run that began at epoch 0 has used when it reaches this one."""
        length = len(self._tracker)
        steps_per_epoch: int = self.params.get("steps") or length
        # Keras runs whole executions, so it rounds the steps up.
        steps = math.ceil(steps_per_epoch / self._steps_per_execution) * self._steps_per_execution
        if self._endless:
            return epoch * steps
        # Keras ends an epoch early where the pass runs out, and begins a new pass with the next.
        epochs_a_pass = math.ceil(length / steps)
        passes, epochs = divmod(epoch, epochs_a_pass)
        return passes * length + epochs * steps
