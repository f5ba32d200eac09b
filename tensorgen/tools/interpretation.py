"""What an object of a file stands for, and so how a field should read it. The inventory's workers find that out."""

from __future__ import annotations

import posixpath
from enum import Enum
from typing import Any, NamedTuple

import h5py
import numpy as np

from tensorgen.conventions.categories import Categories
from tensorgen.conventions.category_table import NO_CATEGORY
from tensorgen.conventions.nullable import NullableColumn
from tensorgen.conventions.registry import recognise
from tensorgen.conventions.sparse import SparseValues
from tensorgen.faults import Cause, ReadError
from tensorgen.hdf5 import dimensions
from tensorgen.hdf5.meaning import FoundObject, Meaning, text_attribute
from tensorgen.tools.file_formats import FileFormat
from tensorgen.tools.stored_images import has_byte_axis, image_shapes, may_hold_images
from tensorgen.util.arrays import DType, Shape

_PACKING = "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"
_VALID_RANGE = "valid_range", "valid_min", "valid_max"
_MATLAB_OWN_GROUPS = "#refs#", "#subsystem#"
_NWB_INDEX = "_index"
_FIRST_SLEAP_FORMAT_IN_RGB = 1.4


class Purpose(Enum):
    """What an object is to the samples."""

    #: It may be an input or an output.
    DATA = "data"
    #: It is a column of a pandas frame, which is taken for the input only with the others.
    COLUMN = "column"
    #: It has values of its own, which only describe the data, as coordinates do.
    METADATA = "metadata"
    #: It means nothing by itself, as the indices of a sparse matrix, a bare dimension and a handle do not.
    PART = "part"


class Interpretation(NamedTuple):
    """What one file's dataset or group stands for. The default is a plain dataset, which is read as it is stored."""

    purpose: Purpose = Purpose.DATA
    #: What the loader's conventions make of it, or why they refuse it.
    meaning: Meaning | None = None
    fault: Cause | None = None
    is_group: bool = False
    #: For categories and nullable columns: whether some row has no value.
    has_missing: bool = False
    #: For netCDF: the attributes that `decode="cf"` goes by, each with its value as text.
    packing: tuple[tuple[str, str], ...] = ()
    #: For netCDF: the names of its dimensions, and the paths of the variables that describe it.
    dimensions: tuple[str, ...] = ()
    described_by: tuple[str, ...] = ()
    #: For NWB: the dataset of the offsets at which its rows end, by its name in the same group.
    row_ends: str | None = None
    #: For NWB: how stored numbers become the series' unit, as in "stored * 0.001 + 0", unless they are in it already.
    unit_scale: str = ""
    #: For encoded images: the shapes that were seen, and whether their bytes take up the dataset's last axis.
    images: frozenset[Shape] = frozenset()
    has_byte_axis: bool = False
    #: For SLEAP's frames: whether they were encoded with red and blue swapped.
    is_bgr: bool = False
    #: The size of an opaque value, or 0 for any other type.
    opaque_bytes: int = 0
    #: For records: the members that are one number, those of floats first.
    members: tuple[str, ...] = ()


class Composite(NamedTuple):
    """Several datasets that a field reads as one, such as a sparse matrix, with the shape and the type that it gets."""

    interpretation: Interpretation
    shape: Shape
    dtype: DType


def composite_of(found: FoundObject, file_format: FileFormat | None) -> Composite | None:
    """Return what a group or a dataset is together with the datasets that belong to it, if any do."""
    purpose = _purpose_by_path(found.path, file_format)
    if not found.is_group:
        index = _nwb_index(found) if file_format is FileFormat.NWB else None
        if index is None or purpose is Purpose.PART or found.path.endswith(_NWB_INDEX):
            return None
        if found.at(f"../{posixpath.basename(index.name)}{_NWB_INDEX}") is not None or found.opened.dtype.hasobject:
            return None
        interpretation = Interpretation(purpose, row_ends=posixpath.basename(found.path) + _NWB_INDEX)
        return Composite(interpretation, index.shape, h5py.vlen_dtype(found.opened.dtype))
    try:
        recognised = recognise(found)
    except ReadError as error:
        return Composite(Interpretation(purpose, fault=error.cause, is_group=True), (), np.dtype("u1"))
    if recognised is None:
        return None
    interpretation = Interpretation(purpose, recognised.meaning, is_group=True)
    if recognised.split_rows is not None:
        return Composite(interpretation, recognised.split_rows.shape, recognised.split_rows.dtype)
    if recognised.derived_shape is not None:
        return Composite(interpretation, recognised.derived_shape, np.dtype("f8"))
    stored = found.at(recognised.stored_at or ".")
    if not isinstance(stored, h5py.Dataset):
        return None
    if recognised.meaning.convention == Categories.name:
        interpretation = interpretation._replace(has_missing=_has_missing_codes(stored))
    elif recognised.meaning.convention == NullableColumn.name:
        interpretation = interpretation._replace(has_missing=bool(found.at("mask")[...].any()))
    return Composite(interpretation, stored.shape, stored.dtype)


def interpret_dataset(found: FoundObject, shape: Shape, file_format: FileFormat | None) -> Interpretation:
    """Return what a dataset stands for."""
    dtype = found.dtype
    assert dtype is not None
    try:
        recognised = recognise(found)
    except ReadError as error:
        return Interpretation(Purpose.PART, fault=error.cause)
    meaning = None if recognised is None else recognised.meaning
    interpretation = Interpretation(_dataset_purpose(found, meaning, file_format), meaning)
    if interpretation.purpose is Purpose.PART:
        return interpretation
    if dtype.names:
        numbers = [name for name in dtype.names if dtype[name].kind in "iuf"]
        return interpretation._replace(members=tuple(sorted(numbers, key=lambda name: dtype[name].kind != "f")))
    if meaning is not None and meaning.convention == Categories.name:
        return interpretation._replace(has_missing=file_format is FileFormat.H5AD and _has_missing_codes(found.opened))
    if may_hold_images(dtype, shape) and (images := image_shapes(found.opened)):
        is_bgr = file_format is FileFormat.SLEAP and _is_sleap_bgr(found)
        interpretation = interpretation._replace(images=images, has_byte_axis=has_byte_axis(dtype), is_bgr=is_bgr)
    if dtype.kind == "V" and not dtype.shape:
        return interpretation._replace(opaque_bytes=dtype.itemsize)
    if file_format is FileFormat.NWB and "conversion" in found.attributes:
        return interpretation._replace(unit_scale=_nwb_unit_scale(found.opened))
    return _with_netcdf_attributes(interpretation, found) if found.attributes else interpretation


def _purpose_by_path(path: str, file_format: FileFormat | None) -> Purpose:
    if path.partition("/")[0] in _MATLAB_OWN_GROUPS or "/__categories/" in path:
        return Purpose.PART
    if file_format in (FileFormat.PANDAS, FileFormat.PYTABLES) and "/_i_" in f"/{path}":
        return Purpose.PART
    return Purpose.DATA if file_format is None or file_format.holds_samples(path) else Purpose.METADATA


def _dataset_purpose(found: FoundObject, meaning: Meaning | None, file_format: FileFormat | None) -> Purpose:
    if "CLASS" in found.attributes and dimensions.is_dimension_scale(found.opened):
        return Purpose.PART if dimensions.is_bare_dimension(found.opened) else Purpose.METADATA
    if found.attributes & {"MATLAB_object_decode", "MATLAB_empty"}:
        return Purpose.PART
    if file_format is FileFormat.MATLAB and "MATLAB_sparse" in found.at("..").attrs:
        return Purpose.PART
    if file_format is FileFormat.NWB and (found.text("neurodata_type") == "VectorIndex" or _nwb_index(found)):
        return Purpose.PART
    purpose = _purpose_by_path(found.path, file_format)
    if purpose is not Purpose.DATA:
        return purpose
    if file_format is FileFormat.WELL:
        varies = all(np.all(found.opened.attrs.get(name, True)) for name in ("sample_varying", "time_varying"))
        return Purpose.DATA if varies else Purpose.METADATA
    is_text = found.text("MATLAB_class") == "char"
    is_sparse_part = meaning is not None and meaning.convention == SparseValues.name
    return Purpose.METADATA if is_text or is_sparse_part else Purpose.DATA


def _is_sleap_bgr(found: FoundObject) -> bool:
    if (order := found.text("channel_order")) is not None:
        return order == "BGR"
    metadata = found.opened.file.get("metadata")
    return metadata is not None and bool(metadata.attrs.get("format_id", np.inf) < _FIRST_SLEAP_FORMAT_IN_RGB)


def _nwb_index(found: FoundObject) -> Any:
    """Return the dataset of the offsets at which the rows of a ragged column end, or None if it is not ragged."""
    index = found.at(f"../{posixpath.basename(found.path)}{_NWB_INDEX}")
    return index if isinstance(index, h5py.Dataset) else None


def _nwb_unit_scale(data: h5py.Dataset) -> str:
    conversion, offset = (float(np.ravel(data.attrs.get(name, 0))[0]) for name in ("conversion", "offset"))
    return "" if (conversion, offset) == (1, 0) else f"stored * {conversion:g} + {offset:g}"


def _has_missing_codes(codes: h5py.Dataset) -> bool:
    return bool(codes.size) and codes.dtype.kind == "i" and bool((codes[...] == NO_CATEGORY).any())


def _with_netcdf_attributes(interpretation: Interpretation, found: FoundObject) -> Interpretation:
    assert found.dtype is not None
    names = [name for name in (*_PACKING, *_VALID_RANGE) if name in found.attributes and found.dtype.kind in "iuf"]
    packing = tuple((name, _attribute_as_text(found, name)) for name in names)
    described_by = tuple(dimensions.coordinate_paths(found.opened, found.path))
    axes: tuple[str, ...] = ()
    if "DIMENSION_LIST" in found.attributes:
        axes = tuple(posixpath.basename(scales[0].name) if len(scales) else "" for scales in found.opened.dims)
    return interpretation._replace(packing=packing, dimensions=axes, described_by=described_by)


def _attribute_as_text(found: FoundObject, name: str) -> str:
    return text_attribute(found.opened, name) or " ".join(map(str, np.ravel(found.opened.attrs[name])))
