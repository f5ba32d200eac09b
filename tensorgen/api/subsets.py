"""Selecting and splitting: from masks, ids and fractions to sample numbers."""

from __future__ import annotations

import itertools
import logging
import math
import numbers
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tensorgen.discovery.table_fields import IdLevel, as_keys, levels_of
from tensorgen.errors import ConfigError
from tensorgen.order.splitting import assign_subsets, assign_subsets_by_id
from tensorgen.samples.layouts import Patches
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.tables.id_lists import is_id_list, read_ids
from tensorgen.tables.join import NO_ROW, IdMatcher
from tensorgen.util.arrays import Array, Flags, Integers

logger = logging.getLogger("tensorgen")


def positions_of(which: Any, count: int) -> Integers:
    """From a mask, indices or a slice."""
    if isinstance(which, slice):
        return np.arange(*which.indices(count))
    array = np.asarray(which)
    array = array.ravel() if array.ndim > 1 and array.size == len(array) else array
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        hint = " For ids, pass ids=." if array.dtype.kind in "SUO" else ""
        raise ConfigError(f"select takes a mask or indices, one axis of them, not {which!r:.80}.{hint}")
    if array.dtype.kind == "b":
        if len(array) != count:
            raise ConfigError(f"The mask has {len(array):,} flags, but there are {count:,} samples.")
        return np.flatnonzero(array)
    if (outside := (array < -count) | (array >= count)).any():
        raise ConfigError(f"There is no sample {array[outside][0]}: there are {count:,}.")
    positions: Integers = array.astype(np.int64) % count
    distinct, counts = np.unique(positions, return_counts=True)
    if len(distinct) < len(positions):
        raise ConfigError(
            f"Index {distinct[counts.argmax()]} is selected {counts.max()} times, but an epoch has each sample once. "
            "For a mask pass booleans, and to repeat samples use Samples.mix."
        )
    return positions


class IdLists:
    """Finds the samples that lists of ids name: by their own ids, or their episodes', or the values of a field."""

    def __init__(self, selection: Selection, tolerant: bool, keys: list[str] | None = None, hint: str = "") -> None:
        self._selection = selection
        self._tolerant = tolerant
        sample_index = selection.sample_set.sample_index
        self._hint = re.split("[/@]", hint or (sample_index.given_ids.name if sample_index.given_ids else ""))[-1]
        self._levels = (
            levels_of(sample_index, sample_index.population)
            if keys is None
            else [IdLevel(IdMatcher(keys), selection.numbers)]
        )
        self._complete = keys is None

    def find(self, source: Any) -> tuple[Integers, RangeSet]:
        """The selection's samples, in the list's order, and those that it names which only lack a label."""
        selection, sample_index = self._selection, self._selection.sample_set.sample_index
        keys = read_ids(source, [level.matcher for level in self._levels], self._hint)
        if not keys:
            raise ConfigError(f"{_title(source)} has no ids.")
        matches = [level.matcher.find(keys) for level in self._levels]
        best = int(np.argmax([(found != NO_ROW).sum() for found in matches]))
        (matcher, among), found = self._levels[best], matches[best]
        self._judge_unknown(source, [key for key, at in zip(keys, found, strict=True) if at == NO_ROW], keys, matcher)
        turn = np.full(len(matcher.ids), len(keys))
        np.minimum.at(turn, found[found != NO_ROW], np.flatnonzero(found != NO_ROW))
        turn = turn[[matcher.exact[name] for name in matcher.ids]]
        named = np.flatnonzero(turn < len(keys))
        runs = sample_index.samples_of(named) if among is None else RangeSet.of(among.at(named))
        chosen = (runs & selection.numbers).to_array()
        turns = turn[sample_index.locator.locate(chosen)[0] if among is None else among.rank(chosen)]
        return chosen[np.argsort(turns, kind="stable")], runs & selection.unlabelled

    def _judge_unknown(self, source: Any, unknown: list[str], keys: list[str], matcher: IdMatcher) -> None:
        sample_index = self._selection.sample_set.sample_index
        lost = {name for key in sample_index.left_out for name in (key.rpartition("/")[2], key.rpartition(":")[2])}
        lost |= {
            sample_index.id_names.stems[path]
            for path, key in sample_index.id_names.relative.items()
            if key in sample_index.left_out
        }
        excused = IdMatcher(sorted(lost)).find([key.rpartition(":")[0] or key for key in unknown])
        unknown = [key for key, at in zip(unknown, excused, strict=True) if at == NO_ROW and key not in lost]
        if not unknown:
            return
        message = (
            f"{_title(source)} names {len(unknown):,} ids that no sample has, such as {unknown[0]!r}. "
            f"The samples' are like {matcher.ids[0]!r}."
        )
        if len(unknown) == len(keys) or (self._complete and not self._tolerant):
            raise ConfigError(
                message + " To go on without them, make the Samples with on_error='skip'." * (len(unknown) < len(keys))
            )
        logger.warning("%s", message)


def _title(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "The list"


def labels_of(values: Array, argument: str) -> tuple[Integers, list[Any]]:
    """Each sample's number among the distinct values, and those. A row of several values is one label."""
    if values.dtype.hasobject:
        raise ConfigError(f"{argument} must have a value of one shape for each sample.")
    rows = values.reshape(len(values), -1)
    distinct, labels = np.unique(
        rows[:, 0] if rows.shape[1] == 1 else rows, axis=None if rows.shape[1] == 1 else 0, return_inverse=True
    )
    return labels.reshape(-1), distinct.tolist()


def split(
    selection: Selection,
    parts: Any,
    values: Callable[[Any], Array],
    *,
    by: Any,
    stratify: Any,
    seed: int,
    stable: bool,
    tolerant: bool,
) -> list[Selection]:
    """`values` gives a field for each member, in file order."""
    fractions = _fractions(parts)
    if stable and stratify is not None:
        raise ConfigError("stable=True sets each side from an id alone, so it cannot also stratify.")
    groups, names = _groups(selection, by, values)
    side = np.full(len(selection), -1)
    listed: dict[int, tuple[Integers, RangeSet]] = {}
    if len(fractions) < len(parts):
        keys = None if by is None or by is False else [names[group] for group in groups.tolist()]  # type: ignore[union-attr]
        lists = IdLists(selection, tolerant, keys, by if isinstance(by, str) else "")
        listed = {number: lists.find(part) for number, part in enumerate(parts) if number not in fractions}
    for number, (chosen, _) in listed.items():
        members = selection.numbers.rank(chosen)
        for member in members[side[members] >= 0][:1].tolist():
            name = (
                names[groups[member]]
                if by and groups is not None
                else selection.sample_set.sample_index.ids(selection.numbers.at(np.array([member])))[0]
            )
            raise ConfigError(f"The lists of parts {side[member]} and {number} overlap: both have {name!r}.")
        side[members] = number
    free = side < 0
    if fractions and free.any():
        shares, own = list(fractions.values()), None if groups is None else np.unique(groups[free], return_inverse=True)
        if stable:
            ids = (
                selection.sample_set.sample_index.ids(selection.numbers.to_array()[free])
                if own is None
                else [names[g] for g in own[0]]
            )
            drawn = assign_subsets_by_id(ids, shares, seed)[slice(None) if own is None else own[1]]
        else:
            strata = None if stratify is None else _strata(values(stratify), free)
            drawn = assign_subsets(int(free.sum()), shares, seed, None if own is None else own[1], strata)
        side[free] = np.array(list(fractions))[drawn]
    if groups is not None and listed:
        for group in np.flatnonzero(np.bincount(np.unique(np.stack([groups, side])[:, side >= 0], axis=1)[0]) > 1)[:1]:
            raise ConfigError(f"The lists put {names[group]!r} in two parts. If that is meant, pass by=False.")
    for number in range(len(parts)):
        if number not in side:
            among = f"{len(selection):,} samples" + ("" if groups is None else f" in {len(names):,} groups")
            raise ConfigError(f"Part {number} of the split ({parts[number]!r:.60}) would be empty: there are {among}.")
    members = np.arange(len(selection)) if selection.arrangement is None else selection.arrangement
    return [
        selection.of(*listed[n]) if n in listed else selection.of(selection.numbers.at(members[side[members] == n]))
        for n in range(len(parts))
    ]


def _fractions(parts: Any) -> dict[int, float]:
    """By the number of the part. They divide whatever the lists of ids leave."""
    if not isinstance(parts, Sequence | np.ndarray) or isinstance(parts, str) or len(parts) < 2:
        raise ConfigError(f"split takes two or more fractions or lists of ids, such as [0.8, 0.2], not {parts!r:.80}.")
    fractions = {n: float(part) for n, part in enumerate(parts) if isinstance(part, numbers.Real)}
    for part in itertools.filterfalse(is_id_list, parts):
        if not isinstance(part, numbers.Real) or not 0 < float(part) <= 1:
            raise ConfigError(f"Each part of a split must be a fraction above 0, or a list of ids, not {part!r}.")
    if len(fractions) == len(parts) and not math.isclose(total := sum(fractions.values()), 1, abs_tol=0.011):
        raise ConfigError(f"The fractions of a split must add up to 1, but {list(parts)} add up to {total:g}.")
    return fractions


def _groups(selection: Selection, by: Any, values: Callable[[Any], Array]) -> tuple[Integers | None, list[str]]:
    """Each member's group, and the groups' ids, or None if each sample goes by itself."""
    sample_index = selection.sample_set.sample_index
    if by is not None and by is not False:
        found = values(by)
        if sample_index.locator.windows and found.ndim > 1:  # An id in every row of a window.
            if (found != found[:, :1]).any():
                raise ConfigError("by changes within a window, so such windows belong to no one group.")
            found = found[:, 0]
        if found.dtype.kind == "f" and np.isnan(found).any():
            raise ConfigError("by is NaN for some samples, so their groups are unknown. Select the others first.")
        as_keys(found[:1], "by")
        groups, distinct = labels_of(found, "by")
        # Text that differs only in the spaces around it is one id, as it is in a table.
        keys = as_keys(np.array(distinct), "by")
        merged = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return np.array([merged[key] for key in keys])[groups], list(merged)
    if by is None and (sample_index.locator.windows or isinstance(sample_index.locator.layout, Patches)):
        sizes = np.diff(selection.starts)[selection.shards]
        return np.repeat(np.arange(len(sizes)), sizes), [
            sample_index.names[shard] for shard in selection.shards.tolist()
        ]
    return None, []


def _strata(values: Array, free: Flags) -> Integers:
    strata, distinct = labels_of(values[free], "stratify")
    if len(distinct) > max(len(strata) // 2, 16):
        raise ConfigError(
            f"stratify has {len(distinct):,} different values in {len(strata):,} samples. "
            "Divide it into classes, with Field(..., bins=[...])."
        )
    return strata
