"""`tensorgen inspect`: printing what the files hold, and a call that loads them."""

from __future__ import annotations

import argparse
import contextlib
import posixpath
from typing import Any

from tensorgen.cli.command_input import CommandInput, quiet
from tensorgen.cli.recipes import stdout_to_stderr
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import ConfigError, DataError
from tensorgen.faults import Fault, error_for, fault_to_json
from tensorgen.plan.plan import make_plan
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.tools import report_notes
from tensorgen.tools.guess import GuessedSamples, guess_samples, unequal_rows
from tensorgen.tools.inspection import call_arguments, describe_conventions, describe_files, describe_plan
from tensorgen.tools.inventory import Inventory
from tensorgen.tools.pasted_code import PastedCall, as_keywords
from tensorgen.tools.proposals import Proposal, proposals
from tensorgen.tools.read_costs import shuffle_in_words
from tensorgen.util.sizes import GiB, format_size
from tensorgen.util.text import counted, listed

# How much is printed without --all: rows of the table, lines of a section, and names of datasets that are alike.
_MOST_ROWS = 30
_MOST_LINES = 10
_NAMED_OF_A_KIND = 2


def run(options: argparse.Namespace) -> int:
    with stdout_to_stderr(), contextlib.closing(CommandInput(options)) as command_input:
        inventory = command_input.inventory()
        if not inventory.files:
            raise error_for(inventory.faults[0])
        guess, loading = _describe_loading(command_input, inventory, options)
    by_row = str(loading.get("layout", "rows")).startswith(("rows", "Windows"))
    report = describe_files(inventory, unequal_rows(guess) if guess else {}, by_row=by_row)
    report |= describe_conventions(inventory) | loading
    report["notes"] = report_notes.guessed_layout(guess) if guess else []
    report["notes"] += report_notes.unwritten_data(inventory)
    if options.json:
        print_json(report)
    else:
        show(report, everything=options.all)
    has_unreadable_file = any(fault.dataset is None for fault in inventory.faults)
    return 1 if has_unreadable_file else 0


def _describe_loading(
    command_input: CommandInput, inventory: Inventory, options: argparse.Namespace
) -> tuple[GuessedSamples | None, dict[str, Any]]:
    """Return the guessed samples, if any, and the report's entries on how they would be loaded.

    If no loader can be made and the user has named no inputs, the one entry is "refusal", which says why.
    """
    if command_input.recipe_spec is not None:
        return None, describe_plan(make_plan(command_input.recipe_spec.mixture, command_input.recipe_spec.settings))
    guess = None
    try:
        guess = guess_samples(inventory, command_input.layout, command_input.inputs + command_input.outputs)
        guess = command_input.with_layout_resolved(guess, may_guess=True)
        likeliest, *others = proposals(guess, command_input.inputs, command_input.outputs)
        with quiet():
            mixture = command_input.proposed_samples(likeliest, tolerant=True)
        plan = make_plan(mixture, Settings(32, shuffle=True, shuffle_buffer=GiB))
    except (ConfigError, DataError) as error:
        if command_input.inputs:
            raise
        return guess, {"refusal": str(error)}

    def printed(proposal: Proposal, its_mixture: Mixture) -> dict[str, str]:
        pasted = PastedCall(options.paths, options.framework, dict(options.storage_options or ()))
        arguments = call_arguments(pasted, proposal, its_mixture)
        fields_apart = bool(inventory.formats) or any(call.arguments for call in (*proposal.inputs, *proposal.outputs))
        code = pasted.code(arguments, fields_apart=fields_apart)
        return {"when": proposal.when, "arguments": ", ".join(as_keywords(arguments)), "call": code}

    choices = []
    for proposal in others:
        with quiet(), contextlib.suppress(ConfigError, DataError):
            choices.append(printed(proposal, command_input.proposed_samples(proposal, tolerant=True)))
    are_fields_known = command_input.inputs or (guess.pair_is_inferred and len(likeliest.outputs) < len(guess.pair))
    loading = describe_plan(plan) | {
        "guessed": guess.layout_is_guessed or not are_fields_known or _has_rival_layout(likeliest, others),
        "left_out": [fault_to_json(fault) for fault in mixture.faults],
        "call": printed(likeliest, mixture)["call"],
    }
    return guess, loading | ({"choices": choices} if choices else {})


def _has_rival_layout(likeliest: Proposal, others: list[Proposal]) -> bool:
    """Whether a file is taken for a sample, though its rows may well be samples."""
    return likeliest.layout == "files" and any(other.layout == "rows" for other in others)


def show(report: dict[str, Any], *, everything: bool) -> None:
    """Print the report. Long lists are cut short, unless `everything` is set."""
    out = Terminal()
    most_lines = None if everything else _MOST_LINES
    _show_contents(out, report, everything)
    title = f"Convention: {report['convention']}" if "convention" in report else "What the values stand for"
    meanings = [f"{name}: {words}." for name, words in report.get("meanings", {}).items()]
    if "convention" in report and not meanings:
        out.heading(title)
    out.section(title, meanings, most_lines, "--all")
    names_by_detail: dict[str, list[str]] = {}
    for disagreement in report["disagreements"]:
        names_by_detail.setdefault(disagreement["detail"], []).append(disagreement["dataset"])
    disagreements = [
        f"{listed(names, None if everything else 3)}: {detail}" for detail, names in names_by_detail.items()
    ]
    out.section("Where shards or datasets disagree", disagreements, most_lines, "--all")
    out.section("What cannot be read", [str(Fault(**fault)) for fault in report["unreadable"]], most_lines, "--all")
    out.section("Notes", report["notes"], most_lines, "--all")
    if "refusal" in report:
        out.heading("No loader can be suggested")
        out.say(*report["refusal"].splitlines())
    else:
        _show_loading(out, report, most_lines)


def _show_contents(out: Terminal, report: dict[str, Any], everything: bool) -> None:
    """Print the datasets, the folded groups and the attributes."""
    datasets = report["datasets"]
    size = format_size(_total_bytes(datasets))
    stored_size = format_size(sum(dataset["stored_bytes"] for dataset in datasets))
    out.heading(
        f"{counted(report['files'], 'file')}, {counted(len(datasets), 'dataset')}: {size}, stored in {stored_size}"
    )
    rows, unnamed_count = _dataset_rows(datasets, everything)
    if rows:
        out.table(["dataset", "shape", "type", "chunks", "filters", "size"], rows, left=5)
    if unnamed_count:
        out.say(f"--all lists the {unnamed_count:,} that are not named here.", style="dim")
    for group in report["groups"]:
        line = f"{group['name']} stands for {group['children']:,} children"
        if group["looked_at"] < group["children"]:
            line += f", of which {group['looked_at']:,} were looked at"
        out.say(f"{line}.", style="dim")
    if report["attributes"]:
        out.say(f"Attributes: {listed(report['attributes'], None if everything else _MOST_LINES)}", style="dim")


def _show_loading(out: Terminal, report: dict[str, Any], most_lines: int | None) -> None:
    """Print what a sample is, what reading it costs, and the call that loads it."""
    title = f"{counted(report['samples'], 'sample')}, in the layout {report['layout']}"
    out.section(title, [f"{name}: {spec}" for name, spec in report["sample"].items()], most_lines, "--all")
    if report.get("left_out"):
        out.say(f"{len(report['left_out']):,} faulty files or groups are left out. `tensorgen check` lists them.")
    costs = []
    for field in report["fields"]:
        why_not_direct = "" if field["direct"] else f" It is not read directly: {field['why_not']}."
        costs.append(f"{field['name']}: {field['cost']}{why_not_direct}")
    out.section("What the chunking costs", costs, most_lines, "--all")
    out.say(shuffle_in_words(report["shuffle"]))
    if "choices" in report:
        out.heading("Other ways to load it")
        for choice in report["choices"]:
            out.say(f"{choice['when']}:")
            out.say(choice["arguments"], indent=4)
    if "call" in report:
        out.heading("To load it (a guess)" if report["guessed"] else "To load it")
        out.code(report["call"])


def _dataset_rows(datasets: list[dict[str, Any]], everything: bool) -> tuple[list[list[str]], int]:
    """Return the rows of the table of datasets, and how many datasets they do not name.

    Where there are many, those that are alike and in one group are of one kind. Only the largest kinds are kept, and
    all but the first few datasets of a kind share a row.
    """
    columns = ("shape", "dtype", "chunks", "filters")
    is_shortened = len(datasets) > _MOST_ROWS and not everything
    by_kind: dict[Any, list[dict[str, Any]]] = {}
    for dataset in datasets:
        kind = dataset["name"]
        if is_shortened:
            kind = (posixpath.dirname(dataset["name"]), *(dataset[column] for column in columns))
        by_kind.setdefault(kind, []).append(dataset)
    largest_first = sorted(by_kind, key=lambda kind: -_total_bytes(by_kind[kind]))
    kept_kinds = set(largest_first[: _MOST_ROWS // 2] if is_shortened else largest_first)
    rows = []
    named_count = 0
    for kind, alike in by_kind.items():
        if kind not in kept_kinds:
            continue
        count = len(alike) if len(alike) <= _NAMED_OF_A_KIND + 1 else _NAMED_OF_A_KIND
        for dataset in alike[:count]:
            rows.append([dataset["name"], *(dataset[column] for column in columns), format_size(dataset["bytes"])])
        if rest := alike[count:]:
            rows.append([f"  and {len(rest):,} alike", *[""] * len(columns), format_size(_total_bytes(rest))])
        named_count += count
    return rows, len(datasets) - named_count


def _total_bytes(datasets: list[dict[str, Any]]) -> int:
    return sum(dataset["bytes"] for dataset in datasets)
