"""The value source for a column of anndata's `obs`, which each file may store in a form of its own.

anndata picks the form by the values: text is categorical only if some of it repeats, and integers have a mask, or have
become floats, only if some are missing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorgen.conventions.base import Binding
from tensorgen.conventions.category_table import NO_CATEGORY, CategoryTable, CodeNames
from tensorgen.conventions.missing_marker import MISSING_CURE, MissingMarker
from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import PartialShape
from tensorgen.fields.casting import TEXT, cast, promote
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.hdf5.index import DatasetKey
from tensorgen.samples.conversion import NO_RULE
from tensorgen.samples.derived_source import DerivedSource, Input, InputRows
from tensorgen.util.arrays import Array, DType, Integers

#: The name of the convention for values with a mask.
NULLABLE = "nullable"


class ColumnForm(NamedTuple):
    """How some shards store a column: as plain values, as values with a mask, or as the codes of `categories`."""

    values: Input
    mask: Input | None
    categories: CodeNames | None
    #: The first of those shards, in words.
    where: str

    @property
    def dtype(self) -> DType | None:
        """The type of its values. None for a categorical that has no categories."""
        if self.categories == {}:
            return None
        dtype = np.array([*self.categories.values()]).dtype if self.categories else self.values.source.spec.dtype
        assert dtype is not None
        return TEXT if dtype.kind in "SU" else dtype


def mask_key(key: DatasetKey) -> DatasetKey:
    return DatasetKey(f"{key.path}/mask", or_at_root=key.or_at_root)


def column_source(binding: Binding, categories: Sequence[CodeNames | None], of_shard: Integers) -> AnndataColumnSource:
    """The source of a column. `of_shard` has each shard's place in `categories`, where None means that it has none."""
    key, dataset_index = binding.key, binding.dataset_index
    conventions = [each.meaning and each.meaning.convention for each in dataset_index.formats]
    has_mask = dataset_index.per_shard([each == NULLABLE for each in conventions]) > 0
    if any(len(each.shape) != 1 for each in dataset_index.formats if not each.fault):
        raise ConfigError(f"{key.name()!r} is a column in some files, but in others it is no list of values.")
    forms: list[ColumnForm] = []
    form_of_shard = np.full(len(of_shard), NO_RULE)
    for number, names in enumerate(categories):
        for keys, is_alike in (([key], ~has_mask), ([key, mask_key(key)], has_mask)):
            shards = np.flatnonzero((of_shard == number) & is_alike)
            if not len(shards):
                continue
            for alike, (values, *masks) in binding.inputs(keys, shards):
                form_of_shard[alike] = len(forms)
                forms.append(ColumnForm(values, masks[0] if masks else None, names, binding.index.where(alike.item(0))))
    dtype = _common_type(key.name(), forms)
    marker = MissingMarker.of(dtype) if binding.request.allows_missing else None
    return AnndataColumnSource(key.name(), forms, form_of_shard, binding.shapes_of_first_axis(), dtype, marker)


class AnndataColumnSource(DerivedSource):
    """A value source with a rule for each of `forms`. With no `marker`, a missing value fails its sample."""

    def __init__(
        self,
        name: str,
        forms: Sequence[ColumnForm],
        form_of_shard: Integers,
        shapes: set[PartialShape],
        dtype: DType,
        marker: MissingMarker | None,
    ) -> None:
        inputs = [each for form in forms for each in (form.values, form.mask) if each is not None]
        super().__init__(name, inputs, shapes, dtype if marker is None else marker.dtype, form_of_shard)
        self._forms = forms
        self._marker = marker
        without_category = {} if marker is None else {NO_CATEGORY: marker.value}
        self._tables = {
            rule: CategoryTable(without_category | form.categories, self.dtype)
            for rule, form in enumerate(forms)
            if form.categories is not None
        }

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        return processing if self._marker is None else self._marker.adapted(processing)

    def derive(self, rule: int, rows_of: InputRows) -> Array:
        form = self._forms[rule]
        stored = rows_of(form.values.id)
        if rule in self._tables:
            return self._tables[rule].names_of(stored)
        is_missing = np.zeros(stored.shape, bool) if form.mask is None else rows_of(form.mask.id) != 0
        values, changed = cast(stored, self.dtype)
        if changed is not None and (changed := changed & ~is_missing).any():
            problem = f"it holds {stored[changed].item(0)}, which {self.dtype}, its type in other files, would change"
            raise ReadError(Cause(FaultKind.VALUE, problem))
        if not is_missing.any():
            return values.copy()
        if self._marker is None:
            raise ReadError(Cause(FaultKind.NO_VALUE, "its mask marks it as missing", MISSING_CURE))
        return np.where(is_missing, self._marker.value, values)


def _common_type(name: str, forms: Sequence[ColumnForm]) -> DType:
    """The type that holds the values of all the forms, or else float64, to which each integer is cast with a check."""
    where_of = {dtype: form.where for form in forms if (dtype := form.dtype) is not None}
    if TEXT in where_of and len(where_of) > 1:
        other = next(dtype for dtype in where_of if dtype != TEXT)
        raise ConfigError(
            f"{name!r} is text in {where_of[TEXT]}, and {other} in {where_of[other]}. Give it one type in every file."
        )
    dtype = promote(list(where_of) or [TEXT])
    return np.dtype(np.float64) if dtype is None else dtype
