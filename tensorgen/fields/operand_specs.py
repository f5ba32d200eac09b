"""The shape and the type of a field's operands: of a member, of a part, and of several that are stacked."""

from __future__ import annotations

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import ReadError
from tensorgen.fields.array_spec import ArraySpec, PartialShape, common_shape
from tensorgen.fields.casting import TEXT, promote
from tensorgen.util.axis_indices import Part, narrow_to_part


def member_spec(name: str, spec: ArraySpec, member: str | None) -> ArraySpec:
    """The spec of one member of a source's records. With no member, the spec as it is."""
    if member is None or spec.dtype is None:
        return spec
    if member not in (spec.dtype.names or ()):
        has = ", ".join(map(repr, spec.dtype.names)) if spec.dtype.names else f"plain values of {spec.dtype}"
        raise ConfigError(f"{name!r}: there is no member {member!r}. It has {has}.")
    dtype = spec.dtype[member]
    return ArraySpec(None if spec.shape is None else spec.shape + dtype.shape, dtype.base)


def part_spec(name: str, spec: ArraySpec, part: Part, windowed: bool) -> ArraySpec:
    """The spec of what `part` takes of a sample or, in a window, of each row."""
    if not part or spec.shape is None:
        return spec
    axes = [range(size or 0) for size in spec.shape[windowed:]]
    try:
        shape = narrow_to_part(axes, part)[1] if None not in spec.shape else None
    except ReadError as error:
        raise ConfigError(f"{name!r}: {error}.") from None
    return ArraySpec(None if shape is None else spec.shape[:windowed] + shape, spec.dtype)


def column_shape(shape: PartialShape, windowed: bool) -> PartialShape:
    """The shape without a last axis of one, which a dataset of one column has."""
    return shape[:-1] if shape[windowed:][-1:] == (1,) else shape


def stacked_spec(name: str, specs: list[ArraySpec], windowed: bool) -> ArraySpec:
    """The spec of these operands, stacked along a new last axis. Raises if their shapes or types clash."""
    shapes = [None if spec.shape is None else column_shape(spec.shape, windowed) for spec in specs]
    types = [TEXT if spec.dtype is None else spec.dtype for spec in specs]
    dtype = promote(types)
    if dtype is None and all(operand_type.kind in "biuf" for operand_type in types):
        dtype = np.dtype(np.float64)  # Each integer is checked as it is cast.
    partial_shape = common_shape(shapes)
    clash = partial_shape is not None and any(
        len(set(sizes) - {None}) > 1 for sizes in zip(*filter(None, shapes), strict=True)
    )
    if clash or dtype is None or (partial_shape is None and None not in shapes):
        raise ConfigError(f"{name!r} cannot be stacked, since it is made of {', '.join(sorted(set(map(str, specs))))}.")
    return ArraySpec(None if partial_shape is None else (*partial_shape, len(specs)), dtype)
