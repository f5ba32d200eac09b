"""Fetching a remote file's metadata before HDF5 asks for it.

HDF5 follows one pointer at a time, and the nodes of its trees lie scattered among the data, so a scan would wait for
thousands of requests in turn. This reads the pointers in the nodes that have arrived, and asks for what they lead to.
It knows the structures that HDF5 writes by default, with addresses of eight bytes. It only fills the cache of pages, so
whatever it misreads costs some requests and changes no result.
"""

from __future__ import annotations

import bisect
import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from tensorgen.faults import READ_ERRORS
from tensorgen.storage.remote.remote_file import RemoteFile
from tensorgen.storage.remote.scope import current_scope
from tensorgen.util.urls import Url

_ADDRESS = struct.Struct("<Q")
_SUPERBLOCK_VERSION_0, _ROOT_ADDRESS_AT = b"\x89HDF\r\n\x1a\n\x00", 64
#: A B-tree node's signature, what it indexes, its level and its number of children. Its keys and children follow.
_TREE = struct.Struct("<4sBBH16x")
_OF_GROUP, _OF_CHUNKS, _CHILDREN_OF_CHUNK_NODE = 0, 1, 64
#: A symbol table node's signature and number of entries. Each entry has an object header's address second.
_SYMBOLS, _SYMBOL_BYTES = struct.Struct("<4s2xH"), 40
#: An object header's version and size, and a message's type and size.
_HEADER, _MESSAGE = struct.Struct("<B7xI4x"), struct.Struct("<HH4x")
_LAYOUT, _CONTINUATION, _SYMBOL_TABLE = 0x08, 0x10, 0x11
_CHUNKED_LAYOUT = b"\x03\x02"
#: A local heap's signature, and the size and the address of its names.
_HEAP = struct.Struct("<4s4xQ8xQ")
# Enough for a group's node, and for most object headers and roots of chunk trees.
_NODE_BYTES = 4096
_LARGEST_HINT = 1 << 20

_FIRST_BYTES = 64 * 1024
# When HDF5 opens an object, so many of those after it in the file are explored, and so many nodes below each.
_OBJECTS_AHEAD, _NODES_AN_OBJECT = 24, 96


class _Pointer(NamedTuple):
    """Some bytes of metadata, and the function that finds the pointers in them."""

    address: int
    size: int
    pointers_in: Callable[[bytes], Iterator[_Pointer]] | None = None


class MetadataPrefetcher:
    """The prefetcher for one file, in the scope of one task. Making it begins to fetch what lies near the root."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._scope = current_scope()
        #: The object headers in the groups that HDF5 has listed, in file order, and those that have been explored.
        self._listed: list[int] = []
        self._explored: set[int] = set()
        self._follow(_Pointer(0, _FIRST_BYTES, _in_superblock), iter(range(_NODES_AN_OBJECT)))

    def on_read(self, offset: int, data: bytes) -> None:
        """Note a read of HDF5's, and ask for what it is likely to read next."""
        with contextlib.suppress(struct.error):
            if data.startswith(b"TREE"):
                for child in _children(data):
                    self._follow(child._replace(pointers_in=None), iter(range(1)))
            elif data.startswith(b"SNOD"):
                for header in _in_symbols(data):
                    bisect.insort(self._listed, header.address)
            elif (place := bisect.bisect_left(self._listed, offset)) < len(self._listed):
                self._explore(self._listed[place : place + _OBJECTS_AHEAD] if self._listed[place] == offset else [])

    def _explore(self, headers: list[int]) -> None:
        for address in headers:
            if address not in self._explored:
                self._explored.add(address)
                self._follow(_Pointer(address, _NODE_BYTES, _in_header), iter(range(_NODES_AN_OBJECT)))

    def _follow(self, pointer: _Pointer, budget: Iterator[int]) -> None:
        """Fetch what a pointer leads to, and so on from there, while the budget has any numbers left."""
        if next(budget, None) is not None:
            then = None if pointer.pointers_in is None else partial(self._follow_all, pointer.pointers_in, budget)
            with contextlib.suppress(*READ_ERRORS):
                self._file.prefetch(pointer.address, min(pointer.size, _LARGEST_HINT), self._scope, then)

    def _follow_all(
        self, pointers_in: Callable[[bytes], Iterator[_Pointer]], budget: Iterator[int], data: bytes
    ) -> None:
        with contextlib.suppress(struct.error):
            for pointer in pointers_in(data):
                self._follow(pointer, budget)


def _in_superblock(data: bytes) -> Iterator[_Pointer]:
    if data.startswith(_SUPERBLOCK_VERSION_0):
        yield _Pointer(_ADDRESS.unpack_from(data, _ROOT_ADDRESS_AT)[0], _NODE_BYTES, _in_header)


def _in_header(data: bytes) -> Iterator[_Pointer]:
    version, size = _HEADER.unpack_from(data)
    if version == 1:
        yield from _in_messages(data[_HEADER.size : _HEADER.size + size])


def _in_messages(data: bytes) -> Iterator[_Pointer]:
    at = 0
    while at < len(data):
        kind, size = _MESSAGE.unpack_from(data, at)
        body, at = data[at + _MESSAGE.size : at + _MESSAGE.size + size], at + _MESSAGE.size + size
        if kind == _CONTINUATION:
            address, length = struct.unpack_from("<QQ", body)
            yield _Pointer(address, length, _in_messages)
        elif kind == _SYMBOL_TABLE:
            tree, heap = struct.unpack_from("<QQ", body)
            yield _Pointer(heap, _HEAP.size, _in_heap)
            yield _Pointer(tree, _NODE_BYTES, _children)
        elif kind == _LAYOUT and body.startswith(_CHUNKED_LAYOUT):
            # Only the root of a chunk tree, since the dataset may not be one that is wanted.
            yield _Pointer(_ADDRESS.unpack_from(body, len(_CHUNKED_LAYOUT) + 1)[0], _NODE_BYTES)


def _in_heap(data: bytes) -> Iterator[_Pointer]:
    signature, size, address = _HEAP.unpack_from(data)
    if signature == b"HEAP":
        yield _Pointer(address, size)


def _children(data: bytes) -> Iterator[_Pointer]:
    """The nodes below a B-tree node. For a tree of chunks, `data` must be the whole node and no more."""
    signature, indexed, level, count = _TREE.unpack_from(data)
    if signature != b"TREE" or (indexed == _OF_CHUNKS and not level):
        return
    key_bytes = _ADDRESS.size
    if indexed == _OF_CHUNKS:
        key_bytes = (len(data) - _TREE.size - _CHILDREN_OF_CHUNK_NODE * _ADDRESS.size) // (_CHILDREN_OF_CHUNK_NODE + 1)
    pointers_in = None if indexed != _OF_GROUP else _children if level else _in_symbols
    for number in range(count if key_bytes > 0 else 0):
        (address,) = _ADDRESS.unpack_from(data, _TREE.size + key_bytes + number * (key_bytes + _ADDRESS.size))
        yield _Pointer(address, max(len(data), _NODE_BYTES), pointers_in)


def _in_symbols(data: bytes) -> Iterator[_Pointer]:
    signature, count = _SYMBOLS.unpack_from(data)
    for number in range(count if signature == b"SNOD" else 0):
        (address,) = _ADDRESS.unpack_from(data, _SYMBOLS.size + number * _SYMBOL_BYTES + _ADDRESS.size)
        yield _Pointer(address, _NODE_BYTES, _in_header)


def prefetch_first_metadata(paths: Iterable[str]) -> None:
    """Begin to fetch the metadata near the root of each of these files that is remote, since it will soon be opened."""
    for path in paths:
        if isinstance(path, Url) and path.version is not None and not path.is_missing:
            MetadataPrefetcher(RemoteFile(path))
