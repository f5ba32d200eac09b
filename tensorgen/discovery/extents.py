"""How each dataset is cut into samples in a layout, and whether a shard's datasets agree on that."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from tensorgen.discovery.episodes import episodes_in, series_locator
from tensorgen.discovery.layout_inference import ABSENT, SCALAR, axis_lengths, lengths_agree, shapes_in
from tensorgen.discovery.requested import DatasetAccess
from tensorgen.discovery.scanned_datasets import ScannedDatasets
from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, Fault, FaultKind
from tensorgen.hdf5.sample_slice import SampleSlice
from tensorgen.samples.layouts import Groups, Patches, Windows
from tensorgen.samples.locator import ResolvedLayout, SampleLocator
from tensorgen.util.arrays import Integers, Shape

#: For each axis of a dataset, the size of a patch, or None where the axis is taken whole.
_Patch = tuple[int | None, ...]
_PAD_CURE = "To pad such volumes, pass Patches(..., pad=True)"
_OFFSETS_CURE = (
    "For n rows, row_splits takes n + 1 offsets, from 0 to the number of values, and row_ends takes the n ends. "
    "The rows' starts alone fit neither"
)


def sample_slices_of(
    scanned: ScannedDatasets, accesses: Sequence[DatasetAccess], layout: ResolvedLayout, known: SampleLocator | None
) -> dict[DatasetAccess, SampleSlice]:
    """How each dataset is cut into samples. `known` is their locator, if other fields settled that."""
    if episodes := episodes_in(scanned, accesses, layout, known):
        return episodes.sample_slices()
    known_extents = None if known is None else known.extents
    for access in accesses:
        name = access.key.name()
        if access.offsets is not None and not isinstance(layout, Windows):
            raise ConfigError(f"{name!r} has offsets, which need layout=Windows(...).")
        if access.axis not in (0, None) and layout != "rows" and not isinstance(layout, Windows):
            raise ConfigError(f"{name!r} has axis={access.axis}, which needs the layout 'rows' or Windows(...).")
    if isinstance(layout, Patches):
        patches = _patches(scanned, accesses, layout, known_extents)
        return {access: SampleSlice(None, access.part, patches.get(access, ())) for access in accesses}

    def axis(access: DatasetAccess) -> int | None:
        if layout == "files" or isinstance(layout, Groups):
            return None
        # A scalar belongs to every sample of its shard. Among rows that it is asked for with, it is a mistake.
        scalar = not any(dataset_format.shape for dataset_format in scanned.dataset_index(access).formats)
        among_its_rows = layout == "rows" and known_extents is None
        return None if scalar and not access.needs_time and not among_its_rows else access.axis

    return {access: SampleSlice(axis(access), access.part) for access in accesses}


def extent_faults(
    scanned: ScannedDatasets,
    sample_slices: dict[DatasetAccess, SampleSlice],
    layout: ResolvedLayout,
    known: SampleLocator | None,
) -> dict[int, Fault]:
    """The shards whose datasets disagree on their rows or their volumes, with one another or with `known`."""
    if episodes := episodes_in(scanned, list(sample_slices), layout, known):
        return episodes.faults(sample_slices)
    return _extents_of(scanned, sample_slices, layout, None if known is None else known.extents)[1]


def locator_of(
    scanned: ScannedDatasets,
    sample_slices: dict[DatasetAccess, SampleSlice],
    layout: ResolvedLayout,
    files: list[str],
    left_out: Collection[str],
) -> SampleLocator:
    """Number the samples of the shards. `files` is all that the user named, and `left_out` the faulty ones."""
    offsets = [0, layout.length - 1] if isinstance(layout, Windows) else [0]
    for access in sample_slices:
        if access.offsets is not None:
            offsets += np.atleast_1d(access.offsets).tolist()
    reach = min(offsets), max(offsets)
    if episodes := episodes_in(scanned, list(sample_slices), layout):
        return episodes.locator(reach)
    extents, _ = _extents_of(scanned, sample_slices, layout, None)
    if isinstance(layout, Windows) and layout.across_files:
        return series_locator(layout, extents, reach, scanned.sample_files.paths, files, left_out)
    return SampleLocator(layout, extents, reach)


def _extents_of(
    scanned: ScannedDatasets,
    sample_slices: dict[DatasetAccess, SampleSlice],
    layout: ResolvedLayout,
    known_extents: Integers | None,
) -> tuple[Integers, dict[int, Fault]]:
    """Each shard's number of rows or the shape of its volumes, and the shards whose datasets disagree on that."""
    if layout == "files" or isinstance(layout, Groups):
        return np.empty((len(scanned), 0), np.int64), {}
    axes: dict[DatasetAccess, list[int]] = {}
    for access, sample_slice in sample_slices.items():
        if sample_slice.patch:
            axes[access] = [axis for axis, size in enumerate(sample_slice.patch) if size]
        elif sample_slice.axis is not None:
            axes[access] = [sample_slice.axis]
    if not axes and known_extents is None:
        raise ConfigError(
            "Rows, windows and patches are cut from a dataset, but every field here is a scalar, an attribute, a "
            "table's column, a read function or has axis=None. Add a field that names a dataset with rows, or pass "
            "layout='files' if each file is one sample."
        )
    accesses = list(axes)
    stacks = [
        np.stack([axis_lengths(scanned.dataset_index(access), axis) for axis in axes[access]], axis=1)
        for access in accesses
    ]
    # By dataset, shard and axis. Known extents count as one more dataset.
    lengths = np.stack(stacks if known_extents is None else [*stacks, known_extents])
    extents = np.maximum(lengths.max(axis=0), 0)
    agreed = lengths_agree(lengths.reshape(len(lengths), -1)).reshape(extents.shape).all(axis=1)
    faults = {}
    for shard in np.flatnonzero(~agreed).tolist():
        shard_lengths = lengths[:, shard]
        expected = shard_lengths[(shard_lengths != ABSENT).all(axis=1)][0 if known_extents is None else -1]
        if SCALAR in shard_lengths:
            odd = (shard_lengths == SCALAR).any(axis=1)
        else:
            odd = ((shard_lengths != expected) & (shard_lengths != ABSENT)).any(axis=1)
        shapes = shapes_in(scanned, accesses, shard)
        if known_extents is not None:
            shapes += f", where {known_extents[shard]} is due"
        cause = _unequal_volumes(shapes) if isinstance(layout, Patches) else _unequal_rows(shapes)
        if any(access.key.is_split for access in accesses) and np.ptp(shard_lengths[shard_lengths != ABSENT]) == 1:
            cause = Cause(cause.kind, cause.problem, _OFFSETS_CURE)
        faults[shard] = scanned.fault(accesses[int(odd[: len(accesses)].argmax())], shard, cause)
    if isinstance(layout, Patches) and known_extents is None:
        for shard in np.flatnonzero((extents < (1 if layout.pad else layout._sizes)).any(axis=1)).tolist():
            size = tuple(extents[shard].tolist())
            problem = f"its size is {size}, so a patch of {layout._sizes} does not fit in it"
            cause = (
                Cause(FaultKind.UNREADABLE, problem, _PAD_CURE) if all(size) else Cause(FaultKind.UNREADABLE, problem)
            )
            faults.setdefault(shard, scanned.fault(accesses[0], shard, cause))
    return extents, faults


def _unequal_volumes(shapes: str) -> Cause:
    return Cause(FaultKind.SHAPE, f"the volumes must have the same size, but {shapes}")


def _unequal_rows(shapes: str) -> Cause:
    advice = "If each file is one sample, pass {}. If a dataset belongs to all the rows, give it Field(..., axis=None)"
    return Cause(
        FaultKind.SHAPE,
        f"the datasets must have the same length, with a row for each sample, but {shapes}",
        advice.format('layout="files"'),
        flags_advice=advice.format("--layout files"),
    )


def _patches(
    scanned: ScannedDatasets, accesses: Sequence[DatasetAccess], layout: Patches, known_extents: Integers | None
) -> dict[DatasetAccess, _Patch]:
    """For each volume, the axes that are cut. Datasets with too few axes belong to every patch.

    A volume's channels may be first or last. The reading is taken in which all volumes have one size that a patch fits
    in.
    """
    sizes = layout._sizes
    volumes = [
        access
        for access in accesses
        if access.axis == 0
        and any(len(dataset_format.shape) >= len(sizes) for dataset_format in scanned.dataset_index(access).formats)
    ]
    if not volumes:
        return {}
    # Judge by the shard that has the most of the volumes.
    shard = int(np.argmin(sum(scanned.dataset_index(access).unreadable.astype(int) for access in volumes)))
    choices: dict[DatasetAccess, list[tuple[Shape, _Patch]]] = {}
    for access in volumes:
        dataset_index = scanned.dataset_index(access)
        shape = dataset_index.format_of(shard).shape
        if len(shape) < len(sizes):
            shape = max((dataset_format.shape for dataset_format in dataset_index.formats), key=len)
        channels: _Patch = (None,) * (len(shape) - len(sizes))
        patches = [tuple(layout.shape)] if len(shape) == len(layout.shape) else [channels + sizes, sizes + channels]
        choices[access] = [
            (tuple(length for length, size in zip(shape, patch, strict=True) if size), patch) for patch in patches
        ]
    common = set.intersection(*({extent for extent, _ in options} for options in choices.values()))
    if known_extents is not None:
        common &= {tuple(known_extents[shard].tolist())}
    fitting = {extent for extent in common if np.greater_equal(extent, sizes).all()} or common
    chosen = {}
    for access, options in choices.items():
        _, default = options[0]
        chosen[access] = {patch for extent, patch in options if extent in fitting} or {default}
    if any(len(patches) > 1 for patches in chosen.values()):
        raise ConfigError(
            f"In {scanned.sample_files.paths[shard]}, {shapes_in(scanned, volumes, shard)}: the channels could be "
            f"first or last. Mark them with None, as in Patches({(None, *sizes)})."
        )
    return {access: patches.pop() for access, patches in chosen.items()}
