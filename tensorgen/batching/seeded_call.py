"""One call of a user's function that changes samples, with the seeds of one row."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorgen.batching.repeatability import RepeatabilityCheck
from tensorgen.batching.seeding import SampleSeeds


def call_seeded(
    name: str,
    function: Callable[[Any, np.random.Generator], Any],
    value: Any,
    seeds: SampleSeeds,
    row: int,
    repeatability: RepeatabilityCheck,
    *,
    detect_draws: bool = False,
) -> tuple[Any, bool]:
    """The result of `function(value, rng)` and, with `detect_draws`, whether it drew from `rng`.

    Where they are due, a call that sets the function up comes first, and one that checks its result comes after.
    """
    if seeds.needs_set_up:
        seeds.set_up(function, value)
    rng = seeds.seeded(row)
    rng_state = rng.bit_generator.state if detect_draws else None
    if repeatability.is_due and repeatability.wants(name):
        result = repeatability.call_twice(name, function, value, rng, partial(seeds.seeded, row))
    else:
        result = function(value, rng)
    return result, detect_draws and rng.bit_generator.state != rng_state
