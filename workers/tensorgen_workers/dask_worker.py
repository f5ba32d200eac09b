"""Running a job inside a Dask worker, which is somebody else's process and may have many threads."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from distributed import WorkerPlugin, get_worker
from numpy.typing import NDArray

from tensorgen_workers.job import CELL_BYTES, Context, Job, Reports, Slot, unreachable_files

Bytes = NDArray[np.uint8]

# For jobs that seed the global generators, whichever loader they belong to.
_ONE_AT_A_TIME = threading.Lock()


def this_process() -> str:
    return f"(process {os.getpid()} on {socket.gethostname()})"


class DaskPayload(NamedTuple):
    """One Dask task: some of a job's, the buffers that they fill, and those that earlier work has filled."""

    payloads: list[Any]
    outputs: list[Slot]
    inputs: list[Slot]


class DaskResult(NamedTuple):
    results: list[Any]
    buffers: list[Bytes]
    #: The results of the tasks that filled its inputs, and of the standing tasks if those ran just before it.
    inherited: list[list[Any]]
    per_worker_tasks: list[Any]
    seconds: float
    reports: Reports
    #: The worker, and for each task the files that it did not find there as they should be.
    worker: str
    unreachable_files: list[list[str]]


class _ThreadJob:
    """A job for one thread."""

    def __init__(self, pickled: bytes, arrays: list[bytes]) -> None:
        self.job: Job = pickle.loads(pickled, buffers=arrays)
        self.buffers: dict[Slot, Any] = {}
        self.context = Context(self.buffers.__getitem__, memoryview(bytearray(CELL_BYTES)).cast("q"), isolated=False)
        self.context.lasting = False

    def run(self, payloads: list[Any], buffers: dict[Slot, Bytes]) -> list[Any]:
        self.buffers.update(buffers)
        try:
            while True:
                results = [self.job.run(payload, self.context) for payload in payloads]
                if self.job.confirm():
                    return results
        finally:
            self.buffers.clear()


class JobPlugin(WorkerPlugin):  # type: ignore[misc]
    """Dask sends a plugin once to each worker, also to those that join later.

    `per_worker_tasks` is the pickle of the buffers that each worker fills once for itself, each with its task.
    """

    def __init__(self, pickled: bytes, arrays: list[bytes], per_worker_tasks: bytes) -> None:
        self._job = pickled, arrays
        self._per_worker_tasks = per_worker_tasks

    def setup(self, worker: Any) -> None:
        self._worker = f"{worker.address} {this_process()}"
        self._idle: list[_ThreadJob] = []
        self._filled: dict[Slot, Bytes] | None = None
        self._filling = threading.Lock()
        self._ended = False

    def teardown(self, worker: Any) -> None:
        self._ended = True
        self._close_idle()

    def run(self, pickled: bytes, earlier: tuple[DaskResult, ...]) -> DaskResult:
        try:
            work: DaskPayload = pickle.loads(pickled)
            with self._runner() as runner:
                filled, per_worker_tasks = self._fill(runner)
                outputs = {slot: np.zeros(slot.size, np.uint8) for slot in work.outputs}
                inputs = {slot: outcome.buffers[0] for slot, outcome in zip(work.inputs, earlier, strict=True)}
                began = time.perf_counter()
                results = runner.run(work.payloads, filled | inputs | outputs)
                seconds = time.perf_counter() - began
                reports, runner.context.reports = runner.context.reports, {}
                unseen = [unreachable_files(runner.job, result) for result in results]
        except Exception:
            raise RuntimeError(f"The Dask worker {self._worker} failed:\n{traceback.format_exc()}") from None
        inherited = [outcome.results for outcome in earlier]
        return DaskResult(
            results, [*outputs.values()], inherited, per_worker_tasks, seconds, reports, self._worker, unseen
        )

    def _fill(self, runner: _ThreadJob) -> tuple[dict[Slot, Bytes], list[Any]]:
        with self._filling:
            if self._filled is not None:
                return self._filled, []
            tasks: dict[Slot, Any] = pickle.loads(self._per_worker_tasks)
            buffers = {slot: np.zeros(slot.size, np.uint8) for slot in tasks}
            results = runner.run([*tasks.values()], buffers)
            self._filled = buffers
            return buffers, results

    @contextlib.contextmanager
    def _runner(self) -> Iterator[_ThreadJob]:
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = _ThreadJob(*self._job)
        try:
            with _ONE_AT_A_TIME if getattr(runner.job, "seeds_globals", False) else contextlib.nullcontext():
                yield runner
        finally:
            self._idle.append(runner)
            if self._ended:
                self._close_idle()

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().job.close()


def run(name: str, work: bytes, *earlier: DaskResult | None) -> DaskResult | None:
    """None if the job has been taken away meanwhile."""
    plugin: JobPlugin | None = get_worker().plugins.get(name)
    outcomes = tuple(outcome for outcome in earlier if outcome is not None)
    return None if plugin is None or len(outcomes) < len(earlier) else plugin.run(work, outcomes)
