"""The warnings about how a loader is used, each of which it gives once, and the check of its rank."""

from __future__ import annotations

import logging

from tensorgen.api import lightning_progress
from tensorgen.errors import ConfigError
from tensorgen.order.order import Position
from tensorgen.pipeline.epochs import Cursor
from tensorgen.settings import Settings, is_auto, was_given
from tensorgen.util.process_group import KERAS, data_parallel_group, formed_group, process_group

logger = logging.getLogger("tensorgen")


class LoaderWarnings:
    """One loader's record of the warnings that it has given."""

    def __init__(self, settings: Settings, rank: object, world_size: object) -> None:
        """`rank` and `world_size` are the loader's arguments, as they were given."""
        #: Whether a data loader of Accelerate's is in the middle of an epoch, and so ahead of the training loop.
        self.is_read_ahead = False
        self._rank, self._world_size = settings.rank, settings.world_size
        self._lacks_rank = not is_auto(rank) and not was_given(rank if settings.world_size > 1 else world_size)
        # Keras's distribution has the last word, and other threads cannot see it.
        self._follows_group = is_auto(rank) and data_parallel_group().source != KERAS
        self._given: set[str] = set()

    def once(self, warning: str) -> None:
        if warning not in self._given:
            self._given.add(warning)
            logger.warning("%s", warning)

    def check_process_group(self) -> None:
        """Warn if this process is one of a group, and the loader was not told its share.

        Raise if `rank="auto"` found another share than the group that has been formed since.
        """
        if self._follows_group:
            self._require_same_share()
        if not self._lacks_rank or (group := process_group()).size == 1:
            return
        self._lacks_rank = False
        found = f"This process is one of {group.size}, by {group.source}, but its loader was given no"
        if self._world_size > 1:
            self.once(
                f"{found} rank, so every process takes the same share of each epoch. Pass each its own rank, "
                "or rank='auto'."
            )
        else:
            self.once(
                f"{found} world_size, so every process takes the whole epoch. To share it, pass rank='auto' and one "
                "seed. If each is meant to have all the samples, pass world_size=1."
            )

    def check_start(self, cursor: Cursor) -> None:
        """Warn if Lightning has come some way, and is about to train on this loader's very first batches."""
        first = Position(0, 0)
        if cursor.start != first or cursor.set_by_user:
            return
        position = lightning_progress.position_in_training()
        if position is not None and position != first:
            self.once(
                f"Lightning is at batch {position.batch} of epoch {position.epoch}, but this loader starts at the "
                "beginning of epoch 0, so it will repeat those batches. Give Lightning loader.to_torch() with no "
                "DataLoader around it, and it will set the epoch and save the position. If the loader is meant to "
                "start there, call its set_epoch(0)."
            )

    def check_restart(self, cursor: Cursor, epoch: int, *, is_resized: bool) -> None:
        """Warn if `set_epoch` is about to undo a state that has just been loaded, from the middle of that epoch."""
        if cursor.set_by_user and cursor.start.epoch == epoch and (cursor.start.batch or is_resized):
            self.once(
                f"set_epoch({epoch}) starts epoch {epoch} again, though a state from the middle of it has just been "
                "loaded, so some samples will be repeated. To resume, leave that call out: each iteration goes on to "
                "the next epoch by itself. To start the epoch again, leave out load_state_dict."
            )

    def check_state(self, *, overlapping: bool) -> None:
        """Warn if a state that is saved now will not resume with the batches that this run goes on to."""
        if overlapping:
            self._warn_of_overlapping_iterators()
        if self.is_read_ahead:
            self.once(
                "state_dict() was called in the middle of an epoch, and a DataLoader that Accelerate has prepared has "
                "read ahead. Resuming from this state will lose the batches that the DataLoader holds. Make the "
                "loader with rank='auto', and iterate over to_torch() with no DataLoader around it."
            )

    def _require_same_share(self) -> None:
        group = formed_group()
        if group is not None and (group.rank, group.size) != (self._rank, self._world_size):
            raise ConfigError(
                f"rank='auto' found rank {self._rank} of {self._world_size} when this loader was made, but by "
                f"{group.source} this process is now rank {group.rank} of {group.size}. Make the loader once the "
                "process group is formed: in Lightning, in train_dataloader."
            )

    def _warn_of_overlapping_iterators(self) -> None:
        self.once(
            "state_dict() was called after a second iterator over this loader began in the middle of an epoch. Each "
            "takes an epoch of its own, so this state will not resume with the batches that this run goes on to. To "
            "look at a batch, use loader.batch(i). To leave an epoch for good, call set_epoch."
        )
