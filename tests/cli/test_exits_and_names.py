"""Recipes that exit, and names that are not UTF-8."""

import re
import signal
import sys

import h5py
import numpy as np
import pytest

from support import by_id, command, loader_of, recipe, x_of
from tensorgen import Field, Groups


@pytest.mark.parametrize(("code", "status"), [("1", 1), ("7", 7), ("'no data'", 1), ("0", 2), ("", 2)])
@pytest.mark.parametrize("name", ["serve", "check"])
def test_a_recipe_that_exits_fails_the_command(short_folder, capfd, monkeypatch, name, code, status):
    monkeypatch.setattr("sys.path", list(sys.path))
    flags = ["--bind", f"ipc://{short_folder}/socket"] if name == "serve" else []
    _, err = command(capfd, name, recipe(short_folder, f"import sys\nsys.exit({code})"), *flags, status=status)
    assert f"recipe.py, line 6: the recipe called sys.exit({code})" in err


def test_sigterm_during_a_recipe_still_ends_the_server_quietly(short_folder, capfd):
    body = f"import signal\nsignal.raise_signal({signal.SIGTERM.value})"
    assert command(capfd, "serve", recipe(short_folder, body), "--bind", f"ipc://{short_folder}/socket") == ("", "")


def add(file, name, values):
    file[name] = file.create_dataset(None, data=values)


def test_repack_keeps_a_datasets_name_that_is_not_utf8(tmp_path, capfd):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        add(file, b"caf\xe9/gr\xf6\xdfe", x_of(range(6)))
        file[b"caf\xe9/gr\xf6\xdfe"].attrs["unit"] = "mm"
    assert loader_of(tmp_path / "a.h5").batch(0)[0].shape == (6, 4, 6)
    command(capfd, "repack", tmp_path / "a.h5", "--output", tmp_path / "out", "--workers", 0)
    with h5py.File(next((tmp_path / "out").iterdir())) as file:
        dataset = file[b"caf\xe9/gr\xf6\xdfe"]
        np.testing.assert_array_equal(np.sort(dataset, axis=0), x_of(range(6)))
        assert dataset.attrs["unit"] == "mm"


def test_repack_keeps_a_samples_name_that_is_not_utf8(tmp_path, capfd):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for length, name in enumerate([b"M\xfcller", b"Meier"], 2):
            add(file, b"people/" + name + b"/x", np.ones((length, 2)))
    flags = "--groups", "people", "--output", tmp_path / "out", "--workers", 0
    command(capfd, "repack", tmp_path / "a.h5", *flags)
    found = by_id(loader_of(tmp_path / "out", Field("x", shape=(None, 2)), layout=Groups("samples"), batch_size=1))
    assert {re.split(r"[/\u2215]", id)[-1]: len(x) for id, (x,) in found.items()} == {
        "M\udcfcller": 2,
        "Meier": 3,
    }
