"""Bucketed and collated batches in the frameworks."""

import numpy as np
import pytest

from support import assert_same, documented, loader_of, write_molecules
from tensorgen import ConfigError, DataError, predict
from tensorgen.testing import to_numpy


@pytest.fixture
def graphs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_molecules(tmp_path / "molecules.h5")
    names = documented("how-to/variable-length.md", "Graphs")
    with names["loader"]:
        yield names


@pytest.mark.parametrize(("module", "method"), [("torch", "to_torch"), ("jax", "to_jax"), ("tensorflow", "to_tf")])
@pytest.mark.parametrize("is_dict", [False, True])
def test_graphs_reach_each_framework(graphs, module, method, is_dict):
    pytest.importorskip(module)

    def collate(samples):
        batch = graphs["as_graph"](samples)
        return batch[0] | {"count": len(samples)} if is_dict else batch

    with loader_of(graphs["loader"].samples, collate_fn=collate, batch_size=8) as loader:
        for found, expected in zip(list(getattr(loader, method)("cpu")), list(loader), strict=True):
            assert_same(to_numpy(found), expected)


def test_torchs_own_collate_function_works_and_a_tensor_with_no_array_is_refused(shards):
    torch = pytest.importorskip("torch")
    with loader_of(shards, collate_fn=torch.utils.data.default_collate) as loader, loader_of(shards) as stacked:
        assert_same(list(loader), list(stacked))
    with loader_of(shards, collate_fn=lambda _: torch.eye(2).to_sparse()) as loader:
        with pytest.raises(DataError, match="collate_fn returned a Tensor that is not an array"):
            loader.batch(0)


def test_tensorflow_refuses_batches_that_differ_in_structure(shards):
    pytest.importorskip("tensorflow")
    with loader_of(shards, collate_fn=lambda samples: [x for x, _ in samples]) as loader:
        with pytest.raises(DataError, match="one structure"):
            loader.to_tf("cpu")


def test_keras_trains_on_graphs(graphs):
    keras = pytest.importorskip("keras")
    from tensorgen import TensorGenerator

    class SumOfAtoms(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, graph):
            sources = keras.ops.take(graph["pos"], graph["edge_index"][0], axis=0)
            return keras.ops.segment_sum(self.dense(graph["pos"])[:, 0] + keras.ops.mean(sources), graph["batch"], 10)

    model = SumOfAtoms()
    model.compile("sgd", "mae", jit_compile=False)
    arguments = {"batch_size": 10, "num_workers": 0}
    with TensorGenerator(graphs["loader"].samples, collate_fn=graphs["as_graph"], **arguments) as train:
        assert np.isfinite(model.fit(train, verbose=0).history["loss"]).all()
        assert train.stats.samples == len(predict(model, train)[1]) == 40
    with TensorGenerator(graphs["loader"].samples, collate_fn=lambda _: (1, 2, 3, 4), **arguments) as flat:
        with pytest.raises(ConfigError, match="returns 4 parts"):
            predict(model, flat)


def test_keras_own_predict_warns_that_bucketed_rows_are_in_another_order(shards, caplog):
    keras = pytest.importorskip("keras")
    from tensorgen import TensorGenerator

    model = keras.Sequential([keras.Input((4, 6)), keras.layers.Flatten()])
    with TensorGenerator(shards, bucket_by="y", shuffle=False, num_workers=0) as generator:
        assert predict(model, generator)[1][:, 0].tolist() == list(range(0, 2400, 24))
        assert "bucket_by" not in caplog.text
        model.predict(generator, verbose=0)
    assert "with bucket_by that is not the order" in caplog.text
