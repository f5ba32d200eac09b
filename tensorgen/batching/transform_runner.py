"""Running transforms, and checking what the user's functions return."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorgen.batching.repeatability import RepeatabilityCheck
from tensorgen.batching.seeded_call import call_seeded
from tensorgen.batching.seeding import SampleSeeds
from tensorgen.batching.user_code import FunctionFailed, call
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.settings import Transform
from tensorgen.util.arrays import Array
from tensorgen.util.counters import TRANSFORM, ReadCounters
from tensorgen.util.string_arrays import as_text

_SEQUENCES = tuple, list


class TransformRunner:
    """A worker's caller of `transform`, `collate_fn` and `batch_transform`, which seeds them and checks the results.

    `Collator` makes one for each batch. With `detect_draws`, it notes whether a transform draws from its generator, so
    that the user can be warned of randomly changed samples in evaluation.
    """

    def __init__(self, counters: ReadCounters, repeatability: RepeatabilityCheck, *, detect_draws: bool) -> None:
        self._counters = counters
        self._repeatability = repeatability
        #: Whether a transform has been seen to draw from its generator.
        self.drew = False
        self._detect_draws = detect_draws

    def run(self, name: str, function: Transform, value: Any, seeds: SampleSeeds, row: int) -> tuple[Any, ...]:
        """Call a transform with one row's seed, and return its one to three results as it gave them."""
        result = self.call(name, function, value, seeds, row)
        if not isinstance(result, _SEQUENCES) or not 1 <= len(result) <= 3:
            returned = f"{len(result)} values" if isinstance(result, _SEQUENCES) else type(result).__name__
            raise FunctionFailed(
                Cause(FaultKind.USER_CODE, f"{name} must return a tuple (x,), (x, y) or (x, y, w), not {returned}")
            )
        return tuple(result)

    def call(self, name: str, function: Transform, value: Any, seeds: SampleSeeds, row: int) -> Any:
        """Call a function `(value, rng)` with one row's seed, and return whatever it does."""
        phase = self._counters.enter_phase(TRANSFORM)
        result, drew = call_seeded(
            name, partial(call, name, function), value, seeds, row, self._repeatability, detect_draws=self._detect_draws
        )
        self._counters.enter_phase(phase)
        self.drew |= drew
        return result


def as_array(name: str, value: Any) -> Array:
    """Copy what the function `name` returned into an array of numbers or text, or raise `FunctionFailed`."""
    try:
        # A copy, since the function may fill the same array again for the next sample.
        array: Array = np.asarray(value).copy()
    except Exception as error:
        raise FunctionFailed(
            Cause(FaultKind.USER_CODE, f"{name} returned a {type(value).__name__} that is not an array: {error}")
        ) from None
    if array.dtype.hasobject:
        try:
            return as_text(array)
        except ReadError:
            raise FunctionFailed(
                Cause(
                    FaultKind.USER_CODE, f"{name} must return arrays and numbers, not {type(value).__name__} of objects"
                )
            ) from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def as_arrays(name: str, value: Any) -> Any:
    """Apply `as_array` to each leaf of a nested result."""
    if isinstance(value, Mapping):
        return {key: as_arrays(name, item) for key, item in value.items()}
    if isinstance(value, _SEQUENCES) and not (isinstance(value, list) and _is_numbers(value)):
        return tuple(as_arrays(name, item) for item in value)
    return as_array(name, value)


def _is_numbers(value: Any) -> bool:
    """Whether a list spells out an array, as `[0.0, 1.0]` does, and is not a list of fields."""
    return all(type(item) in (bool, int, float) or (isinstance(item, list) and _is_numbers(item)) for item in value)
