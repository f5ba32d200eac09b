"""Which storage a path belongs to."""

from __future__ import annotations

import contextlib

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.storage.base import ByteRanges, FileList, ReadOptions, Storage
from tensorgen.storage.local import LocalStorage
from tensorgen.util.arrays import Bytes, Integers
from tensorgen.util.counters import ReadCounters
from tensorgen.util.file_names import url_scheme

#: By the scheme of their URLs. "" is for plain paths.
STORES: dict[str, Storage] = {"": LocalStorage()}


def storage_for(path: str) -> Storage:
    storage = STORES.get(url_scheme(path))
    if storage is None:
        raise ConfigError(f"{path} is a URL. tensorgen reads files: mount the storage, or copy them.")
    return storage


def read_file_ranges(path: str, offsets: Integers, sizes: Integers) -> list[Bytes]:
    """Some ranges of one file, for a caller that reads it only now and then."""
    storage = storage_for(path)
    file = FileList([path], np.array([storage.version(path)]), np.array([0]))
    with contextlib.closing(storage.range_reader(file, ReadOptions(isolated=False), ReadCounters())) as reader:
        reads = reader.read_ranges(ByteRanges(np.zeros_like(offsets), offsets, sizes))
        return [reads.read(number) for number in range(len(offsets))]
