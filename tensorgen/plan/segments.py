"""Which samples a tour visits."""

from __future__ import annotations

from dataclasses import replace

from tensorgen.plan.plan import Plan, make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings


class FullPassPlan:
    """A leg for each source of a mix. When predicting, it takes in the samples that were left out for their labels."""

    def __init__(self, whole: Mixture, mode: Mode) -> None:
        predicting = mode == Mode.PREDICT
        self._segments = [Mixture((component.in_file_order(unlabelled=predicting),)) for component in whole.components]
        self.total = sum(map(len, self._segments))
        regained = {
            f
            for component in whole.components
            if predicting and len(component.unlabelled)
            for f in component.unlabelled_faults
        }
        #: What is left out all the same.
        self.failed = [fault for fault in whole.faults if fault not in regained]
        #: Whether these are just the loader's own samples, so that its own plan has the tour.
        self.is_same_samples = whole.counts is None and self.total == len(whole)

    def __len__(self) -> int:
        return len(self._segments)

    def plan(self, segment: int, settings: Settings) -> Plan:
        return make_plan(self._segments[segment], replace(settings, drop_last=False, cache_size=0))
