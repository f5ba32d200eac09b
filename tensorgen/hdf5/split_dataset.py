"""Split rows: rows of any length that lie end to end in flat datasets, and are told apart by offsets.

A sparse matrix has two flat datasets, its values and their columns. A field with `row_splits` has one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorgen import kernels
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.row_offsets import BAD_OFFSET
from tensorgen.util.arrays import Array, DType, Integers, pieces_of, starts_of

#: The member of a padded row that has its number of entries.
LENGTH = "length"
# Rows do not end where chunks do, so a block decodes one chunk more than it fills. It is this many chunks long.
_CHUNKS_A_BLOCK = 8


class FlatDataset(NamedTuple):
    """One of the datasets that hold split rows. A position of its first axis is an entry."""

    #: Its member in a padded row.
    name: str
    dataset: ShardedDataset
    #: If it holds column numbers, each shard's number of columns. A row with any other value is a bad sample.
    column_counts: Integers | None = None

    @property
    def dtype(self) -> DType:
        """The type in which its entries are kept. Column numbers take two bytes where those are enough."""
        if self.column_counts is None:
            return self.dataset.dtype
        return np.promote_types(np.min_scalar_type(int(self.column_counts.max())), np.uint16)

    @property
    def entry_shape(self) -> tuple[int, ...]:
        return self.dataset.shape or ()


@dataclass(frozen=True, eq=False)
class SplitDataset(ShardedDataset):
    """Split rows across all shards. Its index holds their offsets.

    With a `shape` of (), a row is read as a record of `padded_type`, so that it fits block buffers and the row cache.
    With none, rows are read as a ragged array.
    """

    flats: tuple[FlatDataset, ...] = ()

    @classmethod
    def of(cls, dataset: ShardedDataset, flats: tuple[FlatDataset, ...], *, padded: bool) -> SplitDataset:
        """The split rows of a dataset whose index holds offsets."""
        rows = cls(dataset.key, dataset.index, dataset.sample_slice, flats[0].dtype, None, dataset.index_number, flats)
        if not padded:
            return rows
        return cls(rows.key, rows.index, rows.sample_slice, rows.padded_type, (), rows.index_number, flats)

    @property
    def stored_in(self) -> tuple[ShardedDataset, ...]:
        return tuple(flat.dataset for flat in self.flats)

    def bounds(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        """Where each of these rows starts and stops. Either may be `BAD_OFFSET`. A shard with no rows gives zeros."""
        if self.unreadable is not None and (is_absent := self.unreadable[shards]).any():
            starts, stops = np.zeros((2, len(rows)), np.int64)
            starts[~is_absent], stops[~is_absent] = self.bounds(shards[~is_absent], rows[~is_absent])
            return starts, stops
        offsets = self.index.row_offsets
        places = self.index.inline_starts[shards] // offsets.itemsize + rows
        return offsets[places], offsets[places + 1]

    @cached_property
    def longest(self) -> int:
        """A number of entries that no sound row exceeds."""
        longest = 0
        starts, stops = self.index.row_offsets[:-1], self.index.row_offsets[1:]
        # From one shard's last offset to the next one's first is no row, but that step is almost never forwards.
        for piece in pieces_of(len(starts)):
            longest = int((stops[piece] - starts[piece]).max(initial=longest, where=starts[piece] != BAD_OFFSET))
        return longest

    @cached_property
    def mean_lengths(self) -> Array:
        """For each shard, about how many entries a row has."""
        flat = self.flats[0].dataset
        entries, rows = (each.index.per_shard([g.rows for g in each.geometries]) for each in (flat, self))
        return np.maximum(entries, 1) / np.maximum(rows, 1)

    @cached_property
    def padded_type(self) -> DType:
        """A record with a row's length, and room for the longest row's entries of each flat dataset."""
        members = [(flat.name, flat.dtype, (max(self.longest, 1), *flat.entry_shape)) for flat in self.flats]
        return np.dtype([(LENGTH, np.int64), *members], align=True)

    @cached_property
    def row_bytes(self) -> int:
        return (self.padded_type if self.shape is None else self.dtype).itemsize

    @cached_property
    def rows_decoded_together(self) -> Integers:
        entries = np.max([flat.dataset.rows_decoded_together for flat in self.flats], axis=0)
        rows = np.ceil(_CHUNKS_A_BLOCK * entries / self.mean_lengths).astype(np.int64)
        in_shard = self.index.per_shard([max(geometry.rows, 1) for geometry in self.geometries])
        return np.where(entries > 1, np.minimum(rows, in_shard), 1)

    @cached_property
    def with_repeated_chunks(self) -> ShardedDataset | None:
        flat = self.flats[0].dataset
        is_compressed = any(geometry.has_table and geometry.format.filters for geometry in flat.geometries)
        return flat if self.shape is None and is_compressed else None


def pad_entries(entries: Array, records: Array, name: str, places: Integers, lengths: Integers) -> None:
    """Copy rows that lie end to end into one member of these of the contiguous padded `records`."""
    entry_bytes, record_starts = _member_bytes(records, name, places)
    source, numbers = {0: entries.reshape(-1).view(np.uint8).data}, np.zeros(len(places), np.int64)
    starts = starts_of(lengths)[:-1] * entry_bytes
    kernels.gather(source, numbers, starts, lengths * entry_bytes, records.view(np.uint8), record_starts)


def unpadded_entries(records: Array, name: str) -> Array:
    """One member of some padded records, with the rows end to end."""
    records = np.ascontiguousarray(records)
    lengths, member = records[LENGTH], records.dtype[name]
    entry_bytes, record_starts = _member_bytes(records, name, np.arange(len(records)))
    starts = starts_of(lengths)
    entries = np.empty((starts.item(-1), *member.shape[1:]), member.base)
    source, numbers = {0: records.view(np.uint8).data}, np.zeros(len(records), np.int64)
    target = entries.reshape(-1).view(np.uint8)
    kernels.gather(source, numbers, record_starts, lengths * entry_bytes, target, starts[:-1] * entry_bytes)
    return entries


def _member_bytes(records: Array, name: str, places: Integers) -> tuple[int, Integers]:
    """The bytes of one entry of a member, and where that member starts in each of these records."""
    assert records.dtype.fields is not None
    member, offset = records.dtype.fields[name][:2]
    return member.base.itemsize * math.prod(member.shape[1:]), places * records.itemsize + offset
