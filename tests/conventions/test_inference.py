"""What is inferred, proposed and advised for files that follow a convention."""

import re

import h5py
import numpy as np
import pytest

from support import loader_of, samples_of, write
from tensorgen import ConfigError, Field

netCDF4 = pytest.importorskip("netCDF4")


def write_grid(path, dimensions, coordinates=(), name="t"):
    """A variable over these dimensions, of which only `coordinates` have values. One of size None has 2 steps."""
    path.parent.mkdir(exist_ok=True)
    shape = [size or 2 for size in dimensions.values()]
    values = np.arange(np.prod(shape), dtype="f4").reshape(shape) + 1
    with netCDF4.Dataset(path, "w") as file:
        for dimension, size in dimensions.items():
            file.createDimension(dimension, size)
        for dimension in coordinates:
            file.createVariable(dimension, "f8", dimension)[:] = np.arange(dimensions[dimension])
        file.createVariable(name, "f4", tuple(dimensions))[:] = values
    return values


def first_batch(*arguments):
    with loader_of(*arguments, batch_size=100) as loader:
        return next(iter(loader))[0]


def write_categorical(group, name, codes):
    group.create_group(name).attrs["encoding-type"] = "categorical"
    group[f"{name}/codes"], group[f"{name}/categories"] = np.int8(codes), [b"B", b"T"]


@pytest.mark.parametrize("coordinates", [(), ("x", "y")])
def test_dimensions_x_and_y_are_not_the_input_and_the_output(tmp_path, coordinates):
    values = write_grid(tmp_path / "a.nc", {"time": 3, "y": 4, "x": 4}, coordinates)
    np.testing.assert_array_equal(first_batch(tmp_path), values)


def test_bounds_coordinates_and_a_projection_are_not_data(tmp_path):
    values = write_grid(tmp_path / "a.nc", {"time": 3, "y": 4, "x": 2}, ["time"])
    with netCDF4.Dataset(tmp_path / "a.nc", "a") as file:
        file.createVariable("time_bnds", "f8", ("time", "x"))
        file.createVariable("lat", "f8", ("y", "x"))
        file.createVariable("crs", "i4")
        file["time"].bounds, file["t"].coordinates, file["t"].grid_mapping = "time_bnds", "lat", "crs"
    np.testing.assert_array_equal(first_batch(tmp_path), values)


def test_a_coordinate_that_is_named_as_a_label_is_not_passed_over(tmp_path):
    write_grid(tmp_path / "a.nc", {"label": 3, "x": 2}, ["label"], "image")
    with pytest.raises(ConfigError, match="inputs='image', outputs='label'"):
        samples_of(tmp_path)


def test_the_example_has_no_dimension(corpus):
    with pytest.raises(ConfigError, match=r"(?s)a dimension with no values.*inputs='var1', outputs='var2'"):
        samples_of(corpus / "format/netcdf4_classic.nc")


def test_a_file_of_only_dimensions_is_refused(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 3)
    with pytest.raises(ConfigError, match="only dimensions"):
        samples_of(tmp_path)


@pytest.mark.parametrize("steps", [2, None])
def test_the_steps_of_several_files_are_rows(tmp_path, steps):
    for name in "ab":
        write_grid(tmp_path / f"{name}.nc", {"time": steps, "y": 3, "x": 4})
    assert len(samples_of(tmp_path, "t")) == 4


@pytest.mark.parametrize("width", [3, 4])
def test_files_of_one_map_each_are_not_taken_for_rows(tmp_path, width):
    for name in "ab":
        write_grid(tmp_path / f"{name}.nc", {"lat": 3, "lon": width})
    with pytest.raises(ConfigError, match=r"first dimension is 'lat'.*layout=\"files\""):
        samples_of(tmp_path)
    assert len(samples_of(tmp_path, layout="files")) == 2


def test_a_categorical_is_one_entry(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["counts"] = np.ones((3, 5))
        write_categorical(file, "kind", [1, 0, 1])
    with pytest.raises(ConfigError, match="inputs='counts', outputs='kind'") as refusal:
        samples_of(tmp_path)
    assert "codes" not in str(refusal.value)


@pytest.mark.parametrize("group", ["obs", "holder", "unmarked"])
def test_the_first_dataset_is_not_advised_where_it_is_no_value_of_the_group(tmp_path, group):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["obs/age"] = file["unmarked/data"] = file["unmarked/indptr"] = np.arange(3)
        file["obs"].attrs["encoding-type"] = "dataframe"
        write_categorical(file, "holder/kind", [1, 0, 1])
    with pytest.raises(ConfigError, match="is a group") as refusal:
        samples_of(tmp_path, Field(group))
    assert "first=True" not in str(refusal.value)
    assert "codes" not in str(refusal.value)


def test_an_h5ad_is_proposed_by_its_matrix_and_its_columns(corpus):
    with pytest.raises(ConfigError, match="inputs='X', outputs='obs/") as refusal:
        samples_of(corpus / "conventions/cellxgene_small_perturbations.h5ad")
    assert not re.search("X/data|/codes|Groups", str(refusal.value))


def test_other_endings_count_only_in_a_folder_with_no_usual_one(tmp_path):
    for name in "a/1.nc", "a/2.NC4", "a/deep/3.nwb", "a/4.mat", "a/5.txt":
        write(tmp_path / name, x=np.ones((1, 2)))
    assert list(samples_of(tmp_path, "x").ids) == ["1:0", "2:0", "4:0", "3:0"]
    write(tmp_path / "b/6.h5", x=np.ones((1, 2)))
    assert len(samples_of(tmp_path, "x")) == len(samples_of(tmp_path / "*", "x")) == 1
