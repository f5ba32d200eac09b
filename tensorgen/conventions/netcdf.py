"""netCDF variables, whose attributes say how their numbers are packed and which are missing, by the CF conventions."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorgen.conventions.base import Binding, Convention, MeaningRequest
from tensorgen.conventions.unpacking import ATTRIBUTES, Attributes, Packing, Unpack
from tensorgen.errors import ConfigError
from tensorgen.hdf5.dimensions import is_bare_dimension
from tensorgen.hdf5.index import DatasetFormat
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised
from tensorgen.samples.conversion import NO_RULE
from tensorgen.samples.value_source import ValueSource

# netCDF puts this before the name of a variable that is named like a dimension, and is not its coordinates.
_RENAMED = "_nc4_non_coord_"
_DECODE_OR_CONFIRM = (
    'For the values that netCDF gives, with NaN for what is missing, pass Field(..., decode="cf"). '
    "If the stored numbers are meant, pass decode=False."
)


class NetcdfVariable(Convention):
    """The convention for packed numbers and fill values. Only `decode="cf"` applies them."""

    name = "netCDF"

    def recognise(self, found: FoundObject) -> Recognised | None:
        if not found.is_dataset or found.dtype is None:
            return None
        if "CLASS" in found.attributes and is_bare_dimension(found.opened):
            renamed = _RENAMED + found.path.rpartition("/")[2]
            return Recognised(Meaning.of(self.name, variable=renamed if found.at(f"../{renamed}") else None))
        names = [name for name in ATTRIBUTES if name in found.attributes]
        if not names or found.dtype.kind not in "iufO":
            return None
        return Recognised(Meaning.of(self.name, attributes={name: _attribute_as_json(found, name) for name in names}))

    def is_asked_for(self, request: MeaningRequest) -> bool:
        return request.decode == "cf"

    def source(self, binding: Binding) -> ValueSource | None:
        request, formats = binding.request, binding.dataset_index.formats
        self._check_for_bare_dimension(binding)
        if request.decode not in (None, "cf"):
            return None
        packings = {
            format_id: Packing.of(
                each.dtype, self._attributes(each), is_ragged=each.variable_length and not each.is_split
            )
            for format_id, each in enumerate(formats)
            if not each.fault and each.dtype.kind in "iuf"
        }
        if request.decode is None:
            _warn_if_stored_values_mislead(binding, packings)
            return None
        if others := [each.meaning for each in formats if each.meaning and each.meaning.convention != self.name]:
            raise ConfigError(
                f'decode="cf" unpacks plain numbers, but {binding.key.name()!r} is stored as {others[0].convention}. '
                "Leave it out, and give any value that means missing as sentinel=."
            )
        if not packings:  # netCDF leaves text and records as they are.
            return None
        _warn_of_unusable_attributes(binding, packings)
        numbers: dict[Packing, int] = {}
        rules = [
            numbers.setdefault(packings[format_id], len(numbers)) if format_id in packings else NO_RULE
            for format_id in range(len(formats))
        ]
        stored = binding.stored_source()
        if request.member is not None:
            raise ConfigError(f"{binding.key.name()!r} holds plain numbers, and has no member {request.member!r}.")
        return stored.converted(Unpack(list(numbers), binding.dataset_index.per_shard(rules), stored.row_spec.shape))

    def _attributes(self, dataset_format: DatasetFormat) -> Attributes:
        meaning = dataset_format.meaning
        noted = meaning.details().get("attributes", {}) if meaning and meaning.convention == self.name else {}
        return {name: value if isinstance(value, str) else np.array(*value) for name, value in noted.items()}

    def _check_for_bare_dimension(self, binding: Binding) -> None:
        """Warn of a dimension that has no variable, or refuse it where netCDF's values are asked for."""
        if binding.request.decode is False:
            return
        meanings = binding.meanings(self)
        for details, where in zip(meanings.details, meanings.examples, strict=True):
            if details is None or "variable" not in details:
                continue
            problem = f"In {where}, {binding.key.name()!r} is a netCDF dimension with no values, and reads as zeros."
            if details["variable"]:
                problem += f" The variable of that name is stored as {details['variable']!r}."
            if binding.request.decode == "cf":
                raise ConfigError(f"{problem} Name a variable.")
            binding.warn_with_others(problem, "Name a variable or, if the zeros are meant, pass decode=False.")
            return


def _attribute_as_json(found: FoundObject, name: str) -> Any:
    """An attribute as JSON can hold it: its numbers and their type, or else text."""
    value = np.asarray(found.opened.attrs[name])
    if value.dtype.kind in "iuf":
        return value.ravel().tolist(), value.dtype.name
    return found.text(name) or ""


def _first_shard_in_words(binding: Binding, format_id: int) -> str:
    return binding.index.where(int(np.argmax(binding.dataset_index.format_ids == format_id)))


def _warn_if_stored_values_mislead(binding: Binding, packings: dict[int, Packing]) -> None:
    """Warn if attributes would change any value, unless the field's own sentinels do the same."""
    in_force = {
        format_id: attributes
        for format_id, packing in packings.items()
        if (attributes := packing.attributes_in_force(binding.request.sentinels))
    }
    if in_force:
        names = [name for name in ATTRIBUTES if any(name in each for each in in_force.values())]
        where = _first_shard_in_words(binding, next(iter(in_force)))
        finding = f"{binding.key.name()!r} is delivered as it is stored, without its {', '.join(names)} (see {where})."
        binding.warn_with_others(finding, _DECODE_OR_CONFIRM)


def _warn_of_unusable_attributes(binding: Binding, packings: dict[int, Packing]) -> None:
    for format_id, packing in packings.items():
        if packing.unusable and not binding.request.sentinels:
            binding.warn_with_others(
                f"In {_first_shard_in_words(binding, format_id)}, {binding.key.name()!r} is {packing.stored}, "
                f"which its {' and '.join(packing.unusable)} cannot be applied to.",
                "Like netCDF4, tensorgen leaves such an attribute out. Give any value that means missing as sentinel=.",
            )
            return
