"""The engine with no workers."""

from __future__ import annotations

from tensorgen_workers.arena import Arena
from tensorgen_workers.engine import Engine, EngineError
from tensorgen_workers.job import CELL_BYTES, Context, Job, Reports


class InlineEngine(Engine):
    """The engine for `num_workers=0`, which runs tasks in the calling thread.

    A task runs only when somebody waits for it or for a later one.
    """

    def __init__(self) -> None:
        super().__init__(Arena(shared=False))
        self._job: Job | None = None
        cell = memoryview(bytearray(CELL_BYTES)).cast("q")
        self._context = Context(self.arena.segment, cell, isolated=False)

    def load(self, job: Job) -> None:
        self._close_job()
        self._job = job

    def step(self) -> None:
        task = self._next_ready()
        if task is None:
            return
        if self._job is None:
            raise EngineError("No job is loaded.")
        result = self._job.run(task.payload, self._context)
        while not self._job.confirm():
            result = self._job.run(task.payload, self._context)
        self._finish(task, result)

    def poll(self) -> None:
        """Nothing moves unless somebody waits."""

    def drain_reports(self) -> Reports:
        reports, self._context.reports = self._context.reports, {}
        return reports

    def close(self) -> None:
        self._close_job()
        self._ready.clear()
        self.arena.close()

    def _close_job(self) -> None:
        job, self._job = self._job, None
        if job is not None:
            job.close()
