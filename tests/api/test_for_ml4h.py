"""TensorMaps, the three loaders, ready batch transforms, and predictions with their targets."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

from support import assert_same, by_id, labels, loader_of, samples_of, write, write_cohort, x_of
from tensorgen import ConfigError, DataError, Field, Loader, mixup, predict, siamese_pairs
from tensorgen.api.train_valid_test import share_workers


@dataclass(eq=False)
class Map:
    """What tensorgen uses of a TensorMap."""

    name: str
    shape: tuple
    read: object = None
    cacheable: bool = True
    dependent_map: object = None
    augmentations: list = None
    channel_map: dict = None
    scale: float = 1
    calls: list = field(default_factory=list)

    def input_name(self):
        return f"input_{self.name}"

    def output_name(self):
        return f"output_{self.name}"

    def is_categorical(self):
        return self.channel_map is not None

    def tensor_from_file(self, own, hd5, dependents):
        self.calls.append(hd5.filename)
        return self.read(own, hd5, dependents) if self.read else hd5[self.name][()]

    def postprocess_tensor(self, tensor, augment, hd5):
        for function in self.augmentations if augment and self.augmentations else ():
            tensor = function(tensor)
        return tensor * self.scale


def parity(own, hd5, dependents):
    return np.eye(2)[hd5["y"][()] % 2]


@pytest.fixture
def cohort(tmp_path):
    return write_cohort(tmp_path, 10)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_list_of_maps_gives_dicts_of_their_values(cohort, workers):
    x, odd = Map("x", (5, 3), scale=2), Map("odd", (2,), parity, channel_map={"even": 0, "odd": 1})
    with loader_of(cohort, [x, Map("y", (1,))], [odd, x], num_workers=workers) as loader:
        ((inputs, outputs),) = loader
        assert loader.stats.fields["output_odd"].classes == {"even": 5, "odd": 5}
        assert loader.stats.fields["input_y"].mean == 4.5
    fitted = np.pad(2 * x_of(range(10))[:, :, :3], [(0, 0), (0, 1), (0, 0)])
    assert_same(inputs, {"input_x": fitted, "input_y": np.arange(10)[:, None]})
    assert_same(outputs, {"output_odd": np.eye(2)[np.arange(10) % 2], "output_x": fitted})
    assert {leaf.dtype.name for leaf in (*inputs.values(), *outputs.values())} == {"float32"}


@pytest.mark.parametrize("cacheable", [(True, True), (True, False), (False, True)])
def test_a_dependent_map_stays_with_its_parent_whatever_is_cached(cohort, cacheable):
    def draw(own, hd5, dependents):
        dependents[own.dependent_map] = -(value := np.random.random(1))
        return value

    child = Map("child", (1,), cacheable=cacheable[1], scale=99)
    parent = Map("parent", (1,), draw, cacheable[0], child)
    with loader_of(cohort, [parent], [child], cache_size="1MiB") as loader:
        epochs = [next(iter(loader)) for _ in range(2)]
    assert all(np.array_equal(x["input_parent"], -y["output_child"]) for x, y in epochs)
    assert (len(parent.calls), child.calls) == (10 if all(cacheable) else 20, [])
    assert np.array_equal(*(x["input_parent"] for x, _ in epochs)) == all(cacheable)


def test_a_maps_augmentations_are_new_each_epoch(cohort):
    x = Map("x", (4, 6), augmentations=[lambda tensor: tensor + np.random.random()])
    with pytest.raises(ConfigError, match="pass augment=True"):
        loader_of(cohort, [x])
    with loader_of(cohort, [x], augment=True, cache_size="1MiB") as loader:
        first, second = (next(iter(loader))[0]["input_x"] for _ in range(2))
    assert not np.array_equal(first, second)
    assert_same(loader_of(cohort, x, augment=False).batch(0), ({"input_x": x_of(range(10))},))


def test_a_map_that_raises_follows_on_error(cohort):
    write(cohort[3], y=3)
    with pytest.raises(DataError, match=r"'1003', dataset 'x'.*its TensorMap raised KeyError"):
        list(loader_of(cohort, [Map("x", (4, 6))]))
    assert len(by_id(loader_of(cohort, [Map("x", (4, 6))], on_error="skip"))) == 9


@pytest.mark.parametrize(
    ("budget", "steps", "shares"),
    [
        (10, [70, 20, 10], [7, 2, 1]),
        (4, [1000, 1, 1], [2, 1, 1]),
        (8, [3, 1, 0], [6, 2, 0]),
        (2, [9, 2, 1], [1, 1, 0]),
        (0, [1, 1, 1], [0, 0, 0]),
    ],
)
def test_workers_are_shared_by_steps(budget, steps, shares):
    assert share_workers(budget, steps) == shares


def test_one_call_makes_three_loaders(cohort):
    x = Field("x", augment=lambda x, rng: x + 1)
    negate = {"transform": lambda sample, rng: (-sample[0], sample[1])}
    loaders = Loader.train_valid_test(
        cohort, x, "y", num_workers=2, batch_size=2, seed=0, drop_last=True, training=negate
    )
    train, valid, test = loaders
    assert [(len(loader), len(loader.worker_pids)) for loader in loaders] == [(3, 1), (1, 1), (1, 0)]
    held_out = labels(valid), labels(test)
    assert (labels(valid), labels(test)) == held_out == tuple(map(sorted, held_out))
    trained = labels((-x - 1, y) for x, y in train)
    assert len({*trained, *held_out[0], *held_out[1]}) == 9


def test_three_loaders_from_a_split_of_ones_own_with_balance_and_mixup(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(40.0), y=np.arange(40) % 4 == 0)
    parts = samples_of(path, "x", Field("y", classes=2)).split([0.6, 0.2, 0.2], stratify="y")
    train, valid, _ = Loader.train_valid_test(parts, balance="y", batch_transform=mixup(1), num_workers=0)
    assert (next(iter(train))[0] % 1).any()
    assert train.stats.fields["y"].classes == {0: 12, 1: 12}
    assert np.array_equal(next(iter(valid))[0], parts[1].values("x"))
    with pytest.raises(ConfigError, match="three parts"):
        Loader.train_valid_test(parts[:2])


def test_mixup_blends_inputs_and_outputs_alike(tmp_path):
    path = write(tmp_path / "a.h5", x=np.eye(8, dtype="u1") * 200, y=np.arange(8))
    ((x, y),) = loader_of(path, "x", Field("y", classes=8), batch_transform=mixup(2))
    assert x.dtype == y.dtype == "f4"
    assert np.allclose(x, 200 * y)
    assert ((y > 0).sum(axis=1) == 2).all()
    assert np.array_equal(y.argmax(axis=1), np.arange(8))
    with pytest.raises(DataError, match="classes=n"):
        list(loader_of(path, batch_transform=mixup()))


def test_siamese_pairs_are_labelled_rightly_and_half_alike(tmp_path):
    path = write(tmp_path / "a.h5", x=np.arange(400), y=np.arange(400) % 10)
    _, (x, y) = loader_of(path, {"a": "x"}, {"b": "y"}, batch_size=100, batch_transform=siamese_pairs()).arrays()
    assert np.array_equal(y["output_siamese"][:, 0], x["a_left"] % 10 != x["a_right"] % 10)
    assert (x["a_left"] != x["a_right"]).all()
    assert y["output_siamese"].mean() == pytest.approx(0.5, abs=0.1)


def test_a_whole_split_as_arrays_leaves_the_position_alone(shards):
    with loader_of(shards, shuffle=True, drop_last=True, rank=1, world_size=2, num_workers=1) as loader:
        state, (ids, batch) = loader.state_dict(), loader.arrays()
        assert (ids[40], labels([batch]), loader.state_dict()) == ("s1:0", list(range(100)), state)


class Model:
    def predict_on_batch(self, x):
        return x[:, 0, 0] / 24


@pytest.mark.parametrize("workers", [0, 2])
def test_predictions_with_targets_keep_the_unlabelled_and_list_the_failed(cohort, workers):
    write(cohort[1], x=x_of([1])[0])
    write(cohort[2], y=2)
    write(cohort[3], x=x_of([3])[0], y=99)
    write(cohort[4], x=-x_of([4])[0], y=4)
    outputs = {"y": Field("y", classes=10), "z": Field(table={1000 + n: n for n in range(9)})}
    x = Field("x", validate=lambda x: x >= 0)
    with loader_of(cohort, x, outputs, on_error="replace", max_errors=2, batch_size=3, num_workers=workers) as loader:
        result = ids, predictions, targets = predict(Model(), loader, targets=True)
        assert len(predict(Model(), loader)) == 2
        assert Counter(len(y["z"]) for _, y in loader) == {3: 2, 1: 1}
    assert [int(id) - 1000 for id in ids] == predictions.tolist() == [0, 1, 3, 5, 6, 7, 8, 9]
    assert targets["z"].tolist() == [0, 1, 3, 5, 6, 7, 8, None]
    assert targets["y"].mask.all(axis=1).tolist() == [False, True, True, *[False] * 5]
    assert targets["y"].argmax(axis=1)[3:].tolist() == [5, 6, 7, 8, 9]
    assert [fault.file[-7:] for fault in result.failed] == ["1002.h5", "1004.h5"]


def test_a_map_with_no_label_is_still_predicted(cohort):
    write(cohort[1], x=x_of([1])[0])
    _, predictions, targets = predict(Model(), loader_of(cohort, "x", [Map("y", (1,))], layout="files"), targets=True)
    assert predictions.tolist() == list(range(10))
    assert targets["output_y"][:3, 0].tolist() == [0, None, 2]


def test_a_cached_map_takes_what_an_undeclared_parent_sets(cohort):
    child = Map("child", (1,))

    def draw(own, hd5, dependents):
        dependents[child] = value = np.random.random(1)
        return value

    with loader_of(cohort, [Map("parent", (1,), draw, cacheable=False)], [child], cache_size="1MiB") as loader:
        assert all(np.array_equal(x["input_parent"], y["output_child"]) for _ in range(3) for x, y in loader)


def test_a_map_can_balance_and_implies_a_file_a_sample(cohort):
    odd = Map("odd", (2,), parity)
    assert samples_of(cohort, [odd], "x").balanced(odd, length=4).values("y").tolist() == [1, 0, 3, 2]


def test_three_parts_of_ones_own_share_the_first_ones_figures_and_no_sample(tmp_path):
    samples = samples_of(write(tmp_path / "a.h5", x=[0.0, 2, 101, 201]), Field("x", standardize=True))
    loaders = Loader.train_valid_test([samples.select(rows) for rows in ([0, 1], [2], [3])], num_workers=0)
    assert [loader.arrays()[1][0].tolist() for loader in loaders] == [[-1, 1], [100], [200]]
    with pytest.raises(ConfigError, match="Parts 0 and 2 overlap: both have 'a:1'"):
        Loader.train_valid_test([samples.select(rows) for rows in ([0, 1], [2], [1])])


def test_a_target_that_its_field_calls_missing_is_masked(tmp_path):
    path = write(tmp_path / "a.h5", x=x_of(range(3)), y=[1, 255, 0])
    targets = predict(Model(), loader_of(path, "x", Field("y", classes=2, sentinel=255)), targets=True)[2]
    assert targets.tolist() == [[0, 1], [None, None], [1, 0]]
