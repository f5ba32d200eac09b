"""Matching the rows of a table to samples, by their ids or by position."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.hdf5.index import Integers
from tensorgen.tables.cells import Values, without_point
from tensorgen.tables.table import KEYS, Table, plain_name

NO_ROW = -1

_ID_NAME = re.compile(
    r"(.*_)?(ids?|uid|uuid|eid|mrn|medrecn|key)|(sample|patient|subject|exam|case|slide|file)_?(id|name)?"
)
_FILE_ENDING = re.compile(r"\.(h5|hdf5|hd5|hdf|he5|h5ad|mat|nc)$", re.IGNORECASE)


def names_ids(name: str) -> bool:
    """Whether a column with this name should be expected to hold ids."""
    return name == KEYS or bool(_ID_NAME.fullmatch(plain_name(name)))


class Finder:
    """Finds ids as a table has them. A spreadsheet adds `.0` and drops leading zeros, and people add endings."""

    def __init__(self, ids: Sequence[str]) -> None:
        self.ids = ids
        self.exact = {name: number for number, name in enumerate(ids)}

    @cached_property
    def _loose(self) -> dict[str, int]:
        found: dict[str, int] = {}
        for name, number in self.exact.items():
            key = _loosened(name)
            found[key] = NO_ROW if key in found else number
        return found

    def find(self, keys: Sequence[str]) -> Integers:
        """For each key the number of its id, or `NO_ROW`. One that is written exactly takes its id for itself."""
        found = np.array([self.exact.get(key, NO_ROW) if key else NO_ROW for key in keys], np.int64)
        taken = set(found.tolist())
        for row in np.flatnonzero(found == NO_ROW).tolist():
            plain = _FILE_ENDING.sub("", without_point(keys[row]))
            number = self.exact.get(plain, NO_ROW) if plain else NO_ROW
            if number == NO_ROW and plain and (number := self._loose.get(_loosened(plain), NO_ROW)) in taken:
                continue
            found[row] = number
        return found


def _loosened(name: str) -> str:
    return name.lstrip("0") or "0" if name.isdigit() else name


class Match(NamedTuple):
    column: int
    #: Which of the lists of ids it matches, and for each row the number of its id there.
    level: int
    found: Integers


def id_column(table: Table, on: str | None, values: Sequence[int], levels: Sequence[Finder], hint: str) -> Match | None:
    """The column that holds ids of one of these levels, or None if the table has no ids.

    `values` is the columns that are delivered, and `hint` the name that the ids have in the files.
    """

    def match(column: int) -> Match:
        keys = table.keys(column)
        for level, finder in enumerate(levels):
            if ((found := finder.find(keys)) != NO_ROW).any():
                return Match(column, level, found)
        return Match(column, 0, np.full(len(keys), NO_ROW))

    def hits(candidate: Match) -> Integers:
        return candidate.found.compress(candidate.found != NO_ROW)

    others = [column for column in range(len(table.names)) if column not in values]
    named = [column for column in others if names_ids(table.names[column])]
    if on is not None or (hint and table.has(hint)):
        named, others = [table.number(on or hint)], []
    candidates = [each for each in map(match, named) if len(hits(each))]
    if not candidates:
        unnamed = [column for column in others if column not in named and not _counts_rows(table, column)]
        candidates = [
            each
            for each in map(match, unnamed)
            if 2 * len(np.unique(hits(each))) > min(len(table), len(levels[each.level].exact))
        ]
    distinct = [each for each in candidates if len(np.unique(hits(each))) == len(hits(each))] or candidates
    if any(not np.array_equal(each.found, distinct[0].found) for each in distinct):
        listed = " and ".join(repr(table.names[each.column]) for each in distinct)
        raise ConfigError(f"In {table.title}, {listed} could each hold the samples' ids. Name the right one with on=.")
    if not distinct and named:
        raise ConfigError(
            f"In {table.title}, the column {table.names[named[0]]!r} holds {_some(table.keys(named[0]))}, and the "
            f"samples' ids are {_some(levels[0].ids)}: none match. Name another column with on=, take the ids "
            "from a stored field with id= or by=, or join by position with on='row'."
        )
    return distinct[0] if distinct else None


def _counts_rows(table: Table, column: int) -> bool:
    """Whether it is the index that pandas or R writes, which says nothing."""
    if not re.fullmatch(r"|unnamed:?_?\d*|index|x|row|no\.?|nr\.?", plain_name(table.names[column])):
        return False
    keys = table.keys(column)
    return any(keys == list(map(str, range(start, start + len(keys)))) for start in (0, 1))


def _some(ids: Sequence[str]) -> str:
    return ", ".join(map(repr, ids[:3])) + ", ..." * (len(ids) > 3)


def rows_of(table: Table, match: Match, finder: Finder, columns: Sequence[Values]) -> Integers:
    """For each id its row, or `NO_ROW`. An id may come twice only with the same values."""
    used = np.flatnonzero(match.found != NO_ROW)
    rows = np.full(len(finder.ids), NO_ROW)
    rows[match.found[used[::-1]]] = used[::-1]
    first = rows[match.found[used]]
    again, first = used[first != used], first[first != used]
    for array, absent in columns if len(again) else ():
        differ = (array[again] != array[first]).reshape(len(again), -1).any(axis=1) | (absent[again] != absent[first])
        if differ.any():
            one, other = first[differ][0], again[differ][0]
            shown = ["nothing" if absent[row] else repr(array[row].tolist()) for row in (one, other)]
            raise ConfigError(
                f"{table.title}, {table.at(other)}: the id {finder.ids[match.found[other]]!r} has {shown[1]}, "
                f"but on {table.at(one)} it has {shown[0]}."
            )
    return rows[[finder.exact[name] for name in finder.ids]] if len(finder.exact) < len(finder.ids) else rows
