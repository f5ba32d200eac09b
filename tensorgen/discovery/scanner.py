"""Getting the index of some files: from the cache where it can, and otherwise from the workers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.conventions.registry import recognise
from tensorgen.faults import Cause, Fault, FaultKind, error_for
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.catalog_cache import CatalogCache
from tensorgen.hdf5.index import DatasetKey, ShardIndex
from tensorgen.hdf5.index_cache import IndexCache
from tensorgen.hdf5.opening import open_for_writing_here
from tensorgen.hdf5.scan import CatalogTask, ScanJob, ScanResult, ScanTask
from tensorgen.samples.file_set import FileSet
from tensorgen.storage.file_watch import are_alike
from tensorgen.storage.paths import common_folder, storage_of
from tensorgen.storage.registry import storage_for
from tensorgen.util.progress import ProgressBar
from tensorgen_workers.engine import Engine

_MOST_FILES_A_TASK = 64
_TASKS_A_WORKER = 8
_TASKS_IN_FLIGHT_A_WORKER = 4
# Several tasks may share a file's groups, each taking one stripe. Each lists them all first, so there are few stripes.
_STRIPES_A_WORKER = 2
# How long to wait for another process's scan of the same files, which may have been suspended.
_LONGEST_WAIT_SECONDS = 600


def refuse_if_being_written(files: Sequence[str]) -> None:
    """Raise if this process has any of these files open for writing through h5py."""
    if writing := open_for_writing_here():
        for path in files:
            with contextlib.suppress(OSError):
                if storage_for(path).identity(path) in writing:
                    cause = (
                        "this program has the file open for writing, so what is on disk may lag behind h5py. "
                        "Close it first, or open it with mode 'r'"
                    )
                    raise error_for(Fault(path, None, None, Cause(FaultKind.UNREADABLE, cause)))


class Scanner:
    """The trainer's way to learn what HDF5 files hold: it asks the index cache, and has workers scan the rest.

    `with_engine` calls a function with an engine. That need not start until then, so a scan that the cache answers
    starts no workers.
    """

    def __init__(self, with_engine: Callable[[Callable[[Engine], Any]], Any]) -> None:
        self._with_engine = with_engine

    def catalog(self, path: str, group: str = "") -> Catalog | Fault:
        """List the datasets of one file or group, or give the fault that prevents it."""

        def run(engine: Engine) -> Any:
            engine.load(ScanJob(recognise))
            return engine.wait(engine.submit(CatalogTask(path, group)))

        storage, cache = storage_for(path), None
        if storage.is_remote and storage.exists(path):
            cache = CatalogCache(path, group, storage.version(path))
        if cache is not None and (recalled := cache.recall()) is not None:
            return recalled
        outcome: Catalog | Fault = self._with_engine(run)
        if cache is not None and isinstance(outcome, Catalog):
            cache.remember(outcome)
        return outcome

    def scan(self, file_set: FileSet, dataset_keys: tuple[DatasetKey, ...]) -> ScanResult:
        """Index these datasets. The result has the shards of the files that open, in the order of the files."""
        refuse_if_being_written(file_set.files)
        listed = None if file_set.listed_groups is None else sorted(file_set.listed_groups.items())
        cache = IndexCache(common_folder(file_set.files), dataset_keys, [file_set.parent, listed])
        storage = storage_of(file_set.files)
        storage.look_up(file_set.files)
        # Of the ranks on a node, one scans a remote store, and the others then find its index in the cache.
        with cache.file.alone(_LONGEST_WAIT_SECONDS) if storage.is_remote else contextlib.nullcontext():
            return self._recall_or_scan(cache, file_set, dataset_keys)

    def _recall_or_scan(self, cache: IndexCache, file_set: FileSet, dataset_keys: tuple[DatasetKey, ...]) -> ScanResult:
        recalled = cache.recall(file_set.files)
        cached_paths = set(recalled.paths) if recalled else set()
        indexes = [recalled] if recalled else []
        faults: list[Fault] = []
        files = [path for path in file_set.files if path not in cached_paths]
        if files:
            scanned, faults = _joined(
                self._with_engine(lambda engine: _scan_in_workers(engine, file_set, files, dataset_keys))
            )
            cache.remember(scanned)
            indexes.append(scanned)
        index = ShardIndex.join(indexes)
        file_order = {path: number for number, path in enumerate(file_set.files)}
        refuse_if_being_written([path for linked in index.linked_files.values() for path, _ in linked])
        numbers = [file_order[path] for path in index.paths]
        # The cache has only the text of a URL, and not what it takes to fetch it.
        index = replace(index, paths=[file_set.files[number] for number in numbers])
        return ScanResult(index.take(np.argsort(numbers, kind="stable")), faults)


def _scan_in_workers(
    engine: Engine, file_set: FileSet, files: list[str], dataset_keys: tuple[DatasetKey, ...]
) -> list[ScanResult]:
    """Divide the files into scan tasks, run those with a progress bar, and give their results in order."""
    engine.load(ScanJob(recognise))
    workers = max(engine.size, 1)
    # A task fetches the metadata of its remote files side by side, so those make as few tasks as will do.
    tasks_a_worker = 1 if storage_for(files[0]).is_remote else _TASKS_A_WORKER
    files_a_task = min(max(len(files) // (workers * tasks_a_worker), 1), _MOST_FILES_A_TASK)
    stripes = max(engine.size * _STRIPES_A_WORKER // len(files), 1) if file_set.has_groups else 1
    payloads = []
    for low in range(0, len(files), files_a_task):
        paths = files[low : low + files_a_task]
        listed = None if file_set.listed_groups is None else [file_set.listed_groups[path] for path in paths]
        payloads += [
            ScanTask(paths, dataset_keys, file_set.parent, listed, stripe, stripes, len(file_set.files))
            for stripe in range(stripes)
        ]
    tasks = [engine.submit(payload) for payload in payloads[: _TASKS_IN_FLIGHT_A_WORKER * workers]]
    results: list[ScanResult] = []
    with ProgressBar(f"Scanning {len(files):,} files", lambda: (len(results), len(payloads))) as bar:
        while len(results) < len(payloads):
            if tasks[len(results)].done:
                results.append(tasks[len(results)].result)
                # Handed out as others finish, so that a slow worker gets less.
                if len(tasks) < len(payloads):
                    tasks.append(engine.submit(payloads[len(tasks)]))
            else:
                engine.step()
            bar.tick()
    return results


def _joined(results: list[ScanResult]) -> ScanResult:
    """Join the tasks' results. A file that several shared is sound only if each found it so, at one version."""
    index = ShardIndex.join([result.shards for result in results])
    faults = {fault.file: fault for result in results for fault in result.faults}
    for shard in np.flatnonzero((index.versions != index.versions[index.file_of_shard]).any(axis=1)).tolist():
        path = index.paths[shard]
        if are_alike(index.version_of(shard), index.version_of(index.file_of_shard.item(shard))):
            continue
        faults.setdefault(
            path, Fault(path, None, None, Cause(FaultKind.CHANGED, "the file changed while it was being scanned"))
        )
    sound = [shard for shard, path in enumerate(index.paths) if path not in faults]
    return ScanResult(index.take(sound), list(faults.values()))
