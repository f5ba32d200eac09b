"""`tensorgen devices`: which frameworks have a GPU, and why the others have none."""

from __future__ import annotations

import argparse
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

from tensorgen.cli.terminal import Terminal, print_json
from tensorgen.devices import probes
from tensorgen.devices.device import TITLES, diagnose
from tensorgen.util.text import counted


def run(options: argparse.Namespace) -> int:
    driver = probes.ask_driver()
    with ThreadPoolExecutor() as threads:
        entries = threads.map(lambda name: _describe_framework(name, driver), probes.FRAMEWORKS)
        frameworks = dict(zip(probes.FRAMEWORKS, entries, strict=True))
    if options.json:
        cards = None if driver is None else {"platform": driver.platform, "cards": driver.cards}
        print_json({"driver": cards, "frameworks": frameworks})
        return 0
    out = Terminal()
    out.heading("Driver")
    out.say(f"{TITLES[driver.platform]}, with {counted(driver.cards, 'GPU')}." if driver else "No driver sees a GPU.")
    for name, entry in frameworks.items():
        out.heading(TITLES[name] + (f": {entry['device']}" if entry["device"] else ""))
        out.say(entry["diagnosis"])
    return 0


def _describe_framework(name: str, driver: probes.Driver | None) -> dict[str, Any]:
    """Return the report's entry for one framework, which is imported only in a process of its own."""
    if find_spec(name) is None:
        return {"device": None, "state": "not installed", "gpus": [], "diagnosis": "It is not installed."}
    gpu_info = probes.ask_in_subprocess(name)
    if isinstance(gpu_info, str):
        return {"device": None, "state": "broken", "gpus": [], "diagnosis": f"It cannot be asked: {gpu_info}"}
    state, diagnosis, _ = diagnose(name, gpu_info, driver)
    return {
        "device": state if state in ("gpu", "tpu") else "cpu",
        "state": state,
        "gpus": list(gpu_info.gpus),
        "diagnosis": diagnosis,
    }
