"""The server's loop. It has one thread, which never waits for any one client."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import NoReturn

from tensorgen.errors import ConfigError, DataError, TensorgenError, WorkerError
from tensorgen.pipeline.runner import public_error
from tensorgen.plan.job_spec import JobSpec
from tensorgen.service.fingerprint import fingerprint
from tensorgen.service.keys import CurveKey
from tensorgen.service.replies import PULSE, Frames, encode_batch, encode_description, encode_error
from tensorgen.service.requests import (
    MOST_CLIENTS,
    MOST_WAITING,
    ClientSettings,
    MalformedRequest,
    Request,
    parse_request,
)
from tensorgen.service.server_socket import ClientGone, ServerSocket
from tensorgen.service.session import Session
from tensorgen.service.shared_workers import SharedWorkers
from tensorgen.util.sizes import format_size
from tensorgen.util.user_modules import SourceSnapshot
from tensorgen_workers.engine import EngineError
from tensorgen_workers.job import UnpicklableJob
from tensorgen_workers.scheduler import ClientQueue

logger = logging.getLogger("tensorgen")

# A pulse tells a waiting client that the server is alive, and the server whether an idle one still is.
_PULSE_SECONDS = 0.2
_IDLE_PULSE_SECONDS = 30.0
_STEP_MILLISECONDS = 50
# ZeroMQ does not say when one client has room again. It is tried often at first, and then at each step.
_RETRY_SECONDS = 0.1
_RETRY_MILLISECONDS = 1
_MOST_UNSENT = 4 * MOST_WAITING
# No client prefetches more than the memory divided by this, so that there is room for several.
_PREFETCH_DIVISOR = 16
_SECONDS_TO_CLEAN_UP = 0.5


class _NoMemory(ConfigError):
    """The error for a client that does not fit in `--memory`. It answers all of that client's waiting requests."""


@dataclass(eq=False)
class _ClientState:
    """What the server holds for one connected client."""

    #: Its ZeroMQ routing id.
    route: bytes
    #: The requests that have yet to be answered, and the replies that it has yet to make room for.
    requests: deque[Request] = field(default_factory=deque)
    unsent: deque[Frames] = field(default_factory=deque)
    session: Session | None = None
    #: The memory that is set aside for it. It never shrinks, so a client that was let in is not put out by others.
    reserved: int = 0
    #: The server's count of worker restarts when this client was last told of them.
    restarts_reported: int = 0
    last_sent: float = field(default_factory=time.monotonic)

    def refuse_all(self, error: TensorgenError) -> None:
        self.unsent += [encode_error(request.id, error) for request in self.requests]
        self.requests.clear()


class BatchServer:
    """The server behind `tensorgen serve`, which makes batches for many clients with one set of workers.

    It is ready, and listening at `address`, once it is made. It refuses a client that would take it past `memory`
    bytes.
    """

    def __init__(self, job_spec: JobSpec, address: str, key: CurveKey | None, memory: int) -> None:
        self._job_spec = JobSpec(job_spec.mixture, replace(job_spec.settings, served=True))
        self._user_source = SourceSnapshot()
        self._memory = memory
        self._clients: dict[bytes, _ClientState] = {}
        self._restarts = 0
        #: When to look for clients that have gone, and to give back the memory of those that have.
        self._clean_up_at: float | None = None
        with contextlib.ExitStack() as stack:
            try:
                self._workers = SharedWorkers(self._job_spec, self._user_source)
                stack.callback(self._workers.engine.close)
                self._fingerprint = fingerprint(self._job_spec, ClientQueue(self._workers.scheduler, 0))
            except (EngineError, UnpicklableJob) as error:
                raise public_error(error) from None
            self._socket = ServerSocket(address, key)
            stack.pop_all()
        self.address = self._socket.address

    def run(self) -> NoReturn:
        while True:
            try:
                self._step()
            except EngineError as error:
                self._recover(error)

    def close(self) -> None:
        try:
            self._socket.close()
        finally:
            self._workers.engine.close()

    def _step(self) -> None:
        """One turn of the loop: wait briefly for workers or clients, take in requests, and send what is ready."""
        workers = self._workers
        now = time.monotonic()
        retrying = any(client.unsent and now - client.last_sent < _RETRY_SECONDS for client in self._clients.values())
        workers.scheduler.dispatch()
        workers.engine.step_beside(self._socket.sockets, _RETRY_MILLISECONDS if retrying else _STEP_MILLISECONDS)
        workers.engine.drain_reports()
        self._restarts += workers.engine.restarts
        workers.engine.restarts = 0
        for route, frames in self._socket.receive():
            self._queue_request(route, frames)
        for client in list(self._clients.values()):
            try:
                if client.route in self._clients:
                    self._serve(client)
            except ClientGone:
                self._remove_client(client)
        if self._socket.has_lost_connection():
            self._schedule_clean_up()
        if self._clean_up_at is not None and now > self._clean_up_at:
            self._clean_up_at = None
            self._remove_disconnected()
            workers.engine.arena.trim()

    def _queue_request(self, route: bytes, frames: list[bytes]) -> None:
        """Queue a client's request, or a refusal if it is malformed or past a limit."""
        if route not in self._clients and len(self._clients) >= MOST_CLIENTS:
            self._remove_disconnected()
        if route not in self._clients and len(self._clients) >= MOST_CLIENTS:
            with contextlib.suppress(ClientGone):
                self._socket.send(
                    route, encode_error(None, ConfigError(f"The server has {MOST_CLIENTS} clients already."))
                )
            return
        if (client := self._clients.get(route)) is None:
            client = self._clients[route] = _ClientState(route, restarts_reported=self._restarts)
        try:
            request = parse_request(frames)
            if request.restart:
                client.requests.clear()
            if len(client.requests) >= MOST_WAITING:
                raise MalformedRequest(f"A client may have {MOST_WAITING} requests waiting.", request.id)
            # One batch that is wanted now does not wait for those that were asked for ahead.
            if request.ahead:
                client.requests.append(request)
            else:
                client.requests.insert(sum(not waiting.ahead for waiting in client.requests), request)
        except MalformedRequest as error:
            if len(client.unsent) < _MOST_UNSENT:
                client.unsent.append(encode_error(error.id, ConfigError(f"The server refuses the request. {error}")))

    def _serve(self, client: _ClientState) -> None:
        """Answer a client's requests in order, as far as they are ready and it has room, and send a pulse if due."""
        while self._flush(client) and client.requests:
            request = client.requests[0]
            try:
                answer = self._answer(client, request)
            except _NoMemory as error:
                client.refuse_all(error)
                continue
            except TensorgenError as error:
                answer = encode_error(request.id, error)
            except EngineError:
                raise
            except Exception as error:
                logger.exception("A request failed.")
                self._end_session(client)
                answer = encode_error(request.id, WorkerError(f"The server failed: {type(error).__name__}: {error}"))
            if answer is None:
                break
            client.requests.popleft()
            client.unsent.append(answer)
        quiet_seconds = time.monotonic() - client.last_sent
        if not client.unsent and quiet_seconds > (_PULSE_SECONDS if client.requests else _IDLE_PULSE_SECONDS):
            client.last_sent = time.monotonic()
            self._socket.send(client.route, PULSE)

    def _flush(self, client: _ClientState) -> bool:
        """Send a client as many of its unsent replies as it has room for. True if none is left."""
        while client.unsent and self._socket.send(client.route, client.unsent[0]):
            client.unsent.popleft()
            client.last_sent = time.monotonic()
        return not client.unsent

    def _answer(self, client: _ClientState, request: Request) -> Frames | None:
        """The reply to a request, or None while its batch is still being made."""
        if request.fingerprint not in ("", self._fingerprint):
            raise DataError(
                "The server's data has changed since this loader connected: it was started again with other files, "
                "labels, functions or settings. Make a new loader to read it as it is now."
            )
        session = client.session
        if session is None or session.settings != request.settings:
            session = self._begin_session(client, request.settings)
        if request.op == "describe":
            return encode_description(request.id, session.describe(self._fingerprint))
        if (loaded := session.try_get(request)) is None:
            return None
        self._reserve(client, session)  # A transform may have made its batches larger.
        restarts = self._restarts - client.restarts_reported
        client.restarts_reported = self._restarts
        return encode_batch(request.id, loaded, restarts, session.queue.drain_reports())

    def _begin_session(self, client: _ClientState, client_settings: ClientSettings) -> Session:
        self._end_session(client)
        client.session = Session(
            client_settings, self._workers.plan_session(client_settings), self._memory // _PREFETCH_DIVISOR
        )
        self._reserve(client, client.session, new=True)
        self._workers.keep_caches()
        return client.session

    def _reserve(self, client: _ClientState, session: Session, *, new: bool = False) -> None:
        """Set aside the memory that a session needs, or end it and raise `_NoMemory`."""

        def used_elsewhere() -> int:
            others = sum(other.reserved for other in self._clients.values() if other is not client)
            return others + self._workers.cache_bytes

        if session.bytes <= client.reserved and not new:
            return
        if used_elsewhere() + session.bytes > self._memory:
            self._remove_disconnected(keep=client)
        used = used_elsewhere()
        if used + session.bytes > self._memory:
            self._end_session(client)
            raise _NoMemory(
                f"The server has no memory for this client, which needs {format_size(session.bytes)}: of "
                f"--memory {format_size(self._memory)}, the cache and other clients take {format_size(used)}. "
                "Close another client, use a smaller batch_size, or start the server with more --memory or a "
                "smaller --shuffle-buffer."
            )
        client.reserved = max(client.reserved, session.bytes)

    def _end_session(self, client: _ClientState) -> None:
        session, client.session = client.session, None
        if session is not None:
            session.close()
            self._schedule_clean_up()

    def _remove_client(self, client: _ClientState) -> None:
        self._end_session(client)
        del self._clients[client.route]

    def _remove_disconnected(self, keep: _ClientState | None = None) -> None:
        """Remove the clients that have gone, except `keep`. Only sending to a client shows whether it has."""
        for client in [client for client in self._clients.values() if client is not keep]:
            try:
                self._socket.send(client.route, PULSE)
            except ClientGone:
                self._remove_client(client)

    def _schedule_clean_up(self) -> None:
        self._clean_up_at = self._clean_up_at or time.monotonic() + _SECONDS_TO_CLEAN_UP

    def _recover(self, error: EngineError) -> None:
        """Start all workers afresh after the engine has failed.

        The error goes only to the client whose task caused it, if that is known, and otherwise to all who wait.
        """
        logger.warning("Starting all workers again. %s", error)
        blamed_queue = self._workers.scheduler.blamed(error)
        clients = list(self._clients.values())
        blamed_clients = [client for client in clients if client.session and client.session.queue is blamed_queue]
        refused_clients = blamed_clients or clients
        for client in refused_clients:
            client.refuse_all(public_error(error))
        for client in clients:
            client.session = None
        self._workers.engine.close()
        try:
            self._workers = SharedWorkers(self._job_spec, self._user_source)
        except EngineError as failure:
            raise public_error(failure) from None
