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

from tensorgen_workers.engine import JobError
from tensorgen_workers.job import CELL_BYTES, Context, Job, Reports, Slot, unreachable_files

Bytes = NDArray[np.uint8]

# For jobs that seed the global generators, whichever loader they belong to.
_ONE_AT_A_TIME = threading.Lock()


def this_process() -> str:
    """The end of a worker's description, by which the trainer can tell that the worker is one of its own threads."""
    return f"(process {os.getpid()} on {socket.gethostname()})"


class DaskPayload(NamedTuple):
    """The input of one Dask task: some of a job's tasks, and the buffers that they use."""

    payloads: list[Any]
    #: The buffers that they fill, and those that earlier Dask tasks have filled.
    outputs: list[Slot]
    inputs: list[Slot]


class DaskResult(NamedTuple):
    """The output of one Dask task, which a worker sends to the trainer or to a later task."""

    #: The result of each of the job's tasks, and the contents of each output buffer.
    results: list[Any]
    buffers: list[Bytes]
    #: For each input buffer, the results of the tasks that filled it.
    input_results: list[list[Any]]
    #: The results of the tasks that each worker runs once, if this worker ran them just before. Otherwise empty.
    per_worker_results: list[Any]
    seconds: float
    reports: Reports
    #: The worker's address and process, for messages.
    worker: str
    #: For each task, the files that the worker does not see as it should.
    unreachable_files: list[list[str]]


class _ThreadJob:
    """A copy of the job with a context of its own, which one thread of a Dask worker uses at a time."""

    def __init__(self, pickled: bytes, arrays: list[bytes]) -> None:
        self.job: Job = pickle.loads(pickled, buffers=arrays)
        self.buffers: dict[Slot, Any] = {}
        self.context = Context(self.buffers.__getitem__, memoryview(bytearray(CELL_BYTES)).cast("q"), isolated=False)
        self.context.buffers_outlive_tasks = False

    def run(self, payloads: list[Any], buffers: dict[Slot, Bytes]) -> list[Any]:
        """Run tasks over these buffers, as often as it takes for the job to confirm their results."""
        self.buffers.update(buffers)
        try:
            while True:
                results = [self.job.run(payload, self.context) for payload in payloads]
                if self.job.confirm():
                    return results
        finally:
            self.buffers.clear()


class JobPlugin(WorkerPlugin):  # type: ignore[misc]
    """A job as a Dask worker plugin, which Dask sends once to each worker, also to those that join later.

    `DaskEngine.load` makes it in the trainer, and its other methods run in the workers. `per_worker_tasks` is the
    pickle of the buffers that each worker fills once for itself, each with its task.
    """

    def __init__(self, pickled: bytes, arrays: list[bytes], per_worker_tasks: bytes) -> None:
        self._pickled_job = pickled, arrays
        self._per_worker_tasks = per_worker_tasks

    def setup(self, worker: Any) -> None:
        self._worker = f"{worker.address} {this_process()}"
        self._idle_jobs: list[_ThreadJob] = []
        self._per_worker_buffers: dict[Slot, Bytes] | None = None
        self._fill_lock = threading.Lock()
        self._torn_down = False

    def teardown(self, worker: Any) -> None:
        self._torn_down = True
        self._close_idle()

    def run(self, pickled: bytes, earlier: tuple[DaskResult, ...]) -> DaskResult:
        """Run a pickled `DaskPayload`. `earlier` has the result that holds each of its input buffers."""
        try:
            payload: DaskPayload = pickle.loads(pickled)
            with self._borrow_job() as thread_job:
                per_worker_buffers, per_worker_results = self._fill_once(thread_job)
                outputs = {slot: np.zeros(slot.size, np.uint8) for slot in payload.outputs}
                inputs = {slot: result.buffers[0] for slot, result in zip(payload.inputs, earlier, strict=True)}
                began = time.perf_counter()
                results = thread_job.run(payload.payloads, per_worker_buffers | inputs | outputs)
                seconds = time.perf_counter() - began
                reports, thread_job.context.reports = thread_job.context.reports, {}
                unreachable = [unreachable_files(thread_job.job, result) for result in results]
        except JobError:
            raise
        except Exception:
            raise RuntimeError(f"The Dask worker {self._worker} failed:\n{traceback.format_exc()}") from None
        inherited = [result.results for result in earlier]
        return DaskResult(
            results, [*outputs.values()], inherited, per_worker_results, seconds, reports, self._worker, unreachable
        )

    def _fill_once(self, thread_job: _ThreadJob) -> tuple[dict[Slot, Bytes], list[Any]]:
        """This worker's own buffers, and the results of filling them if this call is the one that did so."""
        with self._fill_lock:
            if self._per_worker_buffers is not None:
                return self._per_worker_buffers, []
            tasks: dict[Slot, Any] = pickle.loads(self._per_worker_tasks)
            buffers = {slot: np.zeros(slot.size, np.uint8) for slot in tasks}
            results = thread_job.run([*tasks.values()], buffers)
            self._per_worker_buffers = buffers
            return buffers, results

    @contextlib.contextmanager
    def _borrow_job(self) -> Iterator[_ThreadJob]:
        """An idle copy of the job, or a new one, for this thread alone."""
        try:
            thread_job = self._idle_jobs.pop()
        except IndexError:
            thread_job = _ThreadJob(*self._pickled_job)
        try:
            with _ONE_AT_A_TIME if getattr(thread_job.job, "seeds_globals", False) else contextlib.nullcontext():
                yield thread_job
        finally:
            self._idle_jobs.append(thread_job)
            if self._torn_down:
                self._close_idle()

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle_jobs.pop().job.close()


def run(plugin_name: str, pickled_payload: bytes, *earlier: DaskResult | None) -> DaskResult | None:
    """The function that Dask calls for each task. It returns None if the job has been unloaded meanwhile."""
    plugin: JobPlugin | None = get_worker().plugins.get(plugin_name)
    inputs = tuple(result for result in earlier if result is not None)
    if plugin is None or len(inputs) < len(earlier):
        return None
    return plugin.run(pickled_payload, inputs)
