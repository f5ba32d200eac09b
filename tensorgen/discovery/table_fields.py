"""The values of a field from a table, or from the files' names, for each sample."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorgen.discovery.id_levels import IdLevel, levels_of
from tensorgen.errors import ConfigError
from tensorgen.fields.field import Field, as_field
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.samples.table_source import TableSource
from tensorgen.tables import row_index
from tensorgen.tables.cells import ColumnValues, keys_of
from tensorgen.tables.columns import batches, has_character
from tensorgen.tables.id_matcher import IdMatcher
from tensorgen.tables.join import has_index_name, id_column, match_column, rows_of
from tensorgen.tables.known_ids import HashedIds, encode_all
from tensorgen.tables.row_index import INDEX
from tensorgen.tables.table import KEYS, Table, load_table, plain_name
from tensorgen.util.arrays import Array, Integers

_CURE = (
    "Name the column of ids with on=, take the ids from a stored field with id= or by=, "
    "or join by position with on='row'."
)


class _Positions(NamedTuple):
    """The things that a table with no ids may have a row for: the samples, the shards or the files."""

    #: The position of each of `among`, or None if that is its own index.
    of_each: Integers | None
    #: As in `TableSource`.
    among: RangeSet | None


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
        is_listing = source_spec.table is None and sample_index.table_rows is not None
        # The values to look up are read first, so that the memory for that is free again for the table.
        by_level = None if source_spec.by is None or is_listing else self._level_of(as_field(source_spec.by))
        table = self._table(sample_index.table if source_spec.table is None else source_spec.table, field)
        numbers = [table.number(name) for name in source_spec.columns] or [_only_column(table, source_spec.on)]
        columns = [table.values(number, text=_wants_text(field, table, number)) for number in numbers]
        among: RangeSet | None
        if source_spec.table is None and sample_index.table_rows is not None:  # The table that lists the samples.
            table_rows, among = sample_index.table_rows, sample_index.population
        else:
            table_rows, among = self._join(field, table, numbers, columns, by_level)
        return [
            TableSource(f"{table.names[number]} of {table.title}", *values, table_rows, among)
            for number, values in zip(numbers, columns, strict=True)
        ]

    def _join(
        self, field: Field, table: Table, numbers: list[int], columns: list[ColumnValues], by_level: IdLevel | None
    ) -> tuple[Integers, RangeSet | None]:
        """Join by a column of ids, or else by position. Gives `TableSource`'s `table_rows` and `among`."""
        source_spec = field._source_spec
        if source_spec.by is not None:
            hint = as_field(source_spec.by)._source_spec.name
        else:
            hint = self._sample_index.given_ids.name if self._sample_index.given_ids else ""
        if source_spec.on != "row":
            keyed = table
            if source_spec.on == INDEX and not table.has(INDEX):
                keyed = row_index.index_of(table, numbers) or table
            levels = self._levels(keyed) if by_level is None else [by_level]
            matchers = [level.matcher for level in levels]
            if source_spec.on == INDEX and source_spec.by is None:
                column = keyed.number(INDEX)
                joined = None if match_column(keyed, column, matchers).hits else self._by_index(keyed, column)
                if joined is not None:
                    return joined
            match = id_column(keyed, source_spec.on, numbers, matchers, re.split("[/@]", hint)[-1], _CURE)
            if match is not None:
                level = levels[match.level]
                return rows_of(table, match, level.matcher, columns), level.among
        if source_spec.by is not None:
            raise ConfigError(f"No column of {table.title} holds the values of {hint!r}. Name it with on=.")
        joined = self._by_position(table)
        if source_spec.on is None and (
            warning := row_index.reordering_warning(table, numbers, self._sample_index.table)
        ):
            self._sample_index.warn_once(warning)
        return joined

    def _table(self, source: Any, field: Field) -> Table:
        """Load a table, unless it is already loaded with the columns that this field names."""
        source_spec = field._source_spec
        wanted = list(source_spec.columns)
        is_own_index = source_spec.on == INDEX and hasattr(source, "iloc")
        if source_spec.on is not None and source_spec.on != "row" and not is_own_index:
            wanted.append(source_spec.on)
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if key not in self._tables or not all(map(self._tables[key].has, wanted)):
            self._tables[key] = load_table(source, wanted)
        return self._tables[key]

    def _level_of(self, by: Field) -> IdLevel:
        """The values of a field, as the ids that a table is keyed by."""
        values = self._read(by)
        encoded = encode_all(key_batches(values, "by"), len(values))
        return IdLevel(IdMatcher(HashedIds.of_encoded(encoded)), self._among)

    def _levels(self, table: Table) -> list[IdLevel]:
        """The ids that a table may be keyed by, where its field has no `by`."""
        sample_index = self._sample_index
        ids_lack_row_suffix = (
            sample_index.locator.one_sample_per_shard
            or sample_index.given_ids is not None
            or sample_index.repacked_ids is not None
        )
        may_name_samples = ids_lack_row_suffix or any(has_character(column, ":") for column in table.columns)
        return levels_of(sample_index, with_samples=may_name_samples)

    def _positions_by_count(self, table: Table) -> dict[int, _Positions]:
        """What a table may be joined to by position, by the number of rows that each needs. The samples come first."""
        sample_index = self._sample_index
        if sample_index.table_rows is not None:
            return {len(sample_index.table): _Positions(sample_index.table_rows, sample_index.population)}
        if sample_index.locator.layout == "files":
            file_order = {path: number for number, path in enumerate(sample_index.id_names.file_set.files)}
            return {
                len(file_order): _Positions(np.array([file_order[path] for path in sample_index.shards.paths]), None)
            }
        if sample_index.left_out:
            raise ConfigError(
                f"{table.title} cannot be joined by position, since some samples are left out: "
                f"{next(iter(sample_index.left_out.values()))}"
            )
        by_count = {len(sample_index.population): _Positions(None, sample_index.population)}
        if sample_index.locator.layout != "rows":
            by_count.setdefault(len(sample_index.shards), _Positions(None, None))
        return by_count

    def _by_position(self, table: Table) -> tuple[Integers, RangeSet | None]:
        """Join a table that has a row for each sample or each shard, in order. Its length says which."""
        by_count = self._positions_by_count(table)
        if len(table) not in by_count:
            has_gaps = table.index is not None and table.columns[0] is table.index and len(table) < max(by_count)
            hint = " If it was filtered, and its index has the samples' positions, pass on='index'." if has_gaps else ""
            raise ConfigError(
                f"{table.title} is joined by position, since no column of ids is named or found. So it must have a "
                f"row for each of the {next(iter(by_count)):,} samples, but it has {len(table):,}. "
                f"If it has ids, name their column with on=.{hint}"
            )
        positions, among = by_count[len(table)]
        return np.arange(len(table)) if positions is None else positions, among

    def _by_index(self, table: Table, column: int) -> tuple[Integers, RangeSet | None] | None:
        """Join by a column that holds each row's position, or its index in the table that lists the samples.

        Gives None unless there is just one way to read it so.
        """
        numbers = row_index.whole_numbers(row_index.only_column(table, column))
        if numbers is None:
            return None
        by_count = self._positions_by_count(table)
        listing = self._sample_index.table
        listed = None if listing is None else row_index.whole_numbers(row_index.index_of(listing))
        readings = []
        for count, (positions, among) in by_count.items():
            if listed is not None:
                rows = row_index.rows_with(numbers, listed)
            else:
                # With gaps, a file does not show whether it counts from 0, as pandas does, or from 1, as R does.
                may_have_gaps = table.lines is None and len(table) not in by_count
                rows = row_index.rows_at(numbers, count, may_have_gaps=may_have_gaps)
            if rows is not None:
                readings.append((rows if positions is None else rows[positions], among))
        return readings[0] if len(readings) == 1 else None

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


def key_batches(values: Array, argument: str) -> Iterator[list[str]]:
    """A field's one value for each sample, as batches of ids. `argument` is what an error calls the field."""
    if values.size != len(values) or values.dtype.hasobject or values.dtype.names:
        raise ConfigError(f"{argument} must have one number or string for each sample, not shape {values.shape[1:]}.")
    return map(keys_of, batches(values.ravel()))


def as_keys(values: Array, argument: str) -> list[str]:
    """The same ids as one list."""
    return [key for batch in key_batches(values, argument) for key in batch]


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
    if on == INDEX and len(others) > 1 and (has_index_name(table, 0) or table.columns[0] is table.index):
        others = [number for number in others if number]
    if len(others) != 1:
        raise ConfigError(f"Name the column of {table.title} with column=. It has {', '.join(map(repr, table.names))}.")
    return others[0]
