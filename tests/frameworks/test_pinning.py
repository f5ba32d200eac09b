"""Pinning in a thread, across epochs, and the count of waiting. The CUDA device is simulated."""

import contextlib
import os
import signal
import threading
import weakref
from concurrent.futures import Future
from types import SimpleNamespace as Fake

import pytest

from serving import Served
from support import ROOT, STORAGES, damage_chunk, labels, loader_of, recipe, run_script, wait_for, write_shards
from tensorgen import ConfigError, DataError
from tensorgen.pipeline import epochs
from tensorgen.testing import assert_batches_equal, simulated_gpus, to_numpy

torch = pytest.importorskip("torch")

SHUFFLED = {"shuffle": True, "batch_size": 16}


class SimulatedCuda:
    """PyTorch's CUDA calls. As in PyTorch, each thread has its own current device and stream."""

    def __init__(self, monkeypatch):
        self.pinned, self.copies, self.used, self.threads = [], [], [], set()
        self.before_pin = lambda tensor: None
        self._current = current = threading.local()
        training = Fake(wait_event=lambda event: self.used.append(("wait", event)))
        side = Fake(name="side", record_event=lambda: len(self.copies) - 1)
        monkeypatch.setattr(torch.cuda, "Stream", lambda target: side)
        monkeypatch.setattr(torch.cuda, "set_device", lambda target: setattr(current, "device", target))
        monkeypatch.setattr(torch.cuda, "stream", self._stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda target: training)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor))
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, target, **how: self._to(tensor, target, **how))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, used: self.used.append(("keep", used is training)))

    @contextlib.contextmanager
    def _stream(self, stream):
        self._current.stream = stream.name
        yield
        del self._current.stream

    def _pin(self, tensor):
        self.threads.add(threading.current_thread())
        self.before_pin(tensor)
        self.pinned.append(tensor.flatten()[0].item())
        copy = tensor.clone()
        copy.pinned_on = self._current.device
        return copy

    def _to(self, tensor, target, non_blocking=False):
        self.copies.append((tensor.pinned_on, target, self._current.stream, non_blocking))
        return tensor.clone()

    def wait_until_no_thread_is_left(self):
        wait_for(lambda: all(thread.name != "tensorgen-pin" for thread in threading.enumerate()))


@pytest.fixture
def cuda(monkeypatch):
    simulated = SimulatedCuda(monkeypatch)
    with simulated_gpus(2):
        yield simulated
    simulated.wait_until_no_thread_is_left()


@pytest.fixture
def clock(monkeypatch):
    """A simulated clock for the count of waiting, which stands still unless a test moves it."""
    simulated = Fake(now=0, perf_counter=lambda: simulated.now)
    monkeypatch.setattr(epochs, "time", simulated)
    return simulated


def numbers(paths, **arguments):
    return loader_of(paths, "y", **{"layout": "rows", "batch_size": 25} | arguments)


def test_a_thread_pins_the_next_batch_during_the_step_and_copies_it_on_a_side_stream(shards, cuda):
    step_has_begun = threading.Event()
    cuda.before_pin = lambda tensor: tensor[0] == 0 or step_has_begun.wait(30)
    batches = iter(numbers(shards).to_torch("gpu:1"))
    assert (next(batches)[0][0], cuda.pinned) == (0, [0])
    step_has_begun.set()
    wait_for(lambda: cuda.pinned == [0, 25])
    assert next(batches)[0][0] == 25
    assert cuda.used == [("wait", 0), ("keep", True), ("wait", 1), ("keep", True)]
    assert set(cuda.copies) == {("cuda:1", "cuda:1", "side", True)}
    assert threading.current_thread() not in cuda.threads


def test_no_call_touches_another_gpu_even_in_a_thread_that_is_started_again(shards, cuda, monkeypatch):
    named = []
    for name in "Stream", "set_device", "current_stream":
        call = getattr(torch.cuda, name)
        monkeypatch.setattr(torch.cuda, name, lambda target, call=call: named.append(target) or call(target))
    batches = numbers(shards).to_torch("gpu:1")
    for _ in range(2):
        list(batches)
        cuda.wait_until_no_thread_is_left()
    assert len(cuda.threads) > 1
    assert {*named, *(device for copy in cuda.copies for device in copy[:2])} == {"cuda:1"}


@pytest.mark.parametrize("batch_size", [25, 100])
def test_an_epochs_first_batch_is_pinned_before_it_begins_and_only_once(shards, cuda, batch_size):
    loader = numbers(shards, batch_size=batch_size)
    for epoch in range(3):
        loader.set_epoch(epoch)
        list(loader.to_torch("gpu"))
        cuda.wait_until_no_thread_is_left()
        assert cuda.pinned == [*range(0, 100, batch_size)] * (epoch + 1) + [0]
        assert (loader.stats.epoch, loader.stats.samples, loader.state_dict()["batch"]) == (epoch, 100, 0)


def break_off(loader, batches):
    next(iter(batches))


def set_epoch_in_an_epoch(loader, batches):
    for _ in batches:
        loader.set_epoch(7)


def load_another_seed(loader, batches):
    state = loader.state_dict()
    loader.load_state_dict(state | {"settings": state["settings"] | {"seed": 99}})


@pytest.mark.parametrize(
    "between",
    [
        lambda loader, batches: None,
        lambda loader, batches: loader.set_epoch(0),
        lambda loader, batches: loader.load_state_dict(loader.state_dict() | {"batch": 3}),
        lambda loader, batches: list(loader),
        lambda loader, batches: [ids[0] for ids, _ in loader.with_ids()],
        lambda loader, batches: [loader.arrays(), *(loader.batch(i, 4) for i in range(4))],
        break_off,
        set_epoch_in_an_epoch,
        load_another_seed,
    ],
)
def test_batches_and_states_are_those_of_plain_iteration_whatever_comes_between_epochs(shards, cuda, between):
    def run(adapt):
        loader = loader_of(shards, seed=None, **SHUFFLED)
        loader.load_state_dict(loader_of(shards, **SHUFFLED).state_dict())
        batches = adapt(loader)
        steps = [(batch, loader.state_dict()) for batch in batches]
        between(loader, batches)
        steps += [(batch, loader.state_dict()) for _ in range(2) for batch in batches]
        return zip(*steps, strict=True)

    found, states = run(lambda loader: loader.to_torch("gpu"))
    expected, expected_states = run(lambda loader: loader)
    assert_batches_equal(list(found), list(expected))
    assert states == expected_states


@pytest.mark.parametrize("device", [None, "cpu", "gpu:1"])
def test_any_kind_of_iteration_takes_the_early_batch_without_making_it_again(shards, cuda, device):
    made = []
    loader = numbers(shards, batch_transform=lambda batch, rng: made.append(batch[0][0]) or batch)
    list(loader.to_torch("gpu:0"))
    (first,), *_ = loader if device is None else loader.to_torch(device)
    assert (first.tolist(), made[:8]) == ([*range(25)], [0, 25, 50, 75] * 2)
    assert sum(target == "cuda:1" for _, target, *_ in cuda.copies) >= (4 if device == "gpu:1" else 0)


def test_a_client_of_a_server_pins_across_epochs(shards, cuda, tmp_path):
    with (
        Served(tmp_path, recipe(tmp_path, "return Samples('shards', num_workers=0)")) as served,
        served.loader() as loader,
    ):
        expected = [labels(loader) for _ in range(3)]
        loader.set_epoch(0)
        assert [labels(to_numpy(list(loader.to_torch("gpu")))) for _ in range(3)] == expected
        cuda.wait_until_no_thread_is_left()
        assert len(cuda.pinned) == 2 * (3 * len(loader) + 1)


def test_a_file_that_changes_between_epochs_is_an_error_though_its_batches_were_prefetched(shards, cuda):
    with loader_of(shards, batch_size=10, num_workers=1, batch_transform=lambda batch, rng: batch) as loader:
        batches = loader.to_torch("gpu")
        list(batches)
        loader.batch(9)  # The one worker makes this after those that are prefetched.
        os.utime(shards[1], ns=(1, 1))
        with pytest.raises(DataError, match="since it was scanned"):
            list(batches)


def test_an_error_in_the_next_epochs_first_batch_comes_in_that_epoch(tmp_path, cuda):
    paths = write_shards(tmp_path, **STORAGES["row chunks"])
    damage_chunk(paths[0], "x", (0, 0, 0))
    loader = loader_of(paths, batch_size=25)
    loader.load_state_dict(loader.state_dict() | {"batch": 1})
    batches = loader.to_torch("gpu")
    assert labels(to_numpy(list(batches))) == list(range(25, 100))
    with pytest.raises(DataError, match="'s0:0'"):
        next(iter(batches))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failed_or_interrupted_pin_is_raised_when_its_batch_is_due_and_not_counted(shards, cuda, error):
    due, raised = threading.Event(), threading.Event()

    def fail(tensor):
        if tensor[0] == 50 and not raised.is_set():
            if error is MemoryError:
                raise MemoryError
            due.wait(30)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            raised.wait(30)

    def train():
        for (y,) in batches:
            if y[0] == 25:
                due.set()

    cuda.before_pin = fail
    loader = numbers(shards)
    batches = loader.to_torch("gpu")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(error):
        train()
    signal.signal(signal.SIGINT, previous)
    raised.set()
    loader.load_state_dict(loader.state_dict())
    assert [y[0] for (y,) in batches] == [50, 75]


def test_closing_during_a_pin_is_safe_and_leaves_no_thread(shards, cuda):
    closed = threading.Event()
    cuda.before_pin = lambda tensor: tensor[0] == 0 or closed.wait(30)
    with numbers(shards, num_workers=1) as loader:
        batches = iter(loader.to_torch("gpu"))
        next(batches)
    closed.set()
    cuda.wait_until_no_thread_is_left()
    assert cuda.pinned == [0, 25]
    with pytest.raises(ConfigError, match="closed"):
        next(batches)


def test_the_early_batch_does_not_keep_a_loader_alive(shards, cuda):
    loader = numbers(shards)
    list(loader.to_torch("gpu"))
    reference = weakref.ref(loader)
    del loader
    assert reference() is None


def test_a_call_that_never_returns_does_not_keep_the_process_from_exiting(tmp_path):
    source = """
        import threading
        from tensorgen.frameworks import background
        background._EXIT_SECONDS = 0.01
        background.BackgroundThread("stuck").submit(threading.Event().wait)
        """
    assert run_script(tmp_path, source, {"PYTHONPATH": str(ROOT)}) == ("", "")


def test_waiting_counts_each_fetch_and_pin_in_the_epoch_that_waited_and_never_the_step(
    shards, cuda, clock, monkeypatch
):
    def taking(seconds, function):
        def slow(*arguments):
            clock.now += seconds
            return function(*arguments)

        return slow

    monkeypatch.setattr(Future, "result", taking(10, Future.result))
    loader = numbers(shards, batch_transform=taking(1, lambda batch, rng: batch))
    waits = []
    for _ in range(2):
        for _ in loader.to_torch("gpu"):
            clock.now += 1000
        waits.append(loader.stats.wait_seconds)
    assert waits == [4 * 10 + 5, 4 * 10 + 4]


def test_waiting_counts_starting_and_finishing_a_copy_in_jax(shards, clock, monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(jax, "device_put", lambda values, sharding: setattr(clock, "now", clock.now + 1))
    monkeypatch.setattr(jax, "block_until_ready", lambda batch: setattr(clock, "now", clock.now + 10))
    loader = numbers(shards)
    for _ in loader.to_jax("cpu"):
        clock.now += 1000
    assert loader.stats.wait_seconds == 4 * 11
