"""The stores that last from epoch to epoch. No seed shapes them, so a server's clients share them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import numpy as np

from tensorgen.order.blocks import Blocks
from tensorgen.pipeline.block_buffer import BlockBuffer, BlockPlacement
from tensorgen.pipeline.row_cache import RowCache
from tensorgen.plan.job_spec import JobSpec
from tensorgen_workers.engine import Engine


class SharedCaches:
    """It serves one blend of samples. Each store lives for as long as somebody uses it, or `keep` has seen it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._buffers: weakref.WeakValueDictionary[Hashable, BlockBuffer] = weakref.WeakValueDictionary()
        self._caches: weakref.WeakValueDictionary[Hashable, RowCache] = weakref.WeakValueDictionary()
        self._kept: list[BlockBuffer | RowCache] = []

    @property
    def bytes(self) -> int:
        return sum(each.buffer.slot.size for each in self._all())

    def block_buffer(self, job_spec: JobSpec, component: int, blocks: Blocks, members: range) -> BlockBuffer:
        edges = np.unique(np.clip(blocks.starts, members.start, members.stop))
        key = component, blocks.source_ids, edges.tobytes()
        if (buffer := self._buffers.get(key)) is None:
            buffer = self._buffers[key] = BlockBuffer(
                self._engine, BlockPlacement(job_spec, component, blocks, edges[:-1], np.diff(edges))
            )
        return buffer

    def row_cache(self, job_spec: JobSpec, component: int, source_ids: tuple[int, ...], members: range) -> RowCache:
        key = component, source_ids, members
        if (cache := self._caches.get(key)) is None:
            cache = self._caches[key] = RowCache(self._engine.arena, job_spec, component, source_ids, members)
        return cache

    def keep(self) -> None:
        self._kept = self._all()

    def abandon(self) -> None:
        for buffer in list(self._buffers.values()):
            buffer.abandon()

    def _all(self) -> list[BlockBuffer | RowCache]:
        return [*self._buffers.values(), *self._caches.values()]
