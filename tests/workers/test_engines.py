import os
import stat
import tempfile

import numpy as np
import pytest
from toy_job import ToyJob

from support import is_running, wait_for
from tensorgen_workers.engine import EngineError
from tensorgen_workers.inline import InlineEngine
from tensorgen_workers.pool import LOSSES_UNTIL_FATAL, ProcessPool


@pytest.fixture
def start():
    engines = []

    def start(workers, job=None, timeout=60):
        engines.append(ProcessPool(workers, timeout) if workers else InlineEngine())
        engines[-1].load(job or ToyJob())
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_task_sees_what_an_earlier_one_wrote_also_after_the_arena_grew(start, workers):
    engine = start(workers)
    engine.wait(engine.submit(("pid",)))
    buffer = engine.arena.allocate(200 << 20)
    writer = engine.submit(("fill", buffer.slot, b"hello"), [buffer])
    assert engine.wait(engine.submit(("read", buffer.slot, 5), [buffer], after=[writer])) == b"hello"


def test_every_worker_gets_tasks_and_close_ends_them_all(start):
    engine = start(3)
    pids = engine.pids
    assert {engine.wait(task) for task in [engine.submit(("pid",)) for _ in range(3)]} == set(pids)
    engine.close()
    assert len(pids) == 3
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("writable", [True, False])
def test_only_read_only_arrays_of_a_job_are_shared(start, writable):
    table = np.arange(1000)
    table.flags.writeable = writable
    engine = start(1, ToyJob(table))
    assert engine.wait(engine.submit(("look_up",))) == (499500, writable)


@pytest.mark.parametrize("workers", [0, 2])
def test_statistics_add_up_and_never_block_a_worker(start, workers):
    engine = start(workers)
    for _ in range(3000):
        engine.wait(engine.submit(("count",)))
    counts = []
    wait_for(lambda: engine.poll() or counts.append(engine.drain_reports().get("tasks", 0)) or sum(counts) >= 3000)
    assert sum(counts) == 3000


def test_a_cancelled_task_is_not_run(start, tmp_path):
    engine = start(1)
    engine.wait(engine.submit(("pid",)))
    engine.submit(("wait_for", tmp_path / "go"))
    unwanted = engine.submit(("touch", tmp_path / "ran"))
    for _ in range(3):
        engine.step()
    engine.cancel([unwanted])
    engine.step()
    (tmp_path / "go").touch()
    engine.wait(unwanted)
    assert not (tmp_path / "ran").exists()


def test_an_exception_in_the_job_arrives_with_its_traceback(start):
    engine = start(1)
    with pytest.raises(EngineError, match=r"(?s)in raise_.*KeyError: 'a defect'"):
        engine.wait(engine.submit(("raise_",)))


def test_an_item_that_always_kills_is_shown_to_the_job(start):
    engine = start(1)
    assert engine.wait(engine.submit(("die", 5))) == "exited with status 7"
    assert engine.restarts == LOSSES_UNTIL_FATAL


def test_a_task_that_always_kills_is_an_error(start):
    engine = start(1)
    with pytest.raises(EngineError, match=r"3 workers were lost on .*die.*status 7"):
        engine.wait(engine.submit(("die", -1)))


def test_a_task_that_always_hangs_is_an_error_with_its_stack(start):
    engine = start(1, timeout=0.3)
    with pytest.raises(EngineError, match=r"(?s)no progress for 0.3 s.*in hang") as caught:
        engine.wait(engine.submit(("hang",)))
    assert caught.value.stalled


def test_workers_that_cannot_start_are_an_error(start, monkeypatch):
    monkeypatch.setattr("sys.executable", "/usr/bin/false")
    engine = start(2)
    with pytest.raises(EngineError, match=r"in a row were lost.*status 1"):
        engine.wait(engine.submit(("pid",)))


def test_sockets_are_private_and_lose_their_names_once_connected(start, short_folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(short_folder))
    modes, make = [], tempfile.mkdtemp

    def watched(**options):
        folder = make(**options)
        modes.append((os.path.dirname(folder), stat.S_IMODE(os.stat(folder).st_mode)))
        return folder

    monkeypatch.setattr(tempfile, "mkdtemp", watched)
    engine = start(1)
    engine.wait(engine.submit(("pid",)))
    assert modes == [(str(short_folder), 0o700)]
    assert not list(short_folder.iterdir())


def test_a_long_temporary_folder_is_no_obstacle(start, tmp_path, monkeypatch):
    (deep := tmp_path / ("d" * 120)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    engine = start(1)
    assert engine.wait(engine.submit(("pid",))) in engine.pids
