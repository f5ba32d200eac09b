"""Checkpoints: saving a loader's position as JSON, and checking a saved state before it is resumed.

A state also describes the data and the settings, so that it is refused where it would lead to other batches.
"""

from __future__ import annotations

import hashlib
import json
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import Fault
from tensorgen.fields.array_spec import ArraySpec
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.casting import TEXT
from tensorgen.order.bucketing import BucketedOrder
from tensorgen.order.mixing import MixedOrder
from tensorgen.order.order import Position
from tensorgen.order.rest_of_epoch import EarlierRun
from tensorgen.plan.plan import ComponentPlan, Plan
from tensorgen.samples.episode_locator import EpisodeLocator
from tensorgen.samples.layouts import Groups, Patches, Windows
from tensorgen.samples.locator import ResolvedLayout
from tensorgen.samples.selection import Selection
from tensorgen.settings import Settings
from tensorgen.storage.paths import common_folder, relative_paths
from tensorgen.util.arrays import Bytes, Integers, starts_of

VERSION = 1
#: The most ranks that an epoch's earlier runs may have had in all, and the most such runs.
MOST_EARLIER_RANKS, MOST_EARLIER_RUNS = 1 << 17, 24
# The key of a state's settings that tells of the earlier runs. The first release refuses a state that has it.
_EARLIER = "earlier"

# What the keys of a state are called in the message that refuses it.
_LABELS = {
    "samples": "the number of samples",
    "files": "the number of files",
    "fields": "the fields",
    "shards": "the checksum of the files' names, order and lengths",
    "bucket_by": "the checksum of the values of bucket_by",
    "blocks": "the checksum of the files' chunking",
    "episodes": "the checksum of the episodes' lengths",
    "selection": "the checksum of which samples are selected",
    "drawn_from": "the number of samples that are drawn from",
    "draw": "the checksum of the draw's weights",
    "sources": "the checksum of the mix's sources and weights",
}
_selection_digests: weakref.WeakKeyDictionary[Selection, dict[bool, str]] = weakref.WeakKeyDictionary()


class ResizedEpoch(NamedTuple):
    """An epoch that was begun with another `world_size` or `batch_size`, and whose rest has been dealt anew."""

    #: The first batch of its rest.
    start: Position
    earlier: tuple[EarlierRun, ...]
    #: The first run's description of the data, in which blocks and rounds depend on the sizes.
    original_data: Mapping[str, Any]
    drop_last: bool

    def has(self, position: Position) -> bool:
        return position.epoch == self.start.epoch and position.batch >= self.start.batch


@dataclass(frozen=True)
class SavedState:
    """A checkpoint from `Loader.state_dict`, parsed, but not yet compared with the loader that is to resume it."""

    #: The next batch to deliver.
    position: Position
    #: How many samples of that epoch had failed, which still count towards `max_errors`.
    failed: int
    #: The settings and the data of the loader that saved it, as `describe` gives them.
    settings: Mapping[str, Any]
    data: Mapping[str, Any]
    #: The keys of the shards and files that the loader had left out.
    left_out: frozenset[str]
    #: The runs with other sizes that its epoch had before, and the first one's `data`.
    earlier: tuple[EarlierRun, ...] = ()
    original_data: Mapping[str, Any] | None = None

    @property
    def run(self) -> EarlierRun:
        """The run that saved it."""
        return EarlierRun(self.settings["batch_size"], self.settings["world_size"], self.position.batch)

    @property
    def original(self) -> SavedState:
        """The last state of its epoch's first run."""
        if not self.earlier or self.original_data is None:
            return self
        batch_size, world_size, batch = self.earlier[0]
        settings = {**self.settings, "batch_size": batch_size, "world_size": world_size}
        position = Position(self.position.epoch, batch)
        return replace(self, position=position, settings=settings, data=self.original_data, earlier=())

    def has_sizes(self, batch_size: int, world_size: int) -> bool:
        return self.run[:2] == (batch_size, world_size)

    @property
    def has_rounds(self) -> bool:
        """Whether it is of a mix whose sources are shuffled in rounds, and do not take fixed turns."""
        return "rounds" in self.data


def are_within_limits(earlier: Sequence[EarlierRun]) -> bool:
    return len(earlier) <= MOST_EARLIER_RUNS and sum(run.world_size for run in earlier) <= MOST_EARLIER_RANKS


def parse_runs(value: object) -> tuple[EarlierRun, ...] | None:
    """The earlier runs in a state or a request, or None unless they are sound lists of three numbers."""
    if not isinstance(value, list | tuple) or not all(isinstance(run, list | tuple) and len(run) == 3 for run in value):
        return None
    runs = tuple(EarlierRun(*run) for run in value)
    are_numbers = all(type(number) is int and 0 <= number < 1 << 53 for run in runs for number in run)
    return runs if are_numbers and all(run.batch_size and run.world_size for run in runs) else None


def describe(plan: Plan) -> dict[str, Any]:
    """The entries of a state that are the same at every step: the settings, the data, and what was left out."""
    mixture, settings = plan.job_spec.mixture, plan.job_spec.settings
    components = list(map(_describe_component, plan.components))
    data = components[0]
    if mixture.counts is not None:
        sources = _digest(json.dumps([components, mixture.counts]).encode())
        data = {"layout": "mix", "samples": len(mixture), "fields": components[0]["fields"], "sources": sources}
    if mixture.is_draw:
        data = components[0] | {"samples": len(mixture), "drawn_from": components[0]["samples"]}
    order = plan.order
    if isinstance(order, BucketedOrder):
        data["bucket_by"] = _digest(np.ascontiguousarray(order.values, "<f8").data)
        order = order.unbucketed
    if isinstance(order, MixedOrder) and order.shuffles_rounds:
        data["rounds"] = "shuffled"
    described = _describe_settings(settings)
    if plan.job_spec.read_size:
        described["read_size"] = plan.job_spec.read_size
    return {"settings": described, "data": data, "left_out": sorted(mixture.left_out)}


def differs_in_rounds(state: SavedState, description: Mapping[str, Any]) -> bool:
    """Whether a loader must change how its mix's sources take turns, to give the samples that followed a state."""
    return state.has_rounds != ("rounds" in description["data"])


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


def _describe_component(component: ComponentPlan) -> dict[str, Any]:
    """A state's description of one selection: its layout, sizes and fields, and digests of what sets its order."""
    selection, order = component.selection, component.order
    sample_index, used_shards = selection.sample_set.sample_index, selection.shards
    paths = [sample_index.shards.paths[shard] for shard in used_shards.tolist()]
    # Names are relative to the folder of the files in use, so that a file that was left out cannot change them.
    names = relative_paths(paths, common_folder(paths))
    groups = [sample_index.shards.groups[shard] for shard in used_shards.tolist()]
    names = [f"{name}:{group}" if group else name for name, group in zip(names, groups, strict=True)]
    starts = starts_of(sample_index.locator.counts[used_shards])
    fields = dict.fromkeys(
        f"{field.name} {_spec_text(field.spec)}{_steps_text(field)}" for field in selection.sample_set.fields
    )
    data = {
        "layout": layout_text(sample_index.locator.layout),
        "samples": len(selection),
        "files": len(set(paths)),
        "fields": "; ".join(fields),
        "shards": _digest("\0".join(names).encode(errors="surrogateescape"), _bytes(starts)),
        "blocks": None if order.blocks is None else _digest(_bytes(order.blocks)),
    }
    if isinstance(locator := sample_index.locator, EpisodeLocator):
        data["episodes"] = _digest(_bytes(locator.lengths_in(used_shards)), _bytes(np.array(locator.window_reach)))
    if len(selection) < starts[-1] or order.arrangement is not None:
        data["selection"] = _selection_digest(selection, arranged=order.arrangement is not None)
    if selection.draw is not None:
        weights = selection.draw.weights_of(selection.numbers)
        data["draw"] = "no weights" if weights is None else _digest(np.ascontiguousarray(weights, "<f8").data)
    return data


def layout_text(layout: ResolvedLayout) -> str:
    """A layout as states and reports name it. A new argument must appear only where it is not at its default."""
    if isinstance(layout, Groups):
        return f"Groups(path={layout.path!r})"
    if isinstance(layout, Windows):
        text = f"length={layout.length}, stride={layout.stride}, within={layout.within!r}, pad={layout.pad!r}"
        added = {"across_files": layout.across_files, "axis": layout.axis, "lengths": layout.lengths}
        return f"Windows({text}{''.join(f', {name}={value!r}' for name, value in added.items() if value)})"
    if isinstance(layout, Patches):
        text = "" if layout.within is None else f", within={layout.within!r}"
        return f"Patches(shape={layout.shape}, stride={layout.stride}{text}{', pad=True' if layout.pad else ''})"
    assert isinstance(layout, str), f"{type(layout).__name__} has no text for saved states."
    return layout


def _spec_text(spec: ArraySpec) -> str:
    """A field's shape and type as states have them. Messages have their own wording, which may change."""
    shape = "(varying shape)" if spec.shape is None else str(spec.shape)
    if spec.dtype is None:
        return f"{shape} of any type"
    return f"{shape} {'text' if spec.dtype == TEXT else spec.dtype}"


def _steps_text(field: BoundField) -> str:
    """A field's steps that the first release lacks, so that a loader without them refuses the state."""
    processing = field.processing
    scaling = processing.scaled_like or (processing.standardize if processing.standardize in ("minmax", "file") else "")
    steps = filter(
        None,
        [
            field.conversion,
            field.decoding and f"decode={field.decoding}",
            "" if field.where is None else f"where={field.where}",
            scaling and f"standardize={scaling}",
        ],
    )
    return "".join(f" {step}" for step in (*steps, *map(repr, field.processing.ops)))


def _selection_digest(selection: Selection, *, arranged: bool) -> str:
    """A digest of which samples are selected and, if `arranged`, of the order that the user gave them in.

    It is cached, since it takes a pass over the selection and a server needs it for every client.
    """
    digests = _selection_digests.setdefault(selection, {})
    if arranged not in digests:
        in_used_shards = selection.sample_set.sample_index.samples_of(selection.shards)
        runs = selection.numbers.ranks_in(in_used_shards)
        arrangement = _bytes(selection.arrangement) if arranged and selection.arrangement is not None else b""
        digests[arranged] = _digest(_bytes(runs.firsts), _bytes(runs.run_offsets), arrangement)
    return digests[arranged]


def _bytes(numbers: Integers) -> memoryview:
    return np.ascontiguousarray(numbers, "<i8").data


def _digest(*contents: Bytes) -> str:
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content)
    return digest.hexdigest()[:16]


def save(
    description: Mapping[str, Any], position: Position, failed: int, resized: ResizedEpoch | None = None
) -> dict[str, Any]:
    """A state that is ready for JSON, from what `describe` gave, a position and its epoch's count of failed samples."""
    cursor = {"version": VERSION, "epoch": position.epoch, "batch": position.batch, "failed": failed}
    sections = {key: section.copy() for key, section in description.items()}
    if resized is not None and resized.has(position):
        sections["settings"][_EARLIER] = {"runs": list(map(list, resized.earlier)), "data": dict(resized.original_data)}
    return cursor | sections


def parse(state: object) -> SavedState:
    """Read a state that `save` made. Raises `ConfigError` if it is no state, is of another version or is damaged."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ConfigError(f"This is not a state from state_dict(): {state!r:.200}")
    if state["version"] != VERSION:
        raise ConfigError(
            f"The state has format version {state['version']!r}, and this tensorgen reads version {VERSION}. "
            "Upgrade tensorgen to load it."
        )
    expected_types = {
        "epoch": int,
        "batch": int,
        "failed": int,
        "settings": Mapping,
        "data": Mapping,
        "left_out": list,
    }
    for key, expected_type in expected_types.items():
        value = state.get(key)
        if not isinstance(value, expected_type) or isinstance(value, bool) or (isinstance(value, int) and value < 0):
            raise ConfigError(f"The state is damaged: its {key!r} is {value!r:.200}.")
    left_out, settings = frozenset(map(str, state["left_out"])), dict(state["settings"])
    earlier = settings.pop(_EARLIER, {"runs": [], "data": {}})
    runs = parse_runs(earlier.get("runs")) if isinstance(earlier, Mapping) else None
    if runs is None or not isinstance(earlier.get("data"), Mapping):
        raise ConfigError(f"The state is damaged: its {_EARLIER!r} is {earlier!r:.200}.")
    if not parse_runs([(settings.get("batch_size"), settings.get("world_size"), 0)]):
        raise ConfigError(f"The state is damaged: its 'settings' is {settings!r:.200}.")
    position = Position(state["epoch"], state["batch"])
    return SavedState(position, state["failed"], settings, state["data"], left_out, runs, earlier["data"])


def require_fit(state: SavedState, description: Mapping[str, Any], batches: int, left_out: Mapping[str, Fault]) -> None:
    """Raise `ConfigError`, listing every difference, unless a state was saved with the same data and settings.

    `description`, `batches` (in an epoch) and `left_out` are those of the loader that is to resume it.
    """
    differences = [
        f"{_LABELS.get(key, key)}: {saved.get(key)!r} in the state, {present.get(key)!r} here"
        for saved, present in ((state.settings, description["settings"]), (state.data, description["data"]))
        for key in {**present, **saved}
        if saved.get(key) != present.get(key)
    ]
    if differences:
        newly_left_out = [fault for name, fault in left_out.items() if name not in state.left_out]
        differences += [f"in use then, but left out now: {fault}" for fault in newly_left_out[:3]]
        raise ConfigError(
            "The state does not fit this loader, so the run would not go on as it was:\n  "
            + "\n  ".join(differences)
            + "\nUse the same files and settings, or call set_epoch(n) to go on with different ones."
        )
    if state.position.batch >= batches:
        raise ConfigError(f"The state is at batch {state.position.batch}, but an epoch has {batches}.")
