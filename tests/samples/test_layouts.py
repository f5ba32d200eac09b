"""Groups, windows, patches, paired files and later axes, against what NumPy cuts from the same arrays."""

import itertools

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import (
    SMALL_BUFFER,
    STORAGES,
    assert_same,
    by_id,
    damage_chunk,
    datasets_of,
    loader_of,
    samples_of,
    write,
    write_episodes,
    x_of,
)
from tensorgen import ConfigError, DataError, Field, Groups, Patches, Windows
from tensorgen.hdf5 import scan


def write_groups(path, names, **options):
    with h5py.File(path, "w") as file:
        for name in names:
            number = int(name.rpartition("_")[2])
            file.create_dataset(f"data/{name}/x", data=x_of([number], (8, 4, 6))[0], **options)
            file[f"data/{name}/y"] = number
    return path


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("storage", STORAGES)
def test_each_group_is_a_sample_in_natural_order(tmp_path, storage, workers):
    names = [f"demo_{number}" for number in range(12)]
    path = write_groups(tmp_path / "a.h5", names[::-1], **STORAGES[storage])
    found = by_id(loader_of(path, layout=Groups("/data"), num_workers=workers, batch_size=5))
    assert list(found) == names
    assert_same(found, {name: (x_of([n], (8, 4, 6))[0], n) for n, name in enumerate(names)})


def test_groups_gain_their_files_names_only_where_they_would_collide(tmp_path):
    for name, groups in ("a", ["g_1"]), ("b", ["g_2"]), ("c", ["g_1"]):
        write_groups(tmp_path / f"{name}.h5", groups)
    assert samples_of(tmp_path / "[ab].h5", layout=Groups("data")).ids == ["g_1", "g_2"]
    assert samples_of(tmp_path, layout=Groups("data/")).ids == ["a/g_1", "b/g_2", "c/g_1"]


def test_a_child_may_be_a_dataset_and_a_dataset_among_groups_is_no_sample(tmp_path):
    path = write(tmp_path / "a.h5", t__a=[1, 2], t__b=[3, 4], g__s1__x=5, g__s2__x=6, g__note=[0])
    assert_same(by_id(loader_of(path, ".", layout=Groups("t"))), {"a": (np.array([1, 2]),), "b": (np.array([3, 4]),)})
    assert by_id(loader_of(path, "x", layout=Groups("g"))) == {"s1": (5,), "s2": (6,)}


def test_a_faulty_group_is_left_out_alone_and_stays_out_after_a_resume(tmp_path):
    path = write_groups(tmp_path / "a.h5", [f"g_{n}" for n in range(6)])
    with h5py.File(path, "a") as file:
        del file["data/g_2/x"]
    with pytest.raises(DataError, match=r"'data/g_2/x'.*no such dataset"):
        loader_of(path, "x", "y", layout=Groups("data"))
    arguments = {"layout": Groups("data"), "on_error": "skip", "shuffle": True, "batch_size": 2}
    with loader_of(path, "x", "y", **arguments) as loader:
        state, order = loader.state_dict(), [y.tolist() for _, y in loader]
        assert [fault.dataset for fault in loader.stats.errors] == ["data/g_2/x"]
    write_groups(path, [f"g_{n}" for n in range(6)])
    with loader_of(path, "x", "y", **arguments) as loader:
        loader.load_state_dict(state)
        assert [y.tolist() for _, y in loader] == order


def test_many_groups_take_one_descriptor_and_are_scanned_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.h5", **{f"s{n}__y": n for n in range(1500)})
    monkeypatch.setattr("tensorgen.hdf5.cache_files._FINE_TICK", -(10**9))
    with loader_of(path, "y", layout=Groups(), batch_size=500) as loader:
        assert np.concatenate([y for (y,) in loader]).tolist() == list(range(1500))
        (reader,) = loader._batch_source.runner._engine._job._builder.readers
        assert len(reader._files._open_files._open) == 1
    monkeypatch.delattr(scan, "_scan_file")
    assert len(samples_of(path, "y", layout=Groups())) == 1500


def test_mistakes_with_groups_name_the_cure(tmp_path):
    path = write_groups(tmp_path / "a.h5", ["g_1", "g_2", "g_3"])
    with pytest.raises(DataError, match=r"'date'.*no such group"):
        samples_of(path, "x", layout=Groups("date"))
    with pytest.raises(ConfigError, match=r"Did you mean 'x'\? 'data/g_1' in"):
        samples_of(path, "xx", layout=Groups("data"))
    with pytest.raises(ConfigError, match="layout=Groups"):
        samples_of(path)


def expected_windows(lengths, layout, offsets):
    """Each window's `x`, and which of its rows are real."""
    low, high = min(0, *offsets), max(layout.length - 1, *offsets)
    found = {}
    for number, (first, length) in enumerate(zip(np.cumsum([0, *lengths]), lengths, strict=False)):
        for start in range(0, length, layout.stride) if layout.pad else range(-low, length - high, layout.stride):
            rows = start + np.array(offsets)
            real, x = (rows >= 0) & (rows < length), x_of(first + rows.clip(0, length - 1))
            x[~real & (layout.pad is True)] = -1
            steps = first + np.arange(start, start + layout.length).clip(0, length - 1)
            steps[(np.arange(start, start + layout.length) >= length) & (layout.pad is True)] = 0
            found[f"demo_{number}:{start}"] = x, real, real.sum(), steps, number % 2, f"task {number % 2}"
    return found


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 40), max_size=3),
    st.builds(Windows, st.integers(1, 5), st.integers(1, 7), st.just("data"), st.sampled_from([False, True, "edge"])),
    st.lists(st.integers(-6, 9), min_size=1, max_size=5),
    st.sampled_from(list(STORAGES)),
    st.sampled_from([SMALL_BUFFER, "1MiB"]),
    st.sampled_from([0, 5000]),
    st.booleans(),
)
def test_windows(tmp_path_factory, lengths, layout, offsets, storage, buffer, cache, shuffle):
    lengths = [*lengths, 30]
    path = write_episodes(tmp_path_factory.mktemp("windows") / "a.h5", lengths, **STORAGES[storage])
    x = Field("x", offsets=offsets, pad=-1)
    fields = [x, x.mask(), x.lengths(), "step", "success", Field(attribute="task")]
    loader = loader_of(
        path, fields, layout=layout, batch_size=4, shuffle=shuffle, shuffle_buffer=buffer, cache_size=cache
    )
    list(loader)
    assert_same(by_id(loader), expected_windows(lengths, layout, offsets))


@pytest.mark.parametrize("storage", STORAGES)
def test_windows_in_workers_never_cross_files(tmp_path, storage):
    for name, rows in ("a", range(200)), ("b", range(200, 210)):
        write(tmp_path / f"{name}.h5", x=(x_of(rows), STORAGES[storage]))
    for length in 3, 150:
        fields = "x", Field("x", offsets=length)
        found = by_id(loader_of(tmp_path, *fields, layout=Windows(length, 2), num_workers=2, shuffle=True))
        starts = {
            f"{n}:{s}": s + first
            for n, first, size in (("a", 0, 200), ("b", 200, 10))
            for s in range(0, size - length, 2)
        }
        assert_same(found, {id: (x_of(range(s, s + length)), x_of([s + length])[0]) for id, s in starts.items()})


def test_overlapping_windows_decode_each_chunk_about_once(tmp_path):
    path = write(tmp_path / "a.h5", x=(np.arange(200_000.0), {"chunks": (100,), "compression": "gzip"}))
    with loader_of(path, "x", layout=Windows(50, 10), shuffle=True, shuffle_buffer="1.5MiB", batch_size=512) as loader:
        assert sum(len(x) for (x,) in loader) == 19_996
        assert loader._batch_source.runner.plan.order.blocks is not None
        assert loader.stats.chunks_decoded <= 1.15 * 2000


def test_a_damaged_chunk_fails_just_the_windows_that_take_it(tmp_path):
    path = write(tmp_path / "a.h5", x=(np.arange(100.0), {"chunks": (10,), "fletcher32": True}))
    damage_chunk(path, "x", (50,))
    found = by_id(loader_of(path, "x", layout=Windows(3), on_error="skip", max_errors=None))
    assert {x[0] for (x,) in found.values()} == set(range(98)) - set(range(48, 60))


def test_windows_longer_than_every_episode_are_refused(tmp_path, caplog):
    path = write_episodes(tmp_path / "a.h5")
    with pytest.raises(ConfigError, match="spans 20 rows, and the longest episode has 14"):
        samples_of(path, "x", layout=Windows(20, within="data"))
    assert len(samples_of(path, "x", layout=Windows(10, within="data"))) == 5
    assert "2 episodes have fewer than the 10 rows" in caplog.text
    with pytest.raises(ConfigError, match="offsets, which need layout=Windows"):
        samples_of(path, Field("x", offsets=[1]), layout=Groups("data"))


@st.composite
def stored(draw, shape):
    chunks = tuple(draw(st.integers(1, size)) for size in shape)
    filters = draw(st.sampled_from([None, {}, {"compression": "gzip", "shuffle": True}, {"compression": "lzf"}]))
    values = np.arange(np.prod(shape)).reshape(shape).astype(draw(st.sampled_from(["<i4", ">f8"])))
    return values, {} if filters is None else {"chunks": chunks, **filters}


@settings(max_examples=40)
@given(st.data())
def test_patches(tmp_path_factory, data):
    shape = data.draw(st.tuples(*[st.integers(5, 9)] * data.draw(st.integers(1, 3))))
    sizes, strides = (tuple(data.draw(st.integers(3, 5)) for _ in shape) for _ in range(2))
    first = data.draw(st.booleans())
    raw, mask = data.draw(stored((2, *shape) if first else (*shape, 2))), data.draw(stored(shape))
    path = write(tmp_path_factory.mktemp("patches") / "v.h5", raw=raw, mask=mask, site=7)
    corners = [
        sorted({*range(0, n - size, step), n - size}) for n, size, step in zip(shape, sizes, strides, strict=True)
    ]
    expected = {}
    for corner in itertools.product(*corners):
        box = tuple(slice(at, at + size) for at, size in zip(corner, sizes, strict=True))
        both = raw[0][(..., *box)] if first else raw[0][box]
        expected["v:" + ",".join(map(str, corner))] = both, both[1] if first else both[..., 1], mask[0][box], 7
    fields = ["raw", Field("raw", part=1 if first else np.s_[..., 1]), "mask", "site"]
    assert_same(by_id(loader_of(path, fields, layout=Patches(sizes, strides), shuffle=True)), expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_patch_reads_only_what_it_touches(tmp_path, workers):
    volume = np.random.default_rng(0).integers(9, size=(32, 128, 128)).astype("f4")
    path = write(tmp_path / "v.h5", packed=(volume, {"chunks": (8, 16, 16), "compression": "gzip"}), plain=volume)
    for name in "packed", "plain":
        one = samples_of(path, name, layout=Patches((8, 32, 32), 8)).select(ids=["v:8,24,32"])
        with loader_of(one, num_workers=workers) as loader:
            assert_same(list(loader), [(volume[None, 8:16, 24:56, 32:64],)])
            assert loader.stats.chunks_decoded == (6 if name == "packed" else 0)
            assert loader.stats.bytes_read < volume.nbytes / 12
            assert not datasets_of(loader)[0].index.formats[0].needs_h5py


def test_patches_refuse_what_is_unclear_or_does_not_fit(tmp_path):
    write(tmp_path / "a.h5", x=np.zeros((8, 9, 10)), y=np.zeros((8, 9, 11)))
    with pytest.raises(ConfigError, match=r"first or last.*Patches\(\(None, 4, 4\)\)"):
        samples_of(tmp_path, "x", layout=Patches((4, 4)))
    assert samples_of(tmp_path, "x", layout=Patches((4, None, 5), 9))[-1][0].shape == (4, 9, 5)
    with pytest.raises(DataError, match="must have the same size"):
        samples_of(tmp_path, "x", "y", layout=Patches((4, 4, 4)))
    with pytest.raises(DataError, match=r"a patch of \(9, 4, 4\) does not fit"):
        samples_of(tmp_path, "x", layout=Patches((9, 4, 4)))


def part_of(size):
    ends = st.none() | st.integers(-size, size)
    slices = st.builds(slice, ends, ends, st.sampled_from([None, 2, 3, -1]))
    return st.integers(-size, size - 1) | slices | st.lists(st.integers(-size, size - 1), min_size=1, max_size=4)


@settings(max_examples=150)
@given(st.data())
def test_any_part_along_any_axis(tmp_path_factory, data):
    shape = data.draw(st.tuples(*[st.integers(1, 12)] * data.draw(st.integers(1, 4))))
    values, options = data.draw(stored(shape))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    expected = np.moveaxis(values, axis, 0)
    part = tuple(data.draw(part_of(size)) for size in expected.shape[1 : data.draw(st.integers(1, len(shape)))])
    for number, entry in reversed(list(enumerate(part, 1))):
        expected = expected[(*[slice(None)] * number, entry)]
    path = write(tmp_path_factory.mktemp("parts") / "a.h5", x=(values, options))
    chosen = sorted(data.draw(st.sets(st.integers(0, len(expected) - 1), min_size=1)))
    samples = samples_of(path, Field("x", axis=axis, part=part), layout="rows").select(chosen)
    buffer = data.draw(st.sampled_from([200, "1MiB"]))
    found = by_id(loader_of(samples, shuffle=True, batch_size=3, shuffle_buffer=buffer))
    assert_same(found, {f"a:{row}": (expected[row],) for row in chosen})
    assert_same(samples[0], (expected[chosen[0]],))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"chunks": (1, 1, 3000), "compression": "gzip"}, {"chunks": (2, 6, 100)}])
def test_channels_are_read_without_the_rest(tmp_path, options, workers):
    x = np.random.default_rng(0).random((6, 12, 3000), "f4")
    with loader_of(write(tmp_path / "a.h5", x=(x, options)), Field("x", part=[0, 7]), num_workers=workers) as loader:
        assert_same(list(loader), [(x[:, [0, 7]],)])
        assert loader.stats.bytes_read <= x.nbytes / (1.5 if "chunks" in options else 6)


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 3, 16), "compression": "gzip"}])
def test_samples_on_the_last_axis_are_read_once_an_epoch(tmp_path, options):
    x, y = x_of(range(3000)), np.arange(3000)
    path = write(tmp_path / "a.mat", x=(np.moveaxis(x, 0, -1), options), y=y[None])
    fields = Field("x", axis=-1), Field("y", axis=-1, part=0)
    with loader_of(path, *fields, shuffle=True, shuffle_buffer=x.nbytes, num_workers=2, batch_size=500) as loader:
        xs, ys = map(np.concatenate, zip(*loader, strict=True))
        assert loader.stats.bytes_read <= 1.1 * (x.nbytes + y.nbytes)
    assert sorted(ys) == y.tolist()
    assert np.array_equal(xs, x[ys])


@pytest.mark.parametrize("storage", STORAGES)
def test_labels_in_a_paired_file(tmp_path, storage):
    for name, rows in ("train", range(20)), ("valid", range(20, 30)):
        write(tmp_path / f"{name}_x.h5", data=(x_of(rows), STORAGES[storage]))
        write(tmp_path / f"{name}_y.h5", data=(np.array(rows), {"compression": "gzip"}))
    for rule in ("_x", "_y"), lambda path: path.replace("_x.h5", "_y.h5"):
        found = by_id(loader_of(tmp_path, "data", Field("data", file=rule), shuffle=True, shuffle_buffer=SMALL_BUFFER))
        assert sorted(y for _, y in found.values()) == list(range(30))
        assert all(np.array_equal(x, x_of([y])[0]) for x, y in found.values())
    assert len(samples_of(tmp_path / "valid_x.h5", "data", Field("data", file=tmp_path / "valid_y.h5"))) == 10


def test_a_paired_file_that_is_absent_short_or_changed_is_named(tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}_x.h5", x=x_of(range(4)))
    write(tmp_path / "a_y.h5", y=np.arange(4)), write(tmp_path / "b_y.h5", y=np.arange(3))
    fields = "x", Field("y", file=("_x", "_y"))
    with pytest.raises(DataError, match=r"c_y.h5: the file does not exist"):
        loader_of(tmp_path, *fields)
    with loader_of(tmp_path, *fields, on_error="skip") as loader:
        assert len(next(iter(loader))[1]) == 4
        assert sorted(fault.file[-6:] for fault in loader.stats.errors) == ["b_y.h5", "c_y.h5"]
    with loader_of(tmp_path / "a_x.h5", *fields) as loader:
        write(tmp_path / "a_y.h5", pad=np.ones(99), y=np.arange(4))
        with pytest.raises(DataError, match=r"a_y.h5: the file has changed"):
            list(loader)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Windows(0),
        lambda: Windows(2, stride=1.5),
        lambda: Windows(2, pad="wrap"),
        lambda: Patches(4),
        lambda: Patches((4, 4), (1, 2, 3)),
        lambda: Groups(None),
    ],
)
def test_wrong_layouts_are_refused(make):
    with pytest.raises(ConfigError):
        make()
