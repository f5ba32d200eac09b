"""Finding out whether a user's function gives the same result twice, given the same sample and the same seeds."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from tensorgen.util.sizes import MiB
from tensorgen.util.tree import keyed_leaves

_MOST_COPIED_BYTES = 1 * MiB

#: Seeds every generator for one sample, and gives the function's `rng`.
Reseed = Callable[[], np.random.Generator]


class RepeatabilityCheck:
    """A worker's check of the functions that change samples. It calls each a second time, once, in a first batch."""

    def __init__(self, *, isolated: bool) -> None:
        #: Whether the batch that is being made is the first of its epoch.
        self.is_due = False
        self._isolated = isolated
        self._checked: set[str] = set()
        self._failed: list[str] = []

    def wants(self, name: str) -> bool:
        return self.is_due and name not in self._checked

    def call_twice(
        self, name: str, function: Callable[..., Any], value: Any, rng: np.random.Generator, reseed: Reseed
    ) -> Any:
        """Give the result of `function(value, rng)`, and note its `name` if a call after `reseed` gives another."""
        second_value = copy.deepcopy(value)
        result = function(value, rng)
        self._checked.add(name)
        try:
            result = copy.deepcopy(result)  # The second call may fill the same array.
            rng = reseed()
            second_function = function if self._isolated else _copy_of(function)
            if _contents(second_function(second_value, rng)) != _contents(result):
                self._failed.append(name)
        except Exception:
            pass  # That proves nothing, and a fault of the function's own will show on some first call.
        return result

    def take_failed(self) -> tuple[str, ...]:
        """The names of the functions that have proved unrepeatable since the last call."""
        failed, self._failed = tuple(self._failed), []
        return failed


def _copy_of(function: Callable[..., Any]) -> Any:
    """A function as a worker would get it, so that what the original's closure and objects collect stays as it is."""
    large_arrays: list[pickle.PickleBuffer] = []

    def is_copied(array: pickle.PickleBuffer) -> bool:
        if array.raw().nbytes > _MOST_COPIED_BYTES:
            large_arrays.append(array)
        return array.raw().nbytes <= _MOST_COPIED_BYTES

    return pickle.loads(cloudpickle.dumps(function, 5, buffer_callback=is_copied), buffers=large_arrays)


def _contents(result: Any) -> list[Any]:
    arrays = [(key, np.asarray(leaf)) for key, leaf in keyed_leaves(result)]
    return [
        (key, array.shape, str(array.tolist()) if array.dtype.kind in "OV" else array.tobytes())
        for key, array in arrays
    ]
