"""The job that lists every dataset of some files. Children that are alike are listed as one, under `*`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import h5py
from h5py import h5d, h5g, h5o

from tensorgen.errors import Fault
from tensorgen.hdf5.files import READ_ERRORS, explain
from tensorgen.hdf5.index import Shape
from tensorgen.hdf5.links import pipeline
from tensorgen.hdf5.lookup import natural_key
from tensorgen.hdf5.scan import visit
from tensorgen.progress import ProgressBar
from tensorgen_workers.engine import Engine
from tensorgen_workers.job import Context

#: In a name, stands for each of a group's children. HDF5's own names cannot be empty.
EACH = ""

_FILTERS = {1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "nbit", 6: "scaleoffset", 32000: "lzf"}
_FILTERS |= {32001: "blosc", 32004: "lz4", 32008: "bitshuffle", 32015: "zstd", 32026: "blosc2"}
_DEEPEST, _MOST_LINKS = 32, 200_000
_MANY_GROUPS, _MANY_DATASETS = 8, 1000
_CHILDREN_OF_ALL_FILES, _LEAST_CHILDREN = 2000, 20

Name = tuple[str, ...]


class Variant(NamedTuple):
    #: None for a dataset with no values at all.
    shape: Shape | None
    dtype: str
    chunks: Shape | None
    filters: str


@dataclass
class Listing:
    """One name, in every file."""

    #: How many datasets have each variant, and the first file that has it.
    variants: Counter[Variant] = field(default_factory=Counter)
    examples: dict[Variant, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    #: Under `*`, these are scaled up from the children that were looked at.
    size: float = 0
    stored_size: float = 0


@dataclass
class Inventory:
    listings: dict[Name, Listing] = field(default_factory=dict)
    #: For each group whose children are listed as one: how many it has, and how many were looked at.
    children: Counter[Name] = field(default_factory=Counter)
    looked_at: Counter[Name] = field(default_factory=Counter)
    attributes: set[str] = field(default_factory=set)
    files: list[str] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    def add(self, other: Inventory) -> None:
        for name, theirs in other.listings.items():
            ours = self.listings.setdefault(name, Listing())
            ours.variants.update(theirs.variants)
            for variant, path in theirs.examples.items():
                ours.examples.setdefault(variant, path)
            ours.files += theirs.files
            ours.size += theirs.size
            ours.stored_size += theirs.stored_size
        self.children.update(other.children)
        self.looked_at.update(other.looked_at)
        self.attributes |= other.attributes
        self.files += other.files
        self.faults += other.faults


def shown(name: Name) -> str:
    return "/".join(step or "*" for step in name)


def take_inventory(engine: Engine, files: list[str], parent: str | None) -> Inventory:
    """The children of `parent` are listed as one, whatever they look like."""
    forced = set() if parent is None else {tuple(filter(None, parent.split("/")))}
    children = max(_CHILDREN_OF_ALL_FILES // len(files), _LEAST_CHILDREN)
    step = min(max(len(files) // (8 * max(engine.size, 1)), 1), 64)
    engine.load(_Job())
    while True:
        tasks = [engine.submit((files[low : low + step], children, forced)) for low in range(0, len(files), step)]
        whole = Inventory()
        with ProgressBar("Looking into the files", lambda whole=whole: (len(whole.files), len(files))) as bar:  # type: ignore[misc]
            for task in tasks:
                whole.add(engine.wait(task))
                task.result = None
                bar.tick()
        # A file with a single child did not see that it is one of a kind.
        missed = [
            top
            for top in whole.children
            if any(n[: len(top)] == top and n[len(top) :][:1] not in ((), (EACH,)) for n in whole.listings)
        ]
        if forced.issuperset(missed):
            return whole
        forced |= set(missed)


class _Job:
    def run(self, task: tuple[list[str], int, set[Name]], context: Context) -> Inventory:
        paths, children, forced = task
        whole = Inventory()
        for number, path in enumerate(paths):
            found = visit(path, number, context, lambda file, _: _Walk(file, children, forced, context).found)
            whole.add(Inventory(faults=[found]) if isinstance(found, Fault) else found)
        return whole

    def confirm(self) -> bool:
        return True

    def close(self) -> None:
        """It leaves nothing open."""


class _Walk:
    def __init__(self, file: h5py.File, children: int, forced: set[Name], context: Context) -> None:
        self.found = Inventory(attributes=set(map(str, file.attrs)), files=[file.filename])
        self._path = file.filename
        self._most_children = children
        self._forced = forced
        self._context = context
        self._links = _MOST_LINKS
        self._enter(h5g.open(file.id, b"/"), (), 1.0, [])

    def _enter(self, group: h5g.GroupID, name: Name, weight: float, above: list[h5g.GroupID]) -> None:
        if group in above or len(above) >= _DEEPEST:
            return
        names = _names(group)
        alike = bool(names) and (name in self._forced or (EACH not in name and _are_alike(group, names)))
        if alike:
            count = min(len(names), self._most_children)
            self.found.children[name] += len(names)
            self.found.looked_at[name] += count
            names, weight = [names[n * len(names) // count] for n in range(count)], weight * len(names) / count
        for child in names[: max(self._links, 0)]:
            self._links -= 1
            self._context.beat()
            below = (*name, EACH if alike else child)
            try:
                member = h5o.open(group, child.encode(errors="surrogateescape"))
                if isinstance(member, h5g.GroupID):
                    self._enter(member, below, weight, [*above, group])
                elif isinstance(member, h5d.DatasetID):
                    self._note(member, below, weight)
            except READ_ERRORS as error:
                self.found.faults.append(Fault(self._path, shown((*name, child)), None, explain(error)))

    def _note(self, dataset: h5d.DatasetID, name: Name, weight: float) -> None:
        creation, dtype = dataset.get_create_plist(), dataset.dtype
        filters = [_FILTERS.get(code, f"filter {code}") for code, *_ in pipeline(creation)]
        layout = creation.get_layout()
        variant = Variant(
            None if dataset.shape is None else dataset.shape + dtype.shape,
            _type_name(dtype.base),
            creation.get_chunk() if layout == h5d.CHUNKED else None,
            "+".join(filters) or ("virtual" if layout == h5d.VIRTUAL else ""),
        )
        listing = self.found.listings.setdefault(name, Listing(files=[self._path]))
        listing.variants[variant] += 1
        listing.examples.setdefault(variant, self._path)
        listing.size += weight * dataset.get_space().get_simple_extent_npoints() * dtype.itemsize
        listing.stored_size += weight * dataset.get_storage_size()


def _names(group: h5g.GroupID) -> list[str]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return sorted((name.decode(errors="surrogateescape") for name in names), key=natural_key)


def _are_alike(group: h5g.GroupID, names: list[str]) -> bool:
    """Whether its children look like samples or episodes, and not like fields or like `train` and `test`."""
    numbered = all(re.search(r"\d", name) for name in names)
    if len(names) < 2 or not (numbered or len(names) > _MANY_GROUPS):
        return False
    contents = list(_contents(group, names[:: max(len(names) // 16, 1)]))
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
