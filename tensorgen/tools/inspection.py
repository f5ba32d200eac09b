"""What `tensorgen inspect` says of an inventory: its datasets, their disagreements, and a call that loads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from tensorgen.faults import (
    fault_to_json,
)
from tensorgen.hdf5.repacked import IDS
from tensorgen.plan.checkpoint import layout_text
from tensorgen.plan.plan import Plan
from tensorgen.samples.layouts import Groups
from tensorgen.samples.mixture import Mixture
from tensorgen.tools.inventory import EACH, DatasetSummary, DatasetVariant, Inventory, Name, attribute_shown, shown
from tensorgen.tools.read_costs import field_facts, shuffle_facts
from tensorgen.util.text import counted, generator_to_paste

_SHOWN_VALUES = 3


def describe_files(inventory: Inventory, unequal_rows: dict[str, str], *, by_row: bool) -> dict[str, Any]:
    """`by_row` says that shards may well differ in their number of rows."""
    return {
        "files": len(inventory.files),
        "datasets": [_dataset(name, summary) for name, summary in inventory.datasets.items()],
        "groups": [
            {"name": shown((*name, EACH)), "children": count, "looked_at": inventory.looked_at[name]}
            for name, count in inventory.children.items()
        ],
        "attributes": [attribute_shown(*each) for each in sorted(inventory.attributes)],
        "disagreements": [
            {"dataset": shown(name), "what": what, "detail": detail}
            for name, summary in inventory.datasets.items()
            for what, detail in (_disagreements(inventory, name, summary, by_row) if name != (IDS,) else ())
        ]
        + [{"dataset": name, "what": "rows", "detail": detail} for name, detail in unequal_rows.items()],
        "unreadable": [fault_to_json(fault) for fault in inventory.faults],
    }


def describe_plan(plan: Plan) -> dict[str, Any]:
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
    """Code that loads these plain datasets, padding those whose samples differ in shape."""
    layout, imports = mixture.sample_sets[0].sample_index.locator.layout, set()
    fields = {}
    for name, spec in zip([*inputs, *outputs], mixture.specs, strict=True):
        fields[name] = repr(name)
        if spec.shape is not None and None in spec.shape:
            fields[name] = f"Field({name!r}, shape={spec.shape})"
            imports.add("Field")
    arguments = [repr(paths[0] if len(paths) == 1 else list(paths))]
    for argument, names in ("inputs", inputs), ("outputs", outputs):
        listed = ", ".join(fields[name] for name in names)
        arguments += [f"{argument}={listed if len(names) == 1 else f'[{listed}]'}"] if names else []
    imports |= {"Groups"} if isinstance(layout, Groups) else set()
    arguments.append(f"layout={f'Groups({layout.path!r})' if isinstance(layout, Groups) else repr(layout)}")
    arguments += ["batch_size=1"] * any(spec.shape is None for spec in mixture.specs)
    arguments += ["on_error='skip'"] * bool(mixture.faults)
    return generator_to_paste(imports, arguments)


def _dataset(name: Name, summary: DatasetSummary) -> dict[str, Any]:
    def distinct(part: Callable[[DatasetVariant], Any]) -> list[Any]:
        return list(dict.fromkeys(part(variant) for variant, _ in summary.variants.most_common()))

    return {
        "name": shown(name),
        "shape": _spans(distinct(lambda variant: variant.shape), "empty"),
        "dtype": "|".join(distinct(lambda variant: variant.dtype)),
        "chunks": _spans(list(filter(None, distinct(lambda variant: variant.chunks))) or [None], "-"),
        "filters": "|".join(distinct(lambda variant: variant.filters or "-")),
        "files": len(summary.files),
        "bytes": round(summary.size),
        "stored_bytes": round(summary.stored_size),
    }


def _spans(shapes: list[tuple[int, ...] | None], nothing: str) -> str:
    """Shapes as one, such as `(26-36, 20)`."""
    by_rank: dict[int | None, list[Any]] = {}
    for shape in shapes:
        by_rank.setdefault(None if shape is None else len(shape), []).append(shape)
    texts = []
    for rank, alike in by_rank.items():
        axes = [
            f"{min(n)}-{max(n)}" if len(set(n)) > 1 else str(n[0]) for n in (zip(*alike, strict=True) if rank else ())
        ]
        texts.append(nothing if rank is None else f"({', '.join(axes)}{',' * (rank == 1)})")
    return "|".join(texts)


def _disagreements(inventory: Inventory, name: Name, summary: DatasetSummary, by_row: bool) -> list[tuple[str, str]]:
    unit, found = "group" if EACH in name else "file", []
    if len(summary.files) < len(inventory.files):
        lacking = [path for path in inventory.files if path not in summary.files]
        found.append(("missing", f"missing from {counted(len(lacking), 'file')}, such as {lacking[0]}"))
    elif EACH in name and (absent := inventory.looked_at[name[: name.index(EACH)]] - summary.variants.total()) > 0:
        found.append(("missing", f"missing from {counted(absent, 'group')}"))

    def shape(variant: DatasetVariant) -> str:
        axes = list(map(str, variant.shape or ()))
        return f"({', '.join(['n', *axes[1:]] if by_row and axes else axes)})"

    aspects: dict[str, Callable[[DatasetVariant], str]] = {
        "shape": shape,
        "type": lambda variant: variant.dtype + f" {dict(variant.enum)}" * bool(variant.enum),
        "storage": lambda variant: variant.filters or ("chunked" if variant.chunks else "contiguous"),
    }
    for what, aspect in aspects.items():
        counts: Counter[str] = Counter()
        examples: dict[str, str] = {}
        for variant, count in summary.variants.items():
            counts[aspect(variant)] += count
            examples.setdefault(aspect(variant), summary.examples[variant])
        if len(counts) > _SHOWN_VALUES:
            found.append((what, f"its {what} varies from {unit} to {unit}"))
        elif len(counts) > 1:
            (first, most), *rest = counts.most_common()
            odd = [f"{value} in {n:,}{f' ({examples[value]})' * (unit == 'file')}" for value, n in rest]
            found.append((what, f"{first} in {counted(most, unit)}, but {' and '.join(odd)}"))
    return found
