"""Finding the columns of a frame or a series that pandas has stored, in its fixed format or its table format."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5t

from tensorgen.conventions.plain_pickle import plain_data
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.hdf5.bit_fields import read_attribute, readable
from tensorgen.hdf5.meaning import text_attribute

#: The values of the attribute "pandas_type" that mark a store's group.
STORE_TYPES = frozenset({"frame", "series", "frame_table", "series_table"})
#: The types of columns that are not stored as they are delivered, besides times. Any other has NumPy's name.
TEXT, CATEGORY, PICKLED = "text", "category", "object"

_RENAME = "Give the columns names that are text, with frame.rename(columns=str), and write it again"


class Column(NamedTuple):
    """One column of a store, or one level of its index, and where its values lie."""

    #: Its label as text. The labels of a MultiIndex are joined by slashes.
    name: str
    type: str
    #: The dataset that holds it, in the store's group. None if the store has no rows.
    dataset: str | None
    #: The member of that dataset's records, and the place along the last axis, where there is either.
    member: str | None = None
    position: int | None = None
    #: For a categorical, the name of each code.
    categories: list[Any] | None = None
    #: For text, the string that stands for a missing one.
    missing_text: str | None = None


class Store:
    """One store's group, as a scan reads it. What is damaged raises `ReadError`."""

    def __init__(self, group: h5py.Group) -> None:
        self._group = group
        pandas_type = text_attribute(group, "pandas_type") or ""
        self.is_table = pandas_type.endswith("_table")
        self.is_series = pandas_type.startswith("series")
        self.encoding = _text(group, "encoding") or "UTF-8"

    @cached_property
    def rows(self) -> int:
        with _as_read_error():
            if self.is_table:
                return len(self._group["table"])
            axis = self._index_axis
            labels = self._group[f"{axis}_label0" if self._level_count(axis) else axis]
            if "shape" in labels.attrs:  # pandas stores a stand-in for an empty array.
                return 0
            if labels.dtype.hasobject:  # The whole index is one pickle.
                arrays = (each for name, each in self._group.items() if name.endswith("values"))
                return next((len(each) for each in arrays if not each.dtype.hasobject), 0)
            return len(labels)

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Its columns by name, in the frame's order."""
        with _as_read_error():
            if self.is_series and not self.is_table:
                name = _name(_value(self._group, "name"), "values")
                return {name: self._array_column(name, "values", None)}
            if self.is_table:
                ((axis, labels),) = _value(self._group, "non_index_axes")
                if axis != 1:
                    problem = "the store was written with axes=, so that each of its records is a column"
                    raise ReadError(Cause(FaultKind.UNREADABLE, problem, "Write it again without axes="))
                names = [name for name in map(_name, labels) if name not in self._table_levels]
            else:
                names = self._labels("axis0")
            stored = {column.name: column for column in self._stored_columns}
            if len(set(names)) < len(names):
                repeated = next(name for name in names if names.count(name) > 1)
                cure = "Give each column a name of its own, and write it again"
                raise ReadError(Cause(FaultKind.UNREADABLE, f"the store has two columns named {repeated!r}", cure))
            return {name: stored[name] for name in names}

    @cached_property
    def index_names(self) -> list[str]:
        """The name of each level of its index. Those that have none are called as `reset_index` calls them."""
        with _as_read_error():
            if self.is_table:
                info = _value(self._group, "info") or {}
                return self._table_levels or [_name(info.get("index", {}).get("index_name"), "index")]
            axis = self._index_axis
            levels = [self._group[f"{axis}_level{level}"] for level in range(self._level_count(axis))]
            names = [_name(_value(each, "name"), f"level_{level}") for level, each in enumerate(levels)]
            return names or [_name(_value(self._group[axis], "name"), "index")]

    def index_column(self, name: str) -> Column | None:
        """The level of its index that has this name. An index of one level is also called "index"."""
        names, axis = self.index_names, self._index_axis
        if name not in names and (name != "index" or len(names) > 1):
            return None
        with _as_read_error():
            if self._table_levels:
                return next(column for column in self._stored_columns if column.name == names[names.index(name)])
            if self.is_table:
                table = self._group["table"]
                index_type = _type(table.dtype["index"], _text(table, "index_kind"))
                return Column(name, index_type, "table", "index", missing_text=self._missing_text("index"))
            if not self._level_count(axis):
                return self._array_column(name, axis, None)
            level = names.index(name)
            categories = self._listed(self._group[f"{axis}_level{level}"])
            return Column(name, CATEGORY, f"{axis}_label{level}" if self.rows else None, categories=categories)

    def columns_in(self, dataset: str) -> list[Column]:
        """The columns that one of its datasets holds, in their stored order."""
        with _as_read_error():
            return [column for column in self._stored_columns if column.dataset == dataset]

    @property
    def _index_axis(self) -> str:
        return "index" if self.is_series else "axis1"

    @cached_property
    def _table_levels(self) -> list[str]:
        """In a table, the columns that hold the levels of a MultiIndex."""
        levels = _value(self._group, "levels")
        return list(map(_name, levels)) if isinstance(levels, list) else []

    @cached_property
    def _stored_columns(self) -> list[Column]:
        if self.is_table:
            if _text(self._group["table"], "index_kind") == "date":
                problem = "the store's index holds dates, in a type that HDF5 does not support"
                cure = "Write it again after frame.index = pd.to_datetime(frame.index)"
                raise ReadError(Cause(FaultKind.UNREADABLE, problem, cure))
            return [column for member in _value(self._group, "values_cols") for column in self._member_columns(member)]
        columns = []
        for block in range(_value(self._group, "nblocks")):
            names = self._labels(f"block{block}_items")
            first = self._array_column("", f"block{block}_values", len(names))
            columns += _side_by_side(first, names)
        return columns

    def _member_columns(self, member: str) -> list[Column]:
        """The columns in one member of a table's records."""
        table = self._group["table"]
        dtype, names = table.dtype[member], list(map(_name, _value(table, f"{member}_kind")))
        if (dtype.shape or (1,)) != (len(names),):
            raise ValueError(f"{member!r} has shape {dtype.shape}, but {len(names)} names")
        column_type, position = _type(dtype.base, _text(table, f"{member}_dtype")), 0 if dtype.shape else None
        first = Column("", column_type, "table", member, position, missing_text=self._missing_text(member))
        if _text(table, f"{member}_meta") == CATEGORY:
            # pandas writes no list for a column that has no categories.
            listed = self._group.get(f"meta/{member}/meta/table")
            first = first._replace(type=CATEGORY, categories=[] if listed is None else self._listed(listed, "values"))
        return _side_by_side(first, names)

    def _missing_text(self, member: str) -> str | None:
        """The string that stands for a missing one, in a member of a table's records.

        pandas 3.1 chooses one for each member, or none if nothing is missing. Before, all columns had the same, and the
        index always had "nan".
        """
        own = _text(self._group["table"], f"{member}_nan_rep")
        if own is not None:
            return own or None
        if member == "index":
            return "nan"
        has_own = _value(self._group, "data_col_nan_rep") or (
            member in self._table_levels and _value(self._group, "mi_level_nan_rep")
        )
        return None if has_own else _text(self._group, "nan_rep")

    def _array_column(self, name: str, path: str, width: int | None) -> Column:
        """The first column in a dataset of the fixed format, which has `width` of them if it is a block."""
        dataset = self._group[path]
        if dataset.dtype.hasobject:
            return Column(name, PICKLED, path)
        declared = _text(dataset, "value_type") or _text(dataset, "kind")
        if not self.rows:
            return Column(name, declared or dataset.dtype.name, None)
        # A block of times with a zone has one column, and may have no second axis.
        if dataset.shape != (self.rows, width) and (dataset.shape != (self.rows,) or width not in (None, 1)):
            raise ValueError(f"{path!r} has shape {dataset.shape}, for {self.rows:,} rows of {width or 1}")
        is_boolean = dataset.id.get_type().get_class() == h5t.BITFIELD
        column_type = _type(dataset.dtype, "bool" if is_boolean else declared)
        position = 0 if dataset.ndim == 2 else None
        return Column(name, column_type, path, position=position, missing_text=_text(dataset, "nan_rep") or None)

    def _level_count(self, axis: str) -> int:
        """How many levels an axis of the fixed format has, or 0 if it is no MultiIndex."""
        return int(_value(self._group, f"{axis}_nlevels") or 0)

    def _labels(self, axis: str) -> list[str]:
        """The names along an axis of the fixed format."""
        if not self._level_count(axis):
            return list(map(_name, self._listed(self._group[axis], are_labels=True)))
        levels = []
        for level in range(self._level_count(axis)):
            labels = [*self._listed(self._group[f"{axis}_level{level}"], are_labels=True), np.nan]
            levels.append([labels[code] for code in self._listed(self._group[f"{axis}_label{level}"])])
        return list(map(_name, zip(*levels, strict=True)))

    def _listed(self, dataset: h5py.Dataset, member: str | None = None, *, are_labels: bool = False) -> list[Any]:
        """The text or the numbers in a dataset, or in a member of its records."""
        if dataset.dtype.hasobject:
            cure = _RENAME if are_labels else "Give each level of the index one type, and write it again"
            raise ReadError(Cause(FaultKind.UNREADABLE, "the store's labels are pickled, and are never loaded", cure))
        if "shape" in dataset.attrs:
            return []
        stored = readable(dataset.id)[...]
        values = stored if member is None else stored[member]
        declared = _text(dataset, "kind" if member is None else f"{member}_dtype")
        listed_type = _type(values.dtype, declared)
        if listed_type == TEXT:
            return [each.decode(self.encoding, "replace") for each in values.tolist()]
        if is_time(listed_type):
            if are_labels:
                raise ReadError(Cause(FaultKind.UNREADABLE, "the store's columns are labelled with times", _RENAME))
            return [each * nanoseconds_in(listed_type) for each in values.tolist()]
        return list(values.astype(listed_type).tolist())


def is_time(column_type: str) -> bool:
    return column_type.startswith(("datetime64", "timedelta64"))


def nanoseconds_in(time_type: str) -> int:
    """The length of a type's unit of time."""
    unit, count = np.datetime_data(time_type)
    return int(np.timedelta64(count, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload,unused-ignore]


def _side_by_side(first: Column, names: list[str]) -> list[Column]:
    """The columns of a block, which are all like its first."""
    return [
        first._replace(name=name, position=None if first.position is None else position)
        for position, name in enumerate(names)
    ]


def _type(stored: np.dtype[Any], declared: str | None) -> str:
    """A column's type, from that of its dataset and from what pandas says of it."""
    if stored.kind == "S":
        return TEXT
    if declared is not None and is_time(declared):
        kind, _, details = declared.partition("[")  # As in "datetime64[ns, UTC]".
        return f"{kind}[{details.rstrip(']').partition(',')[0] or 'ns'}]"
    return "bool" if declared == "bool" else stored.name


def _name(label: Any, default: str = "None") -> str:
    """A label as text."""
    labels = label if isinstance(label, tuple) else (label,)
    if not all(isinstance(each, str | int | float | None) for each in labels):
        raise ReadError(Cause(FaultKind.UNREADABLE, "the store has labels that are neither text nor numbers", _RENAME))
    return default if label is None else "/".join(map(str, labels))


def _value(holder: Any, attribute: str) -> Any:
    """An attribute as PyTables means it, which pickles whatever HDF5 has no type for. None if it is absent."""
    value = read_attribute(holder, attribute) if attribute in holder.attrs else None
    if isinstance(value, h5py.Empty):
        return ""
    if not isinstance(value, bytes):
        return value.item() if isinstance(value, np.generic) else value
    if value.endswith(b".") and holder.attrs.get_id(attribute).get_type().get_cset() == h5t.CSET_ASCII:
        with contextlib.suppress(ValueError):
            return plain_data(value)
    return value.decode(errors="replace")


def _text(holder: Any, attribute: str) -> str | None:
    value = _value(holder, attribute)
    return value if isinstance(value, str) else None


@contextlib.contextmanager
def _as_read_error() -> Iterator[None]:
    """Report a store whose parts are absent or do not fit together."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as error:
        problem = "it is marked as a pandas store, but is not laid out as one"
        raise ReadError(Cause(FaultKind.UNREADABLE, problem, detail=f" ({error})")) from None
