"""A trial's requests to an object store or a web server, and what would make waiting for them shorter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorgen.batching.stopwatch import TICK_SECONDS, TrafficKey
from tensorgen.plan.plan import Plan
from tensorgen.util.counters import Traffic
from tensorgen.util.sizes import MiB, format_size

#: The bottleneck's name in a report.
NETWORK = "network"

# From this size on, a request's time goes to its bytes, and no longer to its latency.
_LARGE_REQUEST = 4 * MiB


class NetworkUse(NamedTuple):
    """The requests of a whole trial, with its warm-up. Its members are keys of the profile's format."""

    requests: int
    fetched_bytes: int
    #: What the disk cache gave in place of requests.
    cached_bytes: int
    #: The mean time from sending a request to its last byte.
    latency_ms: float
    #: The share of the measured period's work that was spent waiting for requests.
    wait_share: float


def network_use(timings: Mapping[Any, float], start: float, end: float, work_seconds: float) -> NetworkUse | None:
    """Sum up what the workers reported, if they read URLs. `work_seconds` were worked between `start` and `end`."""
    reports = {key: amount for key, amount in timings.items() if isinstance(key, TrafficKey)}
    if not reports:
        return None
    traffic = Traffic()
    for key, amount in reports.items():
        if key.total != "wait_seconds" or start <= (key.tick + 1) * TICK_SECONDS <= end + TICK_SECONDS:
            setattr(traffic, key.total, getattr(traffic, key.total) + amount)
    return NetworkUse(
        int(traffic.requests),
        int(traffic.fetched_bytes),
        int(traffic.cached_bytes),
        latency_ms=1000 * traffic.request_seconds / max(traffic.requests, 1),
        wait_share=min(traffic.wait_seconds / work_seconds, 1.0) if work_seconds else 0.0,
    )


def network_cures(plan: Plan, use: NetworkUse) -> list[str]:
    """Return sentences on how to wait less for the network."""
    request_size, read_size = use.fetched_bytes // max(use.requests, 1), plan.job_spec.read_size
    cures = []
    if not read_size:
        cures.append("With read_size=0, each sample is fetched by itself. Leave it out, to fetch neighbours together.")
    elif request_size < read_size // 4:
        cures.append(
            f"The requests are small, at {format_size(request_size)} each, since the samples do not lie in long runs "
            "of rows. `tensorgen repack` writes shards in which they do."
        )
    elif request_size < _LARGE_REQUEST:
        cures.append(
            f"A read_size above {format_size(read_size)} makes fewer requests, and needs a larger shuffle_buffer to "
            "mix as well."
        )
    if plan.job_spec.settings.disk_cache is None:
        cures.append("With disk_cache, later epochs read from a local disk.")
    elif use.cached_bytes:
        cures.append("The disk cache has only a part of the data so far. Check that disk_cache_size has room for all.")
    return cures
