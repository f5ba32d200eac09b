"""The file formats that are built on HDF5: telling which one a file has, and which of its objects hold samples."""

from __future__ import annotations

import re
from enum import Enum

import h5py

from tensorgen.faults import READ_ERRORS
from tensorgen.hdf5.meaning import text_attribute
from tensorgen.hdf5.repacked import IDS


class FileFormat(Enum):
    """A convention that covers a whole file. Its value is what reports call it."""

    H5AD = "h5ad (AnnData)"
    TENX = "10x Genomics"
    NETCDF = "netCDF (CF)"
    NWB = "NWB"
    PANDAS = "pandas"
    PYTABLES = "PyTables"
    MATLAB = "MATLAB"
    WELL = "The Well"
    SLEAP = "SLEAP"

    @property
    def has_rows(self) -> bool:
        """Whether its samples lie along the datasets' first axes, so that groups which look alike are no samples."""
        return self not in (FileFormat.NETCDF, FileFormat.PYTABLES, FileFormat.MATLAB)

    def holds_samples(self, path: str) -> bool:
        """Whether the format keeps samples at this path. What lies elsewhere describes them."""
        return self not in _SAMPLE_PATHS or re.fullmatch(_SAMPLE_PATHS[self], path) is not None


_SAMPLE_PATHS = {
    FileFormat.H5AD: r"(raw[./])?X|obs|(obs|obsm|layers)/[^/]+",
    FileFormat.TENX: r"[^/]+",
    FileFormat.NWB: r"(acquisition|processing|stimulus|analysis)/.+/data|units/(?!id$)[^/]+",
    FileFormat.WELL: r"t[012]_fields/[^/]+",
    FileFormat.SLEAP: r"video\d+/video|points|pred_points",
}
# So many of a root's children are looked at, for the formats that leave no mark on the root itself.
_CHILDREN_LOOKED_AT = 4


def format_of(file: h5py.File, children: list[str]) -> FileFormat | None:
    """Return the format of a file whose root has these children, or None if it is plain HDF5."""
    if IDS in children:  # A repacked shard keeps its source's attributes, and not its format.
        return None
    try:
        return _marked_format(file, set(children)) or _format_of_children(file, children[:_CHILDREN_LOOKED_AT])
    except READ_ERRORS:
        return None


def _marked_format(file: h5py.File, children: set[str]) -> FileFormat | None:
    attributes = set(file.attrs)
    if {"obs", "var"} <= children and ("X" in children or text_attribute(file, "encoding-type") == "anndata"):
        return FileFormat.H5AD
    if "nwb_version" in attributes or "nwb_version" in children:
        return FileFormat.NWB
    if {"t0_fields", "dimensions"} <= children:
        return FileFormat.WELL
    if {"videos_json", "frames", "instances"} <= children:
        return FileFormat.SLEAP
    if attributes & {"_NCProperties", "_nc3_strict"} or (text_attribute(file, "Conventions") or "").startswith("CF"):
        return FileFormat.NETCDF
    return None


def _format_of_children(file: h5py.File, children: list[str]) -> FileFormat | None:
    is_pytables = "PYTABLES_FORMAT_VERSION" in file.attrs
    for name in children:
        child = file.get(name)
        if child is None:
            continue
        attributes = set(child.attrs)
        if "pandas_type" in attributes:
            return FileFormat.PANDAS
        if "MATLAB_class" in attributes or name == "#refs#":
            return FileFormat.MATLAB
        if attributes & {"_Netcdf4Dimid", "_Netcdf4Coordinates"}:
            return FileFormat.NETCDF
        if isinstance(child, h5py.Group) and "barcodes" in child and "indptr" in child:
            return FileFormat.TENX
        is_pytables |= "CLASS" in attributes and text_attribute(child, "CLASS") in ("GROUP", "TABLE")
    return FileFormat.PYTABLES if is_pytables else None
