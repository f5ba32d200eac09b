"""The value source for a field that a function of the user's reads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tensorgen.fields.array_spec import ArraySpec
from tensorgen.hdf5.requests import RowRequest
from tensorgen.samples.locator import LocatedSamples
from tensorgen.samples.read_function import ReadFunction
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array


class FunctionSource(ValueSource):
    """A value source that is a user's function. Its `spec` is known only if its results may be cached."""

    def __init__(self, name: str, function: ReadFunction, spec: ArraySpec) -> None:
        shape, dtype = spec.whole_shape, spec.dtype
        sample_bytes = 0 if shape is None or dtype is None else math.prod(shape) * dtype.itemsize
        super().__init__(name, spec, sample_bytes, dense=spec.fixed)
        self.function = function

    def read(self, samples: LocatedSamples, out: Array) -> Sequence[RowRequest]:
        return ()  # The worker calls `function`, once the other sources are read.
