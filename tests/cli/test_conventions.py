"""The commands on files of conventions. The libraries of their fields write the files and give the right values."""

import logging
import zlib

import h5py
import numpy as np
import pytest

from support import assert_same, by_id, command, pasted, ragged, recipe, report, write
from tensorgen.tools import pasted_code
from tensorgen.tools.pasted_code import installed_framework


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    monkeypatch.setattr("tensorgen.cli.command_input.worker_count", lambda _: 0)


@pytest.fixture
def loaded(caplog):
    """Runs a printed call, which must be short and draw no warning, and gives each leaf's values for all samples."""

    def load(call):
        assert len(call.splitlines()) <= 5, call
        caplog.clear()
        samples = by_id(pasted(call))
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
        return [np.array(leaf) for leaf in zip(*samples.values(), strict=True)]

    return load


def write_cells(path, kinds, genes="abc", form="csr_matrix", **obs):
    anndata, pandas, sparse = map(pytest.importorskip, ["anndata", "pandas", "scipy.sparse"])
    x = np.array([[ord(gene) * (row % 3) for gene in genes] for row in range(len(kinds))], "f4")
    columns = {name: pandas.Categorical(each) for name, each in {"kind": kinds, **obs}.items()}
    table = pandas.DataFrame(columns, index=[f"c{row}" for row in range(len(kinds))])
    path.parent.mkdir(exist_ok=True)
    matrix = getattr(sparse, form)(x) if form else x
    anndata.AnnData(matrix, table, pandas.DataFrame(index=list(genes))).write_h5ad(path)
    return x


def write_grid(path, values, dimensions=("time", "y", "x"), names=("t",), **attributes):
    netcdf = pytest.importorskip("netCDF4")
    path.parent.mkdir(exist_ok=True)
    with netcdf.Dataset(path, "w") as file:
        for dimension, size in zip(dimensions, values.shape, strict=True):
            file.createDimension(dimension, size)
        file.createVariable("lat", "f8", dimensions[-2:])[:] = 50
        for name in names:
            variable = file.createVariable(name, "i2", dimensions)
            variable.setncatts({"coordinates": "lat", **attributes})
            variable[:] = values


def png(height, width, value=7):
    return pytest.importorskip("imagecodecs").png_encode(np.full((height, width, 3), value, "u1"))


def problems(found):
    return [(each["kind"], each["dataset"]) for each in found["problems"]]


@pytest.mark.parametrize(
    ("installed", "backend", "framework"),
    [
        ("keras tensorflow torch", "", "keras"),
        ("keras torch", "", "torch"),
        ("keras jax", "jax", "keras"),
        ("jax", "", "jax"),
        ("", "", "numpy"),
    ],
)
def test_the_framework_is_one_that_is_installed(monkeypatch, installed, backend, framework):
    monkeypatch.setattr(pasted_code.importlib.util, "find_spec", lambda name: name in installed.split() or None)
    monkeypatch.setenv("KERAS_BACKEND", backend)
    assert installed_framework() == framework


@pytest.mark.parametrize(("framework", "ending"), [("torch", ".to_torch()"), ("jax", ".to_jax()"), ("numpy", "")])
def test_a_flag_chooses_the_framework(shards, capfd, framework, ending):
    call = report(capfd, "inspect", shards[0], "--framework", framework)["call"]
    arguments = f"{str(shards[0])!r}, inputs='x', outputs='y', layout='rows'"
    assert call == f"from tensorgen import Loader\n\ntrain = Loader({arguments}){ending}"


@pytest.mark.parametrize(
    ("names", "shapes", "layout"),
    [
        (("image", "mask"), [(16, 12, 3), (16, 12)], "files"),
        (("x", "y"), [(16, 16), (16, 16)], "files"),
        (("x", "y"), [(100, 6), (100, 6)], "rows"),
        (("images", "masks"), [(10, 8, 8), (10, 8, 8)], "rows"),
    ],
)
def test_where_a_loader_would_ask_both_layouts_are_shown(tmp_path, capfd, names, shapes, layout):
    for number in range(2):
        write(tmp_path / f"{number}.h5", **{name: np.ones(shape) for name, shape in zip(names, shapes, strict=True)})
    found = report(capfd, "inspect", tmp_path)
    counts = {len(by_id(pasted(each["call"]))) for each in (found, *found["choices"])}
    assert (found["layout"], found["guessed"], counts) == (layout, True, {2, 2 * shapes[0][0]})
    assert report(capfd, "check", tmp_path)["samples"] == found["samples"]
    assert found["choices"][0]["arguments"] in command(capfd, "inspect", tmp_path)[0]


def test_opaque_values_of_many_sizes_are_short_to_show_and_sound(tmp_path, capfd, loaded):
    values = [zlib.compress(bytes(range(5 * size))) for size in range(1, 31)]
    for number, value in enumerate(values):
        write(tmp_path / "a" / f"{number}.h5", lead=np.void(value), label=number)
    assert max(map(len, command(capfd, "inspect", tmp_path / "a")[0].replace(str(tmp_path), "").splitlines())) < 120
    assert report(capfd, "check", tmp_path / "a")["samples"] == 30
    for found in (
        report(capfd, "inspect", tmp_path / "a"),
        report(capfd, "repack", tmp_path / "a", "--output", tmp_path / "b"),
    ):
        samples = by_id(pasted(found["call"]))
        assert all(lead.tobytes().startswith(values[label]) for lead, label in samples.values())
        assert len(samples) == 30


def padded_rows(images):
    return np.array([np.frombuffer(image.ljust(200, b"\0"), "u1") for image in images])


@pytest.mark.parametrize(
    "stored",
    [
        lambda images: {"x": ragged([np.frombuffer(image, "u1") for image in images]), "y": range(3)},
        lambda images: {"x": padded_rows(images), "y": range(3)},
        lambda images: {"x": np.array(images), "y": range(3)},
        lambda images: {f"s{n}__{k}": v for n, each in enumerate(images) for k, v in [("x", np.void(each)), ("y", n)]},
    ],
)
@pytest.mark.parametrize("heights", [(4, 4, 4), (4, 9, 2)])
def test_encoded_images_are_decoded_and_stay_encoded_in_a_repack(tmp_path, capfd, stored, heights):
    path = write(tmp_path / "a" / "a.h5", **stored([png(height, 5, n + 1) for n, height in enumerate(heights)]))
    assert report(capfd, "check", path)["fields"][0]["max"] == 3
    for found in report(capfd, "inspect", path), report(capfd, "repack", path, "--output", tmp_path / "b"):
        samples = {y.item(): (x.shape, x.sum()) for x, y in by_id(pasted(found["call"])).values()}
        assert samples == {n: ((max(heights), 5, 3), height * 15 * (n + 1)) for n, height in enumerate(heights)}


def test_categories_that_differ_are_found_and_read_by_name(tmp_path, capfd, loaded):
    folder = tmp_path / "cells"
    x = np.concatenate([write_cells(folder / "a.h5ad", ["B", "T"]), write_cells(folder / "b.h5ad", ["NK", "T", None])])
    found = report(capfd, "inspect", folder)
    expected = [x, np.eye(4)[[0, 1, 2, 1, 3], :3]]
    assert (found["convention"], [each["what"] for each in found["disagreements"]]) == ("h5ad (AnnData)", ["codes"])
    assert_same(loaded(found["call"]), expected)
    assert problems(report(capfd, "check", folder, status=1)) == [("meaning", "obs/kind")]
    repacked = by_id(pasted(report(capfd, "repack", folder, "--output", tmp_path / "out")["call"]))
    assert_same(np.array([repacked[id][0] for id in sorted(repacked)]), x)
    with h5py.File(next((tmp_path / "out").glob("*.h5"))) as file:
        assert sorted(file["obs/kind"].asstr()) == ["", "B", "NK", "T", "T"]
    for field, status in ("Field('obs/kind', missing='')", 0), ("'obs/kind/codes'", 1):
        body = f"return Samples({str(folder)!r}, 'X', {field}, num_workers=0)"
        report(capfd, "check", recipe(tmp_path, body), status=status)


@pytest.mark.parametrize("missing", [[], [None]])
def test_many_categories_are_listed_by_the_call_itself(tmp_path, capfd, loaded, missing):
    names = [f"a kind of cell with a long name, {number:02}" for number in range(15)]
    write_cells(tmp_path / "a.h5ad", names + missing)
    call = report(capfd, "inspect", tmp_path)["call"]
    assert names[0] not in call
    assert_same(loaded(call)[1], np.eye(15 + len(missing), 15))


def test_where_no_label_stands_out_they_are_choices(tmp_path, capfd, loaded):
    write_cells(tmp_path / "a.h5ad", ["B", "T"], **{f"column_{letter}": ["v", "u"] for letter in "abcdefghi"})
    found = report(capfd, "inspect", tmp_path)
    assert (list(found["sample"]), len(found["choices"])) == (["X"], 3)
    assert loaded(found["choices"][0]["call"])[1].tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("form", ["csr_matrix", None])
def test_genes_that_differ_are_found_and_matched(tmp_path, capfd, loaded, form):
    folder = tmp_path / "cells"
    write_cells(folder / "a.h5ad", ["B", "T"], "abc", form), write_cells(folder / "b.h5ad", ["B", "T"], "cda", form)
    assert loaded(report(capfd, "inspect", folder)["call"])[0].tolist() == [[0, 0], [ord("a"), ord("c")]] * 2
    assert problems(report(capfd, "check", folder, status=1)) == [("meaning", "X")]
    assert "features=" in command(capfd, "repack", folder, "--output", tmp_path / "out", status=2)[1]


def test_bad_sparse_rows_are_found_and_a_matrix_by_gene_is_refused(tmp_path, capfd):
    write_cells(tmp_path / "a.h5ad", list("BTBT"))
    with h5py.File(tmp_path / "a.h5ad", "a") as file:
        file["X/indices"][4] = 3
    (problem,) = report(capfd, "check", tmp_path, status=1)["problems"]
    assert (problem["dataset"], problem["samples"]) == ("X", ["a:2"])
    write_cells(tmp_path / "a.h5ad", list("BTBT"), form="csc_matrix")
    assert "tocsr()" in report(capfd, "inspect", tmp_path)["refusal"]


def test_packing_that_differs_is_told_of_and_undone(tmp_path, capfd, loaded):
    values, folder = np.arange(280.0, 304).reshape(2, 3, 4), tmp_path / "grids"
    write_grid(folder / "a.nc", values, scale_factor=0.25, add_offset=270.0)
    write_grid(folder / "b.nc", values, scale_factor=0.5, add_offset=300.0)
    both = np.concatenate([values, values])
    for named in (), ("--inputs", "t"):
        assert_same(loaded(report(capfd, "inspect", folder, *named)["call"]), [both])
        found = report(capfd, "check", folder, *named)
        assert (found["fields"][0]["max"], "scale_factor is 0.25" in found["notes"][0]) == (303, True)
        repacked = report(capfd, "repack", folder, *named, "--output", tmp_path / f"out{len(named)}")
        assert sorted(loaded(repacked["call"])[0].ravel()) == sorted(both.ravel())
    assert_same(loaded(report(capfd, "inspect", folder)["choices"][0]["call"]), [both[[0, 2]], both[[1, 3]]])


def test_a_grid_is_one_sample_whose_variables_are_stacked(tmp_path, capfd, loaded):
    values = np.arange(12).reshape(3, 4)
    write_grid(tmp_path / "a.nc", values, ("y", "x"), ("u", "v"))
    assert_same(loaded(report(capfd, "inspect", tmp_path)["call"]), [np.stack([values, values], -1)[np.newaxis]])


def test_the_axes_of_a_plain_grid_are_not_proposed(tmp_path, capfd):
    axes = {f"grid__{axis}": np.arange(4.0) for axis in "xyz"}
    for number in range(2):
        write(tmp_path / f"{number}.h5", **axes, density=np.ones((4, 4, 4)), label=number)
    assert list(report(capfd, "inspect", tmp_path)["sample"]) == ["density", "label"]


def test_the_fields_of_the_well_predict_their_next_step(tmp_path, capfd, loaded):
    density = np.arange(24.0).reshape(2, 3, 2, 2)
    fields = {"t0_fields__density": density, "t0_fields__terrain": np.ones((2, 2, 2))}
    with h5py.File(write(tmp_path / "a.hdf5", **fields, dimensions__x=range(2), dimensions__y=range(2)), "a") as file:
        file["t0_fields/terrain"].attrs["time_varying"] = False
    found = report(capfd, "inspect", tmp_path)
    assert found["convention"] == "The Well"
    assert_same(loaded(found["call"]), [density[:, :2].reshape(4, 2, 2), density[:, 1:].reshape(4, 2, 2)])
    assert report(capfd, "check", tmp_path)["ok"]


@pytest.mark.parametrize("store_format", ["fixed", "table"])
def test_columns_that_differ_are_found_and_read_by_name(tmp_path, capfd, loaded, store_format):
    pandas, _ = map(pytest.importorskip, ["pandas", "tables.file"])
    frame = pandas.DataFrame({"mass": [1.0, 2.0], "pt": [3.0, 4.0], "name": ["u", "v"], "label": [0, 1]})
    folder = tmp_path / "frames"
    folder.mkdir()
    frame.to_hdf(folder / "a.h5", key="df", format=store_format)
    frame[frame.columns[::-1]].to_hdf(folder / "b.h5", key="df", format=store_format)
    found = report(capfd, "inspect", folder)
    assert (found["convention"], *(leaf.tolist() for leaf in loaded(found["call"]))) == (
        "pandas",
        [[1, 3], [2, 4]] * 2,
        [0, 1] * 2,
    )
    assert problems(report(capfd, "check", folder, status=1)) == [("meaning", "df")]
    repacked = report(capfd, "repack", folder, "--output", tmp_path / "out")
    assert {"df/mass", "df/pt", "df/label"} <= repacked["datasets"].keys()
    assert sorted(np.column_stack(loaded(repacked["call"])).tolist()) == [[1, 3, 0], [1, 3, 0], [2, 4, 1], [2, 4, 1]]


def test_matlab_rows_are_samples_and_its_handles_are_not(tmp_path, capfd, loaded):
    x, y = np.arange(15.0).reshape(5, 3), np.arange(5.0).reshape(5, 1)
    cell = np.array([np.ones((9, 9)), np.ones((8, 9))], object)
    pytest.importorskip("hdf5storage").savemat(str(tmp_path / "a.mat"), {"X": x, "y": y, "c": cell, "note": "text"})
    found = report(capfd, "inspect", tmp_path)
    assert found["convention"] == "MATLAB"
    assert_same(loaded(found["call"]), [x, y])
    for named in (), ("--inputs", "X", "--outputs", "y"):
        assert_same(loaded(report(capfd, "inspect", tmp_path / "a.mat", *named)["call"]), [x, y])
        assert report(capfd, "check", tmp_path / "a.mat", *named)["samples"] == 5
        output = tmp_path / f"out{len(named)}"
        repacked = report(capfd, "repack", tmp_path / "a.mat", *named, "--output", output)
        for call in repacked["call"], report(capfd, "inspect", output)["call"]:
            assert sorted(np.hstack(loaded(call)).tolist()) == np.hstack([x, y]).tolist()


def test_a_table_of_genes_that_is_as_long_as_the_cells_is_not_repacked(tmp_path, capfd):
    write_cells(tmp_path / "a" / "a.h5ad", list("BTB"), genes="abc")
    repacked = report(capfd, "repack", tmp_path / "a", "--output", tmp_path / "b")
    assert sorted(repacked["datasets"]) == ["X", "obs/_index", "obs/kind"]


def test_a_square_grid_is_repacked_without_its_coordinates_and_with_all_its_variables(tmp_path, capfd, loaded):
    values = np.arange(27).reshape(3, 3, 3)
    write_grid(tmp_path / "a" / "a.nc", values, names=("u", "v"))
    repacked = report(capfd, "repack", tmp_path / "a", "--output", tmp_path / "b")
    assert sorted(repacked["datasets"]) == ["u", "v"]
    (both,) = loaded(repacked["call"])
    assert sorted(both.tolist()) == np.stack([values, values], -1).tolist()


def test_an_nwb_series_that_is_not_in_its_unit_is_told_of(tmp_path, capfd):
    with h5py.File(write(tmp_path / "a.nwb", acquisition__probe__data=np.ones((9, 2), "i2")), "a") as file:
        file.attrs["nwb_version"] = "2.7.0"
        file["acquisition/probe/data"].attrs.update(conversion=0.001, offset=0.0)
    assert "stored * 0.001 + 0" in report(capfd, "inspect", tmp_path)["meanings"]["acquisition/probe/data"]


def test_a_folder_of_matlab_tables_is_a_guess_with_their_rows_as_a_choice(tmp_path, capfd, loaded):
    x = np.arange(21.0).reshape(7, 3)
    for name, rows in ("a", x[:5]), ("b", x[5:]):
        pytest.importorskip("hdf5storage").savemat(str(tmp_path / f"{name}.mat"), {"X": rows, "y": rows[:, :1]})
    found = report(capfd, "inspect", tmp_path)
    assert found["guessed"]
    assert_same(loaded(found["choices"][0]["call"]), [x, x[:, :1]])


def test_matlab_complex_numbers_stay_numbers(tmp_path, capfd, loaded):
    x = np.arange(15.0).reshape(5, 3) + 1j
    pytest.importorskip("hdf5storage").savemat(str(path := tmp_path / "a.mat"), {"X": x, "y": x.real[:, :1]})
    for found in report(capfd, "inspect", path), report(capfd, "repack", path, "--output", tmp_path / "b"):
        assert_same(np.sort(loaded(found["call"])[0], axis=0), x)
    assert report(capfd, "check", path)["ok"]


def test_a_nullable_column_with_gaps_is_sound_and_is_repacked_with_nans(tmp_path, capfd, loaded):
    anndata, pandas = map(pytest.importorskip, ["anndata", "pandas"])
    obs = pandas.DataFrame({"age": pandas.array([7, None], "Int64")}, index=["u", "v"])
    anndata.AnnData(np.ones((2, 3)), obs).write_h5ad(path := tmp_path / "a.h5ad")
    assert report(capfd, "check", path)["ok"]
    assert_same(loaded(report(capfd, "inspect", path, "--inputs", "obs/age")["call"]), [np.array([7, np.nan])])
    with h5py.File(report(capfd, "repack", path, "--output", tmp_path / "b")["shards"][0]) as file:
        assert_same(np.sort(file["obs/age"]), np.array([7, np.nan]))


def test_a_series_beside_a_frame_is_its_label(tmp_path, capfd, loaded):
    pandas, _ = map(pytest.importorskip, ["pandas", "tables.file"])
    pandas.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}).to_hdf(path := tmp_path / "a.h5", key="X")
    pandas.Series([0, 1]).to_hdf(path, key="y")
    for found in report(capfd, "inspect", path), report(capfd, "repack", path, "--output", tmp_path / "b"):
        assert sorted(np.column_stack(loaded(found["call"])).tolist()) == [[1, 3, 0], [2, 4, 1]]


def test_offsets_beside_the_input_give_ragged_rows_as_a_choice(tmp_path, capfd, loaded):
    path = write(tmp_path / "a.h5", positions=np.ones((5, 3)), row_splits=[0, 2, 5])
    (rows,) = loaded(report(capfd, "inspect", path)["choices"][0]["call"])
    assert rows.sum(axis=(1, 2)).tolist() == [6, 9]


def test_time_that_is_not_the_first_dimension_is_a_choice(tmp_path, capfd, loaded):
    values = np.arange(24).reshape(2, 3, 4)
    write_grid(tmp_path / "a.nc", values, ("y", "x", "time"))
    assert_same(loaded(report(capfd, "inspect", tmp_path)["choices"][0]["call"]), [np.moveaxis(values, 2, 0)])


@pytest.mark.parametrize(("order", "pixel"), [("BGR", [3, 2, 1]), ("RGB", [1, 2, 3]), (None, [3, 2, 1])])
@pytest.mark.parametrize("heights", [(4, 4), (4, 6)])
def test_sleap_frames_come_in_rgb(tmp_path, capfd, loaded, order, pixel, heights):
    frames = padded_rows([png(height, 5, [1, 2, 3]) for height in heights])
    path = write(tmp_path / "a.slp", video0__video=frames, videos_json=[b""], frames=[0], instances=[0])
    with h5py.File(path, "a") as file:
        file.create_group("metadata").attrs["format_id"] = 1.2
        file["video0/video"].attrs.update({"channel_order": order} if order else {})
    for found in report(capfd, "inspect", path), report(capfd, "repack", path, "--output", tmp_path / "b"):
        assert loaded(found["call"])[0][:, 0, 0].tolist() == [pixel] * 2


def tenx(path):
    return [pytest.importorskip("scanpy").read_10x_h5(path, gex_only=False).X.toarray()]


def cellxgene(path):
    cells = pytest.importorskip("anndata").read_h5ad(path)
    return [cells.X.toarray(), np.eye(3)[cells.obs["genetic_perturbation_strategy"].cat.codes]]


def variable(path):
    with pytest.importorskip("netCDF4").Dataset(path) as file:
        return [np.ma.filled(file["air" if "air" in file.variables else "noy"][:], np.nan)]


def spike_times(path):
    with pytest.importorskip("pynwb").NWBHDF5IO(path, load_namespaces=True) as file:
        units = file.read().units["spike_times"][:]
    return [np.array([np.pad(unit, (0, max(map(len, units)) - len(unit))) for unit in units])]


def embedded_frames(path):
    sleap_io = pytest.importorskip("sleap_io")
    video = sleap_io.Video.from_filename(str(path), dataset="video0/video")
    return [video[video.backend.embedded_frame_inds]]


def shower_parameters(path):
    with pytest.importorskip("tables.file").open_file(path) as file:
        table = file.get_node("/dl1/event/telescope/parameters/tel_004").read()
    return [np.stack([table[name] for name in table.dtype.names[3:11]], axis=-1)]


def poses(path):
    pytest.importorskip("tables.file")
    return [pytest.importorskip("pandas").read_hdf(path).to_numpy()]


def filtered(path):
    pytest.importorskip("hdf5plugin")
    with h5py.File(path) as file:
        return [file["data"][:]]


PUBLIC_FILES = {
    "air.nc": ("netCDF (CF)", variable),
    "bitshuffle_lz4.h5": (None, filtered),
    "blosc2_b2nd.h5": (None, filtered),
    "cellxgene_small_perturbations.h5ad": ("h5ad (AnnData)", cellxgene),
    "cta_gammas_diffuse.h5": ("PyTables", shower_parameters),
    "deeplabcut_pandas_table.h5": ("pandas", poses),
    "pynapple_A8604.nwb": ("NWB", spike_times),
    "shuffle_zstd.h5": (None, filtered),
    "sleap_cropped.slp": ("SLEAP", embedded_frames),
    "tenx_filtered_feature_bc_matrix.h5": ("10x Genomics", tenx),
    "ukesm_noy.nc": ("netCDF (CF)", variable),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PUBLIC_FILES)
def test_the_call_for_a_public_file_gives_what_its_library_reads(corpus, capfd, loaded, name):
    (convention, read), path = PUBLIC_FILES[name], corpus / "conventions" / name
    expected = read(path)
    found = report(capfd, "inspect", path)
    assert found.get("convention") == convention
    for leaf, values in zip(loaded(found["call"]), expected, strict=True):
        np.testing.assert_allclose(leaf, values, rtol=1e-6)
        assert leaf.shape == values.shape


@pytest.mark.parametrize("name", ["air.nc", "pynapple_A8604.nwb", "sleap_cropped.slp", "deeplabcut_pandas_table.h5"])
def test_a_public_file_is_checked_and_profiled(corpus, capfd, name):
    path = corpus / "conventions" / name
    samples = report(capfd, "check", path)["samples"]
    assert samples == report(capfd, "inspect", path)["samples"]
    found = report(capfd, "profile", path, "--seconds", "0.05", "--workers", "0", "--baseline")
    assert found["samples_per_second"] > 0
