"""What `read_size` asks of a plan: which sources are read in blocks of neighbouring rows, and of how many."""

from __future__ import annotations

import math

import numpy as np

from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import SIZE, DatasetIndex, ShardIndex
from tensorgen.hdf5.sample_slice import RowUnit
from tensorgen.hdf5.split_dataset import SplitDataset
from tensorgen.order.blocks import FEWEST_BLOCKS, Chunking
from tensorgen.ragged_block import HEADER_BYTES
from tensorgen.samples.hdf5_source import Hdf5Source
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.value_source import ValueSource
from tensorgen.settings import Settings
from tensorgen.storage.base import FileList
from tensorgen.storage.registry import storage_for
from tensorgen.util.arrays import Integers, starts_of
from tensorgen.util.sizes import MiB

#: The default for URLs. docs/benchmark.md has the measurement behind it.
REMOTE_READ_SIZE = 1 * MiB

# A block has this much more room than its ragged rows take on average.
_SPARE_ROOM = 1.25
_MOST_TEXT_BYTES = 192


def read_size_of(sample_set: SampleSet, settings: Settings) -> int:
    """The `read_size` that was given, or else the default for where these samples' files are."""
    if settings.read_size is not None:
        return settings.read_size
    return REMOTE_READ_SIZE if has_remote_files(sample_set) else 0


def has_remote_files(sample_set: SampleSet) -> bool:
    return any(storage_for(index.paths[0]).is_remote for index in sample_set.indexes)


def chunking_for(read_size: int, sample_set: SampleSet, source_id: int, shards: Integers, buffer: int) -> Chunking:
    """A source's chunking in these shards, with the number of its rows that make one read of `read_size`."""
    source = sample_set.sources[source_id]
    chunking = source.chunking(shards)
    if not read_size or (dataset := _dataset_of_rows(sample_set, source)) is None:
        return chunking
    if source.dense:
        rows = int(sample_set.sample_index.locator.extents[shards, 0].sum())
        stored_bytes = sum(_stored_bytes(each.index, shards) for each in dataset.stored_in) / max(rows, 1)
        row_bytes = chunking.row_bytes
    else:
        stored_bytes, row_bytes = _mean_ragged_bytes(sample_set, dataset), ragged_row_bytes(sample_set, source_id)
    if not row_bytes:
        return chunking
    # Rows that compress very well would make blocks too large to mix, so those fetch less.
    most = max(read_size // row_bytes, buffer // 2 // FEWEST_BLOCKS // row_bytes, 1)
    rows_a_read = min(math.ceil(read_size / (stored_bytes or row_bytes)), most)
    return chunking._replace(row_bytes=row_bytes, rows_a_read=rows_a_read)


def ragged_row_bytes(sample_set: SampleSet, source_id: int) -> int:
    """The room in a `RaggedBlock` for each row of a source whose rows differ in shape, or 0 if none can hold them."""
    source = sample_set.sources[source_id]
    dataset = _dataset_of_rows(sample_set, source)
    if dataset is None or (source.offsets is not None and source.decoder is None):
        return 0
    mean = _mean_ragged_bytes(sample_set, dataset)
    return HEADER_BYTES + math.ceil(_SPARE_ROOM * mean / 8) * 8 if mean else 0


def _dataset_of_rows(sample_set: SampleSet, source: ValueSource) -> ShardedDataset | None:
    """The dataset that a source reads, if it has a stored row for each row of a shard."""
    if not isinstance(source, Hdf5Source):
        return None
    dataset = source.datasets[0]
    has_rows = dataset.sample_slice.unit is RowUnit.ROW and dataset.sample_slice.axis is not None
    is_outside_windows = sample_set.sample_index.locator.windows is not None and source.offsets is None
    is_inline = all(each.inline or each.fault for stored in dataset.stored_in for each in stored.index.formats)
    return dataset if has_rows and not is_outside_windows and not is_inline else None


def _stored_bytes(index: DatasetIndex, shards: Integers) -> int:
    """The bytes that the chunk table lists in these shards. It has none of a dataset that is read through h5py."""
    totals = starts_of(np.maximum(index.chunk_table[:, SIZE], 0))[index.table_starts]
    return int(np.diff(totals)[shards].sum())


def _mean_ragged_bytes(sample_set: SampleSet, dataset: ShardedDataset) -> float:
    """At least the mean size of a row that differs in shape from others, or 0 if it is not read directly."""
    if any(each.needs_h5py for stored in dataset.stored_in for each in stored.index.formats):
        return 0
    if isinstance(dataset, SplitDataset):
        entry_bytes = math.prod(dataset.flats[0].entry_shape) * dataset.dtype.itemsize
        return float(np.max(dataset.mean_lengths)) * entry_bytes
    if dataset.heap_references is None:
        return dataset.row_bytes if dataset.row_shapes is not None and not dataset.has_variable_length else 0
    if dataset.heap_references.shape != ():
        return 0
    rows = int(sample_set.sample_index.locator.extents[:, 0].sum())
    mean = _unlisted_bytes(sample_set.indexes[dataset.index_number]) / max(rows, 1)
    return mean if dataset.dtype.itemsize else min(mean, _MOST_TEXT_BYTES)


def _unlisted_bytes(index: ShardIndex) -> int:
    """The bytes of the files that no chunk table lists. The heaps of variable-length rows are among them."""
    total = int(FileList(index.paths, index.versions, index.files).sizes[index.files].sum())
    # Several keys may name one dataset, so only the largest is taken off.
    listed = (_stored_bytes(each, np.arange(len(index))) for each in index.datasets.values())
    return max(total - max(listed, default=0), 0)
