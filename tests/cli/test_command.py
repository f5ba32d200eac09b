import re
import subprocess
import sys

import numpy as np
import pytest

from support import command, run_script, write
from tensorgen.cli.main import main


@pytest.mark.slow
def test_the_demo_learns_and_prints_statistics(tmp_path):
    pytest.importorskip("keras")
    result = subprocess.run([sys.executable, "-m", "tensorgen", "demo"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    first, last = map(int, re.search(r"from (\d+)% after one epoch to (\d+)%", result.stdout).groups())
    assert first < last >= 90
    assert re.search(r"samples +│ +4,096", result.stdout)
    assert not list(tmp_path.iterdir())


def test_the_demo_without_keras_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr("tensorgen.frameworks.keras.demo_model.find_spec", lambda name: None)
    assert main(["demo"]) == 2
    assert "pip install keras tensorflow" in capsys.readouterr().err


def test_a_wrong_call_has_status_2(capsys):
    assert main(["nonsense"]) == 2
    assert "invalid choice" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["inspect", "check", "profile", "repack", "devices", "demo"])
def test_help_has_an_example(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"\n  tensorgen {name}" in capsys.readouterr().out


def test_commands_import_no_framework_and_print_plainly_into_a_pipe(shards, tmp_path):
    out, err = run_script(
        tmp_path,
        """
        import sys
        from tensorgen.cli.main import main
        for more in ["inspect"], ["check"], ["profile", "--seconds=0.1", "--workers=0"], ["repack", "--output=out"]:
            assert main([*more, "shards"]) == 0
        print({"keras", "tensorflow", "torch", "jax"} & set(sys.modules))
        """,
        {"PYTHONIOENCODING": "ascii"},
    )
    assert (out.splitlines()[-1], "\x1b" in out, " \n" in out, err) == ("set()", False, False, "")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("", 2, "COMMAND"),
        ("check nowhere", 2, "no file or folder"),
        ("inspect junk.h5", 1, "not an HDF5 file"),
        ("profile junk.h5", 1, "not an HDF5 file"),
        ("profile odd.h5", 2, "For example: --inputs 'a' --outputs 'b'"),
        ("profile odd.h5 --inputs a b", 2, "--layout rows"),
        ("inspect odd.h5 --inputs aa", 2, "Did you mean 'a'"),
        ("check odd.h5 --outputs a", 2, "needs --inputs"),
        ("profile odd.h5 --workers 1,x", 2, "'x' is not a whole number"),
        ("profile odd.h5 --seconds nan", 2, "not a number above 0"),
        ("profile odd.h5 --compare junk.h5", 2, "not the output of"),
        ("profile odd.h5 --html odd.h5", 2, "would overwrite"),
        ("profile odd.h5 --html no/page.html", 2, "can be written"),
        ("repack odd.h5", 2, "--output"),
        ("repack odd.h5 --output out --shard-size big", 2, "not a size"),
        ("profile recipe.py", 2, "recipe.py:train"),
        ("profile absent.py:train", 2, "cannot be read"),
        ("profile recipe.py:test", 2, "It has raises, number, fails"),
        ("profile recipe.py:raises", 2, "recipe.py, line 2: ZeroDivisionError"),
        ("profile recipe.py:number", 2, "not int"),
        ("profile recipe.py:fails --inputs a", 2, "sets its own"),
        ("profile recipe.py:fails", 1, "transform raised KeyError: 5 (recipe.py:4)"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, monkeypatch, capfd, arguments, status, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensorgen.cli.command_input.worker_count", lambda _: 0)
    write(tmp_path / "odd.h5", a=np.ones((3, 4)), b=np.ones((3, 4)))
    (tmp_path / "junk.h5").write_text("junk")
    (tmp_path / "recipe.py").write_text(
        "from tensorgen import Loader\ndef raises(): 1 / 0\ndef number(): return 3\n"
        "def fails(): return Loader('odd.h5', 'a', transform=lambda s, rng: {}[5], num_workers=0)\n"
    )
    out, err = command(capfd, *arguments.split(), status=status)
    assert (out, err.count("tensorgen: "), "Traceback" in err) == ("", 1, False)
    assert words in err
