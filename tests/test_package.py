"""The public surface, the wheel, and the code that the docs show."""

import doctest
import inspect
import operator
import shutil
import sysconfig
import zipfile

import numpy as np
import pytest

import tensorgen
import tensorgen.testing
from support import ROOT, run_python, run_script, write, write_shards, x_of


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


CLASSES = "Loader", "TensorGenerator", "Samples", "Field", "Groups", "Windows", "Patches", "Device"
FUNCTIONS = "predict", "mixup", "siamese_pairs", "get_device", "connect"


def bare(function):
    return str(
        inspect.Signature([p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()])
    )


def test_the_public_names_and_signatures():
    errors = {"TensorgenError", "ConfigError", "DataError", "DeviceError", "WorkerError", "WorkerTimeout"}
    assert public(tensorgen) == {*CLASSES, *FUNCTIONS, *errors, "ops"}
    assert all(issubclass(getattr(tensorgen, name), tensorgen.TensorgenError) for name in errors)
    assert issubclass(tensorgen.ConfigError, ValueError)
    assert issubclass(tensorgen.WorkerTimeout, TimeoutError)
    members = "arrays batch close load_state_dict samples set_epoch state_dict stats to_jax to_tf to_torch"
    members += " train_valid_test with_ids worker_pids"
    assert public(tensorgen.Loader) == set(members.split())
    for kind in tensorgen.Loader, tensorgen.TensorGenerator:
        assert bare(kind) == (
            "(paths, inputs=None, outputs=None, *, layout='auto', sample_weight=None, batch_size=32, "
            "drop_last=False, shuffle=True, seed=None, shuffle_buffer='1GiB', bucket_by=None, rank=0, world_size=1, "
            "transform=None, collate_fn=None, batch_transform=None, augment=None, num_workers='auto', cache_size=0, "
            "engine=None, on_error='raise', max_errors=0.1, timeout=300, read_size=None, storage_options=None, "
            "disk_cache=None, disk_cache_size='64GiB')"
        )
    members = "balanced draw figures folds from_table ids mix select split stitch values"
    assert public(tensorgen.Samples) == set(members.split())
    assert public(tensorgen.Field) == {"lengths", "mask"}
    pinned = dict(line.partition(" ")[::2] for line in (ROOT / "tests" / "signatures.txt").read_text().splitlines())
    assert {name: bare(operator.attrgetter(name)(tensorgen)) for name in pinned} == pinned


def test_a_loader_imports_no_framework_and_the_generator_iterates_without_keras(shards, tmp_path):
    out, err = run_script(
        tmp_path,
        """
        import sys, tensorgen
        list(tensorgen.Loader("shards", num_workers=0))
        print({"keras", "tensorflow", "torch", "jax"} & set(sys.modules))
        sys.modules["keras"] = None
        generator = tensorgen.TensorGenerator("shards", num_workers=1)
        print(len(list(generator)), len(generator[0][0]))
        """,
    )
    assert (out, err) == ("set()\n4 32\n", "")


def test_the_workers_package_stands_alone():
    source = (
        "import sys, tensorgen_workers.pool, tensorgen_workers.worker; print({'tensorgen', 'h5py'} & set(sys.modules))"
    )
    assert run_python("-c", source) == "set()\n"


@pytest.mark.slow
def test_the_wheel_is_whole_and_runs_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "site", "__pycache__"))
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "installed")
        packed = {name for name in archive.namelist() if ".dist-info" not in name}
    files = [(source, "tensorgen"), (source / "workers", "tensorgen_workers")]
    patterns = "*.py", "py.typed", "*" + sysconfig.get_config_var("EXT_SUFFIX")
    assert packed == {str(f.relative_to(top)) for top, name in files for p in patterns for f in (top / name).rglob(p)}
    write_shards(tmp_path / "shards")
    out, _ = run_script(
        tmp_path,
        """
        import sys, tensorgen
        def where(sample, rng):
            return sys.modules["tensorgen"].__file__, sys.modules["tensorgen_workers"].__file__
        print(*(part[0] for part in tensorgen.Loader("shards", transform=where, num_workers=1).batch(0)))
        """,
        {"PYTHONPATH": str(tmp_path / "installed")},
    )
    assert [path.startswith(str(tmp_path / "installed")) for path in out.split()] == [True, True]


def test_the_examples_in_docstrings(tmp_path, monkeypatch):
    keras = pytest.importorskip("keras")
    for name in "ab":
        write(tmp_path / "shards" / f"{name}.h5", x=x_of(range(3), (3,)), y=[0, 1, 0])
    demos = {
        f"data__demo_{n}__{k}": v for n in (1, 2, 10) for k, v in (("states", np.ones((5, 2))), ("actions", range(5)))
    }
    write(tmp_path / "episodes.h5", **demos)
    write(tmp_path / "scan.h5", raw=np.ones((8, 6)))
    monkeypatch.chdir(tmp_path)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    names = {name: getattr(tensorgen, name) for name in (*CLASSES, *FUNCTIONS, "ops")}
    for module in {*map(inspect.getmodule, names.values()), tensorgen.testing}:
        result = doctest.testmod(module, extraglobs={"model": model, **names})
        assert result.attempted > 0 == result.failed


EXAMPLES = {
    "example_files.py": lambda last: last == "The example files are in playground",
    "one_file_a_sample.py": lambda last: last == "['1009', '1010'] (2, 256, 12) [59 60]",
    "resume.py": lambda last: last == "100 samples, 100 of them different",
    "train_keras.py": lambda last: float(last.removeprefix("accuracy ")) > 0.85,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples").glob("*.py")))
def test_an_example(name, tmp_path):
    assert EXAMPLES[name](run_python(ROOT / "examples" / name, cwd=tmp_path).splitlines()[-1])


@pytest.mark.slow
def test_the_soak_runs():
    assert "every stream was identical" in run_python(ROOT / "scripts" / "soak.py", "--signals", "16")
