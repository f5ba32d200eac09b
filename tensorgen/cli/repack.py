"""`tensorgen repack`."""

from __future__ import annotations

import argparse
import contextlib
import glob
import os
from typing import Any

from tensorgen.cli.command_input import CommandInput, dataset_paths, quiet
from tensorgen.cli.recipes import output_set_aside
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import ConfigError
from tensorgen.faults import (
    Fault,
    error_for,
    fault_to_json,
)
from tensorgen.fields.bound_field import BoundField
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.repacked import SAMPLES
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_set import SampleSet
from tensorgen.storage.paths import common_folder
from tensorgen.tools import report_notes
from tensorgen.tools.guess import fields_of, guess_samples, sets_of, unequal_rows
from tensorgen.tools.inventory import Inventory, attribute_shown, shown
from tensorgen.tools.ragged import shape_counts
from tensorgen.tools.read_costs import WELL_MIXED
from tensorgen.tools.repack import RepackOptions, repack, require_free
from tensorgen.tools.shard_writer import CopiedMetadata
from tensorgen.util.sizes import format_size
from tensorgen.util.text import counted, generator_to_paste
from tensorgen.util.tree import build

_LISTED = 12


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def run(options: argparse.Namespace) -> int:
    require_free(options.output)
    _require_apart(options.paths, options.output)
    notes: list[str] = []
    with output_set_aside():
        with contextlib.closing(CommandInput(options, options.workers)) as command_input, quiet():
            mixture, inventory, pair = _samples(command_input, notes, tolerant=options.on_error == "skip")
        metadata, not_copied, attributes_left = _copied_metadata(mixture, inventory)
        chosen = RepackOptions(
            options.output,
            options.compression,
            options.shard_size,
            options.shuffle_buffer,
            options.seed,
            command_input.workers,
            options.on_error,
        )
        report = repack(mixture, metadata, chosen)
    report["call"] = _call(options.output, mixture, report.pop("names"), pair, report["layout"])
    unreadable = [fault_to_json(fault) for fault in inventory.faults if fault.dataset is None]
    report["left_out"] += [fault for fault in unreadable if fault not in report["left_out"]]
    if _is_found_from(folder := common_folder(command_input.files), options.output):
        notes.append(
            f"The shards lie below their source. A loader that is given {folder} would read each sample twice."
        )
    report |= {"not_copied": not_copied, "notes": notes + report_notes.unwritten(inventory)}
    if options.json:
        print_json(report | {"not_copied": not_copied + [f"the attribute {name}" for name in attributes_left]})
    else:
        show(report, attributes_left)
    return 0


def _require_apart(paths: list[str], output: str) -> None:
    for path in map(os.path.expanduser, paths):
        matches = [path] if os.path.lexists(path) else glob.glob(path, recursive=True)
        for folder in (each for each in matches if os.path.isdir(each) and _is_found_from(each, output)):
            raise ConfigError(
                f"{output} lies in {folder}, so whatever reads that folder would get each sample twice. "
                "Choose a folder outside it."
            )


def _is_found_from(folder: str, output: str) -> bool:
    """Whether a search of the folder, which follows links and passes over what is hidden, would come to `output`."""
    ways = (os.path.relpath(whole(output), whole(folder)) for whole in (os.path.abspath, os.path.realpath))
    return any(way == "." or not any(step.startswith(".") for step in way.split(os.sep)) for way in ways)


def _samples(command_input: CommandInput, notes: list[str], *, tolerant: bool) -> tuple[Mixture, Inventory, int | None]:
    """With what could have been copied and, if no field was named, how many of the first make the likeliest pair."""
    if command_input.recipe_spec is not None:
        return command_input.recipe_spec.mixture, command_input.inventory_of(command_input.recipe_spec.mixture), None
    if command_input.inputs:
        mixture, found = command_input.named(tolerant=tolerant)
        notes += (report_notes.guess(found) if found else []) + report_notes.variety(shape_counts(mixture))
        return mixture, command_input.inventory_of(mixture), None
    inventory = command_input.inventory(thorough=True)
    if not tolerant and (unreadable := [fault for fault in inventory.faults if fault.dataset is None]):
        raise error_for(unreadable[0])
    guess = command_input.settled(guess_samples(inventory, command_input.layout), daring=False)
    guess, *others = sets_of(inventory, guess, other_groups=command_input.layout == "auto")
    common, rare = fields_of(guess)
    mixture = command_input.samples(common, [], guess.layout, guess.files, tolerant=tolerant)
    notes += report_notes.guess(guess)
    for other in others:
        flags = f"--groups /{shown(other.top[:-1])}" if other.top else f"--inputs {' '.join(fields_of(other)[0])}"
        notes.append(f"Another set of samples is not copied. To repack it into another folder, pass {flags}")
    notes += [f"{name!r}: {how}." for name, how in unequal_rows(guess).items()]
    notes += report_notes.rarity(guess, rare) + report_notes.variety(shape_counts(mixture))
    return mixture, inventory, len(guess.pair)


def _copied_metadata(mixture: Mixture, inventory: Inventory) -> tuple[list[CopiedMetadata], list[str], list[str]]:
    """What each leaf takes along, what is left behind apart from attributes, and the attributes that are."""
    sample_set, paths = mixture.sample_sets[0], dataset_paths(mixture)
    used = set(paths.values())
    kept = {(path, dataset.key.attribute) for dataset, path in paths.items()}
    metadata, named = [], set()
    for field in sample_set.fields:
        dataset, processing = _copied_dataset(sample_set, field), field.processing
        path = None if dataset is None else paths.get(dataset)
        if path is None or (summary := inventory.datasets.get(path)) is None:
            metadata.append(CopiedMetadata({}, {}))
            continue
        enums = {(variant.dtype, variant.enum) for variant in summary.variants}
        enum = summary.usual.enum if len(enums) == 1 and processing.dtype is None else ()
        metadata.append(CopiedMetadata(summary.constants, dict(enum)))
        kept.update((path, attribute) for attribute in summary.constants)
        named |= {path} if enum else set()
    enums_left = [
        f"the enum names of {shown(name)}"
        for name, summary in inventory.datasets.items()
        if name in used and name not in named and any(variant.enum for variant in summary.variants)
    ]
    attributes = [
        attribute_shown(holder, attribute)
        for holder, attribute in sorted(inventory.attributes - kept)
        if holder in used or holder not in inventory.datasets  # A dataset that is left takes its own with it.
    ]
    return metadata, report_notes.passed_over(inventory, used) + enums_left, attributes


def _copied_dataset(sample_set: SampleSet, field: BoundField) -> ShardedDataset | None:
    """The dataset that a field gives whole and unchanged. Units and names would be wrong for any other values."""
    processing, datasets = field.processing, sample_set.datasets_of(field)
    if processing.classes or processing.standardize or processing.gives != "values" or processing.missing is not None:
        return None
    if len(datasets) != 1 or field.stacked or field.parts[0] or field.source_refs[0][1] is not None:
        return None
    (dataset,) = datasets
    is_whole = dataset.key.attribute is None and dataset.key.member is None and not dataset.sample_slice.part
    return dataset if is_whole else None


def _call(output: str, mixture: Mixture, names: list[str], pair: int | None, layout: str) -> str:
    """With the fields' own structure or, if every dataset was copied, with the likeliest `pair` of them."""
    ragged = [spec.shape is not None and None in spec.shape for spec in mixture.specs]
    fields = [
        _Code(f"Field({name!r}, shape={spec.shape})") if varies else name
        for name, spec, varies in zip(names, mixture.specs, ragged, strict=True)
    ]
    parts = build(mixture.template, fields) if pair is None else fields[:pair]
    arguments = [
        repr(output),
        *(f"{key}={part!r}" for key, part in zip(("inputs", "outputs", "sample_weight"), parts, strict=False)),
    ]
    imports = ["Field"] if any(ragged[:pair]) else []
    if layout == "groups":
        arguments.append(f"layout=Groups({SAMPLES!r})")
        imports.append("Groups")
    return generator_to_paste(imports, arguments)


def show(report: dict[str, Any], attributes_left: list[str]) -> None:
    out, folder = Terminal(), os.path.dirname(report["shards"][0])
    out.heading(
        f"Wrote and verified {counted(report['samples'], 'sample')} in {counted(len(report['shards']), 'shard')}"
    )
    out.say(f"{folder}: {format_size(report['bytes'])}, with compression {report['compression']}")
    if report["mixing"] < WELL_MIXED:
        out.say(
            "Their stored order is only partly shuffled, which a larger --shuffle-buffer mends. "
            "A loader shuffles them well all the same."
        )
    for title, lines in (
        ("Datasets", [f"{name}: {spec}" for name, spec in report["datasets"].items()]),
        ("Not copied", report["not_copied"]),
        ("Attributes not copied", attributes_left),
        ("Left out as faulty", [str(Fault(**fault)).partition("\n")[0] for fault in report["left_out"]]),
        ("Notes", report["notes"]),
    ):
        out.section(title, lines, _LISTED, "--json")
    out.heading("To load them")
    out.code(report["call"])
