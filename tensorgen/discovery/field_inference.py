"""Choosing the inputs and outputs where a file leaves no doubt of them, and otherwise saying what it holds."""

from __future__ import annotations

import difflib
import logging
import math
import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from tensorgen.errors import ConfigError, Message
from tensorgen.faults import FaultKind
from tensorgen.hdf5.catalog import Catalog, CatalogEntry, Role
from tensorgen.hdf5.index import DatasetKey

logger = logging.getLogger("tensorgen")

_LISTED = 30
_INPUT_WORDS = {"data", "image", "images"}
_OUTPUT_WORDS = {"label", "labels", "target", "targets"}
_LABEL_HINT = re.compile("label|target|class|action", re.IGNORECASE)
_HELD_OUT = re.compile("(?<![a-z])(test(ing)?|val(id(ation)?)?|dev|eval)(?![a-z])", re.IGNORECASE)


def is_held_out(name: str) -> bool:
    """Whether a dataset is named as one for testing or validation."""
    return bool(_HELD_OUT.search(name))


def is_pair(inputs: str, outputs: str) -> bool:
    """Whether two datasets are named as an input and its label usually are."""
    folder, first = posixpath.split(inputs.lower())
    other_folder, second = posixpath.split(outputs.lower())
    if folder != other_folder:
        return False
    if first in _INPUT_WORDS:
        return second in _OUTPUT_WORDS
    return (first == "x" or first.endswith("_x")) and second == first[:-1] + "y"


def _role(name: str) -> str | None:
    """Whether a dataset is named like an "input", like an "output", or like neither."""
    word = posixpath.basename(name).lower()
    if word in _INPUT_WORDS or re.fullmatch(r"(.*_)?x", word):
        return "input"
    return "output" if word in _OUTPUT_WORDS or re.fullmatch(r"(.*_)?y", word) else None


def infer_fields(catalog: Catalog) -> tuple[str, str | None]:
    """A shard's only dataset, or its only input and output by name. Otherwise raises, with a suggestion.

    What does not open counts too, so that no other dataset takes its place. If it is chosen, the scan gives its fault.
    Dimensions and coordinates are never chosen.
    """
    data = catalog._replace(entries=[entry for entry in catalog.entries if entry.is_data])
    names = [entry.name for entry in data.entries] + [entry.name for entry in data.unopened]
    inputs, outputs = ([name for name in names if _role(name) == role] for role in ("input", "output"))
    is_alone = len(names) == 1 or _is_clearly_the_input(data)
    if catalog.complete and is_alone and not _labelling_coordinates(catalog, names[0]):
        return names[0], None
    if catalog.complete and len(inputs) == len(outputs) == 1 and is_pair(inputs[0], outputs[0]):
        return inputs[0], outputs[0]
    if not names and catalog.entries:
        raise ConfigError(f"There is no data, only dimensions. To read one all the same, name it. {listing(catalog)}")
    if not names:
        raise ConfigError(f"{catalog.path} holds no datasets.")
    inputs.sort(key=is_held_out)
    pair = next(((x, y) for x in inputs[:_LISTED] for y in outputs if is_pair(x, y)), None) or guess_fields(catalog)
    raise _fields_not_named(catalog, dict(zip(("inputs", "outputs"), pair, strict=False)))


def _labelling_coordinates(catalog: Catalog, inputs: str) -> list[CatalogEntry]:
    """The dimensions and coordinates that are named as labels are, and so may be the outputs."""
    return [
        entry
        for entry in catalog.entries
        if entry.role in (Role.DIMENSION, Role.COORDINATES)
        and (is_pair(inputs, entry.name) or posixpath.basename(entry.name).lower() in _OUTPUT_WORDS)
    ]


def _is_clearly_the_input(catalog: Catalog) -> bool:
    """Whether just one dataset opens, and neither its name nor those of the others suggest that a field is lost."""
    if len(catalog.entries) != 1:
        return False
    name = catalog.entries[0].name
    names = [name, *(other.name for other in catalog.unopened)]
    if any(_role(each) == "output" or _LABEL_HINT.search(each) for each in names):
        return False
    are_stray_links = all(
        other.cause.kind is FaultKind.NOT_FOLLOWED and not _role(other.name) for other in catalog.unopened
    )
    return _role(name) == "input" or are_stray_links


def warn_of_unopened(catalog: Catalog) -> None:
    """Warn if a shard's one dataset has been taken as the input, though something beside it does not open."""
    names = [entry.name for entry in catalog.entries if entry.is_data]
    if names and catalog.unopened:
        name, other = names[0], catalog.unopened[0]
        logger.warning(
            "%r is taken as the input, but %s also has %r, and %s. Pass inputs=%r if that is meant.",
            name,
            catalog.path,
            other.name,
            other.cause,
            name,
        )


def _fields_not_named(catalog: Catalog, guessed: dict[str, str]) -> ConfigError:
    """The error that asks for the fields, worded both for Python and for the command line."""
    repeats = Counter(posixpath.basename(entry.name) for entry in catalog.entries if "/" in entry.name)

    def text(example: str, groups: str) -> str:
        lines = [f"Say which datasets are the inputs and the outputs. {listing(catalog)}", f"For example: {example}"]
        if max(repeats.values(), default=0) > 2 and "encoding-type" not in catalog.attributes:
            lines.append(f"If each of its groups is a sample, pass {groups}.")
        return "\n".join(lines)

    arguments = ", ".join(f"{argument}={name!r}" for argument, name in guessed.items())
    flags = " ".join(f"--{argument} {name!r}" for argument, name in guessed.items())
    in_python = text(f"TensorGenerator(paths, {arguments})", "layout=Groups(...)")
    return ConfigError(Message(in_python, with_flags=text(flags, "--groups GROUP")))


def guess_fields(catalog: Catalog) -> list[str]:
    """Guess an input and an output: the widest dataset and, of those that could be its labels, the narrowest."""

    def width(entry: CatalogEntry) -> tuple[int, ...]:
        """Orders datasets by rank, then by the values in a row, with booleans below other types."""
        return len(entry.shape or ()), math.prod((entry.shape or ())[1:]), entry.dtype != "bool"

    data = [entry for entry in catalog.entries if entry.is_data]
    entries = [
        entry for entry in data if not entry.dtype.startswith(("object", "text", "bytes")) and entry.shape is not None
    ]
    entries = entries or data or [CatalogEntry(entry.name, None, "") for entry in catalog.unopened]
    widest = max(entries, key=lambda entry: (width(entry), not is_held_out(entry.name)))
    others = [entry for entry in entries if entry is not widest] + _labelling_coordinates(catalog, widest.name)
    others = [entry for entry in others if (entry.shape or ())[:1] in ((), (widest.shape or ())[:1])] or others
    others.sort(key=lambda entry: is_held_out(entry.name) != is_held_out(widest.name))
    others.sort(key=lambda entry: (not _LABEL_HINT.search(entry.name), width(entry)[:2]))
    return [widest.name, *(entry.name for entry in others[:1])]


def listing(catalog: Catalog) -> str:
    """The lines of a message that show a shard's first datasets, with their shapes and types."""
    shown = catalog.entries[:_LISTED]
    width = max((len(entry.name) for entry in shown), default=0)
    lines = [f"  {entry.name:{width}}  {entry.shape}  {entry.dtype}  {entry.role.value}".rstrip() for entry in shown]
    if len(catalog.entries) > len(shown):
        lines.append(f"  and {'' if catalog.complete else 'over '}{len(catalog.entries) - len(shown):,} more")
    lines += [f"  {entry.name:{width}}  {entry.cause}" for entry in catalog.unopened[:_LISTED]]
    return "\n".join([f"{catalog.path} holds:", *lines])


def no_such_dataset(dataset_key: DatasetKey, catalog: Catalog) -> ConfigError:
    """The error for a dataset or an attribute that no file has, with what may have been meant."""
    name = dataset_key.path
    names = [entry.name for entry in catalog.entries]
    if dataset_key.attribute is not None:
        has = f" {catalog.path} has {_quoted(catalog.attributes[:_LISTED]) or 'none'}." if name == "." else ""
        owner = "" if name == "." else f" on {name!r}"
        return ConfigError(f"No file has an attribute {dataset_key.attribute!r}{owner}.{has}")
    if name == ".":
        return ConfigError(f"Each sample is a group, so name the datasets in it. {listing(catalog)}")
    if refused := [entry for entry in catalog.unopened if entry.name == name and entry.cause.kind is FaultKind.ABSENT]:
        return ConfigError(f"No file has a value for {name!r}. In {catalog.path}, {refused[0].cause}.")
    if any(entry.name.startswith(name + "/") for entry in (*catalog.entries, *catalog.stored)):
        return ConfigError(f"{name!r} is a group, not a dataset. {_what_to_read_in(name, catalog)}")
    near = _near(name, names)
    hint = f" Did you mean {_quoted(near, ' or ')}?" if near else ""
    return ConfigError(f"No file has a dataset {name!r}.{hint} {listing(catalog)}")


def _what_to_read_in(group: str, catalog: Catalog) -> str:
    """The advice for a path that leads to a group. It names `first=True` only where any child could stand for it."""
    below = group + "/"
    children = [entry for entry in catalog.entries if entry.name.startswith(below)]
    if any(posixpath.basename(entry.name) == "indptr" for entry in children):
        return "It seems to hold a sparse matrix, but does not give its shape and its format as anndata and 10x do."
    refused = [entry for entry in catalog.unopened if entry.name.startswith(below)]
    names = [entry.name for entry in children if entry.is_data]
    is_table = any(table == group or table.startswith(below) for table in catalog.tables)
    is_plain = all(entry.role is Role.DATA for entry in children) and not is_table
    if names and is_plain and all(entry.cause.kind is FaultKind.NOT_FOLLOWED for entry in refused):
        return f"It holds {_quoted(names[:8])}. For the first of them in each file, pass Field({group!r}, first=True)."
    if names:
        return f"Name what is to be read in it: {_quoted(names[:_LISTED])}{', ...' if names[_LISTED:] else '.'}"
    if refused:
        return f"It holds {refused[0].name!r}, and {refused[0].cause}."
    return f"It holds no data of its own. {listing(catalog)}"


def _near(name: str, names: Sequence[str]) -> list[str]:
    """Up to three names that resemble this one, as whole paths or in their last elements."""

    def likeness(other: str) -> float:
        pairs = (name, other), (posixpath.basename(name), posixpath.basename(other))
        whole, last = (difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio() for a, b in pairs)
        return max(whole, last * 0.95)

    ranked = sorted(((likeness(other), other) for other in names), key=lambda pair: -pair[0])
    return [other for score, other in ranked[:3] if score >= 0.55]


def _quoted(names: Sequence[str], separator: str = ", ") -> str:
    return separator.join(map(repr, names))
