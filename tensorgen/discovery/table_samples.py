"""Samples that a table lists: each line names a file, a dataset or group in it, and perhaps a row."""

from __future__ import annotations

import itertools
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, Fault, FaultKind
from tensorgen.fields.casting import cast
from tensorgen.samples.file_set import FileSet
from tensorgen.samples.layouts import Groups, group_path
from tensorgen.samples.locator import ResolvedLayout
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.storage.registry import storage_for
from tensorgen.tables.columns import cell_at
from tensorgen.tables.table import Table, load_table
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.file_names import full_name
from tensorgen.util.urls import Access, told_apart, url_scheme

_USUAL_NAMES = {"file": ("file", "filename", "file_name", "path"), "dataset": ("dataset",), "row": ("row",)}


@dataclass(frozen=True)
class TableSamples:
    """The samples that a table lists, one for each of its rows, as `Samples.from_table` reads them.

    It gives discovery its files and its layout, and afterwards narrows the sample index to the listed samples.
    """

    table: Table
    #: The shards that it names, in order of first mention: a file, and the dataset or group in it ("" for none).
    shards: list[tuple[str, str]]
    #: For each row of the table: which of those it names, and the row of that, if any.
    shard_of_row: Array
    rows: Integers | None

    @classmethod
    def read(
        cls, source: Any, file: Any, dataset: str | None, row: str | None, within: str, folder: Any, access: Access
    ) -> TableSamples:
        """Load the table and check it. The arguments are those of `Samples.from_table`."""
        given = {"file": None if file is None else os.fspath(file), "dataset": dataset, "row": row}
        wanted: list[str] = []
        for key, value in given.items():
            wanted += [value] if value else _USUAL_NAMES[key]
        table = load_table(source, wanted)
        file, dataset, row = (value or next(filter(table.has, _USUAL_NAMES[key]), None) for key, value in given.items())
        if not len(table):
            raise ConfigError(f"{table.title} has no rows.")
        if file is None:
            raise ConfigError(f"Name the file, or the column of {table.title} that holds the files, with file=.")
        has_files = table.has(file) or not (url_scheme(file) or storage_for(file).is_listed(os.path.expanduser(file)))
        base: Any = ""
        if has_files:
            table_folder = os.path.dirname(table.title) if table.lines is not None else ""
            base = os.path.expanduser(table_folder if folder is None else folder)
        file_names = _required(table, file) if has_files else itertools.repeat(file, len(table))
        dataset_names = itertools.repeat("", len(table)) if dataset is None else _required(table, dataset)
        spellings, spelling_of_row = _numbered(zip(file_names, dataset_names, strict=True))
        names = list(dict.fromkeys(name for name, _ in spellings))
        full_names = told_apart([full_name(os.path.expanduser(name), base, access) for name in names])
        distinct = {name: name for name in full_names}  # A URL's version is noted on one object.
        paths = {name: distinct[full] for name, full in zip(names, full_names, strict=True)}
        shards, shard_of_spelling = _numbered(
            (paths[file_name], group_path(posixpath.join(within, name.lstrip("/")))) for file_name, name in spellings
        )
        rows = None if row is None else _row_numbers(table, row)
        samples = cls(table, shards, shard_of_spelling[spelling_of_row], rows)
        samples._require_distinct()
        return samples

    @property
    def file_set(self) -> FileSet:
        listed: dict[str, list[str]] = {}
        for file, group in self.shards:
            listed.setdefault(file, []).append(group)
        return FileSet(list(listed), None, listed if self._has_groups else None)

    @property
    def _has_groups(self) -> bool:
        return any(group for _, group in self.shards)

    @property
    def layout(self) -> ResolvedLayout:
        if self.rows is not None:
            return "rows"
        return Groups() if self._has_groups else "files"

    def applied_to(self, sample_index: SampleIndex) -> tuple[SampleIndex, list[Fault]]:
        """Narrow a sample index to the listed samples.

        Returns the new index, and a fault for each line that names a row past its dataset's end.
        """
        index, locator = sample_index.shards, sample_index.locator
        number_of = {shard: number for number, shard in enumerate(zip(index.paths, index.groups, strict=True))}
        shards = np.array([number_of.get(shard, -1) for shard in self.shards])
        counts = np.where(shards < 0, 0, locator.counts[shards])
        rows = self._rows_or_zeros
        is_past_end = rows >= counts[self.shard_of_row]
        faults = []
        for line in np.flatnonzero(is_past_end).tolist():
            shard = self.shard_of_row[line]
            file, group = self.shards[shard]
            keys = sample_index.id_names.key(file, group), sample_index.id_names.key(file, "")
            if not any(key in sample_index.left_out for key in keys):  # What is left out has a fault already.
                text = f"{self.table.title}, {self.table.at(line)} names row {rows[line]}, of {counts[shard]}"
                faults.append(Fault(file, group or None, None, Cause(FaultKind.UNREADABLE, text)))
        numbers = locator.starts[shards][self.shard_of_row]
        numbers += rows
        numbers[is_past_end] = len(locator)  # So that they sort last.
        kept_count = len(numbers) - int(is_past_end.sum())
        table_rows = np.argsort(numbers)[:kept_count]
        numbers.sort()
        population = _runs_of(numbers[:kept_count])
        return replace(sample_index, population=population, table=self.table, table_rows=table_rows), faults

    @property
    def _rows_or_zeros(self) -> Integers:
        return np.broadcast_to(np.int64(0), len(self.table)) if self.rows is None else self.rows

    def _require_distinct(self) -> None:
        order = np.lexsort((self._rows_or_zeros, self.shard_of_row))
        is_repeat = _equals_previous(self._rows_or_zeros[order]) & _equals_previous(self.shard_of_row[order])
        if not is_repeat.any():
            return
        later_rows, earlier_rows = order[1:][is_repeat], order[:-1][is_repeat]
        later, earlier = later_rows.min(), earlier_rows[later_rows.argmin()]
        file, group = self.shards[self.shard_of_row[later]]
        hint = "" if self.rows is not None else " If its lines are rows of that, name their column with row=."
        raise ConfigError(
            f"{self.table.title}, {self.table.at(later)} names the same sample as {self.table.at(earlier)}: "
            f"{group or '/'!r} in {file}.{hint}"
        )


def _equals_previous(values: Array) -> Array:
    return np.asarray(values[1:] == values[:-1])


def _runs_of(ascending: Integers) -> RangeSet:
    """`RangeSet.of`, in little memory where most numbers are consecutive."""
    is_edge = np.ones(len(ascending) + 1, bool)
    is_edge[1:-1] = np.diff(ascending) != 1
    return RangeSet(ascending[is_edge[:-1]], np.flatnonzero(is_edge))


def _numbered(pairs: Iterable[tuple[str, str]]) -> tuple[list[tuple[str, str]], Array]:
    """The distinct pairs in order of first mention, and for each of the given ones its number among those."""
    number_of: defaultdict[tuple[str, str], int] = defaultdict(itertools.count().__next__)
    numbers = np.fromiter(map(number_of.__getitem__, pairs), np.int64)
    return list(number_of), numbers.astype(np.min_scalar_type(len(number_of)))


def _required(table: Table, name: str) -> Iterable[str]:
    """The cells of a column in which none may be empty."""
    column = table.number(name)
    if not all(table.keys(column)):
        row = next(row for row, key in enumerate(table.keys(column)) if not key)
        raise ConfigError(f"{table.title}, {table.at(row)} has nothing in the column {name!r}.")
    return table.keys(column)


def _row_numbers(table: Table, name: str) -> Integers:
    """The cells of a column in which each must be a row's number."""
    values, absent = table.values(table.number(name))
    rows, changed = cast(values, np.dtype(np.int64))
    wrong = absent | (rows < 0) | (changed if changed is not None else False)
    if wrong.any():
        first_wrong = int(wrong.argmax())
        cell = cell_at(table.columns[table.number(name)], first_wrong)
        raise ConfigError(
            f"{table.title}, {table.at(first_wrong)}: {cell!r} in the column {name!r} is not a row number."
        )
    return rows
