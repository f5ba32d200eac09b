"""Dense matrices of an h5ad, whose columns are the genes that its `var` names."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tensorgen.conventions.base import Binding, Convention, features_text
from tensorgen.conventions.genes import (
    NO_COLUMN,
    Genes,
    anndata_gene_names,
    disagreement,
    how_to_match,
    matched_columns,
    note_stored_genes,
)
from tensorgen.errors import ConfigError
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised
from tensorgen.samples.conversion import Conversion
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array, DType, Integers


class DenseGenes(Convention):
    """The convention for an h5ad's dense `X` and layers. Without `features`, they are read as they are stored."""

    name = "h5ad matrix"
    has_rows = True

    def recognise(self, found: FoundObject) -> Recognised | None:
        is_named_so = found.path.endswith("X") or "layers/" in found.path
        if not (is_named_so and found.is_dataset and found.opened.ndim == 2 and found.opened.dtype.kind in "biuf"):
            return None
        columns = found.opened.shape[1]
        names = anndata_gene_names(found, columns)
        return None if names is None else Recognised(Meaning.of(self.name, columns=columns, names=names))

    def source(self, binding: Binding) -> ValueSource | None:
        request, meanings, name = binding.request, binding.meanings(self), binding.key.name()
        matrices = [Genes.of(details) if details else Genes(0, None) for details in meanings.details]
        if request.features is None:
            problem = None if None in meanings.details else disagreement(name, matrices, meanings.examples)
            if problem and request.decode is None:
                binding.warn(f"{problem} {how_to_match(is_sparse=False)} If positions are meant, pass decode=False.")
            note_stored_genes(binding, matrices, is_sparse=False)
            return None
        stored = binding.stored_source(whole_rows=True)
        if stored.datasets[0].sample_slice.axis not in (0, None) or stored.datasets[0].sample_slice.patch:
            raise ConfigError(f"features= takes genes from whole cells, so {name!r} takes no axis and no Patches.")
        columns = matched_columns(binding, matrices, meanings, is_sparse=False)
        return stored.converted(TakeGenes(columns, stored.row_spec, meanings.of_shard, features_text(request.features)))


class TakeGenes(Conversion):
    """The conversion that takes each file's `columns`. A gene that a file lacks is NaN, which counts as missing."""

    def __init__(self, columns: list[Integers], stored: ArraySpec, rule_of_shard: Integers, description: str) -> None:
        assert stored.shape is not None
        assert stored.dtype is not None
        self._columns = columns
        self._has_missing = any(NO_COLUMN in each for each in columns)
        self._dtype: DType = np.result_type(stored.dtype, np.float32) if self._has_missing else stored.dtype
        super().__init__(ArraySpec((*stored.shape[:-1], len(columns[0])), self._dtype), rule_of_shard, description)

    def convert(self, rule: int, rows: Array, out: Array | None) -> Array:
        columns = self._columns[rule]
        taken = rows.take(columns, axis=-1).astype(self._dtype, copy=False)
        if self._has_missing:
            taken[..., columns == NO_COLUMN] = np.nan
        return taken

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        return replace(processing, sentinels=(*processing.sentinels, np.nan)) if self._has_missing else processing
