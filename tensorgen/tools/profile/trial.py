"""Running a loader flat out with one number of workers, and recording what happens."""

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
from tensorgen.errors import ConfigError
from tensorgen.hdf5.scan import ScanJob, ScanTask
from tensorgen.pipeline.epochs import EpochTracker
from tensorgen.pipeline.local_source import LocalBatchSource
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.plan import Plan, make_plan
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.util.counters import HANDOVER, OPEN, PHASES
from tensorgen.util.tree import keyed_leaves
from tensorgen_workers.engine import Engine
from tensorgen_workers.resources import usable_cores

_SLICES = 5
_TIMELINE_COLUMNS = 120
# Slow batches may stretch a trial to this many times its seconds, so that each worker makes two.
_LONGEST_STRETCH = 3
# An idle worker sends its last figures after 0.1 s.
_LAST_REPORT_SECONDS = 0.15


@dataclass(frozen=True)
class Trial:
    """One entry of a profile's "trials". docs/commands.md says what each figure is."""

    workers: int
    samples_per_second: float
    noise: float
    megabytes_per_second: float
    batches: int
    seconds: float
    wait_median_ms: float
    wait_p99_ms: float
    startup_seconds: float
    trainer_cpu: float
    #: Each worker's "cpu" and "memory_bytes".
    processes: list[dict[str, float]]
    memory_bytes: int
    stage_seconds: dict[str, float]
    decoded_per_delivered: float
    #: For each worker and each stretch of time, the share of it that went to each stage.
    timeline: list[list[list[float]]]

    def to_json(self) -> dict[str, Any]:
        """These keys are part of the profile's format."""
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
        }

    @property
    def batch_seconds(self) -> float:
        return self.seconds / self.batches

    @property
    def is_waiting(self) -> bool:
        """Whether the workers are at work but use little CPU, as when a function sleeps or waits on a network."""
        used = sum(each["cpu"] for each in self.processes) + self.trainer_cpu
        working = sum(self.stage_seconds.values()) / self.seconds - self.trainer_cpu
        return working > 0.6 * self.workers > 0 and used < min(0.5 * working, 0.7 * usable_cores())

    def wait_share(self, step: float) -> float:
        """How much of its time a trainer with steps of so many seconds would wait."""
        # With workers, only the hand-over is done in the trainer's own time.
        wait = self.batch_seconds
        if self.workers:
            wait = max(wait - step, wait * min(self.trainer_cpu, 1))
        return wait / (wait + step)


def files_of(mixture: Mixture) -> set[str]:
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
    """A cold trial times its first epoch at most, since the next would be warm. Others warm up first."""
    settings = replace(settings, timed=True)
    plan, began = make_plan(mixture, settings), time.monotonic()
    with contextlib.closing(PipelineRunner(settings)) as runner:
        runner.with_engine(_wake)
        startup = time.monotonic() - began
        if cold:
            drop_from_page_cache(files_of(mixture))
        log = _BatchLog(runner, plan)
        log.take()
        startup += log.waits[0]
        prefetcher, workers = runner.prefetcher, max(settings.num_workers, 1)
        # The workers' first batches come all at once, and the first touch of each slot is slow.
        while not cold and (
            len(log.ends) < workers
            or log.ends[-1] - log.ends[0] < seconds * (0.4 if len(log.ends) < 2 * prefetcher.batches_ahead else 0.15)
        ):
            log.take()
        round_size, checking = workers * prefetcher.batches_a_task, prefetcher.checking_seconds
        first, start = (0, log.ends[0] - log.waits[0]) if cold else (len(log.ends), log.ends[-1])
        meter = _CpuMeter(runner.pids, log.cpu_at_start if cold else None)
        while not (cold and len(log.ends) == len(plan.order)):
            count, elapsed = len(log.ends) - first, log.ends[-1] - start
            whole = count >= 2 * round_size and not count % round_size
            if count and elapsed >= seconds * 0.8 and (whole or elapsed >= seconds * _LONGEST_STRETCH):
                break
            log.take()
            tick()
        cpu, checking = meter.cpu(), prefetcher.checking_seconds - checking
        memory = [_memory(pid, files_of(mixture)) for pid in (os.getpid(), *meter.pids)]
        if settings.num_workers:
            time.sleep(_LAST_REPORT_SECONDS)
        runner.drain()
        stretch = _MeasuredPeriod(first, start, round_size, checking)
        return _summed_up(log, startup, stretch, settings.num_workers, cpu, memory, runner.timings)


def _wake(engine: Engine) -> None:
    """Wait for every worker to have started."""
    engine.load(ScanJob())
    for task in [engine.submit(ScanTask([], ())) for _ in range(engine.size)]:
        engine.wait(task)


class _CpuMeter:
    """The CPU seconds of this process and of its workers, from now or from an earlier reading."""

    def __init__(self, pids: list[int], earlier: list[float] | None = None) -> None:
        self.pids = pids
        self._start = earlier or self.read()

    def read(self) -> list[float]:
        seconds = [time.process_time()]
        for pid in self.pids:
            try:
                seconds.append(sum(psutil.Process(pid).cpu_times()[:2]))
            except psutil.Error:  # It has been replaced.
                seconds.append(0.0)
        return seconds

    def cpu(self) -> list[float]:
        return [max(now - then, 0) for now, then in zip(self.read(), self._start, strict=False)]


class _BatchLog:
    """Each batch's arrival, wait, samples and bytes."""

    def __init__(self, runner: PipelineRunner, plan: Plan) -> None:
        self.ends, self.waits, self.samples, self.sizes = array("d"), array("d"), array("q"), array("q")
        self.cpu_at_start = _CpuMeter(runner.pids).read()
        runner.use_plan(plan)
        self._iterator = EpochTracker(LocalBatchSource(runner)).begin()
        self._sample_bytes = 0
        self._fixed = plan.job_spec.fixed

    def take(self) -> None:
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
    """Its own pages, and its share of those that it shares. Mapped data files are the page cache's."""
    try:
        process = psutil.Process(pid)
        if not psutil.LINUX:
            return int(process.memory_info().rss)
        maps: list[Any] = process.memory_maps()
        skipped = files | set(map(os.path.realpath, files)) if len(files) < 10_000 else files
        return sum(int(each.pss) for each in maps if each.path not in skipped)
    except psutil.Error:
        return 0


class _MeasuredPeriod(NamedTuple):
    """The measured part of a trial."""

    first_batch: int
    start: float
    #: Batches come in bursts of so many.
    round_size: int
    #: The trainer's process's time for checking files.
    checking: float


def _summed_up(
    log: _BatchLog,
    startup: float,
    stretch: _MeasuredPeriod,
    workers: int,
    cpu: list[float],
    memory: list[int],
    work: Mapping[Any, float],
) -> Trial:
    first, start, round_size, checking = stretch
    ends, waits, samples, sizes = (np.array(each[first:]) for each in (log.ends, log.waits, log.samples, log.sizes))
    seconds = ends[-1] - start
    cuts = np.unique(np.linspace(0, len(ends) // round_size, _SLICES + 1).astype(int)) * round_size
    rates = np.diff(np.append(0, np.cumsum(samples))[cuts]) / np.diff(np.append(start, ends)[cuts])
    rate = samples.sum() / seconds
    stages, timeline = _timeline(work, start, ends[-1], workers)
    stages[HANDOVER] += max((cpu[0] if workers else waits.sum() - sum(stages.values())) - checking, 0)
    stages[OPEN] += checking
    return Trial(
        workers,
        float(rate),
        float(2 * rates.std(ddof=1) / np.sqrt(len(rates)) / rate) if len(rates) > 1 else 1.0,
        float(sizes.sum() / seconds / 1e6),
        len(ends),
        float(seconds),
        float(np.median(waits) * 1000),
        float(np.percentile(waits, 99) * 1000),
        startup,
        float(cpu[0] / seconds),
        [{"cpu": used / float(seconds), "memory_bytes": size} for used, size in zip(cpu[1:], memory[1:], strict=True)],
        sum(memory),
        stages,
        _decoded_per_sample(work) * float(samples.sum() / max(sizes.sum(), 1)),
        timeline,
    )


def _timeline(
    work: Mapping[Any, float], start: float, end: float, workers: int
) -> tuple[dict[str, float], list[list[list[float]]]]:
    """The seconds of each stage between two moments, and each process's shares of short stretches."""
    low, high = int(start / TICK_SECONDS), int(end / TICK_SECONDS) + 1
    spent = {key: seconds for key, seconds in work.items() if isinstance(key, TimeKey) and low <= key.tick < high}
    pids = sorted({key.pid for key in spent})
    step = -(-(high - low) // _TIMELINE_COLUMNS)
    grid = np.zeros((max(len(pids), workers, 1), -(-(high - low) // step), len(PHASES)))
    for key, seconds in spent.items():
        grid[pids.index(key.pid), (key.tick - low) // step, PHASES.index(key.phase)] += seconds
    totals = dict(zip(PHASES, grid.sum(axis=(0, 1)).tolist(), strict=True))
    return totals, np.round(grid / (step * TICK_SECONDS), 2).tolist()


def _decoded_per_sample(work: Mapping[Any, float]) -> float:
    """Blocks that were decoded ahead count only for the samples that have been drawn from them."""
    counts = Counter({key: amount for key, amount in work.items() if isinstance(key, WorkKey)})
    made = max(counts[WorkKey(None, "samples")], 1)
    return float(
        sum(
            size / max(counts[key._replace(unit="samples")], made)
            for key, size in counts.items()
            if key.unit == "bytes"
        )
    )
