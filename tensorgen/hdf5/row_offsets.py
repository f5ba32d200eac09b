"""Reading and checking the offsets that cut a flat dataset into rows, as `indptr`, `row_splits` and `row_ends` do."""

from __future__ import annotations

import h5py
import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.hdf5.links import LinkResolver, open_dataset
from tensorgen.util.arrays import Flags, Integers

#: In place of an offset that cannot be right. The rows on both sides of it are bad samples.
BAD_OFFSET = -1


def read_offsets(file: h5py.File, path: str, links: LinkResolver | None = None) -> Integers:
    """The whole numbers in a dataset of one axis, or in one row or column, as MATLAB stores a list."""
    try:
        dataset = h5py.Dataset(open_dataset(file, path))
    except ReadError as error:
        raise _unusable(f"its offsets, {path!r}, cannot be read: {error.cause}") from None
    if links is not None:
        links.note_file_of(dataset.id)
    shape, dtype = dataset.shape, dataset.dtype
    if not shape or dtype.kind not in "iuf" or sum(size != 1 for size in shape) > 1:
        raise _unusable(f"its offsets must be a list of whole numbers, but {path!r} is {shape} {dtype}")
    stored = dataset[...].ravel()
    with np.errstate(invalid="ignore"):
        offsets: Integers = stored.astype(np.int64)
    if dtype.kind == "f" and (offsets != stored).any():
        raise _unusable(f"its offsets must be whole numbers, but {path!r} holds {stored[offsets != stored][0]}")
    return offsets


def from_row_splits(splits: Integers, path: str, length: int) -> Integers:
    """The checked offsets for `row_splits`, into a dataset of this length."""
    if not len(splits):
        raise _unusable(f"row_splits needs one offset more than there are rows, but {path!r} is empty")
    first, last = splits.item(0), splits.item(-1)
    if first > 0 and last == length:
        problem = f"row_splits must begin at 0, but {path!r} begins at {first}"
        raise ReadError(Cause(FaultKind.UNREADABLE, problem, f"If each is where a row ends, pass row_ends={path!r}"))
    if first == 1 and last == length + 1:
        raise _unusable(f"row_splits must count from 0, but {path!r} runs from 1 to {last}")
    return checked_offsets(splits, length)


def from_row_ends(ends: Integers, length: int) -> Integers:
    """The checked offsets for `row_ends`, into a dataset of this length."""
    return checked_offsets(np.append(0, ends), length)


def checked_offsets(offsets: Integers, length: int) -> Integers:
    """The offsets, with `BAD_OFFSET` for each that lies outside the dataset, or may be why they run backwards."""
    is_bad = (offsets < 0) | (offsets > length)
    is_bad[~is_bad] = _out_of_order(offsets[~is_bad], length)
    return np.where(is_bad, BAD_OFFSET, offsets)


def _out_of_order(offsets: Integers, length: int) -> Flags:
    """At each step backwards: the offset without which they are in order there, or both if that does not tell."""
    is_bad = np.zeros(len(offsets), bool)
    steps = np.flatnonzero(offsets[1:] < offsets[:-1])
    if not len(steps):
        return is_bad
    bounded = np.concatenate([[0], offsets, [length]])
    before, high, low, after = (bounded[steps + shift] for shift in range(4))
    may_be_too_high, may_be_too_low = before <= low, high <= after
    is_bad[steps[may_be_too_high | ~may_be_too_low]] = True
    is_bad[steps[may_be_too_low | ~may_be_too_high] + 1] = True
    # Several in a row may be too low, as where a stretch was never written.
    return is_bad | (offsets < np.maximum.accumulate(np.where(is_bad, 0, offsets)))


def _unusable(problem: str) -> ReadError:
    return ReadError(Cause(FaultKind.UNREADABLE, problem))
