"""A store is added by one entry in the registry. The one here keeps its files in memory, so no file call can work."""

import fnmatch
import io

import numpy as np
import pytest

from support import SMALL_BUFFER, STORAGES, as_bytes, loader_of, write_episodes, write_shards
from tensorgen import DataError, Windows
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
    assert store.requests == [20, 20]


def test_a_file_that_is_replaced_in_another_store_is_an_error(shards, stored):
    store = stored(shards)
    with loader_of("memory://bucket/*.h5") as loader:
        store.files["memory://bucket/s0.h5"] = store.files["memory://bucket/s1.h5"]
        with pytest.raises(DataError, match=r"memory://bucket/s0\.h5: the file has changed"):
            loader.batch(0)
