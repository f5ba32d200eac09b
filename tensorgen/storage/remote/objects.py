"""Reading ranges of objects at their known versions, through the disk cache where there is one."""

from __future__ import annotations

import asyncio
import hashlib
import itertools
import json
import re
from collections.abc import Iterable
from concurrent.futures import Future
from urllib.parse import parse_qsl

from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.storage.remote import event_loop
from tensorgen.storage.remote.clients import target_of
from tensorgen.storage.remote.disk_cache import PAGE_BYTES, DiskCache, disk_cache_for
from tensorgen.storage.remote.requests import bare_etag, get_range, look_up
from tensorgen.storage.remote.scope import RequestScope, current_scope, entered
from tensorgen.util.arrays import Bytes
from tensorgen.util.urls import ObjectVersion, Url

# The keys of a query that only sign a URL, as S3, GCS, Azure and CloudFront name them. Any other may choose the object.
_SIGNING_KEY = re.compile(
    r"x-(amz|goog)-.*|signature|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid|(access_)?token"
    r"|sig|s[eiprstv]|srt|spr|sip|sk(oid|tid|[estv])",
    re.IGNORECASE,
)


def look_up_all(urls: Iterable[Url]) -> None:
    """Find the versions of the objects that have none yet, many at a time."""
    unknown = [url for url in urls if url.version is None and not url.is_missing]
    if not unknown:
        return
    outer = current_scope()
    target_of(unknown[0], outer.timeout or unknown[0].access.timeout)  # Wrong options are no failure of the store.
    remaining = iter(unknown)

    async def look_up_some(scope: RequestScope) -> None:
        for url in remaining:
            await look_up(url, scope)

    with entered(RequestScope(outer.beat, outer.timeout, traffic=outer.traffic)) as scope:
        count = min(len(unknown), event_loop.MOST_REQUESTS)
        for future in [event_loop.start(look_up_some(scope), scope) for _ in range(count)]:
            event_loop.wait(future, scope)


def version_of(url: Url) -> ObjectVersion:
    """The version that a URL's reads must find. Raises `FileNotFoundError` if there is no such object."""
    look_up_all([url])
    if url.version is None or url.is_missing:
        raise FileNotFoundError(str(url))
    return url.version


def is_versioned(version: ObjectVersion) -> bool:
    """Whether the store would give new content another version, so that what is read of it may be kept."""
    return bool(version.etag or version.modified)


def content_key(url: Url) -> bytes:
    """A digest that stands for an object's content. With an ETag, it stays the same when a URL is signed anew."""
    location, version = url.location, version_of(url) if url.version is None else url.version
    query: object = location.query
    # Shards often have the same size and time, and what looks like a signature may be all that tells them apart.
    if version.etag and url == location.name:
        query = sorted(pair for pair in parse_qsl(location.query, True) if not _SIGNING_KEY.fullmatch(pair[0]))
    described = location.name, query, version.size, bare_etag(version) or version.modified
    return hashlib.sha256(json.dumps(described).encode()).digest()[:16]


def start_reading(url: Url, start: int, stop: int, scope: RequestScope) -> Future[Bytes]:
    """Begin to fetch a range, which must not be empty. The result is for `event_loop.wait`."""
    version = url.version or version_of(url)
    if stop > version.size:
        raise ReadError(Cause(FaultKind.UNREADABLE, "the file is truncated"))
    if scope.disk_cache is None or not is_versioned(version):
        return event_loop.start(get_range(url, start, stop, scope), scope)
    return event_loop.start(_through_cache(url, start, stop, scope, disk_cache_for(scope.disk_cache)), scope)


async def _through_cache(url: Url, start: int, stop: int, scope: RequestScope, cache: DiskCache) -> Bytes:
    """A range from the cache's pages. Those that it lacks are fetched whole and added, while it has room."""
    assert url.version is not None
    key, size = content_key(url), url.version.size
    numbers = range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))
    pages = {number: cache.get(key, number) for number in numbers}

    async def part(run: list[int]) -> Bytes:
        low, high = run[0] * PAGE_BYTES, min((run[-1] + 1) * PAGE_BYTES, size)
        data: Bytes
        if pages[run[0]] is not None:
            data = b"".join(pages[number] or b"" for number in run)
            scope.traffic.cached_bytes += min(high, stop) - max(low, start)
        elif cache.is_full:
            return await get_range(url, max(low, start), min(high, stop), scope)
        else:
            data = await get_range(url, low, high, scope)
            for at, number in zip(range(0, len(data), PAGE_BYTES), run, strict=True):
                cache.put(key, number, data[at : at + PAGE_BYTES])
        return memoryview(data)[max(start - low, 0) : stop - low]

    runs = [list(run) for _, run in itertools.groupby(numbers, lambda number: pages[number] is None)]
    return await part(runs[0]) if len(runs) == 1 else b"".join(await asyncio.gather(*map(part, runs)))
