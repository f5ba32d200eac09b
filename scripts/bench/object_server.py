"""A server on loopback that stands in for an object store, with a simulated latency. The tests use it too.

It serves the folders below its root as buckets. It speaks enough of S3 for listing, and for conditional reads of
ranges, and checks no signature.
"""

from __future__ import annotations

import contextlib
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime, timezone
from email.utils import formatdate
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

_KEYS_A_PAGE = 1000
_RANGE = re.compile(r"bytes=(\d+)-(\d*)")


class LoggedRequest(NamedTuple):
    """A request that was answered, with the size of the object's bytes in the answer."""

    target: str
    headers: Mapping[str, str]
    size: int


class ObjectServer(ThreadingHTTPServer):
    """The server, which runs in a thread while it is used as a context manager."""

    request_queue_size = 1024

    def __init__(self, root: Path, latency: float = 0.0, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), ObjectRequest)
        self.root = root
        self.latency = latency
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.log: list[LoggedRequest] = []
        #: Called first with each request. If it returns True, it has dealt with that itself.
        self.intercept: Callable[[ObjectRequest], bool | None] = lambda _: False
        #: Which of ETag and Last-Modified it sends, and whether it goes by If-Match.
        self.validators = "ETag", "Last-Modified"
        self.checks_conditions = True
        self.range_status = HTTPStatus.PARTIAL_CONTENT

    @property
    def storage_options(self) -> dict[str, Any]:
        """What an S3 client needs to reach it."""
        return {"endpoint": self.address, "access_key_id": "the-key-id", "secret_access_key": "the-secret-key"}

    def __enter__(self) -> ObjectServer:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class ObjectRequest(BaseHTTPRequestHandler):
    """One connection to an `ObjectServer`, at the request that it is answering."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ObjectServer

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A client may cancel a request.
            super().handle()

    def log_message(self, *_: Any) -> None:
        """Print nothing."""

    def do_GET(self) -> None:
        time.sleep(self.server.latency)
        if self.server.intercept(self):
            return
        query = dict(parse_qsl(urlsplit(self.path).query))
        if "list-type" in query:
            self._send_listing(query)
        else:
            self.send_object()

    do_HEAD = do_GET

    @property
    def file(self) -> Path:
        return self.server.root / unquote(urlsplit(self.path).path).lstrip("/")

    def reply(self, status: int, body: str = "", **headers: str) -> bool:
        """Send an answer that is no object. It returns True, as `intercept` must then."""
        self._begin(status, headers | {"Content-Length": str(len(body.encode()))}, 0)
        if self.command == "GET":
            self.wfile.write(body.encode())
        return True

    def send_object(self, *, honours_range: bool = True, share: float = 1.0) -> bool:
        """Send the object, or only a `share` of the promised bytes before the connection is closed."""
        if ".." in self.file.parts or not self.file.is_file():
            return self.reply(HTTPStatus.NOT_FOUND, "<Error><Code>NoSuchKey</Code></Error>")
        status = self.file.stat()
        etag = _etag(self.file)
        if self.server.checks_conditions and self.headers.get("If-Match", etag) != etag:
            return self.reply(HTTPStatus.PRECONDITION_FAILED)
        validators = {"ETag": etag, "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        headers = {name: validators[name] for name in self.server.validators}
        start, stop = 0, status.st_size
        if wanted := honours_range and _RANGE.fullmatch(self.headers.get("Range", "")):
            start, stop = int(wanted[1]), min(int(wanted[2] or stop) + 1, stop)
            if start >= stop:
                return self.reply(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        count = int((stop - start) * share) if self.command == "GET" else 0
        headers["Content-Length"] = str(stop - start)
        self._begin(self.server.range_status if wanted else HTTPStatus.OK, headers, count)
        if count:
            with self.file.open("rb") as file:
                self.connection.sendfile(file, start, count)
        if share < 1:
            self.close_connection = True
        return True

    def reset(self) -> bool:
        """Close the connection with no answer."""
        self.connection.shutdown(socket.SHUT_RDWR)
        self.close_connection = True
        return True

    def _begin(self, status: int, headers: Mapping[str, str], size: int) -> None:
        self.server.log.append(LoggedRequest(self.path, {k.lower(): v for k, v in self.headers.items()}, size))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_listing(self, query: Mapping[str, str]) -> None:
        bucket, prefix = self.file, query.get("prefix", "")
        keys = sorted(str(path.relative_to(bucket)) for path in bucket.rglob("*") if path.is_file())
        keys = [key for key in keys if key.startswith(prefix) and key > query.get("continuation-token", "")]
        if "delimiter" in query:
            keys = [key for key in keys if "/" not in key.removeprefix(prefix)]
        body = "".join(_listed(bucket / key, key) for key in keys[:_KEYS_A_PAGE])
        if len(keys) > _KEYS_A_PAGE:
            token = escape(keys[_KEYS_A_PAGE - 1])
            body += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
        self.reply(
            HTTPStatus.OK if bucket.is_dir() else HTTPStatus.NOT_FOUND, f"<ListBucketResult>{body}</ListBucketResult>"
        )


def _etag(file: Path) -> str:
    status = file.stat()
    return f'"{status.st_ino:x}-{status.st_mtime_ns:x}-{status.st_size:x}"'


def _listed(file: Path, key: str) -> str:
    status = file.stat()
    modified = datetime.fromtimestamp(status.st_mtime, timezone.utc).isoformat(timespec="milliseconds")
    fields = {"Key": key, "Size": str(status.st_size), "ETag": _etag(file), "LastModified": modified}
    return f"<Contents>{''.join(f'<{name}>{escape(value)}</{name}>' for name, value in fields.items())}</Contents>"
