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
    """A place in a batch, in the user's words."""
    leaves = dict(keyed_leaves(batch_spec.template))
    if key in leaves:
        return repr(batch_spec.names[leaves[key]])
    return leaf_path_text(key)


def known_types(batch_spec: BatchSpec) -> list[tuple[str, DType]]:
    """The types that batches are sure to have, so that a refusal can come before the first."""
    pairs = zip(batch_spec.names, batch_spec.specs, strict=True)
    return [(repr(name), spec.dtype) for name, spec in pairs if spec.dtype is not None and not batch_spec.transformed]


class Adapter(ABC):
    """Each iteration is the loader's next epoch. Its position counts only the batches that have been yielded."""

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
    def _send(self, batch: Any) -> Callable[[], Any]:
        """Start copying a batch. The result gives the copy, fit for use."""

    def _mapped(self, function: Callable[[LeafPath, Array], Any], batch: Any) -> Any:
        return build(flatten(batch, []), [function(key, leaf) for key, leaf in keyed_leaves(batch)])

    def _epoch(self) -> Iterator[Any]:
        iterator = self._loader._begin()

        def start(position: Position) -> tuple[LoadedBatch, Callable[[], Any]] | TensorgenError:
            try:
                loaded = iterator.fetch(position)
                return loaded, self._send(loaded.batch)
            except TensorgenError as error:  # It is raised when that batch is due, after those before it.
                return error

        following = start(iterator.position)
        while True:
            # The delivery is held until its copy is done, and so is its slot.
            current, last = following, iterator.position.batch + 1 == len(self)
            if isinstance(current, TensorgenError):
                raise current
            if not last:
                following = start(iterator.position.plus(1, len(self)))
            batch = current[1]()
            iterator.accept(current[0])
            yield batch
            if last:
                return
            self._loader._batch_source.require_open()
