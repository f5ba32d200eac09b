"""Resuming a state with another `world_size` or `batch_size`: where to go on, and the plan for the epoch's rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensorgen.errors import ConfigError
from tensorgen.order.bucketing import BucketedOrder, BucketedRest
from tensorgen.order.order import Order, Position
from tensorgen.order.rest_of_epoch import EarlierRun, RestOfEpoch, first_batch_of_rest
from tensorgen.plan.checkpoint import MOST_EARLIER_RANKS, MOST_EARLIER_RUNS, ResizedEpoch, SavedState, are_within_limits
from tensorgen.plan.job_spec import JobSpec
from tensorgen.plan.plan import Plan, make_plan
from tensorgen.samples.mixture import Mixture
from tensorgen.settings import Settings


def resumed_with(state: SavedState, batch_size: int, world_size: int) -> tuple[Position, ResizedEpoch | None]:
    """The position at which a loader of these sizes goes on and, if its epoch's rest is dealt anew, that epoch."""
    is_same, epoch = state.has_sizes(batch_size, world_size), state.position.epoch
    if not state.earlier and (is_same or not state.position.batch):
        return state.position, None
    earlier = state.earlier if is_same else (*state.earlier, state.run)
    if not are_within_limits(earlier):
        raise ConfigError(
            f"One epoch can be resumed with another batch_size or world_size at most {MOST_EARLIER_RUNS} times, from "
            f"{MOST_EARLIER_RANKS:,} ranks in all. Resume with batch_size={state.run.batch_size} and "
            f"world_size={state.run.world_size}, or call set_epoch(n) to go on with a new epoch."
        )
    whole = Order(state.data["samples"], batch_size, state.settings["drop_last"], world_size=world_size)
    start = Position(epoch, first_batch_of_rest(whole, earlier))
    if is_same and state.position < start:
        raise ConfigError(f"The state is damaged: the rest of its epoch has no batch {state.position.batch}.")
    if start.batch == len(whole):  # What is left is too little for a batch, and `drop_last` leaves it out.
        return Position(epoch + 1, 0), None
    return state.position if is_same else start, ResizedEpoch(start, earlier, state.original.data, whole.drop_last)


def original_plan(mixture: Mixture, settings: Settings, first_run: EarlierRun, *, fixed_turns: bool) -> Plan:
    """The plan that the first rank of an epoch's first run had."""
    sizes = replace(settings, batch_size=first_run.batch_size, world_size=first_run.world_size, rank=0)
    return make_plan(mixture, sizes, fixed_turns=fixed_turns)


def plan_of_rest(original: Plan, settings: Settings, earlier: Sequence[EarlierRun]) -> Plan:
    """The plan for the rest of an epoch. It keeps the original's blocks, since those shape the order."""
    kind = BucketedRest if isinstance(original.order, BucketedOrder) else RestOfEpoch
    order = kind.of(original.order, earlier, settings.batch_size, settings.rank, settings.world_size)
    return replace(original, job_spec=JobSpec(original.job_spec.mixture, settings), order=order)
