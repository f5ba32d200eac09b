"""Listing the datasets of a file, for inference and for error messages."""

from __future__ import annotations

import itertools
from collections import deque
from typing import NamedTuple

import h5py

from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError
from tensorgen.hdf5.repacked import IDS
from tensorgen.util.arrays import Shape

MOST_LINKS = 5000


class CatalogEntry(NamedTuple):
    """One dataset of a `Catalog`. Its shape is None if HDF5 gives it a null dataspace."""

    name: str
    shape: Shape | None
    dtype: str


class Catalog(NamedTuple):
    """The names, shapes and types of the datasets below one group of a file."""

    #: The file, or a group in it, in words.
    path: str
    entries: list[CatalogEntry]
    #: False if the file has more than `MOST_LINKS` links, of which the shallowest are listed.
    complete: bool
    attributes: tuple[str, ...]


def list_datasets(file: h5py.File, path: str, top: str = "") -> Catalog:
    """Walk the file below `top`, breadth first. Each group is entered once, so links in a cycle do no harm."""
    entries = []
    if top and top not in file:
        raise ReadError(Cause(FaultKind.UNREADABLE, "the file has no such group or dataset"))
    root = file[top or "/"]
    where = f"{top!r} in {path}" if top else path
    if isinstance(root, h5py.Dataset):
        return Catalog(where, [_entry(".", root)], True, tuple(root.attrs))
    groups = deque([("", root)])
    seen = {root.id}
    budget = MOST_LINKS
    while groups and budget > 0:
        prefix, group = groups.popleft()
        for name in itertools.islice(group, budget):
            budget -= 1
            try:
                child = group[name]
                if isinstance(child, h5py.Dataset):
                    entries.append(_entry(prefix + name, child))
                elif isinstance(child, h5py.Group) and child.id not in seen:
                    seen.add(child.id)
                    groups.append((f"{prefix}{name}/", child))
            except READ_ERRORS:
                continue  # A link that leads nowhere, or a type that NumPy does not have.
    entries = [entry for entry in entries if entry.name != IDS]
    return Catalog(where, entries, budget > 0, tuple(root.attrs))


def _entry(name: str, dataset: h5py.Dataset) -> CatalogEntry:
    return CatalogEntry(
        name, None if dataset.shape is None else dataset.shape + dataset.dtype.shape, dataset.dtype.base.name
    )
