"""The list of conventions."""

from __future__ import annotations

from tensorgen.conventions.base import Convention
from tensorgen.conventions.categories import Categories
from tensorgen.conventions.dense_genes import DenseGenes
from tensorgen.conventions.nullable import NullableColumn
from tensorgen.conventions.pandas_columns import PandasBlocks, PandasColumns
from tensorgen.conventions.sparse import SparseMatrix, SparseValues
from tensorgen.hdf5.index import DatasetIndex
from tensorgen.hdf5.meaning import FoundObject, Recognised

#: An object follows the first of these that recognises it.
CONVENTIONS: tuple[Convention, ...] = (
    Categories(),
    NullableColumn(),
    PandasColumns(),
    PandasBlocks(),
    SparseMatrix(),
    SparseValues(),
    DenseGenes(),
)  # fmt: skip


def recognise(found: FoundObject) -> Recognised | None:
    """The `Recogniser` of every scan."""
    return next(filter(None, (convention.recognise(found) for convention in CONVENTIONS)), None)


def conventions_of(dataset_index: DatasetIndex) -> list[Convention]:
    """The conventions that a dataset follows, in any shard."""
    names = {each.meaning.convention for each in dataset_index.formats if each.meaning is not None}
    return [convention for convention in CONVENTIONS if convention.name in names]
