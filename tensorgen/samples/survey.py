"""From files and a description of the fields to a set of samples, or to one clear error."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence

import numpy as np

from tensorgen.errors import ConfigError, DataError, Fault, error_for
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.index import Index
from tensorgen.hdf5.links import A_GROUP, NOT_THERE
from tensorgen.samples.agreement import misfits, unequal_lengths
from tensorgen.samples.inference import infer_fields, no_such_dataset
from tensorgen.samples.layout import axis_lengths, infer_layout
from tensorgen.samples.paths import common_folder, relative_paths, unique_names
from tensorgen.samples.request import Fields, Layout, Request, make_request
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.scanner import Scanner, refuse_if_being_written
from tensorgen_workers.engine import Engine

logger = logging.getLogger("tensorgen")

_LOGGED_FAULTS = 5
# When faulty files may be left out, so many are tried for one that shows which fields are meant.
_FILES_TO_INFER_FROM = 8


class Survey:
    """`tolerant` lets faulty files be left out. `alone` says that no other rank must come to the same set."""

    def __init__(self, engine: Engine, files: list[str], *, tolerant: bool, alone: bool) -> None:
        self._scanner = Scanner(engine)
        self._files = files
        self._tolerant = tolerant
        self._alone = alone
        self._faults: list[Fault] = []

    def run(
        self,
        inputs: Fields | None,
        outputs: Fields | None,
        weights: Fields | None,
        layout: Layout,
        ragged: bool,
    ) -> SampleSet:
        """`ragged` allows samples of different shapes."""
        if inputs is None:
            inputs, outputs = self._infer_fields()
        request = make_request(inputs, outputs, weights)
        folder = common_folder(self._files)
        index = self._scan(folder, request)
        if layout == "auto":
            layout = infer_layout(index, len(self._files) > 1, self._catalog)
        whole_file = layout == "files"
        if not whole_file:
            index = self._leave_out(index, unequal_lengths(index))
            index = index.take(np.flatnonzero(axis_lengths(index, 0)[0]).tolist())
            if not len(index):
                raise ConfigError(f"There are no samples: {request.names[0]!r} has no rows in any file.")
        index = self._leave_out(index, misfits(index, whole_file, ragged))
        self._report()
        refuse_if_being_written([path for others in index.companions.values() for path, _ in others])
        _warn_of_twins(index)
        # Names come from all the files, so that an id does not depend on which of them can be read.
        relative = dict(zip(self._files, relative_paths(self._files, folder), strict=True))
        names = dict(zip(self._files, unique_names(list(relative.values())), strict=True))
        return SampleSet.of(
            index,
            request,
            whole_file,
            [names[path] for path in index.paths],
            [relative[path] for path in index.paths],
            {relative[str(fault.file)]: fault for fault in self._faults},
        )

    def _infer_fields(self) -> tuple[str, str | None]:
        readings: list[tuple[str, str | None]] = []
        refusals: list[ConfigError] = []
        faults: list[Fault] = []
        for path in self._files:
            catalog = self._scanner.catalog(path)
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

    def _scan(self, folder: str, request: Request) -> Index:
        index, faults, seen = self._scanner.scan(self._files, folder, request.names)
        opened = next((fault.file for fault in faults if fault.dataset is not None), None)
        for name in request.names:
            if name not in seen and opened is not None:
                raise no_such_dataset(name, self._catalog(opened))
        for fault in faults:
            if self._tolerant and not self._alone and fault.cause not in (NOT_THERE, A_GROUP):
                preface = "With world_size > 1 no unreadable file is left out, since ranks could disagree: "
                raise error_for(fault, preface=preface)
        return self._leave_out(index, faults)

    def _catalog(self, path: str) -> Catalog:
        catalog = self._scanner.catalog(path)
        if isinstance(catalog, Fault):
            raise error_for(catalog)
        return catalog

    def _leave_out(self, index: Index, faults: Sequence[Fault]) -> Index:
        if faults and not self._tolerant:
            raise error_for(faults[0])
        self._faults += faults
        faulty = {fault.file for fault in faults}
        index = index.take([file for file, path in enumerate(index.paths) if path not in faulty])
        if not len(index):
            raise self._nothing_readable(self._faults)
        return index

    def _nothing_readable(self, faults: Sequence[Fault]) -> DataError:
        many = self._tolerant and len(self._files) > 1
        return error_for(faults[0], preface=f"None of the {len(self._files):,} files can be read. " * many)

    def _report(self) -> None:
        if self._faults:
            logger.warning(
                "Leaving out %s of %s files, which stats.errors lists:%s",
                f"{len(self._faults):,}",
                f"{len(self._files):,}",
                "".join(f"\n  {fault}" for fault in self._faults[:_LOGGED_FAULTS]),
            )


def _warn_of_twins(index: Index) -> None:
    first: dict[tuple[int, ...], str] = {}
    for path, stamp in zip(index.paths, map(tuple, index.stamps.tolist()), strict=True):
        twin = first.setdefault(stamp, path)
        if twin != path and os.path.samefile(twin, path):
            logger.warning("%s and %s are links to one file, so its samples come twice in an epoch.", twin, path)
            return
