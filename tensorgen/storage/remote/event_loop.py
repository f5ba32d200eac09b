"""The thread in which a process's requests run, many at a time."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import os
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tensorgen.errors import StoreError
from tensorgen.storage.remote.garbage_collection import pause_collection, resume_collection
from tensorgen.storage.remote.scope import RequestScope, is_current

T = TypeVar("T")

#: The most requests that one process has in flight.
MOST_REQUESTS = 32

_THREAD_NAME = "tensorgen-requests"
_BEAT_SECONDS = 0.05
_FORKED = (
    "URLs cannot be read in a fork of a process that has read some, since the HTTP client's threads do not survive a "
    'fork. Use a Loader, or start the processes afresh, as with DataLoader(multiprocessing_context="spawn").'
)


class _LoopThread:
    """An event loop in a daemon thread, so that no request can keep the program from ending."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.loop = asyncio.new_event_loop()
        self.request_slots = asyncio.Semaphore(MOST_REQUESTS)
        self._thread = threading.Thread(target=self.loop.run_forever, name=_THREAD_NAME, daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _stop(self) -> None:
        """Cancel what is left, since the HTTP client's threads must not call into an interpreter that is ending."""

        async def cancel_all() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            self.loop.stop()

        if os.getpid() == self.pid:
            asyncio.run_coroutine_threadsafe(cancel_all(), self.loop)
            self._thread.join(1)


_started: list[_LoopThread] = []
_starting = threading.Lock()


def _loop_thread() -> _LoopThread:
    if not _started:
        with _starting:
            if not _started:
                _started.append(_LoopThread())
    return _started[0]


def request_slots() -> asyncio.Semaphore:
    """What a request holds while it is in flight."""
    return _loop_thread().request_slots


def start(work: Coroutine[Any, Any, T], scope: RequestScope) -> Future[T]:
    """Start some requests. If they find that the store has failed, so does every wait in their scope."""
    if _loop_thread().pid != os.getpid():
        work.close()
        scope.failure = StoreError(_FORKED)
        raise scope.failure

    def on_done(future: Future[T]) -> None:
        scope.unfinished.discard(future)
        if not future.cancelled() and isinstance(error := future.exception(), StoreError):
            scope.failure = scope.failure or error

    if is_current(scope) and threading.current_thread().name != _THREAD_NAME:
        pause_collection(scope)  # Until the scope ends, since h5py may take its lock before it waits.
    future = asyncio.run_coroutine_threadsafe(work, _loop_thread().loop)
    scope.unfinished.add(future)
    future.add_done_callback(on_done)
    return future


def wait(future: Future[T], scope: RequestScope) -> T:
    """The result of some requests, once they have ended."""
    if not future.done():
        began, this_wait = time.perf_counter(), object()
        try:
            pause_collection(scope if is_current(scope) else this_wait)
            while scope.failure is None and not future.done():
                concurrent.futures.wait([future], _BEAT_SECONDS)
                scope.beat()
        finally:
            resume_collection(this_wait)
        scope.traffic.wait_seconds += time.perf_counter() - began
    if scope.failure is None and isinstance(error := future.exception(), StoreError):
        scope.failure = error
    if scope.failure is not None:
        raise scope.failure
    return future.result()
