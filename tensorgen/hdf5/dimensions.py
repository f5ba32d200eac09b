"""Telling the datasets that describe axes from those that hold data."""

from __future__ import annotations

import contextlib
import posixpath

import h5py

from tensorgen.faults import READ_ERRORS
from tensorgen.hdf5.meaning import text_attribute

# netCDF writes this at the start of the attribute NAME.
_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"
# By these attributes, a variable of the CF conventions names those that say where its values lie.
_NAMING_ATTRIBUTES = "bounds", "climatology", "coordinates", "grid_mapping"


def is_dimension_scale(dataset: h5py.Dataset) -> bool:
    return text_attribute(dataset, "CLASS") == "DIMENSION_SCALE"


def is_bare_dimension(dataset: h5py.Dataset) -> bool:
    """Whether a dataset only stands for a netCDF dimension that has no variable. It reads as zeros."""
    return is_dimension_scale(dataset) and (text_attribute(dataset, "NAME") or "").startswith(_NO_VARIABLE)


def coordinate_paths(dataset: h5py.Dataset, path: str) -> list[str]:
    """The paths of what the dataset at `path` names as its coordinates, their bounds or its map projection."""
    names = " ".join(text_attribute(dataset, attribute) or "" for attribute in _NAMING_ATTRIBUTES).split()
    folder = posixpath.dirname(path)
    return [posixpath.normpath(posixpath.join(folder, name.rstrip(":"))).lstrip("/") for name in names]


def first_dimension(dataset: h5py.Dataset) -> str:
    """The name of the dimension scale of a dataset's first axis, or "" if it has none."""
    with contextlib.suppress(*READ_ERRORS, IndexError):
        if "DIMENSION_LIST" in dataset.attrs:
            return str(posixpath.basename(dataset.file[dataset.attrs["DIMENSION_LIST"][0][0]].name or ""))
    return ""
