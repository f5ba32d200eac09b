"""Running `tensorgen serve`, and speaking to it by hand."""

import contextlib
import json
import os
import subprocess
import sys

import zmq

import tensorgen
from support import SEARCH_PATH
from tensorgen.service.keys import read_key
from tensorgen.service.requests import ClientSettings, Request, encode_request

LOOPBACK = "tcp://127.0.0.1:0"


class Served:
    def __init__(self, folder, *arguments, bind=LOOPBACK, key="key", workers=1, prefix=()):
        self.folder, self.address, self.key_file = folder, bind, key and folder / f"{key}.client"
        keyed = ["--key", key] if key else []
        self._command = [*prefix, sys.executable, "-m", "tensorgen", "serve", *arguments, *keyed, "--workers", workers]
        self.start()

    def start(self):
        with open(self.folder / "server.log", "a") as log:
            self.process = subprocess.Popen(
                [*map(str, self._command), "--bind", self.address],
                cwd=self.folder,
                env={**os.environ, "PYTHONPATH": SEARCH_PATH},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        with self.process.stdout as output:
            line = output.readline()
        assert line.startswith("Serving at "), self.log
        self.address = line.split()[-1]

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def loader(self, **choice):
        server = tensorgen.connect(self.address, key_file=self.key_file)
        return tensorgen.Loader(server, **{"seed": 1, "batch_size": 8, "timeout": 30} | choice)

    @contextlib.contextmanager
    def socket(self, key=True, **options):
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.linger, socket.rcvtimeo = 0, 30_000
            if key:
                own = read_key(str(self.key_file), "client")
                socket.curve_secretkey, socket.curve_publickey, socket.curve_serverkey = (
                    own.secret,
                    own.public,
                    own.peer,
                )
            for name, value in options.items():
                setattr(socket, name, value)
            socket.connect(self.address)
            yield socket

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        assert "A request failed" not in self.log


def request(**fields):
    sound = json.loads(encode_request(Request(ClientSettings(8, False, True, 1, 0, 1), "batch", ahead=True)))
    return json.dumps(sound | fields).encode()


def answer(socket):
    """The header of the next message that is no pulse."""
    while (header := json.loads(socket.recv_multipart()[0]))["kind"] == "pulse":
        pass
    return header
