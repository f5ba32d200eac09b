"""Deciding whether a sample is a row or a file."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from tensorgen.conventions.base import MeaningRequest
from tensorgen.conventions.registry import conventions_of
from tensorgen.discovery.field_inference import is_pair
from tensorgen.discovery.requested import DatasetAccess
from tensorgen.discovery.scanned_datasets import ScannedDatasets
from tensorgen.errors import ConfigError, Message
from tensorgen.fields.field import Field
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.index import DatasetFormat, DatasetIndex
from tensorgen.util.arrays import Flags, Integers, Shape

logger = logging.getLogger("tensorgen")

#: In place of the length of an axis: the dataset has no such axis, or the shard has no such dataset.
SCALAR, ABSENT = -1, -2
_SHAPES_SHOWN = 20
_AXIS_OF_SPACE = re.compile("[nr]?([xyz]|lat|lon)|latitude|longitude|p?lev(el)?|depth|height", re.IGNORECASE)
_AXIS_OF_TIME = re.compile("(valid_)?time(_counter)?", re.IGNORECASE)


class AmbiguousLayout(ConfigError):
    """The error for files whose samples could be their rows, or the files themselves."""


def axis_lengths(dataset_index: DatasetIndex, axis: int) -> Integers:
    """For each shard, the length of this axis of the dataset, or else `SCALAR` or `ABSENT`."""

    def length(dataset_format: DatasetFormat) -> int:
        if dataset_format.fault:
            return ABSENT
        shape = dataset_format.shape
        return shape[axis] if -len(shape) <= axis < len(shape) else SCALAR

    return dataset_index.per_shard([length(dataset_format) for dataset_format in dataset_index.formats])


def lengths_agree(lengths: Integers) -> Flags:
    """For each shard (a column), whether all the datasets that it has (the rows) have the axis, at one length."""
    return np.asarray(
        ((lengths == lengths.max(axis=0)) | (lengths == ABSENT)).all(axis=0) & (lengths != SCALAR).all(axis=0)
    )


def shapes_in(scanned: ScannedDatasets, accesses: Sequence[DatasetAccess], shard: int) -> str:
    """The words of a message that give the shapes of these datasets in one shard."""
    formats = [(access.key.name(), scanned.dataset_index(access).format_of(shard)) for access in accesses]
    shown = list(
        dict.fromkeys(
            f"{name!r} is {dataset_format.shape}" for name, dataset_format in formats if not dataset_format.fault
        )
    )
    return ", ".join(shown[:_SHAPES_SHOWN]) + (", ..." if len(shown) > _SHAPES_SHOWN else "")


def is_given_one_shape(field: Field, dataset_index: DatasetIndex) -> bool:
    """Whether a convention gives a field one shape, whatever the shards store."""
    return any(each.gives_one_shape(MeaningRequest.of(field, None)) for each in conventions_of(dataset_index))


def are_single_strings(scanned: ScannedDatasets, fields: Mapping[DatasetAccess, list[tuple[Field, bool]]]) -> bool:
    """Whether the only rows would be the characters of a string, which a convention joins."""
    with_rows = [access for access in fields if access.axis is not None]
    for access in with_rows:
        dataset_index = scanned.dataset_index(access)
        is_column = access.axis == 0 and all(each.fault or each.shape[1:] == (1,) for each in dataset_index.formats)
        if not (is_column and any(is_given_one_shape(field, dataset_index) for field, _ in fields[access])):
            return False
    return bool(with_rows)


def infer_layout(
    scanned: ScannedDatasets, accesses: Sequence[DatasetAccess], several_files: bool, catalog: Callable[[int], Catalog]
) -> Literal["rows", "files"]:
    """Decide from the datasets' shapes whether each row or each file is a sample. Raises if it could be either.

    `catalog` lists a shard, and is called only where the datasets' shapes say too little.
    """
    if any(access.axis not in (0, None) for access in accesses):
        return "rows"
    distinct = {(access.file_rule, access.key): access for access in accesses if access.axis == 0}.values()
    accesses = [access for access in distinct if not scanned.dataset_index(access).unreadable.all()]
    if not accesses:
        return "files"
    if any(each.is_split for access in accesses for each in scanned.dataset_index(access).formats):
        return "rows"
    lengths, widths = (
        np.stack([axis_lengths(scanned.dataset_index(access), axis) for access in accesses]) for axis in (0, 1)
    )
    # The shards that have the most of the datasets say most.
    present = (lengths != ABSENT).sum(axis=0)
    shards = np.flatnonzero(present == present.max())
    lengths, widths = lengths[:, shards], widths[:, shards]
    first = int(shards[0])
    if (lengths < 0).all():
        return "files"
    indexes = map(scanned.dataset_index, accesses)
    has_rows = any(each.runs_over_samples(index) for index in indexes for each in conventions_of(index))
    if has_rows and lengths_agree(lengths).any():
        return "rows"
    where = f"In {scanned.sample_files.paths[first]}, {shapes_in(scanned, accesses, first)}"
    if present.max() == 1:
        access = accesses[int(lengths[:, 0].argmax())]
        shape = scanned.dataset_index(access).format_of(first).shape
        return _judge_by_neighbours(access.key.path, shape, catalog(first), where) if several_files else "rows"
    if several_files and not lengths_agree(lengths).any():
        if lengths[:, 0].min() > 0.5 * lengths[:, 0].max():
            logger.warning(
                "Each file is taken as one sample, because its datasets differ in length (%s). "
                'Pass layout="files" if that is meant.',
                shapes_in(scanned, accesses, first),
            )
        return "files"
    if lengths_agree(lengths).all() and lengths_agree(widths).all():
        listing = catalog(first)
        if all(access.file_rule is None and _is_series_of_maps(access.key.path, listing) for access in accesses):
            return "rows"
        raise _ambiguous(where, "they could be rows of samples, or one image and its mask")
    return "rows"  # Files whose lengths are unequal are then faulty.


def _judge_by_neighbours(name: str, shape: Shape, catalog: Catalog, where: str) -> Literal["rows", "files"]:
    """Decide the layout of a single dataset, by whether the others in its file have its length."""
    dimension = next((entry.first_dimension for entry in catalog.stored if entry.name == name), "")
    if len(shape) > 1 and _AXIS_OF_SPACE.fullmatch(dimension):
        raise _ambiguous(where, f"its first dimension is {dimension!r}, so it could be rows of samples, or one grid")
    if _is_series_of_maps(name, catalog):
        return "rows"
    entries = [entry for entry in catalog.stored if entry.is_data and not f"{entry.name}/".startswith(name + "/")]
    others: dict[str, Shape] = {entry.name: entry.shape for entry in entries if entry.shape is not None}
    alike = [other for other in others if others[other][:1] == shape[:1]]
    if others and not alike:
        return "files"
    if len(shape) > 1 and alike and all(others[other][:2] == shape[:2] for other in alike):
        raise _ambiguous(where, f"with {alike[0]!r} beside it, it could be rows of samples, or one image")
    if len(alike) == len(others) or any(is_pair(name, other) or is_pair(other, name) for other in alike):
        return "rows"
    raise _ambiguous(where, "some datasets beside it have that length, and some do not")


def _is_series_of_maps(name: str, catalog: Catalog) -> bool:
    """Whether a dataset's first dimension is named as time, and at least two more follow it."""
    return any(
        entry.name == name and len(entry.shape or ()) > 2 and _AXIS_OF_TIME.fullmatch(entry.first_dimension)
        for entry in catalog.stored
    )


def _ambiguous(where: str, reason: str) -> AmbiguousLayout:
    def text(rows: str, files: str) -> str:
        return f"{where}: {reason}. Pass {rows} if each row is a sample, or {files} if each file is one."

    flags = text("--layout rows", "--layout files")
    return AmbiguousLayout(Message(text('layout="rows"', 'layout="files"'), with_flags=flags))
