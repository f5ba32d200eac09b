import logging
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from support import SMALL_BUFFER, STORAGES, as_bytes, epochs, labels, noisy, wait_for, write_cohort, write_shards, x_of
from tensorgen import DataError, Loader
from tensorgen_workers.resources import usable_cores


def mix(batch, rng):
    x, y = batch
    return x + x[rng.permutation(len(x))] * random.random(), y


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_is_each_sample_once_in_a_new_order(tmp_path, storage, workers):
    paths = write_shards(tmp_path, **STORAGES[storage])
    with Loader(paths, batch_size=7, num_workers=workers, shuffle_buffer=SMALL_BUFFER) as loader:
        first, second = labels(loader), labels(loader)
        assert len(loader) == 15
    assert sorted(first) == sorted(second) == list(range(100))
    assert sorted(first) != first != second


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["contiguous", "blocks", "cohort"])
def test_0_1_and_8_workers_give_the_same_bytes(tmp_path, storage):
    paths = write_cohort(tmp_path, 30) if storage == "cohort" else write_shards(tmp_path, **STORAGES[storage])
    arguments = {"shuffle_buffer": SMALL_BUFFER, "transform": noisy, "batch_transform": mix}
    expected = epochs(paths, **arguments)
    assert expected[0] != expected[1]
    for workers in 1, 8:
        assert epochs(paths, num_workers=workers, **arguments) == expected


@pytest.mark.parametrize("workers", [0, 5, "auto"])
def test_the_count_that_is_logged_is_the_count_that_runs(shards, caplog, workers):
    count = min(usable_cores(), 32) if workers == "auto" else workers
    with caplog.at_level(logging.INFO, "tensorgen"), Loader(shards[0], num_workers=workers) as loader:
        labels(loader)
        assert len(loader.worker_pids) == count
        assert sorted(loader.worker_pids) == sorted(
            child.pid for child in psutil.Process().children() if "tensorgen_workers" in child.cmdline()
        )
    assert f"Reading with {count} worker" in caplog.text


@pytest.mark.parametrize("storage", ["contiguous", "blocks"])
@pytest.mark.parametrize("workers", [0, 2])
def test_moving_about(tmp_path, storage, workers):
    paths = write_shards(tmp_path, **STORAGES[storage])
    expected = epochs(paths, 5, shuffle_buffer=SMALL_BUFFER)
    with Loader(paths, seed=1, batch_size=8, num_workers=workers, shuffle_buffer=SMALL_BUFFER) as loader:
        pids, unused = loader.worker_pids, iter(loader)
        assert as_bytes([next(iter(loader))]) == expected[0][:1]
        for index, batch in enumerate(loader):
            peeked = loader.batch(12 - index, epoch=4), loader.batch(index, epoch=1)
            assert as_bytes([batch, *peeked]) == [expected[1][index], expected[4][12 - index], expected[1][index]]
        assert as_bytes(loader.batch(i, 3) for i in range(13)) == expected[3]
        assert as_bytes(unused) == expected[2]
        loader.set_epoch(0)
        assert [as_bytes(epoch) for epoch in zip(*zip(loader, loader, strict=True), strict=True)] == expected[:2]
        assert as_bytes([loader.batch(-1)]) == expected[0][-1:]
        assert loader.worker_pids == pids


def test_threads_can_share_a_loader(shards):
    with Loader(shards, seed=1, batch_size=8, num_workers=2) as loader, ThreadPoolExecutor(4) as threads:
        assert as_bytes(threads.map(loader.batch, range(13))) == epochs(shards, 1)[0]


def test_unshuffled_with_ids_and_drop_last(shards):
    ids, batches = zip(
        *Loader(shards, batch_size=30, shuffle=False, drop_last=True, num_workers=0).with_ids(), strict=True
    )
    assert labels(batches) == list(range(90))
    assert ids[1][9:11] == ["s0:39", "s1:0"]


def test_with_no_seed_numpys_global_state_decides(shards):
    orders = []
    for seed in 0, 0, 1:
        np.random.seed(seed)
        orders.append(labels(Loader(shards, num_workers=0)))
    assert orders[0] == orders[1] != orders[2]


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_ordinary_arrays_that_outlive_everything(shards, workers):
    with Loader(shards, batch_size=4, num_workers=workers, cache_size="1MiB") as loader:
        for x, _ in loader:
            x[:] = -1
        rows = [(x[1:2], y[1:2]) for x, y in loader]
        held = [batch for _ in range(20) for batch in loader]
    assert len(labels(rows)) == 25
    assert sorted(labels(held)) == sorted(list(range(100)) * 20)
    assert all(type(x) is np.ndarray and x.flags.writeable and x.flags.c_contiguous for x, _ in held)


def test_holding_many_large_batches(tmp_path):
    paths = write_shards(tmp_path, (16,), (512, 1024))
    with Loader(paths, batch_size=8, num_workers=1) as loader:
        held = [batch for _ in range(12) for batch in loader]
    assert len(labels(held)) == 12 * 16


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_thousands_of_tiny_epochs(tmp_path, workers):
    with Loader(write_shards(tmp_path, (3,)), batch_size=2, num_workers=workers) as loader:
        assert sum(len(y) for _ in range(4000) for _, y in loader) == 12000
        assert loader.stats.epoch == 3999
        assert wait_for(lambda: list(loader) and loader.stats.work_seconds.get("read"))


@pytest.mark.parametrize("workers", [0, 2])
def test_each_finished_epoch_has_statistics_and_one_line_in_the_log(tmp_path, caplog, workers):
    with Loader(write_shards(tmp_path, chunks=(1, 4, 6), fletcher32=True), batch_size=8, num_workers=workers) as loader:
        assert loader.stats.epoch is None
        caplog.set_level(logging.INFO, "tensorgen")
        list(loader)
        next(iter(loader))
        assert loader.stats.epoch == 0
        list(loader)
    stats = loader.stats
    assert (stats.epoch, stats.samples, stats.batches, stats.chunks_decoded) == (2, 100, 13, 100)
    assert (stats.skipped, stats.repeated, stats.restarts, stats.errors) == (0, 0, 0, [])
    assert stats.bytes_read == 100 * (96 + 4 + 8)
    assert 0 < stats.wait_seconds <= stats.seconds
    assert [line[:34] for line in caplog.messages] == [f"Epoch {n}: 100 samples in 13 batches" for n in (0, 2)]


def test_a_samples_randomness_depends_on_seed_epoch_and_sample_alone(shards):
    def draws(epoch=0, **arguments):
        def draw(sample, rng):
            return np.array([rng.random(), np.random.random(), random.random()]), sample[1]

        loader = Loader(shards, transform=draw, num_workers=0, **{"seed": 0} | arguments)
        loader.set_epoch(epoch)
        x, y = map(np.concatenate, zip(*loader, strict=True))
        return x[np.argsort(y)]

    assert np.array_equal(draws(), draws(batch_size=7, shuffle=False))
    assert len(np.unique([draws(), draws(epoch=1), draws(seed=1)])) == 900


def test_the_global_generators_are_put_back(shards):
    loader = Loader(shards, transform=noisy, batch_transform=mix, num_workers=0)
    before = np.random.get_state()[1].tolist(), random.getstate()
    list(loader)
    assert (np.random.get_state()[1].tolist(), random.getstate()) == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_may_change_structure_shapes_and_types(shards, workers):
    scratch = np.zeros((300, 300), ">f8")

    def enlarge(sample, rng):
        scratch[:] = sample[1]
        return {"big": scratch, "pair": [sample[0].T, 3]}, [0.0, float(sample[1])], "text"

    with Loader(shards, transform=enlarge, batch_size=10, shuffle=False, num_workers=workers) as loader:
        for first, (x, y, w) in zip(range(0, 100, 10), loader, strict=True):
            numbers = np.arange(first, first + 10)
            assert x["big"].dtype.isnative
            assert x["big"].flags.writeable
            assert (x["big"] == numbers[:, None, None]).all()
            np.testing.assert_equal(x["pair"], (x_of(numbers).transpose(0, 2, 1), [3] * 10))
            np.testing.assert_equal((y, w), (np.stack([numbers * 0, numbers], 1), ["text"] * 10))


def test_a_batch_transform_may_change_the_size_of_each_batch(shards):
    def tile(batch, rng):
        return tuple(np.repeat(part, 1 + int(batch[1][0]) * 9, axis=0) for part in batch)

    with Loader(shards, batch_transform=tile, batch_size=10, shuffle=False, num_workers=1) as loader:
        assert [len(labels([batch])) for batch in loader] == [10 + 900 * i for i in range(10)]


@pytest.mark.parametrize("argument", ["transform", "batch_transform"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, rng: None, "must return a tuple .* not NoneType"),
        (lambda s, rng: s[0], "must return a tuple .* not ndarray"),
        (lambda s, rng: (s[0], None), "must return arrays and numbers"),
        (lambda s, rng: {}["leads"], r"raised KeyError: 'leads'\nTraceback.*\n.*test_epochs.py"),
    ],
)
def test_a_faulty_function_is_named(shards, argument, function, message):
    with pytest.raises(DataError, match=f"sample 's0:0', .*s0.h5: .*{argument} {message}"):
        list(Loader(shards, shuffle=False, num_workers=0, **{argument: function}))
