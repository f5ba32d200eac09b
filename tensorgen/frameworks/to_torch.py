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
    """A stand-in for a DataLoader's sampler, through which Lightning sets the loader's epoch.

    Lightning tells `sampler.set_epoch` each epoch's number, and restores nothing else at an epoch's end.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, n: int) -> None:
        # The rest of an epoch that has been restored is kept.
        if self._loader._tracker.cursor.start.epoch != n:
            self._loader.set_epoch(n)


class TorchBatches(Adapter, torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A loader's batches as PyTorch tensors on a device, which `Loader.to_torch` returns.

    Text stays a NumPy array, since no tensor holds it.
    """

    def __init__(self, loader: Loader, device: Device) -> None:
        super().__init__(loader)
        self.device = device
        self.sampler = _EpochSetter(loader)
        self.batch_sampler = None
        self._copy_stream: Any = None
        for name, dtype in known_types(loader._batch_source.batch_spec):
            self._require_supported(name, dtype)

    def __iter__(self) -> Iterator[Any]:
        if torch.utils.data.get_worker_info() is not None:
            raise ConfigError(
                "Each of a DataLoader's workers would give the whole epoch. Use to_torch() with no DataLoader around "
                "it, and give the loader num_workers."
            )
        return super().__iter__()

    def _start_copy(self, batch: Any) -> Callable[[], Any]:
        tensors = self._map_leaves(self._tensor, batch)
        target = self.device.native
        if self.device.kind == "cpu":
            return lambda: tensors
        if self.device.platform == METAL:  # Its memory is the CPU's, so there is nothing to pin or to overlap.
            return lambda: self._map_leaves(lambda _, leaf: _to_device(leaf, target), tensors)
        self._copy_stream = self._copy_stream or torch.cuda.Stream(target)
        with torch.cuda.stream(self._copy_stream):
            # Pinning copies, so the slot is done with at once. PyTorch keeps pinned memory until its copy has run.
            copies = self._map_leaves(lambda _, leaf: _to_device(leaf, target, pinned=True), tensors)
        copied = self._copy_stream.record_event()

        def finish_copy() -> Any:
            training_stream = torch.cuda.current_stream(target)
            training_stream.wait_event(copied)
            for _, leaf in keyed_leaves(copies):
                if torch.is_tensor(leaf):
                    leaf.record_stream(
                        training_stream
                    )  # Or its memory could be given to the next copy during the step.
            return copies

        return finish_copy

    def _tensor(self, key: LeafPath, leaf: Array) -> Any:
        if leaf.dtype.kind in "SU":
            return leaf
        if not self._supports(leaf.dtype):
            self._require_supported(leaf_name(self._loader._batch_source.batch_spec, key), leaf.dtype)
        return torch.from_numpy(leaf)

    def _supports(self, dtype: DType) -> bool:
        double_on_metal = dtype.char in "dD" and self.device.platform == METAL
        return dtype.kind in "biufcSU" and dtype.char not in "gG" and not double_on_metal

    def _require_supported(self, name: str, dtype: DType) -> None:
        if not self._supports(dtype):
            where = " on Metal" if self.device.platform == METAL else ""
            raise ConfigError(
                f"{name} is {dtype}, which PyTorch cannot hold{where}. Give its Field a dtype, or a member."
            )


def _to_device(leaf: Any, target: str, *, pinned: bool = False) -> Any:
    if not torch.is_tensor(leaf):
        return leaf
    return leaf.pin_memory().to(target, non_blocking=True) if pinned else leaf.to(target)
