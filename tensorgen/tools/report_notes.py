"""What a user should know that is no fault: what was guessed, what was never written, and what was passed over."""

from __future__ import annotations

from collections.abc import Collection

from tensorgen.hdf5.repacked import IDS
from tensorgen.samples.layouts import Groups
from tensorgen.tools.guess import GuessedSamples
from tensorgen.tools.inventory import Inventory, Name, shown
from tensorgen.tools.ragged import ShapeCounts
from tensorgen.util.text import counted, listed

_NAMED = 3


def guess(guess: GuessedSamples) -> list[str]:
    layout = guess.layout
    if not guess.guessed or layout == "auto":
        return []
    if isinstance(layout, Groups):
        return [
            f"The layout is a guess: each child of {layout.path} is taken as a sample. "
            "If they are columns or folds, pass --layout rows."
        ]
    taken = f"row of {guess.pair[0]!r}" if layout == "rows" else "file"
    return [f"The layout is a guess: each {taken} is taken as a sample. --layout or --groups sets another."]


def rarity(guess: GuessedSamples, names: list[str]) -> list[str]:
    whole = counted(guess.lead.variants.total(), "group" if guess.top else "file")
    alike: dict[tuple[int, str], list[str]] = {}
    for name in names:
        summary = guess.datasets[name]
        alike.setdefault((summary.variants.total(), next(iter(summary.files))), []).append(repr(name))
    return [
        f"Only {count:,} of {whole} ha{'s' if count == 1 else 've'} {listed(some, _NAMED)}, as in {path}."
        for (count, path), some in alike.items()
    ]


def variety(found: dict[str, ShapeCounts]) -> list[str]:
    if not found:
        return []
    name, first = next(iter(found.items()))
    others = f" So do those of {counted(len(found) - 1, 'more dataset')}." * (len(found) > 1)
    return [f"The samples of {name!r} differ in shape: {first}.{others}"]


def unwritten(inventory: Inventory) -> list[str]:
    notes = []
    for name, summary in inventory.datasets.items():
        if files := summary.unwritten:
            what = f"has {counted(files.total(), 'unwritten chunk')}" if summary.usual.chunks else "was never written"
            where = next(iter(files)) + f" and {counted(len(files) - 1, 'more file')}" * (len(files) > 1)
            notes.append(f"{shown(name)!r} {what} in {where}. What is unwritten reads as the fill value.")
    return notes


def passed_over(inventory: Inventory, used: Collection[Name]) -> list[str]:
    """Every dataset but those `used`, and the links that were not followed."""
    names = [shown(name) for name in inventory.datasets if name not in used and name != (IDS,)]
    return names + list(dict.fromkeys(f"{f.dataset} ({f.cause})" for f in inventory.faults if f.dataset is not None))
