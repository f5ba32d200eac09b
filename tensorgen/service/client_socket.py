"""A client's socket: connecting, noticing that the server has gone, and saying why it cannot be reached."""

from __future__ import annotations

import logging
import secrets
import time
from collections.abc import Callable

import zmq
from zmq.utils.monitor import recv_monitor_message

from tensorgen.errors import ConfigError, WorkerError, WorkerTimeout
from tensorgen.service.address import configure
from tensorgen.service.keys import CurveKey
from tensorgen.service.replies import Reply, parse_reply
from tensorgen_workers.process import prepare_descriptors
from tensorgen_workers.protocol import has_message
from tensorgen_workers.sockets import SocketSet

logger = logging.getLogger("tensorgen")

_STEP_MILLISECONDS = 50
_RETRY_SECONDS = 0.1
_SECONDS_TO_WARN = 3.0
# Of a longer gap between two looks only this much counts as silence, since this program may have been suspended.
_LONGEST_GAP = 1.0
# A server that cannot decrypt a client's greeting just hangs up, as does one that is dying.
_HANG_UPS_TO_BLAME_KEY = 5
_MOST_LOSSES_A_WAIT = 5

_REFUSED = zmq.Event.HANDSHAKE_FAILED_AUTH | zmq.Event.HANDSHAKE_FAILED_PROTOCOL
_EVENTS = _REFUSED | zmq.Event.HANDSHAKE_SUCCEEDED | zmq.Event.DISCONNECTED


class ConnectionLost(Exception):
    """The signal that a connection has ended, so that every request sent over it must be sent again."""


class ClientSocket:
    """A client's ZeroMQ socket, which connects on demand and turns silence or refusal into errors that say why.

    One thread uses it at a time. `check` is called during every wait, and may raise to end it.
    """

    def __init__(self, address: str, key: CurveKey | None, timeout: float, check: Callable[[], None]) -> None:
        try:
            prepare_descriptors()
        except OSError as error:
            raise WorkerError(f"Could not connect to {address}: {error}") from error
        self._address = address
        self._key = key
        self._timeout = timeout
        self._check = check
        # The server knows a client by this, so a new connection takes the place of one that it thinks still open.
        self._routing_id = secrets.token_hex(16).encode()
        self._socket_set = SocketSet()
        # The socket and its monitor, which reports handshakes and disconnections.
        self._sockets: tuple[zmq.Socket[bytes], zmq.Socket[bytes]] | None = None
        self._handshake_done = False
        self._ever_answered = False
        self.begin_wait()

    def begin_wait(self) -> None:
        """Reset the timeout and the counts of failed connections, for a new request."""
        self._silent_seconds = 0.0
        self._counted_at = time.monotonic()
        # Connections that ended before their handshake was done, and after.
        self._hang_ups = 0
        self._losses = 0
        self._warned = False
        #: True only while blocked, the one place where an interrupt leaves all in order.
        self.at_rest = False

    def send(self, request: bytes) -> None:
        """Send a request without blocking. It is queued until there is a connection."""
        try:
            socket, _ = self._open_sockets()
            socket.send(request, zmq.NOBLOCK)
        except zmq.Again:  # ZeroMQ has given the connection up, and `receive` will learn why.
            return

    def receive(self) -> Reply:
        """Wait for the server's next message. Raises `ConnectionLost` if the connection ends first."""
        socket, monitor = self._open_sockets()
        while not has_message(socket):
            self._check()
            self._count_silence()
            if has_message(monitor):
                self._handle_event(recv_monitor_message(monitor)["event"])
            else:
                self.at_rest = True
                zmq.zmq_poll([(socket, zmq.POLLIN), (monitor, zmq.POLLIN)], _STEP_MILLISECONDS)
                self.at_rest = False
        self._silent_seconds = 0.0
        self._counted_at = time.monotonic()
        self._ever_answered = True
        frames = [socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(socket.recv(copy=False))
        return parse_reply(frames)

    def hang_up(self) -> None:
        """Drop the connection. The next `send` or `receive` makes a new one."""
        sockets, self._sockets = self._sockets, None
        self._handshake_done = False
        if sockets is not None:
            socket, monitor = sockets
            socket.disable_monitor()
            socket.close(0)
            monitor.close(0)

    def close(self) -> None:
        self.hang_up()
        self._socket_set.close()

    def _open_sockets(self) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
        if self._sockets is None:
            socket = self._socket_set.open(zmq.DEALER)
            configure(socket, self._address)
            socket.routing_id = self._routing_id
            socket.rcvhwm = 0  # Only what has been asked for arrives.
            if self._key is not None:
                socket.curve_secretkey = self._key.secret
                socket.curve_publickey = self._key.public
                socket.curve_serverkey = self._key.peer
            self._sockets = socket, self._socket_set.open_monitor(socket, _EVENTS)
            try:
                socket.connect(self._address)
            except zmq.ZMQError as error:
                raise ConfigError(f"Could not connect to {self._address}: {error.strerror}.") from None
        return self._sockets

    def _handle_event(self, event: int) -> None:
        """Act on an event from the monitor. Any but a successful handshake raises, `ConnectionLost` to try again."""
        if event == zmq.Event.HANDSHAKE_SUCCEEDED:
            self._handshake_done = True
            self._hang_ups = 0
            return
        if self._handshake_done:
            self._losses += 1
        else:
            self._hang_ups += 1
        if event & _REFUSED or (self._hang_ups >= _HANG_UPS_TO_BLAME_KEY and not self._ever_answered):
            raise ConfigError(f"The server at {self._address} refuses this client. {self._key_advice()}")
        if self._losses > _MOST_LOSSES_A_WAIT:
            raise WorkerError(f"The server at {self._address} was lost {self._losses} times over one request.")
        if self._handshake_done:
            logger.warning("Lost the server at %s. Trying again for up to %g s.", self._address, self._timeout)
            self._warned = True
        self.hang_up()
        time.sleep(_RETRY_SECONDS)
        raise ConnectionLost

    def _count_silence(self) -> None:
        """Add to the time without an answer: warn once after a few seconds, and raise at the timeout."""
        now = time.monotonic()
        self._silent_seconds += min(now - self._counted_at, _LONGEST_GAP)
        self._counted_at = now
        if self._silent_seconds > self._timeout:
            cause = "Is `tensorgen serve` running there?"
            if self._hang_ups:
                cause = f"It hangs up on this client. {self._key_advice()}"
            elif self._handshake_done:
                cause = "It is connected, but may have been suspended."
            raise WorkerTimeout(f"The server at {self._address} has not answered for {self._timeout:g} s. {cause}")
        if self._silent_seconds > _SECONDS_TO_WARN and not self._warned:
            self._warned = True
            logger.warning("Waiting for the server at %s, for up to %g s.", self._address, self._timeout)

    def _key_advice(self) -> str:
        if self._key is None:
            return "It may need a key: pass key_file, the file ending in .client that the server made."
        return f"The key {self._key.path} is not the one that it made, or it takes no key."
