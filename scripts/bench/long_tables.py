"""The time and the memory that a long table takes to open, and a few ids of many rows to select."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import h5py
import numpy as np

from bench.timing import Effort, isolated
from tensorgen import Field, Samples

_LINES = 2_000_000
_ROWS = 100_000_000


def _joined(folder: Path) -> Samples:
    return Samples(folder / "a.h5", "x", Field(table=folder / "ids.csv", column="weight"), "rows", num_workers=0)


def _joined_by_stored_ids(folder: Path) -> Samples:
    label = Field(table=folder / "exams.csv", column="weight")
    return Samples(folder / "a.h5", "x", label, "rows", id="exam", num_workers=0)


def _listed(folder: Path) -> Samples:
    return Samples.from_table(folder / "rows.csv", ".", Field(column="weight"), num_workers=0)


def _selected(folder: Path) -> Samples:
    ids = [f"a:{row}" for row in range(_ROWS - 1, 0, -_ROWS // 10)]
    return Samples(folder / "a.h5", "x", layout="rows", num_workers=0).select(ids=ids)


def _cost(make: Callable[[Path], Samples], folder: Path, count: int) -> str:
    began = time.process_time()
    samples = make(folder)
    seconds = time.process_time() - began
    assert len(samples) == count
    # The peak that `getrusage` gives would include the parent's.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return f"{seconds:.2f} s of CPU, and at most {int(peak.split()[1]) * 1024 / 1e6:,.0f} MB in the process"


def table(data: Path, effort: Effort) -> Iterator[str]:
    rng = np.random.default_rng(0)
    rows, ages, weights = rng.permutation(_LINES), rng.integers(20, 90, _LINES), rng.normal(70, 10, _LINES)
    with tempfile.TemporaryDirectory(dir=data) as name:
        folder = Path(name)
        with h5py.File(folder / "a.h5", "w") as file:
            file["x"] = np.zeros(_LINES, "f4")
            file["exam"] = np.array([f"e{row:07}" for row in range(_LINES)], "S")
        for what, make, file_name, header, key in (
            ("joined by the samples' ids", _joined, "ids.csv", "id", "a:{}"),
            ("joined by stored ids", _joined_by_stored_ids, "exams.csv", "exam", "e{:07}"),
            ("as Samples.from_table", _listed, "rows.csv", "file,dataset,row", "a.h5,x,{}"),
        ):
            lines = map(f"{key},{{}},{{:.4f}},F\n".format, rows.tolist(), ages.tolist(), weights.tolist())
            (folder / file_name).write_text("".join([f"{header},age,weight,sex\n", *lines]))
            yield f"{_LINES:,} shuffled lines, {what}: {isolated(_cost, make, folder, _LINES)}"


def ids(data: Path, effort: Effort) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir=data) as name:
        with h5py.File(f"{name}/a.h5", "w") as file:
            file.create_dataset("x", (_ROWS,), "f4")
        yield f"ten ids of {_ROWS:,} rows: {isolated(_cost, _selected, Path(name), 10)}"
