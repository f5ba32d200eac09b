"""Selecting and splitting: from masks, ids and fractions to sample numbers."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.api.id_lookup import IdLists
from tensorgen.api.ordered_split import split_in_order, windows_that_leak
from tensorgen.discovery.table_fields import as_keys
from tensorgen.errors import ConfigError
from tensorgen.order.splitting import assign_subsets, assign_subsets_by_id
from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.layouts import Groups, Patches
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.tables.id_lists import is_id_list
from tensorgen.util.arrays import Array, Flags, Integers, index_type, pieces_of
from tensorgen.util.text import counted

# The subset of a sample that has not been given one.
_UNASSIGNED = -1
# At least so many files, which each hold no more than a few groups, are taken to be one subject each.
_LEAST_FILES = 3
_FEW_GROUPS = 16


def positions_of(selector: Any, count: int) -> Integers:
    """The positions that a mask, indices or a slice picks among `count` samples. None may be picked twice."""
    if isinstance(selector, slice):
        return np.arange(*selector.indices(count))
    array = np.asarray(selector)
    array = array.ravel() if array.ndim > 1 and array.size == len(array) else array
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        hint = " For ids, pass ids=." if array.dtype.kind in "SUO" else ""
        raise ConfigError(f"select takes a one-dimensional mask or list of indices, not {selector!r:.80}.{hint}")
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


def labels_of(values: Array, argument: str) -> tuple[Integers, list[Any]]:
    """Return each sample's index among the distinct values, and those values. A row of several values is one label."""
    if values.dtype.hasobject:
        raise ConfigError(f"{argument} must have a value of one shape for each sample.")
    rows = values.reshape(len(values), -1)
    if rows.shape[1] != 1:
        distinct, labels = np.unique(rows, axis=0, return_inverse=True)
        return labels.reshape(-1), distinct.tolist()
    distinct = np.unique(np.concatenate([np.unique(rows[piece]) for piece in pieces_of(len(rows))]))
    labels = np.empty(len(rows), index_type(len(distinct)))
    for piece in pieces_of(len(rows)):
        labels[piece] = distinct.searchsorted(rows[piece, 0])
    return labels, distinct.tolist()


def split(
    selection: Selection,
    parts: Any,
    values: Callable[[Any], Array],
    *,
    by: Any,
    stratify: Any,
    seed: int,
    stable: bool = False,
    as_folds: bool = False,
    shuffle: bool = True,
    gap: int = 0,
    tolerant: bool,
) -> list[Selection]:
    """Divide a selection as `Samples.split` describes: first by the lists of ids, then what is left by the fractions.

    `values(field)` gives a field's value for each sample of the selection, in file order.
    """
    fractions = _fractions(parts)
    if not shuffle:
        _require_stored_order(selection, len(fractions) < len(parts), by, stratify, stable, gap)
        has_rows = selection.sample_set.sample_index.locator.has_rows
        groups = None if by is None and has_rows else _groups(selection, by, values)[0]
        return split_in_order(selection, list(fractions.values()), gap, groups)
    if gap:
        raise ConfigError(f"gap={gap} lies between parts that follow one another, so it needs shuffle=False.")
    if stable and stratify is not None:
        raise ConfigError(
            "stable=True chooses each sample's part from its id alone, so it cannot also stratify. Leave one of them "
            "out."
        )
    groups, names = _groups(selection, by, values)
    if as_folds and groups is not None and len(names) < len(parts):
        raise ConfigError(
            f"{len(parts)} folds need {len(parts)} groups of samples that stay together, such as values of by=, "
            f"episodes or volumes, and these samples have {counted(len(names), 'group')}. Ask for fewer folds, or "
            "pass another by=. With by=False the samples are split one by one, which lets overlapping windows or "
            "patches leak between the folds. For one series, use split(shuffle=False) instead."
        )
    sample_index = selection.sample_set.sample_index
    subset_of = np.full(len(selection), _UNASSIGNED, index_type(len(parts)))
    listed: dict[int, tuple[Integers, RangeSet]] = {}
    if len(fractions) < len(parts):
        by_groups = (groups, names) if by is not None and by is not False and groups is not None else None
        lists = IdLists(selection, tolerant, by_groups, by if isinstance(by, str) else "")
        listed = {number: lists.find(ids) for number, ids in enumerate(parts) if number not in fractions}
    for number, (chosen, _) in listed.items():
        selected = selection.numbers.rank(chosen)
        taken = selected[subset_of[selected] != _UNASSIGNED]
        if len(taken):
            if by and groups is not None:
                name = names[groups[taken[0]]]
            else:
                (name,) = sample_index.ids(selection.numbers.at(taken[:1]))
            raise ConfigError(f"The lists of parts {subset_of[taken[0]]} and {number} overlap: both have {name!r}.")
        subset_of[selected] = number
    free = subset_of == _UNASSIGNED
    if fractions and free.any():
        shares = list(fractions.values())
        if stable:
            drawn = _draw_by_id(selection, free, groups, names, shares, seed)
        else:
            free_groups = labels_of(groups[free], "by")[0] if groups is not None and listed else groups
            strata = None if stratify is None else _strata(values(stratify)[free if listed else slice(None)])
            drawn = assign_subsets(int(np.count_nonzero(free)), shares, seed, free_groups, strata)
        subset_of[free] = np.array(list(fractions), subset_of.dtype)[drawn]
    if groups is not None and listed:
        _require_whole_groups(groups, names, subset_of)
    if sample_index.locator.crosses_shards and by is not False:
        leaking = windows_that_leak(selection, subset_of)
        subset_of[selection.numbers.rank(leaking.to_array())] = _UNASSIGNED
        listed = {number: (chosen[~leaking.contains(chosen)], rest) for number, (chosen, rest) in listed.items()}
    for number in range(len(parts)):
        if number not in subset_of:
            among = counted(len(selection), "sample")
            if groups is not None:
                among += f" in {counted(len(names), 'group')}, and each group stays in one part"
            may_cut = bool(sample_index.locator.windows) and not as_folds
            cure = _cure_for_empty_part(by, is_grouped=groups is not None, has_lists=bool(listed), may_cut=may_cut)
            raise ConfigError(
                f"Part {number} of the split ({parts[number]!r:.60}) would be empty, with {among}. {cure}"
            )
    if by is None and groups is None and fractions:
        _warn_of_divided_files(selection, subset_of)
    return [
        selection.with_numbers(*listed[number]) if number in listed else selection.where(subset_of == number)
        for number in range(len(parts))
    ]


def _require_stored_order(
    selection: Selection, has_lists: bool, by: Any, stratify: Any, stable: bool, gap: int
) -> None:
    """Refuse what does not go with `shuffle=False`."""
    sample_index = selection.sample_set.sample_index
    for what, is_given in ("lists of ids", has_lists), ("stratify", stratify is not None), ("stable=True", stable):
        if is_given:
            raise ConfigError(f"shuffle=False cuts the samples in stored order, so it cannot go with {what}.")
    if isinstance(sample_index.locator.layout, Patches) and (gap or by is False):
        raise ConfigError("Patches have no rows, so shuffle=False keeps each volume whole. Leave out gap and by=False.")
    if sample_index.repacked_ids is not None and sample_index.repacked_ids.are_of_windows_or_patches:
        raise ConfigError(
            "These are repacked windows or patches, so which of them share rows is not known. "
            "Split their sources with shuffle=False, and repack each part."
        )


def folds_of(selection: Selection, parts: list[Selection]) -> list[tuple[Selection, Selection]]:
    """For each part of a split of `selection`, all the other parts as one, and that part."""
    part_of = np.full(len(selection), _UNASSIGNED, index_type(len(parts)))
    for number, part in enumerate(parts):
        for piece in pieces_of(len(part)):
            part_of[selection.numbers.rank(part.numbers.at(np.arange(piece.start, piece.stop)))] = number
    # A part also has the record of any samples that the split had to leave out.
    whole = replace(selection, excluded=parts[0].excluded)
    return [(whole.where((part_of != number) & (part_of != _UNASSIGNED)), part) for number, part in enumerate(parts)]


def _warn_of_divided_files(selection: Selection, subset_of: Integers) -> None:
    """Warn if files that each hold a few groups, as one patient's visits, have been divided among the subsets."""
    sample_index = selection.sample_set.sample_index
    if not isinstance(sample_index.locator.layout, Groups):
        return
    files, _ = labels_of(sample_index.shards.file_of_shard[selection.shards], "files")
    sizes = np.bincount(files)
    divided = _divided(files, subset_of)
    if len(divided) and len(sizes) >= _LEAST_FILES and np.median(sizes) <= _FEW_GROUPS:
        sample_index.warn_once(
            "The split puts groups of one file in different parts. If a file is one patient or subject, that leaks: "
            "pass by=Field(filename=True), or by= the field that names it. If it is meant, pass by=False."
        )


def _draw_by_id(
    selection: Selection, free: Flags, groups: Integers | None, names: list[str], shares: list[float], seed: int
) -> Integers:
    """For each `free` sample, the index of its share, which follows from the seed and its id, or its group's."""
    if groups is not None:
        return assign_subsets_by_id(names, shares, seed).astype(index_type(len(shares)))[groups[free]]
    ids_of = selection.sample_set.sample_index.ids
    pieces = (selection.numbers.at(piece.start + np.flatnonzero(free[piece])) for piece in pieces_of(len(free)))
    drawn = [assign_subsets_by_id(ids_of(piece), shares, seed).astype(index_type(len(shares))) for piece in pieces]
    return np.concatenate(drawn)


def _divided(groups: Integers, subset_of: Integers) -> Integers:
    """The groups whose samples are in more than one subset."""
    is_assigned = subset_of != _UNASSIGNED
    groups, subset_of = groups[is_assigned], subset_of[is_assigned]
    one_subset_of_group = np.empty(int(groups.max(initial=0)) + 1, subset_of.dtype)
    one_subset_of_group[groups] = subset_of
    return np.unique(groups[one_subset_of_group[groups] != subset_of])


def _require_whole_groups(groups: Integers, names: list[str], subset_of: Integers) -> None:
    """Raise if the samples of one group are in more than one subset."""
    if len(divided := _divided(groups, subset_of)):
        raise ConfigError(f"The lists put {names[divided[0]]!r} in two parts. If that is meant, pass by=False.")


def _fractions(parts: Any) -> dict[int, float]:
    """Check a split's `parts`, and return its fractions by subset. They divide whatever the lists of ids leave."""
    if not isinstance(parts, Sequence | np.ndarray) or isinstance(parts, str) or len(parts) < 2:
        raise ConfigError(f"split takes two or more fractions or lists of ids, such as [0.8, 0.2], not {parts!r:.80}.")
    fractions = {number: float(entry) for number, entry in enumerate(parts) if isinstance(entry, numbers.Real)}
    for entry in itertools.filterfalse(is_id_list, parts):
        if not isinstance(entry, numbers.Real) or not 0 < float(entry) <= 1:
            raise ConfigError(f"Each part of a split must be a fraction above 0, or a list of ids, not {entry!r}.")
    total = sum(fractions.values())
    if len(fractions) == len(parts) and not math.isclose(total, 1, abs_tol=0.011):
        raise ConfigError(f"The fractions of a split must add up to 1, but {list(parts)} add up to {total:g}.")
    return fractions


def _cure_for_empty_part(by: Any, *, is_grouped: bool, has_lists: bool, may_cut: bool) -> str:
    if has_lists:
        return "Check that each list names some of these samples, and that the lists leave some for each fraction."
    if not is_grouped:
        return "Give that part a larger fraction, or ask for fewer parts."
    if by is not None:
        return "Ask for fewer parts, or pass a by= that has more different values."
    cure = "To cut a series in time, pass shuffle=False." if may_cut else "Add more files, or ask for fewer parts."
    return (
        f"A group is the windows of one episode, or the patches of one volume. {cure} With by=False the samples are "
        "split one by one, which lets overlapping ones leak between the parts."
    )


def _groups(selection: Selection, by: Any, values: Callable[[Any], Array]) -> tuple[Integers | None, list[str]]:
    """Which samples must stay together: each sample's group, and the groups' ids. None if each goes by itself."""
    sample_index = selection.sample_set.sample_index
    if by is not None and by is not False:
        by_values = values(by)
        if sample_index.locator.windows and by_values.ndim > 1:  # An id in every row of a window.
            if (by_values != by_values[:, :1]).any():
                raise ConfigError(
                    "by changes within a window, so such windows belong to no one group. Split by a field that is the "
                    "same throughout each episode, or pass shuffle=False and no by."
                )
            by_values = by_values[:, 0]
        if by_values.dtype.kind == "f" and np.isnan(by_values).any():
            raise ConfigError(
                "by is NaN for some samples, so their groups are unknown. Select the other samples first."
            )
        as_keys(by_values[:1], "by")  # This raises for values that cannot be ids.
        groups, distinct = labels_of(by_values, "by")
        # Text that differs only in the spaces around it is one id, as it is in a table.
        keys = as_keys(np.array(distinct), "by")
        group_of_key = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return np.array([group_of_key[key] for key in keys], index_type(len(keys)))[groups], list(group_of_key)
    if by is None and isinstance(locator := sample_index.locator, EpisodeLocator) and locator.divides_shards:
        sizes, names = np.diff(selection.numbers.rank(locator.episode_starts)), sample_index.episode_names()
        used = np.flatnonzero(sizes)
        return np.arange(len(used), dtype=index_type(len(used))).repeat(sizes[used]), [names[n] for n in used.tolist()]
    if by is None and (sample_index.locator.windows or isinstance(sample_index.locator.layout, Patches)):
        sizes = np.diff(selection.starts)[selection.shards]
        shard_names = [sample_index.shard_names[shard] for shard in selection.shards.tolist()]
        return np.repeat(np.arange(len(sizes), dtype=index_type(len(sizes))), sizes), shard_names
    if by is None and sample_index.repacked_ids is not None and sample_index.repacked_ids.are_of_windows_or_patches:
        source_names = [
            np.array(sample_index.repacked_ids.source_names(*selection.locate(np.arange(piece.start, piece.stop))))
            for piece in pieces_of(len(selection))
        ]
        return labels_of(np.concatenate(source_names), "ids")
    return None, []


def _strata(values: Array) -> Integers:
    """The stratum of each sample. Raises if there are too many different values for them to be classes."""
    strata, distinct = labels_of(values, "stratify")
    if len(distinct) > max(len(strata) // 2, 16):
        raise ConfigError(
            f"stratify has {len(distinct):,} different values in {len(strata):,} samples. "
            "Divide it into classes, with Field(..., bins=[...])."
        )
    return strata
