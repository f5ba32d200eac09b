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
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.tables.columns import SEPARATOR, TextColumn, flags_of
from tensorgen.util.arrays import Array, Flags
from tensorgen.util.urls import url_scheme, without_secrets

_DELIMITERS = "\t;,|"
_ENCODINGS = {"utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"}
_SAMPLED_ROWS = 200
# With more, the rows of a batch would set off the garbage collector.
_ROWS_A_BATCH = 256
_CHARACTERS_A_PIECE = 1 << 16
_LINE_END = re.compile(r"\r\n?|\n")

# Without a handler, the decoder's own warning would reach the terminal before the error that says the same.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


class CsvRow(NamedTuple):
    """One row of a CSV file: the line that it starts on, counted from 1, and its cells."""

    line: int
    cells: list[str]


class RowBatch(NamedTuple):
    """Some rows of a CSV file, held by column."""

    #: For each row, the line that it starts on, and how many cells it has.
    lines: Array
    widths: Array
    #: Each column's cells, joined by `SEPARATOR`. They are empty past a row's end.
    packed: list[str]

    def rows(self) -> list[CsvRow]:
        cells = zip(*(column.split(SEPARATOR) for column in self.packed), strict=True)
        rows = zip(self.lines.tolist(), self.widths.tolist(), cells, strict=True)
        return [CsvRow(line, list(row[:width])) for line, width, row in rows]

    def packed_column(self, number: int) -> str:
        return self.packed[number] if number < len(self.packed) else SEPARATOR * (len(self.lines) - 1)

    def column(self, number: int) -> list[str]:
        return self.packed_column(number).split(SEPARATOR)

    def only(self, kept: Flags) -> RowBatch:
        """The same without the rows that are not `kept`."""
        flags = kept.tolist()
        packed = [SEPARATOR.join(itertools.compress(column.split(SEPARATOR), flags)) for column in self.packed]
        return RowBatch(self.lines[kept], self.widths[kept], packed)


class CsvRows(NamedTuple):
    """The rows of a CSV file that are not empty, and the delimiter that was found to separate their cells."""

    #: Each has at least one row.
    batches: list[RowBatch]
    delimiter: str

    @property
    def rows(self) -> Iterator[CsvRow]:
        """Each row by itself, which is slow for a whole file."""
        return itertools.chain.from_iterable(batch.rows() for batch in self.batches)

    def lines(self) -> Array:
        return np.concatenate([batch.lines for batch in self.batches])

    def column(self, number: int) -> TextColumn:
        packed = [batch.packed_column(number) for batch in self.batches]
        return TextColumn(packed, sum(len(batch.lines) for batch in self.batches))

    def from_line(self, line: int) -> CsvRows:
        """The rows that start on this line or a later one."""
        later = [batch for batch in self.batches if batch.lines[-1] >= line]
        return self._replace(batches=[*(batch.only(batch.lines >= line) for batch in later[:1]), *later[1:]])

    def without(self, start: str, is_dropped: Callable[[CsvRow], bool]) -> CsvRows:
        """The rows less those for which `is_dropped` holds. The first cell of any such row must begin with `start`."""
        kept = [
            batch.only(~flags_of(map(is_dropped, batch.rows())))
            if SEPARATOR + start in f"{SEPARATOR}{batch.packed[0]}{SEPARATOR}"
            else batch
            for batch in self.batches
        ]
        return self._replace(batches=[batch for batch in kept if len(batch.lines)])

    def without_copies_of(self, cells: list[str]) -> CsvRows:
        """The rows less those that have just these cells."""
        return self.without(cells[0] + SEPARATOR, lambda row: row.cells == cells)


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
        rows = [row.cells for row in _parsed(path, text, delimiter, _SAMPLED_ROWS).rows]
        anchor = next((number for number, cells in enumerate(rows) if is_anchor(cells)), None)
        widths = Counter(map(len, rows[anchor or 0 :]))
        width = len(rows[anchor]) if anchor is not None else max(widths, key=widths.__getitem__, default=0)
        regularity = widths[width] / max(widths.total(), 1) if width > 1 else 0.0
        return anchor is not None, regularity, width

    parsed = _parsed(path, text, max(delimiters, key=fitness), None)
    if parsed.batches and text.count('"') % 2:
        last = parsed.batches[-1].rows()[-1]
        if any(map(_LINE_END.search, last.cells)):
            raise ConfigError(f"{path}, line {last.line}: a quotation mark is opened and never closed.")
    return parsed


def _decoded(path: str) -> str:
    """A file's text, from UTF-8, UTF-16 or Windows-1252."""
    if url_scheme(path):
        raise ConfigError(
            f"A table must be a local file, unlike {without_secrets(path)}. Download it, or pass a DataFrame."
        )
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


def _parsed(path: str, text: str, delimiter: str, most: int | None) -> CsvRows:
    """Split the text into rows. With `most`, it only tries the delimiter on that many, and ignores errors."""
    reader = csv.reader(itertools.chain.from_iterable(_pieces(text)), delimiter=delimiter, skipinitialspace=True)
    remaining = itertools.islice(reader, most)
    count_type = np.min_scalar_type(-len(text) - 2)
    batches = []
    is_last = False
    while not is_last:
        first_line = reader.line_num + 1
        rows: list[list[str]] = []
        try:
            rows += itertools.islice(remaining, _ROWS_A_BATCH)  # After an error, it has the rows before that.
        except csv.Error as error:
            if most is None:
                line = first_line + sum(map(_line_count, rows))
                raise ConfigError(f"{path}, line {line}: {error}. Is a quotation mark left open?") from None
        is_last = len(rows) < _ROWS_A_BATCH
        if reader.line_num + 1 - first_line == len(rows):
            lines = np.arange(first_line, first_line + len(rows), dtype=count_type)
        else:
            lines = np.cumsum([first_line, *map(_line_count, rows)], dtype=count_type)[:-1]
        if (batch := _packed(rows, lines)) is not None:
            batches.append(batch)
    return CsvRows(batches, delimiter)


def _pieces(text: str) -> Iterator[io.StringIO]:
    """The text in pieces of whole lines. One `StringIO` of it all would take four bytes a character."""
    start = 0
    while start < len(text):
        line_end = _LINE_END.search(text, start + _CHARACTERS_A_PIECE)
        end = line_end.end() if line_end else len(text)
        yield io.StringIO(text[start:end], newline="")
        start = end


def _line_count(cells: Sequence[str]) -> int:
    """How many lines a row takes, since a quoted cell may have several."""
    return 1 + len(_LINE_END.findall(SEPARATOR.join(cells)))


def _packed(rows: list[list[str]], lines: Array) -> RowBatch | None:
    """These rows without the spaces around their cells, and without the empty ones. None if all are empty."""
    columns = [list(map(str.strip, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    packed = list(map(SEPARATOR.join, columns))
    if any("\ufeff" in column for column in packed):
        columns = [[cell.lstrip("\ufeff") for cell in column] for column in columns]
        packed = list(map(SEPARATOR.join, columns))
    batch = RowBatch(lines, np.fromiter(map(len, rows), np.min_scalar_type(len(columns))), packed)
    if any(map(all, columns)):
        return batch
    filled = flags_of(map(any, zip(*columns, strict=True)))
    return batch.only(filled) if filled.any() else None
