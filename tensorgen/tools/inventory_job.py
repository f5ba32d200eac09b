"""Taking an inventory: the job with which workers walk through files, and the rules for which groups to fold."""

from __future__ import annotations

import contextlib
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import h5py
from h5py import h5d, h5g, h5l, h5o

from tensorgen.faults import READ_ERRORS, Cause, Fault, FaultKind, cause_of
from tensorgen.hdf5.catalog import plain_type_name
from tensorgen.hdf5.describe import grid_of
from tensorgen.hdf5.library_errors import newer_format
from tensorgen.hdf5.links import filter_pipeline
from tensorgen.hdf5.meaning import FoundObject
from tensorgen.hdf5.metadata_prefetch import with_prefetch
from tensorgen.hdf5.repacked import IDS, MARK, SAMPLES
from tensorgen.hdf5.scan import visit
from tensorgen.storage.base import FileVersion
from tensorgen.storage.remote.scope import task_scope
from tensorgen.tools.attributes import attribute_names, attribute_value
from tensorgen.tools.file_formats import format_of
from tensorgen.tools.interpretation import Composite, Interpretation, composite_of, interpret_dataset
from tensorgen.tools.inventory import EACH, DatasetSummary, DatasetVariant, Inventory, Name, WalkLimits
from tensorgen.util.arrays import Shape
from tensorgen.util.progress import ProgressBar
from tensorgen.util.text import natural_key
from tensorgen_workers.engine import Engine
from tensorgen_workers.job import Context

#: Why something is not listed, though the file may be sound.
_DANGLING = Cause(FaultKind.NOT_FOLLOWED, "it is a link that leads nowhere")
_TOO_FAR = Cause(FaultKind.NOT_FOLLOWED, "it has too many links, or too deep, to follow them all")

_FILTERS = {1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "nbit", 6: "scaleoffset", 32000: "lzf"}
_FILTERS |= {32001: "blosc", 32004: "lz4", 32008: "bitshuffle", 32015: "zstd", 32026: "blosc2"}
# A walk goes no deeper than this into a file, and follows no more links than this.
_DEEPEST = 32
_MOST_LINKS = 200_000
# Past these numbers, children may be folded whatever their names.
_MANY_GROUPS = 8
_MANY_DATASETS = 1000
# Unless a walk is thorough, it looks at so many children of a folded group in all, but at least so many in each file.
_CHILDREN_OF_ALL_FILES = 2000
_LEAST_CHILDREN = 20
# What a dataset stands for is asked of so many children of a folded group in each file.
_MOST_READINGS = 32


def take_inventory(engine: Engine, files: list[str], limits: WalkLimits) -> Inventory:
    """Have the engine's workers walk the files, and return their inventories merged into one."""
    most_children = None if limits.thorough else max(_CHILDREN_OF_ALL_FILES // len(files), _LEAST_CHILDREN)
    files_a_task = min(max(len(files) // (8 * max(engine.size, 1)), 1), 64)
    engine.load(_InventoryJob())
    while True:
        inventory = _walk_files(engine, files, files_a_task, most_children, limits)
        # A file in which a group has a single child cannot tell that it should be folded, as it is in other files.
        partly_folded = inventory.unfolded.intersection(inventory.children)
        if limits.always_folded >= partly_folded:
            return inventory
        limits = replace(limits, always_folded=limits.always_folded | partly_folded)


def _walk_files(
    engine: Engine, files: list[str], files_a_task: int, most_children: int | None, limits: WalkLimits
) -> Inventory:
    tasks = [
        engine.submit((files[low : low + files_a_task], most_children, limits))
        for low in range(0, len(files), files_a_task)
    ]
    inventory = Inventory()
    with ProgressBar("Looking into the files", lambda: (len(inventory.files), len(files))) as bar:
        for task in tasks:
            inventory.add(engine.wait(task))
            task.result = None
            bar.tick()
    return inventory


class _InventoryJob:
    """The job that workers run for `take_inventory`. A task is some files, and its result is their inventory."""

    def run(self, task: tuple[list[str], int | None, WalkLimits], context: Context) -> Inventory:
        paths, most_children, limits = task
        inventory = Inventory()
        with task_scope(context):
            for number in with_prefetch(paths):
                path = paths[number]
                result = visit(path, number, context, partial(_walk_file, path, most_children, limits, context))
                inventory.add(Inventory(faults=[result]) if isinstance(result, Fault) else result)
        return inventory

    def confirm(self) -> bool:
        return True

    def close(self) -> None:
        """Do nothing, since no file stays open between tasks."""


def _walk_file(
    path: str, most_children: int | None, limits: WalkLimits, context: Context, file: h5py.File, _: FileVersion
) -> Inventory:
    return _FileWalk(path, file, most_children, limits, context).inventory


class _FileWalk:
    """A walk through one open file, in a worker. Making it does the walk, and leaves the result in `inventory`.

    What cannot be read or followed becomes a fault in the inventory, and the walk goes on.
    """

    def __init__(
        self, path: str, file: h5py.File, most_children: int | None, limits: WalkLimits, context: Context
    ) -> None:
        self.inventory = Inventory(files=[path])
        self._path = path
        #: How many children of a folded group to look at, or None for all.
        self._most_children = most_children
        self._limits = limits
        #: The datasets of `limits.only`, and every group above them.
        self._wanted: set[Name] = set()
        if limits.only is not None:
            self._wanted = {name[:depth] for name in limits.only for depth in range(len(name) + 1)}
        self._context = context
        self._links_left = _MOST_LINKS
        self._visited_groups: set[int] = set()
        self._file = file
        root = h5g.open(file.id, b"/")
        self._format = format_of(file, _child_names(root))
        if self._format is not None:
            self.inventory.formats[self._format] += 1
            self._limits = replace(limits, flat=limits.flat or self._format.has_rows)
        self._walk_group(root, (), 1.0, [], "")

    def _walk_group(self, group: h5g.GroupID, name: Name, weight: float, ancestors: list[int], path: str) -> None:
        """Add a group, and all that lies below it, to the inventory.

        `name` is what the inventory calls the group, and `path` is its real path. `weight` is how many groups it stands
        for, where only some children of a folded group are looked at. `ancestors` identifies the groups above it.
        """
        identity = hash(group)
        if identity in ancestors:
            return
        children = _child_names(group)
        # Links that lead to one group in many ways can make a small file endless, so even a thorough walk counts those.
        counts_links = identity in self._visited_groups or not self._limits.thorough
        self._visited_groups.add(identity)
        if len(ancestors) >= _DEEPEST or (counts_links and self._links_left < 0):
            self._add_fault(path, _TOO_FAR)
            return
        attributes = self._add_group_attributes(group, name)
        is_composite = bool(name and (attributes or self._format)) and self._add_composite(
            FoundObject(self._file, path, None, frozenset(attributes), is_group=True), name, weight
        )
        is_folded = bool(children) and not is_composite and self._is_folded(group, name, children)
        # As for a loader, a dataset among groups that are samples is no sample itself.
        samples_are_groups = is_folded and _are_mostly_groups(group, children)
        if is_folded:
            total = len(children)
            count = min(total, self._most_children or total)
            self.inventory.children[name] += total
            self.inventory.looked_at[name] += count
            children = [children[number * total // count] for number in range(count)]
            weight = weight * total / count
        elif children and EACH not in name:
            self.inventory.unfolded.add(name)
        for child in children:
            child_name = (*name, EACH if is_folded else child)
            if self._limits.only is not None and child_name not in self._wanted:
                continue
            if counts_links:
                self._links_left -= 1
                if self._links_left < 0:
                    self._add_fault(path or "/", _TOO_FAR)
                    return
            self._context.beat()
            link = child.encode(errors="surrogateescape")
            child_path = posixpath.join(path, child)
            try:
                target = _follow_link(group, link)
                if target is None:
                    self._add_fault(child_path, _DANGLING)
                elif isinstance(target, h5g.GroupID):
                    self._walk_group(target, child_name, weight, [*ancestors, identity], child_path)
                elif isinstance(target, h5d.DatasetID) and samples_are_groups:
                    self.inventory.children[name] -= 1
                    self.inventory.looked_at[name] -= 1
                    self._add_dataset(target, (*name, child), 1.0, child_path)
                elif isinstance(target, h5d.DatasetID):
                    self._add_dataset(target, child_name, weight, child_path)
            except READ_ERRORS as error:
                self._add_fault(child_path, newer_format(error) or cause_of(error))

    def _add_group_attributes(self, group: h5g.GroupID, name: Name) -> list[str]:
        """Add the names of a group's attributes, and return them."""
        attributes = attribute_names(group)
        if name == (SAMPLES,) and MARK in attributes:
            attributes.remove(MARK)
            self.inventory.marked.add(name)
        self.inventory.attributes.update((name, attribute) for attribute in attributes)
        return attributes

    def _add_composite(self, found: FoundObject, name: Name, weight: float) -> bool:
        """Add an object that a field reads as one with other datasets, and return whether it is such."""
        composite: Composite | None = None
        with contextlib.suppress(*READ_ERRORS):  # What is damaged is listed as it is stored.
            composite = composite_of(found, self._format)
        if composite is None:
            return False
        variant = DatasetVariant(composite.shape, _type_name(composite.dtype), None, "")
        new = DatasetSummary(files={self._path: composite.shape[0] if composite.shape else None})
        summary = self.inventory.composites.setdefault(name, new)
        summary.variants[variant] += 1
        summary.examples.setdefault(variant, self._path)
        summary.interpretations.setdefault(composite.interpretation, self._path)
        summary.size += weight * math.prod(composite.shape) * composite.dtype.itemsize
        return True

    def _add_interpretation(self, summary: DatasetSummary, found: FoundObject, shape: Shape | None) -> None:
        interpretation = Interpretation()
        with contextlib.suppress(*READ_ERRORS):  # It is for `check` to find what is damaged.
            if shape is not None:
                interpretation = interpret_dataset(found, shape, self._format)
        summary.interpretations.setdefault(interpretation, self._path)

    def _is_folded(self, group: h5g.GroupID, name: Name, children: list[str]) -> bool:
        """Whether to list the group's children as one."""
        limits = self._limits
        if name in limits.always_folded:
            return True
        if limits.only is not None or EACH in name or (limits.flat and len(children) <= _MANY_DATASETS):
            return False
        return name in self.inventory.marked or _are_alike(group, children)

    def _add_fault(self, path: str, cause: Cause) -> None:
        self.inventory.faults.append(Fault(self._path, path, None, cause))

    def _add_dataset(self, dataset: h5d.DatasetID, name: Name, weight: float, path: str) -> None:
        """Add a dataset to the summary of its name. Its sizes count `weight` times."""
        creation = dataset.get_create_plist()
        dtype, shape = dataset.dtype, dataset.shape
        filters = [_FILTERS.get(code, f"filter {code}") for code, *_ in filter_pipeline(creation)]
        layout = creation.get_layout()
        variant = DatasetVariant(
            shape=None if shape is None else shape + dtype.shape,
            dtype=_type_name(dtype.base),
            chunks=creation.get_chunk() if layout == h5d.CHUNKED else None,
            filters="+".join(filters) or ("virtual" if layout == h5d.VIRTUAL else ""),
            enum=tuple(sorted((h5py.check_enum_dtype(dtype.base) or {}).items())),
        )
        size = 0 if shape is None else math.prod(shape) * dtype.itemsize
        stored_size = dataset.get_storage_size()
        unwritten = 0
        if size and variant.chunks and all(variant.chunks):
            unwritten = math.prod(grid_of(shape, variant.chunks)) - dataset.get_num_chunks()
        elif size and layout == h5d.CONTIGUOUS and not stored_size:
            unwritten = 1
        attributes = attribute_names(dataset)
        if name != (IDS,):
            self.inventory.attributes.update((name, attribute) for attribute in attributes)
        summary = self.inventory.datasets.get(name)
        if summary is None:
            rows = variant.shape[0] if variant.shape else None
            summary = self.inventory.datasets[name] = DatasetSummary(files={self._path: rows})
            values = {attribute: attribute_value(dataset, attribute) for attribute in attributes}
            summary.constants = {attribute: value for attribute, value in values.items() if value is not None}
        else:
            summary.constants = {
                attribute: value
                for attribute, value in summary.constants.items()
                if attribute_value(dataset, attribute) == value
            }
        if summary.variants.total() < _MOST_READINGS:
            found = FoundObject(self._file, path, dtype, frozenset(attributes))
            self._add_interpretation(summary, found, shape)
            self._add_composite(found, name, weight)
        summary.variants[variant] += 1
        summary.examples.setdefault(variant, self._path)
        summary.size += weight * size
        summary.stored_size += weight * stored_size
        if unwritten > 0:
            summary.unwritten[self._path] += unwritten


def _follow_link(group: h5g.GroupID, link: bytes) -> Any:
    """Open what a link leads to. Return None for a soft or an external link that leads nowhere."""
    try:
        return h5o.open(group, link)
    except READ_ERRORS:
        if group.links.get_info(link).type == h5l.TYPE_HARD:
            raise
        return None


def _spread(names: list[str]) -> list[str]:
    """Return a few of the names, evenly spaced, or all if there are under 32."""
    return names[:: max(len(names) // 16, 1)]


def _child_names(group: h5g.GroupID) -> list[str]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return sorted((name.decode(errors="surrogateescape") for name in names), key=natural_key)


def _are_mostly_groups(group: h5g.GroupID, children: list[str]) -> bool:
    contents = list(_contents_of_children(group, _spread(children)))
    return 2 * contents.count(None) <= len(contents)


def _are_alike(group: h5g.GroupID, children: list[str]) -> bool:
    """Whether a group's children look like samples or episodes, and not like fields or like `train` and `test`."""
    are_numbered = all(re.search(r"\d", child) for child in children)
    if len(children) < 2 or not (are_numbered or len(children) > _MANY_GROUPS):
        return False
    contents = list(_contents_of_children(group, _spread(children)))
    are_datasets = all(names is None for names in contents)
    if are_datasets:
        patterns = {re.sub(r"\d+", "0", child) for child in children}
        return len(children) > _MANY_DATASETS or (len(children) > 4 * _MANY_GROUPS and len(patterns) == 1)
    # Groups are alike if most of them hold the same names.
    commonest, count = Counter(contents).most_common(1)[0]
    return bool(commonest) and 2 * count > len(contents)


def _contents_of_children(group: h5g.GroupID, names: list[str]) -> Iterator[tuple[str, ...] | None]:
    """For each of these children that can be opened, yield the names within it, or None if it is no group."""
    for name in names:
        try:
            target = h5o.open(group, name.encode(errors="surrogateescape"))
        except READ_ERRORS:
            continue
        yield tuple(_child_names(target)) if isinstance(target, h5g.GroupID) else None


def _type_name(dtype: Any) -> str:
    """Return the short name that reports give a type."""
    if not dtype.hasobject:
        return plain_type_name(dtype)
    if h5py.check_string_dtype(dtype):
        return "text"
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return f"vlen {element.name}"
    return "mixed records" if dtype.names else "references"
