"""Requests that do not depend on one another are in flight together."""

import threading

import h5py
import numpy as np
import pytest

from support import loader_of, samples_of, write
from tensorgen import Field, Windows
from tensorgen.storage.remote import remote_file


@pytest.fixture
def misses(monkeypatch):
    """The offsets of HDF5's reads that no prefetch had asked for. Each waits for a request of its own."""
    offsets, pages = [], remote_file.RemoteFile._pages

    def noting_misses(file, start, size, least_bytes, scope):
        if least_bytes and not file._has(start // remote_file._PAGE_BYTES):
            offsets.append(start)
        return pages(file, start, size, least_bytes, scope)

    monkeypatch.setattr(remote_file.RemoteFile, "_pages", noting_misses)
    return offsets


def hold_until(store, count):
    """Answer no request until so many are in flight. The result is set if they ever were."""
    arrived, reached, gave_up = [], threading.Event(), threading.Event()

    def hold(request):
        arrived.append(request)
        if len(arrived) >= count and not gave_up.is_set():
            reached.set()
        if not gave_up.is_set() and not reached.wait(5):
            gave_up.set()

    store.intercept = hold
    return reached


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_the_scan_prefetches_the_metadata_of_groups(store, misses, libver):
    with h5py.File(store.folder / "a.h5", "w", libver=libver) as file:
        for number in range(60):
            file.create_dataset(f"data/{number}/x", data=np.zeros((4, 20_000), "u1"), chunks=(1, 20_000))
            file[f"data/{number}/y"] = range(4)
    options = {"layout": Windows(1, within="/data"), "storage_options": store.storage_options}
    assert len(samples_of("s3://bucket/a.h5", "x", "y", **options)) == 240
    assert len(store.log) > (60 if libver == "earliest" else 25)  # With few requests, the share would show nothing.
    assert len(misses) < len(store.log) / 4


@pytest.mark.parametrize(
    ("libver", "maxshape"), [("earliest", None), ("latest", (None, 2000)), ("latest", (None, None))]
)
def test_the_scan_prefetches_the_nodes_of_chunk_indexes(store, misses, libver, maxshape):
    with h5py.File(store.folder / "a.h5", "w", libver=libver) as file:
        file.create_dataset("x", data=np.zeros((3000, 2000), "u1"), chunks=(1, 2000), maxshape=maxshape)
    assert len(samples_of("s3://bucket/a.h5", "x", layout="rows", storage_options=store.storage_options)) == 3000
    assert len(store.log) > (40 if libver == "earliest" else 10)
    assert len(misses) < len(store.log) / 4


def test_a_read_function_finds_each_small_file_fetched_whole(store, misses):
    for number in range(40):
        write(store.folder / f"{number:02}.h5", x=(np.full((8, 20_000), number, "u1"), {"chunks": (1, 20_000)}))
    field = Field(read=lambda file: file["x"][()].max())
    with loader_of(
        "s3://bucket", field, layout="files", batch_size=40, storage_options=store.storage_options
    ) as loader:
        remote_file.forget_pages()
        store.log.clear()
        misses.clear()
        assert np.concatenate([x for (x,) in loader]).tolist() == list(range(40))
    assert (len(store.log), misses) == (40, [])


def test_the_fields_of_one_sample_are_fetched_together(store):
    x = np.arange(200_000).reshape(100, 2000)
    write(store.folder / "a.h5", a=x, b=x + 1, c=x + 2)
    samples = samples_of("s3://bucket/a.h5", ["a", "b"], "c", layout="rows", storage_options=store.storage_options)
    reached = hold_until(store, 3)
    (a, b), c = samples[5]
    assert (a[0], b[0], c[0]) == (10_000, 10_001, 10_002)
    assert reached.is_set()


@pytest.mark.parametrize("memory", [{}, {"shuffle_buffer": "30MiB", "cache_size": "100MiB"}])
def test_an_unshuffled_epoch_fetches_the_next_blocks_with_the_first(store, memory):
    write(store.folder / "a.h5", x=np.arange(2_000_000).reshape(2000, 1000))
    options = {"layout": "rows", "storage_options": store.storage_options, "batch_size": 4}
    with loader_of("s3://bucket/a.h5", "x", **options, **memory) as loader:
        reached = hold_until(store, 3)
        assert np.concatenate([x[:, 0] for (x,) in loader]).tolist() == list(range(0, 2_000_000, 1000))
    assert reached.is_set()
