"""Values that are read from an HDF5 dataset or attribute."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from tensorgen.fields.array_spec import ArraySpec, PartialShape
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.requests import RowRequest, RowRun, RunRequest
from tensorgen.hdf5.sample_slice import RowUnit
from tensorgen.order.blocks import Chunking
from tensorgen.samples.conversion import Conversion
from tensorgen.samples.locator import LocatedSamples
from tensorgen.samples.value_source import Decoder, ValueSource
from tensorgen.util.arrays import Array, Flags, Integers, Shape


class Hdf5Source(ValueSource):
    """A value source that is one dataset or attribute in every shard.

    Args:
        dataset: The dataset, across the shards.
        row_shape: The shape of one row, or None if even its rank varies.
        offsets: In windows, the rows that it takes, counted from a window's start.
        decoder: What is done to each row once it is read.
    """

    def __init__(
        self, dataset: ShardedDataset, row_shape: PartialShape | None, offsets: Integers | None, decoder: Decoder | None
    ) -> None:
        window_shape = () if offsets is None else offsets.shape
        window_rows = 1 if offsets is None else offsets.size
        spec = ArraySpec(None if row_shape is None else window_shape + row_shape, dataset.dtype)
        super().__init__(dataset.key.name(), spec, dataset.row_bytes * window_rows, dense=dataset.shape is not None)
        #: The shape and the type of one stored row. In windows, a sample is several.
        self.row_spec = ArraySpec(row_shape, dataset.dtype)
        self._dataset = dataset
        self.datasets = (dataset,)
        self.offsets = offsets
        self.decoder = decoder
        self.applies_part = bool(dataset.sample_slice.part)

    def converted(self, conversion: Conversion) -> Hdf5Source:
        """A copy whose rows are converted once they are read."""
        source = copy.copy(self)
        source.conversion = conversion
        return source

    def read(self, samples: LocatedSamples, out: Array) -> Sequence[RowRequest]:
        return [RowRequest(self._dataset, self.rows_to_read(samples), out)]

    @property
    def varies(self) -> bool:
        return not self.dense or self.decoder is not None

    @property
    def complete(self) -> bool:
        return not self.varies and self._dataset.unreadable is None

    def absent(self, samples: LocatedSamples) -> Flags | None:
        unreadable = self._dataset.unreadable
        if unreadable is None:
            return None
        lacking = unreadable[self.shards_to_read(samples)]
        return np.asarray(lacking.any(axis=1)) if lacking.ndim > 1 else lacking

    def chunking(self, shards: Integers) -> Chunking:
        # A block is one array, so rows that differ in shape are never decoded in blocks.
        # Nor is a dataset whose rows are not the shard's.
        in_blocks = self.dense and self._dataset.sample_slice.unit is RowUnit.ROW
        together = self._dataset.rows_decoded_together[shards] if in_blocks else np.ones(len(shards), np.int64)
        return Chunking(self._dataset.row_bytes, together)

    @cached_property
    def block_key(self) -> Hashable | None:
        dataset = self._dataset
        if not self.dense or self.offsets is None or dataset.sample_slice.unit is not RowUnit.ROW:
            return None
        if not any(dataset_format.filters for dataset_format in dataset.index.formats):
            return None
        return dataset.index_number, dataset.key, repr(dataset.sample_slice), dataset.dtype, dataset.shape

    @property
    def row_shape(self) -> Shape:
        return self._dataset.shape or ()

    def rows_to_read(self, samples: LocatedSamples) -> Integers:
        """For each sample: its row, the rows of its window, or the corner of its patch."""
        locator = samples.locator
        sample_slice = self._dataset.sample_slice
        if sample_slice.unit is RowUnit.EPISODE:
            return locator.episodes_and_steps(samples.shards, samples.rows)[0]
        if self.offsets is not None:
            rows = locator.window_rows(samples.shards, samples.rows, self.offsets)
            if sample_slice.unit is RowUnit.STEP:
                return (rows.T - locator.episode_ends(samples.shards, samples.rows)[0]).T
            return locator.stored_rows(samples.shards, rows)[1] if locator.crosses_shards else rows
        if sample_slice.patch:
            return locator.corners(samples.shards, samples.rows)
        if sample_slice.axis is None and not locator.one_sample_per_shard:
            return np.zeros_like(samples.rows)  # The whole dataset belongs to each sample of its shard.
        return samples.rows

    def patch_padding(self, shards: Integers) -> list[Flags | None] | None:
        dataset = self._dataset
        if not dataset.sample_slice.patch:
            return None
        geometries = (dataset.geometry(shard) for shard in shards.tolist())
        padding = [
            None if each.format.fault else dataset.sample_slice.padding(each.stored_shape) for each in geometries
        ]
        return None if all(flags is None for flags in padding) else padding

    def read_block(self, runs: Sequence[RowRun], out: Array) -> Sequence[RunRequest]:
        return [RunRequest(self._dataset, runs, out)]
