"""A loader's batches, from a server."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from tensorgen.errors import ConfigError
from tensorgen.order.order import Position
from tensorgen.pipeline.batch_source import BatchSequence, FullPassSegments
from tensorgen.pipeline.loaded_batch import LoadedBatch
from tensorgen.plan import checkpoint
from tensorgen.plan.tasks import Mode
from tensorgen.service.address import checked_address, socket_path
from tensorgen.service.client_socket import ClientSocket, ConnectionLost
from tensorgen.service.keys import CurveKey, read_key
from tensorgen.service.replies import DescribeReply, Reply, decode_batch, decode_description, raise_if_error
from tensorgen.service.requests import MOST_WAITING, VIEWS, ClientSettings, Request, encode_request
from tensorgen.settings import Settings
from tensorgen.util.single_user import SingleUserResource


@dataclass(frozen=True)
class ServerAddress:
    """What `connect` returns. Each loader that is given it makes a connection of its own."""

    address: str
    key: CurveKey | None


def connect(address: str, key_file: str | os.PathLike[str] | None = None) -> ServerAddress:
    """A running `tensorgen serve`, to pass to a loader in place of its paths.

    `key_file` is the file ending in `.client` that the server made. Only an `ipc://` server can do without.

    >>> connect("ipc:///run/tensorgen.socket").address
    'ipc:///run/tensorgen.socket'
    """
    address = checked_address(address, binding=False)
    if key_file is None and socket_path(address) is None:
        raise ConfigError(f"{address} needs a key: pass key_file, the file ending in .client that the server made.")
    if key_file is not None and not isinstance(key_file, str | os.PathLike):
        raise ConfigError(f"key_file must be the path of a key file, not {type(key_file).__name__}.")
    return ServerAddress(address, None if key_file is None else read_key(os.path.expanduser(key_file), "client"))


class _RpcClient(SingleUserResource):
    """Requests and their answers. Each request says all about itself, so any server with the same data can answer."""

    _CLOSED = "This loader is closed. Make a new one to connect again."
    _FORKED = (
        "A loader's connection belongs to the process that made it, and this is a fork of that process. "
        "Make the loader here."
    )
    _REENTERED = "The loader was asked for a batch while it was waiting for one, in the same thread."

    def __init__(self, server: ServerAddress, timeout: float) -> None:
        super().__init__(forkable=False)
        self.fingerprint = ""
        self._socket = ClientSocket(server.address, server.key, timeout, self.require_open)
        self._ids = 0
        #: What has been asked for ahead, and the answers that have come before they are due.
        self._ahead: deque[tuple[Request, int]] = deque()
        self._early: dict[int, Reply] = {}

    def ask(self, request: Request, described: DescribeReply | None = None) -> Reply:
        """With `described`, the batches that follow are asked for too."""
        return self._guarded(lambda: self._persist(request, described))

    def _recover(self, error: BaseException) -> None:
        self._forget()
        if not self._socket.at_rest:  # An interrupt may have landed halfway through a message.
            self._socket.hang_up()

    def _persist(self, request: Request, described: DescribeReply | None) -> Reply:
        self._socket.begin_wait()
        if request.op == "describe":  # The server keeps to one choice at a time.
            self._forget()
        while True:
            try:
                return self._await(self._send(request) if described is None else self._keep_ahead(request, described))
            except ConnectionLost:
                self._forget()

    def _keep_ahead(self, request: Request, described: DescribeReply) -> int:
        ahead, batches = self._ahead, described.batch_spec.batches
        if not ahead or ahead[0][0] != request:
            self._forget()
            ahead.append((request, self._send(request)))
        while len(ahead) <= min(described.in_flight, MOST_WAITING // 2):
            last = ahead[-1][0]
            epoch, batch = Position(last.epoch, last.batch).plus(1, batches)
            if not batch and request.settings.view != "epochs":
                break
            following = last._replace(epoch=epoch, batch=batch)
            ahead.append((following, self._send(following)))
        return ahead.popleft()[1]

    def _send(self, request: Request) -> int:
        self._ids += 1
        self._socket.send(
            encode_request(request._replace(id=self._ids, fingerprint=self.fingerprint, restart=not self._ahead))
        )
        return self._ids

    def _await(self, id: int) -> Reply:
        while id not in self._early:
            reply = self._socket.receive()
            if reply.id is None:
                raise_if_error(reply)
            elif reply.id == id or any(reply.id == other for _, other in self._ahead):
                self._early[reply.id] = reply
        return self._early.pop(id)

    def _forget(self) -> None:
        self._ahead.clear()
        self._early.clear()

    def _stop(self) -> None:
        self._forget()
        self._socket.close()


class _RemoteSequence:
    def __init__(self, rpc: _RpcClient, client_settings: ClientSettings) -> None:
        self.settings = client_settings
        self.described = decode_description(rpc.ask(Request(client_settings, "describe")))
        self.batch_spec = self.described.batch_spec
        self.restarts = 0
        self.work: Counter[str] = Counter()
        self._rpc = rpc
        rpc.fingerprint = self.described.fingerprint

    def fetch(self, position: Position, *, ahead: bool, named: bool = False) -> LoadedBatch:
        request = Request(self.settings, "batch", *position, ahead, named)
        loaded, restarts, work = decode_batch(self._rpc.ask(request, self.described if ahead else None))
        self.restarts += restarts
        self.work.update(work)
        return loaded


class RemoteBatchSource:
    def __init__(self, server: ServerAddress, settings: Settings) -> None:
        self._rpc = _RpcClient(server, settings.timeout)
        self._max_errors: dict[str, Any] = {}
        try:
            self._follow(_RemoteSequence(self._rpc, ClientSettings.of(settings)))
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return []

    def limit_errors(self, max_errors: int | float | None) -> None:
        """In place of the server's own limit."""
        self._max_errors = {"max_errors": max_errors}
        self._follow(self._epochs)

    def fetch(self, position: Position, *, ahead: bool, named: bool = False) -> LoadedBatch:
        return self._epochs.fetch(position, ahead=ahead, named=named)

    def describe(self) -> dict[str, Any]:
        return self._epochs.described.state

    def resume(self, state: checkpoint.SavedState, seed: int | None) -> None:
        epochs = self._epochs
        if seed is not None and seed != epochs.settings.seed:
            epochs = _RemoteSequence(self._rpc, epochs.settings._replace(seed=seed))
        checkpoint.require_fit(state, epochs.described.state, epochs.batch_spec.batches, {})
        self._follow(epochs)

    def full_pass(self, mode: Mode) -> FullPassSegments:
        view = next(name for name, each in VIEWS.items() if each == mode)
        first = _RemoteSequence(self._rpc, self._epochs.settings._replace(view=view))

        def sequences() -> Generator[BatchSequence]:
            for segment in range(first.described.segments):
                sequence = _RemoteSequence(self._rpc, first.settings._replace(segment=segment)) if segment else first
                sequence.batch_spec = replace(sequence.batch_spec, **self._max_errors)
                yield sequence

        return FullPassSegments(first.described.total, list(first.described.failed), sequences())

    def drain(self) -> None:
        """The server drains its own queue, and the figures ride on the batches."""

    def take_counters(self) -> tuple[int, dict[str, float]]:
        epochs = self._epochs
        figures = epochs.restarts, {stage: float(seconds) for stage, seconds in epochs.work.items()}
        epochs.restarts, epochs.work = 0, Counter()
        return figures

    def require_open(self) -> None:
        self._rpc.require_open()

    def close(self) -> None:
        self._rpc.close()

    def _follow(self, epochs: _RemoteSequence) -> None:
        self._epochs, self.batch_spec = epochs, replace(epochs.batch_spec, **self._max_errors)
