"""Listing the datasets of a file, for inference and for error messages."""

from __future__ import annotations

import itertools
from collections import deque
from typing import NamedTuple

import h5py

from tensorgen.hdf5.files import READ_ERRORS
from tensorgen.hdf5.index import Shape

MOST_LINKS = 5000


class Entry(NamedTuple):
    name: str
    shape: Shape | None
    dtype: str


class Catalog(NamedTuple):
    path: str
    entries: list[Entry]
    #: False if the file has more than `MOST_LINKS` links, of which the shallowest are listed.
    complete: bool


def list_datasets(file: h5py.File) -> Catalog:
    """Walk the file breadth first. Each group is entered once, so links in a cycle do no harm."""
    entries = []
    groups, seen = deque([("", file["/"])]), {file["/"].id}
    budget = MOST_LINKS
    while groups and budget > 0:
        prefix, group = groups.popleft()
        for name in itertools.islice(group, budget):
            budget -= 1
            try:
                member = group[name]
                if isinstance(member, h5py.Dataset):
                    shape = None if member.shape is None else member.shape + member.dtype.shape
                    entries.append(Entry(prefix + name, shape, member.dtype.base.name))
                elif isinstance(member, h5py.Group) and member.id not in seen:
                    seen.add(member.id)
                    groups.append((f"{prefix}{name}/", member))
            except READ_ERRORS:
                continue  # A link that leads nowhere, or a type that NumPy does not have.
    return Catalog(file.filename, entries, complete=budget > 0)
