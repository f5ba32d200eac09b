"""Choosing fields and a layout from an inventory, where the user has named none."""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

from tensorgen.errors import ConfigError, error_for
from tensorgen.hdf5.catalog import Catalog, Entry
from tensorgen.hdf5.repacked import IDS
from tensorgen.samples.inference import guess_fields, infer_fields
from tensorgen.samples.layouts import Groups, Layout
from tensorgen.tools.inventory import EACH, Inventory, Listing, Name, Variant, shown

_NO_TENSORS = ("references", "mixed records")


class Choice(NamedTuple):
    layout: Layout
    #: The datasets that could be fields, by their paths below a shard.
    listings: dict[str, Listing]
    #: The likeliest input and output, and whether a loader would infer those by itself.
    pair: list[str]
    inferred: bool


def usual(listing: Listing) -> Variant:
    return listing.variants.most_common(1)[0][0]


def choose(inventory: Inventory, layout: Layout) -> Choice:
    if not inventory.files:
        raise error_for(inventory.faults[0])
    top: Name = ()
    if isinstance(layout, Groups):
        top = (*filter(None, layout.path.split("/")), EACH)
    elif layout == "auto":
        sizes: Counter[Name] = Counter()
        for name, listing in inventory.listings.items():
            sizes[name[: name.index(EACH) + 1] if EACH in name else ()] += math.ceil(listing.size)
        top = max(sizes, key=sizes.__getitem__, default=())
        layout = Groups("/" + "/".join(top[:-1])) if top else layout
    listings = {
        shown(name[len(top) :]) or ".": listing
        for name, listing in inventory.listings.items()
        if name[: len(top)] == top and EACH not in name[len(top) :] and name != (IDS,)
        if usual(listing).shape is not None and usual(listing).dtype not in _NO_TENSORS
    }
    if not listings:
        raise ConfigError(f"There is no dataset to read in {inventory.files[0]}{f', below {shown(top)}' * bool(top)}.")
    entries = [Entry(name, usual(each).shape, usual(each).dtype) for name, each in listings.items()]
    catalog = Catalog(inventory.files[0], entries, True, ())
    try:
        return Choice(layout, listings, list(filter(None, infer_fields(catalog))), True)
    except ConfigError:
        return Choice(layout, listings, guess_fields(catalog), False)


def every_field(choice: Choice, layout: str) -> list[str]:
    """All the datasets that have something for each sample, the likeliest pair first."""
    lead = usual(choice.listings[choice.pair[0]]).shape or ()

    def rows(listing: Listing) -> set[tuple[int, ...]]:
        return {(variant.shape or ())[:1] for variant in listing.variants}

    others = [
        name
        for name, listing in choice.listings.items()
        if name not in choice.pair and (layout != "rows" or lead[:1] in rows(listing))
        if layout != "rows" or len(rows(listing)) > 1 or len(rows(choice.listings[choice.pair[0]])) == 1
    ]
    return [*choice.pair, *others]
