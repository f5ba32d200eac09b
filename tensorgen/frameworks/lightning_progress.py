"""Keeping Lightning's count of an epoch's batches in step with a loader that resumes with other sizes.

Lightning restores its own count, and ends the epoch when that reaches the loader's length. The count is in batches of
the old size. With fewer batches to an epoch it would cut the epoch short, and with more the loader would run out before
validation and the schedulers were due. A data loader is not given the count, so it is found on the stack.
"""

from __future__ import annotations

from tensorgen.frameworks.callers import frames_in
from tensorgen.order.order import Position

_FIT_LOOP_MODULES = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"


def renumber(saved: Position, resumed: Position, batches: int) -> None:
    """If Lightning is loading a state, count its batches as the loader now does, in epochs of so many `batches`."""
    frame = next(frames_in(*_FIT_LOOP_MODULES), None)
    if frame is None:
        return
    fit_loop = frame.f_locals["self"]
    if max(fit_loop._combined_loader.limits) != batches:  # `limit_train_batches` or another loader ends the epoch.
        return
    progress = fit_loop.epoch_loop.batch_progress
    if resumed.epoch > saved.epoch:  # What was left is too little for a batch.
        progress.is_last_batch = True
    # The four counts differ by how far the step had come, which tells Lightning where to go on.
    shift = (batches if progress.is_last_batch else resumed.batch) - progress.current.processed
    for count in "ready", "started", "processed", "completed":
        setattr(progress.current, count, getattr(progress.current, count) + shift)
