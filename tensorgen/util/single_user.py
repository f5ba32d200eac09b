"""A base for resources that one thread uses at a time, and any thread may close."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeVar

from tensorgen.errors import ConfigError

T = TypeVar("T")

_CLOSE_SECONDS = 2.0


class SingleUserResource(ABC):
    """A resource that one thread uses at a time, and any thread may close, such as a pipeline or a connection.

    Unless it is `forkable`, only the process that made it may use it.
    """

    #: The messages for a use after closing, from a forked process, and from inside another use.
    _CLOSED: ClassVar[str]
    _FORKED: ClassVar[str]
    _REENTERED: ClassVar[str]

    def __init__(self, *, forkable: bool) -> None:
        self._forkable = forkable
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._closed = False

    def require_open(self) -> None:
        if self._closed:
            raise ConfigError(self._CLOSED)

    def close(self) -> None:
        self._closed = True
        if self._is_in_fork():
            return
        # Whoever holds the lock sees the flag within one step, and then stops by itself.
        if self._holder != threading.get_ident() and self._lock.acquire(timeout=_CLOSE_SECONDS):
            try:
                self._stop()
            finally:
                self._lock.release()

    def _is_in_fork(self) -> bool:
        return os.getpid() != self._owner and not self._forkable

    def _guarded(self, work: Callable[[], T]) -> T:
        """Do some work as the only user."""
        if self._is_in_fork():
            raise ConfigError(self._FORKED)
        if self._holder == threading.get_ident():
            raise ConfigError(self._REENTERED)
        with self._lock:
            try:
                self._holder = threading.get_ident()
                self.require_open()
                return work()
            except BaseException as error:
                self._recover(error)
                raise
            finally:
                self._holder = None
                if self._closed:
                    self._stop()

    @abstractmethod
    def _recover(self, error: BaseException) -> None:
        """Be fit for use again after an error or an interrupt. It may raise another error in that one's place."""

    @abstractmethod
    def _stop(self) -> None:
        """Release everything. It may be called again."""
