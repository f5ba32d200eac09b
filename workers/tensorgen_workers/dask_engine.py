"""The engine that hands tasks to a Dask cluster, which places them, and runs them again where a worker is lost."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import logging
import pickle
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

import distributed

from tensorgen_workers import dask_worker
from tensorgen_workers.arena import Arena
from tensorgen_workers.dask_worker import DaskPayload, DaskResult, JobPlugin, this_process
from tensorgen_workers.engine import Engine, EngineError, JobError, Task
from tensorgen_workers.job import Job, Reports, Slot, pickle_job, unreachable_files

logger = logging.getLogger("tensorgen.workers")

_STEP_SECONDS = 0.05
_EXAMINE_SECONDS = 0.25
_CLOSE_SECONDS = 2.0
# Of a longer gap between two checks only this much counts as time without progress.
_LONGEST_GAP = 1.0
_TRIES_TO_LOAD = 3
# A fetch straight from a worker that is slower than this gives way to one through the scheduler, which knows at once
# who has died.
_DIRECT_SECONDS = 2.0
_DIRECT_BYTES_A_SECOND = 5e6

#: Work that has been started in the Dask client's own thread.
ClientFuture = concurrent.futures.Future[Any]


class DaskCall:
    """The trainer's handle on one Dask task, as `DaskEngine.call` returns it.

    The result stays on the cluster until it is fetched, and is released with this object.
    """

    def __init__(self, future: Any, label: str, size: int) -> None:
        self.future = future
        #: What error messages call it.
        self.label = label
        #: The expected bytes of its result.
        self.result_bytes = size
        #: The transfer of its result, once that has been asked for.
        self.fetching: ClientFuture | None = None

    def __del__(self) -> None:
        if self.fetching is not None and not self.future.done():
            self.future.release()  # The fetch would keep it until it had run.


class DaskEngine(Engine):
    """The engine that runs tasks on a Dask cluster, through the user's client in the trainer's process.

    No memory is shared, so `submit` is for tasks that need no buffers, and `call` is for the others. `size` follows the
    number of the cluster's threads. `check` is called during every wait, and may raise to end it.
    """

    def __init__(self, client: Any, timeout: float, check: Callable[[], None]) -> None:
        super().__init__(Arena(shared=False))
        self._client = client
        self._timeout = timeout
        self._check = check
        self._job: Job | None = None
        self._plugin_name = ""
        self._warned_of_threads = False
        self._unfinished: weakref.WeakSet[DaskCall] = weakref.WeakSet()
        self._calls: dict[Task, DaskCall] = {}
        self._reports: Counter[Any] = Counter()
        self._quiet_seconds = 0.0
        self._examined_at = time.monotonic()
        # Whether results are fetched straight from the workers, and not through the scheduler.
        self._direct = client.direct_to_workers is not False
        self._direct_has_worked = False
        self._threads: int | None = None
        self._thread_counts = self._start_in_client(client.nthreads)
        self._wait(self._thread_counts, "counting its workers")
        self._count_threads()

    def load(self, job: Job, per_worker_tasks: Mapping[Slot, Any] | None = None) -> None:
        """Send a job to every worker, in place of the one before.

        Each worker fills the buffers in `per_worker_tasks` once, by their tasks, and every task can then read them.
        """
        pickled, arrays = pickle_job(job)
        plugin = JobPlugin(pickled, list(map(bytes, arrays)), pickle.dumps(dict(per_worker_tasks or {})))
        self._unload()
        self._job = job
        self._plugin_name = f"tensorgen-job-{uuid.uuid4().hex}"
        for tries_left in reversed(range(_TRIES_TO_LOAD)):
            loading = self._start_in_client(partial(self._client.register_plugin, plugin, name=self._plugin_name))
            try:
                self._wait(loading, "sending the job to its workers")
                return
            except EngineError as error:  # A worker may have left just then.
                if not tries_left or not isinstance(error.__cause__, OSError):
                    raise

    def call(self, payloads: list[Any], outputs: Sequence[Slot] = (), inputs: Mapping[Slot, DaskCall] = {}) -> DaskCall:
        """Run some of the job's tasks as one Dask task. Each of `inputs` is the one output of an earlier call."""
        pickled = pickle.dumps(DaskPayload(payloads, [*outputs], [*inputs]), pickle.HIGHEST_PROTOCOL)
        earlier = [call.future for call in inputs.values()]
        key = f"tensorgen-{type(payloads[0]).__name__.lower()}-{uuid.uuid4().hex}"
        self._require_running()
        future = self._client.submit(
            dask_worker.run, self._plugin_name, pickled, *earlier, key=key, fifo_timeout="0 ms"
        )
        call = DaskCall(future, str(payloads[0]), sum(slot.size for slot in outputs))
        self._unfinished.add(call)
        return call

    def fetch(self, call: DaskCall) -> ClientFuture:
        """Have a call's result brought here as soon as there is one. This does not wait."""
        call.fetching = call.fetching or self._start_in_client(
            partial(self._fetch_result, call.future, call.result_bytes)
        )
        return call.fetching

    def wait_for_result(self, call: DaskCall, meanwhile: Callable[[], None] = lambda: None) -> DaskResult:
        """Wait for a call's result, calling `meanwhile` between short waits."""
        outcome: DaskResult | None = self._wait(self.fetch(call), call.label, meanwhile)
        if outcome is None or self._job is None:
            raise EngineError("A Dask worker has lost the job. The cluster may have been restarted.")
        for result, files in zip(outcome.results, outcome.unreachable_files, strict=True):
            if not files:
                continue
            unreachable_only_there = set(files) - set(unreachable_files(self._job, result))
            if unreachable_only_there:
                raise EngineError(
                    f"The Dask worker {outcome.worker} cannot see the file {min(unreachable_only_there)} as this "
                    "machine does. Every worker needs to read the same files at the same paths, on a shared file "
                    "system."
                )
        seeds_globals = getattr(self._job, "seeds_globals", False)
        if seeds_globals and not self._warned_of_threads and outcome.worker.endswith(this_process()):
            self._warned_of_threads = True
            logger.warning(
                "These Dask workers are threads of this process, so your functions share the global random generators "
                "with the trainer, and neither's draws from those can be repeated. Use processes=True."
            )
        self._reports.update(outcome.reports)
        return outcome

    def step(self) -> None:
        self.poll()
        if self._calls:
            task, call = next(iter(self._calls.items()))
            result = None if task.cancelled else self.wait_for_result(call).results[0]
            del self._calls[task]
            self._finish(task, result)

    def poll(self) -> None:
        self._count_threads()
        while task := self._next_ready():
            self._calls[task] = self.call([task.payload])
            self.fetch(self._calls[task])

    def drain_reports(self) -> Reports:
        reports, self._reports = self._reports, Counter()
        return dict(reports)

    def close(self) -> None:
        self._calls.clear()
        self._ready.clear()
        self._thread_counts.cancel()
        unloading = self._unload()
        # Garbage collection may close a loader in the client's own thread, which must not wait for itself.
        if unloading is not None and not self._client.asynchronous:
            concurrent.futures.wait([unloading], _CLOSE_SECONDS)

    def _unload(self) -> ClientFuture | None:
        """Start removing the job from the workers. None if there is no job, or the client has closed."""
        name, self._plugin_name = self._plugin_name, ""
        if name:
            with contextlib.suppress(EngineError):
                return self._start_in_client(partial(self._client.unregister_worker_plugin, name))
        return None

    def _require_running(self) -> None:
        if self._client.status != "running":
            raise EngineError("The Dask client is closed, or has lost its scheduler.")

    def _start_in_client(self, start: Callable[[], Awaitable[Any]]) -> ClientFuture:
        """Call `start` in the Dask client's own thread.

        There the client's methods do not block, so that each wait for them can have a bound.
        """

        async def run() -> Any:
            return await start()

        self._require_running()
        return asyncio.run_coroutine_threadsafe(run(), self._client.loop.asyncio_loop)

    async def _fetch_result(self, future: Any, size: int) -> Any:
        """Fetch a result of about `size` bytes, and try through the scheduler if a direct fetch takes too long."""
        direct = self._direct
        gathering = self._gather(future, direct)
        seconds_left = _DIRECT_SECONDS + size / _DIRECT_BYTES_A_SECOND
        while True:
            done, _ = await asyncio.wait([gathering], timeout=_EXAMINE_SECONDS)
            if done:
                break
            if future.done():  # Only the transfer counts, and not the time that the task takes to run.
                seconds_left -= _EXAMINE_SECONDS
            if direct and seconds_left < 0:
                direct = False
                self._direct = self._direct_has_worked
                gathering = self._gather(future, direct)
        self._direct_has_worked |= direct
        return gathering.result()

    def _gather(self, future: Any, direct: bool) -> asyncio.Future[Any]:
        """Start one transfer of a result.

        It is never cancelled, since the client joins gathers into one and would cancel the others too.
        """
        gathering: asyncio.Future[Any] = asyncio.ensure_future(self._client.gather(future, direct=direct))
        # Reading the exception keeps asyncio from logging that of a transfer which nobody awaits any more.
        gathering.add_done_callback(lambda done: done.cancelled() or done.exception())
        return gathering

    def _wait(self, pending: ClientFuture, label: str, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """Wait for the result of `pending`. A stall, or any failure of Dask's, raises `EngineError`."""
        self._quiet_seconds = 0.0
        self._examined_at = time.monotonic()
        while not concurrent.futures.wait([pending], 0 if pending.done() else _STEP_SECONDS).done:
            self._check()
            self._require_running()
            if pending.cancelled():
                raise EngineError(f"Dask cancelled {label}. The cluster may have been restarted or closed.")
            if time.monotonic() - self._examined_at > min(_EXAMINE_SECONDS, self._timeout):
                self._check_progress(label)
            meanwhile()
        try:
            return pending.result()
        except JobError:
            raise
        except distributed.KilledWorker as error:
            raise EngineError(
                f"Dask gave up on {label}, since its workers kept dying. Their logs say why; they may be out of memory."
            ) from error
        except Exception as error:
            raise EngineError(f"Dask failed at {label}. {type(error).__name__}: {error}") from error

    def _check_progress(self, label: str) -> None:
        """Raise if the cluster has stalled. The end of any of this engine's tasks counts as progress."""
        now = time.monotonic()
        ended = [call for call in self._unfinished if call.future.done()]
        self._unfinished.difference_update(ended)
        self._quiet_seconds = 0.0 if ended else self._quiet_seconds + min(now - self._examined_at, _LONGEST_GAP)
        self._examined_at = now
        self._count_threads()
        if self._quiet_seconds > self._timeout:
            if self._threads is None:
                cause = "Its scheduler does not answer."
            elif self._threads:
                cause = "Its workers may be stalled, or busy with other work."
            else:
                cause = "It has no workers."
            raise EngineError(
                f"The Dask cluster has made no progress for {self._timeout:g} s, on {label}. {cause}", stalled=True
            )

    def _count_threads(self) -> None:
        """Update `size` if the last count of the cluster's threads has arrived, and start the next count."""

        async def count_later() -> Any:
            await asyncio.sleep(2 * _EXAMINE_SECONDS)
            return await self._client.nthreads()

        if self._thread_counts.done():
            with contextlib.suppress(OSError, RuntimeError, concurrent.futures.CancelledError):
                self._threads = sum(self._thread_counts.result().values())
            self.size = max(self._threads or 0, 1)
            self._thread_counts = self._start_in_client(count_later)
