"""What a scan notes of a convention: a way of storing data, on top of HDF5, that some field of work has agreed on.

This package knows no convention. It shows each object that it scans to a `Recogniser`, and keeps the answer.
"""

from __future__ import annotations

import contextlib
import json
import posixpath
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g

from tensorgen.faults import READ_ERRORS
from tensorgen.util.arrays import Array, DType, Integers, Shape
from tensorgen.util.string_arrays import as_text


@dataclass(frozen=True)
class Meaning:
    """What one shard says that a dataset's stored values stand for. It is part of the dataset's format."""

    #: The name of the convention.
    convention: str
    #: What that convention has noted, as JSON.
    text: str

    def __post_init__(self) -> None:
        # Thousands of files may each list the same genes.
        object.__setattr__(self, "text", sys.intern(self.text))

    def __reduce__(self) -> tuple[Any, ...]:
        return Meaning, (self.convention, self.text)

    @classmethod
    def of(cls, convention: str, **details: Any) -> Meaning:
        return cls(convention, json.dumps(details))

    def details(self) -> dict[str, Any]:
        """The details, parsed anew."""
        details: dict[str, Any] = json.loads(self.text)
        return details


class SplitRows(NamedTuple):
    """Rows that lie end to end in other datasets, as those of a sparse matrix do."""

    #: The shape and the type that they have as one dataset.
    shape: Shape
    dtype: DType
    #: Where each row starts, and then where the last one ends, as `row_offsets.checked_offsets` gives them.
    offsets: Integers


class Recognised(NamedTuple):
    """A convention's answer for an object that follows it."""

    meaning: Meaning
    #: The dataset to read, if that is not the object itself, by its path from the object.
    stored_at: str | None = None
    split_rows: SplitRows | None = None
    #: Its shape, if it has no dataset of its own, and a `DerivedSource` makes it from its companions.
    derived_shape: Shape | None = None


@dataclass(frozen=True)
class FoundObject:
    """What a field's path leads to in one shard: a dataset, one of its attributes, a group, or nothing."""

    file: h5py.File
    #: In the file, with no slash at its start.
    path: str
    #: The type of the dataset or the attribute, as h5py has it. None for a group or for nothing.
    dtype: DType | None = None
    #: The names of the attributes of the dataset or the group.
    attributes: frozenset[str] = frozenset()
    is_group: bool = False
    #: Whether the path in `file` is that of the attribute's holder.
    is_attribute: bool = False
    #: The group of the shard that it was looked for in, which is "" for a whole file.
    shard: str = ""
    #: What conventions keep for as long as the file is being scanned, so as to work it out once.
    notes: dict[Any, Any] = field(default_factory=dict)

    @property
    def is_dataset(self) -> bool:
        return self.dtype is not None and not self.is_attribute

    @cached_property
    def opened(self) -> Any:
        """The dataset or the group, in h5py."""
        return self.at(".")

    def at(self, path: str) -> Any:
        """The dataset or the group at a path from here, such as "../categories", or None."""
        return self.file.get(posixpath.normpath(f"/{self.path}/{path}").encode(errors="surrogateescape"))

    def text(self, attribute: str) -> str | None:
        """One of its attributes, if that is there and is one string."""
        return text_attribute(self.opened, attribute) if attribute in self.attributes else None


#: Says which convention an object follows, if any. It raises `ReadError` for one that must not be read.
Recogniser = Callable[[FoundObject], Recognised | None]


def attribute_names(holder: h5d.DatasetID | h5g.GroupID) -> frozenset[str]:
    names: list[bytes] = []
    with contextlib.suppress(*READ_ERRORS):  # Damaged attributes are no reason to refuse the values.
        if h5a.get_num_attrs(holder):
            h5a.iterate(holder, names.append)
    return frozenset(name.decode(errors="surrogateescape") for name in names)


def text_attribute(holder: Any, name: str) -> str | None:
    """An attribute of an h5py dataset or group, if it is there and is one string."""
    value = holder.attrs.get(name)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else None


def listed_values(values: Array) -> list[Any]:
    """Stored names or numbers as a list, which JSON can hold."""
    listed: list[Any] = (as_text(values) if values.dtype.kind in "OS" else values).ravel().tolist()
    return listed
