"""The orders for draws: how many strata each has, and who shares its sweeps."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from tensorgen.order.drawing import DrawOrder, SweepOrder
from tensorgen.order.order import Order
from tensorgen.order.strata import EvenStrata, Strata, WeightedStrata
from tensorgen.samples.selection import Selection


def sweep_order(selection: Selection, order: Order, length: int, ranks: int) -> Order:
    """The order of a component that gives `length` samples an epoch: its own `order`, unless it is drawn from.

    `ranks` is how many ranks divide just those samples among them.
    """
    if selection.draw is None:
        return order
    locator, count = selection.sample_set.sample_index.locator, len(selection)
    overlap, windows_a_row = 0, 1
    if (windows := locator.windows) is not None:
        overlap = -(-(locator.window_reach[1] - locator.window_reach[0]) // windows.stride)
        windows_a_row = max(windows.length // windows.stride, 1)
    seed = order.seed if order.shuffle else 0  # Unshuffled, it gives the samples that `ids` lists.
    strata: Strata
    if (weights := selection.draw.weights_of(selection.numbers)) is not None:
        strata = WeightedStrata(weights, length, seed)
    else:
        # A sweep decodes all blocks, so it takes enough samples to use all their rows, even if that lasts many epochs.
        least = count // windows_a_row if order.shuffle and order.blocks is not None else 0
        strata, ranks = EvenStrata(count, min(max(length, least), count), seed), 1
    kept = {field.name: getattr(order, field.name) for field in fields(order) if field.init}
    return SweepOrder(**kept, strata=strata, overlap=overlap, ranks=ranks)


def draw_order(sweeps: Order, length: int, batch_size: int, order_settings: dict[str, Any]) -> DrawOrder:
    """The order of a mixture whose only component is drawn from. Its `group_size`, in draws, limits bundles."""
    return DrawOrder(
        length,
        batch_size,
        blocks=sweeps.blocks,
        group_size=sweeps.group_size * len(sweeps.share) // sweeps.count,
        component_orders=(sweeps,),
        counts=(length,),
        **order_settings,
    )
