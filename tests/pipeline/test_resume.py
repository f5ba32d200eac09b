import json
import shutil
import socket

import pytest

from support import (
    SMALL_BUFFER,
    STORAGES,
    as_bytes,
    damage_chunk,
    labels,
    noisy,
    start_script,
    write_cohort,
    write_shards,
)
from tensorgen import ConfigError, DataError, Loader


def assert_resumes_from_every_step(paths, **arguments):
    arguments = {"batch_size": 16, "shuffle_buffer": SMALL_BUFFER} | arguments
    original = Loader(paths, num_workers=0, **arguments)
    states, stream = [original.state_dict()], []
    for _ in range(3):
        for batch in original:
            stream += as_bytes([batch])
            states.append(json.loads(json.dumps(original.state_dict())))
    length = len(original)
    with Loader(paths, num_workers=2, **arguments) as resumed:
        for step, state in enumerate(states[: 2 * length]):
            resumed.load_state_dict(state)
            assert resumed.state_dict() == state
            assert as_bytes(resumed) == stream[step : (step // length + 1) * length]
            assert as_bytes(resumed) == stream[(step // length + 1) * length :][:length]


@pytest.mark.parametrize("storage", ["contiguous", "blocks", "h5py blocks"])
@pytest.mark.parametrize("arguments", [{"transform": noisy}, {"seed": 5, "rank": 1, "world_size": 2, "batch_size": 7}])
def test_resuming_from_every_step(tmp_path, storage, arguments):
    assert_resumes_from_every_step(write_shards(tmp_path, **STORAGES[storage]), **arguments)


def test_resuming_a_cohort_with_bad_data(tmp_path):
    paths = write_cohort(tmp_path, 40, compression="gzip")
    paths[3].write_text("junk")
    damage_chunk(paths[5], "x", (0, 0))
    assert_resumes_from_every_step(paths, on_error="replace")


def test_resuming_replays_nothing(tmp_path):
    made = []
    loader = Loader(write_shards(tmp_path), batch_size=10, transform=lambda s, rng: made.append(1) or s, num_workers=0)
    loader.load_state_dict(loader.state_dict() | {"epoch": 10**9, "batch": 9})
    assert len(labels(loader)) == len(made) == 10


def test_failures_before_a_resume_count_toward_max_errors(shards):
    arguments = {"transform": lambda s, rng: s if s[1] % 50 else None, "on_error": "skip", "max_errors": 1}
    first, second = (Loader(shards, shuffle=False, num_workers=0, **arguments) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(DataError, match="2 samples have failed"):
        list(second)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 8, "drop_last": True}, "drop_last: False in the state, True here"),
        ({"seed": 2}, "seed: 1 in the state, 2 here"),
        ({"shuffle": False}, "shuffle: True in the state, False here"),
        ({"world_size": 2, "seed": 2}, "seed: 1 in the state, 2 here"),
        ({"shuffle_buffer": 1000}, "shuffle_buffer: 1073741824 in the state, 1000 here"),
        ({"paths": slice(2)}, "samples: 100 in the state, 73 here"),
        ({"paths": slice(None, None, -1)}, "names, order and lengths: '.+' in the state, '.+' here"),
        ({"inputs": "x"}, r"fields: 'x .*; y .*' in the state, 'x \(4, 6\) float32' here"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(shards, change, message):
    state = Loader(shards, seed=1, num_workers=0).state_dict() | {"epoch": 3}
    loader = Loader(**{"seed": 1, "num_workers": 0} | change | {"paths": shards[change.get("paths", slice(None))]})
    before = loader.state_dict()
    with pytest.raises(ConfigError, match=message):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


@pytest.mark.parametrize("change", [{"version": 2}, {"batch": 4}, {"batch": -1}, {"epoch": "1"}, {"data": None}, None])
def test_a_damaged_state_is_refused(shards, change):
    loader = Loader(shards, num_workers=0)
    with pytest.raises(ConfigError, match="state"):
        loader.load_state_dict(change and loader.state_dict() | change)


def test_data_that_only_moved_fits(shards, tmp_path):
    loader = Loader(shards, num_workers=0)
    batches = iter(loader)
    next(batches)
    moved = Loader(shutil.copytree(shards[0].parent, tmp_path / "elsewhere"), num_workers=0)
    moved.load_state_dict(loader.state_dict())
    assert labels(moved) == labels(batches)


def test_a_file_that_was_left_out_stays_out_and_one_that_is_lost_is_named(shards):
    def make(workers=0):
        return Loader(shards, on_error="skip", batch_size=8, num_workers=workers)

    with_all, sound = make().state_dict(), shards[1].read_bytes()
    shards[1].write_text("junk")
    loader = make()
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), labels(batches)
    with pytest.raises(ConfigError, match=r"left out now: .*s1.h5"):
        loader.load_state_dict(with_all)
    shards[1].write_bytes(sound)
    with make(workers=1) as resumed:
        next(iter(resumed))
        resumed.load_state_dict(state)
        assert labels(resumed) == rest
        assert [fault.file for fault in resumed.stats.errors] == [str(shards[1])]


# Users hold states like these, so they must never be changed.
PINNED_STATES = {
    "contiguous": (
        '{"version": 1, "epoch": 2, "batch": 11, "failed": 0, "settings": {"batch_size": 8, "drop_last": '
        'false, "shuffle": true, "seed": 7, "shuffle_buffer": 4608, "world_size": 1, "on_error": "raise"}, '
        '"data": {"layout": "rows", "samples": 100, "files": 3, "fields": "x (4, 6) float32; y () int64", '
        '"shards": "1703f710f48425fd", "blocks": null}, "left_out": []}',
        [55, 20, 32, 7, 33, 24, 18, 80, 88, 34, 43, 26],
    ),
    "blocks": (
        '{"version": 1, "epoch": 2, "batch": 11, "failed": 0, "settings": {"batch_size": 8, "drop_last": '
        'false, "shuffle": true, "seed": 7, "shuffle_buffer": 4608, "world_size": 1, "on_error": "raise"}, '
        '"data": {"layout": "rows", "samples": 100, "files": 3, "fields": "x (4, 6) float32; y () int64", '
        '"shards": "1703f710f48425fd", "blocks": "702078a790b55657"}, "left_out": []}',
        [73, 74, 1, 2, 72, 78, 76, 77, 79, 6, 80, 5],
    ),
}


@pytest.mark.parametrize("storage", ["contiguous", "blocks"])
def test_a_state_of_format_1_gives_the_same_samples_for_ever(tmp_path, storage):
    state, expected = PINNED_STATES[storage]
    paths = write_shards(tmp_path, **STORAGES[storage])
    loader = Loader(paths, batch_size=8, shuffle_buffer=SMALL_BUFFER, num_workers=0)
    loader.load_state_dict(json.loads(state))
    assert labels(loader) == expected


@pytest.mark.parametrize("buffer", [SMALL_BUFFER * 4, "1GiB"])
def test_ranks_cover_the_epoch_and_decode_each_chunk_about_once(tmp_path, buffer):
    paths = write_shards(tmp_path, (400, 401), chunks=(8, 4, 6), compression="gzip")
    damage_chunk(paths[0], "x", (16, 0, 0))
    arguments = {"seed": 0, "world_size": 4, "shuffle_buffer": buffer, "on_error": "skip", "num_workers": 0}
    ranks = [Loader(paths, rank=rank, batch_size=20, **arguments) for rank in range(4)]
    shares = [list(loader) for loader in ranks]
    assert [len(share) for share in shares] == [len(loader) for loader in ranks] == [11] * 4
    assert sorted(number for share in shares for number in labels(share)) == [*range(16), *range(24, 801)]
    assert sum(loader.stats.chunks_decoded for loader in ranks) <= 101 * 1.05


def test_a_sample_is_repeated_only_where_a_rank_would_have_an_empty_batch(tmp_path):
    paths = write_shards(tmp_path, (5,), chunks=(2, 4, 6), compression="gzip")
    ranks = [Loader(paths, rank=rank, world_size=2, seed=0, batch_size=1, num_workers=0) for rank in range(2)]
    shares = [labels(loader) for loader in ranks]
    assert (set(shares[0] + shares[1]), list(map(len, shares))) == (set(range(5)), [3, 3])
    assert sum(loader.stats.repeated for loader in ranks) == 1


def test_two_torch_distributed_processes_stay_in_step(tmp_path):
    pytest.importorskip("torch")
    write_shards(tmp_path / "data", (50, 47), **STORAGES["blocks"])
    source = f"""
        import os, datetime, torch, torch.distributed as dist, tensorgen, support
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", "file://{tmp_path}/meeting", datetime.timedelta(seconds=60), 2, rank)
        loader = tensorgen.Loader("../data", batch_size=8, seed=0, rank=rank, world_size=2, num_workers=1)
        for epoch in range(2):
            seen = torch.zeros(97)
            for batch in loader:
                step = torch.bincount(torch.tensor(support.labels([batch])), minlength=97)
                dist.all_reduce(step)
                seen += step
            print(bool((seen == 1).all()))
        for given in {{}}, {{"world_size": 1}}:
            list(tensorgen.Loader("../data", num_workers=0, **given))
        dist.destroy_process_group()
    """
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    processes = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        processes.append(start_script(tmp_path / rank, source, {"RANK": rank, "GLOO_SOCKET_IFNAME": loopback}))
    results = [process.communicate(timeout=100) for process in processes]
    assert [out for out, _ in results] == ["True\nTrue\n"] * 2, results
    assert [err.count("This process is one of 2, by torch.distributed") for _, err in results] == [1, 1]


def test_a_file_that_was_left_out_may_be_deleted(shards, tmp_path):
    (tmp_path / "junk.h5").touch()
    state = Loader(tmp_path, on_error="skip", num_workers=0).state_dict()
    (tmp_path / "junk.h5").unlink()
    loader = Loader(tmp_path, on_error="skip", num_workers=0)
    loader.load_state_dict(state)
    assert len(labels(loader)) == 100
