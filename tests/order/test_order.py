import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgen.order.blocks import Chunking, block_rows, plan_blocks
from tensorgen.order.order import Order
from tensorgen.order.permutation import Permutation
from tensorgen.order.seeds import RngDomain, seed_for


def samples_of(order, epoch=0):
    return [order.batch(epoch, index).samples.tolist() for index in range(len(order))]


@pytest.mark.parametrize("size", [1, 2, 1000, 16384, 16385, 65536, 100_003])
def test_a_permutation_is_one_whatever_stretches_are_asked_for(size):
    whole = Permutation(size, seed_for(0, RngDomain.SAMPLES)).between(0, size)
    assert np.array_equal(np.sort(whole), np.arange(size))
    piecemeal = Permutation(size, seed_for(0, RngDomain.SAMPLES))
    for start in range(size - 1, -1, -997):
        stop = min(start + 50, size)
        assert np.array_equal(piecemeal.between(start, stop), whole[start:stop])


def test_a_large_permutation_shows_no_pattern():
    size, bins = 200_000, 20
    values = Permutation(size, seed_for(3, RngDomain.SAMPLES)).between(0, size)
    coarse, fine = values * bins // size, values % bins
    for a, b in (np.arange(size) * bins // size, coarse), (coarse[1:], coarse[:-1]), (fine[1:], fine[:-1]):
        counts = np.bincount(a * bins + b, minlength=bins**2)
        chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert 280 < chi_squared < 450  # 361 degrees of freedom, within three deviations


def test_a_billion_samples_need_no_memory_for_each():
    tracemalloc.start()
    order = Order(10**9, 256, shuffle=True)
    last = order.batch(7, len(order) - 1).samples
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(last.tolist())) == 256
    assert peak < 10 << 20


@st.composite
def orders(draw):
    sizes = draw(st.lists(st.integers(1, 12), min_size=1, max_size=25))
    return Order(
        sum(sizes),
        batch_size=draw(st.integers(1, 9)),
        drop_last=draw(st.booleans()),
        shuffle=draw(st.booleans()),
        seed=draw(st.integers(0, 2**70)),
        world_size=draw(st.integers(1, 5)),
        blocks=draw(st.sampled_from([None, np.cumsum([0, *sizes])])),
        group_size=draw(st.integers(1, 60)),
    )


@settings(max_examples=400)
@given(orders(), st.integers(0, 3))
def test_ranks_take_disjoint_shares_in_equal_numbers_of_batches(order, epoch):
    ranks = [replace(order, rank=rank) for rank in range(order.world_size)]
    planned = [[rank.batch(epoch, index) for index in range(len(order))] for rank in ranks]
    own = [sample for rank in planned for batch in rank if not batch.padding for sample in batch.samples.tolist()]
    sizes = {len(batch.samples) for rank in planned for batch in rank}
    assert len(own) == len(set(own))
    if order.drop_last:
        assert sizes <= {order.batch_size}
        assert order.count - len(own) < order.world_size * order.batch_size
    else:
        assert sorted(own) == list(range(order.count))
        assert 1 <= min(sizes) <= max(sizes) <= order.batch_size
        padded = sum(batch.padding for rank in planned for batch in rank)
        assert padded == max(order.world_size * len(order) - order.count, 0)
    if not order.shuffle:
        assert own == sorted(own)
    for rank, batches in zip(ranks, planned, strict=True):
        full = batches[: rank.full_batches]
        assert all(len(batch.samples) == order.batch_size and not batch.padding for batch in full)
        if full:
            together = rank.batch(epoch, 0, len(full)).samples
            assert np.array_equal(together, np.concatenate([batch.samples for batch in full]))


@given(orders())
def test_a_window_is_within_its_size_or_one_block_and_holds_the_samples_drawn_from_it(order):
    if order.blocks is None:
        order = replace(order, blocks=np.array([0, order.count]))
    windows = order.shuffle_groups(1)
    for index in range(len(order)):
        planned = order.batch(1, index)
        for _, window, span in planned.group_spans:
            starts, sizes = windows.runs(window)
            assert sizes.sum() <= order.group_size or len(sizes) == 1
            held = {sample for start, size in zip(starts, sizes, strict=True) for sample in range(start, start + size)}
            assert held >= set(planned.samples[span].tolist())


def test_windows_are_even():
    order = Order(1010, 10, shuffle=True, blocks=np.arange(0, 1011, 10), group_size=500)
    assert sorted(np.diff(order.shuffle_groups(0).bounds)) == [330, 340, 340]


def test_neighbouring_seeds_and_epochs_are_unrelated():
    orders = [str(samples_of(Order(50, 50, shuffle=True, seed=seed), epoch)) for seed in range(4) for epoch in range(4)]
    assert len(set(orders)) == 16


def mean_entropy(order, classes):
    entropies = []
    for batch in samples_of(order):
        shares = np.unique(np.array(batch) * classes // order.count, return_counts=True)[1] / len(batch)
        entropies.append(-(shares * np.log2(shares)).sum())
    return np.mean(entropies)


@pytest.mark.parametrize("classes", [2, 16, 100])
@pytest.mark.parametrize("blocks", [300, 2048])
def test_with_room_for_256_blocks_sorted_data_mixes_nearly_as_well_as_in_a_full_shuffle(classes, blocks):
    count = blocks * 32
    staging = plan_blocks([Chunking(100, np.array([32]))], np.array([0, count]), 256 * 32 * 100, shared=False)
    full = Order(count, 64, shuffle=True)
    windowed = replace(full, blocks=staging.shuffled.starts, group_size=staging.group_size)
    assert mean_entropy(windowed, classes) >= 0.95 * mean_entropy(full, classes)


@given(st.lists(st.integers(1, 700), min_size=1, max_size=4), st.integers(1, 2000))
def test_block_ends_cut_few_chunks_of_any_field(steps, least):
    rows = block_rows(steps, least)
    for step in steps:
        ends = np.arange(1, step + 1) * rows  # After these the pattern repeats.
        assert np.count_nonzero(ends % step) <= rows / 8


def test_small_fields_stay_resident_and_do_not_shape_the_order():
    starts, images, labels = np.array([0, 5000]), Chunking(1000, np.array([50])), Chunking(8, np.array([1024]))
    alone, both = (plan_blocks(fields, starts, 1 << 20, shared=False) for fields in ([images], [images, labels]))
    assert [blocks.source_ids for blocks in both.resident] == [(1,)]
    assert (both.group_size, both.shuffled.starts.tolist()) == (alone.group_size, alone.shuffled.starts.tolist())
    assert plan_blocks([Chunking(1000, np.array([1])), labels], starts, 1 << 20, shared=False).shuffled is None


@pytest.mark.parametrize(
    ("count", "seed", "expected"),
    [
        (10, 0, [9, 6, 5, 3, 4]),
        (1000, 1, [448, 747, 219, 917, 561]),
        (1000000, 1099511627776, [432801, 2003, 543595, 978299, 486006]),
        (1000000000, 3, [167700908, 933297631, 789169009, 596915141, 701320620]),
    ],
)
def test_the_order_that_a_seed_gives_never_changes(count, seed, expected):
    assert Order(count, 5, shuffle=True, seed=seed).batch(1, 1).samples.tolist() == expected
