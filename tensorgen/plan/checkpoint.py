"""A position as JSON, with enough about the data and the settings to refuse it where it would mislead."""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorgen.errors import ConfigError
from tensorgen.faults import (
    Fault,
)
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.casting import TEXT
from tensorgen.order.order import Position
from tensorgen.plan.plan import ComponentPlan, Plan
from tensorgen.samples.layouts import Groups, Patches, Windows
from tensorgen.samples.locator import ResolvedLayout
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.settings import Settings
from tensorgen.storage.paths import common_folder, relative_paths
from tensorgen.util.arrays import Integers, starts_of

VERSION = 1

_LABELS = {
    "samples": "the number of samples",
    "files": "the number of files",
    "fields": "the fields",
    "shards": "the digest of the files' names, order and lengths",
    "blocks": "the digest of the files' chunking",
    "selection": "the digest of which samples are selected",
    "sources": "the digest of the mix's sources and weights",
}
_selection_digests: weakref.WeakKeyDictionary[Selection, dict[bool, str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class SavedState:
    position: Position
    failed: int
    settings: Mapping[str, Any]
    data: Mapping[str, Any]
    left_out: frozenset[str]


def describe(plan: Plan) -> dict[str, Any]:
    """The part of a state that is the same at every step."""
    samples, settings = plan.job_spec.mixture, plan.job_spec.settings
    parts = list(map(_describe_component, plan.components))
    data = parts[0]
    if samples.counts is not None:
        sources = _digest(json.dumps([parts, samples.counts]).encode())
        data = {"layout": "mix", "samples": len(samples), "fields": parts[0]["fields"], "sources": sources}
    return {"settings": _describe_settings(settings), "data": data, "left_out": sorted(samples.left_out)}


def _describe_settings(settings: Settings) -> dict[str, Any]:
    # The rank is not among them: all ranks are at the same position, so one rank's state serves them all.
    described = {
        "batch_size": settings.batch_size,
        "drop_last": settings.drop_last,
        "shuffle": settings.shuffle,
        "seed": settings.seed,
        "shuffle_buffer": settings.shuffle_buffer,
        "world_size": settings.world_size,
        "on_error": settings.on_error,
    }
    if settings.augment is not None:
        described["augment"] = settings.augment
    return described


def _describe_component(part: ComponentPlan) -> dict[str, Any]:
    selection, order = part.selection, part.order
    sample_index, used = selection.sample_set.sample_index, selection.shards
    paths = [sample_index.shards.paths[shard] for shard in used.tolist()]
    # Below the folder of the files in use, so that one that was left out has no say.
    names = relative_paths(paths, common_folder(paths))
    groups = [sample_index.shards.groups[shard] for shard in used.tolist()]
    names = [f"{name}:{group}" if group else name for name, group in zip(names, groups, strict=True)]
    starts = starts_of(sample_index.locator.counts[used])
    fields = dict.fromkeys(f"{field.name} {_form_text(field.spec)}" for field in selection.sample_set.fields)
    data = {
        "layout": layout_text(sample_index.locator.layout),
        "samples": len(selection),
        "files": len(set(paths)),
        "fields": "; ".join(fields),
        "shards": _digest("\0".join(names).encode(errors="surrogateescape") + _bytes(starts)),
        "blocks": None if order.blocks is None else _digest(_bytes(order.blocks)),
    }
    if len(selection) < starts[-1] or order.arrangement is not None:
        data["selection"] = _selection_digest(selection, arranged=order.arrangement is not None)
    return data


def layout_text(layout: ResolvedLayout) -> str:
    """A layout as states and reports name it. A new argument must appear only where it is not at its default."""
    if isinstance(layout, Groups):
        return f"Groups(path={layout.path!r})"
    if isinstance(layout, Windows):
        return f"Windows(length={layout.length}, stride={layout.stride}, within={layout.within!r}, pad={layout.pad!r})"
    if isinstance(layout, Patches):
        return f"Patches(shape={layout.shape}, stride={layout.stride})"
    return str(layout)


def _form_text(spec: ArraySpec) -> str:
    """A field's shape and type as states have them. Messages have their own wording, which may change."""
    shape = "(varying shape)" if spec.shape is None else str(spec.shape)
    if spec.dtype is None:
        return f"{shape} of any type"
    return f"{shape} {'text' if spec.dtype == TEXT else spec.dtype}"


def _selection_digest(selection: Selection, *, arranged: bool) -> str:
    """It is kept, since it takes a pass over the selection and a server needs it for every client."""
    known = _selection_digests.setdefault(selection, {})
    if arranged not in known:
        whole = selection.sample_set.sample_index.samples_of(selection.shards)
        runs = RangeSet.between(whole.rank(selection.numbers.firsts), whole.rank(selection.numbers.ends))
        arrangement = _bytes(selection.arrangement) if arranged and selection.arrangement is not None else b""
        known[arranged] = _digest(_bytes(runs.firsts) + _bytes(runs.before) + arrangement)
    return known[arranged]


def _bytes(numbers: Integers) -> bytes:
    return numbers.astype("<i8").tobytes()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def save(description: Mapping[str, Any], position: Position, failed: int) -> dict[str, Any]:
    place = {"version": VERSION, "epoch": position.epoch, "batch": position.batch, "failed": failed}
    return place | {key: part.copy() for key, part in description.items()}


def parse(state: object) -> SavedState:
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
    return SavedState(
        Position(state["epoch"], state["batch"]), state["failed"], state["settings"], state["data"], left_out
    )


def require_fit(state: SavedState, description: Mapping[str, Any], batches: int, left_out: Mapping[str, Fault]) -> None:
    differences = [
        f"{_LABELS.get(key, key)}: {saved.get(key)!r} in the state, {present.get(key)!r} here"
        for saved, present in ((state.settings, description["settings"]), (state.data, description["data"]))
        for key in {**present, **saved}
        if saved.get(key) != present.get(key)
    ]
    if differences:
        lost = [fault for name, fault in left_out.items() if name not in state.left_out]
        differences += [f"in use then, but left out now: {fault}" for fault in lost[:3]]
        raise ConfigError(
            "The state does not fit this loader, so the run would not go on as it was:\n  "
            + "\n  ".join(differences)
            + "\nUse the same files and settings, or call set_epoch(n) to go on with different ones."
        )
    if state.position.batch >= batches:
        raise ConfigError(f"The state is at batch {state.position.batch}, but an epoch has {batches}.")
