"""A server's socket: authenticating clients, and sending that never blocks."""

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
from tensorgen_workers.sockets import SocketSet

logger = logging.getLogger("tensorgen")

#: How many answers ZeroMQ holds for a client that is not reading.
HELD_ANSWERS = 4

_MESSAGES_A_STEP = 256
_MOST_IO_THREADS = 32
_SECONDS_BETWEEN_WARNINGS = 60.0
# The flags for sending a frame that others follow, and the last of a message.
_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)
_LAST = int(zmq.NOBLOCK)


class ClientGone(Exception):
    """The error from sending to a client that is no longer connected."""


class ServerSocket:
    """The socket at which a `BatchServer` listens, with the authentication of its clients.

    With a key, only the holder of the matching client key gets past the handshake. Without one, only this user can open
    the socket's file.
    """

    def __init__(self, address: str, key: CurveKey | None) -> None:
        self._key = key
        # The path and identity of an ipc:// socket's file, so that closing never deletes another server's.
        self._file: tuple[str, os.stat_result] | None = None
        self._warned_at = -_SECONDS_BETWEEN_WARNINGS
        # Encrypting runs in these threads, with each connection in one of them.
        self._socket_set = SocketSet(min(usable_cores(), _MOST_IO_THREADS))
        try:
            # With nothing at this address ZeroMQ would admit anybody, so it is bound first and closed last.
            self._authenticator = self._socket_set.open(zmq.REP)
            self._authenticator.bind("inproc://zeromq.zap.01")
            self._router = router = self._socket_set.open(zmq.ROUTER)
            configure(router, address)
            router.router_mandatory = router.router_handover = True
            router.sndhwm = HELD_ANSWERS
            router.rcvhwm = 2 * MOST_WAITING
            router.maxmsgsize = MOST_FRAME_BYTES
            if key is not None:
                router.curve_server = True
                router.curve_secretkey = key.secret
            self._monitor = self._socket_set.open_monitor(router, zmq.Event.DISCONNECTED)
            self.address = self._bind(address)
        except BaseException:
            self._socket_set.close()
            raise
        #: What the server's loop must poll.
        self.sockets = [self._router, self._authenticator, self._monitor]

    def receive(self) -> Iterator[tuple[bytes, list[bytes]]]:
        """Answer any waiting handshakes, and yield some messages, each with its sender's routing id.

        ZeroMQ takes the senders in turn.
        """
        while has_message(self._authenticator):
            self._authenticate(self._authenticator.recv_multipart())
        for _ in range(_MESSAGES_A_STEP):
            if not has_message(self._router):
                return
            route, *frames = self._router.recv_multipart()
            yield route, frames

    def has_lost_connection(self) -> bool:
        """Whether any connection has ended since the last call. Sending finds out whose."""
        lost = False
        while has_message(self._monitor):
            lost = bool(self._monitor.recv_multipart())
        return lost

    def send(self, route: bytes, frames: Frames) -> bool:
        """Send a message without blocking, or return False if the client has yet to take its earlier ones.

        Raises `ClientGone` if it has disconnected.
        """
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
        self._socket_set.close()
        if self._file is not None:
            path, status = self._file
            with contextlib.suppress(OSError):
                if os.path.samestat(os.stat(path), status):
                    os.unlink(path)

    def _authenticate(self, request: list[bytes]) -> None:
        """Answer ZeroMQ's question about a handshake, as its RFC 27 has it."""
        version, sequence, _, client_address, _, mechanism, *credentials = request
        has_key = self._key is not None and hmac.compare_digest(b"".join(credentials), self._key.peer)
        admitted = has_key and mechanism == b"CURVE"
        self._authenticator.send_multipart([version, sequence, b"200" if admitted else b"400", b"", b"", b""])
        if not admitted and time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            logger.warning(
                "Refused a client at %s, whose key is not this server's.", client_address.decode(errors="replace")
            )

    def _bind(self, address: str) -> str:
        """Start listening, and return the address with any wildcard port filled in."""
        path = socket_path(address)
        mask = os.umask(0o177)  # Only this user may open the socket's file.
        try:
            if path is not None:
                _require_free(path)
            self._router.bind(_with_numeric_host(address) if path is None else address)
            self._file = None if path is None else (path, os.stat(path))
        except (zmq.ZMQError, OSError) as error:
            reason = zmq.strerror(error.errno) if isinstance(error, zmq.ZMQError) and error.errno else error.strerror
            raise ConfigError(f"Cannot listen at {address}: {reason}.") from None
        finally:
            os.umask(mask)
        return self._router.get_string(zmq.LAST_ENDPOINT)


def _with_numeric_host(address: str) -> str:
    """The address with a host's name resolved, since ZeroMQ binds to an interface's name but not to a host's."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if host == "*" or host.startswith("[") or host in dict(socket.if_nameindex()).values():
        return address
    return f"tcp://{socket.gethostbyname(host)}:{port}"


def _require_free(path: str) -> None:
    """Raise unless the path is free, or holds the socket of a server that was killed.

    ZeroMQ would delete whatever is there.
    """
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError(errno.EEXIST, "that is a file, and not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "another server is listening there")
