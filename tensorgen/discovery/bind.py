"""Binding each field to the value sources that it is made from."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorgen.conventions.base import Binding, MeaningRequest
from tensorgen.conventions.registry import conventions_for
from tensorgen.discovery.discover import DiscoveryResult
from tensorgen.discovery.inputs import dataset_of_form, shards_by_forms
from tensorgen.discovery.requested import DatasetAccess, RequestedFields
from tensorgen.discovery.schema import DatasetSchema
from tensorgen.discovery.split_rows import split_rows_source, warn_of_unused_values
from tensorgen.errors import ConfigError
from tensorgen.faults import Fault
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.fields.op_classes import Op
from tensorgen.fields.operand_specs import member_spec
from tensorgen.fields.source_spec import Kind
from tensorgen.fields.stored_mask import StoredMask
from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.index import DatasetKey
from tensorgen.hdf5.sample_slice import RowUnit, SampleSlice
from tensorgen.samples.derived_source import Input
from tensorgen.samples.function_source import FunctionSource
from tensorgen.samples.hdf5_source import Hdf5Source
from tensorgen.samples.numbered_names import NumberedNames
from tensorgen.samples.read_function import ReadFunction
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.table_source import TableSource
from tensorgen.samples.value_source import Decoder, ValueSource
from tensorgen.settings import takes
from tensorgen.util.arrays import Integers
from tensorgen.util.sizes import GiB, format_size

MOST_SAMPLE_BYTES = 64 * GiB
_FINDINGS_SHOWN = 4


def bind(
    discovered: DiscoveryResult, request: RequestedFields, table_sources: Callable[[Field], list[TableSource]]
) -> SampleSet:
    """Make the value sources of the requested fields, and the sample set that ties the fields to them.

    `table_sources` gives the sources of a field from a table or from the files' names.
    """
    binder = _Binder(discovered, table_sources)
    bound_fields = tuple(
        replace(binder.bound_field(field), figures_from=_figures_from(field, request)) for field in request.fields
    )
    binder.give_warnings()
    indexes = tuple(discovered.scanned.indexes.values())
    return SampleSet(
        discovered.sample_index,
        indexes,
        tuple(binder.sources),
        request.template,
        bound_fields,
        request.names,
        request.input_count,
        {name: binder.numbered_names(field) for name, field in zip(request.names, request.fields, strict=True)},
    )


class _Binder:
    """The state of one call of `bind`: the value sources so far, which fields that read alike share."""

    def __init__(self, discovered: DiscoveryResult, table_sources: Callable[[Field], list[TableSource]]) -> None:
        self.sources: list[ValueSource] = []
        self._discovered = discovered
        self._locator = discovered.sample_index.locator
        self._table_sources = table_sources
        self._source_ids: dict[Any, list[int]] = {}
        self._streams: dict[tuple[Op, int], int] = {}
        self._numbered_names: dict[tuple[DatasetAccess, MeaningRequest], NumberedNames] = {}
        #: What conventions have to warn of, by its cure.
        self._findings: dict[str, list[str]] = {}

    def give_warnings(self) -> None:
        for cure, findings in self._findings.items():
            distinct = list(dict.fromkeys(findings))
            rest = len(distinct) - _FINDINGS_SHOWN
            more = [f"So it is with {rest:,} more."] if rest > 0 else []
            self._discovered.sample_index.warn_once(" ".join([*distinct[:_FINDINGS_SHOWN], *more, cure]))

    def numbered_names(self, field: Field) -> NumberedNames | None:
        """What a bound field's columns or codes stand for, or those of the first dataset that it stacks."""
        if field._source_spec.kind != "dataset":
            return None
        access, member = next(iter(self._discovered.scanned.accesses(field)))
        return self._numbered_names.get((access, MeaningRequest.of(field, member)))

    def bound_field(self, field: Field) -> BoundField:
        source_spec = field._source_spec
        operands: list[tuple[int, str | None]]
        if source_spec.kind == "dataset":
            accesses = self._discovered.scanned.accesses(field)
            operands = [self._dataset_operand(field, access, member) for access, member in accesses]
        else:
            makers: dict[Kind, Callable[[Field], Sequence[ValueSource]]] = {
                "read": self._function_sources,
                "table": self._table_sources,
                "filename": self._table_sources,
            }
            make = makers[source_spec.kind]
            operands = [(source_id, None) for source_id in self._ids_of(source_spec, lambda: make(field))]
        sources = [self.sources[source_id] for source_id, _ in operands]
        window_shapes = {None if source.offsets is None else source.offsets.shape for source in sources}
        if len(window_shapes) > 1:
            raise ConfigError(f"{source_spec.name!r} cannot be stacked, since only some of its datasets have rows.")
        windows = self._locator.windows
        padded = windows is not None and bool(windows.pad) and bool(window_shapes - {None})
        padded |= self._locator.pads_patches and any(_channel_axes(source) is not None for source in sources)
        processing = field._processing
        if processing.is_by_file and self._locator.crosses_shards:
            raise ConfigError(
                f"{source_spec.name!r} is standardized by file, but with across_files a window may lie in several. "
                "Pass standardize=True for one scale, or 'sample' for each window's own."
            )
        for source in sources:
            processing = source.adapted(processing)
        bound = BoundField.of(
            source_spec.name,
            processing,
            [
                (source_id, member, _delivered_spec(source))
                for (source_id, member), source in zip(operands, sources, strict=True)
            ],
            stacked=source_spec.stacked,
            parts=[() if source.applies_part else source_spec.part for source in sources],
            windowed=any(window_shapes),
            complete=not padded and all(source.complete for source in sources),
            decoding=source_spec.decoding,
            op_numbers=self._op_numbers(processing.ops),
            conversion=" ".join(dict.fromkeys(source.description for source in sources if source.description)),
        )
        return bound if field._where is None else self._masked(bound, field, field._where)

    def _masked(self, bound: BoundField, field: Field, where: Field) -> BoundField:
        """A checked copy of a bound field, with its mask."""
        mask = self.bound_field(where)
        (source_id, member), mask_source = bound.source_refs[0], self.sources[mask.source_refs[0][0]]
        source = self.sources[source_id]
        skipped_axes = int(bound.windowed and not mask.windowed and mask_source.function is None)
        if (field._cuts_mask or not field._source_spec.part) and _channel_axes(mask_source) == 0:
            skipped_axes += _channel_axes(source) or 0
        covers_columns = (mask.spec.shape or ())[mask.windowed :] not in ((), (1,))
        if covers_columns and field._source_spec.features is not None and where._source_spec.features is None:
            raise ConfigError(
                f"{bound.name!r} takes its columns by name, so its mask {mask.name!r} must too, or be one flag a row. "
                "Pass where=Field(..., features=) with the same features."
            )
        uncut = member_spec(bound.name, _delivered_spec(source), member) if field._cuts_mask else None
        return replace(bound, where=StoredMask.of(bound, mask, skipped_axes, uncut)).with_processing()

    def _dataset_operand(self, field: Field, access: DatasetAccess, member: str | None) -> tuple[int, str | None]:
        """The id of the source that makes an access, and the member that is still to be taken from its values."""
        decode, decoder = field._source_spec.decode, None
        key: tuple[Any, ...] = (access,)
        if decode is not None:
            decoder = Decoder(
                None if isinstance(decode, str) else decode, member, field._processing.classes is not None
            )
            key = access, id(decoder.function), member, decoder.keeps_palette_indices
        request = MeaningRequest.of(field, member)
        if (*key, request) in self._source_ids:
            return self._source_ids[(*key, request)][0], None
        if (source := self._source_by_convention(access, field, request)) is not None:
            if decoder is not None and source.input_ids:
                raise ConfigError(
                    f"decode= takes a function only for a stored dataset, and {source.name!r} is a column of a pandas "
                    "store or of anndata. Apply the function in the loader's transform or batch_transform."
                )
            source.decoder = decoder and decoder._replace(member=None)
            return self._ids_of((*key, request), lambda: [_within_limit(source)])[0], None
        (source_id,) = self._ids_of(key, lambda: [_within_limit(self._hdf5_source(access, field, decoder))])
        if decoder is None:
            return source_id, member
        member_spec(
            field._source_spec.name, self.sources[source_id].converted_spec, member
        )  # It refuses an unknown member.
        return source_id, None

    def _source_by_convention(self, access: DatasetAccess, field: Field, request: MeaningRequest) -> ValueSource | None:
        """The source that a dataset's convention makes for a field, unless the field is to have the stored values."""
        index = self._discovered.scanned.indexes[access.file_rule]
        binding = Binding(
            request,
            access.key,
            index,
            self._locator,
            partial(self._hdf5_source, access, field, None),
            partial(self._companion, access.file_rule),
            self._discovered.sample_index.warn_once,
            lambda finding, cure: self._findings.setdefault(cure, []).append(finding),
            partial(self._numbered_names.__setitem__, (access, request)),
            self._discovered.sample_slices[access],
            partial(self._inputs, access),
        )
        sources = (convention.source(binding) for convention in conventions_for(request, binding.dataset_index))
        source = next((each for each in sources if each is not None), None)
        if source is None and request.features is not None and not binding.dataset_index.unreadable.all():
            raise ConfigError(
                f"features= needs named columns, as an h5ad, a 10x matrix or a pandas store has, and "
                f"{access.key.name()!r} has none. Take columns by position with part=, and members with member=."
            )
        return source

    def _companion(self, file_rule: Any, key: DatasetKey) -> ShardedDataset:
        indexes = self._discovered.scanned.indexes
        dataset, _ = DatasetSchema(indexes[file_rule], key, SampleSlice()).dataset(())
        return replace(dataset, index_number=list(indexes).index(file_rule))

    def _inputs(
        self, access: DatasetAccess, keys: Sequence[DatasetKey], shards: Integers
    ) -> list[tuple[Integers, list[Input]]]:
        """Divide shards into those that store these datasets alike, each with the sources of their stored rows."""
        index = self._discovered.scanned.indexes[access.file_rule]
        return [
            (alike, [self._input(access, key, form) for key, form in zip(keys, forms, strict=True)])
            for forms, alike in shards_by_forms(index, keys, shards).items()
        ]

    def _input(self, access: DatasetAccess, key: DatasetKey, form: Hashable) -> Input:
        """The source of a dataset's rows of one form, cut into samples as `access` cuts its own dataset."""
        indexes = self._discovered.scanned.indexes
        sample_slice = replace(self._discovered.sample_slices[access], part=())

        def make() -> list[ValueSource]:
            dataset, shape = dataset_of_form(indexes[access.file_rule], key, sample_slice, form)
            dataset = replace(dataset, index_number=list(indexes).index(access.file_rule))
            return [_within_limit(Hdf5Source(dataset, shape, self._offsets(access), None))]

        (source_id,) = self._ids_of((access.file_rule, key, form, sample_slice, access.offsets), make)
        return Input(source_id, self.sources[source_id])

    def _offsets(self, access: DatasetAccess) -> Integers | None:
        """In windows, the rows that an access takes, counted from a window's start."""
        windows, sample_slice = self._locator.windows, self._discovered.sample_slices[access]
        if windows is None or sample_slice.axis is None or sample_slice.unit is RowUnit.EPISODE:
            return None
        return np.array(range(windows.length) if access.offsets is None else access.offsets, np.int64)

    def _op_numbers(self, ops: Sequence[Op]) -> tuple[int, ...]:
        """The stream of random numbers for each op. An op has one in all fields, and another if a field repeats it."""
        uses = [(op, ops[:number].count(op)) for number, op in enumerate(ops)]
        return tuple(self._streams.setdefault(use, len(self._streams)) for use in uses)

    def _ids_of(self, key: Any, make: Callable[[], Sequence[ValueSource]]) -> list[int]:
        """The ids of the sources that `key` stands for. `make` makes them the first time."""
        if key not in self._source_ids:
            new_sources = make()
            self._source_ids[key] = list(range(len(self.sources), len(self.sources) + len(new_sources)))
            self.sources += new_sources
        return self._source_ids[key]

    def _hdf5_source(
        self, access: DatasetAccess, field: Field, decoder: Decoder | None, *, whole_rows: bool = False
    ) -> Hdf5Source:
        scanned = self._discovered.scanned
        sample_slice = self._discovered.sample_slices[access]
        if whole_rows:
            sample_slice = replace(sample_slice, part=())
        schema = DatasetSchema(scanned.indexes[access.file_rule], access.key, sample_slice)
        offsets = self._offsets(access)
        if offsets is not None:
            formats = scanned.dataset_index(access).formats
            if field._source_spec.decode is None and any(dataset_format.variable_length for dataset_format in formats):
                raise ConfigError(f"The rows of {access.key.name()!r} vary in length, so they do not make a window.")
        dataset, partial_shape = schema.dataset(field._processing.shape or ())
        dataset = replace(dataset, index_number=list(scanned.indexes).index(access.file_rule))
        if not access.key.is_split or dataset.index.unreadable.all():
            if decoder is not None and any(dataset_format.is_opaque for dataset_format in dataset.index.formats):
                decoder = decoder._replace(is_opaque=True)
            return Hdf5Source(dataset, partial_shape, offsets, decoder)
        flat = self._companion(access.file_rule, access.key.flat())
        if field._source_spec.interpret is not False:
            warn = self._discovered.sample_index.warn_once
            warn_of_unused_values(scanned.indexes[access.file_rule], dataset, flat, warn)
        return split_rows_source(dataset, flat, offsets, decoder)

    def _function_sources(self, field: Field) -> list[FunctionSource]:
        source_spec, processing = field._source_spec, field._processing
        assert source_spec.read is not None
        whole_shards = self._locator.one_sample_per_shard
        if isinstance(source_spec.read, TensorMapReader):
            if not whole_shards:
                raise ConfigError(
                    f"The TensorMap {source_spec.name!r} reads a whole file or group, so it needs layout='files'."
                )
        elif whole_shards and not takes(source_spec.read, 1):
            raise ConfigError(
                f"Each sample is a whole file or group, so {source_spec.name!r} must take that as its one argument, "
                "and no row."
            )
        indexed = not whole_shards and not takes(source_spec.read, 1)
        if indexed and self._locator.crosses_shards:
            raise ConfigError(
                f"{source_spec.name!r} reads one file, and with across_files a window may lie in several. "
                "Name its dataset in a Field, and compute the rest in decode= or a transform."
            )
        spec = ArraySpec(processing.shape, processing.dtype) if source_spec.cache else ArraySpec(None, None)
        return [FunctionSource(source_spec.name, ReadFunction(source_spec.read, indexed, processing.pad), spec)]


def _figures_from(field: Field, request: RequestedFields) -> str | Field | None:
    """A field's `BoundField.figures_from`."""
    other = field._figures_from if field._processing.needs_figures else None
    return request.names[request.fields.index(other)] if other in request.fields else other


def _channel_axes(source: ValueSource) -> int | None:
    """How many axes a source's patches have before those that are cut. None if it gives no patches."""
    patch = source.datasets[0].sample_slice.patch if source.datasets else ()
    return next((axis for axis, size in enumerate(patch) if size), None)


def _within_limit(source: ValueSource) -> ValueSource:
    if source.sample_bytes > MOST_SAMPLE_BYTES:
        raise ConfigError(
            f"One sample of {source.name!r} takes {format_size(source.sample_bytes)}, "
            f"and the limit is {format_size(MOST_SAMPLE_BYTES)}."
        )
    return source


def _delivered_spec(source: ValueSource) -> ArraySpec:
    """The spec of a source's values once they are decoded. Of an image, only the number of axes is known."""
    if source.decoder is None:
        return source.converted_spec
    window_shape = () if source.offsets is None else source.offsets.shape
    return ArraySpec((*window_shape, None, None, None) if source.decoder.function is None else None, None)


def ragged_fault(sample_set: SampleSet, shards: Integers) -> Fault | None:
    """The first fault, if any, of a field that has no `shape` and whose shape varies among these shards."""
    for bound_field in sample_set.fields:
        if bound_field.spec.whole_shape is not None or bound_field.processing.shape is not None or bound_field.decoding:
            continue
        for dataset in sample_set.datasets_of(bound_field):
            index = sample_set.indexes[dataset.index_number].take(shards)
            format_ids = index.datasets[dataset.key].format_ids
            causes, _ = DatasetSchema(index, dataset.key, dataset.sample_slice).odd_shapes()
            odd = np.flatnonzero(np.isin(format_ids, list(causes)))
            if len(odd):
                shard = odd.item(0)
                name = dataset.key.name(index.groups[shard])
                return Fault(index.paths[shard], name, None, causes[format_ids.item(shard)])
    return None
