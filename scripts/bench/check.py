"""The check that an epoch has each sample once, with its own data.

Every sample has a number, and a mark: one value of its data that follows from that number. Two values a sample are
copied from each batch, and they are compared when the epoch ends.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Integers = NDArray[np.int64]


def first_values(batch: Any) -> Array:
    """A copy of each sample's first value, so that the batch's memory is free to be used again."""
    array = np.asarray(batch)
    return array.reshape(len(array), -1)[:, 0].copy()


def label_and_first_value(inputs: Any, labels: Any) -> tuple[Array, Array]:
    return np.asarray(labels).flatten(), first_values(inputs[0])


def low_byte(numbers: Array) -> Array:
    return numbers & 255


@dataclass(frozen=True)
class Check:
    """Where a workload's batches hold their numbers and marks, and what the marks must be."""

    #: From a batch's inputs and outputs to copies of its numbers and its marks.
    take: Callable[[Any, Any], tuple[Array, Array]] = label_and_first_value
    #: From numbers to their marks.
    marks: Callable[[Array], Array] = low_byte
    #: How far a mark may be off, after rounding or lossy compression.
    tolerance: float = 0

    def verify(self, taken: list[tuple[Array, Array]], expected: Integers) -> None:
        """Raises unless the batches had each of the sorted numbers `expected` once, with its mark."""
        numbers = np.concatenate([numbers for numbers, _ in taken]).astype(np.int64, copy=False)
        self.verify_numbers(numbers, expected)
        right = np.abs(np.concatenate([marks for _, marks in taken]) - self.marks(numbers)) <= self.tolerance
        if not right.all():
            raise AssertionError(f"An epoch was not whole: sample {numbers[~right][0]} came with other data.")

    def verify_numbers(self, numbers: Integers, expected: Integers) -> None:
        if not np.array_equal(np.sort(numbers), expected):
            raise AssertionError(
                f"An epoch was not whole: {len(numbers)} samples, {len(np.unique(numbers))} of them different, "
                f"where {len(expected)} were due."
            )


#: The label is the number, and the first input starts with its low byte.
PLAIN = Check()
