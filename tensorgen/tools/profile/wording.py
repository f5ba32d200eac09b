"""The sentences and tables of a profile that the terminal's report and the HTML page share."""

from __future__ import annotations

from typing import Any

from tensorgen.tools.read_costs import shuffle_in_words
from tensorgen.util.sizes import format_size
from tensorgen.util.text import counted

#: What reports call each phase, in the order of a trial's timeline.
PHASE_NAMES = {"open": "open", "read": "read", "decode": "decode", "transform": "transform", "handover": "hand-over"}

_LISTED_FIELDS = 8
_KERNELS_IN_WORDS = {
    "compiled": "The compiled kernels run.",
    "numpy": "Copying uses NumPy, and not the quicker compiled kernels: TENSORGEN_KERNELS chose it, or the install "
    "found no C compiler.",
}


def rate(value: float) -> str:
    """Format a rate as a whole number or, below 100, with three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def workers_in_words(count: int) -> str:
    return "1 worker" if count == 1 else f"{count or 'no'} workers"


def best_trial(report: dict[str, Any]) -> dict[str, Any]:
    return dict(next(trial for trial in report["trials"] if trial["workers"] == report["best_workers"]))


def conditions(report: dict[str, Any]) -> str:
    """Return a sentence on what the trials ran with."""
    source = f"with a {'cold' if report['cold'] else 'warm'} page cache"
    if best_trial(report).get("network"):
        source = "from URLs"
    return f"Batches of {report['batch_size']:,}, on {report['cores']} cores, {source}."


def trial_table(report: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the header and the rows of a table with a row for each trial."""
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
        wait_shares = report["trainer"]["wait_share_by_workers"]
        for trial, row in zip(report["trials"], rows, strict=True):
            row.append(f"{wait_shares[str(trial['workers'])]:.0%}")
    return header, rows


def findings(report: dict[str, Any]) -> list[str]:
    """Return the lines on requests, wasted decoding, fields that h5py must read, the shuffle and the baseline."""
    fields = report["fields"]
    slow = [field for field in fields if not field["direct"]]
    lines = [
        *_network_lines(best_trial(report).get("network")),
        f"{report['decoded_per_delivered']:.2f} bytes are decoded for each byte delivered.",
        f"{len(fields) - len(slow):,} of {len(fields):,} fields "
        f"({report['direct_share']:.0%}) are on the direct reader.",
        *(f"{field['name']!r} is not: {field['why_not']}." for field in slow[:_LISTED_FIELDS]),
    ]
    if len(slow) > _LISTED_FIELDS:
        lines.append(f"Nor are {len(slow) - _LISTED_FIELDS:,} more, which --json lists.")
    lines += [_KERNELS_IN_WORDS[report["kernels"]], shuffle_in_words(report["shuffle"])]
    if baseline := report["baseline_samples_per_second"]:
        lines.append(
            f"A plain h5py loop, in one process and with no transform, reads {rate(baseline)} samples a second. "
            f"tensorgen gives {rate(report['samples_per_second'] / baseline)} times that."
        )
    return lines


def _network_lines(network: dict[str, float] | None) -> list[str]:
    if network is None:
        return []
    lines = []
    if requests := int(network["requests"]):
        fetched = int(network["fetched_bytes"])
        lines.append(
            f"The best trial made {counted(requests, 'request')} for {format_size(fetched)}: "
            f"{format_size(fetched // requests)} and {rate(network['latency_ms'])} ms a request, on average."
        )
    if network["cached_bytes"]:
        lines.append(f"The disk cache gave {format_size(int(network['cached_bytes']))}.")
    return [*lines, f"Waiting for the network took {network['wait_share']:.0%} of the work."]


def comparison(report: dict[str, Any]) -> list[str]:
    """Return the lines on how this profile differs from the earlier one."""

    def change(entry: dict[str, Any]) -> str:
        after = rate(entry["before"] * entry["ratio"])
        percentages = f"{entry['ratio'] - 1:+,.0%}, against noise of ±{entry['noise']:.0%}"
        return f"{rate(entry['before'])} to {after} samples/s ({percentages}): {entry['result']}."

    compared = report["comparison"]
    lines = [
        f"Best: {change(compared)}",
        *(f"Workers {trial['workers']}: {change(trial)}" for trial in compared["trials"]),
    ]
    if compared["bottleneck_before"] != report["bottleneck"]:
        lines.append(f"The bottleneck was {compared['bottleneck_before']!r}, and is now {report['bottleneck']!r}.")
    if compared["differs_in"]:
        lines.append(f"The two runs also differ in: {', '.join(compared['differs_in'])}.")
    return lines


def settings_to_paste(report: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in report["settings"].items())
