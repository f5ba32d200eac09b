"""Printing reports, errors and warnings. Text from a file is never taken for markup or for a terminal's codes."""

from __future__ import annotations

import json
import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tensorgen.errors import Message
from tensorgen.util.text import printable

_PIPE_WIDTH = 10_000
_BAR_WIDTH = 40


class Terminal:
    """The printer of a command's report on standard output: headings, lines, tables and code.

    It escapes what cannot be printed, since names come from files. Nothing is styled or wrapped for a pipe.
    """

    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = _PIPE_WIDTH
        self._nothing_printed = True

    def heading(self, words: str) -> None:
        self._print(Text("" if self._nothing_printed else "\n") + Text(printable(words), "bold"))

    def say(self, *lines: str, style: str = "", indent: int = 2) -> None:
        for line in lines:
            self._print(Padding(Text(printable(line), style), (0, 0, 0, indent), expand=False))

    def section(self, title: str, lines: Sequence[str], most: int | None, flag: str) -> None:
        """Print a heading and up to `most` lines, or nothing if there are none. `flag` is what lists the rest."""
        if lines:
            self.heading(title)
            self.say(*lines[:most])
            if most is not None and len(lines) > most:
                self.say(f"And {len(lines) - most:,} more, which {flag} lists.", style="dim")

    def code(self, source: str) -> None:
        """Print code with no wrapping and no indent, so that it can be pasted."""
        self._console.print(Text(printable(source, "\n"), "cyan"), soft_wrap=True)

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1, bold: int | None = None
    ) -> None:
        """Print a table. The first `left` columns are aligned left and the rest right, and row `bold` stands out."""
        table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(header))
        for number, name in enumerate(header):
            table.add_column(name, justify="left" if number < left else "right", overflow="fold", no_wrap=bool(number))
        for number, row in enumerate(rows):
            table.add_row(*(Text(printable(cell)) for cell in row), style="bold" if number == bold else None)
        self._print(Padding(table, (0, 0, 0, 2), expand=False))

    def bar(self, share: float) -> str:
        """Return a bar of characters for a share between 0 and 1."""
        can_draw_blocks = self._console.is_terminal and self._console.encoding.startswith("utf")
        return ("█" if can_draw_blocks else "#") * round(share * _BAR_WIDTH)

    def _print(self, renderable: Any) -> None:
        """Print without the spaces that rich pads lines with."""
        self._nothing_printed = False
        with self._console.capture() as captured:
            self._console.print(renderable)
        sys.stdout.write(re.sub(r" +$", "", captured.get(), flags=re.MULTILINE))


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report, allow_nan=False))


def complain(message: object) -> None:
    """Print an error or a warning on standard error."""
    text = message.for_terminal if isinstance(message, Message) else str(message)
    print("tensorgen:", printable(text, keep="\n"), file=sys.stderr)


class WarningPrinter(logging.Handler):
    """A logging handler that prints the library's warnings as a command's own."""

    def emit(self, record: logging.LogRecord) -> None:
        complain(record.msg if isinstance(record.msg, Message) else record.getMessage())
