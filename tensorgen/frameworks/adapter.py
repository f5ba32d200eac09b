"""What the adapters for PyTorch and JAX share: an epoch whose next batch is always on its way to the device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tensorgen.errors import TensorgenError
from tensorgen.order.order import Position
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.util.arrays import Array, DType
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


class Adapter(ABC):
    """The base of what `Loader.to_torch` and `Loader.to_jax` return: a loader's batches, copied to a device.

    Each iteration is the loader's next epoch. One batch is copied ahead, but the loader's position counts only the
    batches that have been yielded.
    """

    def __init__(self, loader: Loader) -> None:
        loader._batch_source.require_open()
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._loader._batch_source.require_open()
        return self._epoch()

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

    @abstractmethod
    def _start_copy(self, batch: Any) -> Callable[[], Any]:
        """Start copying a batch to the device. Return a function that gives the copy, fit for use."""

    def _map_leaves(self, function: Callable[[LeafPath, Array], Any], batch: Any) -> Any:
        return build(flatten(batch, []), [function(key, leaf) for key, leaf in keyed_leaves(batch)])

    def _epoch(self) -> Iterator[Any]:
        iterator = self._loader._begin()

        def start(position: Position) -> tuple[LoadedBatch, Callable[[], Any]] | TensorgenError:
            try:
                loaded = iterator.fetch(position)
                return loaded, self._start_copy(loaded.batch)
            except TensorgenError as error:  # It is raised when that batch is due, after those before it.
                return error

        upcoming = start(iterator.position)
        while True:
            if isinstance(upcoming, TensorgenError):
                raise upcoming
            # The loaded batch is held until its copy is done, and so is its slot.
            loaded, finish_copy = upcoming
            last = iterator.position.batch + 1 == len(self)
            if not last:
                upcoming = start(iterator.position.plus(1, len(self)))
            batch = finish_copy()
            iterator.accept(loaded)
            yield batch
            if last:
                return
            self._loader._batch_source.require_open()
