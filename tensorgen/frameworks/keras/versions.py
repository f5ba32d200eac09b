"""What a generator cannot do with an older Keras, and the check that a newer one is still as the pass rule expects."""

from __future__ import annotations

import inspect
import re
import sys
from types import FrameType

from tensorgen.errors import ConfigError
from tensorgen.frameworks.keras.base import keras
from tensorgen.frameworks.keras.calls import FitArguments, keras_frame

# Before this, Keras does not call `on_epoch_begin`, so no pass is ever opened.
_FIRST_WITH_EPOCH_HOOKS = 3, 5
# Before this, with a number of steps, Keras keeps the iterator with which it built the model, and never restarts it.
_FIRST_WITH_SOUND_STEPS = 3, 7

NEWEST_TESTED = "3.16"

_ADAPTER = "keras.src.trainers.data_adapters.py_dataset_adapter", "PyDatasetAdapter"
_EPOCH_ITERATOR = "keras.src.trainers.epoch_iterator", "EpochIterator"
# The methods that the pass rule looks for on the stack, with the attributes that it relies on each to use.
_INTERNALS = (
    (*_ADAPTER, "get_tf_dataset", ()),
    (*_ADAPTER, "on_epoch_begin", ("on_epoch_begin",)),
    (*_EPOCH_ITERATOR, "_enumerate_iterator", ("on_epoch_begin", "on_epoch_end", "_steps_seen")),
    ("keras", "Model", "_symbolic_build", ()),
)

_CURE = 'Run pip install "keras>=3.8", or pass generator.to_tf() on TensorFlow.'


def is_old() -> bool:
    """Whether this Keras is one on which some calls must be refused."""
    return keras is not None and _version() < _FIRST_WITH_SOUND_STEPS


def refuse_on_old_keras(dataset: object, fit: FitArguments, *, endless: bool, epochs_differ: bool) -> None:
    """Raise if the call that Keras is making would get the wrong batches from `dataset`, a generator or its repeat."""
    evaluation = keras_frame("evaluate")
    steps = {}
    # On TensorFlow, `evaluate` takes no batch to build the model. Nor does `predict` anywhere.
    if evaluation is not None and evaluation.f_locals.get("x") is dataset and keras.backend.backend() != "tensorflow":
        steps["steps"] = evaluation.f_locals.get("steps")
    if fit.validation_data is dataset:
        steps = {"validation_steps": fit.validation_steps}
    if fit.x is dataset:
        steps["steps_per_epoch"] = fit.steps_per_epoch
    if fit.x is dataset and epochs_differ and not endless and _version() < _FIRST_WITH_EPOCH_HOOKS:
        raise ConfigError(
            f"Keras {keras.__version__} does not tell a generator when an epoch begins, so fit() would train on "
            f"epoch 0, with the same batches and augmentations, every time. {_CURE}"
        )
    given = [name for name, count in steps.items() if count]
    if given or (endless and steps):
        what = "repeat()" if endless else given[0]
        raise ConfigError(f"With {what}, Keras {keras.__version__} skips or repeats a generator's batches. {_CURE}")


def missing_internals() -> list[str]:
    """The names in Keras that the pass rule looks for, and that this Keras lacks."""
    missing = []
    for module, class_name, method_name, attributes in _INTERNALS:
        method = getattr(getattr(sys.modules.get(module), class_name, None), method_name, None)
        if method is None:
            missing.append(f"{class_name}.{method_name}")
        elif getattr(method, "__module__", None) == module:  # Otherwise something has wrapped it, as a profiler does.
            used = inspect.unwrap(method).__code__.co_names
            missing += [f"{name} in {class_name}.{method_name}" for name in attributes if name not in used]
    return missing


def refuse_keras_2(caller: FrameType) -> None:
    """Raise if `caller` is tf_keras or Keras 2 in search of a data adapter. It has none for a `PyDataset`."""
    module: str = caller.f_globals.get("__name__", "")
    if "keras" in module and module.endswith(".engine.data_adapter"):
        raise ConfigError(
            "A TensorGenerator is for Keras 3, and this model is from tf_keras or Keras 2. "
            "Pass generator.to_tf() in its place."
        )


def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
