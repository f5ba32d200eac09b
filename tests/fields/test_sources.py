"""Where a field's values come from."""

import os

import h5py
import numpy as np
import pytest

from support import assert_same, by_id, datasets_of, loader_of, samples_of, write, write_cohort, x_of
from tensorgen import ConfigError, DataError, Field, Groups, Patches, Windows


def test_the_first_dataset_under_a_group(tmp_path):
    write(tmp_path / "a.h5", ecg__instance_10=[1, 1], ecg__instance_2__lead=([2, 2], {"compression": "lzf"}))
    write(tmp_path / "b.h5", ecg=[3, 3])
    assert samples_of(tmp_path, "ecg", layout="files", on_error="skip").ids == ["b"]
    assert samples_of(tmp_path, Field("ecg", first=True), layout="files").values(Field("ecg", first=True)).tolist() == [
        [2, 2],
        [3, 3],
    ]
    with pytest.raises(ConfigError, match="first=True"):
        samples_of(tmp_path / "a.h5", "ecg")


def test_attributes_are_taken_at_the_scan_and_belong_to_every_row(tmp_path):
    for name, site, gain in ("a", "Zürich", [1, 2]), ("b", np.bytes_(b"Rio"), [3.5, 4]):
        with h5py.File(write(tmp_path / f"{name}.h5", x=x_of(range(2))), "a") as file:
            file.attrs["site"], file["x"].attrs["gain"] = site, np.array(gain, "f4" if name == "b" else ">i2")
    for _ in range(2):  # The second time, from the index cache.
        fields = ["x", Field(attribute="site"), Field("x", attribute="gain"), Field("x", attribute="gain", part=1)]
        with loader_of(tmp_path, fields) as loader:
            (((_, sites, gains, second),),) = loader
            assert not any(storage.needs_h5py for source in datasets_of(loader) for storage in source.index.formats)
        assert sites.tolist() == ["Zürich", "Zürich", "Rio", "Rio"]
        assert gains.tolist() == [[1, 2], [1, 2], [3.5, 4], [3.5, 4]]
        assert second.tolist() == [2, 2, 4, 4]
    with pytest.raises(ConfigError, match=r"No file has an attribute 'sight'.*has 'site'"):
        samples_of(tmp_path, ["x", Field(attribute="sight")])


@pytest.mark.parametrize("text", ["S3", h5py.string_dtype()])
def test_members_of_records(tmp_path, text):
    records = np.zeros(5, [("e", ">f4"), ("n", "i2"), ("p", "f4", (3,)), ("name", text)])
    records["e"], records["n"], records["p"], records["name"] = (
        range(5),
        range(5, 10),
        x_of(range(5), (3,)),
        list("abcde"),
    )
    path = write(tmp_path / "a.h5", events=(records, {"compression": "gzip"}))
    fields = [Field("events", member=m) for m in ("e", ["e", "n"])] + [Field("events", member="p", part=[2, 0])]
    with loader_of(path, fields, Field("events", member="name", dtype=str), layout="rows") as loader:
        both = np.stack([records["e"], records["n"]], axis=1)
        assert_same(list(loader), [((records["e"], both, records["p"][:, [2, 0]]), np.array(list("abcde")))])
        assert text != "S3" or len(datasets_of(loader)) == 1
    with pytest.raises((ConfigError, DataError), match=r"no member 'q'.*'e', 'n'"):
        samples_of(path, Field("events", member="q"))


def test_columns_are_stacked_in_a_type_that_holds_them(tmp_path):
    path = write(
        tmp_path / "a.h5", a=np.arange(3, dtype="u1"), b=np.ones((3, 1), "f4"), n=[1, 2**53 + 1, 3], m=np.eye(3)
    )
    assert_same(samples_of(path, Field(["a", "b"]))[2], (np.array([2, 1]),))
    assert samples_of(path, Field(["a", "b"]))[2][0].dtype == "f4"
    assert samples_of(path, Field(["m", "m"]))[0][0].shape == (3, 2)
    with pytest.raises(DataError, match=r"'a:1'.*9007199254740993, which a cast to float64 would change"):
        list(loader_of(path, Field(["n", "b"])))
    with pytest.raises(ConfigError, match="cannot be stacked"):
        samples_of(path, Field(["a", "m"]))


def test_one_absent_column_of_a_stack_is_missing_alone(tmp_path):
    write(tmp_path / "1.h5", g__a=[1.0, 2], g__b=[3.0, 4]), write(tmp_path / "2.h5", g__a=[5.0])
    field = Field(["g/a", "g/b"], missing=-1)
    assert samples_of(tmp_path, field, layout="rows").values(field).tolist() == [[1, 3], [2, 4], [5, -1]]
    bag = Field(["g/a", "g/b"], missing=-1, shape=(None, 2), pad=9)
    assert samples_of(tmp_path, bag, layout="files").values(bag).tolist() == [[[1, 3], [2, 4]], [[5, -1], [9, 9]]]


def test_the_files_name(tmp_path):
    write(tmp_path / "cats" / "cat_01.h5", x=[0]), write(tmp_path / "dogs" / "dog_17.h5", x=[0, 1])
    samples = samples_of(tmp_path, "x", layout="rows")
    assert samples.values(Field(filename=True)).tolist() == ["cat_01", "dog_17", "dog_17"]
    assert samples.values(Field(filename=r"_(\d+)", dtype=int)).tolist() == [1, 17, 17]
    assert samples.values(Field(filename=r"(\w+)/[^/]*$", classes=["dogs", "cats"], one_hot=False)).tolist() == [
        1,
        0,
        0,
    ]
    with pytest.raises(DataError, match=r"dog_17.*no value in the file's name"):
        samples.values(Field(filename="cat"))


def test_a_dataset_can_belong_to_all_of_its_files_rows(tmp_path):
    write(tmp_path / "a.h5", x=[1, 2], label=7, spacing=[0.5, 2, 3])
    found = by_id(loader_of(tmp_path, "x", [Field("label", axis=None), Field("spacing", axis=None)]))
    assert_same(found, {f"a:{row}": (row + 1, 7, np.array([0.5, 2, 3])) for row in range(2)})
    assert samples_of(tmp_path, "x", layout="rows").values("label").tolist() == [7, 7]


@pytest.mark.parametrize("options", [{}, {"chunks": (2,), "compression": "gzip"}])
def test_text_comes_as_str(tmp_path, options):
    words = ["a", "naïve", "", "x" * 40, "b"]
    text = {"dtype": h5py.string_dtype()}
    path = write(tmp_path / "a.h5", v=(words, text | options), s=np.array([w.encode() for w in words]), one=("é", text))
    with loader_of(path, ["v", "s", Field("s", dtype=str), Field("one", axis=None)], batch_size=3) as loader:
        _, ((variable, fixed, decoded, one),) = loader.arrays()
    assert variable.tolist() == decoded.tolist() == words == [word.decode() for word in fixed.tolist()]
    assert one.tolist() == ["é"] * 5
    assert samples_of(path, "v").values("s").tolist() == words


def test_text_that_is_not_utf8_is_an_error_of_its_sample(tmp_path):
    path = write(tmp_path / "a.h5", s=np.array([b"fine", b"caf\xe9"]))
    with pytest.raises(DataError, match=r"'a:1'.*not UTF-8"):
        list(loader_of(path, Field("s", dtype=str)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_read_function_gets_the_file_or_the_group_and_is_repeatable(tmp_path, workers):
    write_cohort(tmp_path / "files", 4)
    field = Field(read=lambda file: file["x"][0, :2] + np.random.random())
    first, again = ([x for (x,) in loader_of(tmp_path / "files", field, num_workers=n)] for n in (0, workers))
    assert_same(again, first)
    assert np.array_equal(first[0].astype(int), x_of(range(4))[:, 0, :2])
    path = write(tmp_path / "a.h5", g__p__x=1, g__q__x=2)
    named = Field(read=lambda group: group.name)
    assert by_id(loader_of(path, named, layout=Groups("g"), num_workers=workers)) == {"p": ("/g/p",), "q": ("/g/q",)}


@pytest.mark.parametrize("layout", ["rows", Windows(2), Patches((2, 3))])
def test_a_read_function_can_take_the_samples_index(tmp_path, layout):
    path = write(tmp_path / "a.h5", x=np.arange(30).reshape(5, 6))
    ((x, same),) = loader_of(path, "x", Field(read=lambda file, index: file["x"][index]), layout=layout)
    assert_same(same, x)


def test_a_read_function_is_cached_only_on_request(tmp_path):
    write_cohort(tmp_path, 4)
    calls = {"plain": 0, "kept": 0}

    def reader(name):
        def read(file):
            calls[name] += 1
            return np.random.random(3)

        return read

    def epochs(cache_size):
        kept = Field(read=reader("kept"), cache=True, shape=(4,), dtype="float32")
        with loader_of(tmp_path, Field(read=reader("plain")), kept, cache_size=cache_size) as loader:
            return [next(iter(loader)) for _ in range(3)]

    cached = epochs("1MiB")
    assert calls == {"plain": 12, "kept": 4}
    assert_same(cached, epochs(0))
    assert not np.array_equal(cached[0][0], cached[1][0])


def test_a_read_function_that_fails_follows_on_error(tmp_path):
    write_cohort(tmp_path, 4)
    picky = Field(read=lambda file: file["x" if file["y"][()] != 2 else "nothing"][0, 0])
    with pytest.raises(DataError, match=r"(?s)'1002'.*read raised KeyError.*lambda"):
        list(loader_of(tmp_path, picky))
    assert list(by_id(loader_of(tmp_path, picky, on_error="skip", max_errors=1))) == ["1000", "1001", "1003"]
    odd = Field(read=lambda file: file["y"][()] % 2 or None, missing=-1)
    assert samples_of(tmp_path, "y").values(odd).tolist() == [-1, 1, -1, 1]
    with pytest.raises(DataError, match=r"shape=\.\.\."):
        list(loader_of(tmp_path, Field(read=lambda file: np.ones(file["y"][()]))))


def test_a_read_function_that_kills_its_worker_is_a_bad_sample(tmp_path):
    write_cohort(tmp_path, 4)
    deadly = Field(read=lambda file: os._exit(3) if file["y"][()] == 1 else 0)
    assert list(by_id(loader_of(tmp_path, deadly, num_workers=1, on_error="skip", max_errors=1))) == [
        "1000",
        "1002",
        "1003",
    ]


@pytest.mark.parametrize(
    "storage", [{}, {"chunks": (2,), "compression": "gzip"}, {"chunks": (1,), "compression": "lzf"}]
)
def test_records_whose_members_differ_in_width_are_promoted(tmp_path, storage):
    narrow = np.array([(1, 0.5, [1, 2], b"a")] * 3, [("n", ">i2"), ("e", "f4"), ("v", "u1", 2), ("s", "S1")])
    wide = np.array([(70_000, 0.1, [3, 400], b"bc")] * 3, [("n", "i4"), ("e", "f8"), ("v", "u2", 2), ("s", "S2")])
    paths = [write(tmp_path / f"{name}.h5", t=(values, storage)) for name, values in (("a", narrow), ("b", wide))]
    samples = samples_of(paths, ["t", Field("t", member="e")], layout="rows")
    with loader_of(samples) as loader:
        _, ((records, energies),) = loader.arrays()
    assert records.dtype == wide.dtype
    assert (records == np.concatenate([narrow.astype(wide.dtype), wide])).all()
    assert energies.tolist() == [samples[row][0][1] for row in range(6)] == [0.5] * 3 + [0.1] * 3


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("x", "f8"), ("y", "i8")], "its member 'y' is int64, but in .* it is float32"),
        ([("x", "f8"), ("y", "f4", 2)], "its member 'y' is"),
        ([("y", "f4"), ("x", "f8")], "members in another order"),
        ([("x", "f8"), ("z", "f4")], "only one has 'y'"),
    ],
)
def test_records_that_cannot_be_promoted_are_refused_by_member(tmp_path, members, words):
    write(tmp_path / "a.h5", t=np.zeros(3, [("x", "f8"), ("y", "f4")]))
    write(tmp_path / "b.h5", t=np.zeros(3, members))
    with pytest.raises(DataError, match=words):
        samples_of(tmp_path, Field("t", member="x"), layout="rows")


def test_messages_call_records_and_bytes_so(tmp_path):
    path = write(tmp_path / "a.h5", t=np.zeros(3, [(name, "f4") for name in "abcde"]), s=np.zeros(3, "S44"))
    assert "t () records of 5 members" in repr(samples_of(path, "t"))
    with pytest.raises(ConfigError, match=r"s  \(3,\)  bytes\n  t  \(3,\)  records"):
        samples_of(path, "other")
