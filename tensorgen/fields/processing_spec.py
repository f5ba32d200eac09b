"""What is done to a field's stored values, checked before any file is opened."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tensorgen.errors import ConfigError
from tensorgen.fields.array_spec import PartialShape
from tensorgen.fields.images import require_libraries
from tensorgen.fields.op_classes import Op, ResizingOp
from tensorgen.settings import flag, takes, whole_number

#: Normalisation statistics: a mean and a standard deviation, which broadcast against a sample.
Figures = tuple[NDArray[np.float64], NDArray[np.float64]]


@dataclass(frozen=True, eq=False)
class ProcessingSpec:
    """The half of a `Field`'s arguments that says what is done to the stored values, in checked form.

    `Field` makes it, a `BoundField` holds it, and `process_field` carries it out. Options that have no comment are as
    `Field` describes them.
    """

    dtype: np.dtype[Any] | None = None
    shape: PartialShape | None = None
    #: The name or the stored value of each class.
    classes: tuple[Any, ...] | range | None = None
    one_hot: bool = True
    bins: NDArray[np.float64] | None = None
    #: "all", "channels", "channels_first", "minmax", "file" or "sample". All but the last need figures.
    standardize: str = ""
    figures: Figures | None = None
    #: For "file", in place of those: the figures of each shard's file along a first axis, or NaN where it has none.
    shard_figures: Figures | None = None
    #: The other field whose figures it takes, in the words of saved states.
    scaled_like: str = ""
    pad: Any = None
    missing: Any = None
    sentinels: tuple[Any, ...] = ()
    validate: Callable[[Any], Any] | None = None
    augment: tuple[Callable[..., Any], ...] = ()
    #: What is delivered: the values, or what `Field.mask` or `Field.lengths` says of them.
    delivers: Literal["values", "mask", "lengths"] = "values"
    #: How many of a sample's first axes a mask covers.
    mask_axes: int = 1
    #: Whether rows outside an episode are padded even where the layout would repeat the nearest.
    blanks_edges: bool = False
    #: The names of the classes, where the stored values are already one-hot.
    one_hot_names: tuple[Any, ...] | None = None
    ops: tuple[Op, ...] = ()
    #: If it is a mask, the processing of the field whose `where` it is.
    where_of: ProcessingSpec | None = None

    @classmethod
    def checked(cls, **given: Any) -> ProcessingSpec:
        """Make one from all of `Field`'s arguments, or raise for the first that is wrong."""
        chosen = [
            name for name in ("classes", "bins", "standardize") if given[name] is not None and given[name] is not False
        ]
        if len(chosen) > 1:
            raise ConfigError(f"A field has {chosen[0]} or {chosen[1]}, but not both.")
        bins = _bins(given["bins"])
        standardize, figures = _standardize(given["standardize"])
        classes = _classes(given["classes"]) if bins is None else range(len(bins) + 1)
        if not flag("one_hot", given["one_hot"]) and classes is None:
            raise ConfigError("one_hot=False needs classes or bins.")
        validate = given["validate"]
        if validate is not None and not takes(validate, 1):
            raise ConfigError(f"validate must be a function of one value, not {validate!r}.")
        augment = given["augment"]
        functions = _one_or_several(augment, (list, tuple))
        if not all(takes(function, 2) for function in functions):
            raise ConfigError(f"augment must be a function (tensor, rng), or a list of them, not {augment!r}.")
        sentinels = _one_or_several(given["sentinel"], (list, tuple, set))
        return cls(
            dtype=_dtype(given["dtype"]),
            shape=_shape(given["shape"]),
            classes=classes,
            one_hot=bool(given["one_hot"]),
            bins=bins,
            standardize=standardize,
            figures=figures,
            pad=_scalar("pad", given["pad"]),
            missing=_scalar("missing", given["missing"]),
            sentinels=tuple(_scalar("sentinel", value) for value in sentinels),
            validate=validate,
            augment=functions,
            ops=_ops(given["ops"]),
        )

    @classmethod
    def fitting(cls, shape: Any, dtype: Any) -> ProcessingSpec:
        """Make one that only pads or crops to a shape and casts to a dtype, both checked as `Field` checks them."""
        return cls(dtype=_dtype(dtype), shape=_shape(shape))

    @property
    def needs_figures(self) -> bool:
        """Whether its normalisation statistics have yet to be computed from the data."""
        has_figures = self.figures is not None or self.shard_figures is not None
        return self.delivers == "values" and self.standardize not in ("", "sample") and not has_figures

    @property
    def is_by_file(self) -> bool:
        """Whether it is standardised by each file's own figures."""
        return self.standardize == "file"

    @property
    def fills_missing(self) -> bool:
        """Whether a missing value becomes `missing` or else 0. Otherwise it stays as it is stored."""
        return self.missing is not None or bool(self.standardize) or self.where_of is not None

    @property
    def may_be_absent(self) -> bool:
        """Whether a shard may lack its dataset. A mask may be absent where the values that it covers are."""
        return self.missing is not None or (self.where_of is not None and self.where_of.may_be_absent)

    @property
    def has_random_ops(self) -> bool:
        return any(op._draw_count for op in self.ops)

    def require_cacheable(self) -> None:
        """Refuse options that cannot go with `cache=True`.

        The cache has a fixed room for each sample, into which a function's result is fitted as it comes.
        """
        if self.shape is None or None in self.shape or self.dtype is None or self.dtype.kind not in "biufc":
            raise ConfigError("cache=True needs a whole shape and a numeric dtype, as in shape=(), dtype='float32'.")
        if self.ops:
            raise ConfigError("cache=True cannot go with ops. Have the function return the finished tensor.")
        if self.classes is not None or self.standardize or self.missing is not None or self.delivers != "values":
            raise ConfigError(
                "cache=True cannot go with classes, bins, standardize, missing, a mask or lengths. "
                "Have the function return the finished tensor."
            )


def _one_or_several(value: Any, collections: tuple[type[Any], ...]) -> tuple[Any, ...]:
    """The items of an argument that may be None, one item, or one of these collections of items."""
    if value is None:
        return ()
    return tuple(value) if isinstance(value, collections) else (value,)


def _ops(value: Any) -> tuple[Op, ...]:
    ops = _one_or_several(value, (list, tuple))
    for op in ops:
        if not isinstance(op, Op):
            raise ConfigError(
                f"Each of ops must be a step from tensorgen.ops, such as ops.RandomFlip(axis=1), not {op!r}. "
                "A function of your own goes in augment or transform."
            )
        if isinstance(op, ResizingOp):
            require_libraries(type(op).__name__, "PIL")
    return ops


def _dtype(value: Any) -> np.dtype[Any] | None:
    try:
        dtype = None if value is None else np.dtype(value)
    except TypeError:
        raise ConfigError(f"dtype must be a NumPy type, such as 'float32', not {value!r}.") from None
    if dtype is not None and dtype.kind not in "biufc" and dtype != np.dtype(str):
        raise ConfigError(f"dtype must be a type of number, or str, not {value!r}.")
    return dtype if dtype is None or dtype.isnative else dtype.newbyteorder("=")


def _shape(value: Any) -> PartialShape | None:
    if value is None:
        return None
    axes = value if isinstance(value, tuple | list) else [value]
    return tuple(None if axis is None else whole_number("Each axis of shape", axis, 1, "None or ") for axis in axes)


def _classes(value: Any) -> tuple[Any, ...] | range | None:
    """The classes, from a count, a list, or a mapping of names to numbers."""
    if value is None:
        return None
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | set | frozenset):
        return range(whole_number("classes", value, 1, "a list of names, or "))
    if isinstance(value, Mapping):
        if sorted(value.values(), key=str) != sorted(range(len(value)), key=str):
            raise ConfigError(f"A mapping of classes must number them from 0, each once, unlike {value!r}.")
        value = sorted(value, key=value.__getitem__)
    names = tuple(_scalar("Each of classes", name) for name in value)
    mixes_text_and_numbers = len({isinstance(name, str) for name in names}) > 1
    if not names or None in names or len(set(names)) < len(names) or mixes_text_and_numbers:
        raise ConfigError(f"classes must list distinct names, or distinct numbers, not {value!r}.")
    return names


def _bins(value: Any) -> NDArray[np.float64] | None:
    if value is None:
        return None
    edges = _numbers(value)
    if edges is None or edges.ndim != 1 or not len(edges) or not (np.diff(edges) > 0).all():
        raise ConfigError(f"bins must be a list of ascending edges, such as [18, 40, 65], not {value!r}.")
    return edges


def _standardize(value: Any) -> tuple[str, Figures | None]:
    """The spec's `standardize` and `figures`, from the argument `standardize`."""
    if isinstance(value, bool):
        return ("all" if value else ""), None
    if isinstance(value, str) and value in ("channels", "channels_first", "minmax", "file", "sample"):
        return value, None
    choices = "True, 'channels', 'channels_first', 'minmax', 'file', 'sample', another Field"
    return "all", checked_figures(f"standardize must be {choices} or", value)


def checked_figures(preface: str, value: Any) -> Figures:
    """A pair (mean, deviation) as arrays. If it is no such pair, the error begins with `preface`."""
    mean, deviation = map(_numbers, value) if isinstance(value, tuple | list) and len(value) == 2 else (None, None)
    if mean is None or deviation is None or not (deviation > 0).all():
        raise ConfigError(f"{preface} a pair (mean, deviation) with the deviation above 0, not {value!r}.")
    return mean, deviation


def _numbers(value: Any) -> NDArray[np.float64] | None:
    """The value as an array of finite floats, or None if it is not one."""
    try:
        array = np.array(value, np.float64)
    except (TypeError, ValueError):
        return None
    return array if np.isfinite(array).all() else None


def _scalar(name: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, numbers.Number | str | bytes | None):
        raise ConfigError(f"{name} must be one number or string, not {value!r}.")
    return value.decode() if isinstance(value, bytes) else value
