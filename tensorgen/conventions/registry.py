"""The list of conventions."""

from __future__ import annotations

from tensorgen.conventions.base import Convention, MeaningRequest
from tensorgen.conventions.categories import Categories
from tensorgen.conventions.dense_genes import DenseGenes
from tensorgen.conventions.matlab import MatlabComplex, MatlabHandles, MatlabText
from tensorgen.conventions.netcdf import NetcdfVariable
from tensorgen.conventions.nullable import NullableColumn
from tensorgen.conventions.pandas_columns import PandasBlocks, PandasColumns
from tensorgen.conventions.sparse import SparseMatrix, SparseValues
from tensorgen.hdf5.index import DatasetIndex
from tensorgen.hdf5.meaning import FoundObject, Recognised

#: An object follows the first of these that recognises it.
CONVENTIONS: tuple[Convention, ...] = (
    MatlabHandles(),
    MatlabText(),
    MatlabComplex(),
    Categories(),
    NullableColumn(),
    PandasColumns(),
    PandasBlocks(),
    SparseMatrix(),
    SparseValues(),
    DenseGenes(),
    NetcdfVariable(),
)  # fmt: skip


def recognise(found: FoundObject) -> Recognised | None:
    """The `Recogniser` of every scan."""
    return next(filter(None, (convention.recognise(found) for convention in CONVENTIONS)), None)


def conventions_of(dataset_index: DatasetIndex) -> list[Convention]:
    """The conventions that a dataset follows, in any shard."""
    names = {each.meaning.convention for each in dataset_index.formats if each.meaning is not None}
    return [convention for convention in CONVENTIONS if convention.name in names]


def conventions_for(request: MeaningRequest, dataset_index: DatasetIndex) -> list[Convention]:
    """The conventions that may make a field's source: the one that it names, or else those that its dataset follows."""
    return [each for each in CONVENTIONS if each.is_asked_for(request)] or conventions_of(dataset_index)
