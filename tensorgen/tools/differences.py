"""Where the same stored value means different things in different files: codes, genes, packing and columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import islice, zip_longest
from typing import Any, NamedTuple

from tensorgen.conventions.categories import Categories
from tensorgen.conventions.pandas_columns import PandasBlocks
from tensorgen.tools.field_view import gene_disagreement
from tensorgen.tools.inventory import DatasetSummary
from tensorgen.tools.pandas_frames import frames_of


class Aspect(Enum):
    """What may differ among files. Its value is what reports call it."""

    CODES = "codes"
    GENES = "genes"
    PACKING = "packing"
    COLUMNS = "columns"


_CURES = {
    Aspect.CODES: "Read it by name, with classes=[...] or dtype=str",
    Aspect.GENES: 'Match the genes by name, with features="intersection", "union" or a list',
    Aspect.PACKING: 'Unpack each file by its own attributes, with decode="cf"',
    Aspect.COLUMNS: "Read the columns by name, with features=[...]",
}


class Difference(NamedTuple):
    """One way in which the files disagree on what a dataset's values mean."""

    dataset: str
    aspect: Aspect
    #: A file that differs from the first.
    file: str
    words: str

    @property
    def with_cure(self) -> str:
        return f"{self.words}. {_CURES[self.aspect]}"


def differences(datasets: Mapping[str, DatasetSummary]) -> list[Difference]:
    """Return the first difference of each aspect of each of these datasets."""
    found = []
    for name, summary in datasets.items():
        if len(summary.interpretations) > 1:
            for find in _codes, _genes, _packing, _columns:
                found += [Difference(name, *each) for each in islice(find(name, summary), 1)]
    return found


def _codes(_: str, summary: DatasetSummary) -> Iterator[tuple[Aspect, str, str]]:
    """Yield each code that has two names, and each name that has two codes."""
    name_of: dict[tuple[str, int], tuple[Any, str]] = {}
    code_of: dict[tuple[str, Any], tuple[int, str]] = {}
    for details, path in summary.details(Categories.name):
        for member, code, name in ((member, *pair) for member, pairs in details["codes"].items() for pair in pairs):
            subject = f"the codes of {f'its member {member!r}' if member else 'its categories'} differ among the files"
            other_name, name_path = name_of.setdefault((member, code), (name, path))
            other_code, code_path = code_of.setdefault((member, name), (code, path))
            if other_name != name:
                yield Aspect.CODES, path, f"{subject}: {code} is {other_name!r} in {name_path}, and {name!r} in {path}"
            elif other_code != code:
                yield Aspect.CODES, path, f"{subject}: {name!r} is {other_code} in {code_path}, and {code} in {path}"


def _genes(name: str, summary: DatasetSummary) -> Iterator[tuple[Aspect, str, str]]:
    if sentence := gene_disagreement(name, summary):
        yield Aspect.GENES, list(summary.interpretations.values())[1], sentence[0].lower() + sentence[1:].rstrip(".")


def _packing(_: str, summary: DatasetSummary) -> Iterator[tuple[Aspect, str, str]]:
    (first, first_path), *others = ((dict(each.packing), path) for each, path in summary.interpretations.items())
    for packing, path in others:
        for attribute in first | packing:
            values = [each.get(attribute, "absent") for each in (first, packing)]
            if values[0] != values[1]:
                clash = f"{attribute} is {values[0]} in {first_path}, and {values[1]} in {path}"
                yield Aspect.PACKING, path, f"its packing differs among the files: {clash}"


def _columns(_: str, summary: DatasetSummary) -> Iterator[tuple[Aspect, str, str]]:
    """Yield each place at which the columns of a pandas frame, or of one of its blocks, differ."""
    listed = [([column.name for column in columns], path) for columns, path in frames_of(summary)]
    for details, path in summary.details(PandasBlocks.name):
        listed.append(([name for columns in details["members"].values() for name, _ in columns], path))
    for names, path in listed[1:]:
        first, first_path = listed[0]
        for place, pair in enumerate(zip_longest(first, names)):
            if pair[0] != pair[1]:
                ours, theirs = ("absent" if name is None else repr(name) for name in pair)
                clash = f"column {place} is {ours} in {first_path}, and {theirs} in {path}"
                yield Aspect.COLUMNS, path, f"its columns differ among the files: {clash}"
