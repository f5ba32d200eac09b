"""The base class of engines, and the tasks that they run in the order of their dependencies."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import zmq

from tensorgen_workers.arena import Arena, Buffer
from tensorgen_workers.job import Job, Reports, WorkerLoss


class EngineError(Exception):
    """A failure after which the engine cannot go on."""

    def __init__(self, message: str, *, stalled: bool = False, task: Task | None = None) -> None:
        super().__init__(message)
        #: Whether the cause is a timeout, and not a crash.
        self.stalled = stalled
        #: The task that is to blame, if there is one.
        self.task = task


class JobError(EngineError):
    """What a job raises to end all its work with `error`, which reaches the parent process as it is."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return JobError, (self.error,)


class Task:
    """One piece of a job, as `Engine.submit` returns it to the parent process.

    `done` is set once. `result` is valid from then on, unless the task was cancelled.
    """

    __slots__ = (
        "blockers",
        "buffers",
        "cancelled",
        "dependents",
        "done",
        "engine",
        "fatal_items",
        "key",
        "losses",
        "on_done",
        "payload",
        "result",
    )

    def __init__(
        self, engine: Engine, key: int, payload: Any, buffers: Sequence[Buffer], on_done: Callable[[Task], None] | None
    ) -> None:
        self.engine = engine
        self.key = key
        self.payload = payload
        self.buffers = buffers
        self.on_done = on_done
        self.done = False
        self.cancelled = False
        self.result: Any = None
        #: How many unfinished tasks it waits for, and the tasks that wait for it.
        self.blockers = 0
        self.dependents: list[Task] = []
        #: For each of its items, how many workers have been lost on it.
        self.losses: Counter[int] | None = None
        #: The items that have cost too many workers, which the job must avoid when it runs the task again.
        self.fatal_items: dict[int, WorkerLoss] = {}


class Engine(ABC):
    """An executor of one job's tasks, which runs them in about the order of submission, each after those it needs.

    Subclasses decide where tasks run: in the calling thread, in worker processes or on a Dask cluster. An engine has no
    thread: it makes progress only inside `step` and `poll`, and one thread uses it at a time.
    """

    #: How many worker processes there are.
    size = 0

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        #: How many workers have been replaced.
        self.restarts = 0
        #: True only while blocked in `step`, the one place where an interrupt leaves all in order.
        self.at_rest = False
        self._keys = itertools.count()
        self._ready: deque[Task] = deque()

    def submit(
        self,
        payload: Any,
        buffers: Sequence[Buffer] = (),
        after: Iterable[Task] = (),
        on_done: Callable[[Task], None] | None = None,
    ) -> Task:
        """Queue a task. `buffers` stay allocated until no worker can touch them on its behalf."""
        task = Task(self, next(self._keys), payload, buffers, on_done)
        for earlier in after:
            if not earlier.done:
                earlier.dependents.append(task)
                task.blockers += 1
        if not task.blockers:
            self._make_ready(task)
        return task

    def cancel(self, tasks: Iterable[Task]) -> None:
        """Drop tasks that have not begun. Their dependents must be among them."""
        for task in tasks:
            task.cancelled = not task.done

    def wait(self, task: Task) -> Any:
        """Step until a task is done, and return its result."""
        while not task.done:
            self.step()
        return task.result

    def step_beside(self, sockets: Sequence[zmq.Socket[bytes]], milliseconds: int) -> None:
        """Like `step`, for a program with sockets of its own: it also returns when one of those has a message."""
        if self._ready:
            self.step()
        else:
            zmq.zmq_poll([(socket, zmq.POLLIN) for socket in sockets], milliseconds)

    @property
    def pids(self) -> list[int]:
        """The live worker processes."""
        return []

    @abstractmethod
    def load(self, job: Job) -> None:
        """Make `job` the one that runs later tasks. Earlier tasks must be done or cancelled."""

    @abstractmethod
    def step(self) -> None:
        """Move the work on, blocking until something happens or a short while has passed."""

    @abstractmethod
    def poll(self) -> None:
        """Move the work on without blocking."""

    @abstractmethod
    def drain_reports(self) -> Reports:
        """Take the statistics that have arrived."""

    @abstractmethod
    def close(self) -> None:
        """Stop at once, and release everything."""

    def _make_ready(self, task: Task) -> None:
        self._ready.append(task)

    def _finish(self, task: Task, result: Any) -> None:
        """Record a task's result, let go of its buffers, and make ready the tasks that waited only for it."""
        task.done = True
        task.result = result
        task.payload = None
        task.buffers = ()
        on_done, task.on_done = task.on_done, None
        if on_done is not None:
            on_done(task)
        for dependent in task.dependents:
            dependent.blockers -= 1
            if not dependent.blockers:
                dependent.engine._make_ready(dependent)
        task.dependents.clear()

    def _next_ready(self) -> Task | None:
        """Take the next task that can run, if any. Cancelled tasks ahead of it are finished with no result."""
        while self._ready:
            task = self._ready.popleft()
            if not task.cancelled:
                return task
            self._finish(task, None)
        return None
