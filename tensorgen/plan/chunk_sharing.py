"""The plan for keeping decoded chunks that several samples need: of which datasets, and where in shared memory."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import SIZE
from tensorgen.order.blocks import overlap_pays
from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_set import SampleSet
from tensorgen.util.arrays import Integers, starts_of
from tensorgen.util.packing import ArrayPacking, pack
from tensorgen_workers.job import Slot

_BYTE = np.dtype(np.uint8)


class ChunkCacheRef(NamedTuple):
    """The memory in which a worker may keep decoded chunks."""

    #: The shared memory, if there is any, and the bytes of chunks that it is laid out for.
    slot: Slot | None
    shared_bytes: int
    #: What each worker may keep for itself, of the chunks that have no place there.
    private_bytes: int


class RepeatedChunks(NamedTuple):
    """The chunks of one dataset that a mixture's samples would decode again and again."""

    sample_set: SampleSet
    dataset: ShardedDataset
    #: For each shard, how many of the chunks come before its own, and then how many there are.
    starts: Integers
    #: The decoded size of the largest.
    chunk_bytes: int

    @property
    def bytes(self) -> int:
        return self.starts.item(-1) * self.chunk_bytes


def repeated_chunks(mixture: Mixture) -> list[RepeatedChunks]:
    """The chunks to keep, by dataset. Those that compress least come first, since they take longest to decode."""
    found = []
    for sample_set in mixture.sample_sets:
        for stored in sample_set.datasets:
            if (dataset := stored.with_repeated_chunks) is None:
                continue
            is_used = np.zeros(len(dataset.index.format_ids), bool)
            for component in mixture.components:
                if component.sample_set is sample_set:
                    is_used[component.shards_read] = True
            starts = starts_of(np.diff(dataset.index.table_starts) * is_used)
            chunk_bytes = max(geometry.chunk_bytes for geometry in dataset.geometries if geometry.format.filters)
            found.append(RepeatedChunks(sample_set, dataset, starts, chunk_bytes))

    def stored_share(chunks: RepeatedChunks) -> float:
        sizes = chunks.dataset.index.chunk_table[:, SIZE]
        return int(sizes.sum()) / max(len(sizes) * chunks.chunk_bytes, 1)

    return sorted(found, key=stored_share, reverse=True)


def reread_sources(sample_set: SampleSet, shuffle_buffer: int) -> list[int]:
    """The compressed sources whose windows overlap so much that they need blocks, whatever their chunks.

    Blocks shape the order, so the windows that the first release had never get any for this reason.
    """
    locator = sample_set.sample_index.locator
    if not isinstance(locator, EpisodeLocator):
        return []
    sources = {number: sample_set.sources[number] for number in sample_set.used_sources}
    rows_a_window: Counter[object] = Counter()
    row_bytes = 0
    for source in sources.values():
        if source.offsets is not None and source.block_key is not None:
            rows_a_window[source.block_key] += source.offsets.size
            row_bytes += source.sample_bytes // source.offsets.size
    lowest, highest = locator.window_reach
    return [
        number
        for number, source in sources.items()
        if overlap_pays(
            rows_a_window[source.block_key], locator.layout.stride, highest - lowest, row_bytes, shuffle_buffer
        )
    ]


def shared_packing(repeated: list[RepeatedChunks], shared_bytes: int) -> ArrayPacking:
    """For each dataset, an array with a row for as many of its chunks as fit, and an array with a flag for each row."""
    arrays = []
    for chunks in repeated:
        count = min(chunks.bytes, shared_bytes) // chunks.chunk_bytes
        shared_bytes -= count * chunks.chunk_bytes
        arrays += [((count, chunks.chunk_bytes), _BYTE), ((count,), _BYTE)]
    return pack(arrays)
