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
from tensorgen.util.arrays import Array, Integers, Shape
from tensorgen.util.sizes import MiB
from tensorgen_workers.job import Context

# The first image of a batch may be far larger than the others, so the array that its shape sets has a limit.
_MOST_JOINED_BYTES = 256 * MiB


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
    images = _ImageRows(len(entries))
    for number, batch_row in enumerate(batch_rows.tolist()):
        if batch_row in state.failures or (absent is not None and absent[batch_row]):
            continue
        context.working_on(state.keys.samples.item(batch_row))
        try:
            if window_shape:
                window = range(number * per_sample, (number + 1) * per_sample)
                results[number] = _stacked([_decode(source.decoder, entries, row, images) for row in window])
            else:
                results[number] = _decode(source.decoder, entries, number, images)
        except ReadError as error:
            state.fail(batch_row, error.cause, source.name)
    context.working_on()
    if images.is_full and not state.failures:
        return RaggedArray.of_dense(images.array.reshape(len(results), *window_shape, *images.array.shape[1:]))
    return results


class _ImageRows:
    """One array for `count` images that are decoded in turn, which saves joining them if all have the first's shape."""

    def __init__(self, count: int) -> None:
        self.array: Array = np.empty(0, np.uint8)
        self._count = count
        self._used = 0

    @property
    def is_full(self) -> bool:
        return self._used == self._count

    def allocate(self, shape: Shape) -> Array:
        """The array for the next image: a row, or else one of its own."""
        if not self._used and self._count * math.prod(shape) <= _MOST_JOINED_BYTES:
            self.array = np.empty((self._count, *shape), np.uint8)
        if shape != self.array.shape[1:]:
            return np.empty(shape, np.uint8)
        self._used += 1
        return self.array[self._used - 1, ...]


def _stacked(rows: list[Array]) -> Array:
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ReadError(Cause(FaultKind.SHAPE, f"the rows of its window decode to the shapes {sorted(shapes)}"))
    return np.stack(rows)


def _decode(decoder: Decoder, entries: Array, number: int, images: _ImageRows) -> Array:
    stored: Any = entries[number] if entries.dtype.hasobject else entries[number, ...]
    if decoder.member is not None:
        stored = stored[decoder.member]
    if decoder.function is None:
        return decode_image(stored, images.allocate, decoder.keeps_palette_indices)
    if decoder.is_opaque:
        stored = np.ascontiguousarray(stored).view(f"V{stored.shape[-1]}")[..., 0]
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


def values_to_cache(values: SampleValues, was_read: Array) -> RaggedArray | None:
    """A copy of the values of the samples that `was_read` marks, if they make a ragged array."""
    if isinstance(values, RaggedArray):
        return values.taken(np.flatnonzero(was_read))
    return RaggedArray.of(values[was_read])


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
