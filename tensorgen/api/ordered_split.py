"""Splitting in stored order, so that no row is in two parts and a gap of rows lies between them."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.order.splitting import apportion
from tensorgen.samples.range_set import EMPTY_SET, RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Integers, pieces_of


def split_in_order(selection: Selection, shares: Sequence[float], gap: int, groups: Integers | None) -> list[Selection]:
    """Consecutive parts of a selection, which share what the gaps leave. `groups` has each sample's, if any."""
    count = len(selection)
    cuts = None if groups is None else _cuts_between_groups(groups)
    if cuts is not None and len(cuts) < len(shares) - 1:
        raise ConfigError(
            f"{len(shares)} parts cannot be cut in stored order without dividing a group of by=. The most that can be "
            f"cut is {len(cuts) + 1:,}. Pass another by=, or shuffle=True."
        )
    # How many samples the gaps take depends on where they fall, so the first placing only measures that.
    stretches = _place_parts(selection, np.ones(len(shares), np.int64), gap, cuts)
    if all(stretches):
        smallest_parts = stretches
        for _ in range(2):
            sizes = np.maximum(apportion(shares, max(sum(map(len, stretches)), len(shares))), 1)
            stretches = _place_parts(selection, sizes, gap, cuts)
        # A gap may still swallow a small last part, which then takes what it needs from the others.
        while not all(stretches) and sizes[:-1].max() > 1:
            sizes[sizes[:-1].argmax()] -= max(sizes[:-1].max() // 100, 1)
            stretches = _place_parts(selection, sizes, gap, cuts)
        stretches = stretches if all(stretches) else smallest_parts
    if not all(stretches):
        raise ConfigError(
            f"Part {list(map(bool, stretches)).index(False)} of the split would be empty: there are {count:,} samples, "
            f"and parts may share no row and must be gap={gap:,} rows apart. Ask for fewer parts or a smaller gap, "
            "or take shorter windows."
        )
    return [_stretch_of(selection, stretch) for stretch in stretches]


def _place_parts(selection: Selection, sizes: Integers, gap: int, cuts: Integers | None) -> list[range]:
    """The selected indices of parts of these sizes, with gaps between them. The last takes all that is left."""
    locator, count = selection.sample_set.sample_index.locator, len(selection)

    def span(selected_index: int) -> tuple[int, int]:
        lows, highs = locator.spans(selection.numbers.at(np.array([selected_index])))
        return lows.item(), highs.item()

    stretches, start, planned_stop = [], 0, 0
    for number, size in enumerate(sizes[:-1].tolist()):
        planned_stop += size
        stop = min(max(planned_stop, start + 1), count)
        if cuts is not None:
            usable = cuts[: len(cuts) - (len(sizes) - 2 - number)]  # Each later part needs one too.
            usable = usable[usable > start]
            stop = usable.item(np.abs(usable - stop).argmin()) if len(usable) else count
        stretches.append(range(start, stop))
        start = bisect.bisect_right(range(count), span(stop - 1)[1] + gap, lo=stop, key=lambda index: span(index)[0])
        planned_stop += start - stop
    return [*stretches, range(start, count)]


def _cuts_between_groups(groups: Integers) -> Integers:
    """The selected indices before which a cut divides no group."""
    indices = np.arange(len(groups))
    last_of_group = np.zeros(int(groups.max()) + 1, np.int64)
    np.maximum.at(last_of_group, groups, indices)
    return np.flatnonzero(np.maximum.accumulate(last_of_group[groups]) == indices)[:-1] + 1


def _stretch_of(selection: Selection, stretch: range) -> Selection:
    first, last = selection.numbers.at(np.array([stretch[0], stretch[-1]])).tolist()
    outside = selection.numbers - RangeSet.between([first], [last + 1])
    return replace(selection.minus(outside), unlabelled=EMPTY_SET)


def windows_that_leak(selection: Selection, subset_of: Integers) -> RangeSet:
    """The windows of a series that reach from their own subset's rows into another's. -1 is no subset.

    A subset's rows begin where its first window starts or, if that is the first of its file, where the file does.
    """
    locator = selection.sample_set.sample_index.locator
    assigned = np.flatnonzero(subset_of >= 0)
    changes = np.flatnonzero(np.diff(subset_of[assigned])) + 1
    shards, rows = selection.locate(assigned[changes])
    is_in_same_file = selection.locate(assigned[changes - 1])[0] == shards
    borders = locator.row_starts[shards] + np.where(is_in_same_file, rows, 0)

    def leaking(piece: slice) -> Integers:
        numbers = selection.numbers.at(assigned[piece])
        lows, highs = locator.spans(numbers)
        return numbers.compress(borders.searchsorted(lows, "right") != borders.searchsorted(highs, "right"))

    return RangeSet.joined(map(leaking, pieces_of(len(assigned))))
