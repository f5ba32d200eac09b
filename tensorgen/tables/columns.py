"""The cells of a table's column, held compactly and handed out in batches.

A Python string takes about 60 bytes, so only one batch of a long column is ever in that form.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorgen.util.arrays import Array, Flags

T = TypeVar("T")

BATCH_SIZE = 8192
#: What separates packed cells. A file that holds one is not text.
SEPARATOR = "\0"


class TextColumn:
    """A column of a file. Each of `packed` is the cells of some rows, joined by `SEPARATOR`."""

    def __init__(self, packed: list[str], length: int) -> None:
        self.packed = packed
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(cells.split(SEPARATOR) for cells in self.packed)


#: A column. An array is one of plain numbers, as `as_column` makes it.
Cells: TypeAlias = "TextColumn | Array | Sequence[Any]"


def as_column(values: Any) -> Cells:
    """A copy of a list, an array or a pandas column. Plain numbers stay an array."""
    dtype = getattr(values, "dtype", None)
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf" and dtype.itemsize <= 8 and values.ndim == 1
    return np.array(values) if is_plain and not np.ma.isMaskedArray(values) else list(values)


def batches(cells: Iterable[T]) -> Iterator[list[T]]:
    """The cells in order, as lists of Python's own values."""
    if isinstance(cells, np.ndarray):
        return (cells[low : low + BATCH_SIZE].tolist() for low in range(0, len(cells), BATCH_SIZE))
    remaining = iter(cells)
    return iter(lambda: list(itertools.islice(remaining, BATCH_SIZE)), [])


def each_cell(cells: Cells) -> Iterator[Any]:
    return itertools.chain.from_iterable(batches(cells))


def cell_at(cells: Cells, row: int) -> Any:
    """One cell, for a message. It is found by counting from the first."""
    return next(itertools.islice(each_cell(cells), row, None))


def text_batches(cells: Cells) -> Iterator[list[str]]:
    """Batches of only those cells that are text."""
    if isinstance(cells, TextColumn):
        yield from batches(cells)
    elif not isinstance(cells, np.ndarray):
        yield from ([cell for cell in batch if isinstance(cell, str)] for batch in batches(cells))


def has_character(cells: Cells, character: str) -> bool:
    """Whether any cell is text with this character in it."""
    texts = cells.packed if isinstance(cells, TextColumn) else map("".join, text_batches(cells))
    return any(character in text for text in texts)


def flags_of(truths: Iterable[Any]) -> Flags:
    return np.fromiter(map(bool, truths), bool)
