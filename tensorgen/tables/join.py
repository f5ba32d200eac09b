"""Matching the rows of a table to samples, by their ids or by position."""

from __future__ import annotations

import itertools
import logging
import operator
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.tables.cells import ColumnValues
from tensorgen.tables.id_matcher import IdMatcher
from tensorgen.tables.known_ids import NO_ROW
from tensorgen.tables.table import KEYS, Table, plain_name
from tensorgen.util.arrays import Integers

# Column names that can only mean the samples' ids, and then names that mean the ids of something.
_SURE_NAMES = {KEYS, "id", "ids", "sample_id", "sampleid", "sample", "key"}
_ID_NAME = re.compile(
    r"(.*_)?(ids?|uid|uuid|eid|mrn|medrecn|key)|(sample|patient|subject|exam|case|slide|record|file)_?(id|name)?|path"
)
_NO_NUMBER = re.compile("[^-+.,0-9eE]")
_SHORT_TABLE = 12
# The names that pandas, R and people give to a column of row numbers.
_INDEX_NAME = re.compile(r"|unnamed:?_?\d*|index|x|row|no\.?|nr\.?")

logger = logging.getLogger("tensorgen")


def names_ids(name: str) -> bool:
    """Whether a column with this name should be expected to hold ids."""
    return name == KEYS or bool(_ID_NAME.fullmatch(plain_name(name)) or re.search("[a-z]I[Dd]$", name))


class IdColumnMatch(NamedTuple):
    """The result of looking up one column of a table among the known ids."""

    column: int
    #: Which of the lists of ids it matches.
    level: int
    #: For each row, the number of its id in that list, or `NO_ROW`.
    id_numbers: Integers
    #: How many different ids it has.
    hits: int
    #: Whether several rows have the same id.
    repeats: bool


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
        match = match_column(table, table.number(on or hint), levels)
        if not match.hits:
            raise _mismatch_error(table, match, levels, cure)
        return match
    columns = [column for column in range(len(table.names)) if column not in values and not _counts_rows(table, column)]
    matches = _matches(table, columns, levels)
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


def match_column(table: Table, column: int, levels: Sequence[IdMatcher]) -> IdColumnMatch:
    """Match a column to the first level of which it has any id."""
    for level, matcher in enumerate(levels):
        id_numbers = matcher.find(table.keys(column))
        found = id_numbers[id_numbers != NO_ROW]
        if len(found):
            found.sort()
            hits = 1 + int(np.count_nonzero(found[1:] != found[:-1]))
            return IdColumnMatch(column, level, id_numbers, hits, hits < len(found))
    return IdColumnMatch(column, 0, np.broadcast_to(NO_ROW, len(table)), 0, False)


def _matches(table: Table, columns: list[int], levels: Sequence[IdMatcher]) -> list[IdColumnMatch]:
    """Match these columns, in order. Those that are not named like ids are passed over if they could be no rival."""
    named = {column: match_column(table, column, levels) for column in columns if names_ids(table.names[column])}
    if any(_has_sure_name(table, match) and match.hits == len(table) > 0 for match in named.values()):
        return list(named.values())
    return [named.get(column) or match_column(table, column, levels) for column in columns]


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
    return not ties_with_sure_name and not has_index_name(table, match.column)


def _meant_as_ids(table: Table, matches: list[IdColumnMatch]) -> IdColumnMatch | None:
    """A column that seems meant to hold ids, though it matches too few. It forbids a join by position."""
    for match in matches:
        if _has_id_name(table, match):
            return match
    for match in matches:
        if (match.hits or _reads_like_ids(table, match)) and _is_distinct(table, match):
            return match
    return None


def _mismatch_error(table: Table, match: IdColumnMatch, levels: Sequence[IdMatcher], cure: str) -> ConfigError:
    return ConfigError(
        f"In {table.title}, the column {table.label(match.column)} holds {first_few(table.keys(match.column))}, and "
        f"the samples' ids are {first_few(levels[0])}: {'few' if match.hits else 'none'} match. {cure}"
    )


def _possible_hits(table: Table, match: IdColumnMatch, levels: Sequence[IdMatcher]) -> int:
    return min(len(table), levels[match.level].distinct_count)


def _has_id_name(table: Table, match: IdColumnMatch) -> bool:
    return names_ids(table.names[match.column])


def _has_sure_name(table: Table, match: IdColumnMatch) -> bool:
    return plain_name(table.names[match.column]) in _SURE_NAMES


def has_index_name(table: Table, column: int) -> bool:
    return bool(_INDEX_NAME.fullmatch(plain_name(table.names[column])))


def _is_distinct(table: Table, match: IdColumnMatch) -> bool:
    """Whether every row has another value, in a table long enough for that to say something."""
    hashes = np.fromiter(map(hash, table.keys(match.column)), np.int64, len(table))
    hashes.sort()
    for shared in hashes[1:][hashes[1:] == hashes[:-1]]:
        alike = [key for key in table.keys(match.column) if hash(key) == shared]
        if len(set(alike)) < len(alike):
            return False
    return len(table) > 2


def _reads_like_ids(table: Table, match: IdColumnMatch) -> bool:
    """Whether a column of distinct values is text that looks like ids.

    In a short table plain words may all differ too, so there each value must have a digit or a separator.
    """
    has_codes = len(table) > _SHORT_TABLE or all(re.search(r"[0-9_./]", key) for key in table.keys(match.column))
    return has_codes and _is_text(table, match)


def _is_text(table: Table, match: IdColumnMatch) -> bool:
    return all(map(_NO_NUMBER.search, filter(None, table.keys(match.column))))


def _warn_if_by_chance(table: Table, match: IdColumnMatch, matcher: IdMatcher) -> None:
    """Warn where the ids are small numbers, which a column of ranks or of labels could match too."""
    if len(table) != len(matcher) or _has_id_name(table, match):
        return
    small = all(name.isdigit() and int(name) <= len(table) for name in matcher)
    if small and not np.array_equal(match.id_numbers, np.arange(len(matcher))):
        logger.warning(
            "Joining %s on its column %s, which holds the samples' ids. Say so with on=, or pass on='row'.",
            table.title,
            table.label(match.column),
        )


def _counts_rows(table: Table, column: int) -> bool:
    """Whether a column is the index that pandas or R writes, which says nothing."""
    if not has_index_name(table, column):
        return False
    return any(all(map(operator.eq, table.keys(column), map(str, itertools.count(start)))) for start in (0, 1))


def first_few(values: Iterable[object]) -> str:
    """The words of a message that show how some values begin."""
    first = list(itertools.islice(values, 4))
    return ", ".join(map(repr, first[:3])) + (", ..." if len(first) > 3 else "")


def rows_of(table: Table, match: IdColumnMatch, matcher: IdMatcher, columns: Sequence[ColumnValues]) -> Integers:
    """For each id its row of the table, or `NO_ROW`. An id may come twice only with the same values in `columns`."""
    rows = np.full(len(matcher) + 1, NO_ROW)  # The last one takes the rows that have no id.
    rows[match.id_numbers[::-1]] = np.arange(len(table))[::-1]  # Backwards, so that an id's first row is written last.
    if match.repeats:
        again = np.flatnonzero((rows[match.id_numbers] != np.arange(len(table))) & (match.id_numbers != NO_ROW))
        first = rows[match.id_numbers[again]]
        for array, absent in columns:
            differ = (array[again] != array[first]).reshape(len(again), -1).any(axis=1)
            differ |= absent[again] != absent[first]
            if differ.any():
                earlier, later = first[differ][0], again[differ][0]
                earlier_value, later_value = (
                    "nothing" if absent[row] else repr(array[row].tolist()) for row in (earlier, later)
                )
                raise ConfigError(
                    f"{table.title}, {table.at(later)}: the id {matcher.id_at(match.id_numbers[later])!r} has "
                    f"{later_value}, but on {table.at(earlier)} it has {earlier_value}."
                )
    earlier_ids, last_ids = matcher.repeated
    rows[earlier_ids] = rows[last_ids]  # Samples that share an id share its row.
    return rows[:-1]
