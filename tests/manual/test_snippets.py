"""The snippets of the README, the tutorial and the how-to pages: they run, print what is shown, and draw no warning."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from api.test_for_ml4h import Map
from serving import Served
from support import ROOT, command

keras = pytest.importorskip("keras")

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
# Those of datasets.md need files of their own, and have their tests in api/test_known_data_sets.py.
HOW_TO = sorted({path.name for path in (ROOT / "docs/how-to").iterdir()} - {"datasets.md"})
PLAIN_PAGES = set(HOW_TO) - {"ml4h.md", "multi-gpu.md", "other-machines.md", "patches.md", "s3.md", "testing.md"}


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "playground"
    subprocess.run([sys.executable, ROOT / "examples/example_files.py", folder], check=True, capture_output=True)
    return folder


@pytest.fixture
def run_page(example_files, tmp_path, monkeypatch, capfd, caplog):
    """A function that runs a page's code and commands in order, with some of its text replaced, and gives its names."""
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "playground"))
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    made = []

    def run(page, replacements=(), **given):
        text, names = (ROOT / page).read_text(encoding="utf-8"), {"__name__": "__main__", **given}
        for old, new in dict(replacements).items():
            assert old in text
            text = text.replace(old, new)
        made.append(names)
        blocks = BLOCK.findall(text)
        assert "python" in {language for language, *_ in blocks}
        for language, code, shown in blocks:
            capfd.readouterr()
            if language == "python":
                exec(compile(code, page, "exec"), names)
            elif language == "sh":
                for line in re.findall(r"^tensorgen (.*)", code, re.MULTILINE):
                    command(capfd, *shlex.split(line, comments=True))
            if shown:
                printed = capfd.readouterr().out
                assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
        warnings = [record.getMessage() for record in caplog.records if record.name == "tensorgen"]
        if page.endswith("bad-data.md"):  # It shows a sample being skipped.
            warnings = [warning for warning in warnings if "validate refused" not in warning]
        assert warnings == []
        return names

    yield run
    for names in made:
        names.clear()  # Its loaders stop as they are collected.


def test_the_readme(run_page):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    quicker = {"num_workers=8": "num_workers=1", "--step-ms 10": "--step-ms 10 --seconds 1 --workers 1"}
    names = run_page("README.md", quicker, model=model)
    assert (int(model.optimizer.iterations), names["loader"].stats.samples) == (10 * 13, 400)


def test_the_tutorial(run_page):
    names = run_page("docs/tutorial.md")
    assert set(names["train"].values("patient_id")).isdisjoint(names["valid"].values("patient_id"))


@pytest.mark.parametrize("page", sorted(PLAIN_PAGES))
def test_a_how_to_page(run_page, page):
    assert run_page(f"docs/how-to/{page}")


def test_the_stitched_masks_are_those_of_the_whole_volumes(run_page):
    names = run_page("docs/how-to/patches.md")
    mean, deviation = np.array(names["train"].figures["raw"], "f4")
    with h5py.File("masks.h5") as masks:
        (id,) = masks
        with h5py.File(f"scans/{id}.h5") as scan:
            np.testing.assert_array_equal(masks[id], (scan["raw"][()] - mean) / deviation > 0.5)


def test_moving_from_ml4h(run_page):
    trace, label = Map("ecg/trace", (256, 12)), Map("label", (1,))
    trace.input_name = lambda: "input_ecg"
    ecg = keras.Input((256, 12), name="input_ecg")
    model = keras.Model({"input_ecg": ecg}, {"output_label": keras.layers.Dense(1)(keras.layers.Flatten()(ecg))})
    model.compile("adam", "mae")
    names = run_page("docs/how-to/ml4h.md", model=model, maps_in=[trace], maps_out=[label])
    assert names["predictions"]["output_label"].shape == names["targets"]["output_label"].shape == (2, 1)


@pytest.mark.slow
def test_several_gpus(run_page):
    """The tests of `frameworks` run its code for Lightning and Accelerate, in several processes."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=1000, **sizes))
    assert run_page("docs/how-to/multi-gpu.md")["fine_tune"](model).global_step == 34


def test_s3(run_page, example_files, store, monkeypatch):
    shutil.copytree(example_files / "shards", store.folder / "shards")
    for name, value in store.storage_options.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    assert sum(len(y) for _, y in run_page("docs/how-to/s3.md")["loader"]) == 400


@pytest.mark.slow
def test_other_machines(run_page, tmp_path):
    with Served(tmp_path / "playground", "shards/", key="server.key") as served:
        on_loopback = {"tensorgen serve": "# tensorgen serve", "tcp://data-host:7450": served.address}
        assert run_page("docs/how-to/other-machines.md", on_loopback)["loader"].stats.samples == 400


def test_testing_a_pipeline(pytester):
    (_, code, _), *_ = BLOCK.findall((ROOT / "docs/how-to/testing.md").read_text(encoding="utf-8"))
    pytester.makepyfile(code)
    pytester.runpytest_inprocess("-k", "cpu").assert_outcomes(passed=1)
