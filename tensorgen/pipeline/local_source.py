"""Batches that are made by workers of this program, or on its Dask cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from tensorgen.faults import Cause, FaultKind
from tensorgen.order.order import Position
from tensorgen.pipeline.batch_source import BatchSequence, FullPassSegments
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan import checkpoint
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.plan.plan import Plan, Traversal, make_plan
from tensorgen.plan.resizing import original_plan, plan_of_rest, resumed_with
from tensorgen.plan.segments import FullPassPlan
from tensorgen.plan.tasks import Mode

_LEFT_OUT_BEFORE = Cause(FaultKind.UNREADABLE, "it was left out when the state was saved")


class LocalSequence:
    """A `BatchSequence` that is one traversal of a runner's plan: its epochs, or its samples once in file order."""

    def __init__(self, runner: PipelineRunner, traversal: Traversal) -> None:
        self.runner = runner
        self.batch_spec = BatchSpec.of(runner.plan, traversal.order)
        self._traversal = traversal

    def fetch(self, position: Position, *, prefetch: bool, with_ids: bool = False) -> LoadedBatch:
        return self.runner.fetch(self._traversal, position, prefetch=prefetch, with_ids=with_ids)


def start_sequence(runner: PipelineRunner, plan: Plan, mode: Mode) -> LocalSequence:
    """Switch a runner to `plan`, and return the sequence of that plan's batches in `mode`."""
    runner.use_plan(plan)
    return LocalSequence(runner, plan.traversal(mode))


class LocalBatchSource:
    """A `BatchSource` whose batches are made by this program's own workers, or on its Dask cluster."""

    def __init__(self, runner: PipelineRunner) -> None:
        self.runner = runner
        self.batch_spec = BatchSpec.of(runner.plan, runner.plan.order)
        self.resized: checkpoint.ResizedEpoch | None = None
        self._description: dict[str, Any] | None = None
        #: The plans for whole epochs, and for the rest of the one that is `resized`. The runner has one at a time.
        self._plan = self._plan_of_rest = runner.plan

    def fetch(self, position: Position, *, prefetch: bool, with_ids: bool = False) -> LoadedBatch:
        plan = self._plan_of_rest if self.resized is not None and self.resized.has(position) else self._plan
        if plan is not self.runner.plan:
            self.runner.use_plan(plan)
        return self.runner.fetch(plan.traversal(Mode.TRAIN), position, prefetch=prefetch, with_ids=with_ids)

    @property
    def pids(self) -> list[int]:
        return self.runner.pids

    def describe(self) -> dict[str, Any]:
        if self._description is None:
            self._description = checkpoint.describe(self._plan)
        return self._description

    def resume(self, state: checkpoint.SavedState, seed: int | None) -> Position:
        """Check that `state` fits. Plan again if the seed changes, or if the state left out shards that are in use."""
        plan = self._plan
        description = self.describe()
        mixture = plan.job_spec.mixture.without(state.left_out, _LEFT_OUT_BEFORE)
        settings = plan.job_spec.settings if seed is None else replace(plan.job_spec.settings, seed=seed)
        is_same = mixture is plan.job_spec.mixture and settings.seed == plan.job_spec.settings.seed
        has_sizes = state.has_sizes(settings.batch_size, settings.world_size)
        if not (is_same and has_sizes) or checkpoint.differs_in_rounds(state, description):
            plan = make_plan(mixture, settings, fixed_turns=has_sizes and not state.has_rounds)
            description = checkpoint.describe(plan)
        if has_sizes:
            checkpoint.require_fit(state, description, len(plan.order), mixture.left_out)
        original = plan
        if state.earlier or not has_sizes:
            first = state.original
            original = original_plan(mixture, settings, first.run, fixed_turns=not first.has_rounds)
            checkpoint.require_fit(first, checkpoint.describe(original), len(original.order), mixture.left_out)
        position, self.resized = resumed_with(state, settings.batch_size, settings.world_size)
        self._plan, self._description = plan, description
        self._plan_of_rest = plan_of_rest(original, settings, self.resized.earlier) if self.resized else plan
        if self._plan_of_rest is not self.runner.plan:
            self.runner.use_plan(self._plan_of_rest)
        self.batch_spec = BatchSpec.of(plan, plan.order).after_resuming(self.resized)
        return position

    def full_pass(self, mode: Mode) -> FullPassSegments:
        full_pass_plan = FullPassPlan(self.runner.plan.job_spec.mixture, mode)
        return FullPassSegments(full_pass_plan.total, full_pass_plan.left_out, self._sequences(full_pass_plan, mode))

    def drain(self) -> None:
        self.runner.drain()

    def take_counters(self) -> tuple[int, dict[str, float]]:
        return self.runner.take_counters()

    def require_open(self) -> None:
        self.runner.require_open()

    def close(self) -> None:
        self.runner.close()

    def _sequences(self, full_pass_plan: FullPassPlan, mode: Mode) -> Generator[BatchSequence]:
        """Yield each segment's batches. Samples other than the loader's own get a second runner while they are read."""
        if full_pass_plan.is_same_samples:
            if self.runner.plan is not self._plan:
                self.runner.use_plan(self._plan)
            yield LocalSequence(self.runner, self.runner.plan.traversal(mode))
            return
        with contextlib.closing(self.runner.another()) as runner:
            for segment in range(len(full_pass_plan)):
                yield start_sequence(runner, full_pass_plan.plan(segment, self.runner.plan.job_spec.settings), mode)
