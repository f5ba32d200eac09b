"""Nested tuples and dicts, as a template with numbered leaves and a flat list of what goes in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Template: TypeAlias = "int | tuple[Template, ...] | dict[Any, Template]"
LeafPath: TypeAlias = tuple[Any, ...]


def flatten(value: Any, leaves: list[Any]) -> Template:
    """The template of `value`, whose leaves are appended to `leaves`. A list counts as a tuple."""
    if isinstance(value, tuple | list):
        return tuple(flatten(child, leaves) for child in value)
    if isinstance(value, Mapping):
        return {key: flatten(child, leaves) for key, child in value.items()}
    leaves.append(value)
    return len(leaves) - 1


def build(template: Template, leaves: Sequence[Any]) -> Any:
    """The value with this structure and these leaves."""
    if isinstance(template, int):
        return leaves[template]
    if isinstance(template, tuple):
        return tuple([build(child, leaves) for child in template])
    return {key: build(child, leaves) for key, child in template.items()}


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """The value with each leaf changed. A list becomes a tuple."""
    if isinstance(value, tuple | list):
        return tuple([mapped(change, child) for child in value])
    if isinstance(value, dict):
        return {key: mapped(change, child) for key, child in value.items()}
    return change(value)


def leaves_of(template: Template, value: Any) -> list[Any]:
    """The leaves of a value with this structure, in the template's order whatever the order of its keys."""
    if isinstance(template, int):
        return [value]
    children = enumerate(template) if isinstance(template, tuple) else template.items()
    return [leaf for key, child in children for leaf in leaves_of(child, value[key])]


def keyed_leaves(value: Any, key: LeafPath = ()) -> Iterator[tuple[LeafPath, Any]]:
    """Each leaf, with the indices and keys that lead to it."""
    if isinstance(value, tuple | list | Mapping):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
        for step, child in children:
            yield from keyed_leaves(child, (*key, step))
    else:
        yield key, value


def leaf_path_text(key: LeafPath) -> str:
    return "batch" + "".join(f"[{step!r}]" for step in key)
