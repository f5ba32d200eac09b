"""The parser of the command line: every command, with its flags and its help."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

from tensorgen import ConfigError, __version__
from tensorgen.util.sizes import parse_size


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises ConfigError in place of exiting, so that `main` reports it like any other."""

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def _number(parse: Callable[[str], Any], least: float, description: str) -> Callable[[str], Any]:
    """Return an argparse type for a finite number of at least `least`. A refusal says that it is not `description`."""

    def convert(text: str) -> Any:
        with contextlib.suppress(ValueError):
            value = parse(text)
            if least <= value < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {description}")

    return convert


_count = _number(int, 0, "a whole number, 0 or more")
_positive = _number(float, 1e-6, "a number above 0")
_size = _number(lambda text: parse_size("", text), 1, "a size such as 512MiB")
_size_or_zero = _number(lambda text: parse_size("", text), 0, "a size such as 512KiB or 8GiB")


def _storage_options(text: str) -> list[tuple[str, Any]]:
    """The argparse type of a JSON object, or of one KEY=VALUE. A refusal does not repeat what may be a secret."""
    if text.lstrip().startswith("{"):
        try:
            return list(json.loads(text).items())
        except json.JSONDecodeError as error:
            raise argparse.ArgumentTypeError(f"it is not valid JSON, at character {error.pos + 1}") from None
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("it must be KEY=VALUE, as in region=eu-west-1, or a JSON object")
    return [(key, {"true": True, "false": False}.get(value.lower(), value))]


def parser() -> argparse.ArgumentParser:
    main_parser = _Parser(
        prog="tensorgen",
        description="Feed training loops from HDF5 files.",
        epilog="example: tensorgen profile shards/ --step-ms 20",
    )
    main_parser.add_argument("--version", action="version", version=f"tensorgen {__version__}")
    commands = main_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, examples: list[str], *, reads: bool = True) -> Any:
        """Add a command. With `reads`, it gets the arguments that name data, and `--json`."""
        title = "examples:" if len(examples) > 1 else "example:"
        example_lines = [f"  tensorgen {name} {example}".rstrip() for example in examples]
        subparser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog="\n".join([title, *example_lines]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        if reads:
            _add_data(subparser)
        return subparser

    inspect = command("inspect", "show what the files hold, and a call that loads them", ["shards/", "a.h5 --all"])
    inspect.add_argument("--all", action="store_true", help="list every dataset, however many there are")
    _add_framework(inspect)

    check = command("check", "read every sample, and list all that is wrong", ["shards/", "recipe.py:train --json"])
    check.add_argument("--all", action="store_true", help="list every file and field, however many there are")
    check.add_argument("--workers", type=_count, metavar="N", help="worker processes (default: one a core)")

    examples = ["shards/ --step-ms 20", "recipe.py:train --workers 0,2,8 --html profile.html"]
    _add_profile(command("profile", "say what holds the loader back, and what to change", examples))
    examples = ["cohort/ --output shards/", "recipe.py:train --output shards/ --compression gzip"]
    _add_repack(command("repack", "write the samples again, as shuffled and well-chunked shards", examples))
    examples = ["shards/ --key server.key", "recipe.py:train --bind tcp://0.0.0.0:7450 --key server.key --workers 32"]
    _add_serve(command("serve", "serve batches to trainers on this machine or on others", examples, reads=False))
    devices = command("devices", "say which frameworks have a GPU, and why the others have none", [""], reads=False)
    devices.add_argument("--json", action="store_true", help="print the report as JSON")
    command("demo", "train a small Keras model on synthetic shards", [""], reads=False)
    return main_parser


def _add_data(command: Any, *, with_json: bool = True) -> None:
    """Add the arguments that say which samples to read, which `CommandInput` takes."""
    command.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="files, folders, globs or URLs; or recipe.py:function, for a function that returns a loader or Samples",
    )
    command.add_argument("--inputs", nargs="+", action="extend", metavar="NAME", help="the datasets that are inputs")
    command.add_argument("--outputs", nargs="+", action="extend", metavar="NAME", help="the datasets that are outputs")
    layouts = command.add_mutually_exclusive_group()
    layouts.add_argument("--layout", choices=["auto", "rows", "files"], default="auto", help="what a sample is")
    layouts.add_argument("--groups", metavar="GROUP", help="each child of this group is a sample")
    command.add_argument(
        "--storage-options",
        type=_storage_options,
        action="extend",
        metavar="KEY=VALUE",
        help="for URLs, such as an endpoint or a region; repeat it, or give a JSON object",
    )
    if with_json:
        command.add_argument("--json", action="store_true", help="print the report as JSON")


def _add_reading(command: Any) -> None:
    """Add the arguments that say how bytes are fetched, which `with_reading_flags` applies."""
    command.add_argument(
        "--read-size",
        type=_size_or_zero,
        metavar="SIZE",
        help="what one read should fetch (default: the recipe's, or 0 for local files and 1MiB for URLs)",
    )
    command.add_argument("--disk-cache", metavar="DIR", help="a local folder that keeps what is fetched from URLs")
    command.add_argument(
        "--disk-cache-size", type=_size, metavar="SIZE", help="the disk cache's limit (default: 64GiB)"
    )


def _add_framework(command: Any) -> None:
    command.add_argument(
        "--framework",
        choices=["keras", "torch", "jax", "tensorflow", "numpy"],
        help="the framework to print the call for (default: one that is installed)",
    )


def _add_serve(command: Any) -> None:
    _add_data(command, with_json=False)
    address = "tcp://127.0.0.1:7450"
    command.add_argument(
        "--bind",
        default=address,
        metavar="ADDRESS",
        help=f"tcp://HOST:PORT, where port 0 is any free one, or ipc://PATH (default: {address})",
    )
    command.add_argument(
        "--key",
        metavar="FILE",
        help="the server's key file, which TCP needs. If it is missing, it is made, with FILE.client for the clients",
    )
    command.add_argument("--workers", type=_count, metavar="N", help="worker processes (default: one a core)")
    command.add_argument(
        "--memory",
        type=_size,
        metavar="SIZE",
        help="the most memory for the cache and all clients (default: half of the machine's)",
    )
    command.add_argument(
        "--shuffle-buffer",
        type=_size,
        metavar="SIZE",
        help="memory for each client's shuffle (default: the recipe's, or 1GiB)",
    )
    command.add_argument(
        "--cache-size",
        type=_size_or_zero,
        metavar="SIZE",
        help="memory for decoded samples, which all clients share (default: the recipe's, or 0)",
    )
    command.add_argument(
        "--on-error", choices=["raise", "skip", "replace"], help="what to do with a faulty sample (default: raise)"
    )
    _add_reading(command)


def _add_profile(command: Any) -> None:
    command.add_argument(
        "--workers",
        type=lambda text: [_count(count) for count in text.split(",")],
        metavar="N,N",
        help="the numbers of workers to try (default: chosen from the cores and the results)",
    )
    command.add_argument(
        "--seconds", type=_positive, default=20.0, metavar="S", help="about how long to run (default: 20)"
    )
    command.add_argument(
        "--batch-size",
        type=_number(int, 1, "a whole number above 0"),
        metavar="N",
        help="samples in a batch (default: the recipe's, or 32)",
    )
    command.add_argument("--step-ms", type=_positive, metavar="MS", help="how long the trainer takes for a batch")
    command.add_argument("--cold", action="store_true", help="drop the files from the page cache before each trial")
    command.add_argument("--baseline", action="store_true", help="time a plain h5py loop as well")
    command.add_argument("--compare", metavar="BEFORE.json", help="show the change from an earlier --json")
    command.add_argument("--html", metavar="FILE", help="write a page with charts")
    _add_reading(command)


def _add_repack(command: Any) -> None:
    _add_framework(command)
    command.add_argument("--output", required=True, metavar="DIR", help="a folder with no HDF5 file in it")
    command.add_argument(
        "--compression",
        choices=["auto", "none", "gzip", "lzf"],
        default="auto",
        help="none writes contiguous datasets (default: auto, which is gzip if the largest field is compressed)",
    )
    command.add_argument(
        "--shard-size",
        type=_size,
        default="256MiB",
        metavar="SIZE",
        help="the size of a shard before compression (default: 256MiB)",
    )
    command.add_argument(
        "--shuffle-buffer",
        type=_size,
        default="1GiB",
        metavar="SIZE",
        help="memory for shuffling, as for a loader (default: 1GiB)",
    )
    command.add_argument("--seed", type=_count, default=0, metavar="N", help="sets the order (default: 0)")
    command.add_argument(
        "--on-error",
        choices=["raise", "skip"],
        default="raise",
        help="what to do with a faulty sample (default: raise)",
    )
    command.add_argument("--workers", type=_count, metavar="N", help="worker processes (default: one a core)")
