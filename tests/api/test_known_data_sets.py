"""The snippets of docs/how-to/datasets.md on synthetic stand-ins, and the public files, against h5py."""

import re

import h5py
import numpy as np
import pytest

from support import ROOT, assert_same, by_id, write
from tensorgen import Field, Groups, Loader, Samples, Windows

PAGE = (ROOT / "docs/how-to/datasets.md").read_text()
IMPORTS, *_ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SNIPPETS = dict(re.findall(r"^## [^\n]*\((.+?)\)\n.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
GZIP = {"compression": "gzip"}


def padded(array, shape):
    array = array[tuple(map(slice, shape))]
    return np.pad(array, [(0, size - own) for size, own in zip(shape, array.shape, strict=True)])


def pcam(folder, rng):
    x, y = rng.integers(256, size=(20, 12, 12, 3), dtype="u1"), rng.integers(2, size=(20, 1, 1, 1), dtype="u1")
    write(folder / "pcam/train_x.h5", x=(x, GZIP)), write(folder / "pcam/train_y.h5", y=(y, GZIP))
    return {f"train_x:{row}": (x[row], y[row].item()) for row in range(20)}, None


def code15(folder, rng):
    x, y, exams = rng.random((20, 64, 12), "f4"), rng.random((20, 3)) < 0.3, rng.permutation(20) + 5000
    for part, rows in enumerate((slice(12), slice(12, 20))):
        write(
            folder / f"code15/exams_part{part}.hdf5",
            tracings=padded(x[rows], (13, 64, 12)),
            exam_id=padded(exams[rows], (13,)),
        )
    lines = [f"{exams[n]},50,{','.join(map(str, y[n]))},{exams[n] // 2}" for n in rng.permutation(20)]
    (folder / "code15/exams.csv").write_text("\n".join(["exam_id,age,1dAVb,RBBB,AF,patient_id", *lines]))

    def check(train, valid, **_):
        assert {int(id) // 2 for id in train.ids}.isdisjoint(int(id) // 2 for id in valid.ids)

    return {str(exams[n]): (x[n], y[n]) for n in range(20)}, check


def fastmri(folder, rng):
    expected = {}
    for number, (slices, width) in enumerate([(3, 36), (4, 44), (3, 40)]):
        kspace, image = rng.random((slices, 64, width)).astype("c8") * 1j, rng.random((slices, 32, 32), "f4")
        with h5py.File(
            write(folder / f"fastmri/file{number}.h5", kspace=kspace, reconstruction_esc=image), "a"
        ) as file:
            file.attrs.update(max=image.max(), patient_id=f"p{number % 2}")
        expected |= {f"file{number}:{n}": (padded(kspace[n], (64, 40)), image.max(), image[n]) for n in range(slices)}
    return expected, lambda valid, **_: assert_same(valid.ids, [f"file1:{n}" for n in range(4)])


def unet(folder, rng):
    raw, label = rng.choice([-1.0, 1.0], size=(2, 24, 32, 56)), rng.integers(3, size=(24, 32, 56), dtype="u2")
    raw[:, 12:] = -raw[:, 11::-1]
    write(folder / "unet/v.h5", raw=(raw * np.reshape([2, 4], (2, 1, 1, 1)) + 5, GZIP), label=(label, GZIP))
    boxes = {f"v:{z},0,{x}": np.s_[z : z + 16, :, x : x + 32] for z in (0, 8) for x in (0, 24)}
    return {id: (raw[(..., *box)], np.eye(3)[label[box]]) for id, box in boxes.items()}, None


def seisbench(folder, rng):
    buckets = [rng.random((3, 3, 500), "f4"), rng.random((2, 3, 700), "f4")]
    write(folder / "seisbench/waveforms.hdf5", data__bucket0=buckets[0], data__bucket1=buckets[1])
    traces = [(1, 1, 40, "train"), (0, 2, "", "dev"), (0, 0, 7.5, "train"), (1, 0, 9, "test")]
    lines = [f'"bucket{bucket}${row},:3,:500",{arrival},{split}' for bucket, row, arrival, split in traces]
    (folder / "seisbench/metadata.csv").write_text("\n".join(["trace_name,trace_p_arrival_sample,split", *lines]))
    expected = {f"bucket{b}:{row}": (padded(buckets[b][row], (3, 600)), arrival or -1) for b, row, arrival, _ in traces}
    return expected, lambda train, **_: assert_same(train.ids, ["bucket1:1", "bucket0:0"])


def clam(folder, rng):
    bags = {f"slide_{n}": rng.random((size, 1024), "f4") for n, size in enumerate([5, 2, 9])}
    for name, bag in bags.items():
        write(folder / f"clam/h5_files/{name}.h5", features=(bag, {"chunks": (1, 1024)}), coords=bag[:, :2])
    (folder / "clam/slides.csv").write_text(
        "case_id,slide_id,label\np,slide_2,tumor\np,slide_0,normal\nq,slide_1,tumor"
    )
    return {
        id: (padded(bag, (9, 1024)), np.arange(9) < len(bag), np.eye(2)[int(id > "slide_0")])
        for id, bag in bags.items()
    }, None


def robomimic(folder, rng):
    datasets, expected = {"mask__train": np.array([b"demo_1"])}, {}
    for number, length in enumerate([10, 5]):
        images = rng.integers(256, size=(length, 8, 8, 3), dtype="u1")
        where, actions = rng.random((length, 3)), rng.random((length, 7))
        demo = f"data__demo_{number}__"
        datasets |= {
            demo + "obs__agentview_image": (images, GZIP),
            demo + "obs__robot0_eef_pos": where,
            demo + "actions": actions,
        }
        for step in range(length):
            past, future = [max(step - 1, 0), step], np.arange(step, step + 8)
            expected[f"demo_{number}:{step}"] = (
                images[past],
                where[past],
                actions[future.clip(0, length - 1)],
                future < length,
            )
    write(folder / "robomimic/demo.hdf5", **datasets)
    return expected, lambda train, **_: assert_same(train.ids, [f"demo_1:{step}" for step in range(5)])


def ml4h(folder, rng):
    expected = {}
    for number, (age, sex) in enumerate([(40, "F"), (60, "M"), (None, "F")]):
        lead = rng.choice([-1.0, 1.0], 50)
        strips = {"ecg__strip_I__instance_0": (2 * lead, GZIP), "ecg__strip_II__instance_0": (-2 * lead, GZIP)}
        write(
            folder / f"ml4h/{number}.hd5",
            categorical__sex=sex,
            **strips,
            **({"continuous__age__instance_0": [age]} if age else {}),
        )
        expected[str(number)] = (
            np.stack([lead, -lead], 1),
            np.array([(age - 50) / 10 if age else 0]),
            np.eye(2)[int(sex == "M")],
        )
    return expected, None


def aloha(folder, rng):
    simplejpeg = pytest.importorskip("simplejpeg")
    expected = {}
    for number, length in enumerate([12, 4]):
        qpos, actions = rng.random((2, length, 14), "f4")
        datasets, frames = {"observations__qpos": qpos, "action": actions}, []
        for camera in "cam_high", "cam_low":
            jpegs = [simplejpeg.encode_jpeg(frame) for frame in rng.integers(256, size=(length, 12, 16, 3), dtype="u1")]
            size = max(map(len, jpegs))
            stored = [padded(np.frombuffer(jpeg, "u1"), (size,)) for jpeg in jpegs]
            datasets[f"observations__images__{camera}"] = stored, {"chunks": (1, size)}
            frames.append(list(map(simplejpeg.decode_jpeg, jpegs)))
        write(folder / f"aloha/episode_{number}.hdf5", **datasets, compress_len=np.ones((2, length), "f4"))
        for step in range(length):
            future = padded(actions[step:], (10, 14)), np.arange(step, step + 10) < length
            expected[f"episode_{number}:{step}"] = frames[0][step], frames[1][step], qpos[step], *future
    return expected, None


def cellxgene(folder, rng):
    anndata, pandas, sparse = map(pytest.importorskip, ["anndata", "pandas", "scipy.sparse"])
    types, expected = ["B cell", "T cell", "natural killer cell"], {}
    (folder / "cellxgene").mkdir()
    for study, genes, kinds in ("a", "0123", [0, 1, 1, 0]), ("b", "5320", [2, 1, 2, 2]):
        obs = {"cell_type": [types[kind] for kind in kinds], "donor_id": [f"{study}{n // 2}" for n in range(4)]}
        cells = anndata.AnnData(
            sparse.csr_matrix(rng.poisson(1, (4, 4)).astype("f4")),
            pandas.DataFrame({name: pandas.Categorical(each) for name, each in obs.items()}, index=list("wxyz")),
            pandas.DataFrame(index=[f"ENSG{gene}" for gene in genes]),
        )
        cells.write_h5ad(folder / f"cellxgene/{study}.h5ad", compression="gzip")
        expected |= rows(study, cells[:, ["ENSG0", "ENSG2", "ENSG3"]].X.toarray(), np.eye(3)[kinds])

    def check(train, valid, **_):
        assert set(train.values("obs/donor_id")).isdisjoint(valid.values("obs/donor_id"))

    return expected, check


def era5(folder, rng):
    netcdf = pytest.importorskip("netCDF4")
    (folder / "era5").mkdir()
    ids, hours = [], []
    for month, scale in ("01", 0.25), ("02", 0.5), ("03", None):
        with netcdf.Dataset(folder / f"era5/{month}.nc", "w") as file:
            for name, size in ("valid_time", 5), ("latitude", 3), ("longitude", 4):
                file.createDimension(name, size)
                file.createVariable(name, "f8", name)[:] = range(size)
            for name in "t2m", "u10":
                fill = -32767 if scale else np.nan
                variable = file.createVariable(name, "i2" if scale else "f4", tuple(file.dimensions), fill_value=fill)
                variable.setncatts({"scale_factor": scale, "add_offset": 280.0} if scale else {})
                variable[:] = rng.integers(250, 300, (5, 3, 4))
            hours += list(np.stack([file["t2m"][:], file["u10"][:]], axis=-1))
        ids += [f"{month}:{hour}" for hour in range(5)]

    def check(train, valid, **_):
        assert ids.index(train.ids[-1]) + 2 < ids.index(valid.ids[0])

    return {ids[n]: (np.array(hours[n : n + 2]), np.array(hours[n + 2])) for n in range(13)}, check


def the_well(folder, rng):
    density, velocity = rng.random((2, 6, 4, 3), "f4"), rng.random((2, 6, 4, 3, 2), "f4")
    fields = {"t0_fields__density": density, "t1_fields__velocity": velocity}
    write(folder / "well/train/a.hdf5", **fields, dimensions__time=range(6), dimensions__x=range(4))
    return {
        f"a/{n}:{t}": (density[n, t : t + 4], velocity[n, t : t + 4], density[n, t + 4], velocity[n, t + 4])
        for n in range(2)
        for t in range(2)
    }, None


def ecg(folder, rng):
    imagecodecs = pytest.importorskip("imagecodecs")
    expected = {}
    for number, length in enumerate([2500, 5000, 2000]):
        leads = rng.integers(-500, 500, (2, length), "i2")
        first, second = (np.void(imagecodecs.zstd_encode(lead.tobytes())) for lead in leads)
        write(folder / f"ecgs/{number}.hd5", ecg__I=first, ecg__II=second)
        expected[str(number)] = (padded(leads.T, (2500, 2)),)
    return expected, None


STAND_INS = {"PCam": pcam, "CODE-15": code15, "fastMRI": fastmri, "3D U-Net": unet}
STAND_INS |= {"SeisBench": seisbench, "CLAM": clam, "robomimic": robomimic, "ml4h": ml4h}
STAND_INS |= {"ALOHA": aloha, "CELLxGENE": cellxgene, "ERA5": era5, "The Well": the_well, "ECG": ecg}


@pytest.mark.parametrize("name", sorted({*SNIPPETS, *STAND_INS}))
def test_a_snippet(name, tmp_path, monkeypatch):
    expected, check = STAND_INS[name](tmp_path, np.random.default_rng(0))
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(IMPORTS + SNIPPETS[name], names)
    assert_same(by_id(Loader(names["samples"], num_workers=1)), expected)
    if check:
        check(**names)


def rows(name, *arrays):
    return {f"{name}:{row}": tuple(array[row] for array in arrays) for row in range(len(arrays[0]))}


@pytest.fixture
def public(corpus):
    """Opens a public file, and compares what some samples of it give with what h5py does."""

    def compare(name, describe, expect):
        path = corpus / "ml" / name
        with h5py.File(path, "r") as file:
            assert_same(by_id(Loader(describe(path), batch_size=2000, num_workers=1)), expect(file, path.stem))

    return compare


@pytest.mark.parametrize("name", ["caffe_sample_data.h5", "caffe_sample_data_2_gzip.h5"])
def test_caffe(public, name):
    public(
        name,
        lambda path: Samples(path, "data", [Field("label", classes=11), "label2"]),
        lambda f, stem: rows(stem, f["data"][:], np.eye(11)[f["label"][:, 0].astype(int)], f["label2"][:]),
    )


def test_caffe_solver(public):
    public("caffe_solver_data.h5", Samples, lambda f, stem: rows(stem, f["data"][:], f["targets"][:]))


def test_spanet(public):
    jets, signal = [f"INPUTS/Momenta/{name}" for name in ("pt", "eta", "mass")], "CLASSIFICATIONS/EVENT/signal"
    public(
        "spanet_ttH.h5",
        lambda path: Samples(
            path, [Field(jets), "INPUTS/Momenta/MASK"], [signal, Field("TARGETS/h/b1", classes=19, sentinel=-1)]
        ),
        lambda f, stem: rows(
            stem,
            np.stack([f[name] for name in jets], axis=-1),
            f["INPUTS/Momenta/MASK"][:],
            f[signal][:],
            np.eye(20)[f["TARGETS/h/b1"][:], :19],
        ),
    )


def test_fact(public):
    columns, energy = (
        [f"events/{n}" for n in ("size", "width", "length", "num_islands")],
        "events/corsika_event_header_total_energy",
    )
    public(
        "fact_gamma.hdf5",
        lambda path: Samples(path, Field(columns), energy),
        lambda f, stem: rows(stem, np.stack([f[name] for name in columns], axis=1), f[energy][:]),
    )


def test_anndata(public):
    public(
        "anndata_v0.7.8.h5ad",
        lambda path: Samples(path, ["layers/array", "obsm/array"], Field("obs/obs_cat", classes=21), id="obs/_index"),
        lambda f, _: {
            id: (f["layers/array"][row], f["obsm/array"][row], np.eye(21)[f["obs/obs_cat"][row]])
            for row, id in enumerate(f["obs/_index"].asstr())
        },
    )


def test_deeprank_grids(public):
    names = ["mapped_features/electrostatic", "target_values/binary", "target_values/irmsd"]
    public(
        "deeprank2_1ATN_ppi.hdf5",
        lambda path: Samples(path, [Field("node_features/pssm", shape=(128, 20)), names[0]], names[1:], Groups("/")),
        lambda f, _: {
            id: (padded(g["node_features/pssm"][:], (128, 20)), *(g[n][()] for n in names)) for id, g in f.items()
        },
    )


def test_deeprank_graphs(public):
    nodes = Field("node_features/res_type", shape=(None, 20))
    public(
        "deeprank2_variants.hdf5",
        lambda path: Samples(path, [nodes, nodes.lengths()], "target_values/binary", Groups("/")),
        lambda f, _: {
            id: (padded(x := g["node_features/res_type"][:], (36, 20)), len(x), g["target_values/binary"][()])
            for id, g in f.items()
        },
    )


def test_robosuite(public):
    def windows(f, _):
        demo = f["data/demo_1"]
        return {f"demo_1:{n}": (demo["states"][n : n + 10], demo["actions"][n + 10]) for n in range(0, 164, 5)}

    layout = Windows(10, stride=5, within="/data")
    public(
        "robosuite_wipe_demo.hdf5", lambda path: Samples(path, "states", Field("actions", offsets=10), layout), windows
    )
