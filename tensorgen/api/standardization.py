"""Which samples the normalisation statistics are fitted on, so that they are computed once and shared."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorgen.api.field_reader import FieldReader
from tensorgen.api.figure_samples import thinned
from tensorgen.api.figures import compute_figures
from tensorgen.api.file_figures import FileFigures, by_shard, checked_file_figures
from tensorgen.api.two_scales import warn_of_two_scales
from tensorgen.errors import ConfigError
from tensorgen.fields.processing_spec import Figures, checked_figures
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.sample_set import SampleSet
from tensorgen.samples.selection import Selection

logger = logging.getLogger("tensorgen")

_REMEMBERED_FITS = 8


class _Fit(NamedTuple):
    """The sample numbers that some figures were computed from, and whether those were all that then used them."""

    numbers: RangeSet
    is_own: bool


class Standardization:
    """The normalisation statistics of a `Samples`, which are computed on first use and then kept.

    By default they are fitted on the samples themselves. They can be pinned instead, to `figures` that the user gave or
    to the selections in `fitted_on`. The subsets of a split share one that is pinned to the first subset, so that
    validation and test are standardised as training is.
    """

    def __init__(self, fitted_on: list[Selection] | None = None, figures: dict[str, Figures] | None = None) -> None:
        self._pinned = fitted_on is not None or figures is not None
        self._fitted_on = fitted_on
        self._figures = figures
        #: Whether a part of many overlapping samples may give the figures.
        self._estimates = False
        #: The figures of the fields that have a pair for each file.
        self.file_figures = FileFigures(fitted_on)
        #: The latest fits of all that have been derived from one `Samples`, which share this queue.
        self._related_fits: deque[_Fit] = deque(maxlen=_REMEMBERED_FITS)

    @classmethod
    def given(cls, figures: Mapping[str, Any] | str | None, mixture: Mixture) -> Standardization:
        """Check the user's `figures`, and return one that is pinned to them. For None or "own", it is not pinned."""
        if figures is None or (isinstance(figures, str) and figures == "own"):
            return cls()
        sample_set = mixture.sample_sets[0]
        keys = {name: sample_set.figures_name(name) for name in _names_needing_figures(mixture)}
        if not isinstance(figures, Mapping) or not set(keys.values()) <= set(figures):
            needed = list(dict.fromkeys(keys.values()))
            raise ConfigError(
                "figures must be the normalization statistics of another Samples, such as train.figures, with "
                f"{needed}, not {figures!r:.200}."
            )
        checked = {name: checked_figures(f"The figures of {key!r} must be", figures[key]) for name, key in keys.items()}
        sample_set.with_figures(checked)  # This raises if they do not fit their fields.
        standardization = cls(figures=checked)
        standardization.file_figures = FileFigures(None, checked_file_figures(figures, sample_set))
        return standardization

    @classmethod
    def common(cls, standardizations: Sequence[Standardization]) -> Standardization | None:
        """The one for a mix, from those of its sources. None if any is pinned and they do not all share it."""
        first = standardizations[0]
        if all(item is first for item in standardizations):
            return first.for_others()
        if any(item._pinned for item in standardizations):
            return None
        return (
            first.for_others() if all(item._related_fits is first._related_fits for item in standardizations) else cls()
        )

    def for_others(self) -> Standardization:
        """The one for samples that are derived from these: the same if it is pinned, and otherwise a new one."""
        return self if self._pinned else self._related(None)

    def for_draw(self) -> Standardization:
        """The one for a draw, which estimates its figures. If it is pinned, that holds for all that share it."""
        standardization = self.for_others()
        standardization._estimates = standardization.file_figures.estimates = True
        return standardization

    def pinned_to(self, *selections: Selection) -> Standardization:
        """One that is pinned to `selections`, unless this one is pinned already.

        A second split changes nothing, or its subsets would no longer agree with the first split's others.
        """
        return self if self._pinned else self._related(list(selections))

    def for_fold(self, training: Selection) -> Standardization:
        """One that is pinned to a fold's training part, unless the user gave the figures."""
        return self if self._pinned and self._fitted_on is None else self._related([training])

    def fitted_on(self, mixture: Mixture) -> list[Selection]:
        """The samples from which the figures of any field of `mixture` should be computed."""
        return self._fitted_on or list(mixture.components)

    def of(self, mixture: Mixture, field_reader: FieldReader) -> dict[str, Figures]:
        """The mean and the deviation of each field that needs one pair, by name. The first call may read them all."""
        _require_same_scaling([*mixture.sample_sets, *(each.sample_set for each in self._fitted_on or ())])
        if any(component.draw for component in mixture.components):  # A mix of draws has a new one.
            self._estimates = self.file_figures.estimates = True
        if self._figures is None:
            if any(
                _names_needing_figures(Mixture((component,))) != _names_needing_figures(mixture)
                for component in mixture.components
            ):
                raise ConfigError("The sources of a mix must standardize the same fields, under the same names.")
            estimates = self._estimates and bool(_names_needing_figures(mixture))
            to_read = [thinned(each) if estimates else each for each in self.fitted_on(mixture)]
            self._figures = compute_figures(to_read, field_reader)
            warn_of_two_scales(self.fitted_on(mixture)[0].sample_set, self._figures)
            if self._figures:
                self._note_fit(self.fitted_on(mixture), next(iter(self._figures)))
        if lacking := [name for name in _names_needing_figures(mixture) if name not in self._figures]:
            raise ConfigError(
                f"{lacking[0]!r} is standardized here, but the training samples have no statistics for it. "
                "Standardize it there too, or give it standardize=(mean, deviation)."
            )
        return self._figures

    def applied(self, mixture: Mixture, field_reader: FieldReader) -> Mixture:
        """The mixture with the normalisation statistics set in its fields."""
        figures = self.of(mixture, field_reader)
        by_file = self.file_figures.of(mixture, field_reader)
        if not figures and not any(by_file.values()):
            return mixture

        def with_figures(sample_set: SampleSet) -> SampleSet:
            tables = {name: by_shard(each, sample_set.sample_index) for name, each in by_file[sample_set].items()}
            return sample_set.with_figures(figures | tables)

        return mixture.with_sample_sets(with_figures)

    def exported(self, mixture: Mixture, field_reader: FieldReader) -> dict[str, Any]:
        """The figures as `Samples.figures` gives them."""
        exported: dict[str, Any] = {name: _listed(each) for name, each in self.of(mixture, field_reader).items()}
        for by_name in self.file_figures.of(mixture, field_reader).values():
            for name, by_path in by_name.items():
                exported.setdefault(name, {}).update({path: _listed(each) for path, each in by_path.items()})
        return exported

    def warn_if_held_out(self, mixture: Mixture) -> None:
        """Warn of a mix of a split's later parts, if the first part, which gives the figures, looks held out."""
        names, fitted_on = _names_needing_figures(mixture), self._fitted_on
        if not names or fitted_on is None or sum(map(len, fitted_on)) >= mixture.starts[-1]:
            return
        if not len(_numbers_of(fitted_on) & _numbers_of(mixture.components)):
            logger.warning(
                "This mix standardizes %r by the statistics of its split's first part, which is not in the mix. If "
                "that part is held out, it leaks into training. For cross-validation use samples.folds(k), or pass "
                'figures="own" to mix. To confirm these statistics, pass figures=parts[0].figures.',
                names[0],
            )

    def _related(self, fitted_on: list[Selection] | None) -> Standardization:
        related = Standardization(fitted_on)
        related._related_fits = self._related_fits
        if fitted_on is None:
            related.file_figures = self.file_figures
        return related

    def _note_fit(self, selections: list[Selection], name: str) -> None:
        """Record a fit, and warn if other samples of the same files have been standardised by other figures."""
        fit = _Fit(_numbers_of(selections), is_own=not self._pinned)
        others = (other for other in self._related_fits if fit.is_own or other.is_own)
        if any(not len(fit.numbers & other.numbers) for other in others):
            logger.warning(
                "Two selections of the same samples each standardize %r by their own statistics, so a model is "
                "evaluated on another scale than it was trained on. Use split or folds, or select(..., "
                'figures=train.figures). If that is meant, pass figures="own" to select.',
                name,
            )
        self._related_fits.append(fit)


def _numbers_of(selections: Sequence[Selection]) -> RangeSet:
    return selections[0].numbers if len(selections) == 1 else RangeSet.union([each.numbers for each in selections])


def _names_needing_figures(mixture: Mixture) -> list[str]:
    """The names of the fields for which one pair of figures must be computed."""
    sample_set = mixture.sample_sets[0]
    return [
        name
        for name, field in zip(sample_set.names, sample_set.fields, strict=True)
        if field.processing.needs_figures and not field.processing.is_by_file
    ]


def _require_same_scaling(sample_sets: Sequence[SampleSet]) -> None:
    """Refuse sample sets that are to share figures, if those of one name would mean different things."""
    scalings: dict[str, str] = {}
    for sample_set in sample_sets:
        for name, field in zip(sample_set.names, sample_set.fields, strict=True):
            if not field.processing.needs_figures:
                continue
            scaling = {"minmax": "its range", "file": "each file's statistics"}.get(
                field.processing.standardize, "its mean"
            )
            if field.figures_from is not None and not field.processing.is_by_file:
                scaling = f"the statistics of {field.figures_from!r}"
            if scalings.setdefault(name, scaling) != scaling:
                raise ConfigError(
                    f"{name!r} is standardized by {scalings[name]} in some of these samples, and by {scaling} in "
                    "others. They share their statistics, so give it the same standardize= in all."
                )


def _listed(figures: Figures) -> list[Any]:
    return [figure.tolist() for figure in figures]
