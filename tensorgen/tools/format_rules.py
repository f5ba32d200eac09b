"""What each file format says of its samples: which datasets are the likeliest input and output, and the layout."""

from __future__ import annotations

import posixpath
import re
from typing import Literal

from tensorgen.conventions.sparse import SparseMatrix
from tensorgen.tools.field_view import category_names, holds_images
from tensorgen.tools.file_formats import FileFormat
from tensorgen.tools.interpretation import Purpose
from tensorgen.tools.inventory import DatasetSummary

Datasets = dict[str, DatasetSummary]

_LABEL_NAME = re.compile(r"cell_?type|label|class|target|annot|cluster|leiden|louvain", re.IGNORECASE)
_SPATIAL_DIMENSION = re.compile(r"[nr]?(lat|lon|x|y|z|i|j)(itude|gitude)?|p?lev(el)?|depth|height", re.IGNORECASE)
_TIME_DIMENSION = re.compile(r".*time.*|t|date|step", re.IGNORECASE)
_IMAGE_NAME = re.compile(r"(?<![a-z])(image|img|mask|seg(mentation)?|volume|raw|scan)(?![a-z])", re.IGNORECASE)
_ROW_SPLITS_NAME = re.compile(r"(splits|offsets|ptr)$", re.IGNORECASE)
_FEW_CLASSES = 20
_CHANNEL_COUNTS = 1, 3, 4
_LEAST_SIDE = 8
_NOT_NUMBERS = "text", "bytes", "references", "mixed records"


def data_among(datasets: Datasets) -> Datasets:
    """Return the datasets that may be inputs or outputs, or all of them if none is such."""
    return {name: summary for name, summary in datasets.items() if summary.purpose is Purpose.DATA} or datasets


def without_axes(datasets: Datasets) -> Datasets:
    """Return the datasets but for any vectors `x`, `y` and `z` of one group, which are no input and its output."""
    vectors = {name for name, summary in datasets.items() if len(summary.usual.shape or ()) == 1}
    triples = ({posixpath.join(posixpath.dirname(name), axis) for axis in "xyz"} for name in vectors)
    axes = {name for triple in triples if triple <= vectors for name in triple}
    return {name: summary for name, summary in datasets.items() if name not in axes} or datasets


def likeliest_inputs(file_format: FileFormat | None, datasets: Datasets) -> list[str]:
    """Return any datasets that the files' conventions put forward as the input, the likeliest first."""
    data = {name: each for name, each in data_among(datasets).items() if each.usual.dtype not in _NOT_NUMBERS}
    by_size = sorted(data, key=lambda name: -data[name].size)
    if file_format is FileFormat.H5AD:
        matrices = [name for name in by_size if name.partition("/")[0] != "obs"]
        return sorted(matrices, key=lambda name: (name != "X", name.startswith("obsm")))
    if file_format is FileFormat.SLEAP:
        return sorted((name for name in by_size if data[name].size), key=lambda name: not holds_images(data[name]))
    if file_format is FileFormat.NWB:
        return [name for name in by_size if name.endswith("/data") or data[name].interpretation.row_ends]
    if file_format is FileFormat.WELL:
        return list(data)
    if file_format is FileFormat.PANDAS:
        return [name for name in by_size if data[name].interpretation.is_group]
    if file_format is FileFormat.PYTABLES and by_size and data[by_size[0]].interpretation.members:
        return [name for name in by_size if data[name].interpretation.members]
    return [name for name in by_size if data[name].details(SparseMatrix.name) or data[name].interpretation.fault]


def cell_labels(datasets: Datasets) -> list[tuple[str, str]]:
    """Return the categoricals of an h5ad's cells that could be labels, the likeliest first.

    Each is a dataset and, where `obs` is one dataset of records, its member.
    """
    counts = {}
    for name, summary in datasets.items():
        members = summary.interpretation.members if name == "obs" else [""] if name.startswith("obs/") else []
        for member in members:
            count = len(category_names(summary, member))
            if 1 < count <= max(_FEW_CLASSES, _rows(summary) // 2):
                counts[name, member] = count
    return sorted(counts, key=lambda label: (not is_named_as_label(*label), "ontology" in label[0], counts[label]))


def is_named_as_label(name: str, member: str) -> bool:
    return _LABEL_NAME.search(member or name) is not None


def agree_along(axis: int, datasets: Datasets, names: list[str]) -> bool:
    """Whether these are several datasets that have one length along an axis, and that length is more than 1."""
    lengths = {(datasets[name].usual.shape or (1,))[axis] for name in names}
    return len(names) > 1 and len(lengths) == 1 and lengths != {1}


def agree_on_matlab_rows(file_format: FileFormat | None, datasets: Datasets, names: list[str]) -> bool:
    """Whether these are several of MATLAB's variables with one number of rows, which HDF5 has as the last axis."""
    return file_format is FileFormat.MATLAB and agree_along(-1, datasets, names)


def matlab_label(datasets: Datasets, input_name: str) -> str | None:
    """Return the narrowest variable that has as many of MATLAB's rows as the input, which HDF5 has as the last axis."""
    rows = (datasets[input_name].usual.shape or ())[-1:]
    alike = [name for name, each in data_among(datasets).items() if (each.usual.shape or ())[-1:] == rows != (1,)]
    return min((name for name in alike if name != input_name), key=lambda name: datasets[name].size, default=None)


def layout_of(file_format: FileFormat | None, summary: DatasetSummary) -> Literal["rows", "files"] | None:
    """Return the layout that the files' conventions give to samples with this input, if they give one."""
    if file_format is not None and file_format.has_rows:
        return "rows"
    if dimensions := summary.interpretation.dimensions:
        return "files" if len(dimensions) > 1 and _SPATIAL_DIMENSION.fullmatch(dimensions[0]) else "rows"
    return None


def may_share_rows(file_format: FileFormat | None, datasets: Datasets, name: str, input_name: str) -> bool:
    """Whether the format lets a dataset's rows be the input's. A table of genes may be as long by chance."""
    summary = datasets[name]
    if dimensions := datasets[input_name].interpretation.dimensions:
        return (summary.interpretation.dimensions or (posixpath.basename(name),))[0] == dimensions[0]
    if file_format is FileFormat.H5AD:
        return summary.purpose is Purpose.DATA or name.startswith(("obs/", "obsm/"))
    return file_format is not FileFormat.TENX or name.endswith("/barcodes")


def time_axis(summary: DatasetSummary) -> int | None:
    """Return which of a netCDF variable's dimensions is time, if any is."""
    dimensions = summary.interpretation.dimensions
    return next((axis for axis, name in enumerate(dimensions) if _TIME_DIMENSION.fullmatch(name)), None)


def likely_row_splits(datasets: Datasets, input_name: str) -> list[str]:
    """Return the vectors of whole numbers, in the input's group, that are named as offsets into its rows."""
    return [
        name
        for name, summary in datasets.items()
        if name != input_name and posixpath.dirname(name) == posixpath.dirname(input_name)
        if _ROW_SPLITS_NAME.search(name) and "int" in summary.usual.dtype and len(summary.usual.shape or ()) == 1
    ]


def label_beside(file_format: FileFormat | None, datasets: Datasets, input_name: str) -> list[str]:
    """Return the dataset, if there is one, that is named as a label and has the rows of a sparse matrix or a frame."""
    if file_format not in (None, FileFormat.PANDAS):
        return []
    labels = (name for name in data_among(datasets) if name == "y" or is_named_as_label(name, ""))
    return [name for name in labels if name != input_name and datasets[name].files == datasets[input_name].files][:1]


def is_one_image(datasets: Datasets, file_count: int) -> bool:
    """Whether the input, which is first, looks like one image or volume, and not like rows of samples."""
    shape = next(iter(datasets.values())).usual.shape or ()
    is_named_so = any(map(_IMAGE_NAME.search, datasets))
    if len(shape) == 3 and shape[-1] in _CHANNEL_COUNTS:
        shape = shape[:-1]
    if len(shape) != 2:
        return len(shape) > 2 and is_named_so and file_count > 1
    return is_named_so or (min(shape) >= _LEAST_SIDE and max(shape) <= 2 * min(shape))


def _rows(summary: DatasetSummary) -> int:
    return sum(filter(None, summary.files.values()))
