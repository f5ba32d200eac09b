"""Resuming a state with another `world_size` or `batch_size`."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import SMALL_BUFFER, STORAGES, as_bytes, labels, loader_of, noisy, ragged, samples_of, write, write_shards
from tensorgen import ConfigError, Field, Samples, Windows
from tensorgen.order.mixing import MixedOrder
from tensorgen.order.order import Order
from tensorgen.order.rest_of_epoch import EarlierRun, RestOfEpoch


def run(samples, state, batch_size, world_size, steps=None, **arguments):
    """The ids that all ranks deliver in some steps or up to the epoch's end, and their state after that."""
    ids, counts, states = [], set(), []
    for rank in range(world_size):
        sizes = {"batch_size": batch_size, "world_size": world_size, "rank": rank}
        with loader_of(samples, **{"shuffle": True, "shuffle_buffer": SMALL_BUFFER} | sizes | arguments) as loader:
            whole = len(loader)
            if state is not None:
                loader.load_state_dict(json.loads(json.dumps(state)))
            batches = list(itertools.islice(loader.with_ids(), steps))
            assert len(loader) == whole
            ids += [id for batch_ids, _ in batches for id in batch_ids]
            counts.add(len(batches))
            states.append(loader.state_dict())
    assert len(counts) == 1
    assert all(each == states[0] for each in states)
    return ids, states[0]


def kinds_of_samples(folder):
    def of(storage, *fields, **arguments):
        return samples_of(write_shards(folder / storage, **STORAGES[storage]), *fields, **arguments)

    rows = write(folder / "ragged.h5", x=ragged([np.arange(n % 7 + 1) for n in range(100)]))
    return {
        "rows": lambda: of("contiguous"),
        "blocks": lambda: of("blocks"),
        "windows": lambda: of("blocks", "x", "y", layout=Windows(3)),
        "ragged": lambda: samples_of(rows, Field("x", shape=(None,))),
        "mix": lambda: Samples.mix([of("contiguous"), of("blocks")], [0.3, 0.7], length=120),
        "many sources": lambda: Samples.mix(of("blocks").split([0.2] * 5)),
        "crops": lambda: of("blocks", "x", "y", layout=Windows(3)).draw(70),
        "weights": lambda: of("blocks").draw(110, 1 / np.arange(1, 101)),
    }


@pytest.mark.parametrize("kind", ["rows", "blocks", "windows", "ragged", "mix", "many sources", "crops", "weights"])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("first", [(4, 2), (8, 1)])
def test_no_sample_is_lost_or_repeated_and_the_next_epoch_is_as_usual(tmp_path, kind, shuffle, first):
    samples = kinds_of_samples(tmp_path)[kind]()
    whole, _ = run(samples, None, *first, shuffle=shuffle)
    ids, state = run(samples, None, *first, steps=3, shuffle=shuffle)
    for sizes, steps in ((3, 3), 2), ((3, 3), 1), ((7, 1), 1), ((6, 2), None):
        more, state = run(samples, state, *sizes, steps, shuffle=shuffle)
        ids += more
    assert Counter(ids) == Counter(whole)
    with loader_of(samples, batch_size=6, world_size=2, shuffle=shuffle, shuffle_buffer=SMALL_BUFFER) as fresh:
        fresh.set_epoch(1)
        assert state == fresh.state_dict()


@pytest.mark.parametrize("buffer", [SMALL_BUFFER, "1MiB"])
def test_workers_give_the_rest_with_its_values_and_then_whole_epochs(tmp_path, buffer):
    paths = write_shards(tmp_path, (400, 330), **STORAGES["blocks"])
    before, state = run(samples_of(paths), None, 8, 3, steps=5, shuffle_buffer=buffer)
    arguments = {"batch_size": 4, "shuffle": True, "shuffle_buffer": buffer}
    with loader_of(paths, num_workers=2, **arguments) as loader, loader_of(paths, **arguments) as fresh:
        loader.load_state_dict(state)
        rest = labels(loader)
        assert len(set(rest)) == len(rest) == 730 - len(before)
        assert loader.stats.chunks_decoded < 1.2 * 4 * (50 + 42)
        fresh.set_epoch(1)
        assert as_bytes(loader) == as_bytes(fresh)
        loader.load_state_dict(state)
        assert as_bytes([loader.batch(0)]) == as_bytes([fresh.batch(0)])
        assert loader.arrays()[0] == fresh.arrays()[0]
        assert labels(loader) == rest
        loader.load_state_dict(state)
        loader.set_epoch(0), fresh.set_epoch(0)
        assert as_bytes(loader) == as_bytes(fresh)


def test_a_sample_is_augmented_as_it_would_have_been(shards):
    with loader_of(shards, batch_size=10, shuffle=True, transform=noisy) as first:
        right = {y: x.tobytes() for batch in first for x, y in zip(*batch, strict=True)}
        state = first.state_dict() | {"epoch": 0, "batch": 4}
    with loader_of(shards, batch_size=7, shuffle=True, transform=noisy, seed=None) as second:
        second.load_state_dict(state)
        assert [x.tobytes() == right[y] for batch in second for x, y in zip(*batch, strict=True)] == [True] * 60


def test_a_state_between_epochs_stays_one_that_the_first_release_reads(shards):
    with loader_of(shards, batch_size=8) as first, loader_of(shards, batch_size=5, world_size=4) as second:
        first.set_epoch(3)
        second.load_state_dict(first.state_dict())
        assert (second.state_dict()["epoch"], len(list(second))) == (3, 5)
        assert second.state_dict()["settings"].keys() == first.state_dict()["settings"].keys()


def test_drop_last_leaves_out_a_rest_that_is_too_small(shards):
    _, state = run(samples_of(shards), None, 10, 1, steps=9, drop_last=True)
    with loader_of(shards, batch_size=11, shuffle=True, shuffle_buffer=SMALL_BUFFER, drop_last=True) as loader:
        loader.load_state_dict(state)
        assert (loader.state_dict()["epoch"], len(list(loader))) == (1, 9)


@pytest.mark.parametrize("earlier", [3, {"runs": [[0, 1, 1]], "data": {}}, {"runs": [[4, 1, 99]]}, {"runs": [[4, 1]]}])
def test_a_damaged_history_is_refused_and_changes_nothing(shards, earlier):
    with loader_of(shards) as loader:
        state = loader.state_dict()
        if isinstance(earlier, dict):
            earlier = {"data": state["data"]} | earlier
        with pytest.raises(ConfigError, match=r"damaged|but an epoch has"):
            loader.load_state_dict(state | {"settings": state["settings"] | {"earlier": earlier}})
        assert loader.state_dict() == state


sizes = st.tuples(st.integers(1, 9), st.integers(1, 7))


@settings(max_examples=300)
@given(
    st.integers(1, 90),
    st.booleans(),
    st.sampled_from(["rows", "blocks", "mix"]),
    st.lists(sizes, min_size=2),
    st.data(),
)
def test_any_runs_cover_an_epoch(count, drop_last, kind, runs, data):
    (batch_size, world_size), *later = runs[:5]
    blocks = np.unique(np.append(np.arange(0, count, 4), count)) if kind == "blocks" else None
    arguments = {"drop_last": drop_last, "shuffle": True, "world_size": world_size, "blocks": blocks, "group_size": 12}
    if kind == "mix":
        arguments |= {"component_orders": (Order(count, 1, shuffle=True),) * 2}
        arguments["counts"] = count // 2, count - count // 2
    make = MixedOrder if kind == "mix" else Order
    orders = [make(count, batch_size, rank=rank, **arguments) for rank in range(world_size)]
    original, earlier, seen = orders[0], [], []
    for following in [*later, None]:
        first, batches = orders[0].first_batch, len(orders[0])
        if first == batches:
            break
        stop = batches if following is None else data.draw(st.integers(first, batches - 1))
        for order, index in itertools.product(orders, range(first, stop)):
            indices = order.batch(0, index)
            assert 0 < len(indices.samples) == order.size_of(index) <= order.batch_size
            seen += [] if indices.padding else indices.samples.tolist()
            for _, group, span in indices.group_spans:
                starts, lengths = order.shuffle_groups(0).runs(group)
                assert all(((starts <= each) & (each < starts + lengths)).any() for each in indices.samples[span])
        if following is not None:
            earlier.append(EarlierRun(orders[0].batch_size, len(orders), stop))
            orders = [RestOfEpoch.of(original, earlier, following[0], n, following[1]) for n in range(following[1])]
    assert len(seen) == len(set(seen))
    assert count - len(seen) < (orders[0].batch_size * len(orders) if drop_last else 1)


@pytest.mark.parametrize(("epoch", "batch_size", "warns"), [(0, 8, True), (0, 5, True), (1, 8, False)])
def test_set_epoch_warns_if_it_undoes_a_state_just_loaded(shards, caplog, epoch, batch_size, warns):
    with loader_of(shards, batch_size=8) as first, loader_of(shards, batch_size=batch_size) as second:
        next(iter(first))
        second.load_state_dict(first.state_dict())
        second.set_epoch(epoch)
        assert sum(len(y) for _, y in second) == 100
        first.set_epoch(0)
    assert caplog.text.count("some samples will be repeated") == warns
