"""Making the tensors of some samples in a worker, before any transform."""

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


class BuiltFields(NamedTuple):
    #: An array for each leaf of the batch. Where its samples differ in shape, that is an array of objects.
    leaves: list[Array]
    #: A row for each sample, for the statistics.
    summary_rows: Array
    #: By place. When predicting, an output that fails is `unlabelled` instead, by place and leaf.
    failures: dict[int, SampleFailure]
    unlabelled: dict[tuple[int, int], SampleFailure]


class FieldBuilder:
    def __init__(self, job_spec: JobSpec, context: Context) -> None:
        self.counters = ReadCounters()
        self._job_spec = job_spec
        self._samples = job_spec.mixture
        self._context = context
        self._source_readers: dict[SampleSet, SourceReader] = {}

    @property
    def readers(self) -> list[ShardReader]:
        return [reader for source_reader in self._source_readers.values() for reader in source_reader.readers]

    def source_reader(self, part: int) -> SourceReader:
        sample_set = self._samples.components[part].sample_set
        if sample_set not in self._source_readers:
            self._source_readers[sample_set] = SourceReader(self._job_spec, sample_set, self._context, self.counters)
        return self._source_readers[sample_set]

    def build(
        self, keys: RngKeys, components: Sequence[ComponentRows], mode: Mode, outs: Sequence[Array] | None = None
    ) -> BuiltFields:
        """In `outs`, if the batch's forms are fixed and there is room for it already."""
        if self._samples.counts is None:
            return self._part(keys, components[0], mode, outs)
        count = len(keys.samples)
        leaves = list(outs or ()) or [
            np.zeros((count, *(spec.whole_shape or ())), spec.dtype) if spec.fixed else np.empty(count, object)
            for spec in self._samples.specs
        ]
        whole = BuiltFields(leaves, np.empty((count, self._samples.summary_width)), {}, {})
        for component_rows in components:
            batch_rows = (
                np.arange(count)
                if component_rows.batch_rows is None
                else np.frombuffer(component_rows.batch_rows, np.int64)
            )
            part = self._part(keys.at(batch_rows), component_rows, mode, None)
            whole.summary_rows[batch_rows] = part.summary_rows
            whole.failures.update({batch_rows.item(batch_row): failure for batch_row, failure in part.failures.items()})
            for out, leaf, spec in zip(leaves, part.leaves, self._samples.specs, strict=True):
                if not out.dtype.hasobject:
                    out[batch_rows] = leaf
                    continue
                for row, batch_row in enumerate(batch_rows.tolist()):
                    value = leaf[row] if leaf.dtype.hasobject else leaf[row, ...]
                    out[batch_row] = (
                        value if value is None or spec.dtype is None else value.astype(spec.dtype, copy=False)
                    )
        return whole

    def _part(
        self, keys: RngKeys, component_rows: ComponentRows, mode: Mode, outs: Sequence[Array] | None
    ) -> BuiltFields:
        selection = self._samples.components[component_rows.component]
        sample_set, members = (
            selection.sample_set,
            keys.samples - self._samples.starts[component_rows.component] if component_rows.component else keys.samples,
        )
        augment = mode == Mode.TRAIN and bool(self._job_spec.settings.augment)
        state = ReadState(selection, members, keys, augment=augment)
        summary_rows = np.empty((len(members), self._samples.summary_width))
        if mode != Mode.PREDICT:
            return BuiltFields(
                self._leaves(state, component_rows, range(len(sample_set.fields)), outs, summary_rows),
                summary_rows,
                state.failures,
                {},
            )
        leaves = self._leaves(state, component_rows, range(sample_set.input_count), outs, summary_rows)
        failures, outputs = dict(state.failures), range(sample_set.input_count, len(sample_set.fields))
        state.allowed_missing = []
        leaves += self._leaves(state, component_rows, outputs, outs, summary_rows)
        unlabelled: dict[tuple[int, int], SampleFailure] = {}
        for leaf in outputs if len(state.failures) > len(failures) else ():  # One output's failure spoils no other.
            state.failures = dict(failures)
            (leaves[leaf],) = self._leaves(state, component_rows, range(leaf, leaf + 1), outs, summary_rows)
            unlabelled |= {
                (batch_row, leaf): each for batch_row, each in state.failures.items() if batch_row not in failures
            }
        for batch_row, leaf in unlabelled:
            if leaf in self._samples.summary_columns:
                observe_nothing(sample_set.fields[leaf], summary_rows[batch_row, self._samples.summary_columns[leaf]])
        for batch_row, leaf in state.allowed_missing:
            if batch_row not in failures:
                unlabelled.setdefault(
                    (batch_row, leaf),
                    SampleFailure(keys.samples.item(batch_row), None, sample_set.fields[leaf].name, _ALLOWED_MISSING),
                )
        return BuiltFields(leaves, summary_rows, failures, unlabelled)

    def _leaves(
        self,
        state: ReadState,
        component_rows: ComponentRows,
        wanted: range,
        outs: Sequence[Array] | None,
        summary_rows: Array,
    ) -> list[Array]:
        sample_set, source_reader = (
            self._samples.components[component_rows.component].sample_set,
            self.source_reader(component_rows.component),
        )
        stored: dict[int, Array] = {}
        owners: dict[int, int] = {}  # A tensor that is just its origin is read where it will be delivered.
        for leaf in wanted:
            field = sample_set.fields[leaf]
            for source, _ in field.source_refs:
                if source not in stored and field.is_as_stored:
                    owners[leaf] = source
                    stored[source] = source_reader.allocate(source, len(summary_rows)) if outs is None else outs[leaf]
                elif source not in stored:
                    stored[source] = source_reader.allocate(source, len(summary_rows))
        source_reader.read(state, stored, component_rows.buffer_rows, component_rows.cache)
        for array in stored.values() if state.failures else ():
            array[list(state.failures)] = None if array.dtype.hasobject else np.zeros((), array.dtype)
        leaves = []
        for leaf in wanted:
            field, stretch = sample_set.fields[leaf], self._samples.summary_columns.get(leaf)
            if leaf in owners:
                leaves.append(stored[owners[leaf]])
                if stretch is not None:
                    observe_values(field, leaves[-1], None, None, summary_rows[:, stretch])
                continue
            row = (
                summary_rows[:, stretch]
                if stretch is not None
                else np.empty((len(summary_rows), field.summary_spec.width if field.summary_spec else 0))
            )
            leaves.append(self._made(state, sample_set, leaf, stored, None if outs is None else outs[leaf], row))
        return leaves

    def _made(
        self,
        state: ReadState,
        sample_set: SampleSet,
        leaf: int,
        stored: dict[int, Array],
        out: Array | None,
        summary_rows: Array,
    ) -> Array:
        field, locator = sample_set.fields[leaf], sample_set.sample_index.locator
        phase = self.counters.enter_phase(TRANSFORM)
        if out is None and field.spec.fixed:
            out = np.zeros((len(summary_rows), *(field.spec.whole_shape or ())), field.spec.dtype)
        source, rows = sample_set.source_of(field), None
        if locator.windows and locator.windows.pad and source.offsets is not None:
            asked = np.add.outer(state.samples.rows, source.offsets)
            outside = asked != locator.inside(state.samples.shards, asked)
            rows = (
                WindowPadding(outside, locator.windows.pad is True or field.processing.blanks_edges)
                if outside.any()
                else None
            )
        components = [
            RawValues(stored[number], sample_set.sources[number].absent(state.samples))
            for number, _ in field.source_refs
        ]
        result, problems = process_field(
            field, components, rows, partial(self._validate, state, field, leaf), out, summary_rows
        )
        if state.allowed_missing is not None and (present := field.presence()) is not None:
            flags = process_field(
                present,
                components,
                rows,
                lambda *_: None,
                np.ones(len(summary_rows), bool),
                np.empty((len(summary_rows), 0)),
            )[0]
            state.allowed_missing += [(batch_row, leaf) for batch_row in np.flatnonzero(~flags).tolist()]
        for batch_row, cause in problems.items():
            state.fail(batch_row, cause, field.name)
        for batch_row in (
            range(len(summary_rows))
            if state.augment and field.processing.augment and field.processing.gives == "values"
            else ()
        ):
            if batch_row not in state.failures:
                self._augment(state, field, leaf, batch_row, result)
        self.counters.enter_phase(phase)
        return result

    def _validate(self, state: ReadState, field: BoundField, leaf: int, batch_row: int, value: Array) -> Cause | None:
        assert field.processing.validate is not None
        if batch_row in state.failures:
            return None
        self._context.working_on(state.keys.samples.item(batch_row))
        seed_globals(state.keys.of(RngDomain.VALIDATE, batch_row, leaf))
        try:
            verdict = call("validate", field.processing.validate, value[()], kind=FaultKind.VALUE)
            return None if verdict is None or call("validate", np.all, verdict, kind=FaultKind.VALUE) else _REFUSED
        except FunctionFailed as error:
            return error.cause
        finally:
            self._context.working_on()

    def _augment(self, state: ReadState, field: BoundField, leaf: int, batch_row: int, result: Array) -> None:
        self._context.working_on(state.keys.samples.item(batch_row))
        rng = seeded(state.keys.of(RngDomain.AUGMENT, batch_row, leaf))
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
