"""`standardize="minmax"`, `"file"` and another field, and the warning for one dataset on two scales."""

import json
import pickle

import h5py
import numpy as np
import pytest

from support import documented, loader_of, ragged, recipe, report, samples_of, write
from tensorgen import ConfigError, DataError, Field, Groups, Samples, Windows

RNG = np.random.default_rng(0)
FILES = [(RNG.normal(size=(10, 3)) * gain + 5 * gain).astype("f4") for gain in (1, 10, 100)]
X = np.concatenate(FILES)


@pytest.fixture
def paths(tmp_path):
    return [str(write(tmp_path / f"{n}.h5", x=x, a=x[:, 0], b=-x[:, 1])) for n, x in enumerate(FILES)]


def delivered(samples, leaf=0, **arguments):
    return loader_of(samples, batch_size=7, **arguments).arrays()[1][leaf]


def scaled(values, by, axis=None):
    return (values - np.nanmean(by, axis)) / np.nanstd(by, axis)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def rows_of(samples):
    return np.array([10 * int(id[0]) + int(id[2:]) for id in samples.ids])


def test_minmax_reaches_0_and_1_exactly_in_each_column_of_a_stack(paths, caplog):
    samples = samples_of(paths, Field("x", standardize="minmax"), Field(["a", "b"], standardize="minmax"))
    x, stack = delivered(samples), delivered(samples, 1)
    assert (x.dtype, x.min(), x.max()) == ("f4", 0, 1)
    assert (stack.min(axis=0).tolist(), stack.max(axis=0).tolist()) == ([0, 0], [1, 1])
    least, extent = samples.figures["x"]
    assert_close(x * extent + least, X)
    assert not caplog.records


def test_minmax_leaves_out_what_is_missing_and_survives_equal_values(tmp_path, caplog):
    rows = ragged([np.array([4, -9, 6.0]), np.array([8, np.nan]), np.array([np.inf])])
    path = write(tmp_path / "a.h5", x=rows, same=np.full(3, 0.1), small=np.array([-128, 0, 127], "i1"))
    fields = [Field("x", standardize="minmax", sentinel=-9, shape=(3,)), Field("small", standardize="minmax")]
    assert samples_of(path, fields).figures == {"x": [4, 4], "small": [-128, 255]}
    assert not caplog.records
    assert delivered(samples_of(path, Field("same", standardize="minmax"))).tolist() == [0, 0, 0]
    assert "every value becomes 0" in caplog.text


def test_minmax_and_a_shared_scale_come_from_the_training_part(paths):
    x = Field("x", standardize="minmax")
    samples = samples_of(paths, x, Field("a", standardize=x))
    for train, valid in [samples.split([0.5, 0.5]), *samples.folds(2)]:
        trained = X[rows_of(train)]
        expected = (X[rows_of(valid)] - trained.min()) / np.ptp(trained)
        assert_close(delivered(valid), expected)
        assert_close(delivered(valid, 1), expected[:, 0])
        assert_close(valid.values(Field("b", standardize=x)), (-X[rows_of(valid), 1] - trained.min()) / np.ptp(trained))


def test_each_file_has_its_own_figures_whichever_samples_are_selected(paths, caplog):
    samples = samples_of(paths, Field("x", standardize="file"), Field(["a", "b"], standardize="file"))
    expected = np.concatenate([scaled(x, x) for x in FILES])
    assert_close(delivered(samples, num_workers=1), expected)
    assert_close(delivered(samples, 1), np.concatenate([scaled(x, x, 0) for x in FILES])[:, :2] * [1, -1])
    assert_close(delivered(samples.select([25, 3])), expected[[25, 3]])
    assert_close(pickle.loads(pickle.dumps(samples))[13][0], expected[13])
    assert_close(samples.values(Field("x", standardize="file")), expected)
    assert_close(samples.select([12]).values(Field("a", standardize="file")), scaled(X[12, 0], FILES[1][:, 0]))
    assert list(samples.figures["x"]) == paths
    mean, deviation = samples.figures["x"][paths[2]]
    assert_close(expected[20:] * deviation + mean, FILES[2])
    assert not caplog.records


def test_a_file_takes_its_training_rows_or_all_if_it_is_held_out(paths):
    samples = samples_of(paths, Field("x", standardize="file"))
    for train, valid in [
        samples.split([0.6, 0.4]),
        samples.split([0.67, 0.33], by=Field(filename=True)),
        *samples.folds(2),
    ]:
        by_file = [X[[row for row in rows_of(train) if row // 10 == file]] for file in range(3)]
        for part in valid, train:
            expected = [
                scaled(X[row], by_file[row // 10] if len(by_file[row // 10]) else FILES[row // 10])
                for row in rows_of(part)
            ]
            assert_close(delivered(part), expected)
            assert_close(part.values(Field("x", standardize="file", shape=(3,))), expected)


def test_given_figures_hold_for_their_files_and_other_files_get_their_own(paths):
    field = Field("x", standardize="file")
    train, _ = samples_of(paths[:2], field).split([0.5, 0.5])
    later = samples_of(paths, field, figures=json.loads(json.dumps(train.figures)))
    assert_close(delivered(later)[rows_of(train)], delivered(train))
    assert_close(delivered(later)[20:], scaled(FILES[2], FILES[2]))
    for wrong, message in ([0, 1], "dict from each file's path"), ({paths[0]: [[0, 0], [1, 1]]}, r"shape \(\)"):
        with pytest.raises(ConfigError, match=message):
            samples_of(paths, field, figures={"x": wrong})


def test_the_groups_of_a_file_share_its_figures_and_ragged_rows_their_file_s(tmp_path):
    for number, x in enumerate(FILES):
        write(tmp_path / "groups" / f"{number}.h5", a__x=x[:4], b__x=x[4:])
        write(tmp_path / "rows" / f"{number}.h5", x=ragged(np.split(x.ravel(), [12])))
    expected = np.concatenate([scaled(x, x) for x in FILES]).ravel()
    for folder, shape, layout in ("groups", (None, 3), Groups("/")), ("rows", (None,), "rows"):
        field = Field("x", standardize="file", shape=shape)
        x, mask = delivered(samples_of(tmp_path / folder, [field, field.mask()], layout=layout))
        assert_close(x[mask].ravel(), expected)


def test_windows_that_cross_files_have_no_file_s_figures(paths):
    with pytest.raises(ConfigError, match="a window may lie in several"):
        samples_of(paths, Field("x", standardize="file"), layout=Windows(2, across_files=True))


def test_files_with_equal_values_or_with_none(tmp_path, caplog):
    y = np.arange(3.0)
    write(tmp_path / "a.h5", y=y), write(tmp_path / "b.h5", x=np.full(3, 0.1), y=y)
    write(tmp_path / "c.h5", x=[1, np.nan, 3], y=y)
    x = Field("x", standardize="file", missing=9, sentinel=np.nan)
    samples = samples_of(tmp_path, x, "y")
    assert delivered(samples).tolist() == [9, 9, 9, 0, 0, 0, -1, 9, 1]
    delivered(samples_of(tmp_path, x, "y", figures=samples.figures))
    assert len(caplog.records) == 1
    assert "b.h5 that its statistics come from" in caplog.text
    with pytest.raises(DataError, match="its file has no statistics"):
        delivered(samples_of(tmp_path, x, Field("y", standardize=x)))


def test_samples_with_no_label_are_standardized_for_predicting(tmp_path):
    write(tmp_path / "a.h5", x=FILES[0], y=np.arange(10)), write(tmp_path / "b.h5", x=FILES[1])
    samples = samples_of(tmp_path, Field("x", standardize="file"), Field("y", standardize="file"), on_error="skip")
    assert {name: len(each) for name, each in samples.figures.items()} == {"x": 2, "y": 1}


@pytest.mark.parametrize("standardize", [True, "channels", "minmax", "file", (3, 2)], ids=str)
def test_a_field_takes_the_figures_of_another_in_the_batch_or_not(paths, standardize, caplog):
    past = Field("x", standardize=standardize)
    future = Field("x", offsets=3, standardize=past)
    outputs = {"future": future, "again": Field("x", offsets=3, standardize=future)}
    samples = samples_of(paths, past, outputs, layout=Windows(3))
    x, y = delivered(samples), delivered(samples, 1)
    np.testing.assert_array_equal(y["future"][:6], x[1:7, 2])
    np.testing.assert_array_equal(y["again"], y["future"])
    assert samples.figures.get("future") == samples.figures.get("x")
    assert_close(delivered(samples_of(paths, future, layout=Windows(3))), y["future"])
    only_the_input = {name: figures for name, figures in samples.figures.items() if name == "x"}
    assert_close(delivered(samples_of(paths, past, future, layout=Windows(3), figures=only_the_input), 1), y["future"])
    assert not caplog.records


def test_a_field_with_no_figures_or_with_unfit_ones_is_refused(paths):
    for other in Field("x"), Field("x", standardize="sample"), Field("x", standardize=True).mask():
        with pytest.raises(ConfigError, match="none to share"):
            Field("a", standardize=other)
    for other in Field("x", standardize="channels"), Field(["a", "b"], standardize="file"):
        with pytest.raises(ConfigError, match="do not fit"):
            loader_of(paths, other, Field("a", standardize=other))
    earlier = Field("a", offsets=-3, standardize=True)
    with pytest.raises(ConfigError, match="Make that field an input too"):
        loader_of(paths, Field("a", standardize=earlier), layout=Windows(2))
    figures = samples_of(paths, earlier, Field("a", standardize=earlier), layout=Windows(2)).figures
    assert_close(figures["a (2)"][0], np.mean([x[:6, 0] for x in FILES]))


@pytest.mark.parametrize("standardize", [True, "minmax", "file"])
def test_one_dataset_on_two_scales_keeps_them_and_warns_once(tmp_path, standardize, caplog):
    path = write(tmp_path / "a.h5", u=np.arange(20.0) ** 2)
    past, future = (Field("u", offsets=offset, standardize=standardize) for offset in (0, 1))
    samples = samples_of(path, past, future, layout=Windows(1))
    assert not np.allclose(delivered(samples)[1:], delivered(samples, 1)[:-1])
    assert_close(samples.values(future), delivered(samples, 1))
    delivered(samples_of(path, past, future, layout=Windows(1), figures=samples.figures))
    (record,) = caplog.records
    assert "standardize=the input's Field" in record.getMessage()


def test_equal_figures_and_other_columns_draw_no_warning(paths, caplog):
    for inputs, outputs in ({}, {}), ({"part": 0}, {"part": 1}), ({"part": np.s_[:2]}, {"part": np.s_[1:]}):
        assert samples_of(
            paths, Field("x", standardize=True, **inputs), Field("x", standardize=True, **outputs)
        ).figures
    assert not caplog.records


def test_the_documented_scale_is_undone(paths, tmp_path, caplog):
    names = documented("details/fields.md", "Other scales", path=write(tmp_path / "u.h5", u=X))
    assert_close(names["in_stored_units"], X[4:])
    assert not caplog.records


def test_a_mix_shares_a_range_and_keeps_each_file_s_figures(paths):
    def source(path, standardize):
        x = Field("x", standardize=standardize)
        return samples_of(path, x, Field("a", standardize=x))

    mix = Samples.mix([source(path, "minmax") for path in paths])
    assert_close(mix.figures["a"], [X.min(), np.ptp(X)])
    mix = Samples.mix([source(path, "file") for path in paths])
    x, a = next(iter(loader_of(mix, batch_size=30)))
    assert_close(x, np.concatenate([scaled(each, each) for each in FILES])[rows_of(mix)])
    assert_close(a, x[:, 0])
    assert list(mix.figures["a"]) == paths
    parts = [source(path, "file").split([0.5, 0.5])[1] for path in paths[:2]]
    assert_close(next(iter(loader_of(Samples.mix(parts), batch_size=10)))[0][::2], delivered(parts[0]))
    for other in True, "file":
        with pytest.raises(ConfigError, match="the same standardize= in all"):
            loader_of(Samples.mix([source(paths[0], "minmax"), source(paths[1], other)]))


def test_a_state_fits_only_a_loader_with_the_same_scale(paths):
    choices = True, "minmax", "file", Field("a", standardize=True), Field("b", standardize=True)
    loaders = [loader_of(paths, Field("x", standardize=standardize)) for standardize in choices]
    for saver in loaders:
        for loader in loaders:
            if loader is saver:
                loader.load_state_dict(saver.state_dict())
                continue
            with pytest.raises(ConfigError, match="standardize="):
                loader.load_state_dict(saver.state_dict())


def test_repack_keeps_the_figures(paths, tmp_path, capfd):
    fields = "Field('x', standardize='file'), Field('a', standardize='minmax')"
    source = recipe(tmp_path, f"return Samples({paths!r}, {fields}, num_workers=0)")
    assert report(capfd, "check", source, "--workers", 0)["ok"]
    found = report(capfd, "repack", source, "--output", tmp_path / "out", "--workers", 0)
    samples = samples_of(paths, Field("x", standardize="file"), Field("a", standardize="minmax"))
    assert found["figures"] == samples.figures
    repacked = samples_of(tmp_path / "out", "x", "a")
    assert_close(delivered(repacked), delivered(samples)[rows_of(repacked)])


def test_what_cf_finds_missing_stays_out_of_ranges_files_figures_and_masks(tmp_path):
    path = write(tmp_path / "a.h5", x=np.array([2, -99, 6, 50], "i2"), valid=np.array([1, 1, 1, -99], "i2"))
    with h5py.File(path, "r+") as file:
        file["x"].attrs["scale_factor"] = 0.5
        for dataset in file.values():
            dataset.attrs["_FillValue"] = np.int16(-99)
    valid = Field("valid", decode="cf")
    fields = [Field("x", decode="cf", where=valid, standardize=each, missing=9) for each in ("minmax", "file")]
    assert [each.tolist() for each in delivered(samples_of(path, fields))] == [[0, 9, 1, 9], [-1, 9, 1, 9]]
