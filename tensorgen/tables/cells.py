"""From the cells of a table to keys, and to arrays of numbers or text."""

from __future__ import annotations

import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorgen.util.arrays import Flags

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
    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class ColumnValues(NamedTuple):
    array: NDArray[Any]
    absent: Flags


def is_blank(cell: Any) -> bool:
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
    if _WITH_EXPONENT.fullmatch(key) and (number := float(key.replace(",", "."))).is_integer() and number < 2**53:
        return str(int(number))
    match = _WHOLE_WITH_POINT.fullmatch(key)
    return match[1] if match else key


def decimal_marks(cells: Sequence[Any]) -> set[str]:
    """The marks that some of these cells can only be read with."""
    marks: set[str] = set()
    for cell in set(filter(lambda cell: isinstance(cell, str), cells)):
        if "," in cell or "." in cell:
            readings = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
            marks.update(readings if len(readings) == 1 else ())
    return marks


def as_values(cells: Sequence[Any], mark: str | None, *, text: bool) -> ColumnValues:
    """A column as truths, integers, floats or text. `mark` is its decimal mark, if that is known."""
    cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        return _vectors(cells)
    blank = [is_blank(cell) for cell in cells]
    if not text:
        absent = [b or (isinstance(c, str) and c.lower() in _NOT_GIVEN) for b, c in zip(blank, cells, strict=True)]
        parsed = [0 if gone else _number(cell, mark or ".") for gone, cell in zip(absent, cells, strict=True)]
        wordy = [row for row, value in enumerate(parsed) if value is None]
        if not wordy:
            _require_one_reading(cells, mark)
            return ColumnValues(_array(parsed, absent), np.array(absent, bool))
        if len(wordy) * 2 < len(cells) - sum(absent):
            cause = f"{cells[wordy[0]]!r} is no number, unlike most of its column. If they are names, pass dtype=str"
            raise BadCell(wordy[0], cause)
    return ColumnValues(np.array([as_key(cell) for cell in cells], str), np.array(blank, bool))


def _number(cell: Any, mark: str) -> Any:
    if not isinstance(cell, str):
        return cell if isinstance(cell, numbers.Real) else None
    cell = cell.replace("\u2212", "-")
    if not _NUMBER[mark].fullmatch(cell):
        return _TRUTHS.get(cell.lower())
    plain = re.sub(f"[{_SPACES}{',' if mark == '.' else '.'}]", "", cell).replace(",", ".")
    return int(plain) if plain.lstrip("+-").isdigit() else float(plain)


def _require_one_reading(cells: Sequence[Any], mark: str | None) -> None:
    for row, cell in enumerate(cells if mark is None else ()):
        if isinstance(cell, str) and "," in cell:
            cause = f"in {cell!r} the comma could mark decimals or thousands. Save the numbers with a decimal point"
            raise BadCell(row, cause)


def require_no_thousands(cells: Sequence[str]) -> None:
    """For a table from where the point may well group thousands."""
    for row, cell in enumerate(cells):
        if "." in cell and all(number.fullmatch(cell) for number in _NUMBER.values()):
            raise BadCell(
                row, f"in {cell!r} the point could mark decimals or thousands. Save it with commas between cells"
            )


def _array(parsed: list[Any], absent: list[bool]) -> NDArray[Any]:
    given = [value for value, gone in zip(parsed, absent, strict=True) if not gone]
    if given and all(isinstance(value, bool) for value in given):
        return np.array(parsed, bool)
    whole = bool(given) and all(isinstance(value, int) for value in given)
    for row, value in enumerate(parsed):
        if isinstance(value, int) and abs(value) > (2**63 - 1 if whole else 2**53):
            raise BadCell(row, f"{value} is too large to be held exactly. If it is a name, pass dtype=str")
    return np.array(parsed, np.int64 if whole else np.float64)


def _vectors(cells: Sequence[Any]) -> ColumnValues:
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
