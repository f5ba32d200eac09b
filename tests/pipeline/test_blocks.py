"""The chunk-aware shuffle, the cache, and the bounds on reading ahead."""

import os

import numpy as np
import psutil
import pytest

from support import SMALL_BUFFER, STORAGES, as_bytes, epochs, labels, wait_for, write, write_cohort, write_shards, x_of
from tensorgen import Loader

GZIP = {"compression": "gzip"}


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    ("x", "mask", "chunks", "workers"),
    [
        ({"chunks": (16, 4, 6), **GZIP}, {}, 120, 0),
        ({"chunks": (16, 2, 3), **GZIP}, {}, 480, 3),
        ({"chunks": (16, 2, 3)}, {}, 480, 0),
        ({"chunks": (16, 2, 3), "compression": "szip"}, {}, 480, 2),
        ({"chunks": (16, 4, 6), **GZIP}, {"chunks": (15, 4, 6), **GZIP}, 120 + 128, 2),
    ],
)
def test_each_chunk_is_decoded_about_once_an_epoch(tmp_path, x, mask, chunks, workers, shuffle):
    for shard in range(2):
        numbers = np.arange(960) + 960 * shard
        write(tmp_path / f"{shard}.h5", x=(x_of(numbers), x), mask=(-x_of(numbers), mask), y=numbers)
    with Loader(tmp_path, ["x", "mask"], "y", shuffle=shuffle, shuffle_buffer=100_000, num_workers=workers) as loader:
        for _ in range(3):
            batches = list(loader)
            assert sorted(labels((a, y) for (a, _), y in batches)) == list(range(1920))
            assert all(np.array_equal(a, -b) for (a, b), _ in batches)
            assert chunks <= loader.stats.chunks_decoded <= chunks * (1.15 if mask else 1)


@pytest.mark.parametrize("compression", ["gzip", "szip"])
def test_a_block_larger_than_the_buffer_is_shared_out_and_warned_of(tmp_path, caplog, compression):
    paths = write_shards(tmp_path, (100, 64), (100, 128), chunks=(64, 16, 50), compression=compression)
    with Loader(paths, shuffle_buffer="1MiB", num_workers=2) as loader:
        assert sorted(labels(loader)) == list(range(164))
        assert loader.stats.chunks_decoded == 3 * 7 * 3
    (warning,) = caplog.messages
    assert "A block of 'x' takes 3.12 MiB" in warning


def test_poor_mixing_is_warned_of_once_with_its_cures(tmp_path, caplog):
    paths = write_shards(tmp_path, **STORAGES["blocks"])
    epochs(paths)
    epochs(paths, shuffle_buffer=SMALL_BUFFER, shuffle=False)
    assert not caplog.messages
    epochs(paths, shuffle_buffer=SMALL_BUFFER)
    (warning,) = caplog.messages
    assert all(part in warning for part in ("mixes poorly", "Raise shuffle_buffer", "repack"))


def test_what_fits_in_a_window_is_decoded_once_and_fully_shuffled(tmp_path, shards):
    paths = write_shards(tmp_path / "chunked", **STORAGES["blocks"])
    assert epochs(paths) == epochs(shards)
    with Loader(paths, num_workers=2) as loader:
        assert [len(labels(loader)) and loader.stats.chunks_decoded for _ in range(2)] == [14 * 4, 0]


def test_shards_stored_in_different_ways(tmp_path):
    for number, options in enumerate([*STORAGES.values(), {"chunks": (3, 4, 6)}, {"dtype": ">f4"}]):
        y = np.arange(30) + 30 * number
        write(tmp_path / f"{number}.h5", x=(x_of(y), options), y=y)
    for buffer in SMALL_BUFFER, "1GiB":
        with Loader(tmp_path, shuffle_buffer=buffer, num_workers=1) as loader:
            assert sorted(labels(loader)) == list(range(210))


def test_the_next_window_fills_while_this_one_drains(tmp_path, monkeypatch):
    from tensorgen.batching.source_reader import SourceReader

    paths = write_shards(tmp_path, (768,), (128, 128), chunks=(16, 128, 128), compression="szip")
    decoded, decode = [], SourceReader.decode
    monkeypatch.setattr(SourceReader, "decode", lambda self, task: decoded.append(task) or decode(self, task))
    arguments = {"batch_size": 8, "shuffle_buffer": "32MiB", "transform": lambda s, rng: s, "num_workers": 0}
    counts = [len(decoded) for _ in Loader(paths, **arguments)]
    assert counts[-1] == 48
    assert max(np.diff(counts[32:])) <= 3  # A window has 16 blocks and 32 batches.


def shared_memory(loader):
    return os.fstat(loader._batch_source.runner._engine.arena.descriptor).st_blocks * 512


def test_windows_stay_within_the_buffer(tmp_path):
    paths = write_shards(tmp_path, (1024,), (128, 128), chunks=(16, 128, 128), compression="szip")
    with Loader(paths, batch_size=1, shuffle_buffer="16MiB", num_workers=2) as loader:
        assert len(labels(loader) + labels(loader)) == 2048
        assert shared_memory(loader) < 20 << 20


def test_reading_ahead_is_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorgen.pipeline.prefetch._USUAL_BYTES", 8 << 20)
    monkeypatch.setattr("tensorgen.pipeline.prefetch._MOST_BYTES", 16 << 20)
    arguments = {"transform": lambda sample, rng: (np.ones(1 << 20, "u1"),), "batch_size": 4, "num_workers": 2}
    with Loader(write_shards(tmp_path), **arguments) as loader:
        assert sum(len(x) for (x,) in loader) == 100
        assert shared_memory(loader) < 26 << 20


def test_workers_read_16_batches_ahead_across_the_epochs_end_and_then_sleep(shards, tmp_path):
    log = tmp_path / "made"

    def note(batch, rng):
        with log.open("a") as file:
            file.write(".")
        return batch

    with Loader(shards, batch_size=50, batch_transform=note, num_workers=1) as loader:
        list(loader)
        worker = psutil.Process(loader.worker_pids[0])
        wait_for(lambda: len(log.read_text()) > 8 and worker.status() == psutil.STATUS_SLEEPING)
    assert len(log.read_text()) <= 2 + 16


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("storage", [*STORAGES, "cohort"])
def test_the_cache_saves_reading_within_its_budget_and_changes_nothing(tmp_path, storage, workers):
    paths = write_cohort(tmp_path, 100) if storage == "cohort" else write_shards(tmp_path, **STORAGES[storage])

    def in_place(sample, rng):
        sample[0][:] += rng.random()
        return sample

    arguments = {"seed": 1, "batch_size": 8, "shuffle_buffer": SMALL_BUFFER, "transform": in_place}
    expected = epochs(paths, 3, **arguments)
    for size, share in (104 * 48, 0.52), ("1MiB", 0):
        with Loader(paths, cache_size=size, num_workers=workers, **arguments) as loader:
            read = []
            for epoch in expected:
                assert as_bytes(loader) == epoch
                read.append(loader.stats.bytes_read)
        assert read[1] == read[2] == pytest.approx(read[0] * share, rel=0.1)


def test_an_abandoned_epoch_leaves_no_hole_in_the_cache(tmp_path):
    with Loader(write_shards(tmp_path, (2000,)), batch_size=4, cache_size="1MiB", num_workers=2) as loader:
        for _ in range(5):
            next(iter(loader))
        # A dropped task keeps its rows until its worker answers, and one that is still starting can take epochs.
        runner = loader._batch_source.runner
        wait_for(lambda: runner.drain() or not runner.prefetcher._caches[0].writers)
        assert [len(labels(loader)) for _ in range(3)] == [2000] * 3
        assert loader.stats.bytes_read == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_looking_at_batches_leaves_an_epochs_windows_and_counts_alone(tmp_path, workers):
    paths = write_shards(tmp_path, (800,), chunks=(8, 4, 6), **GZIP)
    with Loader(paths, batch_size=8, shuffle_buffer=20_000, num_workers=workers) as loader:
        assert len(labels(loader.batch(i) for i in range(len(loader)))) == 800
        for _ in loader:
            loader.batch(0)
        assert loader.stats.chunks_decoded == 100


@pytest.mark.parametrize(("shuffle_buffer", "is_slow"), [("1MiB", True), ("8MiB", False)])
def test_samples_of_different_shapes_are_warned_of_if_their_chunks_do_not_fit(
    tmp_path, caplog, shuffle_buffer, is_slow
):
    options = GZIP | {"chunks": (8, 100)}
    paths = [write(tmp_path / f"{width}.h5", x=(np.zeros((800, width)), options)) for width in (200, 300)]
    assert len(Loader(paths, batch_size=1, num_workers=0, shuffle_buffer=shuffle_buffer)) == 1600
    assert ("Reading 'x' will be slow" in caplog.text) == is_slow
