import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

import streams
import tensorgen
from serving import Served, answer, request
from support import (
    STORAGES,
    as_bytes,
    command,
    damage_chunk,
    epochs,
    is_running,
    labels,
    loader_of,
    recipe,
    wait_for,
    write,
    write_shards,
)
from tensorgen import ConfigError, DataError, Loader, WorkerError, WorkerTimeout
from tensorgen.testing import to_numpy

CHOICES = [{"seed": 1, "batch_size": 5}, {"seed": 2, "batch_size": 3, "shuffle": False, "drop_last": True}]
RANK = {"seed": 3, "batch_size": 4, "rank": 1, "world_size": 2}


@pytest.fixture(scope="module")
def rows(written):
    with Served(written, "rows") as served:
        yield served


@pytest.mark.slow
@pytest.mark.parametrize("make", streams.ALL, ids=lambda make: make.__name__)
def test_clients_of_one_server_each_get_what_a_local_loader_gives(files, make):
    choices = CHOICES + [RANK] * (make is not streams.damaged)
    expected = [streams.everything(make(num_workers=0, **choice)) for choice in choices]
    workers = 0 if make in (streams.rows, streams.episodes) else 2
    with Served(files, f"{streams.__file__}:{make.__name__}", workers=workers) as served, ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda choice: streams.everything(served.loader(**choice)), choices)) == expected


def test_a_served_loader_resumes_with_other_sizes_as_a_local_one_does(rows):
    state = None
    for sizes in {"batch_size": 8, "world_size": 2}, {"batch_size": 3, "world_size": 3}, {"batch_size": 5}:
        with (
            rows.loader(seed=7, **sizes) as served,
            loader_of(rows.folder / "rows", shuffle=True, seed=7, **sizes) as local,
        ):
            for loader in served, local:
                loader.load_state_dict(state or local.state_dict())
            assert as_bytes(itertools.islice(served, 2)) == as_bytes(itertools.islice(local, 2))
            state = served.state_dict()
            assert state == local.state_dict()
            for loader in served, local:
                loader.load_state_dict(state)
            assert [as_bytes(served), as_bytes(served)] == [as_bytes(local), as_bytes(local)]


def test_a_state_goes_between_served_and_local_loaders_with_its_seed(rows):
    local = loader_of(rows.folder / "rows", shuffle=True, seed=77, batch_size=8)
    begun = iter(local)
    next(begun)
    with rows.loader(seed=None) as served, rows.loader(batch_size=9, seed=78) as other:
        served.load_state_dict(local.state_dict())
        with pytest.raises(ConfigError, match="seed: 77 in the state, 78 here"):
            other.load_state_dict(local.state_dict())
        assert as_bytes(served) == as_bytes(begun)
        assert served.state_dict() == local.state_dict()
        assert served.worker_pids == []
    with pytest.raises(ConfigError, match="closed"):
        served.batch(0)


def test_the_adapters_and_keras_take_a_served_loader(rows):
    keras = pytest.importorskip("keras")

    server = tensorgen.connect(rows.address, key_file=rows.key_file)
    with tensorgen.TensorGenerator(server, batch_size=10, shuffle=False) as generator:
        for adapter in generator.to_torch, generator.to_jax, generator.to_tf:
            assert labels(to_numpy(list(adapter("cpu")))) == list(range(100))
        model = keras.Sequential([keras.Input((4, 6)), keras.layers.Flatten(), keras.layers.Dense(1)])
        model.compile("sgd", "mae")
        model.fit(generator, epochs=2, verbose=0)
        assert (generator.stats.epoch, generator.stats.samples) == (4, 100)


@pytest.mark.parametrize(
    "setting",
    [
        {"inputs": "x"},
        {"outputs": "y"},
        {"sample_weight": "y"},
        {"layout": "rows"},
        {"transform": lambda sample, rng: sample},
        {"batch_transform": lambda batch, rng: batch},
        {"augment": False},
        {"shuffle_buffer": "1GiB"},
        {"cache_size": "1GiB"},
        {"num_workers": 2},
        {"engine": object()},
        {"on_error": "skip"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_client_cannot_set_what_the_server_owns(rows, setting):
    with pytest.raises(ConfigError, match=f"The server sets {next(iter(setting))}"):
        rows.loader(**setting)


def test_bad_data_is_the_same_error_and_a_client_has_its_own_limit(tmp_path):
    paths = write_shards(tmp_path / "shards", **STORAGES["row chunks"])
    damage_chunk(paths[0], "x", (11, 0, 0))
    with Served(tmp_path, "shards") as served, served.loader(shuffle=False) as loader:
        got = []
        with pytest.raises(DataError) as caught:
            got.extend(loader)
        assert labels(got) == list(range(8))
        assert (caught.value.path, caught.value.dataset, caught.value.sample) == (str(paths[0]), "x", "s0:11")
        assert labels([loader.batch(2)]) == list(range(16, 24))
        with pytest.raises(ConfigError, match="served loader has no Samples"):
            _ = loader.samples
    with Served(tmp_path, "shards", "--on-error", "skip", workers=0) as served:
        with served.loader(on_error="skip") as loader:
            assert len(labels(loader)) == 99
        with served.loader(max_errors=0) as loader, pytest.raises(DataError, match="max_errors=0"):
            list(loader)


def test_a_shard_of_another_shape_is_left_out_as_by_a_local_loader(tmp_path, shards):
    odd = write(tmp_path / "shards" / "s9.h5", x=np.zeros((5, 4, 7), "f4"), y=np.arange(5))
    with Served(tmp_path, "shards", "--on-error", "skip", workers=0) as served, served.loader() as loader:
        assert [as_bytes(loader)] == epochs([*shards, odd], 1, on_error="skip")
        assert [fault.file for fault in loader.stats.errors] == [str(odd)]


def test_clients_share_the_cache(tmp_path):
    write_shards(tmp_path / "shards", **STORAGES["row chunks"])
    with Served(tmp_path, "shards", "--cache-size", "1MB") as served:
        for seed, decoded in (1, 100), (2, 0):
            with served.loader(seed=seed) as loader:
                assert sorted(labels(loader)) == list(range(100))
                assert loader.stats.chunks_decoded == decoded


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_the_stream_goes_on_through_a_killed_server(tmp_path, short_folder, transport):
    paths = write_shards(tmp_path / "shards", **STORAGES["blocks"])
    where = {"bind": f"ipc://{short_folder}/socket", "key": None} if transport == "ipc" else {}
    with (
        Served(tmp_path, "shards", "--shuffle-buffer", "4608", **where) as served,
        served.loader(batch_size=2) as loader,
    ):
        workers, begun = psutil.Process(served.process.pid).children(), iter(loader)
        got = [next(begun) for _ in range(3)]
        served.kill()
        restarting = threading.Thread(target=served.start)
        restarting.start()
        got += begun
        restarting.join()
        assert [as_bytes(got), as_bytes(loader)] == epochs(paths, batch_size=2, shuffle_buffer=4608)
        wait_for(lambda: not any(is_running(worker.pid) for worker in workers))


@pytest.mark.parametrize("change", ["file", "table", "transform"])
def test_a_client_is_told_when_a_restarted_server_has_other_data(tmp_path, change):
    paths = write_shards(tmp_path / "shards", rows=(100,))
    (tmp_path / "table.csv").write_text("age\n" + "50\n" * 100)
    body = "return Loader('shards', 'x', Field(table='table.csv', column='age', on='row'), num_workers=0, "
    named = recipe(tmp_path, f"{body}transform=lambda s, rng: (s[0] + 1, s[1]))")
    with Served(tmp_path, named, workers=0) as served, served.loader() as loader:
        served.kill()
        if change == "file":
            write(paths[0], x=np.where(np.arange(2400) == 5, -1, np.arange(2400)).reshape(100, 4, 6).astype("f4"))
        elif change == "table":
            (tmp_path / "table.csv").write_text("age\n" + "50\n" * 99 + "51\n")
        else:
            recipe(tmp_path, f"{body}transform=lambda s, rng: (s[0] + 2, s[1]))")
        served.start()
        with pytest.raises(DataError, match="data has changed"):
            next(iter(loader))


def test_a_server_that_is_gone_or_suspended_is_a_timeout_and_a_slow_one_is_not(tmp_path, shards):
    named = recipe(
        tmp_path,
        "return Loader('shards', num_workers=0, batch_transform=lambda b, _: (time.sleep(2 * (len(b[0]) == 3)), b)[1])",
    )
    with Served(tmp_path, named) as served:
        with served.loader(batch_size=3, shuffle=False, timeout=1.5) as loader:
            assert labels([loader.batch(0)]) == [0, 1, 2]
            served.process.send_signal(signal.SIGSTOP)
            with pytest.raises(WorkerTimeout, match="suspended"):
                loader.batch(0)
        served.kill()
        with pytest.raises(WorkerTimeout, match=f"{served.address} has not answered for 0.2 s. Is `tensorgen serve`"):
            served.loader(timeout=0.2)


def test_closing_ends_a_wait_in_another_thread(tmp_path, shards):
    with Served(tmp_path, "shards", workers=0) as served, served.loader() as loader, ThreadPoolExecutor() as pool:
        served.kill()
        waiting = pool.submit(loader.batch, 0)
        wait_for(loader._batch_source._rpc._lock.locked)
        loader.close()
        with pytest.raises(ConfigError, match="closed"):
            waiting.result()


def test_a_lost_worker_is_replaced_and_one_clients_deadly_batch_spares_the_others(tmp_path, shards):
    deadly = "lambda b, _: __import__('os')._exit(9) if len(b[0]) == 7 else b"
    with (
        Served(
            tmp_path, recipe(tmp_path, f"return Loader('shards', num_workers=0, batch_transform={deadly})")
        ) as served,
        served.loader(batch_size=2) as loader,
        served.loader(batch_size=7) as doomed,
    ):
        begun = iter(loader)
        got = [next(begun)]
        with pytest.raises(WorkerError, match="3 workers were lost on batch 0"):
            doomed.batch(0)
        psutil.Process(served.process.pid).children()[0].kill()
        assert [as_bytes([*got, *begun])] == epochs(shards, 1, batch_size=2)
        assert loader.stats.restarts >= 1


def test_a_client_past_the_memory_is_refused_until_another_leaves(tmp_path):
    write_shards(tmp_path / "shards", rows=(4000,), shape=(32, 32), chunks=(16, 32, 32), compression="gzip")
    with Served(tmp_path, "shards", "--shuffle-buffer", "4MiB", "--memory", "11MiB") as served:
        first, second = served.loader(seed=1), served.loader(seed=2)
        with pytest.raises(ConfigError, match=r"no memory for this client.*--memory 11"):
            served.loader(seed=3)
        first.close()

        def admitted():
            try:
                return served.loader(seed=3)
            except ConfigError:
                return None

        with second, wait_for(admitted) as third:
            assert sorted(labels(second)) == sorted(labels(third)) == list(range(4000))


def test_a_client_whose_batches_outgrow_the_memory_is_refused_and_no_other(tmp_path, shards):
    growing = "lambda b, _: (np.zeros((len(b[1]), 1 << 20 if len(b[1]) == 9 and b[1][0] else 1)), b[1])"
    named = recipe(tmp_path, f"return Loader('shards', num_workers=0, batch_transform={growing})")
    with Served(tmp_path, named, "--memory", "32MiB", workers=0) as served:
        with served.loader(batch_size=9, shuffle=False) as grower, served.loader() as other:
            begun = iter(grower)
            assert next(begun)[0].shape == (9, 1)
            with pytest.raises(ConfigError, match="no memory for this client"):
                next(begun)
            assert len(list(other)) == 13


def test_bfloat16_is_served_as_itself_and_a_function_that_cannot_be_repeated_is_named(tmp_path, shards):
    ml_dtypes = pytest.importorskip("ml_dtypes")

    body = "import ml_dtypes\nreturn Loader('shards', num_workers=0, batch_transform=lambda b, _: "
    named = recipe(tmp_path, f"{body}(b[1].astype(ml_dtypes.bfloat16), np.random.default_rng().random(1)))")
    with Served(tmp_path, named, workers=0) as served, served.loader(shuffle=False) as loader:
        assert "came out differently twice" in served.log
        served.kill()
        served.start()
        np.testing.assert_array_equal(loader.batch(0)[0], np.arange(8).astype(ml_dtypes.bfloat16), strict=True)


def test_one_batch_overtakes_those_asked_for_ahead_and_an_interrupt_keeps_the_connection(tmp_path, shards):
    stuck = "lambda b, _: (time.sleep(100 * (len(b[1]) == 3 and b[1][0] == 3)), b)[1]"
    named = recipe(tmp_path, f"return Loader('shards', num_workers=0, batch_transform={stuck})")
    with Served(tmp_path, named, workers=2) as served, served.loader(batch_size=3, shuffle=False) as loader:
        begun, link = iter(loader), loader._batch_source._rpc._socket
        assert labels([next(begun), loader.batch(20)]) == [0, 1, 2, 60, 61, 62]
        sockets = link._sockets
        with mock.patch("zmq.zmq_poll", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            next(begun)
        assert link._sockets is sockets
        assert labels([loader.batch(21)]) == [63, 64, 65]


def test_a_client_that_never_reads_is_given_only_a_few_batches_and_holds_nobody_up(tmp_path):
    write(tmp_path / "big.h5", x=np.zeros((64, 1 << 20), "u1"))
    body = "return Loader('big.h5', num_workers=0, batch_transform=lambda b, _: (print(len(b[0])), b)[1])"
    with Served(tmp_path, recipe(tmp_path, body)) as served, served.socket(rcvhwm=1, rcvbuf=4096) as idle:
        for number in range(200):
            idle.send(request(id=number, batch_size=4, epoch=number // 16, batch=number % 16))
        with served.loader(batch_size=1) as loader:
            assert [len(list(loader)) for _ in range(2)] == [64, 64]
        assert 0 < served.log.split().count("4") < 32
        assert answer(idle)["id"] is not None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly(tmp_path, shards, short_folder, number):
    with Served(tmp_path, "shards", bind=f"ipc://{short_folder}/socket", key=None) as served, served.loader() as loader:
        assert os.stat(short_folder / "socket").st_mode & 0o777 == 0o600
        next(iter(loader))
        workers = psutil.Process(served.process.pid).children()
        served.process.send_signal(number)
        assert served.process.wait(30) == 0
        assert not any(is_running(worker.pid) for worker in workers)
        assert os.listdir(short_folder) == []
        assert "Traceback" not in served.log


def test_wrong_calls_get_one_message_and_destroy_nothing(rows, tmp_path, short_folder, shards, capfd):
    (short_folder / "notes").write_text("mine")
    key = ["--key", tmp_path / "key"]
    with Served(tmp_path, "shards", bind=f"ipc://{short_folder}/live", workers=0) as live:
        for arguments, words in [
            (["--bind", "tcp://127.0.0.1:0"], "needs --key"),
            (["--bind", "127.0.0.1:80"], "must be tcp://HOST:PORT"),
            (["--bind", "ipc://@open"], "must name a file"),
            (["--bind", rows.address, *key], "Address already in use"),
            (["--bind", live.address], "another server is listening"),
            (["--bind", f"ipc://{short_folder}/notes"], "not a socket"),
            (["--key", live.key_file], "not a server's"),
            (["--key", shards[0]], "not a key file"),
            (["--key", tmp_path / "nowhere" / "key"], "cannot be made"),
            ([*key, "--cache-size", "2GB", "--memory", "1GB"], "must fit in --memory"),
        ]:
            out, err = command(capfd, "serve", *shards, "--workers", 0, *arguments, status=2)
            assert (out, err.count("\n")) == ("", 1)
            assert words in err
        with live.loader() as loader:
            assert len(labels(loader)) == 100
    assert (short_folder / "notes").read_text() == "mine"
    with pytest.raises(ConfigError, match="cannot be split"):
        Loader.train_valid_test(tensorgen.connect(rows.address, rows.key_file))


def _can_make_namespaces():
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        return False
    trial = ["unshare", "--map-root-user", "--net", "ip", "link", "add", "far", "type", "veth", "peer", "name", "near"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def test_a_client_in_another_network_namespace_that_has_no_files(tmp_path, shards):
    if not _can_make_namespaces():
        pytest.skip("this user may not make network namespaces and a veth pair, or util-linux or iproute2 is missing")

    def holder(*prefix):
        process = subprocess.Popen(
            [*prefix, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        process.stdout.readline()
        return process

    def inside(process):
        return ["nsenter", "--target", str(process.pid), "--user", "--net", "--preserve-credentials"]

    client = """
import json, os, sys, tensorgen
assert not os.listdir("shards")
with tensorgen.Loader(tensorgen.connect(sys.argv[1], "key.client"), batch_size=8, seed=1, timeout=30) as loader:
    print(json.dumps([[array.tobytes().hex() for array in batch] for batch in loader]))
"""
    with holder("unshare", "--map-root-user", "--net") as far, holder(*inside(far), "unshare", "--net") as near:
        subprocess.run(
            [*inside(far), *f"ip link add far type veth peer name near netns {near.pid}".split()], check=True
        )
        for process, name, number in (far, "far", 1), (near, "near", 2):
            script = f"ip address add 192.0.2.{number}/30 dev {name} && ip link set {name} up"
            subprocess.run([*inside(process), "sh", "-c", script], check=True)
        with Served(tmp_path, "shards", bind="tcp://192.0.2.1:0", prefix=inside(far)) as served:
            hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none shards && exec "$@"', "sh"]
            program = [*inside(near), *hiding, sys.executable, "-c", client, served.address]
            found = json.loads(subprocess.run(program, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert found == [[content.hex() for _, _, content in batch] for batch in epochs(shards, 1)[0]]
