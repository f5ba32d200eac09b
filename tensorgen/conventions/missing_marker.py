"""How a convention tells a field's processing that a value is missing: by a value that no data has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tensorgen.fields.casting import holds
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.util.arrays import DType

MISSING_CURE = "To deliver the sample all the same, give its Field missing="
_MISSING_TEXT = "<NA>"


class MissingMarker(NamedTuple):
    """A value that stands for a missing one, until processing takes it for a sentinel."""

    value: Any
    #: The type that holds it and all real values, and the type that those have without it.
    dtype: DType
    real_dtype: DType

    @classmethod
    def of(cls, dtype: DType) -> MissingMarker:
        if dtype.kind in "fc":
            return cls(np.nan, dtype, dtype)
        if dtype.kind == "U":
            return cls(
                _MISSING_TEXT, np.result_type(dtype, np.array(_MISSING_TEXT)) if dtype.itemsize else dtype, dtype
            )
        if dtype == np.uint64:
            return cls(int(np.iinfo(dtype).max), dtype, dtype)
        return cls(int(np.iinfo(np.int64).min), np.dtype(np.int64), dtype)

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        """The processing with this as a sentinel. Whole numbers get their own type back, if that holds `missing`."""
        if any(each is self.value for each in processing.sentinels):
            return processing
        dtype, missing = processing.dtype, processing.missing
        has_type = dtype is not None or processing.classes is not None or processing.standardize
        if not has_type and self.real_dtype.kind in "biu" and isinstance(missing, int | float):
            candidates = self.real_dtype, self.dtype, np.dtype(np.float64)
            dtype = next((each for each in candidates if holds(each, missing)), None)
        return replace(processing, dtype=dtype, sentinels=(*processing.sentinels, self.value))
