"""The scanning and the reading that are needed before any epoch: for ids, values and figures."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.discovery.bind import bind
from tensorgen.discovery.discover import Discovery
from tensorgen.discovery.requested import request_fields
from tensorgen.discovery.scanner import Scanner
from tensorgen.discovery.table_fields import TableJoiner
from tensorgen.errors import DataError, Fault, error_for
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.fields.processing_spec import Figures
from tensorgen.fields.summary import Moments
from tensorgen.order.order import Position
from tensorgen.pipeline.full_pass import concatenate, copied
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.plan import make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.samples.value_sources import FunctionSource, Hdf5Source
from tensorgen.settings import Settings
from tensorgen.util.arrays import Array
from tensorgen.util.progress import ProgressBar
from tensorgen.util.sizes import MiB
from tensorgen.util.string_arrays import as_text

logger = logging.getLogger("tensorgen")

# The figures must not depend on who computes them, so the batches that they are added up from are set here.
_BATCH_BYTES, _MOST_SAMPLES, _UNSIZED_SAMPLES = 4 * MiB, 4096, 16
_VARIABLE_SAMPLES = 128
# Less than this is read sooner than workers start.
_FEW_BYTES, _FEW_SHARDS = 32 * MiB, 2000


class FieldReader:
    """It starts workers only when it needs them, unless it is lent a loader's."""

    def __init__(self, workers: int, lent: PipelineRunner | None = None) -> None:
        self._workers = workers
        self._lent = lent
        self._runtimes: dict[int, PipelineRunner] = {}

    def __enter__(self) -> FieldReader:
        return self

    def __exit__(self, *_: object) -> None:
        for runtime in self._runtimes.values():
            runtime.close()

    def scanner(self, tasks: int | None) -> Scanner:
        """`tasks` is how many workers could be kept busy, if that is known."""
        return Scanner(self._runtime(self._workers if tasks is None else min(self._workers, tasks)).with_engine)

    def lister(self, frame: SampleIndex, among: RangeSet) -> TableJoiner:
        return TableJoiner(frame, among, lambda field: self.values(frame, among, field))

    def values(self, frame: SampleIndex, among: RangeSet, field: Field) -> Array:
        """A field that need not be among the frame's own, for these samples in file order."""
        return self.read(self.bound(frame, among, field))

    def bound(self, frame: SampleIndex, among: RangeSet, field: Field, faults: list[Fault] | None = None) -> Selection:
        """These samples, giving that field. With `faults`, those of faulty shards are left out and noted there."""
        scope, request = frame.naming.scope, request_fields(field)
        used = np.diff(among.rank(frame.numbering.starts)) > 0
        scanner = self.scanner(None if scope.has_groups else len(scope.files))
        findings = Discovery(scanner, scope, tolerant=faults is not None, ragged=True).extend(frame, request, used)
        if faults is not None:
            faults += findings.unlabelled.values()
            among -= frame.samples_of(sorted(findings.unlabelled))
        selection = Selection(bind(findings, request, self.lister(frame, among)), among)
        if selection.base.tensors[0].steps.needs_figures:
            selection = replace(selection, base=selection.base.with_figures(self.figures([selection])))
        return selection

    def read(self, selection: Selection) -> Array:
        """A selection's first tensor. Samples that differ in shape come as an array of objects."""
        tensor = selection.base.tensors[0]
        outline, label = tensor.form.shape, f"Reading {tensor.name}"
        if tensor.form.whole_shape is not None or tensor.steps.shape is not None:
            blend = Mixture((replace(selection, base=selection.base.giving([tensor])),))
            (values,) = concatenate([copied(d.batch) for d in self._sweep(blend, label)], blend.padding)[0]
            return as_text(values) if values.dtype.kind == "S" else values
        if outline is not None and None not in outline[1:]:  # Padded, and cut again, they come many to a batch.
            tensor = tensor.with_steps(shape=tensor.fitted)
            base = selection.base.giving([tensor, tensor.with_steps(gives="lengths")])
            batches = (d.batch[0] for d in self._sweep(Mixture((replace(selection, base=base),)), label))
            rows = [row[:length].copy() for batch in batches for row, length in zip(*batch, strict=True)]
        else:
            blend = Mixture((replace(selection, base=selection.base.giving([tensor])),))
            rows = [delivery.batch[0][0][0, ...].copy() for delivery in self._sweep(blend, label, batch_size=1)]
        rows = [as_text(row) if row.dtype.kind == "S" else row for row in rows]
        if len({row.shape for row in rows}) == 1:
            return np.stack(rows)
        return np.fromiter(rows, object, len(rows))

    def readable(self, selection: Selection, faults: list[Fault]) -> RangeSet:
        """The samples whose tensor can be made. Why the others cannot is noted in `faults`."""
        blend, members = Mixture((selection,)), [np.empty(0, np.int64)]
        size = 1 if blend.forms[0].whole_shape is None else None
        for delivery in self._sweep(blend, "Reading", batch_size=size, on_error="skip") if len(selection) else ():
            members.append(delivery.samples)
            faults += [lost.fault for lost in delivery.lost]
        return RangeSet.of(selection.runs.at(np.concatenate(members)))

    def figures(self, selections: list[Selection]) -> dict[str, Figures]:
        """The mean and the deviation of each field that needs them, over the samples that can be read."""
        base = selections[0].base
        leaves = [leaf for leaf, tensor in enumerate(base.tensors) if tensor.steps.needs_figures]
        axes = [_channel_axis(base.tensors[leaf]) for leaf in leaves]
        totals: dict[int, Moments] = {}
        ranks: dict[int, int] = {}

        def moments(batch: Any, _: object) -> Any:
            columns = [
                values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
                for values, axis in zip(batch[0], axes, strict=True)
            ]
            return tuple(Moments.of(each, np.isfinite(each)) for each in columns), [each.ndim for each in batch[0]]

        for selection in selections if leaves else ():
            raw = selection.base.giving([_as_stored(selection.base.tensors[leaf]) for leaf in leaves])
            size = 1 if any(tensor.form.shape is None for tensor in raw.tensors) else None
            blend, label = Mixture((replace(selection, base=raw),)), "Computing means and deviations"
            for delivery in self._sweep(blend, label, batch_size=size, batch_transform=moments, on_error="skip"):
                for number, (figures, rank) in enumerate(zip(*delivery.batch, strict=True)):
                    totals.setdefault(number, Moments(figures.shape[1])).add(figures)
                    ranks[number] = int(rank)
        found = {}
        for number, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
            name = base.names[leaf]
            if number not in totals or not (total := totals[number]).count.any():
                raise DataError(f"{name!r} cannot be standardized: no sample has a value that can be read.")
            shape = () if axis is None else (-1,) if axis < 0 else (-1, *[1] * (ranks[number] - 2))
            found[name] = total.mean.reshape(shape), np.where(total.deviation > 0, total.deviation, 1.0).reshape(shape)
            logger.info("Standardizing %r with mean %s and deviation %s.", name, *found[name])
        return found

    def _sweep(
        self, blend: Mixture, label: str, batch_size: int | None = None, **settings: Any
    ) -> Iterator[LoadedBatch]:
        (selection,) = blend.parts
        base = selection.base
        if fault := _first_without_value(selection) if "on_error" not in settings else None:
            raise error_for(fault)
        origins = [base.origins[number] for number in base.needed]
        size = sum(origin.sample_bytes for origin in origins)
        if any(storage.variable for o in origins if isinstance(o, Hdf5Source) for storage in o.source.column.storages):
            size = _BATCH_BYTES // _VARIABLE_SAMPLES
        size = max(size, 1, sum(8 * int(np.prod(form.whole_shape or ())) for form in blend.forms))
        called = any(isinstance(origin, FunctionSource) for origin in origins)
        batch_size = batch_size or (_UNSIZED_SAMPLES if called else min(max(_BATCH_BYTES // size, 1), _MOST_SAMPLES))
        storages = [s for o in origins if isinstance(o, Hdf5Source) for s in o.source.column.storages]
        read = [storage for storage in storages if not (storage.held or storage.fault)]
        few = (
            size * len(blend) <= _FEW_BYTES and len(np.unique(base.frame.shards.homes[selection.shards])) <= _FEW_SHARDS
        )
        simple = not base.calls_functions and not any(storage.needs_h5py for storage in read)
        runtime = self._runtime(0 if simple and (few or not read) else self._workers)
        runtime.follow(make_plan(blend, Settings(batch_size, **settings)))
        order, index = runtime.plan.tours[Mode.WHOLE], 0
        with ProgressBar(label, lambda: (index, len(order))) as bar:
            for index in range(len(order)):
                yield runtime.fetch(order, Position(0, index), ahead=True)
                bar.tick()

    def _runtime(self, workers: int) -> PipelineRunner:
        if self._lent is not None and (workers or not self._workers):
            return self._lent
        if workers not in self._runtimes:
            self._runtimes[workers] = PipelineRunner(Settings(1, num_workers=workers))
        return self._runtimes[workers]


def _channel_axis(tensor: BoundField) -> int | None:
    """In a batch, the axis with a pair of figures for each position."""
    if tensor.steps.standardize == "channels_first":
        return 1
    return -1 if tensor.stacked or tensor.steps.standardize == "channels" else None


def _as_stored(tensor: BoundField) -> BoundField:
    """The values that would be standardized, with NaN for all that the figures leave out."""
    blanks = {"missing": np.nan, "pad": np.nan, "dtype": np.dtype(np.float64)}
    return tensor.with_steps(standardize="", augment=(), blanks_edges=True, shape=tensor.fitted, **blanks)


def _first_without_value(selection: Selection) -> Fault | None:
    """A table's missing row is known without reading, and has a better explanation than reading would give."""
    for runs, describe, _ in without_values(selection.base):
        if len(lacking := runs & selection.runs):
            return describe(lacking.firsts.item(0))
    return None


def without_values(base: SampleSet) -> Iterator[tuple[RangeSet, Callable[[int], Fault], bool]]:
    """For each listed value that a field needs: the samples without it, their faults, and whether it is an input's."""
    for leaf, tensor in enumerate(base.tensors):
        for origin in (base.origins[number] for number, _ in tensor.pieces if tensor.steps.missing is None):
            if not isinstance(origin, Hdf5Source | FunctionSource):

                def describe(number: int, origin: Any = origin, name: str = tensor.name) -> Fault:
                    numbers = np.array([number])
                    no_row = origin.find(numbers, base.frame.numbering.locate(numbers)[0]).item() < 0
                    cause = f"it has no {'row' if no_row else 'value'} in {origin.name}"
                    return base.frame.fault(number, name, f"{cause}. To keep such samples, give the Field missing=")

                yield origin.lacking(base.frame.numbering), describe, leaf < base.inputs
