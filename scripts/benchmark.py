#!/usr/bin/env python3
"""Measure tensorgen beside its peers and the limit, in one run. docs/benchmark.md gives the method.

It needs the extras `dev` and `torch`, and a machine that is doing nothing else.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import resource
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from bench import against, limit, ours, peers
from bench.contest import best_peer, show
from bench.scenarios import SCENARIOS
from bench.timing import Effort, Rate, in_turns, isolated
from bench.workloads import WORKLOADS, Workload, load_into_page_cache
from tensorgen_workers.resources import usable_cores


def warm(workload: Workload, paths: list[str], effort: Effort) -> list[str]:
    load_into_page_cache(paths)
    mine, most = in_turns(effort, partial(ours.warm_rate, workload, paths), partial(limit.limit_rate, workload, paths))
    show("tensorgen", mine)
    show("the limit", most)
    name, peer = best_peer(workload, lambda peer, way: isolated(peers.warm_rate, peer, workload, paths, way, effort))
    ratios = [f"{mine.median / peer.median:.1f}x", str(most), f"{mine.median / most.median:.0%}"]
    return [workload.name, str(mine), f"{peer} ({name})", *ratios]


def cold(workload: Workload, paths: list[str], effort: Effort) -> list[str]:
    rounds = range(min(effort.rounds, 3))
    mine = show("tensorgen", Rate([isolated(ours.cold_rate, workload, paths) for _ in rounds]))
    name, peer = best_peer(
        workload, lambda peer, way: Rate([isolated(peers.cold_rate, peer, workload, paths, way) for _ in rounds])
    )
    return [workload.name, str(mine), f"{peer} ({name})", f"{mine.median / peer.median:.1f}x"]


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |")


def describe_machine() -> str:
    processor = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    packages = ", ".join(f"{name} {version(name)}" for name in ("h5py", "numpy", "torch", "grain", "keras"))
    return f"{usable_cores()} cores of {processor}, {platform.system()}, Python {platform.python_version()}, {packages}"


def main() -> None:
    known = [*WORKLOADS, *SCENARIOS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)} (default: the first five)")
    parser.add_argument("--cold", action="store_true", help="time the first epoch, with the page cache dropped")
    parser.add_argument("--against", metavar="COMMIT", help="take turns with that commit, in place of the peers")
    parser.add_argument("--data", type=Path, help="keep the generated files here (default: a temporary folder)")
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds of each contender (default: 5)")
    parser.add_argument("--tiny", action="store_true", help="use tiny files, to see that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown name: {', '.join(sorted(unknown))}")
    effort = Effort(1, 0.0) if arguments.tiny else Effort(arguments.rounds, 1.5)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # The peers keep 1,024 files open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096 if hard < 0 else min(hard, 4096)), hard))
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="tensorgen-benchmark-") as scratch:
        os.environ["TENSORGEN_CACHE"] = scratch
        data = arguments.data or Path(scratch)
        data.mkdir(parents=True, exist_ok=True)
        other = arguments.against and against.export(arguments.against, Path(scratch, "other"))
        rows = []
        for name in arguments.names or WORKLOADS:
            if name in SCENARIOS:
                print(name)
                for line in SCENARIOS[name](data, effort):
                    print(f"  {line}", flush=True)
                continue
            workload = WORKLOADS[name].shrunk() if arguments.tiny else WORKLOADS[name]
            print(f"{name}, samples a second", flush=True)
            if other:
                rows.append(against.compare(workload, workload.paths(data), effort, other, cold=arguments.cold))
            else:
                rows.append((cold if arguments.cold else warm)(workload, workload.paths(data), effort))
        header = ["Workload", "tensorgen", "Best peer", "Times the best peer", "The limit", "Share of the limit"]
        if other:
            header = ["Workload", "This checkout", arguments.against, "Ratio (least to most)"]
        if rows:
            print_table(header[: len(rows[0])], rows)


if __name__ == "__main__":
    main()
