"""What passes between the parent and a worker. Both ends are one user's, so messages are pickles."""

from __future__ import annotations

from typing import Any, NamedTuple, cast

import zmq

from tensorgen_workers.job import Slot, WorkerLoss

TASK_SOCKET = "tasks"
STATISTICS_SOCKET = "stats"

# Plain numbers, since arithmetic on pyzmq's enumerations costs more than the call.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


def has_message(socket: zmq.Socket[bytes]) -> bool:
    return bool(cast(int, socket.get(_EVENTS)) & _POLLIN)


class Launch(NamedTuple):
    """A worker's command line: the folder of its sockets, and what it inherits."""

    folder: str
    arena: int
    lifeline: int
    stack_log: int
    cell: Slot


class Load(NamedTuple):
    """A pickled job, followed in its slot by the read-only arrays that all workers share."""

    path: list[str]
    slot: Slot
    spans: list[tuple[int, int]]


class Run(NamedTuple):
    """Tasks, each as its key, its payload and its fatal items."""

    tasks: list[tuple[int, Any, dict[int, WorkerLoss]]]


class Cancel(NamedTuple):
    keys: list[int]


class Hello(NamedTuple):
    """The worker is connected."""


class Done(NamedTuple):
    """Keys with their results. A cancelled task is answered too, since it holds buffers."""

    results: list[tuple[int, Any]]


class Raised(NamedTuple):
    """The job raised, which it does only through a defect or when it cannot be loaded."""

    doing: str
    traceback: str
