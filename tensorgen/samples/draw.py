"""What marks a selection as one that is drawn from, with its samples' weights if it has any."""

from __future__ import annotations

from dataclasses import dataclass

from tensorgen.samples.range_set import EMPTY_SET, RangeSet
from tensorgen.util.arrays import Floats


@dataclass(frozen=True, eq=False)
class Draw:
    """How a mixture draws from one of its components, as `Samples.draw` asked. Only the trainer's process has it."""

    #: A positive weight for each of the sample numbers `weighted`. None if no sample comes again until all have.
    weights: Floats | None = None
    weighted: RangeSet = EMPTY_SET

    def weights_of(self, numbers: RangeSet) -> Floats | None:
        """The weights of a component's samples, which are fewer than at first once a shard has been left out."""
        if self.weights is None or len(numbers) == len(self.weights):
            return self.weights
        return self.weights[numbers.ranks_in(self.weighted).to_array()]
