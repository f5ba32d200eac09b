"""The files that the pinned cases read. Their values follow from arithmetic, so no library's version shapes them."""

from pathlib import Path

import h5py
import numpy as np

SHARD_ROWS = 40, 33, 27
EPISODE_ROWS = 9, 4, 14, 11, 7, 12
KINDS = "sinus", "af", "other"

#: How `x` is stored in each folder of shards.
STORAGES = {
    "contiguous": {},
    "big_endian": {"dtype": ">f4"},
    "plain_chunks": {"chunks": (8, 4, 6)},
    "plain_tiles": {"chunks": (8, 2, 4)},
    "gzip_rows": {"chunks": (1, 4, 6), "compression": "gzip"},
    "gzip_blocks": {"chunks": (8, 2, 4), "compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf_rows": {"chunks": (1, 4, 6), "compression": "lzf"},
    "lzf_blocks": {"chunks": (8, 2, 4), "compression": "lzf"},
}


def values(first, *shape):
    """Uneven float32 values, which differ from one `first` to the next."""
    steps = np.arange(np.prod(shape, dtype=int)) + first * 24
    return ((steps * 7919 % 1009 - 300) / 8).astype("f4").reshape(shape)


def write_all(folder):
    folder = Path(folder)
    for name, options in STORAGES.items():
        _write_shards(folder / name, options)
    _write_faulty_shards(folder / "faulty")
    _write_cohort(folder / "cohort")
    _write_episodes(folder / "episodes.h5", {})
    _write_episodes(folder / "gzip_episodes.h5", {"chunks": (4, 2, 6), "compression": "gzip"})
    _write_volumes(folder / "volumes", {})
    _write_volumes(folder / "gzip_volumes", {"chunks": (4, 4, 4), "compression": "gzip"})
    _write_sequences(folder / "sequences.h5")
    with _create(folder / "long.h5") as file:  # Past the size up to which a permutation is one sorted table.
        file["x"], file["y"] = values(0, 20_000, 1), np.arange(20_000)
    lines = [f"{1000 + n},{KINDS[n % 3]},{50 + n * 7 % 30}" for n in reversed(range(12)) if n != 5]
    (folder / "labels.csv").write_text("\n".join(["id,rhythm,age", *lines]) + "\n")


def _create(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return h5py.File(path, "w")


def _write_shards(folder, options):
    first = 0
    for shard, rows in enumerate(SHARD_ROWS):
        numbers = np.arange(first, first + rows)
        with _create(folder / f"s{shard}.h5") as file:
            file.create_dataset("x", data=values(first, rows, 4, 6), **options).attrs["unit"] = "mV"
            file["y"] = numbers
            file["kind"] = numbers**2 % 7 % 3
            file["patient"] = numbers // 6
            file["across"] = values(first, 5, rows)
            file.attrs["site"] = shard
        first += rows


def _write_faulty_shards(folder):
    """The first shard has a damaged chunk, the second a NaN and an infinity, and three more files are of no use."""
    _write_shards(folder, {"chunks": (2, 4, 6), "fletcher32": True})
    with h5py.File(folder / "s1.h5", "r+") as file:
        file["x"][3, 0, 0], file["x"][20, 1, 1] = np.nan, np.inf
    with h5py.File(folder / "s0.h5", "r") as file:
        offset = file["x"].id.get_chunk_info_by_coord((10, 0, 0)).byte_offset
    with open(folder / "s0.h5", "r+b") as raw:
        raw.seek(offset)
        raw.write(b"\x01\x02\x03\x04")
    with _create(folder / "s3.h5") as file:
        file["x"] = values(100, 5, 4, 6)
    with _create(folder / "s4.h5") as file:
        file["x"], file["y"] = values(105, 5, 4, 5), np.arange(105, 110)
    (folder / "s5.h5").write_text("not HDF5")


def _write_cohort(folder):
    for n in range(12):
        with _create(folder / f"{1000 + n}.h5") as file:
            file.create_dataset("ecg", data=values(n, 10, 3), compression="gzip")
            file["beats"] = values(n, 3 + n % 4, 2)
            file["y"] = n
            file.attrs["sex"] = "FM"[n % 2]


def _write_episodes(path, options):
    first = 0
    with _create(path) as file:
        for number, rows in enumerate(EPISODE_ROWS):
            group = file.create_group(f"data/demo_{number}")
            group.create_dataset("x", data=values(first, rows, 4, 6), **options)
            group["step"], group["success"] = np.arange(first, first + rows), number % 2
            first += rows


def _write_volumes(folder, options):
    for n, shape in enumerate([(8, 10, 9), (6, 8, 8), (9, 8, 12)]):
        with _create(folder / f"scan{n}.h5") as file:
            file.create_dataset("raw", data=values(n, *shape), **options)
            file.create_dataset("mask", data=(values(n, *shape) > 20).astype("u1"), **options)


def _write_sequences(path):
    records = np.zeros(30, [("pt", "f4"), ("eta", "f8"), ("charge", "i1")])
    records["pt"], records["eta"], records["charge"] = values(0, 30), values(1, 30), np.arange(30) % 3 - 1
    with _create(path) as file:
        tokens = file.create_dataset("tokens", (30,), h5py.vlen_dtype("i4"))
        for row in range(30):
            tokens[row] = np.arange(row, row + 1 + row * 5 % 9)
        file["name"] = np.array([f"événement {row}" for row in range(30)], h5py.string_dtype())
        file["jets"], file["y"] = records, np.arange(30)
