"""`tensorgen repack`: choosing the samples and the metadata that `tools.repack` writes, and printing its report."""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import Any, NamedTuple

from tensorgen.cli.command_input import CommandInput, dataset_paths, quiet
from tensorgen.cli.recipes import stdout_to_stderr
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import ConfigError
from tensorgen.faults import Fault, error_for, fault_to_json
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.hdf5.dataset import ShardedDataset
from tensorgen.hdf5.repacked import SAMPLES
from tensorgen.samples.layouts import Groups, Layout
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_set import SampleSet
from tensorgen.storage.local_listing import glob_matches
from tensorgen.storage.paths import common_folder
from tensorgen.tools import report_notes
from tensorgen.tools.differences import Aspect, differences
from tensorgen.tools.field_calls import stored_field
from tensorgen.tools.file_formats import FileFormat
from tensorgen.tools.guess import GuessedSamples, fields_of, guess_samples, sets_of, unequal_rows
from tensorgen.tools.inventory import Inventory, attribute_shown, shown
from tensorgen.tools.pandas_frames import frames_of
from tensorgen.tools.pasted_code import PastedCall
from tensorgen.tools.ragged import shape_counts
from tensorgen.tools.read_costs import WELL_MIXED
from tensorgen.tools.repack import RepackOptions, repack, require_free
from tensorgen.tools.repacked_fields import likeliest_repacked_fields, repacked_field
from tensorgen.tools.shard_writer import CopiedMetadata
from tensorgen.util.sizes import format_size
from tensorgen.util.text import counted
from tensorgen.util.tree import build
from tensorgen.util.urls import url_scheme

_MOST_LINES = 12


class _Choice(NamedTuple):
    """The samples that are to be written."""

    mixture: Mixture
    #: Of what could be copied.
    inventory: Inventory
    #: Whether no field is named, so that every common dataset is one.
    copies_everything: bool = False
    #: What is known of the datasets, where the command has chosen how to read them.
    guess: GuessedSamples | None = None


def run(options: argparse.Namespace) -> int:
    if url_scheme(options.output):
        raise ConfigError("--output must be a local folder. Repack into one, and then upload the shards.")
    require_free(options.output)
    _require_apart(options.paths, options.output)
    notes: list[str] = []
    with stdout_to_stderr():
        with contextlib.closing(CommandInput(options, options.workers)) as command_input, quiet():
            choice = _choose_samples(command_input, notes, tolerant=options.on_error == "skip")
        mixture, inventory = choice.mixture, choice.inventory
        if choice.guess is None:
            notes += sorted(mixture.sample_sets[0].sample_index.warnings_given)
        metadata, not_copied, attributes_not_copied = _copied_metadata(mixture, inventory)
        repack_options = RepackOptions(
            options.output,
            options.compression,
            options.shard_size,
            options.shuffle_buffer,
            options.seed,
            command_input.workers,
            options.on_error,
        )
        report = repack(mixture, metadata, repack_options)
    report["call"] = _loading_call(options, choice, report.pop("names"), report["layout"])
    unreadable = [fault_to_json(fault) for fault in inventory.faults if fault.dataset is None]
    report["left_out"] += [fault for fault in unreadable if fault not in report["left_out"]]
    folder = common_folder(command_input.files)
    if not url_scheme(folder) and _is_found_from(folder, options.output):
        notes.append(
            f"The shards lie below their source. A loader that is given {folder} would read each sample twice."
        )
    report |= {"not_copied": not_copied, "notes": notes + report_notes.unwritten_data(inventory)}
    if options.json:
        print_json(report | {"not_copied": not_copied + [f"the attribute {name}" for name in attributes_not_copied]})
    else:
        show(report, attributes_not_copied)
    return 0


def _require_apart(paths: list[str], output: str) -> None:
    """Raise ConfigError if `output` lies in a folder that the paths name, where the shards would be read as well."""
    for path in map(os.path.expanduser, paths):
        matches = [path] if os.path.lexists(path) else glob_matches(path)
        for folder in filter(os.path.isdir, matches):
            if _is_found_from(folder, output):
                raise ConfigError(
                    f"{output} lies in {folder}, so whatever reads that folder would get each sample twice. "
                    "Choose a folder outside it."
                )


def _is_found_from(folder: str, output: str) -> bool:
    """Whether a search of the folder, which follows links and passes over what is hidden, would come to `output`."""
    relative_paths = (
        os.path.relpath(resolve(output), resolve(folder)) for resolve in (os.path.abspath, os.path.realpath)
    )
    return any(path == "." or not any(step.startswith(".") for step in path.split(os.sep)) for path in relative_paths)


def _choose_samples(command_input: CommandInput, notes: list[str], *, tolerant: bool) -> _Choice:
    """Return the samples to write. What the user should know is added to `notes`."""
    if command_input.recipe_spec is not None:
        return _Choice(command_input.recipe_spec.mixture, command_input.inventory_of(command_input.recipe_spec.mixture))
    if command_input.inputs:
        guess: GuessedSamples | None
        if known := command_input.guess_for_named_fields():
            inputs, outputs = (_fields(known, names, notes) for names in (command_input.inputs, command_input.outputs))
            mixture, guess = command_input.samples(inputs, outputs, known.layout, tolerant=tolerant), known
        else:
            mixture, guess = command_input.named_samples(tolerant=tolerant)
        if guess is not None:
            notes += report_notes.guessed_layout(guess)
        notes += report_notes.varying_shapes(shape_counts(mixture))
        return _Choice(mixture, command_input.inventory_of(mixture), guess=known)
    inventory = command_input.inventory(thorough=True)
    unreadable = [fault for fault in inventory.faults if fault.dataset is None]
    if unreadable and not tolerant:
        raise error_for(unreadable[0])
    guess = command_input.with_layout_resolved(guess_samples(inventory, command_input.layout), may_guess=False)
    guess, *others = sets_of(inventory, guess, other_groups=command_input.layout == "auto")
    common, rare = fields_of(guess)
    mixture = command_input.samples(_fields(guess, common, notes), [], guess.layout, guess.files, tolerant=tolerant)
    notes += report_notes.guessed_layout(guess)
    for other in others:
        if other.shard_name:
            flags = f"--groups /{shown(other.shard_name[:-1])}"
        else:
            other_fields, _ = fields_of(other)
            flags = f"--inputs {' '.join(other_fields)}"
        notes.append(f"Another set of samples is not copied. To repack it into another folder, pass {flags}")
    notes += [f"{name!r}: {difference}." for name, difference in unequal_rows(guess).items()]
    notes += report_notes.rare_datasets(guess, rare) + report_notes.varying_shapes(shape_counts(mixture))
    return _Choice(mixture, inventory, copies_everything=True, guess=guess)


def _fields(guess: GuessedSamples, names: list[str], notes: list[str]) -> list[str | Field]:
    """Return the fields that copy these datasets with their meaning, and refuse what only the user can match up."""
    summaries = {name: guess.datasets[name] for name in names if name in guess.datasets}
    for difference in differences(summaries):
        summary = summaries[difference.dataset]
        if difference.aspect is Aspect.GENES:
            raise ConfigError(f"{difference.dataset!r}: {difference.with_cure}, in a recipe, and repack that.")
        if not summary.interpretation.is_group and not stored_field(difference.dataset, summary).arguments:
            notes.append(f"{difference.dataset!r} is copied as it is stored, but {difference.with_cure}, in a recipe.")
    notes += [
        f"{name!r} is written as one dataset, without the names of its columns. Any label is among those."
        for name, summary in summaries.items()
        if frames_of(summary) and (summary.usual.shape or ())[1:]
    ]
    if guess.file_format is FileFormat.MATLAB and guess.layout == "rows" and not guess.rows_are_last:
        notes.append("Each of MATLAB's columns is a sample. For its rows, repack a recipe with Field(..., axis=-1).")
    return [guess.along_rows(stored_field(name, guess.datasets.get(name))).as_argument() for name in names]


def _copied_metadata(mixture: Mixture, inventory: Inventory) -> tuple[list[CopiedMetadata], list[str], list[str]]:
    """Return the metadata to copy for each leaf, and two lists of what is not copied.

    The first list has datasets, links and the names of enums, and the second has attributes.
    """
    sample_set = mixture.sample_sets[0]
    paths = dataset_paths(mixture)
    used = set(paths.values())
    copied_attributes = {(path, dataset.key.attribute) for dataset, path in paths.items()}
    metadata = []
    with_copied_enum = set()
    for field in sample_set.fields:
        dataset = _copied_dataset(sample_set, field)
        path = None if dataset is None else paths.get(dataset)
        if path is None or path not in inventory.datasets:
            metadata.append(CopiedMetadata({}, {}))
            continue
        summary = inventory.datasets[path]
        enums = {(variant.dtype, variant.enum) for variant in summary.variants}
        enum = summary.usual.enum if len(enums) == 1 and field.processing.dtype is None else ()
        metadata.append(CopiedMetadata(summary.constants, dict(enum)))
        copied_attributes.update((path, attribute) for attribute in summary.constants)
        if enum:
            with_copied_enum.add(path)
    enums_not_copied = [
        f"the enum names of {shown(name)}"
        for name, summary in inventory.datasets.items()
        if name in used and name not in with_copied_enum and any(variant.enum for variant in summary.variants)
    ]
    attributes = [
        attribute_shown(holder, attribute)
        for holder, attribute in sorted(inventory.attributes - copied_attributes)
        if holder in used or holder not in inventory.datasets  # A dataset that is left takes its own with it.
    ]
    return metadata, report_notes.passed_over(inventory, used) + enums_not_copied, attributes


def _copied_dataset(sample_set: SampleSet, field: BoundField) -> ShardedDataset | None:
    """Return the dataset that a field gives whole and unchanged, if any. Its metadata would not fit other values."""
    processing = field.processing
    datasets = sample_set.datasets_of(field)
    if (
        processing.classes
        or processing.standardize
        or processing.delivers != "values"
        or processing.missing is not None
    ):
        return None
    source = sample_set.source_of(field)
    if len(datasets) != 1 or field.stacked or field.parts[0] or source.conversion is not None or source.input_ids:
        return None
    if field.conversion or field.decoding:
        return None
    _, compound_member = field.source_refs[0]
    if compound_member is not None:
        return None
    (dataset,) = datasets
    is_whole = dataset.key.attribute is None and dataset.key.member is None and not dataset.sample_slice.part
    return dataset if is_whole else None


def _loading_call(options: argparse.Namespace, choice: _Choice, names: list[str], layout: str) -> str:
    """Return code to paste that loads the new shards.

    It has the fields' own structure or, if every dataset was copied, the likeliest input and output.
    """
    pasted, mixture = PastedCall([options.output], options.framework), choice.mixture
    new_layout: Layout = Groups(SAMPLES) if layout == "groups" else "rows"
    datasets = {} if choice.guess is None else choice.guess.datasets
    calls = [
        repacked_field(name, spec.shape, datasets.get(field.name))
        for name, spec, field in zip(names, mixture.specs, mixture.fields, strict=True)
    ]
    if choice.copies_everything:
        assert choice.guess is not None
        by_source = {field.name: call for field, call in zip(mixture.fields, calls, strict=True)}
        values = [pasted.field(call, new_layout) for call in likeliest_repacked_fields(choice.guess, by_source)]
    else:
        values = build(mixture.template, [pasted.field(call, new_layout) for call in calls])
    arguments = dict(zip(("inputs", "outputs", "sample_weight"), values, strict=False))
    if layout == "groups":
        arguments["layout"] = pasted.layout(new_layout)
    return pasted.code(arguments, fields_apart=choice.guess is not None and choice.guess.file_format is not None)


def show(report: dict[str, Any], attributes_not_copied: list[str]) -> None:
    out = Terminal()
    folder = os.path.dirname(report["shards"][0])
    out.heading(
        f"Wrote and verified {counted(report['samples'], 'sample')} in {counted(len(report['shards']), 'shard')}"
    )
    out.say(f"{folder}: {format_size(report['bytes'])}, with compression {report['compression']}")
    if report["mixing"] < WELL_MIXED:
        out.say(
            "Their stored order is only partly shuffled, which a larger --shuffle-buffer would fix. A loader shuffles "
            "them well all the same."
        )
    for title, lines in (
        ("Datasets", [f"{name}: {spec}" for name, spec in report["datasets"].items()]),
        ("Baked into the values", report.get("baked_in", [])),
        ("Not copied", report["not_copied"]),
        ("Attributes not copied", attributes_not_copied),
        ("Left out as faulty", [str(Fault(**fault)).partition("\n")[0] for fault in report["left_out"]]),
        ("Notes", report["notes"]),
    ):
        out.section(title, lines, _MOST_LINES, "--json")
    out.heading("To load them")
    out.code(report["call"])
