"""An inventory as fields see it: a sparse matrix or a categorical is one entry, and its parts are none."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from tensorgen.conventions.categories import Categories
from tensorgen.conventions.dense_genes import DenseGenes
from tensorgen.conventions.genes import Genes, disagreement
from tensorgen.conventions.sparse import SparseMatrix
from tensorgen.tools.interpretation import Purpose
from tensorgen.tools.inventory import DatasetSummary, DatasetVariant, Inventory, Name, name_of
from tensorgen.tools.pandas_frames import column_summaries, frames_of
from tensorgen.util.text import listed


def as_fields(inventory: Inventory) -> Inventory:
    """Return the inventory with an entry for each thing that a field can read, in the shape that it delivers."""
    datasets = _with_composites(inventory)
    for name, summary in list(datasets.items()):
        datasets |= {(*name, *name_of(column)): each for column, each in column_summaries(summary).items()}
    for name in _coordinate_names(datasets) & datasets.keys():
        interpretations = datasets[name].interpretations or {datasets[name].interpretation: ""}
        marked = {each._replace(purpose=Purpose.METADATA): path for each, path in interpretations.items()}
        datasets[name] = replace(datasets[name], interpretations=marked)
    kept = {name: summary for name, summary in datasets.items() if summary.purpose is not Purpose.PART}
    return replace(inventory, datasets=kept)


def _with_composites(inventory: Inventory) -> dict[Name, DatasetSummary]:
    """Return the inventory's datasets, with each composite in place of its parts."""
    datasets: dict[Name, DatasetSummary] = {}
    for name, summary in inventory.datasets.items():
        holder = next((name[:depth] for depth in range(1, len(name)) if name[:depth] in inventory.composites), None)
        if holder is not None:
            datasets.setdefault(holder, inventory.composites[holder])
        elif name in inventory.composites:
            datasets[name] = inventory.composites[name]
        elif summary.purpose is not Purpose.PART:
            datasets[name] = _with_decoded_shape(summary)
    for name in datasets.keys() & inventory.composites.keys():
        # A matrix may be sparse in some files and dense in others.
        dense = inventory.datasets.get(name)
        if dense is not None and dense.purpose is not Purpose.PART:
            datasets[name] = merged = DatasetSummary()
            merged.add(inventory.composites[name])
            merged.add(dense)
    return datasets


def _coordinate_names(datasets: dict[Name, DatasetSummary]) -> set[Name]:
    """Return the netCDF variables that others name as their coordinates or bounds."""
    interpretations = (each for summary in datasets.values() for each in summary.interpretations)
    return {name_of(path) for each in interpretations for path in each.described_by}


def _with_decoded_shape(summary: DatasetSummary) -> DatasetSummary:
    """Return the summary with the axes of an image, or of an opaque value's bytes, in place of the stored ones."""
    interpretation = next((each for each in summary.interpretations if each.images), summary.interpretation)
    if not interpretation.images and not is_opaque_of_many_sizes(summary):
        return summary
    own_shape = max(interpretation.images, default=(interpretation.opaque_bytes,))
    variants: Counter[DatasetVariant] = Counter()
    for variant, count in summary.variants.items():
        outer_shape = (variant.shape or ())[: -1 if interpretation.has_byte_axis else None]
        variants[variant._replace(shape=(*outer_shape, *own_shape), dtype="uint8")] += count
    return replace(summary, variants=variants, files=summary.files if outer_shape else dict.fromkeys(summary.files))


def holds_images(summary: DatasetSummary) -> bool:
    return any(each.images for each in summary.interpretations)


def is_opaque_of_many_sizes(summary: DatasetSummary) -> bool:
    """Whether it holds opaque values that differ in size."""
    return len({each.opaque_bytes for each in summary.interpretations} - {0}) > 1


def category_names(summary: DatasetSummary, member: str = "") -> list[Any]:
    """Return the names of its categories, or of those of a member of its records, in all the files."""
    listed = (details["codes"].get(member, ()) for details, _ in summary.details(Categories.name))
    return list(dict.fromkeys(name for pairs in listed for _, name in pairs))


def gene_disagreement(name: str, summary: DatasetSummary) -> str | None:
    """Return a sentence on how the genes of a matrix differ among the files, if they do."""
    found = summary.details(SparseMatrix.name, DenseGenes.name)
    return disagreement(name, [Genes.of(details) for details, _ in found], [path for _, path in found])


def meaning_in_words(summary: DatasetSummary) -> str | None:
    """Say what a dataset stands for, or return None if that is just its stored values."""
    interpretation = summary.interpretation
    if interpretation.fault is not None:
        return str(interpretation.fault)
    if holds_images(summary):
        return 'JPEG or PNG images, which decode="image" decodes'
    if is_opaque_of_many_sizes(summary):
        return "opaque values of many sizes. decode=bytearray gives their bytes: put your own decoder in its place"
    if packing := dict(pair for each in summary.interpretations for pair in each.packing):
        return f'numbers with {", ".join(packing)}, which decode="cf" applies. What is missing becomes NaN'
    if scales := dict.fromkeys(each.unit_scale for each in summary.interpretations if each.unit_scale):
        return f"stored numbers, which are delivered as they are. In their unit they are {listed(list(scales), 2)}"
    if interpretation.row_ends:
        return f"ragged rows, which end where {interpretation.row_ends!r} says"
    if names := category_names(summary):
        return f"{len(names):,} {'category' if len(names) == 1 else 'categories'}, read by name"
    if frames := frames_of(summary):
        names = [repr(column.name) for column in frames[0][0]]
        return f"a frame, whose columns are read by name: {listed(names, 4)}"
    if summary.details(SparseMatrix.name):
        return f"a sparse matrix of {summary.usual.shape}, whose rows are delivered dense"
    return None
