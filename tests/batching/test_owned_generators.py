"""Generators that a function owns are keyed for each sample, and a function that is still unrepeatable is warned of."""

import functools
import itertools
import random
import signal
import sys

import numpy as np
import pytest

from support import epochs, loader_of, run_script
from tensorgen import DataError, Field

MODULE_GENERATOR = np.random.default_rng()


def draw_from_module():
    return MODULE_GENERATOR.random()


class Slotted:
    __slots__ = ("steps",)

    def __init__(self):
        self.steps = [{"python": random.Random()}, functools.partial(np.random.RandomState().normal, 0)]

    def __call__(self):
        return self.steps[0]["python"].gauss(0, 1), self.steps[1](1)


def with_every_kind():
    """A transform whose unseeded generators are in its closure, its defaults, its objects and its module."""
    captured, slotted = np.random.Generator(np.random.Philox()), Slotted()

    def transform(sample, rng, default=np.random.RandomState(np.random.PCG64())):  # noqa: B008
        return (np.array([captured.random(), default.rand(), *slotted(), draw_from_module()]),)

    return transform


def test_each_generator_draws_anew_for_each_sample_and_the_same_in_any_process(shards, caplog):
    here = epochs(shards, transform=with_every_kind())
    assert epochs(shards, transform=with_every_kind(), num_workers=2) == here
    draws = np.concatenate([np.frombuffer(batch[0][2]) for epoch in here for batch in epoch])
    assert len(set(draws.tolist())) == 2 * 100 * 5
    assert not caplog.text


def test_generators_are_put_back_in_the_trainers_process(shards):
    captured = np.random.RandomState(3)
    before = MODULE_GENERATOR.bit_generator.state
    list(loader_of(shards, transform=lambda sample, rng: (captured.rand() + draw_from_module(),)))
    assert (captured.rand(), MODULE_GENERATOR.bit_generator.state) == (np.random.RandomState(3).rand(), before)


def test_generators_that_were_seeded_alike_still_draw_alike_and_a_shared_one_does_not_repeat(shards):
    def adding(generator):
        return Field("y", dtype="f8", augment=lambda y, rng: generator.random())

    shared = random.Random(1)
    fields = [*map(adding, (random.Random(0), random.Random(0), shared, shared))]
    ((image, mask, first, second),) = loader_of(shards, fields, augment=True).batch(0)
    assert image.tolist() == mask.tolist()
    assert len({*image, *first, *second}) == 3 * 32


class Projection:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    @functools.cached_property
    def weights(self):
        return self.generator.random(3)

    def __call__(self, sample, rng):
        return (self.weights,)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_constant_that_is_drawn_on_the_first_call_follows_the_users_seed_in_every_worker(shards, workers):
    with loader_of(shards, transform=Projection(), batch_size=5, num_workers=workers) as loader:
        assert {row.tobytes() for (batch,) in loader for row in batch} == {Projection().weights.tobytes()}


def test_a_method_of_a_global_generator_draws_as_its_module_does(shards):
    python, numpy = random.random, np.random.uniform
    expected = epochs(shards, 1, transform=lambda sample, rng: (random.random(), np.random.uniform()))
    assert epochs(shards, 1, transform=lambda sample, rng: (python(), numpy()), num_workers=1) == expected


def test_a_generator_is_found_in_an_installed_package_and_after_a_long_list(shards, tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    source = "import random\nRNG = random.Random(0)\ndef inner(): return RNG.random()\ndef draw(): return inner()"
    (folder / "installed_steps.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    module, held = __import__("installed_steps"), [[[n] for n in range(250_000)], random.Random(1)]
    first, second = (
        epochs(shards, 1, transform=lambda sample, rng: (module.draw(), held[1].random()), seed=seed, shuffle=False)[0][
            0
        ]
        for seed in (1, 2)
    )
    assert first[0] != second[0]
    assert first[1] != second[1]


def test_read_functions_and_batch_transforms_have_their_generators_keyed(shards):
    def make():
        generator = np.random.default_rng()
        return {
            "inputs": Field(read=lambda file: generator.random()),
            "batch_transform": lambda batch, rng: (batch[0], generator.random(len(batch[0]))),
        }

    assert epochs(shards, **make()) == epochs(shards, **make())


def test_pytorchs_generators_are_seeded_and_put_back(shards):
    torch = pytest.importorskip("torch")
    own, before = torch.Generator(), torch.get_rng_state()

    def transform(sample, rng):
        import torch

        return (np.array([torch.rand(1, dtype=float).item(), torch.rand(1, dtype=float, generator=own).item()]),)

    here = epochs(shards, 1, transform=transform)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(set(np.concatenate([np.frombuffer(batch[0][2]) for batch in here[0]]).tolist())) == 200
    assert epochs(shards, 1, transform=transform, num_workers=1) == here


def counting():
    count = itertools.count()
    return lambda value, rng: (next(count),)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"transform": lambda sample, rng: (np.random.default_rng().random(),), "num_workers": 2}, "transform"),
        ({"batch_transform": counting()}, "batch_transform"),
        ({"inputs": Field("x", augment=lambda x, rng: x + random.SystemRandom().random()), "augment": True}, "augment"),
    ],
)
def test_a_function_that_proves_unrepeatable_is_warned_of_once(shards, caplog, arguments, name):
    epochs(shards, **arguments)
    assert caplog.text.count("gave two different results") == caplog.text.count(f"Your {name}") == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_function_that_exits_fails_its_sample(shards, workers):
    arguments = {"transform": lambda sample, rng: sys.exit(3) if sample[1] == 5 else sample, "num_workers": workers}
    with loader_of(shards, on_error="skip", **arguments) as loader:
        assert sum(len(y) for _, y in loader) == 99
        assert loader.stats.restarts == 0
    with pytest.raises(DataError, match=r"'s0:5'.*raised SystemExit: 3"):
        loader_of(shards, **arguments | {"num_workers": 0}).batch(0)


def test_a_signal_handler_that_exits_within_a_function_still_ends_the_program(shards):
    previous = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(4))
    try:
        with pytest.raises(SystemExit):
            loader_of(shards, transform=lambda *_: signal.raise_signal(signal.SIGUSR2), on_error="skip").batch(0)
    finally:
        signal.signal(signal.SIGUSR2, previous)


def test_a_new_worker_runs_the_code_that_the_loader_began_with(shards, tmp_path):
    (tmp_path / "steps").mkdir()
    (tmp_path / "steps" / "__init__.py").write_text(
        "from steps import version\ndef mark(s, rng):\n    return (version.N,)"
    )
    (tmp_path / "steps" / "version.py").write_text("N = 1")
    source = """
        import os, pathlib, steps, tensorgen
        with tensorgen.Loader("shards", transform=steps.mark, batch_size=1, num_workers=1) as loader:
            versions = set()
            for step, (version,) in enumerate(loader):
                versions.add(version.item())
                if step == 0:
                    pathlib.Path("steps/version.py").write_text("N = 22")
                    os.remove("steps/__init__.py")
                    os.kill(loader.worker_pids[0], 9)
            print(versions, loader.stats.restarts)
    """
    assert run_script(tmp_path, source)[0] == "{1} 1\n"
