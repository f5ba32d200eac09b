"""The code that the commands print for pasting, for the framework that the user has."""

from __future__ import annotations

import importlib.util
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorgen.samples.layouts import Groups, Layout, Windows
from tensorgen.tools.field_calls import FieldCall
from tensorgen.util.urls import without_secrets

#: What follows `Loader(...)` for each framework. Keras has `TensorGenerator` in its place.
_ADAPTERS = {"keras": "", "torch": ".to_torch()", "jax": ".to_jax()", "tensorflow": ".to_tf()", "numpy": ""}
_LINE = 79
# A list of classes that would take more characters than this is computed by the pasted code.
_LONGEST_LIST = 160
# The storage options whose text is shown. Any other may be a secret.
_PUBLIC_OPTION = re.compile(r"endpoint|region|account_name|base_url", re.IGNORECASE)


class Code(str):
    """Source code that `repr` leaves unquoted, so that it can stand within a list or a dict of the call to paste."""

    def __repr__(self) -> str:
        return str(self)


def installed_framework() -> str:
    """Return the framework that the user most likely trains with, by what is installed. None is imported.

    Keras comes with tensorgen's extras for PyTorch and JAX too, so it counts only if it has been given a back end.
    """
    if _is_installed("keras") and (_is_installed("tensorflow") or os.environ.get("KERAS_BACKEND")):
        return "keras"
    return next(filter(_is_installed, ("torch", "jax", "tensorflow")), "numpy")


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False


class PastedCall:
    """The printer of one call that makes a loader of some paths. It notes the names that the call must import."""

    def __init__(
        self, paths: Sequence[str], framework: str | None, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        shown_paths = list(map(without_secrets, paths))
        shown_options = {name: _shown_option(name, value) for name, value in (storage_options or {}).items()}
        self._omits_secrets = shown_paths != list(paths) or shown_options != (storage_options or {})
        self._paths = repr(shown_paths[0] if len(paths) == 1 else shown_paths)
        self._storage_arguments = {"storage_options": shown_options} if shown_options else {}
        self._framework = framework or installed_framework()
        self._imports: set[str] = set()

    def field(self, call: FieldCall, layout: Layout) -> Code:
        if isinstance(call.path, str) and not call.arguments:
            return Code(repr(call.path))
        self._imports.add("Field")
        arguments = {name: _as_code(value) for name, value in call.arguments.items()}
        classes = arguments.get("classes", ())
        if len(repr(classes)) > _LONGEST_LIST and all(isinstance(each, str) for each in classes):
            arguments["classes"] = self._names_in_the_files(call, layout)
        return Code(f"Field({', '.join([repr(call.path), *(f'{key}={value!r}' for key, value in arguments.items())])})")

    def layout(self, layout: Layout) -> Code:
        if isinstance(layout, str):
            return Code(repr(layout))
        self._imports.add(type(layout).__name__)
        if isinstance(layout, Groups):
            return Code(f"Groups({layout.path!r})")
        assert isinstance(layout, Windows)
        return Code(f"Windows({layout.length}{f', axis={layout.axis}' if layout.axis else ''})")

    def code(self, arguments: dict[str, Any], *, fields_apart: bool = False) -> str:
        """Return the imports and the call. With `fields_apart`, long inputs and outputs get lines of their own."""
        maker = "TensorGenerator" if self._framework == "keras" else "Loader"
        lines = [f"from tensorgen import {', '.join(sorted({*self._imports, maker}))}", ""]
        if self._omits_secrets:
            lines.append("# Credentials and the queries of URLs are not printed. Put them back in.")
        arguments = arguments | self._storage_arguments
        if fields_apart and not _fits(maker, arguments):
            for keyword, variable in ("inputs", "x"), ("outputs", "y"):
                if "(" in repr(arguments.get(keyword)):
                    lines.append(f"{variable} = {arguments[keyword]!r}")
                    arguments = arguments | {keyword: Code(variable)}
        items = [self._paths, *as_keywords(arguments)]
        if fields_apart or _fits(maker, arguments):
            lines.append(f"train = {maker}({', '.join(items)})")
        else:
            lines += [f"train = {maker}(", *(f"    {item}," for item in items), ")"]
        return "\n".join(lines) + _ADAPTERS[self._framework]

    def _names_in_the_files(self, call: FieldCall, layout: Layout) -> Code:
        """Return code that lists the names of a field's categories."""
        self._imports.add("Samples")
        has_missing = "missing" in call.arguments
        names = call.without("classes", "missing", "sentinel").with_arguments(dtype=str)
        field = self.field(names.with_arguments(missing="") if has_missing else names, layout)
        keywords = ", ".join(as_keywords({"layout": self.layout(layout)} | self._storage_arguments))
        values = f"set(Samples({self._paths}, {field}, {keywords}).values({field}).tolist())"
        return Code(f"sorted({values} - {{''}})" if has_missing else f"sorted({values})")


def as_keywords(arguments: dict[str, Any]) -> Iterable[str]:
    return (f"{keyword}={value!r}" for keyword, value in arguments.items())


def _fits(maker: str, arguments: dict[str, Any]) -> bool:
    """Whether the call fits in a line. Its paths do not count, since no way of breaking it makes those shorter."""
    return len(f"train = {maker}({', '.join(as_keywords(arguments))})") <= _LINE


def _shown_option(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        return value
    return without_secrets(value) if isinstance(value, str) and _PUBLIC_OPTION.search(name) else Code("...")


def _as_code(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(Code("...") if each is ... else each for each in value)
    if isinstance(value, float) and math.isnan(value):
        return Code("float('nan')")
    return Code(value.__name__) if isinstance(value, type) else value
