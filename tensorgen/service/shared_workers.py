"""What a server's clients share: the workers, the jobs that those have loaded, and each job's caches."""

from __future__ import annotations

from typing import NamedTuple

from tensorgen.batching.job import BatchJob
from tensorgen.errors import ConfigError
from tensorgen.pipeline.runner import local_engine
from tensorgen.pipeline.shared_caches import SharedCaches
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.plan import Plan, make_plan
from tensorgen.plan.requirements import require_batchable
from tensorgen.plan.resizing import original_plan, plan_of_rest
from tensorgen.plan.segments import FullPassPlan
from tensorgen.plan.tasks import Mode
from tensorgen.service.requests import FIXED_TURNS, VIEWS, ClientSettings
from tensorgen.util.user_modules import SourceSnapshot
from tensorgen_workers.scheduler import ClientQueue, FairScheduler

# A job is known by its mode and segment. This one reads the recipe's own samples, in any mode.
_RECIPE_JOB = (Mode.TRAIN, 0)


class SessionPlan(NamedTuple):
    """All that a `Session` is made from: the plan for a client's settings, and its access to the shared workers."""

    plan: Plan
    mode: Mode
    #: None where the client reads epochs.
    full_pass: FullPassPlan | None
    queue: ClientQueue
    shared_caches: SharedCaches


class SharedWorkers:
    """A server's workers, with the jobs that they have loaded and the shared caches of each.

    The first job is for the recipe's own samples. A full pass over other samples adds a job for each segment.
    """

    def __init__(self, job_spec: JobSpec, user_source: SourceSnapshot) -> None:
        self.engine = local_engine(job_spec.settings)
        self.scheduler = FairScheduler(self.engine)
        self._job_spec = job_spec
        self._user_source = user_source
        self._full_pass_plans: dict[Mode, FullPassPlan] = {}
        self._jobs: dict[tuple[Mode, int], tuple[int, SharedCaches]] = {}
        try:
            self._load_once(_RECIPE_JOB, job_spec)
        except BaseException:
            self.engine.close()
            raise

    @property
    def cache_bytes(self) -> int:
        return sum(shared_caches.bytes for _, shared_caches in self._jobs.values())

    def keep_caches(self) -> None:
        """Have the caches of the recipe's own samples outlast the clients that use them now."""
        _, shared_caches = self._jobs[_RECIPE_JOB]
        shared_caches.keep()

    def plan_session(self, client_settings: ClientSettings) -> SessionPlan:
        """Check a client's settings, plan its batches, and have the workers load the job for them."""
        mixture = self._job_spec.mixture
        mode = VIEWS[client_settings.view]
        settings = client_settings.applied_to(self._job_spec.settings)
        require_batchable(mixture, settings)
        full_pass_plan = None
        if mode != Mode.TRAIN:
            full_pass_plan = self._full_pass_plans.get(mode) or FullPassPlan(mixture, mode)
            self._full_pass_plans[mode] = full_pass_plan
        segments = len(full_pass_plan) if full_pass_plan else 1
        if client_settings.segment >= segments:
            raise ConfigError(f"leg must be below {segments}.")
        key, earlier, fixed_turns = _RECIPE_JOB, client_settings.earlier, client_settings.view == FIXED_TURNS
        if earlier:
            plan = plan_of_rest(
                original_plan(mixture, settings, earlier[0], fixed_turns=fixed_turns), settings, earlier
            )
        elif full_pass_plan is None or full_pass_plan.is_same_samples:
            plan = make_plan(mixture, settings, fixed_turns=fixed_turns)
        else:
            key = (mode, client_settings.segment)
            plan = full_pass_plan.plan(client_settings.segment, settings)
        job, shared_caches = self._load_once(key, plan.job_spec)
        return SessionPlan(plan, mode, full_pass_plan, ClientQueue(self.scheduler, job), shared_caches)

    def _load_once(self, key: tuple[Mode, int], job_spec: JobSpec) -> tuple[int, SharedCaches]:
        """A job's number in the scheduler, and its caches. The workers load it when it is first asked for."""
        if key not in self._jobs:
            job = self.scheduler.add(BatchJob.to_send(job_spec, self._user_source))
            self._jobs[key] = job, SharedCaches(ClientQueue(self.scheduler, job))
        return self._jobs[key]
