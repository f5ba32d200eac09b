"""This checkout against another commit of tensorgen, so that a change can be seen to cost no speed."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from bench.timing import Effort, Rate
from bench.workloads import Workload, load_into_page_cache

_ROOT = Path(__file__).resolve().parents[2]
# The other commit's package comes first on the path, while the workloads and the timing are always this checkout's.
_ONE_ROUND = """
import sys
from bench import ours, timing, workloads
workload, cold, seconds, paths = workloads.{workload!r}, {cold}, {seconds}, sys.stdin.read().splitlines()
print(ours.cold_rate(workload, paths) if cold else ours.warm_rate(workload, paths, timing.Effort(1, seconds)).median)
"""


def export(commit: str, folder: Path) -> Path:
    """The source of a commit, in a new folder."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "tensorgen", "workers"], cwd=_ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return folder


def compare(workload: Workload, paths: list[str], effort: Effort, other: Path, *, cold: bool) -> list[str]:
    """A row of the table. The two take turns, in alternating order, and the ratio is the median of the rounds'."""
    load_into_page_cache(paths)
    measure = partial(_one_round, _ONE_ROUND.format(workload=workload, cold=cold, seconds=effort.seconds), paths)
    rounds: dict[Path, list[float]] = {_ROOT: [], other: []}
    for number in range(effort.rounds):
        for source in (_ROOT, other) if number % 2 else (other, _ROOT):
            rounds[source].append(measure(source))
    ratios = sorted(ours / theirs for ours, theirs in zip(rounds[_ROOT], rounds[other], strict=True))
    ratio = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return [workload.name, str(Rate(rounds[_ROOT])), str(Rate(rounds[other])), ratio]


def _one_round(program: str, paths: list[str], source: Path) -> float:
    folders = [source, source / "workers", _ROOT / "scripts"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-c", program]
    return float(subprocess.check_output(command, input="\n".join(paths), text=True, env=environment, cwd=source))
