"""Batches as PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from tensorgen.devices.device import Device
from tensorgen.devices.probes import METAL
from tensorgen.errors import ConfigError
from tensorgen.frameworks.adapter import Adapter, known_types, leaf_name
from tensorgen.util.arrays import Array, DType
from tensorgen.util.tree import LeafPath, keyed_leaves

if TYPE_CHECKING:
    from tensorgen.api.loader import Loader


class _EpochSetter:
    """Lightning tells `sampler.set_epoch` each epoch's number, and restores nothing else at an epoch's end."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, n: int) -> None:
        # The rest of an epoch that has been restored is kept.
        if self._loader._tracker.cursor.start.epoch != n:
            self._loader.set_epoch(n)


class TorchBatches(Adapter, torch.utils.data.IterableDataset):  # type: ignore[misc]
    """What `Loader.to_torch` returns. Text stays a NumPy array, since no tensor holds it."""

    def __init__(self, loader: Loader, device: Device) -> None:
        super().__init__(loader)
        self.device = device
        self.sampler, self.batch_sampler = _EpochSetter(loader), None
        self._copying: Any = None
        for name, dtype in known_types(loader._batch_source.batch_spec):
            self._require_held(name, dtype)

    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None:
            raise ConfigError(
                "Each of a DataLoader's workers would give the whole epoch. Use to_torch() with no DataLoader around "
                "it, and give the loader num_workers."
            )
        return super().__iter__()

    def _send(self, batch: Any) -> Callable[[], Any]:
        tensors, target = self._mapped(self._tensor, batch), self.device.native
        if self.device.kind == "cpu":
            return lambda: tensors
        if self.device.platform == METAL:  # Its memory is the CPU's, so there is nothing to pin or to overlap.
            return lambda: self._mapped(lambda _, leaf: _on(leaf, target), tensors)
        self._copying = self._copying or torch.cuda.Stream(target)
        with torch.cuda.stream(self._copying):
            # Pinning copies, so the slot is done with at once. PyTorch keeps pinned memory until its copy has run.
            copies = self._mapped(lambda _, leaf: _on(leaf, target, pinned=True), tensors)
        copied = self._copying.record_event()

        def receive() -> Any:
            training = torch.cuda.current_stream(target)
            training.wait_event(copied)
            for _, leaf in keyed_leaves(copies):
                if torch.is_tensor(leaf):
                    leaf.record_stream(training)  # Or its memory could be given to the next copy during the step.
            return copies

        return receive

    def _tensor(self, key: LeafPath, leaf: Array) -> Any:
        if leaf.dtype.kind in "SU":
            return leaf
        if not self._holds(leaf.dtype):
            self._require_held(leaf_name(self._loader._batch_source.batch_spec, key), leaf.dtype)
        return torch.from_numpy(leaf)

    def _holds(self, dtype: DType) -> bool:
        double = dtype.char in "dD" and self.device.platform == METAL
        return dtype.kind in "biufcSU" and dtype.char not in "gG" and not double

    def _require_held(self, name: str, dtype: DType) -> None:
        if not self._holds(dtype):
            where = " on Metal" * (self.device.platform == METAL)
            raise ConfigError(
                f"{name} is {dtype}, which PyTorch cannot hold{where}. Give its Field a dtype, or a member."
            )


def _on(leaf: Any, target: str, *, pinned: bool = False) -> Any:
    if not torch.is_tensor(leaf):
        return leaf
    return leaf.pin_memory().to(target, non_blocking=True) if pinned else leaf.to(target)
