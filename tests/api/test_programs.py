"""Whole programs: how they start, and what is left when they end."""

import json
import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import is_running, run_script, start_script, wait_for, write_cohort, write_shards
from tensorgen import Loader


@pytest.fixture
def folder(short_folder):
    write_shards(short_folder / "shards")
    return short_folder


def assert_nothing_is_left(folder, pids):
    wait_for(lambda: not any(map(is_running, pids)), seconds=5)
    assert not list((folder / "tmp").iterdir())


@pytest.mark.parametrize("use", ["pass", "held = next(iter(loader))", "held = list(loader)"])
def test_a_script_with_no_guard_a_lambda_and_no_close(folder, use):
    (folder / "helper.py").write_text("def double(x):\n    return 2 * x\n")
    out, err = run_script(
        folder,
        f"""
        import helper, tensorgen
        print("started")
        loader = tensorgen.Loader("shards/*.h5", num_workers=3, shuffle=False,
                                  transform=lambda sample, rng: (helper.double(sample[1]),))
        print(loader.worker_pids)
        {use}
        """,
        {"PYTHONDEVMODE": "1"},
    )
    started, pids = out.splitlines()
    assert (started, err) == ("started", "")
    assert not any(map(is_running, json.loads(pids)))
    assert_nothing_is_left(folder, [])


def test_a_notebook(folder):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    cells = [
        "import tensorgen\noffset = 1000\ndef shift(sample, rng):\n    return sample[0], sample[1] + offset",
        "loader = tensorgen.Loader('shards', transform=shift, num_workers=2)",
        "print(sum(int(y.sum()) for x, y in loader), *loader.worker_pids)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=str(folder), timeout=60)
    total, *pids = map(int, notebook.cells[-1].outputs[-1].text.split())
    assert (total, len(pids)) == (104950, 2)
    wait_for(lambda: not any(map(is_running, pids)))


def test_collecting_a_loader_stops_its_workers_and_closes_its_files(shards):
    def use(workers):
        loader = Loader(shards, num_workers=workers)
        next(iter(loader))
        return loader.worker_pids

    use(1)
    before = psutil.Process().num_fds()
    assert not any(map(is_running, use(2) + use(0)))
    assert psutil.Process().num_fds() == before


def test_a_worker_has_one_maths_thread_and_no_gpu_and_the_parent_is_left_alone(shards):
    def look(sample, rng):
        return os.environ["OMP_NUM_THREADS"], os.environ["CUDA_VISIBLE_DEVICES"] + "none"

    before = dict(os.environ)
    with Loader(shards, transform=look, batch_size=1, num_workers=1) as loader:
        assert [part.item() for part in loader.batch(0)] == ["1", "none"]
    assert dict(os.environ) == before


STUCK = """
    import itertools, os, sys, time, tensorgen
    def stuck(sample, rng):
        open(f"stuck{os.getpid()}", "w").close()
        sum(itertools.repeat(1))  # Native code that never lets go of the interpreter's lock.
    loader = tensorgen.Loader("shards", transform=stuck, num_workers=2)
    print(loader.worker_pids)
    if FORK and not os.fork():
        sys.stdin.read()
        os._exit(0)
    list(loader)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker needs the interpreter's lock to exit")
@pytest.mark.parametrize("fork", [False, True])
def test_no_worker_survives_its_parents_sigkill(folder, fork):
    with start_script(folder, STUCK.replace("FORK", str(fork))) as process:
        pids = json.loads(process.stdout.readline())
        wait_for(lambda: len(list(folder.glob("stuck*"))) == 2)
        process.kill()
        assert_nothing_is_left(folder, pids)


def test_a_parent_killed_while_its_workers_start_leaves_nothing(folder):
    source = """
        import os
        from tensorgen_workers.pool import ProcessPool
        print(ProcessPool(2, 10).pids)
        os.kill(os.getpid(), 9)
    """
    with start_script(folder, source) as process:
        assert_nothing_is_left(folder, json.loads(process.communicate()[0]))


def test_ctrl_c_gives_one_traceback(folder):
    with start_script(folder, STUCK.replace("FORK", "False"), start_new_session=True) as process:
        pids = json.loads(process.stdout.readline())
        wait_for(lambda: len(list(folder.glob("stuck*"))) == 2)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate(timeout=30)
    assert (err.count("Traceback"), err.splitlines()[-1]) == (1, "KeyboardInterrupt")
    assert_nothing_is_left(folder, pids)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_can_be_used_again_wherever_an_interrupt_lands(folder, workers):
    out, _ = run_script(
        folder,
        f"""
        import random, signal, tensorgen, support
        paths = support.write_shards(__import__("pathlib").Path("blocks"), **support.STORAGES["blocks"])
        arguments = dict(seed=1, batch_size=8, shuffle_buffer=support.SMALL_BUFFER, cache_size=3000)
        expected = support.epochs(paths, 1, **arguments)[0]
        loader = tensorgen.Loader(paths, num_workers={workers}, **arguments)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for _ in range({80 if workers == 0 else 12}):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.005))
                for _ in range(100):
                    list(loader)
            except KeyboardInterrupt:
                pass
            loader.set_epoch(0)
            assert support.as_bytes(loader) == expected
        print(len(loader.worker_pids))
        """,
    )
    assert out == f"{workers}\n"


def test_a_job_that_is_suspended_as_a_whole_is_no_timeout(folder):
    source = """
        import time, tensorgen
        loader = tensorgen.Loader("shards", transform=lambda s, rng: time.sleep(0.02) or s, batch_size=10,
                                  num_workers=1, timeout=1)
        for x, y in loader:
            print("step")
        print(loader.stats.restarts)
    """
    with start_script(folder, source, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGSTOP)
        time.sleep(2)
        os.killpg(process.pid, signal.SIGCONT)
        out, err = process.communicate(timeout=60)
    assert (out.split()[-1], err) == ("0", "")


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_drawn_only_on_a_terminal(tmp_path, terminal):
    write_cohort(tmp_path / "cohort", 5)
    write_shards(tmp_path / "blocks", chunks=(8, 4, 6), compression="gzip")
    source = (
        "import tensorgen, tensorgen.util.progress as progress; progress._DELAY_SECONDS = 0\n"
        "tensorgen.Loader('cohort', num_workers=1); list(tensorgen.Loader('blocks', num_workers=1))"
    )
    ours, theirs = pty.openpty() if terminal else os.pipe()
    subprocess.run(
        [sys.executable, "-c", source], cwd=tmp_path, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"}
    )
    os.write(theirs, b"end")
    drawn = b""
    while not drawn.endswith(b"end"):
        drawn += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert (b"Scanning 5 files" in drawn and b"Filling the shuffle buffer" in drawn) if terminal else drawn == b"end"


def test_closed_standard_streams_are_not_taken_for_shared_memory(folder):
    _, err = run_script(
        folder,
        """
        import os, sys, tensorgen, support
        os.close(0), os.close(1)
        loader = tensorgen.Loader("shards", transform=lambda s, rng: print("." * 9999) or s, num_workers=1)
        print(len(support.labels(loader)), file=sys.stderr)
        """,
    )
    assert err == "100\n"


def test_too_few_descriptors_are_an_error(folder):
    out, _ = run_script(
        folder,
        """
        import resource
        from tensorgen import Loader, WorkerError
        Loader("shards", num_workers=0).close()
        for limit in range(5, 30):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 1000))
            try:
                Loader("shards", num_workers=4)
            except WorkerError as error:
                print("Too many open files" in str(error))
        """,
    )
    assert out.split() == ["True"] * 25
