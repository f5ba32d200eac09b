"""The profiler, on planted bottlenecks. Each is many times the size of any other stage, whatever the machine."""

import json
import os
from dataclasses import fields
from html.parser import HTMLParser

import h5py
import numpy as np
import pytest

from support import ROOT, STORAGES, command, loader_of, recipe, report, write, write_cohort, write_shards
from tensorgen.tools.profile import verdict
from tensorgen.tools.profile.compare import compare
from tensorgen.tools.profile.sweep import _next_count, _usual_counts
from tensorgen.tools.profile.trial import Trial

QUICK = "--seconds", "0.4", "--workers", "1"


def noise(*shape):
    return np.random.default_rng(0).integers(16, size=shape, dtype="u1")


def many_files(folder):
    write_cohort(folder, 300)
    return [folder, "--batch-size", "150"]


def large_rows(folder):
    return [write(folder / "a.h5", x=np.zeros((32, 1 << 20), "u1")), "--batch-size", "4"]


def slow_storage(folder):
    write_cohort(folder)
    return [
        recipe(folder, f"return Loader({str(folder)!r}, Field(read=lambda f: time.sleep(0.005) or 0), batch_size=4)")
    ]


def compressed(folder):
    return [write(folder / "a.h5", x=(noise(64, 1 << 17), {"chunks": (1, 1 << 17), "compression": "gzip"}))]


def slow_transform(folder):
    write_shards(folder)
    return [
        recipe(folder, f"return Loader({str(folder)!r}, transform=lambda s, rng: time.sleep(0.002) or s, batch_size=8)")
    ]


def tiny_batches(folder):
    return [write(folder / "a.h5", x=np.arange(10_000)), "--batch-size", "1"]


def huge_output(folder):
    write_shards(folder)
    wide = "lambda batch, rng: (np.broadcast_to(np.float64(0), (len(batch[0]), 1 << 16)),)"
    return [recipe(folder, f"return Loader({str(folder)!r}, batch_transform={wide})")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "bottleneck", "cure"),
    [
        (many_files, "open", "tensorgen repack"),
        (large_rows, "read", "fewer bytes"),
        (slow_storage, "read", "read functions"),
        (compressed, "decode", "cache_size"),
        (slow_transform, "transform", "batch_transform"),
        (tiny_batches, "handover", "batch_size"),
        (huge_output, "handover", "smaller arrays"),
    ],
)
def test_a_planted_bottleneck_is_named_with_its_cure(tmp_path, capfd, plant, bottleneck, cure):
    found = report(capfd, "profile", *plant(tmp_path), "--seconds", "1", "--workers", "1")
    assert found["bottleneck"] == bottleneck, found["stages"]
    assert cure in " ".join(found["verdict"]) or (bottleneck == "read" and "storage" in " ".join(found["verdict"]))
    assert sum(found["stages"].values()) == pytest.approx(1)


def test_a_trainer_that_is_fed_has_no_bottleneck_and_one_that_is_not_waits(tmp_path, capfd):
    arguments = "profile", *slow_transform(tmp_path), "--seconds", "0.8", "--workers", "1,0"
    slow, quick = (report(capfd, *arguments, "--step-ms", step) for step in (10_000, 1))
    assert (slow["bottleneck"], slow["trainer"]["fewest_workers"]) == ("none", 0)
    assert (quick["bottleneck"], quick["trainer"]["fewest_workers"]) == ("transform", None)
    assert quick["trainer"]["wait_share"] > 0.9
    assert [(trial["workers"], len(trial["processes"])) for trial in quick["trials"]] == [(0, 0), (1, 1)]
    assert quick["samples_per_second"] == max(trial["samples_per_second"] for trial in quick["trials"]) <= 500 * 1.5


def trial(workers, batch_seconds, trainer_cpu=0.0, cpu=1.0, stage="transform", megabytes=1.0, queued=0.0):
    known = {"queued_workers": queued * workers}
    known |= {"workers": workers, "batches": 1, "seconds": batch_seconds, "trainer_cpu": trainer_cpu}
    known |= {"processes": [{"cpu": cpu}] * workers, "megabytes_per_second": megabytes / batch_seconds}
    known["stage_seconds"] = {stage: (workers + trainer_cpu) * batch_seconds}
    return Trial(
        **dict.fromkeys(field.name for field in fields(Trial)) | known | {"samples_per_second": 1 / batch_seconds}
    )


@pytest.fixture
def two_cores(monkeypatch):
    for module in "sweep", "trial", "verdict", "worker_advice":
        monkeypatch.setattr(f"tensorgen.tools.profile.{module}.usable_cores", lambda: 2)


def judged(shards, trials, step=None, **settings):
    with loader_of(shards, **settings) as loader:
        found = verdict.judge(loader._batch_source.runner.plan, trials, [], {"kind": "none"}, step, cold=False)
    return " ".join(found["verdict"]), found["settings"]


def test_workers_that_wait_are_tried_and_counted_past_the_cores(shards, two_cores):
    waiting = {count: trial(count, 0.12 / count, trainer_cpu=0.02, cpu=0.03) for count in (1, 2, 4)}
    assert [_next_count(waiting, step) for step in (None, 0.011, 0.001)] == [[16], [11], [16]]
    assert "about 22 workers, which mostly wait" in judged(shards, list(waiting.values()), 0.005)[0]
    assert "more of them should help, even past the 2 cores" in judged(shards, [waiting[2]])[0]
    assert "about 12 workers, each with a core" in judged(shards, [trial(4, 0.03)], 0.005)[0]


@pytest.mark.parametrize("stage", ["transform", "read"])
@pytest.mark.parametrize("step", [None, 0.005])
def test_workers_that_lack_a_core_are_not_said_to_wait(shards, two_cores, stage, step):
    trials = {count: trial(count, 0.12 / count, cpu=0.2, queued=0.8, stage=stage) for count in (1, 2)}
    words, settings = judged(shards, list(trials.values()), step)
    assert ("mostly wait" in words, "storage" in words, "busy with other work" in words) == (False, False, True)
    assert (settings["num_workers"], _next_count(trials, step)) == (2, [])


@pytest.mark.parametrize(
    ("trials", "step", "workers"),
    [
        ([trial(2, 0.06, cpu=0.03)], None, 4),
        ([trial(2, 0.06, cpu=0.03)], 0.011, 11),
        ([trial(1, 0.06), trial(2, 0.03)], 0.005, 2),
        ([trial(1, 0.06, cpu=0.03), trial(2, 0.059, cpu=0.03)], None, 1),
        ([trial(0, 0.01), trial(1, 0.02)], None, 1),
    ],
)
def test_the_verdict_names_the_workers_of_the_settings(shards, two_cores, trials, step, workers):
    words, settings = judged(shards, trials, step)
    assert (settings["num_workers"], f"num_workers={workers}" in words) == (workers, True)
    assert ("should help" in words) == (step is None and workers > trials[-1].workers)


@pytest.mark.parametrize(
    ("settings", "megabytes", "cures", "pasted"),
    [
        ({"batch_size": 1}, 0.001, ["batch_size"], {"batch_size": 32}),
        ({"batch_size": 8}, 0.3, ["batch_size"], {"batch_size": 32}),
        ({"batch_size": 32}, 0.001, ["batch_size"], {"batch_size": 100}),
        ({"batch_size": 64, "transform": lambda s, rng: s}, 0.001, ["batch_transform"], {}),
        ({"batch_size": 64, "transform": lambda s, rng: s}, 9, ["batch_transform", "smaller arrays"], {}),
    ],
)
def test_the_cures_for_the_handover_and_their_settings(shards, settings, megabytes, cures, pasted):
    words, found = judged(shards, [trial(1, 0.01, stage="handover", megabytes=megabytes)], **settings)
    assert [cure for cure in ("batch_size", "batch_transform", "smaller arrays") if cure in words] == cures
    assert found == {"num_workers": 1, **pasted}


def test_ragged_samples_and_repacks_groups_need_no_flag(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("tensorgen.cli.command_input.worker_count", lambda _: 0)
    for name, length in ("ann", 3), ("bob", 5), ("cy", 5):
        write(tmp_path / "in" / f"{name}.h5", x=np.ones((length, 2)), y=1)
    rows = np.fromiter((np.ones(n) for n in range(5)), object)
    sequences = write(tmp_path / "a.h5", x=(rows, {"dtype": h5py.vlen_dtype("f8")}))
    command(capfd, "repack", tmp_path / "in", "--output", tmp_path / "out")
    for path, shape in (tmp_path / "in", (None, 2)), (tmp_path / "out", (None, 2)), (sequences, (None,)):
        found = report(capfd, "profile", path, "--seconds", "0.05", "--workers", "0")
        assert (f"x {shape} float64" in found["data"], found["batch_size"]) == (True, 32)
        assert found["verdict"][-1].endswith(f"Field('x', shape={shape}).")


def test_how_long_a_trainer_would_wait():
    assert [trial(workers, 3).wait_share(1) for workers in (0, 2)] == pytest.approx([3 / 4, 2 / 3])
    assert [trial(2, 1, cpu).wait_share(9) for cpu in (0, 1)] == pytest.approx([0, 0.1])


def test_which_numbers_of_workers_are_tried(two_cores):
    assert list(map(_usual_counts, (1, 2, 12, 200))) == [[0, 1], [0, 1, 2], [0, 1, 2, 4, 8, 12], [0, 1, 4, 8, 16, 32]]
    scaling = {count: trial(count, 8 / count) for count in (1, 4, 8)}
    assert (_next_count(scaling, None), _next_count(scaling, 1.4)) == ([16], [6])
    assert _next_count(scaling | {16: trial(16, 0.9)}, None) == []


def test_waste_fields_that_need_h5py_and_poor_mixing_are_told(tmp_path, capfd):
    wide = noise(2000, 8, 64), {"chunks": (100, 8, 64), "compression": "gzip"}
    path = write(tmp_path / "a.h5", x=wide, y=(np.arange(2000, dtype="u2"), {"compression": "szip"}))
    body = (
        f"print('noise'); return Loader({str(path)!r}, Field('x', part=0), 'y', shuffle_buffer='40KiB', num_workers=0)"
    )
    found = report(capfd, "profile", recipe(tmp_path, body), *QUICK, "--baseline")
    assert found["decoded_per_delivered"] == pytest.approx(8, rel=0.1)
    assert (found["direct_share"], [field["why_not"] is None for field in found["fields"]]) == (0.5, [True, False])
    assert found["shuffle"]["mixing"] < 0.7
    assert "shuffle_buffer" in found["settings"]
    assert found["baseline_samples_per_second"] > 0


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="--cold needs posix_fadvise")
def test_a_cold_trial_drops_its_files_and_stops_after_one_epoch(shards, capfd, monkeypatch):
    dropped, advise = set(), os.posix_fadvise

    def note(descriptor, offset, size, advice):
        dropped.update([os.fstat(descriptor).st_ino] * (advice == os.POSIX_FADV_DONTNEED))
        advise(descriptor, offset, size, advice)

    monkeypatch.setattr(os, "posix_fadvise", note)
    found = report(capfd, "profile", *shards, "--cold", "--workers", "0,1", "--baseline")
    assert dropped == {path.stat().st_ino for path in shards}
    assert [trial["batches"] for trial in found["trials"]] == [4, 4]


@pytest.mark.parametrize(
    ("rate", "noise", "result"),
    [(130, 0.1, "faster"), (70, 0.1, "slower"), (130, 0.4, "within noise"), (104, 0, "within noise")],
)
def test_a_change_is_judged_against_its_noise(rate, noise, result):
    same = {"data": "", "batch_size": 1, "cores": 1, "cold": False, "trials": [], "noise": noise}
    assert compare(same | {"samples_per_second": 100}, same | {"samples_per_second": rate})["result"] == result


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.words = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= set(dict(attributes))

    def handle_data(self, data):
        self.words += data


def test_the_report_and_its_page_keep_names_as_text_and_compare_with_format_1(tmp_path, capfd):
    name = "<script>[bold]\x1b[31m&"
    path = write(tmp_path / "a.h5", **{name: (noise(40, 4, 6), STORAGES["h5py rows"])})
    before, page = ROOT / "tests" / "cli" / "profile-1.json", tmp_path / "page.html"
    out, err = command(capfd, "profile", path, *QUICK, "--html", page, "--compare", before, "--step-ms", "0.001")
    found = Page(page.read_text(encoding="utf-8"))
    for text in out, found.words:
        assert "<script>[bold]\\x1b[31m&" in text
        assert "\x1b" not in text
        assert f"Best: {json.loads(before.read_text())['samples_per_second']:,.0f} to " in text
    assert (out.splitlines()[-1][:13], err) == ("num_workers=1", "")
    assert found.tags.count("svg") == 3
    assert "script" not in found.tags
    assert not {"src", "href"} & found.attributes
