"""Running a whole profile: choosing the numbers of workers to try, a trial for each, and the report."""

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
from tensorgen.tools.profile.verdict import judge
from tensorgen.tools.profile.worker_advice import MOST_WORKERS, TOLERABLE_WAIT_SHARE, most_workers
from tensorgen.tools.read_costs import field_facts, shuffle_facts
from tensorgen.util.progress import ProgressBar
from tensorgen_workers.resources import usable_cores

# How many trials are planned at the start. More may follow from their results.
_MOST_PLANNED = 6
# More workers than cores are tried while doubling them gains this much, as it does where they wait for storage.
_WORTH_DOUBLING = 1.5
# However long the starts have taken, a trial gets this much of its even share of the time.
_LEAST_SHARE = 0.5
# No trial is added past so many times the seconds asked for. Workers that wait have the most to gain from more.
_LONGEST, _LONGEST_WAITING = 1.25, 2


@dataclass(frozen=True)
class ProfileOptions:
    """The settings of one `tensorgen profile`, which the command takes from its flags."""

    #: About how long all the trials together should take.
    seconds: float
    #: The numbers of workers to try. With None, they are chosen from the cores and the results.
    workers: Sequence[int] | None = None
    #: How long the trainer takes for a batch, if the report is to say how much it would wait.
    step_seconds: float | None = None
    #: Whether to drop the files from the page cache before each trial.
    cold: bool = False
    #: Whether to time a plain h5py loop as well.
    baseline: bool = False


def profile(plan: Plan, options: ProfileOptions, open_seconds: float) -> dict[str, Any]:
    """Run the trials, and return the report. `open_seconds` is how long the loader took to make, with its scan."""
    mixture, settings = plan.job_spec.mixture, plan.job_spec.settings
    began = time.monotonic()
    planned = _usual_counts(usable_cores()) if options.workers is None else sorted(set(options.workers))
    # Time is set aside for the baseline, and for one trial that the results may call for.
    baseline_runs = 1 if options.baseline else 0
    spare_runs = 1 if options.workers is None else 0
    even_share = options.seconds / (len(planned) + baseline_runs + spare_runs)
    trials: dict[int, Trial] = {}

    def progress() -> tuple[int, int]:
        share = (time.monotonic() - began) / options.seconds
        return int(min(share, 0.99) * 100), 100

    with ProgressBar("Profiling", progress) as bar:
        while planned:
            seconds_left = options.seconds - (time.monotonic() - began)
            seconds = max(min(seconds_left / (len(planned) + baseline_runs), even_share), even_share * _LEAST_SHARE)
            workers = planned.pop(0)
            trials[workers] = run_trial(
                mixture, replace(settings, num_workers=workers), seconds, bar.tick, cold=options.cold
            )
            overrun_factor = _LONGEST_WAITING if trials[workers].is_waiting else _LONGEST
            if not planned and options.workers is None and time.monotonic() - began < overrun_factor * options.seconds:
                planned = _next_count(trials, options.step_seconds)
        if options.baseline and options.cold:
            drop_from_page_cache(files_of(mixture))
        baseline = baseline_rate(plan, even_share, one_epoch=options.cold) if options.baseline else None
    ordered = [trials[workers] for workers in sorted(trials)]
    fields = field_facts(plan)
    shuffle = shuffle_facts(plan)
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
    """Return the numbers of workers to try first: 0, 1, the largest few powers of two, and one for each core."""
    most = min(cores, MOST_WORKERS)
    counts = sorted({most, *(2**power for power in range(1, most.bit_length()))} - {1})
    room = _MOST_PLANNED - 2
    return [0, 1, *counts[-room:]]


def _next_count(trials: dict[int, Trial], step_seconds: float | None) -> list[int]:
    """Return one more number of workers to try if that could change the advice, or else an empty list."""
    if step_seconds is not None:
        enough = [count for count, trial in trials.items() if trial.wait_share(step_seconds) <= TOLERABLE_WAIT_SHARE]
        if enough:
            return _smaller_count(trials, min(enough), step_seconds)
    return _larger_count(trials, step_seconds)


def _smaller_count(trials: dict[int, Trial], enough: int, step_seconds: float) -> list[int]:
    """Estimate the fewest workers that keep up with the trainer, between `enough` and the most that did not."""
    too_few = max((count for count in trials if count < enough), default=0)
    estimate = math.ceil(too_few * trials[too_few].batch_seconds / step_seconds)
    estimate = min(max(estimate, too_few + 1), enough - 1)
    return [estimate] if too_few and estimate not in trials else []


def _larger_count(trials: dict[int, Trial], step_seconds: float | None) -> list[int]:
    """Propose more workers than any trial has had, if the last increase gained enough."""
    counts = sorted(trials)
    previous, last = trials[counts[-2]], trials[counts[-1]]
    gained = last.samples_per_second >= _WORTH_DOUBLING * previous.samples_per_second or last.workers == 1
    # Workers that wait scale in proportion, so there is no need to try each doubling.
    if not last.is_waiting:
        proposed = 2 * last.workers
    elif step_seconds is None:
        proposed = 4 * last.workers
    else:
        proposed = max(math.ceil(last.workers * last.batch_seconds / step_seconds), last.workers + 1)
    most = most_workers()
    # Workers that lack cores gain only what they take from other programs.
    is_worthwhile = gained and (last.is_waiting or last.workers == 1 or not last.lacks_cores)
    return [min(proposed, most)] if is_worthwhile and last.workers < most else []
