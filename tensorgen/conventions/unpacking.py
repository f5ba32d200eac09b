"""The arithmetic of `decode="cf"`, which gives the values of the netCDF4 library, bit for bit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import ArraySpec, PartialShape
from tensorgen.fields.casting import cast
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.samples.conversion import Conversion
from tensorgen.util.arrays import Array, DType, Flags, Integers

_SCALE_ATTRIBUTES = "scale_factor", "add_offset"
_FILL_ATTRIBUTES = "_FillValue", "missing_value"
_RANGE_ATTRIBUTES = "valid_range", "valid_min", "valid_max"
ATTRIBUTES = (*_SCALE_ATTRIBUTES, *_FILL_ATTRIBUTES, *_RANGE_ATTRIBUTES, "_Unsigned")
#: A variable's attributes, each text or a flat array.
Attributes = dict[str, str | Array]

# What netCDF leaves wherever nothing was written, if there is no _FillValue. Bytes have too few values to spare one.
_DEFAULT_FILLS = {
    "int16": -(2**15) + 1,
    "uint16": 2**16 - 1,
    "int32": -(2**31) + 1,
    "uint32": 2**32 - 1,
    "int64": -(2**63) + 2,
    "uint64": 2**64 - 2,
    "float32": 15.0 * 2**119,
    "float64": 15.0 * 2**119,
}


class NamedNumber(NamedTuple):
    """A number, with the attribute that gives it. That is "" for netCDF's default fill value."""

    attribute: str
    number: Any


@dataclass(frozen=True)
class Packing:
    """The rule by which one file stores a variable. Its fill values and limits are of the type `packed`."""

    stored: DType
    #: What the stored bits are taken as, which `_Unsigned` changes.
    packed: DType
    #: The type that netCDF4 gives.
    unpacked: DType
    scale: Any = None
    offset: Any = None
    #: The numbers that mean missing.
    fill_values: tuple[NamedNumber, ...] = ()
    #: The least and the greatest valid number.
    lowest: NamedNumber | None = None
    highest: NamedNumber | None = None
    #: The attributes that are left out, since they are not numbers or do not fit the stored type.
    unusable: tuple[str, ...] = ()

    @classmethod
    def of(cls, dtype: DType, attributes: Attributes, *, is_ragged: bool) -> Packing:
        """The rule for a variable of this type. netCDF finds nothing missing in one whose rows vary in length."""
        stored = np.dtype(dtype.name)
        flag = attributes.get("_Unsigned")
        is_unsigned = stored.kind == "i" and isinstance(flag, str) and flag in ("true", "True")
        packed = np.dtype(f"u{stored.itemsize}") if is_unsigned else stored
        packing = cls(stored, packed, packed)._with_scaling(attributes)
        return packing if is_ragged else packing._with_missing_values(attributes)

    def _with_scaling(self, attributes: Attributes) -> Packing:
        given = {name: attributes[name] for name in _SCALE_ATTRIBUTES if name in attributes}
        if unusable := tuple(name for name, value in given.items() if isinstance(value, str) or value.size != 1):
            return replace(self, unusable=unusable)
        scale, offset = (np.asarray(given[name])[0] if name in given else None for name in _SCALE_ATTRIBUTES)
        if (scale is None or scale == 1) and (offset is None or offset == 0):
            return replace(self, unpacked=np.asarray(scale).dtype) if len(given) == 2 else self
        unpacked = self.packed
        for number in scale, offset:
            unpacked = unpacked if number is None else np.promote_types(unpacked, number.dtype)
        return replace(self, unpacked=unpacked, scale=scale, offset=offset)

    def _with_missing_values(self, attributes: Attributes) -> Packing:
        given = {
            name: self._as_packed(attributes[name])
            for name in (*_FILL_ATTRIBUTES, *_RANGE_ATTRIBUTES)
            if name in attributes
        }
        usable = {name: numbers for name, numbers in given.items() if numbers is not None and numbers.size}
        fill_values = [
            NamedNumber(name, number)
            for name in _FILL_ATTRIBUTES
            for number in usable.get(name, ())
            if not np.isnan(number)
        ]
        if "_FillValue" not in usable and self.stored.name in _DEFAULT_FILLS:
            default = np.array(_DEFAULT_FILLS[self.stored.name], self.stored)
            fill_values.append(NamedNumber("", default.view(self.packed)[()]))
        lowest: NamedNumber | None
        highest: NamedNumber | None
        if len(usable.get("valid_range", ())) == 2:
            lowest, highest = (NamedNumber("valid_range", limit) for limit in usable["valid_range"])
        else:
            lowest, highest = (
                NamedNumber(name, usable[name][0]) if name in usable else None for name in ("valid_min", "valid_max")
            )
        unusable = (*self.unusable, *(name for name in given if name not in usable))
        return replace(self, fill_values=tuple(fill_values), lowest=lowest, highest=highest, unusable=unusable)

    def _as_packed(self, numbers: str | Array) -> Array | None:
        """An attribute's numbers as the variable would hold them, or None if it cannot do so exactly."""
        if isinstance(numbers, str):
            return None
        with np.errstate(all="ignore"):
            stored = numbers.astype(self.stored)
        return stored.view(self.packed) if np.array_equal(stored, numbers, equal_nan=True) else None

    @cached_property
    def may_lack_values(self) -> bool:
        return bool(self.fill_values or self.lowest or self.highest) or self.stored.kind == "f"

    def attributes_in_force(self, sentinels: tuple[Any, ...]) -> set[str]:
        """The attributes without which some value would be wrong, in a field that has these sentinels."""
        numbers = np.array([each for each in sentinels if isinstance(each, int | float)], np.float64)
        with np.errstate(all="ignore"):
            covered = numbers.astype(self.packed) if self.packed.kind == "f" else numbers
        names = {name for name, number in self.fill_values if name and number not in covered}
        names.update(name for name, _ in filter(None, (self.lowest, self.highest)))
        changes = self.scale not in (None, 1), self.offset not in (None, 0), self.packed != self.stored
        return names | {name for name, does in zip((*_SCALE_ATTRIBUTES, "_Unsigned"), changes, strict=True) if does}

    def missing(self, packed: Array) -> Flags | None:
        """Which of these numbers are missing. None if none is."""
        tests: list[tuple[np.ufunc, Any]] = [
            (np.equal, number) for number in {number for _, number in self.fill_values}
        ]
        if self.lowest is not None:
            tests.append((np.less, self.lowest.number))
        if self.highest is not None:
            tests.append((np.greater, self.highest.number))
        missing = None
        for test, number in tests:
            if (flags := test(packed, number)).any():
                missing = flags if missing is None else missing | flags
        return missing

    def scaled(self, packed: Array, out: Array | None) -> Array:
        """These numbers times the scale, plus the offset, in `out` if that has the type of a step's result."""
        values = packed
        for step, number in (np.multiply, self.scale), (np.add, self.offset):
            if number is not None:
                dtype = np.promote_types(values.dtype, number.dtype)
                values = step(values, number, dtype=dtype, out=out if out is not None and out.dtype == dtype else None)
        return values.astype(self.unpacked, copy=False)


class Unpack(Conversion):
    """The conversion from a variable's stored numbers to its values, with NaN for each that is missing."""

    def __init__(self, packings: Sequence[Packing], rule_of_shard: Integers, shape: PartialShape | None) -> None:
        self._packings = packings
        self._may_lack_values = any(packing.may_lack_values for packing in packings)
        types = [packing.unpacked for packing in packings]
        dtype = np.result_type(*types, np.float32) if self._may_lack_values else np.result_type(*types)
        super().__init__(ArraySpec(shape, dtype), rule_of_shard, "decode=cf")

    def convert(self, rule: int, rows: Array, out: Array | None) -> Array:
        packing = self._packings[rule]
        # Where the files differ in type, the rows come in one that holds them all.
        packed = rows.astype(packing.stored, copy=False).view(packing.packed)
        missing = packing.missing(packed)
        out = np.empty(rows.shape, self.row_spec.dtype) if out is None else out
        with np.errstate(over="ignore", invalid="ignore"):  # A fill value may be the largest that its type has.
            values = packing.scaled(packed, out)
        if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
            _require_exact(values if missing is None else values[~missing], out.dtype)
        if values is not out:
            out[...] = values
        if missing is not None:
            np.copyto(out, np.nan, where=missing)
        return out

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        if not self._may_lack_values or any(each != each for each in processing.sentinels):
            return processing
        return replace(processing, sentinels=(*processing.sentinels, np.nan))


def _require_exact(integers: Array, dtype: DType) -> None:
    _, changed = cast(integers, dtype)
    if changed is not None:
        problem = f"it holds {integers[changed].item(0)}, which {dtype} would round"
        raise ReadError(Cause(FaultKind.VALUE, problem, "For the stored integers, pass decode=False"))
