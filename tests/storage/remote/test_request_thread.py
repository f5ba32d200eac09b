"""The thread that sends requests never keeps a program from going on, or from ending."""

import gc
import signal
import threading
import weakref

import numpy as np
import pytest

from support import labels, loader_of, run_script, samples_of, start_script, write, write_shards


def test_garbage_of_h5py_does_not_block_the_requests_that_h5py_waits_for(store, tmp_path):
    write(store.folder / "a.h5", x=np.ones((30, 200_000), "u1"))
    out, _ = run_script(
        tmp_path,
        f"""
        import faulthandler, gc, tensorgen
        faulthandler.dump_traceback_later(60, exit=True)

        def read(file, row):
            dataset = file["x"]
            gc.collect(0)
            cycle = [file["x"]]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(20 + 3 * row)
            return dataset[29 - row, :1]

        field = tensorgen.Field(read=read, shape=(1,))
        print(tensorgen.Samples("{store.address}/bucket/a.h5", "x", layout="rows", num_workers=0).values(field).sum())
        """,
    )
    assert out.strip() == "30"


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was(store, is_enabled):
    write_shards(store.folder)
    (gc.enable if is_enabled else gc.disable)()
    try:
        with loader_of("s3://bucket", storage_options=store.storage_options) as loader:
            assert labels(loader) == list(range(100))
            assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_garbage_is_collected_while_another_thread_waits_for_a_store(store):
    write_shards(store.folder)
    asked, may_answer = threading.Event(), threading.Event()
    store.intercept = lambda request: "s0.h5" in request.path and (asked.set() or not may_answer.wait(30))
    waiting = threading.Thread(target=samples_of, args=[f"{store.address}/bucket/s0.h5"])
    waiting.start()
    asked.wait(30)
    cycle = threading.Event()
    cycle.members = [[cycle] for _ in range(gc.get_threshold()[0] * 2)]
    watched = weakref.ref(cycle)
    del cycle
    samples_of(f"{store.address}/bucket/s1.h5")
    is_collected = watched() is None
    may_answer.set()
    waiting.join()
    assert is_collected


def test_a_program_that_keeps_the_error_of_an_outage_in_opening_a_file_does_not_crash_at_exit(store, tmp_path):
    write_shards(store.folder)
    store.intercept = lambda request: request.headers["Range"] != "bytes=0-0" and request.reply(500)
    out, _ = run_script(
        tmp_path,
        f"""
        import threading, tensorgen
        threading.Thread(target=lambda: threading.Event().wait(), daemon=True).start()  # It keeps the globals alive.
        try:
            tensorgen.Loader("{store.address}/bucket/s0.h5", "x", num_workers=0, timeout=0.2)
        except tensorgen.DataError as error:
            print(kept := error)
        """,
    )
    assert "status 500" in out


def test_ctrl_c_ends_a_wait_for_a_store(store, tmp_path):
    write_shards(store.folder)
    asked = threading.Event()
    store.intercept = lambda request: request.headers["Range"] != "bytes=0-0" and (asked.set() or request.reply(503))
    source = f"""
        import gc, tensorgen
        try:
            tensorgen.Loader("{store.address}/bucket/s0.h5", "x", num_workers=0)
        except KeyboardInterrupt:
            print("interrupted", gc.isenabled())
        """
    with start_script(tmp_path, source) as process:
        asked.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("interrupted True\n", "")
    assert process.returncode == 0
