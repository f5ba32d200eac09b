"""Lists of ids: given as they are, or as a file or a DataFrame with or without a header."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.tables.cells import keys_of, without_point
from tensorgen.tables.columns import SEPARATOR
from tensorgen.tables.delimited import RowBatch, read_csv
from tensorgen.tables.id_matcher import IdMatcher
from tensorgen.tables.join import id_column, names_ids
from tensorgen.tables.known_ids import NO_ROW
from tensorgen.tables.table import Table, load_table


def is_id_list(value: Any) -> bool:
    """Whether `read_ids` could take this: a path, or anything iterable but bytes."""
    return isinstance(value, os.PathLike | Iterable) and not isinstance(value, bytes)


def read_ids(source: Any, levels: Sequence[IdMatcher], hint: str) -> list[str]:
    """The ids of a list, a file or a DataFrame, as they are written.

    Among several columns, theirs is found by the known ids in `levels`, or by `hint`, the name that ids have in the
    files.
    """
    if isinstance(source, str | os.PathLike):
        table = _from_file(os.path.expanduser(os.fspath(source)), levels)
    elif hasattr(source, "columns"):
        table = load_table(source, [])
    elif is_id_list(source):
        keys = keys_of(list(source))
        return sorted(keys) if isinstance(source, set | frozenset) else keys
    else:
        raise ConfigError(f"A list of ids must be a list, a file or a DataFrame, not {source!r:.100}.")
    if not table.names:
        return []
    column = 0
    if len(table.names) > 1:
        match = id_column(table, None, [], levels, hint, "Keep only the column of ids.")
        if match is None:
            raise ConfigError(f"No column of {table.title} holds the samples' ids, such as {levels[0].id_at(0)!r}.")
        column = match.column
    return [key for key in table.keys(column) if key]


def _from_file(path: str, levels: Sequence[IdMatcher]) -> Table:
    """Read a file of ids, which may have a title, a header and other columns, or all its ids on one line."""

    def known_columns(cells: list[str]) -> list[int]:
        is_known = np.any([matcher.find(cells) != NO_ROW for matcher in levels], axis=0)
        return np.flatnonzero(is_known).tolist()  # type: ignore[no-any-return,unused-ignore]

    def has_known_id(batch: RowBatch) -> bool:
        return bool(known_columns(SEPARATOR.join(batch.packed).split(SEPARATOR)))

    parsed = read_csv(path, lambda cells: bool(known_columns(cells)))
    parsed = parsed.without("# ", lambda row: row.cells[0].startswith("# "))
    unknown_batches = list(itertools.takewhile(lambda batch: not has_known_id(batch), parsed.batches))
    if len(unknown_batches) == len(parsed.batches):
        return Table(path, [""], [parsed.column(0)])
    rows = [row for batch in parsed.batches[: len(unknown_batches) + 1] for row in batch.rows()]
    unknown_rows = sum(len(batch.lines) for batch in unknown_batches)
    first = next(number for number in range(unknown_rows, len(rows)) if known_columns(rows[number].cells))
    # Above the first known id, what looks like it is an unknown id, and the rest is a header or a title.
    column = known_columns(rows[first].cells)[-1]
    top = first
    example = rows[first].cells[column]
    while top and _resembles(_cell(rows[top - 1].cells, column), example):
        top -= 1
    body = parsed.from_line(rows[top].line)
    lines, cells = body.lines(), rows[top].cells
    if len(lines) == 1 and len(known_columns(cells)) == _filled(cells) > 1:  # All on one line.
        return Table(path, [""], [cells])
    header = rows[top - 1].cells if top else []
    width = max(len(batch.packed) for batch in body.batches)
    used = [number for number in range(width) if any(body.column(number))]
    return Table(path, [_cell(header, number) for number in used], list(map(body.column, used)), lines)


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _cell(cells: list[str], column: int) -> str:
    """A row's cell, which is empty past the row's end."""
    return cells[column] if column < len(cells) else ""


def _resembles(cell: str, example: str) -> bool:
    """Whether a cell looks like an id of the same kind as `example`, and not like a header or a title."""
    if not cell or names_ids(cell) or (" " in cell and " " not in example):
        return False
    if without_point(example).isdigit():
        return without_point(cell).isdigit() and (cell != "0" or example == "0")  # pandas calls a nameless column 0.
    return bool(re.search(r"\d", cell)) or not re.search(r"\d", example)
