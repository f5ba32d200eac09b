import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import (
    SMALL_BUFFER,
    STORAGES,
    labels,
    loader_of,
    samples_of,
    write,
    write_cohort,
    write_episodes,
    write_shards,
    x_of,
)
from tensorgen import ConfigError, DataError, Field, Patches, Samples, Windows
from tensorgen.order.splitting import assign_subsets, assign_subsets_by_id
from tensorgen.samples.range_set import RangeSet


def test_a_sample_by_its_index_and_after_pickling(shards):
    samples = Samples(shards, {"a": "x"}, "y", num_workers=2)
    assert (len(samples), samples.ids[40], samples[-1][1]) == (100, "s1:0", 99)
    assert np.array_equal(pickle.loads(pickle.dumps(samples))[41][0]["a"], x_of([41])[0])
    with pytest.raises(IndexError, match="no sample 100"):
        samples[100]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("storage", STORAGES)
def test_a_selection_is_each_of_its_samples_once(tmp_path, storage, shuffle):
    samples = samples_of(write_shards(tmp_path, **STORAGES[storage]))
    y = samples.values("y")
    for which in y % 3 > 0, [99, 3, 50, -2], slice(35, 80):
        chosen = samples.select(which)
        assert chosen.ids == np.array(samples.ids)[which].tolist()
        assert chosen.values("y").tolist() == [label for _, label in chosen] == y[which].tolist()
        with loader_of(chosen, shuffle=shuffle, shuffle_buffer=SMALL_BUFFER, batch_size=7, cache_size=2000) as loader:
            for found in labels(loader), labels(loader):
                assert (sorted(found) == sorted(y[which])) if shuffle else (found == y[which].tolist())
    assert samples.select([9, 5, 7]).select([2, 0]).values("y").tolist() == [7, 9]


def test_a_selection_still_decodes_each_chunk_once_and_skips_the_others(tmp_path):
    samples = samples_of(write_shards(tmp_path, (800,), **STORAGES["blocks"]))
    y = samples.values("y")
    with loader_of(
        samples.select((y % 2 == 0) & (y < 400)), shuffle=True, shuffle_buffer=4 * SMALL_BUFFER, num_workers=2
    ) as loader:
        assert len(labels(loader)) == 200
        assert loader.stats.chunks_decoded == 50 * 4


def test_a_replacement_never_comes_from_outside_the_selection(shards):
    samples = samples_of(shards, "x", Field("y", validate=lambda y: y % 20 != 0)).select(slice(None, None, 10))
    assert set(labels(loader_of(samples, on_error="replace", max_errors=None))) == set(range(10, 100, 20))


@pytest.mark.parametrize(
    ("which", "words"),
    [
        ([True], "1 flags"),
        ([100], "no sample 100"),
        ([1, 1], "selected 2 times"),
        ([], "is empty"),
        (["s0:1"], "pass ids="),
    ],
)
def test_a_wrong_selection(shards, which, words):
    with pytest.raises(ConfigError, match=words):
        samples_of(shards).select(which)


def test_values_need_only_the_selected_samples_to_be_sound(tmp_path):
    paths = write_cohort(tmp_path, 3)
    write(paths[0], x=x_of([0])[0], y=0, age=50)
    samples = samples_of(paths)
    with pytest.raises(DataError, match=r"'age'.*1001.h5"):
        samples.values("age")
    assert samples.select([0]).values("age").tolist() == [50]
    with pytest.raises(ConfigError, match="Did you mean 'age'"):
        samples.values("agee")
    write(paths[0], x=x_of([0])[0], y=0, age=51)
    with pytest.raises(DataError, match="has changed"):
        samples.select([0]).values("age")


def test_a_loader_takes_samples_as_they_are(shards):
    with pytest.raises(ConfigError, match="already have their inputs"):
        loader_of(samples_of(shards), "x")
    with pytest.raises(ConfigError, match=r"Samples\.mix"):
        loader_of([samples_of(shards)])


def test_a_split_by_fraction_is_exact_disjoint_and_follows_its_seed(shards):
    samples = samples_of(shards)
    parts = [part.values("y").tolist() for part in samples.split([0.7, 0.2, 0.1])]
    assert list(map(len, parts)) == [70, 20, 10]
    assert sorted(itertools.chain(*parts)) == list(range(100))
    assert parts[2] == [14, 24, 32, 36, 46, 55, 58, 61, 73, 74]
    assert samples.split([0.7, 0.2, 0.1], seed=1)[2].values("y").tolist() != parts[2]


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=30),
    st.sampled_from([[0.5, 0.5], [0.7, 0.2, 0.1]]),
    st.integers(0, 9),
)
def test_strata_and_totals_are_in_proportion(sizes, fractions, seed):
    strata = np.repeat(np.arange(len(sizes)), sizes)
    side = assign_subsets(len(strata), fractions, seed, None, strata)
    for stratum, size in enumerate(sizes):
        counts = np.bincount(side[strata == stratum], minlength=len(fractions))
        assert np.abs(counts - np.multiply(fractions, size)).max() < 1.25
    assert np.abs(np.bincount(side, minlength=len(fractions)) - np.multiply(fractions, len(side))).max() < 2


@given(st.lists(st.integers(1, 50), min_size=3, max_size=7), st.integers(0, 9))
def test_few_groups_come_as_near_as_any_division(sizes, seed):
    targets, groups = np.multiply([0.6, 0.3, 0.1], sum(sizes)), np.repeat(np.arange(len(sizes)), sizes)
    side = assign_subsets(len(groups), [0.6, 0.3, 0.1], seed, groups, None)
    ways = [way for way in itertools.product(range(3), repeat=len(sizes)) if len(set(way)) == 3]
    best = min(np.square(np.bincount(way, sizes) - targets).sum() for way in ways)
    assert np.square(np.bincount(side) - targets).sum() == pytest.approx(best)


@pytest.mark.parametrize("seed", range(5))
def test_many_groups_stay_whole_and_come_near_with_their_classes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    patient = rng.permutation(np.repeat(np.arange(120), [150, *rng.integers(1, 15, 119)]))
    ill = (patient % 4 == 1) & (rng.random(len(patient)) < 0.8)
    samples = samples_of(write(tmp_path / "a.h5", patient=patient, ill=ill), "ill")
    for stratify in None, "ill":
        parts = samples.split([0.7, 0.2, 0.1], by="patient", stratify=stratify, seed=seed)
        assert sum(len(set(part.values("patient"))) for part in parts) == 120
        assert list(map(len, parts)) == pytest.approx(
            np.multiply([0.7, 0.2, 0.1], len(patient)), abs=3 if stratify else 1
        )
        assert not stratify or [part.values("ill").mean() for part in parts] == pytest.approx(
            [ill.mean()] * 3, abs=0.02
        )


def test_a_stable_side_does_not_move_as_files_are_added(tmp_path):
    paths = write_cohort(tmp_path, 60)
    for by in None, Field(filename=r"(\d+)\d\."), "y":
        few, many = (samples_of(some).split([0.5, 0.5], by=by, stable=True) for some in (paths[20:], paths))
        assert all(set(part.ids) <= set(later.ids) for part, later in zip(few, many, strict=True))
    assert assign_subsets_by_id(list("abcdefgh"), [0.5, 0.3, 0.2], 0).tolist() == [1, 2, 1, 0, 2, 0, 0, 0]
    assert np.bincount(assign_subsets_by_id(list(map(str, range(5000))), [0.8, 0.2], 3))[1] == pytest.approx(
        1000, abs=90
    )


def test_a_split_by_lists_of_ids(tmp_path):
    samples = samples_of(write_cohort(tmp_path / "files", 10))
    (tmp_path / "test.csv").write_text("1009\n1008\n")
    train, valid, test = samples.split([0.75, 0.25, tmp_path / "test.csv"])
    assert (len(train), len(valid), test.ids) == (6, 2, ["1009", "1008"])
    assert [part.ids for part in samples.select(slice(5)).split([[1000, 1007], ["1001"]])] == [["1000"], ["1001"]]
    with pytest.raises(ConfigError, match="parts 0 and 1 overlap: both have '1001'"):
        samples.split([[1000, 1001], ["1001"]])
    thirds = Field("y", bins=[3, 6], one_hot=False)
    assert list(map(len, samples.split([[0, 1], [2]], by=thirds))) == [6, 4]


def test_windows_and_patches_split_by_episode_and_volume(tmp_path):
    windows = samples_of(write_episodes(tmp_path / "a.h5", [9, 4, 14, 6]), "x", layout=Windows(2, within="data"))
    patches = samples_of(write_cohort(tmp_path / "volumes", 4), "x", layout=Patches((2, 2)))
    for samples in windows, patches:
        homes = [{id.partition(":")[0] for id in part.ids} for part in samples.split([0.9, 0.1])]
        assert sum(map(len, homes)) == 4
    assert list(map(len, patches.split([0.9, 0.1], by=False))) == [22, 2]
    assert list(map(len, windows.split([["demo_0", "demo_2"], ["demo_1"]]))) == [21, 3]
    assert [set(p.values(Field(attribute="task"))) for p in windows.split([0.7, 0.3], by="success")] == [
        {"task 0"},
        {"task 1"},
    ]


@pytest.mark.parametrize(
    ("parts", "arguments", "words"),
    [
        ([0.999, 0.001], {}, "Part 1 .* would be empty, .* a larger fraction"),
        (
            [0.5, 0.3, 0.2],
            {"by": Field("y", bins=[50], one_hot=False)},
            "would be empty, .* in 2 groups.* more different values",
        ),
        ([0.5, 0.4], {}, "add up to 0.9"),
        ([80, 20], {}, "fraction above 0"),
        ([1.0, 0], {}, "fraction above 0"),
        (0.8, {}, "two or more"),
        ([0.5, 0.5], {"stratify": "y"}, "bins="),
        ([0.5, 0.5], {"by": "x"}, "one number or string"),
        ([0.5, 0.5], {"stratify": "y", "stable": True}, "cannot also stratify"),
    ],
)
def test_a_wrong_split(shards, parts, arguments, words):
    with pytest.raises(ConfigError, match=words):
        samples_of(shards).split(parts, **arguments)


def test_a_state_does_not_fit_another_selection(shards):
    first, second = samples_of(shards).split([0.5, 0.5])
    for other in second, samples_of(shards):
        with pytest.raises(ConfigError, match="which samples are selected"):
            loader_of(other).load_state_dict(loader_of(first).state_dict())


@given(st.sets(st.integers(0, 30)), st.sets(st.integers(0, 30)))
def test_runs_are_sets(first, second):
    a, b = (RangeSet.of(np.array(sorted(numbers), np.int64)) for numbers in (first, second))
    for runs, right in (a - b, first - second), (a | b, first | second), (a & b, first & second):
        assert runs.to_array().tolist() == runs.at(np.arange(len(runs))).tolist() == sorted(right)
        assert runs.rank(np.arange(32)).tolist() == [sum(n < limit for n in right) for limit in range(32)]


def test_padded_text_is_one_group_and_lists_cannot_cut_an_episode(tmp_path):
    samples = samples_of(write(tmp_path / "a.h5", x=range(4), who=[b"p1", b"p1 ", b"p2", b" p2"]), "x")
    for seed in range(5):
        assert sorted(part.values("x").tolist() for part in samples.split([0.5, 0.5], "who", seed)) == [[0, 1], [2, 3]]
    windows = samples_of(write_episodes(tmp_path / "b.h5"), "x", layout=Windows(2, within="data"))
    with pytest.raises(ConfigError, match="'demo_0' in two parts"):
        windows.split([["demo_0:0"], 1.0])


def test_the_samples_own_fields_are_found_by_name(tmp_path):
    path = write(tmp_path / "a.h5", x=range(4), Y=[[0, 1, 0, 1]])
    outputs = [Field(table={"label": list("abab")}, column="label", classes=["a", "b"]), Field("Y", axis=-1)]
    samples = samples_of(path, "x", outputs)
    assert (samples.values("label").tolist(), samples.values("Y").tolist()) == (list("abab"), [[0], [1], [0], [1]])
    assert [sorted(part.values("label")) for part in samples.split([0.5, 0.5], stratify="Y")] == [["a", "b"]] * 2


def test_samples_with_no_group_follow_on_error(tmp_path):
    paths = write_cohort(tmp_path, 6)
    for number in range(5):
        write(paths[number], x=x_of([number])[0], y=number, who=number // 2)
    with pytest.raises(DataError, match=r"'who'.*1005"):
        samples_of(paths).split([0.5, 0.5], by="who")
    picky = Field("y", validate=lambda y: y != 0, bins=[3])
    parts = samples_of(paths, on_error="skip").split([0.5, 0.5], by="who", stratify=picky)
    assert sorted(id for part in parts for id in part.ids) == ["1001", "1002", "1003", "1004"]
