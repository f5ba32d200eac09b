"""Tools for test suites: small files with known values, comparing batches of any framework, and simulated GPUs.

>>> from tensorgen import testing
>>> written = testing.write_shards("test-shards", {"x": (4, 2), "y": range(3)})
>>> ids, batch = next(Loader(written.paths, num_workers=0).with_ids())
>>> testing.assert_batches_equal(batch, written.expected(ids, "x", "y"))
"""

from tensorgen.testing.comparing import assert_batches_equal, to_numpy
from tensorgen.testing.files import write_cohort, write_shards
from tensorgen.testing.simulation import simulated_gpus

__all__ = ["assert_batches_equal", "simulated_gpus", "to_numpy", "write_cohort", "write_shards"]
