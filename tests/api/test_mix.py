import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import (
    SMALL_BUFFER,
    STORAGES,
    as_bytes,
    labels,
    loader_of,
    noisy,
    samples_of,
    write,
    write_cohort,
    write_shards,
    x_of,
)
from tensorgen import ConfigError, Field, Samples
from tensorgen.order.mixing import MixedOrder
from tensorgen.order.order import Order


def assert_used_up_in_turn(draws, members):
    for start in range(0, len(draws), len(members)):
        turn = draws[start : start + len(members)]
        assert len(set(turn)) == len(turn)
        assert set(turn) <= set(members)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 40)), min_size=1, max_size=6), st.integers(1, 20))
def test_sources_come_in_proportion_and_are_used_up_before_they_repeat(sources, batch_size):
    sizes, counts = zip(*sources, strict=True)
    orders = tuple(Order(size, 1, shuffle=True, seed=n) for n, size in enumerate(sizes))
    order = MixedOrder(sum(counts), batch_size, shuffle=True, component_orders=orders, counts=counts)
    batches = [order.batch(epoch, index).samples for epoch in range(3) for index in range(len(order))]
    drawn, starts = np.concatenate(batches), np.cumsum([0, *sizes])
    for low, high, count in zip(starts, starts[1:], counts, strict=False):
        own = drawn[(drawn >= low) & (drawn < high)].tolist()
        assert len(own) == 3 * count
        assert_used_up_in_turn(own, range(low, high))
        assert all(abs(((b >= low) & (b < high)).sum() - len(b) * count / sum(counts)) < 3 for b in batches)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_mix_gives_the_same_bytes_however_it_is_run(tmp_path, storage):
    samples = samples_of(write_shards(tmp_path, **STORAGES[storage]))
    y = samples.values("y")
    mixed = Samples.mix([samples.select(y % 10 == 0), samples.select(y % 10 > 0)], weights=[1, 2], length=60)
    arguments = {"shuffle": True, "batch_size": 8, "shuffle_buffer": 2 * SMALL_BUFFER}
    with loader_of(mixed, **arguments) as loader:
        epochs = [list(loader) for _ in range(3)]
    found = labels(batch for epoch in epochs for batch in epoch)
    assert_used_up_in_turn([n for n in found if n % 10 == 0], range(0, 100, 10))
    assert_used_up_in_turn([n for n in found if n % 10], [n for n in range(100) if n % 10])
    with loader_of(mixed, num_workers=2, cache_size=3000, **arguments) as loader:
        assert [as_bytes(loader) for _ in range(2)] == list(map(as_bytes, epochs[:2]))
        next(iter(loader))
        state = json.loads(json.dumps(loader.state_dict()))
    with loader_of(mixed, **arguments) as loader:
        loader.load_state_dict(state)
        assert as_bytes(loader) == as_bytes(epochs[2][1:])


def test_the_order_of_a_mix_is_pinned(shards):
    mixed = Samples.mix([samples_of(shards[0]), samples_of(shards[1])], weights=[3, 1])
    assert loader_of(mixed, shuffle=True, batch_size=8).batch(1, epoch=2)[1].tolist() == [56, 1, 4, 5, 69, 15, 32, 22]


def test_ranks_share_a_mix(shards):
    mixed = Samples.mix([samples_of(shards[0]), samples_of(shards[1])], length=50)
    shares = [labels(loader_of(mixed, shuffle=True, rank=rank, world_size=3, batch_size=4)) for rank in range(3)]
    assert len({n for share in shares for n in share}) == 50


def test_class_balancing_and_its_statistics(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(90), y=np.repeat([0, 1, 2], [80, 7, 3]))
    label = Field("y", classes=3)
    for by in "y", label:
        with loader_of(samples_of(path, "x", label).balanced(by), shuffle=True, batch_size=9) as loader:
            assert all(y.sum(axis=0).tolist() == [3, 3, 3] for _, y in loader)
            assert loader.stats.fields["y"].classes == {0: 30, 1: 30, 2: 30}
            assert sorted(loader.arrays()[1][0]) == list(range(90))


def test_a_sample_that_comes_again_is_changed_anew(shards):
    ((x, y),) = loader_of(Samples.mix([samples_of(shards).select([5])], length=4), transform=noisy)
    assert y.tolist() == [5] * 4
    assert len(set(x[:, 0, 0])) == 4


def test_sources_may_differ_in_layout_and_type_and_be_mixes(tmp_path):
    files = samples_of(write_cohort(tmp_path / "files", 2))
    rows = samples_of(write(tmp_path / "a.h5", x=x_of([2, 3]).astype("u1"), y=np.uint8([2, 3])))
    mixed = Samples.mix([Samples.mix([files, rows]), rows.select([1])], length=8)
    assert labels(loader_of(mixed)) == mixed.values("y").tolist() == [y for _, y in mixed]
    assert sorted(mixed.ids) == ["1000", "1001", "a:0", *["a:1"] * 5]


def test_sources_are_padded_to_the_batchs_longest(tmp_path):
    paths = [write(tmp_path / f"{n}.h5", x=np.ones((2, n))) for n in (1, 3)]
    x = Field("x", shape=(None,))
    (((padded, lengths),),) = loader_of(Samples.mix([samples_of(path, [x, x.lengths()]) for path in paths]))
    assert padded.sum(axis=1).tolist() == lengths.tolist() == [1, 3, 1, 3]
    with pytest.raises(ConfigError, match="shape="):
        loader_of(Samples.mix([samples_of(path, "x") for path in paths]))


def test_a_replacement_comes_from_the_same_source(shards):
    samples = samples_of(shards, "x", Field("y", validate=lambda y: y != 0))
    mixed = Samples.mix([samples.select([0, 1]), samples.select(slice(2, None))])
    assert labels(loader_of(mixed, on_error="replace", max_errors=None)).count(1) == 50


def test_a_wrong_mix(shards):
    samples = samples_of(shards)
    for make, words in (
        (lambda: Samples.mix([]), "list of Samples"),
        (lambda: Samples.mix([samples], weights=[1, 2]), "1 numbers"),
        (lambda: Samples.mix([samples, samples], weights=[1, -1]), "0 or more"),
        (lambda: Samples.mix([samples, samples], weights=[1, 1e-9]), "would have none"),
        (lambda: Samples.mix([samples, samples_of(shards, "x")]), "same structure"),
        (lambda: Samples.mix([samples, samples_of(shards, "y", "y")]), "one shape and dtype"),
        (lambda: Samples.mix([samples]).split([0.5, 0.5]), "its sources first"),
    ):
        with pytest.raises(ConfigError, match=words):
            make()


def test_ids_of_different_sources_stay_apart(tmp_path):
    sources = [samples_of(write(tmp_path / name / "1.h5", x=[0])) for name in ("cases", "controls")]
    assert sorted(Samples.mix(sources).ids) == ["cases/1:0", "controls/1:0"]


def test_balancing_leaves_missing_labels_out(tmp_path):
    label = Field("y", classes=2, sentinel=255)
    samples = samples_of(write(tmp_path / "a.h5", x=range(6), y=[0, 0, 0, 1, 255, 255]), "x", label)
    for by in label, "y":
        assert sorted(samples.balanced(by).values("y")) == [0, 0, 1, 1]


def test_sources_that_were_split_apart_keep_their_figures(tmp_path):
    x = Field("x", standardize=True)
    splits = [samples_of(write(tmp_path / f"{n}.h5", x=[n] * 4), x).split([0.5, 0.5]) for n in (1, 9)]
    assert [x for (x,) in Samples.mix([train for train, _ in splits])] == [0] * 4


def test_a_class_has_one_number_in_every_source(tmp_path):
    path = write(tmp_path / "a.h5", y=[b"a"])
    with pytest.raises(ConfigError, match="two numbers"):
        Samples.mix([samples_of(path, Field("y", classes=names)) for names in (["a", "b"], ["b", "a"])])
