"""The two key files: the server's, and the one that it gives to its clients."""

from __future__ import annotations

import json
import logging
import os
import re
import stat
import tempfile
from dataclasses import dataclass, field
from typing import Any

import zmq
from zmq.utils import z85

from tensorgen.errors import ConfigError

logger = logging.getLogger("tensorgen")

VERSION = 1

_FORMAT = "tensorgen key"
_HEX_KEY = re.compile(r"[0-9a-f]{64}")
_MOST_BYTES = 4096


@dataclass(frozen=True)
class CurveKey:
    """The contents of a key file: one end's secret, and the public key of the only other end that it will talk to."""

    path: str
    secret: bytes = field(repr=False)
    peer: bytes

    @property
    def public(self) -> bytes:
        return _from_z85(zmq.curve_public(z85.encode(self.secret)))


def server_key(path: str) -> CurveKey:
    """Read a server's key file. If there is none, make it first, with the clients' key file beside it."""
    _require_curve()
    if not os.path.lexists(path):
        server_public, server_secret = zmq.curve_keypair()
        client_public, client_secret = zmq.curve_keypair()
        try:
            # The server's comes last, since once it is there the other is never made again.
            _write(f"{path}.client", "client", client_secret, server_public)
            _write(path, "server", server_secret, client_public)
        except OSError as error:
            raise ConfigError(f"The key file {path} cannot be made: {error.strerror}.") from None
        logger.warning("Made the key %s. Give its clients %s.client.", path, path)
    return read_key(path, "server")


def read_key(path: str, role: str) -> CurveKey:
    """Read the key file of a "server" or a "client", and warn if other users can read it."""
    _require_curve()
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            content = file.read(_MOST_BYTES)
    except OSError as error:
        raise ConfigError(f"The key file {path} cannot be read: {error.strerror}.") from None
    entries = _parse(path, content)
    if entries["role"] != role:
        cure = "Clients need the file beside it that ends in .client" if role == "client" else "Name the server's own"
        raise ConfigError(f"The key file {path} is not a {role}'s. {cure}.")
    if stat.S_ISREG(status.st_mode) and status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        logger.warning("Other users can read the key file %s. Run: chmod 600 %s", path, path)
    return CurveKey(path, bytes.fromhex(entries["secret"]), bytes.fromhex(entries["peer"]))


def _parse(path: str, content: bytes) -> dict[str, Any]:
    try:
        entries = json.loads(content)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict) or entries.get("format") != _FORMAT:
        raise ConfigError(f"{path} is not a key file from `tensorgen serve`.")
    if entries.get("version") != VERSION:
        raise ConfigError(
            f"The key file {path} has format version {entries.get('version')!r}, and this tensorgen reads version "
            f"{VERSION}. Upgrade tensorgen to use it."
        )
    if "role" not in entries or not all(_HEX_KEY.fullmatch(str(entries.get(name))) for name in ("secret", "peer")):
        raise ConfigError(f"The key file {path} is damaged.")
    return entries


def _write(path: str, role: str, secret: bytes, peer: bytes) -> None:
    """Write a key file, which has mode 0600 from its first byte and gets its name only once it is whole."""
    keys = {"secret": _from_z85(secret).hex(), "peer": _from_z85(peer).hex()}
    descriptor, temporary_path = tempfile.mkstemp(dir=os.path.dirname(os.path.abspath(path)), prefix=".tensorgen-key-")
    try:
        with os.fdopen(descriptor, "w") as file:
            print(json.dumps({"format": _FORMAT, "version": VERSION, "role": role, **keys}, indent=2), file=file)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    except BaseException:
        os.unlink(temporary_path)
        raise


def _from_z85(key: bytes) -> bytes:
    return bytes(z85.decode(key))


def _require_curve() -> None:
    if not zmq.has("curve"):
        raise ConfigError("This pyzmq was built without CURVE, so it cannot use a key. Install its wheel from PyPI.")
