"""LZF, Blosc, LZ4 and Zstandard are read directly, with h5py's values, and their damage is an error."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from support import is_direct, loader_of, run_script, write
from tensorgen import DataError

Blosc = hdf5plugin.Blosc
FILTERS = {
    "lzf": {"compression": "lzf"},
    "zstd": dict(hdf5plugin.Zstd()),
    "lz4": dict(hdf5plugin.LZ4()),
    "lz4 in blocks": dict(hdf5plugin.LZ4(nbytes=100)),
    "blosc": dict(Blosc("lz4")),
    "blosclz": dict(Blosc("blosclz", shuffle=Blosc.NOSHUFFLE)),
    "blosc with bitshuffle": dict(Blosc("zstd", shuffle=Blosc.BITSHUFFLE)),
    "blosc with zlib": dict(Blosc("zlib")),
}


def values(dtype="<i2"):
    """Rows that compress well, and then rows that do not shrink and so are stored raw."""
    noise = np.random.default_rng(0).integers(-(2**15), 2**15, (5, 301))
    return np.concatenate([np.arange(6 * 301).reshape(6, 301) // 40, noise]).astype(dtype)


def read(path):
    with loader_of(path, "x") as loader:
        return loader.arrays()[1][0]


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("<i2", {"chunks": (1, 301)}),
        (">f4", {"chunks": (3, 301), "shuffle": True}),
        ("<i2", {"chunks": (4, 128), "shuffle": True, "fletcher32": True}),
    ],
)
def test_a_filter_is_read_directly(tmp_path, name, dtype, options):
    path = write(tmp_path / "a.h5", x=(values(dtype), FILTERS[name] | options))
    assert is_direct(loader_of(path, "x"))
    np.testing.assert_array_equal(read(path), values())


@pytest.mark.parametrize("options", [Blosc("snappy"), hdf5plugin.Blosc2(), hdf5plugin.Bitshuffle()])
def test_h5py_reads_the_filters_that_have_no_codec(tmp_path, options):
    path = write(tmp_path / "a.h5", x=(values(), dict(options)))
    assert not is_direct(loader_of(path, "x"))
    np.testing.assert_array_equal(read(path), values())


def test_h5py_reads_them_all_without_imagecodecs_whatever_the_index_cache_says(tmp_path):
    assert is_direct(loader_of(write(tmp_path / "a.h5", x=(values(), FILTERS["zstd"])), "x"))
    (tmp_path / "imagecodecs.py").write_text("raise ImportError")
    source = """
        from support import is_direct, loader_of
        loader = loader_of("a.h5", "x")
        print(is_direct(loader), loader.arrays()[1][0].sum())
    """
    assert run_script(tmp_path, source)[0] == f"False {values().sum()}\n"


def damaged(chunk, rng):
    """A chunk that is cut short, or has some other bytes. Half of the damage is to its header."""
    data = np.frombuffer(chunk, np.uint8).copy()
    if rng.random() < 0.25:
        return data[: rng.integers(1, len(data))].tobytes()
    places = rng.integers(0, rng.choice([min(24, len(data)), len(data)]), rng.integers(1, 4))
    data[places] = rng.choice([0, 255, rng.integers(256)], len(places))
    return data.tobytes()


@pytest.mark.parametrize("name", FILTERS)
def test_a_damaged_chunk_gives_what_h5py_gives_or_fails_its_sample(tmp_path, name):
    rng, count = np.random.default_rng(1), 300
    path = write(tmp_path / "a.h5", x=(np.tile(values()[3], (count, 1)), FILTERS[name] | {"chunks": (1, 301)}))
    with h5py.File(path, "r+") as file:
        mask, chunk = file["x"].id.read_direct_chunk((0, 0))
        for row in range(1, count):
            file["x"].id.write_direct_chunk((row, 0), damaged(chunk, rng), mask)
    with loader_of(path, "x", on_error="skip", max_errors=None) as loader:
        ids, (found,) = loader.arrays()
    assert 1 <= len(ids) < count
    with h5py.File(path) as file:  # It reads only the chunks that were accepted, since HDF5 may crash on the others.
        np.testing.assert_array_equal(found, [file["x"][int(id.split(":")[1])] for id in ids])
    with pytest.raises(DataError, match=r"dataset 'x'.*a chunk is damaged"):
        read(path)
