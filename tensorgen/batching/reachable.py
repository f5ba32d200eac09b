"""Finding the random generators that a user's function can reach: in its closure, its objects and its module."""

from __future__ import annotations

import contextlib
import dis
import gc
import random
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorgen.util.user_modules import is_user_module

# A function may capture a large data structure. The search ends after so many objects.
_MOST_OBJECTS = 200_000
# Of one container it follows only so many items, so that a long one does not hide what comes after it.
_MOST_ITEMS = 1000
_GENERATOR_TYPES = np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random
_PLAIN_TYPES = {str, bytes, int, float, complex, bool, type(None), np.ndarray, types.FrameType, types.CodeType}
# Besides `torch` and the packages whose names begin so, these draw from PyTorch's global generator.
_PACKAGES_ON_TORCH = "kornia", "monai", "timm"


class Reachable(NamedTuple):
    """The sources of randomness that a function can reach, besides its `rng` and NumPy's and Python's global ones."""

    #: In an order that is the same in every process. For a `numpy.random.Generator`, this has its bit generator.
    generators: list[Any]
    uses_torch: bool


def find_reachable(function: Any) -> Reachable:
    """Search a function's objects, and the global names that the user's own code mentions. No such code is run."""
    generators, packages = [], set()
    already_seeded = np.random.mtrand._rand, np.random.mtrand.get_bit_generator(), random.random.__self__  # type: ignore[attr-defined]
    seen = {id(each): each for each in already_seeded}
    torch_generator = getattr(sys.modules.get("torch"), "Generator", random.Random)
    generator_types = np.random.BitGenerator, np.random.RandomState, random.Random, torch_generator
    stack = [function]
    while stack and len(seen) < _MOST_OBJECTS:
        value = stack.pop()
        kind = type(value)
        if kind in _PLAIN_TYPES or id(value) in seen:
            continue
        seen[id(value)] = value
        packages.update(_packages_of(value))
        if issubclass(kind, np.random.Generator):
            stack.append(value.bit_generator)
        elif not issubclass(kind, generator_types):
            stack += reversed([each for each in _referents(value) if type(each) not in _PLAIN_TYPES][:_MOST_ITEMS])
        elif not issubclass(kind, random.SystemRandom):
            generators.append(value)
    return Reachable(generators, any(name.startswith("torch") or name in _PACKAGES_ON_TORCH for name in packages))


def _packages_of(value: Any) -> list[str]:
    """The top-level packages that a value is from, and those that a user's function may import when it is called."""
    kind = type(value)
    if kind is types.FunctionType and _is_users(value):
        return [name.partition(".")[0] for name in _imported_names(value.__code__)]
    if issubclass(kind, types.ModuleType):
        module = vars(value).get("__name__")
    else:
        is_defined = kind in (types.FunctionType, types.BuiltinFunctionType) or issubclass(kind, type)
        module = getattr(value if is_defined else kind, "__module__", None)
    return [module.partition(".")[0]] if isinstance(module, str) else []


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if kind is types.FunctionType:
        return _referents_of_function(value)
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if _is_users(value) else [vars(value).get("__call__")]
    if issubclass(kind, types.ModuleType) or (kind is dict and "__spec__" in value):
        return []  # Of a module's names, only those that some code mentions are followed.
    attributes = []
    with contextlib.suppress(AttributeError, TypeError):
        attributes = [object.__getattribute__(value, "__dict__")]
    return attributes + gc.get_referents(value)


def _referents_of_function(function: types.FunctionType) -> list[Any]:
    found: list[Any] = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
    names = list(dict.fromkeys(name for code in _nested(function.__code__) for name in code.co_names))
    if _is_users(function):
        found += [function.__globals__[name] for name in names if name in function.__globals__]
        found += [sys.modules[name] for name in _imported_names(function.__code__) if name in sys.modules]
        found += [held for cell in function.__closure__ or () for held in gc.get_referents(cell)]
        modules = set()
        for each in found:  # The list grows, as for `package.module.RNG`.
            if issubclass(type(each), types.ModuleType) and id(each) not in modules and is_user_module(each):
                modules.add(id(each))
                found += [vars(each)[name] for name in names if name in vars(each)]
            elif issubclass(type(each), types.ModuleType) and _is_installed(vars(each).get("__name__")):
                found += [vars(each)[name] for name in names if type(vars(each).get(name)) is types.FunctionType]
    elif _is_installed(function.__module__):  # The user's own package may be installed, so its generators count too.
        for each in map(function.__globals__.get, names):
            is_helper = type(each) is types.FunctionType and each.__globals__ is function.__globals__
            if is_helper or issubclass(type(each), _GENERATOR_TYPES):
                found.append(each)
    return found


def _is_installed(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] not in sys.stdlib_module_names


def _is_users(definition: Any) -> bool:
    """Whether a function or a class is the user's own. One that was sent by value has no module of its own here."""
    name = getattr(definition, "__module__", None)
    return (
        not isinstance(name, str) or name == "__main__" or name not in sys.modules or is_user_module(sys.modules[name])
    )


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _imported_names(code: types.CodeType) -> list[str]:
    instructions = (instruction for each in _nested(code) for instruction in dis.get_instructions(each))
    return [instruction.argval for instruction in instructions if instruction.opname == "IMPORT_NAME"]
