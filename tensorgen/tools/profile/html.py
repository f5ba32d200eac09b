"""A profile as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable
from typing import Any

from tensorgen.tools.profile import wording
from tensorgen.tools.profile.verdict import workers_in_words
from tensorgen.util.sizes import format_size
from tensorgen.util.text import printable

_WIDTH, _LEFT, _RIGHT, _ROW = 760, 96, 110, 30
_PLOT = _WIDTH - _LEFT - _RIGHT
# The stages' colours are from Okabe and Ito's palette, which colour-blind readers can tell apart.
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
    best, (header, rows) = wording.best_trial(report), wording.trial_table(report)
    headline = (
        f"{wording.rate(report['samples_per_second'])} samples a second, with {workers_in_words(best['workers'])}"
    )
    cache = "cold" if report["cold"] else "warm"
    processes = [
        [str(number), f"{each['cpu']:.0%}", format_size(each["memory_bytes"])]
        for number, each in enumerate(best["processes"], 1)
    ]
    components = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>tensorgen profile</title><style>{_STYLE}</style><h1>{headline}</h1>",
        f'<p class="faint">{_text(report["data"])}. Batches of {report["batch_size"]:,}, on {report["cores"]} cores, '
        f"with a {cache} page cache.</p>",
        f'<div class="verdict">{_paragraphs(report["verdict"])}'
        f"<pre>{_text(wording.settings_to_paste(report))}</pre></div>",
        f"<h2>Throughput by workers</h2>{_throughput(report)}",
        f"<h2>Time by stage</h2>{_legend(wording.STAGE_NAMES)}{_stages(report)}",
        f"<h2>Timeline of the workers</h2>{_legend({**wording.STAGE_NAMES, 'idle': 'idle'})}{_timeline(best)}",
        f"<h2>Reading and shuffling</h2>{_paragraphs(wording.findings(report))}",
        f"<h2>Against the earlier profile</h2>{_paragraphs(wording.comparison(report))}"
        if "comparison" in report
        else "",
        f"<h2>All trials</h2>{_table(header, rows)}",
        f"<h2>Each worker of the best trial</h2>{_table(['worker', 'CPU', 'memory'], processes)}" if processes else "",
    ]
    return "\n".join([*filter(None, components), "</html>\n"])


def _text(words: str) -> str:
    return html.escape(printable(words))


def _paragraphs(lines: Iterable[str]) -> str:
    return "".join(
        "<p>" + re.sub(r"`(tensorgen [a-z -]+)`", r"<code>\1</code>", _text(line)) + "</p>" for line in lines
    )


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [
        "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row)
        for tag, row in [("th", header), *(("td", r) for r in rows)]
    ]
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _legend(names: dict[str, str]) -> str:
    return "<p>" + "".join(f'<span class="key {kind}"><i></i>{name}</span>' for kind, name in names.items()) + "</p>"


def _chart(title: str, height: float, marks: list[str]) -> str:
    opening = f'<svg role="img" aria-label="{title}" viewBox="0 0 {_WIDTH} {height:g}">'
    return f'<div class="wide">{opening}{"".join(marks)}</svg></div>'


def _label(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{_text(words)}</text>'


def _bar(kind: str, x: float, y: float, width: float, height: float, tip: str = "") -> str:
    box = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect class="{kind}" {box}><title>{_text(tip)}</title></rect>' if tip else f'<rect class="{kind}" {box}/>'


def _throughput(report: dict[str, Any]) -> str:
    bars = [(workers_in_words(t["workers"]), t["samples_per_second"], t["noise"]) for t in report["trials"]]
    if report["baseline_samples_per_second"]:
        bars.append(("plain h5py", report["baseline_samples_per_second"], 0))
    scale, marks = _PLOT / max(value * (1 + noise) for _, value, noise in bars), []
    for number, (name, value, noise) in enumerate(bars):
        middle = (number + 0.5) * _ROW
        low, high = (_LEFT + max(value * (1 + sign * noise), 0) * scale for sign in (-1, 1))
        marks += [
            _label(_LEFT - 8, middle, name, "end"),
            _bar(
                "best" if value == report["samples_per_second"] else "other",
                _LEFT,
                middle - 10,
                max(value * scale, 1),
                20,
            ),
            f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{middle}" y2="{middle}"/>',
            _label(high + 8, middle, f"{wording.rate(value)}/s"),
        ]
    return _chart("Samples a second for each number of workers", len(bars) * _ROW, marks)


def _stages(report: dict[str, Any]) -> str:
    marks = []
    for number, trial in enumerate(report["trials"]):
        middle, x, total = (number + 0.5) * _ROW, float(_LEFT), sum(trial["stage_seconds"].values()) or 1
        marks.append(_label(_LEFT - 8, middle, workers_in_words(trial["workers"]), "end"))
        shares = {stage: trial["stage_seconds"][stage] / total for stage in wording.STAGE_NAMES}
        words = {stage: f"{name} {shares[stage]:.0%}" for stage, name in wording.STAGE_NAMES.items()}
        for stage, share in shares.items():
            marks.append(_bar(stage, x, middle - 10, share * _PLOT, 20, words[stage]))
            x += share * _PLOT
        marks.append(_label(_LEFT + _PLOT + 8, middle, words[max(shares, key=shares.__getitem__)]))
    return _chart("The share of the work that each stage takes", len(report["trials"]) * _ROW, marks)


def _timeline(trial: dict[str, Any]) -> str:
    lanes, marks = trial["timeline"], []
    pitch = max(min(240 / len(lanes), 44), 16)
    for number, lane in enumerate(lanes):
        top, height, width = number * pitch, pitch - 4, _PLOT / len(lane)
        name = f"worker {number + 1}" if trial["workers"] else "the trainer"
        marks += [_label(_LEFT - 8, top + height / 2, name, "end"), _bar("idle", _LEFT, top, _PLOT, height)]
        for column, shares in enumerate(lane):
            y, scale = top + height, height / max(sum(shares), 1)
            for stage, share in zip(wording.STAGE_NAMES, shares, strict=True):
                y -= share * scale
                marks += [_bar(stage, _LEFT + column * width, y, width + 0.4, share * scale)] * (share > 0)
        marks.append(_label(_LEFT + _PLOT + 8, top + height / 2, f"{min(sum(map(sum, lane)) / len(lane), 1):.0%} busy"))
    bottom = len(lanes) * pitch + 8
    marks += [_label(_LEFT + _PLOT * n / 4, bottom, f"{trial['seconds'] * n / 4:.2g} s", "middle") for n in range(5)]
    return _chart("What each worker did during the best trial", bottom + 10, marks)
