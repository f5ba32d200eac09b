"""Globs whose brackets are parts of names."""

import glob
import os

import pytest

from tensorgen import ConfigError
from tensorgen.storage.paths import find_files


@pytest.fixture
def found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "scans [v2]/s1.h5", "scans [v2]/s7.h5", "scans [v2]/[raw]/t.h5", "plain/a [1] x.h5", "plain/b.h5":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return lambda paths: [os.path.relpath(path) for path in find_files(paths)]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("scans [v2]/*.h5", ["scans [v2]/s1.h5", "scans [v2]/s7.h5"]),
        (glob.escape("scans [v2]") + "/*.h5", ["scans [v2]/s1.h5", "scans [v2]/s7.h5"]),
        ("scans [v2]/s[0-3].h5", ["scans [v2]/s1.h5"]),
        ("scans [v2]/[raw]/*", ["scans [v2]/[raw]/t.h5"]),
        ("**/[raw]/*.h5", ["scans [v2]/[raw]/t.h5"]),
        ("plain/* [1] *.h5", ["plain/a [1] x.h5"]),
        ("plain/[b-c].h5", ["plain/b.h5"]),
    ],
)
def test_brackets_stand_for_themselves_where_they_match_nothing_else(found, caplog, pattern, expected):
    assert found(pattern) == found(os.path.abspath(pattern)) == expected
    assert not caplog.records


def test_a_missing_file_in_such_a_folder_is_listed_like_any_other(found):
    assert found(["scans [v2]/s1.h5", "scans [v2]/s2.h5"]) == ["scans [v2]/s1.h5", "scans [v2]/s2.h5"]
    with pytest.raises(ConfigError, match="No file matches"):
        found("scans [v2]/*.nc")


def test_a_glob_that_reads_both_ways_keeps_its_matches_and_warns(found, tmp_path, caplog):
    (tmp_path / "scans 2").mkdir()
    (tmp_path / "scans 2" / "other.h5").touch()
    assert found("scans [v2]/*.h5") == ["scans 2/other.h5"]
    (record,) = caplog.records
    assert "pass 'scans [[]v2]/*.h5'" in record.getMessage()
