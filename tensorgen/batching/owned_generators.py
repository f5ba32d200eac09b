"""Seeding the generators that users' functions own, which would otherwise replay the same draws in every worker."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import pickle
import random
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorgen.batching.reachable import find_reachable
from tensorgen.order.seeds import RngDomain
from tensorgen.plan.job_spec import JobSpec

#: A place where a function is called: what its randomness is for, and its leaf or its source, or else 0.
CallSite = tuple[RngDomain, int]


class OwnedGenerators:
    """The generators that the function at one call site can reach, each with the key that tells it from the others."""

    def __init__(self) -> None:
        self._keyed: list[tuple[Any, bytes]] = []
        self._first_states: list[Any] = []
        #: Whether the function has had its first call in this process.
        self.is_set_up = False

    def add(self, generator: Any, key: bytes) -> None:
        self._keyed.append((generator, key))
        self._first_states.append(_state(generator))

    def reset(self) -> None:
        """Put each generator in the state that the user gave it."""
        for (generator, _), state in zip(self._keyed, self._first_states, strict=True):
            _set_state(generator, state)

    def seed(self, sample_key: bytes) -> None:
        for generator, key in self._keyed:
            _seed(generator, hashlib.sha256(sample_key + key).digest())


class JobGenerators:
    """All the generators that a job's functions can reach, by call site. Each process finds its own.

    Generators that begin in one state get one key, since the user has meant them to draw alike, as for an image and its
    mask. One generator that several call sites share gets another key at each.
    """

    def __init__(self, job_spec: JobSpec, *, isolated: bool) -> None:
        self._by_site: dict[CallSite, OwnedGenerators] = {}
        self._generators: dict[int, Any] = {}
        states: dict[bytes, int] = {}
        uses: Counter[int] = Counter()
        uses_torch = False
        for site, functions in _functions_by_site(job_spec).items():
            reachable = find_reachable(functions)
            uses_torch |= reachable.uses_torch
            for generator in reachable.generators:
                state = _state(generator)
                state = state.numpy().tobytes() if hasattr(state, "numpy") else pickle.dumps(state)
                key = f"{states.setdefault(state, len(states))} {uses[id(generator)]}".encode()
                self._by_site.setdefault(site, OwnedGenerators()).add(generator, key)
                self._generators[id(generator)] = generator
                uses[id(generator)] += 1
        if uses_torch:  # A function that imports it when first called would get no seed for that call.
            with contextlib.suppress(ImportError):
                importlib.import_module("torch")
        # In the trainer's process it may be drawing for the model, so it is left alone unless a function needs it.
        torch = sys.modules.get("torch") if uses_torch or isolated else None
        #: PyTorch's global generator, if it is in use.
        self.torch_generator: Any = getattr(torch, "default_generator", None)

    def at(self, site: CallSite) -> OwnedGenerators | None:
        return self._by_site.get(site)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put all these generators and the global ones back afterwards, for work in the trainer's process."""
        generators = [np.random, random, *self._generators.values()]
        if self.torch_generator is not None:
            generators.append(self.torch_generator)
        states = list(map(_state, generators))
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                _set_state(generator, state)


def _functions_by_site(job_spec: JobSpec) -> dict[CallSite, list[Any]]:
    """The user's functions. In a mix, a call site has those of every sample set."""
    sites: list[tuple[CallSite, Any]] = [
        ((RngDomain.TRANSFORM, 0), job_spec.settings.transform),
        ((RngDomain.BATCH_TRANSFORM, 0), job_spec.settings.batch_transform),
        ((RngDomain.COLLATE, 0), job_spec.settings.collate_fn),
    ]
    for sample_set in job_spec.mixture.sample_sets:
        for leaf, field in enumerate(sample_set.fields):
            if field.processing.delivers == "values":
                sites.append(((RngDomain.VALIDATE, leaf), field.processing.validate))
                sites += [((RngDomain.AUGMENT, leaf), function) for function in field.processing.augment]
        for source_id in sample_set.used_sources:
            if (read := sample_set.sources[source_id].function) is not None:
                sites.append(((RngDomain.READ, source_id), read.callable))
    by_site: dict[CallSite, list[Any]] = {}
    for site, function in sites:
        if function is not None:
            by_site.setdefault(site, []).append(function)
    return by_site


def _seed(generator: Any, digest: bytes) -> None:
    """Seed any kind of generator from 32 bytes, in place."""
    number = int.from_bytes(digest, "little")
    if isinstance(generator, np.random.PCG64):  # The usual kind, for which this is ten times quicker.
        state = {"state": number >> 128, "inc": number % (1 << 128) | 1}
        generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}  # type: ignore[typeddict-item,unused-ignore]
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(number).state
    elif isinstance(generator, np.random.RandomState):
        if isinstance(generator._bit_generator, np.random.MT19937):
            generator.seed(np.frombuffer(digest, "<u4"))
        else:
            generator.set_state(type(generator._bit_generator)(number).state)  # type: ignore[arg-type,unused-ignore]
    elif isinstance(generator, random.Random):
        generator.seed(number)
    else:
        generator.manual_seed(number >> 192)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if isinstance(generator, np.random.RandomState) or generator is np.random:
        return generator.get_state(legacy=False)
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
