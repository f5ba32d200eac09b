"""The parent's handle on one worker process: starting it, watching it and ending it."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil
import zmq

from tensorgen_workers import lifeline
from tensorgen_workers.arena import Arena, nameless_file
from tensorgen_workers.engine import Task
from tensorgen_workers.job import BEAT, CELL_BYTES, ITEM, NO_ITEM, READY, TASK, WorkerLoss
from tensorgen_workers.protocol import STATISTICS_SOCKET, TASK_SOCKET, Cancel, Launch, Load, Run
from tensorgen_workers.sockets import SocketSet
from tensorgen_workers.temporary import in_temporary_folder

_THREAD_COUNT_VARIABLES = (
    "BLOSC_NTHREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TF_NUM_INTEROP_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_GPU_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# A socket's path may have about 104 bytes, of which the folder and the name take 25.
_LONGEST_TEMPORARY_FOLDER = 75
# While a worker imports, using the CPU counts as progress, for this long.
_IMPORT_SECONDS = 300.0
# How long a stalled worker has to write its stack, how often the log is read meanwhile, and how much of it.
_STACK_SECONDS = 0.3
_STACK_POLL_SECONDS = 0.02
_STACK_BYTES = 8192
_DESCRIPTORS_TO_START = 20
_STDERR = 2
_NO_TASK = -1


def search_path() -> list[str]:
    """This process's `sys.path` with absolute entries, so that a worker imports the same modules."""
    entries = []
    for entry in sys.path:
        if isinstance(entry, str):
            with contextlib.suppress(FileNotFoundError):  # It is relative, and the working directory has been removed.
                entries.append(os.path.abspath(entry))
    return entries


def prepare_descriptors() -> None:
    """Raise unless there are enough descriptors for a worker, since libzmq aborts when it runs out.

    A standard stream that is closed becomes the null device. Otherwise the arena could take its number, and a
    `print` would write into shared memory.
    """
    with contextlib.ExitStack() as spare:
        for _ in range(_DESCRIPTORS_TO_START):
            descriptor = os.open(os.devnull, os.O_RDWR)
            if descriptor > _STDERR:
                spare.callback(os.close, descriptor)
            else:
                os.set_inheritable(descriptor, True)


def _new_socket_folder(temporary: str) -> str:
    if len(os.fsencode(temporary)) > _LONGEST_TEMPORARY_FOLDER:
        raise OSError(errno.ENAMETOOLONG, "The path is too long to hold a socket", temporary)
    return tempfile.mkdtemp(prefix="tensorgen-", dir=temporary)


def _environment() -> dict[str, str]:
    """A worker's environment: the parent's, with one thread for each library and no GPU."""
    return {
        **os.environ,
        **dict.fromkeys(_THREAD_COUNT_VARIABLES, "1"),
        **dict.fromkeys(_GPU_VISIBILITY_VARIABLES, ""),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(search_path()),
        "PYTHONSAFEPATH": "1",
    }


class WorkerProcess:
    """The parent's handle on one worker of a `ProcessPool`.

    The worker is a fresh interpreter with its own two sockets, `channel` for tasks and `statistics` for reports, so
    that nothing of it remains when it is replaced.
    """

    def __init__(self, socket_set: SocketSet, arena: Arena) -> None:
        self.connected = False
        #: The tasks that it has not answered, by key.
        self.tasks: dict[int, Task] = {}
        self._cell_buffer = arena.allocate(CELL_BYTES)
        self._cell = np.asarray(self._cell_buffer).view(np.int64)
        self._cell[[BEAT, TASK, ITEM, READY]] = 0, _NO_TASK, NO_ITEM, False
        # The heartbeat count and the CPU time of its imports, at the last examination.
        self._progress = (0, 0.0)
        self._quiet_seconds = 0.0
        self._import_seconds = 0.0
        with contextlib.ExitStack() as resources:
            folder = in_temporary_folder(_new_socket_folder)
            resources.callback(shutil.rmtree, folder, ignore_errors=True)
            self.channel = resources.enter_context(socket_set.open(zmq.DEALER))
            self.statistics = resources.enter_context(socket_set.open(zmq.PULL))
            self.channel.hwm = 0
            self.channel.bind(f"ipc://{folder}/{TASK_SOCKET}")
            self.statistics.bind(f"ipc://{folder}/{STATISTICS_SOCKET}")
            self._stack_log = nameless_file("tensorgen-stack")
            resources.callback(os.close, self._stack_log)
            worker_end, parent_end = lifeline.create()
            resources.callback(lifeline.release, parent_end)
            try:
                self._start(Launch(folder, arena.descriptor, worker_end, self._stack_log, self._cell_buffer.slot))
            finally:
                os.close(worker_end)
            self._resources = resources.pop_all()

    def _start(self, launch: Launch) -> None:
        # The worker inherits the mask, so a Ctrl-C cannot reach it before it has chosen to ignore them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGUSR1])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "tensorgen_workers", json.dumps(launch)],
                stdin=subprocess.DEVNULL,
                env=_environment(),
                pass_fds=(launch.arena, launch.lifeline, launch.stack_log),
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def suspect(self) -> tuple[Task | None, int]:
        """The unanswered task that it began last, and the item that it was working on."""
        return self.tasks.get(int(self._cell[TASK])), int(self._cell[ITEM])

    def send(self, message: Load | Run | Cancel) -> None:
        """Send without blocking. A worker that is not connected is told all it needs once it is."""
        if self.connected:
            with contextlib.suppress(zmq.Again):  # It has died, which `examine` will find.
                self.channel.send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), zmq.NOBLOCK)

    def examine(self, elapsed: float, timeout: float) -> WorkerLoss | None:
        """The worker's loss, if it has died or has owed an answer for `timeout` seconds with no progress.

        `elapsed` is the time since the last call.
        """
        if not self.alive:
            return WorkerLoss(_describe_exit(self._process.returncode) + self._logged_stack(), stalled=False)
        progress = int(self._cell[BEAT]), self._import_progress(elapsed)
        if progress != self._progress or not self.tasks:
            self._progress = progress
            self._quiet_seconds = 0.0
            return None
        self._quiet_seconds += elapsed
        if self._quiet_seconds < timeout:
            return None
        return WorkerLoss(f"made no progress for {timeout:g} s{self._where_stalled()}", stalled=True)

    def kill(self) -> None:
        self._process.kill()

    def reap(self, seconds: float) -> bool:
        """Release a killed worker. False if it is still there, held by the kernel in some I/O."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._resources.close()
        return not self.alive

    def _import_progress(self, elapsed: float) -> float:
        """The worker's CPU seconds while it starts and loads its job, when it has no heartbeat. Otherwise 0."""
        if self._cell[READY] or self._import_seconds > _IMPORT_SECONDS:
            return 0.0
        self._import_seconds += elapsed
        try:
            times = psutil.Process(self.pid).cpu_times()
        except psutil.Error:
            return 0.0
        return float(times.user + times.system)

    def _where_stalled(self) -> str:
        """The end of the message about a stall: that the worker is stopped, or the stack that it writes when asked."""
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self.pid).status() == psutil.STATUS_STOPPED:
                return ": a signal had stopped it"
        self._process.send_signal(signal.SIGUSR1)
        deadline = time.monotonic() + _STACK_SECONDS
        stack = ""
        while time.monotonic() < deadline:
            time.sleep(_STACK_POLL_SECONDS)
            before = stack
            stack = self._logged_stack()
            if stack and stack == before:
                break
        return stack

    def _logged_stack(self) -> str:
        text = os.pread(self._stack_log, _STACK_BYTES, 0).decode(errors="replace")
        text = text.split("\nExtension modules")[0]
        return f"\n{text.strip()}" if text else ""


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = " (likely out of memory, unless somebody killed it)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"
