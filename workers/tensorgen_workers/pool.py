"""The engine that spreads tasks over worker processes, and replaces those that die or stall."""

from __future__ import annotations

import logging
import os
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import zmq

from tensorgen_workers.arena import Arena, Buffer
from tensorgen_workers.engine import Engine, EngineError, JobError, Task
from tensorgen_workers.job import NO_ITEM, Job, Reports, WorkerLoss, pickle_job
from tensorgen_workers.process import WorkerProcess, prepare_descriptors, search_path
from tensorgen_workers.protocol import Cancel, Done, Hello, Load, Raised, Run, has_message
from tensorgen_workers.sockets import SocketSet

logger = logging.getLogger("tensorgen.workers")

#: An item is fatal once this many workers have been lost on it, within one task.
LOSSES_UNTIL_FATAL = 3
#: How many workers may be lost in a row to no avail, beyond `LOSSES_UNTIL_FATAL` for each worker.
SPARE_RESTARTS = 24
#: How many items of one task may be fatal.
MOST_FATAL_ITEMS = 16

_STEP_MILLISECONDS = 50
# Requests that come closer together than this share one look at the sockets.
_POLL_SECONDS = 0.003
_EXAMINE_SECONDS = 0.04
# Of a longer gap between two looks at the workers only this much counts as time without progress.
# The program may have been suspended, and the workers with it.
_LONGEST_GAP = 0.25
_REAP_SECONDS = 2.0
# The arrays of a shared job start at multiples of this many bytes.
_ALIGNMENT = 64


class ProcessPool(Engine):
    """The engine that runs tasks in exactly `size` worker processes, each with a queue of its own.

    It lives in the parent process. A worker that dies, or makes no progress for `timeout` seconds, is replaced, and its
    tasks are run again.
    """

    def __init__(self, size: int, timeout: float) -> None:
        try:
            prepare_descriptors()
        except OSError as error:
            raise EngineError(f"Could not start workers: {error}") from error
        super().__init__(Arena(shared=True))
        self.size = size
        self._timeout = timeout
        self._owner_pid = os.getpid()
        self._socket_set = SocketSet()
        self._poller = zmq.Poller()
        self._workers: list[WorkerProcess] = []
        self._worker_of_socket: dict[zmq.Socket[bytes], WorkerProcess] = {}
        self._load_message: Load | None = None
        # What a worker may yet touch unasked: earlier jobs, and all that an unkillable worker was given.
        self._pinned: list[object] = []
        self._reports: Reports = {}
        self._polled_at = self._examined_at = time.monotonic()
        self._losses_in_a_row = 0
        try:
            for _ in range(size):
                self._start_worker()
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in list(self._workers) if worker.alive]

    def load(self, job: Job) -> None:
        buffer, spans = self._share(job)
        self._pinned.append(buffer)
        self._load_message = Load(search_path(), buffer.slot, spans)
        for worker in self._workers:
            worker.send(self._load_message)

    def cancel(self, tasks: Iterable[Task]) -> None:
        tasks = list(tasks)
        super().cancel(tasks)
        for worker in self._workers:
            if keys := [task.key for task in tasks if task.key in worker.tasks]:
                worker.send(Cancel(keys))

    def step(self) -> None:
        self._dispatch()
        self.at_rest = True
        events = self._poller.poll(_STEP_MILLISECONDS)
        self.at_rest = False
        self._handle_events(events)

    def step_beside(self, sockets: Sequence[zmq.Socket[bytes]], milliseconds: int) -> None:
        self._dispatch()
        watched = [*self._poller.sockets, *((socket, zmq.POLLIN) for socket in sockets)]
        events = zmq.zmq_poll(watched, min(milliseconds, _STEP_MILLISECONDS))
        self._handle_events([(socket, flags) for socket, flags in events if socket in self._worker_of_socket])

    def poll(self) -> None:
        if time.monotonic() - self._polled_at > _POLL_SECONDS:
            self._handle_events(self._poller.poll(0))
        else:
            self._dispatch()

    def drain_reports(self) -> Reports:
        reports, self._reports = self._reports, {}
        return reports

    def close(self) -> None:
        if os.getpid() != self._owner_pid:
            return
        # Workers own nothing, so there is nothing for them to finish.
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.kill()
        deadline = time.monotonic() + _REAP_SECONDS
        for worker in workers:
            worker.reap(max(deadline - time.monotonic(), 0))
        self._socket_set.close()
        self._worker_of_socket.clear()
        self._ready.clear()
        self._pinned.clear()
        self.arena.close()

    def _share(self, job: Job) -> tuple[Buffer, list[tuple[int, int]]]:
        """Pickle the job into the arena. Its read-only arrays are then held once, for all workers."""
        pickled, arrays = pickle_job(job)
        contents = [memoryview(pickled), *arrays]
        spans = []
        size = 0
        for content in contents:
            spans.append((size, size + len(content)))
            size += -(-len(content) // _ALIGNMENT) * _ALIGNMENT
        buffer = self.arena.allocate(size)
        for content, (start, stop) in zip(contents, spans, strict=True):
            np.asarray(buffer).data[start:stop] = content
        return buffer, spans

    def _start_worker(self) -> None:
        try:
            prepare_descriptors()
            worker = WorkerProcess(self._socket_set, self.arena)
        except (OSError, zmq.ZMQError) as error:
            raise EngineError(f"Could not start worker {len(self._workers) + 1} of {self.size}: {error}") from error
        self._workers.append(worker)
        for socket in worker.channel, worker.statistics:
            self._poller.register(socket, zmq.POLLIN)
            self._worker_of_socket[socket] = worker

    def _dispatch(self) -> None:
        """Send each ready task to the worker that has the fewest."""
        if not self._ready:
            return
        assigned: defaultdict[WorkerProcess, list[Task]] = defaultdict(list)
        while task := self._next_ready():
            worker = min(self._workers, key=_backlog)
            worker.tasks[task.key] = task
            assigned[worker].append(task)
        for worker, tasks in assigned.items():
            worker.send(_run_message(tasks))

    def _handle_events(self, events: list[tuple[zmq.Socket[bytes], int]]) -> None:
        """Read the sockets that have messages, replace any lost workers, and send out the tasks that are ready."""
        for socket, _ in events:
            worker = self._worker_of_socket[socket]
            while True:
                message = pickle.loads(socket.recv())
                if socket is worker.channel:
                    self._handle_message(worker, message)
                else:
                    for key, amount in message.items():
                        self._reports[key] = self._reports.get(key, 0.0) + amount
                if not has_message(socket):
                    break
        self._polled_at = now = time.monotonic()
        if now - self._examined_at > _EXAMINE_SECONDS:
            elapsed = min(now - self._examined_at, _LONGEST_GAP)
            self._examined_at = now
            for worker in list(self._workers):
                if worker_loss := worker.examine(elapsed, self._timeout):
                    self._replace(worker, worker_loss)
        self._dispatch()

    def _handle_message(self, worker: WorkerProcess, message: Hello | Done | Raised | JobError) -> None:
        if isinstance(message, Done):
            for key, result in message.results:
                self._finish(worker.tasks.pop(key), result)
                self._losses_in_a_row = 0
        elif isinstance(message, Hello):
            worker.connected = True
            for task in [task for task in worker.tasks.values() if task.cancelled]:
                self._finish(worker.tasks.pop(task.key), None)
            if self._load_message is not None:
                worker.send(self._load_message)
            worker.send(_run_message(worker.tasks.values()))
        elif isinstance(message, JobError):
            raise message
        else:
            raise EngineError(f"Worker {worker.pid} failed while {message.doing}:\n{message.traceback}")

    def _replace(self, worker: WorkerProcess, worker_loss: WorkerLoss) -> None:
        """Kill a lost worker, start another and queue its tasks again, or raise if too many have been lost."""
        self._workers.remove(worker)
        for socket in worker.channel, worker.statistics:
            self._poller.unregister(socket)
            del self._worker_of_socket[socket]
        worker.kill()
        if not worker.reap(_REAP_SECONDS):
            # The kernel could yet complete its read into a buffer, so those are never used for another task.
            self._pinned += [worker, *(task.buffers for task in worker.tasks.values())]
        self._losses_in_a_row += 1
        self._blame(*worker.suspect, worker_loss)
        if self._losses_in_a_row > SPARE_RESTARTS + LOSSES_UNTIL_FATAL * self.size:
            raise EngineError(
                f"{self._losses_in_a_row} workers in a row were lost with no work finished. "
                f"The last one {worker_loss.cause}",
                stalled=worker_loss.stalled,
            )
        logger.warning("Replacing worker %d, which %s", worker.pid, worker_loss.cause)
        self.restarts += 1
        self._start_worker()
        self._ready.extendleft(reversed(worker.tasks.values()))

    def _blame(self, task: Task | None, item: int, worker_loss: WorkerLoss) -> None:
        """Count a worker loss against the item that it was working on, which `LOSSES_UNTIL_FATAL` make fatal.

        Raises `EngineError` where avoiding the item cannot save the task.
        """
        if task is None or task.cancelled:
            return
        task.losses = task.losses or Counter()
        task.losses[item] += 1
        if task.losses[item] < LOSSES_UNTIL_FATAL:
            return
        if item == NO_ITEM or item in task.fatal_items:
            raise EngineError(
                f"{LOSSES_UNTIL_FATAL} workers were lost on {task.payload}. The last one {worker_loss.cause}",
                stalled=worker_loss.stalled,
                task=task,
            )
        if len(task.fatal_items) >= MOST_FATAL_ITEMS:
            raise EngineError(
                f"Over {MOST_FATAL_ITEMS} items of {task.payload} each cost {LOSSES_UNTIL_FATAL} workers. "
                f"The last one {worker_loss.cause}",
                stalled=worker_loss.stalled,
                task=task,
            )
        task.fatal_items[item] = worker_loss
        self._losses_in_a_row = 0


def _backlog(worker: WorkerProcess) -> int:
    return len(worker.tasks)


def _run_message(tasks: Iterable[Task]) -> Run:
    return Run([(task.key, task.payload, task.fatal_items) for task in tasks])
