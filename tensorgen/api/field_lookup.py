"""Reading one field of a selection, named in any of the ways that users name it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.api.field_reader import FieldReader
from tensorgen.errors import ConfigError, DataError, Fault, error_for
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field, as_field
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.fields.tensor_maps import fields_of, is_tensor_map
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.samples.value_sources import Hdf5Source
from tensorgen.util.arrays import Array, Flags

logger = logging.getLogger("tensorgen")


class FieldLookup:
    """Values come in file order. `finished` gives a set with the figures that its fields need."""

    def __init__(self, workshop: FieldReader, finished: Callable[[SampleSet], SampleSet]) -> None:
        self._workshop = workshop
        self._finished = finished

    def values(self, selection: Selection, field: Any) -> Array:
        return self._workshop.read(self._giving(selection, field, None))

    def present(self, selection: Selection, field: Any) -> Flags:
        """Which samples have a value, by that field or by the selection's own of that name."""
        own = _own(selection.base, field)
        base = self._giving(selection, field, None).base if own is None else selection.base.giving([own])
        if (tensor := base.tensors[0].presence()) is None:
            return np.ones(len(selection), bool)
        return self._workshop.read(replace(selection, base=base.giving([tensor])))

    def having(self, selection: Selection, field: Any) -> Selection:
        """Without the samples for which a field cannot be read."""
        faults: list[Fault] = []
        kept = self._workshop.readable(self._giving(selection, field, faults), faults)
        if not len(kept):
            raise error_for(faults[0])
        if faults:
            logger.warning("Leaving out %s samples. The first: %s", f"{len(selection) - len(kept):,}", faults[0])
        return replace(selection.minus(selection.runs - kept), excluded=(*selection.excluded, *faults[:1000]))

    def tolerantly(self, selection: Selection, fields: list[Any], work: Callable[[Selection], Any]) -> Any:
        """Do something that reads these fields, and if that fails, do it without the samples that are to blame."""
        try:
            return work(selection)
        except DataError:
            for field in fields:
                selection = selection if field is None or field is False else self.having(selection, field)
            return work(selection)

    def _giving(self, selection: Selection, field: Any, faults: list[Fault] | None) -> Selection:
        base, table = selection.base, selection.base.frame.table
        if isinstance(field, str) and field in base.names and all(field != tensor.name for tensor in base.tensors):
            leaf = base.names.index(field)  # A key of the batch gives what the batch has.
            base = self._finished(base) if base.tensors[leaf].steps.needs_figures else base
            return replace(selection, base=base.giving([base.tensors[leaf]]))
        if (own := _own(base, field)) is not None and not _is_plain(base, own):
            steps = own.steps
            raw = (
                ProcessingSpec()
                if steps.classes or steps.standardize
                else ProcessingSpec(steps.dtype, missing=steps.missing)
            )
            return replace(selection, base=base.giving([replace(own, steps=raw)]))
        if is_tensor_map(field):
            (field,) = fields_of([field])
        elif not isinstance(field, str | Field):
            raise ConfigError(f"Expected a dataset's path or a Field, not {field!r:.100}.")
        elif isinstance(field, str) and table is not None and table.has(field):
            field = Field(column=field)
        return self._workshop.bound(base.frame, selection.runs, as_field(field), faults)


def _own(base: SampleSet, field: Any) -> BoundField | None:
    pairs = zip(base.names, base.tensors, strict=True) if isinstance(field, str) else ()
    named = (tensor for key, tensor in pairs if field in (key, tensor.name, tensor.name.lstrip("@")))
    return next((tensor for tensor in named if tensor.steps.gives == "values"), None)


def _is_plain(base: SampleSet, tensor: BoundField) -> bool:
    """Whether its name alone finds its dataset."""
    origin = base.origins[tensor.pieces[0][0]]
    if not isinstance(origin, Hdf5Source):
        return False
    want = origin.source.want
    return not (origin.index or origin.source.view.axis or want.first) and tensor.name == want.path
