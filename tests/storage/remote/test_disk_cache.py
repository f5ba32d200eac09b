"""The disk cache saves requests, keeps to its limit, and can do no harm."""

import numpy as np
import pytest

from support import labels, loader_of, write, write_shards, x_of
from tensorgen import ConfigError
from tensorgen.storage.remote import disk_cache
from tensorgen.storage.remote.disk_cache import PAGE_BYTES
from tensorgen.util.file_locks import locked

SHAPE, ROWS = (32, 32), 400
STORED = 2 * ROWS * 4096


@pytest.fixture
def cached(store, tmp_path):
    write_shards(store.folder, rows=(ROWS, ROWS), shape=SHAPE)

    def opened(source="s3://bucket", **arguments):
        usual = {"shuffle": True, "read_size": "32KiB", "shuffle_buffer": "2MiB", "disk_cache": tmp_path / "cache"}
        return loader_of(source, storage_options=store.storage_options, **usual | arguments)

    return opened


def fetched_by_an_epoch(store, loader):
    store.log.clear()
    assert sorted(labels(loader)) == list(range(2 * ROWS))
    return sum(request.size for request in store.log)


def pages(tmp_path):
    return list((tmp_path / "cache").glob("*/*/*"))


def test_a_second_epoch_and_another_program_fetch_nothing(store, cached):
    with cached(num_workers=2) as loader:
        fetched_by_an_epoch(store, loader)
        assert fetched_by_an_epoch(store, loader) == 0
    with cached(seed=5, read_size=0) as loader:
        assert fetched_by_an_epoch(store, loader) == 0


def test_a_small_cache_keeps_what_fits_and_gives_way_to_a_later_run(store, cached, tmp_path):
    limit = 6 * PAGE_BYTES + 100
    with cached(disk_cache_size=limit) as loader:
        fetched_by_an_epoch(store, loader)
        assert 0 < fetched_by_an_epoch(store, loader) < STORED - 4 * PAGE_BYTES
    assert 4 * PAGE_BYTES < sum(path.stat().st_size for path in pages(tmp_path)) <= limit
    write(store.folder / "new.h5", x=x_of(range(200), SHAPE), y=np.arange(200))
    with cached("s3://bucket/new.h5", disk_cache_size=limit, shuffle_buffer="256KiB") as loader:
        list(loader)
        store.log.clear()
        assert (len(labels(loader)), store.log) == (200, [])
    assert sum(path.stat().st_size for path in pages(tmp_path)) <= limit


def test_damage_is_mended(store, cached, tmp_path):
    with cached() as loader:
        fetched_by_an_epoch(store, loader)
        flipped, cut, swapped, gone, *_ = pages(tmp_path)
        flipped.write_bytes(flipped.read_bytes()[:-9] + b"123456789")
        cut.write_bytes(b"")
        gone.replace(swapped)
        (tmp_path / "cache/tensorgen-pages/size").write_bytes(b"nonsense")
        assert fetched_by_an_epoch(store, loader) > 0
        assert fetched_by_an_epoch(store, loader) == 0


def test_a_cache_that_cannot_be_written_does_no_harm(store, cached, tmp_path):
    (tmp_path / "file").touch()
    with cached(disk_cache=tmp_path / "file/below") as loader:
        assert fetched_by_an_epoch(store, loader) >= STORED


def test_a_replaced_object_is_not_read_from_the_cache(store, cached):
    with cached() as loader:
        list(loader)
    first, second = sorted(store.folder.iterdir())
    second.replace(first)
    with cached() as loader:
        assert sorted(labels(loader)) == list(range(ROWS, 2 * ROWS))


@pytest.mark.parametrize("arguments", [{"disk_cache": True}, {"disk_cache": None, "disk_cache_size": "1GiB"}])
def test_wrong_arguments_are_refused(cached, arguments):
    with pytest.raises(ConfigError, match="disk_cache"):
        cached(**arguments)


def test_pages_are_added_again_once_a_suspended_holder_lets_go_of_the_lock(store, cached, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LOCK_SECONDS", 0.01)
    (tmp_path / "cache/tensorgen-pages").mkdir(parents=True)
    with cached() as loader:
        with locked(tmp_path / "cache/tensorgen-pages/size", 1):
            assert fetched_by_an_epoch(store, loader) >= STORED
        fetched_by_an_epoch(store, loader)
        assert fetched_by_an_epoch(store, loader) == 0
