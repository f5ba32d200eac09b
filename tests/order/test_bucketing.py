"""The order under `bucket_by`, with no files."""

import hashlib
import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgen.order.bucketing import BucketedOrder, BucketedRest
from tensorgen.order.mixing import MixedOrder
from tensorgen.order.order import Order
from tensorgen.order.rest_of_epoch import EarlierRun

RNG = np.random.default_rng(0)
LENGTHS = {
    "even": RNG.integers(20, 400, 20_000).astype(float),
    "long tail": np.ceil(RNG.lognormal(4, 0.7, 20_000)),
    "two kinds": RNG.choice([10.0, 500.0], 20_000, p=[0.8, 0.2]),
    "few": RNG.integers(20, 400, 800).astype(float),
}


def batches_of(order, epoch=0):
    return [order.batch(epoch, index).samples for index in range(order.first_batch, len(order))]


def padding(batches, lengths):
    return 1 - sum(lengths[rows].sum() for rows in batches) / sum(lengths[rows].max() * len(rows) for rows in batches)


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize("in_blocks", [False, True])
def test_padding_is_under_a_tenth_and_epochs_differ_and_are_not_sorted(kind, in_blocks):
    lengths = LENGTHS[kind]
    blocks = np.arange(0, len(lengths) + 1, 20) if in_blocks else None
    plain = Order(len(lengths), 32, shuffle=True, blocks=blocks, group_size=5000)
    first, second = (batches_of(BucketedOrder.of(plain, lengths), epoch) for epoch in range(2))
    assert padding(first, lengths) < 0.1 < 0.4 < padding(batches_of(plain), lengths)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10
    means = [lengths[rows].mean() for rows in first]
    assert abs(np.corrcoef(means[:-1], means[1:])[0, 1]) < 0.4


def test_ranks_have_about_as_much_work_at_each_step():
    lengths = LENGTHS["even"]
    order = BucketedOrder.of(Order(len(lengths), 32, shuffle=True, world_size=2), lengths)
    longest = [[lengths[rows].max() for rows in batches_of(order.for_rank(rank))] for rank in range(2)]
    assert np.corrcoef(longest)[0, 1] > 0.98


def test_drop_last_leaves_out_what_it_would_have():
    plain = Order(800, 33, drop_last=True, shuffle=True)
    bucketed = BucketedOrder.of(plain, LENGTHS["few"])
    assert set(np.concatenate(batches_of(bucketed))) == set(np.concatenate(batches_of(plain)))


def test_a_seed_keeps_its_order():
    order = BucketedOrder.of(Order(1000, 3, shuffle=True, seed=5), np.arange(1000.0) * 7 % 101)
    digest = hashlib.sha256(np.concatenate(batches_of(order, 2)).astype("<i8").tobytes())
    assert digest.hexdigest()[:16] == "8ce1e039ca44061d"


def test_an_epoch_that_is_resized_again_and_again_stays_bucketed():
    lengths = LENGTHS["even"]
    original = BucketedOrder.of(
        Order(20_000, 32, shuffle=True, blocks=np.arange(0, 20_001, 20), group_size=4000), lengths
    )
    earlier = [EarlierRun(32, 1, 5)]
    for batch_size, world_size in [(20, 4), (48, 1)] * 11:
        rest = BucketedRest.of(original, earlier, batch_size, 0, world_size)
        earlier.append(EarlierRun(batch_size, world_size, rest.first_batch + 2))
    assert padding(batches_of(rest), lengths) < 0.1


def in_blocks(count, **arguments):
    return Order(count, 1, shuffle=True, blocks=np.append(np.arange(0, count, 4), count), group_size=12, **arguments)


def require_sound_groups(order, indices, latest):
    """Each sample lies in the shuffle group that is named for it, and no component goes back to an earlier group."""
    for component, _, own_order, own in order.components(indices):
        if own_order.blocks is not None and not indices.padding:
            assert sum(span.stop - span.start for _, _, span in own.group_spans) == len(own.samples)
        assert 0 <= own.group_share_drawn <= 1
        for epoch, group, span in own.group_spans:
            starts, sizes = own_order.shuffle_groups(epoch).runs(group)
            assert all(((starts <= each) & (each < starts + sizes)).any() for each in own.samples[span])
            assert (epoch, group) >= latest.get((order, component), (0, 0))
            latest[order, component] = epoch, group


sizes = st.tuples(st.integers(1, 9), st.integers(1, 5))


@settings(max_examples=150)
@given(
    st.integers(2, 90) | st.just(300),
    st.booleans(),
    st.sampled_from(["rows", "blocks", "mix"]),
    st.lists(sizes, min_size=1, max_size=4),
    st.data(),
)
def test_any_runs_cover_an_epoch_and_keep_to_the_shuffle_groups(count, drop_last, kind, runs, data):
    (batch_size, world_size), *later = runs
    arguments = {"drop_last": drop_last, "shuffle": True, "world_size": world_size, "group_size": 12}
    if kind == "mix":
        counts = count // 2, count - count // 2
        plain = MixedOrder(count, batch_size, component_orders=(in_blocks(17),) * 2, counts=counts, **arguments)
    else:
        plain = Order(count, batch_size, blocks=in_blocks(count).blocks if kind == "blocks" else None, **arguments)

    def keys(indices):
        repeats = np.zeros_like(indices.samples) if indices.repeats is None else indices.repeats
        return list(zip(indices.samples.tolist(), repeats.tolist(), strict=True))

    shares = [plain.for_rank(rank) for rank in range(world_size)]
    whole = Counter(key for each in shares if each.share for key in keys(each.samples_between(0, 0, len(each.share))))
    original = BucketedOrder.of(plain, np.arange(400.0) * 7 % 31)
    orders, earlier, seen, latest = [original.for_rank(rank) for rank in range(world_size)], [], Counter(), {}
    for following in [*later, None]:
        first, batches = orders[0].first_batch, len(orders[0])
        if first == batches:
            break
        stop = batches if following is None else data.draw(st.integers(first, batches - 1))
        for order, index in itertools.product(orders, range(first, stop)):
            indices = order.batch(0, index)
            assert 0 < len(indices.samples) == order.size_of(index) <= order.batch_size
            seen.update([] if indices.padding else keys(indices))
            require_sound_groups(order, indices, latest)
        if following is not None:
            earlier.append(EarlierRun(orders[0].batch_size, len(orders), stop))
            orders = [BucketedRest.of(original, earlier, following[0], n, following[1]) for n in range(following[1])]
    assert seen <= whole
    assert (whole - seen).total() < (orders[0].batch_size * len(orders) if drop_last else 1)
