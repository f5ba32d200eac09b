"""obstore's clients, one for each bucket or server and set of credentials."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from tensorgen.errors import ConfigError
from tensorgen.storage.remote import hub
from tensorgen.storage.remote.credentials import CLOUDS, bucket_arguments, nested_options
from tensorgen.util.libraries import require_library
from tensorgen.util.urls import WEB_SCHEMES, Access, Location, Url

SCHEMES = (*CLOUDS, *WEB_SCHEMES, hub.SCHEME)

# A request that has had no byte for this long, or for this share of the timeout, is sent again.
_LONGEST_STALL_SECONDS, _STALL_SHARE = 20, 0.25
_CLIENTS_KEPT = 256
# An escaped slash or plus sign, which obstore would send unescaped, and an escaped control character, which it refuses.
_FRAGILE_ESCAPE = re.compile(r"%(2f|2b|[01][0-9a-f]|7f)", re.IGNORECASE)


class Target(NamedTuple):
    """An object as obstore knows it: a client, and a path in that client's store."""

    client: Any
    path: str
    is_signed: bool


def target_of(url: Url, timeout: float) -> Target:
    """Where the requests for a URL go. Raises `ConfigError` if its `storage_options` are wrong."""
    location = url.location
    if location.scheme == hub.SCHEME:
        path = hub.HubPath.of(location).path
        store = location._replace(path=location.path.removesuffix(path))
    elif location.scheme in CLOUDS:
        store, path = location._replace(path=""), location.path
    elif _must_be_sent_as_typed(location):
        store, path = location, ""
    else:
        store, path = location._replace(path=""), unquote(location.path)
    client, is_signed = _client(store, url.access, timeout)
    return Target(client, path, is_signed)


def _must_be_sent_as_typed(location: Location) -> bool:
    """Whether obstore's own spelling of a web address could name another file, or break its signature."""
    path = location.path
    is_utf8 = "\N{REPLACEMENT CHARACTER}" not in unquote(path)
    has_plain_parts = all(part.strip(".") for part in path.split("/"))
    return bool(location.query or _FRAGILE_ESCAPE.search(path) or not is_utf8 or not has_plain_parts)


def client_for_range(url: Url, timeout: float, start: int, stop: int) -> Any:
    """A bucket's client that asks for this range in every request, and takes the answer for a whole object.

    It makes no second try, since it would go on with a broken body from the wrong place.
    """
    headers, retries = {"Range": f"bytes={start}-{stop - 1}"}, _retries(timeout) | {"max_retries": 0}
    client, _ = _new_client(url.location._replace(path=""), url.access, timeout, headers, retries)
    return client


@lru_cache(_CLIENTS_KEPT)
def _client(store: Location, access: Access, timeout: float) -> tuple[Any, bool]:
    return _new_client(store, access, timeout, {}, _retries(timeout))


def _new_client(
    store: Location, access: Access, timeout: float, headers: dict[str, str], retries: dict[str, Any]
) -> tuple[Any, bool]:
    """A client that sends these headers too, and whether its requests carry credentials."""
    stores = require_library("obstore.store", "Reading URLs")
    options = dict(access.options)
    client_options = _timeouts(timeout) | nested_options(options, "client_options")
    options.pop("client_options", None)
    options.pop("allow_http", None)  # An address that begins with http:// says as much.
    if store.scheme in CLOUDS:
        if own := options.keys() & {"prefix", "retry_config"}:
            raise ConfigError(f"storage_options cannot have {min(own)!r}. Put a prefix in the URL, and pass timeout.")
        arguments = bucket_arguments(store.scheme, options)
        store_class, address = getattr(stores, CLOUDS[store.scheme].store_class), store.host
        client_options["allow_http"], is_signed = True, not arguments["skip_signature"]
    else:
        address, own_headers = _address_and_headers(store, options)
        store_class, arguments, headers = stores.HTTPStore, {}, own_headers | headers
        client_options["allow_http"], is_signed = address.startswith("http:"), bool(own_headers or store.query)
    if headers:
        client_options["default_headers"] = client_options.get("default_headers", {}) | headers
    try:
        return store_class(address, client_options=client_options, retry_config=retries, **arguments), is_signed
    except Exception as error:
        problem = _without_values(str(error).partition("\n")[0], [*options.values(), store.query])
    raise ConfigError(f"No client for {store.name} can be made from storage_options and the environment. {problem}")


def _address_and_headers(store: Location, options: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """The address of a web server or of a repository on the hub, and the headers for each request to it."""
    known = ["token", "endpoint"] if store.scheme == hub.SCHEME else ["headers"]
    if unknown := options.keys() - set(known):
        takes = ", ".join(map(repr, [*known, "client_options"]))
        raise ConfigError(f"storage_options has {min(unknown)!r}, but {store.scheme}:// URLs take only {takes}.")
    if store.scheme == hub.SCHEME:
        token = hub.token(options)
        return hub.HubPath.of(store).repository_address(options), {"Authorization": f"Bearer {token}"} if token else {}
    headers = nested_options(options, "headers")
    if store.login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(store.login).encode()).decode()}"
    return f"{store.scheme}://{store.host}/{store.path}{'?' if store.query else ''}{store.query}", headers


def _timeouts(timeout: float) -> dict[str, Any]:
    stall = timedelta(seconds=min(_STALL_SHARE * timeout, _LONGEST_STALL_SECONDS))
    # A slow transfer that goes on is ended by `requests.py`, whose deadline allows for its size.
    return {"connect_timeout": stall, "read_timeout": stall, "timeout": timedelta(days=1)}


def _retries(timeout: float) -> dict[str, Any]:
    longest = min(timeout / 8, 15)
    backoff = {"init_backoff": timedelta(seconds=min(longest / 2, 0.05)), "max_backoff": timedelta(seconds=longest)}
    # obstore gives up early, so that `requests.py` learns the cause, and sends the request with a new signature.
    seconds = min(timeout / 4, 30)
    return {"max_retries": 1000, "retry_timeout": timedelta(seconds=seconds), "backoff": backoff | {"base": 2}}


def _without_values(text: str, values: list[Any]) -> str:
    """A message with these options' values taken out, since any of them may be secret."""
    for value in values:
        if isinstance(value, Mapping):
            text = _without_values(text, list(value.values()))
        elif isinstance(value, str) and value:
            text = re.sub(rf"(?<!\w){re.escape(value.strip() or value)}(?!\w)", "...", text)
    return text
