"""Listing the datasets of a file, for inference and for error messages."""

from __future__ import annotations

import itertools
from collections import deque
from typing import NamedTuple

import h5py

from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError
from tensorgen.hdf5.library_errors import newer_format, why_unopened
from tensorgen.hdf5.repacked import IDS
from tensorgen.util.arrays import Shape

MOST_LINKS = 5000
DANGLING = Cause(FaultKind.NOT_FOLLOWED, "it is a link to something that does not exist, or cannot be opened")
_NO_OBJECT = Cause(FaultKind.UNREADABLE, "the file has no such group or dataset")


class CatalogEntry(NamedTuple):
    """One dataset of a `Catalog`. Its shape is None if HDF5 gives it a null dataspace."""

    name: str
    shape: Shape | None
    dtype: str


class UnopenedEntry(NamedTuple):
    """A name in a `Catalog` that may be a dataset, but does not open or has a type that NumPy lacks."""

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


def list_datasets(file: h5py.File, path: str, top: str = "") -> Catalog:
    """Walk the file below `top`, breadth first. Each group is entered once, so links in a cycle do no harm."""
    try:
        root = file[(top or "/").encode(errors="surrogateescape")]
    except KeyError as error:
        raise ReadError(newer_format(error) or _NO_OBJECT) from None
    where = f"{top!r} in {path}" if top else path
    if isinstance(root, h5py.Dataset):
        return Catalog(where, [_entry(".", root)], True, tuple(root.attrs))
    entries, unopened = [], []
    groups = deque([("", root)])
    seen = {root.id}
    budget = MOST_LINKS
    while groups and budget > 0:
        prefix, group = groups.popleft()
        for link in itertools.islice(group.id, budget):
            budget -= 1
            name = prefix + link.decode(errors="surrogateescape")
            try:
                child = group[link]
                if isinstance(child, h5py.Dataset):
                    entries.append(_entry(name, child))
                elif isinstance(child, h5py.Group) and child.id not in seen:
                    seen.add(child.id)
                    groups.append((f"{name}/", child))
            except READ_ERRORS as error:
                is_link = group.id.links.get_info(link).type != h5py.h5l.TYPE_HARD
                unopened.append(UnopenedEntry(name, DANGLING if is_link else why_unopened(error)))
    entries = [entry for entry in entries if entry.name != IDS]
    return Catalog(where, entries, budget > 0, tuple(root.attrs), tuple(unopened))


def _entry(name: str, dataset: h5py.Dataset) -> CatalogEntry:
    return CatalogEntry(
        name, None if dataset.shape is None else dataset.shape + dataset.dtype.shape, dataset.dtype.base.name
    )
