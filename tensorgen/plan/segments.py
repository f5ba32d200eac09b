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
        self._legs = [Mixture((part.in_file_order(unlabelled=predicting),)) for part in whole.parts]
        self.total = sum(map(len, self._legs))
        regained = {f for part in whole.parts if predicting and len(part.unlabelled) for f in part.unlabelled_faults}
        #: What is left out all the same.
        self.failed = [fault for fault in whole.faults if fault not in regained]
        #: Whether these are just the loader's own samples, so that its own plan has the tour.
        self.is_own = whole.counts is None and self.total == len(whole)

    def __len__(self) -> int:
        return len(self._legs)

    def plan(self, leg: int, settings: Settings) -> Plan:
        return make_plan(self._legs[leg], replace(settings, drop_last=False, cache_size=0))
