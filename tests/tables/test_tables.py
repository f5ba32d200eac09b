"""Tables of labels and lists of ids, as people save them."""

import numpy as np
import pandas as pd
import pytest

from support import by_id, loader_of, samples_of, write, write_cohort, write_episodes, write_shards
from tensorgen import ConfigError, DataError, Field, Groups, Samples, Windows

CLEAN = "sample_id,age,site\n1002,61.5,Zürich\n1000,47,Rio\n1001,1033.25,Köln\n"
AGES, SITES = [47, 1033.25, 61.5], ["Rio", "Köln", "Zürich"]


@pytest.fixture
def cohort(tmp_path):
    return samples_of(write_cohort(tmp_path / "files", 3))


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return saved


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1033", "1.033"),
        CLEAN.replace(",", "\t").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("1033.25", '"1,033.25"'),
        CLEAN.replace("61.5", '"61,5"').replace("1033.25", '"1033,25"'),
        "Age, and site, of the cohort\nage\n\n" + CLEAN,
        "Cohort,,\n,,\n" + CLEAN.replace("\n1000", "\n\n,,\n1000") + ",,\n",
        CLEAN.replace(",", " , "),
        CLEAN.replace("sample_id,age,site", "Sample ID,AGE,Site"),
        CLEAN.replace("\n", ",\n"),
        ",sample_id,age,site\n0,1002,61.5,Zürich\n1,1000,47,Rio\n2,1001,1033.25,Köln\n",
        '"eid","age","site"\n"1",1002,61.5,"Zürich"\n"2",1000,47,"Rio"\n"3",1001,1033.25,"Köln"\n',
        CLEAN.replace("sample_id", ""),
        CLEAN.replace("sample_id", "who"),
        CLEAN.replace("1002,", "1002.0,").replace("1000,", "1000.h5,").replace("1001,", "01001,"),
        CLEAN + "1000,47.0,Rio\n9999,1,Elsewhere\n9999,2,Elsewhere\n",
        CLEAN + CLEAN,
        CLEAN.replace("1000,", "1e+03,"),
        "age,site\n47,Rio\n1033.25,Köln\n61.5,Zürich\n",
        ",age,site\n0,47,Rio\n1,1033.25,Köln\n2,61.5,Zürich\n",
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(cohort, saved, content):
    path = saved(content)
    assert cohort.values(Field(table=path, column="age")).tolist() == AGES
    assert cohort.values(Field(table=str(path), column="site")).tolist() == SITES


@pytest.mark.parametrize(
    "table",
    [
        {"1001": 1033.25, 1000: 47, 1002.0: 61.5},
        {1000 + n: {"age": age, "site": "?"} for n, age in enumerate(AGES)},
        {"id": [1002, 1001, 1000], "age": AGES[::-1]},
        {"age": np.array(AGES)},
        pd.DataFrame({"id": [1002.0, 1001.0, 1000.0], "age": AGES[::-1]}),
        pd.DataFrame({"age": AGES[::-1]}, index=["1002", "1001", "1000"]),
        pd.DataFrame({"age": AGES[::-1]}, index=pd.RangeIndex(1002, 999, -1)),
        pd.DataFrame({"age": AGES}),
        pd.Series(AGES[::-1], index=[1002, 1001, 1000]),
    ],
)
def test_mappings_and_data_frames(cohort, table):
    assert cohort.values(Field(table=table, column="age")).tolist() == AGES


def test_types_of_columns(cohort, saved):
    path = saved("id,n,flag,code\n1000,1,True,007\n1001,2,false,1\n1002,3,TRUE,None\n")
    values = lambda column, **steps: cohort.values(Field(table=path, column=column, **steps))  # noqa: E731
    np.testing.assert_array_equal(values("n"), np.array([1, 2, 3]), strict=True)
    np.testing.assert_array_equal(values("flag"), np.array([True, False, True]), strict=True)
    assert values(["flag", "n"], dtype="float32").tolist() == [[1, 1], [0, 2], [1, 3]]
    assert values("code", dtype=str).tolist() == ["007", "1", "None"]
    assert values("code", missing=-1).tolist() == [7, 1, -1]
    assert values("code", classes=["None", "1", "007"], one_hot=False).tolist() == [2, 1, 0]
    assert cohort.values(Field(table={1000 + n: [n, -n] for n in range(3)})).tolist() == [[0, 0], [1, -1], [2, -2]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "\n1000,48,Rio\n", "line 6: the id '1000' has 48.0, but on line 3 it has 47.0"),
        (CLEAN + "1000.0,,Rio\n", "line 5: the id '1000' has nothing"),
        (CLEAN.replace("47", "4x7"), "line 3, column 'age': '4x7' is not a number"),
        ('id,age\n1000,"1,234"\n1001,5\n1002,6\n', "line 2.*decimals or thousands"),
        (CLEAN.replace("61.5", "61,5"), "line 2: it has 4 cells, but the header has 3"),
        (CLEAN.replace("age", "ages"), "no column 'age'. Did you mean 'ages'"),
        (CLEAN.replace("site", "age"), "2 columns named 'age'"),
        (CLEAN.replace("\n1", "\n2"), "'sample_id' holds '2002'.*ids are '1000'.*none match"),
        ("a_id,b_id,age\n1000,1001,1\n1001,1002,2\n1002,1000,3\n", "'a_id' and 'b_id' could each"),
        ("age\n1\n2\n", "each of the 3 samples, but it has 2"),
        ("", "is empty"),
        ("id,age\n", "no rows"),
        (CLEAN.replace("Rio", '"Rio'), "line 3: a quotation mark is opened"),
        (b"PK\x03\x04\x00\x00", "not text"),
    ],
)
def test_what_is_unclear_is_an_error_that_names_the_place(cohort, saved, content, words):
    with pytest.raises(ConfigError, match=words):
        cohort.values(Field(table=saved(content), column="age"))


def test_the_column_of_ids_can_be_named_or_ignored(cohort, saved):
    path = saved("a_id,b_id,age\n1000,1001,1\n1001,1002,2\n1002,1000,3\n")
    assert cohort.values(Field(table=path, column="age", on="B ID")).tolist() == [3, 1, 2]
    assert cohort.values(Field(table=saved(CLEAN), column="age", on="row")).tolist() == [61.5, 47, 1033.25]


@pytest.mark.parametrize(
    ("content", "cause"), [("id,y\n1000,5\n1002,7\n", "no row"), ("id,y\n1000,5\n1001,NA\n1002,7", "no value")]
)
def test_ids_with_no_row_follow_on_error(tmp_path, saved, content, cause):
    paths, table = write_cohort(tmp_path / "files", 3), saved(content)
    with pytest.raises(DataError, match=f"'1001'.*{cause} in y of .*table.csv"):
        loader_of(paths, "x", Field(table=table, column="y"))
    with loader_of(paths, "y", Field(table=table, column="y"), on_error="skip", batch_size=1) as loader:
        assert [(x.item(), y.item()) for x, y in loader] == [(0, 5), (2, 7)]
        assert [fault.sample for fault in loader.stats.errors] == ["1001"]
    assert [y for _, y in by_id(loader_of(paths, "y", Field(table=table, column="y", missing=-1))).values()] == [
        5,
        -1,
        7,
    ]


def test_position_counts_the_files_that_are_left_out_or_refuses(tmp_path):
    paths, shards = write_cohort(tmp_path / "files", 3), write_shards(tmp_path / "shards", (1, 1, 1))
    paths[0].write_text(""), shards[0].write_text("")
    field = Field(table={"age": AGES}, column="age")
    assert samples_of(paths, on_error="skip").values(field).tolist() == AGES[1:]
    with pytest.raises(ConfigError, match="cannot be joined by position"):
        samples_of(shards, on_error="skip").values(field)


def test_stored_ids_and_other_keys(tmp_path):
    path = write(tmp_path / "a.h5", x=range(4), exam=[12, 10, 11, 13], patient=[b"p", b"q", b"p", b"q"])
    table = {"patient_id": [11, 10, 13, 12], "exam": [10, 11, 12, 13], "y": [0, 1, 2, 3]}
    samples = samples_of(path, "x", Field(table=table, column="y"), id="exam")
    assert by_id(loader_of(samples)) == {"12": (0, 2), "10": (1, 0), "11": (2, 1), "13": (3, 3)}
    assert samples.select([3, 0]).values(Field(table={"q": 60, "p": 50}, by="patient")).tolist() == [60, 50]
    assert samples_of(path, "x").values(Field(table={f"a:{n}": -n for n in (3, 2, 1, 0)})).tolist() == [0, -1, -2, -3]


def test_stored_ids_must_be_unique(tmp_path):
    path = write(tmp_path / "a.h5", x=range(4), exam=[0, 10, 11, 0])
    with pytest.raises(DataError, match=r"'a:3'.*its id, '0', is also that of 'a:0'"):
        samples_of(path, "x", id="exam")
    assert samples_of(path, "x", id="exam", on_error="skip").ids == ["10", "11"]


def test_a_table_may_name_episodes_or_files(tmp_path):
    path = write_episodes(tmp_path / "a.h5", (3, 2))
    windows = samples_of(path, "x", layout=Windows(2, within="data"))
    assert windows.values(Field(table={"demo_1": 8, "demo_0": 7})).tolist() == [7, 7, 8]
    assert samples_of(path, "success", layout=Groups("data")).values(Field(table={"a": 5})).tolist() == [5, 5]


@pytest.mark.parametrize(
    "content",
    [
        "1002\n1000\n",
        "1002\r\n\r\n1000",
        "1002.0\n1000.0\n".encode("utf-16"),
        "\ufeffmrn\n 1002 \n1000\n1002\n",
        "Training set, 2026\n\nwho\n1002\n1000\n",
        ",0\n0,1002\n1,1000\n",
        "0\n1002\n1000\n",
        "age;Sample ID\n1,5;1002\n2,5;1000\n",
        "1002,x\n1000,y\n",
        "1002.h5\n1000.h5\n",
    ],
)
def test_lists_of_ids(cohort, saved, content):
    assert cohort.select(ids=saved(content)).ids == ["1002", "1000"]


@pytest.mark.parametrize("content", ["9999\n1000\n", "id\n1000\n9999\n"])
def test_an_unknown_id_in_a_list_follows_on_error(tmp_path, cohort, saved, content, caplog):
    with pytest.raises(ConfigError, match="1 ids that no sample has, such as '9999'"):
        cohort.select(ids=saved(content))
    assert samples_of(tmp_path / "files", on_error="skip").select(ids=saved(content)).ids == ["1000"]
    assert "'9999'" in caplog.text


def test_samples_from_a_tables_lines(tmp_path, saved):
    write(tmp_path / "a.h5", data__b0=np.eye(3), data__b1=(2 * np.eye(3), {"compression": "gzip"}))
    write(tmp_path / "b.h5", data__b0=3 * np.eye(3))
    table = saved("Name;File;bucket;Row;mag\nt1;b.h5;b0;2;1,5\nt2;a.h5;b1;0;2,5\nt3;a.h5;b0;1;3,5\nt4;b.h5;b0;0;4,5\n")
    samples = Samples.from_table(
        table, ".", Field(column="mag"), dataset="bucket", within="data", id="name", num_workers=0
    )
    expected = {"t1": ([0, 0, 3], 1.5), "t2": ([2, 0, 0], 2.5), "t3": ([0, 1, 0], 3.5), "t4": ([3, 0, 0], 4.5)}
    assert samples.ids == list(expected)
    for shuffle in False, True:
        assert {id: (x.tolist(), y) for id, (x, y) in by_id(loader_of(samples, shuffle=shuffle)).items()} == expected
    assert samples.select(samples.values("mag") > 3).ids == ["t3", "t4"]
    whole = Samples.from_table({"dataset": ["data/b1", "/data/b0"]}, file=tmp_path / "a.h5", num_workers=0)
    assert [(id, x.trace()) for id, (x,) in zip(whole.ids, whole, strict=True)] == [("b1", 6), ("b0", 3)]
    files = Samples.from_table({"path": ["b.h5", "a.h5"]}, "data/b0", folder=tmp_path, num_workers=0)
    assert files.ids == ["b", "a"]


@pytest.mark.parametrize(
    ("line", "kind", "words"),
    [
        ("a.h5,x,3", DataError, "line 3 names row 3, of 3"),
        ("a.h5,z,0", DataError, "'z'.*no such dataset"),
        ("b.h5,x,0", DataError, "b.h5: the file does not exist"),
        ("a.h5,x,1", ConfigError, "line 3 names the same sample as line 2"),
        ("a.h5,x,-1", ConfigError, "line 3: '-1' in the column 'row' is not a row number"),
        ("a.h5,,1", ConfigError, "line 3 has nothing in the column 'dataset'"),
    ],
)
def test_a_faulty_line(tmp_path, saved, line, kind, words):
    write(tmp_path / "a.h5", x=[5, 6, 7])
    table = saved(f"file,dataset,row\na.h5,x,1\n{line}\n")
    with pytest.raises(kind, match=words):
        Samples.from_table(table, num_workers=0)
    if kind is DataError:
        assert list(Samples.from_table(table, num_workers=0, on_error="skip")) == [(6,)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("name,age\nECG_C,1\nECG_A,2\nECG_B,3\n", "'name' holds 'ECG_C'.*none match"),
        ("RecordID,age\n7,1\n8,2\n9,3\n", "'RecordID' holds"),
        ("no,age\n1002,1\n77,2\n78,3\n", "few match"),
        ("who,site_id,age\n1000,1001,1\n1001,1002,2\n1002,1000,3\n", "'site_id' and 'who' could each"),
        ("who,site_id,age\n1000,1001,1\n1001,1002,2\n1002,5,3\n", "could each"),
        ("id;age\n1000;1.200\n1001;950\n1002;12.000\n", "line 2.*decimals or thousands"),
    ],
)
def test_a_doubtful_column_is_never_guessed_at(cohort, saved, content, words):
    with pytest.raises(ConfigError, match=words):
        cohort.values(Field(table=saved(content), column="age"))


def test_paths_match_and_chance_hits_do_not(cohort, saved):
    paths = "path,age\nd/files/1002.h5,3\nC:\\d\\1000.h5,1\n1001.h5,2\n"
    chance = "who,patient_id,age\n1002,1000,3\n1000,5,1\n1001,6,2\n"
    for content in paths, chance:
        assert cohort.values(Field(table=saved(content), column="age")).tolist() == [1, 2, 3]
    assert cohort.select(ids=saved("1002,1000")).ids == ["1002", "1000"]
