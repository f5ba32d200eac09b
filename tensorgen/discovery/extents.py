"""How each dataset is cut into samples in a layout, and whether a shard's datasets agree on that."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorgen.discovery.layout_inference import ABSENT, SCALAR, axis_lengths, shapes_in, shared
from tensorgen.discovery.requested import DatasetAccess
from tensorgen.discovery.scanned_datasets import ScannedDatasets
from tensorgen.errors import ConfigError, Fault
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.samples.layouts import Groups, Patches, Windows
from tensorgen.samples.locator import ResolvedLayout
from tensorgen.util.arrays import Integers, Shape

_Patch = tuple[int | None, ...]


def sample_slices_of(
    holdings: ScannedDatasets, uses: Sequence[DatasetAccess], layout: ResolvedLayout, known: Integers | None
) -> dict[DatasetAccess, SampleSlice]:
    """`known` is the shards' extents, if other fields have settled them."""
    for use in uses:
        name = use.want.name()
        if use.offsets is not None and not isinstance(layout, Windows):
            raise ConfigError(f"{name!r} has offsets, which need layout=Windows(...).")
        if use.axis not in (0, None) and layout != "rows" and not isinstance(layout, Windows):
            raise ConfigError(f"{name!r} has axis={use.axis}, which needs the layout 'rows' or Windows(...).")
    if isinstance(layout, Patches):
        patches = _patches(holdings, uses, layout, known)
        return {use: SampleSlice(None, use.part, patches.get(use, ())) for use in uses}

    def axis(use: DatasetAccess) -> int | None:
        if layout == "files" or isinstance(layout, Groups):
            return None
        # A scalar belongs to every sample of its shard. Among rows that it is asked for with, it is a mistake.
        scalar = not any(storage.shape for storage in holdings.column(use).storages)
        return None if scalar and use.offsets is None and (layout != "rows" or known is not None) else use.axis

    return {use: SampleSlice(axis(use), use.part) for use in uses}


def extents_of(
    holdings: ScannedDatasets, views: dict[DatasetAccess, SampleSlice], layout: ResolvedLayout, known: Integers | None
) -> tuple[Integers, dict[int, Fault]]:
    """Each shard's rows or the shape of its volumes, and the shards whose datasets disagree on that."""
    if layout == "files" or isinstance(layout, Groups):
        return np.empty((len(holdings), 0), np.int64), {}
    axes = {
        use: [axis for axis, size in enumerate(view.patch) if size] if view.patch else [view.axis]
        for use, view in views.items()
        if view.patch or view.axis is not None
    }
    if not axes and known is None:
        raise ConfigError("This layout needs at least one field that is a dataset with an axis to cut samples from.")
    uses = list(axes)
    stacks = [np.stack([axis_lengths(holdings.column(use), a or 0) for a in axes[use]], axis=1) for use in uses]
    lengths = np.stack(stacks if known is None else [*stacks, known])
    extents = np.maximum(lengths.max(axis=0), 0)
    agreed = shared(lengths.reshape(len(lengths), -1)).reshape(extents.shape).all(axis=1)
    faults = {}
    for shard in np.flatnonzero(~agreed).tolist():
        here = lengths[:, shard]
        first = here[(here != ABSENT).all(axis=1)][0 if known is None else -1]
        odd = (here == SCALAR).any(axis=1) if SCALAR in here else ((here != first) & (here != ABSENT)).any(axis=1)
        shapes = shapes_in(holdings, uses, shard) + ("" if known is None else f", where {known[shard]} is due")
        cause = f"the volumes must have the same size, but {shapes}"
        if not isinstance(layout, Patches):
            cause = (
                f"the datasets must have the same length, with a row for each sample, but {shapes}. "
                'If each file is one sample, pass layout="files". If a dataset belongs to all the rows, give it '
                "Field(..., axis=None)"
            )
        faults[shard] = holdings.fault(uses[int(odd[: len(uses)].argmax())], shard, cause)
    if isinstance(layout, Patches) and known is None:
        for shard in np.flatnonzero((extents < layout._sizes).any(axis=1)).tolist():
            cause = f"its size is {tuple(extents[shard].tolist())}, so a patch of {layout._sizes} does not fit in it"
            faults.setdefault(shard, holdings.fault(uses[0], shard, cause))
    return extents, faults


def _patches(
    holdings: ScannedDatasets, uses: Sequence[DatasetAccess], layout: Patches, known: Integers | None
) -> dict[DatasetAccess, _Patch]:
    """For each volume, the axes that are cut. Datasets with too few axes belong to every patch."""
    sizes = layout._sizes
    volumes = [
        use for use in uses if use.axis == 0 and any(len(s.shape) >= len(sizes) for s in holdings.column(use).storages)
    ]
    if not volumes:
        return {}
    shard = int(np.argmin(sum(holdings.column(use).lacking.astype(int) for use in volumes)))
    choices: dict[DatasetAccess, list[tuple[Shape, _Patch]]] = {}
    for use in volumes:
        column = holdings.column(use)
        shape = column.storage(shard).shape
        shape = shape if len(shape) >= len(sizes) else max((s.shape for s in column.storages), key=len)
        whole: _Patch = (None,) * (len(shape) - len(sizes))
        patches = [tuple(layout.shape)] if len(shape) == len(layout.shape) else [whole + sizes, sizes + whole]
        choices[use] = [(tuple(n for n, size in zip(shape, p, strict=True) if size), p) for p in patches]
    common = set.intersection(*({extent for extent, _ in options} for options in choices.values()))
    common &= common if known is None else {tuple(known[shard].tolist())}
    fitting = {extent for extent in common if np.greater_equal(extent, sizes).all()} or common
    chosen = {
        use: {p for extent, p in options if extent in fitting} or {options[0][1]} for use, options in choices.items()
    }
    if any(len(patches) > 1 for patches in chosen.values()):
        raise ConfigError(
            f"In {holdings.own.paths[shard]}, {shapes_in(holdings, volumes, shard)}: the channels could be first or "
            f"last. Mark them with None, as in Patches({(None, *sizes)})."
        )
    return {use: patches.pop() for use, patches in chosen.items()}
