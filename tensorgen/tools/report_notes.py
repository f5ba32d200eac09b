"""The notes of a command's report, which tell of what is no fault: guesses, rare or ragged data, and the like.

Each function returns a list of lines, which is empty if there is nothing to say.
"""

from __future__ import annotations

from collections.abc import Collection

from tensorgen.hdf5.repacked import IDS
from tensorgen.samples.layouts import Groups
from tensorgen.tools.guess import GuessedSamples
from tensorgen.tools.interpretation import Purpose
from tensorgen.tools.inventory import Inventory, Name, shown
from tensorgen.tools.ragged import ShapeCounts
from tensorgen.util.text import counted, listed

_MOST_NAMES = 3


def guessed_layout(guess: GuessedSamples) -> list[str]:
    """Say that the layout is a guess, and how to set another."""
    layout = guess.layout
    if not guess.layout_is_guessed or layout == "auto":
        return []
    if isinstance(layout, Groups):
        return [
            f"The layout is a guess: each child of {layout.path} is taken as a sample. "
            "If they are columns or folds, pass --layout rows."
        ]
    row = "of MATLAB's rows" if guess.rows_are_last else "row"
    unit = f"{row} of {guess.pair[0]!r}" if layout == "rows" else "file"
    return [f"The layout is a guess: each {unit} is taken as a sample. --layout or --groups sets another."]


def rare_datasets(guess: GuessedSamples, names: list[str]) -> list[str]:
    """Say how few shards have the named datasets. Those with the same count and first file share a line."""
    all_shards = counted(guess.input_summary.variants.total(), "group" if guess.shard_name else "file")
    names_by_count_and_path: dict[tuple[int, str], list[str]] = {}
    for name in names:
        summary = guess.datasets[name]
        first_path = next(iter(summary.files))
        names_by_count_and_path.setdefault((summary.variants.total(), first_path), []).append(repr(name))
    return [
        f"Only {count:,} of {all_shards} {'has' if count == 1 else 'have'} {listed(quoted, _MOST_NAMES)}, as in {path}."
        for (count, path), quoted in names_by_count_and_path.items()
    ]


def varying_shapes(varying: dict[str, ShapeCounts]) -> list[str]:
    """Give the shapes of the first dataset whose samples differ in shape, and count the other such datasets."""
    if not varying:
        return []
    name, counts = next(iter(varying.items()))
    note = f"The samples of {name!r} differ in shape: {counts}."
    if len(varying) > 1:
        note += f" So do those of {counted(len(varying) - 1, 'more dataset')}."
    return [note]


def unwritten_data(inventory: Inventory) -> list[str]:
    """Name each dataset that has chunks which were never written, or was not written at all."""
    notes = []
    for name, summary in inventory.datasets.items():
        if (files := summary.unwritten) and summary.purpose is not Purpose.PART:
            what = f"has {counted(files.total(), 'unwritten chunk')}" if summary.usual.chunks else "was never written"
            where = next(iter(files))
            if len(files) > 1:
                where += f" and {counted(len(files) - 1, 'more file')}"
            notes.append(f"{shown(name)!r} {what} in {where}. What is unwritten reads as the fill value.")
    return notes


def passed_over(inventory: Inventory, used: Collection[Name]) -> list[str]:
    """List every dataset but those `used`, and then the links that were not followed, each with its reason."""
    composites = {name[:depth] for name in used for depth in range(1, len(name) + 1)} & inventory.composites.keys()
    unused = [
        shown(name)
        for name in inventory.datasets
        if name not in used and name != (IDS,) and not any(name[:depth] in composites for depth in range(len(name)))
    ]
    not_followed = [f"{fault.dataset} ({fault.cause})" for fault in inventory.faults if fault.dataset is not None]
    return unused + list(dict.fromkeys(not_followed))
