"""What differs between versions of HDF5. `scripts/test-versions` runs these on the oldest h5py and on the newest."""

import h5py
import numpy as np
import pytest

from support import STORAGES, command, is_direct, labels, loader_of, write, write_shards, x_of
from tensorgen import ConfigError, DataError
from tensorgen.hdf5 import chunk_listing


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("prepended", [False, True])
@pytest.mark.parametrize("has_chunk_iter", sorted({False, chunk_listing.HAS_CHUNK_ITER}))
def test_chunks_behind_a_user_block_whose_first_is_all_zeros(tmp_path, monkeypatch, libver, prepended, has_chunk_iter):
    monkeypatch.setattr(chunk_listing, "HAS_CHUNK_ITER", has_chunk_iter)
    path, y = tmp_path / "a.h5", np.arange(256) // 64
    with h5py.File(path, "w", libver=libver, userblock_size=None if prepended else 512) as file:
        file.create_dataset("y", data=y, chunks=(64,))
        file.create_dataset("growing", data=y, chunks=(64,), maxshape=(None,), compression="gzip")
        file.create_dataset("single", data=y, chunks=(256,))
    if prepended:
        path.write_bytes(bytes(512) + path.read_bytes())
    with loader_of(path, ["y", "growing", "single"], batch_size=256) as loader:
        assert is_direct(loader)
        np.testing.assert_array_equal(loader.batch(0)[0], [y, y, y])


@pytest.mark.parametrize(("storage", "direct"), [("blocks", True), ("row chunks", False)])
def test_without_chunk_iter_few_chunks_are_listed_and_many_are_left_to_h5py(tmp_path, monkeypatch, storage, direct):
    paths = write_shards(tmp_path, **STORAGES[storage])
    expected = labels(loader_of(paths, shuffle=True))
    monkeypatch.setenv("TENSORGEN_CACHE", str(tmp_path / "other cache"))
    monkeypatch.setattr(chunk_listing, "HAS_CHUNK_ITER", False)  # Simulates an h5py built on HDF5 1.12.1.
    monkeypatch.setattr(chunk_listing, "MOST_CHUNKS_ONE_BY_ONE", 20)
    with loader_of(paths, shuffle=True) as loader:
        assert is_direct(loader) == direct
        assert labels(loader) == expected


def with_newer_format(path, name):
    """Simulates a dataset from a later HDF5, by raising the version of its layout message."""
    with h5py.File(path, "r") as file:
        layout = b"\x03\x01" + file[name].id.get_offset().to_bytes(8, "little")
    content = path.read_bytes()
    assert content.count(layout) == 1
    path.write_bytes(content.replace(layout, b"\x09" + layout[1:]))
    return path


def with_dangling_link(path, name):
    with h5py.File(path, "r+") as file:
        del file[name]
        file[name] = h5py.ExternalLink("elsewhere.h5", name)
    return path


@pytest.mark.parametrize("lost", ["x", "y"])
@pytest.mark.parametrize(
    ("spoil", "cause"), [(with_newer_format, "upgrade h5py"), (with_dangling_link, "elsewhere.h5")]
)
def test_a_field_that_does_not_open_is_not_left_out_of_inference(tmp_path, lost, spoil, cause):
    path = spoil(write(tmp_path / "a.h5", x=x_of(range(8)), y=np.arange(8)), lost)
    with pytest.raises(DataError, match=cause) as caught:
        loader_of(path)
    assert caught.value.dataset == lost


def test_no_other_dataset_takes_the_place_of_one_that_does_not_open(tmp_path):
    path = with_newer_format(write(tmp_path / "a.h5", ecg=x_of(range(8)), age=np.arange(8)), "ecg")
    with pytest.raises(ConfigError, match=r"(?s)Say which datasets.*ecg +it cannot be opened.*upgrade h5py"):
        loader_of(path)
    assert loader_of(path, "age").batch(0)[0].tolist() == list(range(8))


def test_a_clear_input_beside_something_that_does_not_open_is_kept_with_a_warning(tmp_path, caplog):
    path = with_newer_format(write(tmp_path / "a.h5", x=x_of(range(8)), notes=np.arange(8)), "notes")
    assert loader_of(path, "x").batch(0)[0].shape == loader_of(path).batch(0)[0].shape == (8, 4, 6)
    (record,) = caplog.records
    assert "Pass inputs='x'" in record.getMessage()


def test_a_whole_pair_needs_no_warning(tmp_path, caplog):
    path = with_newer_format(write(tmp_path / "a.h5", x=x_of(range(8)), y=np.arange(8), notes=np.ones(3)), "notes")
    assert labels(loader_of(path)) == list(range(8))
    assert not caplog.records


def test_the_commands_do_not_take_the_labels_for_the_input(tmp_path, capfd):
    path = with_newer_format(write(tmp_path / "in" / "a.h5", x=x_of(range(8)), y=np.arange(8)), "x")
    out, _ = command(capfd, "inspect", path)
    assert "upgrade h5py" in out
    assert "inputs='y'" not in out
    assert "upgrade h5py" in command(capfd, "repack", path, "--output", tmp_path / "out", "--workers", 0, status=1)[1]


def test_a_file_that_is_both_a_shard_and_a_virtual_source(tmp_path):
    source = write(tmp_path / "a.h5", x=(x_of(range(8)), STORAGES["h5py rows"]))
    with h5py.File(tmp_path / "b.h5", "w") as file:
        layout = h5py.VirtualLayout((8, 4, 6), "f4")
        layout[:] = h5py.VirtualSource(source.name, "x", (8, 4, 6))
        file.create_virtual_dataset("x", layout)
    with loader_of(tmp_path, layout="rows", batch_size=16, num_workers=1) as loader:
        np.testing.assert_array_equal(loader.batch(0)[0], x_of([*range(8), *range(8)]))
