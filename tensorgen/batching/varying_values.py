"""The values of a source whose samples differ in shape: decoding them, and joining what comes from the cache."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorgen import kernels
from tensorgen.batching.read_state import ReadState
from tensorgen.batching.transform_runner import as_array
from tensorgen.batching.user_code import call
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.images import decode_image
from tensorgen.plan.tasks import RaggedCacheRequest
from tensorgen.ragged import RaggedArray, SampleValues, as_indexable
from tensorgen.samples.value_source import Decoder, ValueSource
from tensorgen.util.arrays import Array, Integers
from tensorgen_workers.job import Context


def decoded(
    source: ValueSource, stored: SampleValues, state: ReadState, batch_rows: Integers, context: Context
) -> SampleValues:
    """Decode the stored values of these batch rows, and note in `state` the samples that fail.

    In windows, `stored` has an entry for each row of each window, and each is decoded by itself.
    """
    assert source.decoder is not None
    window_shape = () if source.offsets is None else source.offsets.shape
    per_sample, entries = math.prod(window_shape), as_indexable(stored)
    absent = source.absent(state.samples)
    results = np.empty(len(batch_rows), object)
    for number, batch_row in enumerate(batch_rows.tolist()):
        if batch_row in state.failures or (absent is not None and absent[batch_row]):
            continue
        context.working_on(state.keys.samples.item(batch_row))
        try:
            rows = [_decode(source.decoder, entries, number * per_sample + row) for row in range(per_sample)]
            if len({row.shape for row in rows}) > 1:
                shapes = sorted({row.shape for row in rows})
                raise ReadError(Cause(FaultKind.SHAPE, f"the rows of its window decode to the shapes {shapes}"))
            results[number] = np.stack(rows) if window_shape else rows[0]
        except ReadError as error:
            state.fail(batch_row, error.cause, source.name)
    context.working_on()
    return results


def _decode(decoder: Decoder, entries: Array, number: int) -> Array:
    stored: Any = entries[number] if entries.dtype.hasobject else entries[number, ...]
    if decoder.member is not None:
        stored = stored[decoder.member]
    if decoder.function is None:
        return decode_image(stored)
    return as_array("decode", call("decode", decoder.function, stored[()]))


def from_cache(request: RaggedCacheRequest, context: Context) -> tuple[Integers, RaggedArray | None]:
    """The batch rows whose values the cache has, and a copy of those values."""
    batch_rows, offsets = np.frombuffer(request.batch_rows, np.int64), np.frombuffer(request.offsets, np.int64)
    if request.dtype is None or not len(batch_rows):
        return batch_rows, None
    values = RaggedArray.empty(np.frombuffer(request.shapes, np.int64).reshape(len(batch_rows), -1), request.dtype)
    starts = values.offsets * request.dtype.itemsize
    cache, numbers = {0: context.view(request.slot)}, np.zeros_like(offsets)
    kernels.gather(cache, numbers, offsets, np.diff(starts), values.values.view(np.uint8), starts[:-1])
    return batch_rows, values


def sound_values(values: SampleValues, is_sound: Array) -> RaggedArray | None:
    """A copy of the values of the samples that `is_sound` marks, if they make a ragged array."""
    if isinstance(values, RaggedArray):
        return values.taken(np.flatnonzero(is_sound))
    return RaggedArray.of(values[is_sound])


def merged(count: int, parts: list[tuple[Integers, SampleValues]]) -> SampleValues:
    """The values of `count` samples, from parts that each have some batch rows. Any other sample has None."""
    covered = sum(len(batch_rows) for batch_rows, _ in parts)
    if len(parts) == 1 and covered == count:
        return parts[0][1]
    ragged_parts = [(batch_rows, values) for batch_rows, values in parts if isinstance(values, RaggedArray)]
    kinds = {(values.dtype, values.rank) for _, values in ragged_parts}
    if covered == count and len(ragged_parts) == len(parts) and len(kinds) == 1:
        return RaggedArray.merged(count, ragged_parts)
    objects = np.empty(count, object)
    for batch_rows, values in parts:
        objects[batch_rows] = as_indexable(values)
    return objects
