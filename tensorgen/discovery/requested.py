"""The fields that the user asked for, their structure in a batch, and the datasets that they need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tensorgen.errors import ConfigError
from tensorgen.fields.field import Field, as_field
from tensorgen.fields.tensor_maps import fields_of, is_tensor_map
from tensorgen.hdf5.index import DatasetKey
from tensorgen.util.axis_indices import Part
from tensorgen.util.tree import Template, flatten, keyed_leaves

#: A path, a `Field` or an ml4h TensorMap, or any structure of them.
Fields: TypeAlias = "str | Field | Sequence[Any] | Mapping[Any, Any]"


@dataclass(frozen=True)
class RequestedFields:
    """The user's inputs, outputs and sample weights, flattened into a list of fields and their structure.

    `request_fields` makes it before any file is opened. `Discovery` scans for it, and `bind` ties it to the data.
    """

    #: The structure of a batch: `(x,)`, `(x, y)` or `(x, y, w)`. `fields` and `names` have an entry for each leaf.
    template: Template
    fields: tuple[Field, ...]
    #: What each is called in statistics and figures.
    names: tuple[str, ...]
    #: How many are inputs. Those come first.
    input_count: int

    @property
    def with_masks(self) -> list[Field]:
        """All the fields that are read: these, and those that their `where` names."""
        return [each for leaf_field in self.fields for each in leaf_field._with_masks]

    def plus_input(self, extra: Field) -> RequestedFields:
        """A request with one more input, for a discovery that must also find a field that is in no batch."""
        return RequestedFields((), (extra, *self.fields), ("", *self.names), self.input_count + 1)


@dataclass(frozen=True)
class DatasetAccess:
    """One way in which a dataset is read. Fields that read it alike share one."""

    #: The field's `file`.
    file_rule: Any
    key: DatasetKey
    #: The field's `axis` and `offsets`.
    axis: int | None
    offsets: int | tuple[int, ...] | None
    #: Slices cannot be hashed, so `part` is compared by its text.
    part_key: str
    part: Part = field(compare=False)
    #: Whether the user gave it `offsets`, so that its dataset must have an axis of time.
    needs_time: bool = False


class KeyChoices(NamedTuple):
    """What earlier scans have shown about how some datasets must be looked for. Each is a field's `file` and a key."""

    #: Those that a file's root has, and one of its groups lacks. It matters only to paths with a leading slash.
    at_root: frozenset[tuple[Any, DatasetKey]] = frozenset()
    #: Those whose records cannot be read whole, so that the access itself reads the member.
    mixed_records: frozenset[tuple[Any, DatasetKey]] = frozenset()


def accesses_of(given: Field, choices: KeyChoices) -> list[tuple[DatasetAccess, str | None]]:
    """The access for each operand of a field, and the member that is still to be taken from what that reads."""
    source_spec = given._source_spec
    members = source_spec.members or (None,)
    operands = []
    for path in source_spec.paths:
        for member in members:
            dataset_key = DatasetKey(
                path,
                source_spec.first,
                source_spec.attribute,
                as_bytes=source_spec.decoding == "image",
                opaque_as_bytes=source_spec.decoding == "function",
                row_splits=source_spec.row_splits,
                row_ends=source_spec.row_ends,
            )
            if path in source_spec.rooted_paths and (source_spec.file, dataset_key) in choices.at_root:
                dataset_key = dataset_key._replace(or_at_root=True)
            if member is not None and (source_spec.file, dataset_key) in choices.mixed_records:
                dataset_key = dataset_key._replace(member=member)
                member = None
            is_cut_later = member is not None or source_spec.attribute is not None or source_spec.decode is not None
            part = () if is_cut_later or given._cuts_mask or source_spec.features is not None else source_spec.part
            needs_time = source_spec.offsets is not None and not source_spec.inherits_offsets
            access = DatasetAccess(
                source_spec.file, dataset_key, source_spec.axis, source_spec.offsets, repr(part), part, needs_time
            )
            operands.append((access, member))
    return operands


def check_fields(inputs: Fields | None, outputs: Fields | None, sample_weight: Fields | None) -> None:
    """Refuse arguments that are no structure of fields, or that do not make a batch together."""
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
    children = fields.values() if isinstance(fields, Mapping) else fields
    for child in children:
        _check(argument, child)


def request_fields(
    inputs: Fields, outputs: Fields | None = None, sample_weight: Fields | None = None
) -> RequestedFields:
    """Check and flatten the user's fields. Each is named by its key in a dict, or else by its source."""
    check_fields(inputs, outputs, sample_weight)
    given = zip((inputs, outputs, sample_weight), ("input_name", "output_name", "output_name"), strict=True)
    structures = [_keyed(structure, naming) for structure, naming in given if structure is not None]
    leaves: list[Any] = []
    template = flatten(structures, leaves)
    maps = iter(fields_of([leaf for leaf in leaves if is_tensor_map(leaf)]))
    fields = tuple(next(maps) if is_tensor_map(leaf) else as_field(leaf) for leaf in leaves)
    keys = [key for key, _ in keyed_leaves(structures)]
    uses: Counter[str] = Counter()
    names = []
    for key, leaf_field in zip(keys, fields, strict=True):
        name = key[-1] if isinstance(key[-1], str) else _default_name(leaf_field)
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name} ({uses[name]})")
    input_count = sum(key[0] == 0 for key in keys)
    return RequestedFields(template, fields, tuple(names), input_count)


def _default_name(given: Field) -> str:
    name = given._source_spec.name
    return name if given._processing.delivers == "values" else f"{name}.{given._processing.delivers}"


def _keyed(structure: Any, naming: str) -> Any:
    """Turn TensorMaps into a dict, keyed by what their method `naming` gives. Other structures stay as they are."""
    maps = structure if isinstance(structure, list | tuple) else [structure]
    if not all(map(is_tensor_map, maps)):
        return structure
    return {getattr(tensor_map, naming)(): tensor_map for tensor_map in maps}
