"""Building the fields of a batch in a worker: from stored values to arrays, before any transform."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorgen.batching.read_state import ReadState
from tensorgen.batching.source_reader import SourceReader
from tensorgen.batching.transform_runner import as_array
from tensorgen.batching.user_code import FunctionFailed, RngKeys, call, seed_globals, seeded
from tensorgen.faults import Cause, FaultKind
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import cast
from tensorgen.fields.processing import RawValues, WindowPadding, process_field
from tensorgen.fields.summary import observe_nothing, observe_values
from tensorgen.hdf5.reader import ShardReader
from tensorgen.order.seeds import RngDomain
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import ComponentRows, Mode, SampleFailure
from tensorgen.samples.sample_set import SampleSet
from tensorgen.util.arrays import Array
from tensorgen.util.counters import TRANSFORM, ReadCounters
from tensorgen_workers.job import Context

_REFUSED = Cause(FaultKind.VALUE, "validate refused its value")
_ALLOWED_MISSING = Cause(FaultKind.ALLOWED_MISSING, "it is missing")


def _accept_any(batch_row: int, value: Array) -> None:
    """A validator that refuses nothing."""


class BuiltFields(NamedTuple):
    """The fields of some samples as `FieldBuilder` built them, before any transform, and what failed on the way."""

    #: An array for each leaf of the batch. Where its samples differ in shape, that is an array of objects.
    leaves: list[Array]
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
        self._job_spec = job_spec
        self._mixture = job_spec.mixture
        self._context = context
        self._source_readers: dict[SampleSet, SourceReader] = {}

    @property
    def readers(self) -> list[ShardReader]:
        return [reader for source_reader in self._source_readers.values() for reader in source_reader.readers]

    def source_reader(self, component: int) -> SourceReader:
        """The reader for a component, made on first use. Components of one sample set share it."""
        sample_set = self._mixture.components[component].sample_set
        if sample_set not in self._source_readers:
            self._source_readers[sample_set] = SourceReader(self._job_spec, sample_set, self._context, self.counters)
        return self._source_readers[sample_set]

    def build(
        self, keys: RngKeys, components: Sequence[ComponentRows], mode: Mode, outs: Sequence[Array] | None = None
    ) -> BuiltFields:
        """Build every field for the samples in `keys`.

        `outs` has an array to fill for each leaf, if the batch's array specs are fixed and its memory is there already.
        """
        if self._mixture.counts is None:
            return self._build_component(keys, components[0], mode, outs)
        count = len(keys.samples)
        leaves = list(outs or ()) or [
            np.zeros((count, *(spec.whole_shape or ())), spec.dtype) if spec.fixed else np.empty(count, object)
            for spec in self._mixture.specs
        ]
        merged = BuiltFields(leaves, np.empty((count, self._mixture.summary_width)), {}, {})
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
            for out, leaf, spec in zip(leaves, built.leaves, self._mixture.specs, strict=True):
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
        selection = self._mixture.components[component]
        sample_set = selection.sample_set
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
    ) -> list[Array]:
        """Read the sources of the `wanted` leaves, each once, and return an array for each of those leaves."""
        sample_set = self._mixture.components[component_rows.component].sample_set
        source_reader = self.source_reader(component_rows.component)
        stored: dict[int, Array] = {}
        # The source id of each leaf that needs no processing, and so is read straight into the array that is delivered.
        as_stored: dict[int, int] = {}
        for leaf in wanted:
            field = sample_set.fields[leaf]
            for source_id, _ in field.source_refs:
                if source_id not in stored and field.is_as_stored:
                    as_stored[leaf] = source_id
                    stored[source_id] = (
                        source_reader.allocate(source_id, len(summary_rows)) if outs is None else outs[leaf]
                    )
                elif source_id not in stored:
                    stored[source_id] = source_reader.allocate(source_id, len(summary_rows))
        source_reader.read(state, stored, component_rows.buffer_rows, component_rows.cache)
        if state.failures:
            for array in stored.values():
                array[list(state.failures)] = None if array.dtype.hasobject else np.zeros((), array.dtype)
        leaves = []
        for leaf in wanted:
            field = sample_set.fields[leaf]
            columns = self._mixture.summary_columns.get(leaf)
            if leaf in as_stored:
                leaves.append(stored[as_stored[leaf]])
                if columns is not None:
                    observe_values(field, leaves[-1], None, None, summary_rows[:, columns])
                continue
            field_summary = (
                summary_rows[:, columns]
                if columns is not None
                else np.empty((len(summary_rows), field.summary_spec.width if field.summary_spec else 0))
            )
            leaves.append(
                self._process(state, sample_set, leaf, stored, None if outs is None else outs[leaf], field_summary)
            )
        return leaves

    def _process(
        self,
        state: ReadState,
        sample_set: SampleSet,
        leaf: int,
        stored: dict[int, Array],
        out: Array | None,
        summary_rows: Array,
    ) -> Array:
        """Turn the `stored` values of a field's sources into its leaf, and note in `state` the samples that fail."""
        field = sample_set.fields[leaf]
        locator = sample_set.sample_index.locator
        phase = self.counters.enter_phase(TRANSFORM)
        if out is None and field.spec.fixed:
            out = np.zeros((len(summary_rows), *(field.spec.whole_shape or ())), field.spec.dtype)
        source = sample_set.source_of(field)
        window_padding = None
        if locator.windows and locator.windows.pad and source.offsets is not None:
            window_rows = np.add.outer(state.samples.rows, source.offsets)
            outside = window_rows != locator.clip_rows(state.samples.shards, window_rows)
            if outside.any():
                window_padding = WindowPadding(outside, locator.windows.pad is True or field.processing.blanks_edges)
        raw_values = [
            RawValues(stored[source_id], sample_set.sources[source_id].absent(state.samples))
            for source_id, _ in field.source_refs
        ]
        result, causes = process_field(
            field, raw_values, window_padding, partial(self._validate, state, field, leaf), out, summary_rows
        )
        if state.allowed_missing is not None and (presence_field := field.presence()) is not None:
            is_present, _ = process_field(
                presence_field,
                raw_values,
                window_padding,
                _accept_any,
                np.ones(len(summary_rows), bool),
                np.empty((len(summary_rows), 0)),
            )
            state.allowed_missing += [(batch_row, leaf) for batch_row in np.flatnonzero(~is_present).tolist()]
        for batch_row, cause in causes.items():
            state.fail(batch_row, cause, field.name)
        if state.augment and field.processing.augment and field.processing.delivers == "values":
            for batch_row in range(len(summary_rows)):
                if batch_row not in state.failures:
                    self._augment(state, field, leaf, batch_row, result)
        self.counters.enter_phase(phase)
        return result

    def _validate(self, state: ReadState, field: BoundField, leaf: int, batch_row: int, value: Array) -> Cause | None:
        """Run a field's `validate` on one sample's value. Returns why it is refused, or None."""
        assert field.processing.validate is not None
        if batch_row in state.failures:
            return None
        self._context.working_on(state.keys.samples.item(batch_row))
        seed_globals(state.keys.seed_in_epoch(RngDomain.VALIDATE, batch_row, leaf))
        try:
            verdict = call("validate", field.processing.validate, value[()], kind=FaultKind.VALUE)
            return None if verdict is None or call("validate", np.all, verdict, kind=FaultKind.VALUE) else _REFUSED
        except FunctionFailed as error:
            return error.cause
        finally:
            self._context.working_on()

    def _augment(self, state: ReadState, field: BoundField, leaf: int, batch_row: int, result: Array) -> None:
        """Augment one sample of a field, in place in `result`. The new value must keep its shape and fit its type."""
        self._context.working_on(state.keys.samples.item(batch_row))
        rng = seeded(state.keys.seed_in_epoch(RngDomain.AUGMENT, batch_row, leaf))
        target = result[batch_row] if result.dtype.hasobject else result[batch_row, ...]
        try:
            value = target
            for function in field.processing.augment:
                value = as_array("augment", call("augment", function, value, rng))
            if value.shape != target.shape:
                raise FunctionFailed(
                    Cause(
                        FaultKind.USER_CODE,
                        f"augment changed its shape from {target.shape} to {value.shape}; use a transform",
                    )
                )
            target[...], changed = cast(value, target.dtype)
            if changed is not None:
                raise FunctionFailed(
                    Cause(
                        FaultKind.USER_CODE,
                        f"augment gave values that {target.dtype} cannot hold. Give the Field a dtype",
                    )
                )
        except FunctionFailed as error:
            state.fail(batch_row, error.cause, field.name)
        finally:
            self._context.working_on()
