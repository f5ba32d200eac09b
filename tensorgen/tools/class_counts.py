"""Counting the classes of fields that look like labels: whole numbers, text and one-hot rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgen.fields.bound_field import BoundField
from tensorgen.util.arrays import Array

_FEW_CLASSES = 20
_MOST_CLASSES = 1000
_LONGEST_LABEL = 100
# Past a few values, each must come this often on average.
_LEAST_REPEATS = 5
_LABEL_NAME = re.compile(r"label|class|target|(?<![a-z])y(?![a-z])", re.IGNORECASE)
_SERIAL_NUMBER_NAME = re.compile(
    r"(?<![a-z])(ids?|idx|index|n|no|num|number|count|event(id|num(ber)?)?)(?![a-z])", re.IGNORECASE
)


def labels_in(leaf: Array) -> Array:
    """Return each sample's label: its text if it is one string, its class if it is a one-hot row, or else -1."""
    if leaf.dtype.kind in "SU" and leaf.size == len(leaf):
        return leaf.ravel().astype(f"{leaf.dtype.kind}{_LONGEST_LABEL + 1}")
    if leaf.dtype.kind not in "biuf" or leaf.ndim != 2 or not 1 < leaf.shape[1] <= _MOST_CLASSES:
        return np.full(len(leaf), -1)
    is_one_hot = (np.count_nonzero(leaf, axis=1) == 1) & (leaf.max(axis=1) == 1)
    return np.where(is_one_hot, leaf.argmax(axis=1), -1)


class ClassCounter:
    """The running class counts of one field, which `tensorgen check` reports if the field looks like labels.

    It keeps two counts: one from the epoch's summary, and one of text and one-hot labels. Each becomes None as soon as
    the field is seen not to be of that kind.
    """

    def __init__(self, field: BoundField) -> None:
        self._name = field.name
        self._has_declared_classes = field.processing.classes is not None or field.processing.one_hot_names is not None
        self._summary_counts: Counter[Any] | None = Counter()
        self._label_counts: Counter[Any] | None = Counter()

    def add_labels(self, labels: Array) -> None:
        """Count a batch's labels, as `labels_in` returns them."""
        if self._label_counts is not None:
            self._label_counts.update(labels.tolist())
            too_long = labels.dtype.kind in "SU" and (np.char.str_len(labels) > _LONGEST_LABEL).any()
            if -1 in self._label_counts or too_long or len(self._label_counts) > _MOST_CLASSES:
                self._label_counts = None

    def add_summary(self, classes: Mapping[Any, int] | None) -> None:
        """Add the class counts of an epoch's summary, which covers declared classes and whole numbers."""
        if classes is None:
            self._summary_counts = None
        elif self._summary_counts is not None:
            self._summary_counts.update(classes)

    def result(self) -> dict[str, int] | None:
        """Return the number of samples of each class, or None if the field does not look like labels."""
        counts = self._summary_counts or Counter(dict(sorted((self._label_counts or {}).items())))
        if not counts or not (self._has_declared_classes or self._look_like_classes(counts)):
            return None
        return {
            label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label): count
            for label, count in counts.items()
        }

    def _look_like_classes(self, counts: Counter[Any]) -> bool:
        """Whether the values are few or repeat enough. A name like `label` lowers the bar, and `id` raises it."""
        repeats = counts.total() / len(counts)
        if _LABEL_NAME.search(self._name):
            return len(counts) <= _FEW_CLASSES or repeats > 1
        if _SERIAL_NUMBER_NAME.search(self._name):
            return len(counts) <= _FEW_CLASSES and repeats >= _LEAST_REPEATS
        return repeats > 1 if len(counts) <= _FEW_CLASSES else repeats >= _LEAST_REPEATS
