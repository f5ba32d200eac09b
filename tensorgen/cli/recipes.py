"""Running `recipe.py:function`."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from tensorgen.api.loader import Loader
from tensorgen.api.samples import Samples
from tensorgen.errors import ConfigError, TensorgenError
from tensorgen.pipeline.local_source import LocalBatchSource
from tensorgen.plan.job_spec import JobSpec

_MODULE = "__tensorgen_recipe__"


def recipe_in(paths: list[str]) -> tuple[str, str] | None:
    """The file and the function, if the paths name a recipe."""
    for path in paths:
        if match := re.fullmatch(r"(.+\.py)(?::(\w*))?", path):
            if len(paths) > 1 or not match[2]:
                raise ConfigError(f"A recipe stands alone and names its function, as in {match[1]}:train.")
            return match[1], match[2]
    return None


def run_recipe(path: str, name: str) -> JobSpec:
    """The samples and the settings of the loader that the function returns, or of the first of several."""
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise ConfigError(f"The recipe {path} cannot be read: {error.strerror}.") from None
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = os.path.abspath(path)
    cloudpickle.register_pickle_by_value(module)  # As a script's functions are, since workers cannot import it.
    sys.path.insert(0, os.path.dirname(module.__file__))
    with _blamed_on(path):
        exec(compile(source, path, "exec"), vars(module))
    if not callable(getattr(module, name, None)):
        own = [
            key
            for key, value in vars(module).items()
            if isinstance(value, types.FunctionType) and value.__module__ == _MODULE
        ]
        raise ConfigError(f"{path} has no function {name!r}. It has {', '.join(own) or 'none'}.")
    with _blamed_on(path):
        result = getattr(module, name)()
    results: list[Any] = list(result) if isinstance(result, tuple | list) and result else [result]
    if isinstance(results[0], Samples):
        results[0] = Loader(results[0], num_workers=0, augment=False, seed=0)
    for loader in results:
        if isinstance(loader, Loader):
            loader.close()
    if not isinstance(results[0], Loader):
        raise ConfigError(f"{path}:{name} must return a loader or Samples, not {type(results[0]).__name__}.")
    if not isinstance(batch_source := results[0]._batch_source, LocalBatchSource):
        raise ConfigError(f"{path}:{name} returns a loader that reads from a server. Run this where the files are.")
    return batch_source.runner.plan.job_spec


@contextlib.contextmanager
def _blamed_on(path: str) -> Iterator[None]:
    arguments, sys.argv = sys.argv, [path]
    try:
        yield
    except TensorgenError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        raise ConfigError(f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from None
    finally:
        sys.argv = arguments


@contextlib.contextmanager
def output_set_aside() -> Iterator[None]:
    """What a recipe and its workers print goes to standard error, so that the report stands alone."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
