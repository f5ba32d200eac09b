"""The names of a matrix's columns in an h5ad or a 10x file, and matching them between files."""

from __future__ import annotations

import difflib
import posixpath
from collections import Counter
from typing import Any, NamedTuple

import h5py
import numpy as np

from tensorgen.conventions.base import Binding, ShardMeanings
from tensorgen.errors import ConfigError
from tensorgen.hdf5.meaning import FoundObject, listed_values, text_attribute
from tensorgen.samples.numbered_names import NumberedNames
from tensorgen.util.arrays import Integers
from tensorgen.util.text import quoted_list

#: In place of a column's number: the file lacks that gene.
NO_COLUMN = -1


class Genes(NamedTuple):
    """The columns of one matrix."""

    column_count: int
    #: None if the file does not name them.
    names: list[str] | None
    #: The symbols that 10x has beside its ids. `features` may list either.
    symbols: list[str] | None = None

    @classmethod
    def of(cls, details: dict[str, Any]) -> Genes:
        return cls(details["columns"], details["names"], details.get("symbols"))

    def keys(self) -> list[tuple[str, int]]:
        """Each name with the number of times that it has come before, since names need not be unique."""
        seen: Counter[str] = Counter()
        keys, names = [], self.names or []
        for name in names:
            keys.append((name, seen[name]))
            seen[name] += 1
        return keys


def anndata_gene_names(found: FoundObject, count: int) -> list[str] | None:
    """The index of the `var` that belongs to an h5ad's `X`, raw `X` or layer. None for any other object."""
    folder, name = posixpath.split(found.path)
    if name in ("X", "raw.X") and posixpath.basename(folder) not in ("layers", "obsm"):
        var = found.at("../var" if name == "X" else "../raw.var")
    else:
        var = found.at("../../var") if posixpath.basename(folder) == "layers" else None
    if isinstance(var, h5py.Dataset):  # Before anndata 0.7, a table was one dataset of records.
        has_index = var.shape == (count,) and "index" in (var.dtype.names or ())
        return list(map(str, listed_values(var["index"]))) if has_index else None
    index = None if var is None else text_attribute(var, "_index")
    return None if index is None else listed_names(var.get(index), count)


def listed_names(stored: Any, count: int | None) -> list[str] | None:
    """The text in a dataset, or in one of anndata's groups for a column, unless its length is not `count`."""
    if isinstance(stored, h5py.Group):
        if text_attribute(stored, "encoding-type") == "categorical":
            names = listed_names(stored["categories"], None)
            return names and [names[code] for code in stored["codes"][...].tolist()]
        stored = stored.get("values")
    if not isinstance(stored, h5py.Dataset) or stored.ndim != 1 or stored.dtype.kind not in "iuOS":
        return None
    return list(map(str, listed_values(stored[...]))) if count in (None, len(stored)) else None


def disagreement(name: str, matrices: list[Genes], examples: list[str]) -> str | None:
    """A sentence on how the files' genes differ, if they do. `examples` has a file for each of `matrices`."""
    named = [(genes, where) for genes, where in zip(matrices, examples, strict=True) if genes.names is not None]
    for genes, where in named[1:]:
        first, first_where = named[0]
        pairs = enumerate(zip(first.names or (), genes.names or (), strict=False))
        if difference := next(((column, one, other) for column, (one, other) in pairs if one != other), None):
            column, one, other = difference
            return (
                f"The genes of {name!r} differ among the files: column {column} is {one!r} in {first_where}, "
                f"and {other!r} in {where}."
            )
    for genes, where in zip(matrices, examples, strict=True):
        if genes.column_count != matrices[0].column_count:
            return (
                f"The columns of {name!r} differ among the files: {examples[0]} has {matrices[0].column_count:,}, "
                f"and {where} has {genes.column_count:,}."
            )
    return None


def how_to_match(*, is_sparse: bool) -> str:
    """The cure for genes that differ among the files."""
    union = 'features="union"' if is_sparse else 'features="union" and missing=0'
    return (
        f'To match them by name, pass features="intersection" for the genes that every file has, {union} for those '
        "that any has, or a list of names."
    )


def note_stored_genes(binding: Binding, matrices: list[Genes], *, is_sparse: bool) -> None:
    """Note the genes of a field that has no `features`, for a mix to check."""
    names = next((genes.names for genes in matrices if genes.names is not None), None)
    if names is not None and binding.request.decode is None:
        binding.note_names(NumberedNames.of_columns(names, must_agree=is_sparse))


def matched_columns(
    binding: Binding, matrices: list[Genes], meanings: ShardMeanings, *, is_sparse: bool
) -> list[Integers]:
    """For each matrix, its column for each of the field's features, or `NO_COLUMN`. It warns of doubtful matches."""
    name, features = binding.key.name(), binding.request.features
    assert features is not None
    for genes, where in zip(matrices, meanings.examples, strict=True):
        if genes.names is None:
            raise ConfigError(
                f"features= matches columns by name, but in {where} those of {name!r} have no names. "
                "Take columns by position with part=."
            )
    if isinstance(features, str):
        names, columns = _combined_columns(name, features, matrices, meanings.examples)
        warning = _repeated_names(name, names, matrices, meanings.examples)
    else:
        pairs = zip(matrices, meanings.examples, strict=True)
        names, columns = list(features), [_listed_columns(name, features, genes, where) for genes, where in pairs]
        _require_in_some_file(name, features, columns, matrices[0])
        warning = _unknown_features(name, features, columns, "zero" if is_sparse else "missing")
    if binding.request.decode is None:
        are_listed = not isinstance(features, str)
        binding.note_names(NumberedNames.of_columns(names, must_agree=True, are_listed=are_listed))
        if warning:
            binding.warn(warning)
    return columns


def _combined_columns(
    name: str, features: str, matrices: list[Genes], examples: list[str]
) -> tuple[list[str], list[Integers]]:
    """The genes of the "intersection" or the "union", and each matrix's columns for them."""
    column_of = [{key: column for column, key in enumerate(genes.keys())} for genes in matrices]
    wanted = list({key: None for each in column_of for key in each})
    if features == "intersection":
        wanted = [key for key in column_of[0] if all(key in each for each in column_of)]
    if not wanted:
        firsts = zip(matrices[:3], examples, strict=False)
        shown = ", ".join(f"{where} begins with {(genes.names or [])[:2]}" for genes, where in firsts)
        raise ConfigError(f"No gene of {name!r} is in every file: {shown}.")
    columns = [np.array([each.get(key, NO_COLUMN) for key in wanted], np.int64) for each in column_of]
    return [gene for gene, _ in wanted], columns


def _repeated_names(name: str, delivered: list[str], matrices: list[Genes], examples: list[str]) -> str | None:
    """A warning if files with different genes are matched by a name that several columns of one have."""
    if all(genes.names == matrices[0].names for genes in matrices):
        return None
    wanted = set(delivered)
    for genes, where in zip(matrices, examples, strict=True):
        if repeated := [gene for gene, count in Counter(genes.names).items() if count > 1 and gene in wanted]:
            return (
                f"In {where}, several columns of {name!r} have the same name: {quoted_list(repeated)}. They are "
                "matched with those of the other files in their stored order, so they may be other genes. Save the "
                "files with the genes' ids as var_names. If the order is right, pass decode=False."
            )
    return None


def _listed_columns(name: str, features: tuple[str, ...], genes: Genes, where: str) -> Integers:
    columns_of: dict[str, list[int]] = {}
    for names in (genes.symbols, genes.names):
        found: dict[str, list[int]] = {}
        for column, each in enumerate(names or ()):
            found.setdefault(each, []).append(column)
        columns_of |= found
    for feature in features:
        if len(columns := columns_of.get(feature, [])) > 1:
            ids = [(genes.names or [])[column] for column in columns]
            cure = "Call var_names_make_unique() before saving." if feature in ids else f"List one of {ids} instead."
            raise ConfigError(f"In {where}, {len(columns)} columns of {name!r} are called {feature!r}. {cure}")
    return np.array([columns_of.get(feature, [NO_COLUMN])[0] for feature in features], np.int64)


def _require_in_some_file(name: str, features: tuple[str, ...], columns: list[Integers], first: Genes) -> None:
    """Refuse a list of which no name is in any file, as when it has symbols and the files have ids."""
    if all((each == NO_COLUMN).all() for each in columns):
        names = first.names or []
        shown = difflib.get_close_matches(features[0], names) or names[:3]
        raise ConfigError(f"No file has any of the features, such as {features[0]!r}. {name!r} has genes like {shown}.")


def _unknown_features(name: str, features: tuple[str, ...], columns: list[Integers], filled_as: str) -> str | None:
    """A warning for the listed features that no file has, which may be misspelt."""
    unknown = [features[number] for number in np.flatnonzero(np.max(columns, axis=0) == NO_COLUMN).tolist()]
    if not unknown:
        return None
    return (
        f"{len(unknown):,} of the {len(features):,} features of {name!r} are in no file, and so are {filled_as} in "
        f"every sample: {quoted_list(unknown, 5)}. If that is meant, pass decode=False."
    )
