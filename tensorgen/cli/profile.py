"""`tensorgen profile`: choosing the loader that `tools.profile` times, and printing its report."""

from __future__ import annotations

import argparse
import contextlib
import os
import time
from dataclasses import replace
from typing import Any

import h5py

from tensorgen.cli.command_input import CommandInput, with_reading_flags
from tensorgen.cli.recipes import stdout_to_stderr
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import ConfigError
from tensorgen.plan.plan import make_plan
from tensorgen.plan.requirements import require_batchable
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings
from tensorgen.tools import report_notes
from tensorgen.tools.guess import guess_samples
from tensorgen.tools.profile import wording
from tensorgen.tools.profile.compare import compare, load_profile
from tensorgen.tools.profile.html import page
from tensorgen.tools.profile.sweep import ProfileOptions, profile
from tensorgen.tools.profile.wording import workers_in_words
from tensorgen.tools.proposals import proposals
from tensorgen.util.sizes import GiB, format_size
from tensorgen.util.text import listed

_WORKERS_A_LINE = 3


def run(options: argparse.Namespace) -> int:
    before = None if options.compare is None else load_profile(options.compare)
    if options.html is not None:
        _require_writable(options.html)
    began = time.monotonic()
    notes: list[str] = []
    with stdout_to_stderr():
        with contextlib.closing(CommandInput(options)) as command_input:
            if command_input.recipe_spec is None:
                mixture = _padded(_samples(command_input, notes), notes)
                cannot_be_batched = any(spec.shape is None for spec in mixture.specs)
                settings = Settings(1 if cannot_be_batched else 32, shuffle=True, shuffle_buffer=GiB)
            else:
                mixture, settings = command_input.recipe_spec.mixture, command_input.recipe_spec.settings
        settings = replace(with_reading_flags(settings, options), batch_size=options.batch_size or settings.batch_size)
        require_batchable(mixture, settings)
        step_seconds = None if options.step_ms is None else options.step_ms / 1000
        profile_options = ProfileOptions(options.seconds, options.workers, step_seconds, options.cold, options.baseline)
        report = profile(make_plan(mixture, settings), profile_options, time.monotonic() - began)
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
        # The report is printed even if the page cannot be written.
        if options.json:
            print_json(report)
        else:
            show(report)
    return 0


def _samples(command_input: CommandInput, notes: list[str]) -> Mixture:
    """Return the samples that the flags name or that are guessed, and add any guess to `notes`."""
    if not command_input.inputs and command_input.follows_conventions():
        guessed = guess_samples(command_input.inventory(), command_input.layout)
        likeliest, *_ = proposals(command_input.with_layout_resolved(guessed, may_guess=True), [], [])
        notes.append("The fields are those that `tensorgen inspect` proposes. A recipe sets others.")
        return command_input.proposed_samples(likeliest, tolerant=False)
    if command_input.inputs and (known := command_input.guess_for_named_fields()):
        likeliest, *_ = proposals(known, command_input.inputs, command_input.outputs)
        notes.append("The fields are read as `tensorgen inspect` proposes. A recipe sets another way.")
        return command_input.proposed_samples(likeliest, tolerant=False)
    mixture, guess = command_input.named_samples(tolerant=False)
    if guess is not None:
        notes += report_notes.guessed_layout(guess)
        if not guess.pair_is_inferred:
            notes.append("The fields are a guess. --inputs and --outputs set others.")
    return mixture


def _padded(mixture: Mixture, notes: list[str]) -> Mixture:
    """Return the samples with ragged fields padded to each batch's longest, as `tensorgen inspect` suggests."""
    (selection,) = mixture.components
    ragged = [each for each in mixture.fields if None in (each.fitted_shape or ()) and not each.decoding]
    if not ragged:
        return mixture
    fields = listed([f"Field({bound_field.name!r}, shape={bound_field.fitted_shape})" for bound_field in ragged], 3)
    notes.append(f"The samples differ in shape, so they were padded to each batch's longest, as by {fields}.")
    bound_fields = tuple(
        bound_field.with_processing(shape=bound_field.fitted_shape) if bound_field in ragged else bound_field
        for bound_field in mixture.fields
    )
    return Mixture((replace(selection, sample_set=replace(selection.sample_set, fields=bound_fields)),))


def _require_writable(path: str) -> None:
    """Raise ConfigError, before the trials take their time, if the page cannot go to `path` or would replace data."""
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
    out = Terminal()
    best = wording.best_trial(report)
    out.heading(report["data"])
    out.say(f"{wording.conditions(report)} Opening took {report['open_seconds']:.1f} s.", indent=0)
    out.heading("Throughput")
    out.table(*wording.trial_table(report), left=0, bold=report["trials"].index(best))
    out.heading(f"Where the time goes, with {workers_in_words(best['workers'])}")
    shares = report["stages"]
    rows = [[name, f"{shares[phase]:4.0%}", out.bar(shares[phase])] for phase, name in wording.PHASE_NAMES.items()]
    out.table(["", "", ""], rows, left=3)
    worker_usage = [
        f"{process['cpu']:.0%} CPU, {format_size(process['memory_bytes'])}" for process in best["processes"]
    ]
    for low in range(0, len(worker_usage), _WORKERS_A_LINE):
        label = "Workers: " if low == 0 else " " * len("Workers: ")
        out.say(label + "; ".join(worker_usage[low : low + _WORKERS_A_LINE]), style="dim")
    out.heading("Reading and shuffling")
    out.say(*wording.findings(report))
    if "comparison" in report:
        out.heading("Against the earlier profile")
        out.say(*wording.comparison(report))
    out.heading("Verdict")
    out.say(*report["verdict"])
    out.heading("Settings to paste")
    out.code(wording.settings_to_paste(report))
