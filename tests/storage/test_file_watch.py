"""A file that was only linked or renumbered goes on being read, and one with other content never does."""

import contextlib
import os
import shutil

import h5py
import numpy as np
import pytest

from support import STORAGES, labels, loader_of, samples_of, write, write_episodes, write_shards, x_of
from tensorgen import DataError, Groups
from tensorgen.batching.job import BatchJob
from tensorgen.service.fingerprint import fingerprint
from tensorgen.storage import file_watch, local
from tensorgen_workers.inline import InlineEngine


@pytest.fixture(params=["whole", "stretches"])
def checksums(request, monkeypatch):
    """With "stretches", these small files are checksummed as large ones are, and the stretches miss all the data."""
    if request.param == "stretches":
        for name, value in ("_WHOLE_FILE_BYTES", 0), ("_WHOLE_SCAN_BYTES", 0), ("_STRETCH_BYTES", 1):
            monkeypatch.setattr(file_watch, name, value)
    return request.param


@pytest.fixture
def mount(monkeypatch):
    """A simulated FUSE mount, which has no change times, and renumbers its files when `renumber` is called."""

    class Mount:
        generation = 0
        renumbers_always = False

        def renumber(self):
            self.generation += 1

    def version_of(status):
        mount.generation += mount.renumbers_always
        version = real(status)
        return version._replace(inode=version.inode + mount.generation, changed=version.modified)

    mount, real = Mount(), local._version_of
    monkeypatch.setattr(local, "_version_of", version_of)
    return mount


def link(path):
    os.link(path, path.with_suffix(".link"))


def rewrite_with_same_size_and_time(path, edit):
    status = path.stat()
    edit(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock moves in ticks.
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def write_in_order(path, order):
    """The same 8 samples, whose chunks lie in the file in this order."""
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (8, 4, 6), "f4", chunks=(1, 4, 6))
        for row in order:
            x.id.write_direct_chunk((row, 0, 0), x_of([row]).tobytes())
        file["y"] = np.arange(8)
    return path


def move_two_chunks(path):
    write_in_order(path, [1, 0, *range(2, 8)])


def change_a_label(path):
    with h5py.File(path, "r+") as file:
        file["y"][1] = -1


@pytest.mark.parametrize("storage", ["contiguous", "blocks", "h5py rows"])
def test_links_change_nothing(tmp_path, checksums, storage):
    paths = write_shards(tmp_path, **STORAGES[storage])
    with loader_of(paths, batch_size=20) as loader:
        for step in link, lambda path: path.with_suffix(".link").unlink():
            batches = iter(loader)
            seen = labels([next(batches)])
            step(paths[1])
            assert seen + labels(batches) == list(range(100))


def test_workers_go_on_after_a_large_file_is_linked(tmp_path):
    paths = write_shards(tmp_path, rows=(50, 50))
    os.truncate(paths[1], 1 << 30)
    with loader_of(paths, batch_size=10, num_workers=1) as loader:
        labels(loader)
        link(paths[1])
        assert [labels(loader) for _ in range(5)] == [list(range(100))] * 5
        assert loader.stats.restarts == 0


def test_a_small_file_may_be_replaced_by_its_own_copy(shards):
    with loader_of(shards) as loader:
        os.replace(shutil.copy2(shards[0], shards[0].with_suffix(".copy")), shards[0])
        assert labels(loader) == list(range(100))


def test_groups_and_linked_files_go_on_too(tmp_path, checksums):
    source = write_episodes(tmp_path / "source.h5")
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["step"] = h5py.ExternalLink("source.h5", "data/demo_0/step")
    groups, links = samples_of(source, "success", layout=Groups("data")), samples_of(tmp_path / "links.h5", "step")
    link(source)
    assert groups.values("success").tolist() == [0, 1, 0]
    assert links.values("step").tolist() == list(range(9))


def test_a_field_can_be_added_to_samples_whose_file_was_linked(shards, checksums):
    samples = samples_of(shards, "x", layout="rows")
    link(shards[0])
    assert samples.values("y").tolist() == list(range(100))


@pytest.mark.parametrize("always", [False, True])
def test_a_renumbered_file_goes_on(shards, checksums, mount, always):
    mount.renumbers_always = always
    with loader_of(shards) as loader:
        for _ in range(2):
            assert labels(loader) == list(range(100))
            mount.renumber()


@pytest.mark.parametrize("disguise", ["linked", "renumbered"])
def test_a_rewritten_file_is_not_read_at_old_offsets(tmp_path, checksums, request, disguise):
    path = write_in_order(tmp_path / "a.h5", range(8))
    mount = request.getfixturevalue("mount") if disguise == "renumbered" else None
    with loader_of(path) as loader:
        labels(loader)
        rewrite_with_same_size_and_time(path, move_two_chunks)
        mount.renumber() if mount else link(path)
        for _ in range(2):
            with pytest.raises(DataError, match="changed since it was scanned"):
                labels(loader)
    assert labels(loader_of(path)) == list(range(8))


@pytest.mark.parametrize("replaced", [False, True])
def test_other_values_with_the_same_size_and_time_are_an_error(shards, checksums, replaced):
    with loader_of(shards) as loader:
        link(shards[1])
        labels(loader)
        if replaced:
            os.replace(shutil.copy2(shards[1], shards[1].with_suffix(".copy")), shards[1])
        rewrite_with_same_size_and_time(shards[1], change_a_label)
        with pytest.raises(DataError, match="changed since it was scanned"):
            labels(loader)


def test_a_link_does_not_hide_other_values_in_a_file_that_was_checksummed_whole(tmp_path):
    path = write(tmp_path / "a.h5", x=x_of(range(5000)), y=np.arange(5000), after=np.zeros(50_000))
    with loader_of(path, batch_size=5000) as loader:
        rewrite_with_same_size_and_time(path, change_a_label)
        link(path)
        with pytest.raises(DataError, match="changed since it was scanned"):
            labels(loader)


def test_a_server_that_starts_again_on_linked_files_serves_the_same_data(shards):
    def served():
        with loader_of(shards, "x") as loader:
            job_spec, engine = loader._batch_source.runner.plan.job_spec, InlineEngine()
            engine.load(BatchJob(job_spec))
            with contextlib.closing(engine):
                return fingerprint(job_spec, engine)

    before = served()
    link(shards[0])
    assert served() == before
    rewrite_with_same_size_and_time(shards[0], change_a_label)
    assert served() != before
