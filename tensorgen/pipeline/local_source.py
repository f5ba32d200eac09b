"""Batches that are made by workers of this program, or on its Dask cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from tensorgen.order.order import Order, Position
from tensorgen.pipeline.batch_source import BatchSequence, FullPassSegments
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan import checkpoint
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.plan.plan import make_plan
from tensorgen.plan.segments import FullPassPlan
from tensorgen.plan.tasks import Mode


class LocalSequence:
    def __init__(self, runtime: PipelineRunner, order: Order) -> None:
        self.runtime = runtime
        self._follow(order)

    def fetch(self, position: Position, *, ahead: bool, named: bool = False) -> LoadedBatch:
        return self.runtime.fetch(self._order, position, ahead=ahead, named=named)

    def _follow(self, order: Order) -> None:
        self._order, self.manifest = order, BatchSpec.of(self.runtime.plan, order)


class LocalBatchSource(LocalSequence):
    """The batches of a runtime's plan."""

    def __init__(self, runtime: PipelineRunner) -> None:
        super().__init__(runtime, runtime.plan.order)
        self._description: dict[str, Any] | None = None

    @property
    def pids(self) -> list[int]:
        return self.runtime.pids

    def describe(self) -> dict[str, Any]:
        if self._description is None:
            self._description = checkpoint.describe(self.runtime.plan)
        return self._description

    def resume(self, state: checkpoint.SavedState, seed: int | None) -> None:
        plan, description = self.runtime.plan, self.describe()
        samples = plan.recipe.samples.without(state.left_out, "it was left out when the state was saved")
        settings = plan.recipe.settings if seed is None else replace(plan.recipe.settings, seed=seed)
        if samples is not plan.recipe.samples or settings.seed != plan.recipe.settings.seed:
            plan = make_plan(samples, settings)
            description = checkpoint.describe(plan)
        checkpoint.require_fit(state, description, len(plan.order), samples.left_out)
        if plan is not self.runtime.plan:
            self.runtime.follow(plan)
            self._follow(plan.order)
            self._description = description

    def tour(self, mode: Mode) -> FullPassSegments:
        itinerary = FullPassPlan(self.runtime.plan.recipe.samples, mode)
        return FullPassSegments(itinerary.total, itinerary.failed, self._courses(itinerary, mode))

    def drain(self) -> None:
        self.runtime.drain()

    def take_figures(self) -> tuple[int, dict[str, float]]:
        return self.runtime.take_figures()

    def require_open(self) -> None:
        self.runtime.require_open()

    def close(self) -> None:
        self.runtime.close()

    def _courses(self, itinerary: FullPassPlan, mode: Mode) -> Generator[BatchSequence]:
        if itinerary.is_own:
            yield LocalSequence(self.runtime, self.runtime.plan.tours[mode])
            return
        with contextlib.closing(self.runtime.another()) as runtime:
            for leg in range(len(itinerary)):
                runtime.follow(itinerary.plan(leg, self.runtime.plan.recipe.settings))
                yield LocalSequence(runtime, runtime.plan.tours[mode])
