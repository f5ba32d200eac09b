import os

import h5py
import numpy as np
import pytest

from support import STORAGES, labels, run_script, write_cohort, write_shards
from tensorgen import Loader
from tensorgen.storage import readahead
from tensorgen.storage.base import ByteRanges


def test_extents_are_sorted_and_merged_within_a_file():
    files, offsets = np.array([[1, 0, 0, 0], [0, 900_000, 100, 0]])
    assert readahead.merge(ByteRanges(files, offsets, np.full(4, 50))) == [
        (0, 0, 150),
        (0, 900_000, 900_050),
        (1, 0, 50),
    ]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no advice")
@pytest.mark.parametrize("storage", ["contiguous", "row chunks", "blocks"])
def test_all_reads_are_announced_while_storage_is_slow_and_none_once_it_is_quick(tmp_path, monkeypatch, storage):
    (path,) = write_shards(tmp_path, (4000,), **STORAGES[storage])
    with h5py.File(path) as file:
        chunks = []
        if file["x"].chunks:
            file["x"].id.chunk_iter(chunks.append)
        wanted = [chunk.byte_offset for chunk in chunks] or [
            file["x"].id.get_offset() + 96 * row for row in range(4000)
        ]
    advised, waits = np.zeros(path.stat().st_size, bool), iter(range(10**9))
    monkeypatch.setattr(os, "posix_fadvise", lambda _, at, size, advice: advised[at : at + size].fill(True))
    monkeypatch.setattr(readahead, "_GRAIN", 1)
    monkeypatch.setattr(readahead, "_waits", lambda: next(waits))
    loader = Loader(path, num_workers=0, shuffle_buffer=50_000)
    labels(loader)
    assert advised[wanted].all()
    monkeypatch.setattr(readahead, "_waits", lambda: 0)
    labels(loader)
    advised[:] = False
    assert len(labels(loader)) == 4000
    assert not advised.any()


def test_more_files_than_may_be_open(tmp_path):
    write_cohort(tmp_path / "cohort", 300, compression="gzip")
    write_cohort(tmp_path / "szip", 300, compression="szip")
    write_shards(tmp_path / "shards", [1] * 300)
    out, _ = run_script(
        tmp_path,
        """
        import resource, tensorgen, support
        resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
        for folder in "cohort", "szip", "shards":
            for workers in 0, 2:
                with tensorgen.Loader(folder, batch_size=128, num_workers=workers) as loader:
                    print(sorted(support.labels(loader)) == list(range(300)))
        """,
    )
    assert out.split() == ["True"] * 6
