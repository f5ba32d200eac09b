"""Making the tensors of some samples in a worker, before any transform."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorgen.batching.source_reader import ReadState, SourceReader
from tensorgen.batching.transform_runner import as_array
from tensorgen.batching.user_code import FunctionFailed, RngKeys, call, seed_globals, seeded
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import cast
from tensorgen.fields.processing import RawValues, WindowPadding, process_field
from tensorgen.fields.summary import observe_nothing, observe_values
from tensorgen.hdf5.reader import ShardReader
from tensorgen.order.seeds import RngDomain
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.tasks import VOID, ComponentRows, Mode, SampleFailure
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.value_sources import Hdf5Source
from tensorgen.util.arrays import Array
from tensorgen.util.counters import TRANSFORM, ReadCounters
from tensorgen_workers.job import Context


class BuiltFields(NamedTuple):
    #: An array for each leaf of the batch. Where its samples differ in shape, that is an array of objects.
    leaves: list[Array]
    #: A row for each sample, for the statistics.
    seen: Array
    #: By place. When predicting, an output that fails is `unlabelled` instead, by place and leaf.
    failures: dict[int, SampleFailure]
    unlabelled: dict[tuple[int, int], SampleFailure]


class FieldBuilder:
    def __init__(self, recipe: JobSpec, context: Context) -> None:
        self.tally = ReadCounters()
        self._recipe = recipe
        self._samples = recipe.samples
        self._context = context
        self._gatherers: dict[SampleSet, SourceReader] = {}

    @property
    def readers(self) -> list[ShardReader]:
        return [reader for gatherer in self._gatherers.values() for reader in gatherer.readers]

    def gatherer(self, part: int) -> SourceReader:
        base = self._samples.parts[part].base
        if base not in self._gatherers:
            self._gatherers[base] = SourceReader(self._recipe, base, self._context, self.tally)
        return self._gatherers[base]

    def make(
        self, keys: RngKeys, pieces: Sequence[ComponentRows], mode: Mode, outs: Sequence[Array] | None = None
    ) -> BuiltFields:
        """In `outs`, if the batch's forms are fixed and there is room for it already."""
        if self._samples.counts is None:
            return self._part(keys, pieces[0], mode, outs)
        count = len(keys.samples)
        leaves = list(outs or ()) or [
            np.zeros((count, *(form.whole_shape or ())), form.dtype) if form.fixed else np.empty(count, object)
            for form in self._samples.forms
        ]
        whole = BuiltFields(leaves, np.empty((count, self._samples.watched_width)), {}, {})
        for piece in pieces:
            places = np.arange(count) if piece.places is None else np.frombuffer(piece.places, np.int64)
            part = self._part(keys.at(places), piece, mode, None)
            whole.seen[places] = part.seen
            whole.failures.update({places.item(place): failure for place, failure in part.failures.items()})
            for out, leaf, form in zip(leaves, part.leaves, self._samples.forms, strict=True):
                if not out.dtype.hasobject:
                    out[places] = leaf
                    continue
                for row, place in enumerate(places.tolist()):
                    value = leaf[row] if leaf.dtype.hasobject else leaf[row, ...]
                    out[place] = value if value is None or form.dtype is None else value.astype(form.dtype, copy=False)
        return whole

    def _part(self, keys: RngKeys, piece: ComponentRows, mode: Mode, outs: Sequence[Array] | None) -> BuiltFields:
        selection = self._samples.parts[piece.part]
        base, members = selection.base, keys.samples - self._samples.starts[piece.part] if piece.part else keys.samples
        augment = mode == Mode.TRAIN and bool(self._recipe.settings.augment)
        lot = ReadState(base, members, selection.runs.at(members), keys, augment=augment)
        seen = np.empty((len(members), self._samples.watched_width))
        if mode != Mode.PREDICT:
            return BuiltFields(self._leaves(lot, piece, range(len(base.tensors)), outs, seen), seen, lot.failures, {})
        leaves = self._leaves(lot, piece, range(base.inputs), outs, seen)
        failures, outputs = dict(lot.failures), range(base.inputs, len(base.tensors))
        lot.void = []
        leaves += self._leaves(lot, piece, outputs, outs, seen)
        unlabelled: dict[tuple[int, int], SampleFailure] = {}
        for leaf in outputs if len(lot.failures) > len(failures) else ():  # One output's failure spoils no other.
            lot.failures = dict(failures)
            (leaves[leaf],) = self._leaves(lot, piece, range(leaf, leaf + 1), outs, seen)
            unlabelled |= {(place, leaf): each for place, each in lot.failures.items() if place not in failures}
        for place, leaf in unlabelled:
            if leaf in self._samples.watched:
                observe_nothing(base.tensors[leaf], seen[place, self._samples.watched[leaf]])
        for place, leaf in lot.void:
            if place not in failures:
                unlabelled.setdefault(
                    (place, leaf), SampleFailure(keys.samples.item(place), None, base.tensors[leaf].name, VOID)
                )
        return BuiltFields(leaves, seen, failures, unlabelled)

    def _leaves(
        self, lot: ReadState, piece: ComponentRows, wanted: range, outs: Sequence[Array] | None, seen: Array
    ) -> list[Array]:
        base, gatherer = self._samples.parts[piece.part].base, self.gatherer(piece.part)
        stored: dict[int, Array] = {}
        owners: dict[int, int] = {}  # A tensor that is just its origin is read where it will be delivered.
        for leaf in wanted:
            tensor = base.tensors[leaf]
            for origin, _ in tensor.pieces:
                if origin not in stored and tensor.untouched:
                    owners[leaf] = origin
                    stored[origin] = gatherer.room(origin, len(seen)) if outs is None else outs[leaf]
                elif origin not in stored:
                    stored[origin] = gatherer.room(origin, len(seen))
        gatherer.gather(lot, stored, piece.draws, piece.cache)
        for array in stored.values() if lot.failures else ():
            array[list(lot.failures)] = None if array.dtype.hasobject else np.zeros((), array.dtype)
        leaves = []
        for leaf in wanted:
            tensor, stretch = base.tensors[leaf], self._samples.watched.get(leaf)
            if leaf in owners:
                leaves.append(stored[owners[leaf]])
                if stretch is not None:
                    observe_values(tensor, leaves[-1], None, None, seen[:, stretch])
                continue
            row = (
                seen[:, stretch]
                if stretch is not None
                else np.empty((len(seen), tensor.watch.width if tensor.watch else 0))
            )
            leaves.append(self._made(lot, base, gatherer, leaf, stored, None if outs is None else outs[leaf], row))
        return leaves

    def _made(
        self,
        lot: ReadState,
        base: SampleSet,
        gatherer: SourceReader,
        leaf: int,
        stored: dict[int, Array],
        out: Array | None,
        seen: Array,
    ) -> Array:
        tensor, numbering = base.tensors[leaf], base.frame.numbering
        stage = self.tally.enter(TRANSFORM)
        if out is None and tensor.form.fixed:
            out = np.zeros((len(seen), *(tensor.form.whole_shape or ())), tensor.form.dtype)
        origin, rows = base.origins[tensor.pieces[0][0]], None
        if (
            numbering.windows
            and numbering.windows.pad
            and isinstance(origin, Hdf5Source)
            and origin.offsets is not None
        ):
            asked = np.add.outer(lot.rows, origin.offsets)
            outside = asked != numbering.inside(lot.shards, asked)
            rows = (
                WindowPadding(outside, numbering.windows.pad is True or tensor.steps.blanks_edges)
                if outside.any()
                else None
            )
        pieces = [RawValues(stored[number], gatherer.absent(lot, number)) for number, _ in tensor.pieces]
        result, problems = process_field(tensor, pieces, rows, partial(self._validate, lot, tensor, leaf), out, seen)
        if lot.void is not None and (present := tensor.presence()) is not None:
            flags = process_field(
                present, pieces, rows, lambda *_: None, np.ones(len(seen), bool), np.empty((len(seen), 0))
            )[0]
            lot.void += [(place, leaf) for place in np.flatnonzero(~flags).tolist()]
        for place, cause in problems.items():
            lot.fail(place, (None, tensor.name, cause))
        for place in (
            range(len(seen)) if lot.augment and tensor.steps.augment and tensor.steps.gives == "values" else ()
        ):
            if place not in lot.failures:
                self._augment(lot, tensor, leaf, place, result)
        self.tally.enter(stage)
        return result

    def _validate(self, lot: ReadState, tensor: BoundField, leaf: int, place: int, value: Array) -> str | None:
        assert tensor.steps.validate is not None
        if place in lot.failures:
            return None
        self._context.working_on(lot.keys.samples.item(place))
        seed_globals(lot.keys.of(RngDomain.VALIDATE, place, leaf))
        try:
            verdict = call("validate", tensor.steps.validate, value[()])
            return None if verdict is None or call("validate", np.all, verdict) else "validate refused its value"
        except FunctionFailed as error:
            return str(error)
        finally:
            self._context.working_on()

    def _augment(self, lot: ReadState, tensor: BoundField, leaf: int, place: int, result: Array) -> None:
        self._context.working_on(lot.keys.samples.item(place))
        rng = seeded(lot.keys.of(RngDomain.AUGMENT, place, leaf))
        target = result[place] if result.dtype.hasobject else result[place, ...]
        try:
            value = target
            for function in tensor.steps.augment:
                value = as_array("augment", call("augment", function, value, rng))
            if value.shape != target.shape:
                raise FunctionFailed(f"augment changed its shape from {target.shape} to {value.shape}; use a transform")
            target[...], changed = cast(value, target.dtype)
            if changed is not None:
                raise FunctionFailed(f"augment gave values that {target.dtype} cannot hold. Give the Field a dtype")
        except FunctionFailed as error:
            lot.fail(place, (None, tensor.name, str(error)))
        finally:
            self._context.working_on()
