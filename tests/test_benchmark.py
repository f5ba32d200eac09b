"""The benchmark runs, its check refuses a wrong epoch, and its peers deliver what tensorgen does."""

import os
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest

from support import ROOT

sys.path.append(str(ROOT / "scripts"))
pytest.importorskip("simplejpeg")
pytest.importorskip("hdf5plugin")

from bench import peers, tables
from bench.check import PLAIN
from bench.contest import Contender, Result
from bench.ours import loader_for
from bench.peers.around_h5py import H5pyBatches
from bench.timing import Rate, first_epoch_rate, timed_epoch
from bench.workloads import WORKLOADS, Reads
from bench.workloads.images import CROP, DEVIATION, MEAN, Augment, Standardize

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the benchmark needs Linux")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmark")


def assert_crops_of_stored(paths, images, labels):
    stored = []
    for path in paths:
        with h5py.File(path, "r") as file:
            stored.extend(file["x"][()])
    assert (images.dtype, images.shape[1:]) == (np.float32, (CROP, CROP, 3))
    draws = set()
    for image, label in zip(np.rint(images * DEVIATION + MEAN), labels, strict=True):
        crops = np.lib.stride_tricks.sliding_window_view(stored[label], image.shape)[:, :, 0]
        matches = np.argwhere((np.stack([crops, crops[:, :, :, ::-1]]) == image).all(axis=(3, 4, 5)))
        assert len(matches) == 1
        draws.add(tuple(matches[0]))
    assert len(draws) > 1


def assert_as_the_peer_gives(workload, paths, batches, read):
    """Each batch of an epoch has the arrays that `read` gives for its samples, apart from random draws."""
    check = workload.check(paths)
    timed_epoch(lambda: batches, np.arange(workload.samples), check)
    for inputs, outputs in batches:
        numbers, _ = check.take(inputs, outputs)
        found = [np.asarray(array)[np.argsort(numbers)] for array in (*inputs, outputs)]
        peer_inputs, peer_outputs = read(sorted(numbers.tolist()))
        expected = [*peer_inputs, peer_outputs]
        assert [(array.dtype, array.shape) for array in found] == [(array.dtype, array.shape) for array in expected]
        if isinstance(workload, Augment):
            assert_crops_of_stored(paths, *found)
            assert_crops_of_stored(paths, *expected)
            continue
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 if isinstance(workload, Standardize) else 0)


@pytest.mark.parametrize("name", WORKLOADS)
def test_tensorgen_and_the_peer_give_the_same_arrays(name, data):
    workload = WORKLOADS[name].shrunk()
    if not workload.is_supported():
        pytest.skip(f"tensorgen has no {workload.needs!r}")
    paths = workload.paths(data)
    with loader_for(workload, paths, num_workers=0, shuffle=workload.ways != (Reads.RUNS,)) as loader:
        batches = list(loader)
    for way in workload.ways:
        assert_as_the_peer_gives(workload, paths, batches, H5pyBatches(workload, paths, way))


@pytest.mark.parametrize("name", ["ops", "standardize"])
def test_tuned_numpy_gives_the_same_arrays(name, data):
    workload = WORKLOADS[name].shrunk()
    paths = workload.paths(data)
    for way in workload.ways:
        batches = [H5pyBatches(workload, paths, way, tuned=True)(range(workload.samples))]
        assert_as_the_peer_gives(workload, paths, batches, H5pyBatches(workload, paths, way))


@pytest.mark.parametrize("name", ["rows", "ops", "decoded"])
@pytest.mark.parametrize("peer", ["tf.data", "LitData"])
def test_a_peer_on_converted_files_gives_the_same_arrays_in_a_new_order_each_epoch(peer, name, data, monkeypatch):
    if not peers.is_installed(peer):
        pytest.skip(f"{peer} is not installed")
    monkeypatch.setenv("LITDATA_DISABLE_VERSION_CHECK", "1")
    workload = WORKLOADS[name].shrunk()
    paths = workload.paths(data)
    epochs = peers.PEERS[peer].trial(workload, paths, Reads.SORTED, 0).start()
    first, second = list(epochs()), list(epochs())
    assert first[0][1].tolist() != second[0][1].tolist()
    assert_as_the_peer_gives(workload, paths, second, H5pyBatches(workload, paths, Reads.SORTED))


def test_an_epoch_that_is_not_whole_is_refused():
    def epoch(x, y):
        return timed_epoch(lambda: [([np.array(x)], np.array(y))], np.arange(3))

    assert epoch([2, 0, 1], [2, 0, 1]) > 0
    for x, y in ([0, 1], [0, 1]), ([0, 1, 1], [0, 1, 1]), ([0, 1, 2], [0, 2, 1]), ([0, 1, np.nan], [0, 1, 2]):
        with pytest.raises(AssertionError, match="not whole"):
            epoch(x, y)


def test_an_epoch_that_ignores_the_weights_is_refused():
    workload = WORKLOADS["weighted"]
    numbers = np.arange(workload.samples)
    with pytest.raises(AssertionError, match="not even"):
        workload.check([]).verify([(numbers, numbers % 256)], numbers)


@pytest.mark.parametrize("name", WORKLOADS)
def test_data_with_the_label_of_its_neighbour_is_refused(name, data):
    workload = WORKLOADS[name].shrunk()
    paths = workload.paths(data)
    inputs, outputs = H5pyBatches(workload, paths, workload.ways[0])(range(2))
    timed_epoch(lambda: [(inputs, outputs)], np.arange(2), workload.check(paths))
    with pytest.raises(AssertionError, match="came with other data"):
        timed_epoch(lambda: [(inputs, outputs[::-1])], np.arange(2), workload.check(paths))


def test_a_cold_epoch_counts_its_start_once_however_much_of_it_is_read(monkeypatch):
    def start():
        return lambda: [([np.array([number])], np.array([number])) for number in range(3)]

    # The first batch comes after 10 s, and each other after 1 s more.
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", iter([0, 10, 11, 12]).__next__)
        rate = first_epoch_rate(start, np.arange(3), 11, PLAIN)
    assert rate.median == 11 / 20


def test_the_tables_say_which_floors_are_met(capsys):
    def at(rate):
        return Contender("other", lambda: Rate([rate])).run()

    results = [
        Result(WORKLOADS["decoded"], at(300), at(100), further_peers={"tf.data": at(400), "LitData": None}),
        Result(WORKLOADS["images"], at(80), at(10), limit=at(100)),
    ]
    tables.print_comparisons(results, cold=False)
    assert {
        "| decoded | 300 ±0% | 100 ±0% (other) | 3.00x | 3x | yes |",
        "| images | 80 ±0% | 100 ±0% | 80.0% | 85% | **no** |",
        "| decoded | 300 ±0% | tf.data | 400 ±0% | 0.75x | 1x | **no** |",
        "| decoded | 300 ±0% | LitData | skipped |  | 1x |  |",
    } <= set(capsys.readouterr().out.splitlines())


@pytest.mark.slow
def test_the_benchmark_of_object_stores_runs():
    pytest.importorskip("obstore")
    command = [sys.executable, ROOT / "scripts" / "benchmark.py", "--tiny", "store"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("requests a sample") == result.stdout.count("the first batch within") == 2


@pytest.mark.slow
def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "scripts" / "benchmark.py", "--tiny", "images", "jets", "dataset"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (result.stdout.count("\n| images | "), result.stdout.count("\n| jets | ")) == (2, 1)
    assert result.stdout.count("times an h5py Dataset") == 9
