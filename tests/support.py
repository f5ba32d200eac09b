"""What the tests share. Workers import it too, so it imports no test tool."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import h5py
import numpy as np
import psutil

from tensorgen import Loader

ROOT = Path(__file__).parent.parent
CORPUS = ROOT.parent / "shared" / "corpus"

#: Ways to store `x`, one for each route through the readers.
STORAGES = {
    "contiguous": {},
    "row chunks": {"chunks": (1, 4, 6), "compression": "gzip"},
    "blocks": {"chunks": (8, 2, 4), "compression": "gzip", "shuffle": True},
    "h5py rows": {"chunks": (1, 4, 6), "compression": "lzf"},
    "h5py blocks": {"chunks": (8, 2, 4), "compression": "lzf"},
}
#: Room for two windows of 24 samples of `x`.
SMALL_BUFFER = 2 * 24 * 96


def x_of(numbers, shape=(4, 6)):
    """The `x` of the samples with these numbers. Every element is different."""
    size = int(np.prod(shape))
    return (np.asarray(numbers)[:, None] * size + np.arange(size)).reshape(-1, *shape).astype("f4")


def write(path, **datasets):
    """Each dataset is an array, or an array and options. `__` in a name stands for `/`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, value in datasets.items():
            data, options = value if isinstance(value, tuple) else (value, {})
            file.create_dataset(name.replace("__", "/"), data=data, **options)
    return path


def write_shards(folder, rows=(40, 33, 27), shape=(4, 6), **options):
    """Shards in which `y` is the sample's number."""
    starts = np.cumsum([0, *rows])
    numbers = [np.arange(start, start + count) for start, count in zip(starts, rows, strict=False)]
    return [write(folder / f"s{i}.h5", x=(x_of(y, shape), options), y=y) for i, y in enumerate(numbers)]


def write_cohort(folder, count=12, **options):
    """A file for each sample."""
    return [write(folder / f"{1000 + i}.h5", x=(x_of([i])[0], options), y=i) for i in range(count)]


def labels(batches):
    """The samples' numbers in the order delivered, having checked that each has its own `x`."""
    found = []
    for x, y in batches:
        np.testing.assert_array_equal(x, x_of(y, x.shape[1:]), strict=True)
        found += y.tolist()
    return found


def as_bytes(batches):
    return [[(array.dtype.str, array.shape, array.tobytes()) for array in batch] for batch in batches]


def epochs(paths, count=2, **arguments):
    with Loader(paths, **{"seed": 1, "batch_size": 8, "num_workers": 0} | arguments) as loader:
        return [as_bytes(loader) for _ in range(count)]


def noisy(sample, rng):
    x, y = sample
    return x + rng.random() + np.random.random(), y


def damage_chunk(path, name, corner):
    with h5py.File(path, "r") as file:
        chunk = file[name].id.get_chunk_info_by_coord(corner)
    with open(path, "r+b") as raw:
        raw.seek(chunk.byte_offset + chunk.size // 2)
        byte = raw.read(1)
        raw.seek(-1, os.SEEK_CUR)
        raw.write(bytes([byte[0] ^ 0xFF]))


def first_time(marker):
    """True for exactly one caller, among all processes."""
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start_script(folder, source, env=None, **options):
    """Run a program with no `__main__` guard, whose temporary folder is `folder/tmp`."""
    (folder / "tmp").mkdir(exist_ok=True)
    (folder / "script.py").write_text(textwrap.dedent(source))
    environment = {**os.environ, "TMPDIR": str(folder / "tmp"), "PYTHONPATH": str(ROOT / "tests"), **(env or {})}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, "-u", "script.py"], cwd=folder, env=environment, text=True, **pipes, **options
    )


def run_script(folder, source, env=None):
    """The output and error output of a program that must succeed."""
    with start_script(folder, source, env) as process:
        try:
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out, err
