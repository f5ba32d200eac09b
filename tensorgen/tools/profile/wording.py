"""The sentences that the terminal and the page share."""

from __future__ import annotations

from typing import Any

from tensorgen.tools.read_costs import shuffle_in_words
from tensorgen.util.sizes import format_size

STAGE_NAMES = {"open": "open", "read": "read", "decode": "decode", "transform": "transform", "handover": "hand-over"}

_LISTED_FIELDS = 8


def rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def best_trial(report: dict[str, Any]) -> dict[str, Any]:
    return dict(next(trial for trial in report["trials"] if trial["workers"] == report["best_workers"]))


def trial_table(report: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    header = ["workers", "samples/s", "noise", "MB/s", "wait ms", "p99 ms", "start s", "memory"]
    rows = [
        [
            str(trial["workers"]),
            rate(trial["samples_per_second"]),
            f"±{trial['noise']:.0%}",
            rate(trial["megabytes_per_second"]),
            *(f"{trial[key]:,.2f}" for key in ("wait_median_ms", "wait_p99_ms", "startup_seconds")),
            format_size(trial["memory_bytes"]),
        ]
        for trial in report["trials"]
    ]
    if report["trainer"]:
        header.append("waits")
        for row in rows:
            row.append(f"{report['trainer']['wait_share_by_workers'][row[0]]:.0%}")
    return header, rows


def findings(report: dict[str, Any]) -> list[str]:
    fields = report["fields"]
    slow = [field for field in fields if not field["direct"]]
    lines = [
        f"{report['decoded_per_delivered']:.2f} bytes are decoded for each byte delivered.",
        f"{len(fields) - len(slow):,} of {len(fields):,} fields "
        f"({report['direct_share']:.0%}) are on the direct reader.",
        *(f"{field['name']!r} is not: {field['why_not']}." for field in slow[:_LISTED_FIELDS]),
        *[f"Nor are {len(slow) - _LISTED_FIELDS:,} more, which --json lists."] * (len(slow) > _LISTED_FIELDS),
        shuffle_in_words(report["shuffle"]),
    ]
    if baseline := report["baseline_samples_per_second"]:
        lines.append(
            f"A plain h5py loop, in one process and with no transform, reads {rate(baseline)} samples a second. "
            f"tensorgen gives {rate(report['samples_per_second'] / baseline)} times that."
        )
    return lines


def comparison(report: dict[str, Any]) -> list[str]:
    def change(entry: dict[str, Any]) -> str:
        after = rate(entry["before"] * entry["ratio"])
        figures = f"{entry['ratio'] - 1:+,.0%}, against noise of ±{entry['noise']:.0%}"
        return f"{rate(entry['before'])} to {after} samples/s ({figures}): {entry['result']}."

    compared = report["comparison"]
    lines = [
        f"Best: {change(compared)}",
        *(f"Workers {each['workers']}: {change(each)}" for each in compared["trials"]),
    ]
    if compared["bottleneck_before"] != report["bottleneck"]:
        lines.append(f"The bottleneck was {compared['bottleneck_before']!r}, and is now {report['bottleneck']!r}.")
    return lines + [f"The two runs also differ in: {', '.join(compared['differs_in'])}."] * bool(compared["differs_in"])


def settings_to_paste(report: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in report["settings"].items())
