"""Where a field's values come from, checked before any file is opened."""

from __future__ import annotations

import numbers
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.fields.images import require_libraries
from tensorgen.settings import flag, takes
from tensorgen.util.axis_indices import Part
from tensorgen.util.file_names import full_name

Kind = Literal["dataset", "filename", "table", "read"]
Decoding = Literal["", "image", "function"]
#: The names of the columns to deliver, or how to find them from those of all the files.
Features = tuple[str, ...] | Literal["intersection", "union"]

# What each source can be given besides its own argument.
_OPTIONS: dict[Kind, set[str]] = {
    "dataset": {"first", "member", "axis", "offsets", "file", "decode", "features", "row_splits", "row_ends"},
    "filename": set(),
    "table": {"on", "by"},
    "read": {"cache"},
}
_DEFAULTS = {"first": False, "cache": False, "axis": 0, "decode": False}


@dataclass(frozen=True, eq=False)
class SourceSpec:
    """The half of a `Field`'s arguments that says where the values come from, in checked form.

    `Field` makes it, and discovery turns it into value sources. Options that have no comment are as `Field` describes
    them, and those of other kinds of source keep their defaults.
    """

    kind: Kind
    #: What messages and statistics call the field.
    name: str
    #: Whether the values of several datasets, members or columns go side by side.
    stacked: bool = False
    part: Part = ()
    paths: tuple[str, ...] = ()
    #: Those of `paths` that were written with a leading slash.
    rooted_paths: frozenset[str] = frozenset()
    first: bool = False
    attribute: str | None = None
    members: tuple[str, ...] = ()
    axis: int | None = 0
    offsets: int | tuple[int, ...] | None = None
    #: Whether those are of the field whose mask it is, and so apply only if its dataset has an axis of time.
    inherits_offsets: bool = False
    file: Any = None
    decode: Literal["image"] | Callable[[Any], Any] | None = None
    #: A `decode` that is left to the dataset's convention: "cf", or False for the stored values and no warning.
    interpret: Literal["cf", False] | None = None
    features: Features | None = None
    row_splits: str | None = None
    row_ends: str | None = None
    #: The regular expression that `filename` gave. None takes the file's stem.
    pattern: str | None = None
    table: Any = None
    columns: tuple[str, ...] = ()
    on: str | None = None
    by: Any = None
    read: Callable[..., Any] | None = None
    cache: bool = False

    @property
    def decoding(self) -> Decoding:
        """The kind of its `decode`."""
        if self.decode is None:
            return ""
        return "image" if isinstance(self.decode, str) else "function"

    @classmethod
    def checked(cls, **given: Any) -> SourceSpec:
        """Make one from all of `Field`'s arguments, or raise for the first that is wrong."""
        kind = _kind(given)
        part = _part(given["part"])
        if kind == "read":
            read = given["read"]
            if not (takes(read, 1) or takes(read, 2)):
                raise ConfigError(f"read must be a function of the sample's h5py file or group, not {read!r}.")
            name = getattr(read, "__name__", type(read).__name__)
            return cls(kind, name, part=part, read=read, cache=flag("cache", given["cache"]))
        if kind == "filename":
            return cls(kind, "filename", part=part, pattern=_pattern(given["filename"]))
        if kind == "table":
            columns, stacked = _names("column", given["column"])
            if not isinstance(given["on"], str | None):
                raise ConfigError(f"on must be the name of the table's column of ids, or 'row', not {given['on']!r}.")
            joining = {name: given[name] for name in ("table", "on", "by")}
            return cls(kind, _joined(columns) or "table", stacked, part, columns=columns, **joining)
        return cls._of_datasets(given, part)

    @classmethod
    def _of_datasets(cls, given: dict[str, Any], part: Part) -> SourceSpec:
        paths, stacks_paths = _names("path", given["path"])
        members, stacks_members = _names("member", given["member"])
        attribute = given["attribute"]
        axis = given["axis"]
        if attribute is not None:
            _names("attribute", [attribute])
        elif not all(path.strip("/") for path in paths):
            raise ConfigError(f"path must be a dataset's path, not {given['path']!r}.")
        if stacks_paths and stacks_members:
            raise ConfigError("A field stacks several datasets or several members, but not both.")
        decode = _decode(given["decode"])
        if isinstance(decode, str) and (stacks_paths or stacks_members):
            raise ConfigError('decode="image" takes one dataset or member, and not a list. Make a Field of each.')
        row_splits, row_ends = (_offsets_path(name, given) for name in ("row_splits", "row_ends"))
        if axis is not None and not _is_whole(axis):
            raise ConfigError(f"axis must be a whole number or None, not {axis!r}.")
        if given["offsets"] is not None and (attribute is not None or axis is None):
            raise ConfigError("offsets picks rows, which an attribute, or a dataset with axis=None, does not have.")
        rooted_paths = frozenset(posixpath.normpath(path.strip("/")) for path in paths if path.startswith("/"))
        paths = tuple(posixpath.normpath(path.strip("/")) for path in paths) or (".",)
        name = _joined(paths)
        if attribute is not None:
            name = f"{'' if name == '.' else name}@{attribute}"
        return cls(
            kind="dataset",
            name=f"{name}[{_joined(members)}]" if members else name,
            stacked=stacks_paths or stacks_members,
            part=part,
            paths=paths,
            rooted_paths=rooted_paths,
            first=flag("first", given["first"]),
            attribute=attribute,
            members=members,
            axis=None if axis is None or attribute is not None else int(axis),
            offsets=_offsets(given["offsets"]),
            file=_file(given["file"]),
            decode=decode,
            interpret=given["decode"] if decode is None else None,
            features=_features(given["features"]),
            row_splits=row_splits,
            row_ends=row_ends,
        )


def _kind(given: dict[str, Any]) -> Kind:
    """The one kind of source that the arguments name. Refuses options that belong to another kind."""
    sources: dict[Kind, bool] = {
        "dataset": given["path"] is not None or given["attribute"] is not None,
        "filename": given["filename"] is not False,
        "table": given["table"] is not None or given["column"] is not None,
        "read": given["read"] is not None,
    }
    kinds = [kind for kind, chosen in sources.items() if chosen]
    if len(kinds) != 1:
        has = f"both a {kinds[0]} and a {kinds[1]}" if kinds else "none"
        raise ConfigError(f"A Field needs one source (path, attribute, filename, table or read), but has {has}.")
    for owner, options in _OPTIONS.items():
        if owner == kinds[0]:
            continue
        for name in sorted(options):
            if given[name] is not None and not (name in _DEFAULTS and given[name] == _DEFAULTS[name]):
                raise ConfigError(f"{name} belongs to a field from a {owner}, and this one is from a {kinds[0]}.")
    return kinds[0]


def _names(argument: str, value: Any) -> tuple[tuple[str, ...], bool]:
    """The names, and whether they came as a list."""
    if value is None:
        return (), False
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)
    if not names or not all(isinstance(name, str) and name and "\0" not in name for name in names):
        raise ConfigError(f"{argument} must be a name, or a list of names, not {value!r}.")
    return tuple(map(str, names)), not isinstance(value, str)


def _joined(names: tuple[str, ...]) -> str:
    """One name for several, which leaves out the middle of a long list."""
    return ",".join(names) if len(names) <= 4 else f"{names[0]},{names[1]},...,{names[-1]}"


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _part(value: Any) -> Part:
    """The argument `part` as a tuple of whole numbers, slices, tuples of whole numbers and at most one ellipsis."""
    if value is None:
        return ()
    given = value if isinstance(value, tuple) else (value,)
    entries: list[Any] = []
    for entry in given:
        if _is_whole(entry):
            entries.append(int(entry))
        elif (entry is ... and ... not in entries) or _is_valid_slice(entry):
            entries.append(entry)
        elif isinstance(entry, list | tuple | range | np.ndarray) and len(entry) and all(map(_is_whole, entry)):
            entries.append(tuple(map(int, entry)))
        else:
            raise ConfigError(f"part must be an index of whole numbers, slices and lists, not {value!r}.")
    return tuple(entries)


def _is_valid_slice(entry: Any) -> bool:
    if not isinstance(entry, slice):
        return False
    return all(end is None or _is_whole(end) for end in (entry.start, entry.stop, entry.step)) and entry.step != 0


def _offsets(value: Any) -> int | tuple[int, ...] | None:
    if value is None:
        return None
    if _is_whole(value):
        return int(value)
    offsets = tuple(value) if isinstance(value, Iterable) else ()
    if not offsets or not all(map(_is_whole, offsets)):
        raise ConfigError(f"offsets must be a whole number, or a range or list of them, not {value!r}.")
    return tuple(map(int, offsets))


def _decode(value: Any) -> Any:
    """The argument `decode`, if it is done to each stored value by itself."""
    if value is None or value is False or (isinstance(value, str) and value == "cf"):
        return None
    if isinstance(value, str) and value == "image":
        require_libraries('decode="image"', "simplejpeg", "imagecodecs", "PIL")
    elif not takes(value, 1):
        raise ConfigError(f"decode must be 'image', 'cf', a function of the stored value, or False, not {value!r}.")
    return value


def _features(value: Any) -> Features | None:
    if value is None:
        return None
    if isinstance(value, str) and value in ("intersection", "union"):
        return "union" if value == "union" else "intersection"
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Set) else ()
    # pandas names the columns of a MultiIndex by tuples.
    names = tuple("/".join(map(str, name)) if isinstance(name, tuple) else name for name in names)
    if not names or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"features must be a list of names, 'intersection' or 'union', not {value!r:.200}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"features must name each column once, but has {repeated[0]!r} more often.")
    return tuple(map(str, names))


def _offsets_path(argument: str, given: dict[str, Any]) -> str | None:
    """The argument `row_splits` or `row_ends` as a path in normal form."""
    path = given[argument]
    if path is None:
        return None
    if not isinstance(path, str) or not path.strip("/") or "\0" in path:
        raise ConfigError(f"{argument} must be the path of a dataset of offsets, not {path!r:.100}.")
    others = [name for name in ("row_ends", "attribute", "features") if name != argument and given[name] is not None]
    if others or given["axis"] != 0:
        raise ConfigError(f"{argument} cuts a dataset along its first axis, and cannot go with {[*others, 'axis'][0]}.")
    return posixpath.normpath(path.strip("/"))


def _file(value: Any) -> Any:
    """The argument `file` as None, a function, an absolute path, or a pair `(old, new)`."""
    if value is None or takes(value, 1):
        return value
    if isinstance(value, str | os.PathLike):
        return full_name(os.path.expanduser(value))
    if isinstance(value, tuple | list) and len(value) == 2 and all(isinstance(v, str) for v in value) and value[0]:
        return tuple(value)
    raise ConfigError(f"file must be a pair such as ('_x', '_y'), a function of a path, or a path, not {value!r}.")


def _pattern(value: Any) -> str | None:
    if value is True:
        return None
    try:
        return str(re.compile(value).pattern)
    except (re.error, TypeError) as error:
        raise ConfigError(f"filename must be True or a regular expression, not {value!r} ({error}).") from None
