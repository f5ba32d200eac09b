"""Running a command, and turning errors into one message and an exit status."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NoReturn

from tensorgen import ConfigError, TensorgenError
from tensorgen.cli.arguments import parser
from tensorgen.cli.exits import RecipeExited, Terminated
from tensorgen.cli.terminal import WarningPrinter, complain
from tensorgen.errors import message_of

#: Exit statuses. A command that a signal ends gives 128 plus the signal's number, as shells do.
FAULTY_DATA = 1
WRONG_CALL = 2


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` or `sys.argv` names, and return its exit status."""
    try:
        options = parser().parse_args(arguments)
        with _as_a_program():
            status: int = importlib.import_module(f"tensorgen.cli.{options.command}").run(options)
            sys.stdout.flush()
    except RecipeExited as ending:
        complain(ending)
        return ending.status or WRONG_CALL
    except TensorgenError as error:
        complain(message_of(error))
        return WRONG_CALL if isinstance(error, ConfigError) else FAULTY_DATA
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As with `| head`. Python would complain once more as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status


@contextlib.contextmanager
def _as_a_program() -> Iterator[None]:
    """Set the process up for a command: warnings go to stderr, any name can be printed, and SIGTERM acts as Ctrl-C."""

    def stop(number: int, _: object) -> NoReturn:
        raise Terminated(128 + number)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("tensorgen")
    handler = WarningPrinter(logging.WARNING)
    with contextlib.ExitStack() as stack:
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        stack.callback(logger.setLevel, logger.level)
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, stop)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield
