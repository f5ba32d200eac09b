"""The columns of pandas stores by name, and the blocks that hold them.

pandas puts columns of one type into a block, in an order of its own, so only names can be compared between files.
"""

from __future__ import annotations

import posixpath
import re
from typing import Any, NamedTuple

import h5py
import numpy as np

from tensorgen.conventions.base import Binding, Convention, MeaningRequest, ShardMeanings, features_text
from tensorgen.conventions.categories import require_named_classes
from tensorgen.conventions.missing_marker import MissingMarker
from tensorgen.conventions.pandas_source import BlockColumns, ColumnsSource, StoreRule
from tensorgen.conventions.pandas_store import CATEGORY, PICKLED, STORE_TYPES, TEXT, Column, Store, is_time
from tensorgen.errors import ConfigError
from tensorgen.faults import READ_ERRORS, Cause, FaultKind, ReadError
from tensorgen.fields.casting import promote
from tensorgen.hdf5.index import DatasetKey
from tensorgen.hdf5.meaning import FoundObject, Meaning, Recognised, text_attribute
from tensorgen.samples.conversion import NO_RULE
from tensorgen.samples.numbered_names import NumberedNames
from tensorgen.samples.value_source import ValueSource
from tensorgen.util.arrays import DType, Integers
from tensorgen.util.text import quoted_list

_BLOCK = re.compile(r"block\d+_values|table")
_PICKLE_CURE = (
    "If you trust the file, write it again as a table: pd.read_hdf(path, key).to_hdf(new_path, key=key, "
    "format='table'), after astype(str) on any column of other objects than text"
)


class _Frame(NamedTuple):
    """What a path leads to in the stores that are alike, as its meaning notes it."""

    #: The store's group, from the path.
    store: str
    columns: dict[str, Column]
    #: Whether the path is one column or a series, whose values have no axis of columns.
    is_column: bool
    encoding: str

    @classmethod
    def of(cls, details: dict[str, Any]) -> _Frame:
        columns = {column["name"]: Column(**column) for column in details["columns"]}
        return cls(details["store"], columns, details["is_column"], details["encoding"])

    def key_of(self, key: DatasetKey, dataset: str) -> DatasetKey:
        """The key of one of the store's datasets, from that of the path."""
        return DatasetKey(posixpath.normpath(f"{key.path}/{self.store}/{dataset}"), or_at_root=key.or_at_root)


class PandasColumns(Convention):
    """The convention for a store, one of its columns, its index, or the columns under one label of a MultiIndex.

    A meaning's "columns" lists the fields of each `Column`, and its "index" the names of the index's levels.
    """

    name = "pandas"
    has_rows = True

    def recognise(self, found: FoundObject) -> Recognised | None:
        if found.dtype is not None or (located := _store_at_or_above(found)) is None:
            return None
        store, name = located
        single = (store.columns.get(name) or store.index_column(name)) if name else None
        prefix = name and f"{name}/"
        columns = [single] if single else [
            column._replace(name=column.name.removeprefix(prefix))
            for column in store.columns.values()
            if column.name.startswith(prefix)
        ]  # fmt: skip
        if not columns and not store.columns:
            raise ReadError(Cause(FaultKind.ABSENT, "the pandas store has no columns"))
        if not columns:
            names, index = quoted_list(list(store.columns), 40), quoted_list(store.index_names)
            listed = f"Its columns are {names}, and its index is {index}"
            raise ReadError(Cause(FaultKind.ABSENT, f"the pandas store has no column {name!r}", listed))
        is_column = single is not None or store.is_series
        if is_column and columns[0].type == PICKLED:
            problem = "pandas stored it as a pickle, which could run code and so is never loaded"
            raise ReadError(Cause(FaultKind.UNREADABLE, problem, _PICKLE_CURE))
        meaning = Meaning.of(
            self.name,
            store="/".join([".."] * len(name.split("/"))) if name else ".",
            columns=[column._asdict() for column in columns],
            index=store.index_names,
            is_column=is_column,
            encoding=store.encoding,
        )
        return Recognised(meaning, derived_shape=(store.rows,) if is_column else (store.rows, len(columns)))

    def companions(self, key: DatasetKey, meaning: Meaning) -> tuple[DatasetKey, ...]:
        frame = _Frame.of(meaning.details())
        datasets = (column.dataset for column in frame.columns.values() if column.type != PICKLED)
        return tuple(frame.key_of(key, dataset) for dataset in dict.fromkeys(datasets) if dataset)

    def source(self, binding: Binding) -> ValueSource:
        request, path, meanings = binding.request, binding.key.name(), binding.meanings(self)
        if None in meanings.details:
            where = meanings.examples[meanings.details.index(None)]
            raise ConfigError(f"{path!r} belongs to a pandas store in some files, but not in {where}.")
        frames = [_Frame.of(details) for details in meanings.details if details]
        names, width = _wanted_columns(binding, frames, meanings)
        chosen: list[list[Column | None]] = [
            [*frame.columns.values()] if names is None else [frame.columns.get(name) for name in names]
            for frame in frames
        ]
        for columns, where in zip(chosen, meanings.examples, strict=True):
            _refuse_pickles(path, columns, where)
        if request.decode is False:
            chosen = [[column and _as_stored(column) for column in columns] for columns in chosen]
        rules, rule_of_shard = _store_rules(binding, frames, chosen, names or [], meanings.of_shard)
        dtype, marker = _type_and_marker(path, rules, request)
        categories = [name for rule in rules for block in rule.blocks for name in block.column.categories or ()]
        require_named_classes(path, categories, request)
        if names is not None and width is not None and request.decode is None:
            are_listed = isinstance(request.features, tuple)
            binding.note_names(NumberedNames.of_columns(names, must_agree=True, are_listed=are_listed))
        return ColumnsSource(
            path,
            rules,
            rule_of_shard,
            binding.shapes_of_first_axis(),
            dtype=dtype,
            width=width,
            marker=marker,
            description=features_text(request.features),
        )


class PandasBlocks(Convention):
    """The convention for the datasets that hold a store's columns. They keep their stored values."""

    name = "pandas blocks"

    def recognise(self, found: FoundObject) -> Recognised | None:
        group, dataset = posixpath.split(found.path)
        if not (found.is_dataset and "CLASS" in found.attributes and _BLOCK.fullmatch(dataset)):
            return None
        try:
            store = _store_at(found, group)
            columns = [] if store is None else store.columns_in(dataset)
        except READ_ERRORS:  # The values can be read without their names.
            return None
        members: dict[str, list[Any]] = {}
        for column in columns:
            members.setdefault(column.member or "", []).append([column.name, column.categories])
        is_pickle = any(column.type == PICKLED for column in columns)
        return Recognised(Meaning.of(self.name, members=members, is_pickle=is_pickle)) if members else None

    def source(self, binding: Binding) -> None:
        request, meanings = binding.request, binding.meanings(self)
        store = posixpath.dirname(binding.key.path) or "."
        if request.features is not None:
            raise ConfigError(f"features= goes with the whole store, as in Field({store!r}, features=...).")
        if request.decode is False:
            return
        first: dict[str, tuple[list[Any], str]] = {}
        for details, where in zip(meanings.details, meanings.examples, strict=True):
            if details is None:
                continue
            if details["is_pickle"] and request.decode is None:
                binding.warn(
                    f"In {where}, {binding.key.name()!r} holds the bytes of a pickle, and not the values of its "
                    f"columns. {_PICKLE_CURE}. If the bytes are meant, pass decode=False."
                )
                return
            if own := details["members"].get(request.member or ""):
                binding.note_names(NumberedNames.of_columns((name for name, _ in own), must_agree=False))
            for member, columns in details["members"].items():
                others, other_where = first.setdefault(member, (columns, where))
                if columns != others and request.member in (None, member):
                    ours, theirs = _first_difference(others, columns)
                    binding.warn(
                        f"{binding.key.name()!r} is delivered as it is stored, but its columns differ among the "
                        f"files: it has {ours} in {other_where}, where it has {theirs} in {where}. To match them by "
                        f"name, pass Field({store!r}, features=[...]). If the stored order is meant, pass decode=False."
                    )
                    return


def _first_difference(ours: list[Any], theirs: list[Any]) -> tuple[str, str]:
    """The first column in which two blocks differ, in words for each."""

    def in_words(columns: list[Any], place: int) -> str:
        if place >= len(columns):
            return "no more columns"
        name, categories = columns[place]
        return repr(name) if categories is None else f"{name!r} with the categories {quoted_list(categories)}"

    place = next(place for place in range(len(ours) + 1) if ours[place : place + 1] != theirs[place : place + 1])
    return in_words(ours, place), in_words(theirs, place)


def _store_at(found: FoundObject, path: str) -> Store | None:
    """The store whose group is at a path of the file. A scan reads each once, however many columns it looks for."""
    key = Store, path
    if key not in found.notes:
        group = found.file.get(f"/{path}".encode(errors="surrogateescape"))
        is_store = isinstance(group, h5py.Group) and text_attribute(group, "pandas_type") in STORE_TYPES
        found.notes[key] = Store(group) if is_store else None
    store: Store | None = found.notes[key]
    return store


def _store_at_or_above(found: FoundObject) -> tuple[Store, str] | None:
    """The nearest store along a path, and the rest of the path."""
    parts = found.path.split("/")
    for depth in range(len(parts) - ("pandas_type" not in found.attributes), -1, -1):
        if (store := _store_at(found, "/".join(parts[:depth]))) is not None:
            return store, "/".join(parts[depth:])
    return None


def _wanted_columns(
    binding: Binding, frames: list[_Frame], meanings: ShardMeanings
) -> tuple[list[str] | None, int | None]:
    """The names of the columns to deliver, or None for each shard's only one, and the length of their axis."""
    request, path = binding.request, binding.key.name()
    features = request.features
    if features is None and request.member is None and all(frame.is_column for frame in frames):
        return None, None
    union = list(dict.fromkeys(name for frame in frames for name in frame.columns))
    common = [name for name in union if all(name in frame.columns for frame in frames)]
    if request.member is not None:
        if features is not None:
            raise ConfigError(f"{path!r} has both member= and features=. Name its columns in features= alone.")
        features = (request.member,)
    if features is None and len(common) < len(union):
        name = next(name for name in union if name not in common)
        where = next(where for frame, where in zip(frames, meanings.examples, strict=True) if name not in frame.columns)
        raise ConfigError(
            f"The files differ in the columns of {path!r}: {where} has no {name!r}. List the columns in features=, or "
            "pass features='intersection', or features='union' with missing=."
        )
    names = list(features) if isinstance(features, tuple) else union if features == "union" else common
    if not names:
        raise ConfigError(f"No column of {path!r} is in every file. Pass features='union' with missing=.")
    known = set(union)
    if unknown := [name for name in names if name not in known]:
        problem = f"{path!r} has no column {unknown[0]!r} in any file. Its columns are {quoted_list(union, 40)}."
        if not request.allows_missing or len(unknown) == len(names):
            raise ConfigError(problem)
        binding.warn(f"{problem} It is missing from every sample.")
    return names, None if request.member is not None else len(names)


def _refuse_pickles(path: str, columns: list[Column | None], where: str) -> None:
    if pickled := [column.name for column in columns if column and column.type == PICKLED]:
        raise ConfigError(
            f"In {where}, pandas stored {quoted_list(pickled)} of {path!r} as a pickle, which could run code and so "
            f"is never loaded. List the other columns in features=. {_PICKLE_CURE}."
        )


def _as_stored(column: Column) -> Column:
    """The same column, with its codes or its stored times in place of their meaning."""
    return column._replace(type="int64", categories=None) if column.type == CATEGORY or is_time(column.type) else column


def _store_rules(
    binding: Binding,
    frames: list[_Frame],
    chosen: list[list[Column | None]],
    names: list[str],
    frame_of_shard: Integers,
) -> tuple[list[StoreRule], Integers]:
    """The rules that take the chosen columns of each frame, and the number of each shard's.

    Stores with the same columns may still need several, since their blocks may differ in other columns.
    """
    rules: list[StoreRule] = []
    rule_of_shard = np.full(len(frame_of_shard), NO_RULE)
    for number, (frame, columns) in enumerate(zip(frames, chosen, strict=True)):
        by_block: dict[tuple[DatasetKey, str | None], dict[int, Column]] = {}
        for target, column in enumerate(columns):
            if column is not None and column.dataset is not None:
                by_block.setdefault((frame.key_of(binding.key, column.dataset), column.member), {})[target] = column
        if not by_block:
            continue
        lacking = {target: names[target] for target, column in enumerate(columns) if column is None}
        shards = np.flatnonzero(frame_of_shard == number)
        for alike, inputs in binding.inputs([key for key, _ in by_block], shards):
            blocks = []
            for block_input, taken in zip(inputs, by_block.values(), strict=True):
                positions = [column.position for column in taken.values() if column.position is not None]
                blocks.append(BlockColumns(block_input, next(iter(taken.values())), positions or None, list(taken)))
            rule_of_shard[alike] = len(rules)
            rules.append(StoreRule(blocks, lacking, frame.encoding))
    if not rules:
        raise ConfigError(f"There are no samples: {binding.key.name()!r} has no rows in any file.")
    return rules, rule_of_shard


def _type_and_marker(path: str, rules: list[StoreRule], request: MeaningRequest) -> tuple[DType, MissingMarker | None]:
    """The type that holds all the columns, and the value that marks a missing one, if the field allows any."""
    blocks = [block for rule in rules for block in rule.blocks]
    types = {dtype: block.column.name for block in blocks if (dtype := _delivered_type(block)) is not None}
    text = [name for dtype, name in types.items() if dtype.kind == "U"]
    numbers = [name for dtype, name in types.items() if dtype.kind != "U"]
    if text and numbers:
        cure = "List only numbers in features=, and give each column of text a Field of its own"
        raise ConfigError(
            f"{path!r} cannot be one array, since {text[0]!r} is text and {numbers[0]!r} is numbers. "
            f"{'Give it one type in every file' if set(text) & set(numbers) else cure}."
        )
    dtype = promote(list(types) or [np.dtype("U1")])
    dtype = np.dtype(np.float64) if dtype is None else dtype  # Each integer is checked as it is cast.
    return dtype, MissingMarker.of(dtype) if request.allows_missing else None


def _delivered_type(block: BlockColumns) -> DType | None:
    """The type of a block's values. None for a categorical that has no categories."""
    column = block.column
    if column.type == CATEGORY:
        return np.array(column.categories).dtype if column.categories else None
    if column.type == TEXT:
        stored = block.input.source.spec.dtype
        assert stored is not None
        return np.dtype((str, (stored if column.member is None else stored[column.member]).base.itemsize))
    return np.dtype(np.int64 if is_time(column.type) else column.type)
