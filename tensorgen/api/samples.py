"""The samples of some files, to look into, select from, split and mix."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from tensorgen.api import draws, mixes, stitching, subsets
from tensorgen.api.build_samples import SamplesSpec, build_selection
from tensorgen.api.dataset_warnings import DatasetWarnings, in_data_loader_worker, timed_figures
from tensorgen.api.field_lookup import FieldLookup
from tensorgen.api.field_reader import FieldReader
from tensorgen.api.id_lookup import IdLists
from tensorgen.api.sample_reader import SampleReader, checked_position, with_plain_text
from tensorgen.api.standardization import Standardization
from tensorgen.discovery.requested import Fields, check_fields
from tensorgen.discovery.table_samples import TableSamples
from tensorgen.errors import ConfigError
from tensorgen.fields.field import Field
from tensorgen.plan.plan import make_plan
from tensorgen.samples.layouts import Layout, check_layout
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection
from tensorgen.settings import OnError, Settings, error_policy, flag, whole_number, worker_count
from tensorgen.storage.paths import Path, find_files
from tensorgen.util.arrays import Array
from tensorgen.util.urls import Access

logger = logging.getLogger("tensorgen")


class Samples:
    """The samples of some HDF5 files. Any loader takes one in place of its paths.

    >>> samples = Samples("shards/*.h5", "x", "y")
    >>> len(samples), samples.ids[:2], samples[1][0]
    (6, ['a:0', 'a:1'], array([3., 4., 5.], dtype=float32))

    `paths`, `inputs`, `outputs`, `layout`, `sample_weight` and `storage_options` are as for `Loader`.

    Args:
        id: A path or a `Field` with each sample's id, in place of the id that follows from its file and row.
        on_error: Unless it is "raise", files, groups and samples whose metadata is faulty are left out. A loader's
            own is for faults that reading finds.
        num_workers: The most processes to scan and read with. They end as soon as each job does.
        figures: The normalisation statistics of another `Samples`, such as `train.figures`, to standardise by.
    """

    # Each is made on first use: the ids by `ids`, and the reader of samples by `_read`.
    _ids: list[str] | None = None
    _reader: SampleReader | None = None

    def __init__(
        self,
        paths: Path | Iterable[Path],
        inputs: Fields | None = None,
        outputs: Fields | None = None,
        layout: Layout = "auto",
        sample_weight: Fields | None = None,
        id: str | Field | None = None,
        on_error: OnError = "raise",
        num_workers: int | Literal["auto"] = "auto",
        *,
        figures: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_fields(inputs, outputs, sample_weight)
        check_layout(layout)
        tolerant = error_policy(on_error) != "raise"
        files = find_files(paths, Access.checked(storage_options))
        spec = SamplesSpec(files, inputs, outputs, sample_weight, layout, id, tolerant)
        self._build(spec, worker_count(num_workers), figures)

    @classmethod
    def from_table(
        cls,
        table: Any,
        inputs: Fields | None = ".",
        outputs: Fields | None = None,
        *,
        file: Path | None = None,
        dataset: str | None = None,
        row: str | None = None,
        within: str = "/",
        folder: Path | None = None,
        sample_weight: Fields | None = None,
        id: str | Field | None = None,
        on_error: OnError = "raise",
        num_workers: int | Literal["auto"] = "auto",
        figures: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Samples:
        """A sample for each line of a table, in its order. `Field(column=...)` takes from the same table.

        >>> table = {"file": ["b.h5", "a.h5"], "dataset": ["x", "x"], "row": [2, 0], "age": [61, 47]}
        >>> Samples.from_table(table, ".", Field(column="age"), folder="shards").values(Field(column="age"))
        array([61, 47])

        Args:
            table: A CSV or TSV file, a mapping of columns, or a DataFrame.
            inputs: Paths are relative to what the line names, which is itself ".".
            file: The column of files, or the one file. Columns named `file`, `dataset` and `row` are found.
            dataset: The column of datasets or groups, whose paths are below `within`.
            row: The column of rows in those. With none, a sample is the whole dataset or group.
            folder: What the files are relative to. It is the table's own folder unless it is given.
            id: A column, or a `Field`.
        """
        check_fields(inputs, outputs, sample_weight)
        lines = TableSamples.read(table, file, dataset, row, within, folder, Access.checked(storage_options))
        id = Field(column=id, dtype=str) if isinstance(id, str) and lines.table.has(id) else id
        tolerant = error_policy(on_error) != "raise"
        samples = cls.__new__(cls)
        spec = SamplesSpec(lines, inputs, outputs, sample_weight, lines.layout, id, tolerant)
        samples._build(spec, worker_count(num_workers), figures)
        return samples

    @classmethod
    def mix(
        cls,
        sources: Sequence[Samples],
        weights: Sequence[float] | None = None,
        length: int | None = None,
        *,
        figures: Mapping[str, Any] | Literal["own"] | None = None,
    ) -> Samples:
        """A mix of several `Samples`, in proportion to `weights` or equally, with `length` samples an epoch.

        No sample is repeated until its source is used up, and each epoch goes on where the last one ended. `figures` is
        as for `select`.

        >>> a, b = Samples("shards/a.h5"), Samples("shards/b.h5")
        >>> Samples.mix([a, b], weights=[2, 1]).ids
        ['a:0', 'b:0', 'a:1', 'a:2', 'b:1', 'a:0']
        """
        if not isinstance(sources, Sequence) or not sources or not all(isinstance(s, Samples) for s in sources):
            raise ConfigError(f"mix takes a list of Samples, not {sources!r:.100}.")
        standardization = Standardization.common([source._standardization for source in sources])
        mixtures = [source._mixture for source in sources]
        mixture = mixes.mixed(mixtures, weights, length)
        if figures is not None:
            standardization = Standardization.given(figures, mixture)
        elif standardization is None:  # Each was split by itself, so must stay as its validation subset is.
            mixture = mixes.mixed([source._standardized() for source in sources], weights, length)
            standardization = Standardization()
        elif len(sources) > 1:
            standardization.warn_if_held_out(mixture)
        return sources[0]._derived(mixture, standardization)

    def __len__(self) -> int:
        """The number of samples, or for a mix or a draw the number in an epoch."""
        return len(self._mixture)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        """One sample, with a batch's structure and no batch axis. It is read in this process, unaugmented."""
        (sample,) = self._read([checked_position(index, len(self))], as_dataset=in_data_loader_worker())
        return sample

    def __getitems__(self, indices: Iterable[int]) -> list[tuple[Any, ...]]:
        """The samples at these indices, read together. PyTorch's `DataLoader` calls it for each batch."""
        count = len(self)
        samples = self._read([checked_position(index, count) for index in indices], as_dataset=True)
        return with_plain_text(samples, self._mixture)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Samples: {self._mixture}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    @property
    def ids(self) -> list[str]:
        """Each sample's id. Those of a mix or a draw are its first epoch's, unshuffled."""
        if self._ids is None:
            self._ids = self._mixture.ids(self._numbers_at())
        return list(self._ids)

    @property
    def figures(self) -> dict[str, Any]:
        """The normalisation statistics, ready for JSON: `[mean, standard deviation]` for each field that computes them.

        They come from these samples or, once those have been split, from the split's first part. For "minmax" they
        are the least value and the range, and for "file" there is a pair under each file's path.
        """
        with FieldReader(self._workers) as field_reader:
            return self._standardization.exported(self._mixture, field_reader)

    def values(self, field: str | Field) -> Array:
        """An array of a field's value for each sample. It need not be among the inputs and outputs. Any fault raises.

        The name of one of the samples' own fields gives its stored values, and a key of the batch what is delivered.
        Values that differ in shape come as an array of objects.

        >>> Samples("shards/*.h5").values("y")
        array([0, 1, 0, 0, 1, 0])
        """
        with self._field_lookup() as lookup:
            return draws.values_at(self._mixture, self._numbers_at(), lookup, field)

    def select(
        self, which: Any = None, *, ids: Any = None, figures: Mapping[str, Any] | Literal["own"] | None = None
    ) -> Samples:
        """The samples that a mask, indices or a slice picks, or that a list or a file of `ids` names, in that order.

        >>> samples = Samples("shards/*.h5")
        >>> samples.select(samples.values("y") == 1).ids, samples.select(ids=["b:2", "a:0"]).ids
        (['a:1', 'b:1'], ['b:2', 'a:0'])

        `figures` may be another `Samples`'s, to standardise as that does, or "own" to compute them from the selection.
        """
        selection = self._only_selection("select from")
        if (which is None) == (ids is None):
            raise ConfigError("select takes either a mask or indices, or ids=.")
        if ids is None:
            chosen = selection.with_numbers(
                selection.numbers.at(self._numbers_at(subsets.positions_of(which, len(self))))
            )
        else:
            chosen = selection.with_numbers(*IdLists(selection, self._tolerant).find(ids))
        if not len(chosen):
            raise ConfigError(f"The selection is empty: it has none of the {len(self):,} samples.")
        mixture = Mixture((chosen,))
        return self._derived(mixture, None if figures is None else Standardization.given(figures, mixture))

    def split(
        self,
        parts: Sequence[Any],
        by: str | Field | Literal[False] | None = None,
        seed: int = 0,
        *,
        stratify: str | Field | None = None,
        stable: bool = False,
        shuffle: bool = True,
        gap: int = 0,
    ) -> list[Samples]:
        """Split the samples into disjoint parts, which are all standardised as the first is.

        >>> train, valid = Samples("shards/*.h5").split([0.5, 0.5], stratify="y")
        >>> sorted(train.values("y").tolist()), sorted(valid.values("y").tolist())
        ([0, 0, 1], [0, 0, 1])

        Args:
            parts: For each part, a fraction, or a list or file of ids. Fractions add up to 1, or else divide
                what the lists leave.
            by: Samples that share this value stay together, and lists name these values. By default, windows and
                patches stay with their episode or volume. False splits the samples one by one.
            stratify: A field whose classes every part should have in proportion. Give a continuous one `bins`.
            stable: Whether a sample's part follows from the seed and its id alone, and so stays as files are added.
            shuffle: If False, the parts follow one another in stored order, as for time, and share no row.
            gap: With `shuffle=False`, how many rows between one part and the next are in neither.
        """
        order = {"shuffle": flag("shuffle", shuffle), "gap": whole_number("gap", gap, 0)}
        chosen = self._split(parts, by, seed, stratify, stable=flag("stable", stable), **order)
        standardization = self._standardization.pinned_to(chosen[0])
        return [self._derived(Mixture((subset,)), standardization) for subset in chosen]

    def folds(
        self, k: int, by: str | Field | Literal[False] | None = None, stratify: str | Field | None = None, seed: int = 0
    ) -> list[tuple[Samples, Samples]]:
        """`k` pairs `(train, valid)` for cross-validation. Each pair is standardised by its own training part.

        >>> [(len(train), len(valid)) for train, valid in Samples("shards/*.h5").folds(3)]
        [(4, 2), (4, 2), (4, 2)]

        Every sample is in one `valid`. `by`, `stratify` and `seed` are as for `split`.
        """
        if whole_number("k", k, 2) > len(self):
            raise ConfigError(f"{k:,} folds need as many samples, and there are {len(self):,}.")
        pairs = []
        for training, held_out in subsets.folds_of(
            self._only_selection("split"), self._split([1 / k] * k, by, seed, stratify, as_folds=True)
        ):
            standardization = self._standardization.for_fold(training)
            train, valid = (self._derived(Mixture((subset,)), standardization) for subset in (training, held_out))
            pairs.append((train, valid))
        return pairs

    def balanced(self, by: str | Field, length: int | None = None) -> Samples:
        """A mix in which each value of a field, such as each class, appears equally often. Missing ones are left out.

        >>> Samples("shards/*.h5").balanced("y").values("y")
        array([0, 1, 0, 1, 0, 1])
        """
        selection = self._only_selection("balance")
        with self._field_lookup() as lookup:
            sources = mixes.by_class(selection, by, lookup, tolerant=self._tolerant)
        return self._derived(mixes.mixed(sources, None, length))

    def draw(self, length: int | None = None, weights: Any = None) -> Samples:
        """A random draw of `length` samples, anew for each epoch. Without `weights`, all appear before any repeats.

        With `weights`, an array in the order of `ids` or a field, each appears in proportion to its weight.

        >>> Samples("shards/*.h5").draw(4, weights=[0, 3, 0, 0, 1, 0]).ids
        ['a:1', 'a:1', 'a:1', 'b:1']
        """
        selection = self._only_selection("draw from")
        with self._field_lookup() as lookup:
            mixture = draws.drawn(selection, length, weights, lookup, tolerant=self._tolerant)
        return self._derived(mixture, self._standardization.for_draw())

    def stitch(
        self, pairs: Any, *, channels: Literal["first", "last"] | None = None, offsets: Any = None, fill: Any = None
    ) -> Iterator[tuple[str, Array]]:
        """Join predictions for patches or windows. Yields each volume's or episode's id and whole array, once complete.

        >>> patches = Samples("scan.h5", "raw", layout=Patches((4, 4), 3))
        >>> [(id, whole.shape) for id, whole in patches.stitch((patches.ids, [x for (x,) in patches]))]
        [('scan', (8, 6))]

        Args:
            pairs: `(ids, predictions)` for each batch, or one such pair. Overlaps are averaged, and padding is cut.
            channels: Where a prediction has its channels, if its shape does not show that.
            offsets: The rows of a window that a prediction is for, if not those of the outputs.
            fill: The value where there is no prediction. By default it is NaN, with a warning.
        """
        return stitching.stitch(self._only_selection("stitch"), pairs, channels, offsets, fill)

    def _read(self, positions: list[int], *, as_dataset: bool) -> list[tuple[Any, ...]]:
        if as_dataset:
            self._dataset_warnings.give()
        if self._reader is None or self._reader.is_inherited:
            self._reader = SampleReader(timed_figures(self._standardized))
        return self._reader.read(positions)

    def _split(self, parts: Sequence[Any], by: Any, seed: int, stratify: Any, **options: Any) -> list[Selection]:
        selection = self._only_selection("split")
        options["seed"] = whole_number("seed", seed, 0)
        with self._field_lookup() as lookup:

            def split(among: Selection) -> list[Selection]:
                values = partial(lookup.values, among)
                return subsets.split(among, parts, values, by=by, stratify=stratify, tolerant=self._tolerant, **options)

            return lookup.tolerantly(selection, [by, stratify], split) if self._tolerant else split(selection)

    def _build(self, spec: SamplesSpec, workers: int, figures: Mapping[str, Any] | None) -> None:
        if not isinstance(spec.id, str | Field | None):
            raise ConfigError(f"id must be a dataset's path or a Field, not {spec.id!r}.")
        with FieldReader(workers) as field_reader:
            self._set_up(Mixture((build_selection(spec, field_reader),)), workers, spec.tolerant)
        self._standardization = Standardization.given(figures, self._mixture)
        logger.info("%s.", self._mixture)

    def _set_up(self, mixture: Mixture, workers: int, tolerant: bool) -> None:
        self._mixture = mixture
        self._workers = workers
        self._tolerant = tolerant
        self._dataset_warnings = DatasetWarnings.of(mixture)

    def _derived(self, mixture: Mixture, standardization: Standardization | None = None) -> Samples:
        """A new `Samples` of `mixture` with these options. By default it keeps these figures, if they are pinned."""
        other = type(self).__new__(type(self))
        other._set_up(mixture, self._workers, self._tolerant)
        other._standardization = standardization or self._standardization.for_others()
        return other

    def _only_selection(self, action: str) -> Selection:
        """The one selection of these samples. A mix is refused, with `action` in the message."""
        if self._mixture.is_draw:
            raise ConfigError(
                f"The result of draw() has different samples in each epoch, so you cannot {action} it. Call draw last."
            )
        if self._mixture.counts is not None:
            raise ConfigError(
                f"A mix, such as the result of balanced(), repeats samples, so you cannot {action} it. Do that to its "
                "sources first."
            )
        return self._mixture.components[0]

    def _numbers_at(self, positions: Any = None) -> Any:
        """The mixture's numbers for the samples at these positions in the user's order, or for all of them."""
        if self._mixture.counts is not None:
            return make_plan(self._mixture, Settings(1), in_blocks=False).order.samples_between(0, 0, len(self)).samples
        if positions is None:
            positions = np.arange(len(self))
        arrangement = self._mixture.components[0].arrangement
        return positions if arrangement is None else arrangement[positions]

    @contextlib.contextmanager
    def _field_lookup(self, lent: FieldReader | None = None) -> Iterator[FieldLookup]:
        with FieldReader(self._workers) as new_reader:
            field_reader = lent or new_reader

            def with_figures(sample_set: SampleSet) -> SampleSet:
                return self._standardized(field_reader).sample_sets[self._mixture.sample_sets.index(sample_set)]

            fitted_on = self._standardization.fitted_on(self._mixture)
            yield FieldLookup(field_reader, with_figures, fitted_on, self._standardization.file_figures)

    def _standardized(self, field_reader: FieldReader | None = None) -> Mixture:
        """The mixture with the normalisation statistics that its fields need, which are computed if need be."""
        with FieldReader(self._workers) as new_reader:
            return self._standardization.applied(self._mixture, field_reader or new_reader)
