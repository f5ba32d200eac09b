"""The scanning and the reading that are needed before any epoch: for ids, values and figures."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorgen.discovery.bind import bind
from tensorgen.discovery.discover import Discovery
from tensorgen.discovery.requested import request_fields
from tensorgen.discovery.scanner import Scanner
from tensorgen.discovery.table_fields import TableJoiner
from tensorgen.errors import DataError
from tensorgen.faults import (
    Fault,
    error_for,
)
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.fields.processing_spec import Figures
from tensorgen.fields.summary import Moments
from tensorgen.pipeline.full_pass import FUNCTION_BATCH_SIZE, FullPass, full_pass_batch_size
from tensorgen.pipeline.joining import concatenate, copied
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.local_source import start_sequence
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.plan import make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.samples.value_source import ValueSource
from tensorgen.settings import Settings
from tensorgen.util.arrays import Array
from tensorgen.util.sizes import KiB, MiB
from tensorgen.util.string_arrays import as_text

logger = logging.getLogger("tensorgen")

# What a sample with variable-length rows is taken to need, since its size is known only once it is read.
_VARIABLE_LENGTH_BYTES = 32 * KiB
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
        if "on_error" not in settings and (fault := _first_without_value(selection)):
            raise error_for(fault)
        runner = self._runner(self._workers if _needs_workers(mixture) else 0)
        plan = make_plan(mixture, Settings(batch_size or _batch_size(mixture), **settings))
        with FullPass(label, len(mixture)) as full_pass:
            yield from full_pass.read(start_sequence(runner, plan, Mode.EVAL))

    def _runner(self, workers: int) -> PipelineRunner:
        if self._lent is not None and (workers or not self._workers):
            return self._lent
        if workers not in self._runners:
            self._runners[workers] = PipelineRunner(Settings(1, num_workers=workers))
        return self._runners[workers]


def _sample_bytes(mixture: Mixture) -> int:
    """About what a sample takes: as it is stored, or as 64-bit numbers if that is more."""
    (sample_set,) = mixture.sample_sets
    stored = sum(sample_set.sources[number].sample_bytes for number in sample_set.used_sources)
    if any(dataset.has_variable_length for dataset in sample_set.datasets):
        stored = _VARIABLE_LENGTH_BYTES
    return max(stored, 1, sum(8 * int(np.prod(spec.whole_shape or ())) for spec in mixture.specs))


def _batch_size(mixture: Mixture) -> int:
    """It depends on the samples alone, so that their statistics do not depend on who computes them."""
    (sample_set,) = mixture.sample_sets
    if any(sample_set.sources[number].function for number in sample_set.used_sources):
        return FUNCTION_BATCH_SIZE
    return full_pass_batch_size(_sample_bytes(mixture))


def _needs_workers(mixture: Mixture) -> bool:
    """Whether reading could crash or hang this process, or would take longer than starting workers does."""
    (selection,), (sample_set,) = mixture.components, mixture.sample_sets
    formats = [each for dataset in sample_set.datasets for each in dataset.index.formats]
    from_files = [each for each in formats if not (each.inline or each.fault)]
    if sample_set.calls_functions or any(each.needs_h5py for each in from_files):
        return True
    files = len(np.unique(sample_set.sample_index.shards.file_of_shard[selection.shards]))
    return bool(from_files) and (_sample_bytes(mixture) * len(mixture) > _FEW_BYTES or files > _FEW_SHARDS)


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
    """For each source that a field needs: the samples with no value, each one's fault, and whether it is an input's."""
    sample_index = sample_set.sample_index

    def fault(source: ValueSource, name: str, number: int) -> Fault:
        return sample_index.fault(number, name, source.why_no_value(sample_index.locator.located(np.array([number]))))

    for leaf, bound_field in enumerate(sample_set.fields):
        if bound_field.processing.missing is not None:
            continue
        for source in (sample_set.sources[number] for number, _ in bound_field.source_refs):
            if len(numbers := source.samples_without_value(sample_index.locator)):
                yield numbers, partial(fault, source, bound_field.name), leaf < sample_set.input_count
