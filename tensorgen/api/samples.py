"""The samples of some files, to look into, select from, split and mix."""

from __future__ import annotations

import contextlib
import logging
import math
import numbers
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from tensorgen.api import subsets
from tensorgen.api.build_samples import SamplesSpec, build_selection
from tensorgen.api.field_lookup import FieldLookup
from tensorgen.api.field_reader import FieldReader
from tensorgen.api.standardization import Standardization
from tensorgen.discovery.requested import Fields, check_fields
from tensorgen.discovery.table_samples import TableSamples
from tensorgen.errors import ConfigError
from tensorgen.fields.field import Field
from tensorgen.order.mixing import MOST_MIXED
from tensorgen.order.order import Position
from tensorgen.order.splitting import apportion, indices_by_label
from tensorgen.pipeline.runner import PipelineRunner
from tensorgen.plan.plan import make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.layouts import Layout, check_layout
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.selection import Selection
from tensorgen.settings import OnError, Settings, error_policy, flag, whole_number, worker_count
from tensorgen.storage.paths import Path, find_files
from tensorgen.util.arrays import Array
from tensorgen.util.tree import build as build_structure
from tensorgen.util.tree import flatten

logger = logging.getLogger("tensorgen")


class SampleIndexError(ConfigError, IndexError):
    """There is no sample with that number."""


class Samples:
    """The samples of some HDF5 files. Any loader takes one in place of its paths.

    >>> samples = Samples("shards/*.h5", "x", "y")
    >>> len(samples), samples.ids[:2], samples[1][0]
    (6, ['a:0', 'a:1'], array([3., 4., 5.], dtype=float32))

    `paths`, `inputs`, `outputs`, `layout` and `sample_weight` are as for `Loader`.

    Args:
        id: A path or a `Field` with each sample's id, in place of the id that follows from its place.
        on_error: Unless it is "raise", what the scan finds faulty is left out.
        num_workers: The most processes to scan and read with. They end as soon as each job does.
        figures: Another `Samples`'s `figures`, to standardize as that does.
    """

    _ids: list[str] | None = None
    _reader: PipelineRunner | None = None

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
    ) -> None:
        check_fields(inputs, outputs, sample_weight)
        check_layout(layout)
        tolerant = error_policy(on_error) != "raise"
        described = SamplesSpec(find_files(paths), inputs, outputs, sample_weight, layout, id, tolerant)
        self._build(described, worker_count(num_workers), figures)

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
            row: The column of rows in those.
            folder: What the files are relative to. It is the table's own folder unless it is given.
            id: A column, or a `Field`.
        """
        check_fields(inputs, outputs, sample_weight)
        lines = TableSamples.read(table, file, dataset, row, within, folder)
        id = Field(column=id, dtype=str) if isinstance(id, str) and lines.table.has(id) else id
        tolerant = error_policy(on_error) != "raise"
        samples = cls.__new__(cls)
        described = SamplesSpec(lines, inputs, outputs, sample_weight, lines.layout, id, tolerant)
        samples._build(described, worker_count(num_workers), figures)
        return samples

    @classmethod
    def mix(
        cls, sources: Sequence[Samples], weights: Sequence[float] | None = None, length: int | None = None
    ) -> Samples:
        """Draw from several sources in proportion to `weights`, or equally, `length` samples an epoch.

        No sample comes again until its source is used up, and each epoch goes on where the last one ended.

        >>> a, b = Samples("shards/a.h5"), Samples("shards/b.h5")
        >>> Samples.mix([a, b], weights=[2, 1]).ids
        ['a:0', 'b:0', 'a:1', 'a:2', 'b:1', 'a:0']
        """
        if not isinstance(sources, Sequence) or not sources or not all(isinstance(s, Samples) for s in sources):
            raise ConfigError(f"mix takes a list of Samples, not {sources!r:.100}.")
        given = [1.0] * len(sources) if weights is None else list(weights) if isinstance(weights, Iterable) else []
        sound = all(isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf for weight in given)
        if len(given) != len(sources) or not sound or not sum(given):
            raise ConfigError(f"weights must be {len(sources)} numbers, 0 or more and not all 0, not {weights!r}.")
        length = sum(map(len, sources)) if length is None else whole_number("length", length, 1, "None or ")
        if length > MOST_MIXED:
            raise ConfigError(f"An epoch of a mix may have {MOST_MIXED:,} samples, not {length:,}. Pass a length.")
        figures = Standardization.common([source._figures for source in sources])
        if figures is None:  # Each was split apart, and so must stay as its own validation part is.
            sources, figures = [source._with(source._resolved()) for source in sources], Standardization()
        shares = [
            (part, weight * count / len(source))
            for source, weight in zip(sources, given, strict=True)
            for part, count in zip(source._mixture.components, source._mixture.counts or [len(source)], strict=True)
            if weight
        ]
        counts = apportion([share for _, share in shares], length).tolist()
        if 0 in counts:
            raise ConfigError(f"In {length:,} samples, source {counts.index(0)} would have none. Pass a larger length.")
        mixture = Mixture(tuple(part for part, _ in shares), tuple(counts))
        mixture.specs  # noqa: B018  (it refuses sources that cannot share a batch)
        mixed = sources[0]._with(mixture.with_distinct_ids())
        mixed._figures = figures
        return mixed

    def __len__(self) -> int:
        return len(self._mixture)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        """One sample, with a batch's structure and no batch axis. It is read in this process, unaugmented."""
        try:
            number = operator.index(index)
        except TypeError:
            raise ConfigError(
                f"A sample's index is one whole number, not {index!r}. For several, use select."
            ) from None
        if not -len(self) <= number < len(self):
            raise SampleIndexError(f"There is no sample {number}: there are {len(self):,}.")
        if self._reader is None:
            reader = PipelineRunner(Settings(1))
            weakref.finalize(self, reader.close)
            reader.use_plan(make_plan(self._resolved(), Settings(1), staged=False))
            self._reader = reader
        leaves: list[Array] = []
        traversal = self._reader.plan.traversal(Mode.TRAIN)
        batch = self._reader.fetch(traversal, Position(0, number % len(self)), ahead=False).batch
        template = flatten(batch, leaves)
        return build_structure(template, [leaf[0, ...].copy() for leaf in leaves])  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Samples: {self._mixture}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}

    @property
    def ids(self) -> list[str]:
        """Each sample's id. Those of a mix are its first epoch's, unshuffled."""
        if self._ids is None:
            self._ids = self._mixture.ids(self._order())
        return list(self._ids)

    @property
    def figures(self) -> dict[str, Any]:
        """The mean and the deviation of each field that has them computed, ready for JSON.

        They come from these samples or, once those have been split, from the split's first part.
        """
        with FieldReader(self._workers) as field_reader:
            found = self._figures.of(self._mixture, field_reader)
        return {name: [mean.tolist(), deviation.tolist()] for name, (mean, deviation) in found.items()}

    def values(self, field: str | Field) -> Array:
        """A field's value for each sample. It need not be among the inputs and outputs.

        >>> Samples("shards/*.h5").values("y")
        array([0, 1, 0, 0, 1, 0])
        """
        with self._lookups() as lookups:
            parts = [lookups.values(part, field) for part in self._mixture.components]
        return np.concatenate(parts)[self._order()]  # type: ignore[no-any-return,unused-ignore]

    def select(self, which: Any = None, *, ids: Any = None) -> Samples:
        """The samples that a mask, indices or a slice picks, or that a list or a file of `ids` names, in that order.

        >>> samples = Samples("shards/*.h5")
        >>> samples.select(samples.values("y") == 1).ids, samples.select(ids=["b:2", "a:0"]).ids
        (['a:1', 'b:1'], ['b:2', 'a:0'])
        """
        selection = self._single("select from")
        if (which is None) == (ids is None):
            raise ConfigError("select takes either a mask or indices, or ids=.")
        if ids is None:
            chosen = selection.of(selection.numbers.at(self._order(subsets.positions_of(which, len(self)))))
        else:
            chosen = selection.of(*subsets.IdLists(selection, self._tolerant).find(ids))
        if not len(chosen):
            raise ConfigError(f"The selection is empty: it has none of the {len(self):,} samples.")
        return self._with(Mixture((chosen,)))

    def split(
        self,
        parts: Sequence[Any],
        by: str | Field | Literal[False] | None = None,
        seed: int = 0,
        *,
        stratify: str | Field | None = None,
        stable: bool = False,
    ) -> list[Samples]:
        """Disjoint parts. Each is a fraction, or a list or file of ids. All are standardized as the first is.

        >>> train, valid = Samples("shards/*.h5").split([0.5, 0.5], stratify="y")
        >>> sorted(train.values("y").tolist()), sorted(valid.values("y").tolist())
        ([0, 0, 1], [0, 0, 1])

        Args:
            parts: Fractions add up to 1, or else divide what the lists leave.
            by: Samples that share this value stay together, and lists name these values. Windows and patches
                stay with their episode or volume, unless it is False.
            stratify: A field whose classes every part should have in proportion.
            stable: Whether a side follows from the seed and the id alone, so that it stays as files are added.
        """
        selection = self._single("split")
        how: dict[str, Any] = {"seed": whole_number("seed", seed, 0), "stable": flag("stable", stable)}
        with self._lookups() as lookups:

            def split(some: Selection) -> list[Selection]:
                values = partial(lookups.values, some)
                return subsets.split(some, parts, values, by=by, stratify=stratify, tolerant=self._tolerant, **how)

            chosen = lookups.tolerantly(selection, [by, stratify], split) if self._tolerant else split(selection)
        results = [self._with(Mixture((part,))) for part in chosen]
        figures = self._figures.pinned_to(chosen[0])
        for result in results:
            result._figures = figures
        return results

    def balanced(self, by: str | Field, length: int | None = None) -> Samples:
        """A mix in which each value of a field, such as each class, comes equally often. Missing ones do not come.

        >>> Samples("shards/*.h5").balanced("y").values("y")
        array([0, 1, 0, 1, 0, 1])
        """
        selection = self._single("balance")
        with self._lookups() as lookups:

            def labelled(some: Selection) -> tuple[Selection, Array]:
                present = lookups.present(some, by)
                if not present.any():
                    raise ConfigError(f"{by!r} is missing from every sample, so there is nothing to balance.")
                some = some if present.all() else some.of(some.numbers.at(np.flatnonzero(present)))
                return some, lookups.values(some, by)

            selection, values = lookups.tolerantly(selection, [by], labelled) if self._tolerant else labelled(selection)
        labels, distinct = subsets.labels_of(values, "by")
        if len(distinct) > max(len(self) // 2, 16):
            raise ConfigError(f"{by!r} has {len(distinct):,} different values. Divide it with Field(..., bins=[...]).")
        sources = [
            self._with(Mixture((selection.of(selection.numbers.at(members)),))) for members in indices_by_label(labels)
        ]
        return self.mix(sources, length=length)

    def _build(self, described: SamplesSpec, workers: int, figures: Mapping[str, Any] | None) -> None:
        if not isinstance(described.id, str | Field | None):
            raise ConfigError(f"id must be a dataset's path or a Field, not {described.id!r}.")
        with FieldReader(workers) as field_reader:
            self._start(Mixture((build_selection(described, field_reader),)), workers, described.tolerant)
        self._figures = Standardization.given(figures, self._mixture)
        logger.info("%s.", self._mixture)

    def _start(self, mixture: Mixture, workers: int, tolerant: bool) -> None:
        self._mixture = mixture
        self._workers = workers
        self._tolerant = tolerant

    def _with(self, mixture: Mixture) -> Samples:
        other = type(self).__new__(type(self))
        other._start(mixture, self._workers, self._tolerant)
        other._figures = self._figures.for_others()
        return other

    def _single(self, action: str) -> Selection:
        if self._mixture.counts is not None:
            raise ConfigError(f"A mix repeats samples, so one cannot {action} it. Do that to its sources first.")
        return self._mixture.components[0]

    def _order(self, positions: Any = None) -> Any:
        """The blend's numbers for the samples at these positions, or at all."""
        if self._mixture.counts is not None:
            return make_plan(self._mixture, Settings(1), staged=False).order.stretch(0, 0, len(self)).samples
        positions, arrangement = (
            np.arange(len(self)) if positions is None else positions,
            self._mixture.components[0].arrangement,
        )
        return positions if arrangement is None else arrangement[positions]

    @contextlib.contextmanager
    def _lookups(self) -> Iterator[FieldLookup]:
        with FieldReader(self._workers) as field_reader:
            yield FieldLookup(
                field_reader,
                lambda sample_set: self._resolved(field_reader).sample_sets[
                    self._mixture.sample_sets.index(sample_set)
                ],
            )

    def _resolved(self, field_reader: FieldReader | None = None) -> Mixture:
        """With the figures that its fields need."""
        with FieldReader(self._workers) as own:
            return self._figures.applied(self._mixture, field_reader or own)
