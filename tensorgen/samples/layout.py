"""Deciding whether a sample is a row or a file."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Literal

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.index import Index, Integers, Shape
from tensorgen.samples.inference import is_pair

logger = logging.getLogger("tensorgen")

SCALAR = -1


def axis_lengths(index: Index, axis: int) -> Integers:
    """The length of an axis for each dataset (rows) in each file (columns), or `SCALAR` if there is none."""
    return np.stack(
        [
            column.per_file([s.shape[axis] if len(s.shape) > axis else SCALAR for s in column.storages])
            for column in index.columns.values()
        ]
    )


def shared(lengths: Integers) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
    """For each file, whether all its datasets have this axis, with one length."""
    return np.asarray((lengths == lengths[0]).all(axis=0) & (lengths[0] != SCALAR))


def shapes_in(index: Index, file: int) -> str:
    return ", ".join(f"{name!r} is {c.storages[c.kind[file]].shape}" for name, c in index.columns.items())


def infer_layout(index: Index, several: bool, catalog: Callable[[str], Catalog]) -> Literal["rows", "files"]:
    lengths = axis_lengths(index, 0)
    if (lengths == SCALAR).all():
        return "files"
    if len(index.columns) == 1:
        return _judge_by_neighbours(index, catalog(index.paths[0])) if several else "rows"
    if several and not shared(lengths).any():
        if lengths[:, 0].min() > 0.5 * lengths[:, 0].max():
            logger.warning(
                "Each file is taken as one sample, because its datasets differ in length (%s). "
                'Pass layout="files" if that is meant.',
                shapes_in(index, 0),
            )
        return "files"
    if shared(lengths).all() and shared(axis_lengths(index, 1)).all():
        raise _ambiguous(index, "they could be rows of samples, or one picture and its mask")
    return "rows"  # Files whose lengths are unequal are then faulty.


def _judge_by_neighbours(index: Index, catalog: Catalog) -> Literal["rows", "files"]:
    ((name, column),) = index.columns.items()
    shape = column.storages[column.kind[0]].shape
    others: dict[str, Shape] = {e.name: e.shape for e in catalog.entries if e.name != name and e.shape is not None}
    alike = [other for other in others if others[other][:1] == shape[:1]]
    if others and not alike:
        return "files"
    if len(shape) > 1 and alike and all(others[other][:2] == shape[:2] for other in alike):
        raise _ambiguous(index, f"with {alike[0]!r} beside it, it could be rows of samples, or one picture")
    if len(alike) == len(others) or any(is_pair(name, other) or is_pair(other, name) for other in alike):
        return "rows"
    raise _ambiguous(index, "some datasets beside it have that length, and some do not")


def _ambiguous(index: Index, reason: str) -> ConfigError:
    return ConfigError(
        f"In {index.paths[0]}, {shapes_in(index, 0)}: {reason}. "
        'Pass layout="rows" if each row is a sample, or layout="files" if each file is one.'
    )
