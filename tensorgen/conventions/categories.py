"""Categories that are stored as integer codes: anndata's categorical columns, and HDF5's enums.

Each file numbers its categories for itself, so only their names can be compared between files.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from tensorgen.conventions.anndata_column import column_source
from tensorgen.conventions.base import Binding, Convention, MeaningRequest, ShardMeanings
from tensorgen.conventions.category_table import NO_CATEGORY, CategoryTable, CodeNames
from tensorgen.conventions.missing_marker import MissingMarker
from tensorgen.errors import ConfigError
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.fields.array_spec import ArraySpec, PartialShape
from tensorgen.fields.operand_specs import member_spec
from tensorgen.fields.processing_spec import ProcessingSpec
from tensorgen.hdf5.index import DatasetIndex
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised, listed_values, text_attribute
from tensorgen.samples.conversion import Conversion
from tensorgen.samples.numbered_names import NumberedNames
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import Array, DType, Integers
from tensorgen.util.text import quoted_list

# In a meaning, this stands for the values themselves, in place of a member of their records.
_NO_MEMBER = ""
_MOST_LISTED = 40


class Categories(Convention):
    """The convention for codes with names. A categorical that is a group gives names, and a dataset gives its codes."""

    name = "categories"

    def recognise(self, found: FoundObject) -> Recognised | None:
        if found.is_group:
            if found.text("encoding-type") != "categorical":
                return None
            return Recognised(self._meaning({_NO_MEMBER: _numbered(found.at("categories"))}, is_group=True), "codes")
        if found.dtype is None:
            return None
        by_member = _enums(found.dtype) or _anndata_categories(found)
        return Recognised(self._meaning(by_member, is_group=False)) if by_member else None

    def runs_over_samples(self, dataset_index: DatasetIndex) -> bool:
        return any(each.stored_at for each in dataset_index.formats)

    def gives_one_type(self, request: MeaningRequest, dataset_index: DatasetIndex) -> bool:
        return self.runs_over_samples(dataset_index) and request.asks_for_column

    def source(self, binding: Binding) -> ValueSource | None:
        request, meanings = binding.request, binding.meanings(self)
        member = request.member or binding.key.member or _NO_MEMBER
        listed = [details and details["codes"].get(member) for details in meanings.details]
        names = [None if pairs is None else dict(pairs) for pairs in listed]
        if not any(each is not None for each in names):
            return None
        is_group = any(details and details["is_group"] for details in meanings.details)
        if request.features is not None:
            return None
        if request.decode is False or not (is_group or _asks_for_names(binding, names)):
            _warn_if_codes_differ(binding, meanings, names)
            if request.decode is None:
                binding.note_names(NumberedNames.of_codes(dict(pair for pairs in listed for pair in pairs or ())))
            return None
        require_named_classes(binding.key.name(), (name for each in names if each for name in each.values()), request)
        if None in names and is_group:
            return column_source(binding, names, meanings.of_shard)
        if None in names:
            raise ConfigError(
                f"{binding.key.name()!r} is read by the names of its categories, but in "
                f"{meanings.examples[names.index(None)]} it has none. If all the files number them alike, "
                "pass decode=False for the stored codes."
            )
        stored = binding.stored_source()
        shape = member_spec(stored.name, stored.row_spec, request.member).shape
        conversion = CategoryNames([each or {} for each in names], meanings.of_shard, shape, request)
        return stored.converted(conversion)

    def _meaning(self, by_member: dict[str, CodeNames], *, is_group: bool) -> Meaning:
        codes = {member: sorted(names.items()) for member, names in by_member.items()}
        return Meaning.of(self.name, codes=codes, is_group=is_group)


class CategoryNames(Conversion):
    """The conversion from codes to names, with a rule for each of `names`."""

    def __init__(
        self, names: list[CodeNames], rule_of_shard: Integers, shape: PartialShape | None, request: MeaningRequest
    ) -> None:
        every_name = {name for each in names for name in each.values()}
        self._is_text = not every_name or any(isinstance(name, str) for name in every_name)
        real_dtype = np.array(list(every_name) or [""]).dtype
        # Beside names that are text, a sentinel that is a number is a code.
        sentinel_codes = [int(code) for code in request.sentinels if self._is_text and _is_code(code)]
        self._marker = MissingMarker.of(real_dtype) if sentinel_codes or request.allows_missing else None
        dtype = real_dtype if self._marker is None else self._marker.dtype
        super().__init__(ArraySpec(shape, dtype), rule_of_shard)
        self._member = request.member
        self._tables = []
        for each in names:
            if self._marker is not None:
                without_category = {NO_CATEGORY: self._marker.value} if request.allows_missing else {}
                each = without_category | each | dict.fromkeys(sentinel_codes, self._marker.value)
            self._tables.append(CategoryTable(each, dtype))

    def convert(self, rule: int, rows: Array, out: Array | None) -> Array:
        return self._tables[rule].names_of(rows if self._member is None else rows[self._member])

    def adapted(self, processing: ProcessingSpec) -> ProcessingSpec:
        if self._marker is None:
            return processing
        kept = tuple(each for each in processing.sentinels if not (self._is_text and _is_code(each)))
        return self._marker.adapted(replace(processing, sentinels=kept))


def require_named_classes(path: str, names: Iterable[Any], request: MeaningRequest) -> None:
    """Refuse a mere number of classes for categories that are words, since any other file may number them otherwise."""
    text = list(dict.fromkeys(name for name in names if isinstance(name, str)))
    if isinstance(request.classes, range) and not all(name.isdecimal() for name in text):
        raise ConfigError(
            f"{path!r} gives the names of its categories, which a mere number, classes={len(request.classes)}, cannot "
            f"put in order. List them, as in classes=[{quoted_list(text, _MOST_LISTED)}]. If all the files number "
            "them alike, decode=False gives the stored codes."
        )


def _is_code(value: Any) -> bool:
    return isinstance(value, int | float) and float(value).is_integer()


def _numbered(categories: Any) -> CodeNames:
    """The names in a dataset of categories, or in anndata's group for text that may be missing."""
    if isinstance(categories, h5py.Group):
        categories = categories.get("values")
    if not isinstance(categories, h5py.Dataset) or categories.ndim != 1 or categories.dtype.kind not in "biufSO":
        raise ReadError(Cause(FaultKind.UNREADABLE, "it is categorical, but has no list of names or numbers"))
    return dict(enumerate(listed_values(categories[...])))


def _enums(dtype: DType) -> dict[str, CodeNames]:
    """The names of an enum type, or those of each member of records that is one."""
    types = {member: dtype[member] for member in dtype.names} if dtype.names else {_NO_MEMBER: dtype}
    enums = {member: h5py.check_enum_dtype(each.base) for member, each in types.items()}
    return {member: {code: name for name, code in enum.items()} for member, enum in enums.items() if enum}


def _anndata_categories(found: FoundObject) -> dict[str, CodeNames]:
    """The names of a dataset of codes, in each of the three forms that anndata has written."""
    assert found.dtype is not None
    if not found.is_dataset:
        return {}
    if found.dtype.names and found.path in ("obs", "var"):
        lists = {member: found.at(f"../uns/{member}_categories") for member in found.dtype.names}
        return {member: _numbered(listed) for member, listed in lists.items() if listed is not None}
    if found.dtype.kind not in "iu":
        return {}
    if "categories" in found.attributes and isinstance(reference := found.opened.attrs["categories"], h5py.Reference):
        return {_NO_MEMBER: _numbered(found.file[reference])}
    if posixpath.basename(found.path) == "codes" and text_attribute(found.at(".."), "encoding-type") == "categorical":
        return {_NO_MEMBER: _numbered(found.at("../categories"))}
    return {}


def _asks_for_names(binding: Binding, names: list[CodeNames | None]) -> bool:
    """Whether a field on a dataset of codes asks for text, or for classes that the codes would number wrongly."""
    classes, dtype = binding.request.classes, binding.request.dtype
    if classes is None:
        return dtype is not None and dtype.kind == "U"
    own = {name for each in names if each for name in each.values() if isinstance(name, str)}
    if not own.intersection(classes):
        return False
    pairs = [pair for each in names if each for pair in each.items()]
    if all(0 <= code < len(classes) and classes[code] == name for code, name in pairs):
        return False
    if own.issubset(classes) or own.issuperset(classes):
        return True
    if binding.request.decode is None and any(name in classes and classes.index(name) != code for code, name in pairs):
        binding.warn(
            f"The codes of {binding.key.name()!r} are taken as positions in classes=, though the file gives some of "
            f"those names other codes. To match by name, list only its own names ({quoted_list(sorted(own))}). "
            "If positions are meant, pass decode=False."
        )
    return False


def _warn_if_codes_differ(binding: Binding, meanings: ShardMeanings, names: list[CodeNames | None]) -> None:
    """Warn if a code has two names, or a name has two codes, among the shards."""
    if binding.request.decode is not None:
        return
    name_of: dict[int, tuple[Any, str]] = {}
    code_of: dict[Any, tuple[int, str]] = {}
    for each, where in zip(names, meanings.examples, strict=True):
        for code, name in (each or {}).items():
            other_name, name_where = name_of.setdefault(code, (name, where))
            other_code, code_where = code_of.setdefault(name, (code, where))
            if other_name != name:
                clash = f"{code} is {other_name!r} in {name_where}, and {name!r} in {where}"
            elif other_code != code:
                clash = f"{name!r} is {other_code} in {code_where}, and {code} in {where}"
            else:
                continue
            binding.warn(
                f"{binding.key.name()!r} is delivered as its stored codes, which differ among the files: {clash}. "
                "To match by name, list the names in classes=, or pass dtype=str. "
                "If the codes are meant, pass decode=False."
            )
            return
