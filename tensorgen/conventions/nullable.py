"""anndata's columns of integers, booleans or text that may be missing, each a group of values and their mask."""

from __future__ import annotations

import numpy as np

from tensorgen.conventions.anndata_column import NULLABLE, column_source, mask_key
from tensorgen.conventions.base import Binding, Convention, MeaningRequest
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.hdf5.index import DatasetIndex, DatasetKey
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised
from tensorgen.samples.conversion import NO_RULE
from tensorgen.samples.value_source import ValueSource

_ENCODINGS = frozenset({"nullable-integer", "nullable-boolean", "nullable-string-array"})


class NullableColumn(Convention):
    """The convention for values with a mask. The path of the group gives the values, and what is masked is missing."""

    name = NULLABLE
    has_rows = True

    def recognise(self, found: FoundObject) -> Recognised | None:
        if not found.is_group or found.text("encoding-type") not in _ENCODINGS:
            return None
        shapes = [getattr(found.at(name), "shape", None) for name in ("values", "mask")]
        if shapes[0] != shapes[1] or len(shapes[0] or ()) != 1:
            problem = f"its values and its mask must be lists of one length, but have the shapes {shapes}"
            raise ReadError(Cause(FaultKind.UNREADABLE, problem))
        return Recognised(Meaning.of(self.name), "values")

    def companions(self, key: DatasetKey, meaning: Meaning) -> tuple[DatasetKey, ...]:
        return (mask_key(key),)

    def gives_one_type(self, request: MeaningRequest, dataset_index: DatasetIndex) -> bool:
        return request.asks_for_column

    def source(self, binding: Binding) -> ValueSource | None:
        if not binding.request.asks_for_column:
            return None
        return column_source(binding, [None], np.where(binding.dataset_index.unreadable, NO_RULE, 0))
