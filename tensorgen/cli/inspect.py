"""`tensorgen inspect`."""

from __future__ import annotations

import argparse
import contextlib
import posixpath
from typing import Any

from tensorgen.cli.command_input import CommandInput, quiet
from tensorgen.cli.recipes import output_set_aside
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import (
    Fault,
    error_for,
    fault_to_json,
)
from tensorgen.plan.plan import make_plan
from tensorgen.settings import Settings
from tensorgen.tools import report_notes
from tensorgen.tools.guess import GuessedSamples, guess_samples, unequal_rows
from tensorgen.tools.inspection import describe_files, describe_plan, loading_call
from tensorgen.tools.inventory import Inventory
from tensorgen.tools.read_costs import shuffle_in_words
from tensorgen.util.sizes import GiB, format_size
from tensorgen.util.text import counted, listed

_MOST_ROWS, _MOST_LINES, _NAMED_OF_A_KIND = 30, 10, 2


def run(options: argparse.Namespace) -> int:
    with output_set_aside(), contextlib.closing(CommandInput(options)) as command_input:
        inventory = command_input.inventory()
        if not inventory.files:
            raise error_for(inventory.faults[0])
        guess, loading = _loading(command_input, inventory, options.paths)
    by_row = str(loading.get("layout", "rows")).startswith(("rows", "Windows"))
    report = describe_files(inventory, unequal_rows(guess) if guess else {}, by_row=by_row) | loading
    report["notes"] = (report_notes.guess(guess) if guess else []) + report_notes.unwritten(inventory)
    if options.json:
        print_json(report)
    else:
        show(report, everything=options.all)
    return int(any(fault.dataset is None for fault in inventory.faults))


def _loading(
    command_input: CommandInput, inventory: Inventory, paths: list[str]
) -> tuple[GuessedSamples | None, dict[str, Any]]:
    if command_input.recipe_spec is not None:
        return None, describe_plan(make_plan(command_input.recipe_spec.mixture, command_input.recipe_spec.settings))
    guess = None
    try:
        guess = guess_samples(inventory, command_input.layout, command_input.inputs + command_input.outputs)
        inputs, outputs = command_input.likeliest(guess)
        guess = command_input.settled(guess, daring=True)
        with quiet():
            mixture = command_input.samples(inputs, outputs, guess.layout, tolerant=True)
        plan = make_plan(mixture, Settings(32, shuffle=True, shuffle_buffer=GiB))
    except (ConfigError, DataError) as error:
        if command_input.inputs:
            raise
        return guess, {"refusal": str(error)}
    return guess, describe_plan(plan) | {
        "guessed": guess.guessed or not (command_input.inputs or guess.inferred),
        "left_out": [fault_to_json(fault) for fault in mixture.faults],
        "call": loading_call(paths, inputs, outputs, mixture),
    }


def show(report: dict[str, Any], *, everything: bool) -> None:
    out, datasets = Terminal(), report["datasets"]
    sizes = [format_size(sum(each[key] for each in datasets)) for key in ("bytes", "stored_bytes")]
    out.heading(
        f"{counted(report['files'], 'file')}, {counted(len(datasets), 'dataset')}: {sizes[0]}, stored in {sizes[1]}"
    )
    rows, hidden = _rows(datasets, everything)
    if rows:
        out.table(["dataset", "shape", "type", "chunks", "filters", "size"], rows, left=5)
    out.say(*[f"--all lists the {hidden:,} that are not named here."] * bool(hidden), style="dim")
    for each in report["groups"]:
        seen = f", of which {each['looked_at']:,} were looked at" * (each["looked_at"] < each["children"])
        out.say(f"{each['name']} stands for {each['children']:,} children{seen}.", style="dim")
    if report["attributes"]:
        out.say(f"Attributes: {listed(report['attributes'], None if everything else _MOST_LINES)}", style="dim")

    def section(title: str, lines: list[str]) -> None:
        out.section(title, lines, None if everything else _MOST_LINES, "--all")

    alike: dict[str, list[str]] = {}
    for each in report["disagreements"]:
        alike.setdefault(each["detail"], []).append(each["dataset"])
    section(
        "Where shards or datasets disagree",
        [f"{listed(names, None if everything else 3)}: {detail}" for detail, names in alike.items()],
    )
    section("What cannot be read", [str(Fault(**fault)) for fault in report["unreadable"]])
    section("Notes", report["notes"])
    if "refusal" in report:
        out.heading("No loader can be suggested")
        out.say(*report["refusal"].splitlines())
        return
    section(
        f"{counted(report['samples'], 'sample')}, in the layout {report['layout']}",
        [f"{n}: {spec}" for n, spec in report["sample"].items()],
    )
    if report.get("left_out"):
        out.say(f"{len(report['left_out']):,} faulty files or groups are left out. `tensorgen check` lists them.")
    costs = [
        f"{f['name']}: {f['cost']}" + f" It is not read directly: {f['why_not']}." * (not f["direct"])
        for f in report["fields"]
    ]
    section("What the chunking costs", costs)
    out.say(shuffle_in_words(report["shuffle"]))
    if "call" in report:
        out.heading("To load it (a guess)" if report["guessed"] else "To load it")
        out.code(report["call"])


def _rows(datasets: list[dict[str, Any]], everything: bool) -> tuple[list[list[str]], int]:
    """Where there are many, datasets that are alike and in one group share a row, and the largest rows are kept."""
    keys = ("shape", "dtype", "chunks", "filters")
    folded = len(datasets) > _MOST_ROWS and not everything
    kinds: dict[Any, list[dict[str, Any]]] = {}
    for each in datasets:
        kind = (posixpath.dirname(each["name"]), *(each[key] for key in keys)) if folded else each["name"]
        kinds.setdefault(kind, []).append(each)
    largest = sorted(kinds, key=lambda kind: -sum(each["bytes"] for each in kinds[kind]))
    kept, rows, named = set(largest[: _MOST_ROWS // 2] if folded else largest), [], 0
    for alike in (alike for kind, alike in kinds.items() if kind in kept):
        count = len(alike) if len(alike) <= _NAMED_OF_A_KIND + 1 else _NAMED_OF_A_KIND
        rows += [[each["name"], *(each[key] for key in keys), format_size(each["bytes"])] for each in alike[:count]]
        if rest := alike[count:]:
            rows.append([f"  and {len(rest):,} alike", *[""] * len(keys), format_size(sum(e["bytes"] for e in rest))])
        named += count
    return rows, len(datasets) - named
