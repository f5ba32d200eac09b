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
from tensorgen.errors import DataError
from tensorgen.faults import (
    Cause,
    Fault,
    FaultKind,
    error_for,
)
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
        self._runners: dict[int, PipelineRunner] = {}

    def __enter__(self) -> FieldReader:
        return self

    def __exit__(self, *_: object) -> None:
        for runner in self._runners.values():
            runner.close()

    def scanner(self, tasks: int | None) -> Scanner:
        """`tasks` is how many workers could be kept busy, if that is known."""
        return Scanner(self._runner(self._workers if tasks is None else min(self._workers, tasks)).with_engine)

    def table_joiner(self, sample_index: SampleIndex, among: RangeSet) -> TableJoiner:
        return TableJoiner(sample_index, among, lambda field: self.values(sample_index, among, field))

    def values(self, sample_index: SampleIndex, among: RangeSet, field: Field) -> Array:
        """A field that need not be among the frame's own, for these samples in file order."""
        return self.read(self.bound(sample_index, among, field))

    def bound(
        self, sample_index: SampleIndex, among: RangeSet, field: Field, faults: list[Fault] | None = None
    ) -> Selection:
        """These samples, giving that field. With `faults`, those of faulty shards are left out and noted there."""
        file_set, request = sample_index.id_names.file_set, request_fields(field)
        used = np.diff(among.rank(sample_index.locator.starts)) > 0
        scanner = self.scanner(None if file_set.has_groups else len(file_set.files))
        discovered = Discovery(scanner, file_set, tolerant=faults is not None, ragged=True).extend(
            sample_index, request, used
        )
        if faults is not None:
            faults += discovered.unlabelled.values()
            among -= sample_index.samples_of(sorted(discovered.unlabelled))
        selection = Selection(bind(discovered, request, self.table_joiner(sample_index, among)), among)
        if selection.sample_set.fields[0].processing.needs_figures:
            selection = replace(selection, sample_set=selection.sample_set.with_figures(self.figures([selection])))
        return selection

    def read(self, selection: Selection) -> Array:
        """A selection's first tensor. Samples that differ in shape come as an array of objects."""
        bound_field = selection.sample_set.fields[0]
        partial_shape, label = bound_field.spec.shape, f"Reading {bound_field.name}"
        if bound_field.spec.whole_shape is not None or bound_field.processing.shape is not None:
            mixture = Mixture((replace(selection, sample_set=selection.sample_set.with_fields([bound_field])),))
            (values,) = concatenate([copied(d.batch) for d in self._sweep(mixture, label)], mixture.padding)[0]
            return as_text(values) if values.dtype.kind == "S" else values
        if (
            partial_shape is not None and None not in partial_shape[1:]
        ):  # Padded, and cut again, they come many to a batch.
            bound_field = bound_field.with_processing(shape=bound_field.fitted)
            sample_set = selection.sample_set.with_fields([bound_field, bound_field.with_processing(gives="lengths")])
            batches = (d.batch[0] for d in self._sweep(Mixture((replace(selection, sample_set=sample_set),)), label))
            rows = [row[:length].copy() for batch in batches for row, length in zip(*batch, strict=True)]
        else:
            mixture = Mixture((replace(selection, sample_set=selection.sample_set.with_fields([bound_field])),))
            rows = [loaded.batch[0][0][0, ...].copy() for loaded in self._sweep(mixture, label, batch_size=1)]
        rows = [as_text(row) if row.dtype.kind == "S" else row for row in rows]
        if len({row.shape for row in rows}) == 1:
            return np.stack(rows)
        return np.fromiter(rows, object, len(rows))

    def readable(self, selection: Selection, faults: list[Fault]) -> RangeSet:
        """The samples whose tensor can be made. Why the others cannot is noted in `faults`."""
        mixture, members = Mixture((selection,)), [np.empty(0, np.int64)]
        size = 1 if mixture.specs[0].whole_shape is None else None
        for loaded in self._sweep(mixture, "Reading", batch_size=size, on_error="skip") if len(selection) else ():
            members.append(loaded.samples)
            faults += loaded.lost
        return RangeSet.of(selection.numbers.at(np.concatenate(members)))

    def figures(self, selections: list[Selection]) -> dict[str, Figures]:
        """The mean and the deviation of each field that needs them, over the samples that can be read."""
        sample_set = selections[0].sample_set
        leaves = [leaf for leaf, bound_field in enumerate(sample_set.fields) if bound_field.processing.needs_figures]
        axes = [_channel_axis(sample_set.fields[leaf]) for leaf in leaves]
        totals: dict[int, Moments] = {}
        ranks: dict[int, int] = {}

        def moments(batch: Any, _: object) -> Any:
            columns = [
                values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
                for values, axis in zip(batch[0], axes, strict=True)
            ]
            return tuple(Moments.of(each, np.isfinite(each)) for each in columns), [each.ndim for each in batch[0]]

        for selection in selections if leaves else ():
            raw = selection.sample_set.with_fields([_as_stored(selection.sample_set.fields[leaf]) for leaf in leaves])
            size = 1 if any(bound_field.spec.shape is None for bound_field in raw.fields) else None
            mixture, label = Mixture((replace(selection, sample_set=raw),)), "Computing means and deviations"
            for loaded in self._sweep(mixture, label, batch_size=size, batch_transform=moments, on_error="skip"):
                for number, (figures, rank) in enumerate(zip(*loaded.batch, strict=True)):
                    totals.setdefault(number, Moments(figures.shape[1])).add(figures)
                    ranks[number] = int(rank)
        found = {}
        for number, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
            name = sample_set.names[leaf]
            if number not in totals or not (total := totals[number]).count.any():
                raise DataError(f"{name!r} cannot be standardized: no sample has a value that can be read.")
            shape = () if axis is None else (-1,) if axis < 0 else (-1, *[1] * (ranks[number] - 2))
            found[name] = total.mean.reshape(shape), np.where(total.deviation > 0, total.deviation, 1.0).reshape(shape)
            logger.info("Standardizing %r with mean %s and deviation %s.", name, *found[name])
        return found

    def _sweep(
        self, mixture: Mixture, label: str, batch_size: int | None = None, **settings: Any
    ) -> Iterator[LoadedBatch]:
        (selection,) = mixture.components
        sample_set = selection.sample_set
        if fault := _first_without_value(selection) if "on_error" not in settings else None:
            raise error_for(fault)
        sources = [sample_set.sources[number] for number in sample_set.used_sources]
        size = sum(source.sample_bytes for source in sources)
        if any(
            dataset_format.variable_length
            for o in sources
            if isinstance(o, Hdf5Source)
            for dataset_format in o.dataset.index.formats
        ):
            size = _BATCH_BYTES // _VARIABLE_SAMPLES
        size = max(size, 1, sum(8 * int(np.prod(spec.whole_shape or ())) for spec in mixture.specs))
        called = any(isinstance(source, FunctionSource) for source in sources)
        batch_size = batch_size or (_UNSIZED_SAMPLES if called else min(max(_BATCH_BYTES // size, 1), _MOST_SAMPLES))
        formats = [s for o in sources if isinstance(o, Hdf5Source) for s in o.dataset.index.formats]
        read = [dataset_format for dataset_format in formats if not (dataset_format.inline or dataset_format.fault)]
        few = (
            size * len(mixture) <= _FEW_BYTES
            and len(np.unique(sample_set.sample_index.shards.file_of_shard[selection.shards])) <= _FEW_SHARDS
        )
        simple = not sample_set.calls_functions and not any(dataset_format.needs_h5py for dataset_format in read)
        runner = self._runner(0 if simple and (few or not read) else self._workers)
        runner.use_plan(make_plan(mixture, Settings(batch_size, **settings)))
        order, index = runner.plan.tours[Mode.EVAL], 0
        with ProgressBar(label, lambda: (index, len(order))) as bar:
            for index in range(len(order)):
                yield runner.fetch(order, Position(0, index), ahead=True)
                bar.tick()

    def _runner(self, workers: int) -> PipelineRunner:
        if self._lent is not None and (workers or not self._workers):
            return self._lent
        if workers not in self._runners:
            self._runners[workers] = PipelineRunner(Settings(1, num_workers=workers))
        return self._runners[workers]


def _channel_axis(bound_field: BoundField) -> int | None:
    """In a batch, the axis with a pair of figures for each position."""
    if bound_field.processing.standardize == "channels_first":
        return 1
    return -1 if bound_field.stacked or bound_field.processing.standardize == "channels" else None


def _as_stored(bound_field: BoundField) -> BoundField:
    """The values that would be standardized, with NaN for all that the figures leave out."""
    blanks = {"missing": np.nan, "pad": np.nan, "dtype": np.dtype(np.float64)}
    return bound_field.with_processing(
        standardize="", augment=(), blanks_edges=True, shape=bound_field.fitted, **blanks
    )


def _first_without_value(selection: Selection) -> Fault | None:
    """A table's missing row is known without reading, and has a better explanation than reading would give."""
    for runs, describe, _ in without_values(selection.sample_set):
        if len(lacking := runs & selection.numbers):
            return describe(lacking.firsts.item(0))
    return None


def without_values(sample_set: SampleSet) -> Iterator[tuple[RangeSet, Callable[[int], Fault], bool]]:
    """For each listed value that a field needs: the samples without it, their faults, and whether it is an input's."""
    for leaf, bound_field in enumerate(sample_set.fields):
        for source in (
            sample_set.sources[number]
            for number, _ in bound_field.source_refs
            if bound_field.processing.missing is None
        ):
            if not isinstance(source, Hdf5Source | FunctionSource):

                def describe(number: int, source: Any = source, name: str = bound_field.name) -> Fault:
                    numbers = np.array([number])
                    no_row = source.find(numbers, sample_set.sample_index.locator.locate(numbers)[0]).item() < 0
                    cause = f"it has no {'row' if no_row else 'value'} in {source.name}"
                    return sample_set.sample_index.fault(
                        number,
                        name,
                        Cause(FaultKind.NO_VALUE, f"{cause}. To keep such samples, give the Field missing="),
                    )

                yield (
                    source.samples_without_value(sample_set.sample_index.locator),
                    describe,
                    leaf < sample_set.input_count,
                )
