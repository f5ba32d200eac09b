"""Lists of ids: given as they are, or as a file or a DataFrame with or without a header."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.tables.cells import as_key, without_point
from tensorgen.tables.delimited import read_csv
from tensorgen.tables.join import NO_ROW, IdMatcher, id_column, names_ids
from tensorgen.tables.table import Table, load_table


def is_id_list(value: Any) -> bool:
    return isinstance(value, os.PathLike | Iterable) and not isinstance(value, bytes)


def read_ids(source: Any, levels: Sequence[IdMatcher], hint: str) -> list[str]:
    """The ids as they are written. `levels` has the known ones, by which their column is found."""
    if isinstance(source, str | os.PathLike):
        table = _from_file(os.path.expanduser(os.fspath(source)), levels)
    elif hasattr(source, "columns"):
        table = load_table(source, [])
    elif is_id_list(source):
        keys = [as_key(each) for each in source]
        return sorted(keys) if isinstance(source, set | frozenset) else keys
    else:
        raise ConfigError(f"A list of ids must be a list, a file or a DataFrame, not {source!r:.100}.")
    match = id_column(table, None, [], levels, hint, "Keep only the column of ids.") if len(table.names) > 1 else None
    if match is None and len(table.names) > 1:
        raise ConfigError(f"No column of {table.title} holds the samples' ids, such as {levels[0].ids[0]!r}.")
    return [key for key in table.keys(match.column if match else 0) if key] if table.names else []


def _from_file(path: str, levels: Sequence[IdMatcher]) -> Table:
    def known(cells: list[str]) -> list[int]:
        return np.flatnonzero(np.any([matcher.find(cells) != NO_ROW for matcher in levels], axis=0)).tolist()  # type: ignore[no-any-return,unused-ignore]

    rows = read_csv(path, lambda cells: bool(known(cells))).rows
    rows = [row for row in rows if not row.cells[0].startswith("# ")]
    first = next((number for number, row in enumerate(rows) if known(row.cells)), None)
    if first is None:
        return Table(path, [""], [[row.cells[0] for row in rows]])
    # Above the first known id, what looks like it is an unknown id, and the rest is a header or a title.
    column, top = known(rows[first].cells)[-1], first
    example = rows[first].cells[column]
    while top and _resembles([*rows[top - 1].cells[column:], ""][0], example):
        top -= 1
    body = rows[top:]
    if len(body) == 1 and len(known(body[0].cells)) == _filled(body[0].cells) > 1:  # All on one line.
        return Table(path, [""], [body[0].cells])
    width = max(len(row.cells) for row in body)
    header = [*(rows[top - 1].cells if top else []), *[""] * width][:width]
    columns = [[[*row.cells, *[""] * width][number] for row in body] for number in range(width)]
    used = [number for number in range(width) if any(columns[number])]
    return Table(path, [header[n] for n in used], [columns[n] for n in used], [row.line for row in body])


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _resembles(cell: str, example: str) -> bool:
    if not cell or names_ids(cell) or (" " in cell) > (" " in example):
        return False
    if without_point(example).isdigit():
        return without_point(cell).isdigit() and (cell != "0" or example == "0")  # pandas calls a nameless column 0.
    return bool(re.search(r"\d", cell)) >= bool(re.search(r"\d", example))
