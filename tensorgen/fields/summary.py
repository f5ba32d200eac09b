"""Each epoch's summary of the small fields.

A worker sends a summary row of floats for each sample, with some columns for each field. The trainer adds up the rows
of the batches that it delivers.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensorgen.fields.bound_field import BoundField, SummarySpec
from tensorgen.fields.casting import cast
from tensorgen.fields.shapes import padded
from tensorgen.util.arrays import Array, Flags, Integers

# Two NaNs that no arithmetic gives: a value that is missing, and an element that holds only padding.
_MISSING_BITS, _PADDING_BITS = 0x7FF8_7467_0000_0001, 0x7FF8_7467_0000_0002
_MISSING, _PADDING = np.array([_MISSING_BITS, _PADDING_BITS]).view(np.float64)
# Whole numbers with more distinct values than this are not taken for labels.
_MOST_LABELS = 1000


@dataclass(frozen=True)
class Summary:
    """Statistics of one field's stored values in the samples that an epoch delivered, without any padding.

    They are from before standardising, augmentations and transforms. Where a sample has several values, `mean`, `std`,
    `min` and `max` are arrays with an entry for each. Those four leave out NaNs, and are None for a field of classes.

    Attributes:
        count: How many values there were, NaNs included.
        missing: How many more were missing.
        nans: How many were NaN.
        classes: How often each class came. A single whole number with up to 1,000 different values is counted too,
            and so is a map of labels with up to 256 classes.
    """

    count: int
    missing: int
    classes: Mapping[Any, int] | None = None
    mean: Any = None
    std: Any = None
    min: Any = None
    max: Any = None
    nans: int = 0


def observe_values(
    field: BoundField, values: Array, missing_elements: Flags | None, outside: Flags | None, summary_rows: Array
) -> None:
    """Write a field's stored values into its columns of the summary rows, marking gaps and padding."""
    summary_spec = field.summary_spec
    if summary_spec is None:
        return
    if summary_spec.kind == "class":
        summary_rows[:, 0] = np.where(values.any(axis=-1), values.argmax(axis=-1), _MISSING)
        return
    if (
        missing_elements is None
        and outside is None
        and values.size == summary_rows.size
        and values.dtype.kind in "biuf"
    ):
        summary_rows[...] = values.reshape(summary_rows.shape)
        return
    values = cast(values, np.dtype(np.float64))[0]
    for flags, mark in (missing_elements, _MISSING), (outside, _PADDING):
        if flags is not None:
            values = np.where(flags, mark, values)
    summary_rows[...] = padded(values, summary_spec.shape, _PADDING).reshape(summary_rows.shape)


def observe_classes(
    summary_spec: SummarySpec | None,
    numbers: Integers,
    missing_elements: Flags | None,
    outside: Flags | None,
    summary_rows: Array,
) -> None:
    """Write each sample's class, or its count of each class, into a field's columns of the summary rows."""
    if summary_spec is None:
        return
    if summary_spec.kind == "class":
        summary_rows[:, 0] = _PADDING
        width = min(numbers[0].size, 1)  # An empty sample has no class, and stays padding.
        summary_rows[:, :width] = np.where(numbers < 0, _MISSING, numbers).reshape(len(summary_rows), -1)
        if outside is not None:
            summary_rows[outside.reshape(summary_rows.shape)] = _PADDING
        return
    # After the classes comes a count of what is missing, and then one that is dropped.
    count = summary_spec.width + 1
    missing_bin, dropped_bin = count - 2, count - 1
    numbers = np.where(numbers < 0, dropped_bin, numbers)
    for flags, number in (missing_elements, missing_bin), (outside, dropped_bin):
        if flags is not None:
            numbers = np.where(flags, number, numbers)
    cells = numbers.reshape(len(summary_rows), -1) + np.arange(len(summary_rows))[:, np.newaxis] * count
    summary_rows[...] = np.bincount(cells.ravel(), minlength=len(summary_rows) * count).reshape(-1, count)[:, :-1]


def observe_nothing(field: BoundField, summary_rows: Array) -> None:
    """Fill a field's columns of the summary rows so that they add nothing to its summary."""
    summary_rows[...] = 0 if field.summary_spec is not None and field.summary_spec.kind == "counts" else _PADDING


class Moments:
    """The running count, mean and sum of squared deviations of each column, merged as Chan et al. do.

    Both summaries and normalisation statistics are computed with it.
    """

    def __init__(self, width: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, width))

    @staticmethod
    def of(columns: Array, counted: Flags) -> Array:
        """What `add` takes: the count, the mean and the squares of the `counted` values in each row of `columns`."""
        count = counted.sum(axis=1)
        with np.errstate(all="ignore"):
            mean = columns.sum(axis=1, where=counted) / np.maximum(count, 1)
            return np.stack([count, mean, np.square(columns - mean[:, np.newaxis]).sum(axis=1, where=counted)])

    def add(self, moments: Array) -> None:
        count, mean, squares = moments
        share = count / np.maximum(self.count + count, 1)
        with np.errstate(all="ignore"):
            gap = mean - self.mean
            self.squares = self.squares + squares + gap**2 * self.count * share
            self.count = self.count + count
            self.mean = self.mean + gap * share

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt(self.squares / np.maximum(self.count, 1)))


def _are_whole(values: Array) -> bool:
    return bool((np.isfinite(values) & (np.floor(values) == values)).all())


class SummaryColumn(NamedTuple):
    """A field that has a summary: where it lies in a summary row, and how to add it up."""

    name: str
    #: Its first column in a summary row.
    start: int
    summary_spec: SummarySpec
    #: The names of its classes, or None.
    classes: Any
    #: Whether its values may be labels, and so are counted.
    may_be_labels: bool

    @classmethod
    def of(cls, name: str, field: BoundField, start: int) -> SummaryColumn:
        summary_spec = field.summary_spec
        stored = field.stored_spec.dtype
        assert summary_spec is not None
        counted = summary_spec.kind != "values" or (
            summary_spec.width == 1 and stored is not None and stored.kind in "biuf"
        )
        return cls(name, start, summary_spec, field.processing.one_hot_names or field.processing.classes, counted)


class SummaryAccumulator:
    """The running summary of one field, to which the trainer adds the summary rows of each batch."""

    def __init__(self, column: SummaryColumn) -> None:
        self._summary_spec = summary_spec = column.summary_spec
        self._columns = slice(column.start, column.start + summary_spec.width)
        self._class_names = column.classes
        #: None once the values prove not to be labels.
        self._label_counts: Counter[int] | None = Counter() if column.may_be_labels else None
        self._moments = Moments(summary_spec.width)
        self._low = np.full(summary_spec.width, np.inf)
        self._high = np.full(summary_spec.width, -np.inf)
        self._missing = self._nans = 0

    def add(self, rows: Array) -> None:
        summary_rows = rows[:, self._columns]
        if self._summary_spec.kind == "counts":
            *counts, missing = summary_rows.sum(axis=0).astype(np.int64).tolist()
            self._label_counts = Counter(dict(enumerate(counts))) + (self._label_counts or Counter())
            self._missing += missing
            return
        columns = np.ascontiguousarray(summary_rows.T)
        counted = ~np.isnan(columns)
        if not counted.all():
            bits = columns[~counted].view(np.int64)
            self._missing += int((bits == _MISSING_BITS).sum())
            self._nans += int(((bits != _MISSING_BITS) & (bits != _PADDING_BITS)).sum())
        if self._label_counts is not None:
            labels, counts = np.unique(columns[counted], return_counts=True)
            if self._class_names is None and (len(labels) > _MOST_LABELS or not _are_whole(labels)):
                self._label_counts = None
            else:
                self._label_counts.update(dict(zip(map(int, labels.tolist()), counts.tolist(), strict=True)))
                if not self._class_names and len(self._label_counts) > _MOST_LABELS:
                    self._label_counts = None
        if self._summary_spec.kind == "values":
            self._moments.add(Moments.of(columns, counted))
            self._low = np.fmin(self._low, np.fmin.reduce(columns, axis=1))
            self._high = np.fmax(self._high, np.fmax.reduce(columns, axis=1))

    def result(self) -> Summary:
        labels = self._label_counts
        moments = self._moments
        if self._summary_spec.kind != "values":
            assert labels is not None and self._class_names is not None  # noqa: PT018
            classes = {name: labels[number] for number, name in enumerate(self._class_names)}
            return Summary(sum(classes.values()), self._missing, classes)

        def statistic(values: Array) -> Any:
            """In the shape of a sample, or as a float for one value. NaN where nothing was counted."""
            values = np.where(moments.count > 0, values, np.nan)
            return values.item() if values.size == 1 else values.reshape(self._summary_spec.shape)

        return Summary(
            int(moments.count.sum()) + self._nans,
            self._missing,
            None if labels is None else dict(sorted(labels.items())),
            statistic(moments.mean),
            statistic(moments.deviation),
            statistic(self._low),
            statistic(self._high),
            self._nans,
        )
