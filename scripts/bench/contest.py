"""tensorgen, its peers and the limit on one workload, taking turns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from bench import limit, ours, peers
from bench.timing import Effort, Rate, isolated
from bench.workloads import Reads, Workload


class Contender:
    """A loader or the limit, with its rounds so far."""

    def __init__(self, name: str, one_round: Callable[[], Rate]) -> None:
        self.name = name
        self.rate = Rate([])
        self._one_round = one_round

    def run(self) -> Contender:
        """Adds a round, and prints it."""
        self.rate.rounds.append(self._one_round().median)
        print(f"  {self.name:44}{self.rate.rounds[-1]:>12,.0f}", flush=True)
        return self


@dataclass
class Result:
    """The contenders that ran on a workload. `ours` is None where this tensorgen cannot run it."""

    workload: Workload
    ours: Contender | None = None
    best_peer: Contender | None = None
    limit: Contender | None = None
    #: The workload's further peers by name, with None for one that is not installed.
    further_peers: dict[str, Contender | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Contest:
    """The measurements of one workload. Every round of every contender has a fresh process."""

    workload: Workload
    paths: list[str]
    effort: Effort
    cold: bool = False

    def run(self, *, with_peers: bool, with_limit: bool) -> Result:
        """The first round finds the best peer. In the others, that one takes turns with the rest."""
        result = Result(self.workload)
        if self.workload.is_supported():
            result.ours = self._contender("tensorgen", ours.cold_rate if self.cold else ours.warm_rate).run()
        else:
            print(f"  tensorgen is skipped: it has no {self.workload.needs!r}")
        if with_limit:
            result.limit = self._contender("the limit", limit.limit_rate).run()
        if with_peers:
            result.best_peer, way = self._best_peer()
            result.further_peers = {name: self._first_round(name, way) for name in self.workload.further_peers}
        for _ in range(self.effort.rounds - 1):
            for contender in filter(
                None, (result.limit, result.ours, result.best_peer, *result.further_peers.values())
            ):
                contender.run()
        return result

    def peer_alone(self) -> tuple[str, Rate]:
        """The name and the rate of the best peer."""
        best, _ = self._best_peer()
        for _ in range(self.effort.rounds - 1):
            best.run()
        return best.name, best.rate

    def _best_peer(self) -> tuple[Contender, Reads]:
        """The best after one round. The others read in whichever way was quickest for the first."""
        first, *others = self.workload.peers
        by_way = {way: self._peer(first, way).run() for way in self.workload.ways}
        way = max(by_way, key=lambda way: by_way[way].rate.median)
        tried = [by_way[way], *filter(None, (self._first_round(name, way) for name in others))]
        return max(tried, key=lambda peer: peer.rate.median), way

    def _first_round(self, name: str, way: Reads) -> Contender | None:
        if peers.is_installed(name):
            return self._peer(name, way).run()
        print(f"  {name} is skipped: the package {peers.PEERS[name].package} is not installed")
        return None

    def _peer(self, name: str, way: Reads) -> Contender:
        measure = peers.cold_rate if self.cold else peers.warm_rate
        one_round = partial(measure, name, self.workload, self.paths, way, self.effort._replace(rounds=1))
        label = f"{name}, {way.value}" if isinstance(peers.PEERS[name], peers.AroundH5py) else name
        return Contender(label, partial(isolated, one_round, with_torch=peers.uses_torch(name)))

    def _contender(self, name: str, measure: Callable[[Workload, list[str], Effort], Rate]) -> Contender:
        return Contender(name, partial(isolated, measure, self.workload, self.paths, self.effort._replace(rounds=1)))
