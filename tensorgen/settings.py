"""A loader's arguments, checked before any file is opened."""

from __future__ import annotations

import numbers
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, Literal, NamedTuple, cast

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.util.process_group import data_parallel_group, ranks_on_node
from tensorgen.util.sizes import MiB, parse_size
from tensorgen.util.urls import url_scheme
from tensorgen_workers.resources import usable_cores

Transform = Callable[[Any, np.random.Generator], Any]
CollateFn = Callable[[list[Any]], Any]
OnError = Literal["raise", "skip", "replace"]

_MOST_AUTOMATIC_WORKERS = 32


class _DefaultText(str):
    """The text of an argument's default. It equals the same text from a user, but is never the same object."""


# A server's client must tell these defaults from the same values given, and does so by their identity.
SHUFFLE_BUFFER, ON_ERROR, MAX_ERRORS = _DefaultText("1GiB"), cast(OnError, _DefaultText("raise")), 0.1
DISK_CACHE_SIZE = _DefaultText("64GiB")


class _DefaultNumber(int):
    """A number that is an argument's default, and so can be told from the same number given by a user."""


RANK, WORLD_SIZE = _DefaultNumber(0), _DefaultNumber(1)


def was_given(number: Any) -> bool:
    """Whether a `rank` or a `world_size` comes from the user, and is not the default."""
    return not isinstance(number, _DefaultNumber)


class DiskCacheSettings(NamedTuple):
    """Where a loader keeps the bytes that it has fetched, and how many."""

    folder: str
    size: int
    #: When the loader was made. It evicts nothing that has been used since.
    began: float

    @classmethod
    def checked(cls, folder: Any, size: Any) -> DiskCacheSettings | None:
        if folder is None:
            if size is not DISK_CACHE_SIZE:
                raise ConfigError("disk_cache_size is the limit of a disk cache, so pass its folder as disk_cache.")
            return None
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or url_scheme(os.fsdecode(folder)):
            raise ConfigError("disk_cache must be the path of a folder on a local disk, or None.")
        path = os.path.abspath(os.path.expanduser(os.fsdecode(folder)))
        if os.path.exists(path) and not os.path.isdir(path):
            raise ConfigError(f"disk_cache must be a folder, but {path} is a file.")
        return cls(path, parse_size("disk_cache_size", size), time.time())


@dataclass(frozen=True)
class Settings:
    """A loader's arguments, other than its samples and its engine. The defaults read everything once, in order."""

    batch_size: int
    drop_last: bool = False
    shuffle: bool = False
    seed: int = 0
    shuffle_buffer: int = 128 * MiB
    rank: int = 0
    world_size: int = 1
    transform: Transform | None = None
    collate_fn: CollateFn | None = None
    batch_transform: Transform | None = None
    augment: bool | None = None
    num_workers: int = 0
    cache_size: int = 0
    on_error: OnError = "raise"
    max_errors: int | float | None = None
    timeout: float = 300
    #: Whether training batches are bucketed, by the values that the mixture has for that.
    bucketed: bool = False
    #: None stands for the default, which depends on where the files are.
    read_size: int | None = None
    disk_cache: DiskCacheSettings | None = None
    #: Whether the job times its phases, for the profiler.
    timed: bool = False
    #: Whether other ranks share the cache, which then cannot be this rank's own stretch.
    served: bool = False
    #: How many ranks on this node have such a loader, and so share its memory.
    node_ranks: int = 1

    @classmethod
    def checked(cls, **given: Any) -> Settings:
        """The settings for a loader's arguments. One that is wrong raises `ConfigError`."""
        rank, world_size = _rank_and_world_size(given["rank"], given["world_size"])
        if rank >= world_size:
            raise ConfigError(f"rank counts from 0, so it must be below world_size={world_size}, not {rank}.")
        stands_alone = world_size == 1 and was_given(given["world_size"])
        return cls(
            batch_size=whole_number("batch_size", given["batch_size"], 1),
            drop_last=flag("drop_last", given["drop_last"]),
            shuffle=flag("shuffle", given["shuffle"]),
            shuffle_buffer=_shuffle_buffer(given["shuffle_buffer"]),
            rank=rank,
            world_size=world_size,
            transform=_function("transform", "sample", given["transform"]),
            collate_fn=_collate_fn(given["collate_fn"]),
            batch_transform=_function("batch_transform", "batch", given["batch_transform"]),
            augment=None if given["augment"] is None else flag("augment", given["augment"]),
            num_workers=worker_count(given["num_workers"]),
            cache_size=parse_size("cache_size", given["cache_size"]),
            on_error=error_policy(given["on_error"]),
            max_errors=_max_errors(given["max_errors"]),
            timeout=_timeout(given["timeout"]),
            read_size=None if given.get("read_size") is None else parse_size("read_size", given["read_size"]),
            disk_cache=DiskCacheSettings.checked(
                given.get("disk_cache"), given.get("disk_cache_size", DISK_CACHE_SIZE)
            ),
            seed=_seed(given["seed"], world_size),
            node_ranks=1 if stands_alone else ranks_on_node(),
        )


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def _rank_and_world_size(rank: Any, world_size: Any) -> tuple[int, int]:
    size = whole_number("world_size", world_size, 1)
    if not is_auto(rank):
        return whole_number("rank", rank, 0, "'auto' or "), size
    group = data_parallel_group()
    if was_given(world_size) and size != group.size:
        raise ConfigError(
            f"rank='auto' finds a world_size of {group.size}, by {group.source}, but world_size={size} was given. "
            "Leave world_size out and make the loader once the process group is formed, or give rank as a number."
        )
    if group.rank is None and group.size > 1:
        raise ConfigError(
            f"rank='auto' finds {group.size} processes, by {group.source}, but not which of them this is. Make the "
            "loader once the process group is formed (in Lightning, in train_dataloader), or give rank and world_size."
        )
    return group.rank or 0, group.size


def whole_number(name: str, value: Any, least: int, otherwise: str = "") -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ConfigError(f"{name} must be {otherwise}a whole number, {least} or more, not {value!r}.")
    return int(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ConfigError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}.")
    return str(value)


def error_policy(value: Any) -> OnError:
    policy: OnError = one_of("on_error", value, ("raise", "skip", "replace"))
    return policy


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _shuffle_buffer(value: Any) -> int:
    size = parse_size("shuffle_buffer", value)
    if not size:
        raise ConfigError("shuffle_buffer must be more than 0 bytes. For no shuffling, pass shuffle=False.")
    return size


def _function(name: str, argument: str, value: Any) -> Transform | None:
    if value is None:
        return None
    if not callable(value):
        raise ConfigError(f"{name} must be a function ({argument}, rng), not {value!r}.")
    if not takes(value, 2):
        raise ConfigError(f"{name} must take two arguments, ({argument}, rng), but takes {signature(value)}.")
    return value  # type: ignore[no-any-return]


def _collate_fn(value: Any) -> CollateFn | None:
    if value is not None and not takes(value, 1):
        found = f"one that takes {signature(value)}" if callable(value) else repr(value)
        raise ConfigError(f"collate_fn must be a function of one argument, a list of samples, not {found}.")
    return value  # type: ignore[no-any-return]


def takes(function: Any, count: int) -> bool:
    """Whether this can be called with so many arguments."""
    if not callable(function):
        return False
    try:
        parameters = signature(function)
    except (TypeError, ValueError):  # Some native functions do not say.
        return True
    try:
        parameters.bind(*[None] * count)
    except TypeError:
        return False
    return True


def worker_count(value: Any) -> int:
    if is_auto(value):
        return min(usable_cores(ranks_on_node()), _MOST_AUTOMATIC_WORKERS)
    return whole_number("num_workers", value, 0, "'auto' or ")


def _seed(value: Any, world_size: int) -> int:
    if value is not None:
        return whole_number("seed", value, 0, "None or ")
    if world_size > 1:
        raise ConfigError(
            "With world_size > 1, give every rank the same seed, so that their shares agree. "
            f"There are {world_size} ranks and no seed: pass seed=0, for example."
        )
    # Small enough to survive a JSON reader that has only doubles.
    return int(np.random.randint(1 << 53, dtype=np.int64))


def _max_errors(value: Any) -> int | float | None:
    if value is None:
        return None
    if isinstance(value, float | np.floating) and 0 <= value <= 1:
        return float(value)
    return whole_number("max_errors", value, 0, "None, a fraction from 0.0 to 1.0, or ")


def _timeout(value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not 0 < float(value) < np.inf:
        raise ConfigError(f"timeout must be a number of seconds above 0, not {value!r}.")
    return float(value)
