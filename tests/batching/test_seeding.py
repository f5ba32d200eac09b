"""The quick seeding of users' functions gives what NumPy's and Python's own seeding does."""

import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest

from support import loader_of
from tensorgen.batching.numpy_seeder import NumpySeeder
from tensorgen.batching.seeding import RngKeys
from tensorgen.order.seeds import RngDomain, seed_for

NO_GENERATORS = SimpleNamespace(torch_generator=None, at=lambda site: None)
KEYS = np.random.default_rng(0).integers(0, 2**32, (70, 4), np.uint32)


@pytest.mark.parametrize("seed", [0, 2**32, 2**130 + 5])
@pytest.mark.parametrize("samples", [[0, 7, 2**32 - 1], [3, 2**40]])
def test_each_generator_has_the_seed_of_its_sample(seed, samples):
    seeds = RngKeys(seed, 2, NO_GENERATORS, np.array(samples)).seeds_in_epoch(RngDomain.AUGMENT, 1)
    for row, sample in enumerate(samples):
        sequence = seed_for(seed, RngDomain.AUGMENT, 2, sample, 1)
        words = sequence.generate_state(16)
        assert seeds.seeded(row).random() == np.random.default_rng(sequence).random()
        assert np.random.random() == np.random.RandomState(words[8:12]).random()
        assert random.random() == random.Random(int.from_bytes(words[12:].tobytes(), "little")).random()


def test_a_generator_spawns_and_pickles_as_any_other():
    rng = RngKeys(5, 0, NO_GENERATORS, np.array([9])).seeds_in_epoch(RngDomain.TRANSFORM).seeded(0)
    plain = np.random.default_rng(seed_for(5, RngDomain.TRANSFORM, 0, 9))
    assert isinstance(rng.bit_generator.seed_seq, np.random.SeedSequence)
    assert [child.random() for child in rng.spawn(2)] == [child.random() for child in plain.spawn(2)]
    copy = pickle.loads(pickle.dumps(rng))
    assert copy.random() == plain.random()
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":  # Before that, no generator is pickled with its seed sequence.
        assert copy.spawn(1)[0].random() == plain.spawn(1)[0].random()


@pytest.mark.parametrize("normal_values", [0, 1, 2, 313])
def test_no_normal_value_is_left_over_from_the_sample_before(normal_values):
    seeder = NumpySeeder(KEYS)
    for row in *range(40), 69, 3:
        seeder.seed(row)
        expected = np.random.RandomState(KEYS[row])
        assert np.random.get_state()[2:] == expected.get_state()[2:]
        assert np.random.randn(normal_values).tolist() == expected.randn(normal_values).tolist()


def test_a_global_generator_of_another_kind_is_seeded_by_numpy():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        NumpySeeder(KEYS).seed(1)
        assert np.random.random() == np.random.Generator(np.random.PCG64(KEYS[1])).random()
    finally:
        np.random.set_bit_generator(usual)


def test_a_function_may_keep_its_generator_and_reuse_its_result(shards):
    kept, result = [], np.zeros(1)

    def keeping(sample, rng):
        kept.append(rng)
        result[:] = sample[1]
        return (result,)

    assert loader_of(shards, transform=keeping).batch(0)[0].ravel().tolist() == list(range(32))
    drawn = loader_of(shards, transform=lambda sample, rng: (rng.random(),)).batch(0)[0]
    assert [rng.random() for rng in kept] == drawn.tolist()
