"""An array that the program holds keeps about its own size of memory."""

import os

import numpy as np
import pytest

from support import loader_of, write
from tensorgen import Field

MIB = 1 << 20
pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Pages are counted in Linux's memfd.")


@pytest.mark.parametrize("arguments", [{}, {"transform": lambda sample, rng: sample}], ids=["bundles", "single"])
@pytest.mark.parametrize("held_bytes", [8, 16 << 10], ids=["labels", "masks"])
def test_holding_one_array_of_each_batch_does_not_hold_the_others(tmp_path, held_bytes, arguments):
    y = np.arange(256, dtype="u1").repeat(held_bytes).reshape(256, -1)
    path = write(tmp_path / "a.h5", x=np.ones((256, 256 << 10), "u1"), y=y)
    with loader_of(path, "x", Field("y"), layout="rows", batch_size=8, num_workers=1, **arguments) as loader:
        arena = os.dup(loader._batch_source.runner._engine.arena.descriptor)
        held = [y for _ in range(6) for _, y in loader]
        while_open = os.fstat(arena).st_blocks * 512
    once_closed = os.fstat(arena).st_blocks * 512
    os.close(arena)
    np.testing.assert_array_equal(np.concatenate(held), np.tile(y, (6, 1)))
    assert once_closed <= 1.1 * 6 * y.nbytes
    assert while_open - once_closed < 256 * MIB  # The batches in flight. All that went by is 384 MiB.
