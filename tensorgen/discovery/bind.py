"""Binding each field to the value sources that it is made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorgen.discovery.discover import DiscoveryResult
from tensorgen.discovery.requested import DatasetAccess, RequestedFields
from tensorgen.discovery.schema import DatasetSchema
from tensorgen.errors import ConfigError, Fault
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.value_sources import FunctionSource, Hdf5Source, TableSource, ValueSource
from tensorgen.settings import takes
from tensorgen.util.arrays import Integers
from tensorgen.util.sizes import GiB, format_size

MOST_SAMPLE_BYTES = 64 * GiB


def bind(
    findings: DiscoveryResult, request: RequestedFields, listed: Callable[[Field], list[TableSource]]
) -> SampleSet:
    """`listed` gives the values of a field from a table or from the files' names."""
    binder = _Binder(findings, listed)
    tensors = tuple(map(binder.tensor, request.fields))
    indexes = tuple(findings.holdings.indexes.values())
    return SampleSet(
        findings.frame, indexes, tuple(binder.origins), request.template, tensors, request.names, request.inputs
    )


class _Binder:
    def __init__(self, findings: DiscoveryResult, listed: Callable[[Field], list[TableSource]]) -> None:
        self.origins: list[ValueSource] = []
        self._findings = findings
        self._numbering = findings.frame.numbering
        self._listed = listed
        self._numbers: dict[Any, list[int]] = {}

    def tensor(self, field: Field) -> BoundField:
        place, part = field._place, field._place.part
        pieces: list[tuple[int, str | None]]
        if place.kind == "dataset":
            uses = self._findings.holdings.pieces(field)
            pieces = [(self._number(use, partial(self._dataset, use, field))[0], member) for use, member in uses]
        else:
            make = self._called if place.kind == "read" else self._listed
            pieces = [(number, None) for number in self._number(place, lambda: make(field))]
        origins = [self.origins[number] for number, _ in pieces]
        datasets = [origin for origin in origins if isinstance(origin, Hdf5Source)]
        cut = [bool(dataset.source.view.part) for dataset in datasets]
        leads = {None if dataset.offsets is None else dataset.offsets.shape for dataset in datasets}
        if len(leads) > 1:
            raise ConfigError(f"{place.name!r} cannot be stacked, since only some of its datasets have rows.")
        windows = self._numbering.windows
        padded = windows is not None and bool(windows.pad) and bool(leads - {None})
        return BoundField.of(
            place.name,
            field._steps,
            [(number, member, origin.form) for (number, member), origin in zip(pieces, origins, strict=True)],
            stacked=place.stacked,
            parts=[() if done else part for done in cut or [False] * len(pieces)],
            windowed=any(leads),
            complete=not padded and all(map(_is_complete, origins)),
        )

    def _number(self, key: Any, make: Callable[[], Sequence[ValueSource]]) -> list[int]:
        if key not in self._numbers:
            made = make()
            self._numbers[key] = list(range(len(self.origins), len(self.origins) + len(made)))
            self.origins += made
        return self._numbers[key]

    def _dataset(self, use: DatasetAccess, field: Field) -> list[Hdf5Source]:
        holdings, view, windows = self._findings.holdings, self._findings.views[use], self._numbering.windows
        agreement = DatasetSchema(holdings.indexes[use.partner], use.want, view)
        offsets = None
        if windows is not None and view.axis is not None:
            offsets = np.array(range(windows.length) if use.offsets is None else use.offsets, np.int64)
            if any(storage.variable for storage in holdings.column(use).storages):
                raise ConfigError(f"The rows of {use.want.name()!r} vary in length, so they do not make a window.")
        source, outline = agreement.source(field._steps.shape or ())
        origin = Hdf5Source(source, list(holdings.indexes).index(use.partner), outline, offsets)
        if origin.sample_bytes > MOST_SAMPLE_BYTES:
            raise ConfigError(
                f"One sample of {origin.name!r} takes {format_size(origin.sample_bytes)}, "
                f"and the limit is {format_size(MOST_SAMPLE_BYTES)}."
            )
        return [origin]

    def _called(self, field: Field) -> list[FunctionSource]:
        place, steps = field._place, field._steps
        assert place.read is not None
        indexed = not self._numbering.whole and not takes(place.read, 1)
        if isinstance(place.read, TensorMapReader) and not self._numbering.whole:
            raise ConfigError(f"The TensorMap {place.name!r} reads a whole file or group, so it needs layout='files'.")
        if self._numbering.whole and not isinstance(place.read, TensorMapReader) and not takes(place.read, 1):
            raise ConfigError(f"Each sample is a whole file or group, so {place.name!r} must take only that.")
        form = ArraySpec(steps.shape, steps.dtype) if place.cache else ArraySpec(None, None)
        return [FunctionSource(place.name, place.read, indexed, form, steps.pad)]


def _is_complete(origin: ValueSource) -> bool:
    if isinstance(origin, TableSource):
        return not origin.absent[origin.entries].any()
    return origin.dense and not (isinstance(origin, Hdf5Source) and origin.source.lacking is not None)


def ragged_fault(base: SampleSet, shards: Integers) -> Fault | None:
    """Why a field with no `shape` does not make a batch in these shards, if there is one."""
    for tensor in base.tensors:
        whole = tensor.form.whole_shape is not None or tensor.steps.shape is not None
        for origin in () if whole else (base.origins[number] for number, _ in tensor.pieces):
            if isinstance(origin, Hdf5Source):
                source, index = origin.source, base.indexes[origin.index].take(shards)
                column = index.columns[source.want]
                causes = DatasetSchema(index, source.want, source.view).odd_shapes()[0]
                for shard in np.flatnonzero(np.isin(column.kind, list(causes)))[:1].tolist():
                    name = source.want.name(index.groups[shard])
                    return Fault(index.paths[shard], name, None, causes[column.kind.item(shard)])
    return None
