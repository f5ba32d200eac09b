"""Single requests to a store, each tried until it succeeds or its time is up."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timezone
from typing import Any, TypeVar

from tensorgen.errors import ConfigError, StoreError
from tensorgen.faults import Cause, FaultKind, ReadError
from tensorgen.storage.remote.clients import Target, client_for_range, target_of
from tensorgen.storage.remote.event_loop import request_slots
from tensorgen.storage.remote.failures import (
    NOT_PARTIAL,
    BadAnswer,
    Outcome,
    RequestFailure,
    failure_of,
    store_error,
)
from tensorgen.storage.remote.scope import RequestScope
from tensorgen.util.arrays import Bytes
from tensorgen.util.sizes import KiB
from tensorgen.util.urls import Access, ObjectVersion, Url

logger = logging.getLogger("tensorgen")

T = TypeVar("T")

# A transfer is given the timeout, and as long again as it would take at this rate.
_SLOWEST_BYTES_A_SECOND = 32 * KiB
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 5
# A request is logged once it has failed for this long.
_QUIET_SECONDS = 10
_SECONDS_BETWEEN_WARNINGS = 60
_COMPRESSIONS = re.compile(r"gzip|deflate|compress|zstd|\bbr\b", re.IGNORECASE)
_WRONG_LENGTH = RequestFailure(Outcome.TRANSIENT, "its answer was not as long as the range that was asked for")
_ABOUT_THE_OBJECT = Outcome.MISSING, Outcome.REPLACED, Outcome.TOO_SHORT
_CURE = "make a new loader, or start its server again, to read it as it is"


# The buckets whose servers send a range with status 200 in place of 206, as rclone does. obstore refuses that.
_sends_ranges_as_200: set[tuple[str, Access]] = set()
# When each host's failing requests were last logged.
_warned_at: dict[str, float] = {}


class ObjectDiffers(Exception):
    """The internal error for an object that is not there, or is not as it was asked for. The store is sound."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


async def with_retries(url: Url, scope: RequestScope, send: Callable[[Target], Awaitable[T]], size: int = 0) -> T:
    """The result of a request that brings about `size` bytes. Raises `ObjectDiffers`, or else `StoreError`.

    obstore sends a request again by itself, but not after every kind of broken body, and never with a new signature.
    """
    timeout = scope.timeout or url.access.timeout
    try:
        target = target_of(url, timeout)
    except ConfigError as error:  # As in a worker that lacks a file of keys. No sample is to blame.
        raise StoreError(str(error), path=str(url)) from None
    transfer_seconds = size / _SLOWEST_BYTES_A_SECOND
    async with request_slots():
        began, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
        # A range that arrives very slowly is given up once, in time for another try. A listing may just be long.
        deadline, longest_try = began + timeout, timeout / 2 if size else timeout
        failure = RequestFailure(Outcome.TRANSIENT, "no answer came, or it came too slowly")
        while (seconds_left := deadline - time.monotonic()) > 0:
            try:
                result = await asyncio.wait_for(send(target), min(seconds_left, longest_try) + transfer_seconds)
            except asyncio.TimeoutError:
                if seconds_left <= longest_try:
                    break
                deadline += transfer_seconds
            except ObjectDiffers:
                raise
            except Exception as error:
                failure = failure_of(error, url)
            else:
                scope.traffic.add_request(size, time.monotonic() - began)
                return result
            if failure.outcome is not Outcome.TRANSIENT:
                break
            _warn_of_retries(url, failure, began, timeout)
            await asyncio.sleep(min(pause, timeout / 8))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    if failure.outcome in _ABOUT_THE_OBJECT:
        raise ObjectDiffers(failure.outcome)
    raise store_error(url, failure, is_signed=target.is_signed, timeout=timeout)


def _warn_of_retries(url: Url, failure: RequestFailure, began: float, timeout: float) -> None:
    """Say why nothing arrives, since a wrong address or an outage would otherwise look like a hang."""
    now, host = time.monotonic(), url.location.host
    if now - began >= _QUIET_SECONDS and now - _warned_at.get(host, float("-inf")) >= _SECONDS_BETWEEN_WARNINGS:
        _warned_at[host] = now
        logger.warning("%s cannot be read (%s). It is tried again for up to %g s.", url, failure.words, timeout)


def version_from(meta: dict[str, Any]) -> ObjectVersion:
    """An object's version, from what obstore says of it in a listing or an answer."""
    return ObjectVersion(meta["size"], meta["e_tag"] or None, max(int(meta["last_modified"].timestamp()), 0))


async def _request_range(
    url: Url, target: Target, scope: RequestScope, start: int, stop: int, condition: dict[str, Any]
) -> tuple[Any, ObjectVersion]:
    """The answer for a range, whose body is still to be read, and the object's version."""
    bucket = f"{url.location.scheme}://{url.location.host}", url.access
    if bucket not in _sends_ranges_as_200:
        try:
            answer = await target.client.get_async(target.path, options={"range": (start, stop), **condition})
        except Exception as error:
            if url.location.scheme != "s3" or failure_of(error, url) != NOT_PARTIAL:
                raise
        else:
            _refuse_compressed(answer)
            return answer, version_from(answer.meta)
    client = client_for_range(url, scope.timeout or url.access.timeout, start, stop)
    answer = await client.get_async(target.path, options=condition)
    _refuse_compressed(answer)
    # Such an answer tells only its own size, so a change shows in the ETag or the time alone.
    version = version_from(answer.meta)
    size = url.version.size if url.version else (await target.client.head_async(target.path))["size"]
    if version.size > stop - start:
        raise BadAnswer(NOT_PARTIAL)
    if version.size < min(stop, size) - start:  # As a proxy's own page is, whose ETag says nothing of the object.
        raise BadAnswer(_WRONG_LENGTH)
    _sends_ranges_as_200.add(bucket)
    return answer, version._replace(size=size)


def _refuse_compressed(answer: Any) -> None:
    if found := _COMPRESSIONS.search(answer.attributes.get("Content-Encoding", "")):
        raise BadAnswer(RequestFailure(Outcome.COMPRESSED, f"Content-Encoding is {found[0]}"))


async def look_up(url: Url, scope: RequestScope) -> None:
    """Set a URL's version, or mark it as missing.

    It asks for the first byte, since a signed URL allows no HEAD, and since that shows whether ranges are honoured.
    """

    async def send(target: Target) -> ObjectVersion:
        answer, version = await _request_range(url, target, scope, 0, 1, {})
        await answer.bytes_async()  # The connection can then be used again.
        return version

    try:
        url.version = await with_retries(url, scope, send)
    except ObjectDiffers as differs:
        if differs.outcome is Outcome.TOO_SHORT:
            url.version = ObjectVersion(0, None, 0)
        else:
            url.is_missing = True


async def get_range(url: Url, start: int, stop: int, scope: RequestScope) -> Bytes:
    """Some bytes of the version that a URL has. Raises `ReadError` if the object is no longer that version."""
    version = url.version
    assert version is not None

    async def send(target: Target) -> Bytes:
        answer, found = await _request_range(url, target, scope, start, stop, _condition(version))
        if not _is_same(found, version):  # Many servers ignore the condition.
            raise ObjectDiffers(Outcome.REPLACED)
        data = memoryview(await answer.bytes_async())
        if len(data) != stop - start:
            raise BadAnswer(_WRONG_LENGTH)
        return data

    try:
        return await with_retries(url, scope, send, stop - start)
    except ObjectDiffers as differs:
        if differs.outcome is Outcome.MISSING:
            url.is_missing = True
            raise ReadError(Cause(FaultKind.CHANGED, "the file has been removed since it was scanned")) from None
        url.is_replaced = True
        raise ReadError(Cause(FaultKind.CHANGED, f"the file has changed since it was scanned; {_CURE}")) from None


def _condition(version: ObjectVersion) -> dict[str, Any]:
    if version.etag and not version.etag.startswith("W/"):  # If-Match never matches a weak ETag.
        return {"if_match": version.etag}
    return {"if_unmodified_since": datetime.fromtimestamp(version.modified, timezone.utc)} if version.modified else {}


def bare_etag(version: ObjectVersion) -> str:
    """An ETag without its marks, which listings and answers give differently."""
    return (version.etag or "").removeprefix("W/").strip('"')


def _is_same(found: ObjectVersion, wanted: ObjectVersion) -> bool:
    if found.size != wanted.size:
        return False
    if found.etag and wanted.etag:
        return bare_etag(found) == bare_etag(wanted)
    return found.modified == wanted.modified or not (found.modified and wanted.modified)
