"""Finding a field's lengths without reading its values."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorgen.api.field_reader import FieldReader
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.heap import REFERENCE
from tensorgen.hdf5.row_offsets import BAD_OFFSET
from tensorgen.hdf5.split_dataset import SplitDataset
from tensorgen.samples.hdf5_source import Hdf5Source
from tensorgen.samples.selection import Selection
from tensorgen.samples.split_rows_source import SplitRowsSource
from tensorgen.util.arrays import Array, Integers


def stored_lengths(selection: Selection, field_reader: FieldReader) -> Array | None:
    """The values of a selection's only field if that is `lengths()`, and the index or the heap's references have them.

    Otherwise None: the field is something else, or its lengths depend on its values, as those of images do.
    """
    (field,) = selection.sample_set.fields
    source, processing = selection.sample_set.source_of(field), field.processing
    has_stored_shape = not (field.stacked or field.parts[0] or field.source_refs[0][1] or processing.ops)
    is_plain = type(source) in (Hdf5Source, SplitRowsSource) and not (source.decoder or source.conversion)
    if processing.delivers != "lengths" or not has_stored_shape or not is_plain or field.windowed:
        return None
    (dataset,) = source.datasets
    samples = selection.sample_set.sample_index.locator.located(selection.numbers.to_array())
    if source.offsets is not None or ((absent := source.absent(samples)) is not None and absent.any()):
        return None
    if isinstance(dataset, SplitDataset):
        starts, stops = dataset.bounds(samples.shards, source.rows_to_read(samples))
        lengths = None if BAD_OFFSET in starts or BAD_OFFSET in stops else stops - starts
    elif dataset.has_variable_length:
        lengths = _lengths_in_references(selection, dataset, field_reader)
    else:
        shapes = [geometry.row_shape or (-1,) for geometry in dataset.geometries]
        lengths = dataset.index.per_shard([shape[0] for shape in shapes])[samples.shards]
    if lengths is None or (lengths < 0).any():  # Reading then finds what is wrong.
        return None
    longest = processing.shape[0] if processing.shape else None
    return lengths if longest is None else np.minimum(lengths, longest)


def _lengths_in_references(selection: Selection, dataset: ShardedDataset, field_reader: FieldReader) -> Integers | None:
    """Read the references of variable-length rows, each of which has its row's length."""
    stored = dataset.heap_references
    if stored is None or stored.shape != ():
        return None
    source = Hdf5Source(stored, (), None, None)
    operands = [(0, None, source.spec)]
    field = BoundField.of(
        source.name, ProcessingSpec(), operands, stacked=False, parts=[()], windowed=False, complete=source.complete
    )
    sample_set = replace(selection.sample_set.with_fields([field]), sources=(source,))
    references = field_reader.read(replace(selection, sample_set=sample_set)).view(REFERENCE)
    return np.where(references["address"] == 0, 0, references["length"]).astype(np.int64)
