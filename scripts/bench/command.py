"""The benchmark's command line."""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import resource
import tempfile
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from bench import against, tables
from bench.contest import Contest
from bench.scenarios import SCENARIOS
from bench.timing import Effort
from bench.workloads import AS_STORED, WORKLOADS, warm_paths
from tensorgen_workers.resources import usable_cores


def describe_machine() -> str:
    processor = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.split(": ")[1] for line in lines if line.startswith("model name"))
    versions = []
    for name in "h5py", "numpy", "torch", "grain", "keras", "tensorflow", "litdata":
        with contextlib.suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    packages = ", ".join(versions)
    return f"{usable_cores()} cores of {processor}, {platform.system()}, Python {platform.python_version()}, {packages}"


def parse_arguments(description: str) -> argparse.Namespace:
    known = [*WORKLOADS, *SCENARIOS]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)} (default: all workloads)")
    parser.add_argument("--cold", action="store_true", help="time the first epoch, with the page cache dropped")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--alone", action="store_true", help="measure only tensorgen, as for tuning it")
    instead.add_argument("--pytorch-only", action="store_true", help="measure no peer but PyTorch's DataLoader")
    instead.add_argument("--against", metavar="COMMIT", help="take turns with that commit, in place of the peers")
    parser.add_argument("--data", type=Path, help="keep the generated files here (default: a temporary folder)")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds of each contender (default: 3)")
    parser.add_argument("--tiny", action="store_true", help="use tiny files, to see that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown name: {', '.join(sorted(unknown))}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main(description: str) -> None:
    arguments = parse_arguments(description)
    effort = Effort(1, 0.0) if arguments.tiny else Effort(arguments.rounds, 1.5)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # The peers keep 1,024 files open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096 if hard < 0 else min(hard, 4096)), hard))
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="tensorgen-benchmark-") as scratch:
        os.environ["TENSORGEN_CACHE"] = scratch
        data = (arguments.data or Path(scratch)).resolve()
        data.mkdir(parents=True, exist_ok=True)
        other = arguments.against and against.export(arguments.against, Path(scratch, "other"))
        rows, results = [], []
        for name in arguments.names or WORKLOADS:
            if name in SCENARIOS:
                print(name)
                for line in SCENARIOS[name](data, effort):
                    print(f"  {line}", flush=True)
                continue
            workload = WORKLOADS[name].shrunk() if arguments.tiny else WORKLOADS[name]
            if arguments.pytorch_only:
                workload = replace(workload, peers=("PyTorch",), further_peers=())
            print(f"{name}, samples a second", flush=True)
            paths = warm_paths(workload, data)
            if other:
                rows.append(against.compare(workload, paths, effort, other, cold=arguments.cold))
                continue
            with_limit = WORKLOADS[name] in AS_STORED and not (arguments.alone or arguments.cold)
            contest = Contest(workload, paths, effort, arguments.cold)
            results.append(contest.run(with_peers=not arguments.alone, with_limit=with_limit))
    if other:
        tables.print_table(["Workload", "This checkout", arguments.against, "Ratio (least to most)"], rows)
    elif arguments.alone:
        tables.print_alone(results)
    else:
        tables.print_comparisons(results, cold=arguments.cold)
