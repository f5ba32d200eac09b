"""Binding each field to the value sources that it is made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorgen.discovery.discover import DiscoveryResult
from tensorgen.discovery.requested import DatasetAccess, RequestedFields
from tensorgen.discovery.schema import DatasetSchema
from tensorgen.errors import ConfigError
from tensorgen.faults import (
    Fault,
)
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.samples.function_source import FunctionSource
from tensorgen.samples.hdf5_source import Hdf5Source
from tensorgen.samples.read_function import ReadFunction
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.table_source import TableSource
from tensorgen.samples.value_source import ValueSource
from tensorgen.settings import takes
from tensorgen.util.arrays import Integers
from tensorgen.util.sizes import GiB, format_size

MOST_SAMPLE_BYTES = 64 * GiB


def bind(
    discovered: DiscoveryResult, request: RequestedFields, listed: Callable[[Field], list[TableSource]]
) -> SampleSet:
    """`listed` gives the values of a field from a table or from the files' names."""
    binder = _Binder(discovered, listed)
    bound_fields = tuple(map(binder.bound_field, request.fields))
    indexes = tuple(discovered.scanned.indexes.values())
    return SampleSet(
        discovered.sample_index,
        indexes,
        tuple(binder.sources),
        request.template,
        bound_fields,
        request.names,
        request.input_count,
    )


class _Binder:
    def __init__(self, discovered: DiscoveryResult, listed: Callable[[Field], list[TableSource]]) -> None:
        self.sources: list[ValueSource] = []
        self._discovered = discovered
        self._locator = discovered.sample_index.locator
        self._listed = listed
        self._numbers: dict[Any, list[int]] = {}

    def bound_field(self, field: Field) -> BoundField:
        source_spec, part = field._source_spec, field._source_spec.part
        pieces: list[tuple[int, str | None]]
        if source_spec.kind == "dataset":
            accesses = self._discovered.scanned.accesses(field)
            pieces = [
                (self._number(access, partial(self._dataset, access, field))[0], member) for access, member in accesses
            ]
        else:
            make = self._called if source_spec.kind == "read" else self._listed
            pieces = [(number, None) for number in self._number(source_spec, lambda: make(field))]
        sources = [self.sources[number] for number, _ in pieces]
        leads = {None if source.offsets is None else source.offsets.shape for source in sources}
        if len(leads) > 1:
            raise ConfigError(f"{source_spec.name!r} cannot be stacked, since only some of its datasets have rows.")
        windows = self._locator.windows
        padded = windows is not None and bool(windows.pad) and bool(leads - {None})
        return BoundField.of(
            source_spec.name,
            field._processing,
            [(number, member, source.spec) for (number, member), source in zip(pieces, sources, strict=True)],
            stacked=source_spec.stacked,
            parts=[() if source.applies_part else part for source in sources],
            windowed=any(leads),
            complete=not padded and all(source.complete for source in sources),
        )

    def _number(self, key: Any, make: Callable[[], Sequence[ValueSource]]) -> list[int]:
        if key not in self._numbers:
            made = make()
            self._numbers[key] = list(range(len(self.sources), len(self.sources) + len(made)))
            self.sources += made
        return self._numbers[key]

    def _dataset(self, access: DatasetAccess, field: Field) -> list[Hdf5Source]:
        scanned, sample_slice, windows = (
            self._discovered.scanned,
            self._discovered.sample_slices[access],
            self._locator.windows,
        )
        schema = DatasetSchema(scanned.indexes[access.file_rule], access.key, sample_slice)
        offsets = None
        if windows is not None and sample_slice.axis is not None:
            offsets = np.array(range(windows.length) if access.offsets is None else access.offsets, np.int64)
            if any(dataset_format.variable_length for dataset_format in scanned.dataset_index(access).formats):
                raise ConfigError(f"The rows of {access.key.name()!r} vary in length, so they do not make a window.")
        dataset, partial_shape = schema.dataset(field._processing.shape or ())
        dataset = replace(dataset, index_number=list(scanned.indexes).index(access.file_rule))
        source = Hdf5Source(dataset, partial_shape, offsets)
        if source.sample_bytes > MOST_SAMPLE_BYTES:
            raise ConfigError(
                f"One sample of {source.name!r} takes {format_size(source.sample_bytes)}, "
                f"and the limit is {format_size(MOST_SAMPLE_BYTES)}."
            )
        return [source]

    def _called(self, field: Field) -> list[FunctionSource]:
        source_spec, processing = field._source_spec, field._processing
        assert source_spec.read is not None
        indexed = not self._locator.one_sample_per_shard and not takes(source_spec.read, 1)
        if isinstance(source_spec.read, TensorMapReader) and not self._locator.one_sample_per_shard:
            raise ConfigError(
                f"The TensorMap {source_spec.name!r} reads a whole file or group, so it needs layout='files'."
            )
        if (
            self._locator.one_sample_per_shard
            and not isinstance(source_spec.read, TensorMapReader)
            and not takes(source_spec.read, 1)
        ):
            raise ConfigError(f"Each sample is a whole file or group, so {source_spec.name!r} must take only that.")
        spec = ArraySpec(processing.shape, processing.dtype) if source_spec.cache else ArraySpec(None, None)
        return [FunctionSource(source_spec.name, ReadFunction(source_spec.read, indexed, processing.pad), spec)]


def ragged_fault(sample_set: SampleSet, shards: Integers) -> Fault | None:
    """Why a field with no `shape` does not make a batch in these shards, if there is one."""
    for bound_field in sample_set.fields:
        if bound_field.spec.whole_shape is not None or bound_field.processing.shape is not None:
            continue
        for dataset in sample_set.datasets_of(bound_field):
            index = sample_set.indexes[dataset.index_number].take(shards)
            format_ids = index.datasets[dataset.key].format_ids
            causes = DatasetSchema(index, dataset.key, dataset.sample_slice).odd_shapes()[0]
            odd = np.flatnonzero(np.isin(format_ids, list(causes)))
            if len(odd):
                shard = odd.item(0)
                name = dataset.key.name(index.groups[shard])
                return Fault(index.paths[shard], name, None, causes[format_ids.item(shard)])
    return None
