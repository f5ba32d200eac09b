"""Listing where a dataset's chunks lie, alike on every version of HDF5."""

from __future__ import annotations

import functools
import io
from array import array
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
from h5py import h5d

from tensorgen.hdf5.index import OFFSET
from tensorgen.util.arrays import Integers

#: h5py has it only if it was built on HDF5 1.10.10, 1.12.3 or later.
HAS_CHUNK_ITER = hasattr(h5d.DatasetID, "chunk_iter")
#: Without it each chunk costs a walk of the index from its start, so a dataset with more than this is not listed.
MOST_CHUNKS_ONE_BY_ONE = 4096


def list_chunks(dataset: h5d.DatasetID, user_block: int) -> Integers | None:
    """A line for each written chunk: its offset in the file, its size, its filter mask, and then its corner.

    `user_block` is the size of the file's user block. The result is None if this h5py would take too long.
    """
    numbers = array("q")
    if not _visit(dataset, lambda c: numbers.extend((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset))):
        return None
    lines = np.frombuffer(numbers, np.int64).reshape(-1, 3 + dataset.rank)
    if user_block and not _offsets_count_user_block():
        lines[lines[:, OFFSET] >= 0, OFFSET] += user_block
    return lines


def may_use_filter(dataset: h5d.DatasetID, number: int) -> bool:
    """Whether any chunk may need the filter at this place in the pipeline. An optional one can be left out of all."""
    users = []

    def note(chunk: Any) -> bool | None:
        if chunk.filter_mask & (1 << number):
            return None
        users.append(chunk)
        return True

    return not _visit(dataset, note) or bool(users)


def _visit(dataset: h5d.DatasetID, visitor: Callable[[Any], bool | None]) -> bool:
    """Call `visitor` with each chunk until it returns True. The result is False if the chunks cannot be listed."""
    if HAS_CHUNK_ITER:
        dataset.chunk_iter(visitor)
        return True
    count = dataset.get_num_chunks()
    if count > MOST_CHUNKS_ONE_BY_ONE:
        return False
    for number in range(count):
        if visitor(dataset.get_chunk_info(number)):
            break
    return True


@functools.cache
def _offsets_count_user_block() -> bool:
    """Whether this HDF5 gives a chunk's offset from the start of the file. 1.14.2 gives it from the user block's end.

    It is found by trial, on a file in memory. A user's chunk cannot tell, since both places may hold the same bytes.
    """
    content = b"the only chunk"
    stored = io.BytesIO()
    offsets: list[int] = []
    with h5py.File(stored, "w", userblock_size=512) as file:
        dataset = file.create_dataset("probe", data=np.frombuffer(content, np.uint8), chunks=(len(content),))
        file.flush()
        _visit(dataset.id, lambda chunk: offsets.append(chunk.byte_offset))
    return stored.getvalue().startswith(content, offsets[0])
