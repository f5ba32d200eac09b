#!/usr/bin/env python3
"""Write docs/reference from the docstrings and the commands' help, as plain Markdown. A test keeps it current."""

from __future__ import annotations

import argparse
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import griffe

import tensorgen
from tensorgen import ops, testing
from tensorgen.cli.arguments import parser
from tensorgen.fields.summary import Summary
from tensorgen.pipeline.stats import Stats
from tensorgen.testing.files import Written

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_NOTICE = "<!-- scripts/write_reference.py writes this page. Edit the docstrings, and run that. -->"
_LINE_LENGTH = 88
#: Special methods, as a program calls them.
_SPECIAL_METHODS = {"__len__": "len({})", "__iter__": "iter({})", "__getitem__": "{}[index]"}
#: Members that are there for Keras or for the package itself.
_INTERNAL_MEMBERS = {"num_batches", "divides_shards"}


def _named(module: Any, *names: str) -> dict[str, Any]:
    prefix = "" if module is tensorgen else module.__name__.removeprefix("tensorgen.") + "."
    return {prefix + name: getattr(module, name) for name in names or module.__all__}


def documented_names() -> dict[tuple[str, str], dict[str, Any]]:
    """For each page's file and title, the things on it by the names that they are shown under."""
    errors = "TensorgenError", "ConfigError", "DataError", "WorkerError", "WorkerTimeout", "DeviceError"
    return {
        ("loader.md", "Loader"): _named(tensorgen, "Loader", "connect") | {"Stats": Stats, "Summary": Summary},
        ("field.md", "Field"): _named(tensorgen, "Field"),
        ("samples.md", "Samples and layouts"): _named(tensorgen, "Samples", "Groups", "Windows", "Patches"),
        ("keras.md", "Keras"): _named(tensorgen, "TensorGenerator", "predict"),
        ("ops.md", "Augmentations"): _named(tensorgen, "ops")
        | _named(ops)
        | _named(tensorgen, "mixup", "siamese_pairs"),
        ("devices.md", "Devices"): _named(tensorgen, "get_device", "Device"),
        ("errors.md", "Errors"): _named(tensorgen, *errors),
        ("testing.md", "Testing"): {"testing": testing} | _named(testing) | {"Written": Written},
    }


def pages() -> dict[str, str]:
    """The text of each page, by its file's name."""
    blocks = {
        file: [f"# {title}", *(block for name, thing in things.items() for block in _entry(name, thing))]
        for (file, title), things in documented_names().items()
    }
    blocks["commands.md"] = ["# Commands", *_commands()]
    return {file: "\n\n".join([*page, _NOTICE]) + "\n" for file, page in blocks.items()}


def _entry(name: str, thing: Any) -> Iterator[str]:
    yield f"## `{name}`"
    if inspect.ismodule(thing):
        yield from _docstring(thing, {})
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"Derives from {' and '.join(f'`{base.__name__}`' for base in thing.__bases__)}."
        yield from _docstring(thing, {})
    else:
        parameters = inspect.signature(thing).parameters
        if thing not in (Stats, Summary, Written):  # Programs are given these, and never make them.
            yield _call(name, parameters)
        yield from _docstring(thing, parameters)
        if inspect.isclass(thing) and not name.startswith("ops."):
            yield from _members(thing)


def _members(owner: type) -> Iterator[str]:
    instance = "generator" if owner is tensorgen.TensorGenerator else owner.__name__.lower()
    for name, member in vars(owner).items():
        is_public = name in _SPECIAL_METHODS or not (name.startswith("_") or name in _INTERNAL_MEMBERS)
        if not (is_public and (isinstance(member, property | classmethod) or inspect.isfunction(member))):
            continue
        if not member.__doc__:  # It only overrides a member of its base.
            continue
        receiver = owner.__name__ if isinstance(member, classmethod) else instance
        title = _SPECIAL_METHODS.get(name, f"{{}}.{name}").format(receiver)
        yield f"### `{title}`"
        parameters: dict[str, inspect.Parameter] = {}
        if not isinstance(member, property) and name not in _SPECIAL_METHODS:
            parameters = dict(inspect.signature(getattr(owner, name)).parameters)
            parameters.pop("self", None)
            yield _call(title, parameters)
        yield from _docstring(member, parameters)


def _call(name: str, parameters: Mapping[str, inspect.Parameter]) -> str:
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters.values()])
    return _fenced("python", textwrap.fill(f"{name}{signature}", _LINE_LENGTH, subsequent_indent="    "))


def _docstring(thing: Any, parameters: Mapping[str, inspect.Parameter]) -> Iterator[str]:
    for section in griffe.Docstring(inspect.cleandoc(thing.__doc__)).parse("google", warnings=False):
        if isinstance(section, griffe.DocstringSectionParameters):
            rows = [(f"`{each.name}`", _default(parameters[each.name]), each.description) for each in section.value]
            yield _table(("Argument", "Default", "Meaning"), rows)
        elif isinstance(section, griffe.DocstringSectionAttributes):
            yield _table(("Attribute", "Meaning"), [(f"`{each.name}`", each.description) for each in section.value])
        else:
            for paragraph in section.value.split("\n\n"):
                yield _fenced("pycon", paragraph) if paragraph.startswith(">>>") else paragraph


def _default(parameter: inspect.Parameter) -> str:
    return "" if parameter.default is parameter.empty else f"`{parameter.default!r}`"


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("\n", " ") for cell in line) + " |" for line in lines)


def _fenced(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def _commands() -> Iterator[str]:
    (commands,) = (action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        yield f"## `tensorgen {name}`"
        yield command.description
        rows = [
            (f"`{_option(action)}`", action.help)
            for action in command._actions
            if not isinstance(action, argparse._HelpAction)
        ]
        if rows:
            yield _table(("Argument", "Meaning"), rows)
        yield _fenced("sh", textwrap.dedent(command.epilog.partition("\n")[2]))


def _option(action: argparse.Action) -> str:
    value = "{" + ",".join(action.choices) + "}" if action.choices else action.metavar
    words = [*action.option_strings, value, "..." if action.nargs == "+" else None]
    return " ".join(str(word) for word in words if word)


def main() -> None:
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
