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
    full_pass: FullPassPlan | None
    queue: ClientQueue
    shared_caches: SharedCaches


class SharedWorkers:
    """The first job is the recipe's own. A tour over other samples than those adds one for each leg."""

    def __init__(self, job_spec: JobSpec) -> None:
        self.engine = local_engine(job_spec.settings)
        self.scheduler = FairScheduler(self.engine)
        self._job_spec = job_spec
        self._full_pass_plans: dict[Mode, FullPassPlan] = {}
        self._jobs: dict[tuple[Mode, int], tuple[int, SharedCaches]] = {}
        try:
            self._job((Mode.TRAIN, 0), job_spec)
        except BaseException:
            self.engine.close()
            raise

    @property
    def lasting_bytes(self) -> int:
        return sum(shared_caches.bytes for _, shared_caches in self._jobs.values())

    def keep(self) -> None:
        """Have the stores of the recipe's own samples outlast the clients that use them now."""
        self._jobs[Mode.TRAIN, 0][1].keep()

    def plan_session(self, client_settings: ClientSettings) -> SessionPlan:
        samples, mode, full_pass_plan = self._job_spec.mixture, VIEWS[client_settings.view], None
        settings = client_settings.applied_to(self._job_spec.settings)
        require_fit(samples, settings)
        if mode != Mode.TRAIN:
            full_pass_plan = self._full_pass_plans[mode] = self._full_pass_plans.get(mode) or FullPassPlan(
                samples, mode
            )
        if client_settings.segment >= (segments := len(full_pass_plan) if full_pass_plan else 1):
            raise ConfigError(f"leg must be below {segments}.")
        if full_pass_plan is None or full_pass_plan.is_same_samples:
            key, plan = (Mode.TRAIN, 0), make_plan(samples, settings)
        else:
            key, plan = (mode, client_settings.segment), full_pass_plan.plan(client_settings.segment, settings)
        job, shared_caches = self._job(key, plan.job_spec)
        return SessionPlan(plan, mode, full_pass_plan, ClientQueue(self.scheduler, job), shared_caches)

    def _job(self, key: tuple[Mode, int], job_spec: JobSpec) -> tuple[int, SharedCaches]:
        if key not in self._jobs:
            job = self.scheduler.add(BatchJob.to_send(job_spec))
            self._jobs[key] = job, SharedCaches(ClientQueue(self.scheduler, job))
        return self._jobs[key]
