"""Finding the objects that a URL, a prefix or a glob stands for."""

from __future__ import annotations

import asyncio
import fnmatch
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from tensorgen.errors import ConfigError
from tensorgen.storage.remote import event_loop, hub
from tensorgen.storage.remote.clients import Target, target_of
from tensorgen.storage.remote.objects import look_up_all
from tensorgen.storage.remote.requests import ObjectDiffers, version_from, with_retries
from tensorgen.storage.remote.scope import RequestScope, entered
from tensorgen.util.file_names import OTHER_SUFFIXES, SUFFIXES
from tensorgen.util.text import natural_key
from tensorgen.util.urls import WEB_SCHEMES, ObjectVersion, Url

_WILDCARD = re.compile(r"[*?[]")
_ALL_SUFFIXES = SUFFIXES + OTHER_SUFFIXES

#: Objects by their paths below a folder, with their versions where a listing has those.
_Listing = dict[str, ObjectVersion | None]


def list_objects(pattern: Url) -> list[Url]:
    """The objects for what a user typed, in natural order, by the rules for a local name, folder or glob."""
    path = pattern.location.path
    if pattern.location.scheme in WEB_SCHEMES:
        if "*" in path or path.endswith("/") or not (path or pattern.location.query):
            raise ConfigError(f"A web server cannot be searched for {pattern}. Pass a list of the files' URLs.")
        return [pattern]
    steps = path.rstrip("/").split("/") if path.strip("/") else []
    fixed_count = next((number for number, step in enumerate(steps) if _WILDCARD.search(step)), len(steps))
    glob = steps[fixed_count:]
    if not glob and _is_object(pattern):
        return [pattern]
    folder = "".join(f"{step}/" for step in steps[:fixed_count])
    is_one_level = len(glob) == 1 and glob[0].lower().endswith(_ALL_SUFFIXES)
    listing = _list(Url(pattern.location._replace(path=folder), pattern.access), is_one_level=is_one_level)
    found = ["/".join(glob)] if "/".join(glob) in listing else _matches(listing, glob)
    if not found and glob:
        raise ConfigError(f"No object matches {pattern}.")
    if not found and not listing:
        raise ConfigError(f"There is no object {pattern}, and none below it.")
    if not found:
        raise ConfigError(
            f"No object below {pattern} ends in {', '.join(_ALL_SUFFIXES)}. "
            f"For another ending use a glob, such as '{pattern.rstrip('/')}/*.dat'."
        )
    location = pattern.location
    return [
        Url(location._replace(path=folder + name), pattern.access, listing[name])
        for name in sorted(found, key=natural_key)
    ]


def _is_object(url: Url) -> bool:
    """Whether a URL with no wildcard names an object and not a folder. One with a usual ending is taken to."""
    path = hub.HubPath.of(url.location).path if url.location.scheme == hub.SCHEME else url.location.path
    if not path or path.endswith("/"):
        return False
    if path.lower().endswith(_ALL_SUFFIXES):
        return True
    look_up_all([url])
    return url.version is not None and url.version.size > 0


def _matches(listing: _Listing, glob: Sequence[str]) -> list[str]:
    """The objects that a glob matches, with those of the usual endings in the folders that it matches."""
    matched, in_folders = [], []
    for name, version in listing.items():
        steps, has_ending = name.split("/"), name.lower().endswith(_ALL_SUFFIXES)
        if not has_ending and version is not None and not version.size:  # Consoles make such objects for folders.
            continue
        if _is_match(steps, glob):
            matched.append(name)
        elif has_ending and _is_match(steps, [*glob, "**", "*"]):
            in_folders.append(name)
    return matched + [name for name in in_folders if name.lower().endswith(SUFFIXES)] or in_folders


def _is_match(steps: Sequence[str], glob: Sequence[str]) -> bool:
    """Whether a path matches a glob, step by step. As on a disk, no wildcard matches a dot at a name's start."""
    if not steps or not glob:
        return not steps and all(step == "**" for step in glob)
    is_hidden = steps[0].startswith(".") and not glob[0].startswith(".")
    if glob[0] == "**":
        return _is_match(steps, glob[1:]) or (not is_hidden and _is_match(steps[1:], glob))
    is_same = steps[0] == glob[0] or fnmatch.fnmatchcase(steps[0], glob[0])
    return is_same and not is_hidden and _is_match(steps[1:], glob[1:])


def _list(folder: Url, *, is_one_level: bool) -> _Listing:
    """All objects below a folder, or at least those directly in it. A bucket that does not exist has none."""
    prefix = target_of(folder, folder.access.timeout).path

    async def send(target: Target) -> _Listing:
        if folder.location.scheme == hub.SCHEME:
            paths = await _in_thread(lambda: hub.HubPath.of(folder.location).list_folder(folder.access.options))
            return dict.fromkeys(path.removeprefix(prefix) for path in paths)
        if is_one_level:
            objects = (await target.client.list_with_delimiter_async(prefix or None))["objects"]
        else:
            objects = await target.client.list(prefix or None).collect_async()
        below = (meta for meta in objects if meta["path"].startswith(prefix))
        return {meta["path"].removeprefix(prefix): version_from(meta) for meta in below}

    with entered(RequestScope()) as scope:
        try:
            listing = event_loop.wait(event_loop.start(with_retries(folder, scope, send), scope), scope)
        except ObjectDiffers:
            listing = {}
    return listing


async def _in_thread(call: Callable[[], Any]) -> Any:
    """The result of a call that blocks. Its thread is a daemon, so that one which never returns can be left."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
