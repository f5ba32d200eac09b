"""The client of `tensorgen serve`: `connect`, and the batch source that a loader uses in place of workers."""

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
from tensorgen.plan.resizing import resumed_with
from tensorgen.plan.tasks import Mode
from tensorgen.service.address import checked_address, socket_path
from tensorgen.service.client_socket import ClientSocket, ConnectionLost
from tensorgen.service.keys import CurveKey, read_key
from tensorgen.service.replies import DescribeReply, Reply, decode_batch, decode_description, raise_if_error
from tensorgen.service.requests import FIXED_TURNS, MOST_WAITING, VIEWS, ClientSettings, Request, encode_request
from tensorgen.settings import Settings
from tensorgen.util.single_user import SingleUserResource


@dataclass(frozen=True)
class ServerAddress:
    """A server's address with the key to it, as `connect` returns them.

    Each loader that is given it makes a connection of its own.
    """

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
    """One loader's connection to a server, which matches replies to requests and asks again after a lost connection.

    Each request says all about itself, so any server with the same data can answer it.
    """

    _CLOSED = "This loader is closed. Make a new one to connect again."
    _FORKED = (
        "A loader's connection belongs to the process that made it, and this is a fork of that process. "
        "Make the loader here."
    )
    _REENTERED = "The loader was asked for a batch while it was waiting for one, in the same thread."

    def __init__(self, server: ServerAddress, timeout: float) -> None:
        super().__init__(forkable=False)
        #: The fingerprint of the server's data, once known. Each request carries it, so that a change is noticed.
        self.fingerprint = ""
        #: The server's worker restarts and its workers' seconds by phase, as the batches have reported them.
        self.restarts = 0
        self.work_seconds: Counter[str] = Counter()
        self._socket = ClientSocket(server.address, server.key, timeout, self.require_open)
        self._last_id = 0
        #: The requests that have been sent ahead of need, in order, each with its id.
        self._prefetched: deque[tuple[Request, int]] = deque()
        #: The replies that have come before they are due, by id.
        self._early_replies: dict[int, Reply] = {}

    def ask(self, request: Request, description: DescribeReply | None = None) -> Reply:
        """Send a request and wait for its reply. With `description`, the batches that follow are prefetched."""
        return self._guarded(lambda: self._ask_until_answered(request, description))

    def _recover(self, error: BaseException) -> None:
        self._forget_requests()
        if not self._socket.at_rest:  # An interrupt may have landed halfway through a message.
            self._socket.hang_up()

    def _ask_until_answered(self, request: Request, description: DescribeReply | None) -> Reply:
        self._socket.begin_wait()
        if request.op == "describe":  # The server follows one set of a client's settings at a time.
            self._forget_requests()
        while True:
            try:
                id = self._send(request) if description is None else self._send_with_prefetch(request, description)
                return self._await_reply(id)
            except ConnectionLost:
                self._forget_requests()

    def _send_with_prefetch(self, request: Request, description: DescribeReply) -> int:
        """Send a request unless it has been prefetched, and enough of those after it. Return its id."""
        prefetched = self._prefetched
        expected, _ = prefetched[0] if prefetched else (None, None)
        if expected != request:
            self._forget_requests()
            prefetched.append((request, self._send(request)))
        while len(prefetched) <= min(description.in_flight, MOST_WAITING // 2):
            last, _ = prefetched[-1]
            epoch, batch = Position(last.epoch, last.batch).plus(1, description.batch_spec.batches)
            # Neither a full pass nor the rest of an epoch has a next epoch.
            if not batch and (VIEWS[request.settings.view] != Mode.TRAIN or request.settings.earlier):
                break
            following = last._replace(epoch=epoch, batch=batch)
            prefetched.append((following, self._send(following)))
        _, id = prefetched.popleft()
        return id

    def _send(self, request: Request) -> int:
        """Send a request under a new id, and return that id."""
        self._last_id += 1
        self._socket.send(
            encode_request(
                request._replace(id=self._last_id, fingerprint=self.fingerprint, restart=not self._prefetched)
            )
        )
        return self._last_id

    def _await_reply(self, id: int) -> Reply:
        """Wait for one reply. Those to prefetched requests are kept meanwhile, and stale ones are dropped."""
        while id not in self._early_replies:
            reply = self._socket.receive()
            if reply.id is None:
                raise_if_error(reply)
            elif reply.id == id or any(reply.id == prefetched_id for _, prefetched_id in self._prefetched):
                self._early_replies[reply.id] = reply
        return self._early_replies.pop(id)

    def _forget_requests(self) -> None:
        self._prefetched.clear()
        self._early_replies.clear()

    def _stop(self) -> None:
        self._forget_requests()
        self._socket.close()


class _RemoteSequence:
    """A `BatchSequence` on a server: the loader's epochs, or one segment of a full pass."""

    def __init__(self, rpc: _RpcClient, client_settings: ClientSettings) -> None:
        self.settings = client_settings
        self.description = decode_description(rpc.ask(Request(client_settings, "describe")))
        self.batch_spec = self.description.batch_spec
        self._rpc = rpc
        rpc.fingerprint = self.description.fingerprint

    def fetch(self, position: Position, *, prefetch: bool, with_ids: bool = False) -> LoadedBatch:
        request = Request(self.settings, "batch", position.epoch, position.batch, ahead=prefetch, ids=with_ids)
        loaded, restarts, work_seconds = decode_batch(self._rpc.ask(request, self.description if prefetch else None))
        self._rpc.restarts += restarts
        self._rpc.work_seconds.update(work_seconds)
        return loaded


class RemoteBatchSource:
    """The `BatchSource` of a loader that was given `connect(...)`: its batches come from a server.

    It lives in the trainer's process, and starts no workers.
    """

    def __init__(self, server: ServerAddress, settings: Settings) -> None:
        self._rpc = _RpcClient(server, settings.timeout)
        # Members of the server's batch spec that this loader replaces. None is a value, so absence means no change.
        self._spec_overrides: dict[str, Any] = {}
        self.resized: checkpoint.ResizedEpoch | None = None
        #: The batches of the epoch that is `resized`.
        self._rest: _RemoteSequence
        try:
            self._use_for_epochs(_RemoteSequence(self._rpc, ClientSettings.of(settings)))
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        return []

    def limit_errors(self, max_errors: int | float | None) -> None:
        """Use this limit on failed samples in place of the server's own."""
        self._spec_overrides = {"max_errors": max_errors}
        self._use_for_epochs(self._epochs)

    def fetch(self, position: Position, *, prefetch: bool, with_ids: bool = False) -> LoadedBatch:
        sequence = self._rest if self.resized is not None and self.resized.has(position) else self._epochs
        return sequence.fetch(position, prefetch=prefetch, with_ids=with_ids)

    def describe(self) -> dict[str, Any]:
        return self._epochs.description.state

    def resume(self, state: checkpoint.SavedState, seed: int | None) -> Position:
        epochs = self._epochs
        if seed is not None and seed != epochs.settings.seed:
            epochs = _RemoteSequence(self._rpc, epochs.settings._replace(seed=seed))
        sizes = epochs.settings.batch_size, epochs.settings.world_size
        if state.has_sizes(*sizes):
            epochs = self._fitted_to(state, epochs)
        elif epochs.settings.view == FIXED_TURNS:
            epochs = _RemoteSequence(self._rpc, epochs.settings._replace(view="epochs"))
        original = epochs
        if state.earlier or not state.has_sizes(*sizes):
            batch_size, world_size, _ = state.original.run
            settings = epochs.settings._replace(batch_size=batch_size, world_size=world_size, rank=0)
            original = self._fitted_to(state.original, _RemoteSequence(self._rpc, settings))
        position, resized = resumed_with(state, *sizes)
        if resized is not None:
            self._rest = self._rest_of_epoch(
                epochs.settings._replace(view=original.settings.view, earlier=resized.earlier)
            )
        self.resized = resized
        self._use_for_epochs(epochs)
        return position

    def _rest_of_epoch(self, settings: ClientSettings) -> _RemoteSequence:
        try:
            return _RemoteSequence(self._rpc, settings)
        except ConfigError as error:
            raise ConfigError(
                f"The server did not take the rest of an epoch with another world_size or batch_size. If it runs the "
                f"first release of tensorgen, upgrade it, or resume from a state at an epoch's end. It said: {error}"
            ) from None

    def _fitted_to(self, state: checkpoint.SavedState, epochs: _RemoteSequence) -> _RemoteSequence:
        """The epochs in which a mix's sources take turns as they did for a state. Raises if that does not fit."""
        if checkpoint.differs_in_rounds(state, epochs.description.state):
            view = "epochs" if state.has_rounds else FIXED_TURNS
            epochs = (
                epochs
                if view == epochs.settings.view
                else _RemoteSequence(self._rpc, epochs.settings._replace(view=view))
            )
        checkpoint.require_fit(state, epochs.description.state, epochs.batch_spec.batches, {})
        return epochs

    def full_pass(self, mode: Mode) -> FullPassSegments:
        view = next(name for name, view_mode in VIEWS.items() if view_mode == mode)
        first = _RemoteSequence(self._rpc, self._epochs.settings._replace(view=view))

        def sequences() -> Generator[BatchSequence]:
            for segment in range(first.description.segments):
                sequence = _RemoteSequence(self._rpc, first.settings._replace(segment=segment)) if segment else first
                sequence.batch_spec = replace(sequence.batch_spec, **self._spec_overrides)
                yield sequence

        return FullPassSegments(first.description.total, list(first.description.failed), sequences())

    def drain(self) -> None:
        """Do nothing: the server drains its own statistics queue, and the totals come with the batches."""

    def take_counters(self) -> tuple[int, dict[str, float]]:
        restarts, work_seconds = self._rpc.restarts, self._rpc.work_seconds
        self._rpc.restarts, self._rpc.work_seconds = 0, Counter()
        return restarts, {phase: float(seconds) for phase, seconds in work_seconds.items()}

    def require_open(self) -> None:
        self._rpc.require_open()

    def close(self) -> None:
        self._rpc.close()

    def _use_for_epochs(self, epochs: _RemoteSequence) -> None:
        self._epochs = epochs
        self.batch_spec = replace(epochs.batch_spec, **self._spec_overrides).after_resuming(self.resized)
