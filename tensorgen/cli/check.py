"""`tensorgen check`: choosing what to read, and printing the report that `tools.check` makes."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

from tensorgen.cli.command_input import CommandInput, dataset_paths, quiet
from tensorgen.cli.recipes import stdout_to_stderr
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import Cause, Fault, FaultKind, cause_of
from tensorgen.samples.mixture import Mixture
from tensorgen.tools import report_notes
from tensorgen.tools.check import CheckTarget, check
from tensorgen.tools.differences import Aspect, Difference, differences
from tensorgen.tools.field_calls import FieldCall, stored_field
from tensorgen.tools.field_view import gene_disagreement, holds_images
from tensorgen.tools.guess import GuessedSamples, fields_of, guess_samples, sets_of, unequal_rows
from tensorgen.tools.inventory import Inventory, Name, shown
from tensorgen.tools.ragged import mistaken_datasets, shape_counts
from tensorgen.util.text import counted, listed

# How much of each list is printed without --all.
_MOST_FIELDS = 30
_MOST_FILES = 20
_MOST_SAMPLES = 5
_MOST_CLASSES = 20
_MOST_LABELS = 10
_MOST_NOTES = 10
# For a task of a worker, unless a recipe sets its own.
_TIMEOUT_SECONDS = 300
# Each rare dataset may take a scan of its own, and some files name theirs after each sample.
_MOST_RARE = 100
#: The heading of each kind of problem, in the order in which they are printed.
_TITLES = {
    "unreadable": "Unreadable",
    "damaged": "Damaged",
    "missing": "Missing fields",
    "shape": "Odd shapes",
    "type": "Odd types",
    "value": "Refused values",
    "meaning": "Stored values whose meaning differs among the files",
    "nan": "NaNs",
    "infinity": "Infinities",
}


def run(options: argparse.Namespace) -> int:
    with stdout_to_stderr(), quiet():
        with contextlib.closing(CommandInput(options, options.workers)) as command_input:
            check_plan = _CheckPlan(command_input)
        recipe_spec = command_input.recipe_spec
        timeout = _TIMEOUT_SECONDS if recipe_spec is None else recipe_spec.settings.timeout
        report = check(check_plan.targets, check_plan.faults, command_input.workers, timeout)
    report["problems"] += map(_as_problem, check_plan.differences)
    report["ok"] = not report["problems"]
    report |= {"files": len(command_input.files), "not_checked": check_plan.not_checked, "notes": check_plan.notes}
    if options.json:
        print_json(report)
    else:
        show(report, everything=options.all)
    return 0 if report["ok"] else 1


def _as_problem(difference: Difference) -> dict[str, Any]:
    cause = Cause(FaultKind.VALUE, difference.with_cure)
    entry = {"kind": "meaning", "file": difference.file, "dataset": difference.dataset, "cause": cause}
    return entry | {"count": 0, "samples": []}


def _checked_field(name: str, guess: GuessedSamples) -> FieldCall:
    """Return the field by which a dataset is checked. It decodes images, and takes all genes that any file has."""
    summary = guess.datasets.get(name)
    call = guess.along_rows(stored_field(name, summary))
    if summary is not None and holds_images(summary):
        return call.with_arguments(decode="image")
    if summary is not None and summary.interpretation.is_group and gene_disagreement(name, summary):
        return call.with_arguments(features="union")
    return call


class _CheckPlan:
    """The list of what `check` is to read: a recipe's fields, the named ones, or every set of samples in the files.

    Making it scans the files, so it also has the faults and the notes that the scan gives.
    """

    def __init__(self, command_input: CommandInput) -> None:
        self.targets: list[CheckTarget] = []
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        #: Where files disagree on what stored values mean, so that a plain path would give wrong data.
        self.differences: list[Difference] = []
        #: The datasets and the links that no target reads.
        self.not_checked: list[str] = []
        self._command_input = command_input
        self._checked_datasets: set[Name] = set()
        if command_input.recipe_spec is not None:
            self._add_as_declared(command_input.recipe_spec.mixture)
        elif command_input.inputs:
            self._add_named_fields()
        else:
            self._add_everything()

    def _add_only(self, mixture: Mixture) -> Inventory:
        """Make these samples the one target, take notes on their datasets alone, and return the inventory of those."""
        self.targets.append(CheckTarget(mixture))
        inventory = self._command_input.inventory_of(mixture)
        self.notes += report_notes.unwritten_data(inventory)
        return inventory

    def _add_as_declared(self, mixture: Mixture) -> None:
        """Make these samples the one target. Files may differ in what its fields read by meaning, or have confirmed."""
        inventory = self._add_only(mixture)
        sample_set = mixture.sample_sets[0]
        if not sample_set.sample_index.warnings_given:
            return
        paths = dataset_paths(mixture)
        as_stored = [each for source in sample_set.sources if source.conversion is None for each in source.datasets]
        names = [paths[dataset] for dataset in as_stored if paths.get(dataset) in inventory.datasets]
        self.differences += differences({shown(name): inventory.datasets[name] for name in names})

    def _add_differences(self, guess: GuessedSamples, names: list[str]) -> None:
        """Add where the files disagree on these datasets. That each file is packed for itself is netCDF's way."""
        for each in differences({name: guess.datasets[name] for name in names if name in guess.datasets}):
            if each.aspect is Aspect.PACKING:
                self.notes.append(f"{each.dataset!r}: {each.with_cure}, as this check did.")
            else:
                self.differences.append(each)

    def _add_named_fields(self) -> None:
        command_input = self._command_input
        names = command_input.inputs + command_input.outputs
        if guess := command_input.guess_for_named_fields():
            self._add_only(self._samples(guess, names, command_input.files))
            self._add_differences(guess, names)
        else:
            mixture, guess = command_input.named_samples(tolerant=True, all_outputs=True)
            self._add_as_declared(self._without_odd_shapes(mixture, list(map(FieldCall, names)), command_input.files))
        if guess is not None:
            self.notes[:0] = report_notes.guessed_layout(guess)

    def _add_everything(self) -> None:
        """Add a target for each set of samples that the files seem to hold, and further ones for its rare fields."""
        command_input = self._command_input
        inventory = command_input.inventory(thorough=True)
        first = command_input.with_layout_resolved(guess_samples(inventory, command_input.layout), may_guess=True)
        sets = sets_of(inventory, first, other_groups=command_input.layout == "auto")
        self.notes += report_notes.guessed_layout(first)
        if len(sets) > 1:
            inputs = [shown(guess.full_name(guess.pair[0])) for guess in sets]
            self.notes.append(f"{len(sets):,} sets of samples are read, those of {listed(inputs, _MOST_SAMPLES)}.")
        for guess in sets:
            common, rare = fields_of(guess)
            prefix = "" if guess.shard_name == first.shard_name else f"{shown(guess.shard_name)}/"
            self._add_target(guess, common, guess.files, prefix, optional=False)
            self._add_differences(guess, list(dict.fromkeys([*guess.pair, *common])))
            rare_by_files: dict[tuple[str, ...], list[str]] = {}
            for name in rare[:_MOST_RARE]:
                rare_by_files.setdefault(tuple(guess.datasets[name].files), []).append(name)
            for files, names in rare_by_files.items():
                self._add_target(guess, names, list(files), prefix, optional=True)
            self.notes += report_notes.rare_datasets(guess, rare)
        for name, difference in unequal_rows(first).items():
            # Among rows that are read, a mismatch is a fault, and is listed as one.
            is_fault = first.layout == "rows" and first.full_name(name) in self._checked_datasets
            if not is_fault:
                self.notes.append(f"{name!r}: {difference}.")
        self.notes += report_notes.unwritten_data(inventory)
        self.faults += [fault for fault in inventory.faults if fault.cause.kind is not FaultKind.NOT_FOLLOWED]
        self.not_checked = report_notes.passed_over(inventory, self._checked_datasets)

    def _add_target(
        self, guess: GuessedSamples, names: list[str], files: list[str], prefix: str, *, optional: bool
    ) -> None:
        """Add a target for the named datasets. Only the first target's failure to be built ends the command."""
        try:
            self.targets.append(CheckTarget(self._samples(guess, names, files), prefix, optional))
            self._checked_datasets.update(map(guess.full_name, names))
        except (ConfigError, DataError) as error:
            if not self.targets:
                raise
            if isinstance(error, DataError):
                self.faults.append(Fault(error.path or files[0], error.dataset, None, cause_of(error)))

    def _samples(self, guess: GuessedSamples, names: list[str], files: list[str]) -> Mixture:
        calls = [_checked_field(name, guess) for name in names]
        fields = [call.as_argument() for call in calls]
        mixture = self._command_input.samples(fields, [], guess.layout, files, tolerant=True, all_outputs=True)
        return self._without_odd_shapes(mixture, calls, files)

    def _without_odd_shapes(self, mixture: Mixture, calls: list[FieldCall], files: list[str]) -> Mixture:
        """Return the samples such that a shape which seems a mistake is a fault, while those meant to vary may."""
        # The size of encoded values says nothing of their samples, and genes that differ are matched by name.
        exempt = [call.path for call in calls if call.is_decoded or "features" in call.arguments]
        varying = {name: counts for name, counts in shape_counts(mixture).items() if name not in exempt}
        mistaken = mistaken_datasets(varying)
        self.notes += report_notes.varying_shapes(
            {name: counts for name, counts in varying.items() if name not in mistaken}
        )
        if not mistaken:
            return mixture
        fields = [
            (call.with_arguments(shape=spec.shape) if call.path in varying.keys() - mistaken else call).as_argument()
            for call, spec in zip(calls, mixture.specs, strict=True)
        ]
        layout = mixture.sample_sets[0].sample_index.locator.layout
        return self._command_input.samples(fields, [], layout, files, tolerant=True, ragged=False, all_outputs=True)


def show(report: dict[str, Any], *, everything: bool) -> None:
    """Print the report. Long lists are cut short, unless `everything` is set."""
    out = Terminal()

    def limit(most: int) -> int | None:
        return None if everything else most

    def say_how_many_more(items: list[Any], most: int) -> None:
        if len(items) > most and not everything:
            out.say(f"And {len(items) - most:,} more. --all lists every one.", style="dim")

    out.heading(f"Read {counted(report['samples'], 'sample')} in {counted(report['files'], 'file')}")
    fields = report["fields"]
    rows = [_field_row(field) for field in fields[: limit(_MOST_FIELDS)]]
    out.table(["field", "sample", "min", "max", "NaN", "inf"], rows, left=2)
    say_how_many_more(fields, _MOST_FIELDS)
    if report["not_checked"]:
        names = listed(report["not_checked"], limit(_MOST_SAMPLES))
        out.say(f"Not checked, since they are not fields of these samples: {names}", style="dim")
    label_fields = [field for field in fields if len(field["classes"] or ()) > 1]  # A constant is no label.
    if label_fields:
        out.heading("Classes")
        for field in label_fields[: limit(_MOST_LABELS)]:
            counts = [f"{name}: {count:,}" for name, count in field["classes"].items()]
            out.say(f"{field['name']}  {listed(counts, limit(_MOST_CLASSES))}")
        say_how_many_more(label_fields, _MOST_LABELS)
    out.section("Notes", report["notes"], limit(_MOST_NOTES), "--all")
    for kind, title in _TITLES.items():
        if problems := [problem for problem in report["problems"] if problem["kind"] == kind]:
            out.heading(f"{title} ({len(problems):,})")
            for problem in problems[: limit(_MOST_FILES)]:
                out.say(problem["file"] + (f", dataset {problem['dataset']!r}" if problem["dataset"] else ""))
                out.say(_problem_text(problem, problem["samples"][: limit(_MOST_SAMPLES)]), indent=4)
            say_how_many_more(problems, _MOST_FILES)
    out.heading("Nothing is wrong." if report["ok"] else f"{counted(len(report['problems']), 'problem')} found.")


def _field_row(field: dict[str, Any]) -> list[str]:
    low, high = ("" if field[key] is None else f"{field[key]:.6g}" for key in ("min", "max"))
    return [field["name"], field["form"], low, high, f"{field['nans']:,}", f"{field['infinities']:,}"]


def _problem_text(problem: dict[str, Any], samples: list[str]) -> str:
    """Say what is wrong and in how many samples, naming those of `samples`."""
    count = int(problem["count"])
    cause: str = problem["cause"].problem  # Advice for a loader is of no use here.
    if not samples:
        return cause
    ellipsis = ", ..." if count > len(samples) else ""
    return f"{cause}, in {counted(count, 'sample')}: {', '.join(samples)}{ellipsis}"
