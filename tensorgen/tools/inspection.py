"""The report of `tensorgen inspect`: the datasets of an inventory, where they disagree, and a call that loads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tensorgen.faults import fault_to_json
from tensorgen.hdf5.repacked import IDS
from tensorgen.plan.checkpoint import layout_text
from tensorgen.plan.plan import Plan
from tensorgen.samples.layouts import Groups
from tensorgen.samples.mixture import Mixture
from tensorgen.tools.inventory import EACH, DatasetSummary, DatasetVariant, Inventory, Name, attribute_shown, shown
from tensorgen.tools.read_costs import field_facts, shuffle_facts
from tensorgen.util.text import counted, generator_to_paste

# Where datasets of one name have more shapes, types or filters than this, those are not listed.
_SHOWN_VALUES = 3


def describe_files(inventory: Inventory, unequal_rows: dict[str, str], *, by_row: bool) -> dict[str, Any]:
    """Return the report's entries on what the files hold. With `by_row`, shards may differ in their number of rows."""
    disagreements = [
        {"dataset": shown(name), "what": what, "detail": detail}
        for name, summary in inventory.datasets.items()
        if name != (IDS,)
        for what, detail in _disagreements(inventory, name, summary, by_row)
    ]
    disagreements += [{"dataset": name, "what": "rows", "detail": detail} for name, detail in unequal_rows.items()]
    return {
        "files": len(inventory.files),
        "datasets": [_describe_dataset(name, summary) for name, summary in inventory.datasets.items()],
        "groups": [
            {"name": shown((*name, EACH)), "children": count, "looked_at": inventory.looked_at[name]}
            for name, count in inventory.children.items()
        ],
        "attributes": [attribute_shown(holder, attribute) for holder, attribute in sorted(inventory.attributes)],
        "disagreements": disagreements,
        "unreadable": [fault_to_json(fault) for fault in inventory.faults],
    }


def describe_plan(plan: Plan) -> dict[str, Any]:
    """Return the report's entries on how a loader would read the samples."""
    mixture = plan.job_spec.mixture
    layout = mixture.sample_sets[0].sample_index.locator.layout
    return {
        "layout": "mix" if mixture.counts else layout_text(layout),
        "samples": len(mixture),
        "sample": {name: str(spec) for name, spec in zip(mixture.sample_sets[0].names, mixture.specs, strict=True)},
        "fields": field_facts(plan),
        "shuffle": shuffle_facts(plan),
    }


def loading_call(paths: Sequence[str], inputs: Sequence[str], outputs: Sequence[str], mixture: Mixture) -> str:
    """Return code to paste that loads these plain datasets, and pads those whose samples differ in shape."""
    imports = set()
    field_code = {}
    for name, spec in zip([*inputs, *outputs], mixture.specs, strict=True):
        field_code[name] = repr(name)
        if spec.shape is not None and None in spec.shape:
            field_code[name] = f"Field({name!r}, shape={spec.shape})"
            imports.add("Field")
    arguments = [repr(paths[0] if len(paths) == 1 else list(paths))]
    for keyword, names in ("inputs", inputs), ("outputs", outputs):
        if len(names) == 1:
            arguments.append(f"{keyword}={field_code[names[0]]}")
        elif names:
            arguments.append(f"{keyword}=[{', '.join(field_code[name] for name in names)}]")
    layout = mixture.sample_sets[0].sample_index.locator.layout
    if isinstance(layout, Groups):
        imports.add("Groups")
        arguments.append(f"layout=Groups({layout.path!r})")
    else:
        arguments.append(f"layout={layout!r}")
    if any(spec.shape is None for spec in mixture.specs):
        arguments.append("batch_size=1")
    if mixture.faults:
        arguments.append("on_error='skip'")
    return generator_to_paste(imports, arguments)


def _describe_dataset(name: Name, summary: DatasetSummary) -> dict[str, Any]:
    """Return one entry of the report's "datasets". Where the files differ, it gives each value, the commonest first."""

    def distinct(aspect: Callable[[DatasetVariant], Any]) -> list[Any]:
        return list(dict.fromkeys(aspect(variant) for variant, _ in summary.variants.most_common()))

    return {
        "name": shown(name),
        "shape": _shapes_text(distinct(lambda variant: variant.shape), "empty"),
        "dtype": "|".join(distinct(lambda variant: variant.dtype)),
        "chunks": _shapes_text(list(filter(None, distinct(lambda variant: variant.chunks))) or [None], "-"),
        "filters": "|".join(distinct(lambda variant: variant.filters or "-")),
        "files": len(summary.files),
        "bytes": round(summary.size),
        "stored_bytes": round(summary.stored_size),
    }


def _shapes_text(shapes: list[tuple[int, ...] | None], text_for_none: str) -> str:
    """Write several shapes as one, such as `(26-36, 20)`. Those of different ranks are joined with `|`."""
    by_rank: dict[int | None, list[Any]] = {}
    for shape in shapes:
        by_rank.setdefault(None if shape is None else len(shape), []).append(shape)
    texts = []
    for rank, same_rank in by_rank.items():
        if rank is None:
            texts.append(text_for_none)
            continue
        axes = [
            f"{min(lengths)}-{max(lengths)}" if len(set(lengths)) > 1 else str(lengths[0])
            for lengths in zip(*same_rank, strict=True)
        ]
        texts.append(f"({axes[0]},)" if rank == 1 else f"({', '.join(axes)})")
    return "|".join(texts)


def _disagreements(inventory: Inventory, name: Name, summary: DatasetSummary, by_row: bool) -> list[tuple[str, str]]:
    """Return the ways in which shards disagree on a dataset, each as the report's "what" and "detail"."""

    def shape_text(variant: DatasetVariant) -> str:
        axes = list(map(str, variant.shape or ()))
        if by_row and axes:
            axes[0] = "n"
        return f"({', '.join(axes)})"

    def type_text(variant: DatasetVariant) -> str:
        return f"{variant.dtype} {dict(variant.enum)}" if variant.enum else variant.dtype

    def format_text(variant: DatasetVariant) -> str:
        return variant.filters or ("chunked" if variant.chunks else "contiguous")

    unit = "group" if EACH in name else "file"
    details = {
        "missing": _absence(inventory, name, summary),
        "shape": _variation(summary, "shape", shape_text, unit),
        "type": _variation(summary, "type", type_text, unit),
        "storage": _variation(summary, "storage", format_text, unit),
    }
    return [(what, detail) for what, detail in details.items() if detail is not None]


def _absence(inventory: Inventory, name: Name, summary: DatasetSummary) -> str | None:
    """Say how many files or groups lack a dataset, or return None if none does."""
    if len(summary.files) < len(inventory.files):
        lacking = [path for path in inventory.files if path not in summary.files]
        return f"missing from {counted(len(lacking), 'file')}, such as {lacking[0]}"
    if EACH in name:
        folded_group = name[: name.index(EACH)]
        lacking_count = inventory.looked_at[folded_group] - summary.variants.total()
        if lacking_count > 0:
            return f"missing from {counted(lacking_count, 'group')}"
    return None


def _variation(summary: DatasetSummary, what: str, aspect: Callable[[DatasetVariant], str], unit: str) -> str | None:
    """Say how one aspect of a dataset differs between files or groups, or return None if it does not."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for variant, count in summary.variants.items():
        counts[aspect(variant)] += count
        examples.setdefault(aspect(variant), summary.examples[variant])
    if len(counts) <= 1:
        return None
    if len(counts) > _SHOWN_VALUES:
        return f"its {what} varies from {unit} to {unit}"
    (usual, usual_count), *others = counts.most_common()
    exceptions = []
    for value, count in others:
        example = f" ({examples[value]})" if unit == "file" else ""
        exceptions.append(f"{value} in {count:,}{example}")
    return f"{usual} in {counted(usual_count, unit)}, but {' and '.join(exceptions)}"
