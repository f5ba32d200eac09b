"""Tables whose rows have been sorted, shuffled or filtered, and whose index shows it."""

import pandas as pd
import pytest

from support import loader_of, samples_of, write, write_cohort, write_episodes
from tensorgen import ConfigError, Field, Samples, Windows

AGES = [50, 20, 40, 30]
FRAME = pd.DataFrame({"age": AGES})
SORTED = FRAME.sort_values("age")


@pytest.fixture
def samples(tmp_path):
    return samples_of(write(tmp_path / "a.h5", x=range(4)), "x")


def ages(samples, table, **arguments):
    return samples.values(Field(table=table, column="age", **arguments)).tolist()


def saved(tmp_path, table):
    """A table as it is, or the file with this text."""
    if not isinstance(table, str):
        return table
    (tmp_path / "t.csv").write_text(table)
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    "table",
    [
        SORTED,
        SORTED.rename_axis("n"),
        SORTED.reset_index(),
        SORTED.set_axis(SORTED.index + 1),
        SORTED.set_axis(SORTED.index.astype("Int64")),
        SORTED.to_csv(),
        SORTED.to_csv(index_label="Unnamed: 0"),
        '"","age"\n"2",20\n"4",30\n"3",40\n"1",50\n',
    ],
)
def test_a_sorted_table_is_joined_by_position_with_one_warning(tmp_path, samples, caplog, table):
    table = saved(tmp_path, table)
    assert ages(samples, table, on="index") == AGES
    assert ages(samples, table, on="row") == sorted(AGES)
    assert not caplog.messages
    assert ages(samples, table) == ages(samples.select([0, 1, 2, 3]), table) == sorted(AGES)
    (warning,) = caplog.messages
    assert "on='index'" in warning
    assert "on='row'" in warning


def test_a_loader_warns_once(tmp_path, caplog):
    path = write(tmp_path / "a.h5", x=range(4))
    with loader_of(path, "x", [Field(table=SORTED, column="age"), Field(table=SORTED, column=["age"])]) as loader:
        list(loader)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("index", "cure"),
    [([9, 2, 7, 4], "sort it by its index"), ([1, 0, 0, 1], "column of ids"), ([3, 2, 1, 0], "index")],
)
def test_other_signs_of_reordering(samples, caplog, index, cure):
    assert ages(samples, FRAME.set_axis(index)) == AGES
    assert cure in caplog.text


@pytest.mark.parametrize(
    "table",
    [
        FRAME,
        FRAME.to_csv(),
        FRAME.set_axis([2, 4, 7, 9]),
        pd.concat([FRAME[:2], FRAME[2:].reset_index(drop=True)]),
        FRAME.set_axis(pd.Index([90, 70, 80, 60], name="bed")),
        FRAME.assign(x=[1, 0, 3, 2]),
        FRAME.assign(id=["a:0", "a:1", "a:2", "a:3"]).sort_values("age"),
    ],
)
def test_sound_tables_draw_no_warning(tmp_path, samples, caplog, table):
    assert ages(samples, saved(tmp_path, table)) == AGES
    assert not caplog.messages


def test_a_filtered_frame_is_joined_by_its_index(tmp_path, samples):
    older = SORTED[SORTED.age > 25]
    with pytest.raises(ConfigError, match=r"4 samples, but it has 3.*on='index'"):
        ages(samples, older)
    assert ages(samples, older, on="index", missing=-1) == [50, -1, 40, 30]
    for table in FRAME.set_axis([0, 1, 2, 9]), FRAME.set_axis([0, 1, 1, 2]), older.to_csv():
        with pytest.raises(ConfigError, match="none match"):
            ages(samples, saved(tmp_path, table), on="index")


def test_a_series_is_joined_by_position_only_on_request(samples):
    with pytest.raises(ConfigError, match="none match"):
        ages(samples, SORTED.age)
    assert ages(samples, SORTED.age, on="index") == AGES
    assert ages(samples, SORTED.age, on="row") == sorted(AGES)
    for table in SORTED.age, SORTED:
        assert samples.values(Field(table=table, on="index")).tolist() == AGES


def test_an_index_may_hold_ids_or_count_episodes(tmp_path):
    cohort = samples_of(write_cohort(tmp_path / "files", 4))
    assert ages(cohort, SORTED.set_axis(SORTED.index + 1000), on="index") == ages(cohort, SORTED, on="index") == AGES
    windows = samples_of(write_episodes(tmp_path / "a.h5", (2, 2, 2, 3)), "x", layout=Windows(2, within="data"))
    assert ages(windows, SORTED, on="index") == [*AGES, 30]


def test_a_table_that_was_sorted_along_with_the_listing_is_in_order(tmp_path, caplog):
    listing = FRAME.assign(row=[5, 4, 7, 6]).sort_values("age")
    samples = Samples.from_table(listing, "x", file=write(tmp_path / "a.h5", x=range(8)), num_workers=0)
    assert ages(samples, SORTED) == ages(samples, FRAME[::-1], on="index") == sorted(AGES)
    assert not caplog.messages
    assert ages(samples, FRAME[::-1]) == AGES[::-1]
    assert "on='index'" in caplog.text
