"""`tensorgen check`."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

from tensorgen.cli.recipes import output_set_aside
from tensorgen.cli.source import Source, quiet
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.samples.agreement import RAGGED_CURE
from tensorgen.tools.check import check
from tensorgen.words import counted, listed

_MOST_FIELDS, _MOST_FILES, _MOST_SAMPLES, _MOST_CLASSES = 30, 20, 5, 20
_MOST_LABELS = 10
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
        with contextlib.closing(Source(options, options.workers)) as source:
            blend, choice, _ = source.everything(tolerant=True, all_labels=True)
        report = check(blend, source.workers, 300 if source.recipe is None else source.recipe.settings.timeout)
    report["files"] = len(source.files)
    report["not_checked"] = [name for name in choice.listings if name not in blend.bases[0].names] if choice else []
    if options.json:
        print_json(report)
    else:
        show(report, everything=options.all)
    return 0 if report["ok"] else 1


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
        out.say(f"Not checked, since they have no row for each sample: {names}", style="dim")
    # A constant is no label, and nor is a number that differs in every sample.
    labelled = [each for each in fields if len(each["classes"] or ()) > 1]
    labelled = [f for f in labelled if len(f["classes"]) <= _MOST_CLASSES or max(f["classes"].values()) > 1]
    if labelled:
        out.heading("Classes")
        for each in some(labelled, _MOST_LABELS):
            counts = [f"{name}: {count:,}" for name, count in each["classes"].items()]
            out.say(f"{each['name']}  {listed(counts, None if everything else _MOST_CLASSES)}")
        rest(labelled, _MOST_LABELS)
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
