"""Dividing samples, or groups of them, among the subsets of a split."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgen.order.seeds import RngDomain, random_u64, random_u64_at, seed_for
from tensorgen.util.arrays import Floats, Integers, index_type, pieces_of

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
    """A subset for each id, which does not depend on the other ids.

    This is a promise to users: what it gives must never change.
    """
    digests = b"".join(hashlib.sha256(f"{seed}:{name}".encode(errors="surrogateescape")).digest()[:6] for name in ids)
    points = np.frombuffer(digests, np.uint8).reshape(-1, 6) @ 256.0 ** -np.arange(1, 7)
    return np.searchsorted(np.cumsum(fractions)[:-1] / np.sum(fractions), points, "right")


def assign_subsets(
    count: int, fractions: Sequence[float], seed: int, groups: Integers | None, strata: Integers | None
) -> Integers:
    """A subset for each sample. `groups` and `strata` give each sample's, numbered from 0 with no gaps.

    Strata are placed from the rarest on. Each takes the groups that have one of its samples and no subset yet.
    """
    shares = np.asarray(fractions, np.float64) / np.sum(fractions)
    source = seed_for(seed, RngDomain.SPLIT)
    by_stratum: Sequence[Integers | range] = (
        [range(count)] if strata is None else sorted(indices_by_label(strata), key=len)
    )
    if groups is None:
        return _assign_single_samples(count, shares, source, by_stratum)
    sizes = counts_of(groups)
    random_keys = random_u64(source, len(sizes))
    subset_of = np.full(len(sizes), -1)
    placed = np.zeros(len(shares))
    for samples in by_stratum:
        # A group's weight is how many of this stratum's samples it has.
        stratum_groups, weights = np.arange(len(sizes)), sizes
        if strata is not None:
            stratum_groups, weights = np.unique(groups[samples], return_counts=True)
        free = subset_of[stratum_groups] < 0
        if not free.any():
            continue
        already_placed = np.bincount(subset_of[stratum_groups[~free]], weights[~free], len(shares))
        order = np.argsort(random_keys[stratum_groups[free]])
        free_groups, weights = stratum_groups[free][order], weights[free][order]
        targets = _targets(shares, len(samples), placed, already_placed, weights.mean())
        subset_of[free_groups] = _divide(weights, targets * weights.sum() / targets.sum())
        placed += np.bincount(subset_of[free_groups], sizes[free_groups], len(shares))
    _fill_empty(subset_of, sizes, random_keys, len(shares))
    return subset_of.astype(index_type(len(shares)))[groups]


def _assign_single_samples(
    count: int, shares: Floats, source: np.random.SeedSequence, by_stratum: Sequence[Integers | range]
) -> Integers:
    """Subsets for samples that are in no groups. In each stratum, the lowest random keys go to the first subset."""
    subset_of = np.empty(count, index_type(len(shares)))
    placed = np.zeros(len(shares))
    for samples in by_stratum:
        targets = _targets(shares, len(samples), placed, 0.0, 1.0)
        counts = apportion(targets * len(samples) / targets.sum(), len(samples))
        keys = np.empty(len(samples), np.uint64)
        for piece in pieces_of(len(samples)):
            keys[piece] = random_u64_at(source, _as_array(samples[piece]))
        firsts = [first for first in np.cumsum(counts).tolist() if first < len(samples)]
        if firsts:
            keys.partition(firsts)
        lowest_keys = keys[firsts]
        for piece in pieces_of(len(samples)):
            indices = _as_array(samples[piece])
            subset_of[indices] = lowest_keys.searchsorted(random_u64_at(source, indices), "right")
        placed += counts
    return subset_of


def _as_array(indices: Integers | range) -> Integers:
    return np.arange(indices.start, indices.stop) if isinstance(indices, range) else indices


def _targets(shares: Floats, size: int, placed: Floats, already_placed: Any, group_size: float) -> Floats:
    """How many more samples of a stratum each subset should get, given what it has of all strata and of this one."""
    # What earlier strata were short of is made up here, by less than a group, so that the totals come out right.
    owed = np.clip(shares * placed.sum() - placed, -0.49 * group_size, 0.49 * group_size)
    return np.asarray(np.maximum(shares * size + owed - already_placed, 0) + 1e-9 * shares)


def counts_of(labels: Integers) -> Integers:
    """How often each label from 0 up comes. Unlike `numpy.bincount`, this does not widen all the labels first."""
    counts = np.zeros(int(labels.max()) + 1, np.int64)
    for piece in pieces_of(len(labels)):
        np.add.at(counts, labels[piece], 1)
    return counts


def indices_by_label(labels: Integers) -> list[Integers]:
    """For each label from 0 up, the indices that have it."""
    indices = np.argsort(labels, kind="stable").astype(np.promote_types(index_type(len(labels)), np.int32))
    return np.split(indices, np.cumsum(counts_of(labels))[:-1])


def _divide(sizes: Integers, targets: Floats) -> Integers:
    """Subsets for groups of these sizes, which are in random order, so that each subset is near its target."""
    subset_count = len(targets)
    if (sizes == sizes[0]).all():
        return np.repeat(np.arange(subset_count), apportion(targets, len(sizes)))
    if len(sizes) <= 16 and subset_count ** len(sizes) <= _MOST_TRIED:
        ways = np.array(list(itertools.product(range(subset_count), repeat=len(sizes))))
        totals = np.stack([(ways == subset) @ sizes for subset in range(subset_count)], axis=1)
        misses = np.round(np.square(totals - targets).sum(axis=1), 6)
        # Where there are groups enough, leaving no subset empty comes before nearness.
        empty = (totals == 0).sum(axis=1) if len(sizes) >= subset_count else np.zeros(len(ways), np.int64)
        return np.asarray(ways[np.lexsort((misses, empty))[0]])
    subset_of = np.searchsorted(np.cumsum(targets)[:-1], np.cumsum(sizes) - sizes / 2)
    for _ in range(_MOST_EXCHANGES):
        if not _exchange(subset_of, sizes, np.bincount(subset_of, sizes, subset_count) - targets):
            break
    return subset_of


def _exchange(subset_of: Integers, sizes: Integers, excess: Floats) -> bool:
    """Move one group, or swap two, if that brings two subsets nearer to their targets. False if nothing does."""
    pairs = itertools.permutations(range(len(excess)), 2)
    widest_gap_first = sorted(pairs, key=lambda pair: excess[pair[1]] - excess[pair[0]])
    for over, under in widest_gap_first:
        gap = excess[over] - excess[under]
        givers, takers = np.flatnonzero(subset_of == over), np.flatnonzero(subset_of == under)
        if gap <= 1 + 1e-6 or not len(givers):
            continue
        returned_sizes, first = np.unique(sizes[takers], return_index=True)
        # A plain move is a swap with nothing: size 0, and group -1.
        returned_sizes, takers = np.append(0, returned_sizes), np.append(-1, takers[first])
        above = np.searchsorted(returned_sizes, sizes[givers] - gap / 2)
        choices = np.clip([above - 1, above], 0, len(returned_sizes) - 1)
        moved = sizes[givers] - returned_sizes[choices]
        gains = moved * (gap - moved)
        choice, giver = np.unravel_index(gains.argmax(), gains.shape)
        if gains[choice, giver] > 1e-6:
            subset_of[givers[giver]] = under
            taker = takers[choices[choice, giver]]
            if taker >= 0:
                subset_of[taker] = over
            return True
    return False


def _fill_empty(subset_of: Integers, sizes: Integers, random_keys: NDArray[np.uint64], subset_count: int) -> None:
    """Give each empty subset the smallest group that another can spare.

    With few groups, the division that is nearest to the fractions may leave a subset empty.
    """
    for subset in range(subset_count):
        counts = np.bincount(subset_of, minlength=subset_count)
        if counts[subset]:
            continue
        spare = np.flatnonzero(counts[subset_of] > 1)
        if len(spare):
            subset_of[spare[np.lexsort((random_keys[spare], sizes[spare]))[0]]] = subset
