"""One trial of a profile: running a loader flat out with one number of workers, and measuring it."""

from __future__ import annotations

import contextlib
import os
import time
from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import psutil

from tensorgen.batching.stopwatch import TICK_SECONDS, TimeKey, WorkKey
from tensorgen.conventions.registry import recognise
from tensorgen.errors import ConfigError
from tensorgen.hdf5.scan import ScanJob, ScanTask
from tensorgen.pipeline.epochs import EpochTracker
from tensorgen.pipeline.local_source import LocalBatchSource
from tensorgen.pipeline.prefetch import Prefetcher
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.plan import Plan, make_plan
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.tools.profile.cpu_meter import CpuMeter, CpuUse
from tensorgen.tools.profile.network import NetworkUse, network_use
from tensorgen.util.counters import HANDOVER, OPEN, PHASES
from tensorgen.util.tree import keyed_leaves
from tensorgen_workers.engine import Engine
from tensorgen_workers.resources import usable_cores

# A trial's noise is estimated from the rates of so many slices of it.
_SLICES = 5
_TIMELINE_COLUMNS = 120
# Slow batches may stretch a trial to this many times its seconds, so that each worker makes two.
_LONGEST_STRETCH = 3
# An idle worker sends its last timings after 0.1 s.
_LAST_REPORT_SECONDS = 0.15


@dataclass(frozen=True)
class Trial:
    """The measurements of a loader with one number of workers. It is one entry of a profile's "trials".

    `run_trial` makes it, and `verdict.judge` finds the bottleneck from several. The profiler's own process takes the
    batches, and so stands for the trainer.
    """

    workers: int
    samples_per_second: float
    #: Two standard errors of that rate, as a share of it.
    noise: float
    megabytes_per_second: float
    #: The batches and the length of the measured period, which leaves out any warm-up.
    batches: int
    seconds: float
    #: How long the trainer waited for a batch.
    wait_median_ms: float
    wait_p99_ms: float
    #: The time to the first batch, without the scan.
    startup_seconds: float
    #: The share of a core that the trainer's process used.
    trainer_cpu: float
    #: Each worker's "cpu" and "memory_bytes".
    processes: list[dict[str, float]]
    #: Of the trainer and the workers together.
    memory_bytes: int
    #: The seconds of each phase, summed over all processes.
    stage_seconds: dict[str, float]
    #: How many bytes were decoded for each byte of a batch.
    decoded_per_delivered: float
    #: For each worker and each stretch of time, the share of it that went to each phase.
    timeline: list[list[list[float]]]
    #: How many workers, on average, were ready to run and had no core.
    queued_workers: float = 0.0
    #: None where the files are local.
    network: NetworkUse | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the trial as it is saved. These keys are part of the profile's format."""
        return {
            "workers": self.workers,
            "samples_per_second": self.samples_per_second,
            "noise": self.noise,
            "megabytes_per_second": self.megabytes_per_second,
            "batches": self.batches,
            "seconds": self.seconds,
            "wait_median_ms": self.wait_median_ms,
            "wait_p99_ms": self.wait_p99_ms,
            "startup_seconds": self.startup_seconds,
            "trainer_cpu": self.trainer_cpu,
            "processes": self.processes,
            "memory_bytes": self.memory_bytes,
            "stage_seconds": self.stage_seconds,
            "decoded_per_delivered": self.decoded_per_delivered,
            "timeline": self.timeline,
            "queued_workers": self.queued_workers,
            **({} if self.network is None else {"network": self.network._asdict()}),
        }

    @property
    def batch_seconds(self) -> float:
        return self.seconds / self.batches

    @property
    def worker_cpu(self) -> float:
        """How many cores the workers used together."""
        return sum(process["cpu"] for process in self.processes)

    @property
    def workers_at_work(self) -> float:
        """How many workers, on average, were within a task."""
        return sum(self.stage_seconds.values()) / self.seconds - self.trainer_cpu

    @property
    def lacks_cores(self) -> bool:
        """Whether the workers spent much of their time ready to run, with no core."""
        return self.queued_workers > 0.25 * self.workers

    @property
    def trainer_is_the_limit(self) -> bool:
        """Whether the one process that takes every batch is busy while the workers are not, so more cannot help."""
        return bool(self.workers) and self.trainer_cpu > 0.8 and self.workers_at_work < 0.6 * self.workers

    @property
    def is_waiting(self) -> bool:
        """Whether the workers are at work but ask for little CPU, as when a function sleeps or waits on a network."""
        cores_used = self.worker_cpu + self.trainer_cpu
        cores_wanted = cores_used + self.queued_workers
        are_at_work = self.workers > 0 and self.workers_at_work > 0.6 * self.workers
        return are_at_work and cores_wanted < 0.5 * self.workers_at_work and cores_used < 0.7 * usable_cores()

    def wait_share(self, step_seconds: float) -> float:
        """Return the share of its time that a trainer would wait, if each of its steps took `step_seconds`."""
        # With workers, only the hand-over is done in the trainer's own time.
        wait = self.batch_seconds
        if self.workers:
            wait = max(wait - step_seconds, wait * min(self.trainer_cpu, 1))
        return wait / (wait + step_seconds)


def files_of(mixture: Mixture) -> set[str]:
    """Return the path of every file that the samples are read from, with the files that those link to."""
    indexes = [index for sample_set in mixture.sample_sets for index in sample_set.indexes]
    linked_files = {path for index in indexes for others in index.linked_files.values() for path, _ in others}
    return {path for index in indexes for path in index.paths} | linked_files


def drop_from_page_cache(paths: set[str]) -> None:
    if not hasattr(os, "posix_fadvise"):
        raise ConfigError("--cold needs posix_fadvise, which this system does not have.")
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            with contextlib.suppress(OSError):
                os.fdatasync(file.fileno())  # Pages that are not yet written stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_trial(mixture: Mixture, settings: Settings, seconds: float, tick: Callable[[], None], *, cold: bool) -> Trial:
    """Take batches as fast as they come for about `seconds`, calling `tick` after each that is measured.

    A cold trial times its first epoch at most, since the next would be warm. Any other warms up first.
    """
    settings = replace(settings, timed=True)
    plan = make_plan(mixture, settings)
    began = time.monotonic()
    with contextlib.closing(PipelineRunner(settings)) as runner:
        runner.with_engine(_wait_for_workers)
        startup_seconds = time.monotonic() - began
        if cold:
            drop_from_page_cache(files_of(mixture))
        log = _BatchLog(runner, plan)
        log.take()
        startup_seconds += log.waits[0]
        prefetcher = runner.prefetcher
        workers = max(settings.num_workers, 1)
        if cold:
            first_batch = 0
            start = log.ends[0] - log.waits[0]
        else:
            _warm_up(log, prefetcher, workers, seconds)
            first_batch = len(log.ends)
            start = log.ends[-1]
        round_size = workers * prefetcher.batches_per_task
        checking_before = prefetcher.checking_seconds
        meter = log.meter if cold else CpuMeter(runner.pids)
        while not (cold and len(log.ends) == len(plan.order)):
            count = len(log.ends) - first_batch
            elapsed = log.ends[-1] - start
            has_whole_rounds = count >= 2 * round_size and not count % round_size
            if count and elapsed >= seconds * 0.8 and (has_whole_rounds or elapsed >= seconds * _LONGEST_STRETCH):
                break
            log.take()
            tick()
        cpu_use = meter.used()
        period = _MeasuredPeriod(first_batch, start, round_size, prefetcher.checking_seconds - checking_before)
        memory = [_memory(pid, files_of(mixture)) for pid in (os.getpid(), *meter.pids)]
        if settings.num_workers:
            time.sleep(_LAST_REPORT_SECONDS)
        runner.drain()
        return _make_trial(log, startup_seconds, period, settings.num_workers, cpu_use, memory, runner.timings)


def _warm_up(log: _BatchLog, prefetcher: Prefetcher, workers: int, trial_seconds: float) -> None:
    """Take batches until the loader is steady.

    The workers' first batches come all at once, and the first touch of each slot is slow.
    """
    while True:
        share = 0.4 if len(log.ends) < 2 * prefetcher.batches_ahead else 0.15
        if len(log.ends) >= workers and log.ends[-1] - log.ends[0] >= trial_seconds * share:
            return
        log.take()


def _wait_for_workers(engine: Engine) -> None:
    """Wait until every worker has started, by sending as many empty tasks as there are workers."""
    engine.load(ScanJob(recognise))
    for task in [engine.submit(ScanTask([], ())) for _ in range(engine.size)]:
        engine.wait(task)


class _BatchLog:
    """A trial's stand-in for the trainer, which takes batches and records when each came and how large it was."""

    def __init__(self, runner: PipelineRunner, plan: Plan) -> None:
        #: For each batch: when it came, how long it was waited for, its number of samples, and its bytes.
        self.ends = array("d")
        self.waits = array("d")
        self.samples = array("q")
        self.sizes = array("q")
        self.meter = CpuMeter(runner.pids)
        runner.use_plan(plan)
        self._iterator = EpochTracker(LocalBatchSource(runner)).begin()
        #: The size of a sample if all have the same, which saves measuring each batch. Otherwise 0.
        self._sample_bytes = 0
        self._fixed = plan.job_spec.fixed

    def take(self) -> None:
        """Wait for the next batch, and record it."""
        began = time.monotonic()
        loaded = self._iterator.next()
        self.ends.append(time.monotonic())
        self.waits.append(self.ends[-1] - began)
        count = len(loaded.samples)
        size = count * self._sample_bytes or sum(leaf.nbytes for _, leaf in keyed_leaves(loaded.batch))
        self._sample_bytes = size // count if self._fixed else 0
        self.samples.append(count)
        self.sizes.append(size)


def _memory(pid: int, files: set[str]) -> int:
    """Return a process's bytes of memory: its own pages, and its share of those that it shares.

    The mapped data `files` are left out, since their pages belong to the page cache.
    """
    try:
        process = psutil.Process(pid)
        if not psutil.LINUX:
            return int(process.memory_info().rss)
        maps: list[Any] = process.memory_maps()
        skipped = files | set(map(os.path.realpath, files)) if len(files) < 10_000 else files
        return sum(int(mapping.pss) for mapping in maps if mapping.path not in skipped)
    except psutil.Error:
        return 0


class _MeasuredPeriod(NamedTuple):
    """The stretch of a trial that counts, which follows any warm-up."""

    #: Its first batch's index in the log, and when the wait for that batch began.
    first_batch: int
    start: float
    #: Batches come in bursts of so many.
    round_size: int
    #: The CPU time that the trainer's process spent on checking whether files have changed.
    checking_seconds: float


def _make_trial(
    log: _BatchLog,
    startup_seconds: float,
    period: _MeasuredPeriod,
    workers: int,
    cpu_use: CpuUse,
    memory: list[int],
    timings: Mapping[Any, float],
) -> Trial:
    """Sum up the measurements. `memory` has the trainer's process first, and then each worker."""
    ends, waits, samples, sizes = (
        np.array(column[period.first_batch :]) for column in (log.ends, log.waits, log.samples, log.sizes)
    )
    trainer_cpu_seconds, *worker_cpu_seconds = cpu_use.running
    seconds = ends[-1] - period.start
    rate = samples.sum() / seconds
    # Each slice has whole rounds of batches, so that their bursts do not count as noise.
    cuts = np.unique(np.linspace(0, len(ends) // period.round_size, _SLICES + 1).astype(int)) * period.round_size
    slice_rates = np.diff(np.append(0, np.cumsum(samples))[cuts]) / np.diff(np.append(period.start, ends)[cuts])
    noise = 2 * slice_rates.std(ddof=1) / np.sqrt(len(slice_rates)) / rate if len(slice_rates) > 1 else 1.0
    phase_seconds, timeline = _timeline(timings, period.start, ends[-1], workers)
    # What the trainer's process did outside any job is hand-over, apart from checking files.
    trainer_seconds = trainer_cpu_seconds if workers else waits.sum() - sum(phase_seconds.values())
    phase_seconds[HANDOVER] += max(trainer_seconds - period.checking_seconds, 0)
    phase_seconds[OPEN] += period.checking_seconds
    return Trial(
        workers=workers,
        samples_per_second=float(rate),
        noise=float(noise),
        megabytes_per_second=float(sizes.sum() / seconds / 1e6),
        batches=len(ends),
        seconds=float(seconds),
        wait_median_ms=float(np.median(waits) * 1000),
        wait_p99_ms=float(np.percentile(waits, 99) * 1000),
        startup_seconds=startup_seconds,
        trainer_cpu=float(trainer_cpu_seconds / seconds),
        processes=[
            {"cpu": used / float(seconds), "memory_bytes": size}
            for used, size in zip(worker_cpu_seconds, memory[1:], strict=True)
        ],
        memory_bytes=sum(memory),
        stage_seconds=phase_seconds,
        decoded_per_delivered=_decoded_per_sample(timings) * float(samples.sum() / max(sizes.sum(), 1)),
        timeline=timeline,
        queued_workers=float(cpu_use.queued / seconds),
        network=network_use(timings, period.start, ends[-1], sum(phase_seconds.values())),
    )


def _timeline(
    timings: Mapping[Any, float], start: float, end: float, workers: int
) -> tuple[dict[str, float], list[list[list[float]]]]:
    """Return the seconds of each phase between two moments, and the same split up as `Trial.timeline`."""
    first_tick, end_tick = int(start / TICK_SECONDS), int(end / TICK_SECONDS) + 1
    in_period = {
        key: seconds
        for key, seconds in timings.items()
        if isinstance(key, TimeKey) and first_tick <= key.tick < end_tick
    }
    pids = sorted({key.pid for key in in_period})
    ticks_a_column = -(-(end_tick - first_tick) // _TIMELINE_COLUMNS)
    grid = np.zeros((max(len(pids), workers, 1), -(-(end_tick - first_tick) // ticks_a_column), len(PHASES)))
    for key, seconds in in_period.items():
        grid[pids.index(key.pid), (key.tick - first_tick) // ticks_a_column, PHASES.index(key.phase)] += seconds
    totals = dict(zip(PHASES, grid.sum(axis=(0, 1)).tolist(), strict=True))
    return totals, np.round(grid / (ticks_a_column * TICK_SECONDS), 2).tolist()


def _decoded_per_sample(timings: Mapping[Any, float]) -> float:
    """Return the bytes decoded for one sample. A block decoded early counts only for the samples drawn from it."""
    counts = Counter({key: amount for key, amount in timings.items() if isinstance(key, WorkKey)})
    batched_samples = max(counts[WorkKey(None, "samples")], 1)
    return float(
        sum(
            size / max(counts[key._replace(unit="samples")], batched_samples)
            for key, size in counts.items()
            if key.unit == "bytes"
        )
    )
