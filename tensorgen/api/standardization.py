"""Where some samples' means and deviations come from, so that they are computed once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorgen.api.field_reader import FieldReader
from tensorgen.errors import ConfigError
from tensorgen.fields.processing_spec import Figures, checked_figures
from tensorgen.samples.mixture import Mixture
from tensorgen.samples.selection import Selection


class Standardization:
    """Unless it is pinned, to given figures or to the first part of a split, the figures are the samples' own."""

    def __init__(self, fitted_on: list[Selection] | None = None, figures: dict[str, Figures] | None = None) -> None:
        self._pinned = fitted_on is not None or figures is not None
        self._fitted_on = fitted_on
        self._figures = figures

    @classmethod
    def given(cls, figures: Mapping[str, Any] | None, mixture: Mixture) -> Standardization:
        if figures is None:
            return cls()
        needed = _needed(mixture)
        if not isinstance(figures, Mapping) or not set(needed) <= set(figures):
            raise ConfigError(f"figures must be another Samples's figures, with {needed}, not {figures!r:.200}.")
        checked = {name: checked_figures(f"The figures of {name!r} must be", figures[name]) for name in needed}
        mixture.sample_sets[0].with_figures(checked)
        return cls(figures=checked)

    @classmethod
    def common(cls, sources: Sequence[Standardization]) -> Standardization | None:
        """For a mix: what its sources share, or None if they are pinned to different figures."""
        if all(source is sources[0] for source in sources):
            return sources[0].for_others()
        return None if any(source._pinned for source in sources) else cls()

    def for_others(self) -> Standardization:
        """For samples that are made from these."""
        return self if self._pinned else Standardization()

    def pinned_to(self, *selections: Selection) -> Standardization:
        """A second split changes nothing, or its parts would no longer agree with the first split's others."""
        return self if self._pinned else Standardization(list(selections))

    def of(self, mixture: Mixture, field_reader: FieldReader) -> dict[str, Figures]:
        if self._figures is None:
            if any(_needed(Mixture((component,))) != _needed(mixture) for component in mixture.components):
                raise ConfigError("The sources of a mix must standardize the same fields, under the same names.")
            self._figures = field_reader.figures(self._fitted_on or list(mixture.components))
        if lacking := [name for name in _needed(mixture) if name not in self._figures]:
            raise ConfigError(f"{lacking[0]!r} is standardized here, but the training samples have no figures for it.")
        return self._figures

    def applied(self, mixture: Mixture, field_reader: FieldReader) -> Mixture:
        figures = self.of(mixture, field_reader)
        return mixture.with_sample_sets(lambda sample_set: sample_set.with_figures(figures)) if figures else mixture


def _needed(mixture: Mixture) -> list[str]:
    sample_set = mixture.sample_sets[0]
    return [
        name for name, field in zip(sample_set.names, sample_set.fields, strict=True) if field.processing.needs_figures
    ]
