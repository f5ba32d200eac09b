"""Getting the index of some files: from the cache where it can, and otherwise from the workers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from tensorgen.errors import Fault, error_for
from tensorgen.hdf5.cache import IndexCache
from tensorgen.hdf5.catalog import Catalog
from tensorgen.hdf5.files import open_for_writing_here
from tensorgen.hdf5.index import Index
from tensorgen.hdf5.scan import ListFile, ScanFiles, ScanJob, Scanned
from tensorgen.progress import ProgressBar
from tensorgen_workers.engine import Engine

_MOST_FILES_A_TASK = 64
_TASKS_A_WORKER = 8


class Findings(NamedTuple):
    #: The sound files, in their order.
    sound: Index
    faults: list[Fault]
    #: The datasets that at least one file has.
    seen: set[str]


def refuse_if_being_written(files: Sequence[str]) -> None:
    if writing := open_for_writing_here():
        for path in files:
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if (status.st_dev, status.st_ino) in writing:
                    cause = (
                        "this program has the file open for writing, so what is on disk may lag behind h5py. "
                        "Close it first, or open it with mode 'r'"
                    )
                    raise error_for(Fault(path, None, None, cause))


class Scanner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.load(ScanJob())

    def catalog(self, path: str) -> Catalog | Fault:
        outcome: Catalog | Fault = self._engine.wait(self._engine.submit(ListFile(path)))
        return outcome

    def scan(self, files: Sequence[str], folder: str, names: tuple[str, ...]) -> Findings:
        cache = IndexCache(folder, names)
        recalled = cache.recall(files)
        known = set(recalled.paths) if recalled else set()
        results = self._run([path for path in files if path not in known], names)
        indexes = [Index.join([result.sound for result in results])] if results else []
        if indexes:
            cache.remember(indexes[0])
        index = Index.join([*indexes, recalled] if recalled else indexes)
        place = {path: number for number, path in enumerate(index.paths)}
        return Findings(
            index.take([place[path] for path in files if path in place], names),
            [fault for result in results for fault in result.faults],
            set(names if known else ()).union(*(result.seen for result in results)),
        )

    def _run(self, files: list[str], names: tuple[str, ...]) -> list[Scanned]:
        engine = self._engine
        width = max(engine.size, 1)
        step = min(max(len(files) // (width * _TASKS_A_WORKER), 1), _MOST_FILES_A_TASK)
        groups = [files[low : low + step] for low in range(0, len(files), step)]
        tasks = [engine.submit(ScanFiles(group, names)) for group in groups[: 4 * width]]
        results: list[Scanned] = []
        with ProgressBar(f"Scanning {len(files):,} files", lambda: (len(results), len(groups))) as bar:
            while len(results) < len(groups):
                if tasks[len(results)].done:
                    results.append(tasks[len(results)].result)
                    # Handed out as others finish, so that a slow worker gets less.
                    tasks += [engine.submit(ScanFiles(group, names)) for group in groups[len(tasks) :][:1]]
                else:
                    engine.step()
                bar.tick()
        return results
