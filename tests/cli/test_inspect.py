import h5py
import numpy as np
import pytest

from support import (
    CORPUS,
    STORAGES,
    by_id,
    command,
    labels,
    pasted,
    recipe,
    report,
    write,
    write_cohort,
    write_episodes,
    write_shards,
)


def test_datasets_across_shards_the_layout_the_cost_and_a_call(tmp_path, capfd):
    write_shards(tmp_path, **STORAGES["blocks"])
    found = report(capfd, "inspect", tmp_path)
    x = {"name": "x", "shape": "(27-40, 4, 6)", "dtype": "float32", "chunks": "(8, 2, 4)", "filters": "shuffle+gzip"}
    assert found["datasets"][0].items() >= (x | {"files": 3, "bytes": 9600}).items()
    assert (found["layout"], found["samples"], found["disagreements"], found["guessed"]) == ("rows", 100, [], False)
    assert "8 rows share their chunks" in found["fields"][0]["cost"]
    assert labels(pasted(found["call"])) == list(range(100))
    assert command(capfd, "inspect", tmp_path)[0].endswith(found["call"] + "\n")


def test_where_shards_disagree_and_what_cannot_be_read(tmp_path, capfd):
    paths = write_shards(tmp_path, (4, 4, 4, 4))
    write(paths[1], x=(np.ones((4, 4, 7)), {"compression": "gzip"}))
    paths[2].write_text("junk")
    found = report(capfd, "inspect", tmp_path, status=1)
    assert [(each["dataset"], each["what"]) for each in found["disagreements"]] == [
        ("x", "shape"),
        ("x", "type"),
        ("x", "storage"),
        ("y", "missing"),
    ]
    assert all("s1.h5" in each["detail"] for each in found["disagreements"])
    assert [fault["file"] for fault in found["unreadable"]] == [str(paths[2])]
    assert len(by_id(pasted(found["call"]))) == 8


def test_files_and_groups_as_samples(tmp_path, capfd):
    write_cohort(tmp_path / "cohort")
    assert report(capfd, "inspect", tmp_path / "cohort")["layout"] == "files"
    for name, lengths in ("a", (9, 4, 14)), ("b", (5,)):
        write_episodes(tmp_path / f"{name}.h5", lengths)
    found = report(capfd, "inspect", tmp_path / "*.h5")
    assert [each["name"] for each in found["datasets"]] == ["data/*/step", "data/*/success", "data/*/x"]
    assert [x.shape for x, _ in pasted(found["call"])] == [(4, 14, 4, 6)]


def test_many_groups_and_many_datasets_stay_readable(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("tensorgen.tools.inventory_job._CHILDREN_OF_ALL_FILES", 50)
    groups = write(tmp_path / "groups.h5", **{f"s{n}__{k}": n for n in range(300) for k in "xy"})
    out = command(capfd, "inspect", groups)[0]
    assert "* stands for 300 children, of which 50 were looked at" in out
    wide = write(
        tmp_path / "wide.h5", **{f"events__{chr(97 + n % 26) * (n // 26 + 1)}": np.ones(5) for n in range(263)}
    )
    assert len((out + command(capfd, "inspect", wide)[0]).splitlines()) < 60
    assert len(command(capfd, "inspect", wide, "--all")[0].splitlines()) > 263


def test_odd_names_stay_text_and_the_call_still_runs(tmp_path, capfd):
    names = "[red]it's\n\x1b]0;\u202e", '"); raise SystemExit #\\'
    path = write(tmp_path / "a [1]'.h5", **{names[0]: np.eye(3)[:, :2], names[1]: range(3)})
    with h5py.File(path, "a") as file:
        file["loop"], file["nowhere"] = file["/"], h5py.SoftLink("/absent")
    out = command(capfd, "inspect", path)[0]
    assert all(character.isprintable() or character == "\n" for character in out)
    assert "[red]it's\\n" in out
    assert len(by_id(pasted(out[out.index("from tensorgen") :]))) == 3


def test_named_fields_and_recipes(shards, tmp_path, capfd):
    assert list(report(capfd, "inspect", *shards, "--inputs", "y", "x", "--layout", "rows")["sample"]) == ["y", "x"]
    body = f"return Samples({str(shards[0])!r}, 'x', layout=Windows(5), num_workers=0)"
    assert report(capfd, "inspect", recipe(tmp_path, body))["sample"] == {"x": "(5, 4, 6) float32"}


@pytest.mark.parametrize("path", sorted(CORPUS.glob("ml/*")) or [None], ids=lambda path: path and path.name)
def test_the_call_for_a_public_file_runs(corpus, path, capfd):
    found = report(capfd, "inspect", path)
    assert len(by_id(pasted(found["call"]))) == found["samples"]
