"""Calling the user's functions repeatably, and checking what they return."""

from __future__ import annotations

import contextlib
import random
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tensorgen.batches.packing import Array
from tensorgen.settings import Transform


class FunctionFailed(Exception):
    """A user's function raised, or returned something that is no sample or batch."""


@contextlib.contextmanager
def global_generators_restored() -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


class Caller:
    """Calls functions with all their randomness set by a key. If `watching`, it notes whether they use it."""

    def __init__(self, *, watching: bool) -> None:
        self.drew = False
        self._watching = watching

    def call(self, name: str, function: Transform, value: Any, key: np.random.SeedSequence) -> tuple[Any, ...]:
        """The function's result, as a tuple of one to three structures of arrays that are ours alone."""
        seeds = key.generate_state(16)  # The generator takes the first eight.
        np.random.seed(seeds[8:12])
        random.seed(int.from_bytes(seeds[12:].tobytes(), "little"))
        rng = np.random.Generator(np.random.PCG64(key))
        before = rng.bit_generator.state if self._watching else None
        try:
            result = function(value, rng)
        except Exception as error:
            frames = error.__traceback__.tb_next if error.__traceback__ else None
            trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
            raise FunctionFailed(f"{name} raised {type(error).__name__}: {error}\n{trace}") from None
        self.drew |= self._watching and rng.bit_generator.state != before
        if not isinstance(result, tuple | list) or not 1 <= len(result) <= 3:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
            raise FunctionFailed(f"{name} must return a tuple (x,), (x, y) or (x, y, w), not {found}")
        return tuple(_as_arrays(name, part) for part in result)


def _as_arrays(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_arrays(name, member) for key, member in value.items()}
    if isinstance(value, tuple | list) and not (isinstance(value, list) and _is_numbers(value)):
        return tuple(_as_arrays(name, member) for member in value)
    try:
        # A copy, since the function may fill the same array again for the next sample.
        array: Array = np.asarray(value).copy()
    except Exception as error:
        raise FunctionFailed(f"{name} returned a {type(value).__name__} that is no array: {error}") from None
    if array.dtype.hasobject:
        raise FunctionFailed(f"{name} must return arrays and numbers, not {type(value).__name__} of objects")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _is_numbers(value: Any) -> bool:
    """Whether a list spells out an array, as `[0.0, 1.0]` does, and is not a list of fields."""
    return all(type(item) in (bool, int, float) or (isinstance(item, list) and _is_numbers(item)) for item in value)
