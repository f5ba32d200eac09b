"""The fields that the commands choose for a dataset, in a form that can be both used and printed."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensorgen.conventions.matlab import MatlabComplex
from tensorgen.conventions.nullable import NullableColumn
from tensorgen.fields.field import Field
from tensorgen.tools.field_view import category_names, gene_disagreement, is_opaque_of_many_sizes
from tensorgen.tools.inventory import DatasetSummary
from tensorgen.tools.pandas_frames import features_argument, frames_of


@dataclass(frozen=True)
class FieldCall:
    """A `Field` as its path and its arguments, so that it can be both made and printed."""

    #: A list is of datasets to stack.
    path: str | list[str]
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_decoded(self) -> bool:
        """Whether its shape is known only once its values are decoded."""
        return bool(self.arguments.get("decode", "cf") != "cf")

    def with_arguments(self, **arguments: Any) -> FieldCall:
        return replace(self, arguments={**self.arguments, **arguments})

    def without(self, *names: str) -> FieldCall:
        return replace(self, arguments={name: value for name, value in self.arguments.items() if name not in names})

    def as_argument(self) -> str | Field:
        """Return what a loader takes."""
        return self.path if isinstance(self.path, str) and not self.arguments else Field(self.path, **self.arguments)


def stored_field(name: str, summary: DatasetSummary | None) -> FieldCall:
    """Return the field that gives a dataset's values in a form that means the same in every file.

    Images stay encoded, categories are their names, and an enum keeps its codes.
    """
    call = FieldCall(name)
    if summary is None:
        return call
    interpretations = summary.interpretations
    if any(each.packing for each in interpretations):
        return call.with_arguments(decode="cf")
    if row_ends := summary.interpretation.row_ends:
        return call.with_arguments(row_ends=posixpath.join(posixpath.dirname(name), row_ends))
    if is_opaque_of_many_sizes(summary):
        return call.with_arguments(decode=bytearray)
    if frames_of(summary):
        return call.with_arguments(**features_argument(summary))
    if summary.details(MatlabComplex.name):
        return call.with_arguments(dtype="complex128")
    if summary.details(NullableColumn.name) and any(each.has_missing for each in interpretations):
        is_text = summary.usual.dtype in ("text", "bytes")
        return call.with_arguments(missing="" if is_text else math.nan)
    names = category_names(summary)
    is_text = all(isinstance(each, str) for each in names)
    if names and not summary.usual.enum and (is_text or summary.interpretation.is_group):
        call = call if all(each.is_group for each in interpretations) else call.with_arguments(dtype=str)
        if any(each.has_missing for each in interpretations):
            call = call.with_arguments(missing="" if is_text else min(0, *names) - 1)
    return call


def model_field(name: str, summary: DatasetSummary | None) -> FieldCall:
    """Return the field that a model would take: images are decoded, categories are classes, and genes are matched."""
    call = stored_field(name, summary)
    if summary is None:
        return call
    if shapes := {shape for interpretation in summary.interpretations for shape in interpretation.images}:
        channels = {shape[-1] for shape in shapes}
        call = call.with_arguments(decode="image")
        if channels == {3} and summary.interpretation.is_bgr:
            call = call.with_arguments(part=(..., [2, 1, 0]))
        padded_shape = None, None, channels.pop() if len(channels) == 1 else 3
        return call if len(shapes) == 1 else call.with_arguments(shape=padded_shape)
    if is_opaque_of_many_sizes(summary):
        return call.with_arguments(shape=(None,))
    names = category_names(summary)
    is_label = len(summary.usual.shape or ()) <= 1 or bool(summary.usual.enum)
    if names and is_label and (summary.interpretation.is_group or all(isinstance(each, str) for each in names)):
        with_classes = FieldCall(name, {"classes": names})
        return with_classes.with_arguments(missing=0) if "missing" in call.arguments else with_classes
    return call.with_arguments(features="intersection") if gene_disagreement(name, summary) else call
