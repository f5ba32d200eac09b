"""Reading one field of a selection, named in any of the ways that users name it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.api.field_reader import FieldReader
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import (
    Fault,
    error_for,
    fault_message,
)
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field, as_field
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.fields.tensor_maps import fields_of, is_tensor_map
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Array, Flags

logger = logging.getLogger("tensorgen")


class FieldLookup:
    """Values come in file order. `finished` gives a set with the figures that its fields need."""

    def __init__(self, field_reader: FieldReader, finished: Callable[[SampleSet], SampleSet]) -> None:
        self._field_reader = field_reader
        self._finished = finished

    def values(self, selection: Selection, field: Any) -> Array:
        return self._field_reader.read(self._giving(selection, field, None))

    def present(self, selection: Selection, field: Any) -> Flags:
        """Which samples have a value, by that field or by the selection's own of that name."""
        own = _own(selection.sample_set, field)
        sample_set = (
            self._giving(selection, field, None).sample_set if own is None else selection.sample_set.with_fields([own])
        )
        if (bound_field := sample_set.fields[0].presence()) is None:
            return np.ones(len(selection), bool)
        return self._field_reader.read(replace(selection, sample_set=sample_set.with_fields([bound_field])))

    def having(self, selection: Selection, field: Any) -> Selection:
        """Without the samples for which a field cannot be read."""
        faults: list[Fault] = []
        kept = self._field_reader.readable(self._giving(selection, field, faults), faults)
        if not len(kept):
            raise error_for(faults[0])
        if faults:
            logger.warning(fault_message(faults[0], f"Leaving out {len(selection) - len(kept):,} samples. The first: "))
        return replace(selection.minus(selection.numbers - kept), excluded=(*selection.excluded, *faults[:1000]))

    def tolerantly(self, selection: Selection, fields: list[Any], work: Callable[[Selection], Any]) -> Any:
        """Do something that reads these fields, and if that fails, do it without the samples that are to blame."""
        try:
            return work(selection)
        except DataError:
            for field in fields:
                selection = selection if field is None or field is False else self.having(selection, field)
            return work(selection)

    def _giving(self, selection: Selection, field: Any, faults: list[Fault] | None) -> Selection:
        sample_set, table = selection.sample_set, selection.sample_set.sample_index.table
        if (
            isinstance(field, str)
            and field in sample_set.names
            and all(field != bound_field.name for bound_field in sample_set.fields)
        ):
            leaf = sample_set.names.index(field)  # A key of the batch gives what the batch has.
            sample_set = self._finished(sample_set) if sample_set.fields[leaf].processing.needs_figures else sample_set
            return replace(selection, sample_set=sample_set.with_fields([sample_set.fields[leaf]]))
        if (own := _own(sample_set, field)) is not None and not _is_plain(sample_set, own):
            processing = own.processing
            raw = (
                ProcessingSpec()
                if processing.classes or processing.standardize
                else ProcessingSpec(processing.dtype, missing=processing.missing)
            )
            return replace(selection, sample_set=sample_set.with_fields([replace(own, processing=raw)]))
        if is_tensor_map(field):
            (field,) = fields_of([field])
        elif not isinstance(field, str | Field):
            raise ConfigError(f"Expected a dataset's path or a Field, not {field!r:.100}.")
        elif isinstance(field, str) and table is not None and table.has(field):
            field = Field(column=field)
        return self._field_reader.bound(sample_set.sample_index, selection.numbers, as_field(field), faults)


def _own(sample_set: SampleSet, field: Any) -> BoundField | None:
    pairs = zip(sample_set.names, sample_set.fields, strict=True) if isinstance(field, str) else ()
    named = (
        bound_field for key, bound_field in pairs if field in (key, bound_field.name, bound_field.name.lstrip("@"))
    )
    return next((bound_field for bound_field in named if bound_field.processing.gives == "values"), None)


def _is_plain(sample_set: SampleSet, bound_field: BoundField) -> bool:
    """Whether its name alone finds its dataset."""
    datasets = sample_set.source_of(bound_field).datasets
    if len(datasets) != 1:
        return False
    (dataset,) = datasets
    needs_arguments = dataset.index_number or dataset.sample_slice.axis or dataset.key.first
    return not needs_arguments and bound_field.name == dataset.key.path
