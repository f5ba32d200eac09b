"""`tensorgen repack`."""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import Any

from tensorgen.cli.recipes import output_set_aside
from tensorgen.cli.source import Source
from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.errors import Fault
from tensorgen.hdf5.repacked import IDS
from tensorgen.profile.facts import WELL_MIXED
from tensorgen.samples.blend import Blend
from tensorgen.samples.structure import build
from tensorgen.sizes import format_size
from tensorgen.tools.inventory import shown
from tensorgen.tools.repack import Options, repack, require_free
from tensorgen.tools.shards import SAMPLES
from tensorgen.words import counted, generator_to_paste

_LISTED = 12


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def run(options: argparse.Namespace) -> int:
    require_free(options.output)
    with output_set_aside():
        with contextlib.closing(Source(options, options.workers)) as source:
            blend, choice, inventory = source.everything(
                tolerant=options.on_error == "skip", ragged=options.on_error != "skip"
            )
        chosen = Options(
            options.output,
            options.compression,
            options.shard_size,
            options.shuffle_buffer,
            options.seed,
            source.workers,
            options.on_error,
        )
        report = repack(blend, chosen)
    report["call"] = _call(options.output, blend, report.pop("names"), None if choice is None else len(choice.pair))
    report["not_copied"] = []
    if choice is not None and inventory is not None:
        copied = {id(choice.listings[name]) for name in blend.bases[0].names}
        others = [shown(name) for name, each in inventory.listings.items() if id(each) not in copied and name != (IDS,)]
        report["not_copied"] = others + [f"the attribute {name}" for name in sorted(inventory.attributes)]
    (print_json if options.json else show)(report)
    return 0


def _call(output: str, blend: Blend, names: list[str], pair: int | None) -> str:
    """With the fields' own structure or, if every dataset was copied, with the likeliest `pair` of them."""
    ragged = [form.shape is not None and None in form.shape for form in blend.forms]
    fields = [
        _Code(f"Field({name!r}, shape={form.shape})") if varies else name
        for name, form, varies in zip(names, blend.forms, ragged, strict=True)
    ]
    parts = build(blend.template, fields) if pair is None else fields[:pair]
    arguments = [
        repr(output),
        *(f"{key}={part!r}" for key, part in zip(("inputs", "outputs", "sample_weight"), parts, strict=False)),
    ]
    imports = ["Field"] * any("Field(" in each for each in arguments[1:])
    if any(form.whole_shape is None for form in blend.forms):
        arguments.append(f"layout=Groups({SAMPLES!r})")
        imports.append("Groups")
    return generator_to_paste(imports, arguments)


def show(report: dict[str, Any]) -> None:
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
        ("Datasets", [f"{name}: {form}" for name, form in report["datasets"].items()]),
        ("Not copied", report["not_copied"]),
        ("Left out as faulty", [str(Fault(**fault)).partition("\n")[0] for fault in report["left_out"]]),
    ):
        if lines:
            out.heading(title)
            out.say(
                *lines[:_LISTED], *[f"And {len(lines) - _LISTED:,} more, which --json lists."] * (len(lines) > _LISTED)
            )
    out.heading("To load them")
    out.code(report["call"])
