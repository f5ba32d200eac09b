"""Datasets whose values are elsewhere, and filters that are not installed."""

import h5py
import hdf5plugin
import numpy as np
import pytest

from support import datasets_of, run_script, write
from tensorgen import DataError, Loader


def write_virtual(folder, sources=3, rows=4, **options):
    layout = h5py.VirtualLayout((sources * rows, 2), "i8")
    values = np.arange(sources * rows * 2).reshape(-1, 2)
    for number in range(sources):
        part = slice(number * rows, (number + 1) * rows)
        write(folder / f"part{number}.h5", data=(values[part], options))
        layout[part] = h5py.VirtualSource(f"part{number}.h5", "data", (rows, 2))
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=-1)
    return folder / "all.h5", values


def read(path, **arguments):
    with Loader(path, "x", **{"shuffle": False, "num_workers": 0} | arguments) as loader:
        return np.concatenate([x for (x,) in loader])


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_a_virtual_dataset(tmp_path, options):
    path, values = write_virtual(tmp_path, **options)
    assert np.array_equal(read(path, num_workers=1), values)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda part: part.unlink(), "part1.h5 is missing"),
        (lambda part: part.write_text("junk"), "not an HDF5 file"),
        (lambda part: write(part, other=np.zeros(3)), "no such dataset"),
        (lambda part: write(part, data=np.zeros((2, 2))), "too small"),
    ],
)
def test_a_virtual_dataset_with_a_bad_source_is_refused_also_on_a_second_start(tmp_path, spoil, message):
    path, _ = write_virtual(tmp_path)
    read(path)
    spoil(tmp_path / "part1.h5")
    with pytest.raises(DataError, match=message):
        read(path)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_virtual_source_that_vanishes_during_the_run_is_noticed(tmp_path, workers):
    with Loader(write_virtual(tmp_path)[0], "x", num_workers=workers) as loader:
        (tmp_path / "part1.h5").unlink()
        with pytest.raises(DataError, match=r"part1.h5, which it refers to, has been removed"):
            list(loader)


def test_more_virtual_sources_than_open_files(tmp_path):
    write_virtual(tmp_path / "plain", sources=200, rows=2)
    write_virtual(tmp_path / "gzip", sources=200, rows=2, compression="gzip")
    out, _ = run_script(
        tmp_path,
        """
        import resource, numpy as np, tensorgen
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        for folder in "plain", "gzip":
            for workers in 0, 1:
                loader = tensorgen.Loader(f"{folder}/all.h5", "x", batch_size=400, shuffle=False, num_workers=workers)
                print(np.array_equal(loader.batch(0)[0].ravel(), np.arange(800)))
        try:
            print(tensorgen.Loader("plain/all.h5", "x", layout="files", num_workers=0).batch(0))
        except tensorgen.DataError as error:
            print("ulimit -n" in str(error))
        """,
    )
    assert out.split() == ["True"] * 5


def test_virtual_sources_named_by_a_pattern(tmp_path):
    for number in range(3):
        write(tmp_path / f"part{number}.h5", data=np.arange(4) + 4 * number)
    space = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,))
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (4,), (4,))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(space, b"part%b.h5", b"data", h5py.h5s.create_simple((4,)))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I64LE, space, dcpl=creation)
    assert read(tmp_path / "all.h5").tolist() == list(range(12))


def test_links_in_a_cycle_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["other"] = h5py.SoftLink("/other"), h5py.SoftLink("/x")
        file.create_group("g")["up"] = file["/"]
        file["g/data"] = np.arange(3)
    with pytest.raises(DataError, match="cycle"):
        read(tmp_path / "a.h5")
    assert len(Loader(tmp_path / "a.h5", batch_size=1, num_workers=0)) == 3


def test_virtual_sources_in_a_cycle_are_refused(tmp_path):
    for name, other in "ab", "ba":
        layout = h5py.VirtualLayout((3,), "i8")
        layout[:] = h5py.VirtualSource(f"{other}.h5", "x", (3,))
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file.create_virtual_dataset("x", layout)
    with pytest.raises(DataError, match="cycle, or are over 8 deep"):
        read(tmp_path / "a.h5")


def test_an_external_link_reads_the_other_file(tmp_path):
    write(tmp_path / "real.h5", data=np.arange(9))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["padding"] = np.full(100, -1)
        file["x"] = h5py.ExternalLink("real.h5", "/data")
    assert read(tmp_path / "a.h5").tolist() == list(range(9))
    (tmp_path / "real.h5").unlink()
    with pytest.raises(DataError, match=r"link to '/data' in real.h5"):
        read(tmp_path / "a.h5")


def test_external_storage_is_found_beside_the_file_and_must_be_whole(tmp_path):
    np.arange(6).tofile(tmp_path / "raw.bin")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (6,), "i8", external=[("raw.bin", 0, h5py.h5f.UNLIMITED)])
    assert read(tmp_path / "a.h5").tolist() == list(range(6))
    np.arange(5).tofile(tmp_path / "raw.bin")
    with pytest.raises(DataError, match="truncated"):
        read(tmp_path / "a.h5")


def test_a_missing_filter_names_the_dataset_the_filter_and_the_extra(tmp_path):
    values = np.zeros((50, 100))
    path = write(tmp_path / "a.h5", x=(values, dict(hdf5plugin.Zstd())))
    assert np.array_equal(read(path, num_workers=1), values)  # This also puts it in the index cache.
    for library in "hdf5plugin", "imagecodecs":
        (tmp_path / f"{library}.py").write_text("raise ImportError")
    out, _ = run_script(
        tmp_path,
        """
        import tensorgen
        try:
            tensorgen.Loader("a.h5", num_workers=1)
        except tensorgen.DataError as error:
            print(error)
        """,
    )
    for part in "'x'", "zstd", "32015", "pip install hdf5plugin imagecodecs":
        assert part in out


@pytest.mark.parametrize(("rows", "together"), [(64, 16), (70, 128)])
def test_virtual_rows_are_read_in_runs_that_seldom_cut_a_sources_chunk(tmp_path, rows, together):
    path, values = write_virtual(tmp_path, rows=rows, chunks=(16, 2), compression="gzip")
    (source,) = datasets_of(Loader(path, num_workers=0))
    assert source.rows_decoded_together.tolist() == [together]
    assert np.array_equal(read(path, shuffle_buffer=500), values)


def test_a_source_that_this_program_is_writing_is_refused(tmp_path):
    path, _ = write_virtual(tmp_path)
    for locking in True, False:
        with h5py.File(tmp_path / "part1.h5", "r+", locking=locking), pytest.raises(DataError, match="for writing"):
            read(path)
