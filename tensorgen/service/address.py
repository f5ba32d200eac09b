"""Where a server listens, and the options that the sockets at both ends share."""

from __future__ import annotations

import os
import re
from typing import Any

import zmq

from tensorgen.errors import ConfigError

_TCP = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(\*|[0-9]{1,5})", re.ASCII)
_LAST_PORT = 65535
_LONGEST_PATH = 103


def checked_address(address: Any, *, binding: bool) -> str:
    """The address, with a socket's path made absolute."""
    if isinstance(address, str) and address.startswith("ipc://"):
        path = address.removeprefix("ipc://")
        if not path or path.startswith(("@", "*")) or "\0" in path:
            raise ConfigError(f"{address!r} must name a file, whose permissions then say who may connect.")
        path = os.path.abspath(os.path.expanduser(path))
        if len(os.fsencode(path)) > _LONGEST_PATH:
            raise ConfigError(f"A socket's path may have {_LONGEST_PATH} bytes, and {path} has more.")
        return f"ipc://{path}"
    match = _TCP.fullmatch(address) if isinstance(address, str) else None
    if match is None or (match[2] != "*" and int(match[2]) > _LAST_PORT):
        raise ConfigError(f"The address must be tcp://HOST:PORT or ipc://PATH, not {address!r}.")
    if not binding and (match[1] == "*" or not match[2].strip("*0")):
        raise ConfigError(f"A client needs the server's own host and port, not {address!r}.")
    return str(address)


def socket_path(address: str) -> str | None:
    return address.removeprefix("ipc://") if address.startswith("ipc://") else None


def configure(socket: zmq.Socket[bytes], address: str) -> None:
    """The kernel finds a peer that has vanished within about half a minute, whatever the program is doing."""
    socket.linger = 0
    socket.ipv6 = "[" in address
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 10
    socket.tcp_keepalive_intvl = 5
    socket.tcp_keepalive_cnt = 4
    socket.tcp_maxrt = 30_000
