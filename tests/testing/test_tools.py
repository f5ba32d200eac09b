import importlib

import numpy as np
import pytest

from support import loader_of
from tensorgen import ConfigError
from tensorgen.testing import assert_batches_equal, to_numpy, write_cohort, write_shards

FIELDS = {
    "a/x": (4, 2),
    "pixels": ((3,), "uint8"),
    "y": range(3),
    "name": ["cat", "dog"],
    "n": lambda number, rng: number,
}


@pytest.mark.parametrize("write", [write_shards, write_cohort])
def test_files_come_with_the_values_that_a_loader_gives(tmp_path, write):
    written = write(tmp_path / "a", FIELDS, compression="gzip")
    fields = {"x": "a/x", "rest": ["pixels", "name"]}, "y", "n"
    for ids, batch in loader_of(written.paths, *fields[:2], sample_weight="n", shuffle=True, batch_size=5).with_ids():
        assert_batches_equal(batch, written.expected(ids, *fields), check_dtype=True)
    assert (written.values["n"].tolist(), set(written.values["y"])) == (list(range(len(written.ids))), {0, 1, 2})
    assert np.array_equal(write(tmp_path / "b", {"y": range(3), "a/x": (4, 2)}).values["a/x"], written.values["a/x"])
    with pytest.raises(ConfigError, match="not overwritten"):
        write(tmp_path / "a", FIELDS)
    with pytest.raises(ConfigError, match="'x' must be a shape"):
        write(tmp_path / "c", {"x": "big"})


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.tensorgen_framework(name)) for name in ("torch", "jax", "tensorflow")]
)
def test_tensors_of_any_framework_on_the_device(name, tensorgen_device):
    framework, place = importlib.import_module(name), tensorgen_device.native
    if name == "torch":
        tensor = framework.tensor([1.5], dtype=framework.bfloat16, device=place, requires_grad=True)
    elif name == "jax":
        tensor = framework.device_put(framework.numpy.array([1.5], framework.numpy.bfloat16), place)
    else:
        with framework.device(place):
            tensor = framework.identity(framework.constant([1.5], framework.bfloat16))
    assert (to_numpy(tensor).dtype, to_numpy(tensor).tolist()) == ("f4", [1.5])
    assert_batches_equal({"a": [tensor]}, {"a": (np.array([1.5]),)})
    with pytest.raises(AssertionError, match="differs in 1 of 1"):
        assert_batches_equal(tensor, np.array([1.5 + 1e-12]))
    with pytest.raises(AssertionError, match="on one side only"):
        assert_batches_equal(tensor, np.float32([1.5]), check_dtype=True)


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        ((np.ones(2),), {"x": np.ones(2)}, r"has batch\[0\], but should have batch\['x'\]"),
        ((np.ones(2),), {0: np.ones(2)}, "is made as"),
        ((np.ones(2), {}), (np.ones(2),), "is made as"),
        (np.ones(2), np.ones((1, 2)), "has shape"),
        (np.float32([0.1]), np.float64([0.1]), r"At \(0,\) it is 0.1000000"),
        (np.int64([2**53 + 1]), np.float64([2**53]), "differs"),
        (np.array(np.nan), np.array(1.0), "differs"),
        (np.array(["a"]), np.array([b"b"]), "differs"),
        (np.array(["1"]), np.array([1]), "differs"),
    ],
)
def test_differences_are_found_at_full_precision(actual, expected, words):
    with pytest.raises(AssertionError, match=words):
        assert_batches_equal(actual, expected)


def test_nans_tolerances_and_types():
    assert_batches_equal(
        [np.float32([np.nan, 0.1]), np.array(["a"])], (np.array([np.nan, 0.1]), np.array([b"a"])), rtol=1e-6
    )
    with pytest.raises(AssertionError, match="is int32, but should be int64"):
        assert_batches_equal(np.int32([1]), np.int64([1]), check_dtype=True)
