"""Writing one shard, and reading it back with h5py to see that it is right.

A shard is made in memory and then written with plain calls, because HDF5 does not recover from a full disk.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import deflate
import h5py
import numpy as np

from tensorgen.faults import (
    READ_ERRORS,
    Cause,
    Fault,
    FaultKind,
    error_for,
)
from tensorgen.hdf5.repacked import IDS, MARK, SAMPLES
from tensorgen.tools.attributes import AttributeValue
from tensorgen.util.arrays import Array
from tensorgen.util.sizes import KiB, MiB

# A smaller chunk compresses badly and costs more to find than to decode. A larger one is cut.
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 16 * KiB, 64 * MiB
_GZIP_LEVEL = 4
_COMPARED_BYTES = 16 * MiB


class CopiedMetadata(NamedTuple):
    """What a dataset takes along from its source, besides its values."""

    attributes: Mapping[str, AttributeValue]
    enum: Mapping[str, int]


class ShardFormat(NamedTuple):
    """What the shards of one run share."""

    mark: str
    compression: str
    #: By a dataset's path in a shard, or below a sample's group.
    metadata: Mapping[str, CopiedMetadata]


def write_shard(
    path: str, datasets: Mapping[str, Array], ids: Array | None, shard_format: ShardFormat, pool: Executor
) -> None:
    """With `ids`, each dataset has a row for each of those. Without, each is a whole sample's.

    An array of objects holds rows of numbers that vary in length.
    """
    with io.BytesIO() as image:
        with h5py.File(image, "w") as file:
            for name, values in datasets.items():
                attributes, enum = shard_format.metadata[name if ids is not None else name.split("/", 2)[2]]
                values = values.view(h5py.enum_dtype(enum, values.dtype)) if enum else values
                _add(file, name, values, shard_format.compression, pool, by_row=ids is not None)
                for attribute, value in attributes.items():
                    file[name].attrs.create(attribute, value.array(), dtype=value.dtype)
            (file[SAMPLES] if ids is None else file.create_dataset(IDS, data=ids)).attrs[MARK] = shard_format.mark
        with open(path, "xb") as out:
            out.write(image.getbuffer())
            out.flush()
            os.fsync(out.fileno())
            if hasattr(os, "posix_fadvise"):  # So that what is verified comes from the disk.
                os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    _verify(path, datasets if ids is None else {**datasets, IDS: ids})


def chunks_for(shape: Sequence[int], itemsize: int, *, by_row: bool) -> tuple[int, ...]:
    chunks = list(shape)
    if by_row:
        chunks[0] = min(max(_LEAST_CHUNK_BYTES // (math.prod(shape[1:]) * itemsize), 1), shape[0])
    for axis in range(len(chunks)):
        chunks[axis] = min(chunks[axis], max(_MOST_CHUNK_BYTES // (math.prod(chunks[axis + 1 :]) * itemsize), 1))
    return tuple(chunks)


def _add(file: h5py.File, name: str, values: Array, compression: str, pool: Executor, *, by_row: bool) -> None:
    if values.dtype.kind == "U":
        file.create_dataset(name, data=values.astype(object), dtype=h5py.string_dtype())
        return
    if values.dtype.hasobject:  # HDF5 keeps these in a heap, which no filter reaches.
        dtype = h5py.vlen_dtype(values[0].dtype)
        file.create_dataset(name, values.shape, dtype).write_direct(values.astype(dtype))
        return
    if compression == "none" or not values.size or not values.ndim:
        file.create_dataset(name, data=values)
        return
    chunks, shuffle = (
        chunks_for(values.shape, values.itemsize, by_row=by_row),
        values.dtype.kind in "iufc" and values.itemsize > 1,
    )
    level = _GZIP_LEVEL if compression == "gzip" else None
    dataset = file.create_dataset(
        name,
        values.shape,
        values.dtype,
        chunks=chunks,
        compression=compression,
        compression_opts=level,
        shuffle=shuffle,
    )
    if compression != "gzip" or chunks[1:] != values.shape[1:] or values.dtype.names:
        dataset[...] = values
        return

    def packed(starts: range) -> list[Any]:
        return [
            deflate.zlib_compress(_chunk_bytes(values[at : at + chunks[0]], chunks, shuffle), _GZIP_LEVEL)
            for at in starts
        ]

    starts, step = range(0, len(values), chunks[0]), max(MiB // (math.prod(chunks) * values.itemsize), 1)
    lots = [starts[low : low + step] for low in range(0, len(starts), step)]
    for lot, stored in zip(lots, pool.map(packed, lots), strict=True):
        for at, data in zip(lot, stored, strict=True):
            dataset.id.write_direct_chunk((at, *[0] * (values.ndim - 1)), data)


def _chunk_bytes(rows: Array, chunks: tuple[int, ...], shuffle: bool) -> bytes:
    if len(rows) < chunks[0]:
        rows = np.concatenate([rows, np.zeros((chunks[0] - len(rows), *chunks[1:]), rows.dtype)])
    return np.frombuffer(rows.tobytes(), np.uint8).reshape(-1, rows.itemsize).T.tobytes() if shuffle else rows.tobytes()


def _verify(path: str, datasets: Mapping[str, Array]) -> None:
    name = None
    try:
        with h5py.File(path, "r", locking=False) as file:
            for name, values in datasets.items():
                if not _is_same(file[name], values):
                    raise ValueError("the values differ")
    except READ_ERRORS as error:
        raise error_for(
            Fault(
                path, name, None, Cause(FaultKind.UNREADABLE, f"what was written does not read back the same ({error})")
            )
        ) from None


def _is_same(dataset: h5py.Dataset, values: Array) -> bool:
    if dataset.shape != values.shape:
        return False
    if values.dtype.kind == "U":
        return bool(dataset.asstr()[...].tolist() == values.tolist())
    if values.dtype.hasobject:
        return all(found.tobytes() == row.tobytes() for found, row in zip(dataset[...], values, strict=True))
    step = max(_COMPARED_BYTES * len(values) // max(values.nbytes, 1), 1) if values.ndim else 1
    stretches: list[Any] = [slice(low, low + step) for low in range(0, len(values), step)] if values.ndim else [...]
    return dataset.dtype == values.dtype and all(
        dataset[each].tobytes() == values[each].tobytes() for each in stretches
    )
