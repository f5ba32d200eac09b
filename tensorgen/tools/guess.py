"""Choosing sets of samples and their fields from an inventory, where the user has named none."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorgen.discovery.field_inference import guess_fields, infer_fields, is_held_out, is_pair
from tensorgen.errors import ConfigError
from tensorgen.faults import (
    error_for,
)
from tensorgen.hdf5.catalog import Catalog, CatalogEntry
from tensorgen.hdf5.repacked import IDS
from tensorgen.samples.layouts import Groups, Layout
from tensorgen.tools.inventory import EACH, DatasetSummary, Inventory, Name, name_of, shown
from tensorgen.util.text import counted

_NO_TENSORS = ("references", "mixed records")
_SPLIT = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval|(?:fold|split)_?\d+)(?![a-z])", re.IGNORECASE
)
# Lengths as near as this were likely meant to be equal.
_NEAR = 0.9


@dataclass(frozen=True)
class GuessedSamples:
    """One set of samples."""

    layout: Layout
    #: What a shard is called in the inventory, and the files that hold the set.
    top: Name
    files: list[str]
    #: The datasets that could be fields, by their paths below a shard.
    datasets: dict[str, DatasetSummary]
    #: The likeliest input and output, and whether a loader would infer those by itself.
    pair: list[str]
    inferred: bool
    #: Whether the layout may well be another.
    guessed: bool

    @property
    def lead(self) -> DatasetSummary:
        return self.datasets[self.pair[0]]

    def full_name(self, name: str) -> Name:
        return (*self.top, *name_of(name))


def guess_samples(inventory: Inventory, layout: Layout, named: Sequence[str] = ()) -> GuessedSamples:
    """The likeliest set: the one that has the `named` datasets, or else the largest that is not held out."""
    if not inventory.files:
        raise error_for(inventory.faults[0])
    if layout != "auto":
        top = (*name_of(layout.path), EACH) if isinstance(layout, Groups) else ()
        return _choice(inventory, top, layout, named)
    sizes = _sizes(inventory)

    def rank(top: Name) -> tuple[int, bool, int]:
        having = sum((*top, *name_of(name)) in inventory.datasets for name in named)
        return having, not is_held_out(shown(top)), sizes[top]

    return _choice(inventory, max(sizes, key=rank, default=()), layout, named)


def sets_of(inventory: Inventory, first: GuessedSamples, *, other_groups: bool) -> list[GuessedSamples]:
    """`first`, whose layout is settled, and the other sets beside it, such as those for validation and test."""
    sets = [first]
    for top in _sizes(inventory) if other_groups else ():
        if top and top != first.top:
            with contextlib.suppress(ConfigError):
                sets.append(_choice(inventory, top, "auto", ()))
    taken = {name for names in fields_of(first) for name in names}
    for name, summary in first.datasets.items() if first.layout == "rows" else ():
        if name not in taken and _is_counterpart(first, name):
            rest = {other: each for other, each in first.datasets.items() if other not in taken}
            labels = [other for other in rest if _split(other) == _split(name) and is_pair(_bare(name), _bare(other))]
            sets.append(replace(first, files=list(summary.files), datasets=rest, pair=[name, *labels[:1]]))
            taken |= {each for names in fields_of(sets[-1]) for each in names}
    # A file that holds only another set lacks nothing.
    held = {path for each in sets for path in each.lead.files}
    return [replace(each, files=[p for p in each.files if p in each.lead.files or p not in held]) for each in sets]


def fields_of(guess: GuessedSamples) -> tuple[list[str], list[str]]:
    """The datasets with something for each sample: those of most shards, the likeliest pair first, and rare ones."""
    names = [name for name in guess.datasets if name not in guess.pair and _belongs(guess, name)]
    rare = {name for name in names if 2 * guess.datasets[name].variants.total() < guess.lead.variants.total()}
    return [*guess.pair, *(name for name in names if name not in rare)], [name for name in names if name in rare]


def unequal_rows(guess: GuessedSamples) -> dict[str, str]:
    """The datasets that seem meant to have the rows of the input and do not, each with how they differ."""
    found, lead = {}, guess.pair[0]
    for name, summary in guess.datasets.items() if not guess.top else ():
        unequal = {path: rows for path, rows in _rows_beside(guess.lead, summary).items() if rows[0] != rows[1]}
        if not unequal or _is_of_another_split(guess, name):
            continue
        near, paired = all(_are_near(*rows) for rows in unequal.values()), name in guess.pair
        near &= paired or name_of(name)[:-1] == name_of(lead)[:-1]  # Another group's tables may be near by chance.
        if (near and paired) if guess.layout == "files" else (near or paired or _has_the_rows(guess.lead, summary)):
            path, (wanted, rows) = next(iter(unequal.items()))
            more = f", and they differ in {counted(len(unequal) - 1, 'more file')}" * (len(unequal) > 1)
            found[name] = f"it has {counted(rows, 'row')} where {lead!r} has {wanted:,}, in {path}{more}"
    return found


def _sizes(inventory: Inventory) -> Counter[Name]:
    sizes: Counter[Name] = Counter()
    for name, summary in inventory.datasets.items():
        sizes[name[: name.index(EACH) + 1] if EACH in name else ()] += math.ceil(summary.size)
    return sizes


def _choice(inventory: Inventory, top: Name, layout: Layout, named: Sequence[str]) -> GuessedSamples:
    summaries = {
        shown(name[len(top) :]) or ".": summary
        for name, summary in inventory.datasets.items()
        if name[: len(top)] == top and EACH not in name[len(top) :] and name != (IDS,)
        if summary.usual.shape is not None and summary.usual.dtype not in _NO_TENSORS
    }
    if not summaries:
        raise ConfigError(f"There is no dataset to read in {inventory.files[0]}{f', below {shown(top)}' * bool(top)}.")
    by_row = layout == "rows" or (layout == "auto" and not top and len(inventory.files) == 1)
    pair, inferred = [name for name in named if name in summaries], True
    if not pair:
        pair, inferred = _pair(summaries, by_row=by_row)
    known = top[:-1] in inventory.marked if top else inferred or (IDS,) in inventory.datasets
    settled = Groups("/" + "/".join(top[:-1])) if top and layout == "auto" else layout
    return GuessedSamples(settled, top, inventory.files, summaries, pair, inferred, layout == "auto" and not known)


def _pair(summaries: dict[str, DatasetSummary], *, by_row: bool) -> tuple[list[str], bool]:
    entries = [CatalogEntry(name, each.usual.shape, each.usual.dtype) for name, each in summaries.items()]
    with contextlib.suppress(ConfigError):
        return list(filter(None, infer_fields(Catalog("", entries, True, ())))), True
    most = max(each.variants.total() for each in summaries.values())
    entries = [entry for entry in entries if 2 * summaries[entry.name].variants.total() >= most]
    entries = [entry for entry in entries if entry.shape or not by_row] or entries
    lead, *guess = guess_fields(Catalog("", entries, True, ()))
    others = [entry for entry in entries if entry.name != lead and _split(entry.name) in ("", _split(lead))]
    if labels := [entry.name for entry in others if is_pair(_bare(lead), _bare(entry.name))]:
        return [lead, labels[0]], False

    def fits(name: str) -> bool:
        return not by_row or any(_are_near(*rows) for rows in _rows_beside(summaries[lead], summaries[name]).values())

    return [lead, *(name for name in guess if fits(name) and _split(name) in ("", _split(lead)))], False


def _split(name: str) -> str:
    return " ".join(_SPLIT.findall(name)).lower()


def _bare(name: str) -> str:
    """`x_train`, `train_x` and `train/x` are all `x`."""
    return "/".join(filter(None, (step.strip("_-. ") for step in _SPLIT.sub("", name).split("/"))))


def _is_of_another_split(guess: GuessedSamples, name: str) -> bool:
    return bool(_split(guess.pair[0])) and _split(name) not in ("", _split(guess.pair[0]))


def _belongs(guess: GuessedSamples, name: str) -> bool:
    if guess.layout != "rows":
        return True
    return not _is_of_another_split(guess, name) and _has_the_rows(guess.lead, guess.datasets[name])


def _is_counterpart(guess: GuessedSamples, name: str) -> bool:
    """Whether a dataset that is no field of these rows is named or shaped as their input is."""
    ours, theirs = guess.lead.usual, guess.datasets[name].usual
    if not theirs.shape or not theirs.shape[0]:
        return False
    shaped = len(theirs.shape) > 1 and (theirs.shape[1:], theirs.dtype) == ((ours.shape or ())[1:], ours.dtype)
    shaped &= bool(_split(name)) or name_of(name)[:-1] == name_of(guess.pair[0])[:-1]
    return _bare(name) == _bare(guess.pair[0]) or (shaped and bool(_rows_beside(guess.lead, guess.datasets[name])))


def _rows_beside(lead: DatasetSummary, other: DatasetSummary) -> dict[str, tuple[int, int]]:
    """For each file in which both have rows, how many."""
    both = ((path, lead.files.get(path), rows) for path, rows in other.files.items())
    return {path: (wanted, rows) for path, wanted, rows in both if wanted is not None and rows is not None}


def _has_the_rows(lead: DatasetSummary, other: DatasetSummary) -> bool:
    """A table with one length in every file may match a few of them by chance."""
    pairs = _rows_beside(lead, other).values()
    equal = sum(wanted == rows for wanted, rows in pairs)
    return 2 * equal > len(pairs) or (bool(equal) and len({rows for _, rows in pairs}) > 1)


def _are_near(one: int, other: int) -> bool:
    return min(one, other) >= _NEAR * max(one, other)
