"""The checks on a DataLoader that has been put around `to_torch`, by the user, by Accelerate or by `Trainer`.

A loader's batches are already stacked, and already this rank's. A DataLoader tells its dataset nothing of what it will
do with them, so it is found on the stack.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tensorgen.errors import ConfigError
from tensorgen.frameworks.adapter import Adapter
from tensorgen.util.callers import frames_in
from tensorgen.util.tree import keyed_leaves

_CURE = "Use to_torch() with no DataLoader around it"
_TRAINER_CURE = (
    "Use a subclass of Trainer whose get_train_dataloader, get_eval_dataloader and get_test_dataloader return "
    "to_torch(as_dict=True) as it is"
)


@dataclass(frozen=True)
class OuterLoaders:
    """The data loaders, if any, through which a loader's batches are being asked for."""

    batches: Adapter
    #: PyTorch's DataLoader, and Accelerate's wrapper around that. Each is None if there is none.
    data_loader: Any
    prepared: Any
    in_trainer: bool

    @classmethod
    def around(cls, batches: Adapter) -> OuterLoaders:
        prepared = _outermost_iterating("accelerate.data_loader")
        data_loader = _outermost_iterating("torch.utils.data.dataloader") if prepared is None else prepared
        return cls(batches, data_loader, prepared, any(frames_in("transformers.trainer")))

    @property
    def changes_nothing(self) -> bool:
        """Whether there is a plain DataLoader, which passes the batches on one by one."""
        return self.prepared is None and self._is_direct and self.data_loader.batch_size is None

    def check(self) -> None:
        """Refuse what would repeat, lose or restack the batches. Warn of what somebody could have meant."""
        workers: int = getattr(self.data_loader, "num_workers", 0)
        if workers or torch.utils.data.get_worker_info() is not None:
            self._refuse("Each of a DataLoader's workers would give the whole epoch", "give the loader num_workers")
        world_size = self.batches._loader._settings.world_size
        if world_size > 1 and (self._is_sharded or self._dispatches_to > 1):
            self._refuse(
                f"This loader has one of {world_size} shares of each epoch, and Accelerate would divide that share "
                "again, so samples would be lost"
            )
        if self._is_sharded and self.data_loader.batch_size is None:
            self._refuse("With dispatch_batches=False, Accelerate cannot divide a DataLoader that has batch_size=None")
        if self._is_direct and self._stacks_again:
            found = f"A DataLoader with batch_size={self.data_loader.batch_size} takes each batch for one sample"
            if self.in_trainer:
                self._refuse(found)
            self.batches._loader._warnings.once(f"{found}, and batches them again. {_CURE}, or pass batch_size=None.")

    def with_checks(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The batches of one iteration, with the checks that a data loader of Accelerate's needs on the way."""
        return batches if self.prepared is None else self._read_ahead(batches)

    def _read_ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The batches, during which a saved state draws a warning, since Accelerate is ahead of the trainer."""
        warnings = self.batches._loader._warnings
        warnings.is_read_ahead = True
        try:
            is_divided = self._dispatches_to > 1 and self._is_direct and not self._stacks_again
            yield from self._evenly_divided(batches) if is_divided else batches
        finally:
            warnings.is_read_ahead = False

    def _evenly_divided(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The batches, up to one that Accelerate cannot divide among the processes, whose remainder it would drop."""
        processes = self._dispatches_to
        joined = 1 if self.prepared.split_batches else processes
        rows = 0
        for number, batch in enumerate(batches):
            if number % joined == 0 and rows % processes:
                self._refuse(
                    f"Accelerate cannot divide a step's samples evenly among {processes} processes, and would lose some"
                )
            rows += next(len(leaf) for _, leaf in keyed_leaves(batch))
            yield batch

    @property
    def _is_sharded(self) -> bool:
        """Whether each process is to keep only some of the batches that it reads."""
        return self.prepared is not None and type(self.prepared.dataset).__name__ == "IterableDatasetShard"

    @property
    def _dispatches_to(self) -> int:
        """Among how many processes the first one is to divide the batches that it reads."""
        return self.prepared.state.num_processes if type(self.prepared).__name__ == "DataLoaderDispatcher" else 1

    @property
    def _is_direct(self) -> bool:
        """Whether the DataLoader gets the batches as they are, and not through a dataset of the user's."""
        dataset = getattr(self.data_loader, "dataset", None)
        return (self.prepared.dataset.dataset if self._is_sharded else dataset) is self.batches

    @property
    def _stacks_again(self) -> bool:
        """Whether it makes batches of batches. With one at a time, a function of the user's may just unwrap it."""
        if self.data_loader.batch_size != 1:
            return self.data_loader.batch_size is not None
        collate = getattr(self.data_loader.collate_fn, "data_collator", self.data_loader.collate_fn)
        return str(getattr(collate, "__module__", "")).startswith(("torch.", "transformers."))

    def _refuse(self, found: str, also: str = "on several processes give the loader rank='auto'") -> None:
        raise ConfigError(f"{found}. {_TRAINER_CURE if self.in_trainer else _CURE}, and {also}.")


def _outermost_iterating(module: str) -> Any:
    """The object whose `__iter__`, of that module, is furthest up the stack."""
    iterating = [frame.f_locals.get("self") for frame in frames_in(module) if frame.f_code.co_name == "__iter__"]
    return iterating[-1] if iterating else None
