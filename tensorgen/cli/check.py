"""`tensorgen check`."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

from tensorgen.cli.command_input import CommandInput, quiet
from tensorgen.cli.recipes import output_set_aside
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.discovery.schema import RAGGED_CURE
from tensorgen.errors import ConfigError, DataError, Fault
from tensorgen.fields.field import Field
from tensorgen.samples.mixture import Mixture
from tensorgen.tools import report_notes
from tensorgen.tools.check import CheckTarget, check
from tensorgen.tools.guess import GuessedSamples, fields_of, guess_samples, sets_of, unequal_rows
from tensorgen.tools.inventory import DANGLING, TOO_FAR, Name, shown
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
        with contextlib.closing(CommandInput(options, options.workers)) as source:
            agenda = _CheckPlan(source)
        timeout = 300 if source.recipe is None else source.recipe.settings.timeout
        report = check(agenda.readings, agenda.faults, source.workers, timeout)
    report |= {"files": len(source.files), "not_checked": agenda.not_checked, "notes": agenda.notes}
    if options.json:
        print_json(report)
    else:
        show(report, everything=options.all)
    return 0 if report["ok"] else 1


class _CheckPlan:
    """What to read: a recipe's fields, the named ones, or every set of samples that the files hold."""

    def __init__(self, source: CommandInput) -> None:
        self.readings: list[CheckTarget] = []
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self.not_checked: list[str] = []
        self._source = source
        self._used: set[Name] = set()
        if source.recipe is None and not source.inputs:
            self._everything()
            return
        if source.recipe is not None:
            blend = source.recipe.samples
        else:
            blend, choice = source.named(tolerant=True, all_labels=True)
            self.notes += report_notes.guess(choice) if choice else []
            blend = self._without_odd_shapes(blend, source.inputs + source.outputs, source.files)
        self.readings.append(CheckTarget(blend))
        self.notes += report_notes.unwritten(source.inventory_of(blend))

    def _everything(self) -> None:
        source = self._source
        inventory = source.inventory(thorough=True)
        first = source.settled(guess_samples(inventory, source.layout), daring=True)
        sets = sets_of(inventory, first, other_groups=source.layout == "auto")
        self.notes += report_notes.guess(first)
        if sets[1:]:
            leads = [shown(each.full_name(each.pair[0])) for each in sets]
            self.notes.append(f"{len(sets):,} sets of samples are read, those of {listed(leads, _MOST_SAMPLES)}.")
        for choice in sets:
            common, rare = fields_of(choice)
            prefix = f"{shown(choice.top)}/" * (choice.top != first.top)
            self._add(choice, common, choice.files, prefix, optional=False)
            alike: dict[tuple[str, ...], list[str]] = {}
            for name in rare[:_MOST_RARE]:
                alike.setdefault(tuple(choice.listings[name].files), []).append(name)
            for files, names in alike.items():
                self._add(choice, names, list(files), prefix, optional=True)
            self.notes += report_notes.rarity(choice, rare)
        # Among rows that are read, a mismatch is a fault, and is listed as one.
        read = self._used if first.layout == "rows" else ()
        self.notes += [f"{n!r}: {how}." for n, how in unequal_rows(first).items() if first.full_name(n) not in read]
        self.notes += report_notes.unwritten(inventory)
        self.faults += [fault for fault in inventory.faults if fault.cause not in (DANGLING, TOO_FAR)]
        self.not_checked = report_notes.passed_over(inventory, self._used)

    def _add(self, choice: GuessedSamples, names: list[str], files: list[str], prefix: str, *, optional: bool) -> None:
        try:
            blend = self._source.samples(names, [], choice.layout, files, tolerant=True, all_labels=True)
            self.readings.append(CheckTarget(self._without_odd_shapes(blend, names, files), prefix, optional))
            self._used.update(map(choice.full_name, names))
        except (ConfigError, DataError) as error:
            if not self.readings:
                raise
            if isinstance(error, DataError):
                path = error.path or files[0]
                self.faults.append(Fault(path, error.dataset, None, str(error).split(f"{path}: ", 1)[-1]))

    def _without_odd_shapes(self, blend: Mixture, names: list[str], files: list[str]) -> Mixture:
        """Shapes that are meant to vary are declared, so that only the others are faults."""
        found = shape_counts(blend)
        odd = mistaken(found)
        self.notes += report_notes.variety({name: each for name, each in found.items() if name not in odd})
        if not odd:
            return blend
        fields = [
            Field(name, shape=form.shape) if name in found and name not in odd else name
            for name, form in zip(names, blend.forms, strict=True)
        ]
        layout = blend.bases[0].frame.numbering.layout
        return self._source.samples(fields, [], layout, files, tolerant=True, ragged=False, all_labels=True)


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
    cause: str = problem["cause"].replace(f". {RAGGED_CURE}", "").partition(". If each file is one sample")[0]
    if not samples:
        return cause
    return f"{cause}, in {counted(count, 'sample')}: {', '.join(samples)}" + ", ..." * (count > len(samples))
