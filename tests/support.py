"""What the tests share. Workers import it too, so it imports no test tool."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import h5py
import numpy as np
import psutil

import tensorgen
from tensorgen import Loader, Samples
from tensorgen.util.tree import keyed_leaves

ROOT = Path(__file__).parent.parent
#: For the programs that tests start.
SEARCH_PATH = os.pathsep.join(map(str, (ROOT / "tests", ROOT, ROOT / "workers")))
CORPUS = ROOT.parent / "shared" / "corpus"
#: The environments that keep PyTorch's process groups on loopback, and Hugging Face's libraries off the network.
GLOO_ON_LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
HUGGING_FACE_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

#: Ways to store `x`, one for each route through the readers.
STORAGES = {
    "contiguous": {},
    "row chunks": {"chunks": (1, 4, 6), "compression": "gzip"},
    "blocks": {"chunks": (8, 2, 4), "compression": "gzip", "shuffle": True},
    "h5py rows": {"chunks": (1, 4, 6), "compression": "szip"},
    "h5py blocks": {"chunks": (8, 2, 4), "compression": "szip"},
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


def datasets_of(loader):
    """The datasets that a loader reads, as its readers see them."""
    return loader._batch_source.runner.plan.job_spec.mixture.sample_sets[0].datasets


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
    environment = {**os.environ, "TMPDIR": str(folder / "tmp"), "PYTHONPATH": SEARCH_PATH, **(env or {})}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, "-u", "script.py"], cwd=folder, env=environment, text=True, **pipes, **options
    )


def run_python(*arguments, **options):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_script(folder, source, env=None):
    """The output and error output of a program that must succeed."""
    with start_script(folder, source, env) as process:
        try:
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out, err


def loader_of(source, *fields, **arguments):
    """In this process and in order, unless told otherwise."""
    return Loader(source, *fields, **{"num_workers": 0, "shuffle": False, "seed": 0} | arguments)


def samples_of(*described, **arguments):
    return Samples(*described, **{"num_workers": 0} | arguments)


def by_id(loader):
    """One epoch, as each id's tuple of leaves."""
    found = {}
    with loader:
        for ids, batch in loader.with_ids():
            leaves = [leaf for _, leaf in keyed_leaves(batch)]
            assert not found.keys() & set(ids)
            found |= {id: tuple(leaf[place] for leaf in leaves) for place, id in enumerate(ids)}
    return found


def assert_same(found, expected):
    """Two structures of arrays, with equal keys, shapes and values."""
    found, expected = dict(keyed_leaves(found)), dict(keyed_leaves(expected))
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert np.shape(found[key]) == np.shape(value), key
        np.testing.assert_array_equal(found[key], value, err_msg=str(key))


def write_episodes(path, lengths=(9, 4, 14), **options):
    """Under /data, episodes whose `x` and `step` count on from one to the next."""
    with h5py.File(path, "w") as file:
        for number, (start, length) in enumerate(zip(np.cumsum([0, *lengths]), lengths, strict=False)):
            group, steps = file.create_group(f"data/demo_{number}"), np.arange(start, start + length)
            group.create_dataset("x", data=x_of(steps), maxshape=(None, 4, 6) if options else None, **options)
            group["step"], group["success"], group.attrs["task"] = steps, number % 2, f"task {number % 2}"
    return path


def write_molecules(path, count=40):
    """A group for each molecule, with its atoms and its bonds. Returns each one's datasets, by its name."""
    rng, molecules = np.random.default_rng(0), {}
    for number in range(count):
        atoms = int(rng.integers(1, 12))
        molecules[f"m{number}"] = {
            "z": rng.integers(1, 10, atoms, "i4"),
            "pos": rng.random((atoms, 3), "f4"),
            "edge_index": rng.integers(0, atoms, (2, 2 * (atoms - 1)), "i4"),
            "energy": rng.random(dtype="f4") * np.ones((), "f4"),
        }
    write(path, **{f"{name}__{key}": value for name, each in molecules.items() for key, value in each.items()})
    return molecules


def command(capfd, *arguments, status=0):
    """What a command prints on standard output and on standard error."""
    from tensorgen.cli.main import main

    found, (out, err) = main(list(map(str, arguments))), capfd.readouterr()
    assert found == status, out + err
    return out, err


def report(capfd, *arguments, status=0):
    return json.loads(command(capfd, *arguments, "--json", status=status)[0])


def recipe(folder, body):
    """`recipe.py:train`, where that function has this body."""
    header = "import time\nimport numpy as np\nfrom tensorgen import Field, Loader, Samples, Windows\n"
    (folder / "recipe.py").write_text(
        f"{header}def train():\n{textwrap.indent(textwrap.dedent(body).strip(), '    ')}\n"
    )
    return f"{folder / 'recipe.py'}:train"


def pasted(code):
    """The loader that some printed code makes, without the time that Keras takes to import."""
    names = {"Loader": loader_of}
    exec(
        code.replace("import ", "import Loader as _, ", 1)
        .replace(", TensorGenerator", "")
        .replace("TensorGenerator(", "Loader("),
        names,
    )
    return names["train"]


def documented(page, heading, **given):
    """The names that the first snippet below a heading of the docs defines. Its loaders work here, and in order."""
    text = (ROOT / "docs" / page).read_text()
    code = re.search(rf"^#+ {re.escape(heading)}.*?```python\n(.*?)```", text, re.DOTALL | re.MULTILINE)[1]
    public = ("Field", "Groups", "Windows", "Patches")
    names = {name: getattr(tensorgen, name) for name in public} | {"Loader": loader_of, "Samples": samples_of} | given
    exec(re.sub(r"^from tensorgen import .*", "", code, flags=re.MULTILINE), names)
    return names


def ragged(rows, dtype=None):
    """Rows of any lengths, as the array that h5py stores as variable-length rows."""
    objects = np.empty(len(rows), h5py.vlen_dtype(dtype or rows[0].dtype))
    for number, row in enumerate(rows):
        objects[number] = np.asarray(row, dtype)
    return objects


def is_direct(loader):
    """Whether a loader reads all its datasets without h5py."""
    stored = [each for dataset in datasets_of(loader) for each in dataset.stored_in]
    return not any(each.needs_h5py for dataset in stored for each in dataset.index.formats)
