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
        self._stores: weakref.WeakValueDictionary[Hashable, BlockBuffer] = weakref.WeakValueDictionary()
        self._caches: weakref.WeakValueDictionary[Hashable, RowCache] = weakref.WeakValueDictionary()
        self._kept: list[BlockBuffer | RowCache] = []

    @property
    def bytes(self) -> int:
        return sum(each.buffer.slot.size for each in self._all())

    def store(self, recipe: JobSpec, part: int, blocks: Blocks, members: range) -> BlockBuffer:
        edges = np.unique(np.clip(blocks.starts, members.start, members.stop))
        key = part, blocks.fields, edges.tobytes()
        if (store := self._stores.get(key)) is None:
            store = self._stores[key] = BlockBuffer(
                self._engine, BlockPlacement(recipe, part, blocks, edges[:-1], np.diff(edges))
            )
        return store

    def row_cache(self, recipe: JobSpec, part: int, origins: tuple[int, ...], members: range) -> RowCache:
        key = part, origins, members
        if (cache := self._caches.get(key)) is None:
            cache = self._caches[key] = RowCache(self._engine.arena, recipe, part, origins, members)
        return cache

    def keep(self) -> None:
        self._kept = self._all()

    def abandon(self) -> None:
        for store in list(self._stores.values()):
            store.abandon()

    def _all(self) -> list[BlockBuffer | RowCache]:
        return [*self._stores.values(), *self._caches.values()]
