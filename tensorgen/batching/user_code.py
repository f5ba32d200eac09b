"""Calling the user's functions, with randomness that can be repeated and with their errors turned into faults."""

from __future__ import annotations

import contextlib
import random
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.order.seeds import RngDomain, seed_for
from tensorgen.util.arrays import Integers


class FunctionFailed(ReadError):
    """The error for a user's function that raised, or returned something that cannot be used."""


class RngKeys(NamedTuple):
    """The numbers from which a worker derives each sample's random seed, so that any worker draws the same."""

    seed: int
    epoch: int
    samples: Integers
    #: In a mix, a sample can come several times in an epoch, and each time draws anew.
    repeats: Integers | None = None

    def seed_in_epoch(self, domain: RngDomain, batch_row: int, *more: int) -> np.random.SeedSequence:
        """The seed for one use of randomness on one sample in this epoch. `more` tells fields or sources apart."""
        repeat = () if self.repeats is None else (self.repeats.item(batch_row),)
        return seed_for(self.seed, domain, self.epoch, self.samples.item(batch_row), *repeat, *more)

    def fixed_seed(self, domain: RngDomain, batch_row: int, *more: int) -> np.random.SeedSequence:
        """A seed that is the same in every epoch and for every `seed`, for values that may be cached and shared."""
        return seed_for(0, domain, self.samples.item(batch_row), *more)

    def at(self, batch_rows: Integers) -> RngKeys:
        """The keys of the samples in these batch rows."""
        return self._replace(
            samples=self.samples[batch_rows], repeats=None if self.repeats is None else self.repeats[batch_rows]
        )


@contextlib.contextmanager
def global_generators_restored() -> Iterator[None]:
    """Put NumPy's and Python's global generators back afterwards, for work that runs in the trainer's process."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def seed_globals(key: np.random.SeedSequence) -> None:
    """Seed NumPy's and Python's global generators, which a user's function may draw from."""
    seeds = key.generate_state(16)  # A generator from the same key takes the first eight.
    np.random.seed(seeds[8:12])
    random.seed(int.from_bytes(seeds[12:].tobytes(), "little"))


def seeded(key: np.random.SeedSequence) -> np.random.Generator:
    """Seed the global generators from `key`, and return a new generator that is seeded from it too."""
    seed_globals(key)
    return np.random.Generator(np.random.PCG64(key))


def call(name: str, function: Callable[..., Any], *arguments: Any, kind: FaultKind = FaultKind.USER_CODE) -> Any:
    """Call a function of the user's. Whatever it raises is a fault of this `kind`."""
    try:
        return function(*arguments)
    except Exception as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        stack = traceback.extract_tb(frames)
        raised_at = f" ({stack[-1].filename}:{stack[-1].lineno})" if stack else ""
        problem = f"{name} raised {type(error).__name__}: {error}"
        raise FunctionFailed(Cause(kind, problem, detail=f"\n{trace}", short_detail=raised_at)) from None
