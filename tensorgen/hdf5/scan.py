"""The job that looks into files before any sample is read."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import h5py
import numpy as np

from tensorgen.faults import READ_ERRORS, Cause, Fault, FaultKind, ReadError, cause_of
from tensorgen.hdf5.catalog import Catalog, list_datasets
from tensorgen.hdf5.finder import NO_GROUP, DatasetFinder, children, is_dataset
from tensorgen.hdf5.index import DatasetIndex, DatasetKey, LinkedFiles, ScannedDataset, ShardIndex
from tensorgen.hdf5.meaning import Recogniser
from tensorgen.hdf5.metadata_prefetch import with_prefetch
from tensorgen.hdf5.opening import open_hdf5
from tensorgen.storage.base import FileVersion
from tensorgen.storage.file_watch import FileWatch, with_checksum
from tensorgen.storage.registry import storage_for
from tensorgen.storage.remote.remote_file import forget_pages
from tensorgen.storage.remote.scope import task_scope
from tensorgen_workers.job import Context

T = TypeVar("T")


class CatalogTask(NamedTuple):
    """A task whose result is a `Catalog` of what lies below a group, or a `Fault`."""

    path: str
    group: str = ""

    def __str__(self) -> str:
        return f"the listing of {self.path}"


class ScanTask(NamedTuple):
    """A task that indexes some datasets in some files. Its result is a `ScanResult`."""

    paths: list[str]
    dataset_keys: tuple[DatasetKey, ...]
    #: The shards of each file are the children of this group, or else those listed for it, or else the file.
    parent: str | None = None
    listed_groups: list[list[str]] | None = None
    #: Which of several tasks this is, where they share the shards of the same files.
    stripe: int = 0
    stripes: int = 1
    #: How many files the whole scan has, which sets how much of each is checksummed.
    file_count: int | None = None

    def __str__(self) -> str:
        return f"the scan of {self.paths[0]}"


class ScanResult(NamedTuple):
    """The result of a `ScanTask`."""

    #: The shards of the files that open.
    shards: ShardIndex
    #: One for each of the other files.
    faults: list[Fault]


class _ScannedFile(NamedTuple):
    """What a scan found in one file: for each shard's group, a result for each dataset key."""

    version: FileVersion
    shards: dict[str, list[ScannedDataset]]
    linked_files: LinkedFiles


class ScanJob:
    """The job that workers run at start-up. It opens files through h5py, and gives their catalog or their index."""

    def __init__(self, recognise: Recogniser) -> None:
        self._recognise = recognise

    def run(self, task: CatalogTask | ScanTask, context: Context) -> Catalog | Fault | ScanResult:
        with task_scope(context):
            return self._run(task, context)

    def _run(self, task: CatalogTask | ScanTask, context: Context) -> Catalog | Fault | ScanResult:
        if isinstance(task, CatalogTask):
            return visit(
                task.path, 0, context, lambda file, _: list_datasets(file, task.path, task.group, self._recognise)
            )

        def scan(number: int, path: str) -> _ScannedFile | Fault:
            def look(file: h5py.File, version: FileVersion) -> _ScannedFile | Fault:
                return _scan_file(file, version, task, number, self._recognise, context)

            return visit(path, number, context, look, task.file_count)

        outcomes = {task.paths[number]: scan(number, task.paths[number]) for number in with_prefetch(task.paths)}
        files = {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, _ScannedFile)}
        shards = [found for file in files.values() for found in file.shards.values()]
        versions = [file.version for file in files.values() for _ in file.shards]
        index = ShardIndex(
            [path for path, file in files.items() for _ in file.shards],
            [group for file in files.values() for group in file.shards],
            np.array(versions, np.int64).reshape(-1, len(FileVersion._fields)),
            {
                dataset_key: DatasetIndex.of([found[i] for found in shards])
                for i, dataset_key in enumerate(task.dataset_keys)
            },
            {path: file.linked_files for path, file in files.items() if file.linked_files},
        )
        return ScanResult(index, [outcome for outcome in outcomes.values() if isinstance(outcome, Fault)])

    def unreachable_files(self, result: Catalog | Fault | ScanResult) -> list[str]:
        """The files that failed because this process cannot reach them, though another machine might."""
        faults = []
        if isinstance(result, ScanResult):
            faults = result.faults
        elif isinstance(result, Fault):
            faults = [result]
        paths = [fault.file for fault in faults if fault.file is not None]
        return [path for path in paths if not storage_for(path).is_readable(path)]

    def confirm(self) -> bool:
        return True

    def close(self) -> None:
        forget_pages()


def visit(
    path: str, item: int, context: Context, look: Callable[[h5py.File, FileVersion], T], file_count: int | None = None
) -> T | Fault:
    """The result of calling `look` on the open file, or the fault that prevents it. The engine knows it as `item`."""
    if item in context.fatal_items:
        problem = f"each worker that opened the file {context.fatal_items[item].cause}"
        return Fault(path, None, None, Cause(FaultKind.UNREADABLE, problem))
    context.working_on(item)
    try:
        version = with_checksum(path, storage_for(path).check_readable(path), file_count)
        with open_hdf5(path, isolated=context.isolated, for_scan=True) as file:
            result = look(file, version)
        if not FileWatch().is_unchanged(path, version):
            raise ReadError(Cause(FaultKind.CHANGED, "the file changed while it was being scanned"))
    except READ_ERRORS as error:
        return Fault(path, None, None, cause_of(error))
    return result


def _scan_file(
    file: h5py.File, version: FileVersion, task: ScanTask, number: int, recognise: Recogniser, context: Context
) -> _ScannedFile | Fault:
    groups = [""] if task.listed_groups is None else task.listed_groups[number]
    if task.parent is not None:
        names = children(file, task.parent)
        if names is None:
            return Fault(task.paths[number], task.parent, None, NO_GROUP)
        groups = [posixpath.join(task.parent, name) for name in names]
    low, high = (len(groups) * edge // task.stripes for edge in (task.stripe, task.stripe + 1))
    finder = DatasetFinder(task.paths[number], file, recognise, isolated=context.isolated)
    # Where the fields lie below the children, a dataset among those is no sample.
    keys = task.dataset_keys
    paths = [key.path for key in keys if not key.path.startswith("..")]
    fields_lie_below = task.parent is not None and bool(paths) and "." not in paths
    shards = {}
    for group in groups[low:high]:
        found = []
        for dataset_key in task.dataset_keys:
            context.beat()
            found.append(finder.find(group, dataset_key))
        below = (each for each, key in zip(found, keys, strict=True) if key.path in paths)
        if not (fields_lie_below and all(each.format.fault for each in below) and is_dataset(file, group)):
            shards[group] = found
    return _ScannedFile(version, shards, tuple(finder.links.linked_files.items()))
