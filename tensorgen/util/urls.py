"""A URL as a file's name that is safe to show, with what it takes to fetch it kept beside the text."""

from __future__ import annotations

import re
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import unquote

from tensorgen.errors import ConfigError

WEB_SCHEMES = "http", "https"

_URL = re.compile(r"(\w+)://")
_PARTS = re.compile(r"(?P<scheme>\w+)://(?:(?P<login>[^/?#]*)@)?(?P<host>[^/?#]*)(?P<rest>.*)", re.DOTALL)
# In a bucket, a question mark is a wildcard, unless a query plainly follows.
_QUERY_IN_KEY = re.compile(r"\?[\w-]+=[^/]*(&|$)|[?&](sig|signature|x-\w+-signature)=", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"(\[[^]]*]|[^:]*)(:\d+)?")
# A login, one whose password has an unescaped slash or the like, and a query.
_SECRET_PARTS = re.compile(r"(?<=://)(?:[^/?#\s]*|[^/?#\s:\[]*:(?!\d+[/?#])\S*)@|\?[\w%-]+=\S*")


def url_scheme(name: str) -> str:
    """A URL's scheme, or "" for a path."""
    url = _URL.match(name)
    return url[1] if url else ""


def without_secrets(name: str) -> str:
    """A URL without its login and its query, for a name that has not been parsed. A path stays as it is."""
    if not (scheme := url_scheme(name)):
        return name
    shown = _SECRET_PARTS.sub("", name)
    return shown.partition("?")[0] if scheme.lower() in WEB_SCHEMES else shown


@dataclass(frozen=True)
class Access:
    """How to reach a store: a user's `storage_options`, and the seconds for which a request is tried.

    Its copies in other processes are equal to it, and no other is.
    """

    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    timeout: float = 300
    identity: str = field(default="", repr=False)

    @classmethod
    def checked(cls, storage_options: Any, timeout: float = 300) -> Access:
        if storage_options is None:
            return cls({}, timeout, uuid.uuid4().hex)
        if not isinstance(storage_options, Mapping) or not all(isinstance(key, str) for key in storage_options):
            found = type(storage_options).__name__
            raise ConfigError(f"storage_options must be a dict whose keys are text, not this {found}.")
        return cls(dict(storage_options), timeout, uuid.uuid4().hex)


class ObjectVersion(NamedTuple):
    """What a store says of an object. A store may give no ETag, and no time."""

    size: int
    etag: str | None
    #: In whole seconds since 1970, or 0.
    modified: int


class Location(NamedTuple):
    """The parts of a URL, as they were typed. The last two are secret."""

    scheme: str
    #: A server, or a bucket.
    host: str
    #: With no slash in front.
    path: str
    query: str = ""
    login: str = ""

    def __repr__(self) -> str:
        return f"Location({self.name!r})"

    @property
    def name(self) -> str:
        """The URL as people see it, whose last part is the name that a local copy would have."""
        return f"{self.scheme}://{self.host}/{unquote(self.path) if self.scheme in WEB_SCHEMES else self.path}"

    @classmethod
    def parse(cls, text: str) -> Location:
        parts = _PARTS.fullmatch(text)
        assert parts is not None, "The caller has found a scheme."
        scheme, host, rest, login = parts["scheme"], parts["host"], parts["rest"], parts["login"] or ""
        if scheme in WEB_SCHEMES:
            if not _HOST_AND_PORT.fullmatch(host):
                raise ConfigError(
                    f"A {scheme}:// URL has a port that is not a number. "
                    "If that is a password with /, ? or # in it, write those as %2F, %3F and %23."
                )
            path, _, query = rest.partition("#")[0].partition("?")
            return cls(scheme, host, path.removeprefix("/"), query, login)
        # A secret key may have a slash in it, and then ends the part that seems to be the bucket.
        if login or (":" in host and "@" in rest) or _QUERY_IN_KEY.search(rest):
            raise ConfigError(f"A {scheme}:// URL takes no login or query. Pass credentials in storage_options.")
        return cls(scheme, host, rest.removeprefix("/"))


class Url(str):
    """The name of a file in an object store or on a web server.

    As text it has no login, query or credentials, so it may go into ids, logs, errors, states and the index. Those
    travel in its members, which only a pickle carries along.
    """

    location: Location
    access: Access
    #: The version that every read must find. It is None until the object has been listed or looked up.
    version: ObjectVersion | None
    #: What this process has found since: that there is no such object, or that it has another version.
    is_missing = False
    is_replaced = False

    def __new__(cls, location: Location, access: Access, version: ObjectVersion | None = None, name: str = "") -> Url:
        url = super().__new__(cls, name or location.name)
        url.location, url.access, url.version = location, access, version
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.location, self.access, self.version, str(self))


def as_url(name: str, access: Access | None = None) -> Url:
    """A URL from its text. One that is parsed already is kept, unless it is to have another `access`."""
    if not isinstance(name, Url):
        return Url(Location.parse(name), access or Access())
    return name if access in (None, name.access) else Url(name.location, access or Access(), name=name)


def with_access_of(name: str, other: str) -> str:
    """A file's name. If it is a URL in the same store as `other`, it has the credentials of that."""
    if not url_scheme(name) or not isinstance(other, Url):
        return as_url(name) if url_scheme(name) else name
    ours, theirs = as_url(name).location, other.location
    if ours.scheme != theirs.scheme or (ours.scheme in WEB_SCHEMES and ours.host != theirs.host):
        return Url(ours, Access.checked(None, other.access.timeout))
    return Url(ours._replace(query=ours.query or theirs.query, login=ours.login or theirs.login), other.access)


def told_apart(names: Sequence[str]) -> list[str]:
    """The same files, with "#1", "#2" and so on after URLs that differ only in their queries."""
    queries: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name in names:
        if isinstance(name, Url):
            queries[name].setdefault(name.location.query, len(queries[name]) + 1)

    def numbered(url: Url) -> Url:
        return Url(url.location, url.access, url.version, f"{url}#{queries[url][url.location.query]}")

    return [numbered(name) if isinstance(name, Url) and len(queries[name]) > 1 else name for name in names]
