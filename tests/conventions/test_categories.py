"""Categories by name: anndata's categorical and nullable columns, and HDF5's enums."""

import h5py
import numpy as np
import pytest

from support import command, documented, loader_of, samples_of
from tensorgen import ConfigError, DataError, Field, Groups, Patches, Samples, Windows

KINDS = [["B", "T", "T", "B"], ["T", "NK", "NK", "T"]]
NAMES = KINDS[0] + KINDS[1]
CLASSES = ["T", "NK", "B"]
NUMBERS = [CLASSES.index(name) for name in NAMES]
WEATHER = {"sun": 0, "rain": 1, "fog": 2}


@pytest.fixture(scope="module")
def anndata():
    return pytest.importorskip("anndata")


@pytest.fixture(scope="module")
def write_cells(anndata):
    def write(path, **obs):
        frame = pytest.importorskip("pandas").DataFrame(obs).rename(index=str)
        with anndata.settings.override(allow_write_nullable_strings=True):
            cells = anndata.AnnData(np.ones((len(frame), 2), "f4"), frame)
            cells.write_h5ad(path, convert_strings_to_categoricals=False)
        return str(path)

    return write


@pytest.fixture(scope="module")
def cells(write_cells, tmp_path_factory):
    """Two files whose codes mean different things."""
    pd, folder = pytest.importorskip("pandas"), tmp_path_factory.mktemp("study") / "cells"
    folder.mkdir()
    columns = {
        "kind": KINDS,
        "donor": [["d1", "d1", "d2", "d2"], ["d2", "d3", "d4", "d4"]],
        "gappy": [["B", None, "T", "B"], [None, "NK", "", "T"]],
        "dose": [[10, 20, None, 10], [20, 50, 50, 20]],
        "cluster": [["0", "10", "2", "0"], ["2", "2", "3", "10"]],
    }
    return [
        write_cells(folder / f"{n}.h5ad", **{name: pd.Categorical(values[n]) for name, values in columns.items()})
        for n in range(2)
    ]


def read(paths, *fields, **arguments):
    with loader_of(paths, *fields, **{"batch_size": 3} | arguments) as loader:
        return loader.arrays()[1][0]


def numbered(path, classes, **arguments):
    return Field(path, classes=classes, one_hot=False, **arguments)


def write_enum(path, names, enum, **options):
    with h5py.File(path, "w") as file:
        codes = np.vectorize(enum.get)(names)
        file.create_dataset("sky", data=codes, dtype=h5py.enum_dtype(enum, "u1"), **options)
    return str(path)


def test_a_categorical_gives_its_names(cells, caplog):
    assert read(cells, "obs/kind").tolist() == NAMES
    assert read(cells, numbered("obs/kind", CLASSES)).tolist() == NUMBERS
    np.testing.assert_array_equal(read(cells, Field("obs/kind", classes=CLASSES)), np.eye(3)[NUMBERS])
    assert read(cells, Field("obs/kind", decode=False)).tolist() == [0, 1, 1, 0, 1, 0, 0, 1]
    assert read(cells, ["obs/kind", Field(["obs/kind", "obs/donor"])])[1][5].tolist() == ["NK", "d3"]
    assert not caplog.records


def test_a_number_of_classes_needs_names_that_are_numbers(cells):
    with pytest.raises(ConfigError, match=r"classes=\['B', 'T', 'NK'\]"):
        read(cells, Field("obs/kind", classes=3))
    assert read(cells, numbered("obs/cluster", 11)).tolist() == [0, 10, 2, 0, 2, 2, 3, 10]


def test_a_name_that_classes_lacks_is_a_bad_sample_or_a_sentinel(cells):
    with pytest.raises(DataError, match="'NK', which is none of its classes"):
        read(cells, Field("obs/kind", classes=["B", "T"]))
    assert read(cells, numbered("obs/kind", ["B", "T"], sentinel="NK")).tolist() == [0, 1, 1, 0, 1, -1, -1, 1]


def test_values_select_split_and_balanced_go_by_name(cells, caplog):
    samples = samples_of(cells, "X", Field("obs/kind", classes=CLASSES))
    assert samples.values("obs/kind").tolist() == NAMES
    assert samples.select(samples.values("obs/kind") == "NK").values("obs/donor").tolist() == ["d3", "d4"]
    for seed in range(3):
        first, second = (set(part.values("obs/donor")) for part in samples.split([0.5, 0.5], by="obs/donor", seed=seed))
        assert not first & second
    for part in samples.split([0.5, 0.5], stratify="obs/kind"):
        assert sorted(part.values("obs/kind")) == ["B", "NK", "T", "T"]
    assert sorted(samples.balanced("obs/kind", 6).values("obs/kind")) == ["B", "B", "NK", "NK", "T", "T"]
    assert not caplog.records


def test_a_row_with_no_category_is_missing(cells):
    with pytest.raises(DataError, match=r"no category.*missing="):
        read(cells, "obs/gappy")
    assert read(cells, "obs/gappy", on_error="skip", max_errors=9).tolist() == ["B", "T", "B", "NK", "", "T"]
    filled = ["B", "unknown", "T", "B", "unknown", "NK", "", "T"]
    assert read(cells, Field("obs/gappy", missing="unknown")).tolist() == filled
    assert read(cells, Field("obs/gappy").mask()).tolist() == [name != "unknown" for name in filled]
    classes = ["B", "T", "NK", "", "unknown"]
    assert read(cells, numbered("obs/gappy", classes, missing="unknown")).tolist() == list(map(classes.index, filled))
    for no_category in {"missing": -1}, {"sentinel": -1}:
        assert read(cells, numbered("obs/gappy", classes, **no_category)).tolist() == [0, -1, 1, 0, -1, 2, 3, 1]
    samples = samples_of(cells, "X", Field("obs/gappy", classes=classes, missing="unknown"))
    assert samples.values("obs/gappy").tolist() == filled
    assert sorted(samples.balanced("obs/gappy", 4).values("obs/gappy")) == ["", "B", "NK", "T"]


def test_categories_that_are_numbers(cells):
    assert read(cells, Field("obs/dose", missing=0)).tolist() == [10, 20, 0, 10, 20, 50, 50, 20]
    np.testing.assert_array_equal(read(cells, Field("obs/dose", missing=np.nan))[:4], [10, 20, np.nan, 10])
    assert read(cells, numbered("obs/dose", [50, 20, 10], missing=-1)).tolist() == [2, 1, -1, 2, 1, 0, 0, 1]


def test_bare_codes_keep_their_values_and_warn_once_if_they_differ(cells, caplog):
    read(cells[0], "obs/kind/codes")
    assert read(cells, numbered("obs/kind/codes", CLASSES), layout="rows").tolist() == NUMBERS
    assert read(cells, Field("obs/kind/codes", dtype=str), layout="rows").tolist() == NAMES
    read(cells, Field("obs/kind/codes", decode=False), layout="rows")
    assert not caplog.records
    codes, _ = read(cells, ["obs/kind/codes", Field("obs/kind/codes", classes=2)], layout="rows")
    assert codes.tolist() == [0, 1, 1, 0, 1, 0, 0, 1]
    (warning,) = caplog.messages
    assert f"0 is 'B' in {cells[0]}, and 'NK' in {cells[1]}" in warning


def test_a_code_with_no_category_is_a_bad_sample(write_cells, tmp_path):
    path = write_cells(tmp_path / "a.h5ad", kind=pytest.importorskip("pandas").Categorical(KINDS[0]))
    with h5py.File(path, "r+") as file:
        file["obs/kind/codes"][1:3] = 2, -2
    with pytest.raises(DataError, match="the code 2"):
        read(path, Field("obs/kind", missing="?"))
    assert read(path, Field("obs/kind", missing="?"), on_error="skip", max_errors=9).tolist() == ["B", "B"]


def test_windows_and_whole_files(cells):
    field = numbered("obs/kind", CLASSES)
    assert read(cells, field, layout=Windows(3)).tolist() == [NUMBERS[n : n + 3] for n in (0, 1, 4, 5)]
    assert read(cells, field, layout=Windows(3, across_files=True)).tolist() == [NUMBERS[n : n + 3] for n in range(6)]
    assert read(cells, "obs/kind", layout="files").tolist() == KINDS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["ml/anndata_v0.7.8.h5ad", "conventions/cellxgene_small_perturbations.h5ad"])
def test_every_categorical_of_a_public_file(anndata, corpus, name):
    obs = anndata.read_h5ad(corpus / name).obs.select_dtypes("category")
    fields = {column: Field(f"obs/{column}", dtype=str, missing="?") for column in obs}
    found = read(corpus / name, fields, batch_size=1000)
    assert found
    for column, values in found.items():
        assert values.tolist() == obs[column].astype(object).fillna("?").astype(str).tolist()


def test_the_older_forms_of_anndata_beside_the_new(cells, tmp_path):
    with h5py.File(tmp_path / "v7.h5ad", "w") as file:
        file["obs/__categories/kind"] = np.array(["T", "B"], h5py.string_dtype())
        file["obs/kind"] = np.array([0, 1], "i1")
        file["obs/kind"].attrs["categories"] = file["obs/__categories/kind"].ref
    assert read(tmp_path / "v7.h5ad", "obs/kind").tolist() == [0, 1]
    assert read([cells[1], tmp_path / "v7.h5ad"], "obs/kind").tolist() in (KINDS[1] + ["T", "B"], ["T", "B", *KINDS[1]])
    with h5py.File(tmp_path / "v6.h5ad", "w") as file:
        file["obs"] = np.array([(b"a", 1), (b"b", 0)], [("index", "S1"), ("kind", "i1")])
        file["uns/kind_categories"] = np.array([b"B", b"T"])
    assert read(tmp_path / "v6.h5ad", Field("obs", member="kind")).tolist() == [1, 0]
    assert read(tmp_path / "v6.h5ad", numbered("obs", CLASSES, member="kind")).tolist() == [0, 2]


def test_nullable_columns(write_cells, tmp_path):
    pd = pytest.importorskip("pandas")
    nullable = {
        "n": pd.array([1, None, -3], "Int32"),
        "ok": pd.array([None, True, False]),
        "s": pd.array(["é", "", None], "string"),
    }
    plain = {"n": np.array([7, 8], "i4"), "ok": [True, True], "s": ["long text", "b"]}
    paths = [write_cells(tmp_path / "a.h5ad", **nullable), write_cells(tmp_path / "b.h5ad", **plain)]
    n, ok, s = read(
        paths, [Field("obs/n", missing=-1), Field("obs/ok", missing=False), Field("obs/s", missing="?")], batch_size=1
    )
    np.testing.assert_array_equal(n, np.array([1, -1, -3, 7, 8], "i4"), strict=True)
    np.testing.assert_array_equal(ok, [False, True, False, True, True], strict=True)
    assert s.tolist() == ["é", "", "?", "long text", "b"]
    assert read(paths, Field("obs/s", missing="?")).tolist() == s.tolist()
    assert read(paths, "obs/s", on_error="skip", max_errors=9).tolist() == ["é", "", "long text", "b"]
    assert read(paths, Field("obs/n").mask()).tolist() == [True, False, True, True, True]
    windows = read(paths, Field("obs/s", missing="?"), layout=Windows(2, across_files=True))
    assert windows.tolist() == [s[start : start + 2].tolist() for start in range(4)]
    assert samples_of(paths, Field("obs/n", missing=0, standardize=True)).figures["obs/n"][0] == 13 / 4
    with pytest.raises(DataError, match=r"marks it as missing.*missing="):
        read(paths, "obs/n")


def test_an_enum_matches_by_name_where_classes_has_its_names(tmp_path, caplog):
    path = write_enum(tmp_path / "a.h5", ["sun", "rain", "fog", "sun"], WEATHER)
    assert read(path, numbered("sky", ["fog", "rain", "sun"])).tolist() == [2, 1, 0, 2]
    assert read(path, numbered("sky", ["snow", "fog", "rain", "sun"])).tolist() == [3, 2, 1, 3]
    assert read(path, Field("sky", dtype=str)).tolist() == ["sun", "rain", "fog", "sun"]
    as_stored = (
        "sky",
        numbered("sky", 3),
        numbered("sky", ["a", "b", "c"]),
        numbered("sky", ["fog", "rain", "sun"], decode=False),
    )
    for field in as_stored:
        assert read(path, field).tolist() == [0, 1, 2, 0]
    assert not caplog.records
    assert read(path, numbered("sky", ["fog", "wet", "sun"])).tolist() == [0, 1, 2, 0]
    assert "taken as positions" in caplog.text


def test_enums_that_differ_among_files_in_each_layout(tmp_path, caplog):
    maps = np.array([[["sun", "fog"], ["rain", "sun"]], [["fog", "fog"], ["sun", "rain"]]])
    enums = WEATHER, {"fog": 7, "sun": 200, "rain": 0}
    paths = [write_enum(tmp_path / f"{n}.h5", maps[n], enums[n], compression="gzip") for n in range(2)]
    field, numbers = numbered("sky", list(WEATHER)), np.vectorize(WEATHER.get)(maps)
    np.testing.assert_array_equal(read(paths, field, layout="files"), numbers)
    np.testing.assert_array_equal(read(paths, field, layout="rows"), numbers.reshape(4, 2))
    np.testing.assert_array_equal(read(paths, field, layout=Patches((2, 1))).ravel(), numbers.swapaxes(1, 2).ravel())
    np.testing.assert_array_equal(read(paths, numbered("sky", list(WEATHER), part=1), layout="files"), numbers[:, 1])
    assert not caplog.records
    read(paths, "sky", layout="files")
    assert "differ among the files" in caplog.text


def test_enums_in_groups_attributes_and_records(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, enum in ("a", WEATHER), ("b", {"fog": 0, "sun": 1}):
            dtype, group = h5py.enum_dtype(enum, "i2"), file.create_group(name)
            group.create_dataset("sky", data=0, dtype=dtype)
            group.create_dataset("days", data=[0, 1, 0][: len(enum)], dtype=dtype)
            group.attrs.create("sky", 1, dtype=dtype)
            group["log"] = np.array((0.5, 0), [("t", "f4"), ("sky", dtype)])
    text = {"dtype": str}
    fields = Field("sky", **text), Field(attribute="sky", **text), Field("log", member="sky", **text)
    *names, days = read(
        tmp_path / "a.h5", [*fields, numbered("days", ["fog", "rain", "sun"], shape=3, pad=-1)], layout=Groups("/")
    )
    assert [each.tolist() for each in names] == [["sun", "fog"], ["rain", "sun"], ["sun", "fog"]]
    assert days.tolist() == [[2, 1, 2], [0, 2, -1]]


def test_booleans_stay_as_they_are(tmp_path, caplog):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["ok"] = np.array([True, False])
    np.testing.assert_array_equal(read(tmp_path / "a.h5", "ok"), [True, False], strict=True)
    assert read(tmp_path / "a.h5", numbered("ok", ["TRUE", "FALSE"])).tolist() == [1, 0]
    assert read(tmp_path / "a.h5", Field("ok", dtype=str)).tolist() == ["True", "False"]
    assert not caplog.records


def test_repack_writes_names(cells, tmp_path, capfd):
    command(capfd, "repack", *cells, "--inputs", "X", "--outputs", "obs/kind", "--output", tmp_path, "--workers", 0)
    assert sorted(samples_of(tmp_path, "obs/kind").values("obs/kind")) == sorted(NAMES)


def test_the_documented_call(cells, monkeypatch, caplog):
    monkeypatch.chdir(cells[0].rpartition("/cells/")[0])
    names = documented("details/conventions.md", "Categories")
    assert names["t_cells"].values("obs/kind").tolist() == ["T"] * 4
    assert len(names["train"]) + len(names["valid"]) == 8
    assert not caplog.records


@pytest.fixture(scope="module")
def unlike_forms(write_cells, tmp_path_factory):
    """Three files that each store the same columns in another form."""
    pd, folder = pytest.importorskip("pandas"), tmp_path_factory.mktemp("forms")
    kinds = pd.Categorical(["B", None, "B"]), ["NK", "T", "B"], pd.array(["T", "T", None], "string")
    doses = pd.Categorical([5, 7, 5]), [9, 0, 1], pd.array([7, None, 2], "Int64")
    ages = pd.array([1, None, 3], "Int64"), [1.5, np.nan, 2], [4, 5, 2**53 + 1]
    return [
        write_cells(folder / f"{n}.h5ad", kind=kinds[n], dose=doses[n], age=ages[n], clash=[kinds[0], doses[1]][n > 0])
        for n in range(3)
    ]


@pytest.mark.parametrize("arguments", [{}, {"cache_size": "1MiB"}])
def test_a_column_may_have_another_form_in_each_file(unlike_forms, arguments):
    def values(field, paths=unlike_forms):
        return read(paths, field, batch_size=4, **arguments).tolist()

    assert values(Field("obs/kind", missing="?")) == ["B", "?", "B", "NK", "T", "B", "T", "T", "?"]
    assert values(numbered("obs/kind", CLASSES, missing=-1)) == [2, -1, 2, 1, 0, 2, 0, 0, -1]
    assert values(Field("obs/dose", missing=-1)) == [5, 7, 5, 9, 0, 1, 7, -1, 2]
    assert values(Field("obs/age", missing=-1), unlike_forms[:2]) == [1, -1, 3, 1.5, -1, 2]


def test_forms_of_a_column_that_do_not_go_together(unlike_forms):
    with pytest.raises(ConfigError, match=r"is text in .*0.h5ad, and int64 in .*1.h5ad"):
        samples_of(unlike_forms, "X", "obs/clash")
    with pytest.raises(DataError, match="9007199254740993, which float64"):
        read(unlike_forms, Field("obs/age", missing=-1))
    with pytest.raises(DataError, match="no category"):
        read(unlike_forms, "obs/kind")


def test_a_mix_whose_codes_differ_draws_a_warning_whose_cure_works(cells, caplog):
    def mixed(field):
        return Samples.mix([samples_of(path, "X", field) for path in cells])

    mixed(Field("obs/kind/codes", decode=False))
    with loader_of(mixed(numbered("obs/kind/codes", CLASSES)), batch_size=8) as loader:
        assert sorted(next(iter(loader))[1].tolist()) == sorted(NUMBERS)
    assert not caplog.records
    mixed("obs/kind/codes")
    assert "code 0 is 'B' in one, and 'NK' in another" in caplog.text
