"""A table's index: the numbers that its rows had before they were sorted, shuffled or filtered."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.tables.columns import Cells, each_cell
from tensorgen.tables.join import first_few, has_index_name
from tensorgen.tables.known_ids import NO_ROW
from tensorgen.tables.table import KEYS, Table, plain_name
from tensorgen.util.arrays import Integers

#: The value of `on` that joins by the index.
INDEX = "index"

_NO_NAME = re.compile(rf"|unnamed:?_?\d*|{re.escape(KEYS)}")


def index_of(table: Table, delivered: Sequence[int] = ()) -> Table | None:
    """A table's index, as a table with the one column `INDEX`, or None if it has none.

    That is a column with an index's name that has each row's number once. Otherwise it is a DataFrame's own, or the
    nameless first column in which that is saved. The columns that are `delivered` are no index.
    """
    columns = [
        column for column in range(len(table.names)) if column not in delivered and has_index_name(table, column)
    ]
    columns.sort(key=lambda column: plain_name(table.names[column]) != INDEX)
    for column in columns:
        index = only_column(table, column)
        numbers = whole_numbers(index)
        if table.names[column] != "x" and numbers is not None and _first_number(numbers) is not None:
            return index
    if table.index is not None:
        return _alone(table, table.index)
    return only_column(table, 0) if 0 in columns and _starts_nameless(table) else None


def whole_numbers(index: Table | None) -> Integers | None:
    """The values of an index, unless some are no whole numbers."""
    with contextlib.suppress(ConfigError):
        if index is not None and len(index) and next(index.keys(0)).isdigit():
            values, absent = index.values(0)
            if values.dtype == np.int64 and values.ndim == 1 and not absent.any() and values.min() >= 0:
                return values
    return None


def rows_at(numbers: Integers, count: int, *, may_have_gaps: bool) -> Integers | None:
    """For each of `count` positions, the row with that number or `NO_ROW`. None unless the numbers are positions."""
    first = _first_number(numbers) if len(numbers) == count else None
    if first is None and not (may_have_gaps and numbers.max() < count and _are_distinct(numbers)):
        return None
    rows = np.full(count, NO_ROW)
    rows[numbers - (first or 0)] = np.arange(len(numbers))
    return rows


def rows_with(numbers: Integers, wanted: Integers) -> Integers | None:
    """For each of the `wanted` numbers, the row that has it or `NO_ROW`. None if two rows have the same."""
    if not _are_distinct(numbers):
        return None
    order = np.argsort(numbers)
    rows = order.take(numbers.searchsorted(wanted, sorter=order), mode="clip")
    return np.where(numbers[rows] == wanted, rows, NO_ROW)


def reordering_warning(table: Table, delivered: Sequence[int], listing: Table | None) -> str | None:
    """The warning for a table that is joined by position, if its index shows that its rows have been reordered.

    `listing` is the table that lists the samples, if one does. Rows that were reordered along with it are in order.
    """
    numbers = whole_numbers(index_of(table, delivered))
    if numbers is None or (numbers[1:] >= numbers[:-1]).all():
        return None
    listed = None if listing is None else whole_numbers(index_of(listing))
    if listed is not None and np.array_equal(listed, numbers):
        return None
    if _first_number(numbers) is not None or (listed is not None and _are_distinct(numbers)):
        cure = "To join by the index, pass on='index'."
    elif _starts_nameless(table) and _are_distinct(numbers):
        cure = "To undo that, sort it by its index."
    elif _starts_nameless(table) and _is_reordered_concatenation(numbers):
        cure = "To join by a column of ids, name it with on=."
    else:
        return None
    return (
        f"{table.title} is joined by position, but its index ({first_few(each_cell(numbers))}) shows that its rows "
        f"have been sorted or shuffled. {cure} If its rows are in the samples' order, pass on='row'."
    )


def only_column(table: Table, column: int) -> Table:
    """One column as an index."""
    return _alone(table, table.columns[column])


def _alone(table: Table, cells: Cells) -> Table:
    return replace(table, names=[INDEX], columns=[cells])


def _starts_nameless(table: Table) -> bool:
    """Whether the first column has no name of the user's. An index with one holds values, and not rows' numbers."""
    return bool(_NO_NAME.fullmatch(plain_name(table.names[0])))


def _are_distinct(numbers: Integers) -> bool:
    return bool(np.diff(np.sort(numbers)).all())


def _first_number(numbers: Integers) -> int | None:
    """0 or 1, if these are the numbers from that one on, each once and in any order."""
    first = int(numbers.min())
    return first if first <= 1 and numbers.max() == first + len(numbers) - 1 and _are_distinct(numbers) else None


def _is_reordered_concatenation(numbers: Integers) -> bool:
    """Whether these are the indexes of several tables that each count from 0, but not one after another."""
    if numbers.max() >= len(numbers) or (np.diff(np.bincount(numbers)) > 0).any():
        return False
    return bool(numbers[0] or ((np.diff(numbers) != 1) & (numbers[1:] != 0)).any())
