"""Where no field is named: all that the files hold is read or told of, and a guess is called one."""

import h5py
import numpy as np
import pytest

from support import by_id, command, loader_of, pasted, report, write, write_cohort, write_episodes, write_shards, x_of
from tensorgen import Field, Groups


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr("tensorgen.cli.command_input.worker_count", lambda _: 0)


@pytest.fixture
def repacked(tmp_path_factory, capfd):
    return lambda *arguments: report(capfd, "repack", *arguments, "--output", tmp_path_factory.mktemp("out"))


def problems(found):
    return [(each["kind"], each["dataset"], each["samples"]) for each in found["problems"]]


def notes(found):
    return "\n".join(found["notes"])


def test_a_dataset_in_one_of_many_files_is_checked_and_told_of(tmp_path, capfd, repacked):
    with h5py.File(write_cohort(tmp_path, 70)[33], "a") as file:
        file["rare"] = [1, np.nan]
    found = report(capfd, "check", tmp_path, status=1)
    assert (problems(found), found["samples"], found["not_checked"]) == ([("nan", "rare", ["1033"])], 70, [])
    assert "Only 1 of 70 files has 'rare'" in notes(found)
    found = repacked(tmp_path, "--on-error", "skip")
    assert (found["samples"], found["not_copied"]) == (70, ["rare"])


def test_a_dataset_in_one_of_many_groups_is_checked_and_told_of(tmp_path, capfd, repacked, monkeypatch):
    monkeypatch.setattr("tensorgen.tools.inventory_job._CHILDREN_OF_ALL_FILES", 20)
    monkeypatch.setattr("tensorgen.tools.inventory_job._MOST_LINKS", 100)
    groups = {f"s{n}__{k}": n for n in range(100) for k in "xy"}
    path = write(tmp_path / "a.h5", **groups, s97__rare=np.inf, ids=range(100))
    found = report(capfd, "check", path, status=1)
    assert (problems(found), found["samples"], found["not_checked"]) == ([("infinity", "rare", ["s97"])], 100, ["ids"])
    assert repacked(path)["not_copied"] == ["ids", "*/rare"]


def test_links_without_end_are_told_of(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("tensorgen.tools.inventory_job._MOST_LINKS", 50)
    path = write(tmp_path / "a.h5", x=range(3))
    with h5py.File(path, "a") as file:
        group, file["gone"] = file.create_group("maze"), h5py.SoftLink("/absent")
        for _ in range(25):
            group["right"] = group = group.create_group("left")
    skipped = report(capfd, "check", path)["not_checked"]
    assert skipped[0] == "gone (it is a link that leads nowhere)"
    assert "too many links" in skipped[1]


@pytest.mark.parametrize(("having", "status", "not_copied"), [([1], 0, ["age"]), ([0, 2], 1, [])])
def test_a_dataset_of_some_shards_counts_whatever_their_lengths(tmp_path, capfd, repacked, having, status, not_copied):
    paths = write_shards(tmp_path, (5, 4, 3))
    for number, path in enumerate(paths):
        with h5py.File(path, "a") as file:
            file.update({"age": np.full(len(file["y"]), 61)} if number in having else {})
            file["palette"] = range(4)
    found = report(capfd, "check", tmp_path, status=status)
    assert ([(f["name"], f["max"]) for f in found["fields"]][2:], found["not_checked"]) == ([("age", 61)], ["palette"])
    assert sorted(repacked(tmp_path, "--on-error", "skip")["not_copied"]) == [*not_copied, "palette"]


def test_every_tree_of_groups_is_checked_and_repack_names_those_it_leaves(tmp_path, capfd, repacked):
    sizes = {"train": 2, "val": 3}
    groups = {f"{part}__s{n}__x": [1.0, 2.0] for part, size in sizes.items() for n in range(size)}
    path = write(tmp_path / "a.h5", **groups | {"val__s1__x": [np.nan, 1.0]})
    found = report(capfd, "check", path, status=1)
    assert (problems(found), found["samples"]) == ([("nan", "x", ["s1"])], 5)
    assert [(each["name"], each["nans"]) for each in found["fields"]] == [("x", 0), ("val/*/x", 1)]
    assert report(capfd, "check", path, "--groups", "train")["not_checked"] == ["val/*/x"]
    found = repacked(path)
    assert (found["samples"], found["not_copied"], "--groups /val" in notes(found)) == (2, ["val/*/x"], True)


@pytest.mark.parametrize("pattern", ["{name}_{part}", "{part}__{name}"])
@pytest.mark.parametrize(("tests", "apart"), [(2, False), (6, False), (2, True)])
def test_training_data_is_the_guess_and_test_data_is_checked_too(tmp_path, capfd, repacked, pattern, tests, apart):
    def datasets(part, x):
        return {pattern.format(name=k, part=part): v for k, v in {"x": x, "y": np.arange(len(x))}.items()}

    train, test = datasets("train", x_of(range(6))), datasets("test", np.full((tests, 4, 6), np.inf, "f4"))
    for number, each in enumerate([train, test] if apart else [train | test]):
        write(tmp_path / f"{number}.h5", **each)
    names = [name.replace("__", "/") for name in (*train, *test)]
    found = report(capfd, "inspect", tmp_path)
    assert (list(found["sample"]), found["guessed"], found["samples"]) == (names[:2], True, 6)
    found = report(capfd, "check", tmp_path, status=1)
    assert ([each["name"] for each in found["fields"]], found["samples"]) == (names, 6 + tests)
    assert ([each[:2] for each in problems(found)], "is a guess" in notes(found)) == ([("infinity", names[2])], True)
    found = repacked(tmp_path)
    assert (list(found["datasets"]), found["not_copied"]) == (names[:2], names[2:])


@pytest.mark.parametrize(
    ("datasets", "groups", "rows", "fields"),
    [
        ({f"f{n}": np.arange(7) for n in range(40)}, 40, 7, 40),
        (
            {f"fold{n}__{k}": np.ones((5 + n, *shape)) for n in range(3) for k, shape in (("x", [2]), ("y", []))},
            3,
            18,
            6,
        ),
    ],
)
def test_columns_and_folds_are_groups_only_by_a_guess(tmp_path, capfd, datasets, groups, rows, fields):
    path = write(tmp_path / "a.h5", **datasets)
    found = report(capfd, "inspect", path)
    assert (found["samples"], found["guessed"], "--layout rows" in notes(found)) == (groups, True, True)
    assert not report(capfd, "inspect", path, "--groups", "/")["notes"]
    found = report(capfd, "check", path, "--layout", "rows")
    assert (found["samples"], len(found["fields"]), found["not_checked"]) == (rows, fields, [])


@pytest.mark.parametrize("files", [1, 2])
@pytest.mark.parametrize("short", ["y", "age"])
def test_datasets_that_differ_in_rows_are_shown(tmp_path, capfd, files, short):
    for number in range(files):
        write(
            tmp_path / f"{number}.h5", **{"x": x_of(range(20)), "y": range(20), short: range(19), "palette": range(3)}
        )
    found = report(capfd, "inspect", tmp_path)
    ((name, what, detail),) = (each.values() for each in found["disagreements"])
    assert (name, what, detail.partition(", in ")[0]) == (short, "rows", "it has 19 rows where 'x' has 20")
    assert ("refusal" in found) == ((files, short) == (1, "y"))
    if "refusal" not in found:
        assert detail in notes(report(capfd, "check", tmp_path))


@pytest.mark.parametrize(
    ("datasets", "samples", "not_checked"),
    [
        ({"a": np.ones((3, 4)), "b": np.ones((3, 4))}, 3, []),
        ({"a": np.ones((10, 5)), "b": np.ones(20)}, 10, ["b"]),
        ({"obs__wide": np.ones((6, 5)), "obs__n": np.ones(6), "uns__scale": 1.5}, 6, ["uns/scale"]),
        ({"x": np.ones((6, 5)), "y": 1}, 1, []),
    ],
)
def test_a_sound_file_passes_whatever_the_guess(tmp_path, capfd, datasets, samples, not_checked):
    found = report(capfd, "check", write(tmp_path / "a.h5", **datasets))
    assert (found["samples"], found["not_checked"]) == (samples, not_checked)


@pytest.mark.parametrize(("name", "samples"), [("anndata_v0.7.8.h5ad", 30), ("deeprank2_variants.hdf5", 5)])
def test_sound_public_files_pass(corpus, capfd, name, samples):
    assert report(capfd, "check", corpus / "ml" / name)["samples"] == samples


@pytest.mark.parametrize(
    ("lengths", "odd"), [((8, 8, 8, 3), []), ((8, 8, 8, 8, 8, 3, 5), []), ((8,) * 11 + (3,), [11])]
)
def test_samples_of_a_minority_length_are_kept(tmp_path, capfd, repacked, lengths, odd):
    path = write_episodes(tmp_path / "a.h5", lengths)
    found = report(capfd, "inspect", path)
    assert ("shape=(None, 4, 6)" in found["call"], len(by_id(pasted(found["call"])))) == (True, len(lengths))
    found = report(capfd, "check", path, status=int(bool(odd)))
    assert problems(found) == [("shape", f"data/demo_{n}/{name}", []) for n in odd for name in ("x", "step")]
    assert odd or (found["fields"][0]["max"], "differ in shape" in notes(found)) == (sum(lengths) * 24 - 1, True)
    found = repacked(path, "--on-error", "skip")
    kept = by_id(loader_of(found["shards"], "step", layout=Groups("samples"), batch_size=1))
    assert ([len(kept[f"demo_{n}"][0]) for n in range(len(lengths))], found["left_out"]) == (list(lengths), [])


@pytest.mark.parametrize("lengths", [[3, 0, 7, 1] * 50, [2] * 5 + [3]])
def test_rows_of_varying_length_stay_rows(tmp_path, capfd, repacked, lengths):
    rows = np.fromiter((np.arange(length, dtype="i2") + 5 + n for n, length in enumerate(lengths)), object)
    words = np.array(["no", "yes"] * (len(rows) // 2), object)
    path = write(tmp_path / "a.h5", x=(rows, {"dtype": h5py.vlen_dtype("i2")}), y=words)
    x, y = report(capfd, "check", path)["fields"]
    assert (x["min"], x["max"]) == (5, np.concatenate(rows).max())
    assert y["classes"] == {"no": len(rows) // 2, "yes": len(rows) // 2}
    found = repacked(path, "--shard-size", "8KB")
    assert (found["layout"], len(by_id(pasted(found["call"])))) == ("rows", len(rows))
    kept = by_id(loader_of(found["shards"], Field("x"), "y", batch_size=1))
    assert {id: (x.dtype, x.tolist(), y) for id, (x, y) in kept.items()} == {
        f"a:{n}": (row.dtype, row.tolist(), words[n]) for n, row in enumerate(rows)
    }


@pytest.mark.parametrize("named", [(), ("--inputs", "x", "step", "--groups", "data")])
def test_attributes_are_copied_or_listed(tmp_path, capfd, repacked, named):
    path = write_episodes(tmp_path / "a.h5")
    with h5py.File(path, "a") as file:
        file["data"].attrs["total"] = 3
        for number, group in enumerate(file["data"].values()):
            group["x"].attrs.update({"units": "µV", "gain": np.float32([0.5, 2]), "offset": number})
    left = ["data@total", "data/*@task", "data/*/x@offset"]
    assert set(report(capfd, "inspect", path)["attributes"]) == {*left, "data/*/x@units", "data/*/x@gain"}
    found = repacked(path, *named)
    assert found["not_copied"] == [f"the attribute {name}" for name in left]
    with h5py.File(found["shards"][0], "r") as file:
        kept = dict(file["samples/demo_1/x"].attrs)
    assert (kept.pop("units"), kept["gain"].dtype, kept.pop("gain").tolist(), kept) == ("µV", "f4", [0.5, 2], {})
    again = repacked(found["shards"][0])
    assert (again["not_copied"], "guess" in notes(again)) == ([], False)


@pytest.mark.parametrize("second", [{"cat": 0, "dog": 1}, {"dog": 0, "cat": 1}])
def test_an_enums_names_are_kept_unless_shards_disagree(tmp_path, repacked, second):
    first = {"cat": 0, "dog": 1}
    for name, names in ("a", first), ("b", second):
        write(tmp_path / f"{name}.h5", x=x_of(range(3)), y=([0, 1, 1], {"dtype": h5py.enum_dtype(names, "i2")}))
    found = repacked(tmp_path, "--compression", "gzip")
    with h5py.File(found["shards"][0], "r") as file:
        kept = h5py.check_enum_dtype(file["y"].dtype), sorted(file["y"]), found["not_copied"]
    values = [0, 0, 1, 1, 1, 1]
    assert kept == ((first, values, []) if first == second else (None, values, ["the enum names of y"]))


def test_unwritten_chunks_are_told_of(tmp_path, capfd, repacked):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10, 3), "f4", chunks=(2, 3), compression="lzf")[:4] = 1
        file.create_dataset("y", (10,), "i8")
    named = report(capfd, "check", tmp_path, "--inputs", "x", "y")
    for found in named, report(capfd, "check", tmp_path), report(capfd, "inspect", tmp_path), repacked(tmp_path):
        assert [note.partition(" in /")[0] for note in found["notes"]] == [
            "'x' has 3 unwritten chunks",
            "'y' was never written",
        ]
    assert "'x' has 3 unwritten chunks" in command(capfd, "check", tmp_path)[0]
