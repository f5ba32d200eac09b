"""The commands and a server take URLs, and show no secret."""

import json

import numpy as np
import pytest

from serving import Served
from support import as_bytes, command, labels, loader_of, pasted, report, write, write_shards
from tensorgen import DataError, Loader


@pytest.fixture
def flags(store):
    write_shards(store.folder)
    return ["s3://bucket/*.h5", "--storage-options", json.dumps(store.storage_options)]


def test_inspect_and_check_report_what_they_do_for_a_local_copy(store, flags, capfd):
    remote, local = report(capfd, "inspect", *flags), report(capfd, "inspect", store.folder)
    assert [remote[key] for key in ("datasets", "samples")] == [local[key] for key in ("datasets", "samples")]
    assert store.address in remote["call"]
    assert "the-secret-key" not in json.dumps(remote)
    assert report(capfd, "check", *flags, "--workers", 0) == report(capfd, "check", store.folder, "--workers", 0)


def test_the_printed_call_runs(store, flags, capfd):
    options = ["--storage-options", f"endpoint={store.address}", "--storage-options", "skip_signature=true"]
    call = report(capfd, "inspect", *options, "s3://bucket/", "--framework", "numpy")["call"]
    assert "#" not in call
    with pasted(call) as loader:
        assert sorted(labels(loader)) == list(range(100))


def test_repack_reads_urls_and_writes_only_to_a_disk(flags, tmp_path, capfd):
    report(capfd, "repack", *flags, "--output", tmp_path / "out", "--workers", 0)
    with loader_of(tmp_path / "out", "x", "y") as loader:
        assert sorted(labels(loader)) == list(range(100))
    assert "local folder" in command(capfd, "repack", *flags, "--output", "s3://bucket/out", status=2)[1]


@pytest.mark.parametrize("name", ["inspect", "check", "profile", "repack"])
def test_no_command_shows_a_signature(store, flags, name, tmp_path, capfd):
    url = f"{store.address.replace('//', '//me:hunter2@')}/bucket/s0.h5?X-Amz-Signature=hunter3"
    more = {"profile": ["--workers", 0, "--seconds", 0.1], "repack": ["--output", tmp_path / "out", "--workers", 0]}
    shown = command(capfd, name, url, "--layout", "rows", "--json", *more.get(name, []))
    written = [path.read_bytes() for path in tmp_path.glob("out/*")]
    assert "hunter" not in f"{shown}{written}"


@pytest.mark.parametrize("text", ["hunter2", '{"secret": hunter2}'])
def test_wrong_storage_options_are_not_repeated(text, capfd):
    message = command(capfd, "inspect", "s3://bucket", "--storage-options", text, status=2)[1]
    assert "JSON" in message
    assert "hunter" not in message


def test_profile_counts_requests_and_blames_a_slow_network(store, tmp_path, capfd):
    write(store.folder / "a.h5", x=np.zeros((4000, 1000), "u1"), y=np.arange(4000))
    store.latency = 0.1
    arguments = [f"{store.address}/bucket/a.h5", "--layout", "rows", "--workers", 0, "--seconds", 0.3, "--read-size", 0]
    found = report(capfd, "profile", *arguments)
    network = found["trials"][0]["network"]
    assert found["bottleneck"] == "network"
    assert "read_size=0" in " ".join(found["verdict"])
    assert 0 < network["requests"] <= len(store.log)
    assert network["fetched_bytes"] >= 1000 * network["requests"]
    assert network["latency_ms"] >= 100
    shown = command(capfd, "profile", *arguments, "--disk-cache", tmp_path / "pages")[0]
    assert all(words in shown for words in ("from URLs", "ms a request", "The disk cache gave"))


def test_a_server_reads_urls_and_tells_its_clients_no_secret(store, tmp_path):
    paths = write_shards(store.folder)
    urls = [f"{store.address}/bucket/{path.name}?X-Amz-Signature=hunter3" for path in paths]
    reads = {"read_size": 400, "shuffle_buffer": 4000}
    with (
        Served(tmp_path, *urls, "--read-size", "400", "--shuffle-buffer", "4000") as server,
        server.loader(batch_size=7, seed=0) as served,
        Loader(paths, batch_size=7, seed=0, num_workers=0, **reads) as local,
    ):
        assert as_bytes(served) == as_bytes(local)
        assert served.state_dict() == local.state_dict()
        store.intercept = lambda request: request.reply(403, request.path)
        with pytest.raises(DataError, match="access is denied") as raised:
            [list(served) for _ in range(5)]
        store.intercept = lambda _: False
        served.set_epoch(0)
        assert sorted(labels(served)) == list(range(100))
        assert "hunter" not in f"{raised.value}{served}{server.log}"


def test_inspect_says_how_each_field_is_fetched(store, flags, capfd):
    write(store.folder / "large" / "a.h5", x=np.zeros((100, 2000)))
    arguments = ["s3://bucket/large", *flags[1:], "--layout"]
    assert "fetched together" in json.dumps(report(capfd, "inspect", *arguments, "rows"))
    assert "can take a request" in json.dumps(report(capfd, "inspect", *arguments, "files"))
    assert "request" not in json.dumps(report(capfd, "inspect", store.folder / "large", "--layout", "files"))
