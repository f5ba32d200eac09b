"""Variable-length rows and text are read from the global heap, with h5py's values."""

import contextlib
import re

import h5py
import numpy as np
import pytest

from support import by_id, is_direct, loader_of, ragged, samples_of, write
from tensorgen import DataError, Field, Windows

STORED = [{}, {"chunks": (7,)}, {"chunks": (7,), "compression": "gzip", "shuffle": True}]


def rows_of(count, dtype="i4", longest=30):
    rng = np.random.default_rng(count)
    return [rng.integers(1, 100, length).astype(dtype) for length in rng.integers(0, longest, count)]


def lists(rows):
    return [row.tolist() for row in rows]


@pytest.mark.parametrize("options", STORED)
@pytest.mark.parametrize(("dtype", "longest"), [("u1", 30), ("f8", 30), ("i4", 40_000)])
def test_rows_are_read_directly(tmp_path, options, dtype, longest):
    rows = rows_of(50, dtype, longest)
    for name, part in ("a", rows[:20]), ("b", rows[20:]):
        write(tmp_path / f"{name}.h5", x=(ragged(part), options))
    x = Field("x", shape=(None,), pad=101)
    loader = loader_of(tmp_path, [x, x.lengths()], shuffle=True, batch_size=8)
    assert is_direct(loader)
    found = by_id(loader)
    for id, row in zip([f"a:{n}" for n in range(20)] + [f"b:{n}" for n in range(30)], rows, strict=True):
        padded, length = found[id]
        np.testing.assert_array_equal(padded[:length], row, strict=True)
        assert (padded[length:] == 101).all()


def test_values_and_functions_get_an_array_for_each_row(tmp_path):
    rows = rows_of(9)
    path = write(tmp_path / "a.h5", x=ragged(rows))
    values = samples_of(path, "x").values("x")
    assert (values.dtype, lists(values)) == (object, lists(rows))
    seen = []
    list(loader_of(path, "x", transform=lambda sample, rng: (seen.append(sample[0].copy()) or 0,)))
    assert (lists(seen), {(type(row), row.dtype.name) for row in seen}) == (lists(rows), {(np.ndarray, "int32")})


def test_a_batch_of_empty_rows_goes_through_a_batch_transform(tmp_path):
    path = write(tmp_path / "a.h5", x=ragged([[], [], [1]], "i4"))
    loader = loader_of(path, Field("x", shape=(None,)), batch_size=2, batch_transform=lambda batch, rng: batch)
    assert loader.batch(0)[0].shape == (2, 0)


@pytest.mark.parametrize("userblock_size", [None, 512])
def test_rows_that_were_rewritten_or_never_written(tmp_path, userblock_size):
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=userblock_size) as file:
        x = file.create_dataset("x", (40,), h5py.vlen_dtype("i2"), chunks=(8,))
        for row in *range(20), *range(0, 20, 3):
            x[row] = np.arange(len(x[row]) + row + 2)
        expected = lists(x[:])
    assert lists(samples_of(tmp_path / "a.h5", "x").values("x")) == expected


@pytest.mark.parametrize("options", STORED)
def test_text_is_read_directly(tmp_path, options):
    words = ["", "naïve", "日本語", "a" * 5000, *map(str, range(20))]
    path = write(tmp_path / "a.h5", x=(np.array(words, h5py.string_dtype()), options))
    assert is_direct(loader_of(path, "x"))
    assert samples_of(path, "x").values("x").tolist() == words
    windows = loader_of(path, "x", layout=Windows(2)).batch(0)[0]
    assert windows.tolist() == [words[start : start + 2] for start in range(23)]


def test_text_that_is_not_utf8_fails_only_its_own_sample(tmp_path):
    path = write(tmp_path / "a.h5", x=np.array([b"a", b"\xff", b"c"], h5py.string_dtype("ascii")))
    assert loader_of(path, "x", on_error="skip", max_errors=None).arrays()[1][0].tolist() == ["a", "c"]
    with pytest.raises(DataError, match=r"'a:1'.*not UTF-8"):
        loader_of(path, "x").batch(0)


@pytest.mark.parametrize("damaged", ["references", "heap"])
def test_damage_gives_what_h5py_gives_or_fails_the_sample(tmp_path, damaged):
    rows, rng = [np.arange(1, length, dtype="u1") for length in range(2, 14)], np.random.default_rng(0)
    sound = write(tmp_path / "sound.h5", x=ragged(rows)).read_bytes()
    with h5py.File(tmp_path / "sound.h5") as file:
        start, size = file["x"].id.get_offset(), 16 * len(rows)
    if damaged == "heap":
        start, size = re.search(b"GCOL", sound).start(), 32 * len(rows)
    outcomes = set()
    for trial in range(120):
        data = bytearray(sound)
        place, byte = start + rng.integers(size), rng.choice([0, 1, 255, rng.integers(256)])
        data[place] = byte
        (path := tmp_path / f"{trial}.h5").write_bytes(data)
        found, x = {}, Field("x", shape=(None,))
        with contextlib.suppress(DataError):
            ids, ((padded, lengths),) = loader_of(path, [x, x.lengths()], on_error="skip", max_errors=None).arrays()
            found = {int(id.split(":")[1]): row[:size] for id, row, size in zip(ids, padded, lengths, strict=True)}
        outcomes.add(len(found) == len(rows))
        changed = {number: row for number, row in found.items() if row.tolist() != rows[number].tolist()}
        for number, row in changed.items():  # h5py reads only these, since HDF5 may hang on a damaged heap.
            with h5py.File(path) as file:
                np.testing.assert_array_equal(row, file["x"][number])
    assert outcomes == {True, False}
