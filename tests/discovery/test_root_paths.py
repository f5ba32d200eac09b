"""Paths with a leading slash, where the shards are groups."""

import h5py
import numpy as np
import pytest

from support import by_id, command, loader_of, samples_of, write, write_episodes
from tensorgen import ConfigError, Field, Groups, Samples, Windows


@pytest.fixture
def paths(tmp_path):
    """Two files of two episodes. What their roots hold is 10 in the first and 20 in the second."""
    paths = [write_episodes(tmp_path / f"{name}.h5", (3, 3)) for name in "ab"]
    for path, value in zip(paths, (10, 20), strict=True):
        with h5py.File(path, "a") as file:
            file["scale"], file["meta/gains"], file.attrs["rate"] = value, [value, 1], value
            file["meta"].attrs["rate"] = value
            file.create_dataset("scaled", data=[value], scaleoffset=0)  # It is read through h5py.
            file["record"] = np.array((value, "text"), [("gain", int), ("note", h5py.string_dtype())])
    return paths


@pytest.mark.parametrize(
    "field",
    [
        "/scale",
        Field("/meta/gains", axis=None, part=0),
        Field("/meta", first=True, axis=None, part=0),
        Field("/scaled", axis=None, part=0),
        Field("/record", member="gain"),
        Field("/", attribute="rate"),
        Field("/meta", attribute="rate"),
    ],
)
@pytest.mark.parametrize("layout", [Groups("data"), Windows(3, within="data")])
def test_what_the_group_lacks_is_found_at_the_root(paths, caplog, layout, field):
    found = by_id(loader_of(paths, "/step", field, layout=layout))
    assert [(step[0], value) for step, value in found.values()] == [(0, 10), (3, 10), (0, 20), (3, 20)]
    assert samples_of(paths, "step", layout=layout).values(field).tolist() == [10, 10, 20, 20]
    assert not caplog.messages


def test_a_field_at_the_root_goes_by_its_name(paths):
    assert samples_of(paths, "step", "/scale", layout=Groups("data")).values("scale").tolist() == [10, 10, 20, 20]


def test_listed_groups_and_paired_files_have_roots_too(paths):
    listed = Samples.from_table({"dataset": ["data/demo_1/step"]}, ".", "/scale", file=paths[1], num_workers=0)
    assert listed[0][1] == 20
    assert samples_of(paths[0], Field("/scale", file=paths[1]), layout=Groups("data"))[0] == (20,)


@pytest.mark.parametrize("arguments", [{}, {"attribute": "rate"}])
def test_where_both_have_it_the_group_wins_with_one_warning(paths, caplog, arguments):
    with h5py.File(paths[0], "a") as file:
        file["data/demo_1/scale"] = file["data/demo_1"].attrs["rate"] = 7
    rooted, own, roots = ("/", ".", "../..") if arguments else ("/scale", "scale", "../../scale")
    samples = samples_of(paths, "step", Field(rooted, **arguments), layout=Groups("data"))
    assert samples.values(Field(rooted, **arguments)).tolist() == [10, 7, 20, 20]
    assert samples.values(Field(own, missing=0, **arguments)).tolist() == [0, 7, 0, 0]
    assert samples.values(Field(roots, **arguments)).tolist() == [10, 10, 20, 20]
    (warning,) = caplog.messages
    assert all(repr(words) in warning for words in ("data/demo_1", own, roots))


@pytest.mark.parametrize("path", ["/scale", "../scale"])
def test_a_dataset_among_the_children_of_the_root_is_no_sample(tmp_path, path):
    samples = samples_of(write(tmp_path / "a.h5", p__x=1, q__x=2, scale=5), "x", path, layout=Groups())
    assert (samples.ids, list(samples)) == (["p", "q"], [(1, 5), (2, 5)])


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("scale", "root does. For that one, pass '/scale'"),
        (Field(attribute="rate"), r"root does. For that one, pass Field\('/', attribute='rate'\)"),
        ("/scales", "No file has a dataset 'scales'"),
    ],
)
def test_the_error_says_what_the_root_has(paths, field, words):
    with pytest.raises(ConfigError, match=words):
        samples_of(paths, "step", field, layout=Groups("data"))


def test_the_commands_read_from_the_root(tmp_path, paths, capfd):
    flags = "--inputs", "step", "--outputs", "/scale", "--groups", "data", "--workers", 0
    command(capfd, "check", *paths, *flags)
    command(capfd, "repack", *paths, *flags, "--output", tmp_path / "out")
    assert sorted(samples_of(tmp_path / "out", "step").values("scale")) == [10, 10, 20, 20]
