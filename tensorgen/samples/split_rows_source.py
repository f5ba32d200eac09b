"""Ragged values that are cut from one flat dataset, by a field's `row_splits` or `row_ends`."""

from __future__ import annotations

import numpy as np

from tensorgen.fields.array_spec import ArraySpec
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.split_dataset import LENGTH, FlatDataset, SplitDataset, unpadded_entries
from tensorgen.hdf5.split_reads import ragged_rows
from tensorgen.ragged import SampleValues
from tensorgen.samples.hdf5_source import Hdf5Source
from tensorgen.samples.value_source import Decoder
from tensorgen.util.arrays import Array, Integers

_VALUES = "values"
# A block has room for the longest row in every row. Past so many times the mean, the chunk cache holds more.
_MOST_PADDING = 32


class SplitRowsSource(Hdf5Source):
    """A value source of split rows. Where they share compressed chunks, they are decoded in blocks, with padding.

    Args:
        dataset: The dataset whose index holds the offsets.
        flat: The dataset that they cut.
        offsets: In windows, the rows that it takes, counted from a window's start.
        decoder: What is done to each row once it is read.
    """

    def __init__(
        self, dataset: ShardedDataset, flat: ShardedDataset, offsets: Integers | None, decoder: Decoder | None
    ) -> None:
        flats = (FlatDataset(_VALUES, flat),)
        rows = SplitDataset.of(dataset, flats, padded=False)
        row_shape = (None, *flats[0].entry_shape)
        if rows.rows_decoded_together.max() > 1 and rows.longest <= _MOST_PADDING * np.median(rows.mean_lengths):
            rows = SplitDataset.of(dataset, flats, padded=True)
        super().__init__(rows, () if rows.shape is not None else row_shape, offsets, decoder)
        self.row_spec = ArraySpec(row_shape, flat.dtype)

    @property
    def varies(self) -> bool:
        return True

    @property
    def converted_spec(self) -> ArraySpec:
        return self.row_spec if self.conversion is None else self.conversion.row_spec

    def unpadded(self, rows: Array) -> SampleValues:
        return ragged_rows(unpadded_entries(rows, _VALUES), rows[LENGTH])
