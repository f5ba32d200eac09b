"""Finding the samples that a list of ids names."""

from __future__ import annotations

import logging
import os
import re
from typing import Any

import numpy as np

from tensorgen.discovery.id_levels import IdLevel, levels_of
from tensorgen.errors import ConfigError
from tensorgen.samples.range_set import EMPTY_SET, RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.tables.id_lists import read_ids
from tensorgen.tables.id_matcher import IdMatcher
from tensorgen.tables.known_ids import NO_ROW
from tensorgen.util.arrays import Integers, pieces_of

logger = logging.getLogger("tensorgen")


class IdLists:
    """A finder of the samples that a list of ids names, for `Samples.select` and `Samples.split`.

    A list may have the samples' own ids, or their episodes'. With `groups`, it has the values of a field instead.
    `groups` is each selected sample's index among the distinct values, and then those values. `hint` is that field's
    name, by which the column is chosen in a file of ids.
    """

    def __init__(
        self, selection: Selection, tolerant: bool, groups: tuple[Integers, list[str]] | None = None, hint: str = ""
    ) -> None:
        self._selection = selection
        self._tolerant = tolerant
        sample_index = selection.sample_set.sample_index
        self._hint = re.split("[/@]", hint or (sample_index.given_ids.name if sample_index.given_ids else ""))[-1]
        self._levels = levels_of(sample_index) if groups is None else [IdLevel(IdMatcher(groups[1]), None)]
        self._group_of_sample = None if groups is None else groups[0]
        #: Whether the ids of all the files' samples are known, and not only the selection's.
        self._knows_all_ids = groups is None

    def find(self, source: Any) -> tuple[Integers, RangeSet]:
        """The numbers of the selected samples that a list names, in its order, and of the unlabelled that it names."""
        selection, sample_index = self._selection, self._selection.sample_set.sample_index
        keys = read_ids(source, [level.matcher for level in self._levels], self._hint)
        if not keys:
            raise ConfigError(f"{_title(source)} has no ids.")
        # The list is taken to be of the level, samples or shards, at which most of its ids are known.
        rows_by_level = [level.matcher.find(keys) for level in self._levels]
        best = int(np.argmax([(rows != NO_ROW).sum() for rows in rows_by_level]))
        matcher, among = self._levels[best]
        rows = rows_by_level[best]
        unknown = [key for key, row in zip(keys, rows, strict=True) if row == NO_ROW]
        self._report_unknown(source, unknown, keys, matcher)
        named, list_positions = _first_mentions(rows, matcher)
        if (group_of := self._group_of_sample) is not None:
            pieces = (
                piece.start + np.flatnonzero(np.isin(group_of[piece], named)) for piece in pieces_of(len(group_of))
            )
            selected = np.concatenate(list(pieces))
            order = np.argsort(list_positions[named.searchsorted(group_of[selected])], kind="stable")
            return selection.numbers.at(selected[order]), EMPTY_SET
        if among is None:
            named_samples = sample_index.samples_of(named)
            numbers = named_samples.to_array()
            list_positions = np.repeat(list_positions, sample_index.locator.counts[named])
        else:
            numbers = among.at(named)
            named_samples = RangeSet.of(numbers)
        in_order = numbers[np.argsort(list_positions, kind="stable")]
        return in_order[selection.numbers.contains(in_order)], named_samples & selection.unlabelled

    def _report_unknown(self, source: Any, unknown: list[str], keys: list[str], matcher: IdMatcher) -> None:
        """Raise or warn for the ids of a list that no sample has, except those of shards that were left out."""
        if not unknown:
            return
        sample_index = self._selection.sample_set.sample_index
        left_out = {name for key in sample_index.left_out for name in (key.rpartition("/")[2], key.rpartition(":")[2])}
        left_out |= {
            sample_index.id_names.stems[path]
            for path, key in sample_index.id_names.relative.items()
            if key in sample_index.left_out
        }
        left_out_rows = IdMatcher(sorted(left_out)).find([key.rpartition(":")[0] or key for key in unknown])
        unknown = [
            key for key, row in zip(unknown, left_out_rows, strict=True) if row == NO_ROW and key not in left_out
        ]
        if not unknown:
            return
        message = (
            f"{_title(source)} names {len(unknown):,} ids that no sample has, such as {unknown[0]!r}. "
            f"The samples' are like {matcher.id_at(0)!r}."
        )
        if len(unknown) == len(keys) or (self._knows_all_ids and not self._tolerant):
            if len(unknown) < len(keys):
                message += " To go on without them, make the Samples with on_error='skip'."
            raise ConfigError(message)
        logger.warning("%s", message)


def _first_mentions(rows: Integers, matcher: IdMatcher) -> tuple[Integers, Integers]:
    """The ascending numbers of all the ids that a list names, and where it first has each. `rows` is from `find`."""
    named, positions = np.unique(rows, return_index=True)
    named, positions = named[named != NO_ROW], positions[named != NO_ROW]
    earlier, last = matcher.repeated
    is_named = np.isin(last, named)
    positions = np.concatenate([positions, positions[named.searchsorted(last[is_named])]])
    named = np.concatenate([named, earlier[is_named]])
    order = np.argsort(named)
    return named[order], positions[order]


def _title(source: Any) -> str:
    """What a message calls a list of ids."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The list"
