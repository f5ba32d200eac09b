"""A pandas store as fields see it: an entry for each column, and the field that takes its numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

from tensorgen.conventions.categories import Categories
from tensorgen.conventions.pandas_columns import PandasColumns
from tensorgen.conventions.pandas_store import CATEGORY, PICKLED, Column
from tensorgen.hdf5.meaning import Meaning
from tensorgen.tools.interpretation import Interpretation, Purpose
from tensorgen.tools.inventory import DatasetSummary

# The numbers of a wider frame are read only together.
_MOST_COLUMNS = 256


def frames_of(summary: DatasetSummary) -> list[tuple[list[Column], str]]:
    """Return each distinct list of a frame's columns, with its first file. For anything else there are none."""
    found = summary.details(PandasColumns.name)
    return [([Column(**each) for each in frame["columns"]], path) for frame, path in found if not frame["is_column"]]


def is_numeric(column: Column) -> bool:
    return column.type.startswith(("int", "uint", "float", "bool"))


def is_read_by_column(summary: DatasetSummary) -> bool:
    """Whether it is a frame of which every column has an entry of its own."""
    return 0 < max((len(columns) for columns, _ in frames_of(summary)), default=0) <= _MOST_COLUMNS


def column_summaries(store: DatasetSummary) -> dict[str, DatasetSummary]:
    """Return an entry for each column of a frame that can be read, by its name."""
    summaries: dict[str, DatasetSummary] = {}
    has_entry_for_numbers = is_read_by_column(store)
    for columns, path in frames_of(store):
        for column in columns:
            if column.type == PICKLED or (is_numeric(column) and not has_entry_for_numbers):
                continue
            variant = store.usual._replace(shape=(store.usual.shape or ())[:1], dtype=column.type)
            new = DatasetSummary(Counter({variant: store.variants.total()}), {variant: path}, store.files)
            summaries.setdefault(column.name, new).interpretations.setdefault(_interpretation_of(column), path)
    return summaries


def _interpretation_of(column: Column) -> Interpretation:
    if column.type != CATEGORY:
        return Interpretation(Purpose.COLUMN)
    meaning = Meaning.of(Categories.name, codes={"": list(enumerate(column.categories or ()))}, is_group=True)
    return Interpretation(Purpose.COLUMN, meaning, is_group=True, has_missing=True)


def features_argument(store: DatasetSummary, left_out: Collection[str] = ()) -> dict[str, Any]:
    """Return the `features`, if any are needed, that take the columns of numbers which every file has."""
    frames = [columns for columns, _ in frames_of(store)]
    numbers = [{column.name for column in columns if is_numeric(column)} - set(left_out) for columns in frames]
    common = set.intersection(*numbers) if frames else set()
    if not common or all(len(columns) == len(common) for columns in frames):
        return {}
    if common == set.intersection(*({column.name for column in columns} for columns in frames)):
        return {"features": "intersection"}
    return {"features": [column.name for column in frames[0] if column.name in common]}
