"""From files and a description of the fields to the shards that hold sound samples, or to one clear error."""

from __future__ import annotations

import logging
import os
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
from tensorgen.errors import NO_FILE, ConfigError, DataError, Fault, error_for
from tensorgen.fields.field import Field
from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.finder import ABSENCES
from tensorgen.hdf5.index import ShardIndex
from tensorgen.hdf5.repacked import RepackedIds, is_repacked
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.samples.file_set import FileSet, IdNames
from tensorgen.samples.layouts import Layout, Windows
from tensorgen.samples.locator import ResolvedLayout, SampleLocator
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.util.arrays import Flags, Integers

logger = logging.getLogger("tensorgen")

# When faulty files may be left out, so many are tried for one that shows which fields are meant.
_FILES_TO_INFER_FROM = 8


class DiscoveryResult(NamedTuple):
    frame: SampleIndex
    holdings: ScannedDatasets
    views: dict[DatasetAccess, SampleSlice]
    #: The shards whose inputs are sound, but which lack an output.
    unlabelled: dict[int, Fault]


class Discovery:
    """`tolerant` lets faulty shards be left out. `ragged` says that something will make odd shapes alike."""

    def __init__(self, scanner: Scanner, scope: FileSet, *, tolerant: bool, ragged: bool) -> None:
        self._scanner = scanner
        self._scope = scope
        self._naming = IdNames(scope)
        self._tolerant = tolerant
        self._ragged = ragged
        self._left_out: dict[str, Fault] = {}
        self._uncertain: Fault | None = None
        self._noticed: dict[Fault, None] = {}
        #: For each use, the fields that read it, each with whether it is an input.
        self._readers: dict[DatasetAccess, list[tuple[Field, bool]]] = {}
        self._holdings: ScannedDatasets

    def run(self, request: RequestedFields, layout: Layout) -> DiscoveryResult:
        self._holdings, faults = scan_fields(self._scanner, self._scope, request.fields)
        self._note_files(faults)
        names = dict(zip(_keys(self._holdings.own), self._naming.shard_names(self._holdings.own), strict=True))
        self._note_readers(request)
        self._require_seen()
        if faults and not self._tolerant:
            raise error_for(faults[0])
        self._lacking(inputs_only=False)  # To notice them all, before any shard leaves.
        self._leave_out(self._lacking(inputs_only=self._tolerant))
        maps = any(isinstance(field._place.read, TensorMapReader) for field in request.fields)
        chosen = layout if layout != "auto" else "files" if maps else self._inferred()
        views = sample_slices_of(self._holdings, list(self._readers), chosen, None)
        self._leave_out(extents_of(self._holdings, views, chosen, None)[1])
        self._drop_empty(self._numbering(views, chosen))
        self._leave_out(self._misfits(views))
        numbering, own = self._numbering(views, chosen), self._holdings.own
        _warn_of_twins(own)
        unlabelled = self._lacking(inputs_only=False)
        everything = RangeSet.between([0], [len(numbering)])
        shard_names = [names[key] for key in _keys(own)]
        frame = SampleIndex(self._naming, own, numbering, shard_names, self._left_out, self._uncertain, everything)
        kept_ids = RepackedIds.of(own, numbering.counts) if chosen == "rows" else None
        frame = replace(frame, kept_ids=kept_ids, noticed=tuple(self._noticed))
        return DiscoveryResult(frame, self._holdings, views, unlabelled)

    def extend(self, frame: SampleIndex, request: RequestedFields, used: Flags) -> DiscoveryResult:
        """Find other fields for samples that are already numbered. Faulty `used` shards count as unlabelled."""
        self._holdings = scan_fields(self._scanner, self._scope, request.fields, frame.shards)[0]
        self._note_readers(request)
        self._require_seen()
        faults = {shard: fault for shard, fault in self._lacking(inputs_only=False).items() if used[shard]}
        self._holdings = self._holdings.only(used)
        layout, known = frame.numbering.layout, frame.numbering.extents
        views = sample_slices_of(self._holdings, list(self._readers), layout, known)
        faults = extents_of(self._holdings, views, layout, known)[1] | self._misfits(views) | faults
        if faults and not self._tolerant:
            raise error_for(faults[min(faults)])
        self._holdings = self._holdings.only(used & ~np.isin(np.arange(len(used)), list(faults)))
        return DiscoveryResult(frame, self._holdings, views, faults)

    def infer_fields(self) -> tuple[str, str | None]:
        readings: list[tuple[str, str | None]] = []
        refusals: list[ConfigError] = []
        faults: list[Fault] = []
        shards = [(path, "") for path in self._scope.files]
        if self._scope.has_groups:
            index, faults = self._scanner.scan(self._scope, ())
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
            self._left_out[self._naming.key(str(fault.file), "")] = fault
            self._uncertain = self._uncertain or (None if fault.cause in ABSENCES else fault)
        if not len(self._holdings):
            raise self._nothing_readable(faults)

    def _note_readers(self, request: RequestedFields) -> None:
        for leaf, field in enumerate(request.fields):
            for use, _ in self._holdings.pieces(field):
                self._readers.setdefault(use, []).append((field, leaf < request.inputs))

    def _require_seen(self) -> None:
        """A dataset that no shard has is likely misspelt."""
        for use, readers in self._readers.items():
            if all(storage.fault in ABSENCES for storage in self._holdings.column(use).storages):
                refusal = no_such_dataset(use.want, self._catalog(0, self._holdings.indexes[use.partner]))
                steps = [field._steps for field, _ in readers]
                if any(each.missing is None or (each.shape is None and each.classes is None) for each in steps):
                    raise refusal
                logger.warning("%r is missing from every sample. %s", use.want.name(), str(refusal).splitlines()[0])

    def _lacking(self, *, inputs_only: bool) -> dict[int, Fault]:
        """The shards in which a dataset cannot be read, unless it is just absent and may be."""
        faults: dict[int, Fault] = {}
        for use, readers in self._readers.items():
            needed_by = [field for field, is_input in readers if is_input or not inputs_only]
            optional = all(field._steps.missing is not None for field in needed_by)
            storages = self._holdings.column(use).storages
            causes = {
                kind: storage.fault
                for kind, storage in enumerate(storages)
                if needed_by and storage.fault and not (optional and storage.fault in (*ABSENCES, NO_FILE))
            }
            for shard, fault in self._faults(use, causes).items():
                faults.setdefault(shard, fault)
                self._uncertain = self._uncertain or (None if fault.cause in ABSENCES else fault)
        return faults

    def _misfits(self, views: dict[DatasetAccess, SampleSlice]) -> dict[int, Fault]:
        faults: dict[int, Fault] = {}
        for use, view in views.items():
            agreement = DatasetSchema(self._holdings.indexes[use.partner], use.want, view)
            causes = agreement.misfits()
            # Odd shapes that are not left out here are refused by a loader that can do nothing with them.
            if self._tolerant and not self._ragged and any(f._steps.shape is None for f, _ in self._readers[use]):
                odd, few = agreement.odd_shapes()
                causes = (odd if few else {}) | causes
            faults = self._faults(use, causes) | faults
        return faults

    def _faults(self, use: DatasetAccess, causes: dict[int, str]) -> dict[int, Fault]:
        kinds = self._holdings.column(use).kind
        shards = np.flatnonzero(np.isin(kinds, list(causes))).tolist() if causes else []
        faults = {shard: self._holdings.fault(use, shard, causes[kinds.item(shard)]) for shard in shards}
        self._noticed.update(dict.fromkeys(faults.values()))
        return faults

    def _inferred(self) -> ResolvedLayout:
        if is_repacked(self._holdings.own):
            return "rows"
        for use, readers in self._readers.items():
            ranks = {len(storage.shape) for storage in self._holdings.column(use).storages if not storage.fault}
            for field, _ in readers if use.axis == 0 and not use.part and not use.want.member else ():
                shape, plain = field._steps.shape, not (field._place.stacked or field._place.members)
                variable = any(storage.variable for storage in self._holdings.column(use).storages)
                if plain and not variable and shape and shape[-1] != 1 and ranks == {len(shape)}:
                    return "files"  # Its shape has an axis for each of the dataset's, and so none for rows.
        return infer_layout(self._holdings, list(self._readers), len(self._scope.files) > 1, self._catalog)

    def _numbering(self, views: dict[DatasetAccess, SampleSlice], layout: ResolvedLayout) -> SampleLocator:
        offsets = [0, layout.length - 1] if isinstance(layout, Windows) else [0]
        offsets += [n for use in views if use.offsets is not None for n in np.atleast_1d(use.offsets).tolist()]
        return SampleLocator(layout, extents_of(self._holdings, views, layout, None)[0], (min(offsets), max(offsets)))

    def _drop_empty(self, numbering: SampleLocator) -> None:
        span, longest = numbering.reach[1] - numbering.reach[0] + 1, int(numbering.extents.max(initial=0))
        if not len(numbering) and longest:
            raise ConfigError(
                f"There are no samples: a window spans {span:,} rows, and the longest episode has {longest:,}. "
                "Shorten it, or pass pad=True."
            )
        if not len(numbering):
            name = next(iter(self._readers)).want.name()
            raise ConfigError(f"There are no samples: {name!r} has no rows in any file.")
        if short := int(((numbering.counts == 0) & numbering.extents.any(axis=1)).sum()):
            logger.warning("%d episodes have fewer than the %d rows of a window, and give no samples.", short, span)
        self._holdings = self._holdings.take(np.flatnonzero(numbering.counts))

    def _catalog(self, shard: int, index: ShardIndex | None = None) -> Catalog:
        index = self._holdings.own if index is None else index
        catalog = self._scanner.catalog(index.paths[shard], index.groups[shard])
        if isinstance(catalog, Fault):
            raise error_for(replace(catalog, dataset=index.groups[shard] or None))
        return catalog

    def _leave_out(self, faults: dict[int, Fault]) -> None:
        if faults and not self._tolerant:
            raise error_for(faults[min(faults)])
        own = self._holdings.own
        self._left_out |= {self._naming.key(own.paths[s], own.groups[s]): faults[s] for s in sorted(faults)}
        kept: Integers = np.setdiff1d(np.arange(len(own)), list(faults))
        if not len(kept):
            raise self._nothing_readable(list(self._left_out.values()))
        self._holdings = self._holdings.take(kept)

    def _nothing_readable(self, faults: Sequence[Fault]) -> DataError | ConfigError:
        if not faults:
            return ConfigError(f"There are no samples: the group '/{self._scope.parent}' is empty in every file.")
        count = len(self._scope.files)
        return error_for(
            faults[0], preface=f"None of the {count:,} files can be read. " * (self._tolerant and count > 1)
        )


def _keys(index: ShardIndex) -> list[tuple[str, str]]:
    return list(zip(index.paths, index.groups, strict=True))


def _warn_of_twins(index: ShardIndex) -> None:
    first: dict[tuple[int, ...], str] = {}
    for file, stamp in zip(index.files.tolist(), map(tuple, index.stamps[index.files].tolist()), strict=True):
        path = index.paths[file]
        twin = first.setdefault(stamp, path)
        if twin != path and os.path.samefile(twin, path):
            logger.warning("%s and %s are links to one file, so its samples come twice in an epoch.", twin, path)
            return
