"""Timing whole epochs, and running each measurement in a process of its own."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

from bench.check import PLAIN, Check, Integers

T = TypeVar("T")
#: Gives one epoch of (inputs, labels) each time it is called.
Epochs = Callable[[], Iterable[tuple[Any, Any]]]


class Effort(NamedTuple):
    rounds: int
    seconds: float


class Rate(NamedTuple):
    """Samples a second, in each round."""

    rounds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def __str__(self) -> str:
        spread = (max(self.rounds) - min(self.rounds)) / 2 / self.median
        return f"{self.median:,.0f} ±{spread:.0%}"


def isolated(function: Callable[..., T], *arguments: Any, with_torch: bool = False) -> T:
    """Call a function in a fresh process, so that no contender inherits another's threads or memory.

    `with_torch` forks it from a process that has only imported PyTorch, which saves seconds each time.
    """
    multiprocessing.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver" if with_torch else "spawn")) as executor:
        return executor.submit(function, *arguments).result()


def in_turns(effort: Effort, *contenders: Callable[[Effort], Rate]) -> list[Rate]:
    """A round of each in turn, so that a machine whose speed drifts treats them alike."""
    turns = [[isolated(run, effort._replace(rounds=1)).median for run in contenders] for _ in range(effort.rounds)]
    return [Rate(list(rounds)) for rounds in zip(*turns, strict=True)]


def timed_epoch(epochs: Epochs, expected: Integers, check: Check = PLAIN) -> float:
    """The seconds that one epoch takes. Raises unless it has each expected sample once, with its own data."""
    began = time.perf_counter()
    taken = [check.take(inputs, outputs) for inputs, outputs in epochs()]
    seconds = time.perf_counter() - began
    check.verify(taken, expected)
    return seconds


def steady_rate(epochs: Epochs, expected: Integers, effort: Effort, check: Check = PLAIN) -> Rate:
    """Rounds of whole epochs, after one of a third of the length to warm up."""
    rates = []
    for least in effort.seconds / 3, *[effort.seconds] * effort.rounds:
        count, seconds = 0, 0.0
        # By the wall clock, since workers that read ahead go on while an epoch is being checked.
        began = time.perf_counter()
        while not count or seconds < least:
            timed_epoch(epochs, expected, check)
            count, seconds = count + len(expected), time.perf_counter() - began
        rates.append(count / seconds)
    return Rate(rates[1:])


def first_epoch_rate(start: Callable[[], Epochs], expected: Integers, whole: int, check: Check) -> Rate:
    """A first epoch of `whole` samples, from the call that builds the loader to the last batch.

    Where `expected` is only a part of it, the time after the first batch is scaled up, so that the start counts once.
    """
    taken, arrivals = [], []
    began = time.perf_counter()
    for inputs, outputs in start()():
        taken.append(check.take(inputs, outputs))
        arrivals.append(time.perf_counter() - began)
    check.verify(taken, expected)
    first = len(taken[0][0])
    rest = (arrivals[-1] - arrivals[0]) * (whole - first) / (len(expected) - first)
    return Rate([whole / (arrivals[0] + rest)])
