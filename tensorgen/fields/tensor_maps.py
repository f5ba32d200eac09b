"""ml4h's TensorMaps as fields. They are known by their methods, so ml4h is never imported."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.field import Field
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.fields.source_spec import SourceSpec

_METHODS = ("tensor_from_file", "postprocess_tensor", "input_name", "output_name")


def is_tensor_map(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in _METHODS)


@dataclass(frozen=True, eq=False)
class TensorMapReader:
    """The read function of a field that stands for an ml4h TensorMap.

    A worker calls it for each sample. `dependents` is shared by all the maps of that sample, in their order, and holds
    the values that maps make for one another.
    """

    #: The TensorMap.
    map: Any
    shape: tuple[int | None, ...]
    #: If this map is cached, the maps in use that are not.
    uncached_maps: tuple[Any, ...]

    @property
    def augments(self) -> bool:
        return bool(getattr(self.map, "augmentations", None))

    def __call__(self, group: Any, dependents: dict[Any, Any], augment: bool, caching: bool) -> Any:
        tensor_map = self.map
        set_before = set(dependents)
        if tensor_map in dependents:  # As in ml4h, these are taken as they come.
            return self._fitted(dependents[tensor_map])
        tensor = tensor_map.tensor_from_file(tensor_map, group, dependents)
        tensor = tensor_map.postprocess_tensor(tensor, augment=augment, hd5=group)
        if caching:
            for other in self.uncached_maps:
                if other in dependents and other not in set_before:
                    raise ReadError(
                        Cause(
                            FaultKind.UNREADABLE,
                            f"it is cached, but sets the map {other.name!r}, which is not. "
                            "Name that map as its dependent_map",
                        )
                    )
        return self._fitted(tensor)

    def _fitted(self, tensor: Any) -> Any:
        """A map's result as an array with the axes of the map's shape. Integers and booleans become float32."""
        array = np.asarray(tensor)
        if array.ndim != len(self.shape) and None not in self.shape:
            shape = [size or 0 for size in self.shape]
            if not array.ndim:
                array = np.broadcast_to(array, shape)
            if array.size == np.prod(shape):
                array = array.reshape(shape)
        if array.dtype.kind in "biu":
            return array.astype(np.float32)
        return array


def fields_of(maps: Sequence[Any]) -> list[Field]:
    """A field for each map. A map that comes twice, as in an autoencoder, is read once."""
    distinct = list({id(tensor_map): tensor_map for tensor_map in maps}.values())
    uncached = [tensor_map for tensor_map in distinct if not _is_cacheable(tensor_map)]
    for tensor_map in uncached:  # The list grows: a map and its dependent are cached together or not at all.
        linked = [other for other in distinct if _sets(tensor_map, other) or _sets(other, tensor_map)]
        uncached += [other for other in linked if other not in uncached]
    fields = {}
    for tensor_map in distinct:
        cached = tensor_map not in uncached
        fields[id(tensor_map)] = _field(tensor_map, cached, uncached if cached else [])
    return [fields[id(tensor_map)] for tensor_map in maps]


def _is_cacheable(tensor_map: Any) -> bool:
    return bool(getattr(tensor_map, "cacheable", False)) and not getattr(tensor_map, "augmentations", None)


def _sets(parent: Any, other: Any) -> bool:
    """Whether `parent` declares that it makes the value of `other`."""
    declared = getattr(parent, "dependent_map", None)
    return other in (declared if isinstance(declared, list | tuple) else [declared])


def _field(tensor_map: Any, cached: bool, uncached_maps: list[Any]) -> Field:
    shape = tuple(tensor_map.static_shape() if hasattr(tensor_map, "static_shape") else tensor_map.shape)
    text = _says(tensor_map, "is_text")
    source_spec = SourceSpec(
        kind="read",
        name=str(getattr(tensor_map, "name", tensor_map.input_name())),
        read=TensorMapReader(tensor_map, shape, tuple(uncached_maps)),
        cache=cached and not text and None not in shape,
    )
    processing = ProcessingSpec.fitting(shape, str if text else np.float32)
    if _says(tensor_map, "is_categorical") and len(shape) == 1 and shape[0] and shape[0] > 1:
        names = {number: name for name, number in (getattr(tensor_map, "channel_map", None) or {}).items()}
        processing = replace(processing, one_hot_names=tuple(names.get(number, number) for number in range(shape[0])))
    return Field._from_specs(source_spec, processing)


def _says(tensor_map: Any, question: str) -> bool:
    """The answer of a method such as `is_text`. False if the map has no such method."""
    return hasattr(tensor_map, question) and bool(getattr(tensor_map, question)())
