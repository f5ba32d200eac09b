"""The warnings about how a loader is used, each of which it gives once."""

from __future__ import annotations

import logging

from tensorgen.settings import Settings
from tensorgen.util.process_group import process_group

logger = logging.getLogger("tensorgen")


class LoaderWarnings:
    """One loader's record of the warnings that it has given."""

    def __init__(self, settings: Settings, *, rank_given: bool, world_size_given: bool) -> None:
        self._world_size = settings.world_size
        self._lacks_rank = not (rank_given if settings.world_size > 1 else world_size_given)
        self._given: set[str] = set()

    def once(self, warning: str) -> None:
        if warning not in self._given:
            self._given.add(warning)
            logger.warning("%s", warning)

    def check_process_group(self) -> None:
        """Warn if this process is one of a group, and the loader was not told its share."""
        if not self._lacks_rank or (group := process_group()).size == 1:
            return
        self._lacks_rank = False
        found = f"This process is one of {group.size}, by {group.source}, but its loader was given no"
        if self._world_size > 1:
            self.once(f"{found} rank, so every process takes the same share of each epoch. Pass each its own rank.")
        else:
            self.once(
                f"{found} world_size, so every process takes the whole epoch. To share it, pass rank, "
                f"world_size={group.size} and one seed. If each is meant to have all the samples, pass world_size=1."
            )

    def of_overlapping_iterators(self) -> None:
        self.once(
            "state_dict() was called after a second iterator over this loader began in the middle of an epoch. Each "
            "takes an epoch of its own, so this state will not resume with the batches that this run goes on to. To "
            "look at a batch, use loader.batch(i). To leave an epoch for good, call set_epoch."
        )
