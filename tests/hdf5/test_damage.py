"""Damaged, absurd and changing files: h5py's values or an error, and never anything else."""

import os
import re
import shutil

import h5py
import numpy as np
import pytest

from support import SMALL_BUFFER, STORAGES, labels, start_script, write, write_shards, x_of
from tensorgen import ConfigError, DataError, Loader

FUZZED = [
    {},
    {"chunks": (3, 4, 6)},
    {"chunks": (1, 4, 6), "compression": "gzip"},
    {"chunks": (4, 3, 4), "compression": "gzip", "shuffle": True},
    {"chunks": (4, 2, 6), "fletcher32": True},
]


@pytest.mark.slow
@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("options", FUZZED)
def test_random_damage(tmp_path, options, libver):
    with h5py.File(tmp_path / "sound.h5", "w", libver=libver) as file:
        file.create_dataset("x", data=x_of(range(12)), **options)
    sound = np.fromfile(tmp_path / "sound.h5", "u1")
    rng = np.random.default_rng(int(os.environ.get("FUZZ_SEED", 0)))
    paths = [tmp_path / f"{number}.h5" for number in range(150)]
    for path in paths:
        damaged = sound.copy()
        places = rng.choice(np.flatnonzero(sound), rng.integers(1, 3)) + rng.integers(0, 2)
        damaged[places % len(sound)] ^= (1 << rng.integers(0, 8, len(places))).astype("u1")
        damaged[: len(sound) if rng.random() < 0.95 else rng.integers(len(sound))].tofile(path)
    outcomes = []
    for path in [tmp_path / "sound.h5", *paths]:
        try:
            with Loader(path, "x", layout="rows", batch_size=5, shuffle=False, num_workers=0) as loader:
                if len(loader) > 100:
                    continue
                found = np.concatenate([x for (x,) in loader])
        except ConfigError as error:  # The damage has taken the dataset's name, or changed its size.
            if not re.search("No file has|no samples|limit", str(error)):
                raise
            continue
        except DataError:
            outcomes.append("refused")
            continue
        # Where the superblock puts the end of the file too early, an old HDF5 gives zeros for what lies past that.
        has_wrong_end = libver == "earliest" and path.read_bytes()[40:48] != sound[40:48].tobytes()
        if has_wrong_end and h5py.version.hdf5_version_tuple < (1, 14, 6):
            continue
        with h5py.File(path, "r") as file:
            np.testing.assert_array_equal(found, file["x"][()], err_msg=path.name)
        outcomes.append("read")
    assert set(outcomes) == {"read", "refused"}


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [
        ((2**50, 100), (10, 100), "over the limit of 64 TiB"),
        ((2**36, 2), (1, 2), "the limit is 4,194,304"),
        ((2**41,), None, "the limit is 1,099,511,627,776"),
        ((2, 2**20, 2**20), None, "the limit is 64 GiB"),
        ((2**10, 2**35), None, "all the memory"),
    ],
)
def test_an_absurd_size_is_refused_at_a_stated_limit(tmp_path, shape, chunks, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "u1", chunks=chunks)
    with pytest.raises((DataError, ConfigError), match=message):
        Loader(tmp_path / "a.h5", batch_size=1024, num_workers=0)


def rewrite(path):
    status = path.stat()
    with h5py.File(path, "r+") as file:
        file["y"][:] = -1
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace(path):
    write(path.with_suffix(".new"), pad=np.ones(999), x=-x_of(range(33)), y=np.arange(33)).replace(path)


CHANGES = {"rewritten": rewrite, "replaced": replace, "truncated": lambda p: os.truncate(p, 600), "removed": os.remove}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("storage", "workers"), [*((name, 0) for name in STORAGES), ("contiguous", 2), ("blocks", 2)])
def test_a_file_that_changes_between_epochs_is_an_error(tmp_path, change, storage, workers):
    paths = write_shards(tmp_path, **STORAGES[storage])
    with Loader(paths, batch_size=10, num_workers=workers, cache_size=0 if workers else "1MiB") as loader:
        assert len(labels(loader)) == 100
        CHANGES[change](paths[1])
        with pytest.raises(DataError, match="since it was scanned") as caught:
            labels(loader)
    assert caught.value.path == str(paths[1])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("storage", ["contiguous", "blocks"])
def test_a_file_that_changes_during_an_epoch_gives_no_wrong_sample(tmp_path, change, workers, storage):
    paths = write_shards(tmp_path, rows=(200, 200), **STORAGES[storage])
    arguments = {"on_error": "skip", "max_errors": None, "shuffle_buffer": SMALL_BUFFER}
    with Loader(paths, batch_size=4, num_workers=workers, seed=0, **arguments) as loader:
        batches = iter(loader)
        seen = labels([next(batches)])
        CHANGES[change](paths[1])
        seen += labels(batches)
    assert set(seen) >= set(range(200))
    assert loader.stats.skipped == 400 - len(set(seen)) > 0


@pytest.mark.parametrize("swmr", [False, True])
def test_a_file_that_another_program_is_writing_is_refused(tmp_path, swmr):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file["x"] = np.arange(5)
    Loader(tmp_path / "a.h5", num_workers=0).close()
    source = f"""
        import h5py
        file = h5py.File("a.h5", "r+", libver="latest")
        if {swmr}:
            file.swmr_mode = True
        input("open\\n")
    """
    with start_script(tmp_path, source) as writer:
        assert writer.stdout.readline() == "open\n"
        with pytest.raises(DataError, match="another program has the file open for writing"):
            Loader(tmp_path / "a.h5", num_workers=0)
        writer.communicate("\n")
    assert len(Loader(tmp_path / "a.h5", num_workers=0)) == 1


@pytest.mark.parametrize("locking", [None, False])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_programs_own_handles(tmp_path, workers, locking):
    paths = write_shards(tmp_path, **STORAGES["h5py rows"])
    with h5py.File(paths[0], "r+", locking=locking), pytest.raises(DataError, match=r"this program .* for writing"):
        Loader(paths, num_workers=workers, on_error="skip")
    with h5py.File(paths[0], "r", locking=locking) as mine, Loader(paths, num_workers=workers) as loader:
        assert len(labels(loader)) == 100
        assert mine["y"][3] == 3
        h5py.File(paths[1], "r+").close()  # The loader is in no writer's way.


def test_files_are_never_written_to(tmp_path):
    paths = [path for name, options in STORAGES.items() for path in write_shards(tmp_path / name, (9,), **options)]

    def snapshot():
        return {path: (path.stat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in tmp_path.rglob("*")}

    before = snapshot()
    for workers in 0, 2:
        with Loader(paths, num_workers=workers) as loader:
            assert len(labels(loader)) == 45
    assert snapshot() == before


def test_where_locks_do_not_work(shards, monkeypatch):
    def refuse(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr("fcntl.flock", refuse)
    assert len(labels(Loader(shutil.copy(shards[0], shards[0].with_name("copy.h5")), num_workers=0))) == 40
