"""From files and a description of the fields to the shards that hold sound samples, or to one clear error."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tensorgen.discovery.extents import extents_of, sample_slices_of
from tensorgen.discovery.field_inference import infer_fields, no_such_dataset
from tensorgen.discovery.layout_inference import infer_layout
from tensorgen.discovery.requested import DatasetAccess, RequestedFields
from tensorgen.discovery.scanned_datasets import ScannedDatasets, scan_fields
from tensorgen.discovery.scanner import Scanner
from tensorgen.discovery.schema import DatasetSchema
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import (
    Cause,
    Fault,
    FaultKind,
    error_for,
)
from tensorgen.fields.field import Field
from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.repacked import RepackedIds, is_repacked
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.samples.file_set import FileSet, IdNames
from tensorgen.samples.layouts import Layout, Windows
from tensorgen.samples.locator import ResolvedLayout, SampleLocator
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.storage.registry import storage_for
from tensorgen.util.arrays import Flags, Integers

logger = logging.getLogger("tensorgen")

# When faulty files may be left out, so many are tried for one that shows which fields are meant.
_FILES_TO_INFER_FROM = 8


class DiscoveryResult(NamedTuple):
    sample_index: SampleIndex
    scanned: ScannedDatasets
    sample_slices: dict[DatasetAccess, SampleSlice]
    #: The shards whose inputs are sound, but which lack an output.
    unlabelled: dict[int, Fault]


class Discovery:
    """`tolerant` lets faulty shards be left out. `ragged` says that something will make odd shapes alike."""

    def __init__(self, scanner: Scanner, file_set: FileSet, *, tolerant: bool, ragged: bool) -> None:
        self._scanner = scanner
        self._file_set = file_set
        self._id_names = IdNames(file_set)
        self._tolerant = tolerant
        self._ragged = ragged
        self._left_out: dict[str, Fault] = {}
        self._uncertain: Fault | None = None
        self._noticed: dict[Fault, None] = {}
        #: For each use, the fields that read it, each with whether it is an input.
        self._readers: dict[DatasetAccess, list[tuple[Field, bool]]] = {}
        self._scanned: ScannedDatasets

    def run(self, request: RequestedFields, layout: Layout) -> DiscoveryResult:
        self._scanned, faults = scan_fields(self._scanner, self._file_set, request.fields)
        self._note_files(faults)
        names = dict(zip(_keys(self._scanned.own), self._id_names.shard_names(self._scanned.own), strict=True))
        self._note_readers(request)
        self._require_seen()
        if faults and not self._tolerant:
            raise error_for(faults[0])
        self._lacking(inputs_only=False)  # To notice them all, before any shard leaves.
        self._leave_out(self._lacking(inputs_only=self._tolerant))
        maps = any(isinstance(field._source_spec.read, TensorMapReader) for field in request.fields)
        chosen = layout if layout != "auto" else "files" if maps else self._inferred()
        sample_slices = sample_slices_of(self._scanned, list(self._readers), chosen, None)
        self._leave_out(extents_of(self._scanned, sample_slices, chosen, None)[1])
        self._drop_empty(self._locator(sample_slices, chosen))
        self._leave_out(self._misfits(sample_slices))
        locator, own = self._locator(sample_slices, chosen), self._scanned.own
        _warn_of_twins(own)
        unlabelled = self._lacking(inputs_only=False)
        everything = RangeSet.between([0], [len(locator)])
        shard_names = [names[key] for key in _keys(own)]
        sample_index = SampleIndex(
            self._id_names, own, locator, shard_names, self._left_out, self._uncertain, everything
        )
        kept_ids = RepackedIds.of(own, locator.counts) if chosen == "rows" else None
        sample_index = replace(sample_index, repacked_ids=kept_ids, noticed=tuple(self._noticed))
        return DiscoveryResult(sample_index, self._scanned, sample_slices, unlabelled)

    def extend(self, sample_index: SampleIndex, request: RequestedFields, used: Flags) -> DiscoveryResult:
        """Find other fields for samples that are already numbered. Faulty `used` shards count as unlabelled."""
        self._scanned = scan_fields(self._scanner, self._file_set, request.fields, sample_index.shards)[0]
        self._note_readers(request)
        self._require_seen()
        faults = {shard: fault for shard, fault in self._lacking(inputs_only=False).items() if used[shard]}
        self._scanned = self._scanned.only(used)
        layout, known = sample_index.locator.layout, sample_index.locator.extents
        sample_slices = sample_slices_of(self._scanned, list(self._readers), layout, known)
        faults = extents_of(self._scanned, sample_slices, layout, known)[1] | self._misfits(sample_slices) | faults
        if faults and not self._tolerant:
            raise error_for(faults[min(faults)])
        self._scanned = self._scanned.only(used & ~np.isin(np.arange(len(used)), list(faults)))
        return DiscoveryResult(sample_index, self._scanned, sample_slices, faults)

    def infer_fields(self) -> tuple[str, str | None]:
        readings: list[tuple[str, str | None]] = []
        refusals: list[ConfigError] = []
        faults: list[Fault] = []
        shards = [(path, "") for path in self._file_set.files]
        if self._file_set.has_groups:
            index, faults = self._scanner.scan(self._file_set, ())
            shards = _keys(index)
        for path, group in shards:
            catalog = self._scanner.catalog(path, group)
            if isinstance(catalog, Fault):
                faults.append(catalog)
            else:
                try:
                    readings.append(infer_fields(catalog))
                except ConfigError as refusal:
                    refusals.append(refusal)
            # A file with one dataset may be one that has lost its labels, so the next ones are asked too.
            paired = readings and readings[-1][1] is not None
            stuck = (faults or refusals) and not self._tolerant
            if paired or stuck or len(readings) + len(refusals) >= _FILES_TO_INFER_FROM:
                break
        if not readings:
            raise refusals[0] if refusals else self._nothing_readable(faults)
        inputs, outputs = readings[-1] if readings[-1][1] is not None else readings[0]
        logger.info("Inferred inputs=%r, outputs=%r.", inputs, outputs)
        return inputs, outputs

    def _note_files(self, faults: Sequence[Fault]) -> None:
        for fault in faults:
            self._left_out[self._id_names.key(str(fault.file), "")] = fault
            self._uncertain = self._uncertain or (None if fault.cause.kind is FaultKind.ABSENT else fault)
        if not len(self._scanned):
            raise self._nothing_readable(faults)

    def _note_readers(self, request: RequestedFields) -> None:
        for leaf, field in enumerate(request.fields):
            for access, _ in self._scanned.accesses(field):
                self._readers.setdefault(access, []).append((field, leaf < request.input_count))

    def _require_seen(self) -> None:
        """A dataset that no shard has is likely misspelt."""
        for access, readers in self._readers.items():
            if all(
                dataset_format.has_fault(FaultKind.ABSENT)
                for dataset_format in self._scanned.dataset_index(access).formats
            ):
                refusal = no_such_dataset(access.key, self._catalog(0, self._scanned.indexes[access.file_rule]))
                processing = [field._processing for field, _ in readers]
                if any(each.missing is None or (each.shape is None and each.classes is None) for each in processing):
                    raise refusal
                logger.warning("%r is missing from every sample. %s", access.key.name(), str(refusal).splitlines()[0])

    def _lacking(self, *, inputs_only: bool) -> dict[int, Fault]:
        """The shards in which a dataset cannot be read, unless it is just absent and may be."""
        faults: dict[int, Fault] = {}
        for access, readers in self._readers.items():
            needed_by = [field for field, is_input in readers if is_input or not inputs_only]
            optional = all(field._processing.missing is not None for field in needed_by)
            formats = self._scanned.dataset_index(access).formats
            causes = {
                kind: dataset_format.fault
                for kind, dataset_format in enumerate(formats)
                if needed_by
                and dataset_format.fault
                and not (optional and dataset_format.has_fault(FaultKind.ABSENT, FaultKind.NO_FILE))
            }
            for shard, fault in self._faults(access, causes).items():
                faults.setdefault(shard, fault)
                self._uncertain = self._uncertain or (None if fault.cause.kind is FaultKind.ABSENT else fault)
        return faults

    def _misfits(self, sample_slices: dict[DatasetAccess, SampleSlice]) -> dict[int, Fault]:
        faults: dict[int, Fault] = {}
        for access, sample_slice in sample_slices.items():
            schema = DatasetSchema(self._scanned.indexes[access.file_rule], access.key, sample_slice)
            causes = schema.misfits()
            # Odd shapes that are not left out here are refused by a loader that can do nothing with them.
            if (
                self._tolerant
                and not self._ragged
                and any(f._processing.shape is None for f, _ in self._readers[access])
            ):
                odd, few = schema.odd_shapes()
                causes = (odd if few else {}) | causes
            faults = self._faults(access, causes) | faults
        return faults

    def _faults(self, access: DatasetAccess, causes: dict[int, Cause]) -> dict[int, Fault]:
        kinds = self._scanned.dataset_index(access).format_ids
        shards = np.flatnonzero(np.isin(kinds, list(causes))).tolist() if causes else []
        faults = {shard: self._scanned.fault(access, shard, causes[kinds.item(shard)]) for shard in shards}
        self._noticed.update(dict.fromkeys(faults.values()))
        return faults

    def _inferred(self) -> ResolvedLayout:
        if is_repacked(self._scanned.own):
            return "rows"
        for access, readers in self._readers.items():
            ranks = {
                len(dataset_format.shape)
                for dataset_format in self._scanned.dataset_index(access).formats
                if not dataset_format.fault
            }
            for field, _ in readers if access.axis == 0 and not access.part and not access.key.member else ():
                shape, plain = field._processing.shape, not (field._source_spec.stacked or field._source_spec.members)
                variable = any(
                    dataset_format.variable_length for dataset_format in self._scanned.dataset_index(access).formats
                )
                if plain and not variable and shape and shape[-1] != 1 and ranks == {len(shape)}:
                    return "files"  # Its shape has an axis for each of the dataset's, and so none for rows.
        return infer_layout(self._scanned, list(self._readers), len(self._file_set.files) > 1, self._catalog)

    def _locator(self, sample_slices: dict[DatasetAccess, SampleSlice], layout: ResolvedLayout) -> SampleLocator:
        offsets = [0, layout.length - 1] if isinstance(layout, Windows) else [0]
        offsets += [
            n for access in sample_slices if access.offsets is not None for n in np.atleast_1d(access.offsets).tolist()
        ]
        return SampleLocator(
            layout, extents_of(self._scanned, sample_slices, layout, None)[0], (min(offsets), max(offsets))
        )

    def _drop_empty(self, locator: SampleLocator) -> None:
        span, longest = locator.window_reach[1] - locator.window_reach[0] + 1, int(locator.extents.max(initial=0))
        if not len(locator) and longest:
            raise ConfigError(
                f"There are no samples: a window spans {span:,} rows, and the longest episode has {longest:,}. "
                "Shorten it, or pass pad=True."
            )
        if not len(locator):
            name = next(iter(self._readers)).key.name()
            raise ConfigError(f"There are no samples: {name!r} has no rows in any file.")
        if short := int(((locator.counts == 0) & locator.extents.any(axis=1)).sum()):
            logger.warning("%d episodes have fewer than the %d rows of a window, and give no samples.", short, span)
        self._scanned = self._scanned.take(np.flatnonzero(locator.counts))

    def _catalog(self, shard: int, index: ShardIndex | None = None) -> Catalog:
        index = self._scanned.own if index is None else index
        catalog = self._scanner.catalog(index.paths[shard], index.groups[shard])
        if isinstance(catalog, Fault):
            raise error_for(replace(catalog, dataset=index.groups[shard] or None))
        return catalog

    def _leave_out(self, faults: dict[int, Fault]) -> None:
        if faults and not self._tolerant:
            raise error_for(faults[min(faults)])
        own = self._scanned.own
        self._left_out |= {self._id_names.key(own.paths[s], own.groups[s]): faults[s] for s in sorted(faults)}
        kept: Integers = np.setdiff1d(np.arange(len(own)), list(faults))
        if not len(kept):
            raise self._nothing_readable(list(self._left_out.values()))
        self._scanned = self._scanned.take(kept)

    def _nothing_readable(self, faults: Sequence[Fault]) -> DataError | ConfigError:
        if not faults:
            return ConfigError(f"There are no samples: the group '/{self._file_set.parent}' is empty in every file.")
        count = len(self._file_set.files)
        return error_for(
            faults[0], preface=f"None of the {count:,} files can be read. " * (self._tolerant and count > 1)
        )


def _keys(index: ShardIndex) -> list[tuple[str, str]]:
    return list(zip(index.paths, index.groups, strict=True))


def _warn_of_twins(index: ShardIndex) -> None:
    first: dict[tuple[int, ...], str] = {}
    for file, version in zip(index.files.tolist(), map(tuple, index.versions[index.files].tolist()), strict=True):
        path = index.paths[file]
        twin = first.setdefault(version, path)
        if twin != path and storage_for(twin).identity(twin) == storage_for(path).identity(path):
            logger.warning("%s and %s are links to one file, so its samples come twice in an epoch.", twin, path)
            return
