"""Each mistake gets one clear error, before training starts."""

import os
import pickle
import threading

import numpy as np
import pytest

from support import write, x_of
from tensorgen import ConfigError, DataError, Loader


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("batch_size", [0, -1, 2.5, "8", True, None]),
        ("num_workers", [-1, 1.5, "many", None, True]),
        ("seed", [-1, 0.5, "a"]),
        ("shuffle", ["no", None]),
        ("drop_last", ["yes"]),
        ("layout", ["row", None]),
        ("shuffle_buffer", [0, -5, "lots", 1.5]),
        ("cache_size", [-1, "1 parsec", None]),
        ("rank", [-1, 1]),
        ("world_size", [0, 2]),
        ("transform", [3, lambda sample: sample]),
        ("batch_transform", ["mixup", lambda a, b, c: a]),
        ("on_error", ["ignore"]),
        ("max_errors", [-1, 1.5, "3"]),
        ("timeout", [0, None, float("inf"), float("nan")]),
        ("inputs", [3, "", [], {}, ["x", None], {"x", "y"}]),
        ("outputs", ["y"]),
        ("paths", [None, 3, [], [3], "", b"a.h5"]),
    ],
)
def test_a_wrong_argument_is_named(shards, name, values):
    for value in values:
        with pytest.raises(ConfigError, match=name):
            Loader(**{"paths": shards, name: value})


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("nothing/*.h5", "No file matches 'nothing/\\*.h5'"),
        (["shards", "more*.h5"], "No file matches 'more"),
        ("absent.h5", "There is no file or folder .*absent.h5"),
        ("empty", "has no file ending in .h5"),
        (["shards", "shards/s1.h5"], "s1.h5 2 times"),
        ("ftp://127.0.0.1/a.h5", "is a URL"),
    ],
)
def test_paths_that_give_nothing(shards, tmp_path, monkeypatch, paths, message):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    with pytest.raises(ConfigError, match=message):
        Loader(paths)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ecg/trase", "Did you mean 'ecg/trace'"),
        ("TRACE", "Did you mean 'ecg/trace'"),
        ("ecg", "is a group, not a dataset. It holds 'ecg/trace'"),
        ("zzz", r"No file has a dataset 'zzz'. .*holds:\n  label +\(3,\)"),
    ],
)
def test_a_misspelt_dataset(tmp_path, name, message, workers):
    path = write(tmp_path / "a.h5", ecg__trace=np.zeros((3, 2)), label=np.zeros(3))
    with pytest.raises(ConfigError, match=message):
        Loader(path, name, "label", num_workers=workers, on_error="skip")


@pytest.mark.parametrize(
    ("make", "message"), [(lambda p: p.write_text("a,b"), "not an HDF5 file"), (os.mkfifo, "not a regular")]
)
def test_a_file_that_is_not_hdf5(tmp_path, make, message):
    make(tmp_path / "a.h5")
    with pytest.raises(DataError, match=f"a.h5: it is {message}"):
        Loader(tmp_path / "a.h5", num_workers=1)


@pytest.mark.parametrize("others", [0, 2])
def test_fields_of_unequal_length(shards, others):
    write(shards[0], x=x_of(range(5)), y=np.arange(4))
    with pytest.raises(DataError, match=r"s0.h5: .*same length.*'x' is \(5, 4, 6\), 'y' is \(4,\)"):
        Loader(shards[: 1 + others], num_workers=0)


def test_no_batch_left(shards):
    with pytest.raises(ConfigError, match="batch_size is 101, and there are 100 samples"):
        Loader(shards, batch_size=101, drop_last=True, num_workers=0)


def test_a_weight_needs_outputs(shards):
    with pytest.raises(ConfigError, match="sample_weight needs outputs"):
        Loader(shards, "x", sample_weight="y")


def test_a_function_that_cannot_travel(shards):
    lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"cannot be sent to the workers.*lock.*num_workers=0"):
        Loader(shards, transform=lambda sample, rng: lock and sample, num_workers=1)


def test_a_batch_that_does_not_exist(shards):
    loader = Loader(shards, num_workers=0)
    with pytest.raises(IndexError, match="no batch 4"):
        loader.batch(4)
    for call in lambda: loader.batch("1"), lambda: loader.batch(0, -1), lambda: loader.set_epoch(1.5):
        with pytest.raises(ConfigError, match="whole number"):
            call()
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_use_after_close(shards, workers):
    with Loader(shards, batch_size=2, num_workers=workers) as loader:
        batches = iter(loader)
        next(batches)
    loader.close()
    for use in lambda: next(batches), lambda: iter(loader), loader.with_ids, lambda: loader.batch(0):
        with pytest.raises(ConfigError, match="closed"):
            use()
    assert (len(loader), loader.worker_pids, loader.state_dict()["batch"]) == (50, [], 1)
