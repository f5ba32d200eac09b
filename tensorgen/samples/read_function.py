"""A function of the user's that reads one sample through h5py, and what it is called with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.samples.locator import SampleLocator


class SampleCall(NamedTuple):
    """The context in which a worker calls the read functions of one sample, besides its open file or group."""

    locator: SampleLocator
    shard: int
    row: int
    #: What the sample's TensorMaps have made for one another so far.
    dependents: dict[Any, Any]
    #: Whether TensorMaps should apply their augmentations.
    augment: bool
    #: Whether the loader has a cache of samples.
    caching: bool


@dataclass(frozen=True, eq=False)
class ReadFunction:
    """A field's `read`, or the reader of an ml4h TensorMap, with what a worker must know to call it."""

    callable: Callable[..., Any]
    #: Whether it takes the sample's index as well as its group.
    indexed: bool
    #: What its result is padded with, where that is fitted to a fixed shape for the cache.
    pad: Any

    @property
    def label(self) -> str:
        """What messages call it."""
        return "its TensorMap" if isinstance(self.callable, TensorMapReader) else "read"

    @property
    def augments(self) -> bool:
        return isinstance(self.callable, TensorMapReader) and self.callable.augments

    def arguments(self, call: SampleCall) -> tuple[Any, ...]:
        """The arguments to pass after the sample's file or group."""
        if isinstance(self.callable, TensorMapReader):
            return call.dependents, call.augment, call.caching
        return (call.locator.h5py_index(call.shard, call.row),) if self.indexed else ()

    def is_set_by_another(self, call: SampleCall) -> bool:
        """Whether another TensorMap has just made this one's value, which then counts for more than a cached one."""
        return isinstance(self.callable, TensorMapReader) and self.callable.map in call.dependents
