"""Reading a CSV or TSV file into rows of cells, whatever saved it."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tensorgen.errors import ConfigError

_DELIMITERS = "\t;,|"
_ENCODINGS = {"utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"}
_SAMPLED_ROWS = 200

# Without a handler, the decoder's own warning would reach the terminal before the error that says the same.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


class CsvRow(NamedTuple):
    """One row of a CSV file: the line that it starts on, counted from 1, and its cells."""

    line: int
    cells: list[str]


class CsvRows(NamedTuple):
    """The rows of a CSV file, and the delimiter that was found to separate their cells."""

    #: Without the empty ones.
    rows: list[CsvRow]
    delimiter: str


def read_csv(path: str, is_anchor: Callable[[list[str]], bool]) -> CsvRows:
    """Read a file, working out its encoding and its delimiter.

    `is_anchor` recognises a row that has been split rightly, such as the header.
    """
    text = _decoded(path)
    delimiters = _DELIMITERS
    if hint := re.match(r'"?sep=(.)"?[\r\n]', text):  # Excel's own way to name it.
        delimiters = hint[1]
        text = text[hint.end() - 1 :]

    def fitness(delimiter: str) -> tuple[bool, float, int]:
        """Rank a delimiter: by finding an anchor, by the share of rows of one width, and then by that width."""
        rows = [row.cells for row in _rows(path, text, delimiter, _SAMPLED_ROWS)]
        anchor = next((number for number, cells in enumerate(rows) if is_anchor(cells)), None)
        widths = Counter(map(len, rows[anchor or 0 :]))
        width = len(rows[anchor]) if anchor is not None else max(widths, key=widths.__getitem__, default=0)
        regularity = widths[width] / max(widths.total(), 1) if width > 1 else 0.0
        return anchor is not None, regularity, width

    delimiter = max(delimiters, key=fitness)
    rows = _rows(path, text, delimiter, None)
    if rows and text.count('"') % 2 and any("\n" in cell or "\r" in cell for cell in rows[-1].cells):
        raise ConfigError(f"{path}, line {rows[-1].line}: a quotation mark is opened and never closed.")
    return CsvRows(rows, delimiter)


def _decoded(path: str) -> str:
    """A file's text, from UTF-8, UTF-16 or Windows-1252."""
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise ConfigError(f"The table {path} cannot be read: {error.strerror}.") from None
    if content in (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return ""
    from bs4.dammit import UnicodeDammit  # Only a program that reads a table should pay for the import.

    # It takes a byte-order mark's encoding, or else the first of these that decodes. A detector that goes by
    # statistics misreads short tables. JSON's rule tells UTF-16 from UTF-8 by the zeros in the first characters.
    decoded = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "cp1252"])
    text = decoded.unicode_markup
    encoding = codecs.lookup(decoded.original_encoding or "utf-8").name
    if text is None or "\0" in text or decoded.contains_replacement_characters or encoding not in _ENCODINGS:
        raise ConfigError(f"The table {path} is not text. Save it as CSV, or pass it as a DataFrame.")
    return text.rstrip("\x1a")


def _rows(path: str, text: str, delimiter: str, most: int | None) -> list[CsvRow]:
    """The rows that are not empty. With `most`, it only tries the delimiter on that many, and ignores errors."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line = 1
    try:
        for cells in itertools.islice(reader, most):
            stripped = [cell.strip().lstrip("\ufeff") for cell in cells]
            if any(stripped):
                rows.append(CsvRow(line, stripped))
            line = reader.line_num + 1
    except csv.Error as error:
        if most is None:
            raise ConfigError(f"{path}, line {line}: {error}. Is a quotation mark left open?") from None
    return rows
