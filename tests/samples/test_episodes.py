"""Windows across files, along a later axis and over episodes end to end, against what NumPy cuts."""

import math
import re
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import (
    ROOT,
    SMALL_BUFFER,
    STORAGES,
    as_bytes,
    assert_same,
    by_id,
    command,
    damage_chunk,
    loader_of,
    recipe,
    samples_of,
    write,
    write_shards,
    x_of,
)
from tensorgen import ConfigError, DataError, Field, Samples, Windows
from tensorgen.tools.profile.baseline import _BaselineReader

ACROSS = Windows(3, across_files=True)
WINDOWS = st.builds(Windows, st.integers(1, 5), st.integers(1, 4), pad=st.sampled_from([False, True, "edge"]))
OFFSETS = st.lists(st.integers(-5, 6), min_size=1, max_size=4)
READING = st.fixed_dictionaries(
    {
        "shuffle": st.booleans(),
        "shuffle_buffer": st.sampled_from([SMALL_BUFFER, "1MiB"]),
        "cache_size": st.sampled_from([0, 5000]),
        "batch_size": st.just(7),
    }
)


def starts_in(length, layout, offsets):
    low, high = min(0, *offsets), max(layout.length - 1, *offsets)
    return range(0, length, layout.stride) if layout.pad else range(-low, length - high, layout.stride)


def window(first, length, start, layout, offsets):
    """The `x` of a window in the episode that begins at row `first`, and which of its rows are real."""
    rows = start + np.array(offsets)
    real, x = (rows >= 0) & (rows < length), x_of(first + rows.clip(0, length - 1))
    x[~real & (layout.pad is True)] = -1
    return x, real


def assert_delivers(paths, others, layout, offsets, reading, expected):
    """In a second epoch, and of a selection by ids."""
    x = Field("x", offsets=offsets, pad=-1)
    samples = samples_of(paths, [x, x.mask(), *others], layout=layout)
    assert samples.ids == list(expected)
    loader = loader_of(samples, **reading)
    list(loader)
    assert_same(by_id(loader), expected)
    some = list(expected)[::-3]
    assert_same(by_id(loader_of(samples.select(ids=some), **reading)), {id: expected[id] for id in some})


def stored(rows, storage):
    x, options = x_of(rows), dict(STORAGES[storage])
    return x, options | ({"maxshape": (None, 4, 6)} if options else {})


@settings(max_examples=12)
@given(st.lists(st.integers(0, 12), max_size=4), WINDOWS, OFFSETS, st.sampled_from(list(STORAGES)), READING)
def test_the_files_are_one_series(tmp_path_factory, sizes, layout, offsets, storage, reading):
    folder, sizes, layout = tmp_path_factory.mktemp("series"), [1, *sizes, 20, 2], replace(layout, across_files=True)
    firsts = np.cumsum([0, *sizes])
    for n, size in enumerate(sizes):
        rows = np.arange(firsts[n], firsts[n] + size)
        text = np.array([f"t{row}" for row in rows], h5py.string_dtype())
        write(folder / f"m{n}.h5", x=stored(rows, storage), month=n, text=text)
    expected = {}
    for start in starts_in(firsts[-1], layout, offsets):
        n = firsts.searchsorted(start, "right") - 1
        real = (start + np.array(offsets) >= 0) & (start + np.array(offsets) < firsts[-1])
        text = np.array([f"t{row}" for row in (start + np.array(offsets)).clip(0, firsts[-1] - 1)])
        text[~real & (layout.pad is True)] = ""
        expected[f"m{n}:{start - firsts[n]}"] = *window(0, firsts[-1], start, layout, offsets), n, text
    assert_delivers(folder, ["month", Field("text", offsets=offsets, pad="")], layout, offsets, reading, expected)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 20), max_size=4), WINDOWS, OFFSETS, st.sampled_from(list(STORAGES)), READING)
def test_episodes_lie_end_to_end(tmp_path_factory, lengths, layout, offsets, storage, reading):
    folder, layout = tmp_path_factory.mktemp("lengths"), replace(layout, lengths="/meta/ep_len")
    expected, first = {}, 0
    for name, own in ("a", [*lengths, 15]), ("b", [1]), ("c", [14, *lengths]):
        x = stored(np.arange(first, first + sum(own)), storage)
        write(folder / f"{name}.h5", x=x, meta__ep_len=own, reward=(np.add(own, 0.5), {"compression": "gzip"}))
        for episode, length in enumerate(own):
            for start in starts_in(length, layout, offsets):
                expected[f"{name}/{episode}:{start}"] = *window(first, length, start, layout, offsets), length + 0.5
            first += length
    assert_delivers(folder, ["reward"], layout, offsets, reading, expected)


@settings(max_examples=15)
@given(
    st.sampled_from([(5,), (1,), (2, 3)]),
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 4, 5, 12]), st.sampled_from([2, 4])),
    st.sampled_from(["contiguous", None, "gzip", "szip"]),
    WINDOWS,
    OFFSETS,
    READING,
)
def test_time_is_a_later_axis(tmp_path_factory, episodes, chunks, compression, layout, offsets, reading):
    folder, layout = tmp_path_factory.mktemp("axis"), replace(layout, axis=len(episodes))
    expected, first, count = {}, 0, math.prod(episodes)
    for name, steps in ("a", 12), ("b", 15):
        x = x_of(np.arange(first, first + count * steps)).reshape(*episodes, steps, 4, 6)
        options = {"chunks": (*np.minimum(chunks[-2 - len(episodes) :], x.shape[:-1]), 6), "compression": compression}
        numbers = np.arange(count).reshape(episodes)
        others = {"mach": numbers, "walls": numbers[..., None] + [0, 1], "time": np.arange(steps) + 1, "grid": [7] * 9}
        write(folder / f"{name}.h5", x=(x, {} if compression == "contiguous" else options), steps=steps, **others)
        for episode in range(count):
            for start in starts_in(steps, layout, offsets):
                own = episode, np.array([episode, episode + 1]), start + 1, np.full(9, 7), steps
                expected[f"{name}/{episode}:{start}"] = *window(first, steps, start, layout, offsets), *own
            first += steps
    others = ["mach", Field("walls", axis=None), Field("time", axis=-1, offsets=0), Field("grid", axis=None), "steps"]
    assert_delivers(folder, others, layout, offsets, reading, expected)


def write_trajectories(path, count=6, steps=10, **options):
    x = x_of(np.arange(count * steps)).reshape(count, steps, 4, 6)
    return write(path, x=(x, options), mach=np.arange(count) / 2, time=np.arange(steps), walls=np.ones((count, 3)))


def three_layouts(folder, chunk_rows=8):
    """Files whose `x` has 480 rows in all, by their layouts."""
    options = {"chunks": (chunk_rows, 4, 6), "compression": "gzip"}
    end_to_end = write(folder / "e.h5", x=(x_of(np.arange(480)), options), ep_len=[100, 37, 343])
    return {
        ACROSS: write_shards(folder, (160, 200, 120), **options),
        Windows(3, lengths="ep_len"): end_to_end,
        Windows(3, axis=1): write_trajectories(folder / "t.h5", 4, 120, chunks=(1, 7, 4, 6), compression="gzip"),
        Windows(3, 4, axis=1): write_trajectories(folder / "u.h5", 24, 20, chunks=(3, 6, 2, 6), compression="gzip"),
    }


@pytest.mark.parametrize(("number", "chunks"), [(0, 60), (1, 60), (2, 72), (3, 64)])
def test_each_chunk_is_decoded_about_once_an_epoch(tmp_path, number, chunks):
    layout, paths = list(three_layouts(tmp_path).items())[number]
    with loader_of(paths, "x", layout=layout, shuffle=True, shuffle_buffer="1MiB", world_size=1) as loader:
        list(loader)
        assert chunks <= loader.stats.chunks_decoded <= 1.2 * chunks


@pytest.mark.parametrize("buffer", ["1MiB", "64MiB"])
@pytest.mark.parametrize("chunk_rows", [1, 4])
def test_an_input_and_its_target_share_one_decoding(tmp_path, chunk_rows, buffer):
    paths = write_shards(tmp_path, (1500, 1500), chunks=(chunk_rows, 4, 6), compression="gzip")
    inputs, arguments = ["x", "y"], {"layout": ACROSS, "shuffle": True, "shuffle_buffer": buffer, "batch_size": 500}
    with loader_of(paths, inputs, Field("x", offsets=3), **arguments) as loader:
        for (x, y), target in loader:
            assert_same([x[:, 2], target], [x_of(y[:, 2]), x_of(y[:, 0] + 3)])
        assert loader.stats.chunks_decoded <= 1.15 * 3000 / chunk_rows


def test_workers_give_the_same_batches_and_a_state_resumes(tmp_path):
    sources = [samples_of(paths, "x", layout=layout) for layout, paths in three_layouts(tmp_path).items()]
    arguments = {"shuffle": True, "shuffle_buffer": 8 * SMALL_BUFFER, "batch_size": 64}
    with loader_of(Samples.mix(sources), **arguments) as loader:
        batches = iter(loader)
        next(batches)
        state, rest = loader.state_dict(), as_bytes(batches)
    with loader_of(Samples.mix(sources), num_workers=1, **arguments) as loader:
        loader.load_state_dict(state)
        assert as_bytes(loader) == rest


def test_a_state_is_refused_where_the_episodes_differ(tmp_path):
    states = []
    for lengths in [4, 6], [6, 4]:
        path = write(tmp_path / "a.h5", x=np.arange(10), ep_len=lengths)
        with loader_of(path, "x", layout=Windows(2, lengths="ep_len")) as loader:
            states.append(loader.state_dict())
    assert states[0]["data"]["layout"] == "Windows(length=2, stride=1, within=None, pad=False, lengths='ep_len')"
    with pytest.raises(ConfigError, match="the episodes' lengths"):
        loader_of(path, "x", layout=Windows(2, lengths="ep_len")).load_state_dict(states[0])


def first_rows(samples, name="y"):
    windows = samples.values(name)
    assert (np.diff(windows) == 1).all()
    return windows[:, 0].tolist()


@pytest.mark.parametrize("fault", ["damaged", "absent", "no input", "no output", "short", "text"])
def test_a_series_never_joins_across_a_file_that_is_left_out(tmp_path, fault):
    paths = write_shards(tmp_path, (5, 4, 4, 3))
    rows = np.arange(5, 9)
    {
        "damaged": lambda: paths[1].write_bytes(b"junk"),
        "absent": paths[1].unlink,
        "no input": lambda: write(paths[1], y=rows),
        "no output": lambda: write(paths[1], x=x_of(rows)),
        "short": lambda: write(paths[1], x=x_of(rows[:2]), y=rows),
        "text": lambda: write(paths[1], x=np.full((4, 4, 6), b"a"), y=rows),
    }[fault]()
    with pytest.raises(DataError):
        samples_of(paths, "x", "y", ACROSS)
    assert first_rows(samples_of(paths, "x", "y", ACROSS, on_error="skip")) == [0, 1, 2, 9, 10, 11, 12, 13]


def test_a_resumed_series_has_the_windows_that_it_had_or_is_refused(tmp_path):
    arguments = {"layout": Windows(3, pad=True, across_files=True), "on_error": "skip", "shuffle": True}
    paths = write_shards(tmp_path, (5, 4, 4))
    write(paths[1], x=x_of(range(5, 9)))
    with loader_of(paths, "x", "y", **arguments) as loader:
        unlabelled, batches = loader.state_dict(), as_bytes(loader)
    paths[1].write_bytes(b"junk")
    with loader_of(paths, "x", "y", **arguments) as loader:
        broken = loader.state_dict()
    with loader_of(write_shards(tmp_path, (5, 4, 4)), "x", "y", **arguments) as loader:
        with pytest.raises(ConfigError, match="does not fit"):
            loader.load_state_dict(broken)
        loader.load_state_dict(unlabelled)
        assert as_bytes(loader) == batches


def test_a_window_is_missing_if_any_of_its_files_lacks_the_dataset(tmp_path):
    paths = write_shards(tmp_path, (4, 2, 4))
    write(paths[1], x=x_of([4, 5]))
    y = Field("y", missing=-1)
    assert samples_of(paths, "x", y, ACROSS).values(y)[:, 0].tolist() == [0, 1, -1, -1, -1, -1, 6, 7]


@pytest.mark.parametrize("chunk_rows", [1, 2])
def test_a_damaged_chunk_fails_the_windows_that_reach_it_from_other_files(tmp_path, chunk_rows):
    paths = write_shards(tmp_path, (4, 4), chunks=(chunk_rows, 4, 6), compression="gzip", fletcher32=True)
    damage_chunk(paths[1], "x", (0, 0, 0))
    with loader_of(paths, "x", "y", layout=ACROSS, on_error="skip", max_errors=9) as loader:
        assert [row for _, y in loader for row in y[:, 0]] == ([0, 1, 5] if chunk_rows == 1 else [0, 1])
        assert {fault.file for fault in loader.stats.errors} == {str(paths[1])}


def test_a_file_that_changes_fails_the_windows_that_only_reach_into_it(tmp_path):
    paths = write_shards(tmp_path, (4, 2))
    samples = samples_of(paths, "x", "y", ACROSS)
    write(paths[1], pad=np.zeros(99), x=x_of([8, 9]), y=[8, 9])
    with pytest.raises(DataError, match=r"s1\.h5.*changed"):
        list(loader_of(samples))


def test_each_row_of_a_series_is_decoded_from_its_own_file(tmp_path):
    for n in range(3):
        write(tmp_path / f"m{n}.h5", x=np.arange(2 * n, 2 * n + 2).astype(["i2", "i4", ">i8"][n]))
        with h5py.File(tmp_path / f"m{n}.h5", "a") as file:
            rows = file.create_dataset("v", (2,), h5py.vlen_dtype("u1"))
            rows[0], rows[1] = [1] * (2 * n), [1] * (2 * n + 1)
    samples = samples_of(tmp_path, "x", layout=ACROSS)
    assert first_rows(samples, "x") == first_rows(samples, Field("v", decode=len)) == [0, 1, 2, 3]


def test_a_series_may_lie_along_a_later_axis_of_its_fields(tmp_path):
    x = np.arange(18).reshape(2, 9)
    paths = [write(tmp_path / f"{n}.h5", x=part) for n, part in enumerate(np.split(x, [4], axis=1))]
    field = Field("x", axis=1)
    assert_same(samples_of(paths, field, layout=ACROSS).values(field), np.stack([x.T[n : n + 3] for n in range(7)]))


def test_lists_and_tables_name_episodes(tmp_path):
    samples = samples_of(write_trajectories(tmp_path / "t.h5", 3, 4), "x", layout=Windows(3, axis=1))
    assert samples.select(ids=["t/2", "t/0"]).ids == ["t/2:0", "t/2:1", "t/0:0", "t/0:1"]
    table = {"run": ["t/2", "t/1", "t/0"], "cost": [9, 8, 7]}
    assert samples.values(Field(table=table, column="cost")).tolist() == [7, 7, 8, 8, 9, 9]
    for id in "t/0:4", "t/0:2", "t/3:0", "t:0":
        with pytest.raises(ConfigError, match="no sample has"):
            samples.select(ids=[id])


def test_a_read_function_gets_the_index_of_its_window(tmp_path):
    field = Field(read=lambda file, index: file["x"][index][:, 0, 0] // 24, shape=(2,), pad=-1)
    along = samples_of(write_trajectories(tmp_path / "t.h5", 2, 3), ["x", field], layout=Windows(2, axis=1))
    assert along.values(field).tolist() == [[0, 1], [1, 2], [3, 4], [4, 5]]
    path = write(tmp_path / "e.h5", x=x_of(range(3)), n=[2, 1])
    end_to_end = samples_of(path, ["x", field], layout=Windows(2, pad=True, lengths="n"))
    assert end_to_end.values(field).tolist() == [[0, 1], [1, -1], [2, -1]]
    with pytest.raises(ConfigError, match="reads one file"):
        samples_of(path, ["x", field], layout=ACROSS)


def test_groups_may_hold_several_episodes(tmp_path):
    path = write(tmp_path / "a.h5", d__p__x=np.arange(5), d__p__n=[2, 3], d__q__x=np.arange(5, 7), d__q__n=2.0)
    samples = samples_of(path, "x", layout=Windows(2, within="d", lengths="n"))
    assert dict(zip(samples.ids, first_rows(samples, "x"), strict=True)) == {
        "p/0:0": 0,
        "p/1:0": 2,
        "p/1:1": 3,
        "q/0:0": 5,
    }


@pytest.mark.parametrize(
    ("lengths", "problem"),
    [
        ([4, 5], r"add up to 9 rows, but 'x' is \(10,\)"),
        ([4, 10], "rows at which the episodes end"),
        ([12, -2], "it has -2"),
        ([4.5, 5.5], "it has 4.5"),
        ([np.nan], "it has nan"),
        ([[2, 3], [2, 3]], r"it is \(2, 2\)"),
        ([b"10"], "number of rows"),
    ],
)
def test_lengths_that_do_not_fit_are_a_fault_of_their_file(tmp_path, lengths, problem):
    write(tmp_path / "a.h5", x=np.arange(10), n=lengths), write(tmp_path / "b.h5", x=np.arange(3), n=[3])
    with pytest.raises(DataError, match=problem):
        samples_of(tmp_path, "x", layout=Windows(3, lengths="n"))
    assert samples_of(tmp_path, "x", layout=Windows(3, lengths="n"), on_error="skip").ids == ["b/0:0"]


def test_the_cures_for_datasets_that_lack_an_axis_lead_to_their_values(tmp_path):
    path, layout = write_trajectories(tmp_path / "t.h5"), Windows(2, axis=1)
    with pytest.raises(DataError, match=r"(?s)'walls'.*begin with \(6, 10\).*axis=None"):
        samples_of(path, ["walls", "x"], layout=layout)
    with pytest.raises(DataError, match=r"(?s)'time'.*axis=-1"):
        samples_of(path, ["time", "x"], layout=layout)
    samples = samples_of(path, [Field("walls", axis=None), Field("time", axis=-1), "x"], layout=layout)
    assert_same(samples[10][0][:2], [np.ones(3), np.array([1, 2])])
    assert samples.values("walls").shape == (54, 3)
    assert samples.values("mach")[::9].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]


def test_mistakes_in_the_layout_name_the_cure(tmp_path, caplog):
    for arguments in (
        {"axis": 1, "lengths": "n"},
        {"across_files": True, "axis": 1},
        {"across_files": True, "within": "d"},
    ):
        with pytest.raises(ConfigError, match="give only one"):
            Windows(2, **arguments)
    for arguments in {"axis": -1}, {"lengths": [3, 4]}, {"across_files": "yes"}:
        with pytest.raises(ConfigError, match=next(iter(arguments))):
            Windows(2, **arguments)
    path = write(tmp_path / "a.h5", x=np.arange(7), ep_len=[2, 5])
    with pytest.raises(ConfigError, match="standardize=True"):
        samples_of(path, Field("x", standardize="file"), layout=ACROSS)
    with pytest.raises(ConfigError, match="Did you mean 'ep_len'"):
        samples_of(path, "x", layout=Windows(2, lengths="ep_lens"))
    with pytest.raises(ConfigError, match="needs a dataset with that axis"):
        samples_of(path, "x", layout=Windows(2, axis=1))
    with pytest.raises(ConfigError, match="the longest episode has 5"):
        samples_of(path, "x", layout=Windows(6, lengths="ep_len"))
    samples_of(write_shards(tmp_path, (1, 2, 1)), "x", layout=ACROSS)
    assert not caplog.records
    samples_of(path, "x", layout=Windows(3, lengths="ep_len"))
    assert "1 episodes have fewer than the 3 rows" in caplog.text


@pytest.mark.parametrize("number", [0, 1, 3])
def test_the_commands_take_such_windows(tmp_path, capfd, number):
    layout, paths = list(three_layouts(tmp_path).items())[number]
    paths = list(map(str, np.atleast_1d(paths)))
    spec = recipe(tmp_path, f"return Samples({paths}, 'x', layout={layout!r}, num_workers=0)")
    command(capfd, "check", spec, "--workers", 0)
    command(capfd, "repack", spec, "--output", tmp_path / "out", "--workers", 0)
    assert_same(by_id(loader_of(tmp_path / "out", "x")), by_id(loader_of(paths, "x", layout=layout)))


def test_the_baseline_of_a_profile_reads_the_same_rows(tmp_path):
    for layout, paths in three_layouts(tmp_path).items():
        samples, reader = samples_of(paths, "x", layout=layout), _BaselineReader()
        (selection,) = samples._mixture.components
        for number in 0, 100, min(159, len(samples) - 1):
            shard, row = selection.locate(np.array([number]))
            rows = reader.read(selection.sample_set, shard.item(), row.item())
            assert_same(np.concatenate(rows), samples[number][0])
        reader.close()


def test_sparse_rows_make_a_series_and_episodes(tmp_path):
    sparse = pytest.importorskip("scipy.sparse")
    x = np.diag(np.arange(1.0, 9))
    for n, part in enumerate(np.split(x, 2)):
        matrix = sparse.csr_matrix(part)
        parts = {
            f"X__{name}": (getattr(matrix, name), {"compression": "gzip"}) for name in ("data", "indices", "indptr")
        }
        with h5py.File(write(tmp_path / f"{n}.h5", n=[1, 3], **parts), "a") as file:
            file["X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": part.shape})
    for layout, starts in (ACROSS, range(6)), (Windows(3, lengths="n"), [1, 5]):
        samples = samples_of(tmp_path, "X", layout=layout)
        expected = np.stack([x[start : start + 3] for start in starts])
        assert_same([samples.values("X"), np.stack([window for (window,) in samples])], [expected, expected])


def test_the_snippets_of_the_docs(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for month in 1, 2, 10:
        write(tmp_path / f"months/2020-{month}.h5", t2m=np.arange(60) + 100 * month)
    write(tmp_path / "runs/a.h5", t0_fields__density=np.arange(48).reshape(2, 6, 2, 2), scalars__mach=[0.5, 2])
    write(tmp_path / "replay.h5", obs=np.arange(17), action=-np.arange(17), success=[0, 1], ep_len=[9, 8])
    page = (ROOT / "docs/details/samples.md").read_text()
    found = []
    for snippet in re.findall(r"^### [^\n]*\n\n```python\n(.*?)```", page, re.DOTALL | re.MULTILINE):
        if "Windows(" in snippet:
            exec(snippet, names := {"Samples": samples_of, "Field": Field, "Windows": Windows})
            found.append(names)
    series, axis, lengths, in_time = found
    assert_same(series["samples"][118], (np.array([258, 259, 1000, 1001]), 1007))
    assert_same(axis["samples"][2][0], {"density": np.arange(24, 40).reshape(4, 2, 2), "mach": 2})
    assert_same(lengths["samples"][2], ([np.arange(9, 17), 1], -np.arange(9, 17)))
    assert in_time["valid"][0][0][0] - in_time["train"][-1][0][-1] == 7
    assert not caplog.records


@pytest.mark.parametrize("storage", [{}, {"chunks": (8,), "compression": "gzip"}], ids=["contiguous", "chunked"])
def test_values_reads_offsets_that_no_field_of_the_samples_has(tmp_path, caplog, storage):
    path = write(tmp_path / "a.h5", y=(np.arange(64), storage))
    samples, starts, others = samples_of(path, "y", layout=Windows(2)), np.arange(63), Field("y", offsets=[-9, 20])
    expected = np.add.outer(starts, [-9, 20]).clip(0, 63)
    np.testing.assert_array_equal(samples.select(slice(10, 40)).values(others), expected[10:40])
    np.testing.assert_array_equal(samples_of(path, "y", layout=Windows(2, pad="edge")).values(others)[:63], expected)
    assert not caplog.messages
    np.testing.assert_array_equal(samples.values(others), expected)
    assert "repeats the nearest row" in caplog.text
    with pytest.raises(ConfigError, match="Make it one of the inputs or outputs"):
        samples_of(path, "y", layout=ACROSS).values(others)
