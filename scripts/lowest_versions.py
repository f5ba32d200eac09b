"""Prints the lowest versions that setup.cfg allows, as a constraints file for pip. With --python, prints Python's."""

from __future__ import annotations

import configparser
import re
import sys
from pathlib import Path

SETUP = Path(__file__).parents[1] / "setup.cfg"


def lowest_python(setup: configparser.ConfigParser) -> str:
    return setup["options"]["python_requires"].removeprefix(">=")


def lowest_versions(setup: configparser.ConfigParser) -> list[str]:
    """A pin for each requirement that has a minimum. Extras that disagree give two, which pip refuses."""
    lists = [setup["options"]["install_requires"], *setup["options.extras_require"].values()]
    minimums = re.findall(r"^([\w.-]+)\s*>=\s*([\w.]+)", "\n".join(lists), re.MULTILINE)
    return sorted({f"{name}=={version}" for name, version in minimums})


def main() -> None:
    setup = configparser.ConfigParser()
    setup.read(SETUP)
    print(lowest_python(setup) if sys.argv[1:] == ["--python"] else "\n".join(lowest_versions(setup)))


if __name__ == "__main__":
    main()
