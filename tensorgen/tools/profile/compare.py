"""Loading a profile that was saved as JSON, and comparing a new profile with it."""

from __future__ import annotations

import json
import math
from typing import Any

from tensorgen.errors import ConfigError

#: The version of a profile's JSON format. Later releases add keys, and read every earlier version.
VERSION = 1

# Two runs differ by more than the slices of one do, so no smaller change than this is called real.
_LEAST_NOISE = 0.05


def load_profile(path: str) -> dict[str, Any]:
    """Read a saved profile. Raise ConfigError if the file is none, or is in a later format."""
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
    """Whether a profile or a trial has what a comparison needs: a finite rate above zero, and a finite noise."""
    if not isinstance(entry, dict):
        return False
    rate, noise = entry.get("samples_per_second"), entry.get("noise")
    return all(isinstance(value, int | float) and 0 <= value < math.inf for value in (rate, noise)) and bool(rate)


def compare(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """Return the report's "comparison": the change of the best rate, and of each trial that both profiles have."""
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
    """Return the ratio of two rates, and whether it is beyond their combined noise."""
    ratio = after["samples_per_second"] / before["samples_per_second"]
    noise = max(math.hypot(before["noise"], after["noise"]), _LEAST_NOISE)
    if max(ratio, 1 / ratio) - 1 <= noise:
        result = "within noise"
    elif ratio > 1:
        result = "faster"
    else:
        result = "slower"
    return {"before": before["samples_per_second"], "ratio": ratio, "noise": noise, "result": result}
