"""Who gets in, and what becomes of messages that no sound program sends."""

import contextlib
import dataclasses
import json
import os
import pickle
import socket
import threading

import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorgen
from serving import Served, answer, request
from support import ROOT, labels, x_of
from tensorgen import ConfigError, Loader, TensorgenError, WorkerError
from tensorgen.service import replies
from tensorgen.service.keys import server_key
from tensorgen.service.requests import (
    MOST_CLIENTS,
    MOST_FRAME_BYTES,
    MOST_REQUEST_BYTES,
    MOST_WAITING,
    MalformedRequest,
    encode_request,
    parse_request,
)

SCALARS = st.none() | st.booleans() | st.integers(-2, 1 << 70) | st.floats() | st.text(max_size=8)
JSON = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner), max_leaves=6)
EDGES = st.sampled_from([0, 1, 99, 100, (1 << 20) - 1, 1 << 20, (1 << 31) - 1, "whole", "predict", "describe", False])
ALTERED = st.dictionaries(st.sampled_from([*json.loads(request()), "path"]), EDGES | JSON, max_size=3)
MESSAGES = ALTERED.map(lambda fields: [request(**fields)]) | st.lists(st.binary(max_size=40), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def served(written):
    with Served(written, "rows", key="guarded") as served:
        yield served
        with served.loader() as loader:
            assert sorted(labels(loader)) == list(range(100))


def test_the_key_files_are_private_and_the_clients_lacks_the_servers_secret(tmp_path):
    mask = os.umask(0)
    try:
        made = server_key(str(tmp_path / "key"))
    finally:
        os.umask(mask)
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {
        "key": 0o600,
        "key.client": 0o600,
    }
    assert made.secret.hex() not in (tmp_path / "key.client").read_text()
    assert server_key(str(tmp_path / "key")) == made
    server = tensorgen.connect("tcp://127.0.0.1:1", tmp_path / "key.client")
    assert "secret" not in repr(server)


def test_key_files_of_format_1_still_work(tmp_path, shards):
    for name, role, secret, peer in [
        ("key-1", "server", "11" * 32, "0faa684ed28867b97f4a6a2dee5df8ce974e76b7018e3f22a1c4cf2678570f20"),
        ("key-1.client", "client", "22" * 32, "7b4e909bbe7ffe44c465a220037d608ee35897d31ef972f07f74892cb0f73f13"),
    ]:
        stored = {"format": "tensorgen key", "version": 1, "role": role, "secret": secret, "peer": peer}
        (tmp_path / name).write_text(json.dumps(stored))
    with Served(tmp_path, "shards", key="key-1", workers=0) as served, served.loader() as loader:
        assert len(labels(loader)) == 100


def test_a_wrong_key_or_none_gets_no_data_and_an_error_that_names_the_key(served, tmp_path, shards, short_folder):
    server_key(str(tmp_path / "other"))
    right = json.loads(served.key_file.read_text())
    # This one knows the server, but the server does not know it.
    (tmp_path / "stranger").write_text(json.dumps(right | {"secret": "12" * 32}))
    (tmp_path / "damaged").write_text(json.dumps(right | {"secret": "12"}))
    (tmp_path / "newer").write_text(json.dumps(right | {"version": 2}))
    for path in (*(tmp_path / name for name in ("other.client", "stranger", "damaged", "newer", "absent", "other")),):
        with pytest.raises(ConfigError, match=f"key.*{path}"):
            Loader(tensorgen.connect(served.address, path), timeout=30)
    with pytest.raises(ConfigError, match="needs a key"):
        tensorgen.connect(served.address)
    with Served(tmp_path, "shards", bind=f"ipc://{short_folder}/socket", workers=0) as local:
        with pytest.raises(ConfigError, match="pass key_file"):
            Loader(tensorgen.connect(local.address), timeout=30)
    with served.socket(key=False) as plain:
        with contextlib.suppress(zmq.Again):
            plain.send(request(), zmq.NOBLOCK)
        assert not plain.poll(300)


def test_nothing_crosses_the_wire_in_the_clear(served):
    heard = bytearray()

    def relay(source, target):
        with contextlib.suppress(OSError):
            while chunk := source.recv(1 << 16):
                heard.extend(chunk)
                target.sendall(chunk)
            target.shutdown(socket.SHUT_RDWR)

    def listen():
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=relay, args=(far, near))
            back.start()
            relay(near, far)
            back.join()

    port = int(served.address.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=listen)
        thread.start()
        server = tensorgen.connect(f"tcp://127.0.0.1:{listener.getsockname()[1]}", served.key_file)
        with Loader(server, shuffle=False, timeout=30) as loader:
            assert labels(loader) == list(range(100))
        thread.join()
    assert len(heard) > x_of(range(100)).nbytes
    assert x_of([5]).tobytes() not in heard
    assert b"batch_size" not in heard


@settings(max_examples=400)
@given(MESSAGES)
def test_the_parser_gives_a_sound_request_or_refuses(frames):
    try:
        parsed = parse_request(frames)
    except MalformedRequest:
        return
    assert json.loads(encode_request(parsed)) == json.loads(frames[0])


def test_the_server_answers_whatever_it_is_sent(served):
    with served.socket() as connection:

        @settings(max_examples=300)
        @given(MESSAGES)
        def check(frames):
            connection.send_multipart(frames)
            header = answer(connection)
            assert header["kind"] in ("batch", "description") or header["error"] in ("ConfigError", "DataError")

        check()


def test_requests_are_refused_at_the_stated_limits(served, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with served.socket() as connection:
        for message, words in [
            (pickle.dumps(Planted()), "is a JSON object"),
            (b"[" * MOST_REQUEST_BYTES, "is a JSON object"),
            (request().ljust(MOST_REQUEST_BYTES + 1), "may have 1,024 bytes"),
            (request(version=2), "speaks version 1"),
            (request(path="rows/s0.h5"), "exactly these keys"),
            (request(batch=13), "no batch 13"),
            (request(rank=1), "below world_size"),
            (request(view="whole", leg=1), "leg must be below 1"),
        ]:
            connection.send(message)
            assert words in answer(connection)["message"]
        connection.send(request().ljust(MOST_REQUEST_BYTES))
        assert answer(connection)["kind"] == "batch"
        with connection.get_monitor_socket(zmq.Event.DISCONNECTED) as monitor:
            connection.send(bytes(MOST_FRAME_BYTES + 1))
            assert monitor.poll(30_000)
            connection.disable_monitor()
    assert not (tmp_path / "ran").exists()


def test_too_many_requests_are_refused(tmp_path, shards):
    from support import recipe

    stuck = "lambda b, _: (time.sleep(100 * (len(b[0]) == 3)), b)[1]"
    with (
        Served(
            tmp_path, recipe(tmp_path, f"return Loader('shards', num_workers=0, batch_transform={stuck})")
        ) as served,
        served.socket() as connection,
    ):
        for number in range(MOST_WAITING + 1):
            connection.send(request(id=number, batch_size=3, batch=number))
        header = answer(connection)
        assert (header["id"], header["error"]) == (MOST_WAITING, "ConfigError")
        assert f"{MOST_WAITING} requests waiting" in header["message"]


def test_too_many_clients_are_refused(tmp_path, shards, short_folder):
    with Served(tmp_path, "shards", bind=f"ipc://{short_folder}/socket", key=None, workers=0) as served:
        with zmq.Context() as context, contextlib.ExitStack() as stack:
            for _ in range(MOST_CLIENTS):
                connection = stack.enter_context(context.socket(zmq.DEALER))
                connection.connect(served.address)
                connection.send(b"")
                assert answer(connection)["kind"] == "error"
            with pytest.raises(ConfigError, match=f"{MOST_CLIENTS} clients already"):
                served.loader()


@pytest.fixture(scope="module")
def answers(served):
    with served.socket() as connection:
        found = {}
        for op in "describe", "batch":
            connection.send(request(op=op))
            while json.loads((frames := connection.recv_multipart())[0])["kind"] == "pulse":
                pass
            found[op] = frames
    return found


def altered(value, data):
    """With one part of it, at any depth, replaced."""
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 3)):
        key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        value[key] = altered(value[key], data)
        return value
    return data.draw(st.sampled_from(["O", "T", "V8", "(2,)O", {"members": [["a", "O", 0]], "size": 8}]) | JSON)


@settings(max_examples=300)
@given(st.sampled_from(["describe", "batch"]), st.data())
def test_a_client_takes_a_malformed_answer_for_an_error(answers, op, data):
    header, *frames = answers[op]
    with contextlib.suppress(TensorgenError):
        reply = replies.parse_reply([json.dumps(altered(json.loads(header), data)).encode(), *frames])
        found = replies.decode_description(reply) if op == "describe" else replies.decode_batch(reply)[0]
        assert dataclasses.is_dataclass(found.batch_spec) if op == "describe" else not found.samples.dtype.hasobject


@pytest.mark.parametrize("dtype", ["O", {"members": [["a", "O", 0]], "size": 8}, {"base": "O", "shape": [1]}, "f4"])
def test_a_client_never_takes_bytes_for_objects(answers, dtype):
    header, *frames = answers["batch"]
    header = json.loads(header)
    header["arrays"][0]["dtype"] = dtype
    with pytest.raises(WorkerError, match="malformed"):
        replies.decode_batch(replies.parse_reply([json.dumps(header).encode(), *frames]))


def test_the_protocols_page_names_every_key_and_the_service_imports_no_pickle(answers):
    page = (ROOT / "docs/internals/protocol.md").read_text()
    description, batch = (json.loads(frames[0]) for frames in answers.values())
    keys = {*json.loads(request()), *description, *description["manifest"], *batch}
    assert {key for key in keys if f"`{key}`" not in page} == set()
    assert not any("import pickle" in path.read_text() for path in (ROOT / "tensorgen" / "service").glob("*.py"))
