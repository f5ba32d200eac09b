"""A position as JSON, with enough about the data and the settings to refuse it where it would mislead."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorgen.batches.plan import Plan
from tensorgen.errors import ConfigError
from tensorgen.order.order import Position
from tensorgen.samples.paths import common_folder, relative_paths

VERSION = 1

# The rank is not among them: all ranks are at the same position, so one rank's state serves them all.
_SETTINGS = ("batch_size", "drop_last", "shuffle", "seed", "shuffle_buffer", "world_size", "on_error")
_LABELS = {
    "samples": "the number of samples",
    "files": "the number of files",
    "fields": "the fields",
    "shards": "the digest of the files' names, order and lengths",
    "blocks": "the digest of the files' chunking",
}


@dataclass(frozen=True)
class State:
    position: Position
    failed: int
    settings: Mapping[str, Any]
    data: Mapping[str, Any]
    left_out: frozenset[str]


def describe(plan: Plan) -> dict[str, Any]:
    """The part of a state that is the same at every step."""
    samples, settings, blocks = plan.recipe.samples, plan.recipe.settings, plan.order.blocks
    # Below the folder of the files in use, so that one that was left out has no say.
    names = relative_paths(samples.index.paths, common_folder(samples.index.paths))
    shards = "\0".join(names).encode(errors="surrogateescape") + samples.starts.astype("<i8").tobytes()
    return {
        "settings": {name: getattr(settings, name) for name in _SETTINGS},
        "data": {
            "layout": samples.layout,
            "samples": len(samples),
            "files": len(samples.index),
            "fields": "; ".join(samples.fields),
            "shards": _digest(shards),
            "blocks": None if blocks is None else _digest(blocks.astype("<i8").tobytes()),
        },
        "left_out": sorted(samples.left_out),
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def save(description: Mapping[str, Any], position: Position, failed: int) -> dict[str, Any]:
    place = {"version": VERSION, "epoch": position.epoch, "batch": position.batch, "failed": failed}
    return place | {key: part.copy() for key, part in description.items()}


def parse(state: object) -> State:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"This is not a state from state_dict(): {state!r:.200}")
    if state["version"] != VERSION:
        raise ConfigError(
            f"The state has format version {state['version']!r}, and this tensorgen reads version {VERSION}. "
            "Upgrade tensorgen to load it."
        )
    kinds = {
        "epoch": int,
        "batch": int,
        "failed": int,
        "settings": Mapping,
        "data": Mapping,
        "left_out": list,
    }
    for key, kind in kinds.items():
        value = state.get(key)
        if not isinstance(value, kind) or isinstance(value, bool) or (isinstance(value, int) and value < 0):
            raise ConfigError(f"The state is damaged: its {key!r} is {value!r:.200}.")
    left_out = frozenset(map(str, state["left_out"]))
    return State(Position(state["epoch"], state["batch"]), state["failed"], state["settings"], state["data"], left_out)


def require_fit(state: State, plan: Plan, description: Mapping[str, Any]) -> None:
    differences = [
        f"{_LABELS.get(key, key)}: {saved.get(key)!r} in the state, {value!r} here"
        for saved, present in ((state.settings, description["settings"]), (state.data, description["data"]))
        for key, value in present.items()
        if saved.get(key) != value
    ]
    if differences:
        lost = [fault for name, fault in plan.recipe.samples.left_out.items() if name not in state.left_out]
        differences += [f"in use then, but left out now: {fault}" for fault in lost[:3]]
        raise ConfigError(
            "The state does not fit this loader, so the run would not go on as it was:\n  "
            + "\n  ".join(differences)
            + "\nUse the same files and settings, or call set_epoch(n) to go on with different ones."
        )
    if state.position.batch >= len(plan.order):
        raise ConfigError(f"The state is at batch {state.position.batch}, but an epoch has {len(plan.order)}.")
