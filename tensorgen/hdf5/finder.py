"""Finding what is wanted in the shards of one open file: datasets, attributes and groups."""

from __future__ import annotations

import contextlib
import math
import posixpath
from dataclasses import replace
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5g, h5i, h5o, h5t

from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError, cause_of
from tensorgen.hdf5 import row_offsets
from tensorgen.hdf5.bit_fields import read_attribute
from tensorgen.hdf5.describe import describe
from tensorgen.hdf5.index import DatasetFormat, DatasetKey, ScannedDataset
from tensorgen.hdf5.links import NO_DATASET, LinkResolver, open_dataset
from tensorgen.hdf5.meaning import FoundObject, Recognised, Recogniser, attribute_names
from tensorgen.hdf5.repacked import IDS
from tensorgen.util.string_arrays import as_text
from tensorgen.util.text import natural_key

NO_GROUP = Cause(FaultKind.ABSENT, "the file has no such group")
_NOT_FLAT = Cause(FaultKind.UNREADABLE, "offsets can cut only an array of numbers, records or fixed strings into rows")
_NO_ATTRIBUTE = Cause(FaultKind.ABSENT, "the file has no such attribute")

_MOST_LEVELS_TO_FIRST_DATASET = 16
_MOST_INLINE_BYTES = 1 << 28
_NO_IDS = ScannedDataset(DatasetFormat.unreadable(NO_DATASET))


def children(file: h5py.File, path: str) -> list[str] | None:
    """The names in a group, in natural order, or None if there is no group at `path`."""
    try:
        group = h5g.open(file.id, (path or "/").encode(errors="surrogateescape"))
    except (KeyError, ValueError, RuntimeError):
        return None
    names: list[bytes] = []
    group.links.iterate(names.append)
    return sorted((name.decode(errors="surrogateescape") for name in names), key=natural_key)


def is_dataset(file: h5py.File, path: str) -> bool:
    with contextlib.suppress(*READ_ERRORS):
        return bool(h5i.get_type(h5o.open(file.id, path.encode(errors="surrogateescape"))) == h5i.DATASET)
    return False


def dataset_path(file: h5py.File, group: str, dataset_key: DatasetKey) -> str:
    """The path in the file that a key stands for, in the shard at `group`."""
    if dataset_key.or_at_root and _lacks(file, group, dataset_key._replace(or_at_root=False)):
        group = ""
    path = dataset_key.within(group)
    if not dataset_key.first:
        return path
    for _ in range(_MOST_LEVELS_TO_FIRST_DATASET):
        names = children(file, path)
        if names is None:
            break
        if not names:
            raise ReadError(NO_DATASET)
        path = f"{path}/{names[0]}"
    return path


def _lacks(file: h5py.File, group: str, dataset_key: DatasetKey) -> bool:
    """Whether the shard at `group` has no such dataset or attribute. One that is there but faulty is not lacking."""
    try:
        path = dataset_path(file, group, dataset_key)
        if dataset_key.attribute is not None:
            holder = file.get(path)
            attributes = {} if holder is None else holder.attrs
            return dataset_key.attribute not in attributes or isinstance(attributes[dataset_key.attribute], h5py.Empty)
        open_dataset(file, path)
    except READ_ERRORS as error:
        return cause_of(error).kind is FaultKind.ABSENT
    return False


class _LastSeenType(NamedTuple):
    """A contiguous dataset that has been described, and its type as HDF5 has it."""

    type: h5t.TypeID
    dtype: np.dtype[Any]
    #: With what h5py notes of it, such as the names of an enum.
    h5py_dtype: np.dtype[Any]


class DatasetFinder:
    """The scanner of one open file: it finds a dataset or an attribute in a shard, and says how that is stored."""

    def __init__(self, path: str, file: h5py.File, recognise: Recogniser, *, isolated: bool) -> None:
        self.links = LinkResolver(path, file, isolated=isolated)
        self._recognise = recognise
        self._file = file
        self._name = h5f.get_name(file.id)
        self._end = file.id.get_filesize()
        self._user_block = file.userblock_size
        self._notes: dict[Any, Any] = {}
        self._last_seen: dict[DatasetKey, _LastSeenType] = {}

    def find(self, group: str, dataset_key: DatasetKey) -> ScannedDataset:
        """Scan one dataset of the shard at `group`. What cannot be read has a format with a fault."""
        try:
            if dataset_key.path == IDS and not self._file.id.links.exists(IDS.encode()):  # As in nearly every file.
                return _NO_IDS
            path = dataset_path(self._file, group, dataset_key)
            if dataset_key.attribute is not None:
                found = self._attribute(path, dataset_key.attribute)
            else:
                found = self._object(path, group, dataset_key)
            if dataset_key.is_split:
                return self._split_rows(found.format, group, dataset_key)
            as_bytes = dataset_key.is_read_as_bytes(found.format.dtype)
            return found._replace(format=found.format.as_bytes()) if as_bytes else found
        except READ_ERRORS as error:
            return ScannedDataset(DatasetFormat.unreadable(cause_of(error)))

    def _object(self, path: str, group: str, dataset_key: DatasetKey) -> ScannedDataset:
        """Scan a dataset, or what a convention makes of a path that leads to a dataset, a group or nothing."""
        try:
            dataset, dtype, scanned = self._opened(path, dataset_key)
        except ReadError as error:
            is_absent = error.cause.kind is FaultKind.ABSENT
            if not is_absent or not (recognised := self._recognise(self._no_dataset(path, group))):
                raise
            return self._as_recognised(path, dataset_key, recognised)
        found = FoundObject(self._file, path, dtype, attribute_names(dataset), shard=group, notes=self._notes)
        recognised = self._recognise(found)
        if recognised is not None and (recognised.stored_at or recognised.split_rows):
            return self._as_recognised(path, dataset_key, recognised)
        return _with_meaning(scanned or self._dataset(dataset, dataset_key), recognised)

    def _split_rows(self, flat: DatasetFormat, group: str, dataset_key: DatasetKey) -> ScannedDataset:
        """Scan the offsets that cut a dataset of this format into rows."""
        if not flat.shape or flat.variable_length or flat.is_text or flat.is_split:
            raise ReadError(_NOT_FLAT)
        name = dataset_key.row_splits or dataset_key.row_ends or ""
        path = dataset_path(self._file, group, DatasetKey(name, or_at_root=dataset_key.or_at_root))
        stored = row_offsets.read_offsets(self._file, path, self.links)
        if dataset_key.row_splits:
            offsets = row_offsets.from_row_splits(stored, name, flat.shape[0])
        else:
            offsets = row_offsets.from_row_ends(stored, flat.shape[0])
        dataset_format = DatasetFormat(
            (len(offsets) - 1,), flat.dtype, None, variable_length=True, meaning=flat.meaning, is_split=True
        )
        return ScannedDataset(dataset_format, inline_bytes=offsets.tobytes())

    def _opened(self, path: str, dataset_key: DatasetKey) -> tuple[h5d.DatasetID, np.dtype[Any], ScannedDataset | None]:
        """A dataset and its type, and its scan too if that is quick."""
        if last_seen := self._last_seen.get(dataset_key):
            with contextlib.suppress(*READ_ERRORS):
                dataset = h5d.open(self._file.id, path.encode())
                if scanned := self._of_last_seen_type(dataset, last_seen):
                    return dataset, last_seen.h5py_dtype, scanned
        dataset = open_dataset(self._file, path)
        return dataset, dataset.dtype, None

    def _no_dataset(self, path: str, shard: str) -> FoundObject:
        """What a convention is shown of a path that leads to a group, or to nothing."""
        try:
            group = h5g.open(self._file.id, path.encode(errors="surrogateescape"))
        except READ_ERRORS:
            return FoundObject(self._file, path, shard=shard, notes=self._notes)
        self.links.note_file_of(group)
        return FoundObject(
            self._file, path, None, attribute_names(group), is_group=True, shard=shard, notes=self._notes
        )

    def _as_recognised(self, path: str, dataset_key: DatasetKey, recognised: Recognised) -> ScannedDataset:
        """Scan an object whose values a convention keeps elsewhere."""
        if recognised.derived_shape is not None:
            return _with_meaning(ScannedDataset(DatasetFormat.derived(recognised.derived_shape)), recognised)
        if (rows := recognised.split_rows) is not None:
            dtype = np.lib.format.drop_metadata(rows.dtype)  # type: ignore[attr-defined,unused-ignore]
            dataset_format = DatasetFormat(rows.shape, dtype, None, is_split=True)
            return _with_meaning(ScannedDataset(dataset_format, inline_bytes=rows.offsets.tobytes()), recognised)
        dataset = open_dataset(self._file, stored_path(path, recognised.stored_at))
        return _with_meaning(self._dataset(dataset, dataset_key), recognised)

    def _dataset(self, dataset: h5d.DatasetID, dataset_key: DatasetKey) -> ScannedDataset:
        dataset_format, table = describe(dataset, self._file, self.links, dataset_key.member)
        if dataset_key.inline:
            return _whole(dataset, dataset_format)
        if dataset_format.is_text and dataset_format.shape in ((), (1,)) and dataset_key.member is None:
            return _inline(h5py.Dataset(dataset)[...])
        if not (dataset_format.needs_h5py or dataset_format.in_heap or dataset_format.chunks or self._user_block):
            self._last_seen[dataset_key] = _LastSeenType(dataset.get_type(), dataset_format.dtype, dataset.dtype)
        return ScannedDataset(dataset_format, table)

    def _of_last_seen_type(self, dataset: h5d.DatasetID, last_seen: _LastSeenType) -> ScannedDataset | None:
        """A quick scan of a written, contiguous dataset of the type last seen, or None for any other.

        It needs few calls of HDF5, and most datasets in files with a group for each sample are such.
        """
        # Only contiguous storage in an HDF5 file has an offset.
        offset = dataset.get_offset()
        if offset is None or h5f.get_name(dataset) != self._name or not dataset.get_type().equal(last_seen.type):
            return None
        space, size = dataset.get_space(), dataset.get_storage_size()
        if not 0 < size == space.get_simple_extent_npoints() * last_seen.dtype.itemsize <= self._end - offset:
            return None
        return ScannedDataset(
            DatasetFormat(space.shape, last_seen.dtype, None), np.array([[offset, size, 0]], np.int64)
        )

    def _attribute(self, path: str, name: str) -> ScannedDataset:
        holder = self._file.get(path)
        if holder is None or name not in holder.attrs:
            raise ReadError(_NO_ATTRIBUTE)
        self.links.note_file_of(holder.id)
        value = read_attribute(holder, name)
        if isinstance(value, h5py.Empty):
            raise ReadError(_NO_ATTRIBUTE)
        found = FoundObject(self._file, path, h5a.open(holder.id, name.encode()).dtype, is_attribute=True)
        return _with_meaning(_inline(np.asarray(value)), self._recognise(found))


def stored_path(path: str, stored_at: str | None) -> str:
    """The path of the dataset that holds the values of the object at `path`."""
    return path if stored_at is None else posixpath.normpath(f"{path}/{stored_at}")


def _with_meaning(scanned: ScannedDataset, recognised: Recognised | None) -> ScannedDataset:
    if recognised is None:
        return scanned
    return scanned._replace(format=replace(scanned.format, meaning=recognised.meaning, stored_at=recognised.stored_at))


def _whole(dataset: h5d.DatasetID, dataset_format: DatasetFormat) -> ScannedDataset:
    if math.prod(dataset_format.shape) * dataset_format.dtype.itemsize > _MOST_INLINE_BYTES:
        problem = f"it has shape {dataset_format.shape}, which is too large for a list of episodes"
        raise ReadError(Cause(FaultKind.SHAPE, problem))
    return _inline(h5py.Dataset(dataset)[...])


def _inline(values: np.ndarray[Any, Any]) -> ScannedDataset:
    """A dataset whose values are kept in the index."""
    if values.dtype.kind in "OS":
        values = as_text(values)
    if values.dtype.hasobject:
        raise ReadError(
            Cause(FaultKind.VALUE, "it holds references or sequences of varying length, which do not make a tensor")
        )
    dtype = np.lib.format.drop_metadata(values.dtype)  # type: ignore[attr-defined,unused-ignore]
    return ScannedDataset(DatasetFormat(values.shape, dtype, None, inline=True), inline_bytes=values.tobytes())
