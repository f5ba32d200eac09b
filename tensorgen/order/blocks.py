"""Deciding which fields are decoded in blocks, and where the blocks begin.

Where a chunk holds many rows, reading one row costs as much as reading them all. Such a field is staged: a
block of rows is decoded once, into memory from which batches are then drawn.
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
# More blocks in a window than this mix no better, so tiny chunks are joined into larger blocks.
_ENOUGH_BLOCKS = 1024
_FEWEST_BLOCKS = 64
# A field is small if it takes this share of the buffer, or less, with all that are smaller.
_SMALL_SHARE = 8
# Where fields are chunked differently, at most one chunk in this many may lie in two blocks.
_CUT_SHARE = 8


class Chunking(NamedTuple):
    """What the order needs to know of a field."""

    row_bytes: int
    #: For each shard, how many rows must be decoded to get one.
    rows_decoded_together: Integers


@dataclass(frozen=True)
class Blocks:
    """Some fields, cut into runs of samples that are decoded together. No run crosses between shards."""

    source_ids: tuple[int, ...]
    row_bytes: int
    #: The first sample of each block, and then the number of samples.
    starts: Integers


@dataclass(frozen=True)
class BlockPlan:
    #: Decoded once and kept. These have no say in the order.
    resident: tuple[Blocks, ...]
    #: Decoded each epoch, a window at a time.
    shuffled: Blocks | None
    #: The most samples in a window, unless one block has more.
    group_size: int


def plan_blocks(
    fields: Sequence[Chunking], shard_starts: Integers, buffer: int, *, shared: bool, kept: int = 0, overlap: int = 0
) -> BlockPlan:
    """Blocks and windows of rows.

    `shared` says that several ranks divide each epoch, so that none should decode all of a large field. `kept` is
    how many of the rows are in use, if not all. `overlap` is how many rows a block needs beyond its own.
    """
    count = kept or int(shard_starts[-1])
    staged = [number for number, field in enumerate(fields) if field.rows_decoded_together.max() > 1]
    staged.sort(key=lambda number: fields[number].row_bytes)
    sample_bytes = sum(field.row_bytes for field in fields)
    totals = np.cumsum([fields[number].row_bytes for number in staged]).tolist()
    small = sum(
        total * count * _SMALL_SHARE <= buffer and (not shared or total * _SMALL_SHARE <= sample_bytes)
        for total in totals
    )
    if not shared and sum(fields[number].row_bytes for number in staged[small:]) * count <= buffer // 2:
        small = len(staged)  # One window would hold them all.
    alike: dict[bytes, list[int]] = {}
    for number in sorted(staged[:small]):
        alike.setdefault(fields[number].rows_decoded_together.tobytes(), []).append(number)
    resident = tuple(_cut(fields, group, shard_starts, buffer // 2, overlap) for group in alike.values())
    if small == len(staged):
        return BlockPlan(resident, None, count)
    windowed = _cut(fields, sorted(staged[small:]), shard_starts, min(buffer // 2, totals[-1] * count), overlap)
    return BlockPlan(resident, windowed, max(buffer // 2 // windowed.row_bytes, 1))


def _cut(
    fields: Sequence[Chunking], chosen: list[int], shard_starts: Integers, window_bytes: int, overlap: int
) -> Blocks:
    row_bytes = sum(fields[number].row_bytes for number in chosen)
    least = max(window_bytes // _ENOUGH_BLOCKS // row_bytes, 1)
    together = np.stack([fields[number].rows_decoded_together for number in chosen], axis=1)
    if overlap:  # The chunks beyond each end of a block are decoded twice, so blocks grow while enough still fit.
        extra = overlap + 2 * int(together.max())
        least = max(least, min(_CUT_SHARE * extra, window_bytes // _FEWEST_BLOCKS // row_bytes))
    kinds, kind = np.unique(together, axis=0, return_inverse=True)
    rows = np.array([block_rows(steps, least) for steps in kinds.tolist()], np.int64)[kind.reshape(-1)]
    counts = -(-np.diff(shard_starts) // rows)
    if counts.sum() > MOST_BLOCKS:
        raise ConfigError(
            f"The files make {int(counts.sum()):,} blocks, and the limit is {MOST_BLOCKS:,}. "
            "A larger shuffle_buffer makes larger blocks."
        )
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.repeat(shard_starts[:-1], counts) + within * np.repeat(rows, counts)
    return Blocks(tuple(chosen), row_bytes, np.append(starts, shard_starts[-1]))


def block_rows(steps: Sequence[int], least: int) -> int:
    """The fewest rows, about `least` or more, in a block whose ends cut few chunks of these many rows."""

    def cuts_few(rows: int) -> bool:
        # Of the block ends, the share gcd / step also ends a chunk. Each of the others decodes one twice.
        return all((step - math.gcd(rows, step)) * _CUT_SHARE <= rows for step in steps)

    largest = max(steps)
    rows = max(least // largest, 1) * largest
    while not cuts_few(rows):
        rows += largest
    return rows
