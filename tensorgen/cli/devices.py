"""`tensorgen devices`."""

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
        found = dict(
            zip(probes.FRAMEWORKS, threads.map(lambda name: _framework(name, driver), probes.FRAMEWORKS), strict=True)
        )
    if options.json:
        cards = None if driver is None else {"platform": driver.platform, "cards": driver.cards}
        print_json({"driver": cards, "frameworks": found})
        return 0
    out = Terminal()
    out.heading("Driver")
    out.say(f"{TITLES[driver.platform]}, with {counted(driver.cards, 'GPU')}." if driver else "No driver sees a GPU.")
    for name, each in found.items():
        out.heading(TITLES[name] + (f": {each['device']}" if each["device"] else ""))
        out.say(each["diagnosis"])
    return 0


def _framework(name: str, driver: probes.Driver | None) -> dict[str, Any]:
    if find_spec(name) is None:
        return {"device": None, "state": "not installed", "gpus": [], "diagnosis": "It is not installed."}
    gpu_info = probes.ask_in_subprocess(name)
    if isinstance(gpu_info, str):
        return {"device": None, "state": "broken", "gpus": [], "diagnosis": f"It cannot be asked: {gpu_info}"}
    state, words, _ = diagnose(name, gpu_info, driver)
    return {
        "device": "gpu" if gpu_info.gpus else "cpu",
        "state": state,
        "gpus": list(gpu_info.gpus),
        "diagnosis": words,
    }
