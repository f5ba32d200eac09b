"""The classes of `tensorgen.ops`: their checked arguments, the shapes that they give, and where their crops lie."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import PartialShape
from tensorgen.fields.resizing import METHODS
from tensorgen.settings import whole_number
from tensorgen.util.arrays import Floats, Integers, Shape

# So many boxes are drawn for a `RandomResizedCrop`, of which the first that fits is taken.
_BOX_TRIES = 10


class Op:
    """The base of the steps. Each is compared by identity, since that decides which fields draw alike."""

    @property
    def _draw_count(self) -> int:
        """How many uniform random numbers it takes for each sample."""
        return 0

    def _output_shape(self, shape: PartialShape) -> PartialShape:
        """The shape that it makes of a sample's. Raises `ReadError` if it does not suit that."""
        raise NotImplementedError

    def _refusal(self, shape: PartialShape, why: str, advice: str = "") -> ReadError:
        return ReadError(Cause(FaultKind.SHAPE, f"it has shape {shape}, {why} {self!r}", advice))

    def _with_leading(self, leading: Shape, shape: PartialShape) -> PartialShape:
        if len(leading) > len(shape):
            raise self._refusal(shape, "with too few axes for")
        return (*leading, *shape[len(leading) :])


@dataclass(frozen=True, eq=False)
class CenterCrop(Op):
    """The step that takes the central box of this shape."""

    shape: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _sizes(f"The shape of {type(self).__name__}", self.shape, 1))

    @property
    def _padding(self) -> Shape:
        return (0,) * len(self.shape)

    def _output_shape(self, shape: PartialShape) -> PartialShape:
        output_shape = self._with_leading(self.shape, shape)
        for size, wanted, padding in zip(shape, self.shape, self._padding, strict=False):
            if size is not None and size + 2 * padding < wanted:
                raise self._refusal(shape, "which is too small for", "Crop less, or resize or pad it first")
        return output_shape

    def _starts(self, shape: Shape, draws: Floats | None) -> Integers:
        """The first element of the box, for each row of `draws` or else for all samples. It may lie in the padding."""
        spare = np.subtract(shape[: len(self.shape)], self.shape)
        if draws is None:
            return np.asarray(spare // 2)
        padding = np.array(self._padding)
        return np.asarray((draws * (spare + 2 * padding + 1)).astype(np.int64) - padding)


@dataclass(frozen=True, eq=False)
class RandomCrop(CenterCrop):
    """The step that takes a box of this shape from anywhere in the sample.

    Args:
        shape: The box's size along each leading axis.
        padding: How far the box may reach past each edge, as one number or one for each axis. What lies there is
            delivered as the field's `pad`. With none it is a stored zero, or for classes a delivered zero.
    """

    padding: Any = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(_sizes("The padding of RandomCrop", self.padding, 0)) not in (1, len(self.shape)):
            raise ConfigError(f"The padding of RandomCrop must be one number, or one for each of {self.shape}.")
        object.__setattr__(self, "padding", self._padding)

    @property
    def _padding(self) -> Shape:
        return tuple(np.broadcast_to(self.padding, len(self.shape)).tolist())

    @property
    def _draw_count(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class RandomFlip(Op):
    """The step that reverses this axis in half of the samples. For an image, axis 1 runs from left to right."""

    axis: int

    def __post_init__(self) -> None:
        if not isinstance(self.axis, numbers.Integral) or isinstance(self.axis, bool):
            raise ConfigError(f"The axis of RandomFlip must be one whole number, not {self.axis!r}.")
        object.__setattr__(self, "axis", int(self.axis))

    @property
    def _draw_count(self) -> int:
        return 1

    def _output_shape(self, shape: PartialShape) -> PartialShape:
        if not -len(shape) <= self.axis < len(shape):
            raise self._refusal(shape, "with too few axes for")
        return shape


@dataclass(frozen=True, eq=False)
class Transpose(Op):
    """The step that puts the axes in this order, as NumPy does. `(2, 0, 1)` puts an image's channels first."""

    axes: Any

    def __post_init__(self) -> None:
        axes = _sizes("The axes of Transpose", self.axes, 0)
        if sorted(axes) != list(range(len(axes))):
            raise ConfigError(f"The axes of Transpose must be 0 to {len(axes) - 1} in some order, not {self.axes!r}.")
        object.__setattr__(self, "axes", axes)

    def _output_shape(self, shape: PartialShape) -> PartialShape:
        self._with_leading(self.axes, shape)
        return (*(shape[axis] for axis in self.axes), *shape[len(self.axes) :])


class ResizingOp(Op):
    """The base of the steps that resample a box of each sample to a shape."""

    shape: Any
    method: str | None

    def __post_init__(self) -> None:
        name = type(self).__name__
        object.__setattr__(self, "shape", _sizes(f"The shape of {name}", self.shape, 1))
        if self.method is not None and (not isinstance(self.method, str) or self.method not in METHODS):
            raise ConfigError(f"The method of {name} must be one of {', '.join(METHODS)}, not {self.method!r}.")

    def _output_shape(self, shape: PartialShape) -> PartialShape:
        if 0 in shape[: len(self.shape)]:
            raise self._refusal(shape, "and so nothing for")
        return self._with_leading(self.shape, shape)

    def _box(self, shape: Shape, draws: Floats | None) -> tuple[slice, ...]:
        """What is taken of one sample, given its random numbers."""
        return ()


@dataclass(frozen=True, eq=False)
class Resize(ResizingOp):
    """The step that resamples the leading axes to this shape, with antialiasing. It needs Pillow.

    Args:
        shape: The new size of each leading axis.
        method: "nearest", "linear", "cubic", "area" or "lanczos". With none, it is linear for stored floats, colour
            images and a standardised field. Other integers may be labels, and take the nearest value. A field with
            classes, `sentinel` or `where` always does.
    """

    shape: Any
    method: str | None = None


@dataclass(frozen=True, eq=False)
class RandomResizedCrop(ResizingOp):
    """The step that takes a box of random size and proportions, and resizes it. It needs Pillow.

    Where no box that is drawn fits, and without augmentation, it takes the largest central box whose ratio is allowed.

    Args:
        shape: The new size of each leading axis.
        scale: The least and the greatest share of the sample that the box covers.
        ratio: The least and the greatest width over height, which are the last two axes of `shape`.
        method: As for `Resize`.
    """

    shape: Any
    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    method: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "scale", _interval("scale", self.scale, 1))
        object.__setattr__(self, "ratio", _interval("ratio", self.ratio, math.inf))

    @property
    def _draw_count(self) -> int:
        return 2 * _BOX_TRIES + len(self.shape)

    def _box(self, shape: Shape, draws: Floats | None) -> tuple[slice, ...]:
        sizes = shape[: len(self.shape)]
        if draws is not None:
            tries, places = draws[: 2 * _BOX_TRIES].reshape(-1, 2).tolist(), draws[2 * _BOX_TRIES :].tolist()
            for scale_draw, ratio_draw in tries:
                scale = self.scale[0] + scale_draw * (self.scale[1] - self.scale[0])
                box = _box_sizes(sizes, scale, self.ratio[0] * (self.ratio[1] / self.ratio[0]) ** ratio_draw)
                if all(0 < side <= size for side, size in zip(box, sizes, strict=True)):
                    return _placed(box, sizes, places)
        box = list(sizes)
        if len(sizes) > 1:
            height, width = sizes[-2:]
            box[-2:] = min(height, math.ceil(width / self.ratio[0])), min(width, math.ceil(height * self.ratio[1]))
        return tuple(slice((size - side) // 2, (size + side) // 2) for side, size in zip(box, sizes, strict=True))


def _box_sizes(sizes: Shape, scale: float, ratio: float) -> list[int]:
    """The sides of a box that covers the share `scale` of a sample, with this width over height."""
    sides = [size * scale ** (1 / len(sizes)) for size in sizes]
    if len(sides) > 1:
        area = sides[-2] * sides[-1]
        sides[-2:] = math.sqrt(area / ratio), math.sqrt(area * ratio)
    return list(map(round, sides))


def _placed(box: list[int], sizes: Shape, draws: list[float]) -> tuple[slice, ...]:
    starts = (int(draw * (size - side + 1)) for side, size, draw in zip(box, sizes, draws, strict=True))
    return tuple(slice(start, start + side) for start, side in zip(starts, box, strict=True))


def _sizes(name: str, value: Any, least: int) -> Shape:
    """An argument that is one whole number or several, as a tuple."""
    sizes = list(value) if isinstance(value, tuple | list | range | np.ndarray) else [value]
    return tuple(whole_number(name, size, least, "a tuple of whole numbers, or ") for size in sizes or [value])


def _interval(name: str, value: Any, most: float) -> tuple[float, float]:
    is_pair = isinstance(value, Sequence) and len(value) == 2 and all(isinstance(end, numbers.Real) for end in value)
    if not is_pair or not 0 < value[0] <= value[1] <= most or not math.isfinite(value[1]):
        limit = "" if math.isinf(most) else f" and at most {most}"
        raise ConfigError(f"The {name} of RandomResizedCrop must be (least, greatest), above 0{limit}, not {value!r}.")
    return float(value[0]), float(value[1])
