"""The pinned protocol: what a server answers to requests written by hand, and what a client asks of such answers."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import zmq
from zmq.utils import z85

import tensorgen
from pins.digests import RELEASED, digest, portable

RECIPE = """
import numpy as np
from pins import streams
from tensorgen import Field, Loader

def rows():
    inputs = {"x": Field("x", part=np.s_[0, :2], validate=lambda x: x[0] > -25), "site": Field(attribute="site")}
    samples = streams.samples(["faulty/s0.h5", "faulty/s3.h5"], inputs, Field("y", bins=[3]), on_error="skip")
    return Loader(samples.select(slice(6, 14)), on_error="skip", max_errors=0.5, num_workers=0)

def mix():
    beats = streams.cohort(Field("beats", shape=(None, 2), pad=np.nan), Field(filename=True))
    samples = streams.Samples.mix([beats.select(slice(2)), beats.select(slice(9, 12))], length=6)
    return Loader(samples, batch_transform=streams.noisy, num_workers=0)

def failing():
    return Loader(streams.rows().select(slice(4)), transform=streams.refuses_sevens, num_workers=0)
"""
RECIPES = "rows", "mix", "failing"
SETTINGS = {"batch_size": 4, "drop_last": False, "shuffle": True, "seed": 5, "rank": 0, "world_size": 1}
#: In place of the fingerprint, which covers the files' times.
FINGERPRINT = "0123456789abcdef" * 2


def copy_keys(folder):
    """The key files that the release made, with the permissions that git does not keep."""
    for name in "server.key", "server.key.client":
        os.chmod(shutil.copy(RELEASED / name, folder), 0o600)


@contextlib.contextmanager
def serving(recipe):
    """The address of a server that has the key `server.key`."""
    Path("served.py").write_text(RECIPE)
    arguments = f"serve served.py:{recipe} --workers 0 --key server.key --bind tcp://127.0.0.1:0".split()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-m", "tensorgen", *arguments], stdout=subprocess.PIPE, text=True, env=environment
    ) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


@contextlib.contextmanager
def _socket(kind, key_file):
    key = json.loads(Path(key_file).read_text())
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.curve_secretkey = bytes.fromhex(key["secret"])
        if kind == zmq.ROUTER:
            socket.curve_server = True
        else:
            socket.curve_publickey = zmq.curve_public(z85.encode(bytes.fromhex(key["secret"])))
            socket.curve_serverkey = bytes.fromhex(key["peer"])
        yield socket


def _topic(request):
    return "{op} {view} {leg} {epoch} {batch} {ids}".format(**request)


def answers(recipe):
    """By topic, the server's header as text, and then its other frames in hexadecimal."""
    found = {}
    with serving(recipe) as address, _socket(zmq.DEALER, "server.key.client") as socket:
        socket.connect(address)

        def ask(op, view, leg=0, epoch=0, batch=0, ids=False):
            request = {"version": 1, **SETTINGS, "view": view, "leg": leg, "op": op, "epoch": epoch, "batch": batch}
            request |= {"ahead": False, "ids": ids, "id": 1, "data": "", "restart": False}
            socket.send_json(request)
            while (header := json.loads((frames := socket.recv_multipart())[0]))["kind"] == "pulse":
                pass
            assert json.dumps(header).encode() == frames[0]
            found[_topic(request)] = [json.dumps(_portable_header(header)), *(frame.hex() for frame in frames[1:])]
            return header

        for view in "epochs", "whole", "predict":
            for leg in range(ask("describe", view)["legs"]):
                for batch in range(ask("describe", view, leg)["manifest"]["batches"]):
                    ask("batch", view, leg, batch=batch, ids=True)
        ask("batch", "epochs", epoch=3)
        ask("batch", "epochs", batch=99)
    return found


def _portable_header(header):
    """Timings, the fingerprint and the sentence of each fault give way to constants."""
    header = portable(header)
    if header["kind"] == "description":
        header["data"] = FINGERPRINT
    if header["kind"] == "batch":
        header["work_seconds"] = dict.fromkeys(header["work_seconds"], 0.5)
    lists = [header.get(key, []) for key in ("lost", "unlabelled", "failed")]
    for faults in (*lists, header.get("manifest", {}).get("faults", [])):
        for fault in faults:
            fault[3] = "<str>"
    return header


@contextlib.contextmanager
def _replaying(recorded, requests):
    """The address of a server that gives recorded answers, and notes the first request on each topic."""
    stop = threading.Event()

    def serve(socket):
        while not stop.is_set():
            if socket.poll(20):
                route, sent = socket.recv_multipart()
                request = json.loads(sent)
                if _topic(request) in recorded:  # Otherwise it is asked ahead, and never awaited.
                    requests.setdefault(_topic(request), sent.decode())
                    header, *frames = recorded[_topic(request)]
                    header = json.dumps(json.loads(header) | {"id": request["id"]}).encode()
                    socket.send_multipart([route, header, *map(bytes.fromhex, frames)])

    with _socket(zmq.ROUTER, "server.key") as socket:
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        thread = threading.Thread(target=serve, args=(socket,))
        thread.start()
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            stop.set()
            thread.join()


def client(recorded):
    """What a client asks of a server with these answers, and what it makes of them."""
    found = {"requests": {}}
    with (
        _replaying(recorded, found["requests"]) as address,
        tensorgen.Loader(tensorgen.connect(address, "server.key.client"), timeout=30, **SETTINGS) as loader,
    ):
        found["state"] = json.dumps(loader.state_dict())
        try:
            found["epoch"] = digest(list(loader.with_ids()))
            found["errors"] = [[fault.file, fault.dataset, fault.sample, fault.cause] for fault in loader.stats.errors]
            found["summaries"] = {name: [each.count, each.missing] for name, each in loader.stats.fields.items()}
            found["batch"] = digest(loader.batch(0, epoch=3))
            found["arrays"] = digest(loader.arrays())
        except tensorgen.DataError as error:
            found["raised"] = [type(error).__name__, error.path, error.dataset, error.sample]
    return found
