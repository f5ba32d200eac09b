"""The report of `tensorgen inspect`: the datasets of an inventory, where they disagree, and a call that loads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from tensorgen.faults import fault_to_json
from tensorgen.hdf5.repacked import IDS
from tensorgen.plan.checkpoint import layout_text
from tensorgen.plan.plan import Plan
from tensorgen.samples.mixture import Mixture
from tensorgen.tools.differences import differences
from tensorgen.tools.field_view import as_fields, meaning_in_words
from tensorgen.tools.interpretation import Purpose
from tensorgen.tools.inventory import EACH, DatasetSummary, DatasetVariant, Inventory, Name, attribute_shown, shown
from tensorgen.tools.pasted_code import PastedCall
from tensorgen.tools.proposals import Proposal
from tensorgen.tools.read_costs import field_facts, shuffle_facts
from tensorgen.util.text import counted

# Where datasets of one name have more shapes, types or filters than this, those are not listed.
_SHOWN_VALUES = 3


def describe_files(inventory: Inventory, unequal_rows: dict[str, str], *, by_row: bool) -> dict[str, Any]:
    """Return the report's entries on what the files hold. With `by_row`, shards may differ in their number of rows."""
    disagreements = [
        {"dataset": shown(name), "what": what, "detail": detail}
        for name, summary in inventory.datasets.items()
        if name != (IDS,) and not _is_part(inventory, name)
        for what, detail in _disagreements(inventory, name, summary, by_row)
    ]
    disagreements += [{"dataset": name, "what": "rows", "detail": detail} for name, detail in unequal_rows.items()]
    disagreements += [
        {"dataset": each.dataset, "what": each.aspect.value, "detail": each.words}
        for each in differences({shown(name): summary for name, summary in as_fields(inventory).datasets.items()})
    ]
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
        "layout": "mix" if mixture.counts and not mixture.is_draw else layout_text(layout),
        "samples": len(mixture),
        "sample": {name: str(spec) for name, spec in zip(mixture.sample_sets[0].names, mixture.specs, strict=True)},
        "fields": field_facts(plan),
        "shuffle": shuffle_facts(plan),
    }


def describe_conventions(inventory: Inventory) -> dict[str, Any]:
    """Return the report's entries on the files' format and on what their datasets stand for. Plain HDF5 has neither."""
    datasets = sorted(as_fields(inventory).datasets.items(), key=lambda pair: -pair[1].size)
    meanings = {
        shown(name): words
        for name, summary in datasets
        if summary.purpose is not Purpose.METADATA and (words := meaning_in_words(summary))
    }
    entries = {"convention": ", ".join(each.value for each, _ in inventory.formats.most_common()), "meanings": meanings}
    return {key: entry for key, entry in entries.items() if entry}


def call_arguments(pasted: PastedCall, proposal: Proposal, mixture: Mixture) -> dict[str, Any]:
    """Return the arguments of the call that loads a proposal's samples, and pads those that differ in shape."""
    layout = mixture.sample_sets[0].sample_index.locator.layout
    codes, can_be_batched = [], True
    for call, spec in zip([*proposal.inputs, *proposal.outputs], mixture.specs, strict=True):
        can_be_batched &= call.is_decoded or spec.shape is not None
        must_be_padded = not call.is_decoded and None in (spec.shape or ())
        codes.append(pasted.field(call.with_arguments(shape=spec.shape) if must_be_padded else call, layout))
    input_count = len(proposal.inputs)
    fields = {"inputs": codes[:input_count], "outputs": codes[input_count:]}
    arguments: dict[str, Any] = {key: each[0] if len(each) == 1 else each for key, each in fields.items() if each}
    arguments["layout"] = pasted.layout(layout)
    if not can_be_batched:
        arguments["batch_size"] = 1
    if mixture.faults:
        arguments["on_error"] = "skip"
    return arguments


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


def _is_part(inventory: Inventory, name: Name) -> bool:
    """Whether a dataset belongs to what is read as one, so that its own shape may well differ among the files."""
    return any(name[:depth] in inventory.composites for depth in range(1, len(name) + 1))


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
