"""From stored labels to the numbers of their classes, and from those to one-hot vectors."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.casting import cast
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.string_arrays import as_text

_LISTED = 12


def class_numbers(values: Array, processing: ProcessingSpec) -> tuple[Integers, str]:
    """Each value's class number, or -1 if it has none, and the end of a message that says why not."""
    classes = processing.classes
    assert classes is not None
    if values.dtype.kind not in ("biuf" if processing.bins is not None else "biufSU"):
        raise ReadError(Cause(FaultKind.VALUE, f"it holds {values.dtype}, which cannot be divided into classes"))
    if processing.bins is not None:
        return np.where(np.isnan(values), -1, np.digitize(values, processing.bins)), "which lies in no bin"
    hint = "If it means that the label is missing, pass it as sentinel="
    if not isinstance(classes, range):
        listed = ", ".join(map(repr, classes[:_LISTED])) + (", ..." if len(classes) > _LISTED else "")
        refusal = f"which is none of its classes ({listed}). {hint}"
        names = np.array(classes)
        if values.dtype.kind in "SU" and names.dtype.kind == "U":
            return _find(as_text(values) if values.dtype.kind == "S" else values, names), refusal
        # Classes that are numbers, or are all named like numbers, are the stored values themselves.
        codes, not_numeric = cast(names, np.dtype(np.float64)) if names.dtype.kind == "U" else (names, None)
        if not_numeric is None:
            numbers, unreadable = cast(values, np.dtype(np.float64)) if values.dtype.kind in "SU" else (values, None)
            matched = _find(numbers, codes.astype(numbers.dtype) if numbers.dtype.kind == "f" else codes)
            return matched if unreadable is None else np.where(unreadable, -1, matched), refusal
    # The values are the classes' numbers, whether or not those have names.
    numbers, changed = cast(values, np.dtype(np.int64))
    wrong = (numbers < 0) | (numbers >= len(classes))
    numbers = np.where(wrong if changed is None else wrong | changed, -1, numbers)
    return numbers, f"but its {len(classes):,} classes are numbered 0 to {len(classes) - 1}. {hint}"


def _find(values: Array, names: Array) -> Integers:
    """The index of each value in `names`, or -1."""
    order = np.argsort(names)
    nearest = order[np.minimum(np.searchsorted(names[order], values), len(names) - 1)]
    return np.where(names[nearest] == values, nearest, -1)


def one_hot(numbers: Integers, count: int, dtype: np.dtype[Any]) -> Array:
    """One-hot vectors for these class numbers, along a new last axis. -1 gives all zeros."""
    result = np.zeros((numbers.size, count), dtype)
    with_class = np.flatnonzero(numbers >= 0)
    result[with_class, numbers.ravel()[with_class]] = 1
    return result.reshape(*numbers.shape, count)
