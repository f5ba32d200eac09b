"""The verdict of a profile: the bottleneck that its trials show, its cure in plain words, and settings to paste."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tensorgen import kernels
from tensorgen.errors import ConfigError
from tensorgen.plan.plan import Plan, make_plan
from tensorgen.tools.profile.network import NETWORK, network_cures
from tensorgen.tools.profile.trial import Trial
from tensorgen.tools.profile.worker_advice import TOLERABLE_WAIT_SHARE, for_a_trainer, for_the_best_rate, other_work
from tensorgen.tools.ragged import has_sequences
from tensorgen.tools.read_costs import WELL_MIXED, shuffle_facts
from tensorgen.util.counters import DECODE, HANDOVER, OPEN, READ, TRANSFORM
from tensorgen.util.sizes import GiB, MiB
from tensorgen_workers.resources import usable_cores, usable_memory

# Chunks are said not to fit the samples from so many bytes decoded for each one delivered.
_MUCH_WASTE = 2
_SMALL_BATCH_BYTES = 1 * MiB
_USUAL_BATCH = 32
_MOST_DOUBLINGS = 3
# With a transform, batches of so many samples gain little from being larger.
_MANY_TRANSFORMED = 16
_PHASE_DESCRIPTIONS = {
    OPEN: "Opening and checking files",
    READ: "Reading",
    DECODE: "Decompressing chunks",
    TRANSFORM: "Transforming samples",
    HANDOVER: "Handing batches over",
    NETWORK: "Waiting for the network",
}


def judge(
    plan: Plan,
    trials: Sequence[Trial],
    fields: list[dict[str, Any]],
    shuffle: dict[str, Any],
    step_seconds: float | None,
    *,
    cold: bool,
) -> dict[str, Any]:
    """Return the report's entries on the best rate, the bottleneck and what to change.

    `trials` are in order of their numbers of workers. `fields` and `shuffle` are from `field_facts` and
    `shuffle_facts`. With `step_seconds`, the advice is for a trainer that takes so long for a batch.
    """
    best = max(trials, key=lambda trial: trial.samples_per_second)
    total_seconds = sum(best.stage_seconds.values()) or 1
    shares = {phase: seconds / total_seconds for phase, seconds in best.stage_seconds.items()}
    causes = shares
    if best.network is not None:  # Its waits are a part of reading.
        causes = shares | {NETWORK: best.network.wait_share, READ: shares[READ] - best.network.wait_share}
    bottleneck = HANDOVER if best.trainer_is_the_limit else max(causes, key=causes.__getitem__)
    verdict: list[str] = []
    trainer_report = None
    if step_seconds is None:
        workers = for_the_best_rate(trials, best)
    else:
        keeping_up = next((trial for trial in trials if trial.wait_share(step_seconds) <= TOLERABLE_WAIT_SHARE), None)
        advised = keeping_up or min(trials, key=lambda trial: trial.wait_share(step_seconds))
        if keeping_up is not None:
            bottleneck = "none"
        trainer_report = {
            "step_ms": step_seconds * 1000,
            "wait_share": advised.wait_share(step_seconds),
            "fewest_workers": None if keeping_up is None else keeping_up.workers,
            "wait_share_by_workers": {str(trial.workers): trial.wait_share(step_seconds) for trial in trials},
        }
        workers = for_a_trainer(advised, step_seconds, trials[-1].workers)
        verdict += workers.sentences
    if bottleneck != "none":
        verdict.append(
            f"{_PHASE_DESCRIPTIONS[bottleneck]} is the bottleneck: it takes {causes[bottleneck]:.0%} of the work."
        )
        verdict += _cures(bottleneck, plan, best, fields, cold=cold)
    if step_seconds is None:
        verdict += workers.sentences
    verdict += other_work(best)
    settings: dict[str, str | int] = {"num_workers": workers.num_workers}
    if bottleneck == HANDOVER and _has_small_batches(plan, best):
        settings["batch_size"] = _advised_batch_size(plan, best)
    if bottleneck in (OPEN, DECODE, NETWORK) or (bottleneck == READ and _has_functions(plan, cacheable=True)):
        settings |= _advise_cache(plan, verdict)
    if shuffle["kind"] == "windows" and shuffle["mixing"] < WELL_MIXED:
        settings |= _advise_shuffle_buffer(plan, verdict)
    return {
        "samples_per_second": best.samples_per_second,
        "noise": best.noise,
        "best_workers": best.workers,
        "bottleneck": bottleneck,
        "kernels": kernels.KIND,
        "stages": shares,
        "decoded_per_delivered": best.decoded_per_delivered,
        "trainer": trainer_report,
        "verdict": verdict,
        "settings": settings,
    }


def _has_functions(plan: Plan, *, cacheable: bool = False) -> bool:
    """Whether a function reads any field. With `cacheable`, only those count whose values the cache can hold."""
    sources = [source for sample_set in plan.job_spec.mixture.sample_sets for source in sample_set.sources]
    return any(source.function is not None and (source.dense or not cacheable) for source in sources)


def _cures(phase: str, plan: Plan, best: Trial, fields: list[dict[str, Any]], *, cold: bool) -> list[str]:
    """Return sentences on what would make the phase that is the bottleneck quicker."""
    h5py_fields = ", ".join(repr(field["name"]) for field in fields if not field["direct"])
    if phase == NETWORK:
        assert best.network is not None
        return network_cures(plan, best.network)
    if phase == OPEN:
        return [
            "The files are small, so much of the time goes to opening them. `tensorgen repack` joins them into shards."
        ]
    if phase == READ:
        return [_read_cure(plan, best, h5py_fields, cold=cold)]
    if phase == DECODE:
        return _decode_cures(best, h5py_fields)
    if phase == TRANSFORM:
        return [_transform_cure(plan)]
    return _handover_cures(plan, best)


def _read_cure(plan: Plan, best: Trial, h5py_fields: str, *, cold: bool) -> str:
    if _has_functions(plan):
        return "That includes your read functions. A declared Field is read directly, which is far quicker."
    if best.network is None and (cold or _workers_wait_for_storage(best)):
        return "The storage is the limit. Copy the files to a quicker disk, or repack them with gzip to read less."
    mixture = plan.job_spec.mixture
    if any(has_sequences(mixture, leaf) for leaf in range(len(mixture.specs))):
        return (
            "Rows of varying length are gathered and padded. Give their Field a fixed shape, and `tensorgen repack` "
            "that recipe: rows of one length are a plain copy."
        )
    if h5py_fields:
        return f"h5py has to read {h5py_fields}. `tensorgen repack` writes what the direct reader takes."
    return "It is plain copying, so only fewer bytes are quicker: a smaller stored type, or Field(part=...)."


def _workers_wait_for_storage(trial: Trial) -> bool:
    """Whether no worker asks for even half a core, though there is a core for each."""
    if not trial.processes or trial.lacks_cores:
        return False
    return max(process["cpu"] for process in trial.processes) < 0.5 and trial.workers <= usable_cores()


def _decode_cures(best: Trial, h5py_fields: str) -> list[str]:
    cures = []
    if best.decoded_per_delivered >= _MUCH_WASTE:
        cures.append(
            f"The chunks do not fit the samples: {best.decoded_per_delivered:.1f} bytes are decoded "
            "for each one delivered."
        )
    cures.append("`tensorgen repack --compression none` removes it, for more disk.")
    if h5py_fields:
        cures.append(f"h5py has to decode {h5py_fields}, more slowly than the direct reader does gzip.")
    return cures


def _transform_cure(plan: Plan) -> str:
    if not plan.job_spec.calls_functions:
        return "It is the fields' own steps. Casting and standardising in the model would save the workers that."
    cure = "Make your functions quicker, move their work into the model, or do what never changes once, beforehand."
    if plan.job_spec.settings.transform:
        cure += " A batch_transform does for a whole batch what a transform does for one sample."
    return cure


def _handover_cures(plan: Plan, best: Trial) -> list[str]:
    cures = []
    if plan.job_spec.settings.transform is not None:
        cures.append(
            "With a transform, each sample is taken out of its batch, and what it returns is copied and stacked. "
            "A batch_transform is called once for the whole batch, and saves that."
        )
    if _has_small_batches(plan, best):
        cures.append("Each batch has a fixed cost, and these batches are small. Use a larger batch_size.")
    elif _batch_bytes(best) >= _SMALL_BATCH_BYTES:
        cures.append(
            "What a transform returns is copied. Return smaller arrays, and widen types or repeat values in the model."
        )
    return cures or ["Each field of a sample has a fixed cost. Stack small ones, as in Field(['a', 'b'])."]


def _batch_bytes(trial: Trial) -> float:
    return trial.megabytes_per_second * 1e6 * trial.batch_seconds


def _has_small_batches(plan: Plan, best: Trial) -> bool:
    """Whether larger batches would help. With a transform, the cost of each sample soon outweighs that of a batch."""
    settings = plan.job_spec.settings
    samples_cost_more = settings.transform is not None and settings.batch_size >= _MANY_TRANSFORMED
    return (
        not samples_cost_more
        and _batch_bytes(best) < _SMALL_BATCH_BYTES
        and _advised_batch_size(plan, best) > settings.batch_size
    )


def _advised_batch_size(plan: Plan, best: Trial) -> int:
    """Return a larger batch size, by a few doublings at most, since it changes how a model learns.

    Batches that would still be small after those get at least the usual size.
    """
    doublings = math.ceil(math.log2(_SMALL_BATCH_BYTES / max(_batch_bytes(best), 1)))
    size = plan.job_spec.settings.batch_size << min(max(doublings, 1), _MOST_DOUBLINGS)
    if doublings > _MOST_DOUBLINGS:
        size = max(size, _USUAL_BATCH)
    return min(size, len(plan.job_spec.mixture))


def _size_setting(size: int) -> str:
    """Write a size as a setting takes it, rounded up to whole MiB or GiB."""
    return f"{-(-size // GiB)}GiB" if size > 4 * GiB else f"{-(-size // MiB)}MiB"


def _advise_cache(plan: Plan, verdict: list[str]) -> dict[str, str]:
    """Return a `cache_size` that holds all that can be cached, and add a sentence on it to `verdict`.

    There is no advice if the cache is large enough already, or if it would take over half of the memory.
    """
    needed = 0
    for component in plan.components:
        sources = [component.selection.sample_set.sources[number] for number in component.cached_sources]
        needed += len(component.selection) * sum(source.sample_bytes for source in sources)
        if component.block_plan.shuffled is not None:
            needed += int(component.block_bytes(component.block_plan.shuffled).sum())
    size = needed + needed // 50
    if needed <= plan.job_spec.settings.cache_size or size > usable_memory() // 2:
        return {}
    verdict.append(
        f"The samples fit in memory, so cache_size={_size_setting(size)!r} saves this work after the first epoch."
    )
    return {"cache_size": _size_setting(size)}


def _advise_shuffle_buffer(plan: Plan, verdict: list[str]) -> dict[str, str]:
    """Return a `shuffle_buffer` that mixes well, if one fits in half of the memory, and add a sentence to `verdict`."""
    settings = plan.job_spec.settings
    size = 1 << max(settings.shuffle_buffer, MiB // 2).bit_length()
    while size <= usable_memory() // 2:
        try:
            mixing = shuffle_facts(make_plan(plan.job_spec.mixture, replace(settings, shuffle_buffer=size)))["mixing"]
        except ConfigError:
            break
        if mixing >= (1 + WELL_MIXED) / 2:
            setting = _size_setting(size)
            verdict.append(
                f"The shuffle mixes poorly. shuffle_buffer={setting!r} fixes that, as does `tensorgen repack`."
            )
            return {"shuffle_buffer": setting}
        size *= 2
    verdict.append(
        "The shuffle mixes poorly, and memory is too small for a buffer that would fix it. Use `tensorgen repack`."
    )
    return {}
