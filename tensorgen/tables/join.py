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

# Column names that can only mean the samples' ids, and then names that mean the ids of something.
_SURE_NAMES = {KEYS, "id", "ids", "sample_id", "sampleid", "sample", "key"}
_ID_NAME = re.compile(
    r"(.*_)?(ids?|uid|uuid|eid|mrn|medrecn|key)|(sample|patient|subject|exam|case|slide|record|file)_?(id|name)?|path"
)
_FILE_ENDING = re.compile(r"\.(h5|hdf5|hd5|hdf|he5|h5ad|mat|nc)$", re.IGNORECASE)
_SHORT_TABLE = 12
# The names that pandas, R and people give to a column of row numbers.
_INDEX_NAME = re.compile(r"|unnamed:?_?\d*|index|x|row|no\.?|nr\.?")

logger = logging.getLogger("tensorgen")


def names_ids(name: str) -> bool:
    """Whether a column with this name should be expected to hold ids."""
    return name == KEYS or bool(_ID_NAME.fullmatch(plain_name(name)) or re.search("[a-z]I[Dd]$", name))


class IdMatcher:
    """A look-up of known ids that forgives the ways in which tables change them.

    A spreadsheet adds `.0` and drops leading zeros, and people write paths.
    """

    def __init__(self, ids: Sequence[str]) -> None:
        self.ids = ids
        #: The number of each id. For one that comes several times, the last.
        self.exact = {name: number for number, name in enumerate(ids)}

    @cached_property
    def _loose(self) -> dict[str, int]:
        """The number of each id without its leading zeros, or `NO_ROW` where that makes two ids alike."""
        numbers: dict[str, int] = {}
        for name, number in self.exact.items():
            key = _without_leading_zeros(name)
            numbers[key] = NO_ROW if key in numbers else number
        return numbers

    def find(self, keys: Sequence[str]) -> Integers:
        """For each key the number of its id, or `NO_ROW`. An id that some key spells exactly has no loose match."""
        numbers = np.array([self.exact.get(key, NO_ROW) if key else NO_ROW for key in keys], np.int64)
        taken = set(numbers.tolist())
        for row in np.flatnonzero(numbers == NO_ROW).tolist():
            plain = _FILE_ENDING.sub("", without_point(keys[row]))
            while plain not in self.exact and re.search(r"[/\\]", plain) and _FILE_ENDING.search(keys[row]):
                plain = re.split(r"[/\\]", plain, maxsplit=1)[1]
            number = self.exact.get(plain, NO_ROW) if plain else NO_ROW
            if number == NO_ROW and plain:
                number = self._loose.get(_without_leading_zeros(plain), NO_ROW)
                if number in taken:
                    continue
            numbers[row] = number
        return numbers


def _without_leading_zeros(name: str) -> str:
    return (name.lstrip("0") or "0") if name.isdigit() else name


class IdColumnMatch(NamedTuple):
    """The result of looking up one column of a table among the known ids."""

    column: int
    #: Which of the lists of ids it matches.
    level: int
    #: For each row, the number of its id in that list, or `NO_ROW`.
    id_numbers: Integers

    @property
    def hits(self) -> int:
        """How many different ids it has."""
        return len(np.unique(self.id_numbers[self.id_numbers != NO_ROW]))

    @property
    def repeats(self) -> bool:
        """Whether several rows have the same id."""
        return self.hits < int((self.id_numbers != NO_ROW).sum())


def id_column(
    table: Table, on: str | None, values: Sequence[int], levels: Sequence[IdMatcher], hint: str, cure: str
) -> IdColumnMatch | None:
    """Find the column that holds ids of one of these levels. None if no column could be meant to.

    A wrong guess would give samples one another's labels, so any doubt is an error.

    Args:
        table: The table to look in.
        on: The column that the user named, if any.
        values: The columns that are delivered, and so are not guessed to be ids.
        levels: The lists of known ids, such as those of the samples and of their files, in the order to try them.
        hint: The name that the ids have in the files. A column of that name counts as named by the user.
        cure: The advice that ends an error.
    """
    if on is not None or (hint and table.has(hint)):
        match = _match(table, table.number(on or hint), levels)
        if not match.hits:
            raise _mismatch_error(table, match, levels, cure)
        return match
    columns = [column for column in range(len(table.names)) if column not in values and not _counts_rows(table, column)]
    matches = [_match(table, column, levels) for column in columns]
    candidates = _candidates(table, matches, levels)
    if not candidates:
        suspect = _meant_as_ids(table, matches)
        if suspect is not None:
            raise _mismatch_error(table, suspect, levels, cure)
        return None
    chosen = candidates[0]
    if any(not np.array_equal(match.id_numbers, chosen.id_numbers) for match in candidates):
        listed = " and ".join(table.label(match.column) for match in candidates)
        raise ConfigError(f"In {table.title}, {listed} could each hold the samples' ids. {cure}")
    _warn_if_by_chance(table, chosen, levels[chosen.level])
    return chosen


def _match(table: Table, column: int, levels: Sequence[IdMatcher]) -> IdColumnMatch:
    """Match a column to the first level of which it has any id."""
    keys = table.keys(column)
    for level, matcher in enumerate(levels):
        id_numbers = matcher.find(keys)
        if (id_numbers != NO_ROW).any():
            return IdColumnMatch(column, level, id_numbers)
    return IdColumnMatch(column, 0, np.full(len(keys), NO_ROW))


def _candidates(table: Table, matches: list[IdColumnMatch], levels: Sequence[IdMatcher]) -> list[IdColumnMatch]:
    """The columns that could hold the ids. One that repeats an id counts only if all of them do."""
    named = [match for match in matches if _has_id_name(table, match)]
    others = [match for match in matches if not _has_id_name(table, match)]
    by_name = [match for match in named if _bears_out_its_name(table, match, levels)]
    by_content = [match for match in others if _rivals_named_columns(table, match, levels, by_name)]
    candidates = by_name + by_content
    return [match for match in candidates if not match.repeats] or candidates


def _bears_out_its_name(table: Table, match: IdColumnMatch, levels: Sequence[IdMatcher]) -> bool:
    """Whether a column that is named like ids matches enough of them.

    Numbers match by chance, and text does not. So one hit is enough for text, or under a sure name, and other
    numbers must match half.
    """
    if not match.hits:
        return False
    matches_half = 2 * match.hits >= _possible_hits(table, match, levels)
    return _has_sure_name(table, match) or matches_half or _is_text(table, match)


def _rivals_named_columns(
    table: Table, match: IdColumnMatch, levels: Sequence[IdMatcher], named: list[IdColumnMatch]
) -> bool:
    """Whether a column that is not named like ids matches most of them, and no fewer than any that is.

    It loses a tie to a column with a sure name, or if its own name is that of an index.
    """
    if 2 * match.hits <= _possible_hits(table, match, levels):
        return False
    best = max((other.hits for other in named), default=0)
    if match.hits != best:
        return match.hits > best
    ties_with_sure_name = any(other.hits == best and _has_sure_name(table, other) for other in named)
    return not ties_with_sure_name and not _has_index_name(table, match.column)


def _meant_as_ids(table: Table, matches: list[IdColumnMatch]) -> IdColumnMatch | None:
    """A column that seems meant to hold ids, though it matches too few. It forbids a join by position."""
    for match in matches:
        if _has_id_name(table, match):
            return match
    for match in matches:
        if _is_distinct(table, match) and (match.hits or _reads_like_ids(table, match)):
            return match
    return None


def _mismatch_error(table: Table, match: IdColumnMatch, levels: Sequence[IdMatcher], cure: str) -> ConfigError:
    return ConfigError(
        f"In {table.title}, the column {table.label(match.column)} holds {_first_few(table.keys(match.column))}, and "
        f"the samples' ids are {_first_few(levels[0].ids)}: {'few' if match.hits else 'none'} match. {cure}"
    )


def _possible_hits(table: Table, match: IdColumnMatch, levels: Sequence[IdMatcher]) -> int:
    return min(len(table), len(levels[match.level].exact))


def _has_id_name(table: Table, match: IdColumnMatch) -> bool:
    return names_ids(table.names[match.column])


def _has_sure_name(table: Table, match: IdColumnMatch) -> bool:
    return plain_name(table.names[match.column]) in _SURE_NAMES


def _has_index_name(table: Table, column: int) -> bool:
    return bool(_INDEX_NAME.fullmatch(plain_name(table.names[column])))


def _is_distinct(table: Table, match: IdColumnMatch) -> bool:
    """Whether every row has another value, in a table long enough for that to say something."""
    return len(set(table.keys(match.column))) == len(table) > 2


def _reads_like_ids(table: Table, match: IdColumnMatch) -> bool:
    """Whether a column of distinct values is text that looks like ids.

    In a short table plain words may all differ too, so there each value must have a digit or a separator.
    """
    coded = all(re.search(r"[0-9_./]", key) for key in table.keys(match.column))
    return _is_text(table, match) and (coded or len(table) > _SHORT_TABLE)


def _is_text(table: Table, match: IdColumnMatch) -> bool:
    return all(re.search("[^-+.,0-9eE]", key) for key in table.keys(match.column) if key)


def _warn_if_by_chance(table: Table, match: IdColumnMatch, matcher: IdMatcher) -> None:
    """Warn where the ids are small numbers, which a column of ranks or of labels could match too."""
    small = all(name.isdigit() and int(name) <= len(table) for name in matcher.ids)
    in_order = np.array_equal(match.id_numbers, np.arange(len(matcher.ids)))
    if small and len(table) == len(matcher.ids) and not in_order and not _has_id_name(table, match):
        logger.warning(
            "Joining %s on its column %s, which holds the samples' ids. Say so with on=, or pass on='row'.",
            table.title,
            table.label(match.column),
        )


def _counts_rows(table: Table, column: int) -> bool:
    """Whether a column is the index that pandas or R writes, which says nothing."""
    if not _has_index_name(table, column):
        return False
    keys = table.keys(column)
    return any(keys == list(map(str, range(start, start + len(keys)))) for start in (0, 1))


def _first_few(ids: Sequence[str]) -> str:
    return ", ".join(map(repr, ids[:3])) + (", ..." if len(ids) > 3 else "")


def rows_of(table: Table, match: IdColumnMatch, matcher: IdMatcher, columns: Sequence[ColumnValues]) -> Integers:
    """For each id its row of the table, or `NO_ROW`. An id may come twice only with the same values in `columns`."""
    used = np.flatnonzero(match.id_numbers != NO_ROW)
    rows = np.full(len(matcher.ids), NO_ROW)
    rows[match.id_numbers[used[::-1]]] = used[::-1]  # Backwards, so that an id's first row is written last.
    first = rows[match.id_numbers[used]]
    again, first = used[first != used], first[first != used]
    if len(again):
        for array, absent in columns:
            differ = (array[again] != array[first]).reshape(len(again), -1).any(axis=1)
            differ |= absent[again] != absent[first]
            if differ.any():
                earlier, later = first[differ][0], again[differ][0]
                earlier_value, later_value = (
                    "nothing" if absent[row] else repr(array[row].tolist()) for row in (earlier, later)
                )
                raise ConfigError(
                    f"{table.title}, {table.at(later)}: the id {matcher.ids[match.id_numbers[later]]!r} has "
                    f"{later_value}, but on {table.at(earlier)} it has {earlier_value}."
                )
    if len(matcher.exact) < len(matcher.ids):  # Samples that share an id share its row.
        return rows[[matcher.exact[name] for name in matcher.ids]]
    return rows
