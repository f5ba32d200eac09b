"""A mix of more sources than a batch holds."""

import itertools

import numpy as np
import pytest

from serving import Served
from support import labels, loader_of, recipe, samples_of, write, x_of
from tensorgen import Samples

#: What the first release saved after one batch of `balanced(...)` below, and the samples that it gave next.
RELEASED_STATE = {
    "version": 1,
    "epoch": 0,
    "batch": 1,
    "failed": 0,
    "settings": {
        "batch_size": 6,
        "drop_last": False,
        "shuffle": True,
        "seed": 0,
        "shuffle_buffer": 1073741824,
        "world_size": 1,
        "on_error": "raise",
    },
    "data": {"layout": "mix", "samples": 300, "fields": "x (4, 6) float32; y () int64", "sources": "edd22eda9ff9b81f"},
    "left_out": [],
}
RELEASED_NEXT = [80, 204, 5, 241, 279, 106, 58, 113, 98, 135, 193, 180]


def balanced(folder, **arguments):
    numbers = np.arange(300)
    path = folder / "a.h5"
    if not path.exists():
        write(path, x=x_of(numbers), y=numbers, kind=numbers % 30)
    return loader_of(samples_of(path, "x", "y").balanced("kind"), **{"shuffle": True, "batch_size": 6} | arguments)


def test_all_classes_meet_and_each_still_comes_as_often(tmp_path):
    loader, pairs = balanced(tmp_path), set()
    for _ in range(4):
        batches = list(loader)
        assert sorted(labels(batches)) == list(range(300))
        pairs.update(pair for _, y in batches for pair in itertools.combinations(sorted(set(y % 30)), 2))
    assert len(pairs) > 0.98 * 30 * 29 / 2


@pytest.mark.parametrize("batch_size", [2, 4])
def test_uneven_sources_are_shared_among_ranks_with_no_sample_lost(shards, batch_size):
    samples = samples_of(shards)
    edges = [0, 1, 3, 10, 40, 41, 100]
    mix = Samples.mix([samples.select(slice(*ends)) for ends in itertools.pairwise(edges)], np.diff(edges).tolist())
    shares = [loader_of(mix, shuffle=True, batch_size=batch_size, rank=rank, world_size=3) for rank in range(3)]
    assert sorted(number for share in shares for number in labels(share)) == list(range(100))


@pytest.fixture(params=["local", "served"])
def loader(request, tmp_path):
    local = balanced(tmp_path)
    if request.param == "local":
        yield local
        return
    source = recipe(tmp_path, "return Loader(Samples('a.h5', 'x', 'y').balanced('kind'), num_workers=0)")
    with Served(tmp_path, source, workers=0) as server, server.loader(batch_size=6, seed=0) as client:
        yield client


def test_a_released_state_gives_the_samples_that_it_would_have_and_a_new_one_its_own(loader):
    batches = iter(loader)
    next(batches)
    state, following = loader.state_dict(), labels(batches)
    assert state["data"] == RELEASED_STATE["data"] | {"rounds": "shuffled"}
    loader.load_state_dict(RELEASED_STATE)
    assert loader.state_dict() == RELEASED_STATE
    assert labels(loader)[:12] == RELEASED_NEXT != following[:12]
    loader.load_state_dict(state)
    assert labels(loader) == following
