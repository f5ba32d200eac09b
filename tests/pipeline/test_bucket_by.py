"""Loaders with `bucket_by`."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

from support import as_bytes, damage_chunk, documented, loader_of, ragged, samples_of, write
from tensorgen import ConfigError, DataError, Field, Groups, Loader, Samples
from tensorgen.api.field_reader import FieldReader

LENGTHS = np.random.default_rng(0).integers(1, 100, 1200)
ROWS = [np.full(length, number + 1, "i4") for number, length in enumerate(LENGTHS)]
TOKENS = Field("tokens", shape=(None,))
SPLIT = Field("flat", row_splits="splits", shape=(None,))
SHUFFLED = {"shuffle": True, "batch_size": 8}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Each row holds its own number, from 1, as often as it is long. `dense` has those rows padded, in blocks."""
    dense = np.array([np.pad(row, (0, 100 - len(row))) for row in ROWS])
    return write(
        tmp_path_factory.mktemp("buckets") / "text.h5",
        tokens=ragged(ROWS),
        flat=np.concatenate(ROWS),
        splits=np.cumsum([0, *LENGTHS]),
        dense=(dense, {"chunks": (4, 100), "compression": "gzip"}),
        length=LENGTHS,
        label=np.arange(len(ROWS)) % 3 // 2,
        name=np.array([b"a"] * len(ROWS)),
    )


def numbers(batches):
    """The numbers of each batch's samples, having checked their rows."""
    found = [x[:, 0] - 1 for x, *_ in batches]
    for (x, *_), rows in zip(batches, found, strict=True):
        np.testing.assert_array_equal((x > 0).sum(axis=1), LENGTHS[rows])
    return found


def padding(batches):
    return 1 - sum(LENGTHS[rows].sum() for rows in batches) / sum(LENGTHS[rows].max() * len(rows) for rows in batches)


def epoch(*source, **arguments):
    with loader_of(*source, **SHUFFLED | arguments) as loader:
        return numbers(list(loader))


def test_the_documented_loader_pads_little_and_gives_each_sample_once(path, monkeypatch, caplog):
    monkeypatch.chdir(path.parent)
    with documented("how-to/variable-length.md", "Variable-length")["loader"] as loader:
        batches = [(x, y) for (x, _), y in loader]
    assert np.mean(np.concatenate([x.ravel() for x, _ in batches]) == 0) < 0.1
    assert sorted(np.concatenate(numbers(batches))) == list(range(1200))
    assert not caplog.records


@pytest.mark.parametrize("by", ["length", "size", Field(table={"n": LENGTHS}, column="n", on="row"), SPLIT.lengths()])
def test_a_path_a_key_a_column_and_lengths_give_the_same_batches(path, by):
    def batches(by):
        return [rows.tolist() for rows in epoch(path, TOKENS, {"size": TOKENS.lengths()}, bucket_by=by)]

    assert batches(by) == batches(TOKENS.lengths())


@pytest.mark.parametrize("kind", ["heap", "split", "groups", "cropped", "part"])
def test_lengths_are_what_a_batch_would_have_and_the_values_are_not_read(path, tmp_path, monkeypatch, kind):
    arguments = {"layout": Groups()} if kind == "groups" else {}
    if kind == "groups":
        path = write(tmp_path / "groups.h5", **{f"g{n}__tokens": row for n, row in enumerate(ROWS[:40])})
    fields = {"split": SPLIT, "cropped": Field("tokens", shape=(30,)), "part": Field("tokens", part=np.s_[1::2])}
    lengths = fields.get(kind, TOKENS).lengths()
    samples = samples_of(path, SPLIT if kind == "split" else TOKENS, **arguments).select(np.s_[3::2])
    expected, read, full_pass = samples.values(lengths), [], FieldReader.full_pass

    def watched(self, mixture, *others):
        read.append(str(mixture.specs[0].dtype))
        return full_pass(self, mixture, *others)

    monkeypatch.setattr(FieldReader, "full_pass", watched)
    with loader_of(samples, bucket_by=lengths) as loader:
        np.testing.assert_array_equal(loader._batch_source.runner.plan.order.values, expected)
    assert read == {"heap": ["|V16"], "cropped": ["|V16"], "part": ["int64"]}.get(kind, [])


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_chunks_are_decoded_once_and_any_step_resumes(path, shuffle, workers, caplog):
    arguments = SHUFFLED | {"bucket_by": "length", "shuffle_buffer": 2 * 300 * 400, "shuffle": shuffle}
    with loader_of(path, "dense", num_workers=workers, **arguments) as loader:
        states, batches = zip(*((loader.state_dict(), batch) for batch in loader), strict=True)
        assert loader.stats.chunks_decoded <= 300 * (1.3 if workers else 1)  # Workers begin the next epoch.
        assert padding(numbers(batches)) < 0.1
        assert sorted(np.concatenate(numbers(batches))) == list(range(1200))
        assert (as_bytes(loader) == as_bytes(batches)) != shuffle
    with loader_of(path, "dense", **arguments) as resumed:
        for step in 0, 36, 37, 148:
            resumed.load_state_dict(json.loads(json.dumps(states[step])))
            assert as_bytes(resumed) == as_bytes(batches[step + 1 :])
    assert not caplog.records


def kinds_of_samples(path):
    dense = samples_of(path, "dense")
    return {
        "ragged": lambda: samples_of(path, TOKENS),
        "blocks": lambda: dense,
        "selected": lambda: dense.select(np.s_[::-1]),
        "balanced": lambda: dense.balanced("label"),
        "drawn": lambda: dense.draw(1000),
        "weighted": lambda: dense.draw(weights=1 + 3 * (np.arange(1200) < 100)),
        "short and long": lambda: Samples.mix([dense.select(LENGTHS < 50), samples_of(path, "dense")], [1, 3]),
    }


@pytest.mark.parametrize("kind", ["ragged", "blocks", "selected", "balanced", "drawn", "weighted", "short and long"])
def test_another_batch_size_or_world_size_loses_nothing_and_stays_bucketed(path, kind):
    samples = kinds_of_samples(path)[kind]()
    shared = {"shuffle": True, "shuffle_buffer": 2 * 500 * 400}

    def run(state, batch_size, world_size, steps=None, by="length"):
        by_rank = []
        for rank in range(world_size):
            sizes = {"batch_size": batch_size, "world_size": world_size, "rank": rank}
            with loader_of(samples, bucket_by=by, **sizes, **shared) as loader:
                if state:
                    loader.load_state_dict(json.loads(json.dumps(state)))
                by_rank.append(numbers(list(itertools.islice(loader, steps))))
                after = loader.state_dict()
        assert len(set(map(len, by_rank))) == 1
        return [rows for batches in by_rank for rows in batches], after

    first, state = run(None, 4, 2, steps=10)
    second, state = run(state, 3, 3, steps=10)
    rest, _ = run(state, 7, 1)
    assert Counter(np.concatenate(first + second + rest)) == Counter(np.concatenate(run(None, 4, 2, by=None)[0]))
    assert max(map(padding, (first, second, rest))) < 0.13


def test_a_state_is_refused_without_bucket_by_or_with_other_values(path):
    with loader_of(path, TOKENS, bucket_by="length") as loader:
        state = loader.state_dict()
    for by in None, "label":
        with loader_of(path, TOKENS, bucket_by=by) as other, pytest.raises(ConfigError, match="values of bucket_by"):
            other.load_state_dict(state)


def test_a_state_that_left_a_file_out_resumes_once_that_is_mended(tmp_path):
    paths = [write(tmp_path / f"{n}.h5", tokens=ragged(ROWS[50 * n : 50 * n + 50])) for n in range(3)]
    sound = paths[0].read_bytes()
    paths[0].write_text("no HDF5")
    arguments = SHUFFLED | {"bucket_by": TOKENS.lengths(), "on_error": "skip", "layout": "rows"}
    with loader_of(paths, TOKENS, **arguments) as loader:
        state, expected = loader.state_dict(), as_bytes(loader)
    paths[0].write_bytes(sound)
    with loader_of(paths, TOKENS, **arguments) as loader:
        loader.load_state_dict(state)
        assert as_bytes(loader) == expected


def test_the_cache_changes_no_batch_and_arrays_keeps_its_order(path):
    arguments = SHUFFLED | {"bucket_by": TOKENS.lengths()}
    with (
        loader_of(path, TOKENS, cache_size="1MB", **arguments) as cached,
        loader_of(path, TOKENS, **arguments) as plain,
    ):
        assert [as_bytes(cached) for _ in range(2)] == [as_bytes(plain) for _ in range(2)]
        ids, whole = cached.arrays()
        assert (ids, numbers([whole])[0].tolist()) == (cached.samples.ids, list(range(1200)))


def test_all_three_of_train_valid_test_are_bucketed(path):
    arguments = {"bucket_by": TOKENS.lengths(), "batch_size": 4, "num_workers": 0}
    for loader in Loader.train_valid_test(path, TOKENS, **arguments):
        with loader:
            assert padding(numbers(list(loader))) < 0.1


def test_a_value_that_cannot_be_read_follows_on_error(tmp_path, caplog):
    path = write(tmp_path / "a.h5", tokens=ragged(ROWS[:80]), n=(LENGTHS[:80], {"chunks": (4,), "fletcher32": True}))
    damage_chunk(path, "n", (8,))
    with pytest.raises(DataError, match="a:8"):
        loader_of(path, TOKENS, bucket_by="n")
    assert sorted(np.concatenate(epoch(path, TOKENS, bucket_by="n", on_error="skip"))) == list(range(80))
    assert "4 samples have no value for bucket_by" in caplog.text


def test_a_damaged_heap_fails_only_when_its_samples_come(tmp_path):
    path = write(tmp_path / "a.h5", tokens=ragged(ROWS[:200]))
    path.write_bytes(b"XXXX".join(path.read_bytes().rsplit(b"GCOL", 1)))
    with loader_of(path, TOKENS, bucket_by=TOKENS.lengths()) as loader, pytest.raises(DataError, match="heap"):
        list(loader)


def test_a_shuffle_buffer_that_holds_few_batches_draws_a_warning(path, caplog):
    loader_of(path, "dense", bucket_by="length", shuffle=True, shuffle_buffer=2 * 150 * 400).close()
    assert ["bucket_by will do little" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("by", "message"),
    [
        (TOKENS, r"lengths\(\)"),
        ("dense", r"lengths\(\)"),
        ("name", "classes="),
        (len, "a dataset's path or a Field"),
        (LENGTHS, "a dataset's path or a Field"),
        ("lenght", "lenght"),
    ],
)
def test_what_is_not_a_number_for_each_sample_is_refused(path, by, message, on_error):
    with pytest.raises(ConfigError, match=message):
        loader_of(path, TOKENS, bucket_by=by, on_error=on_error)
