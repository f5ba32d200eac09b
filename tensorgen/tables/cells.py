"""Converting the cells of a table to ids, and to arrays of numbers or text."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


def without_point(key: str) -> str:
    """A whole number as it was before it became a float: `1002.0`, or R's `1e+05`."""
    if _WITH_EXPONENT.fullmatch(key):
        number = float(key.replace(",", "."))
        if number.is_integer() and number < 2**53:
            return str(int(number))
    match = _WHOLE_WITH_POINT.fullmatch(key)
    return match[1] if match else key


def decimal_marks(cells: Sequence[Any]) -> set[str]:
    """The decimal marks that these cells prove: those without which some cell is no number."""
    marks: set[str] = set()
    for cell in {cell for cell in cells if isinstance(cell, str)}:
        if "," in cell or "." in cell:
            readings = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
            if len(readings) == 1:
                marks.update(readings)
    return marks


def as_values(cells: Sequence[Any], mark: str | None, *, text: bool) -> ColumnValues:
    """A column as booleans, integers, floats or text. `mark` is its decimal mark, if that is known.

    It is text if `text` is set, or if half of its values or more are no numbers. Fewer of those are an error.
    """
    cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        return _vectors(cells)
    blank = [is_blank(cell) for cell in cells]
    if not text:
        absent = [
            empty or (isinstance(cell, str) and cell.lower() in _NOT_GIVEN)
            for empty, cell in zip(blank, cells, strict=True)
        ]
        parsed = [0 if is_absent else _number(cell, mark or ".") for is_absent, cell in zip(absent, cells, strict=True)]
        non_numbers = [row for row, value in enumerate(parsed) if value is None]
        if not non_numbers:
            _require_one_reading(cells, mark)
            return ColumnValues(_array(parsed, absent), np.array(absent, bool))
        if len(non_numbers) * 2 < len(cells) - sum(absent):
            cause = (
                f"{cells[non_numbers[0]]!r} is no number, unlike most of its column. If they are names, pass dtype=str"
            )
            raise BadCell(non_numbers[0], cause)
    return ColumnValues(np.array([as_key(cell) for cell in cells], str), np.array(blank, bool))


def _number(cell: Any, mark: str) -> Any:
    """A cell as a number or a boolean, or None if it is neither."""
    if not isinstance(cell, str):
        return cell if isinstance(cell, numbers.Real) else None
    cell = cell.replace("\u2212", "-")
    if not _NUMBER[mark].fullmatch(cell):
        return _TRUTHS.get(cell.lower())
    plain = re.sub(f"[{_SPACES}{',' if mark == '.' else '.'}]", "", cell).replace(",", ".")
    return int(plain) if plain.lstrip("+-").isdigit() else float(plain)


def _require_one_reading(cells: Sequence[Any], mark: str | None) -> None:
    """Refuse a number with a comma where the decimal mark is unknown."""
    if mark is not None:
        return
    for row, cell in enumerate(cells):
        if isinstance(cell, str) and "," in cell:
            cause = f"in {cell!r} the comma could mark decimals or thousands. Save the numbers with a decimal point"
            raise BadCell(row, cause)


def require_no_thousands(cells: Sequence[str]) -> None:
    """Refuse a number such as `1.234`, in a table from where the point may well group thousands."""
    for row, cell in enumerate(cells):
        if "." in cell and all(number.fullmatch(cell) for number in _NUMBER.values()):
            raise BadCell(
                row, f"in {cell!r} the point could mark decimals or thousands. Save it with commas between cells"
            )


def _array(parsed: list[Any], absent: list[bool]) -> NDArray[Any]:
    """The parsed numbers as bool, int64 or float64, whichever comes first that holds them exactly."""
    given = [value for value, is_absent in zip(parsed, absent, strict=True) if not is_absent]
    if given and all(isinstance(value, bool) for value in given):
        return np.array(parsed, bool)
    whole = bool(given) and all(isinstance(value, int) for value in given)
    for row, value in enumerate(parsed):
        if isinstance(value, int) and abs(value) > (2**63 - 1 if whole else 2**53):
            raise BadCell(row, f"{value} is too large to be held exactly. If it is a name, pass dtype=str")
    return np.array(parsed, np.int64 if whole else np.float64)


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
