"""The names behind a field's columns or codes, and the check that the sources of a mix agree on them."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, Literal, NamedTuple

from tensorgen.errors import ConfigError

logger = logging.getLogger("tensorgen")

_CURES = {
    "column": "To match by name, give each source the same list as features=",
    "code": "To match by name, give each source the same list of names as classes=, or pass dtype=str",
}


class NumberedNames(NamedTuple):
    """What the files call each column that a field delivers, or each code."""

    kind: Literal["column", "code"]
    numbers: Sequence[int]
    names: tuple[Any, ...]
    #: Whether a difference is an error. Where a plain dataset is read as it is stored, it only draws a warning.
    must_agree: bool = False
    #: Whether the user listed them. Two such lists may differ, since the user has said which columns go together.
    are_listed: bool = False

    @classmethod
    def of_columns(cls, names: Iterable[str], *, must_agree: bool, are_listed: bool = False) -> NumberedNames:
        shared = tuple(map(sys.intern, names))  # Hundreds of sources may each list the same genes.
        return cls("column", range(len(shared)), shared, must_agree, are_listed)

    @classmethod
    def of_codes(cls, names: dict[int, Any]) -> NumberedNames:
        return cls("code", tuple(names), tuple(names.values()))


def check_agreement(field_name: str, sources: Sequence[NumberedNames]) -> None:
    """Raise or warn if a field's columns or codes stand for other things in one source of a mix than in another."""
    distinct = [each for number, each in enumerate(sources) if each not in sources[:number]]
    warning = None
    for one, other in combinations(distinct, 2):
        if (difference := _first_difference(one, other)) is None:
            continue
        message = (
            f"The sources of a mix differ in the {one.kind}s of {field_name!r}: {difference}. "
            f"{_CURES[one.kind]}. If they are meant to go together as they are, pass decode=False."
        )
        if one.must_agree or other.must_agree:
            raise ConfigError(message)
        warning = warning or message
    if warning:
        logger.warning("%s", warning)


def _first_difference(one: NumberedNames, other: NumberedNames) -> str | None:
    if one.kind != other.kind or (one.are_listed and other.are_listed):
        return None
    other_names = dict(zip(other.numbers, other.names, strict=True))
    other_codes = {name: code for code, name in other_names.items()} if other.kind == "code" else {}
    for number, name in zip(one.numbers, one.names, strict=True):
        if other_names.get(number, name) != name:
            return f"{one.kind} {number} is {name!r} in one, and {other_names[number]!r} in another"
        if other_codes.get(name, number) != number:
            return f"{name!r} is {number} in one, and {other_codes[name]} in another"
    return None
