"""Reading large spans of local files in threads, for disks and mounts on which each read waits long."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tensorgen.storage.local_reader import read_fully
from tensorgen.storage.span_reader import Fetcher
from tensorgen.util.arrays import Bytes

_THREADS = 16


class LocalFetcher(Fetcher):
    """The `Fetcher` of local files. Each read opens its file anew, so that the threads share nothing."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        #: By process, since a fork has none of its parent's threads.
        self._threads: dict[int, ThreadPoolExecutor] = {}

    def start(self, file: int, start: int, stop: int) -> Future[Bytes]:
        if os.getpid() not in self._threads:
            self._threads = {os.getpid(): ThreadPoolExecutor(_THREADS, "tensorgen-reads")}
        return self._threads[os.getpid()].submit(_read, self._paths[file], start, stop)

    def wait(self, answer: Future[Bytes]) -> Bytes:
        return answer.result()

    def close(self) -> None:
        if threads := self._threads.pop(os.getpid(), None):
            threads.shutdown(wait=False, cancel_futures=True)


def _read(path: str, start: int, stop: int) -> Bytes:
    data = np.empty(stop - start, np.uint8).data
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        read_fully(descriptor, start, data)
    finally:
        os.close(descriptor)
    return data
