"""The work behind `Loader.train_valid_test`: three subsets, and each one's loader arguments, from one set of them."""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from tensorgen.api.samples import Samples
from tensorgen.batching.collate import is_augmentation
from tensorgen.errors import ConfigError
from tensorgen.order.splitting import apportion
from tensorgen.service.client import ServerAddress
from tensorgen.settings import is_auto, whole_number, worker_count
from tensorgen.util.sizes import parse_size

_OF_SAMPLES = "layout", "sample_weight", "id", "storage_options"


class _Closable(Protocol):
    """A loader, as far as this module needs one."""

    def close(self) -> None: ...


L = TypeVar("L", bound=_Closable)


def three_subsets(
    paths: Any, inputs: Any, outputs: Any, arguments: dict[str, Any], split: Any, **split_options: Any
) -> list[Samples]:
    """The samples for training, validation and test: the user's own three, or a split of `paths`.

    The arguments that describe the samples are removed from `arguments`. `split_options` go to `Samples.split`.
    """
    if isinstance(paths, ServerAddress):
        raise ConfigError("A server's samples cannot be split by a client. Serve each part from a recipe of its own.")
    sample_arguments = {name: arguments.pop(name) for name in _OF_SAMPLES if name in arguments}
    already_split = isinstance(paths, list | tuple) and any(isinstance(item, Samples) for item in paths)
    if (already_split or isinstance(paths, Samples)) and (
        inputs is not None or outputs is not None or sample_arguments
    ):
        raise ConfigError("Samples already have their inputs, outputs, layout, sample_weight, id and storage_options.")
    if already_split and any(value is not None for value in split_options.values()):
        raise ConfigError("by and stratify say how to split, but these Samples are split already.")
    subsets = paths if already_split else split
    if (
        not isinstance(subsets, Sequence)
        or len(subsets) != 3
        or (already_split and not all(isinstance(subset, Samples) for subset in subsets))
    ):
        raise ConfigError(f"Training, validation and test need three parts, not {subsets!r:.200}.")
    if already_split:
        return _checked_subsets(list(paths))
    if not isinstance(paths, Samples):
        scan_arguments = {name: arguments[name] for name in ("on_error", "num_workers") if name in arguments}
        paths = Samples(paths, inputs, outputs, **sample_arguments, **scan_arguments)
    return paths.split(split, **split_options)  # type: ignore[no-any-return]


def _checked_subsets(subsets: list[Samples]) -> list[Samples]:
    """Check that no sample is in two of the user's own three subsets, and standardise them all as the first is."""
    for first, second in itertools.combinations(range(3), 2):
        for one, other in itertools.product(subsets[first]._mixture.components, subsets[second]._mixture.components):
            sample_index = one.sample_set.sample_index
            if sample_index is not other.sample_set.sample_index:
                continue
            in_both = one.numbers & other.numbers
            if len(in_both):
                (shared,) = sample_index.ids(in_both.firsts[:1])
                raise ConfigError(f"Parts {first} and {second} overlap: both have {shared!r}.")
    training = subsets[0]
    standardization = training._standardization.pinned_to(*training._mixture.components)
    copies = [subset._derived(subset._mixture) for subset in subsets]
    for copy in copies:
        copy._standardization = standardization
    return copies


def loader_arguments(
    subsets: Sequence[Samples], steps: Sequence[int] | None, training: Mapping[str, Any], shared: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The arguments of the three loaders, with the workers shared by their steps and the cache by their samples.

    Validation and test neither shuffle, augment, drop a last batch nor replace a sample.
    """
    if {"num_workers", "cache_size"} & set(training):
        raise ConfigError(
            "num_workers and cache_size are shared among the three loaders, by their steps, so they cannot be in "
            "training=."
        )
    # The training loader alone warns of ranks that were left out.
    alone = {} if is_auto(shared.get("rank")) else {"rank": 0, "world_size": 1}
    evaluating = {**alone, **shared, "shuffle": False, "augment": False, "drop_last": False}
    evaluating["on_error"] = "raise" if shared.get("on_error", "raise") == "raise" else "skip"
    if is_augmentation(shared.get("batch_transform")):
        evaluating["batch_transform"] = None
    arguments = [{"augment": True, **shared, **training}, evaluating, dict(evaluating)]
    if steps is None:
        batch_sizes = [whole_number("batch_size", one_loader.get("batch_size", 32), 1) for one_loader in arguments]
        steps = [-(-len(subset) // size) for subset, size in zip(subsets, batch_sizes, strict=True)]
    elif (
        len(steps) != 3
        or not all(isinstance(count, numbers.Real) and float(count) >= 0 for count in steps)
        or not sum(steps)
    ):
        raise ConfigError(f"steps must be the steps of training, validation and test, not {steps!r}.")
    if shared.get("engine") is not None:  # The cluster is shared as it is.
        return arguments
    workers = share_workers(worker_count(shared.get("num_workers", "auto")), steps)
    cache_sizes = apportion(list(map(len, subsets)), parse_size("cache_size", shared.get("cache_size", 0))).tolist()
    return [
        one_loader | {"num_workers": count, "cache_size": size}
        for one_loader, count, size in zip(arguments, workers, cache_sizes, strict=True)
    ]


def three_loaders(make: Callable[..., L], subsets: Sequence[Samples], arguments: Sequence[Any]) -> tuple[L, L, L]:
    """A loader for each subset. If one cannot be made, the earlier ones are closed."""
    with contextlib.ExitStack() as stack:
        train, valid, test = (
            stack.enter_context(contextlib.closing(make(subset, **its_arguments)))
            for subset, its_arguments in zip(subsets, arguments, strict=True)
        )
        stack.pop_all()
    return train, valid, test


def share_workers(budget: int, steps: Sequence[float]) -> list[int]:
    """Share `budget` workers among loaders in proportion to their steps, with one at least for each that has steps.

    Where there are too few for that, the busiest loaders have one each.
    """
    weights = np.asarray(steps, np.float64)
    counts = apportion(weights, budget)
    for starved in np.argsort(-weights, kind="stable").tolist():
        if weights[starved] and not counts[starved] and counts.max() > 1:
            excess = np.where(counts > 1, counts - weights / weights.sum() * budget, -np.inf)
            counts[excess.argmax()] -= 1
            counts[starved] += 1
    return counts.tolist()  # type: ignore[no-any-return,unused-ignore]
