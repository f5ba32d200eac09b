"""The columns of pandas stores, by name. The right values come from pandas."""

import os
import pickle

import h5py
import numpy as np
import pytest

from support import command, datasets_of, documented, loader_of, samples_of
from tensorgen import ConfigError, DataError, Field, Samples, Windows
from tensorgen.conventions.plain_pickle import UnloadedObject, plain_data

pd = pytest.importorskip("pandas")
pytest.importorskip("tables.file")  # With no PyTables, plain "tables" would find the tests' own folder of that name.
pytestmark = pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning", "ignore::tables.NaturalNameWarning")

FORMATS = {
    "fixed": {},
    "table": {"format": "table", "index": False},
    "compressed": {"format": "table", "data_columns": ["mass", "ok"], "complevel": 1, "index": False},
}


def events(first, count):
    n = np.arange(first, first + count)
    columns = {"mass": n * 1.5, "n": n, "eta": -n / 4, "ok": n % 3 == 0, "pt": n.astype("f4") + 100}
    return pd.DataFrame(columns, index=pd.Index(n + 1000, name="event"))


def stores(folder, frames, **options):
    paths = [str(folder / f"{number}.h5") for number in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        frame.to_hdf(path, key="df", **options)
    return paths


def read(paths, *fields, **arguments):
    with loader_of(paths, *fields, **{"batch_size": 4} | arguments) as loader:
        return loader.arrays()[1][0]


@pytest.fixture(scope="module", params=FORMATS)
def unlike(request, tmp_path_factory):
    """Two stores that differ in their order of columns, in their blocks and in a column's type, and their rows."""
    second = events(7, 6).astype({"n": float}).assign(extra=0.5)[["extra", "pt", "eta", "n", "ok", "mass"]]
    frames = [events(0, 7), second]
    return stores(tmp_path_factory.mktemp("stores"), frames, **FORMATS[request.param]), pd.concat(frames)


def test_columns_are_matched_by_name_in_each_file(unlike, caplog):
    paths, frame = unlike
    found = read(paths, {name: f"df/{name}" for name in ("mass", "n", "eta", "ok", "pt", "event", "index")})
    for name, column in frame.drop(columns="extra").assign(event=frame.index, index=frame.index).items():
        np.testing.assert_array_equal(found[name], column.to_numpy(), strict=True)
    assert not caplog.records


@pytest.mark.parametrize(
    "field",
    [
        Field(["df/pt", "df/ok", "df/mass", "df/n"]),
        Field("df", features=["pt", "ok", "mass", "n"]),
        Field("df", member=["pt", "ok", "mass", "n"]),
        Field("df", features=["pt", "eta", "ok", "mass", "n"], part=[0, 2, 3, 4]),
    ],
)
def test_several_columns_come_in_the_order_asked_for(unlike, field):
    paths, frame = unlike
    np.testing.assert_array_equal(read(paths, field), frame[["pt", "ok", "mass", "n"]].to_numpy(float))


def test_files_that_differ_in_columns_need_features(unlike):
    paths, frame = unlike
    with pytest.raises(ConfigError, match=r"0\.h5 has no 'extra'.*features='intersection'"):
        read(paths, "df")
    common = frame.drop(columns="extra").to_numpy(float)
    np.testing.assert_array_equal(read(paths, Field("df", features="intersection")), common)
    np.testing.assert_array_equal(read(paths[0], "df"), common[:7])


def test_a_column_that_a_file_lacks_is_missing(unlike):
    paths, frame = unlike
    with pytest.raises(DataError, match=r"no column 'extra'.*missing="):
        read(paths, Field("df", features="union"))
    union, extra = Field("df", features="union", missing=-7), Field("df/extra", missing=-7)
    found = read(paths, [union, extra, Field("df", features=["extra"], missing=0).mask()])
    np.testing.assert_array_equal(found[0], frame.fillna(-7).to_numpy(float))
    np.testing.assert_array_equal(found[1], frame.extra.fillna(-7))
    np.testing.assert_array_equal(found[2][:, 0], frame.extra.notna())
    figures = samples_of(paths, Field("df", features=["mass", "extra"], missing=0, standardize="channels")).figures
    np.testing.assert_allclose(figures["df"][0], frame[["mass", "extra"]].mean())


def test_a_misspelt_column_is_refused_with_the_right_names(unlike):
    for field in Field("df/mas"), Field("df", features=["n", "mas"]):
        with pytest.raises(ConfigError, match=r"no column 'mas'.*'mass', 'n', 'eta'"):
            read(unlike[0], field)


def test_windows_and_whole_files(unlike):
    paths, frame = unlike
    field, values = Field("df", features=["eta", "n"]), frame[["eta", "n"]].to_numpy()
    expected = [values[start : start + 3] for start in (*range(5), *range(7, 11))]
    np.testing.assert_array_equal(read(paths, field, layout=Windows(3)), expected)
    np.testing.assert_array_equal(read(paths, Field("df/n", offsets=2), layout=Windows(3)), np.array(expected)[:, 2, 1])
    whole = read(paths, Field("df", features=["eta", "n"], shape=(7, 2)), layout="files")
    np.testing.assert_array_equal(whole, [values[:7], [*values[7:], [0, 0]]])
    np.testing.assert_array_equal(read(paths[0], "df/mass", layout="files"), [frame.mass[:7]])


def test_workers_shuffle_cache_and_resume(tmp_path):
    frames = [events(0, 40), events(40, 30)[["pt", "eta", "n", "mass"]]]
    paths = stores(tmp_path, frames, complevel=1)
    arguments = {"batch_size": 8, "shuffle": True, "cache_size": "1MiB"}
    with loader_of(paths, Field("df", features=["mass", "eta"]), "df/n", **arguments | {"num_workers": 1}) as loader:
        for _ in range(2):
            x, n = map(np.concatenate, zip(*loader, strict=True))
            assert sorted(n) == list(range(70))
            np.testing.assert_array_equal(x, np.stack([n * 1.5, -n / 4], axis=1))
        state = loader.state_dict()
    with loader_of(paths, Field("df", features=["eta", "mass"]), "df/n", **arguments) as loader:
        with pytest.raises(ConfigError, match="does not fit"):
            loader.load_state_dict(state)


@pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
def test_a_block_is_read_once_for_all_its_columns(tmp_path, options):
    frame = events(0, 5)[["mass", "eta"]].assign(ok=1.0, phi=2.0)
    fields = ["df/mass", "df/eta", Field(["df/phi", "df/ok"]), Field("df", features="union")]
    with loader_of(stores(tmp_path, [frame], **options), fields) as loader:
        assert len(datasets_of(loader)) == 1


def test_text_and_categories_of_tables(tmp_path):
    frames = [
        pd.DataFrame({"who": ["ann", "bé", None], "kind": pd.Categorical(["T", "B", None]), "x": 1.0}),
        pd.DataFrame({"kind": pd.Categorical(["NK", "T"]), "x": 2.0, "who": ["christopher", ""]}),
        pd.DataFrame({"who": ["a much longer name"], "kind": pd.Categorical(["B"]), "x": 3.0}),
    ]
    paths, frame = stores(tmp_path, frames, **FORMATS["table"]), pd.concat(frames)
    for name in "who", "kind":
        assert read(paths, Field(f"df/{name}", missing="?")).tolist() == frame[name].fillna("?").tolist()
        with pytest.raises(DataError, match="missing="):
            read(paths, f"df/{name}")
    field = Field("df/kind", classes=["B", "NK", "T"], one_hot=False, missing=-1)
    assert read(paths, field).tolist() == [2, 0, -1, 1, 2, 0]
    assert read(paths, Field("df/kind", decode=False)).tolist() == [1, 0, -1, 0, 1, 0]
    assert read(paths, Field("df/x", shape=3), layout="files").tolist() == [[1, 1, 1], [2, 2, 0], [3, 0, 0]]
    assert sorted(samples_of(paths, "df/x", field).balanced("df/kind", 3).values("df/kind")) == ["B", "NK", "T"]
    with pytest.raises(ConfigError, match="is text and 'x' is numbers"):
        read(paths, "df")


@pytest.mark.parametrize("options", [{}, {"data_columns": True}, {"nan_rep": "none"}])
def test_text_is_missing_exactly_where_pandas_reads_it_so(tmp_path, options):
    """Since 3.1, pandas tells the text "nan" from a missing string, with a marker for each block."""
    frames = [
        pd.DataFrame({"a": ["nan", None], "b": ["x", "nan"]}, index=["nan", "i"]),
        pd.DataFrame({"a": ["nan", "y"], "b": ["z", "nan"]}, index=["j", "k"]),
    ]
    paths = stores(tmp_path, frames, format="table", **options)
    expected = pd.concat(map(pd.read_hdf, paths))
    for name in "ab":
        assert read(paths, Field(f"df/{name}", missing="?")).tolist() == expected[name].fillna("?").tolist()
    assert read(paths, Field("df/index", missing="?")).tolist() == expected.index.fillna("?").tolist()


@pytest.mark.parametrize("name", ["fixed", "table"])
def test_times_come_as_nanoseconds_whatever_their_unit(tmp_path, name):
    times = pd.Series(pd.to_datetime(["2020-01-01", "2021-06-01", None]))
    frame = pd.DataFrame({"t": times, "zoned": times.dt.tz_localize("CET"), "gap": times - times[0]})
    frame.index = pd.date_range("2000-01-01", periods=3)
    paths = stores(tmp_path, [frame, frame.astype({"t": "M8[s]"})], **FORMATS[name])
    for column, values in frame.items():
        assert (
            read(paths, Field(f"df/{column}", missing=0)).tolist()
            == [values.iloc[0].value, values.iloc[1].value, 0] * 2
        )
    assert read(paths, "df/index").tolist() == [time.value for time in frame.index] * 2
    with pytest.raises(DataError, match="marks as missing"):
        read(paths, "df/t")


@pytest.mark.parametrize("name", ["fixed", "table"])
def test_whole_numbers_as_names_a_series_and_levels_of_the_index(tmp_path, name):
    path, values = tmp_path / "store.h5", np.arange(12).reshape(4, 3)
    index = pd.MultiIndex.from_product([["b", "a"], [7, 5]], names=["run", None])
    pd.DataFrame(values, index, [2, 0, 1]).to_hdf(path, key="a/df", **FORMATS[name])
    pd.Series([True, False, True, True], list("wxyz"), name="ok").to_hdf(path, key="s", **FORMATS[name])
    fields = ["a/df", "a/df/0", Field("a/df", features=["1", "2"]), "a/df/run", "a/df/level_1", "s", "s/ok"]
    expected = [values, values[:, 1], values[:, [2, 0]], list("bbaa"), [7, 5, 7, 5], *[[True, False, True, True]] * 2]
    for found, right in zip(read(path, fields), expected, strict=True):
        np.testing.assert_array_equal(found, right, strict=True)


def test_deeplabcut_and_its_fixed_copy(corpus, tmp_path):
    path = corpus / "conventions/deeplabcut_pandas_table.h5"
    frame = pd.read_hdf(path)
    frame.iloc[:, ::-1].to_hdf(tmp_path / "fixed.h5", key="df_with_missing")
    scorer, labels = frame.columns[0][0], list(frame.columns[[4, 0]])
    fields = ["df_with_missing", f"df_with_missing/{scorer}/snout/y", f"df_with_missing/{scorer}/leftear"]
    found = read([path, tmp_path / "fixed.h5"], [*fields, Field("df_with_missing", features=labels)], batch_size=999)
    frame = pd.concat([frame, frame])
    expected = frame, frame[scorer, "snout", "y"], frame[scorer]["leftear"], frame[labels]
    for values, right in zip(found, expected, strict=True):
        np.testing.assert_array_equal(values, right)


def test_whole_numbers_are_never_rounded_to_share_a_type(tmp_path):
    paths = stores(tmp_path, [pd.DataFrame({"id": [2**53 + 1], "x": [0.5]})])
    assert read(paths, "df/id").tolist() == [2**53 + 1]
    with pytest.raises(DataError, match="would change"):
        read(paths, "df")


def test_an_empty_store_gives_no_rows(tmp_path):
    assert read(stores(tmp_path, [events(0, 0), events(3, 2)]), "df/n").tolist() == [3, 4]


def test_a_pickled_column_is_refused_with_a_cure_that_works(tmp_path):
    (path,) = stores(tmp_path, [pd.DataFrame({"who": ["ann", "bob"], "x": [1.0, 2.0]})])
    for field in "df/who", "df":
        with pytest.raises((ConfigError, DataError), match=r"pickle.*format='table'"):
            read(path, field)
    assert read(path, Field("df", features=["x"])).tolist() == [[1], [2]]
    pd.read_hdf(path, "df").to_hdf(tmp_path / "table.h5", key="df", format="table")
    assert read(tmp_path / "table.h5", "df/who").tolist() == ["ann", "bob"]


def test_a_pickle_in_an_attribute_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (path,) = stores(tmp_path, [events(0, 3)[["mass"]]], **FORMATS["table"])
    with h5py.File(path, "r+") as file:
        file["df/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps([MakesFolder()], 0))
    with pytest.raises(DataError, match="neither text nor numbers"):
        read(path, "df/mass")
    assert read(path, Field("df/table", member="values_block_0")).tolist() == [[0], [1.5], [3]]
    assert not (tmp_path / "made").exists()


def test_plain_data_is_read_as_pickle_reads_it():
    data = [("é\n", 1), {"a": None, 2: [True, -0.5, 10**30]}, (), np.int64(3), np.str_("x")]
    assert plain_data(pickle.dumps(data, 0)) == data
    assert isinstance(plain_data(pickle.dumps(os.getcwd, 0)), UnloadedObject)
    for bad in b"", b"(l", b"a.", b"g7\n.", pickle.dumps(data, 4):
        with pytest.raises(ValueError, match="pickle"):
            plain_data(bad)


@pytest.mark.parametrize(
    ("name", "raw"),
    [("fixed", {"path": "df/block0_values"}), ("table", {"path": "df/table", "member": "values_block_0"})],
)
def test_raw_blocks_keep_their_values_and_warn_where_columns_differ(tmp_path, caplog, name, raw):
    frame = events(0, 3)[["mass", "eta"]]
    paths = stores(tmp_path, [frame, frame, frame[["eta", "mass"]]], **FORMATS[name])
    stored = np.concatenate([frame, frame, frame[["eta", "mass"]]])
    read(paths[:2], Field(**raw), layout="rows")
    np.testing.assert_array_equal(read(paths, Field(**raw, decode=False), layout="rows"), stored)
    assert not caplog.records
    np.testing.assert_array_equal(read(paths, Field(**raw), layout="rows"), stored)
    (warning,) = caplog.messages
    assert f"'mass' in {paths[0]}, where it has 'eta' in {paths[2]}" in warning
    assert "Field('df', features=[...])" in warning


def test_repack_writes_the_columns(unlike, tmp_path, capfd):
    paths, frame = unlike
    command(capfd, "repack", *paths, "--inputs", "df/mass", "--outputs", "df/n", "--output", tmp_path / "out")
    samples = samples_of(tmp_path / "out", "df/mass", "df/n")
    assert sorted(zip(samples.values("df/n"), samples.values("df/mass"), strict=True)) == list(
        zip(frame.n, frame.mass, strict=True)
    )


def test_the_documented_call(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "events").mkdir()
    frame = events(0, 5).assign(charge=-1, label=3)
    stores(tmp_path / "events", [frame, frame.iloc[:, ::-1]])
    with documented("details/conventions.md", "pandas stores")["train"] as loader:
        _, (x, y) = loader.arrays()
    np.testing.assert_array_equal(x, pd.concat([frame, frame])[["mass", "eta", "charge"]].to_numpy("f4"), strict=True)
    assert y.tolist() == [3] * 10
    assert not caplog.records


def test_the_sources_of_a_mix_must_agree_on_their_columns(tmp_path, caplog):
    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})
    paths = stores(tmp_path, [frame, pd.DataFrame({"b": [2.0], "a": [1.0]})])

    def mixed(field):
        with loader_of(Samples.mix([samples_of(path, field) for path in paths]), batch_size=2) as loader:
            return next(iter(loader))[0].tolist()

    with pytest.raises(ConfigError, match="column 0 is 'a' in one, and 'b' in another"):
        mixed("df")
    assert mixed(Field("df", features=["a", "b"])) == [[1, 2]] * 2
    assert not caplog.records
    mixed("df/block0_values")
    assert "The sources of a mix differ in the columns" in caplog.text


def test_a_table_whose_records_are_columns_is_refused(tmp_path):
    with pd.HDFStore(tmp_path / "a.h5") as store:
        store.append("df", pd.DataFrame({"a": [1.0, 2], "b": [3.0, 4]}), axes=["columns"])
    with pytest.raises(DataError, match="without axes="):
        samples_of(tmp_path / "a.h5", "df")


def test_the_cure_for_an_index_of_dates_works(tmp_path):
    frame = pd.DataFrame({"a": [1.0, 2]}, index=pd.date_range("2020", periods=2).date)
    with pytest.raises(DataError, match="to_datetime"):
        samples_of(stores(tmp_path, [frame], format="table", index=False), "df/a")
    frame.index = pd.to_datetime(frame.index)
    assert read(stores(tmp_path, [frame], format="table", mode="w"), "df/a", "df/a").tolist() == [1, 2]


def test_a_block_that_is_a_pickle_draws_a_warning(tmp_path, caplog):
    samples_of(stores(tmp_path, [pd.DataFrame({"name": ["a", "b"]})]), Field("df/block0_values", shape=(None,)))
    assert "holds the bytes of a pickle" in caplog.text
