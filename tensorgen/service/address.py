"""Where a server listens, and the options that the sockets at both ends share."""

from __future__ import annotations

import os
import re
from typing import Any

import zmq

from tensorgen.errors import ConfigError

_TCP = re.compile(r"tcp://(?P<host>\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>\*|[0-9]{1,5})", re.ASCII)
_LAST_PORT = 65535
_LONGEST_PATH = 103


def checked_address(address: Any, *, binding: bool) -> str:
    """Check an address, and return it with a socket's path made absolute. Only a server may bind to a wildcard."""
    if isinstance(address, str) and address.startswith("ipc://"):
        path = address.removeprefix("ipc://")
        if not path or path.startswith(("@", "*")) or "\0" in path:
            raise ConfigError(f"{address!r} must name a file, whose permissions then say who may connect.")
        path = os.path.abspath(os.path.expanduser(path))
        if len(os.fsencode(path)) > _LONGEST_PATH:
            raise ConfigError(f"A socket's path may have {_LONGEST_PATH} bytes, and {path} has more.")
        return f"ipc://{path}"
    match = _TCP.fullmatch(address) if isinstance(address, str) else None
    if match is None or (match["port"] != "*" and int(match["port"]) > _LAST_PORT):
        raise ConfigError(f"The address must be tcp://HOST:PORT or ipc://PATH, not {address!r}.")
    has_wildcard = match["host"] == "*" or match["port"] == "*" or int(match["port"]) == 0
    if has_wildcard and not binding:
        raise ConfigError(f"A client needs the server's own host and port, not {address!r}.")
    return str(address)


def socket_path(address: str) -> str | None:
    """The file that an `ipc://` address names, or None for any other address."""
    return address.removeprefix("ipc://") if address.startswith("ipc://") else None


def configure(socket: zmq.Socket[bytes], address: str) -> None:
    """Set the options that both ends share.

    With them the kernel finds a peer that has vanished within about half a minute, whatever the program is doing.
    """
    socket.linger = 0
    socket.ipv6 = "[" in address
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 10
    socket.tcp_keepalive_intvl = 5
    socket.tcp_keepalive_cnt = 4
    socket.tcp_maxrt = 30_000
