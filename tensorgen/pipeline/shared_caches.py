"""The buffers and caches that last from epoch to epoch."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import numpy as np

from tensorgen.order.blocks import Blocks
from tensorgen.pipeline.block_buffer import BlockBuffer, BlockPlacement
from tensorgen.pipeline.ragged_cache import RaggedCache
from tensorgen.pipeline.row_cache import RowCache
from tensorgen.plan.chunk_sharing import repeated_chunks, shared_packing
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.plan import ComponentPlan
from tensorgen_workers.engine import Engine


class ChunkBuffer:
    """The shared memory in which workers keep up to `size` bytes of decoded chunks. It begins with none."""

    def __init__(self, engine: Engine, job_spec: JobSpec, size: int) -> None:
        packing = shared_packing(repeated_chunks(job_spec.mixture), size)
        self.buffer = engine.arena.allocate(packing.size)
        for is_filled in packing.arrays(np.asarray(self.buffer))[1::2]:
            is_filled[:] = False


_Cache = BlockBuffer | RowCache | RaggedCache | ChunkBuffer


class SharedCaches:
    """A registry of the lasting buffers and caches of one mixture, so that prefetchers can share them.

    No seed affects what they hold, so a server has one registry for all its clients, while a loader's prefetcher makes
    its own. Each buffer or cache is freed with its last user, unless `keep` holds it.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._buffers: weakref.WeakValueDictionary[Hashable, BlockBuffer] = weakref.WeakValueDictionary()
        self._caches: weakref.WeakValueDictionary[Hashable, RowCache] = weakref.WeakValueDictionary()
        self._ragged_caches: weakref.WeakValueDictionary[Hashable, RaggedCache] = weakref.WeakValueDictionary()
        self._chunk_buffers: weakref.WeakValueDictionary[Hashable, ChunkBuffer] = weakref.WeakValueDictionary()
        self._kept: list[_Cache] = []

    @property
    def bytes(self) -> int:
        return sum(cached.buffer.slot.size for cached in self._all())

    def block_buffer(self, job_spec: JobSpec, component: int, blocks: Blocks, selected: range) -> BlockBuffer:
        """The buffer for the `blocks` within a range of selected indices, which is made if nobody has it yet."""
        edges = np.unique(np.clip(blocks.starts, selected.start, selected.stop))
        key = component, blocks.source_ids, edges.tobytes()
        if (buffer := self._buffers.get(key)) is None:
            buffer = self._buffers[key] = BlockBuffer(
                self._engine, BlockPlacement(job_spec, component, blocks, edges[:-1], np.diff(edges))
            )
        return buffer

    def row_cache(self, job_spec: JobSpec, component: int, source_ids: tuple[int, ...], selected: range) -> RowCache:
        """The cache of some sources for a range of selected indices, which is made if nobody has it yet."""
        key = component, source_ids, selected
        if (cache := self._caches.get(key)) is None:
            cache = self._caches[key] = RowCache(self._engine.arena, job_spec, component, source_ids, selected)
        return cache

    def ragged_cache(self, component: int, plan: ComponentPlan) -> RaggedCache:
        """A component's cache of values that differ in size, which is made if nobody has it yet."""
        key = component, plan.ragged_sources, len(plan.selection), plan.ragged_cache_bytes
        if (cache := self._ragged_caches.get(key)) is None:
            cache = self._ragged_caches[key] = RaggedCache(self._engine.arena, *key)
        return cache

    def chunk_buffer(self, job_spec: JobSpec, size: int) -> ChunkBuffer:
        """The memory for this many bytes of decoded chunks, which is made if nobody has it yet."""
        if (buffer := self._chunk_buffers.get(size)) is None:
            buffer = self._chunk_buffers[size] = ChunkBuffer(self._engine, job_spec, size)
        return buffer

    def keep(self) -> None:
        """Hold every buffer and cache that exists at this moment, so that it outlasts its users."""
        self._kept = self._all()

    def abandon(self) -> None:
        """Cancel the block buffers' decode tasks that have not begun."""
        for buffer in list(self._buffers.values()):
            buffer.abandon()

    def _all(self) -> list[_Cache]:
        return [
            *self._buffers.values(),
            *self._caches.values(),
            *self._ragged_caches.values(),
            *self._chunk_buffers.values(),
        ]
