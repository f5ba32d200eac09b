"""Reading datasets and attributes that hold bit fields, as PyTables and so pandas store booleans.

h5py converts a bit field only if all its bits are significant, and PyTables 3.12 declares one bit of a byte. HDF5 can
widen any bit field, so these are read as full ones, whose bytes are those of NumPy's unsigned integers.
"""

from __future__ import annotations

import itertools
from typing import Any

import h5py
import numpy as np
from h5py import h5s, h5t

from tensorgen.util.arrays import Array


def read_selection(dataset: h5py.Dataset, selection: tuple[Any, ...]) -> Array:
    """`dataset[selection]`, for slices and at most one ascending list. An empty selection or `...` takes it all."""
    may_hold_bit_fields = dataset.dtype.base.kind in "uV" and not dataset.dtype.hasobject
    if not may_hold_bit_fields or not _has_partial_bit_field(stored := dataset.id.get_type()):
        values: Array = dataset[selection or ...]
        return values
    entries = [entry for entry in selection if entry is not ...]
    entries += [slice(None)] * (dataset.ndim - len(entries))
    # Along each axis, the runs of positions to take.
    runs = [
        [range(size)[entry]] if isinstance(entry, slice) else [range(position, position + 1) for position in entry]
        for entry, size in zip(entries, dataset.shape, strict=True)
    ]
    shape = tuple(sum(map(len, axis)) for axis in runs)
    space = dataset.id.get_space()
    if shape:
        space.select_none()
        for box in itertools.product(*runs):
            starts, counts, steps = zip(*((run.start, len(run), run.step) for run in box), strict=True)
            space.select_hyperslab(starts, counts, steps, op=h5s.SELECT_OR)
    values = np.zeros(shape, dataset.dtype)
    dataset.id.read(h5s.create_simple(shape), space, values, _memory_type(stored))
    return values


def read_attribute(holder: h5py.HLObject, name: str) -> Any:
    """`holder.attrs[name]`."""
    attribute = holder.attrs.get_id(name)
    stored = attribute.get_type()
    if not _has_partial_bit_field(stored) or attribute.shape is None or attribute.dtype.hasobject:
        return holder.attrs[name]
    values = np.zeros(attribute.shape, attribute.dtype)
    attribute.read(values, _memory_type(stored))
    return values[()]


def _has_partial_bit_field(stored: h5t.TypeID) -> bool:
    if isinstance(stored, h5t.TypeCompoundID):
        return any(_has_partial_bit_field(stored.get_member_type(member)) for member in range(stored.get_nmembers()))
    if isinstance(stored, h5t.TypeArrayID):
        return _has_partial_bit_field(stored.get_super())
    return isinstance(stored, h5t.TypeBitfieldID) and stored != _memory_type(stored)


def _memory_type(stored: h5t.TypeID) -> h5t.TypeID:
    """The type that lies in memory as `stored.dtype` does, with full bit fields in place of its unsigned integers."""
    if isinstance(stored, h5t.TypeBitfieldID):
        order = "BE" if stored.get_order() == h5t.ORDER_BE else "LE"
        return getattr(h5t, f"STD_B{8 * stored.get_size()}{order}")
    if isinstance(stored, h5t.TypeArrayID):
        return h5t.array_create(_memory_type(stored.get_super()), stored.get_array_dims())
    if not isinstance(stored, h5t.TypeCompoundID) or not stored.dtype.names:
        return h5t.py_create(stored.dtype)
    records = h5t.create(h5t.COMPOUND, stored.get_size())
    for member in range(stored.get_nmembers()):
        member_type = _memory_type(stored.get_member_type(member))
        records.insert(stored.get_member_name(member), stored.get_member_offset(member), member_type)
    return records
