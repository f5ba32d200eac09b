"""Sort groups: consecutive batches whose samples are sorted together, and dealt back to them by value."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tensorgen.order.order import BatchIndices, ComponentIndices
from tensorgen.util.arrays import Floats, Integers

# Values are sorted with noise that is one part in so many of their interquartile range. Without it, samples that make
# one sort group would fall into the same batches in every epoch.
_NOISE_PARTS = 16


class SortGroup:
    """The samples of some consecutive batches, rearranged so that each batch has similar values.

    No sample moves past a place where any component goes on to another shuffle group, so the batches need those groups
    in the same turn as before. What a seed gives here is part of the checkpoint format.

    Args:
        indices: The samples, in the order that they would have had.
        components: The same, by component.
        values: Each sample's value.
        edges: The row at which each batch starts, and then the number of rows.
        quantiles: For each batch a number in [0, 1), which says where among the sorted values its samples lie.
        noise: For each sample a number in [0, 1), or None to sort exactly.
    """

    def __init__(
        self,
        indices: BatchIndices,
        components: Sequence[ComponentIndices],
        values: Floats,
        edges: Integers,
        quantiles: Floats,
        noise: Floats | None,
    ) -> None:
        count = len(indices.samples)
        self._indices = indices
        self._components = [_ComponentSamples(component, count) for component in components]
        #: For each row as it was, its component's place in `components`, and its own among that one's samples.
        self._owners, self._places = np.empty((2, count), np.int64)
        cuts = {0, count}
        for number, component in enumerate(self._components):
            self._owners[component.rows], self._places[component.rows] = number, np.arange(len(component.rows))
            cuts.update(component.rows[component.group_stops[:-1]].tolist())
        #: For each row, the one whose sample it gets.
        self._moved = np.empty(count, np.int64)
        for low, high in itertools.pairwise(sorted(cuts)):
            by_value = _sorted_rows(values[low:high], None if noise is None else noise[low:high])
            self._moved[low + _rows_by_quantile(edges, quantiles, low, high)] = low + by_value

    def between(self, start: int, stop: int) -> BatchIndices:
        """The samples that these rows have now."""
        rows = self._moved[start:stop]
        if not self._indices.components:
            return self._components[0].taken(rows, stop)
        owners, components = self._owners[rows], []
        for number in np.unique(owners).tolist():
            component, batch_rows = self._components[number], np.flatnonzero(owners == number)
            taken = component.taken(self._places[rows[batch_rows]], stop)
            is_all = component.original.batch_rows is None
            components.append(component.original._replace(batch_rows=None if is_all else batch_rows, indices=taken))
        return _at(self._indices, rows)._replace(components=tuple(components))


class _ComponentSamples:
    """The samples that one component gives to a sort group of `count` rows, and their shuffle groups."""

    def __init__(self, original: ComponentIndices, count: int) -> None:
        self.original = original
        self.rows = np.arange(count) if original.batch_rows is None else original.batch_rows
        spans = itertools.groupby(original.indices.group_spans, lambda span: span[:2])
        stops = [(key, max(span.stop for _, _, span in same)) for key, same in spans]
        #: Each shuffle group's epoch and number, where its samples end among these, and how many it has in all.
        self._groups = [key for key, _ in stops]
        self.group_stops = np.array([stop for _, stop in stops], np.int64)
        self._sizes = [int(original.order.shuffle_groups(epoch).runs(group)[1].sum()) for epoch, group in self._groups]

    def taken(self, places: Integers, stop: int) -> BatchIndices:
        """The samples at these places among its own, for a batch that ends at the sort group's row `stop`."""
        taken = _at(self.original.indices, places)
        if not self._groups:
            return taken
        groups = self.group_stops.searchsorted(places, "right")
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(places)]
        spans = []
        for low, high in itertools.pairwise(edges):
            epoch, group = self._groups[groups.item(low)]
            spans.append((epoch, group, slice(low, high)))
        last = groups.item(-1)
        share_at_end = taken.group_share_drawn if last == len(self._groups) - 1 else 1.0
        to_come = max(self.group_stops.item(last) - int(self.rows.searchsorted(stop)), 0)
        return taken._replace(group_spans=spans, group_share_drawn=max(share_at_end - to_come / self._sizes[last], 0.0))


def _at(indices: BatchIndices, rows: Integers) -> BatchIndices:
    repeats = None if indices.repeats is None else indices.repeats[rows]
    return indices._replace(samples=indices.samples[rows], repeats=repeats)


def _sorted_rows(values: Floats, noise: Floats | None) -> Integers:
    """The rows by ascending value, with any NaN last."""
    if noise is not None and len(finite := np.sort(values[np.isfinite(values)])):
        values = values + noise * ((finite[len(finite) * 3 // 4] - finite[len(finite) // 4]) / _NOISE_PARTS)
    return np.argsort(values, kind="stable")


def _rows_by_quantile(edges: Integers, quantiles: Floats, low: int, high: int) -> Integers:
    """The rows `low` to `high`, counted from `low`, with each batch's together and the batches by their quantiles.

    The batches that lie wholly among them are spaced evenly. One that also has other rows so gets its own quantile of
    the values here, as it does there.
    """
    sizes = np.diff(np.clip(edges, low, high)).astype(np.int64)
    is_whole = sizes == np.diff(edges)
    places = quantiles.copy()
    places[is_whole] = (quantiles[is_whole].argsort(kind="stable").argsort() + 0.5) / max(int(is_whole.sum()), 1)
    return np.argsort(places.repeat(sizes), kind="stable")
