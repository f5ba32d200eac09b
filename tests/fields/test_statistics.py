"""Each epoch's summary of the small fields, and the figures for standardizing."""

import json

import numpy as np
import pytest

from support import loader_of, samples_of, write, write_episodes
from tensorgen import ConfigError, Field, Samples, Windows, mixup


@pytest.fixture
def cohort(tmp_path):
    rng = np.random.default_rng(0)
    data = {
        "age": np.where(rng.random(9000) < 0.1, -1, rng.normal(1e6, 3, 9000)),
        "pair": np.where(rng.random((9000, 2)) < 0.1, np.nan, rng.normal([0, 5], 1, (9000, 2))),
        "label": rng.integers(-1, 3, 9000),
        "mask": rng.integers(3, size=(9000, 5, 5)),
    }
    return write(tmp_path / "a.h5", **data), data


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 2, "shuffle": True}, {"transform": lambda s, rng: s}])
def test_counts_and_moments_are_those_of_the_stored_values(cohort, arguments):
    path, data = cohort
    size = 300 if "transform" in arguments else 9000
    data = {name: values[:size] for name, values in data.items()}
    inputs = {"years": Field("age", sentinel=-1, standardize=True), "pair": "pair", "mask": "mask"}
    outputs = [Field("label", classes=["a", "b", "c", "d"], sentinel=-1), "label", Field("mask", classes=3, sentinel=2)]
    with loader_of(samples_of(path, inputs, outputs).select(slice(size)), batch_size=100, **arguments) as loader:
        list(loader), list(loader)
        fields = loader.stats.fields
    assert list(fields) == ["years", "pair", "label", "label (2)", "mask (2)"]
    age, years = data["age"][data["age"] != -1], fields["years"]
    assert (years.count, years.missing, years.nans, years.min, years.max) == (
        len(age),
        size - len(age),
        0,
        age.min(),
        age.max(),
    )
    assert (years.mean, years.std) == pytest.approx((age.mean(), age.std()), rel=1e-9)
    assert fields["pair"].nans == np.isnan(data["pair"]).sum()
    for figure, right in ("mean", np.nanmean), ("std", np.nanstd), ("min", np.nanmin), ("max", np.nanmax):
        assert getattr(fields["pair"], figure) == pytest.approx(right(data["pair"], axis=0))
    missing, *counts = np.bincount(data["label"] + 1).tolist()
    assert (fields["label"].classes, fields["label"].missing) == (dict(zip("abcd", [*counts, 0], strict=True)), missing)
    assert fields["label (2)"].classes == dict(zip(range(-1, 3), [missing, *counts], strict=True))
    zeros, ones, twos = np.bincount(data["mask"].ravel()).tolist()
    assert (fields["mask (2)"].classes, fields["mask (2)"].missing) == ({0: zeros, 1: ones, 2: 0}, twos)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_only_delivered_samples_count(tmp_path, on_error):
    path = write(tmp_path / "a.h5", y=[0, 1, 9, 1, 1, 9, 0, 1])
    with loader_of(path, Field("y", classes=2), on_error=on_error, max_errors=2, batch_size=3) as loader:
        delivered = np.concatenate([y for (y,) in loader]).sum(axis=0)
        assert list(loader.stats.fields["y"].classes.values()) == delivered.tolist()


def test_classes_are_counted_before_mixup(tmp_path):
    path = write(tmp_path / "a.h5", x=np.ones(5), y=[0, 1, 1, 1, 0])
    with loader_of(path, "x", Field("y", classes=2), batch_transform=mixup(1)) as loader:
        list(loader)
        assert loader.stats.fields["y"].classes == {0: 2, 1: 3}


@pytest.mark.parametrize("pad", [True, "edge"])
def test_padding_is_left_out(tmp_path, pad):
    path = write_episodes(tmp_path / "a.h5", (3,))
    steps = Field("step", standardize=True)
    samples = samples_of(path, steps, Field("step", classes=3), layout=Windows(2, within="data", pad=pad))
    assert samples.figures["step"] == pytest.approx([1.2, np.std([0, 1, 1, 2, 2])])
    with loader_of(samples) as loader:
        list(loader)
        assert (loader.stats.fields["step"].count, loader.stats.fields["step"].mean.tolist()) == (5, [1, 1.5])
        assert loader.stats.fields["step (2)"].classes == {0: 1, 1: 2, 2: 2}


def test_figures_come_from_the_training_part_once_and_reach_the_others(cohort, caplog):
    path, data = cohort
    caplog.set_level("INFO")
    fields = {"years": Field("age", standardize=True, sentinel=-1), "pair": Field("pair", standardize="channels")}
    train, valid = samples_of(path, fields).split([0.1, 0.9])
    rows = [int(id[2:]) for id in train.ids]
    age = data["age"][rows][data["age"][rows] != -1]
    assert valid.figures["years"] == pytest.approx([age.mean(), age.std()], rel=1e-9)
    assert np.allclose(valid.figures["pair"], [np.nanmean(data["pair"][rows], 0), np.nanstd(data["pair"][rows], 0)])
    stored = valid.values("age")
    expected = np.where(stored == -1, 0, (stored - age.mean()) / age.std())
    assert np.allclose(loader_of(valid, batch_size=9000).batch(0)[0]["years"], expected)
    assert np.allclose(valid.values("years"), expected)
    for other in (
        train,
        valid.select([0]),
        *valid.split([0.5, 0.5]),
        train.balanced("label"),
        Samples.mix([train, valid]),
    ):
        assert other.figures == valid.figures
    assert caplog.text.count("Standardizing 'years'") == 1
    apart = samples_of(path, fields, figures=json.loads(json.dumps(train.figures)))
    assert apart.figures == train.figures
    with pytest.raises(ConfigError, match=r"with \['years', 'pair'\]"):
        samples_of(path, fields, figures={"years": [0, 1]})


def test_figures_do_not_depend_on_the_workers(cohort, monkeypatch):
    monkeypatch.setattr("tensorgen.api.field_reader._FEW_BYTES", 0)
    alone, helped = (
        Samples(cohort[0], Field(["age", "label"], standardize=True), num_workers=n).figures for n in (0, 2)
    )
    assert alone == helped
    assert np.shape(alone["age,label"]) == (2, 2)
