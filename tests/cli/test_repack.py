import errno
import os
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest

from support import (
    STORAGES,
    assert_same,
    by_id,
    command,
    damage_chunk,
    datasets_of,
    labels,
    loader_of,
    pasted,
    recipe,
    report,
    samples_of,
    wait_for,
    write,
    write_cohort,
    write_episodes,
    write_shards,
    x_of,
)
from tensorgen import ConfigError, DataError, Field, Groups, Windows
from tensorgen.tools import repack, shard_writer
from tensorgen.tools.shard_writer import chunks_for

HERE = "--workers", "0"


@pytest.mark.parametrize("compression", ["auto", "none", "gzip", "lzf"])
def test_shards_hold_the_same_samples_under_the_same_names_and_ids_shuffled(tmp_path, capfd, compression):
    sources = write_shards(tmp_path / "in", shape=(40, 60), chunks=(8, 20, 40), compression="gzip")
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in sources]
    out = tmp_path / "out"
    found = report(
        capfd, "repack", tmp_path / "in", "--output", out, "--compression", compression, "--shard-size", "400KB"
    )
    assert sorted(os.listdir(out)) == [f"shard-0000{n}-of-00003.h5" for n in range(3)]
    assert_same(by_id(loader_of(out, shuffle=True)), by_id(loader_of(sources)))
    order = labels(pasted(found["call"]))
    assert abs(np.corrcoef(order, range(100))[0, 1]) < 0.3
    with h5py.File(found["shards"][0], "r") as file:
        assert np.array_equal(file["x"], x_of(order[:34], (40, 60)))
        assert file["x"].compression == {"auto": "gzip", "none": None}.get(compression, compression)
        assert file["x"].chunks in (None, (1, 40, 60))
    assert not datasets_of(loader_of(out))[0].index.formats[0].needs_h5py
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in sources] == before


def test_the_order_follows_the_seed_alone(shards_in, tmp_path, capfd):
    for name, more in ("a", HERE), ("b", ("--workers", "2")), ("c", (*HERE, "--seed", "1")):
        command(capfd, "repack", shards_in, "--output", tmp_path / name, *more)
    a, b, c = (labels(loader_of(tmp_path / name)) for name in "abc")
    assert a == b != c


@pytest.fixture
def shards_in(tmp_path):
    write_shards(tmp_path / "in", **STORAGES["row chunks"])
    return tmp_path / "in"


def test_every_dataset_of_a_cohort_is_kept_and_what_is_not_is_told(tmp_path, capfd):
    for number in range(5):
        records = np.array([(number, 0.5)], [("n", "i2"), ("e", "f4")])
        path = write(
            tmp_path / "in" / f"é{number}.h5", ecg__lead=np.full(7, number), sex="FM"[number % 2], records=records
        )
        with h5py.File(path, "a") as file:
            file.attrs["site"] = 1
    found = report(capfd, "repack", tmp_path / "in", "--output", tmp_path / "out", "--compression", "gzip", *HERE)
    names = ["ecg/lead", "sex", "records"]
    assert_same(by_id(loader_of(tmp_path / "out", names)), by_id(loader_of(tmp_path / "in", names, layout="files")))
    assert found["not_copied"] == ["the attribute site"]
    again = report(capfd, "repack", tmp_path / "out", "--output", tmp_path / "again", *HERE)
    assert (list(again["datasets"]), again["not_copied"]) == (list(found["datasets"]), [])
    assert sorted(samples_of(tmp_path / "again", "sex").ids) == [f"é{number}" for number in range(5)]


def test_kept_ids_join_tables_and_need_shards_of_one_run_that_have_not_changed(tmp_path, capfd):
    write_cohort(tmp_path / "in", 4)
    for name in "ab":
        command(capfd, "repack", tmp_path / "in", "--output", tmp_path / name, *HERE)
    samples = samples_of(tmp_path / "a")
    assert np.array_equal(samples.values(Field(table={1000 + n: n for n in range(4)})), samples.values("y"))
    assert samples.select(ids=[1002]).values("y").tolist() == [2]
    assert len(set(samples_of([tmp_path / "a", tmp_path / "b"]).ids)) == 8
    os.utime(next((tmp_path / "a").iterdir()), (0, 0))
    with pytest.raises(DataError, match="has changed"):
        samples[0]


def test_format_1_is_plain_hdf5_with_a_dataset_of_ids(tmp_path):
    path = write(
        tmp_path / "a.h5",
        image=np.ones((2, 3, 3)),
        mask=np.ones((2, 3, 3)),
        tensorgen_ids=np.array([b"p7", "é".encode()]),
    )
    with h5py.File(path, "a") as file:
        file["tensorgen_ids"].attrs["repack"] = "1:0123456789abcdef"
    assert samples_of(path, "image", "mask").ids == ["p7", "é"]


def test_a_recipe_is_written_as_its_fields_make_it(tmp_path, capfd):
    path = write_episodes(tmp_path / "in.h5")
    described = '{"now": "x", "next": Field("x", offsets=2), "task": Field(attribute="task")}, '
    described += '[Field("success", classes=2), "x"]'
    layout = Windows(2, within="data")
    body = (
        f"return Loader({str(path)!r}, {described}, layout={layout!r}, transform=lambda s, rng: 1 / 0, num_workers=0)"
    )
    found = report(capfd, "repack", recipe(tmp_path, body), "--output", tmp_path / "out", *HERE)
    assert list(found["datasets"]) == ["x", "next", "task", "success"]
    assert_same(by_id(pasted(found["call"])), by_id(loader_of(path, *eval(described), layout=layout)))


def test_samples_that_differ_in_shape_become_groups(tmp_path, capfd):
    path = write_episodes(tmp_path / "in.h5")
    found = report(
        capfd, "repack", path, "--output", tmp_path / "out", "--shard-size", "1000", "--compression", "gzip", *HERE
    )
    fields = ["x", "step", "success"]
    original = by_id(loader_of(path, fields, layout=Groups("data"), batch_size=1))
    assert_same(by_id(loader_of(tmp_path / "out", fields, layout=Groups("samples"), batch_size=1)), original)
    assert sorted(by_id(pasted(found["call"]))) == list(original)


def test_chunks_are_a_row_or_enough_rows_and_never_huge():
    shapes = (99, 1 << 13), (9999, 8), (5, 2), (9, 512, 512, 512)
    assert [chunks_for(shape, 4, by_row=True) for shape in shapes] == [
        (1, 1 << 13),
        (512, 8),
        (5, 2),
        (1, 64, 512, 512),
    ]


def test_nothing_is_overwritten(shards_in, tmp_path, capfd, monkeypatch):
    for output in shards_in, shards_in / "s0.h5":
        assert str(output) in command(capfd, "repack", shards_in, "--output", output, status=2)[1]
    rival, write_shard = tmp_path / "out" / "shard-00000-of-00001.h5", repack.write_shard
    monkeypatch.setattr(repack, "write_shard", lambda *given: (write_shard(*given), rival.write_text("theirs")))
    command(capfd, "repack", shards_in, "--output", rival.parent, *HERE, status=2)
    assert [path.read_text() for path in rival.parent.iterdir()] == ["theirs"]


def test_a_faulty_sample_stops_it_or_is_left_out_and_never_replaced(shards_in, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(repack, "_MAX_BATCH_SIZE", 1)
    damage_chunk(shards_in / "s0.h5", "x", (5, 0, 0))
    assert "'s0:5'" in command(capfd, "repack", shards_in, "--output", tmp_path / "out", *HERE, status=1)[1]
    assert not (tmp_path / "out").exists()
    found = report(capfd, "repack", shards_in, "--output", tmp_path / "out", "--on-error", "skip", *HERE)
    assert [fault["sample"] for fault in found["left_out"]] == ["s0:5"]
    assert sorted(labels(loader_of(tmp_path / "out"))) == [n for n in range(100) if n != 5]


def test_a_full_disk_or_a_wrong_write_leaves_nothing(shards_in, tmp_path, capfd, monkeypatch):
    arguments, writes = ("repack", shards_in, "--output", tmp_path / "out", "--shard-size", "4KB", *HERE), []

    def fsync(descriptor):
        writes.append(descriptor)
        if len(writes) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left on device. No shard was kept" in command(capfd, *arguments, status=1)[1]
    chunk_bytes = shard_writer._chunk_bytes
    monkeypatch.setattr(shard_writer, "_chunk_bytes", lambda *given: chunk_bytes(*given)[::-1])
    assert "does not read back the same" in command(capfd, *arguments, status=1)[1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupt_leaves_no_shard(shards_in, tmp_path, capfd, sent):
    body = f"""
        seen = []
        y = Field("y", validate=lambda y: seen.append(y) or time.sleep(60 * (len(seen) > 5000)))
        return Samples({str(write(tmp_path / "a.h5", y=range(9000)))!r}, y, num_workers=0)
    """
    out = tmp_path / "out"
    arguments = ["-m", "tensorgen", "repack", recipe(tmp_path, body), "--output", out, "--shard-size", "8KB", *HERE]
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: list(out.glob(".*/2.partial")))
        process.send_signal(sent)
        assert process.communicate()[1] == ""
    assert (process.returncode, out.exists()) == ((-sent, True) if sent == signal.SIGKILL else (128 + sent, False))
    with pytest.raises(ConfigError):
        samples_of(out)
    assert report(capfd, "repack", shards_in, "--output", out, *HERE)["samples"] == 100


def test_shards_do_not_go_unnoticed_where_their_source_is_searched(shards_in, tmp_path, capfd):
    (tmp_path / "link").symlink_to(shards_in)
    for source, output in (shards_in, "in/a/b"), (tmp_path / "i*", "in/a"), (shards_in, "link/a"):
        assert "each sample twice" in command(capfd, "repack", source, "--output", tmp_path / output, status=2)[1]
    assert not (shards_in / "a").exists()
    for output, warned in ("in/.hidden", False), ("in2", False), ("in/a", True):
        notes = report(capfd, "repack", shards_in / "*.h5", "--output", tmp_path / output, *HERE)["notes"]
        assert ["each sample twice" in note for note in notes] == [True] * warned
