"""Samples that a table lists: each line names a file, a dataset or group in it, and perhaps a row."""

from __future__ import annotations

import os
import posixpath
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
from tensorgen.tables.table import Table, load_table
from tensorgen.util.arrays import Integers
from tensorgen.util.file_names import full_name

_USUAL_NAMES = {"file": ("file", "filename", "file_name", "path"), "dataset": ("dataset",), "row": ("row",)}


@dataclass(frozen=True)
class TableSamples:
    """The samples that a table lists, one for each of its rows, as `Samples.from_table` reads them.

    It gives discovery its files and its layout, and afterwards narrows the sample index to the listed samples.
    """

    table: Table
    #: For each row of the table: the file, the dataset or group in it ("" for none), and the row of that, if any.
    files: list[str]
    groups: list[str]
    rows: Integers | None

    @classmethod
    def read(
        cls, source: Any, file: Any, dataset: str | None, row: str | None, within: str, folder: Any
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
        if table.has(file) or not storage_for(file).is_listed(os.path.expanduser(file)):
            table_folder = os.path.dirname(table.title) if table.lines is not None else ""
            base = os.path.expanduser(table_folder if folder is None else folder)
            names = _required(table, file)
            paths = {name: full_name(os.path.expanduser(name), base) for name in set(names)}
            files = [paths[name] for name in names]
        else:
            files = [full_name(os.path.expanduser(file))] * len(table)
        names = [""] * len(table) if dataset is None else _required(table, dataset)
        groups = [group_path(posixpath.join(within, name.lstrip("/"))) for name in names]
        samples = cls(table, files, groups, None if row is None else _row_numbers(table, row))
        samples._require_distinct()
        return samples

    @property
    def file_set(self) -> FileSet:
        listed: dict[str, dict[str, None]] = {}
        for file, group in zip(self.files, self.groups, strict=True):
            listed.setdefault(file, {})[group] = None
        return FileSet(
            list(listed), None, {file: list(groups) for file, groups in listed.items()} if any(self.groups) else None
        )

    @property
    def layout(self) -> ResolvedLayout:
        if self.rows is not None:
            return "rows"
        return Groups() if any(self.groups) else "files"

    def applied_to(self, sample_index: SampleIndex) -> tuple[SampleIndex, Integers, list[Fault]]:
        """Narrow a sample index to the listed samples.

        Returns the new index, the sample numbers in the table's order, and a fault for each line that names a row past
        its dataset's end.
        """
        index = sample_index.shards
        number_of = {shard: number for number, shard in enumerate(zip(index.paths, index.groups, strict=True))}
        shards = np.array([number_of.get(shard, -1) for shard in zip(self.files, self.groups, strict=True)])
        rows = np.zeros_like(shards) if self.rows is None else self.rows
        counts = np.where(shards < 0, 0, sample_index.locator.counts[shards])
        faults = []
        for line in np.flatnonzero(rows >= counts).tolist():
            file, group = self.files[line], self.groups[line]
            keys = sample_index.id_names.key(file, group), sample_index.id_names.key(file, "")
            if not any(key in sample_index.left_out for key in keys):  # What is left out has a fault already.
                text = f"{self.table.title}, {self.table.at(line)} names row {rows[line]}, of {counts[line]}"
                faults.append(Fault(file, group or None, None, Cause(FaultKind.UNREADABLE, text)))
        kept = np.flatnonzero(rows < counts)
        numbers = sample_index.locator.starts[shards[kept]] + rows[kept]
        order = np.argsort(numbers)
        narrowed = replace(
            sample_index, population=RangeSet.of(numbers[order]), table=self.table, table_rows=kept[order]
        )
        return narrowed, numbers, faults

    def _require_distinct(self) -> None:
        first: dict[tuple[str, str, int], int] = {}
        rows = [0] * len(self.files) if self.rows is None else self.rows.tolist()
        for number, (file, group, row) in enumerate(zip(self.files, self.groups, rows, strict=True)):
            earlier = first.setdefault((file, group, row), number)
            if earlier != number:
                hint = "" if self.rows is not None else " If its lines are rows of that, name their column with row=."
                raise ConfigError(
                    f"{self.table.title}, {self.table.at(number)} names the same sample as {self.table.at(earlier)}: "
                    f"{group or '/'!r} in {file}.{hint}"
                )


def _required(table: Table, name: str) -> list[str]:
    """The cells of a column in which none may be empty."""
    keys = table.keys(table.number(name))
    if "" in keys:
        raise ConfigError(f"{table.title}, {table.at(keys.index(''))} has nothing in the column {name!r}.")
    return keys


def _row_numbers(table: Table, name: str) -> Integers:
    """The cells of a column in which each must be a row's number."""
    values, absent = table.values(table.number(name))
    rows, changed = cast(values, np.dtype(np.int64))
    wrong = absent | (rows < 0) | (changed if changed is not None else False)
    if wrong.any():
        first_wrong = int(wrong.argmax())
        cell = table.columns[table.number(name)][first_wrong]
        raise ConfigError(f"{table.title}, {table.at(first_wrong)}: {cell!r} in the column {name!r} is no row number.")
    return rows
