"""An inventory as fields see it: a sparse matrix or a categorical is one entry, and its parts are none."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensorgen.conventions.categories import Categories
from tensorgen.conventions.dense_genes import DenseGenes
from tensorgen.conventions.genes import Genes, disagreement
from tensorgen.conventions.sparse import SparseMatrix
from tensorgen.fields.field import Field
from tensorgen.tools.inventory import DatasetSummary, DatasetVariant, Inventory, Name, name_of
from tensorgen.tools.pandas_view import column_summaries, features_argument, frames_of
from tensorgen.tools.readings import Purpose
from tensorgen.util.text import listed


@dataclass(frozen=True)
class FieldCall:
    """A `Field` as its path and its arguments, so that it can be both made and printed."""

    #: A list is of datasets to stack.
    path: str | list[str]
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_decoded(self) -> bool:
        """Whether its shape is known only once its values are decoded."""
        return bool(self.arguments.get("decode", "cf") != "cf")

    def with_arguments(self, **arguments: Any) -> FieldCall:
        return replace(self, arguments={**self.arguments, **arguments})

    def without(self, *names: str) -> FieldCall:
        return replace(self, arguments={name: value for name, value in self.arguments.items() if name not in names})

    def made(self) -> str | Field:
        """Return what a loader takes."""
        return self.path if isinstance(self.path, str) and not self.arguments else Field(self.path, **self.arguments)


def as_fields(inventory: Inventory) -> Inventory:
    """Return the inventory with an entry for each thing that a field can read, in the shape that it delivers."""
    datasets: dict[Name, DatasetSummary] = {}
    for name, summary in inventory.datasets.items():
        whole = next((name[:depth] for depth in range(1, len(name)) if name[:depth] in inventory.wholes), None)
        if whole is not None:
            datasets.setdefault(whole, inventory.wholes[whole])
        elif name in inventory.wholes:
            datasets[name] = inventory.wholes[name]
        elif summary.purpose is not Purpose.PART:
            datasets[name] = _decoded(summary)
    for name, summary in list(datasets.items()):
        dense = inventory.datasets.get(name)
        if name in inventory.wholes and dense is not None and dense.purpose is not Purpose.PART:
            datasets[name] = merged = DatasetSummary()
            merged.add(summary)
            merged.add(dense)
        datasets |= {(*name, *name_of(column)): each for column, each in column_summaries(summary).items()}
    describing = {
        name_of(path) for summary in datasets.values() for reading in summary.readings for path in reading.described_by
    }
    for name in describing & datasets.keys():
        readings = datasets[name].readings or {datasets[name].reading: ""}
        marked = {reading._replace(purpose=Purpose.DESCRIPTION): path for reading, path in readings.items()}
        datasets[name] = replace(datasets[name], readings=marked)
    kept = {name: summary for name, summary in datasets.items() if summary.purpose is not Purpose.PART}
    return replace(inventory, datasets=kept)


def _decoded(summary: DatasetSummary) -> DatasetSummary:
    """Return the summary with the axes of an image, or of an opaque value's bytes, in place of the stored ones."""
    reading = next((reading for reading in summary.readings if reading.images), summary.reading)
    if not reading.images and not has_many_sizes(summary):
        return summary
    own_shape = max(reading.images, default=(reading.opaque_bytes,))
    variants: Counter[DatasetVariant] = Counter()
    for variant, count in summary.variants.items():
        outer_shape = (variant.shape or ())[: -1 if reading.has_byte_axis else None]
        variants[variant._replace(shape=(*outer_shape, *own_shape), dtype="uint8")] += count
    return replace(summary, variants=variants, files=summary.files if outer_shape else dict.fromkeys(summary.files))


def holds_images(summary: DatasetSummary) -> bool:
    return any(reading.images for reading in summary.readings)


def has_many_sizes(summary: DatasetSummary) -> bool:
    """Whether it holds opaque values that differ in size."""
    return len({reading.opaque_bytes for reading in summary.readings} - {0}) > 1


def category_names(summary: DatasetSummary, member: str = "") -> list[Any]:
    """Return the names of its categories, or of those of a member of its records, in all the files."""
    listed = (details["codes"].get(member, ()) for details, _ in summary.details(Categories.name))
    return list(dict.fromkeys(name for pairs in listed for _, name in pairs))


def gene_disagreement(name: str, summary: DatasetSummary) -> str | None:
    """Return a sentence on how the genes of a matrix differ among the files, if they do."""
    found = summary.details(SparseMatrix.name, DenseGenes.name)
    return disagreement(name, [Genes.of(details) for details, _ in found], [path for _, path in found])


def stored_field(name: str, summary: DatasetSummary | None) -> FieldCall:
    """Return the field that gives a dataset's values in a form that means the same in every file.

    Images stay encoded, categories are their names, and an enum keeps its codes.
    """
    call = FieldCall(name)
    if summary is None:
        return call
    readings = summary.readings
    if any(reading.packing for reading in readings):
        return call.with_arguments(decode="cf")
    if row_ends := summary.reading.row_ends:
        return call.with_arguments(row_ends=posixpath.join(posixpath.dirname(name), row_ends))
    if has_many_sizes(summary):
        return call.with_arguments(decode=bytearray)
    if frames_of(summary):
        return call.with_arguments(**features_argument(summary))
    names = category_names(summary)
    is_text = all(isinstance(each, str) for each in names)
    if names and not summary.usual.enum and (is_text or summary.reading.is_group):
        call = call if all(reading.is_group for reading in readings) else call.with_arguments(dtype=str)
        if any(reading.has_missing for reading in readings):
            call = call.with_arguments(missing="" if is_text else min(0, *names) - 1)
    return call


def model_field(name: str, summary: DatasetSummary | None) -> FieldCall:
    """Return the field that a model would take: images are decoded, categories are classes, and genes are matched."""
    call = stored_field(name, summary)
    if summary is None:
        return call
    if shapes := {shape for reading in summary.readings for shape in reading.images}:
        channels = {shape[-1] for shape in shapes}
        call = call.with_arguments(decode="image")
        padded_shape = None, None, channels.pop() if len(channels) == 1 else 3
        return call if len(shapes) == 1 else call.with_arguments(shape=padded_shape)
    if has_many_sizes(summary):
        return call.with_arguments(shape=(None,))
    names = category_names(summary)
    is_label = len(summary.usual.shape or ()) <= 1 or bool(summary.usual.enum)
    if names and is_label and (summary.reading.is_group or all(isinstance(each, str) for each in names)):
        with_classes = FieldCall(name, {"classes": names})
        return with_classes.with_arguments(missing=0) if "missing" in call.arguments else with_classes
    return call.with_arguments(features="intersection") if gene_disagreement(name, summary) else call


def description(summary: DatasetSummary) -> str | None:
    """Say what a dataset stands for, or return None if that is just its stored values."""
    reading = summary.reading
    if reading.fault is not None:
        return str(reading.fault)
    if holds_images(summary):
        return 'JPEG or PNG images, which decode="image" decodes'
    if has_many_sizes(summary):
        return "opaque values of many sizes. decode=bytearray gives their bytes: put your own decoder in its place"
    if packing := dict(pair for each in summary.readings for pair in each.packing):
        return f'numbers with {", ".join(packing)}, which decode="cf" applies. What is missing becomes NaN, or missing='
    if reading.row_ends:
        return f"ragged rows, which end where {reading.row_ends!r} says"
    if names := category_names(summary):
        return f"{len(names):,} {'category' if len(names) == 1 else 'categories'}, read by name"
    if frames := frames_of(summary):
        names = [repr(column.name) for column in frames[0][0]]
        return f"a frame, whose columns are read by name: {listed(names, 4)}"
    if summary.details(SparseMatrix.name):
        return f"a sparse matrix of {summary.usual.shape}, whose rows are delivered dense"
    return None
