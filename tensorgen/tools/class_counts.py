"""Counting the classes of what look like labels: whole numbers, text and one-hot rows."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgen.fields.bound_field import BoundField
from tensorgen.util.arrays import Array

_FEW, _MOST, _LONGEST_NAME = 20, 1000, 100
# Past a few values, each must come this often on average.
_LEAST_REPEATS = 5
_LABEL = re.compile(r"label|class|target|(?<![a-z])y(?![a-z])", re.IGNORECASE)
_SERIAL = re.compile(r"(?<![a-z])(ids?|idx|index|n|no|num|number|count|event(id|num(ber)?)?)(?![a-z])", re.IGNORECASE)


def labels_in(leaf: Array) -> Array:
    """For each sample: its text if that is one string, and otherwise its class if it is one-hot, or -1."""
    if leaf.dtype.kind in "SU" and leaf.size == len(leaf):
        return leaf.ravel().astype(f"{leaf.dtype.kind}{_LONGEST_NAME + 1}")
    if leaf.dtype.kind not in "biuf" or leaf.ndim != 2 or not 1 < leaf.shape[1] <= _MOST:
        return np.full(len(leaf), -1)
    hot = (np.count_nonzero(leaf, axis=1) == 1) & (leaf.max(axis=1) == 1)
    return np.where(hot, leaf.argmax(axis=1), -1)


class ClassCounter:
    """The running counts of one field."""

    def __init__(self, field: BoundField) -> None:
        self._name = field.name
        self._declared = field.processing.classes is not None or field.processing.channels is not None
        self._numbers: Counter[Any] | None = Counter()
        self._labels: Counter[Any] | None = Counter()

    def add_labels(self, labels: Array) -> None:
        """What `labels_in` gave."""
        if self._labels is not None:
            self._labels.update(labels.tolist())
            too_long = labels.dtype.kind in "SU" and (np.char.str_len(labels) > _LONGEST_NAME).any()
            if -1 in self._labels or too_long or len(self._labels) > _MOST:
                self._labels = None

    def add_summary(self, classes: Mapping[Any, int] | None) -> None:
        """The counts of the epoch's statistics, which take in declared classes and whole numbers."""
        if classes is None:
            self._numbers = None
        elif self._numbers is not None:
            self._numbers.update(classes)

    def result(self) -> dict[str, int] | None:
        counts = self._numbers or Counter(dict(sorted((self._labels or {}).items())))
        if not counts or not (self._declared or self._look_like_classes(counts)):
            return None
        return {k.decode(errors="backslashreplace") if isinstance(k, bytes) else str(k): n for k, n in counts.items()}

    def _look_like_classes(self, counts: Counter[Any]) -> bool:
        repeats = counts.total() / len(counts)
        if _LABEL.search(self._name):
            return len(counts) <= _FEW or repeats > 1
        if _SERIAL.search(self._name):
            return len(counts) <= _FEW and repeats >= _LEAST_REPEATS
        return repeats > 1 if len(counts) <= _FEW else repeats >= _LEAST_REPEATS
