"""What Keras is doing, as the stack shows it. This module does not import Keras."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tensorgen.api.loader import Loader


class FitArguments(NamedTuple):
    """What a call of `fit` was given to train and to validate on, and for how many steps."""

    x: Any
    steps_per_epoch: int | None
    validation_data: Any
    validation_steps: int | None


def keras_frames() -> Iterator[FrameType]:
    """The innermost run of this thread's frames that are Keras's, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    in_keras = False
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(("keras.", "tf_keras.")):
            in_keras = True
            yield frame
        elif in_keras:
            return
        frame = frame.f_back


def keras_frame(*names: str) -> FrameType | None:
    """The innermost of `keras_frames` that runs a function with one of these names, if any does."""
    return next((frame for frame in keras_frames() if frame.f_code.co_name in names), None)


def fit_arguments() -> FitArguments:
    """The arguments of the `fit` that is calling. They are all None if none is."""
    frame = keras_frame("fit")
    given = {} if frame is None else frame.f_locals
    validation_data = given.get("validation_data")
    if isinstance(validation_data, tuple | list) and validation_data:
        validation_data = validation_data[0]
    return FitArguments(given.get("x"), given.get("steps_per_epoch"), validation_data, given.get("validation_steps"))


def warn_of_shuffled_validation(loader: Loader, steps: int | None, *, endless: bool = False) -> None:
    """Warn if each validation of so many steps would take other samples from a loader."""
    if not steps or steps < 0 or not loader._settings.shuffle:
        return
    whole_epochs = steps % len(loader) == 0 if endless else steps >= len(loader)
    if not whole_epochs:
        loader._warnings.once(
            f"validation_steps={steps} takes part of an epoch of {len(loader):,} shuffled batches, so each validation "
            "has other samples, and its scores cannot be compared between epochs. Make the validation "
            "data with shuffle=False, or leave validation_steps out."
        )
