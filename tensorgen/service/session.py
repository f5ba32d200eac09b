"""One client's batches, on the server. It holds nothing that its requests could not make again."""

from __future__ import annotations

from tensorgen.errors import ConfigError
from tensorgen.order.order import Position
from tensorgen.pipeline.loaded_batch import LoadedBatch, with_ids_and_faults
from tensorgen.pipeline.prefetch import InFlightBatch, Prefetcher
from tensorgen.plan import checkpoint
from tensorgen.plan.batch_spec import BatchSpec
from tensorgen.plan.tasks import Mode
from tensorgen.service.replies import DescribeReply
from tensorgen.service.requests import MOST_WAITING, ClientSettings, Request
from tensorgen.service.server_socket import HELD_ANSWERS
from tensorgen.service.shared_workers import SessionPlan
from tensorgen.util.sizes import MiB

# A client asks ahead for about this much, and for two batches at least.
_BYTES_IN_FLIGHT = 32 * MiB
# Beside those that ZeroMQ holds, one answer waits for room, and one is being encrypted.
_ANSWERS_UNDER_WAY = HELD_ANSWERS + 2
# The samples' numbers and their rows for the statistics, as a rule.
_BYTES_A_SAMPLE = 32


class Session:
    def __init__(self, client_settings: ClientSettings, session_plan: SessionPlan, most_bytes_ahead: int) -> None:
        self.settings = client_settings
        self.queue = session_plan.queue
        self._session_plan = session_plan
        self._plan = plan = session_plan.plan
        self._traversal = plan.traversal(session_plan.mode)
        self._order = self._traversal.order
        self._prefetcher = Prefetcher(
            self.queue, plan, shared_caches=session_plan.shared_caches, most_bytes=most_bytes_ahead
        )
        self._apart: tuple[Position, InFlightBatch] | None = None
        self._window_bytes = sum(
            2 * component.group_bytes(component.order if session_plan.mode == Mode.TRAIN else component.in_file_order)
            for component in plan.components
        )

    @property
    def bytes(self) -> int:
        """The most that it holds: its windows, what is made ahead, and the answers that have yet to leave."""
        prefetcher, count = self._prefetcher, min(self._order.batch_size, self._order.count)
        # An answer keeps its whole task's slot, but then so do its neighbours.
        answers = (_ANSWERS_UNDER_WAY + 2 * (prefetcher.batches_a_task - 1)) * (
            prefetcher.batch_bytes + count * _BYTES_A_SAMPLE
        )
        return self._window_bytes + prefetcher.bytes_ahead + answers

    def describe(self, data: str) -> DescribeReply:
        in_flight = min(max(_BYTES_IN_FLIGHT // max(self._prefetcher.batch_bytes, 1), 2), MOST_WAITING // 2)
        described = DescribeReply(
            BatchSpec.of(self._plan, self._order), data, checkpoint.describe(self._plan), in_flight
        )
        if (full_pass := self._session_plan.full_pass) is None:
            return described
        return described._replace(segments=len(full_pass), total=full_pass.total, failed=full_pass.failed)

    def try_get(self, request: Request) -> LoadedBatch | None:
        """The batch if it is ready. Otherwise it is being made."""
        position = Position(request.epoch, request.batch)
        if request.batch >= len(self._order):
            raise ConfigError(f"There is no batch {request.batch}: an epoch has {len(self._order):,}.")
        if self._apart is not None and (request.ahead or self._apart[0] != position):
            self._drop_apart()
        if request.ahead:
            loaded = self._prefetcher.try_get(self._traversal, position)
        else:
            self._apart = self._apart or (position, self._prefetcher.submit_one(self._traversal, position))
            if not self._apart[1].task.done:
                return None
            loaded, self._apart = self._prefetcher.collect(self._apart[1]), None
        return loaded and with_ids_and_faults(loaded, self._plan.job_spec.mixture, named=request.ids)

    def close(self) -> None:
        self._drop_apart()
        self._prefetcher.abandon()

    def _drop_apart(self) -> None:
        if self._apart is not None:
            self.queue.cancel([self._apart[1].task])
            self._apart = None
