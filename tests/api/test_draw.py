"""`Samples.draw`: random crops, and samples in proportion to their weights."""

import itertools
import json
import tracemalloc
from collections import Counter

import h5py
import numpy as np
import pytest

from support import (
    SMALL_BUFFER,
    STORAGES,
    as_bytes,
    command,
    damage_chunk,
    documented,
    labels,
    loader_of,
    noisy,
    recipe,
    report,
    samples_of,
    write,
    write_shards,
    x_of,
)
from tensorgen import ConfigError, Field, Patches, Samples, Windows
from tensorgen.api import figure_samples

WEIGHTS = np.arange(100) % 4 * np.where(np.arange(100) < 8, 20, 1)


def shuffled(samples, **arguments):
    return loader_of(samples, **{"shuffle": True, "batch_size": 8, "shuffle_buffer": SMALL_BUFFER} | arguments)


@pytest.fixture(params=["contiguous", "blocks"])
def samples(request, tmp_path):
    return samples_of(write_shards(tmp_path, **STORAGES[request.param]))


def sorted_classes(folder, sizes):
    """A file whose classes each lie together, with 8 rows a chunk, and the weights that make them even."""
    kinds = np.repeat(np.arange(len(sizes)), sizes)
    numbers = np.arange(len(kinds))
    path = write(folder / "a.h5", x=(x_of(numbers), {"chunks": (8, 4, 6), "compression": "gzip"}), y=numbers)
    return samples_of(path), kinds, 1 / np.bincount(kinds)[kinds]


@pytest.mark.parametrize("length", [None, 7, 30, 250])
def test_with_no_weights_none_comes_again_until_all_have(samples, length):
    with shuffled(samples.draw(length)) as loader:
        epochs = [labels(loader) for _ in range(-(-200 // (length or 100)))]
    stream = list(itertools.chain(*epochs))
    assert {len(epoch) for epoch in epochs} == {length or 100}
    assert sorted(stream[:100]) == sorted(stream[100:200]) == list(range(100))
    assert stream[:100] != stream[100:200]


def test_with_weights_each_comes_in_proportion(samples):
    with shuffled(samples.draw(150, WEIGHTS)) as loader:
        counts = np.array([np.bincount(labels(loader), minlength=100) for _ in range(20)])
    due = WEIGHTS / WEIGHTS.sum() * 150
    assert not counts[:, WEIGHTS == 0].any()
    assert np.abs(counts - due).max() < 2
    assert np.abs(counts.mean(axis=0) - due).max() < 0.5
    assert len(np.unique(counts, axis=0)) == 20


def test_weights_follow_the_order_of_the_ids_and_are_copied(shards):
    weights = np.array([1.0, 0, 2])
    drawn = samples_of(shards).select([70, 5, 41]).draw(6, weights)
    weights[1] = 9
    assert drawn.values("y").tolist() == [41] * 4 + [70] * 2


@pytest.mark.parametrize("weights", ["y", Field("y", dtype="float32")])
def test_weights_may_be_a_field(shards, weights):
    assert samples_of(shards).select(slice(4)).draw(6, weights).values("y").tolist() == [1, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"length": 0}, "length"),
        ({"length": 2.5}, "length"),
        ({"length": 2**31 + 1}, "Pass a smaller length"),
        ({"weights": [1, 2]}, r"each of the 100 samples, but it has shape \(2,\)"),
        ({"weights": {0: 1}}, "must be a Field, or one number"),
        ({"weights": 3}, "must be a Field, or one number"),
        ({"weights": ["1"] * 100}, "must be a Field, or one number"),
        ({"weights": [[1], [1, 2]]}, "must be a Field, or one number"),
        ({"weights": [0] * 100}, "nothing to draw"),
        ({"weights": [1] * 99 + [-1]}, "'s2:26' is -1.0"),
        ({"weights": [np.nan] + [1] * 99}, "'s0:0' is nan"),
        ({"weights": [np.inf] * 100}, "100 such"),
        ({"weights": np.ma.masked_equal(np.arange(100), 3)}, "'s0:3' is nan"),
        ({"weights": "x"}, r"'x' has shape \(4, 6\)"),
        ({"weights": Field(filename=True)}, "is of type"),
    ],
)
def test_bad_arguments_are_refused(shards, arguments, message):
    with pytest.raises(ConfigError, match=message):
        samples_of(shards).draw(**arguments)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_its_members_describe_the_unshuffled_epoch(samples, weights):
    drawn = samples.draw(10, weights)
    values = drawn.values("y").tolist()
    assert len(drawn) == 10
    assert values == sorted(values)
    assert values[-1] > 70
    assert drawn.ids == [samples.ids[value] for value in values]
    assert [y for _, y in drawn] == values
    assert "10 samples an epoch, drawn from" in repr(drawn)
    with loader_of(drawn, seed=5, batch_size=3, shuffle_buffer=SMALL_BUFFER) as loader:
        assert labels(loader) == labels(loader) == values
        assert loader.arrays()[1][1].tolist() == [n for n in range(100) if weights is None or weights[n]]


def test_it_is_the_last_step(shards):
    drawn = samples_of(shards).draw(10)
    for action in lambda: drawn.select([0]), lambda: drawn.split([0.5, 0.5]), lambda: drawn.balanced("y"), drawn.draw:
        with pytest.raises(ConfigError, match="Call draw last"):
            action()
    with pytest.raises(ConfigError, match="Do that to its sources first"):
        Samples.mix([samples_of(shards)] * 2).draw(10)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_it_resumes_from_any_step(samples, weights):
    drawn = samples.draw(36, weights)
    with shuffled(drawn, transform=noisy) as loader, shuffled(drawn, transform=noisy) as resumed:
        steps = [(as_bytes([batch]), loader.state_dict()) for _ in range(4) for batch in loader]
        for (_, state), (following, _) in reversed(list(itertools.pairwise(steps))):
            resumed.load_state_dict(json.loads(json.dumps(state)))
            assert as_bytes([next(iter(resumed))]) == following


def test_a_state_is_refused_by_another_draw(shards):
    samples = samples_of(shards)
    with shuffled(samples.draw(100, WEIGHTS + 1)) as loader:
        state = loader.state_dict()
    for other in samples, samples.draw(100), samples.draw(100, WEIGHTS + 2), Samples.mix([samples]):
        with shuffled(other) as loader, pytest.raises(ConfigError, match="the draw's weights"):
            loader.load_state_dict(state)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("in_mix", [False, True])
def test_a_sample_that_comes_again_is_augmented_anew(samples, weights, in_mix):
    drawn = samples.draw(250, weights)
    with shuffled(Samples.mix([drawn, drawn]) if in_mix else drawn, transform=noisy) as loader:
        found = [
            (y, float(x[0, 0] - x_of([y])[0, 0, 0])) for _ in range(2) for b in loader for x, y in zip(*b, strict=True)
        ]
    early = [pair for pair in found if pair[0] < 8]  # Larger values round the noise.
    assert len(set(early)) == len(early) > 32


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_a_mix_keeps_its_weights_and_its_turns(samples, weights):
    first, second = samples.select(slice(50)), samples.select(slice(50, 100))
    mix = Samples.mix([first.draw(5, None if weights is None else weights[:50]), second], [3, 1], length=40)
    with shuffled(mix) as loader:
        found = np.array([labels(loader) for _ in range(5)])
    assert (found < 50).sum(axis=1).tolist() == [30] * 5
    due = np.full(50, 3) if weights is None else weights[:50] / weights[:50].sum() * 150
    assert np.abs(np.bincount(found[found < 50], minlength=50) - due).max() < (1 if weights is None else 4)
    assert mix.values("y").tolist() == [y for _, y in mix]


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_ranks_divide_the_same_draws(samples, weights):
    def second_epoch(**sizes):
        with shuffled(samples.draw(61, weights), **sizes) as loader:
            loader.set_epoch(1)
            return labels(loader)

    assert sorted(y for rank in range(3) for y in second_epoch(rank=rank, world_size=3)) == sorted(second_epoch())


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("arguments", [{"cache_size": 4000}, {"cache_size": "1MB", "num_workers": 2}])
def test_the_cache_and_workers_change_no_batch(samples, weights, arguments):
    with shuffled(samples.draw(130, weights)) as plain, shuffled(samples.draw(130, weights), **arguments) as cached:
        assert [as_bytes(cached) for _ in range(3)] == [as_bytes(plain) for _ in range(3)]


def test_a_failed_sample_is_never_replaced_by_one_of_weight_zero(tmp_path):
    paths = write_shards(tmp_path, **STORAGES["row chunks"])
    damage_chunk(paths[0], "x", (3, 0, 0))
    with shuffled(samples_of(paths).draw(100, WEIGHTS), on_error="replace", max_errors=None) as loader:
        found = labels(loader)
    assert len(found) == 100
    assert 3 not in found
    assert WEIGHTS[found].all()


def test_a_file_that_was_left_out_stays_out_with_its_weights(tmp_path):
    paths = write_shards(tmp_path)
    sound = paths[1].read_bytes()
    paths[1].write_text("no HDF5")
    with shuffled(samples_of(paths, on_error="skip").draw(50, "y"), on_error="skip") as loader:
        state, expected = loader.state_dict(), labels(loader)
    paths[1].write_bytes(sound)
    with shuffled(samples_of(paths, on_error="skip").draw(50, "y"), on_error="skip") as loader:
        loader.load_state_dict(state)
        assert labels(loader) == expected


@pytest.mark.parametrize("world_size", [1, 4])
def test_rare_classes_that_lie_together_are_in_every_batch_and_chunks_are_decoded_about_once(
    tmp_path, world_size, caplog
):
    samples, kinds, weights = sorted_classes(tmp_path, [2400, 1000, 400, 160, 80, 32, 16, 8])
    decoded, batches = 0, []
    for rank in range(world_size):
        sizes = {"batch_size": 64, "rank": rank, "world_size": world_size, "shuffle_buffer": 2 * 96 * 8 * 64}
        with shuffled(samples.draw(weights=weights), **sizes) as loader:
            batches += [np.bincount(kinds[labels([batch])], minlength=8) / 64 for batch in loader]
            decoded += loader.stats.chunks_decoded
    assert decoded < 1.35 * 512
    assert np.abs(np.mean(batches, axis=0) - 1 / 8).max() < 0.001
    # Independent draws would give 2.92 bits.
    assert np.mean([-(shares[shares > 0] * np.log2(shares[shares > 0])).sum() for shares in batches]) > 2.8
    assert not caplog.text


def test_a_short_epoch_decodes_only_the_chunks_that_it_draws_on(tmp_path):
    samples, _, weights = sorted_classes(tmp_path, [2048, 2048])
    with shuffled(samples.draw(40, weights), shuffle_buffer=2 * 96 * 8 * 64) as loader:
        assert len({y // 8 for y in labels(loader)}) == loader.stats.chunks_decoded


def test_the_warning_of_balanced_names_it(tmp_path, caplog):
    samples, _, _ = sorted_classes(tmp_path, [600])
    shuffled(samples.balanced(Field("y", bins=[100, 200, 300, 400, 500]))).close()
    assert "samples.draw(weights=" in caplog.text


def test_each_epoch_of_crops_comes_from_all_of_a_compressed_signal(tmp_path):
    path = write(tmp_path / "a.h5", x=(np.arange(100_000, dtype="f4"), {"chunks": (100,), "compression": "gzip"}))
    drawn, seen = samples_of(path, "x", layout=Windows(64, 1)).draw(2000), set()
    with shuffled(drawn, batch_size=100, shuffle_buffer=80_000) as loader:
        for _ in range(2):
            crops = np.concatenate([x for (x,) in loader])
            assert (np.diff(crops) == 1).all()
            assert np.diff(np.sort(crops[:, 0])).max() < 101
            seen |= set(crops[:, 0].tolist())
    assert len(seen) == 4000


@pytest.mark.parametrize(
    ("shape", "options", "layout"),
    [
        ((6_000_000_000,), {"chunks": (1 << 16,), "compression": "gzip"}, Windows(256, 1)),
        ((2000, 2000, 2000), {"chunks": (100, 100, 100)}, Patches((8, 8, 8), 1)),
    ],
)
def test_billions_of_crops_take_little_memory(tmp_path, shape, options, layout):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "u1", fillvalue=7, **options)
    samples = samples_of(tmp_path / "a.h5", "x", layout=layout)
    assert len(samples) > 5e9
    with pytest.raises(ConfigError, match="Pass a smaller length"):
        samples.draw()
    tracemalloc.start()
    try:
        drawn = samples.draw(64)
        assert len(set(drawn.ids)) == len(drawn.values("x")) == 64
        with loader_of(drawn, shuffle=True, batch_size=32, shuffle_buffer="32MiB", transform=lambda x, _: x) as loader:
            loader.set_epoch(100_000_000)
            batches = list(loader.with_ids())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len({id for ids, _ in batches for id in ids}) == 64
    assert all((x == 7).all() for _, (x,) in batches)
    assert peak < 30e6


@pytest.mark.parametrize("weight", [lambda mask: 3 if mask.any() else 1, lambda mask: np.array([1 + 2 * mask.max()])])
def test_padded_patches_are_weighted_by_a_function_of_their_mask(tmp_path, weight):
    masks = {"deep": np.zeros((4, 4), "u1"), "flat": np.eye(2, 4, dtype="u1"), "tiny": np.zeros((1, 1), "u1")}
    paths = [write(tmp_path / f"{name}.h5", mask=mask) for name, mask in masks.items()]
    drawn = samples_of(paths, "mask", layout=Patches((4, 4), pad=True)).draw(50, Field("mask", decode=weight))
    assert Counter(drawn.ids) == {"deep:0,0": 10, "flat:0,0": 30, "tiny:0,0": 10}


def test_a_value_for_each_of_a_trillion_crops_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10_000,) * 3, "u1", chunks=(1000,) * 3)
    samples, brightest = samples_of(tmp_path / "a.h5", "x", layout=Patches((8, 8, 8), 1)), Field("x", decode=np.max)
    with pytest.raises(ConfigError, match=r"weights needs a value for each .* larger stride"):
        samples.draw(64, brightest)
    with pytest.raises(ConfigError, match=r"bucket_by needs a value for each .* larger stride"):
        loader_of(samples.draw(64), bucket_by=brightest)


def test_figures_are_those_of_the_samples_that_it_draws_from(shards):
    samples = samples_of(shards, Field("x", standardize=True))
    assert samples.draw(5).figures == samples.figures
    assert samples.draw(5, WEIGHTS).figures == samples.select(WEIGHTS > 0).figures
    train, valid = samples.split([0.5, 0.5])
    assert train.draw(5, np.arange(50)).figures == valid.figures


@pytest.mark.parametrize("standardize", [True, "file"])
@pytest.mark.parametrize("layout", [Windows(200, 1), Patches((200,), 1)])
def test_figures_of_many_overlapping_crops_are_estimated(tmp_path, monkeypatch, caplog, standardize, layout):
    monkeypatch.setattr(figure_samples, "_LEAST_POSITIONS", 1)
    rng = np.random.default_rng(0)
    paths = [write(tmp_path / f"{n}.h5", x=rng.normal(5, 2, 20_000)) for n in range(2)]
    train, valid = samples_of(paths, Field("x", standardize=standardize), layout=layout).split([0.5, 0.5])
    with caplog.at_level("INFO", "tensorgen"):
        crops = np.array([x for part in (train.draw(100), valid.select(slice(0, None, 200))) for (x,) in part])
    assert "Estimating normalization statistics from 39" in caplog.text
    assert abs(crops.mean()) < 0.05
    assert abs(crops.std() - 1) < 0.05
    assert standardize == "file" or train.draw(7).figures == valid.figures


def test_the_commands_take_it_and_repack_refuses(tmp_path, capfd):
    write_shards(tmp_path / "data", **STORAGES["blocks"])
    drawn = f"Samples({str(tmp_path / 'data')!r}, num_workers=0).draw(30, 'y')"
    source = recipe(tmp_path, f"return Loader({drawn}, num_workers=0, batch_size=4, shuffle_buffer={SMALL_BUFFER})")
    assert report(capfd, "inspect", source)["samples"] == 30
    command(capfd, "check", source, "--workers", 0)
    assert "Repack what it is drawn from" in command(capfd, "repack", source, "--output", tmp_path / "out", status=2)[1]


def test_the_documented_draws(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "recordings" / "a.h5", signal=np.arange(9000.0))
    write(tmp_path / "images" / "a.h5", image=x_of(range(40)), label=np.arange(40) // 30)
    mask = np.zeros((128, 64, 64), "u1")
    mask[0, 0, 0] = 1
    write(tmp_path / "scans" / "a.h5", raw=mask, mask=mask)
    names = documented("details/samples.md", "Draws")
    assert (len(names["crops"]), names["crops"][0][0][0].shape) == (50_000, (1024,))
    assert Counter(names["even"].values("label").tolist()) == {0: 20, 1: 20}
    assert Counter(names["foreground"].ids)["a:0,0,0"] in (833, 834)
    assert not caplog.text
