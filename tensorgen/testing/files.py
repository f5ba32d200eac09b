"""Writing small HDF5 files from a description of their fields."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from tensorgen.errors import ConfigError
from tensorgen.settings import whole_number
from tensorgen.storage.paths import Path
from tensorgen.util.arrays import Array
from tensorgen.util.tree import build, flatten


@dataclass(frozen=True)
class Written:
    """A record of what `write_shards` or `write_cohort` wrote, against which a test can check a loader's batches.

    Attributes:
        paths: The files.
        ids: Each sample's id, in file order.
        values: Each dataset's values in that order, by its path. Values that differ in shape are a list.
    """

    paths: list[str]
    ids: list[str]
    values: dict[str, Any]

    def expected(self, ids: Sequence[str], *fields: Any) -> tuple[Any, ...]:
        """Return the batch that a loader should give for these samples.

        `fields` are its inputs, outputs and weights, each as datasets' paths in any structure.
        """
        number_of = {sample_id: number for number, sample_id in enumerate(self.ids)}
        names: list[str] = []
        template = flatten(fields, names)
        leaves = [np.array([self.values[name][number_of[sample_id]] for sample_id in ids]) for name in names]
        return tuple(build(template, leaves))


def write_shards(
    folder: Path, fields: Mapping[str, Any], rows: Sequence[int] = (20, 12), *, seed: int = 0, **storage: Any
) -> Written:
    """Write a shard for each number in `rows`, with a row for each sample, and return what was written.

    Each field is a dataset's path and one of: a sample's shape, for float32; a shape and a type, as in
    `((8, 8), "uint8")`; a range or a list, to draw labels from; or a function `(number, rng)` that gives a sample's
    value. `storage`, such as `compression="gzip"`, goes to h5py for each dataset that is not a scalar.
    """
    counts = [whole_number("Each of rows", count, 1) for count in rows]
    values = _draw_values(fields, sum(counts), seed)
    paths = []
    ids: list[str] = []
    if ragged := [name for name, column in values.items() if isinstance(column, list)]:
        raise ConfigError(f"The samples of {ragged[0]!r} differ in shape, so they cannot be rows. Use write_cohort.")
    for number, count in enumerate(counts):
        datasets = {name: column[len(ids) : len(ids) + count] for name, column in values.items()}
        paths.append(_write(folder, f"shard{number}", datasets, storage))
        ids += [f"shard{number}:{row}" for row in range(count)]
    return Written(paths, ids, values)


def write_cohort(
    folder: Path, fields: Mapping[str, Any], samples: int = 12, *, seed: int = 0, **storage: Any
) -> Written:
    """Write a file for each sample, named from `1000.h5` on. Their shapes may differ. The rest is as `write_shards`."""
    values = _draw_values(fields, whole_number("samples", samples, 1), seed)
    ids = [str(1000 + number) for number in range(samples)]
    paths = []
    for number, sample_id in enumerate(ids):
        datasets = {name: column[number] for name, column in values.items()}
        paths.append(_write(folder, sample_id, datasets, storage))
    return Written(paths, ids, values)


def _draw_values(fields: Mapping[str, Any], count: int, seed: int) -> dict[str, Any]:
    """Return the values of `count` samples for each field."""
    if not isinstance(fields, Mapping) or not fields:
        raise ConfigError(f"fields must be a dict such as {{'x': (8, 2), 'y': range(3)}}, not {fields!r}.")
    # Each field has its own stream, so that adding one changes no other.
    return {
        name: _draw_field(name, description, count, np.random.default_rng([seed, *name.encode()]))
        for name, description in fields.items()
    }


def _draw_field(name: str, description: Any, count: int, rng: np.random.Generator) -> Any:
    """Return one field's values, as an array or, if a function gives samples that differ in shape, as a list."""
    if callable(description):
        samples = [np.asarray(description(number, rng)) for number in range(count)]
        return np.stack(samples) if len({sample.shape for sample in samples}) == 1 else samples
    if isinstance(description, range | list) and len(description):
        return rng.permutation(np.resize(np.array(description), count))
    has_type = isinstance(description, tuple) and len(description) == 2 and isinstance(description[0], tuple)
    shape, type_name = description if has_type else (description, np.float32)
    dtype = np.dtype(type_name)
    is_shape = isinstance(shape, tuple) and all(isinstance(length, numbers.Integral) for length in shape)
    if not is_shape or dtype.kind not in "biufc":
        raise ConfigError(
            f"{name!r} must be a shape, a shape and a type, a range, a list or a function, not {description!r}."
        )
    if dtype.kind in "fc":
        return rng.normal(size=(count, *shape)).astype(dtype)
    return rng.integers(2 if dtype.kind == "b" else 128, size=(count, *shape)).astype(dtype)


def _write(folder: Path, stem: str, datasets: Mapping[str, Array], dataset_options: Mapping[str, Any]) -> str:
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(os.fspath(folder), f"{stem}.h5")
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists already, and is not overwritten. Choose another folder.")
    with h5py.File(path, "w-") as file:
        for name, values in datasets.items():
            array = np.asarray(values)
            data, dtype = (array.astype(object), h5py.string_dtype()) if array.dtype.kind == "U" else (array, None)
            file.create_dataset(name, data=data, dtype=dtype, **(dataset_options if array.ndim else {}))
    return path
