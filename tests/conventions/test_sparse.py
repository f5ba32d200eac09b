"""Sparse matrices, and genes by name. anndata and SciPy write the files, and give the right values."""

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import as_bytes, by_id, damage_chunk, documented, is_direct, loader_of, samples_of
from tensorgen import ConfigError, DataError, Field, Samples, Windows
from tensorgen.hdf5.row_offsets import BAD_OFFSET, checked_offsets

anndata = pytest.importorskip("anndata")
sparse = pytest.importorskip("scipy.sparse")

STORAGES = {
    "contiguous": {},
    "chunks": {"chunks": (50,)},
    "gzip": {"chunks": (50,), "compression": "gzip", "shuffle": True},
    "through h5py": {"chunks": (50,), "scaleoffset": 0},
}


def counts(cells=60, genes=30, seed=0):
    rng = np.random.default_rng(seed)
    dense = rng.integers(1, 99, (cells, genes)) * (rng.random((cells, genes)) < rng.random((cells, 1)) * 0.6)
    dense[3] = 0
    return dense.astype("i4")


def write_csr(path, dense, first=0, **options):
    matrix = sparse.csr_matrix(dense)
    with h5py.File(path, "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        group.create_dataset("data", data=matrix.data, **options)
        group.create_dataset("indices", data=matrix.indices, **options)
        group["indptr"], file["y"] = matrix.indptr, first + np.arange(len(dense))
    return path


def write_h5ad(path, dense, genes, form=sparse.csr_matrix, **options):
    adata = anndata.AnnData(form(dense))
    adata.var_names = genes
    adata.write_h5ad(path, **options)
    return path


def epoch(*described, **arguments):
    with loader_of(*described, **arguments) as loader:
        return [np.concatenate(leaves) for leaves in zip(*loader, strict=True)]


def assert_equal(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("arguments", [{}, {"shuffle_buffer": 20_000}, {"cache_size": "1MiB"}])
def test_each_cell_comes_once_and_dense(tmp_path, storage, arguments):
    dense = counts(150)
    paths = [write_csr(tmp_path / f"{n}.h5", dense[n : n + 75], n, **STORAGES[storage]) for n in (0, 75)]
    with loader_of(paths, "X", "y", batch_size=16, shuffle=True, **arguments) as loader:
        for _ in range(2):
            x, y = (np.concatenate(leaves) for leaves in zip(*loader, strict=True))
            assert sorted(y) == list(range(150)) != y.tolist()
            assert_equal(x, dense[y])
        assert is_direct(loader) == (storage != "through h5py")
    assert_equal(samples_of(paths, "X")[77][0], dense[77])


def test_workers_give_the_same_batches_and_a_state_resumes(tmp_path):
    path = write_csr(tmp_path / "a.h5", counts(300), **STORAGES["gzip"])
    arguments = {"batch_size": 32, "shuffle": True, "shuffle_buffer": 30_000}
    with loader_of(path, "X", "y", **arguments) as loader:
        batches = iter(loader)
        first = as_bytes(next(batches) for _ in range(4))
        state, rest = loader.state_dict(), as_bytes(batches)
    with loader_of(path, "X", "y", num_workers=2, **arguments) as loader:
        assert as_bytes(loader) == first + rest
        loader.load_state_dict(state)
        assert as_bytes(loader) == rest


def test_a_chunk_is_decoded_about_once_an_epoch(tmp_path):
    path = write_csr(tmp_path / "a.h5", counts(4000), chunks=(100,), compression="gzip")
    with h5py.File(path) as file:
        chunks = 2 * file["X/data"].id.get_num_chunks()
    with loader_of(path, "X", batch_size=64, shuffle=True, shuffle_buffer=200_000) as loader:
        list(loader)
        assert chunks <= loader.stats.chunks_decoded < 1.25 * chunks


def test_subsets_parts_windows_and_figures(tmp_path):
    dense = counts()
    path = write_csr(tmp_path / "a.h5", dense, **STORAGES["gzip"])
    for subset in samples_of(path, "X", "y").split([0.7, 0.3]):
        x, y = epoch(subset, shuffle=True)
        assert_equal(x, dense[y])
    assert_equal(epoch(path, Field("X", part=np.s_[[4, 2]], dtype="f4"))[0], dense[:, [4, 2]].astype("f4"))
    assert_equal(samples_of(path, "X").values("X"), dense)
    (scaled,) = epoch(path, Field("X", standardize="channels"))
    np.testing.assert_allclose(scaled, (dense - dense.mean(0)) / dense.std(0), atol=1e-5)
    for each in (path, write_csr(tmp_path / "b.h5", dense)):
        x, y = epoch(each, "X", "y", layout=Windows(3), shuffle=True)
        assert_equal(x, dense[y])
    with pytest.raises(ConfigError, match="needs the layout 'rows'"):
        samples_of(path, "X", layout="files")


def test_values_in_one_column_add_up_and_may_be_in_any_order(tmp_path):
    path = write_csr(tmp_path / "a.h5", np.array([[1, 2, 3], [0, 0, 4]]))
    with h5py.File(path, "r+") as file:
        file["X/indices"][:3] = [2, 0, 2]
    assert epoch(path, "X")[0].tolist() == [[2, 0, 4], [0, 0, 4]]


def test_a_matrix_with_no_values(tmp_path):
    assert_equal(epoch(write_csr(tmp_path / "a.h5", np.zeros((5, 3), "f4")), "X")[0], np.zeros((5, 3), "f4"))


def test_a_file_without_the_matrix_may_be_missing(tmp_path):
    dense = counts()
    paths = [write_csr(tmp_path / f"{name}.h5", dense, **STORAGES["gzip"]) for name in "ab"]
    with h5py.File(paths[0], "r+") as file:
        del file["X"]
    x, _ = epoch(paths, Field("X", missing=-1), "y")
    assert_equal(x, np.concatenate([np.full_like(dense, -1), dense]))


def test_the_form_of_h5sparse_and_old_anndata(tmp_path):
    dense = counts(5, 3)
    path = write_csr(tmp_path / "a.h5", dense)
    with h5py.File(path, "r+") as file:
        file["X"].attrs.clear()
        file["X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": dense.shape})
        file["var"] = np.array([(b"a",), (b"b",), (b"c",)], [("index", "S1")])
    assert_equal(epoch(path, Field("X", features=["c", "a"]))[0], dense[:, [2, 0]])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["X", "raw/X", "layers/sparse", "obsm/sparse"])
def test_a_public_h5ad_of_an_old_version(corpus, name):
    path = corpus / "ml" / "anndata_v0.7.8.h5ad"
    adata = anndata.read_h5ad(path)
    right = {"X": adata.X, "raw/X": adata.raw.X, "layers/sparse": adata.layers["sparse"]}.get(
        name, adata.obsm["sparse"]
    )
    assert_equal(epoch(path, name)[0], right.toarray())
    if name != "obsm/sparse":
        last = (adata.raw if name == "raw/X" else adata).var_names[-1]
        assert_equal(epoch(path, Field(name, features=[last]))[0], right.toarray()[:, -1:])


def test_a_public_10x_file_by_id_or_symbol(corpus):
    path = corpus / "conventions" / "tenx_filtered_feature_bc_matrix.h5"
    with h5py.File(path) as file:
        group = file["matrix"]
        right = sparse.csc_matrix(tuple(group[name][:] for name in ("data", "indices", "indptr")), group["shape"][:])
        features = [group["features/id"][457].decode(), group["features/name"][140].decode()]
    assert_equal(epoch(path, "matrix")[0], right.T.toarray())
    assert_equal(epoch(path, Field("matrix", features=features))[0], right.T.toarray()[:, [457, 140]])


def test_a_matrix_compressed_by_gene_is_refused_and_the_cure_works(tmp_path):
    dense = counts(8, 8)
    path = write_h5ad(tmp_path / "a.h5ad", dense, list("abcdefgh"), sparse.csc_matrix)
    with pytest.raises(DataError, match=r"adata\.X = adata\.X\.tocsr\(\)"):
        samples_of(path, "X")
    adata = anndata.read_h5ad(path)
    adata.X = adata.X.tocsr()
    adata.write_h5ad(path)
    assert_equal(epoch(path, "X")[0], dense)


@pytest.fixture(params=[sparse.csr_matrix, np.array], ids=["sparse", "dense"])
def two_files(tmp_path, request):
    """Files with the genes a, b, c and d, c, a, e, in which each gene has its own value."""
    first = write_h5ad(tmp_path / "1.h5ad", np.tile(np.float32([1, 2, 3]), (2, 1)), list("abc"), request.param)
    second = write_h5ad(tmp_path / "2.h5ad", np.tile(np.float32([4, 3, 1, 5]), (2, 1)), list("dcae"), request.param)
    return [first, second], 0 if request.param is sparse.csr_matrix else -1


def test_genes_are_matched_by_name(two_files, caplog):
    paths, lacking = two_files

    def ends(features):
        return epoch(paths, Field("X", features=features, missing=-1), shuffle=False)[0][[0, -1]].tolist()

    assert ends("intersection") == [[1, 3], [1, 3]]
    assert ends("union") == [[1, 2, 3, lacking, lacking], [1, lacking, 3, 4, 5]]
    assert ends(["e", "a"]) == [[lacking, 1], [5, 1]]
    assert not caplog.records
    assert ends(["a", "typo"]) == [[1, lacking]] * 2
    assert "1 of the 2 features of 'X' are in no file" in caplog.text
    with pytest.raises(ConfigError, match="No file has any of the features"):
        ends(["x", "y"])


def test_a_state_of_other_features_is_refused(two_files):
    with loader_of(two_files[0], Field("X", features=["a", "c"])) as loader:
        state = loader.state_dict()
    with (
        loader_of(two_files[0], Field("X", features=["c", "a"])) as loader,
        pytest.raises(ConfigError, match="features"),
    ):
        loader.load_state_dict(state)


def test_genes_in_another_order_are_an_error_if_sparse_and_a_warning_if_dense(tmp_path, caplog):
    dense = counts(4, 3)
    files = {
        form: [write_h5ad(tmp_path / f"{genes}{n}.h5ad", dense, list(genes), form) for genes in ("abc", "acb")]
        for n, form in enumerate((sparse.csr_matrix, np.array))
    }
    with pytest.raises(ConfigError, match=r"column 1 is 'b' in .*, and 'c' in .*features=\"intersection\""):
        samples_of(files[sparse.csr_matrix], "X")
    assert_equal(epoch(files[np.array], Field("X", decode=False))[0], np.concatenate([dense, dense]))
    assert not caplog.records
    assert_equal(epoch(files[np.array], "X")[0], np.concatenate([dense, dense]))
    assert len(caplog.records) == 1
    assert "column 1 is 'b'" in caplog.text
    unlike = [paths[0] for paths in files.values()]
    with pytest.raises(ConfigError, match="Make Samples of each kind of file, and mix them"):
        samples_of(unlike, "X")
    (mixed,) = epoch(Samples.mix([samples_of(path, "X") for path in unlike]))
    assert sorted(mixed.tolist()) == sorted(dense.tolist() * 2)


@pytest.mark.parametrize("features", [None, "intersection"])
def test_the_sources_of_a_mix_must_agree_on_their_genes(tmp_path, caplog, features):
    paths = [
        write_h5ad(tmp_path / "sparse.h5ad", np.array([[1, 2, 3]]), list("abc")),
        write_h5ad(tmp_path / "dense.h5ad", np.array([[1, 3, 2]]), list("acb"), np.array),
    ]

    def mixed(*fields):
        return epoch(Samples.mix(list(map(samples_of, paths, fields))))[0].tolist()

    with pytest.raises(ConfigError, match=r"column 1 is 'b' in one, and 'c' in another.*same list as features="):
        mixed(*[Field("X", features=features)] * 2)
    assert mixed(*[Field("X", features=list("cab"))] * 2) == [[3, 1, 2]] * 2
    assert sorted(mixed(Field("X", features=["a"]), Field("X", features=["b"]))) == [[1], [2]]
    assert sorted(mixed(*[Field("X", features=features, decode=False)] * 2)) == [[1, 2, 3], [1, 3, 2]]
    assert not caplog.records


def test_a_mix_of_dense_matrices_with_other_genes_draws_a_warning(tmp_path, caplog):
    paths = [write_h5ad(tmp_path / f"{genes}.h5ad", counts(4, 2), list(genes), np.array) for genes in ("ab", "ba")]
    assert len(Samples.mix([samples_of(path, "X") for path in paths])) == 8
    assert "column 0 is 'a' in one, and 'b' in another" in caplog.text


@pytest.mark.parametrize("path", ["raw/X", "obsm/near"])
def test_the_cure_for_another_matrix_compressed_by_gene_works(tmp_path, path):
    dense = counts(5, 4)
    adata = anndata.AnnData(sparse.csc_matrix(dense), obsm={"near": sparse.csc_matrix(dense)})
    adata.raw = adata.copy()
    adata.write_h5ad(tmp_path / "old.h5ad")
    with pytest.raises(DataError, match="CSC") as refusal:
        samples_of(tmp_path / "old.h5ad", path)
    exec(str(refusal.value).partition("by row, with ")[2], {"adata": adata})
    adata.write_h5ad(tmp_path / "new.h5ad")
    assert_equal(epoch(tmp_path / "new.h5ad", path)[0], dense)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_names_match_in_order_with_a_warning_and_cannot_be_listed(tmp_path, caplog):
    paths = [write_h5ad(tmp_path / f"{genes}.h5ad", np.array([[1, 2, 3]]), list(genes)) for genes in ("aba", "aab")]
    samples_of(paths[0], Field("X", features="intersection"))
    samples_of(paths, Field("X", features="intersection", decode=False))
    assert not caplog.records
    assert epoch(paths, Field("X", features="intersection"))[0].tolist() == [[1, 2, 3], [1, 3, 2]]
    assert "have the same name: 'a'" in caplog.text
    with pytest.raises(ConfigError, match="var_names_make_unique"):
        samples_of(paths, Field("X", features=["a"]))


@pytest.mark.parametrize("storage", ["contiguous", "gzip"])
@pytest.mark.parametrize(
    ("name", "value", "bad"),
    [("indices", 30, {20}), ("indices", -1, {20}), ("indices", 2**16, {20}), ("indptr", 1, {19, 20})]
    + [("indptr", value, {19, 20}) for value in (-4, 400, 10**6)],
)
def test_bad_indices_and_offsets_are_bad_samples(tmp_path, storage, name, value, bad):
    dense = counts()
    dense[18:23, :2] = 1
    path = write_csr(tmp_path / "a.h5", dense, **STORAGES[storage])
    with h5py.File(path, "r+") as file:
        file["X"][name][20 if name == "indptr" else file["X/indptr"][20]] = value
    with pytest.raises(DataError, match=r"column|offsets"):
        epoch(path, "X")
    x, y = epoch(path, "X", "y", on_error="skip", max_errors=5, batch_size=1)
    assert set(range(60)) - set(y) == bad
    assert_equal(x, dense[y])


def test_a_damaged_chunk_fails_only_its_own_cells(tmp_path):
    dense = counts()
    path = write_csr(tmp_path / "a.h5", dense, **STORAGES["gzip"])
    damage_chunk(path, "X/data", (100,))
    indptr = sparse.csr_matrix(dense).indptr
    found = by_id(loader_of(path, "X", "y", on_error="skip", max_errors=30))
    is_sound = (indptr[1:] <= 100) | (indptr[:-1] >= 150) | (np.diff(indptr) == 0)
    assert {int(y) for _, y in found.values()} == set(np.flatnonzero(is_sound))
    assert all((x == dense[y]).all() for x, y in found.values())


@given(st.lists(st.integers(-2, 22), min_size=1, max_size=12))
def test_the_offsets_that_are_kept_are_in_order_and_in_range(offsets):
    kept = [each for each in checked_offsets(np.array(offsets), 20).tolist() if each != BAD_OFFSET]
    assert kept == sorted(kept)
    assert all(0 <= each <= 20 for each in kept)
    sound = np.sort(np.clip(offsets, 0, 20))
    assert_equal(checked_offsets(sound, 20), sound)


def test_the_documented_call(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cells").mkdir()
    for genes in "abc", "cbd":
        write_h5ad(tmp_path / "cells" / f"{genes}.h5ad", np.array([[1, 2, 3]]), list(genes))
    with documented("details/conventions.md", "Sparse matrices")["train"] as loader:
        assert next(iter(loader))[0].tolist() == [[2, 3], [2, 1]]
    assert not caplog.records


def test_first_keeps_its_values_and_warns(tmp_path, caplog):
    dense = counts()
    path = write_csr(tmp_path / "a.h5", dense)
    assert_equal(epoch(path, Field("X", first=True, decode=False))[0], dense[dense != 0])
    assert not caplog.records
    assert_equal(epoch(path, Field("X", first=True))[0], dense[dense != 0])
    assert "For its rows, pass Field('X')" in caplog.text
