"""`tensorgen profile`."""

from __future__ import annotations

import argparse
import contextlib
import os
import time
from dataclasses import replace
from typing import Any

import h5py

from tensorgen.cli.command_input import CommandInput
from tensorgen.cli.recipes import output_set_aside
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import ConfigError
from tensorgen.plan.plan import make_plan
from tensorgen.plan.requirements import require_fit
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.tools import report_notes
from tensorgen.tools.profile import wording
from tensorgen.tools.profile.compare import compare, load_profile
from tensorgen.tools.profile.html import page
from tensorgen.tools.profile.sweep import ProfileOptions, profile
from tensorgen.tools.profile.verdict import workers_in_words
from tensorgen.util.sizes import GiB, format_size
from tensorgen.util.text import listed

_WORKERS_A_LINE = 3


def run(options: argparse.Namespace) -> int:
    before = None if options.compare is None else load_profile(options.compare)
    if options.html is not None:
        _require_writable(options.html)
    began = time.monotonic()
    notes: list[str] = []
    with output_set_aside():
        with contextlib.closing(CommandInput(options)) as command_input:
            if command_input.recipe_spec is None:
                mixture = _padded(_samples(command_input, notes), notes)
                unpadded = any(spec.shape is None for spec in mixture.specs)
                settings = Settings(1 if unpadded else 32, shuffle=True, shuffle_buffer=GiB)
            else:
                mixture, settings = command_input.recipe_spec.mixture, command_input.recipe_spec.settings
        settings = replace(settings, batch_size=options.batch_size or settings.batch_size)
        require_fit(mixture, settings)
        step = options.step_ms and options.step_ms / 1000
        chosen = ProfileOptions(options.seconds, options.workers, step, options.cold, options.baseline)
        report = profile(make_plan(mixture, settings), chosen, time.monotonic() - began)
    report["verdict"] += notes
    if before is not None:
        report["comparison"] = compare(before, report)
    try:
        if options.html is not None:
            with open(options.html, "w", encoding="utf-8") as file:
                file.write(page(report))
    except OSError as error:
        raise ConfigError(f"{options.html} cannot be written: {error.strerror}.") from None
    finally:
        (print_json if options.json else show)(report)
    return 0


def _samples(command_input: CommandInput, notes: list[str]) -> Mixture:
    mixture, guess = command_input.named(tolerant=False)
    if guess is not None:
        notes += report_notes.guess(guess)
        notes += ["The fields are a guess. --inputs and --outputs set others."] * (not guess.inferred)
    return mixture


def _padded(mixture: Mixture, notes: list[str]) -> Mixture:
    """Samples that differ in shape are padded to their batch's longest, as `tensorgen inspect` would have it."""
    (selection,) = mixture.components
    ragged = [bound_field for bound_field in mixture.fields if None in (bound_field.fitted or ())]
    if not ragged:
        return mixture
    fields = listed([f"Field({bound_field.name!r}, shape={bound_field.fitted})" for bound_field in ragged], 3)
    notes.append(f"The samples differ in shape, so they were padded to each batch's longest, as by {fields}.")
    bound_fields = tuple(
        bound_field.with_processing(shape=bound_field.fitted) if bound_field in ragged else bound_field
        for bound_field in mixture.fields
    )
    return Mixture((replace(selection, sample_set=replace(selection.sample_set, fields=bound_fields)),))


def _require_writable(path: str) -> None:
    folder = os.path.dirname(path) or "."
    if (
        os.path.isdir(path)
        or not os.path.isdir(folder)
        or not os.access(path if os.path.exists(path) else folder, os.W_OK)
    ):
        raise ConfigError(f"--html needs a file that can be written, unlike {path!r}.")
    if os.path.isfile(path) and h5py.is_hdf5(path):
        raise ConfigError(f"--html would overwrite the HDF5 file {path}. Name the page, as in --html profile.html.")


def show(report: dict[str, Any]) -> None:
    out, best = Terminal(), wording.best_trial(report)
    out.heading(report["data"])
    cache = "cold" if report["cold"] else "warm"
    out.say(
        f"Batches of {report['batch_size']:,}, on {report['cores']} cores, with a {cache} page cache. "
        f"Opening took {report['open_seconds']:.1f} s.",
        indent=0,
    )
    out.heading("Throughput")
    out.table(*wording.trial_table(report), left=0, bold=report["trials"].index(best))
    out.heading(f"Where the time goes, with {workers_in_words(best['workers'])}")
    shares = report["stages"]
    out.table(
        [""] * 3, [[name, f"{shares[s]:4.0%}", out.bar(shares[s])] for s, name in wording.STAGE_NAMES.items()], left=3
    )
    uses = [f"{each['cpu']:.0%} CPU, {format_size(each['memory_bytes'])}" for each in best["processes"]]
    for low in range(0, len(uses), _WORKERS_A_LINE):
        out.say(("Workers: " if not low else " " * 9) + "; ".join(uses[low : low + _WORKERS_A_LINE]), style="dim")
    out.heading("Reading and shuffling")
    out.say(*wording.findings(report))
    if "comparison" in report:
        out.heading("Against the earlier profile")
        out.say(*wording.comparison(report))
    out.heading("Verdict")
    out.say(*report["verdict"])
    out.heading("Settings to paste")
    out.code(wording.settings_to_paste(report))
