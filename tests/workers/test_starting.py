"""Starting workers and sockets when an interrupt lands, or a folder has gone."""

import os
import signal
import sys
import tempfile
import threading

import pytest
import zmq

from support import labels, loader_of, wait_for
from tensorgen.service.client_socket import ClientSocket
from tensorgen.service.server_socket import ServerSocket
from tensorgen_workers.pool import ProcessPool


def start_client(folder):
    client = ClientSocket(f"ipc://{folder}/socket", None, 1, lambda: None)
    try:
        client.send(b"")
    finally:
        client.close()


STARTS = {
    "pool": lambda folder: ProcessPool(1, timeout=10),
    "client": start_client,
    "server": lambda folder: ServerSocket(f"ipc://{folder}/socket", None),
}


@pytest.mark.timeout(30, method="thread")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("interrupted_socket", [1, 2])
@pytest.mark.parametrize("start", STARTS)
def test_ctrl_c_just_as_a_socket_is_made(short_folder, monkeypatch, start, interrupted_socket):
    made, make = [], zmq.Socket.__init__

    def make_and_interrupt(socket, *arguments, **options):
        make(socket, *arguments, **options)
        made.append(socket)
        if len(made) == interrupted_socket:
            raise KeyboardInterrupt

    threads = set(threading.enumerate())
    monkeypatch.setattr(zmq.Socket, "__init__", make_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        STARTS[start](short_folder)
    assert all(socket.closed for socket in made[:-1])
    made[-1].close()  # As happens when the traceback is freed.
    wait_for(lambda: made[-1].context.closed and set(threading.enumerate()) <= threads)


def test_a_worker_is_replaced_after_the_temporary_and_working_folders_are_removed(shards, short_folder, monkeypatch):
    folder = short_folder / "job"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(sys, "path", [*sys.path, ""])
    monkeypatch.chdir(folder)
    with loader_of(shards, num_workers=1) as loader:
        labels(loader)
        (worker,) = loader.worker_pids
        folder.rmdir()
        os.kill(worker, signal.SIGKILL)
        assert wait_for(lambda: labels(loader) == list(range(100)) and loader.worker_pids not in ([], [worker]))
        assert [labels(loader) for _ in range(20)] == [list(range(100))] * 20
