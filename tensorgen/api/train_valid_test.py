"""The arguments of the loaders for training, validation and test, from one set of them."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorgen.api.samples import Samples
from tensorgen.batching.collate import is_augmentation
from tensorgen.errors import ConfigError
from tensorgen.order.splitting import apportion
from tensorgen.settings import whole_number, worker_count
from tensorgen.util.sizes import parse_size


def three_subsets(
    paths: Any, inputs: Any, outputs: Any, arguments: dict[str, Any], split: Any, **how: Any
) -> list[Samples]:
    """What describes the samples is taken out of `arguments`."""
    described = {name: arguments.pop(name) for name in ("layout", "sample_weight", "id") if name in arguments}
    ready = isinstance(paths, list | tuple) and any(isinstance(each, Samples) for each in paths)
    if (ready or isinstance(paths, Samples)) and (inputs is not None or outputs is not None or described):
        raise ConfigError("Samples already have their inputs, outputs, layout, sample_weight and id.")
    if ready and any(value is not None for value in how.values()):
        raise ConfigError("by and stratify say how to split, but these Samples are split already.")
    parts = paths if ready else split
    if not isinstance(parts, Sequence) or len(parts) != 3 or (ready and not all(isinstance(p, Samples) for p in parts)):
        raise ConfigError(f"Training, validation and test need three parts, not {parts!r:.200}.")
    if ready:
        return _agreeing(list(paths))
    if not isinstance(paths, Samples):
        scanning = {name: arguments[name] for name in ("on_error", "num_workers") if name in arguments}
        paths = Samples(paths, inputs, outputs, **described, **scanning)
    return paths.split(split, **how)  # type: ignore[no-any-return]


def _agreeing(parts: list[Samples]) -> list[Samples]:
    """The user's own three, standardized as the first is, and with no sample in two of them."""
    for first, second in itertools.combinations(range(3), 2):
        for one, other in itertools.product(parts[first]._mixture.components, parts[second]._mixture.components):
            if one.sample_set.sample_index is other.sample_set.sample_index and len(
                both := one.numbers & other.numbers
            ):
                (shared,) = one.sample_set.sample_index.ids(both.firsts[:1])
                raise ConfigError(f"Parts {first} and {second} overlap: both have {shared!r}.")
    figures = parts[0]._figures.pinned_to(*parts[0]._mixture.components)
    parts = [part._with(part._mixture) for part in parts]
    for part in parts:
        part._figures = figures
    return parts


def loader_arguments(
    parts: Sequence[Samples], steps: Sequence[int] | None, training: Mapping[str, Any], shared: Mapping[str, Any]
) -> list[dict[str, Any]]:
    if {"num_workers", "cache_size"} & set(training):
        raise ConfigError("num_workers and cache_size are shared among the three, by their steps.")
    evaluating = {**shared, "shuffle": False, "augment": False, "drop_last": False}
    evaluating["on_error"] = "raise" if shared.get("on_error", "raise") == "raise" else "skip"
    if is_augmentation(shared.get("batch_transform")):
        evaluating["batch_transform"] = None
    arguments = [{"augment": True, **shared, **training}, evaluating, dict(evaluating)]
    if steps is None:
        sizes = [whole_number("batch_size", each.get("batch_size", 32), 1) for each in arguments]
        steps = [-(-len(part) // size) for part, size in zip(parts, sizes, strict=True)]
    elif len(steps) != 3 or not all(isinstance(n, numbers.Real) and float(n) >= 0 for n in steps) or not sum(steps):
        raise ConfigError(f"steps must be the steps of training, validation and test, not {steps!r}.")
    if shared.get("engine") is not None:  # The cluster is shared as it is.
        return arguments
    workers = share_workers(worker_count(shared.get("num_workers", "auto")), steps)
    cache = apportion(list(map(len, parts)), parse_size("cache_size", shared.get("cache_size", 0))).tolist()
    return [
        each | {"num_workers": n, "cache_size": size} for each, n, size in zip(arguments, workers, cache, strict=True)
    ]


def share_workers(budget: int, steps: Sequence[float]) -> list[int]:
    """In proportion, but one at least for each that has steps. Where there are too few, the busiest have one."""
    weights = np.asarray(steps, np.float64)
    counts = apportion(weights, budget)
    for starved in np.argsort(-weights, kind="stable").tolist():
        if weights[starved] and not counts[starved] and counts.max() > 1:
            excess = np.where(counts > 1, counts - weights / weights.sum() * budget, -np.inf)
            counts[excess.argmax()] -= 1
            counts[starved] += 1
    return counts.tolist()  # type: ignore[no-any-return,unused-ignore]
