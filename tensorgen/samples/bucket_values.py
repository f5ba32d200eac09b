"""The values by which a loader's samples are bucketed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorgen.samples.range_set import RangeSet
from tensorgen.samples.selection import Selection
from tensorgen.util.arrays import Floats


@dataclass(frozen=True, eq=False)
class BucketValues:
    """The values of `bucket_by` for a mixture's samples. NaN stands for one that could not be read.

    They are kept by sample number, so they still serve once a resumed state has left shards out.
    """

    #: For each component, sample numbers that include its own, and the value of each.
    by_component: tuple[tuple[RangeSet, Floats], ...]

    def of(self, components: Sequence[Selection]) -> Floats:
        """The values of these components' samples, end to end."""
        parts = [
            values if len(component) == len(numbers) else values[numbers.rank(component.numbers.to_array())]
            for component, (numbers, values) in zip(components, self.by_component, strict=True)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
