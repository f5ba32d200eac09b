"""Batches as tensors for Keras on PyTorch, which copies every NumPy array that it is given."""

from __future__ import annotations

from types import FrameType
from typing import Any

import numpy as np

from tensorgen.frameworks.adapter import map_leaves
from tensorgen.frameworks.keras.base import keras
from tensorgen.util.arrays import Array
from tensorgen.util.tree import LeafPath

# Keras converts a tensor of one of these types just as it does an array. It widens uint16 and uint32 only in arrays.
_CONVERTED_ALIKE = frozenset(
    map(np.dtype, ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"])
)


def for_caller(batch: Any, caller: FrameType) -> Any:
    """A batch as tensors over the same memory if `caller` would make tensors of it next, and otherwise as it is."""
    if not _converts_to_torch(caller):
        return batch
    if getattr(caller.f_locals.get("self"), "class_weight", None) is not None and isinstance(batch, tuple):
        # Keras computes the weights from the targets in NumPy, so those stay arrays.
        return (map_leaves(_shared_tensor, batch[0]), *batch[1:])
    return map_leaves(_shared_tensor, batch)


def _converts_to_torch(caller: FrameType) -> bool:
    """Whether a frame is Keras's data adapter, asking on behalf of the PyTorch dataset that Keras puts around it.

    A user's subclass or wrapper has a frame of its own in between, and so gets arrays.
    """
    consumer = caller.f_back
    return (
        _is_data_adapter(caller)
        and consumer is not None
        and _is_data_adapter(consumer)
        and consumer.f_code.co_name == "__iter__"
        and keras.backend.backend() == "torch"
    )


def _is_data_adapter(frame: FrameType) -> bool:
    module: str = frame.f_globals.get("__name__", "")
    return module.startswith("keras.") and ".data_adapters." in module


def _shared_tensor(_: LeafPath, leaf: Array) -> Any:
    """A tensor over a leaf's memory, or the leaf itself where the model might otherwise receive something else."""
    import torch

    if leaf.dtype in _CONVERTED_ALIKE and leaf.flags.carray:  # Contiguous, aligned and writeable.
        return torch.from_numpy(leaf)
    return leaf
