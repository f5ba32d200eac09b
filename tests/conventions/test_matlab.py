"""MATLAB 7.3 files, as hdf5storage writes them."""

import re

import h5py
import numpy as np
import pytest

from support import by_id, documented, loader_of, samples_of
from tensorgen import ConfigError, DataError, Field, Groups, Windows

hdf5storage = pytest.importorskip("hdf5storage")

KINDS = np.array([list("AM  "), list("QPSK"), list("AM  ")])
WAVES = np.arange(12).reshape(3, 4) * (1 - 2j)


def save(path, **variables):
    hdf5storage.savemat(str(path), variables, store_python_metadata=False)
    return path


def cells(*contents, shape=(1, -1)):
    array = np.empty(len(contents), object)
    for place, content in enumerate(contents):
        array[place] = content
    return array.reshape(shape)


def delivered(paths, *fields, **arguments):
    """The last field's value for each sample."""
    return [
        leaves[-1].tolist() if hasattr(leaves[-1], "tolist") else leaves[-1]
        for leaves in by_id(loader_of(paths, *fields, batch_size=2, **arguments)).values()
    ]


def advised_fields(paths, *fields, **arguments):
    with pytest.raises(DataError, match="references to its cells") as refusal:
        samples_of(paths, *fields, **arguments)
    return re.findall(r"^  (Field\(read=.*\))$", str(refusal.value), re.MULTILINE)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_each_file_has_a_string_of_its_own_length(tmp_path, on_error):
    names = ["cat", "dog", "héron", "a😀"]
    for number, name in enumerate(names):
        save(tmp_path / f"{number}.mat", name=name)
    arguments = {"on_error": on_error}
    assert delivered(tmp_path, Field("name", dtype=str), **arguments) == names
    assert delivered(tmp_path, Field("name", classes=names[::-1], one_hot=False), **arguments) == [3, 2, 1, 0]


def test_a_pair_of_utf16_codes_is_one_character(tmp_path):
    with h5py.File(save(tmp_path / "a.mat", name="abc"), "a") as file:
        file["name"][:, 0] = np.frombuffer("a😀".encode("utf-16-le"), "<u2")
    assert delivered(tmp_path, Field("name", dtype=str), layout="files") == ["a😀"]


def test_the_rows_of_a_char_matrix_are_its_strings(tmp_path):
    expected = hdf5storage.loadmat(str(save(tmp_path / "a.mat", kind=KINDS)))["kind"].ravel().tolist()
    with pytest.raises(ConfigError, match="pass axis=1"):
        samples_of(tmp_path, Field("kind", dtype=str))
    assert delivered(tmp_path, Field("kind", dtype=str, axis=1)) == expected
    assert delivered(tmp_path, Field("kind", dtype=str), layout="files") == [expected]
    assert delivered(tmp_path, Field("kind", dtype=str, axis=1), layout=Windows(2)) == [expected[:2], expected[1:]]
    assert delivered(tmp_path, Field("kind", axis=1, classes=["QPSK", "AM"], one_hot=False)) == [1, 0, 1]


def test_one_string_gives_each_row_a_character_or_all_of_them(tmp_path):
    save(tmp_path / "a.mat", x=np.arange(3.0), sex="FMF")
    assert delivered(tmp_path, "x", Field("sex", dtype=str), layout="rows") == list("FMF")
    assert delivered(tmp_path, "x", Field("sex", dtype=str, axis=None), layout="rows") == ["FMF"] * 3


@pytest.mark.parametrize(("stored", "dtype"), [("c16", "c16"), ("c16", "c8"), ("c8", "c8")])
def test_a_complex_dtype_gives_complex_numbers(tmp_path, caplog, stored, dtype):
    field = Field("z", axis=1, dtype=dtype)
    values = samples_of(save(tmp_path / "a.mat", z=WAVES.astype(stored)), field).values(field)
    assert (values.dtype, values.tolist(), caplog.messages) == (dtype, WAVES.tolist(), [])


@pytest.mark.parametrize(("value", "cure"), [(KINDS, "dtype=str"), (WAVES, 'dtype="complex128"')])
def test_stored_values_stay_with_a_warning_unless_they_are_confirmed(tmp_path, caplog, value, cure):
    with h5py.File(save(tmp_path / "a.mat", v=value)) as file:
        stored = file["v"][()].tolist()
    assert delivered(tmp_path, Field("v", decode=False)) == stored
    assert not caplog.messages
    assert delivered(tmp_path, "v") == stored
    (warning,) = caplog.messages
    assert cure in warning


def test_the_parts_of_complex_numbers_are_members(tmp_path, caplog):
    save(tmp_path / "a.mat", z=WAVES)
    parts = delivered(tmp_path, Field("z", axis=1, member=["real", "imag"]))
    assert (parts, caplog.messages) == (np.stack([WAVES.real, WAVES.imag], axis=-1).tolist(), [])


@pytest.mark.parametrize("matlab_class", ["string", "table", "datetime", "function_handle"])
def test_a_handle_is_never_data(tmp_path, matlab_class):
    # hdf5storage writes no objects.
    with h5py.File(save(tmp_path / "a.mat", v=np.uint32([[0xDD000000, 2, 1, 1, 1, 1]]).T), "a") as file:
        if matlab_class == "function_handle":
            file.move("v", "matlabroot")
            file.create_group("v")["matlabroot"] = file.pop("matlabroot")
        file["v"].attrs.update(MATLAB_class=np.bytes_(matlab_class), MATLAB_object_decode=3)
    for fields in (), ("v",), (Field("v", decode=False),):
        with pytest.raises(DataError, match=f"only the handle of a MATLAB {matlab_class}"):
            samples_of(tmp_path, *fields)


def test_an_empty_array_is_absent_and_not_its_shape(tmp_path):
    save(tmp_path / "a.mat", age=np.zeros((0, 3)))
    with pytest.raises(ConfigError, match="empty MATLAB array"):
        samples_of(tmp_path, "age")
    save(tmp_path / "b.mat", age=41.0)
    with pytest.raises(DataError, match="empty MATLAB array"):
        samples_of(tmp_path, "age", layout="files")
    assert delivered(tmp_path, Field("age", missing=-1), layout="files") == [[[-1]], [[41]]]


@pytest.mark.parametrize("shape", [(1, -1), (-1, 1)])
def test_the_read_that_is_shown_for_cells_of_numbers_works(tmp_path, shape):
    save(
        tmp_path / "a.mat",
        y=np.arange(3.0),
        c=cells(np.float64([1, 2]), np.zeros((0, 0)), np.float64([5]), shape=shape),
    )
    by_row, by_file = advised_fields(tmp_path, "y", "c")
    padded = eval(by_row[:-1] + ", shape=(2, 1), missing=-1)")
    assert delivered(tmp_path, "y", padded, layout="rows") == [[[1], [2]], [[-1], [-1]], [[5], [0]]]
    assert delivered(tmp_path, eval(by_file)) == [[[1], [2]]]


def test_the_read_that_is_shown_for_cells_of_text_works(tmp_path):
    save(tmp_path / "a.mat", y=np.arange(2.0), c=cells("cat", "héron😀"))
    by_row, _ = advised_fields(tmp_path, "y", "c")
    assert delivered(tmp_path, "y", eval(by_row), layout="rows") == ["cat", "héron😀"]


def test_the_read_that_is_shown_takes_each_groups_own_cell(tmp_path):
    save(tmp_path / "a.mat", trials={"a": {"c": cells(np.float64([1]))}, "b": {"c": cells(np.float64([2]))}})
    (advised,) = advised_fields(tmp_path, "c", layout=Groups("trials"))
    assert delivered(tmp_path, eval(advised), layout=Groups("trials")) == [[[1]], [[2]]]


def test_the_contents_of_cells_are_not_proposed_as_fields(tmp_path):
    save(tmp_path / "a.mat", u=np.ones((2, 3)), v=np.ones(3), c=cells(np.ones((9, 9, 3))), s={"a": 1.0})
    with pytest.raises(ConfigError, match="inputs='u', outputs='v'") as refusal:
        samples_of(tmp_path)
    assert "#refs#" not in str(refusal.value)
    with pytest.raises(ConfigError, match=r"Name what is to be read in it: 's/a'\.$"):
        samples_of(tmp_path, "s")


def test_a_public_file(corpus, caplog):
    path = corpus / "format/sine_chunked.mat"
    assert (delivered(path), caplog.messages) == (hdf5storage.loadmat(str(path))["sine"].T.tolist(), [])


def test_the_documented_snippet(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "radio.mat", iq=WAVES, kind=KINDS)
    with documented("details/conventions.md", "MATLAB")["train"] as train:
        waves, kinds = next(iter(train))
    assert (waves.tolist(), kinds.tolist(), caplog.messages) == (WAVES.tolist(), [[1, 0], [0, 1], [1, 0]], [])
