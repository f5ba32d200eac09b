"""Asking h5py how a dataset is stored, and deciding whether it can be read directly."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from tensorgen.codecs.base import Filter
from tensorgen.codecs.registry import can_decode
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.hdf5.chunk_listing import list_chunks
from tensorgen.hdf5.index import (
    FILTER_MASK,
    NO_TABLE,
    OFFSET,
    REFERENCE_BYTES,
    SIZE,
    UNWRITTEN,
    DatasetFormat,
    H5pyReason,
)
from tensorgen.hdf5.links import LinkResolver, filter_pipeline, require_filters
from tensorgen.util.arrays import Integers, Shape
from tensorgen.util.sizes import GiB, format_size

# A file of a few bytes can declare any size. Past these, it is refused before anything is allocated.
MOST_BYTES = 1 << 46
MOST_CHUNK_BYTES = 4 * GiB
MOST_UNWRITTEN_CHUNKS = 1 << 22

_MIXED_RECORDS = Cause(
    FaultKind.MIXED_RECORDS,
    "its records hold text or sequences of varying length, so they must be read by member: pass member=",
)
_REFERENCES = Cause(FaultKind.VALUE, "it holds references, which do not make a tensor")


class _NeedsH5py(Exception):
    """The signal that a dataset is not fully understood, and so must be read through h5py."""

    def __init__(self, reason: H5pyReason) -> None:
        self.reason = reason


def describe(
    dataset: h5d.DatasetID, file: h5py.File, links: LinkResolver, member: str | None
) -> tuple[DatasetFormat, Integers]:
    """A dataset's format, and its chunk table if it can be read directly."""
    creation = dataset.get_create_plist()
    dataset_format = _format_of(dataset, creation, member)
    source_rows = links.follow(dataset, creation)
    if source_rows > 1 and dataset_format.shape:
        dataset_format = replace(
            dataset_format, chunks=(source_rows, *(max(size, 1) for size in dataset_format.shape[1:]))
        )
    try:
        if member is not None:
            raise _NeedsH5py(H5pyReason.TYPE)
        _require_understood(dataset, creation, dataset_format, links)
        direct_format = replace(dataset_format, in_heap=True) if _is_in_heap(dataset, file) else dataset_format
        if dataset_format.chunks:
            table = _chunk_table(dataset, direct_format.of_references(), file)
        else:
            table = _extent(dataset, direct_format.of_references())
        end = file.id.get_filesize() + file.userblock_size
        if ((table[:, OFFSET] > end - table[:, SIZE]) | (table[:, SIZE] < 0)).any():
            raise ReadError(Cause(FaultKind.DAMAGED, "the file is damaged: some of the dataset lies past its end"))
        if (table[:, OFFSET] == UNWRITTEN).any():
            direct_format = replace(direct_format, fill=_fill(dataset, creation, direct_format))
    except _NeedsH5py as refusal:
        require_filters(dataset, creation)
        return replace(dataset_format, needs_h5py=refusal.reason), NO_TABLE
    return direct_format, table


def _format_of(dataset: h5d.DatasetID, creation: h5p.PropDCID, member: str | None) -> DatasetFormat:
    """The shape, type, chunks and filters that a dataset declares."""
    shape, dtype = dataset.shape, dataset.dtype
    if shape is None:
        raise ReadError(Cause(FaultKind.UNREADABLE, "it is empty: it has no shape and no values"))
    if member is not None:
        if member not in (dtype.names or ()):
            members = ", ".join(map(repr, dtype.names or ["one value"]))
            raise ReadError(Cause(FaultKind.NO_VALUE, f"it has no member {member!r}, only {members}"))
        dtype = dtype[member]
    element = h5py.check_vlen_dtype(dtype.base)
    variable = isinstance(element, np.dtype)
    if element is not None:
        dtype = np.dtype((element if variable else "U1", dtype.shape))
    if dtype.hasobject:
        raise ReadError(_MIXED_RECORDS if dtype.names else _REFERENCES)
    chunks = creation.get_chunk() + dtype.shape if creation.get_layout() == h5d.CHUNKED else None
    dataset_format = DatasetFormat(
        shape + dtype.shape,  # h5py delivers an array type as further axes.
        np.lib.format.drop_metadata(dtype.base),  # type: ignore[attr-defined,unused-ignore]
        chunks,
        tuple(Filter(filter_id, tuple(parameters)) for filter_id, _, parameters, _ in filter_pipeline(creation)),
        variable_length=variable,
    )
    _require_within_limits(dataset, dataset_format)
    return dataset_format


def _require_within_limits(dataset: h5d.DatasetID, dataset_format: DatasetFormat) -> None:
    shape, chunks = dataset_format.shape, dataset_format.chunks
    for what, size, limit in ("", shape, MOST_BYTES), ("chunks of ", chunks or (), MOST_CHUNK_BYTES):
        if math.prod(max(length, 1) for length in size) * dataset_format.dtype.itemsize > limit:
            problem = f"it declares {what}shape {size}, which is over the limit of {format_size(limit)}"
            raise ReadError(Cause(FaultKind.UNREADABLE, problem))
    if not chunks:
        return
    if len(chunks) != len(shape) or 0 in chunks:
        problem = f"the file is damaged: chunks of {chunks} do not fit the shape {shape}"
        raise ReadError(Cause(FaultKind.DAMAGED, problem))
    count = math.prod(grid_of(shape, chunks))
    if count > MOST_UNWRITTEN_CHUNKS and (unwritten := count - dataset.get_num_chunks()) > MOST_UNWRITTEN_CHUNKS:
        problem = (
            f"it declares shape {dataset.shape}, of which {unwritten:,} chunks were never written; "
            f"the limit is {MOST_UNWRITTEN_CHUNKS:,}"
        )
        raise ReadError(Cause(FaultKind.UNREADABLE, problem))


def grid_of(shape: Shape, chunks: Shape) -> Shape:
    """How many chunks lie along each axis."""
    return tuple(-(-size // step) for size, step in zip(shape, chunks, strict=True))


def _require_understood(
    dataset: h5d.DatasetID, creation: h5p.PropDCID, dataset_format: DatasetFormat, links: LinkResolver
) -> None:
    layout = creation.get_layout()
    if layout not in (h5d.CONTIGUOUS, h5d.CHUNKED):
        raise _NeedsH5py(H5pyReason.VIRTUAL if layout == h5d.VIRTUAL else H5pyReason.COMPACT)
    if creation.get_external_count() or links.file_of(dataset) != links.path:
        raise _NeedsH5py(H5pyReason.OTHER_FILE)
    if not can_decode(dataset_format.filters) or (dataset_format.filters and not dataset_format.chunks):
        raise _NeedsH5py(H5pyReason.FILTERS)
    # Equal types have the same bits in the same places, so HDF5 too would only copy them.
    dtype = dataset.dtype
    if dtype.shape or not (dtype.hasobject or dataset.get_type() == h5t.py_create(dtype, True)):
        raise _NeedsH5py(H5pyReason.TYPE)


def _is_in_heap(dataset: h5d.DatasetID, file: h5py.File) -> bool:
    """Whether a dataset's elements are sequences or strings in the global heap. Raises for any that h5py must read."""
    element = h5py.check_vlen_dtype(dataset.dtype)
    if element is None:
        return False
    if file.userblock_size:  # Heap addresses leave it out.
        raise _NeedsH5py(H5pyReason.USER_BLOCK)
    is_usual = file.id.get_create_plist().get_sizes() == (8, 8)
    if isinstance(element, np.dtype):
        is_number = element.kind in "iuf" and element.isnative
        is_usual = is_usual and is_number and dataset.get_type().get_super() == h5t.py_create(element, True)
    if not is_usual:
        raise _NeedsH5py(H5pyReason.TYPE)
    return True


def _extent(dataset: h5d.DatasetID, dataset_format: DatasetFormat) -> Integers:
    """The chunk table of a contiguous dataset, which has one line."""
    # Behind a user block, even an unwritten dataset has an offset.
    stored, offset = dataset.get_storage_size(), dataset.get_offset()
    if not stored:
        return np.array([[UNWRITTEN, 0, 0]], np.int64)
    if offset is None or stored != math.prod(dataset_format.shape) * dataset_format.dtype.itemsize:
        raise _NeedsH5py(H5pyReason.UNUSUAL_EXTENT)
    return np.array([[offset, stored, 0]], np.int64)


def _chunk_table(dataset: h5d.DatasetID, dataset_format: DatasetFormat, file: h5py.File) -> Integers:
    assert dataset_format.chunks
    limits = dataset.get_space().get_simple_extent_dims(True)
    if limits.count(h5s.UNLIMITED) == 1 and limits[0] != h5s.UNLIMITED:
        # HDF5 1.14 reports the wrong coordinates for the chunks of such an extensible array.
        raise _NeedsH5py(H5pyReason.GROWS_ALONG_LATER_AXIS)
    found = list_chunks(dataset, file.userblock_size)
    if found is None:
        raise _NeedsH5py(H5pyReason.NO_CHUNK_ITER)
    lines, corners = found[:, :3], found[:, 3:]
    grid = grid_of(dataset_format.shape, dataset_format.chunks)
    table = np.zeros((math.prod(grid), 3), np.int64)
    table[:, OFFSET] = UNWRITTEN
    if not len(found):
        return table
    if (corners >= dataset_format.shape).any() or (found < 0).any():
        raise _NeedsH5py(H5pyReason.UNUSUAL_CHUNK_INDEX)
    line_numbers = np.ravel_multi_index(tuple((corners // dataset_format.chunks).T), grid)
    table[line_numbers] = lines
    # A sound index lists each chunk once and in order. In any other, a search may not find what a walk does.
    if (line_numbers[1:] <= line_numbers[:-1]).any():
        raise _NeedsH5py(H5pyReason.UNUSUAL_CHUNK_INDEX)
    has_raw_size = lines[:, SIZE] == math.prod(dataset_format.chunks) * dataset_format.dtype.itemsize
    if not dataset_format.filters and not has_raw_size.all():
        raise ReadError(Cause(FaultKind.DAMAGED, "the file is damaged: a chunk has the wrong size"))
    if dataset_format.filters and has_raw_size.any():
        # A file may leave its edge chunks unfiltered, and h5py cannot ask whether it does.
        at_edge = (corners + dataset_format.chunks > dataset_format.shape).any(axis=1)
        if (has_raw_size & at_edge & (lines[:, FILTER_MASK] == 0)).any():
            raise _NeedsH5py(H5pyReason.UNFILTERED_EDGES)
    return table


def _fill(dataset: h5d.DatasetID, creation: h5p.PropDCID, dataset_format: DatasetFormat) -> bytes:
    """The bytes of the element that stands for whatever was never written."""
    if dataset_format.in_heap and creation.fill_value_defined() == h5d.FILL_VALUE_DEFAULT:
        return bytes(REFERENCE_BYTES.itemsize)
    if dataset_format.in_heap:
        raise _NeedsH5py(H5pyReason.FILL_VALUE)
    if creation.get_fill_time() == h5d.FILL_TIME_NEVER or dataset_format.dtype.kind not in "biufc":
        raise _NeedsH5py(H5pyReason.FILL_VALUE)
    if creation.fill_value_defined() == h5d.FILL_VALUE_UNDEFINED:
        raise _NeedsH5py(H5pyReason.FILL_VALUE)
    value: Any = np.zeros(1, dataset.dtype)
    creation.get_fill_value(value)
    return bytes(value.tobytes())
