"""Which samples a full pass reads, segment by segment."""

from __future__ import annotations

from dataclasses import replace

from tensorgen.plan.plan import Plan, make_plan
from tensorgen.plan.tasks import Mode
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings


class FullPassPlan:
    """The samples of a full pass, as one segment for each component of a mixture, in file order.

    `LocalBatchSource` and the server make one for `arrays` and `predict`. When predicting, it includes the samples
    that were left out only because they lack an output.
    """

    def __init__(self, mixture: Mixture, mode: Mode) -> None:
        predicting = mode == Mode.PREDICT
        if mixture.counts is None:  # It is read in file order all the same, and then put in the user's.
            segments = [component.with_unlabelled() if predicting else component for component in mixture.components]
        else:
            segments = [component.in_file_order(unlabelled=predicting) for component in mixture.components]
        self._segments = [Mixture((segment,)) for segment in segments]
        #: The number of samples in all the segments.
        self.total = sum(map(len, self._segments))
        excused = {
            fault
            for component in mixture.components
            if predicting and len(component.unlabelled)
            for fault in component.unlabelled_faults
        }
        #: The faults of the files and samples that even this pass leaves out.
        self.left_out = [fault for fault in mixture.faults if fault not in excused]
        #: Whether these are just the loader's own samples, so that the loader's plan serves for the full pass too.
        self.is_same_samples = mixture.counts is None and self.total == len(mixture)

    def __len__(self) -> int:
        return len(self._segments)

    def plan(self, segment: int, settings: Settings) -> Plan:
        """The plan for one segment. It drops no last batch and has no cache, since each sample is read once."""
        return make_plan(self._segments[segment], replace(settings, drop_last=False, cache_size=0))
