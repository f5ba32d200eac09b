"""HDF5's filters: undoing the common ones directly, and finding plugins for the others."""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple

import deflate
import h5py
import numpy as np

from tensorgen.faults import (
    Cause,
    FaultKind,
    ReadError,
)

GZIP, SHUFFLE, FLETCHER32 = 1, 2, 3
DIRECT_FILTERS = frozenset({GZIP, SHUFFLE, FLETCHER32})

_CHECKSUM_BYTES = 4
_CHECKSUM_ROW = 256

Bytes = bytes | bytearray | memoryview


class Filter(NamedTuple):
    code: int
    #: The size of an element, for the byte shuffle.
    width: int = 0


@functools.cache
def load_plugins() -> None:
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401  (importing it registers its filters)


def is_available(code: int) -> bool:
    """Whether HDF5 can undo this filter, with hdf5plugin's help if that is installed."""
    if not h5py.h5z.filter_avail(code):
        load_plugins()
    return bool(h5py.h5z.filter_avail(code))


def missing_filter(code: int, name: str) -> ReadError:
    label = f"{name} (filter {code})" if name else f"filter {code}"
    return ReadError(
        Cause(
            FaultKind.UNREADABLE,
            f"it is stored with {label}, which is not installed. The 'filters' extra (hdf5plugin) has Blosc, "
            'LZ4, Zstandard, bitshuffle and more: pip install "tensorgen[filters]". '
            "For any other filter, put its plugin on HDF5_PLUGIN_PATH.",
        )
    )


def decode(data: Bytes, filters: tuple[Filter, ...], skipped: int, size: int) -> Bytes:
    """A chunk's `size` bytes from its stored ones. Bit i of `skipped` says that filter i was not applied."""
    for number in range(len(filters) - 1, -1, -1):
        if skipped >> number & 1:
            continue
        code, width = filters[number]
        if code == GZIP:
            try:
                data = deflate.zlib_decompress(data, size + _CHECKSUM_BYTES * number)
            except deflate.DeflateError:
                raise ReadError(
                    Cause(FaultKind.DAMAGED, "a chunk is damaged: its gzip data does not decompress")
                ) from None
        elif code == SHUFFLE:
            data = _unshuffle(data, width)
        else:
            data = _without_checksum(data)
    if len(data) != size:
        raise ReadError(
            Cause(FaultKind.DAMAGED, f"a chunk is damaged: it holds {len(data):,} bytes instead of {size:,}")
        )
    return data


def _unshuffle(data: Bytes, width: int) -> Bytes:
    count = len(data) // width if width > 1 else 0
    if count <= 1:
        return data
    planes = np.frombuffer(data, np.uint8)
    result = np.empty_like(planes)
    whole = count * width
    for byte in range(width):  # Several times quicker than one transposing copy.
        result[byte:whole:width] = planes[byte * count : (byte + 1) * count]
    result[whole:] = planes[whole:]
    return result.data


def _without_checksum(data: Bytes) -> Bytes:
    view = memoryview(data)
    body, stored = view[:-_CHECKSUM_BYTES], bytes(view[-_CHECKSUM_BYTES:])
    right = fletcher32(body).to_bytes(_CHECKSUM_BYTES, "little")
    # HDF5 before 1.6.3 swapped the bytes of each half, and HDF5 still accepts that.
    if stored not in (right, right[1::-1] + right[:1:-1]):
        raise ReadError(Cause(FaultKind.DAMAGED, "a chunk is damaged: its Fletcher-32 checksum does not match"))
    return body


def fletcher32(data: Bytes) -> int:
    """HDF5's checksum: over big-endian 16-bit words, their sum and the sum of their running sums."""
    count = (len(data) + 1) // 2
    rows = -(-count // _CHECKSUM_ROW)
    # Zeros in front change neither sum, and an odd last byte is the high half of a word.
    padded = np.zeros(rows * _CHECKSUM_ROW * 2, np.uint8)
    padded[len(padded) - 2 * count :][: len(data)] = np.frombuffer(data, np.uint8)
    words = padded.view(">u2").reshape(rows, _CHECKSUM_ROW)
    by_row, by_column = words.sum(axis=1, dtype=np.int64), words.sum(axis=0, dtype=np.int64)
    total = int(by_column.sum())
    if not total:
        return 0
    # A word counts once for itself and for each word after it: those in later rows, and those in its own.
    running = int((by_row % 65535) @ (np.arange(rows)[::-1] % 65535)) * _CHECKSUM_ROW
    running += int(by_column @ np.arange(_CHECKSUM_ROW, 0, -1))
    return ((running - 1) % 65535 + 1) << 16 | ((total - 1) % 65535 + 1)
