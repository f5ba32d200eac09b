"""The fields that the user asked for, their places in a batch, and the datasets that they need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorgen.errors import ConfigError
from tensorgen.fields.field import Field, as_field
from tensorgen.fields.tensor_maps import fields_of, is_tensor_map
from tensorgen.hdf5.index import DatasetKey
from tensorgen.util.positions import Part
from tensorgen.util.tree import Template, flatten, keyed_leaves

#: A path, a `Field` or an ml4h TensorMap, or any structure of them.
Fields: TypeAlias = "str | Field | Sequence[Any] | Mapping[Any, Any]"


@dataclass(frozen=True)
class RequestedFields:
    #: The structure of a batch: `(x,)`, `(x, y)` or `(x, y, w)`. All else has an entry for each of its leaves.
    template: Template
    fields: tuple[Field, ...]
    #: What each is called in statistics and figures.
    names: tuple[str, ...]
    #: How many are inputs. Those come first.
    input_count: int

    def plus_input(self, extra: Field) -> RequestedFields:
        """For a survey, which must also find a field that is in no batch."""
        return RequestedFields((), (extra, *self.fields), ("", *self.names), self.input_count + 1)


@dataclass(frozen=True)
class DatasetAccess:
    """One way in which a dataset is read. Fields that read it alike share one."""

    #: The field's `file`.
    file_rule: Any
    key: DatasetKey
    axis: int | None
    offsets: int | tuple[int, ...] | None
    #: Slices cannot be hashed, so `part` is compared by its text.
    part_key: str
    part: Part = field(compare=False)


def accesses_of(given: Field, mixed: Collection[tuple[Any, DatasetKey]]) -> list[tuple[DatasetAccess, str | None]]:
    """Each piece of a field, with the member to take from it. Records in `mixed` must be read by member."""
    source_spec, pieces = given._source_spec, []
    for path in source_spec.paths:
        for member in source_spec.members or [None]:
            dataset_key = DatasetKey(path, source_spec.first, source_spec.attribute)
            if member is not None and (source_spec.file, dataset_key) in mixed:
                dataset_key, member = dataset_key._replace(member=member), None
            part = source_spec.part if member is None and source_spec.attribute is None else ()
            pieces.append(
                (
                    DatasetAccess(
                        source_spec.file, dataset_key, source_spec.axis, source_spec.offsets, repr(part), part
                    ),
                    member,
                )
            )
    return pieces


def check_fields(inputs: Fields | None, outputs: Fields | None, sample_weight: Fields | None) -> None:
    for argument, fields in ("inputs", inputs), ("outputs", outputs), ("sample_weight", sample_weight):
        if fields is not None:
            _check(argument, fields)
    if inputs is None and outputs is not None:
        raise ConfigError("outputs was given without inputs. Give both, or neither to have them inferred.")
    if inputs is not None and outputs is None and sample_weight is not None:
        raise ConfigError("sample_weight needs outputs, since a batch is (x,), (x, y) or (x, y, w).")


def _check(argument: str, fields: object) -> None:
    if isinstance(fields, Field) or is_tensor_map(fields):
        return
    if isinstance(fields, str) and fields.strip("/") and "\0" not in fields:
        return
    if not isinstance(fields, tuple | list | Mapping) or not fields:
        raise ConfigError(f"{argument} must be a dataset's path or a Field, or a list or dict of them, not {fields!r}.")
    for member in fields.values() if isinstance(fields, Mapping) else fields:
        _check(argument, member)


def request_fields(
    inputs: Fields, outputs: Fields | None = None, sample_weight: Fields | None = None
) -> RequestedFields:
    check_fields(inputs, outputs, sample_weight)
    given = zip((inputs, outputs, sample_weight), ("input_name", "output_name", "output_name"), strict=True)
    parts = [_keyed(part, naming) for part, naming in given if part is not None]
    leaves: list[Any] = []
    template = flatten(parts, leaves)
    maps = iter(fields_of([leaf for leaf in leaves if is_tensor_map(leaf)]))
    fields = tuple(next(maps) if is_tensor_map(leaf) else as_field(leaf) for leaf in leaves)
    keys = [key for key, _ in keyed_leaves(parts)]
    seen: Counter[str] = Counter()
    names = []
    for key, each in zip(keys, fields, strict=True):
        name = key[-1] if isinstance(key[-1], str) else each._source_spec.name
        name += "" if each._processing.gives == "values" or isinstance(key[-1], str) else f".{each._processing.gives}"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return RequestedFields(template, fields, tuple(names), sum(key[0] == 0 for key in keys))


def _keyed(part: Any, naming: str) -> Any:
    """TensorMaps give a dict, keyed by their own names."""
    maps = part if isinstance(part, list | tuple) else [part]
    if not all(map(is_tensor_map, maps)):
        return part
    return {getattr(each, naming)(): each for each in maps}
