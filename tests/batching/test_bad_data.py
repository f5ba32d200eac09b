import logging
import os

import h5py
import numpy as np
import pytest

from support import SMALL_BUFFER, as_bytes, damage_chunk, epochs, labels, write, write_shards, x_of
from tensorgen import DataError, Loader

Y = np.arange(40, 73)
SCAN_FAULTS = {
    "truncated": (lambda path: os.truncate(path, 3000), None),
    "empty": (lambda path: os.truncate(path, 0), None),
    "does not exist": (os.remove, None),
    "not an HDF5 file": (lambda path: path.write_text("x,y"), None),
    "no such dataset": (lambda path: write(path, x=x_of(Y)), "y"),
    r"shape \(4, 5\)": (lambda path: write(path, x=x_of(Y, (4, 5)), y=Y), "x"),
    "no type holds": (lambda path: write(path, x=x_of(Y), y=Y.astype("S2")), "y"),
    "same length": (lambda path: write(path, x=x_of(Y), y=Y[1:]), "y"),
}


@pytest.mark.parametrize("message", SCAN_FAULTS)
@pytest.mark.parametrize("first", [False, True])
def test_a_fault_that_the_scan_sees_raises_or_leaves_the_file_out(shards, caplog, message, first):
    spoil, dataset = SCAN_FAULTS[message]
    spoil(shards[1])
    paths = [shards[1], shards[0], shards[2]] if first else shards
    with pytest.raises(DataError, match=message) as caught:
        Loader(paths, "x", "y", num_workers=0)
    assert (caught.value.path, caught.value.dataset) == (str(shards[1]), dataset)
    loader = Loader(paths, on_error="skip", batch_size=10, num_workers=0)
    assert sorted(labels(loader)) == [*range(40), *range(73, 100)]
    assert len(loader) == 7
    assert [(fault.file, fault.dataset) for fault in loader.stats.errors] == [(str(shards[1]), dataset)]
    assert "Leaving out 1 of 3 files" in caplog.text


def test_a_file_without_permission(shards, monkeypatch):
    def refuse(path, *rest, open=os.open):
        if path == str(shards[1]):
            raise PermissionError(13, "Permission denied")
        return open(path, *rest)

    monkeypatch.setattr(os, "open", refuse)  # Taking the permission away would not stop root.
    with pytest.raises(DataError, match=r"s1.h5: there is no permission"):
        Loader(shards, num_workers=0)


def test_if_no_file_is_readable_it_raises(shards):
    for path in shards:
        path.write_text("junk")
    for fields in (), ("x", "y"):
        with pytest.raises(DataError, match="None of the 3 files can be read"):
            Loader(shards, *fields, on_error="skip", num_workers=0)


def test_ranks_leave_out_only_what_they_all_see_alike(shards):
    arguments = {"on_error": "skip", "world_size": 2, "seed": 0, "num_workers": 0}
    write(shards[1], x=x_of(Y))
    assert len(labels(Loader(shards, **arguments))) == 33
    with h5py.File(shards[1], "r+") as file:
        file["y"] = h5py.ExternalLink("not mounted here.h5", "y")
    with pytest.raises(DataError, match="ranks could disagree"):
        Loader(shards, **arguments)
    shards[1].unlink()
    with pytest.raises(DataError, match="ranks could disagree"):
        Loader(shards, **arguments)


CHUNK_FAULTS = {
    "gzip row": ({"chunks": (1, 4, 6), "compression": "gzip"}, [48]),
    "checksum row": ({"chunks": (1, 4, 6), "fletcher32": True}, [48]),
    "gzip block": ({"chunks": (4, 2, 6), "compression": "gzip"}, [48, 49, 50, 51]),
    "h5py block": ({"chunks": (4, 2, 6), "compression": "szip", "fletcher32": True}, [48, 49, 50, 51]),
}


@pytest.mark.parametrize("kind", CHUNK_FAULTS)
@pytest.mark.parametrize("more", [{"shuffle_buffer": SMALL_BUFFER}, {"cache_size": "1MiB"}])
def test_a_damaged_chunk_follows_on_error(tmp_path, caplog, kind, more):
    options, lost = CHUNK_FAULTS[kind]
    paths = write_shards(tmp_path, **options)
    damage_chunk(paths[1], "x", (8, 0, 0))
    ids = {f"s1:{number - 40}" for number in lost}
    arguments = {"batch_size": 8, "seed": 1, "num_workers": 0, **more}
    with pytest.raises(DataError) as caught:
        list(Loader(paths, **arguments))
    assert (caught.value.path, caught.value.dataset) == (str(paths[1]), "x")
    assert caught.value.sample in ids
    assert all(part in str(caught.value) for part in (str(paths[1]), "'x'", caught.value.sample))
    for on_error, repeated in ("skip", 0), ("replace", len(lost)):
        caplog.clear()
        loader = Loader(paths, on_error=on_error, **arguments)
        streams = []
        for _ in range(2):
            named, batches = zip(*loader.with_ids(), strict=True)
            seen, stats = labels(batches), loader.stats
            streams.append(as_bytes(batches))
            assert set(seen) == set(range(100)) - set(lost)
            assert [[0, 40, 73][int(id[1])] + int(id[3:]) for batch in named for id in batch] == seen
            assert (stats.samples, stats.batches) == (len(seen), 13) == (100 - len(lost) + repeated, len(batches))
            assert (stats.skipped, stats.repeated) == (len(lost), repeated)
            assert {fault.sample for fault in stats.errors} == ids
        assert caplog.text.count("Skipping") == 1
    assert epochs(paths, **arguments | {"on_error": "replace", "num_workers": 2}) == streams


def failing_below(limit):
    def transform(sample, rng):
        if sample[1] < limit:
            raise ValueError(f"bad sample {sample[1]}")
        return sample

    return transform


def test_a_batch_that_fails_wholly_gets_one_replacement(shards, caplog):
    arguments = {"on_error": "skip", "max_errors": None, "batch_size": 10, "shuffle": False, "num_workers": 0}
    loader = Loader(shards, transform=failing_below(45), **arguments)
    assert [len(labels([batch])) for batch in loader] == [1, 1, 1, 1, 5, 10, 10, 10, 10, 10]
    assert (loader.stats.skipped, loader.stats.repeated) == (45, 4)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert labels(Loader(shards, transform=failing_below(99), **arguments)) == [99] * 10
    with pytest.raises(DataError, match="No sample to replace it"):
        list(Loader(shards, transform=failing_below(100), **arguments))


@pytest.mark.parametrize(("allowed", "too_few"), [(10, 9), (0.1, 0.09), (1.0, 1)])
def test_max_errors_is_a_count_or_a_fraction_for_each_epoch(shards, allowed, too_few):
    arguments = {"transform": failing_below(10), "on_error": "skip"}
    assert len(epochs(shards, 3, max_errors=allowed, **arguments)) == 3
    with pytest.raises(DataError, match=f"(?s)max_errors={too_few} .*bad sample"):
        epochs(shards, max_errors=too_few, **arguments)


def test_an_exception_in_a_worker_arrives_with_its_traceback_and_the_loader_lives_on(shards):
    with Loader(shards, transform=failing_below(1), shuffle=False, num_workers=2) as loader:
        with pytest.raises(DataError, match=r"(?s)raised ValueError: bad sample 0.*in transform\n") as caught:
            list(loader)
        assert caught.value.sample == "s0:0"
        assert labels([loader.batch(1)]) == list(range(32, 64))


def test_a_failing_batch_transform_loses_its_batch(shards):
    def fragile(batch, rng):
        assert len(batch[1]) == 1 or 15 not in batch[1]
        return batch

    loader = Loader(shards, batch_transform=fragile, on_error="skip", batch_size=10, shuffle=False, num_workers=0)
    assert [len(y) for _, y in loader] == [10, 1, *[10] * 8]
    assert (loader.stats.skipped, loader.stats.repeated) == (10, 1)
    with pytest.raises(DataError, match=r"(?s)in batch 0, batch_transform raised Zero.*failed on other samples too"):
        epochs(shards, batch_transform=lambda batch, rng: 1 / 0, on_error="skip")
