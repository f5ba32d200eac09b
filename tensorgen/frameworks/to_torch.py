"""Batches as PyTorch's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from tensorgen.devices.device import Device
from tensorgen.devices.probes import METAL
from tensorgen.errors import ConfigError
from tensorgen.frameworks import hugging_face, outer_loaders
from tensorgen.frameworks.adapter import Adapter, known_types, leaf_name, map_leaves
from tensorgen.frameworks.background import BackgroundThread
from tensorgen.frameworks.loader_parts import BatchesByNumber, BatchNumbers
from tensorgen.settings import flag
from tensorgen.util.arrays import Array, DType
from tensorgen.util.tree import LeafPath, keyed_leaves

if TYPE_CHECKING:
    from tensorgen.api.loader import Loader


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

    Text stays a NumPy array, since no tensor holds it. It takes a DataLoader's place, so it has those of a DataLoader's
    attributes that Lightning and Hugging Face use to set the epoch and to skip batches.
    """

    prefetch_factor = None

    def __init__(self, loader: Loader, device: Device, *, as_dict: bool = False) -> None:
        super().__init__(loader)
        self.device = device
        self._as_dict = flag("as_dict", as_dict)
        if as_dict and not loader._batch_source.batch_spec.transformed:
            _as_one_dict(loader._batch_source.batch_spec.template)
        pins = device.kind == "gpu" and device.platform != METAL
        self._cuda_copier = _CudaCopier(device.native) if pins else None
        self._copies_across_epochs = pins
        for name, dtype in known_types(loader._batch_source.batch_spec):
            self._require_supported(name, dtype)

    def __iter__(self) -> Iterator[Any]:
        outer = outer_loaders.OuterLoaders.around(self)
        outer.check()
        batches = super().__iter__()
        if self._as_dict:
            batches = (_as_one_dict(batch) for batch in batches)
        if loop := hugging_face.evaluation_loop_over(outer.data_loader if outer.changes_nothing else self):
            return hugging_face.for_evaluation(batches, self._loader, loop)
        if outer.in_trainer:
            hugging_face.check_resumed_position(self)
        return outer.with_checks(batches)

    @property
    def sampler(self) -> BatchNumbers:
        return BatchNumbers(self)

    batch_sampler = sampler

    @property
    def dataset(self) -> BatchesByNumber:
        return BatchesByNumber(self)

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        return batch

    def set_epoch(self, n: int) -> None:
        outer = outer_loaders.OuterLoaders.around(self)
        if outer.prepared is None:
            super().set_epoch(n)
        else:
            # As each iteration starts, Accelerate passes on its own count of them, which knows nothing of a state.
            outer.check()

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


def _as_one_dict(batch: Any) -> dict[Any, Any]:
    """The keys of a batch's inputs, outputs and sample weights, in one dict."""
    merged: dict[Any, Any] = {}
    parts = batch if isinstance(batch, tuple | list) else [batch]
    for name, part in zip(("inputs", "outputs", "sample_weight"), parts, strict=False):
        if not isinstance(part, Mapping):
            raise ConfigError(
                f"as_dict=True needs a key for each array, but {name} is not a dict. Give the fields as dicts, such "
                "as {'input_ids': 'tokens'} and {'labels': 'label'}, and have any transform return dicts."
            )
        if shared := [key for key in part if key in merged]:
            raise ConfigError(f"as_dict=True makes one dict, but {name} has the key {shared[0]!r} again. Rename one.")
        merged.update(part)
    if len(parts) > 3:
        raise ConfigError(f"as_dict=True takes inputs, outputs and sample_weight, but a batch has {len(parts)} parts.")
    return merged


def _to_device(leaf: Any, target: str, *, pinned: bool = False) -> Any:
    if not torch.is_tensor(leaf):
        return leaf
    return leaf.pin_memory().to(target, non_blocking=True) if pinned else leaf.to(target)
