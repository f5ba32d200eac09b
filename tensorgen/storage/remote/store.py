"""The storage of URLs."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from typing import BinaryIO, cast

from tensorgen.storage.base import FileList, FileVersion, RangeReader, ReadOptions, Storage
from tensorgen.storage.remote import event_loop
from tensorgen.storage.remote.listing import list_objects
from tensorgen.storage.remote.objects import content_key, is_versioned, look_up_all, start_reading, version_of
from tensorgen.storage.remote.remote_file import RemoteFile
from tensorgen.storage.remote.scope import current_scope
from tensorgen.storage.span_reader import Fetcher, SpanReader
from tensorgen.util.arrays import Bytes
from tensorgen.util.counters import ReadCounters
from tensorgen.util.urls import as_url

_SECOND = 10**9
# As the time of a file's last change, it keeps the index of that file from being cached.
_NEVER_SETTLED = (1 << 63) - 1


class RemoteStorage(Storage):
    """The storage of S3, GCS, Azure, the Hugging Face hub and web servers.

    An object is looked up once, and every read is conditional on that version. So asking for its version again costs
    no request, and gives another only once a read has found the object changed.
    """

    is_remote = True

    def list_files(self, pattern: str) -> list[str]:
        return list(list_objects(as_url(pattern)))

    def look_up(self, paths: Iterable[str]) -> None:
        look_up_all(map(as_url, paths))

    def version(self, path: str) -> FileVersion:
        url = as_url(path)
        version = version_of(url)
        number = int.from_bytes(content_key(url)[:7], "little")
        changed = (0 if version.etag else version.modified * _SECOND) if is_versioned(version) else _NEVER_SETTLED
        return FileVersion(number, version.size, int(url.is_replaced), changed)

    def source_for_h5py(self, path: str) -> BinaryIO:
        return cast(BinaryIO, RemoteFile(as_url(path)))

    def range_reader(self, files: FileList, options: ReadOptions, counters: ReadCounters) -> RangeReader:
        return SpanReader(_ObjectFetcher(files), files.sizes, options.read_size)


class _ObjectFetcher(Fetcher):
    """The `Fetcher` of objects, by requests in the current scope."""

    def __init__(self, files: FileList) -> None:
        self._paths = files.paths

    def start(self, file: int, start: int, stop: int) -> Future[Bytes]:
        return start_reading(as_url(self._paths[file]), start, stop, current_scope())

    def wait(self, answer: Future[Bytes]) -> Bytes:
        return event_loop.wait(answer, current_scope())
