"""Dividing samples, or groups of them, among the parts of a split."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorgen.order.seeds import RngDomain, random_u64, seed_for
from tensorgen.util.arrays import Floats, Integers

# With no more ways than this to place the groups, every one is tried.
_MOST_TRIED = 1 << 16
_MOST_EXCHANGES = 256


def apportion(weights: Sequence[float] | Floats, total: int) -> Integers:
    """Whole numbers that add up to `total`, as near to the weights' shares as can be."""
    exact = np.asarray(weights, np.float64) / np.sum(weights) * total
    counts: Integers = np.floor(exact).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def assign_subsets_by_id(ids: Sequence[str], fractions: Sequence[float], seed: int) -> Integers:
    """A side for each id that depends on nothing else. This is a promise to users: it must never change."""
    digests = b"".join(hashlib.sha256(f"{seed}:{name}".encode(errors="surrogateescape")).digest()[:6] for name in ids)
    points = np.frombuffer(digests, np.uint8).reshape(-1, 6) @ 256.0 ** -np.arange(1, 7)
    return np.searchsorted(np.cumsum(fractions)[:-1] / np.sum(fractions), points, "right")


def assign_subsets(
    count: int, fractions: Sequence[float], seed: int, groups: Integers | None, strata: Integers | None
) -> Integers:
    """A side for each sample. `groups` and `strata` number theirs from 0, with no gaps.

    Strata are placed from the rarest on. Each takes the groups that have one of its samples and no side yet.
    """
    shares = np.asarray(fractions, np.float64) / np.sum(fractions)
    group_of = np.arange(count) if groups is None else groups
    sizes = np.bincount(group_of)
    turns = random_u64(seed_for(seed, RngDomain.SPLIT), len(sizes))
    side = np.full(len(sizes), -1)
    placed = np.zeros(len(shares))
    by_stratum = [np.arange(count)] if strata is None else sorted(indices_by_label(strata), key=len)
    for members in by_stratum:
        own, weights = np.unique(group_of[members], return_counts=True)
        free = side[own] < 0
        held = np.bincount(side[own[~free]], weights[~free], len(shares))
        order = np.argsort(turns[own[free]])
        own, weights = own[free][order], weights[free][order]
        # What earlier strata were short of is made up here, by less than a group, so that the totals come out right.
        owed = np.clip(shares * placed.sum() - placed, -0.49 * weights.mean(), 0.49 * weights.mean()) if len(own) else 0
        targets = np.maximum(shares * len(members) + owed - held, 0)
        if len(own):
            targets = targets + 1e-9 * shares
            side[own] = _divide(weights, targets * weights.sum() / targets.sum())
            placed += np.bincount(side[own], sizes[own], len(shares))
    if groups is not None:
        _fill_empty(side, sizes, turns, len(shares))
    return side[group_of]


def indices_by_label(labels: Integers) -> list[Integers]:
    """The places that have each label."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])


def _divide(sizes: Integers, targets: Floats) -> Integers:
    """Sides for groups of these sizes, which are in random order, so that each side is near its target."""
    parts = len(targets)
    if (sizes == sizes[0]).all():
        return np.repeat(np.arange(parts), apportion(targets, len(sizes)))
    if len(sizes) <= 16 and parts ** len(sizes) <= _MOST_TRIED:
        ways = np.array(list(itertools.product(range(parts), repeat=len(sizes))))
        totals = np.stack([(ways == part) @ sizes for part in range(parts)], axis=1)
        misses = np.round(np.square(totals - targets).sum(axis=1), 6)
        return np.asarray(ways[np.lexsort((misses, (totals == 0).sum(axis=1) * (len(sizes) >= parts)))[0]])
    side = np.searchsorted(np.cumsum(targets)[:-1], np.cumsum(sizes) - sizes / 2)
    for _ in range(_MOST_EXCHANGES):
        if not _exchange(side, sizes, np.bincount(side, sizes, parts) - targets):
            break
    return side


def _exchange(side: Integers, sizes: Integers, excess: Floats) -> bool:
    """Move one group, or swap two, if that brings two sides nearer to their targets."""
    for over, under in sorted(itertools.permutations(range(len(excess)), 2), key=lambda p: excess[p[1]] - excess[p[0]]):
        gap = excess[over] - excess[under]
        givers, takers = np.flatnonzero(side == over), np.flatnonzero(side == under)
        if gap <= 1 + 1e-6 or not len(givers):
            continue
        back, first = np.unique(sizes[takers], return_index=True)
        back, takers = np.append(0, back), np.append(-1, takers[first])
        above = np.searchsorted(back, sizes[givers] - gap / 2)
        choices = np.clip([above - 1, above], 0, len(back) - 1)
        moved = sizes[givers] - back[choices]
        gains = moved * (gap - moved)
        which, giver = np.unravel_index(gains.argmax(), gains.shape)
        if gains[which, giver] > 1e-6:
            side[givers[giver]] = under
            if (taker := takers[choices[which, giver]]) >= 0:
                side[taker] = over
            return True
    return False


def _fill_empty(side: Integers, sizes: Integers, turns: NDArray[np.uint64], parts: int) -> None:
    """With few groups, nearest may be empty. Such a side takes the smallest group that another can spare."""
    for part in range(parts):
        counts = np.bincount(side, minlength=parts)
        if not counts[part] and len(spare := np.flatnonzero(counts[side] > 1)):
            side[spare[np.lexsort((turns[spare], sizes[spare]))[0]]] = part
