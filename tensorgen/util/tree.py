"""Nested tuples and dicts, as a template with numbered leaves and a flat list of what goes in them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Template: TypeAlias = "int | tuple[Template, ...] | dict[Any, Template]"
LeafPath: TypeAlias = tuple[Any, ...]


def flatten(value: Any, leaves: list[Any]) -> Template:
    """The template of `value`, whose leaves are appended to `leaves`. A list counts as a tuple."""
    if isinstance(value, tuple | list):
        return tuple(flatten(member, leaves) for member in value)
    if isinstance(value, Mapping):
        return {key: flatten(member, leaves) for key, member in value.items()}
    leaves.append(value)
    return len(leaves) - 1


def build(template: Template, leaves: Sequence[Any]) -> Any:
    if isinstance(template, int):
        return leaves[template]
    if isinstance(template, tuple):
        return tuple([build(member, leaves) for member in template])
    return {key: build(member, leaves) for key, member in template.items()}


def leaves_of(template: Template, value: Any) -> list[Any]:
    """The leaves of a value with this structure, in the template's order whatever the order of its keys."""
    if isinstance(template, int):
        return [value]
    members = enumerate(template) if isinstance(template, tuple) else template.items()
    return [leaf for key, member in members for leaf in leaves_of(member, value[key])]


def keyed_leaves(value: Any, key: LeafPath = ()) -> Iterator[tuple[LeafPath, Any]]:
    """Each leaf, with the indices and keys that lead to it."""
    if isinstance(value, tuple | list | Mapping):
        for step, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from keyed_leaves(member, (*key, step))
    else:
        yield key, value


def leaf_path_text(key: LeafPath) -> str:
    return "batch" + "".join(f"[{step!r}]" for step in key)
