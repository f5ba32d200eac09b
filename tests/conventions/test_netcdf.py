"""`decode="cf"` against the netCDF4 library, and the warnings without it."""

import re
import warnings

import h5py
import numpy as np
import pytest

from support import by_id, command, documented, loader_of, recipe, samples_of
from tensorgen import ConfigError, DataError, Field, Patches, Windows, ops

netCDF4 = pytest.importorskip("netCDF4")

CF = Field("t", decode="cf")
F4, F8, I1, I2 = np.float32, np.float64, np.int8, np.int16
NUMBERS = [[-128, -100, -1], [0, 1, 7], [50, 100, 127], [3, 2, 1]]
PACKINGS = {
    "single scale": ("i2", {"scale_factor": F4(0.013), "add_offset": F4(280.1), "_FillValue": -1}),
    "double scale": ("i2", {"scale_factor": 0.013, "add_offset": 280.1, "missing_value": I2([7, 50])}),
    "two types": ("i2", {"scale_factor": F4(0.013), "add_offset": 280.1}),
    "wide integers": ("i4", {"scale_factor": F4(0.013)}),
    "only an offset": ("f4", {"add_offset": 273.15}),
    "no change": ("i4", {"scale_factor": F4(1), "add_offset": F4(0)}),
    "big-endian": (">i2", {"scale_factor": 0.5, "_FillValue": 7}),
    "range": ("i2", {"scale_factor": 0.5, "valid_range": I2([0, 50]), "valid_min": I2(7)}),
    "limits": ("f8", {"valid_min": -1, "valid_max": 50}),
    "unsigned": ("i1", {"_Unsigned": "true", "_FillValue": -1, "valid_max": I1(-110), "scale_factor": F4(2)}),
    "unsigned default": ("i2", {"_Unsigned": "true"}),
    "unsigned bytes": ("i1", {"_Unsigned": "true"}),
    "default fill": ("f4", {}),
    "default fill of integers": ("i8", {}),
    "NaN": ("f4", {"_FillValue": np.nan}),
    "unfit mark": ("i2", {"missing_value": 7.5, "valid_max": 1e9}),
    "unfit scale": ("i2", {"scale_factor": "unknown", "add_offset": 1.0}),
}


def write_variable(path, dtype, attributes, numbers=NUMBERS, name="t", **options):
    """The stored `numbers`, and then a row that is never written. Returns what netCDF4 reads."""
    path.parent.mkdir(exist_ok=True)
    numbers, attributes = np.array(numbers), dict(attributes)
    with netCDF4.Dataset(path, "w") as file:
        dimensions = ["time", "y", "x"][: numbers.ndim]
        for dimension, size in zip(dimensions, (len(numbers) + 1, *numbers.shape[1:]), strict=True):
            file.createDimension(dimension, size)
        options |= {"fill_value": attributes.pop("_FillValue", None), "endian": "big" if ">" in dtype else "native"}
        variable = file.createVariable(name, dtype, dimensions, **options)
        variable[:-1] = numbers
        for attribute, value in attributes.items():
            variable.setncattr(attribute, value)
    return read_by_netcdf4(path, name)


def read_by_netcdf4(path, name):
    with netCDF4.Dataset(path) as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return file[name][:]


def with_nans(masked):
    return masked.astype(F8).filled(np.nan)


def delivered(paths, *fields, **arguments):
    samples = by_id(loader_of(paths, *fields, batch_size=3, **arguments))
    return [np.stack(leaf) for leaf in zip(*(samples[id] for id in sorted(samples)), strict=True)]


@pytest.mark.parametrize("name", PACKINGS)
def test_values_types_and_masks_are_those_of_netcdf4(tmp_path, name):
    expected = write_variable(tmp_path / "a.nc", *PACKINGS[name])
    values, mask = delivered(tmp_path, CF, CF.mask())
    np.testing.assert_array_equal(values, with_nans(expected))
    np.testing.assert_array_equal(mask, ~np.ma.getmaskarray(expected))
    if expected.dtype.kind == "f" or name == "unsigned bytes":
        assert values.dtype == expected.dtype.name


@pytest.mark.parametrize("arguments", [{}, {"shuffle": True, "cache_size": "1MiB"}, {"num_workers": 1}])
def test_each_file_goes_by_its_own_attributes(tmp_path, arguments):
    kinds = "single scale", "double scale", "default fill", "unsigned", "wide integers", "big-endian"
    expected = [write_variable(tmp_path / f"{n}.nc", *PACKINGS[kind], zlib=True) for n, kind in enumerate(kinds)]
    (values,) = delivered(tmp_path, CF, **arguments)
    np.testing.assert_array_equal(values, np.concatenate(list(map(with_nans, expected))))


def test_windows_patches_parts_and_whole_files_are_unpacked(tmp_path):
    expected = with_nans(write_variable(tmp_path / "a.nc", *PACKINGS["single scale"]))
    np.testing.assert_array_equal(delivered(tmp_path, CF, layout=Windows(4))[0], [expected[:4], expected[1:]])
    np.testing.assert_array_equal(delivered(tmp_path, CF, layout=Patches((5, 1)))[0], expected.T[..., None])
    np.testing.assert_array_equal(delivered(tmp_path, CF, layout="files")[0], [expected])
    np.testing.assert_array_equal(delivered(tmp_path, Field("t", decode="cf", part=2))[0], expected[:, 2])
    stacked = Field(["t", "t"], decode="cf")
    np.testing.assert_array_equal(delivered(tmp_path, stacked)[0], np.stack([expected] * 2, axis=-1))


def test_what_is_missing_is_replaced_and_stays_out_of_the_figures(tmp_path):
    expected = write_variable(tmp_path / "a.nc", *PACKINGS["double scale"])
    filled, scaled = delivered(tmp_path, Field("t", decode="cf", missing=-5), Field("t", decode="cf", standardize=True))
    np.testing.assert_array_equal(filled, expected.filled(-5))
    np.testing.assert_allclose(scaled, ((expected - expected.mean()) / expected.std()).filled(0), atol=1e-9)


def test_integers_and_classes_may_be_missing(tmp_path):
    write_variable(tmp_path / "a.nc", "i2", {"_FillValue": 9}, [0, 9, 2])
    integers, classes = delivered(
        tmp_path, Field("t", decode="cf", dtype="i2", missing=-1), Field("t", decode="cf", classes=3)
    )
    assert (integers.dtype, integers.tolist()) == (I2, [0, -1, 2, -1])
    assert classes.tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 1], [0, 0, 0]]


def test_an_integer_that_a_float_would_round_is_refused(tmp_path):
    write_variable(tmp_path / "a.nc", "i8", {}, [1, 2**53 + 1])
    with pytest.raises(DataError, match=r"would round.*decode=False"):
        delivered(tmp_path, CF)
    assert delivered(tmp_path, Field("t", decode=False))[0][1] == 2**53 + 1


def test_rows_of_any_length_are_scaled(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("cast", 2)
        variable = file.createVariable("t", file.createVLType(I2, "levels"), "cast")
        variable[0], variable[1] = I2([1, 2]), I2([3])
        variable.scale_factor = 0.5
    assert delivered(tmp_path, Field("t", decode="cf", shape=2))[0].tolist() == [[0.5, 1], [1.5, 0]]


def test_without_decode_the_values_stay_and_one_warning_names_the_attributes(tmp_path, caplog):
    for name, kind in ("a", "single scale"), ("b", "range"):
        write_variable(tmp_path / f"{name}.nc", *PACKINGS[kind])
        with netCDF4.Dataset(tmp_path / f"{name}.nc", "a") as file:
            file.createVariable("u", "i1", "time").setncattr("_Unsigned", "true")
    values, _ = delivered(tmp_path, "t", "u")
    assert values[:4].tolist() == NUMBERS
    (warning,) = caplog.messages
    assert re.search(r"'t'.*scale_factor, add_offset, _FillValue, valid_range .*'u'.*_Unsigned", warning)
    assert 'decode="cf"' in warning
    assert "decode=False" in warning


@pytest.mark.parametrize(
    ("packing", "arguments"),
    [
        (PACKINGS["single scale"], {"decode": False}),
        (PACKINGS["single scale"], {"decode": "cf"}),
        (PACKINGS["single scale"], {"decode": np.negative}),
        (PACKINGS["NaN"], {}),
        (PACKINGS["no change"], {}),
        (("f4", {"_FillValue": 1e20}), {"sentinel": 1e20}),
    ],
)
def test_sound_use_draws_no_warning(tmp_path, caplog, packing, arguments):
    write_variable(tmp_path / "a.nc", *packing)
    samples_of(tmp_path, Field("t", **arguments))
    assert not caplog.messages


def test_an_attribute_that_is_left_out_draws_a_warning(tmp_path, caplog):
    write_variable(tmp_path / "a.nc", "f4", {"missing_value": 1e20}, [1, 1e20])
    samples_of(tmp_path, CF)
    assert re.search("missing_value cannot be applied.*sentinel=", caplog.text)
    assert delivered(tmp_path, Field("t", decode="cf", sentinel=1e20, missing=0))[0].tolist() == [1, 0, 0]


def test_a_dimension_with_no_variable_is_never_served_silently(corpus, caplog):
    path = corpus / "format/netcdf4_classic.nc"
    samples_of(path, Field("x", decode=False))
    assert not caplog.messages
    samples_of(path, "x")
    assert "'x' is a netCDF dimension with no values" in caplog.text
    with pytest.raises(ConfigError, match="dimension with no values"):
        samples_of(path, Field("x", decode="cf"))


def test_a_state_tells_unpacked_values_from_stored_ones(tmp_path):
    write_variable(tmp_path / "a.nc", *PACKINGS["default fill"])
    with loader_of(tmp_path, CF) as unpacked, loader_of(tmp_path, "t") as stored, pytest.raises(ConfigError):
        stored.load_state_dict(unpacked.state_dict())


def test_repack_does_not_copy_attributes_that_it_has_applied(tmp_path, capfd):
    expected = write_variable(tmp_path / "in/a.nc", *PACKINGS["double scale"])
    source = recipe(tmp_path, f"return Samples({str(tmp_path / 'in')!r}, Field('t', decode='cf'), num_workers=0)")
    command(capfd, "repack", source, "--output", tmp_path / "out", "--workers", 0)
    (shard,) = (tmp_path / "out").glob("*.h5")
    with h5py.File(shard) as file:
        assert "scale_factor" not in file["t"].attrs
        np.testing.assert_array_equal(np.sort(file["t"][()], None), np.sort(with_nans(expected), None))


@pytest.mark.parametrize(("file", "name"), [("air.nc", "air"), ("ukesm_noy.nc", "noy")])
def test_public_files(corpus, caplog, file, name):
    path = corpus / "conventions" / file
    field = Field(name, decode="cf")
    values, expected = samples_of(path, field).values(field), read_by_netcdf4(path, name)
    assert (values.dtype, caplog.messages) == (expected.dtype, [])
    np.testing.assert_array_equal(values, with_nans(expected))
    assert len(samples_of(path)) == len(expected)
    assert f"{name!r} is delivered as it is stored" in caplog.text


def test_the_documented_snippet(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    expected = write_variable(tmp_path / "era5/a.nc", *PACKINGS["single scale"], [NUMBERS] * 7, name="t2m")
    with documented("details/conventions.md", "netCDF")["train"] as train:
        values, mask = next(iter(train))
    np.testing.assert_array_equal(mask, ~expected.mask)
    np.testing.assert_allclose(values, ((expected - expected.mean()) / expected.std()).filled(0), atol=1e-3)
    assert not caplog.messages


def test_a_resize_that_names_its_method_interpolates_and_marks_what_it_could_not(tmp_path):
    numbers = np.arange(16).reshape(1, 4, 4)
    write_variable(tmp_path / "a.nc", "i2", {"scale_factor": F4(2), "_FillValue": 0}, numbers)
    area = Field("t", decode="cf", ops=ops.Resize((2, 2), "area"), missing=-1)
    plain = Field("t", decode="cf", ops=ops.Resize((2, 2)))
    values, mask, nearest = samples_of(tmp_path, [area, area.mask(2), plain], layout="rows")[0][0]
    assert values.tolist() == [[-1, 9], [21, 25]]
    assert mask.tolist() == [[False, True], [True, True]]
    assert np.isin(nearest[1], 2 * numbers).all()


@pytest.mark.parametrize("others", [{"u": "time y x"}, {"land": "y x"}, {"u": "time y x", "land": "y x"}], ids=str)
def test_maps_over_time_are_rows_whatever_lies_beside_them(tmp_path, others):
    for name in "a.nc", "b.nc":
        write_variable(tmp_path / name, "f4", {}, [NUMBERS] * 2)
        with netCDF4.Dataset(tmp_path / name, "a") as file:
            for other, dimensions in others.items():
                file.createVariable(other, "f4", dimensions.split())
    assert len(samples_of(tmp_path, CF)) == 6
    if "u" in others:
        assert len(samples_of(tmp_path, CF, Field("u", decode="cf"))) == 6


def hours(day, values=(0, 12), **attributes):
    return values, {"units": f"hours since 2020-01-{day:02} 00:00:00", **attributes}


def days(*values, units="days since 1850-1-1", **attributes):
    return values, {"units": units, **attributes}


SERIES = {
    "an origin for each file": ([hours(1), hours(2), days(2, 2.5, units="days since 2020-01-01")], None),
    "a month a file": ([days(0), days(31), days(59), days(90)], None),
    "uneven steps": ([days(0, 1, 9), days(17, 18)], None),
    "origins in another calendar": ([hours(30, calendar="360_day"), hours(1, calendar="360_day")], None),
    "no units of time": ([days(0, 1, units="s"), days(0, 1, units="s")], None),
    "out of order": ([hours(1), hours(3), hours(2)], r"joins \S+2.nc to the end of \S+1.nc"),
    "a row in two files": ([days(0, 1, calendar="noleap"), days(1, 2, calendar="noleap")], "does not begin after"),
    "a lost file": ([hours(1), hours(2), hours(4)], r"2.nc begins 3.0 steps after the last row of \S+1.nc"),
    "a lost month": ([days(0), days(31), days(90), days(120)], "2.nc begins 1.9 steps after"),
}


def write_series(folder, times):
    for number, (values, attributes) in enumerate(times):
        with netCDF4.Dataset(folder / f"{number}.nc", "w") as file:
            file.createDimension("time", None)
            file.createVariable("time", "f8", "time")[:] = values
            file["time"].setncatts(attributes)
            file.createVariable("surface/t", "f4", "time")[:] = values


@pytest.mark.parametrize("name", SERIES)
def test_files_that_do_not_follow_each_other_in_time_draw_a_warning(tmp_path, caplog, name):
    times, warning = SERIES[name]
    write_series(tmp_path, times)
    samples_of(tmp_path, "surface/t", layout=Windows(2, across_files=True))
    assert [bool(re.search(warning, message)) for message in caplog.messages] == ([True] if warning else [])


def test_the_gap_of_a_file_that_is_left_out_is_not_joined_and_draws_no_warning(tmp_path, caplog):
    write_series(tmp_path, [hours(1), hours(2), hours(3)])
    (tmp_path / "1.nc").write_bytes(b"cut short")
    samples = samples_of(tmp_path, "surface/t", layout=Windows(2, across_files=True), on_error="skip")
    assert samples.ids == ["0:0", "2:0"]
    assert "across_files" not in caplog.text
