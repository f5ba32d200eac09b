"""Reading the plain data in PyTables' pickled attributes, with nothing imported or called."""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import Any

import numpy as np

_CONSTANTS = frozenset({"NONE", "INT", "LONG", "FLOAT", "STRING", "UNICODE"})
_NUMPY_SCALARS = "numpy.core.multiarray scalar", "numpy._core.multiarray scalar"


@dataclass(frozen=True, eq=False)
class UnloadedObject:
    """What stands in for an object that unpickling would have imported or called code to make."""

    #: The module and the name of that code.
    maker: str
    arguments: tuple[Any, ...] = ()


def plain_data(pickled: bytes) -> Any:
    """The lists, tuples, dicts, text and numbers of a pickle of protocol 0. Raises `ValueError` for other bytes."""
    stacks: list[list[Any]] = [[]]
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(pickled):
            _step(opcode.name, argument, stacks, memo)
        ((value,),) = stacks
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"it is not a pickle of plain data ({error})") from None
    return value


def _step(opcode: str, argument: Any, stacks: list[list[Any]], memo: dict[Any, Any]) -> None:
    """Carry out one opcode. Each mark begins another of `stacks`."""
    stack = stacks[-1]
    if opcode in _CONSTANTS:
        stack.append(argument)
    elif opcode == "MARK":
        stacks.append([])
    elif opcode in ("LIST", "TUPLE", "DICT"):
        stacks.pop()
        stacks[-1].append(_as_dict(stack) if opcode == "DICT" else tuple(stack) if opcode == "TUPLE" else stack)
    elif opcode == "APPEND":
        stack[-2].append(stack.pop())
    elif opcode == "SETITEM":
        value, key = stack.pop(), stack.pop()
        stack[-1][key] = value
    elif opcode == "PUT":
        memo[argument] = stack[-1]
    elif opcode == "GET":
        stack.append(memo[argument])
    elif opcode == "GLOBAL":
        stack.append(UnloadedObject(argument))
    elif opcode == "REDUCE":
        arguments = stack.pop()
        stack.append(_numpy_scalar(stack.pop().maker, arguments))
    elif opcode == "BUILD":
        stack.pop()
    elif opcode != "STOP":
        raise ValueError(f"it is not a pickle of plain data (it has the opcode {opcode})")


def _as_dict(keys_and_values: list[Any]) -> dict[Any, Any]:
    return dict(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))


def _numpy_scalar(maker: str, arguments: tuple[Any, ...]) -> Any:
    """The value of a NumPy number or string, from its type's code and its bytes. Anything else is not loaded."""
    if maker not in _NUMPY_SCALARS:
        return UnloadedObject(maker, arguments)
    code, stored = arguments[0].arguments[0], arguments[1]
    if code[:1] not in ("b", "i", "u", "f", "U"):
        return UnloadedObject(maker, arguments)
    text = stored if isinstance(stored, str) else stored.arguments[0]
    return np.frombuffer(text.encode("latin-1"), f"<{code}").item()
