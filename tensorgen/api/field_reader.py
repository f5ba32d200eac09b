"""The scanning and the reading that come before any epoch: for ids, values and normalisation statistics."""

from __future__ import annotations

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
from tensorgen.errors import ConfigError
from tensorgen.faults import Fault, error_for
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.pipeline.full_pass import FUNCTION_BATCH_SIZE, MOST_SAMPLES, FullPass, full_pass_batch_size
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
from tensorgen.util.arrays import Array, pieces_of
from tensorgen.util.sizes import KiB, MiB
from tensorgen.util.string_arrays import as_text

# What a sample with variable-length rows is taken to need, since its size is known only once it is read.
_VARIABLE_LENGTH_BYTES = 32 * KiB
# Less than this is read sooner than workers start.
_FEW_BYTES = 32 * MiB
_FEW_FILES = 2000
_MOST_VALUES_A_BATCH = 1 << 16


class FieldReader:
    """A reader of whole fields outside a loader's epochs, which also provides the workers for scanning files.

    `Samples`, a loader that is starting and the commands use one as a context manager, in the trainer's process. It
    starts up to `workers` processes only when it needs them, and stops them on exit. If it is `lent` a loader's runner,
    it uses those workers instead, and leaves them running.
    """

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
        """A scanner of files. `tasks` is how many workers it could keep busy, if that is known."""
        return Scanner(self._runner(self._workers if tasks is None else min(self._workers, tasks)).with_engine)

    def table_joiner(self, sample_index: SampleIndex, among: RangeSet) -> TableJoiner:
        """A joiner of tables to the samples `among`, which reads the fields to join on through this reader."""
        return TableJoiner(sample_index, among, lambda field: self.values(sample_index, among, field))

    def values(self, sample_index: SampleIndex, among: RangeSet, field: Field) -> Array:
        """Read any field of the files, declared or not, for the sample numbers `among`, in file order."""
        if field._processing.needs_figures:
            raise ConfigError(f"{field!r} is looked up in a table, so it cannot be standardized.")
        return self.read(self.bound(sample_index, among, field))

    def bound(
        self, sample_index: SampleIndex, among: RangeSet, field: Field, faults: list[Fault] | None = None
    ) -> Selection:
        """Scan for `field`, and return a selection of the samples `among` that has it as its only field.

        If `faults` is a list, the samples of faulty shards are left out and their faults added to it. Otherwise a fault
        raises. Figures that the field needs are left for the caller to compute.
        """
        file_set = sample_index.id_names.file_set
        request = request_fields(field)
        is_shard_used = sample_index.shards_read_by(among)
        scanner = self.scanner(None if file_set.has_groups else len(file_set.files))
        discovered = Discovery(scanner, file_set, tolerant=faults is not None, ragged=True).extend(
            sample_index, request, is_shard_used
        )
        if faults is not None:
            faults += discovered.unlabelled.values()
            among -= sample_index.samples_reading(sorted(discovered.unlabelled))
        selection = Selection(bind(discovered, request, self.table_joiner(sample_index, among)), among)
        _check_offsets_outside_windows(selection)
        return selection

    def read(self, selection: Selection) -> Array:
        """Read a selection's first field for all its samples. Samples that differ in shape come as an object array."""
        bound_field = selection.sample_set.fields[0]
        partial_shape = bound_field.spec.shape
        label = f"Reading {bound_field.name}"
        if bound_field.spec.whole_shape is not None or bound_field.processing.shape is not None:
            mixture = mixture_of(selection, [bound_field])
            batch_size = _batch_size(mixture, most=_MOST_VALUES_A_BATCH)
            batches = [copied(loaded.batch) for loaded in self.full_pass(mixture, label, batch_size)]
            (values,) = concatenate(batches, mixture.padding)[0]
            return as_text(values) if values.dtype.kind == "S" else values
        if partial_shape is not None and None not in partial_shape[1:]:
            # Only the length varies. Padded, and cut to length again, such samples can come many to a batch.
            bound_field = bound_field.with_processing(shape=bound_field.fitted_shape)
            mixture = mixture_of(selection, [bound_field, bound_field.with_processing(delivers="lengths")])
            inputs = (loaded.batch[0] for loaded in self.full_pass(mixture, label))
            rows = [
                row[:length].copy() for padded, lengths in inputs for row, length in zip(padded, lengths, strict=True)
            ]
        else:
            mixture = mixture_of(selection, [bound_field])
            inputs = (loaded.batch[0] for loaded in self.full_pass(mixture, label, batch_size=1))
            rows = [leaf[0, ...].copy() for (leaf,) in inputs]
        rows = [as_text(row) if row.dtype.kind == "S" else row for row in rows]
        if len({row.shape for row in rows}) == 1:
            return np.stack(rows)
        return np.fromiter(rows, object, len(rows))

    def readable(self, selection: Selection, faults: list[Fault]) -> RangeSet:
        """The numbers of the samples whose field can be built. The faults of the others are added to `faults`."""
        mixture = Mixture((selection,))
        selected = [np.empty(0, np.int64)]
        batch_size = 1 if mixture.specs[0].whole_shape is None else None
        if len(selection):
            for loaded in self.full_pass(mixture, "Reading", batch_size=batch_size, on_error="skip"):
                selected.append(loaded.samples)
                faults += loaded.faults
        return RangeSet.of(selection.numbers.at(np.concatenate(selected)))

    def full_pass(
        self, mixture: Mixture, label: str, batch_size: int | None = None, **settings: Any
    ) -> Iterator[LoadedBatch]:
        """Yield the batches of a full pass over one selection, with a progress bar. `settings` go to `Settings`."""
        (selection,) = mixture.components
        if "on_error" not in settings and (fault := _first_without_value(selection)):
            raise error_for(fault)
        runner = self._runner(self._workers if _needs_workers(mixture) else 0)
        if self._lent is not None:
            settings = {name: getattr(self._lent.settings, name) for name in ("timeout", "disk_cache")} | settings
        in_blocks = not selection.sample_set.offsets_outside_windows  # A block has only its windows' own rows.
        plan = make_plan(mixture, Settings(batch_size or _batch_size(mixture), **settings), in_blocks=in_blocks)
        with FullPass(label, len(mixture)) as full_pass:
            yield from full_pass.read(start_sequence(runner, plan, Mode.EVAL))

    def _runner(self, workers: int) -> PipelineRunner:
        """A runner with this many workers, or the lent one, unless the work is meant to do without its workers."""
        if self._lent is not None and (workers or not self._workers):
            return self._lent
        if workers not in self._runners:
            self._runners[workers] = PipelineRunner(Settings(1, num_workers=workers))
        return self._runners[workers]


def mixture_of(selection: Selection, fields: list[BoundField]) -> Mixture:
    """A mixture of one selection's samples, with `fields` as its inputs and no outputs."""
    return Mixture((replace(selection, sample_set=selection.sample_set.with_fields(fields)),))


def _check_offsets_outside_windows(selection: Selection) -> None:
    """Warn if the field of a selection takes rows that some windows' episodes lack. In a series, refuse any such."""
    sample_set = selection.sample_set
    offsets, locator = sample_set.offsets_outside_windows, sample_set.sample_index.locator
    if not offsets or locator.windows is None:
        return
    lowest, highest = locator.window_reach
    finding = f"{sample_set.names[0]!r} has offsets outside the rows {lowest} to {highest} that these windows have"
    cure = "Make it one of the inputs or outputs, so that the windows have its rows."
    if locator.crosses_shards:
        raise ConfigError(f"{finding}, and with across_files those may lie in other files. {cure}")
    if locator.windows.pad:
        return
    for piece in pieces_of(len(selection)):
        shards, starts = selection.locate(np.arange(piece.start, piece.stop))
        firsts, lasts = locator.episode_ends(shards, starts)
        if ((starts + offsets[0] < firsts) | (starts + offsets[-1] > lasts)).any():
            sample_set.sample_index.warn_once(
                f"{finding}, so past an episode's ends it repeats the nearest row. {cure} "
                'If the nearest row is meant, pass Windows(..., pad="edge").'
            )
            return


def _sample_bytes(mixture: Mixture) -> int:
    """About how many bytes a sample takes: as it is stored, or as 64-bit numbers if that is more."""
    (sample_set,) = mixture.sample_sets
    stored = sum(sample_set.sources[number].sample_bytes for number in sample_set.used_sources)
    if any(dataset.has_variable_length for dataset in sample_set.datasets):
        stored = _VARIABLE_LENGTH_BYTES
    return max(stored, 1, sum(8 * int(np.prod(spec.whole_shape or ())) for spec in mixture.specs))


def _batch_size(mixture: Mixture, most: int = MOST_SAMPLES) -> int:
    """The batch size for a full pass.

    It depends on the samples alone, so that their normalisation statistics do not depend on who computes them.
    """
    (sample_set,) = mixture.sample_sets
    if any(
        sample_set.sources[number].function or sample_set.sources[number].decoder for number in sample_set.used_sources
    ):
        return FUNCTION_BATCH_SIZE
    return full_pass_batch_size(_sample_bytes(mixture), most)


def _needs_workers(mixture: Mixture) -> bool:
    """Whether reading could crash or hang this process, or would take longer than starting workers does."""
    (selection,) = mixture.components
    (sample_set,) = mixture.sample_sets
    stored = [each for dataset in sample_set.datasets for each in dataset.stored_in]
    formats = [dataset_format for dataset in stored for dataset_format in dataset.index.formats]
    from_files = [dataset_format for dataset_format in formats if not (dataset_format.inline or dataset_format.fault)]
    if sample_set.calls_functions or any(dataset_format.needs_h5py for dataset_format in from_files):
        return True
    file_count = len(np.unique(sample_set.sample_index.shards.file_of_shard[selection.shards]))
    return bool(from_files) and (_sample_bytes(mixture) * len(mixture) > _FEW_BYTES or file_count > _FEW_FILES)


def _first_without_value(selection: Selection) -> Fault | None:
    """The fault of the first sample that is known to have no value, if there is one.

    A table's missing row is known without reading, and has a better explanation than reading would give.
    """
    for numbers, fault_of, _ in without_values(selection.sample_set):
        lacking = numbers & selection.numbers
        if len(lacking):
            return fault_of(lacking.firsts.item(0))
    return None


def without_values(sample_set: SampleSet) -> Iterator[tuple[RangeSet, Callable[[int], Fault], bool]]:
    """Find the samples that are known, without reading, to lack a value that a field requires.

    For each source that has any, it yields their sample numbers, a function from such a number to its fault, and
    whether the field is an input.
    """
    sample_index = sample_set.sample_index

    def fault(source: ValueSource, name: str, number: int) -> Fault:
        return sample_index.fault(number, name, source.why_no_value(sample_index.locator.located(np.array([number]))))

    for leaf, bound_field in enumerate(sample_set.fields):
        if bound_field.processing.missing is not None:
            continue
        for source_id, _ in bound_field.source_refs:
            source = sample_set.sources[source_id]
            numbers = source.samples_without_value(sample_index.locator)
            if len(numbers):
                yield numbers, partial(fault, source, bound_field.name), leaf < sample_set.input_count
