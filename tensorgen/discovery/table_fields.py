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
from tensorgen.tables.cells import as_key
from tensorgen.tables.join import IdMatcher, id_column, rows_of
from tensorgen.tables.table import KEYS, Table, load_table, plain_name
from tensorgen.util.arrays import Array, Integers

_CURE = (
    "Name the column of ids with on=, take the ids from a stored field with id= or by=, "
    "or join by position with on='row'."
)


class IdLevel(NamedTuple):
    """Something that a table's ids may name. There is an id for each of the samples `among`, or for each shard."""

    matcher: IdMatcher
    among: RangeSet | None


def levels_of(sample_index: SampleIndex, among: RangeSet, *, with_samples: bool = True) -> list[IdLevel]:
    """The samples, then their episodes or volumes, and then their files."""
    levels = [IdLevel(IdMatcher(sample_index.ids(among.to_array())), among)] if with_samples else []
    if not sample_index.locator.one_sample_per_shard or sample_index.given_ids is not None or not with_samples:
        levels.append(IdLevel(IdMatcher(sample_index.names), None))
    if any(sample_index.shards.groups):
        levels.append(
            IdLevel(IdMatcher([sample_index.id_names.stems[path] for path in sample_index.shards.paths]), None)
        )
    return levels


class TableJoiner:
    """Joins tables to the samples `among` a frame's. `read` gives a field's value for each of those."""

    def __init__(self, sample_index: SampleIndex, among: RangeSet, read: Callable[[Field], Array]) -> None:
        self._sample_index = sample_index
        self._among = among
        self._read = read
        self._tables: dict[Any, Table] = {}

    def __call__(self, field: Field) -> list[TableSource]:
        place, processing, sample_index = field._source_spec, field._processing, self._sample_index
        if place.kind == "filename":
            return [self._file_names(place.pattern)]
        if place.table is None and sample_index.table is None:
            raise ConfigError(f"The field of the column {place.name!r} needs table=.")
        by_position = place.on == "row"
        table = self._table(sample_index.table if place.table is None else place.table, field)
        numbers = [table.number(name) for name in place.columns] or [_only_column(table, place.on)]
        names = isinstance(processing.classes, tuple) and isinstance(processing.classes[0], str)
        text = (processing.dtype is not None and processing.dtype.kind == "U") or any(
            isinstance(s, str) for s in processing.sentinels
        )
        columns = [
            table.values(n, text=text or (names and table.has_any(n, processing.classes or ()))) for n in numbers
        ]
        entries, among = sample_index.table_rows, sample_index.population
        if place.table is not None or entries is None:
            levels = [] if by_position else self._levels(field, table)
            hint = sample_index.given_ids.name if sample_index.given_ids else ""
            hint = hint if place.by is None else as_field(place.by)._source_spec.name
            matchers = [level.matcher for level in levels]
            match = (
                None
                if by_position
                else id_column(table, place.on, numbers, matchers, re.split("[/@]", hint)[-1], _CURE)
            )
            if match is None and place.by is not None:
                raise ConfigError(f"No column of {table.title} holds the values of {hint!r}. Name it with on=.")
            if match is None:
                entries, among = self._by_position(table)  # type: ignore[assignment]
            else:
                matcher, among = levels[match.level]  # type: ignore[assignment]
                entries = rows_of(table, match, matcher, columns)
        assert entries is not None
        return [
            TableSource(f"{table.names[number]} of {table.title}", *values, entries, among)
            for number, values in zip(numbers, columns, strict=True)
        ]

    def _table(self, source: Any, field: Field) -> Table:
        place = field._source_spec
        wanted = [*place.columns, *([place.on] if place.on not in (None, "row") else [])]
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if key not in self._tables or not all(map(self._tables[key].has, wanted)):
            self._tables[key] = load_table(source, wanted)
        return self._tables[key]

    def _levels(self, field: Field, table: Table) -> list[IdLevel]:
        sample_index = self._sample_index
        if field._source_spec.by is not None:
            return [IdLevel(IdMatcher(as_keys(self._read(as_field(field._source_spec.by)), "by")), self._among)]
        # There may be a billion rows, whose ids are not made for a table that has none like them.
        plain = (
            sample_index.locator.one_sample_per_shard
            or sample_index.given_ids is not None
            or sample_index.repacked_ids is not None
        )
        possible = plain or any(":" in cell for column in table.columns for cell in column if isinstance(cell, str))
        return levels_of(sample_index, sample_index.population, with_samples=possible)

    def _by_position(self, table: Table) -> tuple[Integers, RangeSet | None]:
        sample_index, files = self._sample_index, self._sample_index.id_names.file_set.files
        shards = len(sample_index.shards)
        if sample_index.table_rows is not None:
            counts = {len(sample_index.table): (sample_index.table_rows, sample_index.population)}
        elif sample_index.locator.layout == "files":
            place = {path: number for number, path in enumerate(files)}
            counts = {len(files): (np.array([place[path] for path in sample_index.shards.paths]), None)}  # type: ignore[dict-item]
        elif sample_index.left_out:
            raise ConfigError(
                f"{table.title} cannot be joined by position, since some samples are left out: "
                f"{next(iter(sample_index.left_out.values()))}"
            )
        else:
            counts = {len(sample_index.population): (np.arange(len(table)), sample_index.population)}
            if sample_index.locator.layout != "rows":
                counts.setdefault(shards, (np.arange(shards), None))  # type: ignore[arg-type]
        if len(table) not in counts:
            raise ConfigError(
                f"{table.title} is joined by position, since no column of ids is named or found. So it must have a "
                f"row for each of the {next(iter(counts)):,} samples, but it has {len(table):,}. "
                "If it has ids, name their column with on=."
            )
        return counts[len(table)]

    def _file_names(self, pattern: str | None) -> TableSource:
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
        values, absent = np.array([name or "" for name in names]), np.array([name is None for name in names])
        return TableSource("the file's name", values, absent, shards.files.searchsorted(shards.file_of_shard), None)


def as_keys(values: Array, argument: str) -> list[str]:
    """One value for each sample, as text."""
    if values.size != len(values) or values.dtype.hasobject or values.dtype.names:
        raise ConfigError(f"{argument} must have one number or string for each sample, not shape {values.shape[1:]}.")
    return [as_key(value) for value in values.ravel().tolist()]


def _only_column(table: Table, on: str | None) -> int:
    """The column that is meant where none is named."""
    others = [n for n, name in enumerate(table.names) if name != KEYS and plain_name(name) != plain_name(on or "\0")]
    if len(others) != 1:
        raise ConfigError(f"Name the column of {table.title} with column=. It has {', '.join(map(repr, table.names))}.")
    return others[0]
