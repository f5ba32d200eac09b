"""Laying several arrays out in one buffer."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tensorgen.util.arrays import Array, Shape

# TensorFlow and JAX take an array without copying it only if it is aligned so.
_ALIGNMENT = 64


class ArrayPacking(NamedTuple):
    """The layout of several arrays in one buffer: its size, and each array's shape, type and offset."""

    size: int
    entries: tuple[tuple[Shape, np.dtype[Any], int], ...]

    def arrays(self, buffer: Any) -> list[Array]:
        return [np.ndarray(shape, dtype, buffer, offset) for shape, dtype, offset in self.entries]


def pack(arrays: Iterable[tuple[Shape, np.dtype[Any]]]) -> ArrayPacking:
    entries, size = [], 0
    for shape, dtype in arrays:
        entries.append((shape, dtype, size))
        size += -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    return ArrayPacking(size, tuple(entries))
