"""This checkout against another commit of tensorgen, so that a change can be seen to cost no speed."""

from __future__ import annotations

import os
import pickle
import statistics
import subprocess
import sys
from pathlib import Path

from bench.timing import Effort, Rate
from bench.workloads import Workload

_ROOT = Path(__file__).resolve().parents[2]
# The other commit's package comes first on the path, while the workloads and the timing are always this checkout's.
_ONE_ROUND = """
import pickle, sys
from bench import ours
workload, paths, effort, cold = pickle.load(sys.stdin.buffer)
if workload.is_supported():
    print((ours.cold_rate if cold else ours.warm_rate)(workload, paths, effort).median)
"""


def export(commit: str, folder: Path) -> Path:
    """The source of a commit, in a new folder, with its compiled module built if it has one."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=_ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    if (folder / "setup.py").exists():
        subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "tensorgen", folder / "workers"], check=True)
    return folder


def compare(workload: Workload, paths: list[str], effort: Effort, other: Path, *, cold: bool) -> list[str]:
    """A row of the table. The two take turns, in alternating order, and the ratio is the median of the rounds'."""
    task = pickle.dumps((workload, paths, effort._replace(rounds=1), cold))
    rounds: dict[Path, list[float]] = {_ROOT: [], other: []}
    for number in range(effort.rounds):
        for source in (_ROOT, other) if number % 2 else (other, _ROOT):
            rate = _one_round(task, source)
            if rate is None:
                where = "this checkout" if source == _ROOT else "that commit"
                return [workload.name, "skipped", "skipped", f"Field has no argument {workload.needs!r} in {where}"]
            rounds[source].append(rate)
    ratios = sorted(ours / theirs for ours, theirs in zip(rounds[_ROOT], rounds[other], strict=True))
    ratio = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return [workload.name, str(Rate(rounds[_ROOT])), str(Rate(rounds[other])), ratio]


def _one_round(task: bytes, source: Path) -> float | None:
    """The rate, or None where that source cannot run the workload."""
    folders = [source, source / "workers", _ROOT / "scripts"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    printed = subprocess.check_output([sys.executable, "-c", _ONE_ROUND], input=task, env=environment, cwd=source)
    return float(printed) if printed else None
