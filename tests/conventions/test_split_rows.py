"""Ragged rows that `row_splits` and `row_ends` cut from a flat dataset."""

import h5py
import numpy as np
import pytest

from support import by_id, documented, is_direct, loader_of, samples_of, write
from tensorgen import ConfigError, DataError, Field, Windows

STORAGES = {
    "contiguous": lambda shape: {},
    "chunks": lambda shape: {"chunks": (16, *shape)},
    "gzip": lambda shape: {"chunks": (16, *(1 for _ in shape)), "compression": "gzip"},
}


def rows_of(lengths, shape=()):
    flat = np.arange(sum(lengths) * int(np.prod(shape)), dtype="f4").reshape(-1, *shape) + 1
    return np.split(flat, np.cumsum(lengths)[:-1])


def write_rows(path, rows, first=0, **options):
    ends = np.cumsum([len(row) for row in rows])
    numbers = first + np.arange(len(rows))
    return write(path, x=(np.concatenate(rows), options), splits=np.append(0, ends), ends=ends.astype("u2"), y=numbers)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("offsets", [{"row_splits": "splits"}, {"row_ends": "ends"}])
@pytest.mark.parametrize("longest", [9, 2000])
def test_rows_are_padded_to_the_longest(tmp_path, caplog, storage, shape, offsets, longest):
    rows = rows_of([0, longest, *np.random.default_rng(0).integers(0, 9, 77), 0], shape)
    paths = [write_rows(tmp_path / f"{n}.h5", rows[n : n + 40], n, **STORAGES[storage](shape)) for n in (0, 40)]
    x = Field("x", shape=(None, *shape), **offsets)
    with loader_of(paths, [x, x.lengths()], "y", batch_size=16, shuffle=True, cache_size="1MiB") as loader:
        for _ in range(2):
            seen = []
            for (padded, lengths), numbers in loader:
                assert padded.shape == (16, lengths.max(), *shape)
                for values, length, number in zip(padded, lengths, numbers, strict=True):
                    np.testing.assert_array_equal(values[:length], rows[number], strict=True)
                    assert not values[length:].any()
                seen += numbers.tolist()
            assert sorted(seen) == list(range(80))
        assert is_direct(loader)
    assert not caplog.records


def test_a_compressed_chunk_is_decoded_about_once_an_epoch(tmp_path):
    rows = rows_of(np.random.default_rng(0).integers(0, 20, 4000))
    path = write_rows(tmp_path / "a.h5", rows, chunks=(100,), compression="gzip")
    x = Field("x", row_splits="splits", shape=(None,))
    with loader_of(path, x, batch_size=64, shuffle=True, shuffle_buffer=100_000) as loader:
        list(loader)
        assert loader.stats.chunks_decoded < 1.25 * sum(map(len, rows)) / 100


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_members_parts_and_figures(tmp_path, options):
    hits = np.array([(1, 10.0), (2, 20.0), (3, 30.0)], [("n", "i2"), ("e", "f4")])
    path = write(tmp_path / "a.h5", hits=(hits, options), ends=[2, 2, 3])

    def values(**arguments):
        with loader_of(path, Field("hits", row_ends="ends", **arguments)) as loader:
            return next(iter(loader))[0].tolist()

    assert values(member="n", shape=(2,)) == [[1, 2], [0, 0], [3, 0]]
    assert values(member=["e", "n"], shape=(1, 2)) == [[[10, 1]], [[0, 0]], [[30, 3]]]
    assert values(member="n", part=np.s_[1:], shape=(None,)) == [[2], [0], [0]]
    np.testing.assert_allclose(values(member="e", shape=(1,), standardize=True), [[-1], [0], [1]])


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_rows_of_bytes_are_decoded_also_in_windows(tmp_path, options):
    texts = [b"1", b"22", b"333", b"4"]
    path = write(tmp_path / "a.h5", x=(np.frombuffer(b"".join(texts), "u1"), options), splits=[0, 1, 3, 6, 7])
    x = Field("x", row_splits="splits", decode=lambda stored: np.array(int(stored.tobytes())))
    assert samples_of(path, x).values(x).tolist() == [1, 22, 333, 4]
    assert [each.tolist() for (each,) in by_id(loader_of(path, x, layout=Windows(3))).values()] == [
        [1, 22, 333],
        [22, 333, 4],
    ]


def test_the_documented_fields(tmp_path, corpus, caplog):
    fields = documented("details/conventions.md", "Ragged rows")
    rows = rows_of([2, 1], (3,))
    path = write(tmp_path / "a.h5", hits=np.concatenate(rows), offsets=[0, 2, 3])
    np.testing.assert_array_equal(samples_of(path, fields["hits"])[1][0], rows[1])
    path = corpus / "conventions" / "pynapple_A8604.nwb"
    with h5py.File(path) as file:
        units = np.split(file["units/spike_times"][:], file["units/spike_times_index"][:-1])
    assert [unit.tolist() for (unit,) in samples_of(path, fields["spikes"])] == [unit.tolist() for unit in units]
    assert not caplog.records


def test_enums_keep_their_names(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=[0, 1, 1], dtype=h5py.enum_dtype({"mu": 0, "e": 1}))
        file["ends"] = [2, 3]
    x = Field("x", row_ends="ends", classes=["e", "mu"], one_hot=False, shape=(None,), pad=-1)
    with loader_of(tmp_path / "a.h5", x) as loader:
        assert next(iter(loader))[0].tolist() == [[1, 0], [0, -1]]


def test_ends_that_are_given_as_splits_are_refused_with_the_cure(tmp_path):
    path = write_rows(tmp_path / "a.h5", rows_of([2, 3]))
    with pytest.raises(DataError, match="pass row_ends='ends'"):
        samples_of(path, Field("x", row_splits="ends"))
    assert len(samples_of(path, Field("x", row_ends="ends"))) == 2


def test_starts_that_are_given_as_splits_draw_a_warning(tmp_path, caplog):
    path = write(tmp_path / "a.h5", x=np.arange(5), starts=[0, 2])
    samples_of(path, Field("x", row_splits="starts", decode=False))
    assert not caplog.records
    samples_of(path, Field("x", row_splits="starts"))
    assert "'x' has 5 values, but 'starts' covers only those from 0 to 2" in caplog.text


@pytest.mark.parametrize(
    ("splits", "message"),
    [([0, 1.5, 5], "whole numbers"), ([[0, 2], [2, 5]], "a list of"), ([1, 3, 6], "count from 0"), (None, "'splits'")],
)
def test_unusable_offsets_are_refused(tmp_path, splits, message):
    path = write(tmp_path / "a.h5", x=np.arange(5), **({} if splits is None else {"splits": splits}))
    with pytest.raises((ConfigError, DataError), match=message):
        samples_of(path, Field("x", row_splits="splits"))


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_offsets_that_run_backwards_are_bad_samples(tmp_path, options):
    path = write(tmp_path / "a.h5", x=(np.arange(10), options), splits=[0, 2, 4, 1, 8, 10], y=np.arange(5))
    x = Field("x", row_splits="splits", shape=(2,))
    with pytest.raises(DataError, match="run backwards"):
        by_id(loader_of(path, x))
    with loader_of(path, x, "y", on_error="skip", max_errors=5, batch_size=1) as loader:
        assert {y.item(): x[0].tolist() for x, y in loader} == {0: [0, 1], 1: [2, 3], 4: [8, 9]}


def test_offsets_that_give_a_row_too_many_name_both_arguments(tmp_path):
    path = write_rows(tmp_path / "a.h5", rows_of([2, 0, 4]))
    with pytest.raises(DataError, match=r"row_splits takes n \+ 1 offsets"):
        samples_of(path, Field("x", row_ends="splits", shape=(None,)), "y")
