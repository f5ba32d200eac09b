"""ZeroMQ sockets that can always be closed, even after an interrupt."""

from __future__ import annotations

import contextlib
import secrets
import threading

import zmq


class SocketSet:
    """A ZeroMQ context, and the sockets that were opened in it.

    Ending a context waits until all its sockets are closed. An interrupt can land after ZeroMQ has made a socket and
    before anybody has been given it, and that one is closed only when the interrupt's traceback is freed.
    """

    def __init__(self, io_threads: int = 1) -> None:
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context(io_threads)
        self._context.linger = 0
        self._sockets: list[zmq.Socket[bytes]] = []
        # How many calls of `open` have begun and not listed their socket.
        self._unlisted = 0

    def open(self, kind: int) -> zmq.Socket[bytes]:
        """A new socket, which drops its unsent messages when it is closed."""
        self._unlisted += 1
        self._sockets = [*(socket for socket in self._sockets if not socket.closed), self._context.socket(kind)]
        self._unlisted -= 1
        return self._sockets[-1]

    def open_monitor(self, socket: zmq.Socket[bytes], events: int) -> zmq.Socket[bytes]:
        """A new socket that receives these events of another."""
        address = f"inproc://{secrets.token_hex(8)}"
        monitor = self.open(zmq.PAIR)
        monitor.connect(address)
        socket.monitor(address, events)
        return monitor

    def close(self) -> None:
        """Close the sockets, the newest first, and end the context."""
        for socket in reversed(self._sockets):
            socket.close(0)
        if not self._unlisted:
            self._context.term()
            return
        with contextlib.suppress(RuntimeError):  # No thread starts while the interpreter exits.
            threading.Thread(target=self._context.term, name="tensorgen-close-sockets", daemon=True).start()
