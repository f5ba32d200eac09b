"""Samples that a table lists: each line names a file, a dataset or group in it, and perhaps a row."""

from __future__ import annotations

import os
import posixpath
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import (
    Cause,
    Fault,
    FaultKind,
)
from tensorgen.fields.casting import cast
from tensorgen.samples.file_set import FileSet
from tensorgen.samples.layouts import Groups, group_path
from tensorgen.samples.locator import ResolvedLayout
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.tables.table import Table, load_table
from tensorgen.util.arrays import Integers

_USUAL_NAMES = {"file": ("file", "filename", "file_name", "path"), "dataset": ("dataset",), "row": ("row",)}


@dataclass(frozen=True)
class TableSamples:
    table: Table
    files: list[str]
    groups: list[str]
    rows: Integers | None

    @classmethod
    def read(
        cls, source: Any, file: Any, dataset: str | None, row: str | None, within: str, folder: Any
    ) -> TableSamples:
        given = {"file": None if file is None else os.fspath(file), "dataset": dataset, "row": row}
        table = load_table(
            source, [name for key, value in given.items() for name in ([value] if value else _USUAL_NAMES[key])]
        )
        file, dataset, row = (value or next(filter(table.has, _USUAL_NAMES[key]), None) for key, value in given.items())
        if not len(table):
            raise ConfigError(f"{table.title} has no rows.")
        if file is None:
            raise ConfigError(f"Name the file, or the column of {table.title} that holds the files, with file=.")
        if table.has(file) or not os.path.lexists(os.path.expanduser(file)):
            beside = os.path.dirname(table.title) if table.lines is not None else ""
            base = os.path.expanduser(beside if folder is None else folder)
            names = _required(table, file)
            paths = {name: os.path.abspath(os.path.join(base, os.path.expanduser(name))) for name in set(names)}
            files = [paths[name] for name in names]
        else:
            files = [os.path.abspath(os.path.expanduser(file))] * len(table)
        names = [""] * len(table) if dataset is None else _required(table, dataset)
        groups = [group_path(posixpath.join(within, name.lstrip("/"))) for name in names]
        lines = cls(table, files, groups, None if row is None else _row_numbers(table, row))
        lines._require_distinct()
        return lines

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
        return "rows" if self.rows is not None else Groups() if any(self.groups) else "files"

    def applied_to(self, sample_index: SampleIndex) -> tuple[SampleIndex, Integers, list[Fault]]:
        """The frame with only these samples, their numbers in the table's order, and the lines past a dataset's end."""
        place = {
            shard: number
            for number, shard in enumerate(zip(sample_index.shards.paths, sample_index.shards.groups, strict=True))
        }
        shards = np.array([place.get(shard, -1) for shard in zip(self.files, self.groups, strict=True)])
        rows = np.zeros_like(shards) if self.rows is None else self.rows
        counts = np.where(shards < 0, 0, sample_index.locator.counts[shards])
        faults = [
            Fault(
                file,
                group or None,
                None,
                Cause(
                    FaultKind.UNREADABLE, f"{self.table.title}, {self.table.at(n)} names row {rows[n]}, of {counts[n]}"
                ),
            )
            for n in np.flatnonzero(rows >= counts).tolist()
            for file, group in [(self.files[n], self.groups[n])]
            if not {sample_index.id_names.key(file, group), sample_index.id_names.key(file, "")}
            & sample_index.left_out.keys()
        ]
        kept = np.flatnonzero(rows < counts)
        numbers = sample_index.locator.starts[shards[kept]] + rows[kept]
        order = np.argsort(numbers)
        return (
            replace(sample_index, population=RangeSet.of(numbers[order]), table=self.table, table_rows=kept[order]),
            numbers,
            faults,
        )

    def _require_distinct(self) -> None:
        first: dict[tuple[str, str, int], int] = {}
        rows = [0] * len(self.files) if self.rows is None else self.rows.tolist()
        for number, sample in enumerate(zip(self.files, self.groups, rows, strict=True)):
            if (earlier := first.setdefault(sample, number)) != number:
                hint = "" if self.rows is not None else " If its lines are rows of that, name their column with row=."
                raise ConfigError(
                    f"{self.table.title}, {self.table.at(number)} names the same sample as {self.table.at(earlier)}: "
                    f"{sample[1] or '/'!r} in {sample[0]}.{hint}"
                )


def _required(table: Table, name: str) -> list[str]:
    keys = table.keys(table.number(name))
    if "" in keys:
        raise ConfigError(f"{table.title}, {table.at(keys.index(''))} has nothing in the column {name!r}.")
    return keys


def _row_numbers(table: Table, name: str) -> Integers:
    values, absent = table.values(table.number(name))
    rows, changed = cast(values, np.dtype(np.int64))
    wrong = absent | (rows < 0) | (changed if changed is not None else False)
    if wrong.any():
        cell = table.columns[table.number(name)][at := int(wrong.argmax())]
        raise ConfigError(f"{table.title}, {table.at(at)}: {cell!r} in the column {name!r} is no row number.")
    return rows
