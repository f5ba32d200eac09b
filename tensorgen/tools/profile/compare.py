"""Profiles that were saved as JSON, and how a new one differs from such a one."""

from __future__ import annotations

import json
import math
from typing import Any

from tensorgen.errors import ConfigError

#: Later releases add keys, and read every earlier version.
VERSION = 1

# Two runs differ by more than the slices of one do, so no smaller change than this is called real.
_LEAST_NOISE = 0.05


def load_profile(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            saved = json.load(file)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError):
        saved = None
    if isinstance(saved, dict) and isinstance(saved.get("version"), int) and saved["version"] > VERSION:
        raise ConfigError(
            f"{path} has format version {saved['version']}, and this tensorgen reads {VERSION}. Upgrade it."
        )
    trials = saved.get("trials") if isinstance(saved, dict) else None
    if not isinstance(trials, list) or not all(map(_has_rate, [saved, *trials])):
        raise ConfigError(f"{path} is not the output of `tensorgen profile --json`.")
    return dict(saved)


def _has_rate(entry: Any) -> bool:
    figures = [entry.get(key) for key in ("samples_per_second", "noise")] if isinstance(entry, dict) else [None]
    return all(isinstance(each, int | float) and 0 <= each < math.inf for each in figures) and bool(figures[0])


def compare(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    earlier = {str(trial.get("workers")): trial for trial in before["trials"]}
    return {
        **_change(before, after),
        "bottleneck_before": str(before.get("bottleneck")),
        "differs_in": [key for key in ("data", "batch_size", "cores", "cold") if before.get(key) != after[key]],
        "trials": [
            {"workers": trial["workers"], **_change(earlier[str(trial["workers"])], trial)}
            for trial in after["trials"]
            if str(trial["workers"]) in earlier
        ],
    }


def _change(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    ratio = after["samples_per_second"] / before["samples_per_second"]
    noise = max(math.hypot(before["noise"], after["noise"]), _LEAST_NOISE)
    result = "within noise" if max(ratio, 1 / ratio) - 1 <= noise else "faster" if ratio > 1 else "slower"
    return {"before": before["samples_per_second"], "ratio": ratio, "noise": noise, "result": result}
