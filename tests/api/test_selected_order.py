"""`arrays` and `predict` give the samples in the order of their ids."""

import numpy as np
import pytest

from serving import Served
from support import SMALL_BUFFER, STORAGES, labels, loader_of, recipe, samples_of, write, write_cohort, write_shards
from tensorgen import Field, Samples

CHOSEN = (np.arange(60) * 37 % 100).tolist()


class Identity:
    def predict_on_batch(self, x):
        return x.copy()


@pytest.mark.parametrize("storage", ["contiguous", "blocks"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_arrays_follow_the_selection(tmp_path, storage, shuffle):
    samples = samples_of(write_shards(tmp_path, **STORAGES[storage])).select(CHOSEN)
    ids, batch = loader_of(samples, batch_size=8, shuffle=shuffle, shuffle_buffer=SMALL_BUFFER).arrays()
    assert (ids, labels([batch])) == (samples.ids, CHOSEN)


def test_a_client_gets_the_order_that_its_server_has_selected(shards, tmp_path):
    source = recipe(tmp_path, f"return Samples('shards', num_workers=0).select({CHOSEN})")
    with Served(tmp_path, source, workers=0) as server, server.loader() as client:
        assert labels([client.arrays()[1]]) == CHOSEN


def test_samples_that_fail_leave_the_others_in_order(shards):
    samples = samples_of(shards, "x", Field("y", validate=lambda y: y % 2)).select(CHOSEN)
    batch = loader_of(samples, batch_size=8, on_error="skip", max_errors=None).arrays()[1]
    assert labels([batch]) == [number for number in CHOSEN if number % 2]


def test_predictions_follow_the_selection_and_unlabelled_samples_come_last(tmp_path):
    pytest.importorskip("keras")
    from tensorgen import predict

    write_cohort(tmp_path, 6)
    write(tmp_path / "1001.h5", x=np.full((4, 6), -1, "f4"))
    samples = samples_of(tmp_path, "x", "y", on_error="skip").select(ids=["1004", "1001", "1000", "1005"])
    ids, predictions, targets = predict(Identity(), loader_of(samples, batch_size=2, on_error="skip"), targets=True)
    assert ids == [*samples.ids, "1001"] == ["1004", "1000", "1005", "1001"]
    assert (predictions[:, 0, 0].tolist(), targets.tolist()) == ([96, 0, 120, -1], [4, 0, 5, None])


def test_rows_that_are_not_samples_stay_in_file_order_with_a_warning(shards, caplog):
    loader = loader_of(samples_of(shards).select([7, 1]), batch_transform=lambda b, rng: (b[0].ravel(), b[1]))
    ids, (_, y) = loader.arrays()
    assert (ids, y.tolist()) == (["s0:1", "s0:7"], [1, 7])
    assert "in file order" in caplog.text


def test_a_mix_gives_each_sample_once_in_file_order(shards):
    samples = samples_of(shards)
    assert labels([loader_of(Samples.mix([samples.select([9, 3]), samples.select([1])])).arrays()[1]]) == [3, 9, 1]


@pytest.mark.parametrize(
    ("made", "is_numbered"),
    [
        (lambda y: np.arange(len(y)).repeat(2), True),
        (np.argsort, True),
        (lambda y: 2 * np.arange(len(y)), True),
        (lambda y: y % 3, False),
        (np.copy, False),
    ],
)
def test_joining_what_a_batch_transform_has_numbered_is_warned_of(shards, caplog, made, is_numbered):
    loader_of(shards, batch_transform=lambda batch, rng: (batch[0], made(batch[1]))).arrays()
    assert ("batch[1] counts from 0 in each batch" in caplog.text) == is_numbered
