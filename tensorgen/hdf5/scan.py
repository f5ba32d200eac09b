"""The job that looks into files before any sample is read."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import h5py
import numpy as np

from tensorgen.errors import Fault
from tensorgen.hdf5.catalog import Catalog, list_datasets
from tensorgen.hdf5.describe import describe
from tensorgen.hdf5.files import READ_ERRORS, Stamp, Unreadable, admit, explain, is_unchanged, open_hdf5
from tensorgen.hdf5.index import Column, Companions, Index, Integers, Storage
from tensorgen.hdf5.links import NoSuchDataset, Trace, open_dataset
from tensorgen_workers.job import Context

T = TypeVar("T")


class ListFile(NamedTuple):
    """A task whose result is a `Catalog`, or a `Fault`."""

    path: str


class ScanFiles(NamedTuple):
    """A task whose result is `Scanned`."""

    paths: list[str]
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"the scan of {self.paths[0]}"


class Scanned(NamedTuple):
    #: The files that are sound.
    sound: Index
    #: One for each of the others.
    faults: list[Fault]
    #: The datasets that some file has, whether or not they can be read.
    seen: set[str]


class _File(NamedTuple):
    stamp: Stamp
    datasets: list[tuple[Storage, Integers]]
    companions: Companions


class ScanJob:
    def run(self, task: ListFile | ScanFiles, context: Context) -> Catalog | Fault | Scanned:
        if isinstance(task, ListFile):
            return _visit(task.path, 0, context, lambda file, _: list_datasets(file))
        seen: set[str] = set()

        def scan(file: h5py.File, stamp: Stamp) -> _File | Fault:
            return _scan_file(file, stamp, task.names, seen, context)

        outcomes = {path: _visit(path, number, context, scan) for number, path in enumerate(task.paths)}
        files = {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, _File)}
        index = Index(
            list(files),
            np.array([file.stamp for file in files.values()], np.int64).reshape(-1, len(Stamp._fields)),
            {name: Column.of([f.datasets[i] for f in files.values()]) for i, name in enumerate(task.names)},
            {path: file.companions for path, file in files.items() if file.companions},
        )
        return Scanned(index, [outcome for outcome in outcomes.values() if isinstance(outcome, Fault)], seen)

    def confirm(self) -> bool:
        return True

    def close(self) -> None:
        """A scan leaves nothing open."""


def _visit(path: str, item: int, context: Context, look: Callable[[h5py.File, Stamp], T]) -> T | Fault:
    if item in context.fatal:
        return Fault(path, None, None, f"each worker that opened the file {context.fatal[item].cause}")
    context.working_on(item)
    try:
        stamp = admit(path)
        with open_hdf5(path, isolated=context.isolated) as file:
            result = look(file, stamp)
        if not is_unchanged(path, stamp):
            raise Unreadable("the file changed while it was being scanned")
    except READ_ERRORS as error:
        return Fault(path, None, None, explain(error))
    return result


def _scan_file(
    file: h5py.File, stamp: Stamp, names: tuple[str, ...], seen: set[str], context: Context
) -> _File | Fault:
    trace = Trace(file.filename, isolated=context.isolated)
    datasets, faults = [], []
    for name in names:
        context.beat()
        try:
            datasets.append(describe(open_dataset(file, name), file, trace))
            seen.add(name)
        except READ_ERRORS as error:
            faults.append(Fault(file.filename, name, None, explain(error)))
            if not isinstance(error, NoSuchDataset):
                seen.add(name)
    return faults[0] if faults else _File(stamp, datasets, tuple(trace.companions.items()))
