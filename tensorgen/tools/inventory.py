"""The job that lists every dataset of some files. Children that are alike are listed as one, under `*`."""

from __future__ import annotations

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import h5py
from h5py import h5d, h5g, h5l, h5o

from tensorgen.faults import (
    READ_ERRORS,
    Cause,
    Fault,
    FaultKind,
    cause_of,
)
from tensorgen.hdf5.describe import grid_of
from tensorgen.hdf5.links import filter_pipeline
from tensorgen.hdf5.repacked import IDS, MARK, SAMPLES
from tensorgen.hdf5.scan import visit
from tensorgen.storage.base import FileVersion
from tensorgen.tools.attributes import AttributeValue, names_of, value_of
from tensorgen.util.arrays import Shape
from tensorgen.util.progress import ProgressBar
from tensorgen.util.text import natural_key
from tensorgen_workers.engine import Engine
from tensorgen_workers.job import Context

#: In a name, stands for each of a group's children. HDF5's own names cannot be empty.
EACH = ""
#: Why something is not listed, though the file may be sound.
_DANGLING = Cause(FaultKind.NOT_FOLLOWED, "it is a link that leads nowhere")
_TOO_FAR = Cause(FaultKind.NOT_FOLLOWED, "it has too many links, or too deep, to follow them all")

_FILTERS = {1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "nbit", 6: "scaleoffset", 32000: "lzf"}
_FILTERS |= {32001: "blosc", 32004: "lz4", 32008: "bitshuffle", 32015: "zstd", 32026: "blosc2"}
_DEEPEST, _MOST_LINKS = 32, 200_000
_MANY_GROUPS, _MANY_DATASETS = 8, 1000
_CHILDREN_OF_ALL_FILES, _LEAST_CHILDREN = 2000, 20

Name = tuple[str, ...]


class DatasetVariant(NamedTuple):
    #: None for a dataset with no values at all.
    shape: Shape | None
    dtype: str
    chunks: Shape | None
    filters: str
    #: The names of an enum's values.
    enum: tuple[tuple[str, int], ...] = ()


@dataclass
class DatasetSummary:
    """One name, in every file."""

    #: How many datasets have each variant, and the first file that has it.
    variants: Counter[DatasetVariant] = field(default_factory=Counter)
    examples: dict[DatasetVariant, str] = field(default_factory=dict)
    #: The files that have it, each with the length of its first axis there, or None if it has none.
    files: dict[str, int | None] = field(default_factory=dict)
    #: Under `*`, these are scaled up from the children that were looked at.
    size: float = 0
    stored_size: float = 0
    #: The attributes that all of its datasets have, with one value.
    constants: dict[str, AttributeValue] = field(default_factory=dict)
    #: By file, how many chunks were never written. A contiguous dataset counts as one.
    unwritten: Counter[str] = field(default_factory=Counter)

    @property
    def usual(self) -> DatasetVariant:
        return self.variants.most_common(1)[0][0]

    def add(self, other: DatasetSummary) -> None:
        self.variants.update(other.variants)
        for variant, path in other.examples.items():
            self.examples.setdefault(variant, path)
        self.files |= other.files
        self.size += other.size
        self.stored_size += other.stored_size
        self.constants = {name: value for name, value in self.constants.items() if other.constants.get(name) == value}
        self.unwritten.update(other.unwritten)


@dataclass
class Inventory:
    datasets: dict[Name, DatasetSummary] = field(default_factory=dict)
    #: For each group whose children are listed as one: how many it has, and how many were looked at.
    children: Counter[Name] = field(default_factory=Counter)
    looked_at: Counter[Name] = field(default_factory=Counter)
    #: The groups whose children are listed by name, and those that `tensorgen repack` marked as holding samples.
    unfolded: set[Name] = field(default_factory=set)
    marked: set[Name] = field(default_factory=set)
    #: Each with the group or the dataset that has it.
    attributes: set[tuple[Name, str]] = field(default_factory=set)
    files: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def add(self, other: Inventory) -> None:
        for name, theirs in other.datasets.items():
            if (ours := self.datasets.setdefault(name, theirs)) is not theirs:
                ours.add(theirs)
        self.children.update(other.children)
        self.looked_at.update(other.looked_at)
        self.unfolded |= other.unfolded
        self.marked |= other.marked
        self.attributes |= other.attributes
        self.files += other.files
        self.faults += other.faults


@dataclass(frozen=True)
class WalkLimits:
    """How much of each file to look at."""

    #: Whether to look at every child of a group whose children are alike, and not at a spread of them.
    thorough: bool = False
    #: The children of these groups are listed as one, whatever they look like.
    forced: frozenset[Name] = frozenset()
    #: Whether a sample is known to be a row or a file. Then only a crowd of children is listed as one.
    flat: bool = False
    #: If given, nothing but these datasets and the groups above them.
    only: frozenset[Name] | None = None


def name_of(path: str) -> Name:
    return tuple(step for step in path.split("/") if step not in ("", "."))


def shown(name: Name) -> str:
    return "/".join(step or "*" for step in name)


def attribute_shown(holder: Name, attribute: str) -> str:
    return f"{shown(holder)}@{attribute}" if holder else attribute


def take_inventory(engine: Engine, files: list[str], limits: WalkLimits) -> Inventory:
    children = None if limits.thorough else max(_CHILDREN_OF_ALL_FILES // len(files), _LEAST_CHILDREN)
    step = min(max(len(files) // (8 * max(engine.size, 1)), 1), 64)
    engine.load(_InventoryJob())
    while True:
        tasks = [engine.submit((files[low : low + step], children, limits)) for low in range(0, len(files), step)]
        whole = Inventory()
        with ProgressBar("Looking into the files", lambda whole=whole: (len(whole.files), len(files))) as bar:  # type: ignore[misc]
            for task in tasks:
                whole.add(engine.wait(task))
                task.result = None
                bar.tick()
        # A file with a single child did not see that it is one of a kind.
        missed = whole.unfolded.intersection(whole.children)
        if limits.forced >= missed:
            return whole
        limits = replace(limits, forced=limits.forced | missed)


class _InventoryJob:
    def run(self, task: tuple[list[str], int | None, WalkLimits], context: Context) -> Inventory:
        paths, children, limits = task
        whole = Inventory()
        for number, path in enumerate(paths):
            found = visit(path, number, context, partial(_walk_file, path, children, limits, context))
            whole.add(Inventory(faults=[found]) if isinstance(found, Fault) else found)
        return whole

    def confirm(self) -> bool:
        return True

    def close(self) -> None:
        """It leaves nothing open."""


def _walk_file(
    path: str, children: int | None, limits: WalkLimits, context: Context, file: h5py.File, _: FileVersion
) -> Inventory:
    return _FileWalk(path, file, children, limits, context).found


class _FileWalk:
    def __init__(self, path: str, file: h5py.File, children: int | None, limits: WalkLimits, context: Context) -> None:
        self.found = Inventory(files=[path])
        self._path = path
        self._most_children = children
        self._limits = limits
        self._wanted = {name[:depth] for name in limits.only or () for depth in range(len(name) + 1)}
        self._context = context
        self._links = _MOST_LINKS
        self._entered: set[int] = set()
        self._enter(h5g.open(file.id, b"/"), (), 1.0, [], "")

    def _enter(self, group: h5g.GroupID, name: Name, weight: float, above: list[int], path: str) -> None:
        if (identity := hash(group)) in above:
            return
        # Links that lead to one group in many ways can make a small file endless, so a thorough walk counts those.
        names, counted = _names(group), identity in self._entered or not self._limits.thorough
        self._entered.add(identity)
        if len(above) >= _DEEPEST or (counted and self._links < 0):
            self._fault(path, _TOO_FAR)
            return
        attributes = names_of(group)
        if name == (SAMPLES,) and MARK in attributes:
            attributes.remove(MARK)
            self.found.marked.add(name)
        self.found.attributes.update((name, each) for each in attributes)
        alike = bool(names) and self._is_folded(group, name, names)
        # As for a loader, a dataset among groups that are samples is no sample itself.
        contents = list(_contents(group, _spread(names))) if alike else []
        of_groups = alike and 2 * contents.count(None) <= len(contents)
        if alike:
            count = min(len(names), self._most_children or len(names))
            self.found.children[name] += len(names)
            self.found.looked_at[name] += count
            names, weight = [names[n * len(names) // count] for n in range(count)], weight * len(names) / count
        elif names and EACH not in name:
            self.found.unfolded.add(name)
        for child in names:
            below = (*name, EACH if alike else child)
            if self._limits.only is not None and below not in self._wanted:
                continue
            self._links -= counted
            if counted and self._links < 0:
                self._fault(path or "/", _TOO_FAR)
                return
            self._context.beat()
            link, place = child.encode(errors="surrogateescape"), posixpath.join(path, child)
            try:
                member = _open(group, link)
                if member is None:
                    self._fault(place, _DANGLING)
                elif isinstance(member, h5g.GroupID):
                    self._enter(member, below, weight, [*above, identity], place)
                elif isinstance(member, h5d.DatasetID) and of_groups:
                    self.found.children[name] -= 1
                    self.found.looked_at[name] -= 1
                    self._note(member, (*name, child), 1.0)
                elif isinstance(member, h5d.DatasetID):
                    self._note(member, below, weight)
            except READ_ERRORS as error:
                self._fault(place, cause_of(error))

    def _is_folded(self, group: h5g.GroupID, name: Name, names: list[str]) -> bool:
        limits = self._limits
        if name in limits.forced:
            return True
        if limits.only is not None or EACH in name or (limits.flat and len(names) <= _MANY_DATASETS):
            return False
        return name in self.found.marked or _are_alike(group, names)

    def _fault(self, place: str, cause: Cause) -> None:
        self.found.faults.append(Fault(self._path, place, None, cause))

    def _note(self, dataset: h5d.DatasetID, name: Name, weight: float) -> None:
        creation, dtype, shape = dataset.get_create_plist(), dataset.dtype, dataset.shape
        filters = [_FILTERS.get(code, f"filter {code}") for code, *_ in filter_pipeline(creation)]
        layout = creation.get_layout()
        variant = DatasetVariant(
            None if shape is None else shape + dtype.shape,
            _type_name(dtype.base),
            creation.get_chunk() if layout == h5d.CHUNKED else None,
            "+".join(filters) or ("virtual" if layout == h5d.VIRTUAL else ""),
            tuple(sorted((h5py.check_enum_dtype(dtype.base) or {}).items())),
        )
        size, stored = 0 if shape is None else math.prod(shape) * dtype.itemsize, dataset.get_storage_size()
        unwritten = int(layout == h5d.CONTIGUOUS and bool(size) and not stored)
        if size and variant.chunks and all(variant.chunks):
            unwritten = math.prod(grid_of(shape, variant.chunks)) - dataset.get_num_chunks()
        attributes, summary = names_of(dataset), self.found.datasets.get(name)
        self.found.attributes.update((name, each) for each in attributes if name != (IDS,))
        if summary is None:
            summary = self.found.datasets[name] = DatasetSummary(files={self._path: (variant.shape or (None,))[0]})
            summary.constants = {each: value for each in attributes if (value := value_of(dataset, each))}
        else:
            summary.constants = {each: v for each, v in summary.constants.items() if value_of(dataset, each) == v}
        summary.variants[variant] += 1
        summary.examples.setdefault(variant, self._path)
        summary.size += weight * size
        summary.stored_size += weight * stored
        if unwritten > 0:
            summary.unwritten[self._path] += unwritten


def _open(group: h5g.GroupID, link: bytes) -> Any:
    """None for a soft or an external link that leads nowhere."""
    try:
        return h5o.open(group, link)
    except READ_ERRORS:
        if group.links.get_info(link).type == h5l.TYPE_HARD:
            raise
        return None


def _spread(names: list[str]) -> list[str]:
    return names[:: max(len(names) // 16, 1)]


def _names(group: h5g.GroupID) -> list[str]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return sorted((name.decode(errors="surrogateescape") for name in names), key=natural_key)


def _are_alike(group: h5g.GroupID, names: list[str]) -> bool:
    """Whether its children look like samples or episodes, and not like fields or like `train` and `test`."""
    numbered = all(re.search(r"\d", name) for name in names)
    if len(names) < 2 or not (numbered or len(names) > _MANY_GROUPS):
        return False
    contents = list(_contents(group, _spread(names)))
    if all(each is None for each in contents):
        patterns = {re.sub(r"\d+", "0", name) for name in names}
        return len(names) > _MANY_DATASETS or (len(names) > 4 * _MANY_GROUPS and len(patterns) == 1)
    commonest, count = Counter(contents).most_common(1)[0]
    return bool(commonest) and 2 * count > len(contents)


def _contents(group: h5g.GroupID, names: list[str]) -> Iterator[tuple[str, ...] | None]:
    for name in names:
        try:
            member = h5o.open(group, name.encode(errors="surrogateescape"))
        except READ_ERRORS:
            continue
        yield tuple(_names(member)) if isinstance(member, h5g.GroupID) else None


def _type_name(dtype: Any) -> str:
    if h5py.check_string_dtype(dtype):
        return "text" if dtype.hasobject else "bytes"
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return f"vlen {element.name}"
    if dtype.hasobject:
        return "mixed records" if dtype.names else "references"
    return "records" if dtype.names else str(dtype.name)
