"""Joining the predictions for patches or windows into a whole array for each volume or episode."""

from __future__ import annotations

import logging
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorgen.api.stitch_geometry import Channels, PatchGeometry, Placement, StitchGeometry, WindowGeometry
from tensorgen.discovery.id_levels import sample_ids
from tensorgen.errors import ConfigError
from tensorgen.fields.casting import holds
from tensorgen.samples.layouts import Patches
from tensorgen.samples.selection import Selection
from tensorgen.tables.known_ids import NO_ROW
from tensorgen.util.arrays import Array, DType, Integers, Shape, pieces_of
from tensorgen.util.sizes import format_size
from tensorgen_workers.resources import usable_memory

logger = logging.getLogger("tensorgen")

_PAIRS = (
    "stitch takes pairs (ids, predictions), such as ((ids, model(x)) for ids, (x, y) in loader.with_ids()), or one pair"
)


class AugmentedIds(list[str]):
    """A batch's ids, from a loader with `augment=True`. By their type, `stitch` knows that voxels may have moved."""


def stitch(
    selection: Selection, pairs: Any, channels: Channels, offsets: Any, fill: Any
) -> Iterator[tuple[str, Array]]:
    """Check the arguments of `Samples.stitch` at once, and return its iterator."""
    sample_set = selection.sample_set
    locator = sample_set.sample_index.locator
    if channels not in (None, "first", "last"):
        raise ConfigError(f"channels must be 'first' or 'last', not {channels!r}.")
    if fill is not None and not isinstance(fill, numbers.Number | np.bool_):
        raise ConfigError(f"fill must be a number, not {fill!r:.100}.")
    geometry: StitchGeometry
    if locator.windows is not None:
        geometry = WindowGeometry(sample_set, channels, None if offsets is None else _checked_offsets(offsets))
    elif not isinstance(locator.layout, Patches):
        raise ConfigError(
            f"stitch joins patches or windows, and these samples have the layout {locator.layout!r}. "
            "If they were repacked, call it on the Samples of the original files."
        )
    elif offsets is not None:
        raise ConfigError("offsets are the rows of a window, and these samples are patches.")
    else:
        geometry = PatchGeometry(sample_set, channels)
    if isinstance(pairs, str | Mapping) or not isinstance(pairs, Iterable):
        raise ConfigError(f"{_PAIRS}, not {pairs!r:.100}.")
    if isinstance(pairs, tuple | list) and len(pairs) > 1 and _are_ids(pairs[0]):
        pairs = [pairs[:2] if hasattr(pairs, "failed") else pairs]  # The result of `predict` may have targets too.
    return _Stitcher(selection, geometry, fill).run(pairs)


class _WholeArray:
    """A whole array that is being filled, with the mean of the predictions so far in each element."""

    def __init__(self, shape: Shape, dtype: DType, axes: tuple[int, ...], expected: int) -> None:
        self.values = np.zeros(shape, dtype)
        self._stitched_first = np.moveaxis(self.values, axes, range(len(axes)))
        self.counts = np.zeros(self._stitched_first.shape[: len(axes)], np.min_scalar_type(expected))
        #: For each of its samples, whether it has come, and how many are still to come.
        self.has_come = np.zeros(expected, bool)
        self.awaited = expected

    def add(self, target: tuple[Any, ...], prediction: Array) -> bool:
        """Add a prediction whose stitched axes are first. It is False for integers that differ from those there."""
        self.counts[target] += 1
        counts, mean = self.counts[target], self._stitched_first[target]
        counts = counts.reshape(counts.shape + (1,) * (mean.ndim - counts.ndim))
        if mean.dtype.kind in "biu":
            differs = ((mean != prediction) & (counts > 1)).any()
            self._stitched_first[target] = prediction
            return not differs
        # A running mean needs no second array, and gives back just the value on which all predictions agree.
        with np.errstate(invalid="ignore"):
            step = (prediction - mean) / counts.astype(mean.real.dtype)
            np.copyto(step, prediction, where=np.isinf(mean))
            self._stitched_first[target] = mean + step
        return True

    def fill(self, value: Any) -> None:
        """Put a value wherever no prediction has come."""
        self._stitched_first[self.counts == 0] = value


class _Stitcher:
    """One call of `Samples.stitch`: the whole arrays that are still waiting for some of their samples."""

    def __init__(self, selection: Selection, geometry: StitchGeometry, fill: Any) -> None:
        self._selection = selection
        self._geometry = geometry
        self._fill = fill
        self._known_ids = sample_ids(selection.sample_set.sample_index)
        #: The samples that may come. `predict` gives the unlabelled ones too.
        self._allowed = selection.numbers | selection.unlabelled
        self._first_ranks, self._end_ranks = self._allowed.rank(geometry.firsts), self._allowed.rank(geometry.ends)
        self._waiting: dict[int, _WholeArray] = {}
        self._waiting_bytes, self._most_bytes = 0, usable_memory() // 2
        self._is_finished = np.zeros(len(geometry.names), bool)
        #: The shape and the type of the first prediction, and its stitched axes.
        self._form: tuple[Shape, DType] | None = None
        self._axes: tuple[int, ...] = ()
        self._selected_count = 0
        self._has_warned_of_gaps = self._has_warned_of_augmenting = False

    def run(self, pairs: Iterable[Any]) -> Iterator[tuple[str, Array]]:
        for pair in pairs:
            ids, predictions = _checked_pair(pair)
            if isinstance(pair[0], AugmentedIds):
                self._warn_of_augmenting()
            for piece in pieces_of(len(ids)):
                yield from self._add(ids[piece], predictions[piece])
        if lacking := len(self._selection) - self._selected_count:
            logger.warning(
                "stitch got no prediction for %s of its %s samples, so some results are absent, or are averaged over "
                "fewer predictions. Predict with drop_last=False and world_size=1. If that is meant, select the "
                "samples that are predicted, and call stitch on those.",
                f"{lacking:,}",
                f"{len(self._selection):,}",
            )
        for whole in sorted(self._waiting):
            yield from self._finish(whole)

    def _warn_of_augmenting(self) -> None:
        if not self._has_warned_of_augmenting and (augmented := self._selection.sample_set.augments):
            self._has_warned_of_augmenting = True
            logger.warning(
                "These predictions are from a loader that augments %r, and stitch cannot undo a flip or a crop. "
                "Predict with augment=False. If no voxel has moved, pass list(ids) to confirm that.",
                augmented[0],
            )

    def _add(self, ids: list[str], predictions: Array) -> Iterator[tuple[str, Array]]:
        """Add some predictions, and yield each whole array as soon as it has all of its own."""
        sample_numbers = self._numbers_of(ids)
        predictions = self._stitched_first(predictions, ids[0])
        self._selected_count += int(self._selection.numbers.contains(sample_numbers).sum())
        ranks = self._allowed.rank(sample_numbers).tolist()
        for row, placements in enumerate(self._geometry.placements(sample_numbers)):
            for placement in placements:
                if self._place(ids[row], ranks[row], predictions[row], placement):
                    yield from self._finish(placement.whole)

    def _numbers_of(self, ids: list[str]) -> Integers:
        found = self._known_ids.numbers_of(ids)
        sample_index = self._selection.sample_set.sample_index
        if NO_ROW in found:
            unknown, (example,) = ids[int((found == NO_ROW).argmax())], sample_index.ids(self._allowed.firsts[:1])
            raise ConfigError(
                f"No {self._geometry.sample_word} of these samples has the id {unknown!r}. "
                f"Theirs are like {example!r}. Call stitch on the Samples that were predicted, which is loader.samples."
            )
        sample_numbers = sample_index.population.at(found)
        if not (is_allowed := self._allowed.contains(sample_numbers)).all():
            raise ConfigError(
                f"{ids[int(is_allowed.argmin())]!r} is in these files, but not in this selection of them. "
                "Call stitch on the Samples that were predicted, which is loader.samples."
            )
        return sample_numbers

    def _stitched_first(self, predictions: Array, first_id: str) -> Array:
        """A view of some predictions, in which the stitched axes follow the axis of samples."""
        form = predictions.shape[1:], _mean_type(predictions.dtype)
        if self._form is None:
            self._form, self._axes = form, self._geometry.fit(form[0])
            if self._fill is not None and not holds(form[1], self._fill):
                raise ConfigError(f"The predictions are {form[1]}, which cannot hold fill={self._fill!r}.")
        elif form != self._form:
            raise ConfigError(
                f"The prediction for {first_id!r} is {form[0]} {predictions.dtype}, and the first was "
                f"{self._form[0]} {self._form[1]}. All must have one shape and type."
            )
        if not self._axes:  # Each is for one row.
            return predictions[:, np.newaxis]
        return np.moveaxis(predictions, [axis + 1 for axis in self._axes], range(1, len(self._axes) + 1))

    def _place(self, id: str, rank: int, prediction: Array, placement: Placement) -> bool:
        """Add one sample's share to a whole array, and say whether that was its last."""
        whole, target, source = placement
        place = rank - self._first_ranks.item(whole)
        array = None if self._is_finished[whole] else self._waiting.get(whole) or self._begin(whole)
        if array is None or array.has_come[place]:
            raise ConfigError(
                f"{id!r} came twice, and stitch takes each sample once. Predict one epoch, with world_size=1 and an "
                "on_error other than 'replace'. Average several predictions for one sample before you pass them."
            )
        if not array.add(target, prediction[source]):
            raise ConfigError(
                f"The predictions are {prediction.dtype}, and that for {id!r} differs from one that it overlaps. The "
                "mean of two classes is no class, so stitch the probabilities, and take the argmax of the result. "
                "If they are quantities, convert them to floats."
            )
        array.has_come[place] = True
        array.awaited -= 1
        return not array.awaited

    def _begin(self, whole: int) -> _WholeArray:
        assert self._form is not None
        (prediction_shape, dtype), axes = self._form, self._axes or (0,)
        shape = list(prediction_shape if self._axes else (1, *prediction_shape))
        for axis, size in zip(axes, self._geometry.shapes[whole].tolist(), strict=True):
            shape[axis] = size
        self._waiting_bytes += math.prod(shape) * dtype.itemsize
        if self._waiting and self._waiting_bytes > self._most_bytes:
            raise ConfigError(
                f"{len(self._waiting) + 1:,} unfinished arrays would take {format_size(self._waiting_bytes)}, over the "
                f"limit of {format_size(self._most_bytes)}. Predict with shuffle=False, so that each is finished "
                "before the next. If some samples are left out, select the others, and call stitch on those."
            )
        expected = self._end_ranks.item(whole) - self._first_ranks.item(whole)
        array = self._waiting[whole] = _WholeArray(tuple(shape), dtype, axes, expected)
        return array

    def _finish(self, whole: int) -> Iterator[tuple[str, Array]]:
        """Yield a whole array, unless its samples' predictions were all for rows of other files."""
        array, name = self._waiting.pop(whole), self._geometry.names[whole]
        self._waiting_bytes -= array.values.nbytes
        self._is_finished[whole] = True
        covered = int(np.count_nonzero(array.counts))
        if covered:
            if covered < array.counts.size:
                array.fill(self._filler(name, array, array.counts.size - covered))
            yield name, array.values

    def _filler(self, name: str, array: _WholeArray, uncovered: int) -> Any:
        """What the elements get that no prediction covers."""
        if self._fill is not None:
            return self._fill
        finding = f"In {name!r}, no prediction covers {uncovered:,} of the {self._geometry.element_word}s"
        if array.values.dtype.kind in "biu":
            raise ConfigError(f"{finding}, and {array.values.dtype} has no NaN. Pass stitch a fill= for them.")
        if not self._has_warned_of_gaps:
            self._has_warned_of_gaps = True
            logger.warning("%s, so those are NaN. Pass stitch another fill=, or fill=numpy.nan to confirm it.", finding)
        return np.nan


def _checked_offsets(offsets: Any) -> Integers:
    array = np.array(offsets)
    if array.dtype.kind not in "iu" or array.ndim > 1 or len(np.unique(array)) < max(array.size, 1):
        raise ConfigError(f"offsets must be one whole number, or several that differ, not {offsets!r:.100}.")
    return array.astype(np.int64)


def _are_ids(ids: Any) -> bool:
    is_sequence = isinstance(ids, list | tuple) or (isinstance(ids, np.ndarray) and ids.ndim == 1)
    return is_sequence and all(isinstance(id, str) for id in ids)


def _checked_pair(pair: Any) -> tuple[list[str], Array]:
    """A pair's ids as a list, and its predictions as one NumPy array."""
    if not isinstance(pair, tuple | list) or len(pair) != 2 or not _are_ids(pair[0]):
        raise ConfigError(f"{_PAIRS}. The ids are a list of strings. It got {pair!r:.100}.")
    ids, predictions = list(map(str, pair[0])), pair[1]
    if isinstance(predictions, tuple | Mapping) or (isinstance(predictions, list) and len(predictions) != len(ids)):
        raise ConfigError(
            f"The predictions are a {type(predictions).__name__} of {len(predictions)}, and stitch takes one array "
            "with a row for each id. Pass one of the model's outputs, or join them along their channels."
        )
    array = _as_numpy(predictions)
    if array.shape[:1] != (len(ids),):
        raise ConfigError(
            f"There are {len(ids):,} ids, and predictions of shape {array.shape}. Give a row for each id."
        )
    return ids, array


def _as_numpy(values: Any) -> Array:
    """An array of any framework, on any device, or a list of them, as a NumPy array of numbers."""
    if isinstance(values, list):
        rows = list(map(_as_numpy, values))
        if len(shapes := {row.shape for row in rows}) > 1:
            raise ConfigError(f"The predictions must have one shape, and not {sorted(shapes)}.")
        return np.array(rows)
    if np.ma.is_masked(values):
        raise ConfigError("The predictions are a masked array. Say what is masked with values.filled(numpy.nan).")
    if hasattr(values, "detach"):  # NumPy takes no PyTorch tensor that has a gradient, is on a GPU or is bfloat16.
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    array = np.asarray(values)
    if array.dtype.kind in "biufc":
        return array
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # The narrow floats of JAX and TensorFlow.
        return array.astype(np.float32)
    raise ConfigError(f"The predictions must be numbers, not {array.dtype}.")


def _mean_type(dtype: DType) -> DType:
    """The type of the whole arrays."""
    return dtype if dtype.kind in "biu" else np.promote_types(dtype, np.float32)
