"""Which samples the normalisation statistics are fitted on, so that they are computed once and shared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorgen.api.field_reader import FieldReader
from tensorgen.errors import ConfigError
from tensorgen.fields.processing_spec import Figures, checked_figures
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.selection import Selection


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

    @classmethod
    def given(cls, figures: Mapping[str, Any] | None, mixture: Mixture) -> Standardization:
        """Check the user's `figures`, and return one that is pinned to them. For None, it is not pinned."""
        if figures is None:
            return cls()
        needed = _names_needing_figures(mixture)
        if not isinstance(figures, Mapping) or not set(needed) <= set(figures):
            raise ConfigError(f"figures must be another Samples's figures, with {needed}, not {figures!r:.200}.")
        checked = {name: checked_figures(f"The figures of {name!r} must be", figures[name]) for name in needed}
        mixture.sample_sets[0].with_figures(checked)  # This raises if they do not fit their fields.
        return cls(figures=checked)

    @classmethod
    def common(cls, standardizations: Sequence[Standardization]) -> Standardization | None:
        """The one for a mix, from those of its sources. None if any is pinned and they do not all share it."""
        if all(item is standardizations[0] for item in standardizations):
            return standardizations[0].for_others()
        return None if any(item._pinned for item in standardizations) else cls()

    def for_others(self) -> Standardization:
        """The one for samples that are derived from these: the same if it is pinned, and otherwise a new one."""
        return self if self._pinned else Standardization()

    def pinned_to(self, *selections: Selection) -> Standardization:
        """One that is pinned to `selections`, unless this one is pinned already.

        A second split changes nothing, or its subsets would no longer agree with the first split's others.
        """
        return self if self._pinned else Standardization(list(selections))

    def of(self, mixture: Mixture, field_reader: FieldReader) -> dict[str, Figures]:
        """The mean and the deviation of each field that needs them, by name. The first call may read every sample."""
        if self._figures is None:
            if any(
                _names_needing_figures(Mixture((component,))) != _names_needing_figures(mixture)
                for component in mixture.components
            ):
                raise ConfigError("The sources of a mix must standardize the same fields, under the same names.")
            self._figures = field_reader.figures(self._fitted_on or list(mixture.components))
        if lacking := [name for name in _names_needing_figures(mixture) if name not in self._figures]:
            raise ConfigError(f"{lacking[0]!r} is standardized here, but the training samples have no figures for it.")
        return self._figures

    def applied(self, mixture: Mixture, field_reader: FieldReader) -> Mixture:
        """The mixture with the normalisation statistics set in its fields."""
        figures = self.of(mixture, field_reader)
        return mixture.with_sample_sets(lambda sample_set: sample_set.with_figures(figures)) if figures else mixture


def _names_needing_figures(mixture: Mixture) -> list[str]:
    """The names of the fields whose normalisation statistics must be computed."""
    sample_set = mixture.sample_sets[0]
    return [
        name for name, field in zip(sample_set.names, sample_set.fields, strict=True) if field.processing.needs_figures
    ]
