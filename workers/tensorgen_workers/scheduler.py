"""Fair sharing of one engine's workers among several clients and several jobs, as a server needs."""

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
# The first job stays open in a worker, and this many of the others.
_OTHER_OPEN_JOBS = 1


class _RoutedTask(NamedTuple):
    """The payload of a task for `_JobRouter`: the number of the job that is to run it, and that job's payload."""

    job: int
    payload: Any

    def __str__(self) -> str:
        return str(self.payload)


class _JobRouter:
    """The job that the workers really load, which passes each task on to one of several jobs.

    Each result comes with the seconds that it took, and with what it reported.
    """

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        # The jobs that may hold files open, by number, with the most recently used last.
        self._open: dict[int, Job] = {}

    def run(self, task: _RoutedTask, context: Context) -> tuple[Any, float, Reports]:
        self._open.pop(task.job, None)
        job = self._open[task.job] = self._jobs[task.job]
        began = time.perf_counter()
        result = job.run(task.payload, context)
        reports, context.reports = context.reports, {}
        return result, time.perf_counter() - began, reports

    def confirm(self) -> bool:
        verdicts = [job.confirm() for job in self._open.values()]  # Every job is asked, even after a refusal.
        if not all(verdicts):
            return False
        other_jobs = [number for number in self._open if number != 0]
        for number in other_jobs[:-_OTHER_OPEN_JOBS]:
            self._open.pop(number).close()
        return True

    def close(self) -> None:
        while self._open:
            _, job = self._open.popitem()
            job.close()


class ClientQueue(Engine):
    """One client's view of a shared engine: a queue of its own tasks, all for one job.

    It is an `Engine`, so a prefetcher uses it like any other, but `FairScheduler` decides when its tasks run. They may
    depend on tasks of other client queues.
    """

    def __init__(self, scheduler: FairScheduler, job: int) -> None:
        super().__init__(scheduler.engine.arena)
        self.size = scheduler.engine.size
        self.job = job
        #: The workers' time that it has had. A task that is still running counts with its expected time.
        self.charged_seconds = 0.0
        #: How long its next task is expected to take.
        self.expected_seconds = _LONG_SECONDS
        self._scheduler = scheduler
        self._reports: Counter[Any] = Counter()

    def load(self, job: Job) -> None:
        raise EngineError("A client queue has one job for life.")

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
        """Do nothing: it holds only its tasks, which are cancelled one by one."""

    def _make_ready(self, task: Task) -> None:
        super()._make_ready(task)
        self._scheduler.wake(self)

    def _task_ended(self, task: Task, charged: float, engine_task: Task) -> None:
        """Finish a task, and replace the seconds that were `charged` in advance with those that it took."""
        result, seconds, reports = engine_task.result or (None, 0.0, {})
        self.charged_seconds += seconds - charged
        if engine_task.result:
            self.expected_seconds = (self.expected_seconds + seconds) / 2
        self._reports.update(reports)
        self._finish(task, result)


class FairScheduler:
    """The scheduler that hands the tasks of several `ClientQueue`s to one engine, in a server's process.

    Of the queues that have work, the next task comes from the one that has had least of the workers' time.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._jobs: list[Job] = []
        #: The queues that may have a task ready, as an ordered set.
        self._waiting: dict[ClientQueue, None] = {}
        #: The engine's task for each client's task that it has been given, and how many are expected to be long.
        self._running: dict[Task, Task] = {}
        self._long_running = 0
        #: The most that a queue had been charged when its turn came. A queue that wakes starts from here.
        self._fair_share_seconds = 0.0

    def add(self, job: Job) -> int:
        """Load one more job, and return its number for a `ClientQueue`. Earlier jobs' tasks go on meanwhile."""
        self.engine.load(_JobRouter([*self._jobs, job]))
        self._jobs.append(job)
        return len(self._jobs) - 1

    def wake(self, queue: ClientQueue) -> None:
        """Note that a queue has a task ready."""
        if queue not in self._waiting:  # Idling earns no claim on the workers later.
            queue.charged_seconds = max(queue.charged_seconds, self._fair_share_seconds)
            self._waiting[queue] = None

    def dispatch(self) -> None:
        """Give the engine what it has room for."""
        workers = self.engine.size
        while self._waiting:
            tasks_a_worker = 1 if self._long_running else _TASKS_A_WORKER
            if len(self._running) >= max(workers * tasks_a_worker, 1):
                return
            queue = min(self._waiting, key=lambda waiting: waiting.charged_seconds)
            task = queue._next_ready()
            if task is None:
                del self._waiting[queue]
                continue
            self._fair_share_seconds = max(self._fair_share_seconds, queue.charged_seconds)
            queue.charged_seconds += queue.expected_seconds
            if queue.expected_seconds >= _LONG_SECONDS:
                self._long_running += 1
            on_done = partial(self._task_ended, queue, task, queue.expected_seconds)
            self._running[task] = self.engine.submit(
                _RoutedTask(queue.job, task.payload), task.buffers, on_done=on_done
            )

    def recall(self, tasks: list[Task]) -> None:
        """Cancel those of these tasks that the engine has been given but has not begun."""
        self.engine.cancel([self._running[task] for task in tasks if task in self._running])

    def blamed(self, error: EngineError) -> Engine | None:
        """The client queue whose task brought the engine down, if that is known."""
        return next((task.engine for task, engine_task in self._running.items() if engine_task is error.task), None)

    def _task_ended(self, queue: ClientQueue, task: Task, charged: float, engine_task: Task) -> None:
        del self._running[task]
        if charged >= _LONG_SECONDS:
            self._long_running -= 1
        queue._task_ended(task, charged, engine_task)
