"""The figures of `standardize="file"`: a mean and a deviation for each file."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorgen.api.field_reader import FieldReader
from tensorgen.api.figure_samples import thinned
from tensorgen.api.figures import extremes_of, figures_key, reduced_batches, samples_for_figures
from tensorgen.api.two_scales import warn_of_two_scales
from tensorgen.errors import ConfigError, DataError
from tensorgen.fields.bound_field import BoundField
from tensorgen.fields.field import Field
from tensorgen.fields.processing_spec import Figures, checked_figures
from tensorgen.fields.summary import Moments
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_index import SampleIndex
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Array, Integers

#: Each file's figures, by its path. A file that has no value is not there.
ByPath = dict[str, Figures]


class FileFigures:
    """The figures of each file for the fields that are standardised by file, computed on first use and then kept.

    A file's figures are those that the user has `given`, by the field's name. Otherwise they come from its samples in
    `training`, so that held-out rows do not shape them. If it has no values there, they come from all its samples.
    """

    def __init__(self, training: Sequence[Selection] | None, given: Mapping[str, ByPath] | None = None) -> None:
        #: Whether a part of many overlapping samples may give the figures, as for a draw.
        self.estimates = False
        self._training = training or ()
        self._given = given or {}
        self._trained: dict[BoundField, ByPath] = {}
        #: By the shards that were wanted too, so that a sum's rounding never depends on what was asked for earlier.
        self._results: dict[tuple[BoundField, bytes], ByPath] = {}

    def of(self, mixture: Mixture, field_reader: FieldReader) -> dict[SampleSet, dict[str, ByPath]]:
        """For each sample set, and each field by name, the figures of the files that the mixture has samples in."""
        return {sample_set: self._of_set(mixture, sample_set, field_reader) for sample_set in mixture.sample_sets}

    def of_other_field(self, field: Field, selection: Selection, field_reader: FieldReader) -> ByPath:
        """The figures that a field which is in no batch would have, for the files of a selection."""

        def with_field(samples: Selection) -> Selection:
            return field_reader.bound(samples.sample_set.sample_index, samples.numbers, field, [])

        trained = _compute_by_file(list(map(with_field, self._training)), field_reader, every_column=True)
        return _with_remaining_files(trained, selection.sample_set, selection.shards, with_field, field_reader)

    def _of_set(self, mixture: Mixture, sample_set: SampleSet, field_reader: FieldReader) -> dict[str, ByPath]:
        names = _names_by_file(sample_set)
        if not names:
            return {}
        components = (each for each in mixture.components if each.sample_set is sample_set)
        shards = np.unique(np.concatenate([each.in_file_order(unlabelled=True).shards for each in components]))
        by_name = {name: self._of_field(sample_set, name, shards, field_reader) for name in names}
        computed = {name: next(iter(each.values())) for name, each in by_name.items() if name not in self._given}
        warn_of_two_scales(sample_set, computed)
        return by_name

    def _of_field(self, sample_set: SampleSet, name: str, shards: Integers, field_reader: FieldReader) -> ByPath:
        name = sample_set.figures_name(name)
        field = sample_set.fields[sample_set.names.index(name)]

        def with_field(samples: Selection) -> Selection:
            samples = thinned(samples) if self.estimates else samples
            return samples_for_figures(samples, samples.sample_set.names.index(name), field_reader)

        if field not in self._trained:
            training = [with_field(each) for each in self._training if _has_same_field(each.sample_set, name, field)]
            self._trained[field] = _compute_by_file(training, field_reader, every_column=True) | self._given.get(
                name, {}
            )
        key = field, shards.tobytes()
        if key not in self._results:
            self._results[key] = _with_remaining_files(
                self._trained[field], sample_set, shards, with_field, field_reader
            )
        return self._results[key]


def checked_file_figures(figures: Mapping[str, Any], sample_set: SampleSet) -> dict[str, ByPath]:
    """Those of the user's `figures` that are for fields that are standardised by file. None of them is required."""
    checked: dict[str, ByPath] = {}
    for name in filter(figures.__contains__, _names_by_file(sample_set)):
        if not isinstance(figures[name], Mapping):
            raise ConfigError(
                f"{name!r} is standardized by file, so its figures must be a dict from each file's path to a pair "
                f"(mean, deviation), not {figures[name]!r:.200}. Leave it out to have each file's computed."
            )
        field = sample_set.fields[sample_set.names.index(name)]
        shape = (len(field.source_refs),) if field.stacked and not field.processing.scaled_like else None
        checked[name] = {}
        for path, pair in figures[name].items():
            mean, deviation = checked_figures(f"The figures of {name!r} in {path} must be", pair)
            wanted = shape or (mean.shape if field.processing.scaled_like else ())
            if (mean.shape, deviation.shape) != (wanted, wanted):
                raise ConfigError(f"The figures of {name!r} in {path} must have the shape {wanted}, unlike {pair!r}.")
            checked[name][path] = mean, deviation
    return checked


def by_shard(by_path: ByPath, sample_index: SampleIndex) -> Figures:
    """The figures as `ProcessingSpec.shard_figures` has them."""
    pairs = np.array(list(by_path.values()))
    pairs = np.concatenate([pairs, np.full_like(pairs[:1], np.nan)])
    number_of = {path: number for number, path in enumerate(by_path)}
    numbers = [number_of.get(path, -1) for path in sample_index.shards.paths]
    return pairs[numbers, 0], pairs[numbers, 1]


def _names_by_file(sample_set: SampleSet) -> list[str]:
    fields = zip(sample_set.names, sample_set.fields, strict=True)
    return [name for name, field in fields if field.processing.needs_figures and field.processing.is_by_file]


def _has_same_field(sample_set: SampleSet, name: str, field: BoundField) -> bool:
    """Whether a sample set has, under this name, a field of the same values."""
    if name not in sample_set.names:
        return False
    return figures_key(sample_set.fields[sample_set.names.index(name)]) == figures_key(field)


def _with_remaining_files(
    known: ByPath,
    sample_set: SampleSet,
    shards: Integers,
    with_field: Callable[[Selection], Selection],
    field_reader: FieldReader,
) -> ByPath:
    """The figures of these shards' files: the `known` ones, and for each other file those of all its samples.

    `with_field` gives the same samples with only the field to read.
    """
    sample_index = sample_set.sample_index
    paths = sample_index.shards.paths
    wanted = dict.fromkeys(paths[shard] for shard in shards.tolist())
    if lacking := [shard for shard, path in enumerate(paths) if path in wanted and path not in known]:
        others = with_field(Selection(sample_set, sample_index.samples_of(lacking) & sample_index.population))
        known = known | _compute_by_file([others], field_reader, every_column=False)
        if not known:
            name = others.sample_set.names[0]
            raise DataError(f"{name!r} cannot be standardized: no sample has a value that can be read.")
    # Files with no values need no figures, but their shape must still be known.
    return {path: known[path] for path in wanted if path in known} or known


def _compute_by_file(selections: Sequence[Selection], field_reader: FieldReader, *, every_column: bool) -> ByPath:
    """The figures of these selections' one field, for each file that has values in `every_column`, or else in any."""
    number_of: dict[str, int] = {}
    pieces = []
    for selection in selections:
        sample_set = selection.sample_set
        files = np.array([number_of.setdefault(path, len(number_of)) for path in sample_set.sample_index.shards.paths])
        reduce = partial(_sample_totals, sample_set.fields[0].stacked)
        for loaded in reduced_batches(selection, [0], reduce, field_reader):
            pieces.append(_totals_by_file(files[selection.locate(loaded.samples)[0]], loaded.batch[0]))
    if not pieces:
        return {}
    files, totals = _totals_by_file(*map(np.concatenate, zip(*pieces, strict=True)))
    count, mean, squares, low, high = totals.swapaxes(0, 1)
    # A sum's rounding would give equal values a deviation.
    mean = np.where(low == high, low, mean)
    deviation = np.where((low < high) & (squares > 0), np.sqrt(squares / np.maximum(count, 1)), 1.0)
    is_kept = count.all(axis=1) if every_column else count.any(axis=1)
    paths, sample_set = list(number_of), selections[0].sample_set
    constant = files[is_kept & ~(low < high).any(axis=1)]
    if len(constant):
        sample_set.sample_index.warn_once(
            f"{sample_set.names[0]!r} is the same in all the samples of {paths[constant[0]]} that its statistics come "
            f"from, so standardize='file' makes each of them 0. That is so in {len(constant):,} of {is_kept.sum():,} "
            "files. For one scale in all files, pass standardize=True. To confirm this one, pass "
            "figures=samples.figures."
        )
    shape = (-1,) if sample_set.fields[0].stacked else ()
    return {
        paths[files[row]]: (mean[row].reshape(shape), deviation[row].reshape(shape)) for row in np.flatnonzero(is_kept)
    }


def _sample_totals(is_stacked: bool, batch: Any, _: object) -> tuple[Array]:
    """A batch transform that gives the moments and the extremes of each sample, as (samples, 5, columns)."""
    (values,) = batch[0]
    count, columns = len(values), values.shape[-1] if is_stacked else 1
    rows = (np.moveaxis(values, -1, 1) if is_stacked else values).reshape(count * columns, -1)
    totals = np.concatenate([Moments.of(rows, np.isfinite(rows)), extremes_of(rows)])
    return (totals.reshape(-1, count, columns).swapaxes(0, 1),)


def _totals_by_file(files: Integers, totals: Array) -> tuple[Integers, Array]:
    """The distinct files, and for each the totals of all its rows of `totals`, in the form of `_sample_totals`."""
    order = np.argsort(files, kind="stable")
    distinct, starts, sizes = np.unique(files[order], return_index=True, return_counts=True)
    counts, means, squares, lows, highs = totals[order].swapaxes(0, 1)
    count = np.add.reduceat(counts, starts)
    mean = np.add.reduceat(counts * means, starts) / np.maximum(count, 1)
    squares = np.add.reduceat(squares + counts * (means - mean.repeat(sizes, axis=0)) ** 2, starts)
    extremes = np.minimum.reduceat(lows, starts), np.maximum.reduceat(highs, starts)
    return distinct, np.stack([count, mean, squares, *extremes], axis=1)
