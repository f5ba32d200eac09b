"""Tables and ids that are read a batch at a time, and the memory that they take."""

import tracemalloc

import h5py
import numpy as np
import pytest

from support import command, samples_of, write, write_episodes
from tensorgen import ConfigError, DataError, Field, Patches, Samples, Windows
from tensorgen.api import build_samples
from tensorgen.tables import columns, delimited, known_ids


@pytest.fixture
def tiny_batches(monkeypatch):
    """Every few cells lie in another batch, and most ids share their hash."""
    monkeypatch.setattr(columns, "BATCH_SIZE", 2)
    monkeypatch.setattr(delimited, "_ROWS_A_BATCH", 2)
    monkeypatch.setattr(delimited, "_CHARACTERS_A_PIECE", 3)
    monkeypatch.setattr(known_ids, "_IDS_A_STEP", 3)
    monkeypatch.setattr(build_samples, "_IDS_A_READ", 4)
    hashes = known_ids._hashes
    monkeypatch.setattr(known_ids, "_hashes", lambda encoded: hashes(encoded) & np.uint64(1 << 63))


def column_of(tmp_path, cells, **steps):
    (tmp_path / "t.csv").write_text("y,other\r\n" + "".join(f'"{cell}",1\r\n' for cell in cells), newline="")
    samples = samples_of(write(tmp_path / "a.h5", x=range(len(cells))), "x")
    return samples.values(Field(table=tmp_path / "t.csv", column="y", on="row", **steps))


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "2", "3", "NA", "4.5"], [1, 2, 3, 0, 4.5]),
        (["", "?", "true", "False", "TRUE"], [False, False, True, False, True]),
        (["true", "false", "2", "3"], [1, 0, 2, 3]),
        (["1.250", "2.500", "3", "4", "0,5"], [1250, 2500, 3, 4, 0.5]),
        (["9007199254740993", "1", "2", "-3"], [9007199254740993, 1, 2, -3]),
    ],
)
def test_a_columns_type_follows_from_all_its_batches(tmp_path, tiny_batches, cells, expected):
    np.testing.assert_array_equal(column_of(tmp_path, cells, missing=0), np.array(expected), strict=True)


def test_a_column_is_text_if_half_of_it_is(tmp_path, tiny_batches):
    cells = ["1", "2", "a", "longer", "3", "é"]
    assert column_of(tmp_path, cells).tolist() == cells


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["1", "2\r\n", "3\n\r", "4", "5", "x", "y"], "line 10, column 'y': 'x' is not a number"),
        (["1", "2", "9007199254740993", "3", "4.5"], "line 4.*9007199254740993 is too large"),
        (["1", "2", "3", "4.5", "9007199254740993", "4.5"], "line 6.*too large"),
        (["1", "2", "3", str(2**63)], "line 5.*too large"),
        (["1", "2\n", "3", "4" * 200_000], "line 6: field larger"),
    ],
)
def test_an_error_in_a_later_batch_names_its_line(tmp_path, tiny_batches, cells, words):
    with pytest.raises(ConfigError, match=words):
        column_of(tmp_path, cells)


def test_ids_are_matched_across_batches(tmp_path, tiny_batches):
    names = ["007", "07", "0012", "é", "5", "d/e", "a longer id"]
    samples = samples_of(write(tmp_path / "a.h5", x=range(7), name=np.char.encode(names)), "x", id="name")
    assert samples.ids == names
    assert samples.select(ids=["a longer id", "12.0", "é", "c/d/e.h5", "05", "07"]).ids == [
        names[number] for number in (6, 2, 3, 5, 4, 1)
    ]
    for ids, unknown in (["7", "é"], "7"), (["05", "é", "007", "5"], "05"), (["é", "a longer id!"], "a longer id!"):
        with pytest.raises(ConfigError, match=f"1 ids that no sample has, such as '{unknown}'"):
            samples.select(ids=ids)
    (tmp_path / "ids.csv").write_text("Cohort\n\nwho\n98\n99\n97\n5\n# none\n007\n")
    with pytest.raises(ConfigError, match="3 ids that no sample has, such as '98'"):
        samples.select(ids=tmp_path / "ids.csv")


def test_shared_ids_are_found_across_batches(tmp_path, tiny_batches):
    path = write(tmp_path / "a.h5", x=range(9), exam=[5, 6, 7, 8, 9, 6, 10, 5, 6])
    with pytest.raises(DataError, match=r"'a:5'.*its id, '6', is also that of 'a:1'"):
        samples_of(path, "x", id="exam")
    assert samples_of(path, "x", id="exam", on_error="skip").ids == ["7", "8", "9", "10"]
    samples = samples_of(path, "x")
    assert samples.values(Field(table={6: 1, 5: 2}, by="exam", missing=0)).tolist() == [2, 1, 0, 0, 0, 1, 0, 2, 1]
    assert samples.split([[6, 5], 1.0], by="exam")[0].ids == ["a:1", "a:5", "a:8", "a:0", "a:7"]


@pytest.mark.parametrize(
    ("field", "layout", "unknown"),
    [
        ("x", "rows", ["a:7", "a:01", "a:-1", "a:", "b:1", "a:1,1", "a:" + "9" * 30]),
        (Field("step", offsets=[-1, 1]), Windows(1, 2, within="data"), ["demo_0:0", "demo_0:2", "demo_1:3"]),
        ("x", Patches((3, 2)), ["a:1,0", "a:6,0", "a:0,4", "a:0", "a:0,0,0"]),
    ],
)
def test_an_id_of_a_position_finds_just_its_sample(tmp_path, field, layout, unknown):
    path = write_episodes(tmp_path / "a.h5")
    with h5py.File(path, "a") as file:
        file["x"] = np.zeros((7, 5))
    samples = samples_of(path, field, layout=layout)
    assert samples.select(ids=samples.ids[::-1]).ids == samples.ids[::-1]
    with pytest.raises(ConfigError, match=f"names {len(unknown)} ids that no sample has"):
        samples.select(ids=[*unknown, samples.ids[0]])


def test_a_few_ids_of_a_billion_rows_take_little_memory(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**9,), "u1")
    samples, ids = samples_of(tmp_path / "a.h5", "x"), ["a:999999999", "a:5", "a:123456789"]
    chosen, peak = peak_bytes(lambda: samples.select(ids=ids).ids)
    assert chosen == ids
    assert peak < 1e6


def test_repacked_ids_are_found(tmp_path, tiny_batches, capfd):
    paths = [write(tmp_path / f"{name}.h5", x=np.eye(4), y=range(4)) for name in ("é", "longer")]
    command(capfd, "repack", *paths, "--inputs", "x", "--outputs", "y", "--output", tmp_path / "out", "--workers", 0)
    chosen = samples_of(tmp_path / "out", "x", "y").select(ids=["longer:3", "é:1"])
    assert (chosen.ids, chosen.values("y").tolist()) == (["longer:3", "é:1"], [3, 1])


@pytest.mark.parametrize("opening", ["joined", "stored ids", "listed"])
def test_a_long_table_takes_few_bytes_a_line(tmp_path, monkeypatch, opening):
    monkeypatch.setattr(columns, "BATCH_SIZE", 256)
    monkeypatch.setattr(delimited, "_ROWS_A_BATCH", 256)
    monkeypatch.setattr(delimited, "_CHARACTERS_A_PIECE", 4096)
    count = 20_000
    rows = np.random.default_rng(0).permutation(count).tolist()
    path, table = write(tmp_path / "a.h5", x=range(count), exam=np.arange(count) + 10**6), tmp_path / "t.csv"
    lines = [f"{row + 10**6 if opening == 'stored ids' else f'a:{row}'},{row},{row / 4}\n" for row in rows]

    def opened():
        if opening == "listed":
            return Samples.from_table(table, "x", Field(column="y"), file=path, num_workers=0)
        label = Field(table=table, column="y", missing=0)
        return samples_of(path, "x", label, id="exam" if opening == "stored ids" else None)

    table.write_text("".join(["id,row,y\n", *lines[:3]]))
    opened()  # For what it imports.
    table.write_text("".join(["id,row,y\n", *lines]))
    samples, peak = peak_bytes(opened)
    assert peak < 250 * count  # A Python string for each cell would take more.
    assert [(x, y * 4) for x, y in (samples[0], samples[-1])] == [(x, x) for x in samples.values("x")[[0, -1]]]
