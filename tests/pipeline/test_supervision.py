"""Workers that die or stall are replaced, and the stream is what it would have been."""

import ctypes
import os
import signal
import threading
import time

import pytest

from support import (
    SMALL_BUFFER,
    STORAGES,
    as_bytes,
    epochs,
    first_time,
    labels,
    noisy,
    run_script,
    write_cohort,
    write_shards,
)
from tensorgen import DataError, Loader, WorkerError, WorkerTimeout
from tensorgen_workers import pool


@pytest.mark.parametrize(
    ("sign", "victims", "cause"),
    [
        (signal.SIGKILL, 1, "SIGKILL (likely out of memory"),
        (signal.SIGKILL, 3, "SIGKILL"),
        (signal.SIGSEGV, 1, "SIGSEGV"),
        (signal.SIGSTOP, 1, "no progress for 1 s: a signal had stopped it"),
    ],
)
@pytest.mark.parametrize("storage", ["contiguous", "blocks"])
def test_a_signal_in_the_middle_of_an_epoch(tmp_path, caplog, sign, victims, cause, storage):
    paths = write_shards(tmp_path, (300, 300), **STORAGES[storage])
    arguments = {"seed": 1, "batch_size": 4, "shuffle_buffer": SMALL_BUFFER, "transform": noisy, "cache_size": 9000}
    with Loader(paths, num_workers=3, timeout=1, **arguments) as loader:
        batches = iter(loader)
        first = [next(batches) for _ in range(5)]
        for pid in loader.worker_pids[:victims]:
            os.kill(pid, sign)
        assert as_bytes([*first, *batches]) == epochs(paths, 1, **arguments)[0]
        assert loader.stats.restarts == victims
        assert len(loader.worker_pids) == 3
    assert cause in caplog.text


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGSTOP])
def test_a_signal_at_start_up(shards, monkeypatch, sign):
    started = []

    class Unlucky(pool.WorkerProcess):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            started.append(self.pid)
            if len(started) <= 2:
                os.kill(self.pid, sign)

    monkeypatch.setattr(pool, "WorkerProcess", Unlucky)
    with Loader(shards, seed=1, batch_size=8, num_workers=2, timeout=1) as loader:
        assert as_bytes(loader) == epochs(shards, 1)[0]
        assert loader.stats.restarts == 2


def sabotage(tmp_path, monkeypatch, module, owner, function, condition):
    """Make each new worker die in one of its functions, just after a call for which `condition` holds."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        f"import os, support, {module} as module\n"
        f"owner = {owner}; original = owner.{function}\n"
        "def dying(*args):\n"
        "    result = original(*args)\n"
        f"    if {condition}: os.abort()\n"
        "    return result\n"
        f"owner.{function} = dying\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.mark.parametrize(
    "place", [("tensorgen.hdf5.scan", "module", "_scan_file"), ("tensorgen.hdf5.execute", "module", "_copy")]
)
def test_a_crash_during_the_scan_or_halfway_through_a_shared_block(tmp_path, monkeypatch, place):
    paths = write_shards(tmp_path, **STORAGES["blocks"])
    sabotage(tmp_path, monkeypatch, *place, f"support.first_time('{tmp_path}/died')")
    with Loader(paths, seed=1, batch_size=8, shuffle_buffer=SMALL_BUFFER, num_workers=2) as loader:
        assert as_bytes(loader) == epochs(paths, 1, shuffle_buffer=SMALL_BUFFER)[0]
        assert loader.stats.restarts == 1


def test_a_file_that_crashes_every_scan_is_left_out(tmp_path, monkeypatch):
    paths = write_cohort(tmp_path / "cohort", 20)
    sabotage(tmp_path, monkeypatch, "tensorgen.hdf5.scan", "module", "_scan_file", "'1005.h5' in args[0].filename")
    with Loader(paths, on_error="skip", num_workers=1) as loader:
        assert set(range(20)) - set(labels(loader)) == {5}
    assert "each worker that opened the file was killed by SIGABRT" in loader.stats.errors[0].cause


def test_a_block_that_crashes_every_decoder_loses_its_samples(tmp_path, monkeypatch):
    paths = write_shards(tmp_path, **STORAGES["blocks"])
    of_rows_8_to_15 = "module.np.frombuffer(args[0], 'f4')[0] // 24 == 8"
    sabotage(tmp_path, monkeypatch, "tensorgen.hdf5.execute", "module", "_copy", of_rows_8_to_15)
    with Loader(paths, on_error="skip", num_workers=1) as loader:
        assert set(range(100)) - set(labels(loader)) == set(range(8, 16))


def test_a_stall_is_reported_with_its_stack(shards, tmp_path, caplog):
    def dawdle(sample, rng):
        if sample[1] == 50 and first_time(tmp_path / "stalled"):
            time.sleep(1000)
        return sample

    with Loader(shards, transform=dawdle, num_workers=1, timeout=0.5) as loader:
        assert sorted(labels(loader)) == list(range(100))
    assert "in dawdle" in caplog.text


def test_a_slow_batch_that_makes_progress_is_no_stall(shards):
    with Loader(
        shards, transform=lambda s, rng: time.sleep(0.02) or s, batch_size=100, num_workers=1, timeout=1
    ) as loader:
        assert len(labels(loader)) == 100
        assert loader.stats.restarts == 0


@pytest.mark.parametrize(
    ("harm", "kind", "cause"),
    [(lambda: ctypes.string_at(0), WorkerError, "SIGSEGV"), (lambda: time.sleep(1000), WorkerTimeout, "no progress")],
)
def test_a_sample_that_always_harms_its_worker_is_named_and_follows_on_error(shards, harm, kind, cause):
    arguments = {"transform": lambda s, rng: harm() if s[1] == 45 else s, "num_workers": 1, "timeout": 0.5}
    with Loader(shards, **arguments) as loader, pytest.raises(DataError, match=cause) as caught:
        list(loader)
    assert isinstance(caught.value, kind)
    assert (caught.value.sample, caught.value.path) == ("s1:5", str(shards[1]))
    with Loader(shards, on_error="skip", **arguments) as loader:
        assert set(range(100)) - set(labels(loader)) == {45}
    assert [fault.sample for fault in loader.stats.errors] == ["s1:5"]


def test_a_batch_that_always_kills_is_an_error_and_the_loader_lives_on(shards):
    arguments = {"batch_transform": lambda b, rng: os._exit(3) if 0 in b[1] else b, "shuffle": False}
    with Loader(shards, num_workers=1, **arguments) as loader:
        with pytest.raises(WorkerError, match=r"lost on batch 0 of epoch 0.*status 3"):
            list(loader)
        assert labels([loader.batch(3)]) == [96, 97, 98, 99]


def test_restarts_have_a_budget(shards, monkeypatch):
    monkeypatch.setattr(pool, "MOST_FATAL_ITEMS", 1)
    arguments = {"transform": lambda s, rng: os._exit(1), "on_error": "skip", "max_errors": None}
    with (
        Loader(shards, num_workers=1, **arguments) as loader,
        pytest.raises(WorkerError, match="Over 1 items of batch 0"),
    ):
        list(loader)


def test_a_function_that_cannot_be_loaded_in_a_worker(shards):
    class Unloadable:
        def __call__(self, sample, rng):
            return sample

        def __reduce__(self):
            return __import__, ("absent_module",)

    with pytest.raises(WorkerError, match=r"(?s)loading its job.*absent_module"):
        epochs(shards, transform=Unloadable(), num_workers=1)


def test_a_trainer_that_pauses_is_no_timeout(shards):
    with Loader(shards, batch_size=1, num_workers=1, timeout=0.5) as loader:
        for step, _ in enumerate(loader):
            time.sleep(1.2 * (step == 3))
        assert loader.stats.restarts == 0


def test_workers_outlive_the_thread_that_started_them(shards):
    made = []
    thread = threading.Thread(target=lambda: made.append(Loader(shards, batch_size=1, num_workers=2)))
    thread.start()
    thread.join()
    with made[0] as loader:
        pids = loader.worker_pids
        assert len(labels(loader)) == 100
        assert (loader.worker_pids, loader.stats.restarts) == (pids, 0)


def test_closing_from_another_thread_ends_a_wait(shards):
    loader = Loader(shards, transform=lambda s, rng: time.sleep(1000), num_workers=1)
    threading.Timer(0.3, loader.close).start()
    with pytest.raises(ValueError, match="closed"):
        list(loader)


def test_a_fork_does_not_disturb_the_workers(shards, tmp_path):
    out, err = run_script(
        tmp_path,
        """
        import os, sys, warnings, tensorgen, support
        warnings.simplefilter("ignore", DeprecationWarning)
        loader = tensorgen.Loader("shards", batch_size=1, num_workers=2)
        batches = iter(loader)
        first = next(batches)
        if not os.fork():
            try:
                next(batches)
            except tensorgen.ConfigError as error:
                print("fork" in str(error))
            loader.close()
            sys.exit()
        os.wait()
        print(len(support.labels([first, *batches])), loader.stats.restarts)
        """,
    )
    assert (out, err) == ("True\n100 0\n", "")


def test_workers_lost_to_named_samples_do_not_use_up_the_budget(shards, monkeypatch):
    monkeypatch.setattr(pool, "SPARE_RESTARTS", 0)
    arguments = {"transform": lambda s, rng: os._exit(1) if s[1] < 2 else s, "on_error": "skip", "shuffle": False}
    with Loader(shards, num_workers=1, **arguments) as loader:
        assert labels(loader) == list(range(2, 100))
