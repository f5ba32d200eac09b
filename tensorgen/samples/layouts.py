"""The layouts, which say what one sample is. Those that take arguments are classes, and the others are strings."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tensorgen.errors import ConfigError
from tensorgen.settings import flag, whole_number


@dataclass(frozen=True)
class Groups:
    """The layout in which each child of a group is a sample.

    Field paths are relative to the child, and "." is the child itself.

    >>> Samples("episodes.h5", Field("states", shape=(8, 2)), layout=Groups("/data")).ids
    ['demo_1', 'demo_2', 'demo_10']
    """

    path: str = "/"

    def __post_init__(self) -> None:
        _require_path("The path of Groups", self.path)


@dataclass(frozen=True)
class Windows:
    """The layout in which `length` consecutive rows are a sample, every `stride` rows.

    A window lies within one episode: a file, or a child of the group `within`, unless one of these says otherwise.

    - `across_files`: the files, in order, are one series. It is broken where a faulty file is left out.
    - `axis`: time is this axis of the datasets, and each position of the axes before it is an episode.
    - `lengths`: the episodes lie end to end, and this dataset has each one's number of rows.

    A field's `offsets` picks other rows, counted from the window's start. Only windows whose rows all lie inside
    their episode are taken, unless `pad` is set. Then one starts at every `stride`-th row, and rows past the
    episode's ends are the field's `pad` value (True) or repeat the nearest row ("edge").

    >>> past, future = Field("states", offsets=[-1, 0]), Field("actions", offsets=range(3))
    >>> windows = Samples("episodes.h5", past, [future, future.mask()], layout=Windows(1, within="/data", pad=True))
    >>> windows.ids[3], windows[3][1]
    ('demo_1:3', (array([3, 4, 0]), array([ True,  True, False])))
    >>> Samples("shards/*.h5", "y", layout=Windows(3, across_files=True)).ids
    ['a:0', 'a:1', 'a:2', 'b:0']
    """

    length: int
    stride: int = 1
    within: str | None = None
    pad: bool | Literal["edge"] = False
    across_files: bool = False
    axis: int = 0
    lengths: str | None = None

    def __post_init__(self) -> None:
        for name in "length", "stride":
            object.__setattr__(self, name, whole_number(f"The {name} of Windows", getattr(self, name), 1))
        if self.within is not None:
            _require_path("within", self.within)
        if not isinstance(self.pad, bool) and self.pad != "edge":
            raise ConfigError(f"The pad of Windows must be False, True or 'edge', not {self.pad!r}.")
        object.__setattr__(self, "across_files", flag("across_files", self.across_files))
        object.__setattr__(self, "axis", whole_number("The axis of Windows", self.axis, 0))
        lengths = self.lengths
        if lengths is not None and (not isinstance(lengths, str) or not lengths.strip("/") or "\0" in lengths):
            raise ConfigError(f"lengths must be the path of a dataset of episodes' lengths, not {lengths!r:.100}.")
        given = list(self._episode_arguments)
        if self.across_files and self.within is not None:
            given.append("within")
        if len(given) > 1:
            cure = " If time is a later axis and there are no episodes, give each Field axis=." if self.axis else ""
            raise ConfigError(f"{given[0]} and {given[1]} each say what an episode is, so give only one.{cure}")

    def __repr__(self) -> str:
        always = {"length": self.length, "stride": self.stride, "within": self.within, "pad": self.pad}
        return (
            f"Windows({', '.join(f'{name}={value!r}' for name, value in (always | self._episode_arguments).items())})"
        )

    @property
    def divides_shards(self) -> bool:
        """Whether a file, or a child of `within`, holds several episodes."""
        return bool(self.axis or self.lengths)

    @property
    def _episode_arguments(self) -> dict[str, Any]:
        """Those of `across_files`, `axis` and `lengths` that were given."""
        return {name: value for name in ("across_files", "axis", "lengths") if (value := getattr(self, name))}


@dataclass(frozen=True)
class Patches:
    """The layout in which a box of `shape` is a sample: one every `stride` along each axis, and a last one at the edge.

    The same box is cut from each volume of a file, or of a child of the group `within`. An axis of channels is taken
    whole: mark it with None in `shape` where that cannot be told. `stride` is `shape` unless it is given.

    A volume that is smaller than a patch is faulty, unless `pad` is set. Then what lies past its end is the field's
    `pad` value.

    >>> Samples("scan.h5", "raw", layout=Patches((4, 4), 4)).ids
    ['scan:0,0', 'scan:0,2', 'scan:4,0', 'scan:4,2']
    >>> Samples("scan.h5", Field("raw").mask(2), layout=Patches((1, 8), pad=True))[0]
    (array([[ True,  True,  True,  True,  True,  True, False, False]]),)
    """

    shape: Sequence[int | None]
    stride: int | Sequence[int | None] | None = None
    within: str | None = None
    pad: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list) or all(size is None for size in self.shape):
            raise ConfigError(f"The shape of Patches must be a tuple such as (64, 64, 64), not {self.shape!r}.")
        shape = tuple(None if size is None else whole_number("Each axis of a patch", size, 1) for size in self.shape)
        object.__setattr__(self, "shape", shape)
        given: Any = shape if self.stride is None else self.stride
        steps = list(given) if isinstance(given, tuple | list) else [given] * len(shape)
        if len(steps) == len(shape):
            steps = [step for step, size in zip(steps, shape, strict=True) if size is not None]
        if len(steps) != len(self._sizes):
            raise ConfigError(f"The stride of Patches must be one number, or one for each axis of {shape}.")
        object.__setattr__(self, "stride", tuple(whole_number("Each stride", step, 1) for step in steps))
        if self.within is not None:
            _require_path("within", self.within)
        object.__setattr__(self, "pad", flag("The pad of Patches", self.pad))

    def __repr__(self) -> str:
        within, pad = "" if self.within is None else f", within={self.within!r}", ", pad=True" if self.pad else ""
        return f"Patches(shape={self.shape}, stride={self.stride}{within}{pad})"

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The size of a patch along the axes that are cut."""
        return tuple(size for size in self.shape if size is not None)


Layout = Literal["auto", "rows", "files"] | Groups | Windows | Patches


def check_layout(layout: object) -> None:
    if not isinstance(layout, Groups | Windows | Patches) and (
        not isinstance(layout, str) or layout not in ("auto", "rows", "files")
    ):
        raise ConfigError(
            f"layout must be 'auto', 'rows' or 'files', or Groups(...), Windows(...) or Patches(...), not {layout!r}."
        )


def parent_group(layout: Layout) -> str | None:
    """The group whose children are the shards, if the files are not."""
    if isinstance(layout, Groups):
        return group_path(layout.path)
    if isinstance(layout, Windows | Patches) and layout.within is not None:
        return group_path(layout.within)
    return None


def group_path(path: str) -> str:
    """A group's path in normal form, with no slash at either end. The root is ""."""
    return posixpath.normpath("/" + path).strip("/")


def _require_path(name: str, value: object) -> None:
    if not isinstance(value, str) or "\0" in value:
        raise ConfigError(f"{name} must be a group's path, such as '/data', not {value!r}.")
