"""The files in which what scans have found is kept. They are disposable: whatever goes wrong, there is a new scan."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import deflate
import h5py

from tensorgen.codecs.registry import CODECS
from tensorgen.storage.base import FileVersion
from tensorgen.util.arrays import Bytes
from tensorgen.util.file_locks import locked
from tensorgen.util.sizes import GiB

logger = logging.getLogger("tensorgen")

# Raise this whenever a scan would record something else for the same file.
_FORMAT = 10
_KEY_DIGITS = 32
_HEX_DIGIT = "[0-9a-f]"
_MOST_BYTES = 2 * GiB
_SECOND = 10**9
# A file's times move in ticks, so one that changed within the last tick could change again unseen.
_FINE_TICK, _COARSE_TICK = _SECOND // 100, 2 * _SECOND


def cache_folder() -> Path:
    if chosen := os.environ.get("TENSORGEN_CACHE"):
        return Path(os.path.expanduser(chosen))
    usual = "~/Library/Caches" if sys.platform == "darwin" else os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(usual), "tensorgen")


class CacheFile:
    """One file of the cache, named by a digest of `subject`. Its first line has that, and a checksum of the rest."""

    def __init__(self, subject: object) -> None:
        readers = [h5py.version.hdf5_version, sorted(CODECS)]  # They decide what is read directly.
        self._key = hashlib.sha256(json.dumps([_FORMAT, readers, subject]).encode()).hexdigest()[:_KEY_DIGITS]
        self.path = cache_folder() / f"{self._key}.index"
        self._began = time.time_ns()

    def read(self) -> memoryview:
        """What was written. Raises `OSError` or `ValueError` if that is absent or damaged."""
        content = self.path.read_bytes()
        body = memoryview(content)[content.find(b"\n") + 1 :]
        if not content.startswith(self._first_line(body)):
            raise ValueError("it is damaged")
        with contextlib.suppress(OSError):
            os.utime(self.path)
        return body

    def write(self, body: Bytes) -> None:
        try:
            self._replace(self._first_line(body) + body)
            self._prune()
        except OSError as error:
            logger.info("The index is not cached, since %s cannot be written: %s", self.path.parent, error)

    def is_settled(self, version: FileVersion) -> bool:
        """Whether a version that was seen since this was made can be trusted to change if its file does."""
        return self._began - version.changed > (_FINE_TICK if version.changed % _SECOND else _COARSE_TICK)

    @contextlib.contextmanager
    def alone(self, seconds: float) -> Iterator[None]:
        """Wait up to `seconds` until no other process is in such a block for this file."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # The folder cannot be written, or has no locks.
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                stack.enter_context(locked(self.path.with_suffix(".lock"), seconds))
            yield

    def _first_line(self, body: Bytes) -> bytes:
        return f"tensorgen index {self._key} {deflate.crc32(body):08x}\n".encode()

    def _replace(self, content: bytes) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary_path = tempfile.mkstemp(dir=self.path.parent, prefix=self._key, suffix=".index")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            os.replace(temporary_path, self.path)
        except BaseException:
            os.unlink(temporary_path)
            raise

    def _prune(self) -> None:
        """Remove the least recently used cache files, past a total size."""
        files = [(path.stat(), path) for path in self.path.parent.glob(_HEX_DIGIT * _KEY_DIGITS + "*.index")]
        total = 0
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            total += status.st_size
            if total > _MOST_BYTES and path != self.path:
                path.unlink(missing_ok=True)
                path.with_suffix(".lock").unlink(missing_ok=True)
