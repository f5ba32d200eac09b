"""Every sample of a loader once, in file order and with no augmentation, apart from its epochs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgen.batches.feed import Delivery
from tensorgen.batches.messages import Mode
from tensorgen.batches.packing import Array
from tensorgen.batches.plan import make_plan
from tensorgen.batches.runtime import Runtime
from tensorgen.batches.stats import FaultLog, Ledger
from tensorgen.errors import ConfigError, DataError, Fault
from tensorgen.fields.shapes import padded
from tensorgen.order.order import Position
from tensorgen.progress import ProgressBar
from tensorgen.samples.blend import Blend
from tensorgen.samples.structure import Key, build, flatten, keyed_leaves, leaves_of

logger = logging.getLogger("tensorgen")


class Tour:
    """Iterating gives each batch that has samples. The attributes grow as it goes."""

    def __init__(self, runtime: Runtime, mode: Mode, label: str) -> None:
        self.ids: list[str] = []
        #: The samples and the files that are not among `ids`.
        self.failed: list[Fault] = []
        #: For each place in a batch, why some of `ids` have no output there.
        self.unlabelled: dict[Key, list[Fault]] = {}
        self._runtime = runtime
        self._mode = mode
        self._label = label

    def __iter__(self) -> Iterator[Delivery]:
        self._runtime.require_open()
        whole, predicting = self._runtime.plan.recipe.samples, self._mode == Mode.PREDICT
        parts = [part.in_file_order(unlabelled=predicting) for part in whole.parts]
        total, random = sum(map(len, parts)), False
        regained = (
            {fault for part in whole.parts if len(part.unlabelled) for fault in part.unlabelled_faults}
            if predicting
            else set()
        )
        self.failed += [fault for fault in whole.faults if fault not in regained]
        with ProgressBar(self._label, lambda: (len(self.ids), total)) as bar, contextlib.ExitStack() as stack:
            runtime = self._runtime
            if whole.counts is not None or total > len(whole):  # These samples are not the loader's own.
                runtime = stack.enter_context(contextlib.closing(Runtime(runtime.plan.recipe.settings)))
            for part in parts:
                if runtime is not self._runtime:
                    settings = replace(self._runtime.plan.recipe.settings, drop_last=False, cache_size=0)
                    runtime.follow(make_plan(Blend((part,)), settings))
                for delivery in self._deliveries(runtime):
                    random |= delivery.made.contents is not None and delivery.made.contents.random
                    yield delivery
                    bar.tick()
        if not self.ids:
            raise DataError(f"None of the {total:,} samples can be read. The first: {self.failed[-1]}")
        if random:
            logger.warning(
                "These results are for randomly changed samples, since transform or batch_transform drew from its "
                "rng. Use a generator that has no such transform."
            )

    def _deliveries(self, runtime: Runtime) -> Iterator[Delivery]:
        samples, order = runtime.plan.recipe.samples, runtime.plan.tours[self._mode]
        keys = [key for key, _ in keyed_leaves(samples.template)]
        ledger = Ledger(runtime.plan.recipe, len(samples), 0, 0, FaultLog())
        for index in range(len(order)):
            delivery = runtime.fetch(order, Position(0, index), ahead=True)
            ledger.enter(delivery)
            made = delivery.made
            self.failed += [failure.fault(samples) for failure in made.failures]
            for leaf, failure in made.contents.unlabelled if made.contents else ():
                self.unlabelled.setdefault(keys[leaf], []).append(failure.fault(samples))
            if len(delivery.samples):
                self.ids += samples.ids(delivery.samples)
                yield delivery


def copied(batch: Any) -> Any:
    """Out of shared memory, so that its slot can be used again."""
    leaves: list[Array] = []
    template = flatten(batch, leaves)
    return build(template, [leaf.copy() for leaf in leaves])


def concatenate(batches: Sequence[Any], padding: dict[Key, Any]) -> Any:
    """Batches as one. Those places that are padded to a batch's longest are padded to the longest of all."""
    template = flatten(batches[0], [])
    keys = [key for key, _ in keyed_leaves(batches[0])]
    joined = []
    for key, parts in zip(keys, zip(*(leaves_of(template, batch) for batch in batches), strict=True), strict=True):
        shapes = {part.shape[1:] for part in parts}
        if len(shapes) > 1 and (key not in padding or len(set(map(len, shapes))) > 1):
            raise ConfigError(
                f"The batches do not make one array, since their samples have shapes {sorted(shapes)[:3]}. "
                "Give that Field a shape, with None for an axis that is padded to the longest."
            )
        longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        arrays: list[Array] = [padded(part, longest, padding.get(key)) for part in parts]
        joined.append(np.concatenate(arrays))
    return build(template, joined)
