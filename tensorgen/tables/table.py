"""`Table`, and loading one from a CSV or TSV file, a mapping or a DataFrame."""

from __future__ import annotations

import difflib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.tables.cells import BadCell, ColumnValues, as_values, decimal_marks, keys_of, require_no_thousands
from tensorgen.tables.columns import SEPARATOR, Cells, TextColumn, as_column, batches, has_character
from tensorgen.tables.delimited import CsvRow, CsvRows, read_csv
from tensorgen.util.arrays import Array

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
    columns: list[Cells]
    #: For a file, the line of each row.
    lines: Array | None = None
    #: For a file, what separates its cells.
    delimiter: str = ""
    #: For a DataFrame or a Series of pandas, its index. Unless that only counts the rows, it is the first column too.
    index: Cells | None = None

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
        if any(_differ(self.columns[other], self.columns[columns[0]]) for other in columns[1:]):
            raise ConfigError(f"{self.title} has {len(columns)} columns named {name!r}, which differ. Rename one.")
        return columns[0]

    def has_any(self, column: int, names: Iterable[Any]) -> bool:
        """Whether any of these names is a cell of the column."""
        return not set(names).isdisjoint(self.keys(column))

    def keys(self, column: int) -> Iterator[str]:
        """A column's cells as ids."""
        cells = self.columns[column]
        if isinstance(cells, TextColumn):
            return map(str.strip, cells)
        return itertools.chain.from_iterable(map(keys_of, batches(cells)))

    def values(self, column: int, *, text: bool = False) -> ColumnValues:
        """A column as an array."""
        mark = None if text else self._decimal_mark(self.columns[column])
        try:
            if mark is None and self.delimiter == ";" and not text:
                require_no_thousands(self.columns[column])
            return as_values(self.columns[column], mark, text=text)
        except BadCell as error:
            raise ConfigError(f"{self.title}, {self.at(error.row)}, column {self.names[column]!r}: {error}.") from None

    def _decimal_mark(self, cells: Cells) -> str | None:
        """A column's decimal mark, as its own cells tell it, or else the whole table's. None if it is unknown."""
        has_comma = has_character(cells, ",")
        if not has_comma and not has_character(cells, "."):
            return "."  # Either would give the same values.
        marks = decimal_marks(cells) or self._marks
        # Semicolons are what spreadsheets write where the comma marks decimals.
        if not marks and self.delimiter == ";" and has_comma:
            return ","
        return next(iter(marks)) if len(marks) == 1 else None

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that any column proves. Only a file may have a decimal comma."""
        return {mark for column in self.columns for mark in decimal_marks(column)} if self.delimiter else {"."}


def _differ(one: Cells, other: Cells) -> bool:
    return any(first != second for first, second in zip(batches(one), batches(other), strict=True))


def load_table(source: Any, wanted: Sequence[str]) -> Table:
    """Load a table. `wanted` names some of its columns, by which a file's header is told from a title."""
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_file(os.path.expanduser(os.fspath(source)), wanted)
    if hasattr(source, "columns") and hasattr(source, "__getitem__"):
        return _from_frame(source)
    if hasattr(source, "items"):
        table = _from_mapping([key for key, _ in source.items()], [value for _, value in source.items()], wanted)
        is_series = hasattr(source, "iloc") and table.names[0] == KEYS
        return replace(table, index=table.columns[0]) if is_series else table
    raise ConfigError(f"A table must be a CSV or TSV file, a mapping or a DataFrame, not {source!r:.100}.")


def _from_file(path: str, wanted: Sequence[str]) -> Table:
    names = set(map(plain_name, wanted))

    def hits(cells: list[str]) -> int:
        return len(names.intersection(map(plain_name, cells)))

    parsed = read_csv(path, lambda cells: hits(cells) > 0)
    first_rows = list(itertools.islice(parsed.rows, _ROWS_SEARCHED_FOR_HEADER))
    if not first_rows:
        raise ConfigError(f"The table {path} is empty.")
    header_line, header = first_rows[_header_row(first_rows, hits)]
    width = len(header)
    body = parsed.from_line(header_line + 1).without_copies_of(header).without("# ", lambda row: _is_remark(row, width))
    if not body.batches:
        raise ConfigError(f"The table {path} has a header, but no rows.")
    if all((batch.widths == width + 1).all() and all(batch.column(width)) for batch in body.batches):
        header = ["", *header]  # R writes no name over its row names.
    _require_no_more_cells(path, body, len(header))
    return Table(path, header, list(map(body.column, range(len(header)))), body.lines(), body.delimiter)


def _require_no_more_cells(path: str, body: CsvRows, width: int) -> None:
    """Refuse a row that has a value past the header's end."""
    for batch in body.batches:
        if any(column.strip(SEPARATOR) for column in batch.packed[width:]):
            row = next(row for row in batch.rows() if any(row.cells[width:]))
            raise ConfigError(
                f"{path}, line {row.line}: it has {len(row.cells)} cells, but the header has {width}. "
                f"Put quotation marks around any value that holds {body.delimiter!r}."
            )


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
    if not hasattr(frame, "iloc"):
        return Table("The DataFrame", list(map(str, names)), [as_column(frame[name]) for name in names])
    columns = [as_column(frame.iloc[:, number]) for number in range(len(names))]
    index = as_column(frame.index)
    if frame.index.name is not None or _differ(index, range(len(frame))):
        names, columns = [frame.index.name or "", *names], [index, *columns]
    return Table("The DataFrame", list(map(str, names)), columns, index=index)


def _from_mapping(keys: list[Any], values: list[Any], wanted: Sequence[str]) -> Table:
    """The table of a mapping: from ids to records, from names to columns, or from ids to values."""
    if values and all(isinstance(value, Mapping) for value in values):
        names = list(dict.fromkeys(name for value in values for name in value))
        columns: list[Cells] = [[value.get(name) for value in values] for name in names]
        return Table("The mapping", [KEYS, *map(str, names)], [keys, *columns])
    all_lists = all(isinstance(value, list | tuple | range | np.ndarray) for value in values)
    if all_lists and set(map(plain_name, wanted)) & {plain_name(str(key)) for key in keys}:
        lengths = set(map(len, values))
        if len(lengths) > 1:
            raise ConfigError(f"The columns of a table must have one length, not {sorted(lengths)}.")
        return Table("The mapping", list(map(str, keys)), list(map(as_column, values)))
    return Table("The mapping", [KEYS, wanted[0] if len(wanted) == 1 else VALUES], [keys, values])
