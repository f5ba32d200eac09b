"""The life of a worker process: connect, run tasks, and answer."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import mmap
import os
import pickle
import resource
import shutil
import signal
import sys
import time
import traceback
from collections import deque
from typing import Any, Final, NoReturn

import zmq

from tensorgen_workers import lifeline
from tensorgen_workers.engine import JobError
from tensorgen_workers.job import NO_ITEM, READY, TASK, Context, Job, Slot, WorkerLoss
from tensorgen_workers.protocol import (
    STATISTICS_SOCKET,
    TASK_SOCKET,
    Cancel,
    Done,
    Hello,
    Launch,
    Load,
    Raised,
    Run,
    has_message,
)

# A message wakes four threads and costs as much as a small task, so a busy worker sends few.
_HOLD_SECONDS = 0.01
_REPORT_SECONDS = 0.1
_WANTED_DESCRIPTORS = 16384
_MOST_QUEUED_REPORTS = 64

#: A task's key, its payload and its fatal items. It is a plain tuple, which is quickest to pickle.
_QueuedTask = tuple[int, Any, dict[int, WorkerLoss]]
_PAYLOAD: Final = 1


def main(argument: str) -> NoReturn:
    """Run this process as a worker. `argument` is a `Launch` as JSON."""
    *inherited, cell = json.loads(argument)
    launch = Launch(*inherited, cell=Slot(*cell))  # type: ignore[misc]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    faulthandler.enable(launch.stack_log, all_threads=False)
    faulthandler.register(signal.SIGUSR1, launch.stack_log, all_threads=False)
    for descriptor in launch.arena, launch.lifeline, launch.stack_log:
        os.set_inheritable(descriptor, False)
    _raise_descriptor_limit()
    _Worker(launch).serve()


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _yield_to_trainer() -> None:
    """Keep this thread's share of the CPU, but never take a core from the trainer just by waking up."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class _Worker:
    """The main loop of a worker process, which takes its parent's messages, runs tasks and sends their results."""

    _job: Job

    def __init__(self, launch: Launch) -> None:
        self._arena = launch.arena
        self._segments: dict[int, mmap.mmap] = {}
        cell = launch.cell
        self._cell = memoryview(self._segment(cell))[cell.offset : cell.offset + cell.size].cast("q")
        self._context = Context(self._segment, self._cell, isolated=True)
        self._queue: deque[_QueuedTask] = deque()
        self._report_due = 0.0
        self._zmq_context = zmq.Context()
        self._channel = self._connect(launch, zmq.DEALER, TASK_SOCKET, backlog=0)
        self._statistics = self._connect(launch, zmq.PUSH, STATISTICS_SOCKET, backlog=_MOST_QUEUED_REPORTS)
        # With the names gone nobody else can connect, and no kind of exit leaves a file.
        shutil.rmtree(launch.folder, ignore_errors=True)
        lifeline.die_with_parent(launch.lifeline)
        _yield_to_trainer()
        self._send(Hello())

    def serve(self) -> NoReturn:
        while True:
            while not self._queue or has_message(self._channel):
                idle_with_reports = not self._queue and self._context.reports
                if idle_with_reports and not self._channel.poll(int(_REPORT_SECONDS * 1000)):
                    self._send_reports()
                self._handle_message(pickle.loads(self._channel.recv()))
            try:
                self._run_some()
            except JobError as error:
                self._send(error)
            except Exception:
                self._send(Raised("running a task", traceback.format_exc()))

    def _connect(self, launch: Launch, kind: int, name: str, backlog: int) -> zmq.Socket[bytes]:
        """Connect a socket to the parent, or exit if the parent dies first. A `backlog` of 0 means no limit."""
        socket: zmq.Socket[bytes] = self._zmq_context.socket(kind)
        socket.sndhwm = backlog
        socket.rcvhwm = 0
        socket.immediate = True  # Writable only once it is really connected.
        socket.connect(f"ipc://{launch.folder}/{name}")
        poller = zmq.Poller()
        poller.register(socket, zmq.POLLOUT)
        poller.register(launch.lifeline, zmq.POLLIN)
        if launch.lifeline in dict(poller.poll()):
            shutil.rmtree(launch.folder, ignore_errors=True)
            os._exit(0)
        return socket

    def _segment(self, slot: Slot) -> mmap.mmap:
        if slot.segment not in self._segments:
            self._segments[slot.segment] = mmap.mmap(self._arena, slot.segment_size, offset=slot.segment)
        return self._segments[slot.segment]

    def _handle_message(self, message: Load | Run | Cancel) -> None:
        if isinstance(message, Run):
            self._queue.extend(message.tasks)
        elif isinstance(message, Cancel):
            cancelled = set(message.keys)
            self._send(Done([(key, None) for key, _, _ in self._queue if key in cancelled]))
            self._queue = deque((key, payload, fatal) for key, payload, fatal in self._queue if key not in cancelled)
        else:
            try:
                self._load(message)
            except BaseException:
                self._send(Raised("loading its job", traceback.format_exc()))

    def _load(self, message: Load) -> None:
        self._cell[READY] = False
        if hasattr(self, "_job"):
            self._job.close()
        sys.path[:] = message.path
        view = self._context.view(message.slot).toreadonly()
        pickled, *arrays = (view[start:stop] for start, stop in message.spans)
        self._job = pickle.loads(pickled, buffers=arrays)
        self._context.working_on()
        self._cell[READY] = True

    def _run_some(self) -> None:
        """Run the next task and any quick ones of its kind that follow, and answer them all in one message."""
        queue = self._queue
        deadline = time.monotonic() + _HOLD_SECONDS
        tasks = [queue.popleft()]
        results = [self._run(tasks[0])]
        kind = type(tasks[0][_PAYLOAD])
        # Half the queue is left, to be busy with until more comes. A task of another kind may be a slow one,
        # which finished results should not wait for.
        while len(queue) > len(tasks) and type(queue[0][_PAYLOAD]) is kind and time.monotonic() < deadline:
            tasks.append(queue.popleft())
            results.append(self._run(tasks[-1]))
        while not self._job.confirm():
            results = [self._run(task) for task in tasks]
        if time.monotonic() > self._report_due:
            self._send_reports()
        self._send(Done(results))

    def _run(self, task: _QueuedTask) -> tuple[int, Any]:
        key, payload, self._context.fatal_items = task
        self._context.working_on()
        self._cell[TASK] = key
        result = self._job.run(payload, self._context)
        self._context.working_on(NO_ITEM)
        return key, result

    def _send_reports(self) -> None:
        reports = self._context.reports
        if reports:
            self._report_due = time.monotonic() + _REPORT_SECONDS
            # When the queue is full the totals stay here, and go on adding up.
            with contextlib.suppress(zmq.Again):
                self._statistics.send(pickle.dumps(reports), zmq.NOBLOCK)
                reports.clear()

    def _send(self, message: Hello | Done | Raised | JobError) -> None:
        self._channel.send(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
