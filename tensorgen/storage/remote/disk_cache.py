"""The disk cache: pages of objects as files in a folder, which workers and programs share.

A page is named by its object's content and has a checksum, so whatever happens to the folder, a read is right or is a
miss. An epoch reads every page once, and evicting the least recently used would then keep none until it is needed
again. So a loader evicts only pages that nobody has used since it began, and otherwise stops adding.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shutil
from functools import lru_cache

import deflate

from tensorgen.settings import DiskCacheSettings
from tensorgen.util.arrays import Bytes
from tensorgen.util.file_locks import locked
from tensorgen.util.sizes import GiB, KiB

logger = logging.getLogger("tensorgen")

PAGE_BYTES = 256 * KiB

_CHECKSUM_BYTES = 4
_PAGE_NAME = re.compile(r"[0-9a-f]{32}-\d+")
# This file has the pages' total size, and a checksum. Whoever holds its lock may add pages and remove them.
_SIZE_FILE = "size"
_SIZE_FILE_BYTES = 8 + _CHECKSUM_BYTES
_LOCK_SECONDS = 5
# Making room takes a look at every page, so it frees this share of the limit at once.
_FREED_SHARE = 0.1
# So much of the disk is left free: this size or this share, whichever is less.
_SPARE_BYTES, _SPARE_SHARE = 1 * GiB, 0.02


class DiskCache:
    """One process's access to a disk cache."""

    def __init__(self, settings: DiskCacheSettings) -> None:
        #: Whether it has stopped adding pages, for lack of room or because the folder cannot be written.
        self.is_full = False
        self._settings = settings
        self._lock_seconds: float = _LOCK_SECONDS
        self._folder = os.path.join(settings.folder, "tensorgen-pages")

    def get(self, key: bytes, number: int) -> Bytes | None:
        """A page of the object with this content key, unless it is absent or damaged."""
        path = self._path(key, number)
        try:
            with open(path, "rb", buffering=0) as file:
                content = memoryview(file.read(_CHECKSUM_BYTES + PAGE_BYTES))
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        page = content[_CHECKSUM_BYTES:]
        return page if page and content[:_CHECKSUM_BYTES] == _checksum(os.path.basename(path), page) else None

    def put(self, key: bytes, number: int, page: Bytes) -> None:
        """Keep a page, if there is room."""
        if self.is_full:
            return
        try:
            os.makedirs(self._folder, mode=0o700, exist_ok=True)
            with locked(os.path.join(self._folder, _SIZE_FILE), self._lock_seconds) as size_file:
                # Its holder may be suspended, or evicting from a large cache. Until that ends, no page waits for it.
                self._lock_seconds = 0 if size_file is None else _LOCK_SECONDS
                self.is_full = size_file is not None and not self._add(size_file, self._path(key, number), page)
        except OSError as error:
            logger.info("Nothing more is added to the disk cache in %s: %s", self._settings.folder, error)
            self.is_full = True

    def _add(self, size_file: int, path: str, page: Bytes) -> bool:
        """Write a page and count it, with the size file locked. The result is whether there was room."""
        size = _CHECKSUM_BYTES + len(page)
        is_new = not os.path.exists(path)
        total, disk = _read_total(size_file), shutil.disk_usage(self._folder)
        on_disk = disk.free - min(_SPARE_BYTES, int(disk.total * _SPARE_SHARE))
        if total is None or (is_new and size > min(self._settings.size - total, on_disk)):
            total, limit = self._make_room(size, on_disk)
            _write_total(size_file, total)
            if total + size > limit:
                return False
        # It is counted first, so that a process which is killed here leaves the total too high and never too low.
        _write_total(size_file, total + size if is_new else total)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        unfinished = os.path.join(self._folder, "unfinished")
        with open(unfinished, "wb") as file:
            file.writelines([_checksum(os.path.basename(path), page), page])
        os.replace(unfinished, path)
        return True

    def _make_room(self, size: int, on_disk: int) -> tuple[int, int]:
        """Count the pages afresh and, unless `size` more fits, evict old ones. Returns their total, and its limit."""
        pages = sorted(
            (status.st_mtime, status.st_size, os.path.join(folder, name))
            for folder, _, names in os.walk(self._folder)
            for name in filter(_PAGE_NAME.fullmatch, names)
            for status in [os.stat(os.path.join(folder, name))]
        )
        total = sum(page_size for _, page_size, _ in pages)
        limit = min(self._settings.size, total + on_disk)
        if total + size > limit:
            for last_used, page_size, path in pages:
                if last_used >= self._settings.began or total + size <= limit * (1 - _FREED_SHARE):
                    break
                os.unlink(path)
                total -= page_size
        return total, limit

    def _path(self, key: bytes, number: int) -> str:
        return os.path.join(self._folder, f"{(key[0] + number) % 256:02x}", f"{key.hex()}-{number}")


@lru_cache(16)
def disk_cache_for(settings: DiskCacheSettings) -> DiskCache:
    return DiskCache(settings)


def _checksum(name: str, content: Bytes) -> bytes:
    return int(deflate.crc32(content, deflate.crc32(name.encode()))).to_bytes(_CHECKSUM_BYTES, "little")


def _read_total(size_file: int) -> int | None:
    content = os.pread(size_file, _SIZE_FILE_BYTES, 0)
    total, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return int.from_bytes(total, "little") if total and checksum == _checksum(_SIZE_FILE, total) else None


def _write_total(size_file: int, total: int) -> None:
    content = total.to_bytes(_SIZE_FILE_BYTES - _CHECKSUM_BYTES, "little")
    os.pwrite(size_file, content + _checksum(_SIZE_FILE, content), 0)
