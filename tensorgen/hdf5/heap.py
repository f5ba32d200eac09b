"""Finding variable-length rows and text in HDF5's global heap.

Such a dataset stores a reference for each element: its length, the address of a heap collection, and an object's index
in that. A collection has a header, and then objects end to end, each with a header of its own. So finding one object
means walking its collection, and the result of that walk is kept.
"""

from __future__ import annotations

import struct

import numpy as np

from tensorgen import kernels
from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError, cause_of
from tensorgen.storage.base import ByteRanges, RangeReader
from tensorgen.util.arrays import Array, Bytes, Integers, starts_of

#: A reference as a dataset stores it, in a file whose addresses take eight bytes.
REFERENCE = np.dtype([("length", "<u4"), ("address", "<i8"), ("index", "<u4")])

# A collection's signature with its version, and its size. Then the first object's index and size.
_HEADERS = struct.Struct("<5s3xQH6xQ")
_SIGNATURE = b"GCOL\x01"
_HEADER_BYTES = 16
_LEAST_COLLECTION = 4096
_MOST_OBJECTS_A_COLLECTION = 1 << 16
# Past so many rows of 16 bytes, the table starts afresh.
_MOST_TABLE_ROWS = 1 << 22
_NO_OBJECT = -1
_NO_KEY = -1

_NO_COLLECTION = Cause(FaultKind.DAMAGED, "the file is damaged: the heap that holds its value is missing or malformed")
_NOT_IN_COLLECTION = Cause(FaultKind.DAMAGED, "the file is damaged: its value is not in the heap, at its stated length")


class GlobalHeap:
    """One process's record of where the heap objects of some files lie. It reads a collection on first use."""

    def __init__(self, files: RangeReader, file_sizes: Integers) -> None:
        self._files = files
        self._file_sizes = file_sizes
        self._file_starts = starts_of(file_sizes)
        #: For each collection, its first row in the table. Its key is its address, were the files laid end to end.
        self._first_rows = {_NO_KEY: 0}
        #: A collection has a row for each index, with that object's offset and size. No object has the index 0, so
        #: that row has the highest index. The table's own first row stands for a collection with no objects.
        self._table = np.zeros((1, 2), np.int64)
        self._rows_used = 1
        self._found = np.empty((_MOST_OBJECTS_A_COLLECTION, 3), np.int64)

    def locate(self, files: Integers, references: Array, element_bytes: int) -> tuple[ByteRanges, dict[int, Cause]]:
        """The bytes of each reference's value, and the cause for each that cannot be found. Those get no bytes."""
        if self._rows_used > _MOST_TABLE_ROWS:
            self._first_rows, self._rows_used = {_NO_KEY: 0}, 1
        addresses = references["address"]
        sizes = references["length"].astype(np.int64) * element_bytes
        sizes[addresses == 0] = 0  # It was never written.
        is_in_file = (sizes > 0) & (addresses > 0) & (addresses <= self._file_sizes[files] - _HEADERS.size)
        keys = np.where(is_in_file, self._file_starts[files] + addresses, _NO_KEY).tolist()
        unreadable = {_NO_KEY: _NO_COLLECTION}
        try:
            first_rows = np.fromiter(map(self._first_rows.__getitem__, keys), np.int64, len(keys))
        except KeyError:
            wanted_bytes = dict.fromkeys(sorted(set(keys) - self._first_rows.keys()), 0)
            for key, size in zip(keys, sizes.tolist(), strict=True):
                if key in wanted_bytes:
                    wanted_bytes[key] += size + _HEADERS.size
            unreadable |= self._add_collections(list(wanted_bytes), list(wanted_bytes.values()))
            first_rows = np.array([self._first_rows.get(key, 0) for key in keys], np.int64)
        indexes = references["index"]
        is_listed = (indexes > 0) & (indexes <= self._table[first_rows, 0])
        offsets, stored_sizes = self._table[first_rows + np.where(is_listed, indexes, 0)].T
        failed = np.flatnonzero((sizes > 0) & ~(is_listed & (stored_sizes == sizes)))
        sizes[failed] = 0
        causes = {number: unreadable.get(keys[number], _NOT_IN_COLLECTION) for number in failed.tolist()}
        return ByteRanges(files, np.where(sizes > 0, offsets, 0), sizes), causes

    def _add_collections(self, keys: list[int], wanted_bytes: list[int]) -> dict[int, Cause]:
        """Walk the collections with these keys, and give the cause for each that cannot be read.

        Each holds at least its `wanted_bytes`, which will be read next, and so are fetched with its header.
        """
        files = self._file_starts.searchsorted(keys, "right") - 1
        headers = ByteRanges(files, keys - self._file_starts[files], np.full(len(keys), _HEADERS.size))
        unreadable, first_objects, remainders = {}, {}, []
        likely_sizes = np.minimum(np.add(wanted_bytes, _LEAST_COLLECTION), self._file_sizes[files] - headers.offsets)
        with self._files.prefetch([headers._replace(sizes=likely_sizes)]):
            reads = self._files.read_ranges(headers)
            for number, key in enumerate(keys):
                try:
                    place = files.item(number), headers.offsets.item(number)
                    first_objects[key], remainder = self._parse_headers(reads.view(number), *place)
                    remainders.append(remainder)
                except READ_ERRORS as error:
                    unreadable[key] = cause_of(error)
        ranges = ByteRanges(*np.array(remainders, np.int64).reshape(-1, 3).T)
        with self._files.prefetch([ranges]):
            reads = self._files.read_ranges(ranges)
            for number, (key, first_object) in enumerate(first_objects.items()):
                try:
                    self._add_objects(key, first_object, reads.view(number), remainders[number][1])
                except READ_ERRORS as error:
                    unreadable[key] = cause_of(error)
        return unreadable

    def _parse_headers(self, data: Bytes, file: int, address: int) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """A collection's first object as (index, offset, size), and the range that holds the others.

        A large object is the first of a collection of its own, so this saves reading it twice.
        """
        signature, size, first_index, first_size = _HEADERS.unpack(data)
        end, first_start = address + size, address + _HEADERS.size
        first_end = first_start + first_size if first_index else first_start
        if signature != _SIGNATURE or not first_end <= end <= self._file_sizes.item(file):
            raise ReadError(_NO_COLLECTION)
        start = min(first_start + -(-first_size // 8) * 8, end) if first_index else address + _HEADER_BYTES
        return (first_index, first_start, first_end - first_start), (file, start, end - start)

    def _add_objects(self, key: int, first_object: tuple[int, int, int], remainder: Bytes, start: int) -> None:
        """Add to the table a collection's first object, and those in its remaining bytes, which begin at `start`."""
        count = kernels.heap_objects(remainder, self._found)
        if count < 0:
            raise ReadError(_NO_COLLECTION)
        objects = self._found[:count]
        objects[:, 1] += start
        highest = int(objects[:, 0].max(initial=first_object[0]))
        end = self._rows_used + highest + 1
        if end > len(self._table):
            grown = np.empty((2 * end, 2), np.int64)
            grown[: self._rows_used] = self._table[: self._rows_used]
            self._table = grown
        rows = self._table[self._rows_used : end]
        rows[...] = _NO_OBJECT
        rows[first_object[0]] = first_object[1:]
        rows[objects[:, 0]] = objects[:, 1:]
        rows[0, 0] = highest
        self._first_rows[key], self._rows_used = self._rows_used, end
