"""ml4h's TensorMaps as fields. They are known by their methods, so ml4h is never imported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgen.faults import (
    Cause,
    FaultKind,
    ReadError,
)
from tensorgen.fields.field import Field

_METHODS = ("tensor_from_file", "postprocess_tensor", "input_name", "output_name")


def is_tensor_map(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in _METHODS)


@dataclass(frozen=True, eq=False)
class TensorMapReader:
    """Gives one map's tensor. `dependents` is shared by all the maps of a sample, in their order."""

    map: Any
    shape: tuple[int | None, ...]
    #: If this map is cached, the maps in use that are not.
    uncached_maps: tuple[Any, ...]

    @property
    def augments(self) -> bool:
        return bool(getattr(self.map, "augmentations", None))

    def __call__(self, group: Any, dependents: dict[Any, Any], augment: bool, caching: bool) -> Any:
        own, known = self.map, set(dependents)
        if own in dependents:  # As in ml4h, these are taken as they come.
            return self._fitted(dependents[own])
        tensor = own.postprocess_tensor(own.tensor_from_file(own, group, dependents), augment=augment, hd5=group)
        for other in self.uncached_maps if caching else ():
            if other in dependents and other not in known:
                raise ReadError(
                    Cause(
                        FaultKind.UNREADABLE,
                        f"it is cached, but sets the map {other.name!r}, which is not. "
                        "Name that map as its dependent_map",
                    )
                )
        return self._fitted(tensor)

    def _fitted(self, tensor: Any) -> Any:
        """In float32, and with the axes of the map's shape."""
        array = np.asarray(tensor)
        if array.ndim != len(self.shape) and None not in self.shape:
            shape = [size or 0 for size in self.shape]
            array = np.broadcast_to(array, shape) if not array.ndim else array
            array = array.reshape(shape) if array.size == np.prod(shape) else array
        if array.dtype.kind in "biu":
            return array.astype(np.float32)
        return array


def fields_of(maps: Sequence[Any]) -> list[Field]:
    """A field for each map. A map that comes twice, as in an autoencoder, is read once."""
    distinct = list({id(each): each for each in maps}.values())
    fresh = [each for each in distinct if not getattr(each, "cacheable", False) or getattr(each, "augmentations", None)]
    for each in fresh:  # The list grows: a map and its dependent are cached together or not at all.
        fresh += [other for other in distinct if other not in fresh and (_sets(each, other) or _sets(other, each))]
    cached = [each for each in distinct if each not in fresh]
    fields = {id(each): _field(each, each in cached, fresh if each in cached else []) for each in distinct}
    return [fields[id(each)] for each in maps]


def _sets(parent: Any, other: Any) -> bool:
    declared = getattr(parent, "dependent_map", None)
    return other in (declared if isinstance(declared, list | tuple) else [declared])


def _field(tensor_map: Any, cached: bool, uncached_maps: list[Any]) -> Field:
    shape = tuple(tensor_map.static_shape() if hasattr(tensor_map, "static_shape") else tensor_map.shape)
    text = _says(tensor_map, "is_text")
    field = Field(read=len, shape=shape, dtype=str if text else np.float32)
    field._source_spec = replace(
        field._source_spec,
        name=str(getattr(tensor_map, "name", tensor_map.input_name())),
        read=TensorMapReader(tensor_map, shape, tuple(uncached_maps)),
        cache=cached and not text and None not in shape,
    )
    if _says(tensor_map, "is_categorical") and len(shape) == 1 and shape[0] and shape[0] > 1:
        names = {number: name for name, number in (getattr(tensor_map, "channel_map", None) or {}).items()}
        field._processing = replace(
            field._processing, channels=tuple(names.get(number, number) for number in range(shape[0]))
        )
    return field


def _says(tensor_map: Any, question: str) -> bool:
    return bool(getattr(tensor_map, question, bool)())
