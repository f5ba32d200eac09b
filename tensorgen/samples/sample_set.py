"""The numbered samples of some files, with the tensors that are made of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.processing_spec import Figures
from tensorgen.fields.tensor_maps import TensorMapReader
from tensorgen.hdf5.index import ShardIndex
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.samples.value_sources import FunctionSource, ValueSource
from tensorgen.util.tree import Template


@dataclass(frozen=True, eq=False)
class SampleSet:
    frame: SampleIndex
    indexes: tuple[ShardIndex, ...]
    origins: tuple[ValueSource, ...]
    #: The structure of a batch. The rest has an entry for each of its leaves, of which the inputs come first.
    template: Template
    tensors: tuple[BoundField, ...]
    names: tuple[str, ...]
    inputs: int

    @cached_property
    def needed(self) -> list[int]:
        """The origins that are read, in the order of the fields."""
        return list(dict.fromkeys(number for tensor in self.tensors for number, _ in tensor.pieces))

    @cached_property
    def augments(self) -> list[str]:
        """The fields that have augmentations of their own."""
        functions = [getattr(self.origins[tensor.pieces[0][0]], "function", None) for tensor in self.tensors]
        return [
            name
            for name, tensor, function in zip(self.names, self.tensors, functions, strict=True)
            if tensor.steps.gives == "values"
            and (tensor.steps.augment or (isinstance(function, TensorMapReader) and function.augments))
        ]

    @cached_property
    def calls_functions(self) -> bool:
        called = any(isinstance(self.origins[number], FunctionSource) for number in self.needed)
        return called or any(tensor.steps.validate or tensor.steps.augment for tensor in self.tensors)

    def with_figures(self, figures: Mapping[str, Figures]) -> SampleSet:
        tensors = tuple(
            tensor.with_steps(figures=figures[name]) if tensor.steps.needs_figures else tensor
            for name, tensor in zip(self.names, self.tensors, strict=True)
        )
        return replace(self, tensors=tensors)

    def giving(self, tensors: Sequence[BoundField]) -> SampleSet:
        """The same samples, as a tuple of other tensors from the same origins."""
        names = tuple(tensor.name for tensor in tensors)
        template = (tuple(range(len(tensors))),)
        return replace(self, template=template, tensors=tuple(tensors), names=names, inputs=len(tensors))
