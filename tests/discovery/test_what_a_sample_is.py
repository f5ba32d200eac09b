import logging

import h5py
import numpy as np
import pytest

from support import labels, write, write_cohort, write_shards, x_of
from tensorgen import ConfigError, DataError, Loader


def load(paths, *fields, **arguments):
    return Loader(paths, *fields, **{"shuffle": False, "num_workers": 0, "batch_size": 1000} | arguments)


def ids(paths, *fields, **arguments):
    return next(load(paths, *fields, **arguments).with_ids())[0]


def one_row(folder, *names):
    return [write(folder / name, x=np.zeros((1, 2))) for name in names]


def test_a_folder_is_searched_and_sorted_naturally_and_a_list_keeps_its_order(tmp_path, monkeypatch):
    paths = one_row(tmp_path, "s10.h5", "s2.HDF5", "deep/er/s3.hd5", ".hidden.h5", ".git/x.h5", "other.nc")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert ids(tmp_path) == ["s3:0", "s2:0", "s10:0"]
    assert ids("s*") == ["s2:0", "s10:0"]
    assert ids([paths[0], "*.nc", "deep/er"]) == ["s10:0", "other:0", "s3:0"]
    assert ids(tmp_path.glob("*.nc")) == ["other:0"]


def test_a_name_that_looks_like_a_glob(tmp_path):
    assert ids(one_row(tmp_path, "run[1].h5", "run1.h5")[0]) == ["run[1]:0"]


def test_paths_survive_a_change_of_folder(shards, monkeypatch):
    monkeypatch.chdir(shards[0].parent)
    loader = load("*.h5")
    monkeypatch.chdir("/")
    assert labels(loader) == list(range(100))


def test_ids_that_would_collide_gain_their_paths(tmp_path):
    assert ids(one_row(tmp_path, "p1/scan.h5", "p2/scan.h5", "p2/x.h5"), layout="files") == [
        "p1/scan",
        "p2/scan",
        "p2/x",
    ]
    assert ids(one_row(tmp_path, "a.h5", "a.hdf5")) == ["a.h5:0", "a.hdf5:0"]


@pytest.mark.parametrize(
    ("inputs", "outputs"), [("X", "Y"), ("train_x", "train_y"), ("data", "label"), ("g__Images", "g__targets")]
)
def test_a_recognised_pair_is_inferred_and_logged(tmp_path, caplog, inputs, outputs):
    path = write(tmp_path / "a.h5", **{inputs: x_of(range(5)), outputs: np.arange(5), "notes": np.zeros(2)})
    with caplog.at_level(logging.INFO, "tensorgen"):
        assert labels(load(path)) == list(range(5))
    assert f"inputs={inputs.replace('__', '/')!r}" in caplog.text
    assert "5 samples in 1 file (layout 'rows')" in caplog.text
    assert "(4, 6) float32" in caplog.text


@pytest.mark.parametrize(
    "names",
    [("train_x", "train_y", "test_x", "test_y"), ("data", "label", "target"), ("a", "b"), ("train_x", "test_y")],
)
def test_other_files_are_listed_with_a_call_that_works(tmp_path, names):
    path = write(tmp_path / "a.h5", **{name: np.zeros((7, 3) if i % 2 == 0 else 7) for i, name in enumerate(names)})
    with pytest.raises(ConfigError, match=r"\(7, 3\)  float64") as caught:
        load(path)
    assert all(name in str(caught.value) for name in names)
    x, y = eval(str(caught.value).split("For example: ")[1], {"TensorGenerator": load, "paths": path}).batch(0)
    assert (x.shape, y.shape) == ((7, 3), (7,))


def test_any_structure_and_no_two_arrays_share_memory(tmp_path):
    path = write(tmp_path / "a.h5", a=np.arange(4), g__b=np.ones((4, 2)), w=np.arange(4) / 2)
    for transform in None, lambda sample, rng: sample:
        x, y, w = load(path, {"p": "/a", "q": ["g/b", ("a",)]}, ["a"], sample_weight="w", transform=transform).batch(0)
        np.testing.assert_equal(
            (x, y, w), ({"p": range(4), "q": (np.ones((4, 2)), (range(4),))}, (range(4),), [0, 0.5, 1, 1.5])
        )
        assert (type(x), type(x["q"]), type(y)) == (dict, tuple, tuple)
        assert not np.shares_memory(x["p"], y[0])
        assert not np.shares_memory(x["p"], x["q"][1][0])
    assert len(load(path, "a").batch(0)) == 1


def test_a_transform_that_changes_its_input_in_place_leaves_the_target_alone(shards):
    def corrupt(sample, rng):
        sample[0][:] = 0
        return sample

    x, y = load(shards, "x", "x", transform=corrupt, layout="rows").batch(0)
    assert not x.any()
    assert np.array_equal(y, x_of(range(100)))


def test_files_with_a_trace_and_a_scalar_are_one_sample_each(tmp_path):
    write_cohort(tmp_path, 3)
    assert labels(load(tmp_path)) == [0, 1, 2]
    assert ids(tmp_path) == ids(tmp_path, "x") == ids(tmp_path, "y") == ["1000", "1001", "1002"]


def test_a_lone_field_of_shards_is_rows(shards):
    assert len(ids(shards, "x")) == len(ids(shards, "y")) == 100


@pytest.mark.parametrize("fields", [("image", "mask"), ("image",)])
def test_an_image_and_its_mask_need_a_layout(tmp_path, fields):
    for name in "ab":
        write(tmp_path / f"{name}.h5", image=np.zeros((8, 8, 3)), mask=np.zeros((8, 8)))
    with pytest.raises(ConfigError, match='layout="files"'):
        load(tmp_path, *fields)
    assert [len(ids(tmp_path, *fields, layout=layout)) for layout in ("rows", "files")] == [16, 2]


def test_a_lone_field_with_mixed_neighbours_needs_a_layout(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.h5", lead_1=np.zeros(50), lead_2=np.zeros(50), age=3)
    with pytest.raises(ConfigError, match="some datasets beside it"):
        load(tmp_path, "lead_1")


def test_shards_with_no_rows_are_passed_over(tmp_path):
    assert labels(load(write_shards(tmp_path, (0, 3, 0, 2)))) == list(range(5))
    with pytest.raises(ConfigError, match="no samples"):
        load(tmp_path / "s0.h5")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("types", "common"), [(("u1", "f4"), "f4"), (("i4", ">f4"), "f8"), (("u4", "i1"), "i8"), (("?", ">i2"), "i2")]
)
def test_types_are_promoted_where_no_value_changes(tmp_path, types, common, workers):
    values = [np.array([0, np.iinfo(t).max if t[0] in "iu" else 1], t) for t in types]
    paths = [write(tmp_path / f"{i}.h5", x=shard) for i, shard in enumerate(values)]
    with load(paths, num_workers=workers) as loader:
        (x,) = loader.batch(0)
    assert (x.dtype, x.tolist()) == (common, values[0].tolist() + values[1].tolist())


@pytest.mark.parametrize("types", [("i8", "f4"), ("u8", "i1"), ("f4", "S3")])
def test_other_types_are_refused(tmp_path, types):
    paths = [write(tmp_path / f"{i}.h5", x=np.zeros(2, dtype)) for i, dtype in enumerate(types)]
    with pytest.raises(DataError, match=r"1.h5: it is .*0.h5 it is .*no type holds"):
        load(paths)


@pytest.mark.parametrize("layout", ["rows", "files"])
@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_samples_of_different_shapes_need_a_transform_or_batches_of_one(tmp_path, layout, options):
    values = [np.arange(3.0 * width).reshape(3, width) for width in (4, 6, 5)]
    paths = [write(tmp_path / f"{i}.h5", x=(shard, options)) for i, shard in enumerate(values)]
    expected = values if layout == "files" else [row for shard in values for row in shard]
    with pytest.raises(DataError, match="pad or crop"):
        load(paths, layout=layout, on_error="skip")
    np.testing.assert_equal([x[0] for (x,) in load(paths, layout=layout, batch_size=1)], expected)
    (cropped,) = load(paths, layout=layout, transform=lambda s, rng: (s[0][..., -4:],)).batch(0)
    np.testing.assert_equal(cropped, [sample[..., -4:] for sample in expected])
    with pytest.raises(DataError, match="Pad or crop"):
        load(paths, layout=layout, transform=lambda s, rng: s).batch(0)


def test_a_scalar_of_varying_length_in_each_file(tmp_path):
    for length in 2, 3:
        with h5py.File(tmp_path / f"{length}.h5", "w") as file:
            file.create_dataset("x", (), h5py.vlen_dtype("i4"))[()] = np.arange(length)
    assert [x.tolist() for (x,) in load(tmp_path, batch_size=1)] == [[[0, 1]], [[0, 1, 2]]]


def test_two_links_to_one_file_are_warned_of(shards, caplog):
    shards[0].with_name("latest.h5").symlink_to(shards[0])
    assert len(ids(shards[0].parent)) == 140
    assert "are links to one file" in caplog.text


def test_the_call_to_paste_names_no_text(tmp_path):
    with pytest.raises(ConfigError, match="inputs='b', outputs='c'"):
        load(write(tmp_path / "a.h5", a=["p", "q"], b=np.zeros((2, 3)), c=np.zeros(2)))
