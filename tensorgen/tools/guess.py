"""Guessing from an inventory what the samples and their fields are, where the user has not said.

Files often hold several sets of samples, such as `x_train` beside `x_test`. The word in a name that tells those apart
is its *subset*.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from tensorgen.discovery.field_inference import guess_fields, infer_fields, is_held_out, is_pair
from tensorgen.errors import ConfigError
from tensorgen.faults import Fault, error_for
from tensorgen.hdf5.catalog import Catalog, CatalogEntry, UnopenedEntry
from tensorgen.hdf5.repacked import IDS
from tensorgen.samples.layouts import Groups, Layout
from tensorgen.tools import format_rules
from tensorgen.tools.field_calls import FieldCall
from tensorgen.tools.field_view import as_fields
from tensorgen.tools.file_formats import FileFormat
from tensorgen.tools.interpretation import Purpose
from tensorgen.tools.inventory import EACH, DatasetSummary, Inventory, Name, name_of, shown
from tensorgen.tools.pandas_frames import is_read_by_column
from tensorgen.util.text import counted

_UNLOADABLE_TYPES = ("references", "mixed records")
_SUBSET_WORD = re.compile(
    r"(?<![a-z])(train(?:ing)?|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval|(?:fold|split)_?\d+)(?![a-z])", re.IGNORECASE
)
# Lengths as near as this were likely meant to be equal.
_NEAR = 0.9


@dataclass(frozen=True)
class GuessedSamples:
    """One set of samples that an inventory seems to hold: its layout, its files, and the datasets that could be fields.

    The commands build real samples from it when they are given only paths.
    """

    layout: Layout
    #: What the inventory calls a shard: a name that ends in `EACH` if shards are groups, or else the empty name.
    shard_name: Name
    #: The files that hold the set.
    files: list[str]
    #: The datasets that could be fields, by their paths below a shard.
    datasets: dict[str, DatasetSummary]
    #: The likeliest input and, if there is one, output. Where the user has named datasets, it is those.
    pair: list[str]
    #: Whether the pair is named, or is what a loader would infer by itself.
    pair_is_inferred: bool
    #: Whether the layout may well be another.
    layout_is_guessed: bool
    file_format: FileFormat | None = None
    #: Whether the files' format has given the layout, and not the user or the datasets' shapes.
    layout_is_by_convention: bool = False
    #: Whether a loader would ask if a sample is a row or a file.
    layout_is_ambiguous: bool = False
    #: Whether samples lie along the datasets' last axes, as MATLAB's rows do.
    rows_are_last: bool = False

    @property
    def input_summary(self) -> DatasetSummary:
        """The summary of the likeliest input, against which the other datasets are judged."""
        return self.datasets[self.pair[0]]

    def along_rows(self, call: FieldCall) -> FieldCall:
        """Return the field with the axis along which the samples lie."""
        return call.with_arguments(axis=-1) if self.rows_are_last else call

    def full_name(self, name: str) -> Name:
        """Return what the inventory calls a dataset, given its path below a shard."""
        return (*self.shard_name, *name_of(name))


def guess_samples(inventory: Inventory, layout: Layout, named: Sequence[str] = ()) -> GuessedSamples:
    """Return the likeliest set: the one that has the `named` datasets, or else the largest that is not held out."""
    if not inventory.files:
        raise error_for(inventory.faults[0])
    inventory = as_fields(inventory)
    if layout != "auto":
        shard_name = (*name_of(layout.path), EACH) if isinstance(layout, Groups) else ()
        return _guess_within(inventory, shard_name, layout, named)
    sizes = _bytes_by_shard_name(inventory)

    def rank(shard_name: Name) -> tuple[int, bool, int]:
        named_count = sum((*shard_name, *name_of(name)) in inventory.datasets for name in named)
        return named_count, not is_held_out(shown(shard_name)), sizes[shard_name]

    return _guess_within(inventory, max(sizes, key=rank, default=()), layout, named)


def with_matlab_rows(guess: GuessedSamples, *, pair_is_named: bool) -> GuessedSamples:
    """Return the guess with MATLAB's rows for samples, if only those pair the input with another variable."""
    if guess.file_format is not FileFormat.MATLAB or guess.layout != "rows":
        return guess
    if format_rules.agree_along(0, guess.datasets, guess.pair):
        return guess
    label = format_rules.matlab_label(guess.datasets, guess.pair[0])
    pair = guess.pair if pair_is_named or label is None else [guess.pair[0], label]
    return (
        replace(guess, pair=pair, rows_are_last=True) if format_rules.agree_along(-1, guess.datasets, pair) else guess
    )


def sets_of(inventory: Inventory, first: GuessedSamples, *, other_groups: bool) -> list[GuessedSamples]:
    """Return `first`, whose layout must not be "auto", and the sets beside it, such as those for validation and test.

    With `other_groups`, the children of every other folded group are a set too.
    """
    sets = [first]
    if other_groups:
        inventory = as_fields(inventory)
        for shard_name in _bytes_by_shard_name(inventory):
            if shard_name and shard_name != first.shard_name:
                with contextlib.suppress(ConfigError):
                    sets.append(_guess_within(inventory, shard_name, "auto", ()))
    if first.layout == "rows" and not (first.layout_is_by_convention or first.rows_are_last):
        sets += _other_sets_of_rows(first)
    # A file that holds only another set lacks nothing, so it is not counted among the files of this one.
    files_with_a_set = {path for guess in sets for path in guess.input_summary.files}
    return [
        replace(
            guess,
            files=[path for path in guess.files if path in guess.input_summary.files or path not in files_with_a_set],
        )
        for guess in sets
    ]


def _other_sets_of_rows(first: GuessedSamples) -> list[GuessedSamples]:
    """Return a set for each counterpart of the input, such as `x_test` beside `x_train`."""
    sets = []
    taken = set(chain(*fields_of(first)))
    for name, summary in first.datasets.items():
        if name in taken or not _is_counterpart(first, name):
            continue
        remaining = {other: first.datasets[other] for other in first.datasets if other not in taken}
        labels = [
            other
            for other in remaining
            if _subset_of(other) == _subset_of(name) and is_pair(_without_subset(name), _without_subset(other))
        ]
        guess = replace(first, files=list(summary.files), datasets=remaining, pair=[name, *labels[:1]])
        sets.append(guess)
        taken.update(chain(*fields_of(guess)))
    return sets


def fields_of(guess: GuessedSamples) -> tuple[list[str], list[str]]:
    """Return the datasets that have something for each sample, as the common ones and the rare ones.

    The common ones begin with the likeliest pair. A rare one is in fewer than half as many shards as the input.
    """
    common = [name for name in guess.pair if not is_read_by_column(guess.datasets[name])]
    rare = []
    for name, summary in guess.datasets.items():
        if name in guess.pair or is_read_by_column(summary) or not _is_field(guess, name):
            continue
        if 2 * summary.variants.total() < guess.input_summary.variants.total():
            rare.append(name)
        else:
            common.append(name)
    return common, rare


def unequal_rows(guess: GuessedSamples) -> dict[str, str]:
    """Return the datasets that seem meant to have as many rows as the input but do not, each with how they differ."""
    if guess.shard_name or guess.file_format is not None:
        return {}
    differences = {}
    for name, summary in guess.datasets.items():
        row_counts = _row_counts(guess.input_summary, summary)
        unequal = {path: (wanted, rows) for path, (wanted, rows) in row_counts.items() if wanted != rows}
        if not unequal or _is_of_another_subset(guess, name) or not _should_match_rows(guess, name, unequal):
            continue
        path, (wanted, rows) = next(iter(unequal.items()))
        differences[name] = f"it has {counted(rows, 'row')} where {guess.pair[0]!r} has {wanted:,}, in {path}"
        if len(unequal) > 1:
            differences[name] += f", and they differ in {counted(len(unequal) - 1, 'more file')}"
    return differences


def _should_match_rows(guess: GuessedSamples, name: str, unequal: dict[str, tuple[int, int]]) -> bool:
    """Whether a dataset seems meant to have the input's rows, given both counts in each file where it does not."""
    is_paired = name in guess.pair
    is_near = all(_are_near(*counts) for counts in unequal.values())
    if guess.layout == "files":
        return is_paired and is_near
    # Another group's tables may be near by chance.
    is_near_sibling = is_near and _are_siblings(name, guess.pair[0])
    return is_paired or is_near_sibling or _has_same_rows(guess.input_summary, guess.datasets[name])


def _bytes_by_shard_name(inventory: Inventory) -> Counter[Name]:
    """Return the size of the data in each folded group and, under the empty name, of all that lies outside those."""
    sizes: Counter[Name] = Counter()
    for name, summary in inventory.datasets.items():
        shard_name = name[: name.index(EACH) + 1] if EACH in name else ()
        sizes[shard_name] += math.ceil(summary.size)
    return sizes


def _guess_within(inventory: Inventory, shard_name: Name, layout: Layout, named: Sequence[str]) -> GuessedSamples:
    """Return the set of samples whose shards have that name. Raise ConfigError if they hold nothing to load."""
    depth = len(shard_name)
    summaries = {
        shown(name[depth:]) or ".": summary
        for name, summary in inventory.datasets.items()
        if name[:depth] == shard_name and EACH not in name[depth:] and name != (IDS,)
        if summary.usual.shape is not None and summary.usual.dtype not in _UNLOADABLE_TYPES
    }
    unopened = _unopened_within(inventory, shard_name)
    if not summaries and unopened:
        raise error_for(next(iter(unopened.values())))
    if not summaries:
        below = f", below {shown(shard_name)}" if shard_name else ""
        raise ConfigError(f"There is no dataset to read in {inventory.files[0]}{below}.")
    by_row = layout == "rows" or (layout == "auto" and not shard_name and len(inventory.files) == 1)
    pair = [name for name in named if name in summaries]
    pair_is_inferred = True
    file_format = inventory.file_format
    if not pair and (inputs := format_rules.likeliest_inputs(file_format, summaries)):
        pair = [inputs[0], *format_rules.label_beside(file_format, summaries, inputs[0])]
        # Any column of a frame may be a label, whatever it is called.
        pair_is_inferred = len(inputs) == len(pair) == 1 and file_format is not FileFormat.PANDAS
    elif not pair:
        data = format_rules.data_among(summaries)
        candidates = format_rules.without_axes(data)
        pair, pair_is_inferred = _likeliest_pair(candidates, unopened, by_row=by_row)
        pair_is_inferred &= len(candidates) == len(data)
    by_convention = None
    if layout == "auto" and not shard_name:
        by_convention = format_rules.layout_of(file_format, summaries[pair[0]])
    if layout != "auto" or by_convention:
        layout, layout_is_known = by_convention or layout, True
    elif shard_name:
        parent = shard_name[:-1]
        layout = Groups("/" + "/".join(parent))
        layout_is_known = parent in inventory.marked
    else:
        layout_is_known = pair_is_inferred or (IDS,) in inventory.datasets
    guess = GuessedSamples(layout, shard_name, inventory.files, summaries, pair, pair_is_inferred, not layout_is_known)
    return replace(guess, file_format=file_format, layout_is_by_convention=by_convention is not None)


def _unopened_within(inventory: Inventory, shard_name: Name) -> dict[str, Fault]:
    """Return the fault of each name that opens in none of these shards, by its path below a shard."""
    depth = len(shard_name)
    faults: dict[str, Fault] = {}
    for fault in inventory.faults:
        path = name_of(fault.dataset or "")
        is_within = len(path) > depth and all(step in (EACH, path[n]) for n, step in enumerate(shard_name))
        if is_within and (*shard_name, *path[depth:]) not in inventory.datasets:
            faults.setdefault(shown(path[depth:]), fault)
    return faults


def _likeliest_pair(
    summaries: dict[str, DatasetSummary], unopened: dict[str, Fault], *, by_row: bool
) -> tuple[list[str], bool]:
    """Return the likeliest input and output, or an input alone, and whether a loader would infer the same."""
    entries = [CatalogEntry(name, summary.usual.shape, summary.usual.dtype) for name, summary in summaries.items()]
    with contextlib.suppress(ConfigError):
        unopened_entries = tuple(UnopenedEntry(name, fault.cause) for name, fault in unopened.items())
        pair = list(filter(None, infer_fields(Catalog("", entries, True, (), unopened_entries))))
        if lost := [name for name in pair if name in unopened]:
            raise error_for(unopened[lost[0]])
        return pair, True
    most_shards = max(summary.variants.total() for summary in summaries.values())
    entries = [entry for entry in entries if 2 * summaries[entry.name].variants.total() >= most_shards]
    if by_row:  # A scalar has no rows.
        entries = [entry for entry in entries if entry.shape] or entries
    input_name, *output_names = guess_fields(Catalog("", entries, True, ()))

    def is_of_same_subset(name: str) -> bool:
        return _subset_of(name) in ("", _subset_of(input_name))

    def has_fitting_rows(name: str) -> bool:
        row_counts = _row_counts(summaries[input_name], summaries[name])
        return not by_row or any(_are_near(*counts) for counts in row_counts.values())

    others = [entry.name for entry in entries if entry.name != input_name and is_of_same_subset(entry.name)]
    for name in others:
        if is_pair(_without_subset(input_name), _without_subset(name)):
            return [input_name, name], False
    return [input_name, *(name for name in output_names if has_fitting_rows(name) and is_of_same_subset(name))], False


def _subset_of(name: str) -> str:
    """Return the words of a name that tell its subset, such as "train" for `x_train`, or "" if it has none."""
    return " ".join(_SUBSET_WORD.findall(name)).lower()


def _without_subset(name: str) -> str:
    """Return a name without its subset: `x_train`, `train_x` and `train/x` all give `x`."""
    return "/".join(filter(None, (step.strip("_-. ") for step in _SUBSET_WORD.sub("", name).split("/"))))


def _is_of_another_subset(guess: GuessedSamples, name: str) -> bool:
    return bool(_subset_of(guess.pair[0])) and _subset_of(name) not in ("", _subset_of(guess.pair[0]))


def _is_field(guess: GuessedSamples, name: str) -> bool:
    """Whether a dataset has something for each sample of the set."""
    if guess.datasets[name].interpretation.fault is not None:
        return False
    if guess.layout != "rows":
        return True
    if guess.rows_are_last:
        is_data = guess.datasets[name].purpose is Purpose.DATA
        return is_data and format_rules.agree_along(-1, guess.datasets, [guess.pair[0], name])
    if not format_rules.may_share_rows(guess.file_format, guess.datasets, name, guess.pair[0]):
        return False
    return not _is_of_another_subset(guess, name) and _has_same_rows(guess.input_summary, guess.datasets[name])


def _is_counterpart(guess: GuessedSamples, name: str) -> bool:
    """Whether a dataset that is no field of these rows could be another set's input, by its name or its shape."""
    input_name = guess.pair[0]
    ours, theirs = guess.input_summary.usual, guess.datasets[name].usual
    if not theirs.shape or not theirs.shape[0]:
        return False
    if _without_subset(name) == _without_subset(input_name):
        return True
    our_row_shape = ours.shape[1:] if ours.shape else ()
    has_like_rows = len(theirs.shape) > 1 and theirs.shape[1:] == our_row_shape and theirs.dtype == ours.dtype
    is_related = bool(_subset_of(name)) or _are_siblings(name, input_name)
    return has_like_rows and is_related and bool(_row_counts(guess.input_summary, guess.datasets[name]))


def _are_siblings(first: str, second: str) -> bool:
    """Whether two datasets are in the same group."""
    return name_of(first)[:-1] == name_of(second)[:-1]


def _row_counts(input_summary: DatasetSummary, other: DatasetSummary) -> dict[str, tuple[int, int]]:
    """Return the numbers of rows of the input and of another dataset, for each file in which both have rows."""
    both = ((path, input_summary.files.get(path), rows) for path, rows in other.files.items())
    return {path: (wanted, rows) for path, wanted, rows in both if wanted is not None and rows is not None}


def _has_same_rows(input_summary: DatasetSummary, other: DatasetSummary) -> bool:
    """Whether a dataset has as many rows as the input: in most files or, if its length varies, in any.

    A table with one length in every file may match a few of them by chance.
    """
    pairs = _row_counts(input_summary, other).values()
    equal_count = sum(wanted == rows for wanted, rows in pairs)
    return 2 * equal_count > len(pairs) or (bool(equal_count) and len({rows for _, rows in pairs}) > 1)


def _are_near(one: int, other: int) -> bool:
    return min(one, other) >= _NEAR * max(one, other)
