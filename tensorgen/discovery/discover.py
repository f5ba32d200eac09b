"""From files and a description of the fields to the shards that hold sound samples, or to one clear error."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorgen.conventions.base import MeaningRequest
from tensorgen.conventions.registry import conventions_of
from tensorgen.discovery.episodes import lengths_faults, lengths_key
from tensorgen.discovery.extents import extent_faults, locator_of, sample_slices_of
from tensorgen.discovery.field_inference import infer_fields, no_such_dataset, warn_of_unopened
from tensorgen.discovery.layout_inference import are_single_strings, infer_layout, is_given_one_shape
from tensorgen.discovery.requested import DatasetAccess, RequestedFields
from tensorgen.discovery.root_paths import root_hint
from tensorgen.discovery.scanned_datasets import ScannedDatasets, scan_fields, with_dataset
from tensorgen.discovery.scanner import Scanner
from tensorgen.discovery.schema import DatasetSchema
from tensorgen.discovery.series_times import warn_of_jumps_in_time
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import Cause, Fault, FaultKind, error_for
from tensorgen.fields.field import Field
from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.index import DatasetIndex, DatasetKey, ShardIndex
from tensorgen.hdf5.repacked import RepackedIds, is_repacked
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.samples.file_set import FileSet, IdNames
from tensorgen.samples.layouts import Layout
from tensorgen.samples.locator import ResolvedLayout, SampleLocator
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.storage.registry import storage_for
from tensorgen.util.arrays import Flags, Integers

logger = logging.getLogger("tensorgen")

# When faulty files may be left out, so many are tried for one that shows which fields are meant.
_FILES_TO_INFER_FROM = 8


class DiscoveryResult(NamedTuple):
    """What a `Discovery` learnt of the files, from which `bind` makes a sample set."""

    sample_index: SampleIndex
    scanned: ScannedDatasets
    #: How each dataset is cut into samples.
    sample_slices: dict[DatasetAccess, SampleSlice]
    #: The shards whose inputs are sound, but which lack an output.
    unlabelled: dict[int, Fault]


class Discovery:
    """One examination of the files at start-up, which finds the layout, the faulty shards and the samples.

    The trainer makes one for each call of `run`, `extend` or `infer_fields`. It opens no HDF5 file itself, but asks the
    scanner.

    Args:
        scanner: What gets the files' indexes.
        file_set: The files.
        tolerant: Whether a faulty shard is left out. Otherwise it is an error.
        ragged: Whether something later makes samples of different shapes alike.
    """

    def __init__(self, scanner: Scanner, file_set: FileSet, *, tolerant: bool, ragged: bool) -> None:
        self._scanner = scanner
        self._file_set = file_set
        self._id_names = IdNames(file_set)
        self._tolerant = tolerant
        self._ragged = ragged
        self._left_out: dict[str, Fault] = {}
        self._uncertain: Fault | None = None
        self._noticed: dict[Fault, None] = {}
        #: For each dataset access, the fields that make it, each with whether it is an input.
        self._fields_by_access: dict[DatasetAccess, list[tuple[Field, bool]]] = {}
        self._scanned: ScannedDatasets

    def run(self, request: RequestedFields, layout: Layout) -> DiscoveryResult:
        """Scan the files for the requested fields, settle the layout, and number the samples of the sound shards."""
        self._scanned, faults = scan_fields(self._scanner, self._file_set, request.with_masks)
        self._leave_out_files(faults)
        names = dict(
            zip(
                _paths_and_groups(self._scanned.sample_files),
                self._id_names.shard_names(self._scanned.sample_files),
                strict=True,
            )
        )
        self._note_accesses(request)
        self._require_datasets_exist()
        if faults and not self._tolerant:
            raise error_for(faults[0])
        self._unreadable_shards(inputs_only=False)  # To notice them all, before any shard leaves.
        self._leave_out(self._unreadable_shards(inputs_only=self._tolerant))
        if (key := lengths_key(layout)) is not None:
            self._scan_lengths(key)
        resolved = self._inferred_layout(request) if layout == "auto" else layout
        sample_slices = sample_slices_of(self._scanned, list(self._fields_by_access), resolved, None)
        self._leave_out(extent_faults(self._scanned, sample_slices, resolved, None))
        self._drop_empty(self._locator(sample_slices, resolved))
        self._leave_out(self._misfit_shards(sample_slices))
        locator = self._locator(sample_slices, resolved)
        shards = self._scanned.sample_files
        _warn_of_linked_duplicates(shards)
        unlabelled = self._unreadable_shards(inputs_only=False)
        everything = RangeSet.between([0], [len(locator)])
        shard_names = [names[key] for key in _paths_and_groups(shards)]
        sample_index = SampleIndex(
            self._id_names, shards, locator, shard_names, self._left_out, self._uncertain, everything
        )
        repacked_ids = RepackedIds.of(shards, locator.counts) if resolved == "rows" else None
        sample_index = replace(sample_index, repacked_ids=repacked_ids, all_faults=tuple(self._noticed))
        self._give_warnings(sample_index)
        warn_of_jumps_in_time(self._scanner, sample_index, sample_slices)
        return DiscoveryResult(sample_index, self._scanned, sample_slices, unlabelled)

    def extend(self, sample_index: SampleIndex, request: RequestedFields, used: Flags) -> DiscoveryResult:
        """Find other fields for samples that are already numbered. Faulty `used` shards count as unlabelled."""
        self._scanned, _ = scan_fields(self._scanner, self._file_set, request.with_masks, sample_index.shards)
        self._note_accesses(request)
        self._require_datasets_exist()
        faults = {shard: fault for shard, fault in self._unreadable_shards(inputs_only=False).items() if used[shard]}
        self._scanned = self._scanned.only(used)
        known = sample_index.locator
        sample_slices = sample_slices_of(self._scanned, list(self._fields_by_access), known.layout, known)
        misfits = extent_faults(self._scanned, sample_slices, known.layout, known) | self._misfit_shards(sample_slices)
        faults = misfits | faults
        if faults and not self._tolerant:
            raise error_for(faults[min(faults)])
        self._scanned = self._scanned.only(used & ~np.isin(np.arange(len(used)), list(faults)))
        self._give_warnings(sample_index)
        return DiscoveryResult(sample_index, self._scanned, sample_slices, faults)

    def infer_fields(self) -> tuple[str, str | None]:
        """The datasets of the inputs and the outputs, from the first shards, where the user named none."""
        inferred: list[tuple[str, str | None]] = []
        catalogs: list[Catalog] = []
        refusals: list[ConfigError] = []
        faults: list[Fault] = []
        shards = [(path, "") for path in self._file_set.files]
        if self._file_set.has_groups:
            index, faults = self._scanner.scan(self._file_set, ())
            shards = _paths_and_groups(index)
        for path, group in shards:
            catalog = self._scanner.catalog(path, group)
            if isinstance(catalog, Fault):
                faults.append(catalog)
            else:
                try:
                    inferred.append(infer_fields(catalog))
                    catalogs.append(catalog)
                except ConfigError as refusal:
                    refusals.append(refusal)
            # A file with one dataset may be one that has lost its labels, so the next ones are asked too.
            paired = inferred and inferred[-1][1] is not None
            stuck = (faults or refusals) and not self._tolerant
            if paired or stuck or len(inferred) + len(refusals) >= _FILES_TO_INFER_FROM:
                break
        if not inferred:
            raise refusals[0] if refusals else self._nothing_readable(faults)
        inputs, outputs = inferred[-1] if inferred[-1][1] is not None else inferred[0]
        if outputs is None:
            warn_of_unopened(catalogs[0])
        logger.info("Inferred inputs=%r, outputs=%r.", inputs, outputs)
        return inputs, outputs

    def _give_warnings(self, sample_index: SampleIndex) -> None:
        for warning in self._scanned.warnings:
            sample_index.warn_once(warning)

    def _note_if_uncertain(self, fault: Fault) -> None:
        """Keep the first fault that another process might not see. Every process sees what is simply absent."""
        if self._uncertain is None and fault.cause.kind is not FaultKind.ABSENT:
            self._uncertain = fault

    def _leave_out_files(self, faults: Sequence[Fault]) -> None:
        """Record the files that do not open. Raises if no shard is left."""
        for fault in faults:
            self._left_out[self._id_names.key(str(fault.file), "")] = fault
            self._note_if_uncertain(fault)
        if not len(self._scanned):
            raise self._nothing_readable(faults)

    def _note_accesses(self, request: RequestedFields) -> None:
        for leaf, leaf_field in enumerate(request.fields):
            for field in leaf_field._with_masks:
                for access, _ in self._scanned.accesses(field):
                    self._fields_by_access.setdefault(access, []).append((field, leaf < request.input_count))

    def _require_datasets_exist(self) -> None:
        """Refuse a dataset that no shard has, as likely misspelt. Only warn if its fields can be made without it."""
        for access, fields in self._fields_by_access.items():
            formats = self._scanned.dataset_index(access).formats
            if all(dataset_format.has_fault(FaultKind.ABSENT) for dataset_format in formats):
                index = self._scanned.indexes[access.file_rule]
                hint = root_hint(self._scanner, index, access.key) or _own_words(formats[0].fault, index)
                refusal = ConfigError(hint) if hint else no_such_dataset(access.key, self._catalog(0, index))
                if not all(_needs_no_stored_value(field) for field, _ in fields):
                    raise refusal
                logger.warning("%r is missing from every sample. %s", access.key.name(), str(refusal).splitlines()[0])

    def _scan_lengths(self, key: DatasetKey) -> None:
        """Read the episodes' lengths, and leave out the shards that have no sound ones."""
        self._scanned = with_dataset(self._scanner, self._file_set, self._scanned, key)
        if all(each.has_fault(FaultKind.ABSENT) for each in self._scanned.sample_files.datasets[key].formats):
            raise no_such_dataset(key, self._catalog(0))
        faults = lengths_faults(self._scanned, key)
        for fault in faults.values():
            self._note_if_uncertain(fault)
        self._leave_out(faults)

    def _unreadable_shards(self, *, inputs_only: bool) -> dict[int, Fault]:
        """The shards in which a dataset cannot be read, unless it is only absent and its fields allow that."""
        faults: dict[int, Fault] = {}
        for access, fields in self._fields_by_access.items():
            needed_by = [field for field, is_input in fields if is_input or not inputs_only]
            optional = all(field._processing.may_be_absent for field in needed_by)
            formats = self._scanned.dataset_index(access).formats
            causes = {
                format_id: dataset_format.fault
                for format_id, dataset_format in enumerate(formats)
                if needed_by
                and dataset_format.fault
                and not (optional and dataset_format.has_fault(FaultKind.ABSENT, FaultKind.NO_FILE))
            }
            for shard, fault in self._shard_faults(access, causes).items():
                faults.setdefault(shard, fault)
                self._note_if_uncertain(fault)
        return faults

    def _misfit_shards(self, sample_slices: dict[DatasetAccess, SampleSlice]) -> dict[int, Fault]:
        """The shards in which a dataset's type or shape does not fit with the other shards'."""
        faults: dict[int, Fault] = {}
        for access, sample_slice in sample_slices.items():
            schema = DatasetSchema(self._scanned.indexes[access.file_rule], access.key, sample_slice)
            dataset_index = self._scanned.dataset_index(access)
            any_type = all(_is_given_one_type(field, dataset_index) for field, _ in self._fields_by_access[access])
            causes = schema.misfits(any_type=any_type)
            # Odd shapes that are not left out here are refused by a loader that can do nothing with them.
            if (
                self._tolerant
                and not self._ragged
                and any(_needs_one_stored_shape(field, dataset_index) for field, _ in self._fields_by_access[access])
            ):
                odd, are_few = schema.odd_shapes()
                causes = (odd if are_few else {}) | causes
            faults = self._shard_faults(access, causes) | faults
        return faults

    def _shard_faults(self, access: DatasetAccess, causes: dict[int, Cause]) -> dict[int, Fault]:
        """A fault for each shard whose dataset format has one of these causes. Each is also noticed."""
        format_ids = self._scanned.dataset_index(access).format_ids
        shards = np.flatnonzero(np.isin(format_ids, list(causes))).tolist() if causes else []
        faults = {shard: self._scanned.fault(access, shard, causes[format_ids.item(shard)]) for shard in shards}
        self._noticed.update(dict.fromkeys(faults.values()))
        return faults

    def _inferred_layout(self, request: RequestedFields) -> ResolvedLayout:
        """The layout that "auto" stands for."""
        if any(isinstance(field._source_spec.read, TensorMapReader) for field in request.fields):
            return "files"
        if is_repacked(self._scanned.sample_files):
            return "rows"
        # A mask has the shape of what it covers, so it tells nothing more, unless that is no dataset.
        accesses = [access for field in request.fields for access, _ in self._scanned.accesses(field)]
        accesses = list(dict.fromkeys(accesses or self._fields_by_access))
        if any(map(self._is_shaped_as_whole_dataset, accesses)):
            return "files"
        if are_single_strings(self._scanned, self._fields_by_access):
            return "files"
        return infer_layout(self._scanned, accesses, len(self._file_set.files) > 1, self._catalog)

    def _is_shaped_as_whole_dataset(self, access: DatasetAccess) -> bool:
        """Whether some field needs each of the dataset's axes, and so leaves none for rows."""
        if access.axis != 0 or access.part or access.key.member:
            return False
        formats = self._scanned.dataset_index(access).formats
        if any(dataset_format.variable_length for dataset_format in formats):
            return False
        ranks = {len(dataset_format.shape) for dataset_format in formats if not dataset_format.fault}
        if ranks == {1} and any(dataset_format.is_opaque for dataset_format in formats):
            return True
        for field, _ in self._fields_by_access[access]:
            shape, source_spec = field._processing.shape, field._source_spec
            if source_spec.decoding == "image" and ranks == {1} and not source_spec.members:
                return True
            plain = not (source_spec.stacked or source_spec.members or source_spec.decoding)
            if plain and shape and shape[-1] != 1 and ranks == {len(shape)}:
                return True
        return False

    def _locator(self, sample_slices: dict[DatasetAccess, SampleSlice], layout: ResolvedLayout) -> SampleLocator:
        """Number the samples of the shards that are left."""
        left_out = {path for path, key in self._id_names.relative.items() if key in self._left_out}
        return locator_of(self._scanned, sample_slices, layout, self._file_set.files, left_out)

    def _drop_empty(self, locator: SampleLocator) -> None:
        """Drop the shards that no sample can read. Raises if that is all of them."""
        lowest, highest = locator.window_reach
        span = highest - lowest + 1
        lengths = locator.episode_lengths if locator.windows else np.empty(0, np.int64)
        longest = int(lengths.max(initial=0))
        if not len(locator) and longest:
            raise ConfigError(
                f"There are no samples: a window spans {span:,} rows, and the longest episode has {longest:,}. "
                "Shorten it, or pass pad=True."
            )
        if not len(locator):
            name = next(iter(self._fields_by_access)).key.name()
            raise ConfigError(f"There are no samples: {name!r} has no rows in any file.")
        short = int(((lengths > 0) & (lengths < span)).sum())
        if short and locator.windows and not locator.windows.pad:
            logger.warning("%d episodes have fewer than the %d rows of a window, and give no samples.", short, span)
        self._scanned = self._scanned.take(
            np.flatnonzero(locator.extents[:, 0] if locator.crosses_shards else locator.counts)
        )

    def _catalog(self, shard: int, index: ShardIndex | None = None) -> Catalog:
        """The listing of a shard, in the samples' own files unless `index` is given."""
        index = self._scanned.sample_files if index is None else index
        catalog = self._scanner.catalog(index.paths[shard], index.groups[shard])
        if isinstance(catalog, Fault):
            raise error_for(replace(catalog, dataset=index.groups[shard] or None))
        return catalog

    def _leave_out(self, faults: dict[int, Fault]) -> None:
        """Record and drop these shards. Raises if faults are not tolerated, or if no shard is left."""
        if faults and not self._tolerant:
            raise error_for(faults[min(faults)])
        index = self._scanned.sample_files
        self._left_out |= {
            self._id_names.key(index.paths[shard], index.groups[shard]): faults[shard] for shard in sorted(faults)
        }
        kept: Integers = np.setdiff1d(np.arange(len(index)), list(faults))
        if not len(kept):
            raise self._nothing_readable(list(self._left_out.values()))
        self._scanned = self._scanned.take(kept)

    def _nothing_readable(self, faults: Sequence[Fault]) -> DataError | ConfigError:
        """The error for files of which no shard is left."""
        if not faults:
            return ConfigError(f"There are no samples: the group '/{self._file_set.parent}' is empty in every file.")
        count = len(self._file_set.files)
        preface = f"None of the {count:,} files can be read. " if self._tolerant and count > 1 else ""
        return error_for(faults[0], preface=preface)


def _own_words(cause: Cause | None, index: ShardIndex) -> str | None:
    """The message for a path that no shard has, where a convention has said what the first has instead."""
    return f"In {index.where(0)}, {cause}." if cause is not None and cause.advice else None


def _needs_one_stored_shape(field: Field, dataset_index: DatasetIndex) -> bool:
    """Whether a field has no step that could make samples of different shapes alike."""
    source_spec, processing = field._source_spec, field._processing
    if processing.where_of is not None:  # A mask has the shape of what it covers, for which that field speaks.
        return False
    if is_given_one_shape(field, dataset_index):
        return False
    return processing.shape is None and not (processing.ops or source_spec.decode or source_spec.features)


def _is_given_one_type(field: Field, dataset_index: DatasetIndex) -> bool:
    """Whether a convention gives a field one type, whatever the shards store."""
    request = MeaningRequest.of(field, next(iter(field._source_spec.members or ()), None))
    return any(each.gives_one_type(request, dataset_index) for each in conventions_of(dataset_index))


def _needs_no_stored_value(field: Field) -> bool:
    """Whether a field says both what to deliver for a missing value, and in what shape."""
    processing = field._processing
    return processing.missing is not None and (processing.shape is not None or processing.classes is not None)


def _paths_and_groups(index: ShardIndex) -> list[tuple[str, str]]:
    return list(zip(index.paths, index.groups, strict=True))


def _warn_of_linked_duplicates(index: ShardIndex) -> None:
    """Warn, once, if two paths lead to the same file."""
    first_with_version: dict[tuple[int, ...], str] = {}
    for file, version in zip(index.files.tolist(), map(tuple, index.versions[index.files].tolist()), strict=True):
        path = index.paths[file]
        earlier = first_with_version.setdefault(version, path)
        if earlier != path and storage_for(earlier).identity(earlier) == storage_for(path).identity(path):
            logger.warning("%s and %s are links to one file, so its samples come twice in an epoch.", earlier, path)
            return
