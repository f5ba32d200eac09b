"""The order of a draw, with no files."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgen.order.drawing import SweepOrder
from tensorgen.order.strata import EvenStrata, WeightedStrata

SEEDS = st.integers(0, 99)
BLOCK_SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=20)


def whole_sweep(strata, sweep):
    return strata.samples(sweep, np.arange(strata.size(sweep)))


@settings(max_examples=60, deadline=None)
@given(st.integers(1, 70), st.integers(1, 70), SEEDS)
def test_even_strata_give_each_sample_once_a_cycle(count, number, seed):
    strata, position = EvenStrata(count, min(number, count), seed), 0
    for cycle in range(2):
        taken = []
        while len(taken) < count:
            sweep, start = strata.locate(position)
            samples = whole_sweep(strata, sweep)
            assert start == 0
            assert strata.repeats(sweep, samples).tolist() == [cycle] * len(samples)
            every = np.arange(count + 1)
            assert strata.draws_before(sweep, every).tolist() == samples.searchsorted(every).tolist()
            taken += samples.tolist()
            position += len(samples)
        assert sorted(taken) == list(range(count))


def test_even_strata_do_not_overflow():
    count, number = 2**52 + 12345, 2**31 - 1
    strata = EvenStrata(count, number, 0)
    for sweep in 0, count // number - 1, count // number:
        draws = np.array([0, 7, strata.size(sweep) // 2, strata.size(sweep) - 1])
        samples = strata.samples(sweep, draws)
        assert 0 <= samples[0] < samples[1] < samples[2] < samples[3] < count
        assert strata.draws_before(sweep, samples).tolist() == draws.tolist()


@settings(max_examples=60, deadline=None)
@given(st.lists(st.floats(1e-300, 1e308), min_size=1, max_size=30), st.integers(1, 200), SEEDS)
def test_a_sweep_of_weighted_strata_is_off_by_less_than_two(weights, length, seed):
    strata, shares = WeightedStrata(np.array(weights), length, seed), np.array(weights) / max(weights)
    samples, every = whole_sweep(strata, 3), np.arange(len(weights) + 1)
    assert np.abs(np.bincount(samples, minlength=len(weights)) - shares / shares.sum() * length).max() < 2
    assert strata.draws_before(3, every).tolist() == samples.searchsorted(every).tolist()


def test_weights_below_one_draw_a_sweep_come_in_proportion_and_in_no_pattern():
    strata = WeightedStrata(np.tile([1.0, 3.0], 50), 10, 0)
    sweeps = np.array([whole_sweep(strata, sweep) for sweep in range(1000)])
    assert abs((sweeps % 2).mean() - 0.75) < 0.02
    assert len(np.unique(sweeps, axis=0)) == 1000


@settings(max_examples=150, deadline=None)
@given(BLOCK_SIZES, st.integers(1, 150), st.integers(1, 60), st.integers(1, 4), st.booleans(), st.booleans(), SEEDS)
def test_shuffle_groups_hold_their_draws_and_fit(sizes, length, capacity, ranks, has_weights, shuffle, seed):
    blocks = np.cumsum([0, *sizes])
    count = int(blocks[-1])
    strata = EvenStrata(count, min(length, count), seed)
    if has_weights:
        strata = WeightedStrata(np.random.default_rng(seed).lognormal(0, 3, count), length, seed)
    arguments = {"blocks": blocks, "group_size": capacity, "strata": strata, "ranks": ranks}
    order, size = SweepOrder(count, 4, shuffle=shuffle, seed=seed, **arguments), strata.size(1)
    indices, groups = order.samples_between(1, 0, size), order.shuffle_groups(1)
    assert (np.sort(indices.samples) if shuffle else indices.samples).tolist() == whole_sweep(strata, 1).tolist()
    assert len(set(zip(indices.samples.tolist(), indices.repeats.tolist(), strict=True))) == size
    assert order.samples_between(1, size // 2, size).samples.tolist() == indices.samples[size // 2 :].tolist()
    assert [group for _, group, _ in indices.group_spans] == list(range(len(groups)))
    assert {size * rank // ranks for rank in range(ranks)} <= set(groups.bounds)
    for _, group, span in indices.group_spans:
        starts, lengths = groups.runs(group)
        held = np.concatenate([np.arange(start, start + n) for start, n in zip(starts, lengths, strict=True)])
        assert set(indices.samples[span].tolist()) <= set(held.tolist())
        assert len(held) <= capacity or len(starts) == 1
        assert (blocks.searchsorted(starts, "right") == blocks.searchsorted(starts + lengths - 1, "right")).all()


def test_a_rank_prefetches_only_its_own_groups():
    strata, blocks = WeightedStrata(np.ones(600), 600, 0), np.arange(0, 601, 10)
    order = SweepOrder(600, 4, shuffle=True, blocks=blocks, group_size=100, strata=strata, ranks=3)
    assert [order.group_after(0, group) for group in range(6)] == [(0, 1), (1, 0), (0, 3), (1, 2), (0, 5), (1, 4)]
