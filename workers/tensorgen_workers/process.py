"""The parent's handle on one worker process: starting it, watching it and ending it."""

from __future__ import annotations

import contextlib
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

_ONE_THREAD = (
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
_NO_GPU = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# A socket's path may have about 104 bytes, of which the folder and the name take 25.
_LONGEST_TEMPORARY_FOLDER = 75
# While a worker imports, using the CPU counts as progress, for this long.
_IMPORT_SECONDS = 300.0
_STACK_SECONDS = 0.3
_DESCRIPTORS_TO_START = 20


def search_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def prepare_descriptors() -> None:
    """Raise unless there are enough descriptors for a worker, since libzmq aborts when it runs out.

    A standard stream that is closed becomes the null device. Otherwise the arena could take its number, and a
    `print` would write into shared memory.
    """
    with contextlib.ExitStack() as spare:
        for _ in range(_DESCRIPTORS_TO_START):
            descriptor = os.open(os.devnull, os.O_RDWR)
            if descriptor > 2:
                spare.callback(os.close, descriptor)
            else:
                os.set_inheritable(descriptor, True)


def _environment() -> dict[str, str]:
    return {
        **os.environ,
        **dict.fromkeys(_ONE_THREAD, "1"),
        **dict.fromkeys(_NO_GPU, ""),
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": os.pathsep.join(search_path()),
        "PYTHONSAFEPATH": "1",
    }


class WorkerProcess:
    """A fresh interpreter, with its own two sockets, so that nothing of it remains when it is replaced."""

    def __init__(self, sockets: zmq.Context[zmq.Socket[bytes]], arena: Arena) -> None:
        self.connected = False
        #: The tasks that it has not answered, by key.
        self.tasks: dict[int, Task] = {}
        self._cell_buffer = arena.allocate(CELL_BYTES)
        self._cell = np.asarray(self._cell_buffer).view(np.int64)
        self._cell[[BEAT, TASK, ITEM, READY]] = 0, -1, NO_ITEM, False
        self._progress = (0, 0.0)
        self._quiet_seconds = 0.0
        self._import_seconds = 0.0
        with contextlib.ExitStack() as resources:
            temporary = tempfile.gettempdir()
            fits = len(os.fsencode(temporary)) <= _LONGEST_TEMPORARY_FOLDER
            folder = tempfile.mkdtemp(prefix="tensorgen-", dir=temporary if fits else "/tmp")
            resources.callback(shutil.rmtree, folder, ignore_errors=True)
            self.channel = resources.enter_context(sockets.socket(zmq.DEALER))
            self.statistics = resources.enter_context(sockets.socket(zmq.PULL))
            self.channel.hwm = 0
            self.channel.linger = self.statistics.linger = 0
            self.channel.bind(f"ipc://{folder}/{TASK_SOCKET}")
            self.statistics.bind(f"ipc://{folder}/{STATISTICS_SOCKET}")
            self._stack_log = nameless_file("tensorgen-stack")
            resources.callback(os.close, self._stack_log)
            theirs, ours = lifeline.create()
            resources.callback(lifeline.release, ours)
            try:
                self._start(Launch(folder, arena.descriptor, theirs, self._stack_log, self._cell_buffer.slot))
            finally:
                os.close(theirs)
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
        """Whether it has died, or has now owed an answer for `timeout` seconds with no progress."""
        if not self.alive:
            return WorkerLoss(_describe_exit(self._process.returncode) + self._stack(), stalled=False)
        progress = int(self._cell[BEAT]), self._import_progress(elapsed)
        if progress != self._progress or not self.tasks:
            self._progress, self._quiet_seconds = progress, 0.0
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
        if self._cell[READY] or self._import_seconds > _IMPORT_SECONDS:
            return 0.0
        self._import_seconds += elapsed
        try:
            return sum(psutil.Process(self.pid).cpu_times()[:2])
        except psutil.Error:
            return 0.0

    def _where_stalled(self) -> str:
        with contextlib.suppress(psutil.Error):
            if psutil.Process(self.pid).status() == psutil.STATUS_STOPPED:
                return ": a signal had stopped it"
        self._process.send_signal(signal.SIGUSR1)
        deadline = time.monotonic() + _STACK_SECONDS
        stack = ""
        while time.monotonic() < deadline:
            time.sleep(0.02)
            stack, before = self._stack(), stack
            if stack and stack == before:
                break
        return stack

    def _stack(self) -> str:
        text = os.pread(self._stack_log, 8192, 0).decode(errors="replace").split("\nExtension modules")[0]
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
