"""What the adapters for PyTorch and JAX share: an epoch whose next batch is always on its way to the device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorgen.errors import TensorgenError
from tensorgen.order.order import Position
from tensorgen.pipeline.epochs import EpochIterator
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.settings import whole_number
from tensorgen.util.arrays import DType
from tensorgen.util.tree import LeafPath, build, flatten, keyed_leaves, leaf_path_text

if TYPE_CHECKING:
    from tensorgen.api.loader import Loader


def leaf_name(batch_spec: BatchSpec, key: LeafPath) -> str:
    """What messages call a leaf of a batch: its field's name, or its path if a transform made it."""
    leaves = dict(keyed_leaves(batch_spec.template))
    if key in leaves:
        return repr(batch_spec.names[leaves[key]])
    return leaf_path_text(key)


def known_types(batch_spec: BatchSpec) -> list[tuple[str, DType]]:
    """The names and types that batches are sure to have, so that a refusal can come before the first batch."""
    if batch_spec.transformed:
        return []
    pairs = zip(batch_spec.names, batch_spec.specs, strict=True)
    return [(repr(name), spec.dtype) for name, spec in pairs if spec.dtype is not None]


def map_leaves(function: Callable[[LeafPath, Any], Any], batch: Any) -> Any:
    """A batch of the same structure, with `function(key, leaf)` in place of each leaf."""
    return build(flatten(batch, []), [function(key, leaf) for key, leaf in keyed_leaves(batch)])


class _StartedCopy(NamedTuple):
    """A batch whose copy to the device has been started. Holding it keeps the batch's slot from being reused."""

    loaded: LoadedBatch
    finish: Callable[[], Any]


class Adapter(ABC):
    """The base of what `Loader.to_torch` and `Loader.to_jax` return: a loader's batches, copied to a device.

    Each iteration is the loader's next epoch. One batch is copied ahead, but the loader's position counts only the
    batches that have been yielded. Batches are fetched by the thread that iterates, so an interrupt reaches every wait.
    """

    device: Any
    #: Whether the next epoch's first batch is copied during this epoch's last step.
    _copies_across_epochs = False

    def __init__(self, loader: Loader) -> None:
        loader._batch_source.require_open()
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._loader._batch_source.require_open()
        return self._epoch()

    def set_epoch(self, n: int) -> None:
        """Make the next iteration epoch `n`. If a state in that epoch has just been loaded, it goes on from there."""
        if self._loader._tracker.cursor.start.epoch != whole_number("The epoch", n, 0):
            self._loader.set_epoch(n)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

    @abstractmethod
    def _start_copy(self, batch: Any) -> Callable[[], Any]:
        """Start copying a batch to the device. Return a function that gives the copy, fit for use."""

    def _epoch(self) -> Iterator[Any]:
        iterator = self._loader._begin()
        upcoming = self._start_first(iterator)
        while True:
            if isinstance(upcoming, TensorgenError):
                raise upcoming
            current = upcoming
            last = iterator.position.batch + 1 == len(self)
            if not last:
                upcoming = self._start(iterator, iterator.position.plus(1, len(self)))
            elif self._copies_across_epochs:
                iterator.fetch_early_batch(self.device, self._start_copy)
            batch = iterator.wait_for(current.finish)
            iterator.accept(current.loaded)
            yield batch
            if last:
                return
            self._loader._batch_source.require_open()

    def _start_first(self, iterator: EpochIterator) -> _StartedCopy | TensorgenError:
        """Start copying an iteration's first batch, unless the iteration before it has."""
        early_batch = iterator.take_early_batch(iterator.position)
        if early_batch is None:
            return self._start(iterator, iterator.position)
        finish = early_batch.copies.get(self.device) or self._timed_start_copy(iterator, early_batch.loaded)
        return _StartedCopy(early_batch.loaded, finish)

    def _start(self, iterator: EpochIterator, position: Position) -> _StartedCopy | TensorgenError:
        """Fetch a batch and start copying it. An error is returned, to be raised after the batches before it."""
        try:
            loaded = iterator.fetch(position)
            return _StartedCopy(loaded, self._timed_start_copy(iterator, loaded))
        except TensorgenError as error:
            return error

    def _timed_start_copy(self, iterator: EpochIterator, loaded: LoadedBatch) -> Callable[[], Any]:
        return iterator.wait_for(partial(self._start_copy, loaded.batch))
