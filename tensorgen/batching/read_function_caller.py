"""Calling the read functions of fields in a worker, and putting what they return into a batch's rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorgen.batching.read_state import ReadState
from tensorgen.batching.transform_runner import as_array
from tensorgen.batching.user_code import call
from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError, cause_of
from tensorgen.fields.casting import cast
from tensorgen.fields.shapes import crop, padded
from tensorgen.hdf5.reader import ShardReader
from tensorgen.order.seeds import RngDomain
from tensorgen.samples.read_function import SampleCall
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array, Flags
from tensorgen.util.counters import READ, ReadCounters
from tensorgen_workers.job import Context


class ReadFunctionCaller:
    """A worker's caller of one sample set's read functions. `reader` opens the files and groups that they are given."""

    def __init__(
        self, sample_set: SampleSet, reader: ShardReader, context: Context, counters: ReadCounters, *, caching: bool
    ) -> None:
        self._sources = sample_set.sources
        self._locator = sample_set.sample_index.locator
        self._reader = reader
        self._context = context
        self._counters = counters
        self._caching = caching

    def fill(self, state: ReadState, outs: Mapping[int, Array], cached: Sequence[int], hits: Flags | None) -> None:
        """Fill those of `outs` whose source is a function, sample by sample, so that each file is opened once.

        The `cached` sources have their values already in the batch rows that `hits` marks.
        """
        functions = {n: function for n in outs if (function := self._sources[n].function) is not None}
        if not functions:
            return
        # A value that may be cached has one seed in all epochs.
        seeds = {
            n: (state.keys.fixed_seeds if self._sources[n].dense else state.keys.seeds_in_epoch)(RngDomain.READ, n)
            for n in functions
        }
        for batch_row, shard in self._reader.shards_with_prefetch(state.samples.shards, hits):
            row = state.samples.rows.item(batch_row)
            dependents = state.dependents.setdefault(batch_row, {})
            sample_call = SampleCall(self._locator, shard, row, dependents, state.augment, self._caching)
            group = None
            for source_id, function in functions.items():
                is_cached = hits is not None and hits[batch_row] and source_id in cached
                if batch_row in state.failures or (is_cached and not function.is_set_by_another(sample_call)):
                    continue
                self._context.working_on(state.keys.samples.item(batch_row))
                try:
                    group = group or self._reader.group(shard)  # A function may have closed it.
                    seeds[source_id].seed_globals(batch_row)
                    phase = self._counters.enter_phase(READ)
                    value = call(function.label, function.callable, group, *function.arguments(sample_call))
                    self._counters.enter_phase(phase)
                    _put_result(value, self._sources[source_id], outs[source_id], batch_row)
                except READ_ERRORS as error:
                    state.fail(batch_row, cause_of(error), self._sources[source_id].name)
            self._context.working_on()


def _put_result(value: Any, source: ValueSource, out: Array, batch_row: int) -> None:
    """Put a function's result into its row: as it is, or fitted to the shape and the type that the cache has."""
    assert source.function is not None
    label = source.function.label
    if not source.dense:
        out[batch_row] = None if value is None else as_array(label, value)
        return
    values, changed = cast(crop(as_array(label, value)[np.newaxis], source.spec.shape), out.dtype)
    if changed is not None:
        problem = f"{label} returned values that a cast to {out.dtype} would change"
        raise ReadError(Cause(FaultKind.USER_CODE, problem))
    padded(values, out.shape[1:], source.function.pad, out[batch_row : batch_row + 1])
