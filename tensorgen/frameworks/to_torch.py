"""Batches as PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from tensorgen.devices.device import Device
from tensorgen.devices.probes import METAL
from tensorgen.errors import ConfigError
from tensorgen.frameworks.adapter import Adapter, known_types, leaf_name, map_leaves
from tensorgen.frameworks.background import BackgroundThread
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


class _CudaCopier:
    """The copying of batches to a CUDA or ROCm device: a thread pins each, and starts its copy on a side stream.

    It does not refer to the loader, which keeps the copy of the next epoch's first batch and must still be freed.
    """

    def __init__(self, target: str) -> None:
        self._target = target
        self._thread = BackgroundThread("tensorgen-pin")
        self._stream: Any = None

    def start(self, tensors: Any) -> Callable[[], Any]:
        """Start copying a batch. Return a function that gives the copy, fit for use on its caller's stream."""
        if self._stream is None:
            self._stream = torch.cuda.Stream(self._target)
        return partial(self._finish, self._thread.submit(partial(self._pin_and_copy, tensors)))

    def _pin_and_copy(self, tensors: Any) -> tuple[Any, Any]:
        """The tensors on the device, and the event that marks the end of their copy. It runs in the thread."""
        # A new thread's current device is the first GPU, on which every rank would otherwise make a context.
        torch.cuda.set_device(self._target)
        with torch.cuda.stream(self._stream):
            # Pinning copies, without Python's lock. PyTorch keeps the pinned memory until the device has read it.
            copies = map_leaves(lambda _, leaf: _to_device(leaf, self._target, pinned=True), tensors)
        return copies, self._stream.record_event()

    def _finish(self, started: Future[tuple[Any, Any]]) -> Any:
        copies, copied = started.result()
        training_stream = torch.cuda.current_stream(self._target)
        training_stream.wait_event(copied)
        for _, leaf in keyed_leaves(copies):
            if torch.is_tensor(leaf):
                # Or its memory could be given to the next copy during the step.
                leaf.record_stream(training_stream)
        return copies


class TorchBatches(Adapter, torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A loader's batches as PyTorch tensors on a device, which `Loader.to_torch` returns.

    Text stays a NumPy array, since no tensor holds it.
    """

    def __init__(self, loader: Loader, device: Device) -> None:
        super().__init__(loader)
        self.device = device
        self.sampler = _EpochSetter(loader)
        self.batch_sampler = None
        pins = device.kind == "gpu" and device.platform != METAL
        self._cuda_copier = _CudaCopier(device.native) if pins else None
        self._copies_across_epochs = pins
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
        tensors = map_leaves(self._tensor, batch)
        if self._cuda_copier is not None:
            return self._cuda_copier.start(tensors)
        if self.device.platform == METAL:  # Its memory is the CPU's, so there is nothing to pin or to overlap.
            return lambda: map_leaves(lambda _, leaf: _to_device(leaf, self.device.native), tensors)
        return lambda: tensors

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
