"""A file's lock has one holder, for no longer than its block."""

import os

from tensorgen.util.file_locks import locked


def test_a_lock_ends_with_its_block_though_a_fork_has_its_descriptor(tmp_path):
    with locked(tmp_path / "lock", 0) as held:
        copy = os.dup(held)  # It shares the lock, as a fork's descriptor does.
        with locked(tmp_path / "lock", 0) as second:
            assert second is None
    with locked(tmp_path / "lock", 0) as third:
        os.close(copy)
        assert third is not None
