"""A server's socket: who gets in, and sending that never blocks."""

from __future__ import annotations

import contextlib
import errno
import hmac
import logging
import os
import socket
import stat
import time
from collections.abc import Iterator

import zmq

from tensorgen.errors import ConfigError
from tensorgen.service.address import configure, socket_path
from tensorgen.service.keys import CurveKey
from tensorgen.service.replies import Frames
from tensorgen.service.requests import MOST_FRAME_BYTES, MOST_WAITING
from tensorgen_workers.protocol import has_message
from tensorgen_workers.resources import usable_cores

logger = logging.getLogger("tensorgen")

#: How many answers ZeroMQ holds for a client that is not reading.
HELD_ANSWERS = 4

_MESSAGES_A_TURN = 256
_MOST_IO_THREADS = 32
_SECONDS_BETWEEN_COMPLAINTS = 60.0
_MORE, _LAST = int(zmq.NOBLOCK | zmq.SNDMORE), int(zmq.NOBLOCK)


class ClientGone(Exception):
    """That client is no longer connected."""


class ServerSocket:
    """With a key, only its holder gets past the handshake. Without, only this user can open the socket's file."""

    def __init__(self, address: str, key: CurveKey | None) -> None:
        self._key = key
        self._file: tuple[str, os.stat_result] | None = None
        self._complained = -_SECONDS_BETWEEN_COMPLAINTS
        # Encrypting runs in these threads, with each connection in one of them.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context(min(usable_cores(), _MOST_IO_THREADS))
        try:
            # With nothing at this address ZeroMQ would admit anybody, so it is bound first and closed last.
            self._guard = self._context.socket(zmq.REP)
            self._guard.bind("inproc://zeromq.zap.01")
            self._router = router = self._context.socket(zmq.ROUTER)
            configure(router, address)
            router.router_mandatory = router.router_handover = True
            router.sndhwm, router.rcvhwm, router.maxmsgsize = HELD_ANSWERS, 2 * MOST_WAITING, MOST_FRAME_BYTES
            if key is not None:
                router.curve_server, router.curve_secretkey = True, key.secret
            self._monitor = router.get_monitor_socket(zmq.Event.DISCONNECTED)
            self.address = self._bind(address)
        except BaseException:
            self._context.destroy(0)
            raise
        self.sockets = [self._router, self._guard, self._monitor]

    def receive(self) -> Iterator[tuple[bytes, list[bytes]]]:
        """Admit who is waiting, and give some messages with their senders. ZeroMQ takes the senders in turn."""
        while has_message(self._guard):
            self._judge(self._guard.recv_multipart())
        for _ in range(_MESSAGES_A_TURN):
            if not has_message(self._router):
                return
            route, *frames = self._router.recv_multipart()
            yield route, frames

    def has_lost_somebody(self) -> bool:
        """Whether any connection has ended since the last call. Sending finds out whose."""
        lost = False
        while has_message(self._monitor):
            lost = bool(self._monitor.recv_multipart())
        return lost

    def send(self, route: bytes, frames: Frames) -> bool:
        """False if that client has yet to take its earlier answers."""
        try:
            self._router.send(route, _MORE)
        except zmq.ZMQError as error:
            if error.errno == errno.EAGAIN:
                return False
            raise ClientGone from None
        for frame in frames[:-1]:
            self._router.send(frame, _MORE, copy=False)
        self._router.send(frames[-1], _LAST, copy=False)
        return True

    def close(self) -> None:
        self._router.disable_monitor()
        self._router.close(0)
        self._context.destroy(0)
        with contextlib.suppress(OSError):
            if self._file is not None and os.path.samestat(os.stat(self._file[0]), self._file[1]):
                os.unlink(self._file[0])

    def _judge(self, request: list[bytes]) -> None:
        """Answer ZeroMQ's question about a handshake, as its RFC 27 has it."""
        version, sequence, _, origin, _, mechanism, *credentials = request
        known = self._key is not None and hmac.compare_digest(b"".join(credentials), self._key.peer)
        admitted = known and mechanism == b"CURVE"
        self._guard.send_multipart([version, sequence, b"200" if admitted else b"400", b"", b"", b""])
        if not admitted and time.monotonic() - self._complained > _SECONDS_BETWEEN_COMPLAINTS:
            self._complained = time.monotonic()
            logger.warning("Refused a client at %s, whose key is not this server's.", origin.decode(errors="replace"))

    def _bind(self, address: str) -> str:
        path, mask = socket_path(address), os.umask(0o177)
        try:
            if path is not None:
                _require_free(path)
            self._router.bind(_numeric(address) if path is None else address)
            self._file = None if path is None else (path, os.stat(path))
        except (zmq.ZMQError, OSError) as error:
            reason = zmq.strerror(error.errno) if isinstance(error, zmq.ZMQError) and error.errno else error.strerror
            raise ConfigError(f"Cannot listen at {address}: {reason}.") from None
        finally:
            os.umask(mask)
        return self._router.get_string(zmq.LAST_ENDPOINT)


def _numeric(address: str) -> str:
    """ZeroMQ binds to an interface's name, but not to a host's."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if host == "*" or host.startswith("[") or host in dict(socket.if_nameindex()).values():
        return address
    return f"tcp://{socket.gethostbyname(host)}:{port}"


def _require_free(path: str) -> None:
    """ZeroMQ would delete whatever is there. That is right only for the socket of a server that was killed."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError(errno.EEXIST, "that is a file, and no socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "another server is listening there")
