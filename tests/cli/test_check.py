import h5py
import numpy as np
import pytest

from support import STORAGES, command, damage_chunk, recipe, report, write, write_cohort, write_shards, x_of


def kinds(found):
    return sorted(
        (each["kind"], each["file"][-5:], each["dataset"] or "", each["samples"]) for each in found["problems"]
    )


def test_sound_files_give_ranges_and_classes(tmp_path, capfd):
    write(tmp_path / "a.h5", x=x_of(range(5)), y=[0, 1, 1, 1, 2], name=np.array([b"a"] * 5), scale=[1, 2])
    found = report(capfd, "check", tmp_path, "--workers", "0")
    assert (found["ok"], found["samples"], found["not_checked"]) == (True, 5, ["scale"])
    assert [(each["name"], each["min"], each["max"]) for each in found["fields"]] == [
        ("x", 0, 119),
        ("y", 0, 2),
        ("name", None, None),
    ]
    out, err = command(capfd, "check", tmp_path, "--workers", "0")
    assert ("y  0: 1, 1: 3, 2: 1" in out, out.splitlines()[-1], err) == (True, "Nothing is wrong.", "")


@pytest.mark.parametrize(("storage", "workers"), [("row chunks", 2), ("blocks", 0), ("h5py rows", 0)])
def test_all_that_is_wrong_is_listed(tmp_path, capfd, storage, workers):
    options = STORAGES[storage] | {"fletcher32": True}
    paths = write_shards(tmp_path, [16] * 8, **options)
    x = x_of(range(16))
    x[3, 0, 0], x[9, 1, :2] = np.nan, (np.inf, np.nan)
    write(paths[0], x=(x, options), y=np.arange(16))
    write(paths[1], x=(x_of(range(16)), options))
    damage_chunk(paths[1], "x", (8, 0, 0))
    write(paths[2], x=np.ones((16, 4, 7), "f4"), y=np.arange(16))
    write(paths[3], x=x_of(range(16)), y=np.arange(15))
    paths[4].write_bytes(paths[4].read_bytes()[:900])
    write(paths[5], other=1)
    found = report(capfd, "check", tmp_path, "--workers", workers, status=1)
    assert kinds(found) == [
        ("damaged", "s1.h5", "x", [f"s1:{row}" for row in range(8, 16 if storage == "blocks" else 9)]),
        ("infinity", "s0.h5", "x", ["s0:9"]),
        ("missing", "s1.h5", "y", []),
        ("missing", "s5.h5", "x", []),
        ("missing", "s5.h5", "y", []),
        ("nan", "s0.h5", "x", ["s0:3", "s0:9"]),
        ("shape", "s2.h5", "x", []),
        ("shape", "s3.h5", "y", []),
        ("unreadable", "s4.h5", "", []),
    ]
    x, y = found["fields"]
    assert (x["nans"], x["infinities"], x["min"], y["max"], found["samples"]) == (2, 1, 0, 127, 64)
    out, err = command(capfd, "check", tmp_path, "--workers", workers, status=1)
    assert ("it holds NaN, in 2 samples: s0:3, s0:9" in out, out.splitlines()[-1], err) == (
        True,
        "9 problems found.",
        "",
    )


def test_every_sample_may_lack_something(tmp_path, capfd):
    write(tmp_path / "1.h5", a=1.0, b=np.nan), write(tmp_path / "2.h5", a=2.0, c=3.0)
    found = report(capfd, "check", tmp_path, "--workers", "0", status=1)
    assert [(kind, name) for kind, _, name, _ in kinds(found)] == [("missing", "c"), ("missing", "b"), ("nan", "b")]


def test_a_recipes_fields_are_checked_as_they_are_made(tmp_path, capfd):
    write_cohort(tmp_path, 5)
    body = f"""
        x = Field("x", validate=lambda x: 1 // int(x[0, 0]) >= 0, shape=(None, 6))
        return Loader({str(tmp_path)!r}, x, Field("y", classes=3, sentinel=4), num_workers=0)
    """
    found = report(capfd, "check", recipe(tmp_path, body), "--workers", "1", status=1)
    assert kinds(found) == [("value", "00.h5", "x", ["1000"]), ("value", "03.h5", "y", ["1003"])]
    assert found["fields"][1]["classes"] == {"0": 1, "1": 1, "2": 1}
    assert "Traceback" not in str(found)


def test_text_and_one_hot_labels_have_classes_and_serial_numbers_have_none(tmp_path, capfd):
    numbers = np.arange(120)
    datasets = {
        "x": np.eye(3)[numbers % 3] / 2,
        "kind": np.eye(30, dtype="u1")[numbers // 100 * 29],
        "sex": np.array([b"F", b"M", b"M"] * 40),
        "site": np.array(["Zürich", "Oslo"] * 60, object),
        "name": np.array([f"p{n}" for n in numbers], object),
        "event_num": numbers // 5,
        "serial": numbers % 100,
    }
    found = report(capfd, "check", write(tmp_path / "a.h5", **datasets), "--workers", "0")
    assert {each["name"]: each["classes"] for each in found["fields"] if each["classes"]} == {
        "kind": {"0": 100, "29": 20},
        "sex": {"F": 40, "M": 80},
        "site": {"Oslo": 60, "Zürich": 60},
    }


def test_text_that_is_not_utf8_is_one_problem(tmp_path, capfd):
    write(tmp_path / "a.h5", x=np.array([b"caf\xe9", b"tea", b"\xe9clair"], object))
    found = report(capfd, "check", tmp_path, "--workers", "0", status=1)
    assert kinds(found) == [("value", "/a.h5", "x", ["a:0", "a:2"])]


def test_warnings_speak_of_commands(tmp_path, capfd):
    write_shards(tmp_path)[1].write_text("junk")
    body = f"return Loader({str(tmp_path)!r}, on_error='skip', num_workers=0)"
    err = command(capfd, "inspect", recipe(tmp_path, body), status=1)[1]
    assert "Leaving out 1 of 3 files, which `tensorgen check` lists" in err


MISLEADING = ["input has shape (3,)", "lead is damaged", "no type holds it", "reading failed", "too small"]


@pytest.mark.parametrize("words", MISLEADING)
@pytest.mark.parametrize(
    ("field", "kind"), [("Field('x', validate=refuse)", "value"), ("Field(read=refuse)", "unreadable")]
)
def test_the_words_of_a_users_error_do_not_set_its_kind(tmp_path, capfd, field, kind, words):
    write_cohort(tmp_path / "cohort", 2)
    body = f"""
        def refuse(_):
            raise ValueError({words!r})
        return Samples({str(tmp_path / "cohort")!r}, {field}, "y", layout="files", num_workers=0)
    """
    problems = report(capfd, "check", recipe(tmp_path, body), "--workers", "0", status=1)["problems"]
    assert [(each["kind"], each["cause"].endswith(words)) for each in problems] == [(kind, True)] * 2


def test_the_names_of_datasets_do_not_set_a_faults_kind(tmp_path, capfd):
    with h5py.File(write(tmp_path / "a.h5", x=x_of(range(4)), y=range(4)), "r+") as file:
        file["z"] = h5py.SoftLink("/damaged leads")
    write(tmp_path / "b.h5", x=x_of(range(4)), y=range(4), z=range(4))
    found = report(capfd, "check", tmp_path, "--inputs", "x", "z", "--workers", "0", status=1)
    assert kinds(found) == [("unreadable", "/a.h5", "z", [])]


def test_a_users_error_that_looks_like_a_traceback_is_shown_whole(tmp_path, capfd):
    write_cohort(tmp_path / "cohort", 1)
    body = f"""
        def refuse(_):
            raise ValueError("lead II\\nTraceback of the electrode")
        return Samples({str(tmp_path / "cohort")!r}, Field("x", validate=refuse), layout="files", num_workers=0)
    """
    (problem,) = report(capfd, "check", recipe(tmp_path, body), "--workers", "0", status=1)["problems"]
    assert problem["cause"] == "validate raised ValueError: lead II\nTraceback of the electrode"
