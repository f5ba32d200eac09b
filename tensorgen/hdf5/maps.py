"""Memory maps of the shards, from which small rows are gathered with no system call.

Touching a mapped file that has shrunk raises SIGBUS, so only a worker, which can be replaced, maps files.
"""

from __future__ import annotations

import contextlib
import mmap
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgen.hdf5.files import Stamp
from tensorgen.hdf5.handles import Handles, descriptor_limit
from tensorgen.hdf5.index import Integers

_MOST_MAPS = 8192


class Maps:
    """Maps shards as they are first needed, up to a number and a size. The rest are never mapped."""

    def __init__(self, handles: Handles, most_bytes: int) -> None:
        self._handles = handles
        self._spare_bytes = most_bytes
        self._most = min(descriptor_limit() // 2, _MOST_MAPS)  # Each map holds a descriptor.
        self._maps: dict[int, NDArray[np.uint8]] = {}
        self._addresses = np.zeros(len(handles.index), np.int64)
        self._tried = np.zeros(len(handles.index), bool)
        self._low = self._high = 0
        self._views: dict[int, NDArray[Any]] = {}

    def addresses(self, shards: Integers) -> Integers:
        """Where each of these shards is mapped, or 0."""
        if not self._tried[shards].all():
            for shard in np.unique(shards[~self._tried[shards]]).tolist():
                self._map(shard)
        return self._addresses[shards]

    def gather(self, addresses: Integers, size: int) -> NDArray[Any]:
        """`size` bytes from each address, all of which must lie within maps.

        One view spans all the maps, with an element starting at each byte, so a batch is one NumPy call
        however many shards it touches. The scan has checked every offset against its file's size.
        """
        view = self._views.get(size)
        if view is None:
            interface = {
                "data": (self._low, True),
                "shape": (self._high - self._low - size + 1,),
                "strides": (1,),
                "typestr": f"|V{size}",
                "version": 3,
            }
            view = self._views[size] = np.asarray(SimpleNamespace(__array_interface__=interface))
        return view[addresses - self._low]

    def forget(self, shard: int) -> None:
        self._addresses[shard] = 0
        self._maps.pop(shard, None)

    def close(self) -> None:
        self._addresses[:] = 0
        self._maps.clear()

    def _map(self, shard: int) -> None:
        self._tried[shard] = True
        size = Stamp(*self._handles.index.stamps[shard].tolist()).size
        if len(self._maps) >= self._most or size > self._spare_bytes:
            return
        with contextlib.suppress(OSError, ValueError):  # It is then read with pread, which will say why not.
            mapped = mmap.mmap(self._handles.descriptor(shard), size, access=mmap.ACCESS_READ)
            self._maps[shard] = np.frombuffer(mapped, np.uint8)
            self._addresses[shard] = address = self._maps[shard].ctypes.data
            self._spare_bytes -= size
            self._low, self._high = min(self._low or address, address), max(self._high, address + size)
            self._views.clear()
