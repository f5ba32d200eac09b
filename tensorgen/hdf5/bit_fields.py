"""Reading datasets and attributes that hold bit fields, as PyTables and so pandas store booleans.

h5py converts a bit field only if all its bits are significant, and PyTables 3.12 declares one bit of a byte. HDF5 can
widen any bit field, so these are read as full ones, whose bytes are those of NumPy's unsigned integers.
"""

from __future__ import annotations

import itertools
from numbers import Integral
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s, h5t

from tensorgen.util.arrays import Array


def readable(dataset: h5d.DatasetID) -> h5py.Dataset:
    """The high-level dataset for an id, which can be indexed whatever bit fields it holds."""
    needs_widening = _has_partial_bit_field(dataset.get_type()) and not dataset.dtype.hasobject
    return (_BitFieldDataset if needs_widening else h5py.Dataset)(dataset, readonly=True)


class _BitFieldDataset(h5py.Dataset):  # type: ignore[misc]
    """A dataset with bit fields that h5py cannot convert. It takes `...`, or numbers, slices and one ascending list."""

    def __getitem__(self, selection: Any) -> Array:
        given = selection if isinstance(selection, tuple) else (selection,)
        entries = [entry for entry in given if entry is not ...]
        entries += [slice(None)] * (self.ndim - len(entries))
        runs = [_runs(entry, size) for entry, size in zip(entries, self.shape, strict=True)]
        shape = tuple(sum(map(len, axis)) for axis in runs)
        space = self.id.get_space()
        if shape:
            space.select_none()
            for box in itertools.product(*runs):
                starts, counts, steps = zip(*((run.start, len(run), run.step) for run in box), strict=True)
                space.select_hyperslab(starts, counts, steps, op=h5s.SELECT_OR)
        values = np.zeros(shape, self.dtype)
        self.id.read(h5s.create_simple(shape), space, values, _memory_type(self.id.get_type()))
        return values.squeeze(tuple(axis for axis, entry in enumerate(entries) if isinstance(entry, Integral)))


def _runs(entry: Any, size: int) -> list[range]:
    """The runs of positions that a number, a slice or a list takes along an axis."""
    if isinstance(entry, slice):
        return [range(size)[entry]]
    return [range(position, position + 1) for position in np.ravel(entry).tolist()]


def read_attribute(holder: h5py.HLObject, name: str) -> Any:
    """An attribute's value, as `holder.attrs[name]` gives it, whatever bit fields it holds."""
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
