"""One engine's workers, shared fairly among several users and several jobs."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from tensorgen_workers.engine import Engine, EngineError, Task
from tensorgen_workers.job import Context, Job, Reports

# Enough that a worker never waits for a task, and so few that a newcomer does not wait behind many.
_TASKS_A_WORKER = 3
# Nothing is queued while a longer task than this is running, since it could land behind that.
_LONG_SECONDS = 0.05
# The first job stays open in a worker, and so many others.
_OTHER_OPEN_JOBS = 1


class _RoutedTask(NamedTuple):
    job: int
    payload: Any

    def __str__(self) -> str:
        return str(self.payload)


class _JobRouter:
    """Several jobs as one. Each result comes with the seconds that it took, and with what it reported."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        self._open: dict[int, Job] = {}

    def run(self, task: _RoutedTask, context: Context) -> tuple[Any, float, Reports]:
        self._open.pop(task.job, None)
        job = self._open[task.job] = self._jobs[task.job]
        began = time.perf_counter()
        result = job.run(task.payload, context)
        reports, context.reports = context.reports, {}
        return result, time.perf_counter() - began, reports

    def confirm(self) -> bool:
        verdicts = [job.confirm() for job in self._open.values()]
        for number in [number for number in self._open if number][:-_OTHER_OPEN_JOBS] if all(verdicts) else ():
            self._open.pop(number).close()
        return all(verdicts)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class ClientQueue(Engine):
    """One user's tasks, for one job. They may come after tasks of other lanes."""

    def __init__(self, scheduler: FairScheduler, job: int) -> None:
        super().__init__(scheduler.engine.arena)
        self.size = scheduler.engine.size
        self.job = job
        #: The workers' seconds that it has been given, and what its next task is expected to take.
        self.spent = 0.0
        self.estimate = _LONG_SECONDS
        self._scheduler = scheduler
        self._reports: Counter[Any] = Counter()

    def load(self, job: Job) -> None:
        raise EngineError("A lane has one job for life.")

    def cancel(self, tasks: Iterable[Task]) -> None:
        tasks = list(tasks)
        super().cancel(tasks)
        self._scheduler.recall(tasks)

    def step(self) -> None:
        self.poll()
        self._scheduler.engine.step()

    def poll(self) -> None:
        self._scheduler.dispatch()

    def drain_reports(self) -> Reports:
        reports, self._reports = self._reports, Counter()
        return dict(reports)

    def close(self) -> None:
        """It holds nothing but its tasks, which are cancelled one by one."""

    def _make_ready(self, task: Task) -> None:
        super()._make_ready(task)
        self._scheduler.wake(self)

    def _ended(self, task: Task, charged: float, sent: Task) -> None:
        result, seconds, reports = sent.result or (None, 0.0, {})
        self.spent += seconds - charged
        self.estimate = (self.estimate + seconds) / 2 if sent.result else self.estimate
        self._reports.update(reports)
        self._finish(task, result)


class FairScheduler:
    """Of the lanes that have work, the next task comes from the one that has had least of the workers' time."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._jobs: list[Job] = []
        self._waiting: dict[ClientQueue, None] = {}
        #: For each task of a lane, the engine's, and how many of those are expected to be long.
        self._running: dict[Task, Task] = {}
        self._long = 0
        self._served = 0.0

    def add(self, job: Job) -> int:
        """Earlier jobs' tasks go on meanwhile. The result is the job's number, for its lanes."""
        self.engine.load(_JobRouter([*self._jobs, job]))
        self._jobs.append(job)
        return len(self._jobs) - 1

    def wake(self, queue: ClientQueue) -> None:
        if queue not in self._waiting:  # Idling earns no claim on the workers later.
            queue.spent = max(queue.spent, self._served)
            self._waiting[queue] = None

    def dispatch(self) -> None:
        """Give the engine what it has room for."""
        workers = self.engine.size
        while self._waiting and len(self._running) < max(workers * (1 if self._long else _TASKS_A_WORKER), 1):
            queue = min(self._waiting, key=lambda each: each.spent)
            task = queue._next_ready()
            if task is None:
                del self._waiting[queue]
                continue
            self._served = max(self._served, queue.spent)
            queue.spent += queue.estimate
            self._long += queue.estimate >= _LONG_SECONDS
            ending = partial(self._ended, queue, task, queue.estimate)
            self._running[task] = self.engine.submit(_RoutedTask(queue.job, task.payload), task.buffers, on_done=ending)

    def recall(self, tasks: list[Task]) -> None:
        """Drop those that the engine has been given but has not begun."""
        self.engine.cancel([self._running[task] for task in tasks if task in self._running])

    def blamed(self, error: EngineError) -> Engine | None:
        """The lane whose task brought the engine down, if that is known."""
        return next((task.engine for task, sent in self._running.items() if sent is error.task), None)

    def _ended(self, queue: ClientQueue, task: Task, charged: float, sent: Task) -> None:
        del self._running[task]
        self._long -= charged >= _LONG_SECONDS
        queue._ended(task, charged, sent)
