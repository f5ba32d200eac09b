import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys

import dask
import psutil
import pytest
from distributed import Client, LocalCluster

import streams
from support import (
    SMALL_BUFFER,
    STORAGES,
    as_bytes,
    epochs,
    labels,
    noisy,
    wait_for,
    write_cohort,
    write_shards,
)
from tensorgen import ConfigError, DataError, Field, Loader, Samples, WorkerError, WorkerTimeout

pytestmark = pytest.mark.filterwarnings("ignore:Port 8787 is already in use")


@contextlib.contextmanager
def cluster_of(workers, **options):
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "processes": True} | options
    with dask.config.set({"distributed.scheduler.allowed-failures": 1}):
        with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster, set_as_default=False) as client:
            yield client


@pytest.fixture(scope="module")
def client():
    with cluster_of(2, threads_per_worker=2) as client:
        yield client


def jobs(client):
    names = client.run(lambda dask_worker: [name for name in dask_worker.plugins if name.startswith("tensorgen")])
    return [name for each in names.values() for name in each]


def test_a_state_resumes_with_other_sizes(client, tmp_path):
    paths = write_shards(tmp_path, **STORAGES["blocks"])
    arguments = {"seed": 1, "shuffle_buffer": SMALL_BUFFER}
    with Loader(paths, batch_size=8, world_size=2, num_workers=0, **arguments) as first:
        state = first.state_dict() | {"batch": 3}
    with Loader(paths, engine=client, **arguments) as remote, Loader(paths, num_workers=0, **arguments) as local:
        remote.load_state_dict(state), local.load_state_dict(state)
        assert [as_bytes(remote), as_bytes(remote)] == [as_bytes(local), as_bytes(local)]


def tasks(client):
    return len(client.cluster.scheduler.tasks)


@pytest.mark.parametrize("make", streams.ALL, ids=lambda make: make.__name__)
def test_dask_gives_what_a_local_loader_gives(files, client, make):
    choice = {"seed": 3, "batch_size": 5} | ({"rank": 1, "world_size": 2} if make is streams.windows else {})
    assert streams.everything(make(engine=client, **choice)) == streams.everything(make(num_workers=0, **choice))


def test_chunks_are_decoded_once_small_batches_are_grouped_and_few_results_wait(tmp_path, client):
    paths = write_shards(tmp_path, rows=(2000, 2000), chunks=(8, 4, 6), compression="gzip")
    log, most = client.cluster.scheduler.transition_log, 0
    log.clear()
    with Loader(paths, batch_size=7, shuffle_buffer=2 * 200 * 96, engine=client) as loader:
        for _ in range(2):
            got = []
            for batch in loader:
                got.append(batch)
                most = max(most, tasks(client))
            assert sorted(labels(got)) == list(range(4000))
            assert loader.stats.chunks_decoded == 500
        assert loader.worker_pids == []
        assert len(jobs(client)) == 2
    keys = {transition.key for transition in log}
    assert any("scantask" in key for key in keys)
    assert sum("batchtask" in key for key in keys) < len(loader) / 2
    assert most < 50
    wait_for(lambda: not jobs(client) and not tasks(client))


def test_closing_or_dropping_a_loader_closes_the_workers_files(shards, client):
    def open_files():
        found = client.run(lambda: [file.path for file in psutil.Process().open_files()])
        return {path for paths in found.values() for path in paths} & set(map(str, shards))

    loader = Loader(shards, engine=client)
    kept = list(loader)
    assert open_files()
    del loader
    gc.collect()
    wait_for(lambda: not open_files() and not jobs(client))
    assert sorted(labels(kept)) == list(range(100))


def test_three_loaders_share_a_cluster(shards, client):
    loaders = Loader.train_valid_test(shards, engine=client)
    assert sorted(number for loader in loaders for number in labels(loader)) == list(range(100))


def test_a_functions_error_and_a_changed_file_are_data_errors(shards, client):
    with Loader(shards, transform=lambda sample, rng: 1 / 0, engine=client) as loader:
        with pytest.raises(DataError, match="ZeroDivisionError"):
            next(iter(loader))
    with Loader(shards, engine=client) as loader:
        list(loader)
        os.utime(shards[1], ns=(1, 1))
        with pytest.raises(DataError, match="has changed since it was scanned"):
            list(loader)


def test_workers_may_die_leave_and_join_in_mid_epoch(tmp_path):
    paths = write_shards(tmp_path, rows=(400, 400), **STORAGES["blocks"])
    settings = {"shuffle_buffer": SMALL_BUFFER, "transform": noisy}
    with cluster_of(2) as client, Loader(paths, seed=1, batch_size=8, engine=client, **settings) as loader:
        begun = iter(loader)
        got = [next(begun) for _ in range(5)]
        first, second = client.run(os.getpid).items()
        os.kill(first[1], signal.SIGKILL)
        got += [next(begun) for _ in range(40)]
        wait_for(lambda: set(client.nthreads()) - {first[0], second[0]})
        client.retire_workers([second[0]])
        got += begun
        assert [as_bytes(got), as_bytes(loader)] == epochs(paths, **settings)
        # Dask gives up on a batch that kills whoever makes it.
        with Loader(paths, engine=client, transform=lambda sample, rng: os._exit(1)) as doomed:
            with pytest.raises(WorkerError, match="gave up on batch 0 of epoch 0"):
                doomed.batch(0)


def test_no_workers_is_a_timeout_and_a_closed_client_an_error(shards):
    with cluster_of(0) as client:
        with pytest.raises(WorkerTimeout, match="It has no workers"):
            Loader(shards, engine=client, timeout=2)
        loader = Loader(Samples(shards, num_workers=0), engine=client, timeout=2)
        with pytest.raises(WorkerTimeout, match="It has no workers"):
            next(iter(loader))
    with pytest.raises(WorkerError, match="client is closed"):
        next(iter(loader))


def test_a_worker_that_cannot_see_the_files_says_so_and_no_sample_is_skipped(tmp_path):
    hide = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs none "$0" && exec "$@"',
        tmp_path / "c",
    ]
    paths = write_cohort(tmp_path / "c")
    if not shutil.which("unshare") or subprocess.run([*hide, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace, or util-linux is missing")
    with cluster_of(0) as client:
        options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--no-nanny"]
        worker = [sys.executable, "-m", "distributed.cli.dask_worker", client.scheduler.address, *options]
        with subprocess.Popen([*hide, *worker], stderr=subprocess.DEVNULL) as process:
            try:
                unseen = r"The Dask worker tcp://127.0.0.1:\d+ \(process \d+ on .*\) cannot see the file .*10\d\d.h5"
                with pytest.raises(WorkerError, match=unseen):
                    Loader(paths, "x", "y", layout="files", on_error="skip", engine=client)
                for field in "x", Field(read=lambda file: file["x"][()]):
                    samples = Samples(paths, field, "y", layout="files", num_workers=0)
                    with Loader(samples, on_error="skip", engine=client) as loader:
                        with pytest.raises(WorkerError, match=unseen):
                            list(loader)
            finally:
                process.kill()


def test_workers_that_are_threads_of_the_trainer_draw_a_warning_about_its_generators(shards, caplog):
    with cluster_of(1, processes=False, protocol="tcp://") as client:
        assert epochs(shards, 1, engine=client) == epochs(shards, 1)
        assert "processes=True" not in caplog.text
        epochs(shards, 1, engine=client, transform=noisy)
    assert caplog.text.count("Use processes=True") == 1


def test_wrong_arguments(shards, client):
    with pytest.raises(ConfigError, match=r"dask\.distributed\.Client, not 'dask'"):
        Loader(shards, engine="dask")
    with pytest.raises(ConfigError, match="Leave num_workers out"):
        Loader(shards, engine=client, num_workers=2)


def test_the_workers_of_a_cluster_fetch_urls_for_themselves(store, client):
    write_shards(store.folder)
    arguments = {"seed": 0, "read_size": 400, "shuffle_buffer": 4000}
    with (
        Loader(store.folder, num_workers=0, **arguments) as local,
        Loader("s3://bucket", engine=client, storage_options=store.storage_options, **arguments) as remote,
    ):
        assert as_bytes(remote) == as_bytes(local)
        store.intercept = lambda request: request.reply(403)
        with pytest.raises(DataError, match="access is denied"):
            [list(remote) for _ in range(5)]
