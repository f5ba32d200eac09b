"""The two ways in which a command is told to end: by a signal, or by its recipe."""

from __future__ import annotations

from tensorgen.errors import TensorgenError


class Terminated(SystemExit):
    """The exit that SIGTERM raises in a command."""


class RecipeExited(TensorgenError):
    """The error for a recipe that calls `sys.exit`. `status` is what Python would have ended with."""

    def __init__(self, where: str, code: object) -> None:
        super().__init__(f"{where}: the recipe called sys.exit({'' if code is None else repr(code)}).")
        self.status = 0 if code is None else code % 256 if isinstance(code, int) else 1
