"""Which storage a path belongs to."""

from __future__ import annotations

import contextlib

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.storage.base import ByteRanges, FileList, ReadOptions, Storage
from tensorgen.storage.local import LocalStorage
from tensorgen.storage.remote.clients import SCHEMES
from tensorgen.storage.remote.store import RemoteStorage
from tensorgen.util.arrays import Bytes, Integers
from tensorgen.util.counters import ReadCounters
from tensorgen.util.urls import url_scheme, without_secrets

#: By the scheme of their URLs. "" is for plain paths.
STORES: dict[str, Storage] = {"": LocalStorage()} | dict.fromkeys(SCHEMES, RemoteStorage())


def storage_for(path: str) -> Storage:
    storage = STORES.get(url_scheme(path))
    if storage is None:
        known = ", ".join(f"{scheme}://" for scheme in STORES if scheme)
        raise ConfigError(f"{without_secrets(path)} is a URL of none of the kinds that are read: {known}.")
    return storage


def read_file_ranges(path: str, offsets: Integers, sizes: Integers) -> list[Bytes]:
    """Some ranges of one file, for a caller that reads it only now and then."""
    storage = storage_for(path)
    file = FileList([path], np.array([storage.version(path)]), np.array([0]))
    with contextlib.closing(storage.range_reader(file, ReadOptions(isolated=False), ReadCounters())) as reader:
        reads = reader.read_ranges(ByteRanges(np.zeros_like(offsets), offsets, sizes))
        return [reads.read(number) for number in range(len(offsets))]
