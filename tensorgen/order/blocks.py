"""Deciding which value sources are decoded in blocks, and where the blocks begin.

Where a chunk holds many rows, reading one row costs as much as reading them all. Such a source is decoded a block of
rows at a time, each block once, into memory from which batches are then drawn.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.util.arrays import Integers

MOST_BLOCKS = 1 << 25
# More blocks in a shuffle group than this mix no better, so tiny chunks are joined into larger blocks.
_ENOUGH_BLOCKS = 1024
FEWEST_BLOCKS = 64
# A source is small if, together with all smaller ones, it takes at most one part in this many of the buffer.
_SMALL_SHARE = 8
# Where sources are chunked differently, at most one chunk in this many may lie in two blocks.
_CUT_SHARE = 8


class Chunking(NamedTuple):
    """How one value source's rows are stored, as far as the order needs to know."""

    row_bytes: int
    #: For each shard, how many rows must be decoded to get one.
    rows_decoded_together: Integers
    #: Whether overlapping windows would decode each row so often that it needs blocks, even with a row a chunk.
    is_reread: bool = False
    #: How many rows make one read of `read_size`.
    rows_a_read: int = 1

    @property
    def needs_blocks(self) -> bool:
        return bool(self.rows_decoded_together.max() > 1) or self.is_reread or self.rows_a_read > 1


@dataclass(frozen=True)
class Blocks:
    """The runs of samples in which some value sources are decoded together. No run crosses between shards."""

    source_ids: tuple[int, ...]
    #: The bytes of one row of all those sources together.
    row_bytes: int
    #: The first sample of each block, and then the number of samples.
    starts: Integers


@dataclass(frozen=True)
class BlockPlan:
    """The value sources of one selection that are decoded in blocks, and for how long the blocks are kept.

    The trainer makes it while it plans a loader. A source that has no blocks here is read sample by sample.
    """

    #: Decoded once and kept. These have no say in the order.
    resident: tuple[Blocks, ...]
    #: Decoded each epoch, a shuffle group at a time.
    shuffled: Blocks | None
    #: The most samples in a shuffle group, unless one block has more.
    group_size: int


def plan_blocks(
    sources: Sequence[Chunking], shard_starts: Integers, buffer: int, *, shared: bool, kept: int = 0, overlap: int = 0
) -> BlockPlan:
    """Cut the sources whose rows share chunks into blocks, and decide which of them stay in memory.

    Args:
        sources: The chunking of each value source.
        shard_starts: The first row of each shard, and then the number of rows.
        buffer: The bytes of the shuffle buffer. One shuffle group may take half of them.
        shared: Whether several ranks divide each epoch, so that none should decode all of a large source.
        kept: How many of the rows are in use, if not all.
        overlap: How many rows a block needs beyond its own.
    """
    count = kept or int(shard_starts[-1])
    group_bytes = buffer // 2
    in_blocks = [number for number, source in enumerate(sources) if source.needs_blocks]
    in_blocks.sort(key=lambda number: sources[number].row_bytes)
    sample_bytes = sum(source.row_bytes for source in sources)
    totals = np.cumsum([sources[number].row_bytes for number in in_blocks]).tolist()
    resident_count = sum(
        total * count * _SMALL_SHARE <= buffer and (not shared or total * _SMALL_SHARE <= sample_bytes)
        for total in totals
    )
    if not shared and sum(sources[number].row_bytes for number in in_blocks[resident_count:]) * count <= group_bytes:
        resident_count = len(in_blocks)  # One shuffle group would hold all the others.
    by_chunking: dict[tuple[bytes, int], list[int]] = {}
    for number in sorted(in_blocks[:resident_count]):
        source = sources[number]
        by_chunking.setdefault((source.rows_decoded_together.tobytes(), source.rows_a_read), []).append(number)
    resident = tuple(_cut(sources, alike, shard_starts, group_bytes, overlap) for alike in by_chunking.values())
    if resident_count == len(in_blocks):
        return BlockPlan(resident, None, count)
    large = sorted(in_blocks[resident_count:])
    shuffled = _cut(sources, large, shard_starts, min(group_bytes, totals[-1] * count), overlap)
    return BlockPlan(resident, shuffled, max(group_bytes // shuffled.row_bytes, 1))


def overlap_pays(rows_a_window: int, stride: int, overlap: int, row_bytes: int, buffer: int) -> bool:
    """Whether blocks of windows would decode far fewer rows than single windows do, and still mix well."""
    rows = min(_CUT_SHARE * (overlap + 2), buffer // 2 // FEWEST_BLOCKS // max(row_bytes, 1))
    return rows >= overlap > 0 and 3 * stride * (rows + overlap) <= 2 * rows_a_window * rows


def _cut(
    sources: Sequence[Chunking], source_ids: list[int], shard_starts: Integers, group_bytes: int, overlap: int
) -> Blocks:
    """Cut each shard into blocks of these sources, for shuffle groups of `group_bytes`."""
    row_bytes = sum(sources[number].row_bytes for number in source_ids)
    least_rows = max(group_bytes // _ENOUGH_BLOCKS // row_bytes, min(sources[n].rows_a_read for n in source_ids))
    chunk_rows = np.stack([sources[number].rows_decoded_together for number in source_ids], axis=1)
    if overlap:  # The chunks beyond each end of a block are decoded twice, so blocks grow while enough still fit.
        extra = overlap + 2 * int(chunk_rows.max())
        least_rows = max(least_rows, min(_CUT_SHARE * extra, group_bytes // FEWEST_BLOCKS // row_bytes))
    chunkings, chunking_of_shard = np.unique(chunk_rows, axis=0, return_inverse=True)
    rows_by_chunking = np.array([block_rows(steps, least_rows) for steps in chunkings.tolist()], np.int64)
    rows = rows_by_chunking[chunking_of_shard.reshape(-1)]
    counts = -(-np.diff(shard_starts) // rows)
    if counts.sum() > MOST_BLOCKS:
        raise ConfigError(
            f"The files make {int(counts.sum()):,} blocks, and the limit is {MOST_BLOCKS:,}. "
            "A larger shuffle_buffer makes larger blocks."
        )
    block_in_shard = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(shard_starts[:-1], counts) + block_in_shard * np.repeat(rows, counts)
    return Blocks(tuple(source_ids), row_bytes, np.append(starts, shard_starts[-1]))


def block_rows(steps: Sequence[int], least: int) -> int:
    """The fewest rows, about `least` or more, of a block whose ends cut few chunks. `steps` is their rows."""

    def cuts_few(rows: int) -> bool:
        # Of the block ends, the share gcd / step also ends a chunk. Each of the others decodes one twice.
        return all((step - math.gcd(rows, step)) * _CUT_SHARE <= rows for step in steps)

    largest = max(steps)
    rows = max(least // largest, 1) * largest
    while not cuts_few(rows):
        rows += largest
    return rows
