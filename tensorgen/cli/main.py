"""Parsing the command line, and turning errors into exit statuses."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from tensorgen import ConfigError, TensorgenError, __version__

FAULTY_DATA, WRONG_CALL, INTERRUPTED = 1, 2, 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tensorgen", description="Feed training loops from HDF5 files.")
    parser.add_argument("--version", action="version", version=f"tensorgen {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser(
        "demo",
        help="train a small Keras model on synthetic shards",
        description="Write synthetic heartbeats to a temporary folder, train a Keras model on them, "
        "and print the loader's statistics.",
        epilog="example: tensorgen demo",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    _parser().parse_args(arguments)
    try:
        from tensorgen.cli.demo import run_demo

        run_demo()
    except TensorgenError as error:
        print(f"tensorgen: {error}", file=sys.stderr)
        return WRONG_CALL if isinstance(error, ConfigError) else FAULTY_DATA
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0
