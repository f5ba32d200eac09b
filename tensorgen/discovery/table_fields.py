"""The values of a field from a table, or from the files' names, for each sample."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.fields.field import Field, as_field
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.samples.table_source import TableSource
from tensorgen.tables.cells import ColumnValues, as_key
from tensorgen.tables.join import IdMatcher, id_column, rows_of
from tensorgen.tables.table import KEYS, Table, load_table, plain_name
from tensorgen.util.arrays import Array, Integers

_CURE = (
    "Name the column of ids with on=, take the ids from a stored field with id= or by=, "
    "or join by position with on='row'."
)


class IdLevel(NamedTuple):
    """One kind of thing that a table's ids may name: samples, shards or files."""

    matcher: IdMatcher
    #: The samples that the matcher has an id for. None if it has one for each shard.
    among: RangeSet | None


def levels_of(sample_index: SampleIndex, among: RangeSet, *, with_samples: bool = True) -> list[IdLevel]:
    """The levels of ids, in the order to try them: the samples, their episodes or volumes, and their files."""
    levels = [IdLevel(IdMatcher(sample_index.ids(among.to_array())), among)] if with_samples else []
    if not sample_index.locator.one_sample_per_shard or sample_index.given_ids is not None or not with_samples:
        levels.append(IdLevel(IdMatcher(sample_index.shard_names), None))
    if any(sample_index.shards.groups):
        levels.append(
            IdLevel(IdMatcher([sample_index.id_names.stems[path] for path in sample_index.shards.paths]), None)
        )
    return levels


class TableJoiner:
    """The maker of value sources for fields from tables and from file names. `bind` calls it with each such field.

    It runs in the trainer, and keeps the tables that it has loaded, so that fields share them.

    Args:
        sample_index: The samples to join to.
        among: Those of them that are in use.
        read: Gives a field's value for each of `among`, for a join with `by=`.
    """

    def __init__(self, sample_index: SampleIndex, among: RangeSet, read: Callable[[Field], Array]) -> None:
        self._sample_index = sample_index
        self._among = among
        self._read = read
        self._tables: dict[Any, Table] = {}

    def __call__(self, field: Field) -> list[TableSource]:
        """A value source for each of the field's columns."""
        source_spec = field._source_spec
        sample_index = self._sample_index
        if source_spec.kind == "filename":
            return [self._file_names(source_spec.pattern)]
        if source_spec.table is None and sample_index.table is None:
            raise ConfigError(f"The field of the column {source_spec.name!r} needs table=.")
        table = self._table(sample_index.table if source_spec.table is None else source_spec.table, field)
        numbers = [table.number(name) for name in source_spec.columns] or [_only_column(table, source_spec.on)]
        columns = [table.values(number, text=_wants_text(field, table, number)) for number in numbers]
        among: RangeSet | None
        if source_spec.table is None and sample_index.table_rows is not None:  # The table that lists the samples.
            table_rows, among = sample_index.table_rows, sample_index.population
        else:
            table_rows, among = self._join(field, table, numbers, columns)
        return [
            TableSource(f"{table.names[number]} of {table.title}", *values, table_rows, among)
            for number, values in zip(numbers, columns, strict=True)
        ]

    def _join(
        self, field: Field, table: Table, numbers: list[int], columns: list[ColumnValues]
    ) -> tuple[Integers, RangeSet | None]:
        """Join by a column of ids, or else by position. Gives `TableSource`'s `table_rows` and `among`."""
        source_spec = field._source_spec
        if source_spec.by is not None:
            hint = as_field(source_spec.by)._source_spec.name
        else:
            hint = self._sample_index.given_ids.name if self._sample_index.given_ids else ""
        if source_spec.on != "row":
            levels = self._levels(field, table)
            matchers = [level.matcher for level in levels]
            match = id_column(table, source_spec.on, numbers, matchers, re.split("[/@]", hint)[-1], _CURE)
            if match is not None:
                level = levels[match.level]
                return rows_of(table, match, level.matcher, columns), level.among
        if source_spec.by is not None:
            raise ConfigError(f"No column of {table.title} holds the values of {hint!r}. Name it with on=.")
        return self._by_position(table)

    def _table(self, source: Any, field: Field) -> Table:
        """Load a table, unless it is already loaded with the columns that this field names."""
        source_spec = field._source_spec
        wanted = list(source_spec.columns)
        if source_spec.on is not None and source_spec.on != "row":
            wanted.append(source_spec.on)
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if key not in self._tables or not all(map(self._tables[key].has, wanted)):
            self._tables[key] = load_table(source, wanted)
        return self._tables[key]

    def _levels(self, field: Field, table: Table) -> list[IdLevel]:
        """The ids that the table may be keyed by: the values of the field's `by`, or else `levels_of`."""
        sample_index = self._sample_index
        if field._source_spec.by is not None:
            return [IdLevel(IdMatcher(as_keys(self._read(as_field(field._source_spec.by)), "by")), self._among)]
        # There may be a billion rows, whose ids are not made for a table that has none like them.
        ids_lack_row_suffix = (
            sample_index.locator.one_sample_per_shard
            or sample_index.given_ids is not None
            or sample_index.repacked_ids is not None
        )
        may_name_samples = ids_lack_row_suffix or any(
            ":" in cell for column in table.columns for cell in column if isinstance(cell, str)
        )
        return levels_of(sample_index, sample_index.population, with_samples=may_name_samples)

    def _by_position(self, table: Table) -> tuple[Integers, RangeSet | None]:
        """Join a table that has a row for each sample or each shard, in order. Its length says which."""
        sample_index = self._sample_index
        files = sample_index.id_names.file_set.files
        shards = len(sample_index.shards)
        by_length: dict[int, tuple[Integers, RangeSet | None]]
        if sample_index.table_rows is not None:
            by_length = {len(sample_index.table): (sample_index.table_rows, sample_index.population)}
        elif sample_index.locator.layout == "files":
            file_order = {path: number for number, path in enumerate(files)}
            by_length = {len(files): (np.array([file_order[path] for path in sample_index.shards.paths]), None)}
        elif sample_index.left_out:
            raise ConfigError(
                f"{table.title} cannot be joined by position, since some samples are left out: "
                f"{next(iter(sample_index.left_out.values()))}"
            )
        else:
            by_length = {len(sample_index.population): (np.arange(len(table)), sample_index.population)}
            if sample_index.locator.layout != "rows":
                by_length.setdefault(shards, (np.arange(shards), None))
        if len(table) not in by_length:
            raise ConfigError(
                f"{table.title} is joined by position, since no column of ids is named or found. So it must have a "
                f"row for each of the {next(iter(by_length)):,} samples, but it has {len(table):,}. "
                "If it has ids, name their column with on=."
            )
        return by_length[len(table)]

    def _file_names(self, pattern: str | None) -> TableSource:
        """The source of a `filename` field: each file's stem, or the pattern's first group or whole match."""
        shards = self._sample_index.shards
        names: list[str | None] = []
        for path in (shards.paths[file] for file in shards.files.tolist()):
            if pattern is None:
                names.append(os.path.splitext(os.path.basename(path))[0])
            else:
                match = re.search(pattern, path if "/" in pattern else os.path.basename(path))
                names.append(match and match[min(match.re.groups, 1)])
        if all(name is None for name in names):
            raise ConfigError(f"filename={pattern!r} matches no file's name, such as {shards.paths[0]}.")
        values = np.array([name or "" for name in names])
        absent = np.array([name is None for name in names])
        return TableSource("the file's name", values, absent, shards.files.searchsorted(shards.file_of_shard), None)


def as_keys(values: Array, argument: str) -> list[str]:
    """A field's one value for each sample, as ids. `argument` is what an error calls the field."""
    if values.size != len(values) or values.dtype.hasobject or values.dtype.names:
        raise ConfigError(f"{argument} must have one number or string for each sample, not shape {values.shape[1:]}.")
    return [as_key(value) for value in values.ravel().tolist()]


def _wants_text(field: Field, table: Table, column: int) -> bool:
    """Whether a column must stay text, even if it reads as numbers: by the field's dtype, sentinels or class names."""
    processing = field._processing
    if processing.dtype is not None and processing.dtype.kind == "U":
        return True
    if any(isinstance(sentinel, str) for sentinel in processing.sentinels):
        return True
    classes = processing.classes
    return isinstance(classes, tuple) and isinstance(classes[0], str) and table.has_any(column, classes)


def _only_column(table: Table, on: str | None) -> int:
    """The column that is meant where none is named."""
    id_name = plain_name(on) if on else None
    others = [number for number, name in enumerate(table.names) if name != KEYS and plain_name(name) != id_name]
    if len(others) != 1:
        raise ConfigError(f"Name the column of {table.title} with column=. It has {', '.join(map(repr, table.names))}.")
    return others[0]
