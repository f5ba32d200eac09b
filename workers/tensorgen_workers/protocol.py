"""The messages between the parent and a worker. Both ends are one user's, so messages are pickles."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import zmq

from tensorgen_workers.job import Slot, WorkerLoss

TASK_SOCKET = "tasks"
STATISTICS_SOCKET = "stats"

# Plain numbers, since arithmetic on pyzmq's enumerations costs more than the call.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)


def has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(_EVENTS)) & _POLLIN)


class Launch(NamedTuple):
    """A worker's command line: the folder of its sockets, and what it inherits."""

    folder: str
    #: These three are file descriptors. The worker writes its stack to the last on a crash, or when asked.
    arena: int
    lifeline: int
    stack_log: int
    #: Its progress cell.
    cell: Slot


class Load(NamedTuple):
    """The parent's message to load a job, which lies pickled in the arena with the arrays that all workers share."""

    #: The parent's `sys.path`.
    path: list[str]
    slot: Slot
    #: The start and stop within the slot of the pickle, and then of each read-only array.
    spans: list[tuple[int, int]]


class Run(NamedTuple):
    """The parent's message to queue tasks, each given as its key, its payload and its fatal items."""

    tasks: list[tuple[int, Any, dict[int, WorkerLoss]]]


class Cancel(NamedTuple):
    """The parent's message to drop those of these tasks that have not begun."""

    keys: list[int]


class Hello(NamedTuple):
    """A worker's first message, which says that it is connected."""


class Done(NamedTuple):
    """A worker's message with task keys and their results. A cancelled task is answered too: it holds buffers."""

    results: list[tuple[int, Any]]


class Raised(NamedTuple):
    """A worker's message that the job raised, which it does only through a defect or when it cannot be loaded."""

    #: What the worker was doing, such as "running a task".
    doing: str
    traceback: str
