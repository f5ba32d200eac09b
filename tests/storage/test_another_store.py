"""A store is added by one entry in the registry. The one here keeps its files in memory, so no file call can work."""

import fnmatch
import io

import h5py
import numpy as np
import pytest

from support import SMALL_BUFFER, STORAGES, as_bytes, loader_of, samples_of, write, write_episodes, write_shards
from tensorgen import DataError, Field, Samples, Windows
from tensorgen.storage.base import FileVersion, RangeReader, RangeReads, Storage
from tensorgen.storage.registry import STORES


class MemoryStorage(Storage):
    def __init__(self, files):
        self.files = {f"memory://bucket/{path.name}": path.read_bytes() for path in files}
        self.requests = []

    def list_files(self, pattern):
        return sorted(fnmatch.filter(self.files, pattern))

    def version(self, path):
        if path not in self.files:
            raise FileNotFoundError(path)
        return FileVersion(0, len(self.files[path]), 0, hash(self.files[path]) % 2**60)

    def source_for_h5py(self, path):
        return io.BytesIO(self.files[path])

    def range_reader(self, files, options, counters):
        return MemoryReader(self, files.paths)


class MemoryReader(RangeReader):
    capacity = 64

    def __init__(self, storage, paths):
        self._storage, self._paths = storage, paths

    def read_ranges(self, ranges):
        self._storage.requests.append(len(ranges.files))
        contents = self._storage.files
        return MemoryReads([contents[self._paths[file]][at : at + size] for file, at, size in np.transpose(ranges)])

    def forget(self, file):
        pass

    def close(self):
        pass


class MemoryReads(RangeReads):
    def __init__(self, contents):
        self._contents = contents

    def read(self, number):
        return self._contents[number]


@pytest.fixture
def stored(monkeypatch):
    def store(paths):
        monkeypatch.setitem(STORES, "memory", MemoryStorage(paths))
        return STORES["memory"]

    return store


def ids_batches_and_state(*described, **arguments):
    with loader_of(*described, shuffle=True, shuffle_buffer=SMALL_BUFFER, **arguments) as loader:
        ids, batches = zip(*loader.with_ids(), strict=True)
        return ids, as_bytes(batches), loader.state_dict()


@pytest.mark.parametrize("storage", STORAGES)
def test_another_store_gives_what_local_files_give(tmp_path, stored, storage):
    paths = write_shards(tmp_path, **STORAGES[storage])
    stored(paths)
    assert ids_batches_and_state("memory://bucket/*.h5") == ids_batches_and_state(paths)


def test_another_store_gives_the_same_windows(tmp_path, stored):
    path, layout = write_episodes(tmp_path / "a.h5"), Windows(3, within="/data")
    stored([path])
    expected = ids_batches_and_state(path, "x", "step", layout=layout)
    assert ids_batches_and_state("memory://bucket/a.h5", "x", "step", layout=layout) == expected


def test_a_batch_asks_a_store_for_all_the_ranges_of_a_dataset_at_once(shards, stored):
    store = stored(shards)
    with loader_of("memory://bucket/*.h5", batch_size=20, shuffle=True) as loader:
        loader.batch(0)
    assert store.requests == [3, 3]  # In each of the three files, the rows lie close enough to be one range.


def test_a_file_that_is_replaced_in_another_store_is_an_error(shards, stored):
    store = stored(shards)
    with loader_of("memory://bucket/*.h5") as loader:
        store.files["memory://bucket/s0.h5"] = store.files["memory://bucket/s1.h5"]
        with pytest.raises(DataError, match=r"memory://bucket/s0\.h5: the file has changed"):
            loader.batch(0)


@pytest.mark.parametrize("rule", ["memory://bucket/y.h5", lambda path: path.replace("x.h5", "y.h5"), ("x.h5", "y.h5")])
def test_a_field_takes_its_values_from_a_paired_file_in_another_store(tmp_path, stored, rule):
    stored([write(tmp_path / "x.h5", x=np.zeros((4, 2))), write(tmp_path / "y.h5", y=np.arange(4))])
    assert samples_of("memory://bucket/x.h5", "x").values(Field("y", file=rule)).tolist() == [0, 1, 2, 3]


def test_a_table_names_files_in_another_store(tmp_path, stored):
    stored([write(tmp_path / f"{number}.h5", x=np.full(2, number)) for number in range(2)])
    for table, folder in ("memory://bucket/1.h5\nmemory://bucket/0.h5", None), ("1.h5\n0.h5", "memory://bucket"):
        (tmp_path / "list.csv").write_text(f"file\n{table}\n")
        samples = Samples.from_table(tmp_path / "list.csv", "x", folder=folder, num_workers=0)
        assert samples.values("x").tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("name", ["same_name", "other_name", "virtual", "external"])
def test_a_dataset_that_draws_on_another_file_is_refused_in_another_store(tmp_path, stored, name):
    other = write(tmp_path / "other.h5", same_name=np.arange(4), x=np.arange(4))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.zeros(4, int)
        file["same_name"] = h5py.ExternalLink("other.h5", "same_name")
        file["other_name"] = h5py.ExternalLink("other.h5", "x")
        layout = h5py.VirtualLayout((4,), int)
        layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("external", data=np.arange(4), external=str(tmp_path / "values.bin"))
    stored([tmp_path / "a.h5", other])
    with pytest.raises(DataError, match="refers to another file"):
        loader_of("memory://bucket/a.h5", name, layout="rows")
