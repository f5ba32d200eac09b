"""The scope of some requests: whom they tell of their progress, and how their failure gets out.

h5py and users' functions stand between a task and its requests. They pass no arguments down, and may swallow an error
on its way up. So a task opens a scope, which requests find by themselves, and which raises their failure when it ends.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tensorgen.errors import StoreError
from tensorgen.settings import DiskCacheSettings
from tensorgen.storage.remote.garbage_collection import resume_collection
from tensorgen.util.counters import Traffic
from tensorgen_workers.engine import JobError
from tensorgen_workers.job import Context


@dataclass(eq=False, slots=True)
class RequestScope:
    """The requests of one task, or of one listing."""

    #: Called during every wait. Requests have their own deadline, so a wait for one must not count as a stall.
    beat: Callable[[], None] = lambda: None
    #: The seconds for which a request is tried, in place of those of its URL's `Access`.
    timeout: float | None = None
    disk_cache: DiskCacheSettings | None = None
    traffic: Traffic = field(default_factory=Traffic)
    #: The first failure of a store. Every later wait raises it at once.
    failure: StoreError | None = None
    unfinished: set[Future[Any]] = field(default_factory=set)
    is_open: bool = True


_current: ContextVar[RequestScope | None] = ContextVar("request_scope", default=None)


def is_current(scope: RequestScope) -> bool:
    """Whether this thread has entered a scope, and so will end it."""
    return _current.get() is scope and scope.is_open


def current_scope() -> RequestScope:
    """This thread's scope, or else a new one."""
    return _current.get() or RequestScope()


@contextlib.contextmanager
def entered(scope: RequestScope) -> Iterator[RequestScope]:
    """Make a scope the current one. At the end its unfinished requests are cancelled, and any failure is raised."""
    token = _current.set(scope)
    try:
        yield scope
    except Exception:
        if scope.failure is None:
            raise
    finally:
        _current.reset(token)
        scope.is_open = False
        for future in scope.unfinished.copy():
            future.cancel()
        resume_collection(scope)
    if scope.failure is not None:
        # Its frames may hold a handle of h5py's for a `RemoteFile`. HDF5 crashes at exit if one of those is left.
        traceback.clear_frames(scope.failure.__traceback__)
        raise scope.failure


@contextlib.contextmanager
def task_scope(
    context: Context, timeout: float | None = None, disk_cache: DiskCacheSettings | None = None
) -> Iterator[RequestScope]:
    """The scope of a job's task. A store's failure ends the job, and so can never count as a bad sample."""
    try:
        with entered(RequestScope(context.beat, timeout, disk_cache)) as scope:
            yield scope
    except StoreError as error:
        raise JobError(error) from None
