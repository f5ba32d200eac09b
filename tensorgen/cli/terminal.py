"""Printing. Whatever came from a file stays text, and nothing is styled or wrapped for a pipe."""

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
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = _PIPE_WIDTH
        self._fresh = True

    def heading(self, words: str) -> None:
        self._print(Text("" if self._fresh else "\n") + Text(printable(words), "bold"))

    def say(self, *lines: str, style: str = "", indent: int = 2) -> None:
        for line in lines:
            self._print(Padding(Text(printable(line), style), (0, 0, 0, indent), expand=False))

    def section(self, title: str, lines: Sequence[str], most: int | None, flag: str) -> None:
        """Nothing, if there are no lines. `flag` is what lists those past `most`."""
        if lines:
            self.heading(title)
            self.say(*lines[:most])
            if most is not None and len(lines) > most:
                self.say(f"And {len(lines) - most:,} more, which {flag} lists.", style="dim")

    def code(self, source: str) -> None:
        """Never wrapped or indented, so that it can be pasted."""
        self._console.print(Text(printable(source, "\n"), "cyan"), soft_wrap=True)

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1, bold: int | None = None
    ) -> None:
        """The first `left` columns are words, and the rest figures."""
        table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(header))
        for number, name in enumerate(header):
            table.add_column(name, justify="left" if number < left else "right", overflow="fold", no_wrap=bool(number))
        for number, row in enumerate(rows):
            table.add_row(*(Text(printable(cell)) for cell in row), style="bold" if number == bold else None)
        self._print(Padding(table, (0, 0, 0, 2), expand=False))

    def bar(self, share: float) -> str:
        drawn = self._console.is_terminal and self._console.encoding.startswith("utf")
        return ("█" if drawn else "#") * round(share * _BAR_WIDTH)

    def _print(self, thing: Any) -> None:
        self._fresh = False
        with self._console.capture() as captured:
            self._console.print(thing)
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
