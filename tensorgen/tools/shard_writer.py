"""Writing one repacked shard, and verifying it by reading it back with h5py.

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

from tensorgen.faults import READ_ERRORS, Cause, Fault, FaultKind, error_for
from tensorgen.hdf5.repacked import IDS, MARK, SAMPLES
from tensorgen.tools.attributes import AttributeValue
from tensorgen.util.arrays import Array
from tensorgen.util.sizes import KiB, MiB

# A smaller chunk compresses badly and costs more to find than to decode. A larger one is cut.
_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 16 * KiB, 64 * MiB
_GZIP_LEVEL = 4
# About this much of a dataset is read back at a time.
_COMPARED_BYTES = 16 * MiB


class CopiedMetadata(NamedTuple):
    """The metadata that `repack` copies from a source dataset to the new one: its attributes and its enum's names."""

    attributes: Mapping[str, AttributeValue]
    enum: Mapping[str, int]


class ShardFormat(NamedTuple):
    """The settings that all the shards of one `repack` are written with."""

    #: The value of the attribute `MARK`: the format's version, and a token that is the same throughout one run.
    mark: str
    #: "none", "gzip" or "lzf".
    compression: str
    #: By a dataset's path in a shard, or below a sample's group.
    metadata: Mapping[str, CopiedMetadata]


def write_shard(
    path: str, datasets: Mapping[str, Array], ids: Array | None, shard_format: ShardFormat, pool: Executor
) -> None:
    """Write the datasets to a new file, and verify it. The threads of `pool` compress the chunks.

    With `ids`, each dataset has a row for each id. Without, each is one sample's value, at the path `samples/ID/NAME`.
    An array of objects holds rows of numbers that vary in length.
    """
    by_row = ids is not None
    with io.BytesIO() as in_memory:
        with h5py.File(in_memory, "w") as file:
            for name, values in datasets.items():
                path_in_sample = name if by_row else name.split("/", 2)[-1]
                attributes, enum = shard_format.metadata[path_in_sample]
                if enum:
                    values = values.view(h5py.enum_dtype(enum, values.dtype))
                # It is named afterwards, since `create_dataset` takes no path that is not UTF-8.
                dataset = _write_dataset(file, values, shard_format.compression, pool, by_row=by_row)
                file[_stored_name(name)] = dataset
                for attribute, value in attributes.items():
                    dataset.attrs.create(attribute, value.array(), dtype=value.dtype)
            mark_holder = file.create_dataset(IDS, data=ids) if by_row else file[SAMPLES]
            mark_holder.attrs[MARK] = shard_format.mark
        with open(path, "xb") as out:
            out.write(in_memory.getbuffer())
            out.flush()
            os.fsync(out.fileno())
            if hasattr(os, "posix_fadvise"):  # So that what is verified comes from the disk.
                os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    _verify(path, datasets if ids is None else {**datasets, IDS: ids})


def chunks_for(shape: Sequence[int], itemsize: int, *, by_row: bool) -> tuple[int, ...]:
    """Choose a dataset's chunk shape: one sample, or several rows if they are small, cut up if that is too large."""
    chunks = list(shape)
    if by_row:
        chunks[0] = min(max(_LEAST_CHUNK_BYTES // (math.prod(shape[1:]) * itemsize), 1), shape[0])
    for axis in range(len(chunks)):
        chunks[axis] = min(chunks[axis], max(_MOST_CHUNK_BYTES // (math.prod(chunks[axis + 1 :]) * itemsize), 1))
    return tuple(chunks)


def _stored_name(name: str) -> str | bytes:
    """A path as h5py takes it. One that was not UTF-8 in its source gets the same bytes again."""
    try:
        name.encode()
    except UnicodeEncodeError:
        return name.encode(errors="surrogateescape")
    return name


def _write_dataset(file: h5py.File, values: Array, compression: str, pool: Executor, *, by_row: bool) -> h5py.Dataset:
    """Write a dataset that has no name yet."""
    if values.dtype.kind == "U":
        return file.create_dataset(None, data=values.astype(object), dtype=h5py.string_dtype())
    if values.dtype.hasobject:  # HDF5 keeps these in a heap, which no filter reaches.
        dtype = h5py.vlen_dtype(values[0].dtype)
        dataset = file.create_dataset(None, values.shape, dtype)
        dataset.write_direct(values.astype(dtype))
        return dataset
    if compression == "none" or not values.size or not values.ndim:
        return file.create_dataset(None, data=values)
    chunks = chunks_for(values.shape, values.itemsize, by_row=by_row)
    shuffle = values.dtype.kind in "iufc" and values.itemsize > 1
    level = _GZIP_LEVEL if compression == "gzip" else None
    dataset = file.create_dataset(
        None,
        values.shape,
        values.dtype,
        chunks=chunks,
        compression=compression,
        compression_opts=level,
        shuffle=shuffle,
    )
    has_whole_rows = chunks[1:] == values.shape[1:]
    if compression == "gzip" and has_whole_rows and not values.dtype.names:
        _write_gzip_chunks(dataset, values, chunks, shuffle, pool)
    else:
        dataset[...] = values
    return dataset


def _write_gzip_chunks(
    dataset: h5py.Dataset, values: Array, chunks: tuple[int, ...], shuffle: bool, pool: Executor
) -> None:
    """Compress chunks of whole rows on several threads, and write them past HDF5's filters, which use only one."""

    def compress(starts: range) -> list[Any]:
        return [
            deflate.zlib_compress(_chunk_bytes(values[start : start + chunks[0]], chunks, shuffle), _GZIP_LEVEL)
            for start in starts
        ]

    starts = range(0, len(values), chunks[0])
    chunks_a_task = max(MiB // (math.prod(chunks) * values.itemsize), 1)
    tasks = [starts[low : low + chunks_a_task] for low in range(0, len(starts), chunks_a_task)]
    for task_starts, compressed in zip(tasks, pool.map(compress, tasks), strict=True):
        for start, data in zip(task_starts, compressed, strict=True):
            dataset.id.write_direct_chunk((start, *[0] * (values.ndim - 1)), data)


def _chunk_bytes(rows: Array, chunks: tuple[int, ...], shuffle: bool) -> bytes:
    """Return a chunk as gzip is to get it: padded to its full size and, with `shuffle`, as HDF5's filter leaves it."""
    if len(rows) < chunks[0]:
        rows = np.concatenate([rows, np.zeros((chunks[0] - len(rows), *chunks[1:]), rows.dtype)])
    if not shuffle:
        return rows.tobytes()
    return np.frombuffer(rows.tobytes(), np.uint8).reshape(-1, rows.itemsize).T.tobytes()


def _verify(path: str, datasets: Mapping[str, Array]) -> None:
    """Raise an error unless h5py reads from the file exactly what was to be written."""
    name = None
    try:
        with h5py.File(path, "r", locking=False) as file:
            for name, values in datasets.items():
                if not _is_same(file[_stored_name(name)], values):
                    raise ValueError("the values differ")
    except READ_ERRORS as error:
        cause = Cause(FaultKind.UNREADABLE, f"what was written does not read back the same ({error})")
        raise error_for(Fault(path, name, None, cause)) from None


def _is_same(dataset: h5py.Dataset, values: Array) -> bool:
    if dataset.shape != values.shape:
        return False
    if values.dtype.kind == "U":
        return bool(dataset.asstr()[...].tolist() == values.tolist())
    if values.dtype.hasobject:
        return all(stored.tobytes() == row.tobytes() for stored, row in zip(dataset[...], values, strict=True))
    row_slices: list[Any] = [...]
    if values.ndim:
        step = max(_COMPARED_BYTES * len(values) // max(values.nbytes, 1), 1)
        row_slices = [slice(low, low + step) for low in range(0, len(values), step)]
    return dataset.dtype == values.dtype and all(
        dataset[rows].tobytes() == values[rows].tobytes() for rows in row_slices
    )
