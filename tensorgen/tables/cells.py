"""Converting the cells of a table to ids, and to arrays of numbers or text."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgen.tables.columns import SEPARATOR, Cells, TextColumn, batches, flags_of, has_character, text_batches
from tensorgen.util.arrays import Flags

# What people and programs write in a column of numbers where there is no value.
_NOT_GIVEN = {"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "?", "."}
_TRUTHS = {"true": True, "false": False}
_WHOLE_WITH_POINT = re.compile(r"([+-]?[0-9]+)[.,]00?")
_WITH_EXPONENT = re.compile(r"[0-9](?:[.,][0-9]+)?[eE]\+[0-9]{2}")
_EXPONENT = r"(?:e[+-]?[0-9]+)?"
_SPACES = "\u00a0\u202f '"
# With a decimal point and with a decimal comma. The other mark, or a space, may group the thousands.
_NUMBER = {
    point: re.compile(
        rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_SPACES}][0-9]{{3}})+)(?:[{point}][0-9]*)?|[{point}][0-9]+)"
        rf"{_EXPONENT}|[+-]?inf(?:inity)?",
        re.IGNORECASE,
    )
    for point, other in (".,", ",.")
}
# Of cells with only these characters, `int` and `float` take just those that `_NUMBER` does.
_PLAIN_CHARACTERS = {mark: re.compile(f"[-+0-9eE{mark}{SEPARATOR}]*") for mark in ".,"}
_WHOLE_MINUS_ZERO = re.compile(f"{SEPARATOR}-0+{SEPARATOR}")
# The largest whole numbers that int64 and float64 hold exactly.
_MOST_AS_INTEGER, _MOST_AS_FLOAT = 2**63 - 1, 2**53


class BadCell(Exception):
    """The error for a cell that cannot be converted. `Table` adds the table, the line and the column to it."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class ColumnValues(NamedTuple):
    """One column of a table, converted to an array."""

    array: NDArray[Any]
    #: For each row, whether its cell has no value. `array` holds a stand-in there.
    absent: Flags


def is_blank(cell: Any) -> bool:
    """Whether a cell is empty text, None, NaN, or pandas's NA or NaT."""
    if isinstance(cell, str):
        return not cell
    return cell is None or type(cell).__name__ in ("NAType", "NaTType") or (isinstance(cell, float) and cell != cell)


def as_key(cell: Any) -> str:
    """An id as text. A spreadsheet or a column with gaps turns 1002 into 1002.0."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if is_blank(cell):
        return ""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def keys_of(cells: list[Any]) -> list[str]:
    """`as_key` of each of these cells."""
    types = set(map(type, cells))
    if types == {str}:
        return list(map(str.strip, cells))
    return list(map(str if types == {int} else as_key, cells))


def without_point(key: str) -> str:
    """A whole number as it was before it became a float: `1002.0`, or R's `1e+05`."""
    if _WITH_EXPONENT.fullmatch(key):
        number = float(key.replace(",", "."))
        if number.is_integer() and number < 2**53:
            return str(int(number))
    match = _WHOLE_WITH_POINT.fullmatch(key)
    return match[1] if match else key


def decimal_marks(cells: Cells) -> set[str]:
    """The decimal marks that these cells prove: those without which some cell is no number."""
    marks: set[str] = set()
    if not has_character(cells, ",") and not has_character(cells, "."):
        return marks
    for batch in text_batches(cells):
        for mark, other in ".,", ",.":
            if mark in marks or not _may_prove(SEPARATOR.join(batch), mark, other):
                continue
            if not all(map(_NUMBER[other].fullmatch, filter(_NUMBER[mark].fullmatch, set(batch)))):
                marks.add(mark)
    return marks


def _may_prove(text: str, mark: str, other: str) -> bool:
    """A quick test of many cells. One that proves a mark has it, or has the other beside a second group separator."""
    if mark in text:
        return True
    return other in text and (
        any(space in text for space in _SPACES) or bool(re.search(f"[{other}][0-9]{{3}}[{other}]", text))
    )


def as_values(cells: Cells, mark: str | None, *, text: bool) -> ColumnValues:
    """A column as booleans, integers, floats or text. `mark` is its decimal mark, if that is known.

    It is text if `text` is set, or if half of its values or more are no numbers. Fewer of those are an error.
    """
    if not isinstance(cells, TextColumn | np.ndarray):
        if _has_type(cells, np.generic):
            cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
        if _has_type(cells, list | tuple | np.ndarray):
            return _vectors(cells)
    values = None if text else _as_numbers(cells, mark)
    return _as_text(cells) if values is None else values


def _has_type(cells: Sequence[Any], wanted: Any) -> bool:
    return any(issubclass(found, wanted) for found in set(map(type, cells)))


def _as_text(cells: Cells) -> ColumnValues:
    width = max((max(map(len, keys_of(batch))) for batch in batches(cells)), default=0)
    values = ColumnValues(np.zeros(len(cells), (str, max(width, 1))), np.zeros(len(cells), bool))
    low = 0
    for batch in batches(cells):
        keys, rows = keys_of(batch), slice(low, low + len(batch))
        values.array[rows] = keys
        if not all(keys):
            values.absent[rows] = flags_of(map(is_blank, batch))
        low += len(batch)
    return values


def _as_numbers(cells: Cells, mark: str | None) -> ColumnValues | None:
    """A column as bool, int64 or float64, whichever comes first that holds it exactly. None if it is text."""
    array: NDArray[Any] = np.zeros(len(cells), np.int64)
    absent = np.zeros(len(cells), bool)
    types: set[type] = set()
    non_number_count = 0
    non_number: BadCell | None = None
    #: For each limit, the error for the first whole number above it.
    too_large: dict[int, BadCell] = {}
    low = 0
    for batch in batches(cells):
        given, is_absent = _parsed(batch, mark or ".")
        rows = np.flatnonzero(~is_absent)
        absent[low : low + len(batch)] = is_absent
        types.update(map(type, given))
        if type(None) in types:
            non_number_count += given.count(None)
            if non_number_count * 2 >= len(cells):
                return None
            if non_number is None:
                row = rows.item(given.index(None))
                cause = f"{batch[row]!r} is not a number, unlike most of its column. If they are names, pass dtype=str"
                non_number = BadCell(low + row, cause)
        elif given:
            too_large = _too_large(given, low + rows) | too_large
            if not all(issubclass(found, int) for found in types):
                array = array.astype(np.float64, copy=False)
            if _MOST_AS_INTEGER not in too_large:
                array[low + rows] = given
        low += len(batch)
    if non_number is not None:
        if non_number_count * 2 < len(cells) - absent.sum():
            raise non_number
        return None
    _require_one_reading(cells, mark)
    is_whole = bool(types) and all(issubclass(found, int) for found in types)
    if (limit := _MOST_AS_INTEGER if is_whole else _MOST_AS_FLOAT) in too_large:
        raise too_large[limit]
    if types == {bool}:
        return ColumnValues(array.astype(bool), absent)
    return ColumnValues(array if is_whole else array.astype(np.float64, copy=False), absent)


def _too_large(given: list[Any], rows: NDArray[Any]) -> dict[int, BadCell]:
    """For each limit that some whole number among these is above, the error for the first."""
    errors: dict[int, BadCell] = {}
    if max(given) <= _MOST_AS_FLOAT and min(given) >= -_MOST_AS_FLOAT:
        return errors
    for limit in _MOST_AS_INTEGER, _MOST_AS_FLOAT:
        for row, value in zip(rows.tolist(), given, strict=True):
            if isinstance(value, int) and abs(value) > limit:
                errors[limit] = BadCell(
                    row, f"{value} is too large to be held exactly. If it is a name, pass dtype=str"
                )
                break
    return errors


def _parsed(cells: list[Any], mark: str) -> tuple[list[Any], Flags]:
    """The `_number` of each cell that has a value, and which cells have none."""
    types = set(map(type, cells))
    if types == {str}:
        if (plain := _plain_numbers(cells, mark)) is not None:
            return plain, np.zeros(len(cells), bool)
        absent = flags_of(map(_NOT_GIVEN.__contains__, map(str.lower, cells)))
    elif types <= {bool, int, float}:
        absent = flags_of(map(operator.ne, cells, cells))
    else:
        absent = flags_of(is_blank(cell) or (isinstance(cell, str) and cell.lower() in _NOT_GIVEN) for cell in cells)
    given = list(itertools.compress(cells, (~absent).tolist()))
    types = set(map(type, given))
    if types <= {bool, int, float}:
        return given, absent
    if types != {str}:
        return [_number(cell, mark) for cell in given], absent
    if (plain := _plain_numbers(given, mark)) is not None:
        return plain, absent
    number_of = {cell: _number(cell, mark) for cell in set(given)}
    return list(map(number_of.__getitem__, given)), absent


def _plain_numbers(cells: list[str], mark: str) -> list[Any] | None:
    """These cells as all `int` or all `float`, if Python's own parsers give the values that `_number` would."""
    packed = SEPARATOR.join(cells)
    if not _PLAIN_CHARACTERS[mark].fullmatch(packed):
        return None
    with contextlib.suppress(ValueError):
        return list(map(int, cells))
    try:
        values = list(map(float, cells if mark == "." else [cell.replace(",", ".") for cell in cells]))
    except ValueError:
        return None
    # As a float, a large whole number would be rounded, and "-0" would keep its sign.
    is_large = max(values) >= _MOST_AS_FLOAT or min(values) <= -_MOST_AS_FLOAT
    return None if is_large or _WHOLE_MINUS_ZERO.search(f"{SEPARATOR}{packed}{SEPARATOR}") else values


def _number(cell: Any, mark: str) -> Any:
    """A cell as a number or a boolean, or None if it is neither."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, numbers.Real) else None
    cell = cell.replace("\u2212", "-")
    if not _NUMBER[mark].fullmatch(cell):
        return _TRUTHS.get(cell.lower())
    plain = re.sub(f"[{_SPACES}{',' if mark == '.' else '.'}]", "", cell).replace(",", ".")
    return int(plain) if plain.lstrip("+-").isdigit() else float(plain)


def _require_one_reading(cells: Cells, mark: str | None) -> None:
    """Refuse a number with a comma where the decimal mark is unknown."""
    if mark is not None or not has_character(cells, ","):
        return
    for row, cell in enumerate(cells):
        if isinstance(cell, str) and "," in cell:
            cause = f"in {cell!r} the comma could mark decimals or thousands. Save the numbers with a decimal point"
            raise BadCell(row, cause)


def require_no_thousands(cells: Cells) -> None:
    """Refuse a number such as `1.234`, in a table from where the point may well group thousands."""
    for row, cell in enumerate(cells):
        if "." in cell and all(number.fullmatch(cell) for number in _NUMBER.values()):
            raise BadCell(
                row, f"in {cell!r} the point could mark decimals or thousands. Save it with commas between cells"
            )


def _vectors(cells: Sequence[Any]) -> ColumnValues:
    """A column whose cells are arrays of one shape, stacked."""
    absent = np.array([not isinstance(cell, list | tuple | np.ndarray) and is_blank(cell) for cell in cells])
    rows = np.flatnonzero(~absent).tolist()
    arrays = [np.asarray(cells[row]) for row in rows]
    for row, array in zip(rows, arrays, strict=True):
        if array.shape != arrays[0].shape or array.dtype.hasobject:
            raise BadCell(row, f"its value must be an array of shape {arrays[0].shape}, as the first is")
    given = np.stack(arrays)
    values = np.zeros((len(cells), *given.shape[1:]), given.dtype)
    values[rows] = given
    return ColumnValues(values, absent)
