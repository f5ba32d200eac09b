"""Reading samples by their indices in this process, for `samples[i]` and for PyTorch's `DataLoader`."""

from __future__ import annotations

import contextlib
import mmap
import operator
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tensorgen.batching.field_builder import FieldBuilder
from tensorgen.batching.seeding import RngKeys
from tensorgen.errors import ConfigError
from tensorgen.faults import READ_ERRORS, error_for
from tensorgen.hdf5.chunk_cache import ChunkCache, RecentChunks
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.single_reads import ReadRows, SingleReader
from tensorgen.hdf5.split_dataset import SplitDataset
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.plan import make_plan
from tensorgen.plan.read_size import has_remote_files
from tensorgen.plan.tasks import ComponentRows, Mode
from tensorgen.ragged import SampleValues, as_indexable
from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.hdf5_source import Hdf5Source
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.value_source import ValueSource
from tensorgen.settings import Settings
from tensorgen.util.arrays import Array, Integers
from tensorgen.util.single_user import SingleUserResource
from tensorgen.util.sizes import MiB
from tensorgen.util.tree import Template, mapped
from tensorgen_workers.job import CELL_BYTES, Context, Slot

# What one process keeps of decoded chunks. It takes the place of the cache that h5py has for each open dataset.
_CHUNK_CACHE_BYTES = 64 * MiB
# Up to so many samples are quicker to read one by one than with read plans.
_MOST_READ_SINGLY = 64
# A mix's samples are looked up in a table, unless it has more than this.
_LONGEST_TABLE = 1 << 20

Sample = tuple[Any, ...]


class SampleIndexError(ConfigError, IndexError):
    """The error for a sample's index that is out of range. It is an `IndexError` too."""


def checked_position(index: Any, count: int) -> int:
    """A sample's index among `count`, counted from the start."""
    try:
        number = operator.index(index)
    except TypeError:
        raise ConfigError(f"A sample's index is one whole number, not {index!r}. For several, use select.") from None
    if not -count <= number < count:
        raise SampleIndexError(f"There is no sample {number}: there are {count:,}.")
    return number % count


class SampleReader(SingleUserResource):
    """One process's reader of a mixture's samples by their positions in its first epoch, unshuffled and unaugmented.

    It drives a `FieldBuilder` itself, with no engine and no tasks. A few samples of local files, whose fields are
    all as stored, go through a `SingleReader` instead.
    """

    _CLOSED = _FORKED = "These samples can no longer be read."
    _REENTERED = "A sample was asked for while one of the same Samples was being read, in the same thread."

    def __init__(self, mixture: Mixture) -> None:
        super().__init__(forkable=True)
        self._mixture = mixture
        self._plan = make_plan(mixture, Settings(1), in_blocks=False)
        # A read plan has all its requests in flight together, and single reads would wait for each in turn.
        self._is_remote = any(map(has_remote_files, mixture.sample_sets))
        is_tabled = mixture.counts is not None and len(mixture) <= _LONGEST_TABLE
        self._table = self._plan.order.samples_between(0, 0, len(mixture)) if is_tabled else None
        self._open: _OpenReaders | None = None

    @property
    def is_inherited(self) -> bool:
        """Whether it was made before a fork, when another thread may have been using it."""
        return os.getpid() != self._owner

    def read(self, positions: Sequence[int]) -> list[Sample]:
        """The samples at these positions. No two share any memory, but each may keep the others' alive."""
        return self._guarded(lambda: self._read(positions)) if len(positions) else []

    def _read(self, positions: Sequence[int]) -> list[Sample]:
        readers = self._open = self._open or _OpenReaders(self._plan.job_spec)
        samples, repeats = self._numbers(np.array(positions, np.int64))
        is_few = len(samples) <= _MOST_READ_SINGLY and not self._is_remote
        columns = readers.read_singly(samples) if is_few else None
        if columns is None:
            columns = list(map(_each_value, self._build(readers.builder, samples, repeats)))
        return list(_each_sample(self._mixture.template, columns))

    def _numbers(self, positions: Integers) -> tuple[Integers, Integers | None]:
        """The mixture's numbers for these positions and, in a mix, how often each one's source was used up before."""
        if self._mixture.counts is None:
            arrangement = self._mixture.components[0].arrangement
            return positions if arrangement is None else arrangement[positions], None
        if self._table is not None:
            table = self._table
            return table.samples[positions], None if table.repeats is None else table.repeats[positions]
        each = [self._plan.order.samples_between(0, at, at + 1) for at in positions.tolist()]
        repeats = [indices.repeats for indices in each if indices.repeats is not None]
        return np.concatenate([indices.samples for indices in each]), np.concatenate(repeats) if repeats else None

    def _build(self, builder: FieldBuilder, samples: Integers, repeats: Integers | None) -> list[SampleValues]:
        """Each leaf's values. Raises for the first sample that fails."""
        mixture, job_spec = self._mixture, self._plan.job_spec
        components = [ComponentRows(0, None, [], None)]
        if mixture.counts is not None:
            numbers = mixture.starts.searchsorted(samples, "right") - 1
            components = [
                ComponentRows(number, np.flatnonzero(numbers == number).tobytes(), [], None)
                for number in np.unique(numbers).tolist()
            ]
        keys = RngKeys(job_spec.settings.seed, 0, builder.generators, samples, repeats)
        while True:
            with builder.generators.restored() if job_spec.calls_functions else contextlib.nullcontext():
                built = builder.build(keys, components, Mode.TRAIN)
            verdicts = [reader.confirm() for reader in builder.readers]
            if all(verdicts):
                break
        if built.failures:
            raise error_for(built.failures[min(built.failures)].fault(mixture))
        return built.leaves

    def _recover(self, error: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        readers, self._open = self._open, None
        if readers is not None:
            readers.close()


class _OpenReaders:
    """The two readers of a `SampleReader`, which share one cache of decoded chunks. Their files close with it."""

    def __init__(self, job_spec: JobSpec) -> None:
        mixture, recent = job_spec.mixture, RecentChunks(_CHUNK_CACHE_BYTES)
        self.builder = builder = FieldBuilder(job_spec, _inline_context())
        self._selection = mixture.components[0]
        self._single = SingleReader(self._selection.sample_set.indexes[0], len(mixture.sample_sets), recent)
        self._stored_fields = (
            _stored_fields(self._selection.sample_set, self._single) if mixture.counts is None else None
        )
        for component, selection in enumerate(mixture.components):
            sample_set, readers = selection.sample_set, builder.source_reader(component).readers
            for number in sample_set.used_sources:
                for dataset in _with_shared_chunks(sample_set.sources[number]):
                    readers[dataset.index_number].chunk_caches[dataset] = ChunkCache(dataset, None, recent)
        self.close = weakref.finalize(self, _close_each, [self._single, *builder.readers])

    def read_singly(self, samples: Integers) -> list[list[Array]] | None:
        """Each leaf's array for each sample. None if they need the builder, as they do to explain an error."""
        if self._stored_fields is None:
            return None
        shard_array, row_array = self._selection.locate(samples)
        shards, rows = shard_array.tolist(), row_array.tolist()
        try:
            columns = [
                list(map(read, shards, [0 if first is None else row + first for row in rows]))
                for read, first in self._stored_fields
            ]
        except READ_ERRORS:
            return None
        return columns if all(map(self._single.is_unchanged, set(shards))) else None


def _close_each(readers: list[Any]) -> None:
    for reader in readers:
        reader.close()


def _inline_context() -> Context:
    def no_buffer(slot: Slot) -> mmap.mmap:
        raise AssertionError("Samples that are read by their indices use no shared memory.")

    return Context(no_buffer, memoryview(bytearray(CELL_BYTES)).cast("q"), isolated=False)


def _with_shared_chunks(source: ValueSource) -> Iterable[ShardedDataset]:
    """The datasets of a source of which several samples need the same chunks."""
    for dataset in source.datasets:
        overlaps = bool(dataset.sample_slice.patch) or (source.offsets is not None and source.offsets.ndim > 0)
        parts = [flat.dataset for flat in dataset.flats] if isinstance(dataset, SplitDataset) else [dataset]
        for part in parts:
            stored = part.heap_references or part
            if overlaps or any(geometry.rows_decoded_together > 1 for geometry in stored.geometries):
                yield stored


def _stored_fields(sample_set: SampleSet, reader: SingleReader) -> list[tuple[ReadRows, int | None]] | None:
    """If each field is some consecutive rows as they are stored: its reader, and its first row from the sample's.

    That row is None where a shard has one row for all its samples.
    """
    if isinstance(sample_set.sample_index.locator, EpisodeLocator):
        return None
    fields = []
    for field in sample_set.fields:
        source = sample_set.source_of(field)
        if not field.is_as_stored or type(source) is not Hdf5Source or source.conversion is not None:
            return None
        (dataset,), offsets = source.datasets, np.atleast_1d(0 if source.offsets is None else source.offsets)
        read = reader.rows_of(dataset, len(offsets), field.spec.whole_shape or ())
        if read is None or (np.diff(offsets) != 1).any():
            return None
        fields.append((read, None if dataset.sample_slice.axis is None else offsets.item(0)))
    return fields


def with_plain_text(samples: list[Sample], mixture: Mixture) -> list[Sample]:
    """The samples with each single string in place of its array, which PyTorch cannot collate."""
    if all(spec.dtype is not None and spec.dtype.kind not in "SU" for spec in mixture.specs):
        return samples
    return [mapped(lambda leaf: leaf[()] if leaf.dtype.kind in "SU" else leaf, sample) for sample in samples]


def _each_value(leaf: SampleValues) -> list[Array]:
    """Each sample's array."""
    values = as_indexable(leaf)
    if values.dtype.hasobject:
        return [np.array(value) for value in values]  # A function may have returned an array that it keeps.
    return list(values) if values.ndim > 1 else [values[row, ...] for row in range(len(values))]


def _each_sample(template: Template, columns: list[list[Array]]) -> Iterable[Any]:
    """Each sample in this structure, from each leaf's arrays."""
    if isinstance(template, int):
        return columns[template]
    children = template if isinstance(template, tuple) else template.values()
    samples = zip(*[_each_sample(child, columns) for child in children], strict=True)
    return samples if isinstance(template, tuple) else (dict(zip(template, each, strict=True)) for each in samples)
