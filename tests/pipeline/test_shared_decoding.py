"""What several samples, sources or epochs need is decoded once, where it fits in memory."""

import numpy as np
import pytest

from support import as_bytes, labels, loader_of, ragged, samples_of, write, x_of
from tensorgen import Field, Patches

GZIP = {"compression": "gzip"}


def decoded_in_each_epoch(loader, check):
    counts = []
    with loader:
        for _ in range(2):
            check(list(loader))
            counts.append(loader.stats.chunks_decoded)
    return counts


@pytest.mark.parametrize("workers", [0, 2])
def test_the_classes_of_a_balanced_mix_share_their_decoded_chunks(tmp_path, workers, caplog):
    numbers = np.arange(512)
    path = write(tmp_path / "a.h5", x=(x_of(numbers), GZIP | {"chunks": (16, 4, 6)}), y=numbers, kind=numbers % 50)
    loader = loader_of(samples_of(path, "x", "y").balanced("kind"), shuffle=True, num_workers=workers)
    assert decoded_in_each_epoch(loader, labels) == [32, 0]
    assert not caplog.text


@pytest.fixture
def volume(tmp_path):
    """512 chunks, of 4 MiB in all."""
    return write(tmp_path / "a.h5", x=(x_of(range(64), (128, 128)), GZIP | {"chunks": (8, 16, 16)}))


def patches(path, **arguments):
    return loader_of(path, "x", layout=Patches((32, 32, 32), (16, 16, 16)), batch_size=4, **arguments)


@pytest.mark.parametrize(
    ("arguments", "least", "most"),
    [
        ({"shuffle": True}, 512, 512),
        ({"shuffle": True, "num_workers": 2}, 512, 1024),
        ({"shuffle": True, "shuffle_buffer": "2MiB"}, 1024, 147 * 16 // 2 + 256),
        ({"shuffle": False, "shuffle_buffer": "3MiB"}, 512, 512),
    ],
)
def test_overlapping_patches_share_the_chunks_that_fit(tmp_path, volume, arguments, least, most):
    plain = write(tmp_path / "plain" / "a.h5", x=x_of(range(64), (128, 128)))
    expected = patches(plain, shuffle=arguments["shuffle"])

    def check(batches):
        assert as_bytes(batches) == as_bytes(expected)

    assert least <= decoded_in_each_epoch(patches(volume, **arguments), check)[0] <= most


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("cache_size", "least", "most"), [("1MiB", 0, 0), (20_000, 0.5, 0.9)])
def test_ragged_rows_are_cached_as_far_as_they_fit(tmp_path, workers, cache_size, least, most):
    path = write(tmp_path / "a.h5", x=ragged([np.arange(length, dtype="i4") for length in range(200)]))
    arguments = {"inputs": Field("x", shape=(None,)), "shuffle": True, "batch_size": 8}
    expected, bytes_read = loader_of(path, **arguments), []
    with loader_of(path, **arguments, cache_size=cache_size, num_workers=workers) as loader:
        for _ in range(3):
            assert as_bytes(loader) == as_bytes(expected)
            bytes_read.append(loader.stats.bytes_read)
    assert least <= bytes_read[2] / bytes_read[0] <= most
