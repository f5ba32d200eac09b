import os

import numpy as np
import pytest

from tensorgen_workers import resources
from tensorgen_workers.arena import Arena


@pytest.fixture(params=["private", "memfd", "unlinked file"])
def arena(request, monkeypatch):
    if request.param == "unlinked file":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    arena = Arena(shared=request.param != "private")
    yield arena
    arena.close()


def test_a_slot_is_reused_only_when_the_last_view_of_it_is_gone(arena):
    buffer = arena.allocate(100)
    slot = buffer.slot
    view = memoryview(np.ndarray(5, "f4", arena.lend(buffer, 100))[1:].view("u1"))
    del buffer
    other = arena.allocate(100)
    assert other.slot != slot
    del view
    assert arena.allocate(100).slot == slot


def test_past_a_bound_copies_are_lent(arena):
    held = [arena.lend(arena.allocate(100 << 20), 8) for _ in range(6)]
    assert [array.flags.owndata for array in held] == [False] * 4 + [True] * 2
    del held
    assert not arena.lend(arena.allocate(100 << 20), 8).flags.owndata


def test_closing_keeps_what_is_on_loan_and_frees_the_rest(arena):
    buffers = [arena.allocate(1 << 20) for _ in range(3)]
    for buffer in buffers:
        np.asarray(buffer)[:] = 7
    loan = arena.lend(buffers[1], 1 << 20)
    arena.close()
    assert (loan == 7).all()
    if hasattr(os, "memfd_create"):
        assert not np.asarray(buffers[0]).any()
        assert not np.asarray(buffers[2]).any()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000", "a/b/memory.max": "4096"}),
        (
            "3:cpu,cpuacct:/a\n2:memory:/a",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
        ),
    ],
)
def test_control_groups_limit_cores_and_memory(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    assert (resources.usable_cores(), resources.usable_memory()) == (1, 4096)
