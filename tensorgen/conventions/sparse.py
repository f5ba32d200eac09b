"""Sparse matrices of anndata, h5sparse and 10x Genomics. A sample is a row, such as a cell, and is delivered dense."""

from __future__ import annotations

import posixpath
from typing import Any

import h5py
import numpy as np

from tensorgen import kernels
from tensorgen.conventions.base import Binding, Convention, ShardMeanings, features_text
from tensorgen.conventions.genes import (
    NO_COLUMN,
    Genes,
    anndata_gene_names,
    disagreement,
    how_to_match,
    listed_names,
    matched_columns,
    note_stored_genes,
)
from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.hdf5.index import DatasetKey
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised, SplitRows
from tensorgen.hdf5.row_offsets import BAD_OFFSET, checked_offsets, read_offsets
from tensorgen.hdf5.split_dataset import LENGTH, FlatDataset, SplitDataset
from tensorgen.kernels import twins
from tensorgen.samples.conversion import Conversion
from tensorgen.samples.hdf5_source import Hdf5Source
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array, DType, Integers

_DATA, _INDICES, _INDPTR = "data", "indices", "indptr"


class SparseMatrix(Convention):
    """The convention for a group of `data`, `indices` and `indptr` that is compressed by sample."""

    name = "sparse matrix"
    has_rows = True

    def recognise(self, found: FoundObject) -> Recognised | None:
        if not found.is_group:
            return None
        form = found.text("encoding-type") or found.text("h5sparse_format")
        is_10x = form is None and all(name in found.opened for name in (_INDPTR, "barcodes", "shape"))
        if form in ("csc", "csc_matrix", "coo", "coo_matrix"):
            raise _not_by_row(found.path, form[:3].upper())
        if not is_10x and form not in ("csr", "csr_matrix"):
            return None
        data, indices = (_flat_dataset(found, name, kinds) for name, kinds in ((_DATA, "biufc"), (_INDICES, "iu")))
        if is_10x:  # Its columns are the cells, and it is compressed by column.
            columns, rows = _shape(found.at("shape"))
            names, symbols = (
                listed_names(found.at(f"features/{new}") or found.at(old), columns)
                for new, old in (("id", "genes"), ("name", "gene_names"))
            )
        else:
            attributes = found.opened.attrs
            rows, columns = _shape(attributes.get("shape", attributes.get("h5sparse_shape")))
            names, symbols = anndata_gene_names(found, columns), None
        indptr = read_offsets(found.file, posixpath.join(found.path, _INDPTR))
        if len(indptr) != rows + 1:
            raise _damaged(f"it has {rows:,} rows, but its indptr has {len(indptr):,} offsets, and not one more")
        indptr[0] = BAD_OFFSET if indptr[0] else 0
        meaning = Meaning.of(self.name, columns=columns, names=names, symbols=symbols)
        offsets = checked_offsets(indptr, min(len(data), len(indices)))
        return Recognised(meaning, split_rows=SplitRows((rows, columns), data.dtype, offsets))

    def companions(self, key: DatasetKey, meaning: Meaning) -> tuple[DatasetKey, ...]:
        return _value_keys(key)

    def source(self, binding: Binding) -> ValueSource:
        stored, meanings = binding.stored_source(whole_rows=True), binding.meanings(self)
        (dataset,) = stored.datasets
        if dataset.sample_slice.axis != 0 or binding.request.member is not None or binding.request.decode == "cf":
            raise ConfigError(
                f"{stored.name!r} is a sparse matrix, whose rows are the samples. It needs the layout 'rows' or "
                "Windows(...), and takes no axis, member or decode='cf'."
            )
        matrices = _genes_of(stored.name, meanings)
        data, indices = map(binding.companion, _value_keys(binding.key))
        column_counts = np.array([*(genes.column_count for genes in matrices), 0])[meanings.of_shard]
        flats = FlatDataset(_DATA, data), FlatDataset(_INDICES, indices, column_counts)
        rows = Hdf5Source(SplitDataset.of(dataset, flats, padded=True), (), stored.offsets, None)
        features, columns = binding.request.features, None
        if features is not None:
            columns = matched_columns(binding, matrices, meanings, is_sparse=True)
        elif problem := disagreement(stored.name, matrices, meanings.examples):
            are_named = all(genes.names is not None for genes in matrices)
            raise ConfigError(f"{problem} {how_to_match(is_sparse=True)}" if are_named else problem)
        else:
            note_stored_genes(binding, matrices, is_sparse=True)
        return rows.converted(ToDense(matrices, columns, data.dtype, meanings.of_shard, features_text(features)))


class SparseValues(Convention):
    """The convention for the `data` of a sparse matrix. It is read as it is stored, but is no list of samples."""

    name = "values of a sparse matrix"

    def recognise(self, found: FoundObject) -> Recognised | None:
        folder, name = posixpath.split(found.path)
        if name != _DATA or not folder or not found.is_dataset:
            return None
        has_indptr = found.file.id.links.exists(f"{folder}/{_INDPTR}".encode(errors="surrogateescape"))
        return Recognised(Meaning.of(self.name)) if has_indptr and found.at(f"../{_INDICES}") else None

    def source(self, binding: Binding) -> None:
        key = binding.key
        if binding.request.decode is None and binding.locator.layout == "rows" and not key.is_split:
            matrix = key.path if key.first else posixpath.dirname(key.path)
            binding.warn(
                f"Each value that the sparse matrix {matrix!r} stores is taken as a sample. For its rows, pass "
                f"Field({matrix!r}), without first=True. If single values are meant, pass decode=False."
            )


class ToDense(Conversion):
    """The conversion from padded sparse rows to dense ones. Values in the same column add up, as they do in SciPy.

    `columns` has each matrix's column for each delivered one, unless all are delivered as they are stored.
    """

    def __init__(
        self,
        matrices: list[Genes],
        columns: list[Integers] | None,
        dtype: DType,
        rule_of_shard: Integers,
        description: str,
    ) -> None:
        width = matrices[0].column_count if columns is None else len(columns[0])
        #: For each rule, the delivered column of each stored one, or `NO_COLUMN`. It is empty if each is its own.
        self._targets = [np.empty(0, np.int64)]
        if columns is None:
            rule_of_shard = np.minimum(rule_of_shard, 0)
        else:
            self._targets = [
                _delivered_places(each, genes.column_count) for each, genes in zip(columns, matrices, strict=True)
            ]
        super().__init__(ArraySpec((width,), dtype), rule_of_shard, description)
        self._width = width

    def convert(self, rule: int, rows: Array, out: Array | None) -> Array:
        if out is None:
            out = np.empty((len(rows), self._width), self.row_spec.dtype)
        densify = kernels.densify if out.dtype in kernels.DENSIFIED_TYPES else twins.densify
        densify(rows[_DATA], rows[_INDICES], rows[LENGTH].copy(), self._targets[rule], out)
        return out


def _value_keys(key: DatasetKey) -> tuple[DatasetKey, ...]:
    """The keys of a matrix's values, and of their columns."""
    paths = (posixpath.normpath(f"{key.path}/{name}") for name in (_DATA, _INDICES))
    return tuple(DatasetKey(path, or_at_root=key.or_at_root) for path in paths)


def _delivered_places(columns: Integers, count: int) -> Integers:
    """For each of `count` stored columns, its place in `columns`."""
    targets, present = np.full(count, NO_COLUMN), np.flatnonzero(columns != NO_COLUMN)
    targets[columns[present]] = present
    if np.count_nonzero(targets != NO_COLUMN) < len(present):
        raise ConfigError("features must name each gene once, but has both the id and the symbol of one.")
    return targets


def _genes_of(name: str, meanings: ShardMeanings) -> list[Genes]:
    if None in meanings.details:
        sparse = next(where for each, where in zip(meanings.details, meanings.examples, strict=True) if each)
        raise ConfigError(
            f"{name!r} is a sparse matrix in {sparse}, and a dense one in "
            f"{meanings.examples[meanings.details.index(None)]}. Make Samples of each kind of file, and mix them, "
            "with one list as features= if their genes differ; or save the dense ones again as scipy.sparse.csr_matrix."
        )
    return [Genes.of(details) for details in meanings.details if details]


def _flat_dataset(found: FoundObject, name: str, kinds: str) -> h5py.Dataset:
    dataset = found.at(name)
    if not isinstance(dataset, h5py.Dataset) or dataset.ndim != 1 or dataset.dtype.kind not in kinds:
        raise _damaged(f"it is a sparse matrix, but has no list of {'whole ' if kinds == 'iu' else ''}numbers {name!r}")
    return dataset


def _shape(stored: Any) -> tuple[int, int]:
    shape = np.asarray(stored)
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or shape.min() < 0 or shape.max() >= 2**32:
        raise _damaged(f"it is a sparse matrix, but its shape is {shape.tolist()!r:.80}")
    return shape.item(0), shape.item(1)


def _damaged(problem: str) -> ReadError:
    return ReadError(Cause(FaultKind.UNREADABLE, problem))


def _not_by_row(path: str, form: str) -> ReadError:
    folder, name = posixpath.split(path)
    if path == "raw/X":
        cure = "raw = adata.raw.to_adata(); raw.X = raw.X.tocsr(); adata.raw = raw"
    elif path == "X" or folder in ("layers", "obsm", "obsp"):
        matrix = f"adata.{folder}[{name!r}]" if folder else "adata.X"
        cure = f"{matrix} = {matrix}.tocsr()"
    else:
        cure = "the matrix's tocsr()"
    problem = f"it is a sparse matrix in {form} form, in which one cell or row is spread over all of it"
    return ReadError(Cause(FaultKind.UNREADABLE, problem, f"Save it again, compressed by row, with {cure}"))
