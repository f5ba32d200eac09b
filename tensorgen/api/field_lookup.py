"""Reading one field of a selection, named in any of the ways that users name it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.api.field_reader import FieldReader
from tensorgen.api.figures import compute_figures, figures_key
from tensorgen.api.file_figures import FileFigures, by_shard
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import Fault, error_for, fault_message
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field, as_field
from tensorgen.fields.processing_spec import Figures, ProcessingSpec
from tensorgen.fields.tensor_maps import fields_of, is_tensor_map
from tensorgen.hdf5.sample_slice import RowUnit
from tensorgen.pipeline.stats import MOST_LISTED
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Array, Flags

logger = logging.getLogger("tensorgen")


class FieldLookup:
    """The reader behind `Samples.values`, `split` and `balanced`, which works out what field the user means.

    A field may be named by its key in the batch, a dataset's path, a table's column, a `Field` or a TensorMap. Values
    come in file order. `with_figures` adds to a sample set the normalisation statistics that its fields need, and those
    of any other field are computed from the samples `fitted_on`, or by `file_figures`.
    """

    def __init__(
        self,
        field_reader: FieldReader,
        with_figures: Callable[[SampleSet], SampleSet],
        fitted_on: list[Selection],
        file_figures: FileFigures,
    ) -> None:
        self._fitted_on = fitted_on
        self._file_figures = file_figures
        self._other_figures: dict[Field, Figures] = {}
        self._field_reader = field_reader
        self._with_figures = with_figures

    def values(self, selection: Selection, field: Any) -> Array:
        return self._field_reader.read(self.with_only(selection, field, None))

    def present(self, selection: Selection, field: Any) -> Flags:
        """Which samples have a value for `field`. If the selection has a field of that name, that one decides."""
        declared = _declared_field(selection.sample_set, field)
        if declared is None:
            sample_set = self.with_only(selection, field, None).sample_set
        else:
            sample_set = selection.sample_set.with_fields([declared])
        presence_field = sample_set.fields[0].presence()
        if presence_field is None:
            return np.ones(len(selection), bool)
        return self._field_reader.read(replace(selection, sample_set=sample_set.with_fields([presence_field])))

    def having(self, selection: Selection, field: Any) -> Selection:
        """The selection without the samples for which `field` cannot be read. Raises if none is left."""
        faults: list[Fault] = []
        kept = self._field_reader.readable(self.with_only(selection, field, faults), faults)
        if not len(kept):
            raise error_for(faults[0])
        if faults:
            logger.warning(fault_message(faults[0], f"Leaving out {len(selection) - len(kept):,} samples. The first: "))
        excluded = (*selection.excluded, *faults[:MOST_LISTED])
        return replace(selection.minus(selection.numbers - kept), excluded=excluded)

    def tolerantly(self, selection: Selection, fields: list[Any], work: Callable[[Selection], Any]) -> Any:
        """Call `work`, which reads `fields`. After a `DataError`, call it again without the samples to blame."""
        try:
            return work(selection)
        except DataError:
            for field in fields:
                if field is not None and field is not False:
                    selection = self.having(selection, field)
            return work(selection)

    def with_only(self, selection: Selection, field: Any, faults: list[Fault] | None) -> Selection:
        """The same samples, with `field` as their only field. `faults` is as for `FieldReader.bound`."""
        sample_set, table = selection.sample_set, selection.sample_set.sample_index.table
        if (
            isinstance(field, str)
            and field in sample_set.names
            and all(field != bound_field.name for bound_field in sample_set.fields)
        ):
            leaf = sample_set.names.index(field)  # A key of the batch gives what the batch has.
            if sample_set.fields[leaf].processing.needs_figures:
                sample_set = self._with_figures(sample_set)
            return replace(selection, sample_set=sample_set.with_fields([sample_set.fields[leaf]]))
        declared = _declared_field(sample_set, field)
        if declared is not None and not _is_found_by_name(sample_set, declared):
            # Only the declared field knows how to find these values, so it is read, with little or no processing.
            processing = declared.processing
            raw = (
                ProcessingSpec()
                if processing.classes or processing.standardize
                else ProcessingSpec(processing.dtype, missing=processing.missing)
            )
            for source in (sample_set.sources[source_id] for source_id, _ in declared.source_refs):
                # A class that stands for what is missing is a name like the others.
                is_name = isinstance(processing.missing, str) and source.adapted(raw) is not raw
                raw = source.adapted(replace(raw, missing=processing.missing) if is_name else raw)
            unmasked = replace(declared, processing=raw, where=None, figures_from=None)
            return replace(selection, sample_set=sample_set.with_fields([unmasked]))
        if is_tensor_map(field):
            (field,) = fields_of([field])
        elif not isinstance(field, str | Field):
            raise ConfigError(f"Expected a dataset's path or a Field, not {field!r:.100}.")
        elif isinstance(field, str) and table is not None and table.has(field):
            field = Field(column=field)
        bound = self._field_reader.bound(sample_set.sample_index, selection.numbers, as_field(field), faults)
        (bound_field,) = bound.sample_set.fields
        if not bound_field.processing.needs_figures:
            return bound
        figures = self._figures_of(as_field(field), bound, sample_set, tolerant=faults is not None)
        return replace(bound, sample_set=bound.sample_set.with_figures({bound.sample_set.names[0]: figures}))

    def _figures_of(self, field: Field, bound: Selection, sample_set: SampleSet, *, tolerant: bool) -> Figures:
        """The figures that a sample set's batches use for a field, or would use if they had it.

        `bound` is some of its samples with only that field.
        """
        sample_index, (bound_field,) = sample_set.sample_index, bound.sample_set.fields
        if (leaf := _leaf_with_same_figures(sample_set, bound.sample_set)) is not None:
            processing = self._with_figures(sample_set).fields[leaf].processing
            figures = processing.figures or processing.shard_figures
            assert figures is not None
            return figures
        if field._figures_from is not None:
            figures_source = self._field_reader.bound(sample_index, bound.numbers, field._figures_from, [])
            return self._figures_of(field._figures_from, figures_source, sample_set, tolerant=tolerant)
        if bound_field.processing.is_by_file:
            return by_shard(self._file_figures.of_other_field(field, bound, self._field_reader), sample_index)
        if field not in self._other_figures:
            selections = [
                self._field_reader.bound(each.sample_set.sample_index, each.numbers, field, [] if tolerant else None)
                for each in self._fitted_on
            ]
            (self._other_figures[field],) = compute_figures(selections, self._field_reader).values()
        return self._other_figures[field]


def _leaf_with_same_figures(sample_set: SampleSet, alone: SampleSet) -> int | None:
    """The leaf whose figures suit the one field of `alone`, if any. One with the same rows of a window comes first."""
    (wanted,) = alone.fields
    offsets = np.asarray(alone.source_of(wanted).offsets).tolist()
    leaves = [leaf for leaf, declared in enumerate(sample_set.fields) if figures_key(declared) == figures_key(wanted)]
    return min(
        leaves,
        key=lambda leaf: np.asarray(sample_set.source_of(sample_set.fields[leaf]).offsets).tolist() != offsets,
        default=None,
    )


def _declared_field(sample_set: SampleSet, field: Any) -> BoundField | None:
    """The sample set's own field of values that `field` names, by its key in the batch or its name, if any."""
    if not isinstance(field, str):
        return None
    for key, bound_field in zip(sample_set.names, sample_set.fields, strict=True):
        is_named = field in (key, bound_field.name, bound_field.name.lstrip("@"))
        if is_named and bound_field.processing.delivers == "values":
            return bound_field
    return None


def _is_found_by_name(sample_set: SampleSet, bound_field: BoundField) -> bool:
    """Whether a field's name alone finds its dataset, with no other argument of `Field`."""
    datasets = sample_set.source_of(bound_field).datasets
    if len(datasets) != 1 or bound_field.conversion:
        return False
    (dataset,) = datasets
    if bound_field.processing.missing is not None and any(each.stored_at for each in dataset.index.formats):
        return False  # Its convention fails a sample that has no value, unless the field allows that.
    needs_arguments = dataset.index_number or dataset.sample_slice.axis or dataset.key.first or dataset.key.or_at_root
    return not needs_arguments and dataset.sample_slice.unit is RowUnit.ROW and bound_field.name == dataset.key.path
