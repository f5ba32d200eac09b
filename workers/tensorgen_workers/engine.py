"""Tasks and the order among them, whatever runs them."""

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
    """The workers cannot go on."""

    def __init__(self, message: str, *, stalled: bool = False, task: Task | None = None) -> None:
        super().__init__(message)
        self.stalled = stalled
        #: The task that is to blame, if there is one.
        self.task = task


class Task:
    """One piece of a job. `done` is set once, and then `result` holds, unless it was cancelled."""

    __slots__ = (
        "blockers",
        "buffers",
        "cancelled",
        "dependents",
        "done",
        "engine",
        "fatal",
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
        self.blockers = 0
        self.dependents: list[Task] = []
        self.losses: Counter[int] | None = None
        self.fatal: dict[int, WorkerLoss] = {}


class Engine(ABC):
    """Runs tasks in about the order of their submission, each after those that it needs.

    An engine has no thread: it moves only inside `step` and `poll`, and one thread uses it at a time.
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
        task.done = True
        task.result = result
        task.payload, task.buffers = None, ()
        on_done, task.on_done = task.on_done, None
        if on_done is not None:
            on_done(task)
        for dependent in task.dependents:
            dependent.blockers -= 1
            if not dependent.blockers:
                dependent.engine._make_ready(dependent)
        task.dependents.clear()

    def _next_ready(self) -> Task | None:
        while self._ready:
            task = self._ready.popleft()
            if not task.cancelled:
                return task
            self._finish(task, None)
        return None
