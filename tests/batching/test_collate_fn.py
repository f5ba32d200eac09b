"""Loaders with `collate_fn`."""

import random
from dataclasses import dataclass

import numpy as np
import pytest

from support import (
    STORAGES,
    as_bytes,
    assert_same,
    damage_chunk,
    documented,
    loader_of,
    ragged,
    samples_of,
    write,
    write_molecules,
    write_shards,
    x_of,
)
from tensorgen import ConfigError, DataError, Field, predict


def stack(samples):
    return tuple(map(np.stack, zip(*samples, strict=True)))


@pytest.fixture
def graphs(tmp_path, monkeypatch):
    """The documented loader's names, and the molecules that it reads."""
    monkeypatch.chdir(tmp_path)
    molecules = write_molecules(tmp_path / "molecules.h5")
    names = documented("how-to/variable-length.md", "Graphs")
    with names["loader"]:
        yield names, molecules


def test_the_documented_molecules_come_as_one_graph(graphs, caplog):
    names, molecules = graphs
    seen = []
    for ids, (graph, energy) in names["loader"].with_ids():
        for number, id in enumerate(ids):
            atoms = np.flatnonzero(graph["batch"] == number)
            edges = graph["edge_index"][:, np.isin(graph["edge_index"][0], atoms)]
            found = {"z": graph["z"][atoms], "pos": graph["pos"][atoms], "edge_index": edges - atoms[0]}
            assert_same(found | {"energy": energy[number]}, molecules[id])
        seen += ids
    assert seen == list(molecules)
    assert names["loader"].stats.samples == len(molecules)
    assert not caplog.records


def test_predict_gives_a_row_for_each_graph(graphs):
    class SumOfAtoms:
        def predict_on_batch(self, graph):
            return np.bincount(graph["batch"], graph["z"])

    names, molecules = graphs
    ids, sums, energies = predict(SumOfAtoms(), names["loader"], targets=True)
    assert (ids, sums.tolist()) == (list(molecules), [each["z"].sum() for each in molecules.values()])
    assert energies.tolist() == [each["energy"] for each in molecules.values()]


def test_arrays_refuses_to_join_graphs_and_its_cure_works(graphs):
    names, molecules = graphs
    with pytest.raises(ConfigError, match=f"cannot join.*batch_size={len(molecules)}"):
        names["loader"].arrays()
    with loader_of(names["loader"].samples, collate_fn=names["as_graph"], batch_size=len(molecules)) as loader:
        ids, (graph, _) = loader.arrays()
    assert (ids, graph["batch"].max()) == (list(molecules), len(molecules) - 1)


def test_arrays_joins_rows_in_the_selected_order(shards):
    with loader_of(samples_of(shards).select(np.s_[::-1]), collate_fn=stack) as loader:
        assert loader.arrays()[1][1].tolist() == list(range(99, -1, -1))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda samples: {"y": [y for _, y in samples], "n": len(samples)}, {"y": np.arange(2), "n": np.array(2)}),
        (lambda samples: np.concatenate([x for x, _ in samples]), x_of([0, 1]).reshape(8, 6)),
        (lambda samples: [x for x, _ in samples], tuple(x_of([0, 1]))),
        (lambda _: (1, 2.5, ["a", "bc"], [[1], [2]]), tuple(map(np.array, (1, 2.5, ["a", "bc"], [[1], [2]])))),
        (lambda _: {"lists": [[1], [2, 3]]}, {"lists": (np.array([1]), np.array([2, 3]))}),
    ],
)
def test_the_batch_has_the_structure_that_it_returns(shards, function, expected):
    with loader_of(shards, batch_size=2, collate_fn=function) as loader:
        batch = next(iter(loader))
    assert type(batch) is type(expected)
    assert_same(batch, expected)


@dataclass
class Graph:
    x: np.ndarray


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda samples: {"g": Graph(samples[0][0])}, r"class Graph as batch\['g'\].*in the training loop"),
        (lambda _: None, "returned None"),
        (lambda _: 1 / 0, "collate_fn raised ZeroDivisionError"),
    ],
)
def test_a_function_that_gives_no_arrays_is_an_error_under_any_policy(shards, function, message, on_error):
    with loader_of(shards, collate_fn=function, on_error=on_error) as loader, pytest.raises(DataError, match=message):
        next(iter(loader))


@pytest.mark.parametrize("function", [3, lambda samples, rng: samples])
def test_what_is_no_function_of_one_argument_is_refused(shards, function):
    with pytest.raises(ConfigError, match="collate_fn must be a function of one argument"):
        loader_of(shards, collate_fn=function)


def test_it_runs_after_transform_on_unpadded_samples_and_before_batch_transform(tmp_path):
    path = write(tmp_path / "a.h5", x=ragged([np.arange(n) for n in (1, 3, 2)]))
    functions = {
        "transform": lambda sample, _: (sample[0] + 1,),
        "collate_fn": lambda samples: {"x": np.concatenate([x for (x,) in samples])},
        "batch_transform": lambda batch, _: batch | {"sum": batch["x"].sum()},
    }
    with loader_of(path, Field("x", shape=(None,)), **functions) as loader:
        assert_same(loader.batch(0), {"x": np.array([1, 1, 2, 3, 1, 2]), "sum": 10})


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_a_sample_that_it_fails_on_is_blamed_and_the_others_are_unchanged(tmp_path, on_error):
    def in_place(samples):
        for x, y in samples:
            x += 1
            assert y != 5
        return stack(samples)

    paths = write_shards(tmp_path, **STORAGES["row chunks"])
    damage_chunk(paths[0], "x", (20, 0, 0))
    with loader_of(
        paths, batch_size=10 if on_error == "raise" else 50, collate_fn=in_place, on_error=on_error
    ) as loader:
        if on_error == "raise":
            with pytest.raises(DataError, match="s0:5"):
                list(loader)
            return
        (ids, (x, y)), _ = loader.with_ids()
        assert [fault.sample for fault in loader.stats.errors] == ["s0:5", "s0:20"]
        assert ids == [loader.samples.ids[number] for number in y]
    assert len(y) == (48 if on_error == "skip" else 50)
    np.testing.assert_array_equal(x, x_of(y) + 1)


def test_what_it_draws_follows_from_the_seed_in_any_process(shards, caplog):
    own = np.random.default_rng()

    def masking(samples):
        return np.array([np.random.random(), random.random(), own.random()]), stack(samples)[1]

    with loader_of(shards, collate_fn=masking) as here, loader_of(shards, collate_fn=masking, num_workers=2) as there:
        epochs = [as_bytes(here) for _ in range(2)]
        assert [as_bytes(there) for _ in range(2)] == epochs
    assert len({batch[0] for epoch in epochs for batch in epoch}) == 8
    assert not caplog.records
