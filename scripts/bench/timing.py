"""Timing whole epochs, and running each measurement in a process of its own."""

from __future__ import annotations

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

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


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a fresh interpreter, so that no contender inherits another's threads or memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def in_turns(effort: Effort, *contenders: Callable[[Effort], Rate]) -> list[Rate]:
    """A round of each in turn, so that a machine whose speed drifts treats them alike."""
    turns = [[isolated(run, effort._replace(rounds=1)).median for run in contenders] for _ in range(effort.rounds)]
    return [Rate(list(rounds)) for rounds in zip(*turns, strict=True)]


def timed_epoch(epochs: Epochs, expected: NDArray[np.int64], *, from_first_batch: bool = False) -> float:
    """The seconds that one epoch takes. Raises unless it has each expected sample once, with its own `x`."""
    labels: list[NDArray[Any]] = []
    marks = []
    began = time.perf_counter()
    for inputs, y in epochs():
        if from_first_batch and not labels:
            began = time.perf_counter()
        x = np.asarray(inputs[0])
        labels.append(np.asarray(y).flatten())
        marks.append(x.reshape(len(x), -1)[:, 0].copy())
    seconds = time.perf_counter() - began
    seen = np.concatenate(labels)
    if not np.array_equal(np.sort(seen), expected) or not np.array_equal(np.concatenate(marks), seen % 256):
        raise AssertionError(f"An epoch was not whole: {len(seen)} samples, where {len(expected)} were due.")
    return seconds


def steady_rate(epochs: Epochs, expected: NDArray[np.int64], effort: Effort) -> Rate:
    """After a round to warm up, rounds of whole epochs."""
    rates = []
    for _ in range(effort.rounds + 1):
        count, seconds = 0, 0.0
        # By the wall clock, since workers that read ahead go on while an epoch is being checked.
        began = time.perf_counter()
        while not count or seconds < effort.seconds:
            timed_epoch(epochs, expected)
            count, seconds = count + len(expected), time.perf_counter() - began
        rates.append(count / seconds)
    return Rate(rates[1:])
