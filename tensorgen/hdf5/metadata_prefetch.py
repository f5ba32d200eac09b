"""Fetching a remote file's metadata before HDF5 asks for it.

HDF5 follows one pointer at a time, and the nodes of its trees lie scattered among the data, so a scan would wait for
thousands of requests in turn. This reads the pointers in the nodes that have arrived, and asks for what they lead to.
It only fills the cache of pages, so whatever it misreads costs some requests and changes no result.
"""

from __future__ import annotations

import bisect
import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tensorgen.faults import READ_ERRORS
from tensorgen.hdf5.metadata_pointers import Pointer, children_of, in_superblock, members_in, object_header
from tensorgen.storage.remote.remote_file import RemoteFile
from tensorgen.storage.remote.scope import current_scope
from tensorgen.util.sizes import KiB, MiB
from tensorgen.util.urls import Url

_FIRST_BYTES, _LARGEST_PREFETCH = 64 * KiB, 1 * MiB
# When HDF5 opens an object, so many of those after it in the file are explored, and so many nodes below each.
_OBJECTS_AHEAD, _NODES_AN_OBJECT = 24, 96
_FILES_AHEAD = 32

_PointerFinder = Callable[[bytes], Iterator[Pointer]]


class MetadataPrefetcher:
    """The prefetcher for one file, in the scope of one task. Making it begins to fetch what lies near the root."""

    def __init__(self, file: RemoteFile, first_bytes: int = _FIRST_BYTES) -> None:
        self._file = file
        self._scope = current_scope()
        #: The object headers in the groups that HDF5 has listed, in file order, and those that have been explored.
        self._listed: list[int] = []
        self._explored: set[int] = set()
        #: By address, how to find the children of the inner nodes that HDF5 is about to read.
        self._inner_nodes: dict[int, _PointerFinder] = {}
        self._follow(Pointer(0, first_bytes, in_superblock), iter(range(_NODES_AN_OBJECT)))

    def on_read(self, offset: int, data: bytes) -> None:
        """Note a read of HDF5's, and ask for what it is likely to read next."""
        with contextlib.suppress(struct.error):
            finder = self._inner_nodes.pop(offset, None)
            for child in (finder if finder and data.startswith(b"BTIN") else children_of)(data):
                if child.pointers_in is not None:
                    self._inner_nodes[child.address] = child.pointers_in
                self._follow(child._replace(pointers_in=None), iter(range(1)))
            for header in members_in(data):
                bisect.insort(self._listed, header.address)
        place = bisect.bisect_left(self._listed, offset)
        if self._listed[place : place + 1] == [offset]:
            self._explore(self._listed[place : place + _OBJECTS_AHEAD])

    def _explore(self, headers: list[int]) -> None:
        for address in headers:
            if address not in self._explored:
                self._explored.add(address)
                self._follow(object_header(address), iter(range(_NODES_AN_OBJECT)))

    def _follow(self, pointer: Pointer, budget: Iterator[int]) -> None:
        """Fetch what a pointer leads to, and so on from there, while the budget has any numbers left."""
        if pointer.address < self._file.size and next(budget, None) is not None:
            then = None if pointer.pointers_in is None else partial(self._follow_all, pointer.pointers_in, budget)
            with contextlib.suppress(*READ_ERRORS):
                self._file.prefetch(pointer.address, min(pointer.size, _LARGEST_PREFETCH), self._scope, then)

    def _follow_all(self, pointers_in: _PointerFinder, budget: Iterator[int], data: bytes) -> None:
        with contextlib.suppress(struct.error):
            for pointer in pointers_in(data):
                self._follow(pointer, budget)


def with_prefetch(paths: Sequence[str | None], whole_up_to: int = 0) -> Iterator[int]:
    """Yield the number of each file that is about to be opened, while the start of the next remote ones is fetched.

    That is the metadata near its root or, for a file of up to `whole_up_to` bytes, all of it. None stands for a file
    that will not be opened.
    """
    begun: set[str] = set()
    for number in range(-_FILES_AHEAD, len(paths)):
        path = paths[number + _FILES_AHEAD] if number + _FILES_AHEAD < len(paths) else None
        if isinstance(path, Url) and path.version is not None and not path.is_missing and path not in begun:
            begun.add(path)
            file = RemoteFile(path)
            is_small = file.size <= min(whole_up_to, _LARGEST_PREFETCH)
            MetadataPrefetcher(file, file.size if is_small else _FIRST_BYTES)
        if number >= 0:
            yield number
