import os
import sys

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


def lent(arena, buffer, part=slice(None)):
    return arena.lend(buffer.slot, np.asarray(buffer)[part])


def is_copy(array):
    return array.base.flags.owndata


def test_a_slot_is_reused_only_when_the_last_view_of_it_is_gone(arena):
    buffer = arena.allocate(1 << 20)
    slot = buffer.slot
    view = memoryview(np.ndarray(5, "f4", lent(arena, buffer))[1:].view("u1"))
    del buffer
    other = arena.allocate(1 << 20)
    assert other.slot != slot
    del view
    assert arena.allocate(1 << 20).slot == slot


def test_copies_are_lent_of_small_arrays_and_past_a_bound(arena):
    assert is_copy(lent(arena, arena.allocate(100)))
    held = [lent(arena, arena.allocate(70 << 20)) for _ in range(5)]
    assert list(map(is_copy, held)) == [False] * 4 + [True]
    del held
    assert not is_copy(lent(arena, arena.allocate(70 << 20)))


def test_collecting_a_buffer_runs_no_python_code_in_which_an_interrupt_would_be_lost(arena):
    buffer, calls = arena.allocate(100), []
    slot = buffer.slot
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    del buffer
    sys.setprofile(None)
    assert (calls, arena.allocate(100).slot) == ([], slot)


def test_closing_keeps_what_is_on_loan_and_frees_the_rest(arena):
    buffers = [arena.allocate(1 << 20) for _ in range(3)]
    for buffer in buffers:
        np.asarray(buffer)[:] = 7
    loan = lent(arena, buffers[1], slice(5000, 200_001))
    arena.close()
    assert (loan == 7).all()
    if hasattr(os, "memfd_create"):
        assert not np.asarray(buffers[0]).any()
        assert not np.asarray(buffers[1])[300_000:].any()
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
