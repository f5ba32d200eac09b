"""Running a recipe: a user's function, named as `recipe.py:function`, that returns a loader or `Samples`."""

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
from tensorgen.cli.exits import RecipeExited, Terminated
from tensorgen.errors import ConfigError, TensorgenError
from tensorgen.pipeline.local_source import LocalBatchSource
from tensorgen.plan.job_spec import JobSpec

_MODULE_NAME = "__tensorgen_recipe__"
# The file descriptors, which workers inherit.
_STDOUT, _STDERR = 1, 2


def recipe_in(paths: list[str]) -> tuple[str, str] | None:
    """Return the file and the function's name if the paths name a recipe, or else None."""
    for path in paths:
        if match := re.fullmatch(r"(.+\.py)(?::(\w*))?", path):
            file, function = match.groups()
            if len(paths) > 1 or not function:
                raise ConfigError(f"A recipe stands alone and names its function, as in {file}:train.")
            return file, function
    return None


def run_recipe(path: str, name: str) -> JobSpec:
    """Call a recipe, and return the samples and the settings of its loader, or of the first if it returns several.

    The loaders themselves are closed.
    """
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise ConfigError(f"The recipe {path} cannot be read: {error.strerror}.") from None
    module = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
    module.__file__ = os.path.abspath(path)
    cloudpickle.register_pickle_by_value(module)  # As a script's functions are, since workers cannot import it.
    sys.path.insert(0, os.path.dirname(module.__file__))
    with _running_recipe(path):
        exec(compile(source, path, "exec"), vars(module))
    if not callable(getattr(module, name, None)):
        function_names = [
            key
            for key, value in vars(module).items()
            if isinstance(value, types.FunctionType) and value.__module__ == _MODULE_NAME
        ]
        raise ConfigError(f"{path} has no function {name!r}. It has {', '.join(function_names) or 'none'}.")
    with _running_recipe(path):
        result = getattr(module, name)()
    results: list[Any] = list(result) if isinstance(result, tuple | list) and result else [result]
    if isinstance(results[0], Samples):
        results[0] = Loader(results[0], num_workers=0, augment=False, seed=0, world_size=1)
    for loader in results:
        if isinstance(loader, Loader):
            loader.close()
    if not isinstance(results[0], Loader):
        raise ConfigError(f"{path}:{name} must return a loader or Samples, not {type(results[0]).__name__}.")
    batch_source = results[0]._batch_source
    if not isinstance(batch_source, LocalBatchSource):
        raise ConfigError(f"{path}:{name} returns a loader that reads from a server. Run this where the files are.")
    return batch_source.runner.plan.job_spec


@contextlib.contextmanager
def _running_recipe(path: str) -> Iterator[None]:
    """Hide the command's arguments from a recipe's code, and turn its errors and exits into ones that give the line."""
    arguments = sys.argv
    sys.argv = [path]
    try:
        yield
    except (TensorgenError, Terminated):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f"{path}, line {lines[-1]}" if lines else path
        if isinstance(error, SystemExit):
            raise RecipeExited(where, error.code) from None
        raise ConfigError(f"{where}: {type(error).__name__}: {error}") from None
    finally:
        sys.argv = arguments


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send what a recipe and its workers print to standard error, so that standard output has only the report."""
    sys.stdout.flush()
    original_stdout = os.dup(_STDOUT)
    try:
        os.dup2(_STDERR, _STDOUT)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original_stdout, _STDOUT)
        os.close(original_stdout)
