"""Rows that differ in shape, in the fixed memory of a block buffer."""

from __future__ import annotations

import numpy as np

from tensorgen.ragged import RaggedArray, SampleValues, copy_runs
from tensorgen.util.arrays import Array, DType, Integers

# A row's header has where its values start, its number of axes, and their lengths.
_START, _RANK, _SHAPE = range(3)
_MOST_AXES = 4
HEADER_BYTES = 8 * (_SHAPE + _MOST_AXES)
_ABSENT = -1
_BYTE = np.dtype(np.uint8)


class RaggedBlock:
    """A view of an array of bytes, with one of its rows for each stored row, as headers and then values.

    A run of rows lies end to end in the room of all of them, so the room need only suit their mean size. A row that
    does not fit, or could not be read, is marked as absent, and whoever needs it reads it from its file.
    """

    def __init__(self, memory: Array, dtype: DType) -> None:
        count, row_bytes = memory.shape
        flat = memory.reshape(-1)
        self._headers = flat[: count * HEADER_BYTES].view(np.int64).reshape(count, -1)
        self._values = flat[count * HEADER_BYTES :]
        self._room = row_bytes - HEADER_BYTES
        self._dtype = dtype
        self._is_text = not dtype.itemsize

    def put(self, places: Integers, values: SampleValues | None, failed: list[int]) -> None:
        """Keep `values` at these ascending rows, except those with the numbers `failed`."""
        rows = _encoded(values) if self._is_text and isinstance(values, np.ndarray) else values
        if not isinstance(rows, RaggedArray) or rows.rank > _MOST_AXES or rows.dtype != self._stored_type:
            self._headers[places, _START] = _ABSENT
            return
        offsets = rows.offsets * rows.dtype.itemsize
        firsts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
        counts = np.diff(firsts, append=len(places))
        starts = (places[firsts] * self._room - offsets[firsts]).repeat(counts) + offsets[:-1]
        fits = starts + np.diff(offsets) <= ((places[firsts] + counts) * self._room).repeat(counts)
        fits[failed] = False
        copy_runs(rows.values.view(_BYTE), offsets[:-1][fits], np.diff(offsets)[fits], self._values, starts[fits])
        self._headers[places, _RANK] = rows.rank
        self._headers[places, _SHAPE : _SHAPE + rows.rank] = rows.shapes
        self._headers[places, _START] = np.where(fits, starts, _ABSENT)

    def get(self, places: Integers) -> tuple[Integers, SampleValues]:
        """Which of these rows it has, by their numbers in `places`, and a copy of their values."""
        found = np.flatnonzero(self._headers[places, _START] != _ABSENT)
        headers = self._headers[places[found]]
        rank = headers.item(0, _RANK) if len(found) else 1
        rows = RaggedArray.empty(headers[:, _SHAPE : _SHAPE + rank], self._stored_type)
        offsets = rows.offsets * rows.dtype.itemsize
        starts = np.ascontiguousarray(headers[:, _START])
        copy_runs(self._values, starts, np.diff(offsets), rows.values.view(_BYTE), offsets[:-1])
        if self._is_text:
            return found, np.fromiter((np.array(row.tobytes().decode()) for row in rows), object, len(rows))
        return found, rows

    @property
    def _stored_type(self) -> DType:
        return _BYTE if self._is_text else self._dtype


def _encoded(texts: Array) -> RaggedArray | None:
    """Strings as rows of UTF-8. A row that failed has None, and becomes empty."""
    return RaggedArray.of([np.frombuffer(b"" if text is None else text.item().encode(), _BYTE) for text in texts])
