"""A whole profile: trials with several numbers of workers, and what they show."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensorgen import __version__
from tensorgen.plan.plan import Plan
from tensorgen.tools.profile.baseline import baseline_rate
from tensorgen.tools.profile.compare import VERSION
from tensorgen.tools.profile.trial import Trial, drop_from_page_cache, files_of, run_trial
from tensorgen.tools.profile.verdict import FED, judge
from tensorgen.tools.read_costs import field_facts, shuffle_facts
from tensorgen.util.progress import ProgressBar
from tensorgen_workers.resources import usable_cores

_MOST_WORKERS = 32
# Past this, starting them takes longer than the whole profile.
_MOST_WORKERS_A_CORE = 8
_MOST_PLANNED = 6
# More workers than cores are tried while doubling them gains this much, as it does where they wait for storage.
_WORTH_DOUBLING = 1.5
# However long the starts have taken, a trial gets this much of its even share of the time.
_LEAST_SHARE = 0.5
# No trial is added past so many times the seconds asked for. Workers that wait have the most to gain from more.
_LONGEST, _LONGEST_WAITING = 1.25, 2


@dataclass(frozen=True)
class ProfileOptions:
    seconds: float
    #: None has them chosen.
    workers: Sequence[int] | None = None
    step_seconds: float | None = None
    cold: bool = False
    baseline: bool = False


def profile(plan: Plan, options: ProfileOptions, open_seconds: float) -> dict[str, Any]:
    """`open_seconds` is how long the loader took to make, with its scan."""
    mixture, settings, began = plan.job_spec.mixture, plan.job_spec.settings, time.monotonic()
    planned = _usual_counts(usable_cores()) if options.workers is None else sorted(set(options.workers))
    spare = options.baseline + (options.workers is None)
    even = options.seconds / (len(planned) + spare)
    trials: dict[int, Trial] = {}
    with ProgressBar(
        "Profiling", lambda: (int(min((time.monotonic() - began) / options.seconds, 0.99) * 100), 100)
    ) as bar:
        while planned:
            left = options.seconds - (time.monotonic() - began)
            seconds = max(min(left / (len(planned) + options.baseline), even), even * _LEAST_SHARE)
            workers = planned.pop(0)
            trials[workers] = run_trial(
                mixture, replace(settings, num_workers=workers), seconds, bar.tick, cold=options.cold
            )
            longest = _LONGEST_WAITING if trials[workers].is_waiting else _LONGEST
            if not planned and options.workers is None and time.monotonic() - began < longest * options.seconds:
                planned = _next_count(trials, options.step_seconds)
        if options.baseline and options.cold:
            drop_from_page_cache(files_of(mixture))
        baseline = baseline_rate(plan, even, one_epoch=options.cold) if options.baseline else None
    ordered = [trials[workers] for workers in sorted(trials)]
    fields, shuffle = field_facts(plan), shuffle_facts(plan)
    return {
        "version": VERSION,
        "tensorgen": __version__,
        "data": str(mixture),
        "batch_size": settings.batch_size,
        "cores": usable_cores(),
        "cold": options.cold,
        "open_seconds": open_seconds,
        **judge(plan, ordered, fields, shuffle, options.step_seconds, cold=options.cold),
        "direct_share": sum(field["direct"] for field in fields) / len(fields),
        "fields": fields,
        "shuffle": shuffle,
        "baseline_samples_per_second": baseline,
        "trials": [trial.to_json() for trial in ordered],
    }


def _usual_counts(cores: int) -> list[int]:
    most = min(cores, _MOST_WORKERS)
    counts = sorted({most, *(2**power for power in range(1, most.bit_length()))} - {1})
    return [0, 1, *counts[2 - _MOST_PLANNED :]]


def _next_count(trials: dict[int, Trial], step: float | None) -> list[int]:
    """One more trial, if it could change the advice."""
    counts = sorted(trials)
    feeding = [] if step is None else [count for count in counts if trials[count].wait_share(step) <= FED]
    if feeding and step is not None:
        fewer = max((count for count in counts if count < feeding[0]), default=0)
        guess = min(max(math.ceil(fewer * trials[fewer].batch_seconds / step), fewer + 1), feeding[0] - 1)
        return [guess] if fewer and guess not in trials else []
    last, before = trials[counts[-1]], trials[counts[-2]]
    gained = last.samples_per_second >= _WORTH_DOUBLING * before.samples_per_second or last.workers == 1
    more = 2 * last.workers
    if last.is_waiting:  # They scale in proportion, so there is no need to try each step.
        more = 2 * more if step is None else max(math.ceil(last.workers * last.batch_seconds / step), last.workers + 1)
    most = min(_MOST_WORKERS, _MOST_WORKERS_A_CORE * usable_cores())
    return [min(more, most)] if gained and last.workers < most else []
