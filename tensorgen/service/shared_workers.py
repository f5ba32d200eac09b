"""What a server's clients share: the workers, the jobs that those have loaded, and the lasting stores."""

from __future__ import annotations

from typing import NamedTuple

from tensorgen.batching.job import BatchJob
from tensorgen.errors import ConfigError
from tensorgen.pipeline.runner import local_engine
from tensorgen.pipeline.shared_caches import SharedCaches
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.plan import Plan, make_plan
from tensorgen.plan.requirements import require_fit
from tensorgen.plan.segments import FullPassPlan
from tensorgen.plan.tasks import Mode
from tensorgen.service.requests import VIEWS, ClientSettings
from tensorgen_workers.scheduler import ClientQueue, FairScheduler


class SessionPlan(NamedTuple):
    """What a client's choice comes to."""

    plan: Plan
    mode: Mode
    itinerary: FullPassPlan | None
    lane: ClientQueue
    commons: SharedCaches


class SharedWorkers:
    """The first job is the recipe's own. A tour over other samples than those adds one for each leg."""

    def __init__(self, recipe: JobSpec) -> None:
        self.engine = local_engine(recipe.settings)
        self.sharing = FairScheduler(self.engine)
        self._recipe = recipe
        self._itineraries: dict[Mode, FullPassPlan] = {}
        self._jobs: dict[tuple[Mode, int], tuple[int, SharedCaches]] = {}
        try:
            self._job((Mode.TRAIN, 0), recipe)
        except BaseException:
            self.engine.close()
            raise

    @property
    def lasting_bytes(self) -> int:
        return sum(commons.bytes for _, commons in self._jobs.values())

    def keep(self) -> None:
        """Have the stores of the recipe's own samples outlast the clients that use them now."""
        self._jobs[Mode.TRAIN, 0][1].keep()

    def assign(self, choice: ClientSettings) -> SessionPlan:
        samples, mode, itinerary = self._recipe.samples, VIEWS[choice.view], None
        settings = choice.applied_to(self._recipe.settings)
        require_fit(samples, settings)
        if mode != Mode.TRAIN:
            itinerary = self._itineraries[mode] = self._itineraries.get(mode) or FullPassPlan(samples, mode)
        if choice.leg >= (legs := len(itinerary) if itinerary else 1):
            raise ConfigError(f"leg must be below {legs}.")
        if itinerary is None or itinerary.is_own:
            key, plan = (Mode.TRAIN, 0), make_plan(samples, settings)
        else:
            key, plan = (mode, choice.leg), itinerary.plan(choice.leg, settings)
        job, commons = self._job(key, plan.recipe)
        return SessionPlan(plan, mode, itinerary, ClientQueue(self.sharing, job), commons)

    def _job(self, key: tuple[Mode, int], recipe: JobSpec) -> tuple[int, SharedCaches]:
        if key not in self._jobs:
            job = self.sharing.add(BatchJob.to_send(recipe))
            self._jobs[key] = job, SharedCaches(ClientQueue(self.sharing, job))
        return self._jobs[key]
