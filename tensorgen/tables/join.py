"""Matching the rows of a table to samples, by their ids or by position."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.tables.cells import ColumnValues, without_point
from tensorgen.tables.table import KEYS, Table, plain_name
from tensorgen.util.arrays import Integers

NO_ROW = -1

_SURE_NAMES = {KEYS, "id", "ids", "sample_id", "sampleid", "sample", "key"}
_ID_NAME = re.compile(
    r"(.*_)?(ids?|uid|uuid|eid|mrn|medrecn|key)|(sample|patient|subject|exam|case|slide|record|file)_?(id|name)?|path"
)
_FILE_ENDING = re.compile(r"\.(h5|hdf5|hd5|hdf|he5|h5ad|mat|nc)$", re.IGNORECASE)
_SHORT_TABLE = 12
_INDEX_NAME = re.compile(r"|unnamed:?_?\d*|index|x|row|no\.?|nr\.?")

logger = logging.getLogger("tensorgen")


def names_ids(name: str) -> bool:
    """Whether a column with this name should be expected to hold ids."""
    return name == KEYS or bool(_ID_NAME.fullmatch(plain_name(name)) or re.search("[a-z]I[Dd]$", name))


class IdMatcher:
    """Finds ids as a table has them. A spreadsheet adds `.0` and drops leading zeros, and people write paths."""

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
            while plain not in self.exact and re.search(r"[/\\]", plain) and _FILE_ENDING.search(keys[row]):
                plain = re.split(r"[/\\]", plain, maxsplit=1)[1]
            number = self.exact.get(plain, NO_ROW) if plain else NO_ROW
            if number == NO_ROW and plain and (number := self._loose.get(_loosened(plain), NO_ROW)) in taken:
                continue
            found[row] = number
        return found


def _loosened(name: str) -> str:
    return name.lstrip("0") or "0" if name.isdigit() else name


class IdColumnMatch(NamedTuple):
    column: int
    #: Which of the lists of ids it matches, and for each row the number of its id there.
    level: int
    found: Integers

    @property
    def hits(self) -> int:
        """How many different ids it has."""
        return len(np.unique(self.found[self.found != NO_ROW]))

    @property
    def repeats(self) -> bool:
        return self.hits < int((self.found != NO_ROW).sum())


def id_column(
    table: Table, on: str | None, values: Sequence[int], levels: Sequence[IdMatcher], hint: str, cure: str
) -> IdColumnMatch | None:
    """The column that holds ids of one of these levels, or None if no column could be meant to.

    `values` is the columns that are delivered, and `hint` the name that the ids have in the files. A wrong guess
    would give samples one another's labels, so any doubt is an error, which ends with `cure`.
    """

    def match(column: int) -> IdColumnMatch:
        keys = table.keys(column)
        for level, matcher in enumerate(levels):
            if ((found := matcher.find(keys)) != NO_ROW).any():
                return IdColumnMatch(column, level, found)
        return IdColumnMatch(column, 0, np.full(len(keys), NO_ROW))

    def covers(each: IdColumnMatch) -> bool:
        return 2 * each.hits > min(len(table), len(levels[each.level].exact))

    def refusal(each: IdColumnMatch) -> ConfigError:
        return ConfigError(
            f"In {table.title}, the column {table.label(each.column)} holds {_some(table.keys(each.column))}, and "
            f"the samples' ids are {_some(levels[0].ids)}: {'few' if each.hits else 'none'} match. {cure}"
        )

    if on is not None or (hint and table.has(hint)):
        if not (told := match(table.number(on or hint))).hits:
            raise refusal(told)
        return told
    matches = [match(n) for n in range(len(table.names)) if n not in values and not _counts_rows(table, n)]
    named = [each for each in matches if names_ids(table.names[each.column])]
    sure = [each for each in named if plain_name(table.names[each.column]) in _SURE_NAMES]
    # Numbers match by chance, and text does not.
    likely = [
        m
        for m in named
        if m.hits
        and (
            m.column in [s.column for s in sure]
            or 2 * m.hits >= min(len(table), len(levels[m.level].exact))
            or _is_text(table, m)
        )
    ]
    best = max((each.hits for each in likely), default=0)
    for each in (each for each in matches if each.column not in [m.column for m in named] and covers(each)):
        modest = any(m.hits == best for m in sure) or _INDEX_NAME.fullmatch(plain_name(table.names[each.column]))
        likely += [each] * (each.hits > best or (each.hits == best and not modest))
    likely = [each for each in likely if not each.repeats] or likely
    if any(not np.array_equal(each.found, likely[0].found) for each in likely):
        listed = " and ".join(table.label(each.column) for each in likely)
        raise ConfigError(f"In {table.title}, {listed} could each hold the samples' ids. {cure}")
    if likely:
        _warn_if_by_chance(table, likely[0], levels[likely[0].level])
        return likely[0]
    for each in [*named, *(m for m in matches if _is_distinct(table, m) and (m.hits or _reads_like_ids(table, m)))][:1]:
        raise refusal(each)
    return None


def _is_distinct(table: Table, match: IdColumnMatch) -> bool:
    """Whether every row has another value, in a table long enough for that to say something."""
    return len(set(table.keys(match.column))) == len(table) > 2


def _reads_like_ids(table: Table, match: IdColumnMatch) -> bool:
    """Text that differs in every row. In a short table, so may plain words."""
    coded = all(re.search(r"[0-9_./]", key) for key in table.keys(match.column))
    return _is_text(table, match) and (coded or len(table) > _SHORT_TABLE)


def _is_text(table: Table, match: IdColumnMatch) -> bool:
    return all(re.search("[^-+.,0-9eE]", key) for key in table.keys(match.column) if key)


def _warn_if_by_chance(table: Table, match: IdColumnMatch, matcher: IdMatcher) -> None:
    small = all(name.isdigit() and int(name) <= len(table) for name in matcher.ids)
    in_order = np.array_equal(match.found, np.arange(len(matcher.ids)))
    if small and len(table) == len(matcher.ids) and not in_order and not names_ids(table.names[match.column]):
        logger.warning(
            "Joining %s on its column %s, which holds the samples' ids. Say so with on=, or pass on='row'.",
            *(table.title, table.label(match.column)),
        )


def _counts_rows(table: Table, column: int) -> bool:
    """Whether it is the index that pandas or R writes, which says nothing."""
    if not _INDEX_NAME.fullmatch(plain_name(table.names[column])):
        return False
    keys = table.keys(column)
    return any(keys == list(map(str, range(start, start + len(keys)))) for start in (0, 1))


def _some(ids: Sequence[str]) -> str:
    return ", ".join(map(repr, ids[:3])) + ", ..." * (len(ids) > 3)


def rows_of(table: Table, match: IdColumnMatch, matcher: IdMatcher, columns: Sequence[ColumnValues]) -> Integers:
    """For each id its row, or `NO_ROW`. An id may come twice only with the same values."""
    used = np.flatnonzero(match.found != NO_ROW)
    rows = np.full(len(matcher.ids), NO_ROW)
    rows[match.found[used[::-1]]] = used[::-1]
    first = rows[match.found[used]]
    again, first = used[first != used], first[first != used]
    for array, absent in columns if len(again) else ():
        differ = (array[again] != array[first]).reshape(len(again), -1).any(axis=1) | (absent[again] != absent[first])
        if differ.any():
            one, other = first[differ][0], again[differ][0]
            shown = ["nothing" if absent[row] else repr(array[row].tolist()) for row in (one, other)]
            raise ConfigError(
                f"{table.title}, {table.at(other)}: the id {matcher.ids[match.found[other]]!r} has {shown[1]}, "
                f"but on {table.at(one)} it has {shown[0]}."
            )
    return rows[[matcher.exact[name] for name in matcher.ids]] if len(matcher.exact) < len(matcher.ids) else rows
