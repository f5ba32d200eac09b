"""Reading rows that differ in length a batch at a time: from the global heap, or from plain datasets."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorgen.faults import Cause, ReadError
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.heap import REFERENCE, GlobalHeap
from tensorgen.hdf5.read_plan import GatherPlan
from tensorgen.ragged import RaggedArray, SampleValues
from tensorgen.util.arrays import Array, Integers, starts_of
from tensorgen.util.string_arrays import as_text

#: Carries out a plan, and gives the cause for each sample that failed.
PlanRunner = Callable[[GatherPlan], dict[int, Cause]]


class RaggedResult(NamedTuple):
    """The values that were read, and the cause for each sample that failed."""

    values: SampleValues
    failures: dict[int, Cause]


def read_from_heap(
    dataset: ShardedDataset, references: Array, files: Integers, heap: GlobalHeap, run: PlanRunner
) -> RaggedResult:
    """Read what references lead to. `references` has a row for each sample, and `files` has each sample's file."""
    per_sample = math.prod(references.shape[1:])
    is_text = not dataset.dtype.itemsize
    dtype = np.dtype(np.uint8) if is_text else dataset.dtype
    ranges, causes = heap.locate(files.repeat(per_sample), references.reshape(-1).view(REFERENCE), dtype.itemsize)
    failures = {number // per_sample: cause for number, cause in causes.items()}
    byte_offsets = starts_of(ranges.sizes)
    values = np.empty(byte_offsets.item(-1) // dtype.itemsize, dtype)
    failures |= run(GatherPlan(ranges, np.arange(len(files)).repeat(per_sample), dtype, values, byte_offsets[:-1]))
    if is_text:
        return RaggedResult(_as_strings(values.tobytes(), byte_offsets.tolist(), references.shape, failures), failures)
    lengths = ranges.sizes[:, np.newaxis] // dtype.itemsize
    return RaggedResult(RaggedArray(values, byte_offsets // dtype.itemsize, lengths), failures)


def _as_strings(data: bytes, offsets: list[int], shape: tuple[int, ...], failures: dict[int, Cause]) -> Array:
    """An array of objects, with each sample's strings as an array. One that is not UTF-8 is added to `failures`."""
    strings = [data[start:stop] for start, stop in itertools.pairwise(offsets)]
    if b"\0" in data:  # HDF5 hands over a C string, which ends there.
        strings = [string.partition(b"\0")[0] for string in strings]
    if len(shape) == 1:
        try:
            return np.fromiter((np.array(string.decode()) for string in strings), object, len(strings))
        except UnicodeDecodeError:
            pass  # The loop below finds the samples to blame.
    by_sample = np.fromiter(strings, object, len(strings)).reshape(shape)
    samples = np.empty(len(by_sample), object)
    for sample in range(len(samples)):
        try:
            samples[sample] = as_text(by_sample[sample, ...])
        except ReadError as error:
            failures.setdefault(sample, error.cause)
    return samples
