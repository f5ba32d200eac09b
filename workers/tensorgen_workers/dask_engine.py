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
from tensorgen_workers.engine import Engine, EngineError, Task
from tensorgen_workers.job import Job, Reports, Slot, pickle_job, unreachable_files

logger = logging.getLogger("tensorgen.workers")

_STEP_SECONDS = 0.05
_LOOK_SECONDS = 0.25
_CLOSE_SECONDS = 2.0
_LONGEST_GAP = 1.0
_TRIES_TO_LOAD = 3
# A fetch straight from a worker gives way to one through the scheduler, which knows at once who has died.
_DIRECT_SECONDS, _DIRECT_BYTES_A_SECOND = 2.0, 5e6

Pending = concurrent.futures.Future[Any]


class DaskCall:
    """One Dask task. Its outcome stays on the cluster until it is fetched, and goes when this does."""

    def __init__(self, future: Any, label: str, size: int) -> None:
        self.future = future
        self.label = label
        self.size = size
        self.fetching: Pending | None = None

    def __del__(self) -> None:
        if self.fetching is not None and not self.future.done():
            self.future.release()  # The fetch would keep it until it had run.


class DaskEngine(Engine):
    """`size` follows the cluster's threads. `check` is called during every wait, and may raise to end it.

    No memory is shared, so `submit` is for tasks that need no buffers, and `call` is for the others.
    """

    def __init__(self, client: Any, timeout: float, check: Callable[[], None]) -> None:
        super().__init__(Arena(shared=False))
        self._client = client
        self._timeout = timeout
        self._check = check
        self._job: Job | None = None
        self._name = ""
        self._warned = False
        self._unfinished: weakref.WeakSet[DaskCall] = weakref.WeakSet()
        self._sent: dict[Task, DaskCall] = {}
        self._reports: Counter[Any] = Counter()
        self._quiet_seconds, self._looked = 0.0, time.monotonic()
        self._direct, self._direct_has_worked = client.direct_to_workers is not False, False
        self._threads: int | None = None
        self._counting = self._begin(client.nthreads)
        self._wait(self._counting, "counting its workers")
        self._count_threads()

    def load(self, job: Job, per_worker_tasks: Mapping[Slot, Any] | None = None) -> None:
        """Each worker fills the `per_worker_tasks` buffers once, by their tasks, and every task can then read them."""
        pickled, arrays = pickle_job(job)
        plugin = JobPlugin(pickled, list(map(bytes, arrays)), pickle.dumps(dict(per_worker_tasks or {})))
        self._unload()
        self._job, self._name = job, f"tensorgen-job-{uuid.uuid4().hex}"
        for tries_left in reversed(range(_TRIES_TO_LOAD)):
            loading = self._begin(partial(self._client.register_plugin, plugin, name=self._name))
            try:
                self._wait(loading, "sending the job to its workers")
                return
            except EngineError as error:  # A worker may have left just then.
                if not tries_left or not isinstance(error.__cause__, OSError):
                    raise

    def call(self, payloads: list[Any], outputs: Sequence[Slot] = (), inputs: Mapping[Slot, DaskCall] = {}) -> DaskCall:
        """Run some tasks together. Each of `inputs` is the one output of an earlier call."""
        work = pickle.dumps(DaskPayload(payloads, [*outputs], [*inputs]), pickle.HIGHEST_PROTOCOL)
        earlier = [call.future for call in inputs.values()]
        key = f"tensorgen-{type(payloads[0]).__name__.lower()}-{uuid.uuid4().hex}"
        self._require_running()
        future = self._client.submit(dask_worker.run, self._name, work, *earlier, key=key, fifo_timeout="0 ms")
        call = DaskCall(future, str(payloads[0]), sum(slot.size for slot in outputs))
        self._unfinished.add(call)
        return call

    def fetch(self, call: DaskCall) -> Pending:
        """Have its outcome brought here as soon as there is one."""
        call.fetching = call.fetching or self._begin(partial(self._bring, call.future, call.size))
        return call.fetching

    def outcome(self, call: DaskCall, meanwhile: Callable[[], None] = lambda: None) -> DaskResult:
        outcome: DaskResult | None = self._wait(self.fetch(call), call.label, meanwhile)
        if outcome is None or self._job is None:
            raise EngineError("A Dask worker has lost the job. The cluster may have been restarted.")
        for result, files in zip(outcome.results, outcome.unreachable_files, strict=True):
            if files and (hidden := sorted(set(files) - set(unreachable_files(self._job, result)))):
                raise EngineError(
                    f"The Dask worker {outcome.worker} cannot see the file {hidden[0]} as this machine does. Every "
                    "worker needs to read the same files at the same paths, on a shared file system."
                )
        if getattr(self._job, "seeds_globals", False) and not self._warned and outcome.worker.endswith(this_process()):
            self._warned = True
            logger.warning(
                "These Dask workers are threads of this process, so your functions share the global random generators "
                "with the trainer, and neither's draws from those can be repeated. Use processes=True."
            )
        self._reports.update(outcome.reports)
        return outcome

    def step(self) -> None:
        self.poll()
        if self._sent:
            task, call = next(iter(self._sent.items()))
            result = None if task.cancelled else self.outcome(call).results[0]
            del self._sent[task]
            self._finish(task, result)

    def poll(self) -> None:
        self._count_threads()
        while task := self._next_ready():
            self._sent[task] = self.call([task.payload])
            self.fetch(self._sent[task])

    def drain_reports(self) -> Reports:
        reports, self._reports = self._reports, Counter()
        return dict(reports)

    def close(self) -> None:
        self._sent.clear()
        self._ready.clear()
        self._counting.cancel()
        unloading = self._unload()
        # Garbage collection may close a loader in the client's own thread, which must not wait for itself.
        if unloading is not None and not self._client.asynchronous:
            concurrent.futures.wait([unloading], _CLOSE_SECONDS)

    def _unload(self) -> Pending | None:
        name, self._name = self._name, ""
        with contextlib.suppress(EngineError):
            return self._begin(partial(self._client.unregister_worker_plugin, name)) if name else None
        return None

    def _require_running(self) -> None:
        if self._client.status != "running":
            raise EngineError("The Dask client is closed, or has lost its scheduler.")

    def _begin(self, start: Callable[[], Awaitable[Any]]) -> Pending:
        """In its own thread the client's methods do not block, so that each wait for them can have a bound."""

        async def run() -> Any:
            return await start()

        self._require_running()
        return asyncio.run_coroutine_threadsafe(run(), self._client.loop.asyncio_loop)

    async def _bring(self, future: Any, size: int) -> Any:
        getting, patience = self._gather(future, self._direct), _DIRECT_SECONDS + size / _DIRECT_BYTES_A_SECOND
        direct = self._direct
        while not (await asyncio.wait([getting], timeout=_LOOK_SECONDS))[0]:
            patience -= _LOOK_SECONDS * future.done()
            if direct and patience < 0:
                direct, self._direct = False, self._direct_has_worked
                getting = self._gather(future, direct)
        self._direct_has_worked |= direct
        return getting.result()

    def _gather(self, future: Any, direct: bool) -> asyncio.Future[Any]:
        """It is never cancelled, since the client joins gathers into one and would cancel the others too."""
        getting: asyncio.Future[Any] = asyncio.ensure_future(self._client.gather(future, direct=direct))
        getting.add_done_callback(lambda done: done.cancelled() or done.exception())
        return getting

    def _wait(self, pending: Pending, label: str, meanwhile: Callable[[], None] = lambda: None) -> Any:
        self._quiet_seconds, self._looked = 0.0, time.monotonic()
        while not concurrent.futures.wait([pending], 0 if pending.done() else _STEP_SECONDS).done:
            self._check()
            self._require_running()
            if pending.cancelled():
                raise EngineError(f"Dask cancelled {label}. The cluster may have been restarted or closed.")
            if time.monotonic() - self._looked > min(_LOOK_SECONDS, self._timeout):
                self._watch(label)
            meanwhile()
        try:
            return pending.result()
        except distributed.KilledWorker as error:
            raise EngineError(
                f"Dask gave up on {label}, since its workers kept dying. Their logs say why; they may be out of memory."
            ) from error
        except Exception as error:
            raise EngineError(f"Dask failed at {label}. {type(error).__name__}: {error}") from error

    def _watch(self, label: str) -> None:
        """Any of the tasks that ends is progress."""
        now, ended = time.monotonic(), [call for call in self._unfinished if call.future.done()]
        self._unfinished.difference_update(ended)
        self._quiet_seconds = 0.0 if ended else self._quiet_seconds + min(now - self._looked, _LONGEST_GAP)
        self._looked = now
        self._count_threads()
        if self._quiet_seconds > self._timeout:
            cause = "Its workers may be stalled, or busy with other work." if self._threads else "It has no workers."
            cause = "Its scheduler does not answer." if self._threads is None else cause
            raise EngineError(
                f"The Dask cluster has made no progress for {self._timeout:g} s, on {label}. {cause}", stalled=True
            )

    def _count_threads(self) -> None:
        async def later() -> Any:
            await asyncio.sleep(2 * _LOOK_SECONDS)
            return await self._client.nthreads()

        if self._counting.done():
            with contextlib.suppress(OSError, RuntimeError, concurrent.futures.CancelledError):
                self._threads = sum(self._counting.result().values())
            self.size = max(self._threads or 0, 1)
            self._counting = self._begin(later)
