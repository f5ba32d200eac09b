"""anndata's columns of integers, booleans or text that may be missing, each a group of values and their mask."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorgen.conventions.base import Binding, Convention
from tensorgen.conventions.markers import MISSING_CURE, MissingMarker
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import PartialShape
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.hdf5.index import DatasetKey
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised
from tensorgen.samples.conversion import NO_RULE
from tensorgen.samples.derived_source import DerivedSource, Input, InputRows
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array, DType, Integers
from tensorgen.util.string_arrays import as_text

_ENCODINGS = frozenset({"nullable-integer", "nullable-boolean", "nullable-string-array"})


class NullableColumn(Convention):
    """The convention for values with a mask. The path of the group gives the values, and what is masked is missing."""

    name = "nullable"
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
        return (_mask_key(key),)

    def source(self, binding: Binding) -> ValueSource | None:
        request, key, meanings = binding.request, binding.key, binding.meanings(self)
        if request.decode is False or request.member is not None or request.features is not None:
            return None
        rules: list[list[Input]] = []
        rule_of_shard = np.full(len(meanings.of_shard), NO_RULE)
        for number, details in enumerate(meanings.details):
            # A file in which none is missing may have a plain dataset.
            keys = [key] if details is None else [key, _mask_key(key)]
            for alike, inputs in binding.inputs(keys, np.flatnonzero(meanings.of_shard == number)):
                rule_of_shard[alike] = len(rules)
                rules.append(inputs)
        dtype = binding.stored_source().spec.dtype
        assert dtype is not None
        dtype = np.dtype(str) if dtype.kind in "SU" else dtype
        marker = MissingMarker.of(dtype) if request.allows_missing else None
        return MaskedSource(key.name(), rules, rule_of_shard, binding.shapes_of_first_axis(), dtype, marker)


class MaskedSource(DerivedSource):
    """A value source with a rule for each of `rules`: its values and, if they have one, their mask."""

    def __init__(
        self,
        name: str,
        rules: Sequence[list[Input]],
        rule_of_shard: Integers,
        shapes: set[PartialShape],
        dtype: DType,
        marker: MissingMarker | None,
    ) -> None:
        inputs = [each for rule in rules for each in rule]
        super().__init__(name, inputs, shapes, dtype if marker is None else marker.dtype, rule_of_shard)
        self._rules = [[each.id for each in rule] for rule in rules]
        self._marker = marker

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        return processing if self._marker is None else self._marker.adapted(processing)

    def derive(self, rule: int, rows_of: InputRows) -> Array:
        stored, *masks = map(rows_of, self._rules[rule])
        values = (as_text(stored) if stored.dtype.kind == "S" else stored).astype(self.dtype)
        if not masks or not masks[0].any():
            return values
        if self._marker is None:
            raise ReadError(Cause(FaultKind.NO_VALUE, "its mask marks it as missing", MISSING_CURE))
        return np.where(masks[0], self._marker.value, values)


def _mask_key(key: DatasetKey) -> DatasetKey:
    return DatasetKey(f"{key.path}/mask", or_at_root=key.or_at_root)
