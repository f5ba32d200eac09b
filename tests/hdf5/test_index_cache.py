import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import STORAGES, labels, run_script, wait_for, write, write_shards, x_of
from tensorgen import Loader
from tensorgen.hdf5 import cache_files, scan


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that are scanned in this process."""
    names, scan_file = [], scan._scan_file
    monkeypatch.setattr(
        scan, "_scan_file", lambda file, *rest: names.append(file.filename[-5:]) or scan_file(file, *rest)
    )
    return names


def read(paths):
    newest = max(path.stat().st_ctime for path in paths)
    wait_for(lambda: time.time() > newest + 0.02)
    return labels(Loader(paths, "x", "y", shuffle=False, num_workers=0))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_second_start_scans_nothing(tmp_path, scanned, storage):
    paths = write_shards(tmp_path, **STORAGES[storage])
    assert read(paths) == read(paths) == list(range(100))
    assert scanned == ["s0.h5", "s1.h5", "s2.h5"]


def test_only_new_and_changed_files_are_scanned_and_others_are_remembered(shards, scanned):
    read(shards[:2])
    write(shards[0], pad=np.ones(999), x=x_of([7, 8]), y=np.array([7, 8]))
    assert read([shards[2], shards[0]]) == [*range(73, 100), 7, 8]
    assert read(shards) == [7, 8, *range(40, 100)]
    assert scanned == ["s0.h5", "s1.h5", "s2.h5", "s0.h5"]


def test_the_order_of_the_fields_does_not_matter(shards, scanned):
    read(shards)
    assert labels(batch[::-1] for batch in Loader(shards, "y", "x", shuffle=False, num_workers=0)) == list(range(100))
    assert len(scanned) == 3


def test_a_file_written_within_the_clocks_tick_is_not_cached(shards, scanned, monkeypatch):
    monkeypatch.setattr(cache_files, "_FINE_TICK", 3600 * 10**9)
    assert read(shards) == read(shards)
    assert len(scanned) == 6


def test_a_damaged_cache_is_rebuilt(shards, cache_folder, scanned):
    read(shards)
    (file,) = cache_folder.iterdir()
    sound = file.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in range(0, len(sound), 41)]
    for damaged in b"", sound[:100], sound[:-1], *flipped:
        file.write_bytes(damaged)
        assert read(shards) == list(range(100))
        assert file.read_bytes() == sound


def test_a_cache_that_cannot_be_written_does_no_harm(shards, monkeypatch):
    monkeypatch.setenv("TENSORGEN_CACHE", str(shards[0] / "below a file"))
    assert read(shards) == read(shards) == list(range(100))


def test_the_cache_is_bounded(tmp_path, cache_folder, monkeypatch):
    monkeypatch.setattr(cache_files, "_MOST_BYTES", 1)
    (cache_folder / "mine.index").write_text("not the cache's")
    for name in "ab":
        read(write_shards(tmp_path / name))
    assert len(list(cache_folder.iterdir())) == 2
    assert (cache_folder / "mine.index").exists()


def test_two_programs_can_share_the_cache(tmp_path, shards):
    source = f"""
        import os, time, tensorgen, support
        for turn in range(60):
            os.utime({str(shards[0].parent)!r} + "/../" + os.path.basename(os.getcwd()) + ".h5")
            time.sleep(0.015)  # So that it is old enough to be cached.
            loader = tensorgen.Loader([*{list(map(str, shards))}, os.getcwd() + ".h5"], shuffle=False, num_workers=0)
            assert support.labels(loader) == [*range(100), 5]
        print("done")
    """
    for name in "ab":
        (tmp_path / name).mkdir()
        write(tmp_path / f"{name}.h5", x=x_of([5]), y=np.array([5]))
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda name: run_script(tmp_path / name, source), "ab")) == [("done\n", "")] * 2
