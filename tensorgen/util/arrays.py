"""Names for the types of arrays, and arithmetic on runs of numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Integers = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
DType = np.dtype[Any]
Shape = tuple[int, ...]
Bytes = bytes | bytearray | memoryview


_PIECE_LENGTH = 1 << 20


def pieces_of(length: int) -> Iterator[slice]:
    """Slices that cut a long array into pieces, so that what is computed from one piece takes little memory."""
    return (slice(start, min(start + _PIECE_LENGTH, length)) for start in range(0, length, _PIECE_LENGTH))


def index_type(count: int) -> DType:
    """The smallest signed type that holds the numbers below `count`."""
    return np.min_scalar_type(-max(count, 1))


def starts_of(counts: Sequence[int] | Integers) -> Integers:
    """Where each of these runs starts when they are laid end to end, and then where the last one ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(np.asarray(counts, np.int64), out=starts[1:])
    return starts


def ranges(starts: Integers, counts: Integers) -> Integers:
    """Each `range(start, start + count)`, end to end."""
    ends = starts_of(counts)
    return np.repeat(starts - ends[:-1], counts) + np.arange(ends[-1])
