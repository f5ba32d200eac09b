"""From trials to the bottleneck, its cure in plain words, and settings to paste."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorgen.errors import ConfigError
from tensorgen.plan.plan import Plan, make_plan
from tensorgen.tools.profile.trial import Trial
from tensorgen.tools.profile.wording import rate
from tensorgen.tools.ragged import has_sequences
from tensorgen.tools.read_costs import WELL_MIXED, shuffle_facts
from tensorgen.util.counters import DECODE, HANDOVER, OPEN, READ, TRANSFORM
from tensorgen.util.sizes import GiB, MiB
from tensorgen_workers.resources import usable_cores, usable_memory

#: A trainer that waits no more than this share of its time counts as fed.
FED = 0.05

# Fewer workers are advised where they give this share of the best rate.
_NEAR_BEST = 0.95
_MUCH_WASTE = 2
_SMALL_BATCH_BYTES = 1 * MiB
_USUAL_BATCH, _MANY_TRANSFORMED, _MOST_DOUBLINGS = 32, 16, 3
_DOINGS = {
    OPEN: "Opening and checking files",
    READ: "Reading",
    DECODE: "Decompressing chunks",
    TRANSFORM: "Transforming samples",
    HANDOVER: "Handing batches over",
}


def judge(
    plan: Plan,
    trials: Sequence[Trial],
    fields: list[dict[str, Any]],
    shuffle: dict[str, Any],
    step: float | None,
    *,
    cold: bool,
) -> dict[str, Any]:
    best = max(trials, key=lambda trial: trial.samples_per_second)
    # Without workers nothing is made during the trainer's step, so that is advised only where it is all there is.
    helped = [trial for trial in trials if trial.workers] or list(trials)
    top = max(trial.samples_per_second for trial in helped)
    advised = next(trial for trial in helped if trial.samples_per_second >= _NEAR_BEST * top)
    total = sum(best.stage_seconds.values()) or 1
    shares = {stage: seconds / total for stage, seconds in best.stage_seconds.items()}
    bottleneck = HANDOVER if _trainer_is_the_limit(best) else max(shares, key=shares.__getitem__)
    verdict, pacing = [], None
    settings: dict[str, str | int] = {}
    if step is not None:
        feeding = next((trial for trial in trials if trial.wait_share(step) <= FED), None)
        advised = feeding or min(trials, key=lambda trial: trial.wait_share(step))
        bottleneck = "none" if feeding else bottleneck
        pacing = {
            "step_ms": step * 1000,
            "wait_share": advised.wait_share(step),
            "fewest_workers": feeding and feeding.workers,
            "wait_share_by_workers": {str(trial.workers): trial.wait_share(step) for trial in trials},
        }
        verdict.append(_pacing(advised, step, fed=feeding is not None))
    if bottleneck != "none":
        verdict.append(f"{_DOINGS[bottleneck]} is the bottleneck: it takes {shares[bottleneck]:.0%} of the work.")
        verdict += _cures(bottleneck, plan, best, fields, cold=cold) + _scaling(trials, best)
    if bottleneck == HANDOVER and _has_small_batches(plan, best):
        settings["batch_size"] = _batch_size(plan, best)
    if bottleneck in (OPEN, DECODE) or (bottleneck == READ and _has_functions(plan, cached=True)):
        settings |= _cache(plan, verdict)
    if shuffle["kind"] == "windows" and shuffle["mixing"] < WELL_MIXED:
        settings |= _buffer(plan, verdict)
    return {
        "samples_per_second": best.samples_per_second,
        "noise": best.noise,
        "best_workers": best.workers,
        "bottleneck": bottleneck,
        "stages": shares,
        "decoded_per_delivered": best.decoded_per_delivered,
        "trainer": pacing,
        "verdict": verdict,
        "settings": {"num_workers": advised.workers, **settings},
    }


def workers_in_words(count: int) -> str:
    return f"{count or 'no'} worker{'s' * (count != 1)}"


def _trainer_is_the_limit(trial: Trial) -> bool:
    """One process takes every batch. Where that is busy and the workers are not, more of them cannot help."""
    working = (sum(trial.stage_seconds.values()) / trial.seconds - trial.trainer_cpu) / max(trial.workers, 1)
    return bool(trial.workers) and trial.trainer_cpu > 0.8 and working < 0.6


def _pacing(trial: Trial, step: float, *, fed: bool) -> str:
    waits = f"a trainer with steps of {step * 1000:g} ms would wait {trial.wait_share(step):.0%} of its time"
    if fed:
        return f"The loader keeps up. With {workers_in_words(trial.workers)}, the fewest that feed it, {waits}."
    at_best = f"At best, with {workers_in_words(trial.workers)}, {waits}."
    # The hand-over is done in the trainer's own time, however many workers there are.
    handover = min(trial.trainer_cpu, 1) * trial.batch_seconds
    at_work = trial.workers if trial.is_waiting else min(trial.workers, usable_cores())
    needed = math.ceil(at_work * trial.batch_seconds / (step + handover))
    if not needed > trial.workers > 0 or _trainer_is_the_limit(trial):
        return at_best
    how = "which mostly wait and so can share cores" if trial.is_waiting else "each with a core"
    least = handover / (handover + step)
    rest = f" Taking over the batches would still cost it up to {least:.0%}." * (least > FED)
    return f"{at_best} It would take about {needed:,} workers, {how}.{rest}"


def _has_functions(plan: Plan, *, cached: bool = False) -> bool:
    sources = [source for sample_set in plan.job_spec.mixture.sample_sets for source in sample_set.sources]
    return any(source.function is not None and (source.dense or not cached) for source in sources)


def _cures(stage: str, plan: Plan, best: Trial, fields: list[dict[str, Any]], *, cold: bool) -> list[str]:
    slow = ", ".join(repr(field["name"]) for field in fields if not field["direct"])
    if stage == OPEN:
        return ["Each file gives too little for what it costs to visit. `tensorgen repack` joins them into shards."]
    if stage == READ and _has_functions(plan):
        return ["That includes your read functions. A declared Field is read directly, which is far quicker."]
    if stage == READ:
        waiting = cold or (
            best.processes and max(each["cpu"] for each in best.processes) < 0.5 and best.workers <= usable_cores()
        )
        if waiting:
            return [
                "The storage sets the pace. Copy the files to a quicker disk, or repack them with gzip to read less."
            ]
        if any(has_sequences(plan.job_spec.mixture, leaf) for leaf in range(len(plan.job_spec.mixture.specs))):
            return [
                "Rows of varying length are read through h5py, and padded one by one. Give their Field a fixed shape, "
                "and `tensorgen repack` that recipe: it writes what the direct reader takes."
            ]
        if slow:
            return [f"h5py has to read {slow}. `tensorgen repack` writes what the direct reader takes."]
        return ["It is plain copying, so only fewer bytes are quicker: a smaller stored type, or Field(part=...)."]
    if stage == DECODE:
        cures = ["`tensorgen repack --compression none` removes it, for more disk."]
        if best.decoded_per_delivered >= _MUCH_WASTE:
            cures.insert(
                0,
                f"The chunks do not fit the samples: {best.decoded_per_delivered:.1f} bytes are decoded "
                f"for each one delivered.",
            )
        return cures + [f"h5py has to decode {slow}, more slowly than the direct reader does gzip."] * bool(slow)
    if stage == TRANSFORM:
        by_sample = " A batch_transform does for a whole batch what a transform does for one sample." * bool(
            plan.job_spec.settings.transform
        )
        return [
            f"Make your functions quicker, move their work into the model, or do what never changes once, "
            f"beforehand.{by_sample}"
        ]
    cures = []
    if plan.job_spec.settings.transform is not None:
        cures.append(
            "With a transform, each sample is taken out of its batch, and what it returns is copied and stacked. "
            "A batch_transform is called once for the whole batch, and saves that."
        )
    if _has_small_batches(plan, best):
        cures.append("Each batch has a fixed cost, and these are small. A larger batch_size spreads it.")
    elif _batch_bytes(best) >= _SMALL_BATCH_BYTES:
        cures.append(
            "What a transform returns is copied. Return smaller arrays, and widen types or repeat values in the model."
        )
    return cures or ["Each field of a sample has a fixed cost. Stack small ones, as in Field(['a', 'b'])."]


def _batch_bytes(trial: Trial) -> float:
    return trial.megabytes_per_second * 1e6 * trial.batch_seconds


def _has_small_batches(plan: Plan, best: Trial) -> bool:
    """Whether larger ones would help. With a transform, the cost of each sample soon outweighs that of a batch."""
    settings = plan.job_spec.settings
    by_sample = settings.transform is not None and settings.batch_size >= _MANY_TRANSFORMED
    return not by_sample and _batch_bytes(best) < _SMALL_BATCH_BYTES and _batch_size(plan, best) > settings.batch_size


def _batch_size(plan: Plan, best: Trial) -> int:
    """A few doublings at most, since it changes how a model learns."""
    doublings = math.ceil(math.log2(_SMALL_BATCH_BYTES / max(_batch_bytes(best), 1)))
    size = plan.job_spec.settings.batch_size << min(max(doublings, 1), _MOST_DOUBLINGS)
    return min(max(size, _USUAL_BATCH if doublings > _MOST_DOUBLINGS else 0), len(plan.job_spec.mixture))


def _scaling(trials: Sequence[Trial], best: Trial) -> list[str]:
    if best is trials[-1] and best.is_waiting:
        cpu = sum(each["cpu"] for each in best.processes) / best.workers
        each = best.samples_per_second / best.workers
        return [
            f"The workers mostly wait, and use {cpu:.0%} of a core each. So more of them should help, even past the "
            f"{usable_cores()} cores: each gives about {rate(each)} samples a second."
        ]
    fewer = [trial for trial in trials if 0 < trial.workers < best.workers]
    if best is not trials[-1] or not fewer or best.samples_per_second < 1.3 * fewer[-1].samples_per_second:
        return []
    busy = sum(each["cpu"] for each in best.processes) + best.trainer_cpu > 0.8 * usable_cores()
    return [
        f"All {usable_cores()} cores are busy, and more would help." if busy else "More workers should help further."
    ]


def _size(size: int) -> str:
    return f"{-(-size // GiB)}GiB" if size > 4 * GiB else f"{-(-size // MiB)}MiB"


def _cache(plan: Plan, verdict: list[str]) -> dict[str, str]:
    """The size that would hold all that can be cached, if it is not held already and there is room."""
    needed = 0
    for component in plan.components:
        sources = [component.selection.sample_set.sources[number] for number in component.cached_sources]
        needed += len(component.selection) * sum(source.sample_bytes for source in sources)
        needed += (
            0 if component.block_plan.shuffled is None else int(component.sizes(component.block_plan.shuffled).sum())
        )
    size = needed + needed // 50
    if needed <= plan.job_spec.settings.cache_size or size > usable_memory() // 2:
        return {}
    verdict.append(f"The samples fit in memory, so cache_size={_size(size)!r} saves this work after the first epoch.")
    return {"cache_size": _size(size)}


def _buffer(plan: Plan, verdict: list[str]) -> dict[str, str]:
    settings = plan.job_spec.settings
    size = 1 << max(settings.shuffle_buffer, MiB // 2).bit_length()
    while size <= usable_memory() // 2:
        try:
            mixing = shuffle_facts(make_plan(plan.job_spec.mixture, replace(settings, shuffle_buffer=size)))["mixing"]
        except ConfigError:
            break
        if mixing >= (1 + WELL_MIXED) / 2:
            verdict.append(
                f"The shuffle mixes poorly. shuffle_buffer={_size(size)!r} mends that, as does `tensorgen repack`."
            )
            return {"shuffle_buffer": _size(size)}
        size *= 2
    verdict.append(
        "The shuffle mixes poorly, and memory is too small for a buffer that mends it. Use `tensorgen repack`."
    )
    return {}
