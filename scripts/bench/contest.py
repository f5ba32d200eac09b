"""Finding the best peer."""

from __future__ import annotations

from collections.abc import Callable

from bench.timing import Rate
from bench.workloads import Workload


def show(name: str, rate: Rate) -> Rate:
    print(f"  {name:28}{rate!s:>18}", flush=True)
    return rate


def best_peer(workload: Workload, measure: Callable[[str, bool], Rate]) -> tuple[str, Rate]:
    """Grain and Keras read in whichever way was quicker for PyTorch."""
    rates: dict[tuple[str, bool], Rate] = {}

    def label(peer: str, sorted_reads: bool) -> str:
        return f"{peer}, {'sorted reads' if sorted_reads else 'a read a sample'}"

    def run(peer: str, sorted_reads: bool) -> tuple[str, bool]:
        rates[peer, sorted_reads] = show(label(peer, sorted_reads), measure(peer, sorted_reads))
        return max(rates, key=lambda key: rates[key].median)

    best = run("PyTorch", False)
    if workload.rows:
        best = run("PyTorch", True)
    for peer in "Grain", "Keras":
        best = run(peer, best[1])
    return label(*best), rates[best]
