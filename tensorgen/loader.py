"""The loader: files in, batches out."""

from __future__ import annotations

import logging
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, NoReturn, TypeVar

from tensorgen.batches import checkpoint
from tensorgen.batches.feed import Delivery
from tensorgen.batches.plan import make_plan, warn_of_chunking
from tensorgen.batches.runtime import Runtime
from tensorgen.batches.stats import Stats
from tensorgen.batches.stream import Stream
from tensorgen.errors import ConfigError
from tensorgen.order.order import Position
from tensorgen.samples.paths import Path, find_files
from tensorgen.samples.request import Fields, Layout, check_fields
from tensorgen.samples.scanner import refuse_if_being_written
from tensorgen.samples.survey import Survey
from tensorgen.settings import OnError, Settings, Transform, one_of, whole_number

logger = logging.getLogger("tensorgen")

Batch = tuple[Any, ...]
Self = TypeVar("Self", bound="Loader")


class BatchIndexError(ConfigError, IndexError):
    """There is no batch with that number."""


class Loader:
    """Batches of NumPy arrays from HDF5 files, made by worker processes.

    >>> with Loader("shards/*.h5", "x", "y", batch_size=4, seed=0) as loader:
    ...     for x, y in loader:
    ...         print(x.shape, y.shape)
    (4, 3) (4,)
    (2, 3) (2,)

    Args:
        paths: A file, a folder, a glob, or a list of those.
        inputs: A dataset's path, or a list, tuple or dict of them. Inferred where there is only one reading.
        outputs: The same, for the targets.
        layout: "rows" if each row of the datasets is a sample, "files" if each file is one, or "auto".
        sample_weight: The same as `inputs`, for a third part of each batch.
        batch_size: Samples in a batch.
        drop_last: Whether to leave out a last batch that is not full.
        shuffle: Whether each epoch has a new random order.
        seed: Sets the order and the transforms' randomness. None draws one from NumPy's global state.
        shuffle_buffer: Bytes of decoded chunks that the shuffle may hold, where a chunk has many rows.
        rank: Which share of each epoch this process takes.
        world_size: How many processes share each epoch.
        transform: A function `(sample, rng)` that returns a sample. It runs in the workers.
        batch_transform: The same for a whole batch.
        num_workers: Exactly that many processes; 0 for none; or "auto" for one a core.
        cache_size: Bytes of decoded samples to keep between epochs, shared by the workers.
        on_error: What becomes of a sample that cannot be read: "raise", "skip" or "replace".
        max_errors: How many samples may fail in an epoch, as a count or a fraction. None is no limit.
        timeout: Seconds that a worker may go without progress before it is replaced.
    """

    def __init__(
        self,
        paths: Path | Iterable[Path],
        inputs: Fields | None = None,
        outputs: Fields | None = None,
        *,
        layout: Layout = "auto",
        sample_weight: Fields | None = None,
        batch_size: int = 32,
        drop_last: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        shuffle_buffer: int | str = "1GiB",
        rank: int = 0,
        world_size: int = 1,
        transform: Transform | None = None,
        batch_transform: Transform | None = None,
        num_workers: int | Literal["auto"] = "auto",
        cache_size: int | str = 0,
        on_error: OnError = "raise",
        max_errors: int | float | None = 0.1,
        timeout: float = 300,
    ) -> None:
        check_fields(inputs, outputs, sample_weight)
        one_of("layout", layout, ("auto", "rows", "files"))
        settings = Settings.checked(
            batch_size=batch_size,
            drop_last=drop_last,
            shuffle=shuffle,
            seed=seed,
            shuffle_buffer=shuffle_buffer,
            rank=rank,
            world_size=world_size,
            transform=transform,
            batch_transform=batch_transform,
            num_workers=num_workers,
            cache_size=cache_size,
            on_error=on_error,
            max_errors=max_errors,
            timeout=timeout,
        )
        files = find_files(paths)
        refuse_if_being_written(files)
        self._seed_was_drawn = seed is None
        self._description: dict[str, Any] | None = None
        self._runtime = runtime = Runtime(settings)
        self._stream = Stream(runtime)
        self._finalizer = weakref.finalize(self, runtime.close)
        tolerant, alone = on_error != "raise", world_size == 1
        ragged = transform is not None or batch_size == 1
        try:
            samples = runtime.with_engine(
                lambda engine: Survey(engine, files, tolerant=tolerant, alone=alone).run(
                    inputs, outputs, sample_weight, layout, ragged
                )
            )
            runtime.follow(make_plan(samples, settings))
        except BaseException:
            self.close()
            raise
        count = settings.num_workers
        logger.info("%s. Reading with %d worker%s.", samples, count, "s" * (count != 1))
        warn_of_chunking(runtime.plan)

    def __len__(self) -> int:
        """Batches in an epoch, the same on every rank."""
        return len(self._stream)

    def __iter__(self) -> Iterator[Batch]:
        """One epoch. Each iterator begins the next epoch at its first `next()`."""
        self._runtime.require_open()
        return (delivery.batch for delivery in self._epoch())

    def with_ids(self) -> Iterator[tuple[list[str], Batch]]:
        """One epoch of `(ids, batch)`, with the ids of the samples that the batch really holds.

        >>> ids, (x, y) = next(Loader("shards/*.h5", batch_size=4, shuffle=False).with_ids())
        >>> ids
        ['a:0', 'a:1', 'a:2', 'b:0']
        """
        self._runtime.require_open()
        return ((self._runtime.plan.recipe.samples.ids(d.samples), d.batch) for d in self._epoch())

    def batch(self, i: int, epoch: int = 0) -> Batch:
        """Batch `i` of that epoch. The loader's position and statistics stay as they are."""
        position = Position(whole_number("epoch", epoch, 0), self._batch_number(i))
        batch: Batch = self._stream.peek(position).batch
        return batch

    def set_epoch(self, n: int) -> None:
        """Make the next iteration epoch `n`."""
        self._stream.move_to(Position(whole_number("The epoch", n, 0), 0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, ready for JSON.

        >>> loader = Loader("shards/*.h5", batch_size=4)
        >>> first = next(iter(loader))
        >>> resumed = Loader("shards/*.h5", batch_size=4)
        >>> resumed.load_state_dict(loader.state_dict())
        >>> [len(x) for x, y in resumed]
        [2]
        """
        place = self._stream.place
        return self._state_at(place.position, place.failed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a `state_dict`. A loader that was given no seed takes its seed."""
        self._runtime.require_open()
        saved = checkpoint.parse(state)
        plan, description = self._runtime.plan, self._described()
        samples = plan.recipe.samples.without(saved.left_out, "it was left out when the state was saved")
        settings = plan.recipe.settings
        if self._seed_was_drawn and saved.settings.get("seed") != settings.seed:
            settings = replace(settings, seed=whole_number("The state's seed", saved.settings.get("seed"), 0))
        if samples is not plan.recipe.samples or settings is not plan.recipe.settings:
            plan = make_plan(samples, settings)
            description = checkpoint.describe(plan)
        checkpoint.require_fit(saved, plan, description)
        if plan is not self._runtime.plan:
            self._runtime.follow(plan)
            self._description = description
        self._stream.move_to(saved.position, saved.failed)

    @property
    def stats(self) -> Stats:
        """What happened in the last finished epoch."""
        return self._stream.stats

    @property
    def worker_pids(self) -> list[int]:
        """The process ids of the live workers."""
        return self._runtime.pids

    def close(self) -> None:
        """Stop the workers and close every file. Batches already delivered stay valid."""
        self._finalizer()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        plan = getattr(getattr(self, "_runtime", None), "plan", None)
        return f"<{type(self).__name__} of {plan.recipe.samples}>" if plan else object.__repr__(self)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} owns processes, so it cannot be pickled or copied. "
            "Make one in each process, and save its position with state_dict()."
        )

    def _epoch(self) -> Iterator[Delivery]:
        reading = self._stream.begin()
        yield reading.next()
        while reading.position.batch:
            yield reading.next()

    def _batch_number(self, i: int) -> int:
        try:
            number = operator.index(i)
        except TypeError:
            raise ConfigError(f"A batch's number must be a whole number, not {i!r}.") from None
        if not -len(self) <= number < len(self):
            raise BatchIndexError(f"There is no batch {number}: an epoch has {len(self):,}.")
        return number % len(self)

    def _described(self) -> dict[str, Any]:
        if self._description is None:
            self._description = checkpoint.describe(self._runtime.plan)
        return self._description

    def _state_at(self, position: Position, failed: int) -> dict[str, Any]:
        return checkpoint.save(self._described(), position, failed)
