"""Listing the datasets of a file, for inference and for error messages."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
from collections import deque
from enum import Enum
from typing import NamedTuple

import h5py

from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError
from tensorgen.hdf5 import dimensions
from tensorgen.hdf5.library_errors import newer_format, why_unopened
from tensorgen.hdf5.meaning import FoundObject, Recogniser, attribute_names
from tensorgen.hdf5.repacked import IDS
from tensorgen.util.arrays import DType, Shape

MOST_LINKS = 5000
DANGLING = Cause(FaultKind.NOT_FOLLOWED, "it is a link to something that does not exist, or cannot be opened")
_NO_OBJECT = Cause(FaultKind.UNREADABLE, "the file has no such group or dataset")
# The groups in which MATLAB keeps the contents of its cells and objects.
_MATLAB_INTERNALS = "#refs#", "#subsystem#"
# The attributes of a group whose children each mean something else, as the columns of anndata's `obs` do.
_MARKS_OF_TABLES = frozenset({"encoding-type", "column-order", "pandas_type", "MATLAB_class"})


class Role(Enum):
    """What an entry of a `Catalog` is to its file. The value is what a listing says of it."""

    DATA = ""
    GROUP = "(a group that is read as one)"
    DIMENSION = "(a dimension)"
    BARE_DIMENSION = "(a dimension with no values)"
    COORDINATES = "(coordinates)"


class CatalogEntry(NamedTuple):
    """One dataset of a `Catalog`, or a group that a convention reads as one."""

    name: str
    #: None if HDF5 gives it a null dataspace.
    shape: Shape | None
    #: For a group, the name of its convention.
    dtype: str
    role: Role = Role.DATA
    #: The name of the dimension scale of its first axis, if that has one.
    first_dimension: str = ""

    @property
    def is_data(self) -> bool:
        return self.role in (Role.DATA, Role.GROUP)


class UnopenedEntry(NamedTuple):
    """A name in a `Catalog` that may be a dataset, but does not open, has a type that NumPy lacks, or is refused."""

    name: str
    #: Its kind is `NOT_FOLLOWED` for a soft or an external link.
    cause: Cause


class Catalog(NamedTuple):
    """The names, shapes and types of the datasets below one group of a file."""

    #: The file, or a group in it, in words.
    path: str
    entries: list[CatalogEntry]
    #: False if the file has more than `MOST_LINKS` links, of which the shallowest are listed.
    complete: bool
    attributes: tuple[str, ...]
    unopened: tuple[UnopenedEntry, ...] = ()
    #: Every dataset as HDF5 has it, with those that are only parts of an entry.
    stored: tuple[CatalogEntry, ...] = ()
    #: The groups whose children are columns or variables, of which none stands for the whole.
    tables: tuple[str, ...] = ()


def list_datasets(file: h5py.File, path: str, top: str, recognise: Recogniser) -> Catalog:
    """Walk the file below `top`, breadth first. Each group is entered once, so links in a cycle do no harm."""
    try:
        root = file[(top or "/").encode(errors="surrogateescape")]
    except KeyError as error:
        raise ReadError(newer_format(error) or _NO_OBJECT) from None
    where = f"{top!r} in {path}" if top else path
    if isinstance(root, h5py.Dataset):
        return Catalog(where, [_entry(".", root)], True, tuple(root.attrs), stored=(_entry(".", root),))
    walk = _Walk(file, top, recognise)
    complete = walk.run(root)
    entries, stored = (walk.with_coordinates(each) for each in (walk.entries, walk.stored))
    return Catalog(where, entries, complete, tuple(root.attrs), tuple(walk.unopened), tuple(stored), tuple(walk.tables))


class _Walk:
    """The state of one call of `list_datasets`."""

    def __init__(self, file: h5py.File, top: str, recognise: Recogniser) -> None:
        self.entries: list[CatalogEntry] = []
        self.stored: list[CatalogEntry] = []
        self.unopened: list[UnopenedEntry] = []
        self.tables: list[str] = []
        self._file = file
        self._top = top
        self._recognise = recognise
        self._coordinates: set[str] = set()

    def run(self, root: h5py.Group) -> bool:
        """List what lies below `root`, and say whether that is all."""
        groups = deque([("", root, True)])
        seen = {root.id}
        budget = MOST_LINKS
        while groups and budget > 0:
            prefix, group, is_listed = groups.popleft()
            for link in itertools.islice(group.id, budget):
                budget -= 1
                name = prefix + link.decode(errors="surrogateescape")
                try:
                    child = group[link]
                    if isinstance(child, h5py.Dataset) and name != IDS:
                        self._add_dataset(name, child, is_listed=is_listed)
                    elif isinstance(child, h5py.Group) and child.id not in seen:
                        seen.add(child.id)
                        groups.append((f"{name}/", child, is_listed and self._add_group(name, child)))
                except READ_ERRORS as error:
                    is_link = group.id.links.get_info(link).type != h5py.h5l.TYPE_HARD
                    if is_listed:
                        self.unopened.append(UnopenedEntry(name, DANGLING if is_link else why_unopened(error)))
        return budget > 0

    def with_coordinates(self, entries: list[CatalogEntry]) -> list[CatalogEntry]:
        """The entries, with those marked that some dataset has named as its coordinates."""
        return [
            entry._replace(role=Role.COORDINATES)
            if entry.role is Role.DATA and self._path(entry.name) in self._coordinates
            else entry
            for entry in entries
        ]

    def _add_dataset(self, name: str, dataset: h5py.Dataset, *, is_listed: bool) -> None:
        entry = _entry(name, dataset)
        attributes = attribute_names(dataset.id)
        if attributes:
            with contextlib.suppress(*READ_ERRORS):  # Damaged attributes are no reason to refuse the values.
                entry = entry._replace(role=_role(dataset), first_dimension=dimensions.first_dimension(dataset))
                self._coordinates.update(dimensions.coordinate_paths(dataset, self._path(name)))
        self.stored.append(entry)
        if not is_listed:
            return
        try:
            self._recognise(FoundObject(self._file, self._path(name), dataset.dtype, attributes, shard=self._top))
        except ReadError as error:
            self.unopened.append(UnopenedEntry(name, error.cause))
        else:
            self.entries.append(entry)

    def _add_group(self, name: str, group: h5py.Group) -> bool:
        """List a group that follows a convention as one entry. Returns whether its children are to be listed."""
        if name in _MATLAB_INTERNALS:
            return False
        attributes = attribute_names(group.id)
        found = FoundObject(self._file, self._path(name), None, attributes, is_group=True, shard=self._top)
        try:
            recognised = self._recognise(found)
        except ReadError as error:
            self.unopened.append(UnopenedEntry(name, error.cause))
            return False
        if recognised is None:
            if attributes & _MARKS_OF_TABLES:
                self.tables.append(name)
            return True
        values = recognised.split_rows or (found.at(recognised.stored_at) if recognised.stored_at else None)
        convention = recognised.meaning.convention
        self.entries.append(CatalogEntry(name, getattr(values, "shape", None), convention, Role.GROUP))
        return False

    def _path(self, name: str) -> str:
        return posixpath.join(self._top, name).lstrip("/")


def _role(dataset: h5py.Dataset) -> Role:
    if not dimensions.is_dimension_scale(dataset):
        return Role.DATA
    return Role.BARE_DIMENSION if dimensions.is_bare_dimension(dataset) else Role.DIMENSION


def plain_type_name(dtype: DType) -> str:
    """A type's name for listings. NumPy would name bytes and records by their bits, as in void2608."""
    return {"S": "bytes", "V": "records" if dtype.names else "opaque"}.get(dtype.kind, dtype.name)


def _entry(name: str, dataset: h5py.Dataset) -> CatalogEntry:
    shape = None if dataset.shape is None else dataset.shape + dataset.dtype.shape
    return CatalogEntry(name, shape, plain_type_name(dataset.dtype.base))
