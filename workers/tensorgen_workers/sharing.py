"""One engine's workers, shared fairly among several users and several jobs."""

from __future__ import annotations

import time
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

from tensorgen_workers.engine import Engine, EngineError, Task
from tensorgen_workers.job import Context, Job, Reports

# Enough that a worker never waits for a task, and so few that a newcomer does not wait behind many.
_TASKS_A_WORKER = 3
# The first job stays open in a worker, and so many others.
_OTHER_OPEN_JOBS = 1


class _Routed(NamedTuple):
    job: int
    payload: Any

    def __str__(self) -> str:
        return str(self.payload)


class _Jobs:
    """Several jobs as one. Each result comes with the seconds that it took, and with what it reported."""

    def __init__(self, jobs: list[Job]) -> None:
        self._jobs = jobs
        self._open: dict[int, Job] = {}

    def run(self, task: _Routed, context: Context) -> tuple[Any, float, Reports]:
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


class Lane(Engine):
    """One user's tasks, for one job. They may come after tasks of other lanes."""

    def __init__(self, sharing: Sharing, job: int) -> None:
        super().__init__(sharing.engine.arena)
        self.size = sharing.engine.size
        self.job = job
        #: The workers' seconds that it has been given, and what its next task is expected to take.
        self.spent = 0.0
        self.estimate = 1e-3
        self._sharing = sharing
        self._reports: Counter[Any] = Counter()

    def load(self, job: Job) -> None:
        raise EngineError("A lane has one job for life.")

    def step(self) -> None:
        self.poll()
        self._sharing.engine.step()

    def poll(self) -> None:
        self._sharing.dispatch()

    def drain_reports(self) -> Reports:
        reports, self._reports = self._reports, Counter()
        return dict(reports)

    def close(self) -> None:
        """It holds nothing but its tasks, which are cancelled one by one."""

    def _make_ready(self, task: Task) -> None:
        super()._make_ready(task)
        self._sharing.wake(self)

    def _ended(self, task: Task, charged: float, sent: Task) -> None:
        result, seconds, reports = sent.result
        self.spent += seconds - charged
        self.estimate += (seconds - self.estimate) / 4
        self._reports.update(reports)
        self._finish(task, result)


class Sharing:
    """Of the lanes that have work, the next task comes from the one that has had least of the workers' time."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._jobs: list[Job] = []
        self._waiting: dict[Lane, None] = {}
        self._running: dict[Task, Lane] = {}
        self._served = 0.0

    def add(self, job: Job) -> int:
        """Earlier jobs' tasks go on meanwhile. The result is the job's number, for its lanes."""
        self.engine.load(_Jobs([*self._jobs, job]))
        self._jobs.append(job)
        return len(self._jobs) - 1

    def wake(self, lane: Lane) -> None:
        if lane not in self._waiting:  # Idling earns no claim on the workers later.
            lane.spent = max(lane.spent, self._served)
            self._waiting[lane] = None

    def dispatch(self) -> None:
        """Give the engine what it has room for."""
        while self._waiting and len(self._running) < max(_TASKS_A_WORKER * self.engine.size, 1):
            lane = min(self._waiting, key=lambda each: each.spent)
            task = lane._next_ready()
            if task is None:
                del self._waiting[lane]
                continue
            self._served = max(self._served, lane.spent)
            lane.spent += lane.estimate
            ending = partial(self._ended, task, lane.estimate)
            self._running[self.engine.submit(_Routed(lane.job, task.payload), task.buffers, on_done=ending)] = lane

    def blamed(self, error: EngineError) -> Lane | None:
        """The lane whose task brought the engine down, if that is known."""
        return None if error.task is None else self._running.get(error.task)

    def _ended(self, task: Task, charged: float, sent: Task) -> None:
        self._running.pop(sent)._ended(task, charged, sent)
