"""Calling a user's `collate_fn`, and checking what it returns."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorgen.batching.seeding import SampleSeeds
from tensorgen.batching.transform_runner import TransformRunner, as_array
from tensorgen.batching.user_code import FunctionFailed
from tensorgen.faults import Cause, FaultKind
from tensorgen.settings import CollateFn
from tensorgen.util.tree import LeafPath, leaf_path_text, mapped

_NAME = "collate_fn"
_SCALARS = numbers.Number, np.generic, str, bytes
_CURE = (
    "A batch crosses between processes as arrays, so return arrays, numbers and text, in any tuples, lists and dicts. "
    "Make your own object from those in the training loop"
)


class CollateRunner:
    """A worker's caller of `collate_fn` for one batch, whose `seeds` every call gets."""

    def __init__(self, function: CollateFn, runner: TransformRunner, seeds: SampleSeeds) -> None:
        self._function = function
        self._runner = runner
        self._seeds = seeds

    def run(self, samples: Sequence[Any]) -> Any:
        """The batch of these samples, as nested arrays. Raises `FunctionFailed`."""
        # The function may change its samples in place, and they are needed again if it fails.
        copies = [mapped(lambda leaf: leaf.copy()[()], sample) for sample in samples]
        batch = self._runner.call(_NAME, partial(_without_rng, self._function), copies, self._seeds, 0)
        return as_batch(_NAME, batch)

    def blame(self, samples: Sequence[Any]) -> dict[int, Cause]:
        """The places of the samples on which the function fails when each is alone, unless that is all of them."""
        causes = {}
        for place, sample in enumerate(samples):
            try:
                self.run([sample])
            except FunctionFailed as error:
                causes[place] = error.cause
        return causes if len(causes) < len(samples) else {}


def _without_rng(function: CollateFn, samples: list[Any], _: np.random.Generator) -> Any:
    return function(samples)


def as_batch(name: str, value: Any, key: LeafPath = ()) -> Any:
    """Copy what the function `name` returned into nested tuples and dicts of arrays, or raise `FunctionFailed`."""
    if isinstance(value, Mapping):
        return {step: as_batch(name, item, (*key, step)) for step, item in value.items()}
    if isinstance(value, tuple | list) and not _spells_array(value):
        return tuple(as_batch(name, item, (*key, step)) for step, item in enumerate(value))
    if not isinstance(value, (list, *_SCALARS)) and not hasattr(value, "__array__"):
        found = "None" if value is None else f"an object of class {type(value).__name__}"
        raise FunctionFailed(Cause(FaultKind.USER_CODE, f"{name} returned {found} as {leaf_path_text(key)}", _CURE))
    return as_array(name, value)


def _spells_array(value: Any) -> bool:
    """Whether it is a list of numbers, a list of text, or a list of such lists that are all of one length."""
    if not isinstance(value, list):
        return False
    if all(isinstance(item, _SCALARS) for item in value):
        return len({isinstance(item, str | bytes) for item in value}) < 2
    return all(map(_spells_array, value)) and len(set(map(len, value))) == 1
