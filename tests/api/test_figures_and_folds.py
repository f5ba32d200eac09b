"""Which samples give the figures, and the warnings where that or a split would spoil an evaluation."""

import json

import h5py
import numpy as np
import pytest

from support import command, loader_of, recipe, report, samples_of, write
from tensorgen import ConfigError, Field, Groups, Samples, Windows

X = np.arange(60, dtype="f4") ** 2


@pytest.fixture
def samples(tmp_path):
    path = write(tmp_path / "a.h5", x=X, y=np.arange(60) % 3, z=-X, patient=np.arange(60) // 4)
    return samples_of(path, Field("x", standardize=True), "y")


def delivered(samples):
    return loader_of(samples).arrays()[1][0]


def scaled(values, by):
    return (values - by.mean()) / by.std()


@pytest.mark.parametrize("how", [{}, {"by": "patient"}, {"stratify": "y"}])
def test_each_fold_is_held_out_once_and_standardized_by_its_own_training_part(samples, how, caplog):
    dev, _ = samples.split([0.8, 0.2], by="patient")
    folds = dev.folds(4, **how)
    assert sorted(id for _, valid in folds for id in valid.ids) == sorted(dev.ids)
    for train, valid in folds:
        assert sorted(train.ids + valid.ids) == sorted(dev.ids)
        np.testing.assert_allclose(delivered(valid), scaled(valid.values("x"), train.values("x")), atol=1e-5)
        if "by" in how:
            assert not set(train.values("patient")) & set(valid.values("patient"))
        if "stratify" in how:
            assert np.abs(np.bincount(valid.values("y")) - np.bincount(dev.values("y")) / 4).max() < 1.5
    assert not caplog.text


def test_folds_follow_the_seed_and_need_enough_samples(samples):
    first, again, other = (samples.folds(3, seed=seed)[0][1].ids for seed in (1, 1, 2))
    assert first == again != other
    with pytest.raises(ConfigError, match=r"16 folds need 16 groups.*15.*Ask for fewer"):
        samples.folds(16, by="patient")
    for k in 1, 61:
        with pytest.raises(ConfigError, match=r"k must be|61 folds"):
            samples.folds(k)


def test_selections_that_each_take_their_own_figures_are_warned_of(samples, caplog):
    is_train = np.arange(60) < 40
    train = samples.select(is_train)
    delivered(train.balanced("y"))
    delivered(samples.select(slice(10, 50)))
    valid = samples.select(~is_train, figures=train.figures)
    np.testing.assert_allclose(delivered(valid), scaled(X[40:], X[:40]), atol=1e-5)
    own = delivered(samples.select(~is_train, figures="own"))
    assert not caplog.text
    np.testing.assert_array_equal(delivered(samples.select(~is_train)), own)
    assert caplog.text.count("each standardize 'x' by their own statistics") == 1


def test_a_mix_of_the_later_parts_of_a_split_is_warned_of(samples, caplog):
    parts = samples.split([0.25] * 4)
    Samples.mix(parts[:3])
    Samples.mix(samples.split([0.6, 0.2, 0.2])[1:])
    Samples.mix(parts[1:], figures=parts[0].figures)
    own = Samples.mix(parts[1:], figures="own")
    assert own.figures["x"][0] == pytest.approx(own.values("x").mean())
    assert not caplog.text
    assert Samples.mix(parts[1:]).figures == parts[0].figures
    assert "samples.folds(k)" in caplog.text


def test_values_are_standardized_as_the_batches_are_or_would_be(samples):
    train, test = samples.split([0.7, 0.3])
    np.testing.assert_array_equal(test.values(Field("x", standardize=True)), delivered(test))
    found = test.values(Field("z", standardize=True))
    np.testing.assert_allclose(found, scaled(test.values("z"), train.values("z")), atol=1e-5)
    given = samples.select(slice(5), figures={"x": [1.0, 2.0]})
    np.testing.assert_array_equal(given.values(Field("x", standardize=True)), (X[:5] - 1) / 2)
    mix = samples.balanced("y")
    assert set(mix.values(Field("x", standardize=True)).tolist()) == set(delivered(mix).tolist())


@pytest.mark.parametrize(
    ("x", "words"),
    [
        ([[3.0, 4.0]], "the statistics of one sample, so every value becomes 0"),
        ([[3.0, 4.0]] * 5, "the same in all the samples"),
        ([[n, 100 + n * 1e-9] for n in range(5)], "nearly 0 in channel 1"),
        ([[n, n * 1e-17] for n in range(5)], "nearly 0 in channel 1"),
        ([[n * 1e-21, 0] for n in range(5)], None),
        ([[1.8e9 + 10 * n, n * 1e-9] for n in range(5)], None),
    ],
)
def test_figures_that_erase_or_magnify_the_values_are_warned_of(tmp_path, caplog, x, words):
    assert samples_of(write(tmp_path / "a.h5", x=x), Field("x", standardize="channels")).figures
    assert words in caplog.text if words else not caplog.text


def test_the_channels_of_a_window_come_after_its_time(tmp_path):
    x = np.random.default_rng(0).normal([[10], [-5]], [[1], [4]], (50, 2, 3)).astype("f4")
    path, windows = write(tmp_path / "a.h5", x=x, t=x[:, 0, 0]), np.stack([x[n : n + 4] for n in range(47)])

    def make(name="x", how="channels_first", **arguments):
        return samples_of(path, Field(name, standardize=how), layout=Windows(4), **arguments)

    over = {"axis": (0, 1, 3), "keepdims": True}
    np.testing.assert_allclose(delivered(make()), (windows - windows.mean(**over)) / windows.std(**over), atol=1e-4)
    assert np.shape(make("t").figures["t"]) == np.shape(make("t", "channels").figures["t"]) == (2,)
    by_time = np.arange(1.0, 5).reshape(4, 1, 1)  # The shape in which the first release gave them.
    saved = json.loads(json.dumps({"x": [by_time.tolist(), by_time.tolist()]}))
    np.testing.assert_allclose(delivered(make(figures=saved)), (windows - by_time) / by_time, atol=1e-5)


def test_a_split_that_divides_files_of_a_few_groups_is_warned_of(tmp_path, caplog):
    for patient in range(6):
        write(tmp_path / "few" / f"{patient}.h5", **{f"visit_{n}__x": [n] for n in range(3)})
        write(tmp_path / "many" / f"{patient}.h5", **{f"sample_{n}__x": [n] for n in range(20)})
    few, many = (samples_of(tmp_path / name, "x", layout=Groups("/")) for name in ("few", "many"))
    many.split([0.5, 0.5])
    few.split([0.5, 0.5], by=Field(filename=True))
    confirmed = few.split([0.5, 0.5], by=False)
    assert not caplog.text
    assert few.split([0.5, 0.5])[0].ids == confirmed[0].ids
    few.folds(3)
    assert caplog.text.count("by=Field(filename=True)") == 1


def test_balancing_a_map_of_labels_is_warned_of(tmp_path, caplog):
    masks = np.zeros((30, 4, 4), "u1")
    masks[:3, 0, :3] = np.eye(3)
    samples = samples_of(write(tmp_path / "a.h5", mask=masks, y=np.arange(30) % 2), "mask")
    samples.balanced(Field("y", classes=40))
    assert not caplog.text
    samples.balanced("mask")
    assert "'mask' is a map of shape (4, 4)" in caplog.text


@pytest.mark.parametrize("layout", ["Patches((4, 4), (2, 2))", "Windows(3)"])
def test_repacked_shards_keep_what_overlaps_together_and_keep_their_figures(tmp_path, capfd, layout):
    for number in range(6):
        write(tmp_path / "scans" / f"{number}.h5", x=np.arange(64.0).reshape(8, 8) + number)
    samples = f"Samples({str(tmp_path / 'scans')!r}, Field('x', standardize=True), layout={layout}, num_workers=0)"
    source = recipe(tmp_path, f"from tensorgen import Patches\nreturn {samples}")
    found = report(capfd, "repack", source, "--output", tmp_path / "once", "--workers", 0)
    assert found["figures"]["x"][0] == pytest.approx(34)
    assert "standardized" in found["baked_in"][0]
    with h5py.File(found["shards"][0]) as file:
        assert [file["x"].attrs[f"standardized_{name}"] for name in ("mean", "deviation")] == found["figures"]["x"]
    command(capfd, "repack", tmp_path / "once", "--output", tmp_path / "twice", "--workers", 0)
    for folder in "once", "twice":
        repacked = samples_of(tmp_path / folder, "x")
        train, valid = ({id.partition(":")[0] for id in part.ids} for part in repacked.split([0.5, 0.5]))
        assert (len(train), len(valid), train & valid) == (3, 3, set())
