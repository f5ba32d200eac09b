"""Building the fields of a batch in a worker: from stored values to arrays, before any transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorgen.batching.field_functions import FieldFunctions
from tensorgen.batching.owned_generators import JobGenerators
from tensorgen.batching.read_state import ReadState
from tensorgen.batching.repeatability import RepeatabilityCheck
from tensorgen.batching.seeding import RngKeys
from tensorgen.batching.source_reader import SourceReader
from tensorgen.faults import Cause, FaultKind
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.processing import RawValues, lacks_values, process_field, process_mask
from tensorgen.fields.sample_steps import SampleSteps, WindowPadding
from tensorgen.fields.summary import observe_nothing, observe_values
from tensorgen.hdf5.chunk_cache import ChunkCache, RecentChunks, SharedChunks
from tensorgen.hdf5.reader import ShardReader
from tensorgen.plan.chunk_sharing import ChunkCacheRef, repeated_chunks, shared_packing
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import ComponentRows, Mode, SampleFailure, ValuesToCache
from tensorgen.ragged import SampleValues, as_indexable
from tensorgen.samples.derived_source import DerivedSource
from tensorgen.samples.sample_set import SampleSet
from tensorgen.util.arrays import Array, Flags
from tensorgen.util.counters import DECODE, TRANSFORM, ReadCounters
from tensorgen_workers.job import Context

_ALLOWED_MISSING = Cause(FaultKind.ALLOWED_MISSING, "it is missing")
_NO_MASK = Cause(
    FaultKind.NO_VALUE,
    "the mask is absent, though the values that it covers are there. To keep them all, pass where=Field(..., "
    "missing=True)",
)


class BuiltFields(NamedTuple):
    """The fields of some samples as `FieldBuilder` built them, before any transform, and what failed on the way."""

    leaves: list[SampleValues]
    #: A row for each sample, for the statistics.
    summary_rows: Array
    #: The samples that failed, by batch row.
    failures: dict[int, SampleFailure]
    #: When predicting, the outputs that failed or are missing, by batch row and leaf. These do not fail their sample.
    unlabelled: dict[tuple[int, int], SampleFailure]


class FieldBuilder:
    """A worker's builder of fields: it reads their stored values, and processes, validates and augments them.

    `BatchJob` keeps one for as long as it is open. It owns a `SourceReader` for each sample set, and so the open files.
    """

    def __init__(self, job_spec: JobSpec, context: Context) -> None:
        self.counters = ReadCounters()
        self.generators = JobGenerators(job_spec, isolated=context.isolated)
        self.repeatability = RepeatabilityCheck(isolated=context.isolated)
        self._job_spec = job_spec
        self._mixture = job_spec.mixture
        self._context = context
        self._source_readers: dict[SampleSet, SourceReader] = {}
        self._chunk_cache: ChunkCacheRef | None = None

    @property
    def readers(self) -> list[ShardReader]:
        return [reader for source_reader in self._source_readers.values() for reader in source_reader.readers]

    def source_reader(self, component: int) -> SourceReader:
        """The reader for a component, made on first use. Components of one sample set share it."""
        return self._reader_of(self._mixture.selection(component).sample_set)

    def use_chunk_cache(self, ref: ChunkCacheRef | None) -> None:
        """Have the readers keep decoded chunks in this memory from now on."""
        if ref == self._chunk_cache:
            return
        self._chunk_cache = ref
        for reader in self.readers:
            reader.chunk_caches.clear()
        if ref is None:
            return
        repeated, recent = repeated_chunks(self._mixture), RecentChunks(ref.private_bytes)
        arrays = shared_packing(repeated, ref.shared_bytes).arrays(self._context.view(ref.slot)) if ref.slot else []
        for number, (sample_set, dataset, starts, _) in enumerate(repeated):
            shared = SharedChunks(starts, arrays[2 * number], arrays[2 * number + 1]) if arrays else None
            reader = self._reader_of(sample_set).readers[dataset.index_number]
            reader.chunk_caches[dataset] = ChunkCache(dataset, shared, recent)

    def take_values_to_cache(self) -> tuple[ValuesToCache, ...]:
        """The values that have been read since the last call, and that a ragged cache has asked for."""
        taken: list[ValuesToCache] = []
        for source_reader in self._source_readers.values():
            taken += source_reader.to_cache
            source_reader.to_cache.clear()
        return tuple(taken)

    def _reader_of(self, sample_set: SampleSet) -> SourceReader:
        if sample_set not in self._source_readers:
            self._source_readers[sample_set] = SourceReader(self._job_spec, sample_set, self._context, self.counters)
        return self._source_readers[sample_set]

    def build(
        self, keys: RngKeys, components: Sequence[ComponentRows], mode: Mode, outs: Sequence[Array] | None = None
    ) -> BuiltFields:
        """Build every field for the samples in `keys`.

        `outs` has an array to fill for each leaf, if the batch's array specs are fixed and its memory is there already.
        """
        if self._mixture.counts is None or (len(components) == 1 and len(self._mixture.sample_sets) == 1):
            return self._build_component(keys, components[0], mode, outs)
        count = len(keys.samples)
        leaves = list(outs or ()) or [
            np.zeros((count, *(spec.whole_shape or ())), spec.dtype) if spec.fixed else np.empty(count, object)
            for spec in self._mixture.specs
        ]
        merged = BuiltFields([*leaves], np.empty((count, self._mixture.summary_width)), {}, {})
        for component_rows in components:
            batch_rows = (
                np.arange(count)
                if component_rows.batch_rows is None
                else np.frombuffer(component_rows.batch_rows, np.int64)
            )
            built = self._build_component(keys.at(batch_rows), component_rows, mode, None)
            merged.summary_rows[batch_rows] = built.summary_rows
            merged.failures.update(
                {batch_rows.item(batch_row): failure for batch_row, failure in built.failures.items()}
            )
            for out, leaf, spec in zip(leaves, map(as_indexable, built.leaves), self._mixture.specs, strict=True):
                if not out.dtype.hasobject:
                    out[batch_rows] = leaf
                    continue
                for row, batch_row in enumerate(batch_rows.tolist()):
                    value = leaf[row] if leaf.dtype.hasobject else leaf[row, ...]
                    out[batch_row] = (
                        value if value is None or spec.dtype is None else value.astype(spec.dtype, copy=False)
                    )
        return merged

    def _build_component(
        self, keys: RngKeys, component_rows: ComponentRows, mode: Mode, outs: Sequence[Array] | None
    ) -> BuiltFields:
        """Build every field for samples that all belong to one component."""
        component = component_rows.component
        selection = self._mixture.selection(component)
        sample_set = selection.sample_set
        if component_rows.selected is not None:
            selected = np.frombuffer(component_rows.selected, np.int64)
        else:
            selected = keys.samples - self._mixture.starts[component] if component else keys.samples
        augment = mode == Mode.TRAIN and bool(self._job_spec.settings.augment)
        state = ReadState(selection, selected, keys, augment=augment)
        summary_rows = np.empty((len(selected), self._mixture.summary_width))
        if mode != Mode.PREDICT:
            leaves = self._build_leaves(state, component_rows, range(len(sample_set.fields)), outs, summary_rows)
            return BuiltFields(leaves, summary_rows, state.failures, {})

        # When predicting, a sample fails only if one of its inputs does, so those are built before the outputs.
        leaves = self._build_leaves(state, component_rows, range(sample_set.input_count), outs, summary_rows)
        input_failures = dict(state.failures)
        outputs = range(sample_set.input_count, len(sample_set.fields))
        state.allowed_missing = []
        leaves += self._build_leaves(state, component_rows, outputs, outs, summary_rows)
        unlabelled: dict[tuple[int, int], SampleFailure] = {}
        if len(state.failures) > len(input_failures):
            # Each output is built again by itself, so that one's failure spoils no other.
            for leaf in outputs:
                state.failures = dict(input_failures)
                (leaves[leaf],) = self._build_leaves(state, component_rows, range(leaf, leaf + 1), outs, summary_rows)
                for batch_row, failure in state.failures.items():
                    if batch_row not in input_failures:
                        unlabelled[batch_row, leaf] = failure
        for batch_row, leaf in unlabelled:
            if leaf in self._mixture.summary_columns:
                observe_nothing(sample_set.fields[leaf], summary_rows[batch_row, self._mixture.summary_columns[leaf]])
        for batch_row, leaf in state.allowed_missing:
            if batch_row not in input_failures:
                sample, name = keys.samples.item(batch_row), sample_set.fields[leaf].name
                unlabelled.setdefault((batch_row, leaf), SampleFailure(sample, None, name, _ALLOWED_MISSING))
        return BuiltFields(leaves, summary_rows, input_failures, unlabelled)

    def _build_leaves(
        self,
        state: ReadState,
        component_rows: ComponentRows,
        wanted: range,
        outs: Sequence[Array] | None,
        summary_rows: Array,
    ) -> list[SampleValues]:
        """Read the sources of the `wanted` leaves, each once, and return the values of each of those leaves."""
        sample_set = self._mixture.selection(component_rows.component).sample_set
        source_reader = self.source_reader(component_rows.component)
        stored: dict[int, Array] = {}
        # The source id of each leaf that needs no processing, and so is read straight into the array that is delivered.
        as_stored: dict[int, int] = {}
        converted_outs: dict[int, Array] = {}
        derived: dict[int, DerivedSource] = {}
        for leaf in wanted:
            field = sample_set.fields[leaf]
            is_as_stored = field.is_as_stored and not sample_set.source_of(field).input_ids
            for source_id in sample_set.with_inputs(field.source_ids):
                if source_id in stored or source_id in derived:
                    continue
                if isinstance(source := sample_set.sources[source_id], DerivedSource):
                    derived[source_id] = source
                    continue
                out = outs[leaf] if outs is not None and is_as_stored else None
                if is_as_stored:
                    as_stored[leaf] = source_id
                if out is not None and sample_set.sources[source_id].conversion is not None:
                    converted_outs[source_id], out = out, None
                stored[source_id] = source_reader.allocate(source_id, len(summary_rows)) if out is None else out
        values = source_reader.read(state, stored, component_rows, converted_outs)
        for source_id, derived_source in derived.items():
            values[source_id] = self._derive(state, derived_source, values)
        if state.failures:
            for source_id in values:
                array = values[source_id] = as_indexable(values[source_id])
                array[list(state.failures)] = None if array.dtype.hasobject else np.zeros((), array.dtype)
        leaves: list[SampleValues] = []
        for leaf in wanted:
            field = sample_set.fields[leaf]
            columns = self._mixture.summary_columns.get(leaf)
            if leaf in as_stored:
                leaves.append(array := as_indexable(values[as_stored[leaf]]))
                if columns is not None:
                    observe_values(field, array, None, None, summary_rows[:, columns])
                continue
            field_summary = (
                summary_rows[:, columns]
                if columns is not None
                else np.empty((len(summary_rows), field.summary_spec.width if field.summary_spec else 0))
            )
            leaves.append(
                self._process(state, sample_set, leaf, values, None if outs is None else outs[leaf], field_summary)
            )
        return leaves

    def _derive(self, state: ReadState, source: DerivedSource, stored: dict[int, SampleValues]) -> SampleValues:
        """Make a source's values from the `stored` values of its inputs, and note in `state` the samples that fail."""
        phase = self.counters.enter_phase(DECODE)
        is_read = np.ones(len(state.selected), bool)
        is_read[list(state.failures)] = False
        values, failures = source.values(stored, state.samples, is_read)
        for batch_row, cause in failures.items():
            state.fail(batch_row, cause, source.name)
        self.counters.enter_phase(phase)
        return values

    def _process(
        self,
        state: ReadState,
        sample_set: SampleSet,
        leaf: int,
        stored: dict[int, SampleValues],
        out: Array | None,
        summary_rows: Array,
    ) -> SampleValues:
        """Turn the `stored` values of a field's sources into its leaf, and note in `state` the samples that fail."""
        field = sample_set.fields[leaf]
        locator = sample_set.sample_index.locator
        phase = self.counters.enter_phase(TRANSFORM)
        if out is None and field.spec.fixed:
            out = np.zeros((len(summary_rows), *(field.spec.whole_shape or ())), field.spec.dtype)
        source = sample_set.source_of(field)
        window_padding = None
        if locator.windows and locator.windows.pad and source.offsets is not None:
            nearest_rows = locator.window_rows(state.samples.shards, state.samples.rows, source.offsets)
            outside = np.add.outer(state.samples.rows, source.offsets) != nearest_rows
            if outside.any():
                window_padding = WindowPadding(outside, locator.windows.pad is True or field.processing.blanks_edges)
        raw_values = _operands(state, sample_set, field, stored)
        functions = FieldFunctions(state, field, leaf, self._context, self.repeatability)
        masks, figures = _masks(state, sample_set, field, stored), field.processing.shard_figures
        if figures is not None:
            figures = figures[0][state.samples.shards], figures[1][state.samples.shards]
        steps = SampleSteps(window_padding, functions.validate, functions.op_draws(), masks, figures)
        if locator.pads_patches:
            steps = steps._replace(patch_padding=_patch_padding(state, sample_set, field))
        result, causes = process_field(field, raw_values, steps, out, summary_rows)
        if state.allowed_missing is not None and (presence_field := field.presence()) is not None:
            is_present = np.ones(len(summary_rows), bool)
            process_field(presence_field, raw_values, steps, is_present, np.empty((len(summary_rows), 0)))
            state.allowed_missing += [(batch_row, leaf) for batch_row in np.flatnonzero(~is_present).tolist()]
        for batch_row, cause in causes.items():
            state.fail(batch_row, cause, field.name)
        if state.augment and field.processing.augment and field.processing.delivers == "values":
            functions.augment(as_indexable(result))
        self.counters.enter_phase(phase)
        return result


def _operands(
    state: ReadState, sample_set: SampleSet, field: BoundField, stored: dict[int, SampleValues]
) -> list[RawValues]:
    return [
        RawValues(
            stored[source_id],
            sample_set.sources[source_id].absent(state.samples),
            source_id in sample_set.shared_sources,
        )
        for source_id, _ in field.source_refs
    ]


def _patch_padding(state: ReadState, sample_set: SampleSet, field: BoundField) -> list[Flags | None] | None:
    """The padding of each sample's patch, from the first of the field's operands that its shard has."""
    sources = (sample_set.sources[source_id] for source_id, _ in field.source_refs)
    by_operand = list(filter(None, (source.patch_padding(state.samples.shards) for source in sources)))
    by_sample = zip(*by_operand, strict=True)
    return [next((flags for flags in each if flags is not None), None) for each in by_sample] or None


def _masks(state: ReadState, sample_set: SampleSet, field: BoundField, stored: dict[int, SampleValues]) -> Array | None:
    """The values of a field's `where`, if it has one. A sample that has values fails if it has no mask for them."""
    if field.where is None:
        return None
    mask = field.where.field
    steps = SampleSteps(None, lambda *_: None, [], _masks(state, sample_set, mask, stored))
    masks, causes = process_mask(mask, _operands(state, sample_set, mask, stored), steps, len(state.selected))
    if causes:
        needs_no_mask = lacks_values(_operands(state, sample_set, field, stored))
        for batch_row, cause in causes.items():
            if not needs_no_mask[batch_row]:
                state.fail(batch_row, _NO_MASK if cause.kind is FaultKind.NO_VALUE else cause, mask.name)
    return masks
