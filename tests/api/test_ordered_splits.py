"""Splits in stored order, and splits of windows, which must leave no row in two parts."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import loader_of, samples_of, write, write_cohort, write_shards
from tensorgen import ConfigError, Field, Patches, Windows

ACROSS = Windows(4, across_files=True)


def rows_of(part, field="y"):
    return set(np.ravel(part.values(field)).tolist())


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """Files whose `y` counts 240 rows, by the arguments of `Windows` that suit them."""
    folder, y = tmp_path_factory.mktemp("series"), np.arange(240)
    months = write_shards(folder, (70, 30, 90, 50))
    return [
        (write(folder / "long.h5", y=y), {}),
        (months, {}),
        (months, {"across_files": True}),
        (write(folder / "ends.h5", y=y, n=[100, 20, 120]), {"lengths": "n"}),
        (write(folder / "axis.h5", y=y.reshape(4, 60)), {"axis": 1}),
    ]


@settings(max_examples=25)
@given(
    st.integers(0, 4),
    st.tuples(st.integers(1, 6), st.integers(1, 4)),
    st.sampled_from([False, "edge"]),
    st.integers(-5, 8),
    st.integers(0, 12),
    st.sampled_from([[0.5, 0.5], [0.7, 0.2, 0.1], [0.98, 0.01, 0.01]]),
)
def test_parts_of_windows_follow_one_another_a_gap_apart(series, number, sizes, pad, offset, gap, shares):
    paths, arguments = series[number]
    target = Field("y", offsets=offset)
    samples = samples_of(paths, "y", target, Windows(*sizes, pad=pad, **arguments))
    parts = samples.split(shares, shuffle=False, gap=gap)
    rows = [rows_of(part) | rows_of(part, target) for part in parts]
    assert all(max(earlier) + gap < min(later) for earlier, later in itertools.pairwise(rows))
    assert (parts[0].ids[0], parts[-1].ids[-1]) == (samples.ids[0], samples.ids[-1])
    if min(shares) >= 0.1:
        assert np.allclose(np.divide(list(map(len, parts)), sum(map(len, parts))), shares, atol=0.1)


def test_the_gap_is_no_wider_than_it_must_be(series):
    for paths, arguments in series[0], series[2]:
        train, valid = samples_of(paths, "y", layout=Windows(4, **arguments)).split([0.8, 0.2], shuffle=False, gap=9)
        assert (len(train), len(valid)) == (180, 45)
        assert (rows_of(train), rows_of(valid)) == (set(range(183)), set(range(192, 240)))


def test_rows_and_files_are_split_in_stored_order(tmp_path):
    rows = samples_of(write_shards(tmp_path), "x", "y")
    assert [rows_of(part) for part in rows.split([0.8, 0.2], shuffle=False)] == [set(range(80)), set(range(80, 100))]
    assert [rows_of(part) for part in rows.split([0.5, 0.5], shuffle=False, gap=10)] == [
        set(range(45)),
        set(range(55, 100)),
    ]
    some = rows.select([90, 50, 21, 20, 3, 0])
    assert [part.values("y").tolist() for part in some.split([0.5, 0.5], shuffle=False, gap=5)] == [
        [20, 3, 0],
        [90, 50],
    ]
    files = samples_of(write_cohort(tmp_path / "cohort", 5), "x", "y")
    assert [rows_of(part) for part in files.split([0.5, 0.5], shuffle=False, gap=1)] == [{0, 1}, {3, 4}]


def test_groups_stay_whole_in_stored_order(tmp_path):
    path = write(tmp_path / "a.h5", y=np.arange(10), day=[5, 5, 5, 2, 3, 2, 3, 1, 1, 1], odd=np.arange(10) % 2)
    samples = samples_of(path, "y")
    assert list(map(len, samples.split([0.6, 0.4], by="day", shuffle=False))) == [7, 3]
    assert list(map(len, samples.split([0.9, 0.05, 0.05], by="day", shuffle=False))) == [3, 4, 3]
    with pytest.raises(ConfigError, match="without dividing a group"):
        samples.split([0.5, 0.5], by="odd", shuffle=False)
    volumes = samples_of(write_shards(tmp_path, (4, 4, 4)), "x", layout=Patches((2, 2, 2), 1))
    parts = volumes.split([0.6, 0.4], shuffle=False)
    assert [{id.partition(":")[0] for id in part.ids} for part in parts] == [{"s0", "s1"}, {"s2"}]


def test_later_parts_are_standardised_by_the_first(series):
    samples = samples_of(series[2][0], Field("y", standardize=True), layout=ACROSS)
    train, valid = samples.split([0.5, 0.5], shuffle=False, gap=10)
    seen = train.values("y")
    assert np.allclose(valid.figures["y"], [seen.mean(), seen.std()])
    with loader_of(valid) as loader:
        assert np.allclose(next(iter(loader))[0], (valid.values("y")[:32] - seen.mean()) / seen.std())


@pytest.mark.parametrize("number", [3, 4])
def test_a_shuffled_split_keeps_each_episode_whole(series, number):
    paths, arguments = series[number]
    samples = samples_of(paths, "y", layout=Windows(4, **arguments))
    for one, other in samples.split([0.5, 0.5]), *samples.folds(3):
        assert len(one) + len(other) == len(samples)
        assert rows_of(one).isdisjoint(rows_of(other))


def test_parts_of_a_series_that_are_files_have_only_their_own_rows(series):
    samples = samples_of(series[2][0], "y", Field("y", offsets=-2), ACROSS)
    train, valid = samples.split([["s0", "s1", "s3"], ["s2"]])
    assert (rows_of(train), rows_of(valid)) == ({*range(2, 100), *range(192, 240)}, set(range(102, 190)))
    for one, other in samples.split([0.5, 0.5]), samples.split([0.5, 0.5], Field(filename=True), 1), *samples.folds(2):
        assert rows_of(one).isdisjoint(rows_of(other) | rows_of(other, Field("y", offsets=-2)))


def test_what_does_not_go_with_stored_order_is_refused(series):
    samples = samples_of(series[0][0], "y", layout=Windows(4))
    for arguments, problem in [
        ({}, "pass shuffle=False"),
        ({"gap": 3}, "needs shuffle=False"),
        ({"shuffle": False, "gap": -1}, "gap must"),
        ({"shuffle": False, "gap": 233}, "Part 1 of the split would be empty"),
        ({"shuffle": False, "stable": True}, "stable=True"),
        ({"shuffle": False, "stratify": "y"}, "stratify"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            samples.split([0.5, 0.5], **arguments)
    assert list(map(len, samples.split([0.5, 0.5], shuffle=False, gap=232))) == [1, 1]
    with pytest.raises(ConfigError, match="lists of ids"):
        samples.split([["long:0"], 1], shuffle=False)
