"""Waiting for tasks, with a progress bar where somebody is watching."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


class ProgressBar:
    """A bar that appears only once a wait has grown long, on a terminal or in a notebook, and then vanishes.

    `measure` gives the work done and the whole of it. It is called only when the bar is drawn.
    """

    def __init__(self, label: str, measure: Callable[[], tuple[int, int]]) -> None:
        self._label = label
        self._measure = measure
        self._due = time.monotonic() + _DELAY_SECONDS
        self._display: Progress | None = None

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        if self._display is not None:
            self._display.stop()

    def tick(self) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _REDRAW_SECONDS
        done, total = self._measure()
        if self._display is None and done < total:
            self._display = self._open()
        if self._display is not None:
            self._display.update(self._display.task_ids[0], completed=done, total=total, refresh=True)

    def _open(self) -> Progress | None:
        on_terminal = sys.stderr is not None and sys.stderr.isatty()
        if not on_terminal and "ipykernel" not in sys.modules:
            return None
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        if not (on_terminal or console.is_jupyter):  # A plain program may import ipykernel too.
            return None
        display = Progress(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        display.add_task(self._label)
        display.start()
        return display
