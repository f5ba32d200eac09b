"""Reads and faults on a real S3 server, rclone's, which checks signatures. Faults come from a proxy before it."""

import http.client
import itertools
import os
import re
import shutil
import subprocess

import pytest

from bench.object_server import ObjectServer
from support import STORAGES, as_bytes, labels, loader_of, samples_of, wait_for, write_shards
from tensorgen import ConfigError, DataError
from tensorgen.storage.paths import find_files
from tensorgen.util.urls import Access

# Where RCLONE names the program, it must run.
RCLONE = os.environ.get("RCLONE") or shutil.which("rclone")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not RCLONE, reason="rclone is not installed")]

KEYS = {"access_key_id": "the-key-id", "secret_access_key": "the-secret-key"}
READS = {"read_size": 400, "shuffle_buffer": 4000, "shuffle": True}


class S3Server:
    """rclone, serving the folders below a root as buckets."""

    def __init__(self, root):
        self._root, self.port = root, 0
        self.start()

    def start(self):
        log = self._root.with_name("rclone.log")
        flags = ["--addr", f"127.0.0.1:{self.port}", "--auth-key", ",".join(KEYS.values()), "--read-only"]
        # By default it reads the user's settings, and would not see a changed file for five minutes.
        flags += ["--config", os.devnull, "--dir-cache-time", "0", "--poll-interval", "0"]
        with log.open("w") as output:
            self._process = subprocess.Popen([RCLONE, "serve", "s3", self._root, *flags], stderr=output, env={})
        self.port = int(wait_for(lambda: re.search(r"127\.0\.0\.1:(\d+)", log.read_text()))[1])
        self.storage_options = KEYS | {"endpoint": f"http://127.0.0.1:{self.port}"}

    def stop(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def s3(store):
    server = S3Server(store.root)
    yield server
    server.stop()


def forward(request, port, share=1.0):
    """Answer with what the server at a port answers, or with only a share of its body."""
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(request.command, request.path, headers=dict(request.headers))
    answer = connection.getresponse()
    body = answer.read()
    connection.close()
    request.send_response_only(answer.status)
    for name, value in answer.getheaders():
        if name.lower() not in ("content-length", "transfer-encoding"):
            request.send_header(name, value)
    request.send_header("Content-Length", str(len(body)))
    request.end_headers()
    request.wfile.write(body[: int(len(body) * share)])
    request.close_connection = share < 1
    return True


def stall(request, _):
    request.connection.recv(1)  # It returns once the client gives up.
    return request.reset()


FAULTS = {
    "throttling": lambda request, _: request.reply(503, "<Error><Code>SlowDown</Code></Error>"),
    "500": lambda request, _: request.reply(500),
    "reset": lambda request, _: request.reset(),
    "short body": lambda request, port: forward(request, port, 0.5),
    "stall": stall,
}


@pytest.mark.parametrize(("storage", "workers"), [("contiguous", 2), ("row chunks", 0), ("h5py rows", 0)])
def test_it_gives_what_a_local_copy_gives(store, s3, storage, workers):
    write_shards(store.folder / "my shards+é", **STORAGES[storage])
    arguments = READS | {"storage_options": s3.storage_options, "num_workers": workers}
    with loader_of("s3://bucket/my*/*.h5", **arguments) as remote, loader_of(store.folder, **READS) as local:
        assert as_bytes(remote) == as_bytes(local)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_changes_nothing(store, s3, fault):
    write_shards(store.folder)
    numbers = itertools.count()
    with ObjectServer(store.root) as proxy, loader_of(store.folder, **READS) as local:
        proxy.intercept = lambda request: (FAULTS[fault] if next(numbers) in (0, 2, 7) else forward)(request, s3.port)
        options = KEYS | {"endpoint": proxy.address}
        with loader_of("s3://bucket", storage_options=options, timeout=8, **READS) as remote:
            assert as_bytes(remote) == as_bytes(local)
    assert next(numbers) > 8


def test_an_outage_is_an_error_and_the_epoch_goes_on_after_it(store, s3):
    write_shards(store.folder, rows=[3000])
    arguments = {"timeout": 2, "on_error": "skip", "max_errors": None, "read_size": "32KiB", "shuffle_buffer": "256KiB"}
    with loader_of("s3://bucket", layout="rows", storage_options=s3.storage_options, **arguments) as loader:
        batches = iter(loader)
        delivered = labels([next(batches)])
        s3.stop()
        with pytest.raises(DataError, match="the connection was refused"):
            delivered.extend(label for batch in batches for label in labels([batch]))
        s3.start()
        loader.load_state_dict(loader.state_dict())
        assert delivered + labels(loader) == list(range(3000))


@pytest.mark.parametrize("change", ["changed", "been removed"])
def test_a_replaced_or_removed_object_is_an_error(store, s3, change):
    paths = write_shards(store.folder, rows=(40, 40))
    with loader_of("s3://bucket", storage_options=s3.storage_options) as loader:
        if change == "changed":
            paths[1].replace(paths[0])
        else:
            paths[0].unlink()
        with pytest.raises(DataError, match=rf"s3://bucket/s0\.h5: the file has {change} since it was scanned"):
            list(loader)


def test_a_wrong_key_and_no_key_are_named(store, s3):
    write_shards(store.folder)
    with pytest.raises(DataError, match="access is denied") as raised:
        samples_of("s3://bucket", storage_options=s3.storage_options | {"secret_access_key": "hunter2"})
    assert "hunter" not in str(raised.value)
    with pytest.raises(DataError, match="was not signed"):
        samples_of("s3://bucket", storage_options={"endpoint": s3.storage_options["endpoint"]})


@pytest.mark.parametrize("pattern", ["s3://bucket/", "s3://bucket/*.h5"])
def test_a_listing_of_several_pages_is_whole(store, s3, pattern):
    for number in range(2100):
        (store.folder / f"{number}.h5").write_bytes(b"x")
    found = find_files(pattern, Access.checked(s3.storage_options))
    assert found == [f"s3://bucket/{number}.h5" for number in range(2100)]


def test_a_folder_is_found_and_what_is_absent_is_no_outage(store, s3):
    write_shards(store.folder / "train")
    access = Access.checked(s3.storage_options, 10)
    assert len(find_files("s3://bucket/train", access)) == 3
    for url in "s3://bucket/valid", "s3://bucket/a.h5", "s3://absent/", "s3://absent/a.h5":
        with pytest.raises(ConfigError, match="There is no"):
            find_files(url, access)
