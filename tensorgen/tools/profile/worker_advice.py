"""How many workers a profile advises. The number and the sentences that lead to it are made together, so they agree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensorgen.tools.profile.trial import Trial
from tensorgen.tools.profile.wording import rate, workers_in_words
from tensorgen_workers.resources import usable_cores

#: The loader keeps up with a trainer that waits no more than this share of its time.
TOLERABLE_WAIT_SHARE = 0.05
MOST_WORKERS = 32

# Past this, starting them takes longer than the whole profile.
_MOST_WORKERS_A_CORE = 8
# Fewer workers are advised where they give this share of the best rate.
_NEAR_BEST = 0.95
# The last increase of the workers has paid if it multiplied the rate by this.
_CLEAR_GAIN = 1.3


class WorkerAdvice(NamedTuple):
    """A value for `num_workers`, and the sentences of the verdict that explain it."""

    num_workers: int
    sentences: list[str]


def most_workers() -> int:
    """Return the most workers that are tried or advised, even where they mostly wait."""
    return min(MOST_WORKERS, _MOST_WORKERS_A_CORE * usable_cores())


def for_the_best_rate(trials: Sequence[Trial], best: Trial) -> WorkerAdvice:
    """Advise the fewest workers that come close to the best rate, or more than were tried if those should help."""
    # Without workers nothing is made during the trainer's step, so that is advised only where it is all there is.
    candidates = [trial for trial in trials if trial.workers] or list(trials)
    best_rate = max(trial.samples_per_second for trial in candidates)
    count = next(trial.workers for trial in candidates if trial.samples_per_second >= _NEAR_BEST * best_rate)
    if count != best.workers:
        reason = (
            "is about as quick" if best.workers else "prefetches during the trainer's step, which num_workers=0 cannot"
        )
        return WorkerAdvice(count, [f"num_workers={count} {reason}."])
    if best is not trials[-1]:
        return WorkerAdvice(count, [])
    if best.is_waiting and count < most_workers():
        more = min(2 * count, most_workers())
        sentence = (
            f"The workers mostly wait, and use {best.worker_cpu / count:.0%} of a core each. So more of them should "
            f"help, even past the {usable_cores()} cores: each gives about {rate(best_rate / count)} samples a second. "
            f"Try num_workers={more}."
        )
        return WorkerAdvice(more, [sentence])
    fewer = candidates[:-1]
    if not fewer or best.lacks_cores or best_rate < _CLEAR_GAIN * fewer[-1].samples_per_second:
        return WorkerAdvice(count, [])
    if best.worker_cpu + best.trainer_cpu > 0.8 * usable_cores():
        return WorkerAdvice(count, [f"All {usable_cores()} cores are busy, and more cores would help."])
    more = min(2 * count, usable_cores())
    if more <= count:
        return WorkerAdvice(count, [])
    return WorkerAdvice(more, [f"More workers should help further. Try num_workers={more}."])


def for_a_trainer(trial: Trial, step_seconds: float, most_tried: int) -> WorkerAdvice:
    """Advise the workers of the trial that feeds a trainer best, or more than were tried if they mostly wait."""
    wait_share, count = trial.wait_share(step_seconds), trial.workers
    waits = f"a trainer with steps of {step_seconds * 1000:g} ms would wait {wait_share:.0%} of its time"
    if wait_share <= TOLERABLE_WAIT_SHARE:
        return WorkerAdvice(
            count, [f"The loader keeps up. With {workers_in_words(count)}, the fewest that are enough, {waits}."]
        )
    text = f"At best, with {workers_in_words(count)}, {waits}."
    # The hand-over is done in the trainer's own time, however many workers there are.
    handover_seconds = min(trial.trainer_cpu, 1) * trial.batch_seconds
    workers_at_work = count if trial.is_waiting else min(count - trial.queued_workers, usable_cores())
    needed = math.ceil(workers_at_work * trial.batch_seconds / (step_seconds + handover_seconds))
    if not count or needed <= count or trial.trainer_is_the_limit:
        return WorkerAdvice(count, [text])
    how = "which mostly wait and so can share cores" if trial.is_waiting else "each with a core"
    text += f" It would take about {needed:,} workers, {how}."
    least_wait_share = handover_seconds / (handover_seconds + step_seconds)
    if least_wait_share > TOLERABLE_WAIT_SHARE:
        text += (
            f" Even then, the trainer would spend up to {least_wait_share:.0%} of its time receiving batches from the "
            "workers."
        )
    possible = min(needed, most_workers())
    if trial.is_waiting and count == most_tried and possible > count:
        return WorkerAdvice(possible, [f"{text} On this machine, try num_workers={possible}."])
    return WorkerAdvice(count, [f"{text} Of those tried, num_workers={count} is the best."])


def other_work(best: Trial) -> list[str]:
    """Return a sentence if other programs kept the workers from the cores, or else an empty list."""
    if not best.lacks_cores or best.worker_cpu + best.trainer_cpu > 0.75 * usable_cores():
        return []
    return [
        f"The machine is busy with other work: the workers had no core for {best.queued_workers / best.workers:.0%} "
        "of their time. The rates are lower than on an idle machine, and more workers would only share the same cores."
    ]
