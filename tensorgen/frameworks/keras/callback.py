"""The callback that tells a generator how far `fit` has really come."""

from __future__ import annotations

from typing import Any

from tensorgen.frameworks.keras.base import Callback
from tensorgen.frameworks.keras.passes import KerasPassTracker
from tensorgen.order.order import Position
from tensorgen.pipeline.epochs import Cursor, EpochTracker

Logs = dict[str, Any] | None


class PositionCallback(Callback):  # type: ignore[misc]
    """What `TensorGenerator.callback` returns."""

    def __init__(self, tracker: EpochTracker, passes: KerasPassTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self._passes = passes
        self._starting = True
        self._endless = False
        self._stride = 1
        self._waited = 0.0
        self._pass_start = Position(0, 0)
        # Batches of the pass that have been trained on: before this epoch of Keras's, so far, and after this step.
        self._before = self._trained = self._stepping = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._starting = True
        self._endless = self._passes.endless
        self._stride = self.model.steps_per_execution

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        tracker = self._tracker
        # Only here is the first epoch known, since BackupAndRestore sets it in its own on_train_begin.
        if self._starting and epoch and not tracker.cursor.chosen:
            tracker.move_to(Position(0, 0).plus(self._batches_before(epoch), len(tracker)))
        if self._starting or (not self._endless and self._trained >= len(tracker)):
            self._pass_start, self._trained = tracker.cursor.start, 0
        self._starting, self._before, self._waited = False, self._trained, tracker.wait_seconds
        self._stepping = self._trained
        self._publish()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._stepping = self._before + batch + self._stride
        if not self._endless:
            self._stepping = min(self._stepping, len(self._tracker))
        self._publish()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._trained = self._stepping
        self._publish()

    def on_test_end(self, logs: Logs = None) -> None:
        if not self._starting:  # Validation may have been a pass over the same generator.
            self._publish()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["data_wait_seconds"] = self._tracker.wait_seconds - self._waited

    def on_train_end(self, logs: Logs = None) -> None:
        tracker = self._tracker
        if not self._starting and not tracker.cursor.chosen:
            position = self._pass_start.plus(self._trained, len(tracker))
            start = Position(position.epoch + 1, 0) if position.batch else position
            tracker.set_cursor(Cursor(position, tracker.failed_before(position), start))
        self._passes.step_aside()
        self._starting = True

    def _publish(self) -> None:
        start, length = self._pass_start, len(self._tracker)
        self._passes.trained = start.plus(self._trained, length), start.plus(self._stepping, length)

    def _batches_before(self, epoch: int) -> int:
        """How many batches a run that began at epoch 0 has used when it reaches this one."""
        length = len(self._tracker)
        steps: int = -(-(self.params.get("steps") or length) // self._stride) * self._stride
        if self._endless:
            return epoch * steps
        # Keras ends an epoch early where the pass runs out, and begins a new pass with the next.
        passes, epochs = divmod(epoch, -(-length // steps))
        return passes * length + epochs * steps
