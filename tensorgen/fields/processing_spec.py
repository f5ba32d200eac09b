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
from tensorgen.settings import flag, takes, whole_number

#: A mean and a standard deviation, which broadcast against a sample.
Figures = tuple[NDArray[np.float64], NDArray[np.float64]]


@dataclass(frozen=True, eq=False)
class ProcessingSpec:
    dtype: np.dtype[Any] | None = None
    shape: PartialShape | None = None
    #: The name or the stored value of each class.
    classes: tuple[Any, ...] | range | None = None
    one_hot: bool = True
    bins: NDArray[np.float64] | None = None
    #: "all", "channels", "channels_first" or "sample". All but the last need figures, given or computed.
    standardize: str = ""
    figures: Figures | None = None
    pad: Any = None
    missing: Any = None
    sentinels: tuple[Any, ...] = ()
    validate: Callable[[Any], Any] | None = None
    augment: tuple[Callable[..., Any], ...] = ()
    gives: Literal["values", "mask", "lengths"] = "values"
    mask_axes: int = 1
    #: Whether rows outside an episode are padded even where the layout would repeat the nearest.
    blanks_edges: bool = False
    #: The names of the classes, where the stored values are already one-hot.
    channels: tuple[Any, ...] | None = None

    @classmethod
    def checked(cls, **given: Any) -> ProcessingSpec:
        chosen = [n for n in ("classes", "bins", "standardize") if given[n] is not None and given[n] is not False]
        if len(chosen) > 1:
            raise ConfigError(f"A field has {chosen[0]} or {chosen[1]}, but not both.")
        bins = _bins(given["bins"])
        standardize, figures = _standardize(given["standardize"])
        classes = _classes(given["classes"]) if bins is None else range(len(bins) + 1)
        if not flag("one_hot", given["one_hot"]) and classes is None:
            raise ConfigError("one_hot=False needs classes or bins.")
        validate, augment = given["validate"], given["augment"]
        if validate is not None and not takes(validate, 1):
            raise ConfigError(f"validate must be a function of one value, not {validate!r}.")
        functions = tuple(augment) if isinstance(augment, list | tuple) else () if augment is None else (augment,)
        if not all(takes(function, 2) for function in functions):
            raise ConfigError(f"augment must be a function (tensor, rng), or a list of them, not {augment!r}.")
        sentinel = given["sentinel"]
        sentinels = sentinel if isinstance(sentinel, list | tuple | set) else () if sentinel is None else [sentinel]
        return cls(
            _dtype(given["dtype"]),
            _shape(given["shape"]),
            classes,
            bool(given["one_hot"]),
            bins,
            standardize,
            figures,
            _scalar("pad", given["pad"]),
            _scalar("missing", given["missing"]),
            tuple(_scalar("sentinel", value) for value in sentinels),
            validate,
            functions,
        )

    @property
    def needs_figures(self) -> bool:
        return self.gives == "values" and self.standardize not in ("", "sample") and self.figures is None

    def require_cacheable(self) -> None:
        """The cache has a fixed room for each sample, into which a function's result is fitted as it comes."""
        if self.shape is None or None in self.shape or self.dtype is None or self.dtype.kind not in "biufc":
            raise ConfigError("cache=True needs a whole shape and a numeric dtype, as in shape=(), dtype='float32'.")
        if self.classes is not None or self.standardize or self.missing is not None or self.gives != "values":
            raise ConfigError(
                "cache=True cannot go with classes, bins, standardize, missing, a mask or lengths. "
                "Have the function return the finished tensor."
            )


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
    if value is None:
        return None
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | set | frozenset):
        return range(whole_number("classes", value, 1, "a list of names, or "))
    if isinstance(value, Mapping):
        if sorted(value.values(), key=str) != sorted(range(len(value)), key=str):
            raise ConfigError(f"A mapping of classes must number them from 0, each once, unlike {value!r}.")
        value = sorted(value, key=value.__getitem__)
    names = tuple(_scalar("Each of classes", name) for name in value)
    if not names or None in names or len(set(names)) < len(names) or len({isinstance(n, str) for n in names}) > 1:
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
    if isinstance(value, bool):
        return "all" if value else "", None
    if isinstance(value, str) and value in ("channels", "channels_first", "sample"):
        return value, None
    return "all", checked_figures("standardize must be True, 'channels', 'channels_first', 'sample' or", value)


def checked_figures(preface: str, value: Any) -> Figures:
    mean, deviation = map(_numbers, value) if isinstance(value, tuple | list) and len(value) == 2 else (None, None)
    if mean is None or deviation is None or not (deviation > 0).all():
        raise ConfigError(f"{preface} a pair (mean, deviation) with the deviation above 0, not {value!r}.")
    return mean, deviation


def _numbers(value: Any) -> NDArray[np.float64] | None:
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
