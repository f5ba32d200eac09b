"""The results as Markdown tables, with each floor and whether it is met."""

from __future__ import annotations

from bench.contest import Contender, Result


def print_table(header: list[str], rows: list[list[str]]) -> None:
    if not rows:
        return
    print()
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |")


def print_alone(results: list[Result]) -> None:
    print_table(["Workload", "tensorgen"], [[result.workload.name, _rate(result.ours)] for result in results])


def print_comparisons(results: list[Result], *, cold: bool) -> None:
    best, shares, further = [], [], []
    for result in results:
        workload, ours, peer = result.workload, result.ours, result.best_peer
        start = [workload.name, _rate(ours)]
        if peer:
            floor = workload.cold_floor if cold else workload.floor
            best.append([*start, f"{peer.rate} ({peer.name})", *_verdict(ours, peer, floor)])
        if result.limit:
            shares.append(
                [*start, _rate(result.limit), *_verdict(ours, result.limit, workload.share_floor, share=True)]
            )
        for name, other in result.further_peers.items():
            further.append([*start, name, _rate(other), *_verdict(ours, other, None if cold else 1)])
    print_table(["Workload", "tensorgen", "Best peer", "Times the peer", "Floor", "Met"], best)
    print_table(["Workload", "tensorgen", "The limit", "Share of the limit", "Floor", "Met"], shares)
    print_table(["Workload", "tensorgen", "Further peer", "Its rate", "Times that peer", "Floor", "Met"], further)


def _rate(contender: Contender | None) -> str:
    return str(contender.rate) if contender else "skipped"


def _verdict(ours: Contender | None, other: Contender | None, floor: float | None, *, share: bool = False) -> list[str]:
    """The cells for the ratio, its floor, and whether that is met."""
    wanted = "" if floor is None else (f"{floor:.0%}" if share else f"{floor:g}x")
    if not ours or not other:
        return ["", wanted, ""]
    ratio = ours.rate.median / other.rate.median
    found = f"{ratio:.1%}" if share else f"{ratio:.{2 if ratio < 10 else 1}f}x"
    if floor is None:
        return [found, "", ""]
    return [found, wanted, "yes" if ratio >= floor else "**no**"]
