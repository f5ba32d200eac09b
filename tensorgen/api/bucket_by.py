"""Reading the values of a loader's `bucket_by`, before its first epoch."""

from __future__ import annotations

import logging
import math
from typing import Any

import numpy as np

from tensorgen.api.field_lookup import FieldLookup
from tensorgen.api.field_reader import FieldReader
from tensorgen.api.stored_lengths import stored_lengths
from tensorgen.api.value_memory import require_memory_for_values
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import Fault, error_for, fault_message
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.field import Field
from tensorgen.samples.bucket_values import BucketValues
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Floats

logger = logging.getLogger("tensorgen")


def check_bucket_by(value: Any) -> None:
    if not isinstance(value, str | Field | None):
        raise ConfigError(
            "bucket_by must be a dataset's path or a Field, such as Field('tokens').lengths() or "
            f"Field(table=..., column=...), not {value!r:.100}."
        )


def read_bucket_values(
    mixture: Mixture, field: str | Field, lookup: FieldLookup, field_reader: FieldReader, *, tolerant: bool
) -> BucketValues:
    """Read a field once for each sample set of a mixture. If `tolerant`, a sample that fails gets NaN."""
    by_sample_set = {}
    for sample_set in mixture.sample_sets:
        selection = mixture.selection(mixture.pool_of(sample_set))
        require_memory_for_values(selection, "bucket_by")
        try:
            values = _numbers(lookup.with_only(selection, field, None), field_reader)
        except DataError:
            if not tolerant:
                raise
            values = _readable_numbers(selection, field, lookup, field_reader)
        by_sample_set[sample_set] = selection.numbers, values
    return BucketValues(tuple(by_sample_set[component.sample_set] for component in mixture.components))


def _readable_numbers(selection: Selection, field: Any, lookup: FieldLookup, field_reader: FieldReader) -> Floats:
    """The field's values, with NaN for each sample that fails. Raises if all do."""
    faults: list[Fault] = []
    alone = lookup.with_only(selection, field, faults)
    readable = field_reader.readable(alone, faults)
    if not len(readable):
        raise error_for(faults[0])
    values = np.full(len(selection), np.nan)
    values[selection.numbers.rank(readable.to_array())] = _numbers(Selection(alone.sample_set, readable), field_reader)
    if faults:
        preface = f"{len(selection) - len(readable):,} samples have no value for bucket_by, and count as the largest. "
        logger.warning(fault_message(faults[0], f"{preface}The first: "))
    return values


def _numbers(selection: Selection, field_reader: FieldReader) -> Floats:
    """The values of a selection's only field, which must be one real number a sample."""
    (field,) = selection.sample_set.fields
    _require_number(field.name, field.spec)
    values = stored_lengths(selection, field_reader)
    if values is None:
        values = field_reader.read(selection)
    spec = ArraySpec((None,), None) if values.dtype.hasobject else ArraySpec(values.shape[1:], values.dtype)
    _require_number(field.name, spec)
    return values.reshape(-1).astype(np.float64)


def _require_number(name: str, spec: ArraySpec) -> None:
    """Raise if what is known of a field shows that a sample's value is not one real number."""
    if spec.dtype is not None and spec.dtype.kind in "SU":
        cure = "Store its length and pass that, or number its values with Field(..., classes=names, one_hot=False)."
    elif spec.shape is not None and math.prod(size or 0 for size in spec.shape) != 1:
        cure = "To bucket by its length, pass its Field's lengths(), as in bucket_by=Field('tokens').lengths()."
    elif spec.dtype is not None and spec.dtype.kind not in "biuf":
        cure = "Give its Field a member, or a read function that returns a real number."
    else:
        return
    raise ConfigError(f"bucket_by needs one real number for each sample, but {name!r} is {spec}. {cure}")
