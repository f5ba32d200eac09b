"""Deciding whether a sample is a row or a file."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from tensorgen.discovery.field_inference import is_pair
from tensorgen.discovery.requested import DatasetAccess
from tensorgen.discovery.scanned_datasets import ScannedDatasets
from tensorgen.errors import ConfigError
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.index import DatasetIndex
from tensorgen.util.arrays import Flags, Integers, Shape

logger = logging.getLogger("tensorgen")

#: In place of the length of an axis: the dataset has no such axis, or the shard has no such dataset.
SCALAR, ABSENT = -1, -2


def axis_lengths(column: DatasetIndex, axis: int) -> Integers:
    return column.per_shard(
        [
            ABSENT if s.fault else s.shape[axis] if -len(s.shape) <= axis < len(s.shape) else SCALAR
            for s in column.storages
        ]
    )


def shared(lengths: Integers) -> Flags:
    """For each shard (columns), whether all its datasets (rows) have an axis, with one length."""
    return np.asarray(
        ((lengths == lengths.max(axis=0)) | (lengths == ABSENT)).all(axis=0) & (lengths != SCALAR).all(axis=0)
    )


def shapes_in(holdings: ScannedDatasets, uses: Sequence[DatasetAccess], shard: int) -> str:
    storages = [(use.want.name(), holdings.column(use).storage(shard)) for use in uses]
    shown = list(dict.fromkeys(f"{name!r} is {storage.shape}" for name, storage in storages if not storage.fault))
    return ", ".join(shown[:20]) + ", ..." * (len(shown) > 20)


def infer_layout(
    holdings: ScannedDatasets, uses: Sequence[DatasetAccess], several: bool, catalog: Callable[[int], Catalog]
) -> Literal["rows", "files"]:
    if any(use.axis not in (0, None) for use in uses):
        return "rows"
    distinct = {(use.partner, use.want): use for use in uses if use.axis == 0}.values()
    uses = [use for use in distinct if not holdings.column(use).lacking.all()]
    if not uses:
        return "files"
    lengths, widths = (np.stack([axis_lengths(holdings.column(use), axis) for use in uses]) for axis in (0, 1))
    # The shards that have the most of the datasets say most.
    present = (lengths != ABSENT).sum(axis=0)
    shards = np.flatnonzero(present == present.max())
    lengths, widths, first = lengths[:, shards], widths[:, shards], int(shards[0])
    if (lengths < 0).all():
        return "files"
    where = f"In {holdings.own.paths[first]}, {shapes_in(holdings, uses, first)}"
    if present.max() == 1:
        use = uses[int(lengths[:, 0].argmax())]
        shape = holdings.column(use).storage(first).shape
        return _judge_by_neighbours(use.want.path, shape, catalog(first), where) if several else "rows"
    if several and not shared(lengths).any():
        if lengths[:, 0].min() > 0.5 * lengths[:, 0].max():
            logger.warning(
                "Each file is taken as one sample, because its datasets differ in length (%s). "
                'Pass layout="files" if that is meant.',
                shapes_in(holdings, uses, first),
            )
        return "files"
    if shared(lengths).all() and shared(widths).all():
        raise _ambiguous(where, "they could be rows of samples, or one picture and its mask")
    return "rows"  # Files whose lengths are unequal are then faulty.


def _judge_by_neighbours(name: str, shape: Shape, catalog: Catalog, where: str) -> Literal["rows", "files"]:
    entries = [e for e in catalog.entries if e.name != name and not e.name.startswith(name + "/")]
    others: dict[str, Shape] = {entry.name: entry.shape for entry in entries if entry.shape is not None}
    alike = [other for other in others if others[other][:1] == shape[:1]]
    if others and not alike:
        return "files"
    if len(shape) > 1 and alike and all(others[other][:2] == shape[:2] for other in alike):
        raise _ambiguous(where, f"with {alike[0]!r} beside it, it could be rows of samples, or one picture")
    if len(alike) == len(others) or any(is_pair(name, other) or is_pair(other, name) for other in alike):
        return "rows"
    raise _ambiguous(where, "some datasets beside it have that length, and some do not")


def _ambiguous(where: str, reason: str) -> ConfigError:
    return ConfigError(
        f'{where}: {reason}. Pass layout="rows" if each row is a sample, or layout="files" if each file is one.'
    )
