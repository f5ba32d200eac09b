"""The life of a loader's engine: one user at a time, a fresh start after a mishap, and the end."""

from __future__ import annotations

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
from tensorgen_workers.engine import Engine, EngineError
from tensorgen_workers.inline import InlineEngine
from tensorgen_workers.job import UnpicklableJob
from tensorgen_workers.pool import ProcessPool

T = TypeVar("T")


def public_error(error: EngineError | UnpicklableJob) -> TensorgenError:
    if isinstance(error, EngineError):
        return (WorkerTimeout if error.stalled else WorkerError)(str(error))
    return ConfigError(
        f"A transform, or a function of a field, cannot be sent to the workers ({error}). Have it "
        "open files and make locks itself instead of capturing them, or pass num_workers=0."
    )


def local_engine(settings: Settings) -> Engine:
    return ProcessPool(settings.num_workers, settings.timeout) if settings.num_workers else InlineEngine()


class PipelineRunner(SingleUserResource):
    """Any thread may ask for a batch or close it. It does not refer to its loader, which can be collected."""

    _CLOSED = "This loader is closed. Make a new one to read the files again."
    _FORKED = (
        "A loader's workers belong to the process that made it, and this is a fork of that process. "
        "Make the loader here. It needs no other multiprocessing around it."
    )
    _REENTERED = "The loader was asked for a batch while it was making one, in the same thread."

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
        self._work: Counter[Any] = Counter()

    @property
    def pids(self) -> list[int]:
        engine = self._engine
        return engine.pids if engine is not None and os.getpid() == self._owner else []

    @property
    def prefetcher(self) -> Prefetcher:
        """For the profiler to look at."""
        prefetcher = self._guarded(self._fed)
        assert isinstance(prefetcher, Prefetcher)
        return prefetcher

    def another(self) -> PipelineRunner:
        """One with an engine of its own, of the same kind."""
        return PipelineRunner(self._settings, self._cluster)

    def with_engine(self, work: Callable[[Engine], T]) -> T:
        """Lend the engine for another job."""

        def lend() -> T:
            self._drop_feed()
            return work(self._started())

        return self._guarded(lend)

    def use_plan(self, plan: Plan) -> None:
        """Make `plan` the one that batches come from."""

        def switch() -> None:
            self._drop_feed()
            self.plan = plan
            self._fed()

        self._guarded(switch)

    def fetch(self, traversal: Traversal, position: Position, *, ahead: bool, named: bool = False) -> LoadedBatch:
        """A batch. With `ahead`, those after it are made meanwhile. With `named`, it has its ids."""

        def fetch() -> LoadedBatch:
            prefetcher = self._fed()
            get = prefetcher.get if ahead else prefetcher.get_without_prefetch
            loaded = get(traversal, position)
            self._drain()
            return loaded

        return with_ids_and_faults(self._guarded(fetch), self.plan.job_spec.mixture, named=named)

    def drain(self) -> None:
        """Empty the statistics queue, unless another thread is taking a batch and so will."""

        def drain() -> None:
            if self._engine is not None:
                self._engine.poll()
                self._drain()

        if not self._closed and not self._lock.locked():
            self._guarded(drain)

    def take_counters(self) -> tuple[int, dict[str, float]]:
        """The restarts and the workers' seconds since the last call."""
        restarts, work = self._restarts, dict(self._work)
        self._restarts, self._work = 0, Counter()
        return restarts, work

    def _recover(self, error: BaseException) -> None:
        # An interrupt may land halfway through the bookkeeping. Batches can always be made again, so the next
        # request starts afresh.
        if self._engine is not None and self._engine.at_rest:
            self._engine.at_rest = False
        else:
            self._stop()
        if isinstance(error, EngineError | UnpicklableJob):
            raise public_error(error) from None

    def _started(self) -> Engine:
        if self._engine is None and self._cluster is not None:
            from tensorgen_workers.dask_engine import DaskEngine

            self._engine = DaskEngine(self._cluster, self._settings.timeout, self.require_open)
        elif self._engine is None:
            self._engine = local_engine(self._settings)
        return self._engine

    def _fed(self) -> Prefetcher | DaskPrefetcher:
        engine: Any = self._started()
        if self._prefetcher is None and self._cluster is not None:
            self._prefetcher = DaskPrefetcher(engine, self.plan)
        elif self._prefetcher is None:
            engine.load(BatchJob.to_send(self.plan.job_spec))
            self._prefetcher = Prefetcher(engine, self.plan, self.require_open)
        return self._prefetcher

    def _drop_feed(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher is not None:
            prefetcher.abandon()

    def _drain(self) -> None:
        assert self._engine is not None
        if reports := self._engine.drain_reports():
            (self.timings if self._settings.timed else self._work).update(reports)
        self._restarts += self._engine.restarts
        self._engine.restarts = 0

    def _stop(self) -> None:
        engine, self._engine, self._prefetcher = self._engine, None, None
        if engine is not None:
            engine.close()
