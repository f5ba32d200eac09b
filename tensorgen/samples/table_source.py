"""Values that are held in memory: a table's column, or the files' names."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorgen.faults import Cause, FaultKind
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.hdf5.requests import RowRequest
from tensorgen.samples.locator import LocatedSamples, SampleLocator
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array, Flags, Integers


class TableSource(ValueSource):
    """A value source that is a column of values, and the row of it that each sample has.

    Args:
        name: What messages call it.
        values: The column.
        blank: Which of its rows have no value.
        table_rows: The row of each shard or, if `among` is given, of each of those samples. -1 is no row.
        among: The sample numbers that `table_rows` is for, or None if it is for shards.
    """

    def __init__(self, name: str, values: Array, blank: Flags, table_rows: Integers, among: RangeSet | None) -> None:
        # One more row, which is blank, is what -1 finds.
        self.values = np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])
        self._blank = np.append(blank, True)
        self._table_rows = table_rows
        self._among = among
        for array in self.known_values:
            array.flags.writeable = False  # Workers share read-only arrays.
        super().__init__(name, ArraySpec(values.shape[1:], self.values.dtype), self.values[:1].nbytes, dense=True)

    def table_rows_of(self, samples: LocatedSamples) -> Integers:
        """Each sample's row of the column, or -1 if it has none."""
        if self._among is None:
            return self._table_rows[samples.shards]
        rows = self._table_rows.take(self._among.rank(samples.numbers), mode="clip")
        return np.where(self._among.contains(samples.numbers), rows, -1)

    def read(self, samples: LocatedSamples, out: Array) -> Sequence[RowRequest]:
        out[...] = self.values[self.table_rows_of(samples)]
        return ()

    @property
    def cacheable(self) -> bool:
        return False

    @property
    def complete(self) -> bool:
        return not self._blank[self._table_rows].any()

    @property
    def known_values(self) -> tuple[Array, ...]:
        return self.values, self._blank, self._table_rows

    def absent(self, samples: LocatedSamples) -> Flags | None:
        return self._blank[self.table_rows_of(samples)]

    def samples_without_value(self, locator: SampleLocator) -> RangeSet:
        blank = np.flatnonzero(self._blank[self._table_rows])
        if self._among is None:
            return RangeSet.between(locator.starts[blank], locator.starts[blank + 1])
        return RangeSet.of(self._among.at(blank))

    def why_no_value(self, sample: LocatedSamples) -> Cause:
        what = "row" if self.table_rows_of(sample).item() < 0 else "value"
        return Cause(
            FaultKind.NO_VALUE, f"it has no {what} in {self.name}. To keep such samples, give the Field missing="
        )
