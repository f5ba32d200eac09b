"""A profile as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable
from typing import Any

from tensorgen.tools.profile import wording
from tensorgen.tools.profile.wording import workers_in_words
from tensorgen.util.sizes import format_size
from tensorgen.util.text import printable

# A chart's measures, in SVG units. Its labels go in the margins.
_WIDTH = 760
_LEFT_MARGIN = 96
_RIGHT_MARGIN = 110
_ROW_HEIGHT = 30
_PLOT_WIDTH = _WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN
# The phases' colours are from Okabe and Ito's palette, which colour-blind readers can tell apart.
_STYLE = """
:root { color-scheme: light dark; --ink: #1c2430; --faint: #5d6877; --paper: #fff; --well: #eef1f5; }
@media (prefers-color-scheme: dark) { :root { --ink: #e5e9ef; --faint: #9aa5b4; --paper: #14181e; --well: #232a34; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 760px;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin: 0; } h2 { font-size: 1.05rem; margin: 1.8rem 0 .4rem; }
p { margin: .4rem 0; } .faint { color: var(--faint); }
.verdict { background: var(--well); border-radius: 8px; padding: .6rem 1rem; margin-top: 1rem; }
pre { margin: .6rem 0 .3rem; white-space: pre-wrap; font-weight: 600; user-select: all; }
.wide { overflow-x: auto; } svg { display: block; width: 100%; min-width: 520px; }
text { fill: var(--ink); font-size: 13px; dominant-baseline: central; } line { stroke: var(--ink); }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { text-align: right; padding: .2rem .5rem; border-bottom: 1px solid var(--well); }
.key { display: inline-block; margin-right: 1.1rem; }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .35em; background: var(--colour); }
rect { fill: var(--colour); }
.open { --colour: #cc79a7; } .read { --colour: #0072b2; } .decode { --colour: #e69f00; }
.transform { --colour: #009e73; } .handover { --colour: #56b4e9; } .idle { --colour: var(--well); }
.best { --colour: #0072b2; } .other { --colour: #8fa3b8; }
"""


def page(report: dict[str, Any]) -> str:
    """Return the HTML page of a profile's report."""
    best = wording.best_trial(report)
    header, rows = wording.trial_table(report)
    headline = (
        f"{wording.rate(report['samples_per_second'])} samples a second, with {workers_in_words(best['workers'])}"
    )
    processes = [
        [str(number), f"{process['cpu']:.0%}", format_size(process["memory_bytes"])]
        for number, process in enumerate(best["processes"], 1)
    ]
    sections = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>tensorgen profile</title><style>{_STYLE}</style><h1>{headline}</h1>",
        f'<p class="faint">{_escaped(report["data"])}. {wording.conditions(report)}</p>',
        f'<div class="verdict">{_paragraphs(report["verdict"])}'
        f"<pre>{_escaped(wording.settings_to_paste(report))}</pre></div>",
        f"<h2>Throughput by workers</h2>{_throughput_chart(report)}",
        f"<h2>Time by stage</h2>{_legend(wording.PHASE_NAMES)}{_phase_chart(report)}",
        f"<h2>Timeline of the workers</h2>{_legend({**wording.PHASE_NAMES, 'idle': 'idle'})}{_timeline_chart(best)}",
        f"<h2>Reading and shuffling</h2>{_paragraphs(wording.findings(report))}",
    ]
    if "comparison" in report:
        sections.append(f"<h2>Against the earlier profile</h2>{_paragraphs(wording.comparison(report))}")
    sections.append(f"<h2>All trials</h2>{_table(header, rows)}")
    if processes:
        sections.append(f"<h2>Each worker of the best trial</h2>{_table(['worker', 'CPU', 'memory'], processes)}")
    return "\n".join([*sections, "</html>\n"])


def _escaped(words: str) -> str:
    return html.escape(printable(words))


def _paragraphs(lines: Iterable[str]) -> str:
    """Make a paragraph of each line, with any `tensorgen` command in it set as code."""
    return "".join(
        "<p>" + re.sub(r"`(tensorgen [a-z -]+)`", r"<code>\1</code>", _escaped(line)) + "</p>" for line in lines
    )


def _table(header: list[str], rows: list[list[str]]) -> str:
    def table_row(tag: str, cells: list[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(table_row("td", row) for row in rows)
    return f'<div class="wide"><table>{table_row("th", header)}{body}</table></div>'


def _legend(names: dict[str, str]) -> str:
    return (
        "<p>"
        + "".join(f'<span class="key {css_class}"><i></i>{name}</span>' for css_class, name in names.items())
        + "</p>"
    )


def _chart(title: str, height: float, marks: list[str]) -> str:
    opening = f'<svg role="img" aria-label="{title}" viewBox="0 0 {_WIDTH} {height:g}">'
    return f'<div class="wide">{opening}{"".join(marks)}</svg></div>'


def _label(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{_escaped(words)}</text>'


def _bar(css_class: str, x: float, y: float, width: float, height: float, tip: str = "") -> str:
    box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return (
        f'<rect class="{css_class}" {box}><title>{_escaped(tip)}</title></rect>'
        if tip
        else f'<rect class="{css_class}" {box}/>'
    )


def _throughput_chart(report: dict[str, Any]) -> str:
    """Draw a bar for each trial and for the baseline, with a line that spans its noise."""
    bars = [
        (workers_in_words(trial["workers"]), trial["samples_per_second"], trial["noise"]) for trial in report["trials"]
    ]
    if report["baseline_samples_per_second"]:
        bars.append(("plain h5py", report["baseline_samples_per_second"], 0))
    scale = _PLOT_WIDTH / max(value * (1 + noise) for _, value, noise in bars)
    marks = []
    for number, (name, value, noise) in enumerate(bars):
        middle = (number + 0.5) * _ROW_HEIGHT
        low, high = (_LEFT_MARGIN + max(value * (1 + sign * noise), 0) * scale for sign in (-1, 1))
        css_class = "best" if value == report["samples_per_second"] else "other"
        marks += [
            _label(_LEFT_MARGIN - 8, middle, name, "end"),
            _bar(css_class, _LEFT_MARGIN, middle - 10, max(value * scale, 1), 20),
            f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{middle}" y2="{middle}"/>',
            _label(high + 8, middle, f"{wording.rate(value)}/s"),
        ]
    return _chart("Samples a second for each number of workers", len(bars) * _ROW_HEIGHT, marks)


def _phase_chart(report: dict[str, Any]) -> str:
    """Draw a bar for each trial, divided by the share of the work that each phase takes."""
    marks = []
    for number, trial in enumerate(report["trials"]):
        middle = (number + 0.5) * _ROW_HEIGHT
        x = float(_LEFT_MARGIN)
        total = sum(trial["stage_seconds"].values()) or 1
        marks.append(_label(_LEFT_MARGIN - 8, middle, workers_in_words(trial["workers"]), "end"))
        shares = {phase: trial["stage_seconds"][phase] / total for phase in wording.PHASE_NAMES}
        captions = {phase: f"{name} {shares[phase]:.0%}" for phase, name in wording.PHASE_NAMES.items()}
        for phase, share in shares.items():
            marks.append(_bar(phase, x, middle - 10, share * _PLOT_WIDTH, 20, captions[phase]))
            x += share * _PLOT_WIDTH
        marks.append(_label(_LEFT_MARGIN + _PLOT_WIDTH + 8, middle, captions[max(shares, key=shares.__getitem__)]))
    return _chart("The share of the work that each stage takes", len(report["trials"]) * _ROW_HEIGHT, marks)


def _timeline_chart(trial: dict[str, Any]) -> str:
    """Draw a strip for each worker, in which each column stacks the phases of a short stretch of time."""
    strips = trial["timeline"]
    pitch = max(min(240 / len(strips), 44), 16)
    height = pitch - 4
    marks = []
    for number, strip in enumerate(strips):
        top = number * pitch
        middle = top + height / 2
        column_width = _PLOT_WIDTH / len(strip)
        name = f"worker {number + 1}" if trial["workers"] else "the trainer"
        marks += [_label(_LEFT_MARGIN - 8, middle, name, "end"), _bar("idle", _LEFT_MARGIN, top, _PLOT_WIDTH, height)]
        for column, shares in enumerate(strip):
            x = _LEFT_MARGIN + column * column_width
            y = top + height
            scale = height / max(sum(shares), 1)
            for phase, share in zip(wording.PHASE_NAMES, shares, strict=True):
                y -= share * scale
                if share > 0:
                    marks.append(_bar(phase, x, y, column_width + 0.4, share * scale))
        busy_share = min(sum(map(sum, strip)) / len(strip), 1)
        marks.append(_label(_LEFT_MARGIN + _PLOT_WIDTH + 8, middle, f"{busy_share:.0%} busy"))
    bottom = len(strips) * pitch + 8
    for quarter in range(5):
        seconds = trial["seconds"] * quarter / 4
        marks.append(_label(_LEFT_MARGIN + _PLOT_WIDTH * quarter / 4, bottom, f"{seconds:.2g} s", "middle"))
    return _chart("What each worker did during the best trial", bottom + 10, marks)
