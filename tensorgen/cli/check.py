"""`tensorgen check`."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

from tensorgen.cli.command_input import CommandInput, quiet
from tensorgen.cli.recipes import output_set_aside
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import (
    Fault,
    FaultKind,
    cause_of,
)
from tensorgen.fields.field import Field
from tensorgen.samples.mixture import Mixture
from tensorgen.tools import report_notes
from tensorgen.tools.check import CheckTarget, check
from tensorgen.tools.guess import GuessedSamples, fields_of, guess_samples, sets_of, unequal_rows
from tensorgen.tools.inventory import Name, shown
from tensorgen.tools.ragged import mistaken, shape_counts
from tensorgen.util.text import counted, listed

_MOST_FIELDS, _MOST_FILES, _MOST_SAMPLES, _MOST_CLASSES = 30, 20, 5, 20
_MOST_LABELS = 10
# Each rare dataset may take a scan of its own, and some files name theirs after each sample.
_MOST_RARE = 100
_TITLES = {
    "unreadable": "Unreadable",
    "damaged": "Damaged",
    "missing": "Missing fields",
    "shape": "Odd shapes",
    "type": "Odd types",
    "value": "Refused values",
    "nan": "NaNs",
    "infinity": "Infinities",
}


def run(options: argparse.Namespace) -> int:
    with output_set_aside(), quiet():
        with contextlib.closing(CommandInput(options, options.workers)) as command_input:
            check_plan = _CheckPlan(command_input)
        timeout = 300 if command_input.recipe_spec is None else command_input.recipe_spec.settings.timeout
        report = check(check_plan.readings, check_plan.faults, command_input.workers, timeout)
    report |= {"files": len(command_input.files), "not_checked": check_plan.not_checked, "notes": check_plan.notes}
    if options.json:
        print_json(report)
    else:
        show(report, everything=options.all)
    return 0 if report["ok"] else 1


class _CheckPlan:
    """What to read: a recipe's fields, the named ones, or every set of samples that the files hold."""

    def __init__(self, command_input: CommandInput) -> None:
        self.readings: list[CheckTarget] = []
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.not_checked: list[str] = []
        self._command_input = command_input
        self._used: set[Name] = set()
        if command_input.recipe_spec is None and not command_input.inputs:
            self._everything()
            return
        if command_input.recipe_spec is not None:
            mixture = command_input.recipe_spec.mixture
        else:
            mixture, guess = command_input.named(tolerant=True, all_labels=True)
            self.notes += report_notes.guess(guess) if guess else []
            mixture = self._without_odd_shapes(
                mixture, command_input.inputs + command_input.outputs, command_input.files
            )
        self.readings.append(CheckTarget(mixture))
        self.notes += report_notes.unwritten(command_input.inventory_of(mixture))

    def _everything(self) -> None:
        command_input = self._command_input
        inventory = command_input.inventory(thorough=True)
        first = command_input.settled(guess_samples(inventory, command_input.layout), daring=True)
        sets = sets_of(inventory, first, other_groups=command_input.layout == "auto")
        self.notes += report_notes.guess(first)
        if sets[1:]:
            leads = [shown(each.full_name(each.pair[0])) for each in sets]
            self.notes.append(f"{len(sets):,} sets of samples are read, those of {listed(leads, _MOST_SAMPLES)}.")
        for guess in sets:
            common, rare = fields_of(guess)
            prefix = f"{shown(guess.top)}/" * (guess.top != first.top)
            self._add(guess, common, guess.files, prefix, optional=False)
            alike: dict[tuple[str, ...], list[str]] = {}
            for name in rare[:_MOST_RARE]:
                alike.setdefault(tuple(guess.datasets[name].files), []).append(name)
            for files, names in alike.items():
                self._add(guess, names, list(files), prefix, optional=True)
            self.notes += report_notes.rarity(guess, rare)
        # Among rows that are read, a mismatch is a fault, and is listed as one.
        read = self._used if first.layout == "rows" else ()
        self.notes += [f"{n!r}: {how}." for n, how in unequal_rows(first).items() if first.full_name(n) not in read]
        self.notes += report_notes.unwritten(inventory)
        self.faults += [fault for fault in inventory.faults if fault.cause.kind is not FaultKind.NOT_FOLLOWED]
        self.not_checked = report_notes.passed_over(inventory, self._used)

    def _add(self, guess: GuessedSamples, names: list[str], files: list[str], prefix: str, *, optional: bool) -> None:
        try:
            mixture = self._command_input.samples(names, [], guess.layout, files, tolerant=True, all_labels=True)
            self.readings.append(CheckTarget(self._without_odd_shapes(mixture, names, files), prefix, optional))
            self._used.update(map(guess.full_name, names))
        except (ConfigError, DataError) as error:
            if not self.readings:
                raise
            if isinstance(error, DataError):
                self.faults.append(Fault(error.path or files[0], error.dataset, None, cause_of(error)))

    def _without_odd_shapes(self, mixture: Mixture, names: list[str], files: list[str]) -> Mixture:
        """Shapes that are meant to vary are declared, so that only the others are faults."""
        found = shape_counts(mixture)
        odd = mistaken(found)
        self.notes += report_notes.variety({name: each for name, each in found.items() if name not in odd})
        if not odd:
            return mixture
        fields = [
            Field(name, shape=spec.shape) if name in found and name not in odd else name
            for name, spec in zip(names, mixture.specs, strict=True)
        ]
        layout = mixture.sample_sets[0].sample_index.locator.layout
        return self._command_input.samples(fields, [], layout, files, tolerant=True, ragged=False, all_labels=True)


def show(report: dict[str, Any], *, everything: bool) -> None:
    out = Terminal()

    def some(items: list[Any], most: int) -> list[Any]:
        return items if everything else items[:most]

    def rest(items: list[Any], most: int) -> None:
        if len(items) > most and not everything:
            out.say(f"And {len(items) - most:,} more. --all lists every one.", style="dim")

    out.heading(f"Read {counted(report['samples'], 'sample')} in {counted(report['files'], 'file')}")
    fields = report["fields"]
    out.table(
        ["field", "sample", "min", "max", "NaN", "inf"],
        [
            [
                f["name"],
                f["form"],
                *("" if f[k] is None else f"{f[k]:.6g}" for k in ("min", "max")),
                f"{f['nans']:,}",
                f"{f['infinities']:,}",
            ]
            for f in some(fields, _MOST_FIELDS)
        ],
        left=2,
    )
    rest(fields, _MOST_FIELDS)
    if skipped := report["not_checked"]:
        names = listed(skipped, None if everything else _MOST_SAMPLES)
        out.say(f"Not checked, since they are no fields of these samples: {names}", style="dim")
    labelled = [each for each in fields if len(each["classes"] or ()) > 1]  # A constant is no label.
    if labelled:
        out.heading("Classes")
        for each in some(labelled, _MOST_LABELS):
            counts = [f"{name}: {count:,}" for name, count in each["classes"].items()]
            out.say(f"{each['name']}  {listed(counts, None if everything else _MOST_CLASSES)}")
        rest(labelled, _MOST_LABELS)
    out.section("Notes", report["notes"], None if everything else _MOST_LABELS, "--all")
    for kind, title in _TITLES.items():
        if problems := [problem for problem in report["problems"] if problem["kind"] == kind]:
            out.heading(f"{title} ({len(problems):,})")
            for problem in some(problems, _MOST_FILES):
                out.say(problem["file"] + (f", dataset {problem['dataset']!r}" if problem["dataset"] else ""))
                out.say(_what(problem, some(problem["samples"], _MOST_SAMPLES)), indent=4)
            rest(problems, _MOST_FILES)
    out.heading("Nothing is wrong." if report["ok"] else f"{counted(len(report['problems']), 'problem')} found.")


def _what(problem: dict[str, Any], samples: list[str]) -> str:
    count = int(problem["count"])
    cause: str = problem["cause"].problem  # Advice for a loader is of no use here.
    if not samples:
        return cause
    return f"{cause}, in {counted(count, 'sample')}: {', '.join(samples)}" + ", ..." * (count > len(samples))
