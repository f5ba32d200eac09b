"""The making of one client's batches, on the server."""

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
_ANSWERS_IN_TRANSIT = HELD_ANSWERS + 2
# The samples' numbers and their summary rows, as a rule.
_BYTES_A_SAMPLE = 32


class Session:
    """The server's prefetcher for one client, under one set of that client's settings.

    It holds nothing that the client's requests could not make again, so the server may drop it at any time.
    """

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
        # The batch that is being made for a request without prefetch, and its position.
        self._single: InFlightBatch | None = None
        self._single_position: Position | None = None
        self._shuffle_buffer_bytes = sum(
            2 * component.group_bytes(component.order if session_plan.mode == Mode.TRAIN else component.in_file_order)
            for component in plan.read_plans.values()
        )

    @property
    def bytes(self) -> int:
        """The most memory that it holds: its shuffle buffers, prefetched batches, and answers yet to leave."""
        prefetcher = self._prefetcher
        batch_size = min(self._order.batch_size, self._order.count)
        answer_bytes = prefetcher.batch_bytes + batch_size * _BYTES_A_SAMPLE
        # An answer keeps its whole task's slot, but then so do its neighbours.
        answers = _ANSWERS_IN_TRANSIT + 2 * (prefetcher.batches_per_task - 1)
        return self._shuffle_buffer_bytes + prefetcher.bytes_ahead + answers * answer_bytes

    def describe(self, fingerprint: str) -> DescribeReply:
        in_flight = min(max(_BYTES_IN_FLIGHT // max(self._prefetcher.batch_bytes, 1), 2), MOST_WAITING // 2)
        description = DescribeReply(
            BatchSpec.of(self._plan, self._order), fingerprint, checkpoint.describe(self._plan), in_flight
        )
        full_pass = self._session_plan.full_pass
        if full_pass is None:
            return description
        return description._replace(segments=len(full_pass), total=full_pass.total, failed=full_pass.left_out)

    def try_get(self, request: Request) -> LoadedBatch | None:
        """The requested batch if it is ready. Otherwise None, and the batch is being made."""
        position = Position(request.epoch, request.batch)
        if not self._order.first_batch <= request.batch < len(self._order):
            raise ConfigError(f"There is no batch {request.batch}: an epoch has {len(self._order):,}.")
        if self._single is not None and (request.ahead or self._single_position != position):
            self._cancel_single()
        if request.ahead:
            loaded = self._prefetcher.try_get(self._traversal, position)
        else:
            if self._single is None:
                self._single = self._prefetcher.submit_one(self._traversal, position)
                self._single_position = position
            if not self._single.task.done:
                return None
            loaded = self._prefetcher.collect(self._single)
            self._single = None
        if loaded is None:
            return None
        return with_ids_and_faults(loaded, self._plan.job_spec.mixture, with_ids=request.ids)

    def close(self) -> None:
        self._cancel_single()
        self._prefetcher.abandon()

    def _cancel_single(self) -> None:
        if self._single is not None:
            self.queue.cancel([self._single.task])
            self._single = None
