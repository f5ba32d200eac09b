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


def without_traceback(message: str) -> str:
    """A worker's traceback gives way to the line that raised."""
    head, found, trace = message.partition("\nTraceback (most recent call last):")
    places = re.findall(r'File "(.*)", line (\d+)', trace)
    return f"{head} ({':'.join(places[-1])})" if found and places else head


def in_terms_of_flags(message: str) -> str:
    """A message for a loader's caller, as one for a command's."""
    message = re.sub(r'layout="(\w+)"', r"--layout \1", message).replace("layout=Groups(...)", "--groups GROUP")
    example = r"TensorGenerator\(paths, inputs=(.+?)(?:, outputs=(.+))?\)$"
    return re.sub(example, lambda m: f"--inputs {m[1]}" + f" --outputs {m[2]}" * bool(m[2]), message, flags=re.M)


def complain(message: str) -> None:
    print(f"tensorgen: {printable(without_traceback(message), chr(10))}", file=sys.stderr)


class WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage().replace("stats.errors", "`tensorgen check`")
        complain(message.replace("are counted in stats, and not logged", "are not shown"))
