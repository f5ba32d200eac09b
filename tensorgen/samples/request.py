"""The datasets that the user asked for, and their places in a batch."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tensorgen.errors import ConfigError
from tensorgen.samples.structure import Template, flatten

Fields: TypeAlias = "str | Sequence[Fields] | Mapping[Any, Fields]"
Layout = Literal["auto", "rows", "files"]


@dataclass(frozen=True)
class Request:
    #: The structure of a batch: `(x,)`, `(x, y)` or `(x, y, w)`.
    template: Template
    #: Each dataset, once.
    names: tuple[str, ...]
    #: For each leaf of the template, its number in `names`.
    leaves: tuple[int, ...]


def check_fields(inputs: Fields | None, outputs: Fields | None, sample_weight: Fields | None) -> None:
    for argument, fields in ("inputs", inputs), ("outputs", outputs), ("sample_weight", sample_weight):
        if fields is not None:
            _check(argument, fields)
    if inputs is None and outputs is not None:
        raise ConfigError("outputs was given without inputs. Give both, or neither to have them inferred.")
    if inputs is not None and outputs is None and sample_weight is not None:
        raise ConfigError("sample_weight needs outputs, since a batch is (x,), (x, y) or (x, y, w).")


def _check(argument: str, fields: object) -> None:
    if isinstance(fields, str) and fields.strip("/") and "\0" not in fields:
        return
    if not isinstance(fields, tuple | list | Mapping) or not fields:
        raise ConfigError(f"{argument} must be a dataset's path, or a list or dict of them, not {fields!r}.")
    for member in fields.values() if isinstance(fields, Mapping) else fields:
        _check(argument, member)


def make_request(inputs: Fields, outputs: Fields | None, sample_weight: Fields | None) -> Request:
    check_fields(inputs, outputs, sample_weight)
    paths: list[str] = []
    template = flatten([part for part in (inputs, outputs, sample_weight) if part is not None], paths)
    paths = [posixpath.normpath(path.strip("/")) for path in paths]
    names = tuple(dict.fromkeys(paths))
    return Request(template, names, tuple(map(names.index, paths)))
