"""An object as a file for h5py, whose many small reads are answered from cached pages."""

from __future__ import annotations

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from tensorgen.storage.remote import event_loop
from tensorgen.storage.remote.objects import content_key, is_versioned, start_reading, version_of
from tensorgen.storage.remote.scope import RequestScope, current_scope
from tensorgen.util.arrays import Bytes
from tensorgen.util.sizes import KiB, MiB
from tensorgen.util.urls import Url

_PAGE_BYTES = 16 * KiB
# A read that must wait fetches at least the first size. One that follows cached pages fetches as many again, so that a
# file which is read from end to end takes ever larger requests, up to the second size.
_LEAST_BYTES, _MOST_BYTES = 64 * KiB, 4 * MiB
_CACHED_BYTES = 64 * MiB


class _Page(NamedTuple):
    """A page, as a part of the answer to a request that may still be under way."""

    answer: Future[Bytes]
    start: int

    @property
    def has_failed(self) -> bool:
        return self.answer.done() and (self.answer.cancelled() or self.answer.exception() is not None)


# The pages of all files that this process reads through h5py, by content key and number, the least recently used first.
_pages: OrderedDict[tuple[object, int], _Page] = OrderedDict()
_pages_lock = threading.RLock()


def forget_pages() -> None:
    with _pages_lock:
        _pages.clear()


class RemoteFile(io.RawIOBase):
    """A read-only file object over one version of an object."""

    def __init__(self, url: Url) -> None:
        version = version_of(url)
        self.size = version.size
        #: Called with the offset and the bytes of each small read.
        self.on_read: Callable[[int, bytes], None] | None = None
        self._url = url
        self._key: object = content_key(url) if is_versioned(version) else (content_key(url), url.access)
        self._position = 0

    def __repr__(self) -> str:
        return str(self._url)  # h5py makes this the file's name.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target, scope, start = memoryview(buffer).cast("B"), current_scope(), self._position
        size = max(min(len(target), self.size - start), 0)
        if size > _MOST_BYTES:
            self._read_large(start, target[:size], scope)
        elif size:
            data = target[:size] = self._read_small(start, size, scope)
            if self.on_read is not None:
                self.on_read(start, data)
        self._position += size
        return size

    def prefetch(self, start: int, size: int, scope: RequestScope, then: Callable[[bytes], None] | None = None) -> None:
        """Begin to fetch some bytes. If they arrive, `then` is called with them, in any thread."""
        size = min(size, self.size - start, _MOST_BYTES)
        if start < 0 or size <= 0 or not scope.is_open or scope.failure is not None:
            return
        pages = self._pages(start, size, 0, scope)

        def continue_when_arrived(_: object = None) -> None:
            if unfinished := [page for page in pages if not page.answer.done()]:
                unfinished[0].answer.add_done_callback(continue_when_arrived)
            elif then is not None and not any(page.has_failed for page in pages):
                then(_joined(pages, start, size))

        continue_when_arrived()

    def _read_small(self, start: int, size: int, scope: RequestScope) -> bytes:
        while True:
            pages = self._pages(start, size, _LEAST_BYTES, scope)
            try:
                for page in pages:
                    event_loop.wait(page.answer, scope)
            except CancelledError:  # The request was another thread's, whose task has ended.
                continue
            return _joined(pages, start, size)

    def _read_large(self, start: int, target: memoryview, scope: RequestScope) -> None:
        """Fill a target from several requests at a time, past the cache."""
        for low in range(0, len(target), _CACHED_BYTES):
            high = min(low + _CACHED_BYTES, len(target))
            parts = [slice(at, min(at + _MOST_BYTES, high)) for at in range(low, high, _MOST_BYTES)]
            answers = [start_reading(self._url, start + part.start, start + part.stop, scope) for part in parts]
            for part, answer in zip(parts, answers, strict=True):
                target[part] = event_loop.wait(answer, scope)

    def _pages(self, start: int, size: int, least_bytes: int, scope: RequestScope) -> list[_Page]:
        """The pages that hold a range. Those that are not cached are asked for."""
        numbers = range(start // _PAGE_BYTES, -(-(start + size) // _PAGE_BYTES))
        pages = []
        with _pages_lock:
            for number in numbers:
                if not self._has(number):
                    self._request(number, max(numbers.stop - number, least_bytes // _PAGE_BYTES), scope)
                _pages.move_to_end((self._key, number))
                pages.append(_pages[self._key, number])
            while len(_pages) > _CACHED_BYTES // _PAGE_BYTES:
                _pages.popitem(last=False)
        return pages

    def _has(self, number: int) -> bool:
        page = _pages.get((self._key, number))
        return page is not None and not page.has_failed

    def _request(self, first: int, least_count: int, scope: RequestScope) -> None:
        """Ask for pages from `first` on: at least so many, or as many as are cached just before it."""
        most = _MOST_BYTES // _PAGE_BYTES
        count = max(next((back for back in range(most) if not self._has(first - back - 1)), most), least_count)
        count = next((ahead for ahead in range(1, count) if self._has(first + ahead)), count)
        start, stop = first * _PAGE_BYTES, min((first + count) * _PAGE_BYTES, self.size)
        answer = start_reading(self._url, start, stop, scope)
        for number, at in enumerate(range(0, stop - start, _PAGE_BYTES), first):
            _pages[self._key, number] = _Page(answer, at)


def _joined(pages: list[_Page], start: int, size: int) -> bytes:
    """The bytes of a range, from the pages that hold it."""
    parts = [memoryview(page.answer.result())[page.start : page.start + _PAGE_BYTES] for page in pages]
    parts[-1] = parts[-1][: (start + size - 1) % _PAGE_BYTES + 1]
    parts[0] = parts[0][start % _PAGE_BYTES :]
    return b"".join(parts)
