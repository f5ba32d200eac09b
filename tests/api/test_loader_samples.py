"""`loader.samples`, and the figures that it gives."""

import numpy as np

from support import as_bytes, loader_of, samples_of
from tensorgen import Field, Loader

X = Field("x", standardize=True)


def test_a_loader_of_paths_has_the_samples_and_figures_of_its_batches(shards):
    with loader_of(shards, X, "y") as loader:
        ids, (x, _) = loader.arrays()
    samples = loader.samples
    assert samples is loader.samples
    assert (samples.ids, samples.figures) == (ids, samples_of(shards, X, "y").figures)
    np.testing.assert_array_equal(samples[7][0], x[7])
    test = loader_of(samples_of(shards[0], X, "y", figures=samples.figures))
    np.testing.assert_array_equal(test.arrays()[1][0], x[:40])


def test_a_loader_gives_back_the_samples_that_it_was_given(shards):
    samples = samples_of(shards).select(slice(10))
    assert loader_of(samples, rank=1, world_size=2).samples is samples


def test_the_samples_of_a_loader_make_another_with_the_same_batches(shards):
    loader = loader_of(shards, X, "y", shuffle=True)
    assert as_bytes(loader_of(loader.samples, shuffle=True)) == as_bytes(loader)


def test_three_loaders_have_their_own_samples_and_the_figures_of_training(shards):
    train, valid, test = (loader.samples for loader in Loader.train_valid_test(shards, X, "y", num_workers=0))
    assert (len(train), len({*train.ids, *valid.ids, *test.ids})) == (70, 100)
    assert train.figures == valid.figures == test.figures != samples_of(shards, X, "y").figures
