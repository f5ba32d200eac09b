"""Numbering windows whose episodes are not the shards: several in one shard, or one series over several."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorgen.samples.layouts import Windows
from tensorgen.samples.locator import SampleLocator
from tensorgen.util.arrays import Integers, ranges, starts_of


@dataclass(frozen=True, eq=False)
class EpisodeLocator(SampleLocator):
    """The locator for `Windows` with `across_files`, `axis` or `lengths`.

    The rows of all shards lie end to end, and an episode is a stretch of those global rows. With `axis`, a shard's rows
    are its episodes' steps, one episode after another. A window belongs to the shard of the row that it starts at.
    """

    layout: Windows
    #: The number of rows in each episode.
    lengths: Integers
    #: For each shard, the shape in which its episodes lie. It has no columns where a series crosses files.
    episode_shapes: Integers

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeLocator, (self.layout, self.extents, self.window_reach, self.lengths, self.episode_shapes)

    @property
    def episode_lengths(self) -> Integers:
        return self.lengths

    @cached_property
    def counts(self) -> Integers:
        return np.diff(self._first_sample_at(self.row_starts))

    @cached_property
    def first_episodes(self) -> Integers:
        """Where shards have several episodes: the first of each shard, and then the number of episodes."""
        return starts_of(self.episode_shapes.prod(axis=1))

    @cached_property
    def episode_starts(self) -> Integers:
        """The number of each episode's first sample, and then the number of samples."""
        return starts_of(self._window_counts(self.lengths))

    def episodes_of(self, numbers: Integers) -> Integers:
        return self.episode_starts.searchsorted(numbers, "right") - 1

    def locate(self, numbers: Integers) -> tuple[Integers, Integers]:
        episodes = self.episodes_of(numbers)
        steps = self._first_row + (numbers - self.episode_starts[episodes]) * self.layout.stride
        return self._in_shards(self._episode_rows[episodes] + steps)

    def first_sample_from(self, shards: Integers, rows: Integers) -> Integers:
        return self._first_sample_at(self.row_starts[shards] + rows)

    def episode_ends(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        episodes, origins = self._episodes_at(shards, rows), self.row_starts[shards]
        return self._episode_rows[episodes] - origins, self._episode_rows[episodes + 1] - 1 - origins

    def stored_rows(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        if not self.crosses_shards:
            return super().stored_rows(shards, rows)
        return self._in_shards((rows.T + self.row_starts[shards]).T)

    def episodes_and_steps(self, shards: Integers, rows: Integers) -> tuple[Integers, Integers]:
        episodes = self._episodes_at(shards, rows)
        return episodes - self.first_episodes[shards], rows + self.row_starts[shards] - self._episode_rows[episodes]

    def rows_at(self, episodes: Integers, steps: Integers) -> tuple[Integers, Integers]:
        """The shard and the row of a step of each episode. Past the episode's end, it is a row that no shard has."""
        shards = self.first_episodes.searchsorted(episodes, "right") - 1
        rows = self._episode_rows[episodes] - self.row_starts[shards] + steps
        return shards, np.where(steps < self.lengths[episodes], rows, self.extents[shards, 0])

    def lengths_in(self, shards: Integers) -> Integers:
        """The lengths of these shards' episodes. For a series, where each shard lies in it, and its rows."""
        if self.crosses_shards:
            return np.stack([self.episode_ends(shards, np.zeros_like(shards))[0], self.extents[shards, 0]]).ravel()
        return self.lengths[ranges(self.first_episodes[shards], np.diff(self.first_episodes)[shards])]

    def suffixes(self, shards: Integers, rows: Integers) -> list[str]:
        if self.crosses_shards:
            return super().suffixes(shards, rows)
        episodes, steps = self.episodes_and_steps(shards, rows)
        return [f"/{episode}:{step}" for episode, step in zip(episodes.tolist(), steps.tolist(), strict=True)]

    def h5py_index(self, shard: int, row: int) -> Any:
        place = np.array([shard]), np.array([row])
        if not self.layout.axis:
            return slice(row, min(row + self.layout.length, self.episode_ends(*place)[1].item() + 1))
        episode, step = (each.item() for each in self.episodes_and_steps(*place))
        position = np.unravel_index(episode, self.episode_shapes[shard].tolist())
        return (*map(int, position), slice(step, step + self.layout.length))

    @cached_property
    def _episode_rows(self) -> Integers:
        """The global row at which each episode begins, and then the number of rows."""
        return starts_of(self.lengths)

    def _episodes_at(self, shards: Integers, rows: Integers) -> Integers:
        return self._episode_rows.searchsorted(self.row_starts[shards] + rows, "right") - 1

    def _in_shards(self, global_rows: Integers) -> tuple[Integers, Integers]:
        shards = self.row_starts.searchsorted(global_rows, "right") - 1
        return shards, global_rows - self.row_starts[shards]

    def _first_sample_at(self, global_rows: Integers) -> Integers:
        """The number of the first sample that starts at or after each global row."""
        if not len(self.lengths):
            return np.zeros_like(global_rows)
        episodes = self._episode_rows[:-1].searchsorted(global_rows, "right") - 1
        before = -(-(global_rows - self._episode_rows[episodes] - self._first_row) // self.layout.stride)
        firsts, ends = self.episode_starts[episodes], self.episode_starts[episodes + 1]
        return np.asarray(np.clip(firsts + before, firsts, ends))
