"""`Table`, and loading one from a CSV or TSV file, a mapping or a DataFrame."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.tables.cells import BadCell, ColumnValues, as_key, as_values, decimal_marks, require_no_thousands
from tensorgen.tables.delimited import CsvRow, read_csv

#: The name of the column that holds a mapping's keys, and of that which holds its plain values.
KEYS, VALUES = "(key)", "(value)"

# How many of a file's first rows are searched for its header.
_ROWS_SEARCHED_FOR_HEADER = 200


def plain_name(name: str) -> str:
    """A column's name, as it is compared."""
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("#").strip().casefold())


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of unconverted cells, the same whether they came from a file, a mapping or a DataFrame.

    The trainer loads one at start-up, for labels, for a list of samples or for a list of ids.
    """

    #: What messages call it. For a file, its path.
    title: str
    names: list[str]
    columns: list[Sequence[Any]]
    #: For a file, the line of each row.
    lines: list[int] | None = None
    #: For a file, what separates its cells.
    delimiter: str = ""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def at(self, row: int) -> str:
        """What messages call a row."""
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def label(self, column: int) -> str:
        """What messages call a column."""
        return repr(self.names[column]) if self.names[column] else f"number {column + 1}"

    def has(self, name: str) -> bool:
        return plain_name(name) in map(plain_name, self.names)

    def number(self, name: str) -> int:
        """The number of the column with this name, or else with the same `plain_name`."""
        columns = [column for column, other in enumerate(self.names) if other == name]
        columns = columns or [
            column for column, other in enumerate(self.names) if plain_name(other) == plain_name(name)
        ]
        if not columns:
            near = difflib.get_close_matches(name, self.names, 1)
            listed = ", ".join(map(repr, self.names[:30]))
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise ConfigError(f"{self.title} has no column {name!r}.{hint} It has {listed}.")
        if any(list(self.columns[other]) != list(self.columns[columns[0]]) for other in columns[1:]):
            raise ConfigError(f"{self.title} has {len(columns)} columns named {name!r}, which differ. Rename one.")
        return columns[0]

    def has_any(self, column: int, names: Iterable[Any]) -> bool:
        """Whether any of these names is a cell of the column."""
        return not set(names).isdisjoint(self.keys(column))

    def keys(self, column: int) -> list[str]:
        """A column's cells as ids."""
        return [as_key(cell) for cell in self.columns[column]]

    def values(self, column: int, *, text: bool = False) -> ColumnValues:
        """A column as an array. Its decimal mark is told from its own cells, or else from the whole table's."""
        marks = decimal_marks(self.columns[column]) or self._marks
        mark = next(iter(marks)) if len(marks) == 1 else None
        # Semicolons are what spreadsheets write where the comma marks decimals.
        if not marks and self.delimiter == ";" and any("," in cell for cell in self.columns[column]):
            mark = ","
        try:
            if mark is None and self.delimiter == ";" and not text:
                require_no_thousands(self.columns[column])
            return as_values(self.columns[column], mark, text=text)
        except BadCell as error:
            raise ConfigError(f"{self.title}, {self.at(error.row)}, column {self.names[column]!r}: {error}.") from None

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that any column proves. Only a file may have a decimal comma."""
        return {mark for column in self.columns for mark in decimal_marks(column)} if self.delimiter else {"."}


def load_table(source: Any, wanted: Sequence[str]) -> Table:
    """Load a table. `wanted` names some of its columns, by which a file's header is told from a title."""
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_file(os.path.expanduser(os.fspath(source)), wanted)
    if hasattr(source, "columns") and hasattr(source, "__getitem__"):
        return _from_frame(source)
    if hasattr(source, "items"):
        return _from_mapping(list(source.items()), wanted)
    raise ConfigError(f"A table must be a CSV or TSV file, a mapping or a DataFrame, not {source!r:.100}.")


def _from_file(path: str, wanted: Sequence[str]) -> Table:
    names = set(map(plain_name, wanted))

    def hits(cells: list[str]) -> int:
        return len(names.intersection(map(plain_name, cells)))

    rows, delimiter = read_csv(path, lambda cells: hits(cells) > 0)
    if not rows:
        raise ConfigError(f"The table {path} is empty.")
    top = _header_row(rows[:_ROWS_SEARCHED_FOR_HEADER], hits)
    header = rows[top].cells
    body = [row for row in rows[top + 1 :] if row.cells != header and not _is_remark(row, len(header))]
    if not body:
        raise ConfigError(f"The table {path} has a header, but no rows.")
    if all(len(row.cells) == len(header) + 1 and row.cells[-1] for row in body):
        header = ["", *header]  # R writes no name over its row names.
    for row in body:
        if any(row.cells[len(header) :]):
            raise ConfigError(
                f"{path}, line {row.line}: it has {len(row.cells)} cells, but the header has {len(header)}. "
                f"Put quotation marks around any value that holds {delimiter!r}."
            )
    columns: list[Sequence[Any]] = [
        [row.cells[number] if number < len(row.cells) else "" for row in body] for number in range(len(header))
    ]
    return Table(path, header, columns, [row.line for row in body], delimiter)


def _header_row(rows: list[CsvRow], hits: Callable[[list[str]], int]) -> int:
    """Find the header: the fullest of the rows that name the most wanted columns.

    A title may name a column too. It is then narrower than the header, or above it with no data between.
    """
    scores = [(hits(row.cells), _filled(row)) for row in rows]
    most_hits, _ = max(scores)
    if not most_hits:  # The first row that is as full as one from the middle.
        return next(number for number, row in enumerate(rows) if _filled(row) >= _filled(rows[len(rows) // 2]))
    top = scores.index(max(scores))
    for number in range(top + 1, min(top + 4, len(rows))):
        if any(cell[:1].isdigit() for cell in rows[number].cells) or rows[number].cells == rows[top].cells:
            break
        if scores[number] == scores[top]:
            top = number
    return top


def _filled(row: CsvRow) -> int:
    return sum(map(bool, row.cells))


def _is_remark(row: CsvRow, width: int) -> bool:
    """Whether a row is a comment, and not data whose first cell happens to start like one."""
    return row.cells[0].startswith("# ") and (width == 1 or len(row.cells) != width or _filled(row) == 1)


def _from_frame(frame: Any) -> Table:
    """The table of a DataFrame. An index that is more than row numbers becomes the first column."""
    names = list(frame.columns)
    is_pandas = hasattr(frame, "iloc")
    series = [frame.iloc[:, number] if is_pandas else frame[name] for number, name in enumerate(names)]
    if is_pandas and (frame.index.name is not None or list(frame.index) != list(range(len(frame)))):
        names, series = [frame.index.name or "", *names], [frame.index, *series]
    return Table("The DataFrame", list(map(str, names)), [list(column) for column in series])


def _from_mapping(items: list[tuple[Any, Any]], wanted: Sequence[str]) -> Table:
    """The table of a mapping: from ids to records, from names to columns, or from ids to values."""
    keys, values = [key for key, _ in items], [value for _, value in items]
    if values and all(isinstance(value, Mapping) for value in values):
        names = list(dict.fromkeys(name for value in values for name in value))
        columns: list[Sequence[Any]] = [[value.get(name) for value in values] for name in names]
        return Table("The mapping", [KEYS, *map(str, names)], [keys, *columns])
    all_lists = all(isinstance(value, list | tuple | range | np.ndarray) for value in values)
    if all_lists and set(map(plain_name, wanted)) & {plain_name(str(key)) for key in keys}:
        lengths = set(map(len, values))
        if len(lengths) > 1:
            raise ConfigError(f"The columns of a table must have one length, not {sorted(lengths)}.")
        return Table("The mapping", list(map(str, keys)), [list(value) for value in values])
    return Table("The mapping", [KEYS, wanted[0] if len(wanted) == 1 else VALUES], [keys, values])
