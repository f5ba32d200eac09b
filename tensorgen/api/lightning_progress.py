"""Lightning's position in training, which must agree with its loader's. Lightning is not imported.

Lightning restores its own count of batches, and ends the epoch when that reaches the loader's length. After resuming
with other sizes, the count is in batches of the old size: it would cut the epoch short, or the loader would run out
before validation and the schedulers were due. A data loader is not given the count, so it is found on the stack.
"""

from __future__ import annotations

from tensorgen.order.order import Position
from tensorgen.util.callers import frames_in

_FIT_LOOP_MODULES = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"
_FETCHER_MODULES = "lightning.pytorch.loops.fetchers", "pytorch_lightning.loops.fetchers"


def position_in_training() -> Position | None:
    """Lightning's epoch and batch, if it is asking for a batch to train on."""
    fetcher, loop = (next(frames_in(*modules), None) for modules in (_FETCHER_MODULES, _FIT_LOOP_MODULES))
    if fetcher is None or loop is None:
        return None
    fit_loop = loop.f_locals["self"]
    if fetcher.f_locals.get("self") is not fit_loop._data_fetcher:
        return None
    return Position(fit_loop.trainer.current_epoch, fit_loop.epoch_loop.batch_progress.current.completed)


def renumber(saved: Position, resumed: Position, batches: int) -> None:
    """If Lightning is loading a state, count its batches as the loader now does, in epochs of so many `batches`."""
    frame = next(frames_in(*_FIT_LOOP_MODULES), None)
    if frame is None or frame.f_code.co_name != "_load_combined_loader_states":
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
