import re
import subprocess
import sys

import pytest

from tensorgen.cli.main import main


def test_the_demo_learns_and_prints_statistics(tmp_path):
    result = subprocess.run([sys.executable, "-m", "tensorgen", "demo"], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    first, last = map(int, re.search(r"from (\d+)% after one epoch to (\d+)%", result.stdout).groups())
    assert first < last >= 90
    assert re.search(r"samples +│ +4,096", result.stdout)
    assert not list(tmp_path.iterdir())


def test_the_demo_without_keras_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setattr("tensorgen.frameworks.keras.demo_model.find_spec", lambda name: None)
    assert main(["demo"]) == 2
    assert 'pip install ".[tensorflow]"' in capsys.readouterr().err


def test_a_wrong_call_has_status_2(capsys):
    with pytest.raises(SystemExit) as caught:
        main(["nonsense"])
    assert caught.value.code == 2
    assert "invalid choice" in capsys.readouterr().err
