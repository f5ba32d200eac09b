"""A thread that prepares batches while the trainer takes its step."""

from __future__ import annotations

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# Beside a step that is longer than this, starting a thread again costs next to nothing.
_IDLE_SECONDS = 0.1
_EXIT_SECONDS = 2.0

_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class BackgroundThread:
    """A thread that calls functions in the order in which they are submitted.

    It starts with the first, and ends by itself once it has been idle for a tenth of a second. So it needs no closing,
    and an iteration that is broken off or never finished leaves no thread.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        #: It keeps the thread from ending just as a call is submitted.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Have the thread call `function`. The future gives its result, or raises its error."""
        future: Future[T] = Future()
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                _threads.add(self._thread)
                self._thread.start()
            self._calls.put((function, future))
        return future

    def _run(self) -> None:
        while True:
            try:
                _call(*self._calls.get(timeout=_IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if self._calls.empty():
                        self._thread = None
                        return


def _call(function: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:  # Whoever waits for the result would otherwise wait for ever.
        future.set_exception(error)


@atexit.register
def _join_threads() -> None:
    """Give calls a bounded time to end, since a daemon thread that leaves C++ code during shutdown aborts Python."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for thread in list(_threads):
        if thread.is_alive():
            thread.join(max(deadline - time.monotonic(), 0))
