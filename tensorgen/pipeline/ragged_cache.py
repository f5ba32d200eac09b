"""The shared cache of values that differ in size: ragged rows, and what `decode` gives.

Their sizes are known only once they are read. So a worker sends new values with its result, and the trainer's process
lays them end to end. Like the row cache, it evicts nothing, and workers need no lock.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensorgen.plan.tasks import BatchResult, RaggedCacheRequest
from tensorgen.ragged import RaggedArray
from tensorgen.util.arrays import DType, Integers
from tensorgen_workers.arena import Arena
from tensorgen_workers.engine import Task

# About what the record of one sample takes, which counts towards the cache's size.
_RECORD_BYTES = 32


class _CachedValues:
    """The record of where one source's values lie in the cache. They all have the type and the rank of the first."""

    def __init__(self, count: int, dtype: DType, rank: int) -> None:
        self.dtype = dtype
        self.is_cached = np.zeros(count, bool)
        self.offsets = np.zeros(count, np.int64)
        self.shapes = np.zeros((count, rank), np.int64)


class RaggedCache:
    """A cache of `size` bytes for some sources of one component, which is filled until it is full."""

    def __init__(self, arena: Arena, component: int, source_ids: tuple[int, ...], count: int, size: int) -> None:
        self.buffer = arena.allocate(size)
        #: How many tasks may yet send values.
        self.writers = 0
        self._component = component
        self._source_ids = source_ids
        #: Only the selected indices below this are cached.
        self._count = min(count, size // _RECORD_BYTES + 1)
        self._records: dict[int, _CachedValues] = {}
        self._used, self._room = 0, size

    def use(self, selected: Integers) -> tuple[tuple[RaggedCacheRequest, ...], Callable[[Task], None] | None]:
        """A task's request for each source and, if it may send values, a function to call when it ends."""
        requests = tuple(self._request(source_id, selected) for source_id in self._source_ids)
        if not any(request.wants_values for request in requests):
            return requests, None
        self.writers += 1
        return requests, self._take_values

    def _request(self, source_id: int, selected: Integers) -> RaggedCacheRequest:
        record, hits = self._records.get(source_id), np.flatnonzero(selected < self._count)
        wanted_count = len(hits) if self._room else 0
        if record is None:
            return RaggedCacheRequest(self.buffer.slot, source_id, wanted_count > 0)
        hits = hits[record.is_cached[selected[hits]]]
        places = (array.tobytes() for array in (hits, record.offsets[selected[hits]], record.shapes[selected[hits]]))
        return RaggedCacheRequest(self.buffer.slot, source_id, wanted_count > len(hits), record.dtype, *places)

    def _take_values(self, task: Task) -> None:
        result: BatchResult | None = task.result
        self.writers -= 1
        if result is not None:
            for component, source_id, selected, values in result.to_cache:
                if component == self._component:
                    self._add(source_id, selected, values)

    def _add(self, source_id: int, selected: Integers, values: RaggedArray) -> None:
        if source_id not in self._records:
            self._records[source_id] = _CachedValues(self._count, values.dtype, values.rank)
        record = self._records[source_id]
        if (values.dtype, values.rank) != (record.dtype, record.shapes.shape[1]):
            return
        distinct, new = np.unique(selected, return_index=True)
        new = new[distinct < self._count]
        new = np.sort(new[~record.is_cached[selected[new]]])
        costs = np.cumsum(np.diff(values.offsets)[new] * values.dtype.itemsize + _RECORD_BYTES)
        fitting = int(costs.searchsorted(self._room, "right"))
        self._room = 0 if fitting < len(new) else self._room - int(costs.max(initial=0))
        if fitting < len(values):
            selected, values = selected[new[:fitting]], values.taken(new[:fitting])
        data = values.values.view(np.uint8)
        np.asarray(self.buffer)[self._used : self._used + len(data)] = data
        record.offsets[selected] = self._used + values.offsets[:-1] * values.dtype.itemsize
        record.shapes[selected] = values.shapes
        record.is_cached[selected] = True
        self._used += len(data)
