"""The pipeline runner, which starts a loader's engine, restarts it after an error, and stops it."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from tensorgen.batching.job import BatchJob
from tensorgen.errors import ConfigError, TensorgenError, WorkerError, WorkerTimeout
from tensorgen.order.order import Position
from tensorgen.pipeline.dask_prefetch import DaskPrefetcher
from tensorgen.pipeline.loaded_batch import LoadedBatch, with_ids_and_faults
from tensorgen.pipeline.prefetch import Prefetcher
from tensorgen.plan.plan import Plan, Traversal
from tensorgen.settings import Settings
from tensorgen.util.single_user import SingleUserResource
from tensorgen.util.user_modules import SourceSnapshot
from tensorgen_workers.engine import Engine, EngineError, JobError
from tensorgen_workers.inline import InlineEngine
from tensorgen_workers.job import UnpicklableJob
from tensorgen_workers.pool import ProcessPool

logger = logging.getLogger("tensorgen")

T = TypeVar("T")

_UNREPEATABLE = (
    "Your %s gave two different results for one sample and one seed, so a run cannot be repeated or resumed exactly, "
    "and workers may repeat one another's random numbers. Have it draw from the rng that it is given, and keep no "
    "state."
)


def public_error(error: EngineError | UnpicklableJob) -> TensorgenError:
    """The error that users see for one from the workers' package."""
    if isinstance(error, JobError) and isinstance(error.error, TensorgenError):
        return error.error
    if isinstance(error, EngineError):
        return (WorkerTimeout if error.stalled else WorkerError)(str(error))
    return ConfigError(
        f"A transform, or a function of a field, cannot be sent to the workers ({error}). Have it "
        "open files and make locks itself instead of capturing them, or pass num_workers=0."
    )


def local_engine(settings: Settings) -> Engine:
    return ProcessPool(settings.num_workers, settings.timeout) if settings.num_workers else InlineEngine()


class PipelineRunner(SingleUserResource):
    """The owner of an engine and of the prefetcher that drives it, in the trainer's process.

    A loader gets its batches through one, and so do `FieldReader` and the commands. It starts the engine on first use,
    and afresh after an error. Any thread may ask for a batch or close it, and one at a time is let in. It does not
    refer to its loader, so that the loader can be garbage-collected.
    """

    _CLOSED = "This loader is closed. Make a new one to read the files again."
    _FORKED = (
        "A loader's workers belong to the process that made it, and this is a fork of that process. "
        "Make the loader here. It needs no other multiprocessing around it."
    )
    _REENTERED = "The loader was asked for a batch while it was making one, in the same thread."

    #: The plan that batches come from. There is none until `use_plan` is called.
    plan: Plan

    def __init__(self, settings: Settings, cluster: Any = None) -> None:
        """`cluster` is a Dask client, to take the place of local workers."""
        super().__init__(forkable=not settings.num_workers and cluster is None)
        self._cluster = cluster
        #: What a timed job has reported.
        self.timings: Counter[Any] = Counter()
        self._settings = settings
        self._engine: Engine | None = None
        self._prefetcher: Prefetcher | DaskPrefetcher | None = None
        self._restarts = 0
        self._work_seconds: Counter[Any] = Counter()
        self._user_source: SourceSnapshot | None = None
        self._unrepeatable: set[str] = set()

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def pids(self) -> list[int]:
        engine = self._engine
        return engine.pids if engine is not None and os.getpid() == self._owner else []

    @property
    def prefetcher(self) -> Prefetcher:
        """The prefetcher of the local workers, for the profiler to look at."""
        prefetcher = self._guarded(self._ensure_prefetcher)
        assert isinstance(prefetcher, Prefetcher)
        return prefetcher

    def another(self) -> PipelineRunner:
        """A new runner with the same settings, and an engine of its own."""
        other = PipelineRunner(self._settings, self._cluster)
        other._user_source = self._user_source
        return other

    def start_engine(self) -> None:
        """Start the engine before its first use, so that its workers get ready meanwhile."""
        self._guarded(self._ensure_engine)

    def with_engine(self, work: Callable[[Engine], T]) -> T:
        """Call `work` with the engine, to run another job such as a scan. Prefetched batches are dropped."""

        def lend() -> T:
            self._drop_prefetcher()
            return work(self._ensure_engine())

        return self._guarded(lend)

    def use_plan(self, plan: Plan) -> None:
        """Make `plan` the one that batches come from."""

        def switch() -> None:
            self._drop_prefetcher()
            self.plan = plan
            self._ensure_prefetcher()

        self._guarded(switch)

    def fetch(self, traversal: Traversal, position: Position, *, prefetch: bool, with_ids: bool = False) -> LoadedBatch:
        """Return the batch at `position`. With `prefetch`, prefetch those after it. With `with_ids`, it has its ids."""

        def fetch() -> LoadedBatch:
            prefetcher = self._ensure_prefetcher()
            get = prefetcher.get if prefetch else prefetcher.get_without_prefetch
            loaded = get(traversal, position)
            self._collect_reports()
            for name in loaded.result.unrepeatable:
                if name not in self._unrepeatable:
                    self._unrepeatable.add(name)
                    logger.warning(_UNREPEATABLE, name)
            return loaded

        return with_ids_and_faults(self._guarded(fetch), self.plan.job_spec.mixture, with_ids=with_ids)

    def drain(self) -> None:
        """Empty the statistics queue, unless another thread is taking a batch and so will."""

        def drain() -> None:
            if self._engine is not None:
                self._engine.poll()
                self._collect_reports()

        if not self._closed and not self._lock.locked():
            self._guarded(drain)

    def take_counters(self) -> tuple[int, dict[str, float]]:
        """Return the number of worker restarts, and the workers' seconds by phase, since the last call."""
        restarts, work_seconds = self._restarts, dict(self._work_seconds)
        self._restarts = 0
        self._work_seconds = Counter()
        return restarts, work_seconds

    def _recover(self, error: BaseException) -> None:
        # An interrupt may land halfway through the bookkeeping. Batches can always be made again, so the next
        # request starts afresh.
        if self._engine is not None and self._engine.at_rest:
            self._engine.at_rest = False
        else:
            self._stop()
        if isinstance(error, EngineError | UnpicklableJob):
            raise public_error(error) from None

    def _ensure_engine(self) -> Engine:
        if self._engine is None and self._cluster is not None:
            from tensorgen_workers.dask_engine import DaskEngine

            self._engine = DaskEngine(self._cluster, self._settings.timeout, self.require_open)
        elif self._engine is None:
            self._engine = local_engine(self._settings)
        return self._engine

    def _ensure_prefetcher(self) -> Prefetcher | DaskPrefetcher:
        engine: Any = self._ensure_engine()
        if self._prefetcher is None and self._cluster is not None:
            self._prefetcher = DaskPrefetcher(engine, self.plan)
        elif self._prefetcher is None:
            if self._user_source is None and self._settings.num_workers and self.plan.job_spec.calls_functions:
                self._user_source = SourceSnapshot()
            engine.load(BatchJob.to_send(self.plan.job_spec, self._user_source))
            self._prefetcher = Prefetcher(engine, self.plan, self.require_open)
        return self._prefetcher

    def _drop_prefetcher(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.abandon()

    def _collect_reports(self) -> None:
        assert self._engine is not None
        if reports := self._engine.drain_reports():
            (self.timings if self._settings.timed else self._work_seconds).update(reports)
        self._restarts += self._engine.restarts
        self._engine.restarts = 0

    def _stop(self) -> None:
        engine, self._engine = self._engine, None
        self._prefetcher = None
        if engine is not None:
            engine.close()
