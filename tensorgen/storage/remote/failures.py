"""What a failed request means. obstore's errors carry no status, so this is the one place that reads their text.

That text has the request's whole address, with any signature, so only a status and an error code are passed on.
"""

from __future__ import annotations

import re
from enum import Enum, auto
from http import HTTPStatus
from typing import NamedTuple

from tensorgen.errors import StoreError
from tensorgen.storage.remote import hub
from tensorgen.storage.remote.credentials import CLOUDS, INSTANCE_CREDENTIALS
from tensorgen.util.urls import Url

_STATUS = re.compile(r"status(?: code)?: (\d{3})\b")
_ERROR_CODE = re.compile(r"<Code>([A-Za-z]{1,40})</Code>")
_EXPIRED = re.compile(r"ExpiredToken|TokenRefreshRequired|(?:has|is|token) expired|valid in the specified time", re.I)
_STATUS_OF_ERROR = {
    "FileNotFoundError": HTTPStatus.NOT_FOUND,
    "PreconditionError": HTTPStatus.PRECONDITION_FAILED,
    "PermissionDeniedError": HTTPStatus.FORBIDDEN,
}


class Outcome(Enum):
    """The sort of thing that went wrong with a request."""

    MISSING = auto()
    REPLACED = auto()
    #: The range lies past the object's end.
    TOO_SHORT = auto()
    DENIED = auto()
    EXPIRED = auto()
    NO_RANGES = auto()
    COMPRESSED = auto()
    WRONG_REGION = auto()
    #: Any other failure that would be the same the next time.
    REFUSED = auto()
    #: It may succeed when it is sent again.
    TRANSIENT = auto()


class RequestFailure(NamedTuple):
    """A request's outcome, with a few words on it that hold no secret."""

    outcome: Outcome
    words: str


class BadAnswer(Exception):
    """The internal error for an answer that obstore accepts or misjudges, but that is not what was asked for."""

    def __init__(self, failure: RequestFailure) -> None:
        self.failure = failure


NOT_PARTIAL = RequestFailure(Outcome.NO_RANGES, "it answered with the whole file")

_OUTCOME_OF_STATUS: dict[int, Outcome] = {
    HTTPStatus.NOT_FOUND: Outcome.MISSING,
    HTTPStatus.GONE: Outcome.MISSING,
    HTTPStatus.PRECONDITION_FAILED: Outcome.REPLACED,
    HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE: Outcome.TOO_SHORT,
    HTTPStatus.UNAUTHORIZED: Outcome.DENIED,
    HTTPStatus.FORBIDDEN: Outcome.DENIED,
    HTTPStatus.REQUEST_TIMEOUT: Outcome.TRANSIENT,
    HTTPStatus.TOO_MANY_REQUESTS: Outcome.TRANSIENT,
}
_FAILURES_BY_TEXT = {
    "non-partial response|RangeNotSupported": NOT_PARTIAL,
    "UnexpectedRange|NoContentRange": RequestFailure(Outcome.NO_RANGES, "it answered with another range"),
    "MissingContentLength": RequestFailure(Outcome.NO_RANGES, "its answer has no Content-Length"),
    "^UnauthenticatedError": RequestFailure(Outcome.DENIED, "the credential_provider raised an error"),
    "^OfflineModeIsEnabled": RequestFailure(Outcome.REFUSED, "HF_HUB_OFFLINE is set, so the hub cannot be listed"),
    "^RustPanic|InvalidUri|BadScheme": RequestFailure(
        Outcome.REFUSED, "it is malformed; look for a missing https://, a space or a line end in the address and keys"
    ),
    "TooManyRedirects": RequestFailure(Outcome.REFUSED, "it was redirected too many times"),
    "InvalidListResponse": RequestFailure(Outcome.TRANSIENT, "its answer is not a listing"),
    "InvalidContentType": RequestFailure(Outcome.REFUSED, "the server does not use TLS; try http://"),
    "redirect without LOCATION": RequestFailure(Outcome.WRONG_REGION, "a redirect that leads nowhere"),
    "InvalidCertificate|invalid peer certificate": RequestFailure(Outcome.REFUSED, "its certificate is not trusted"),
    "InvalidPath|Could not parse path": RequestFailure(
        Outcome.REFUSED, "an object's name has '//', a part '.' or '..', or a control character; rename that object"
    ),
    "[Dd]ns error|failed to lookup address": RequestFailure(Outcome.TRANSIENT, "the host's name is not known"),
    "ConnectionRefused": RequestFailure(Outcome.TRANSIENT, "the connection was refused"),
    "TimedOut|timed out|Timeout": RequestFailure(Outcome.TRANSIENT, "no answer came"),
}


def failure_of(error: Exception, url: Url) -> RequestFailure:
    """What an error of obstore's, or of the hub's library, means."""
    if isinstance(error, BadAnswer):
        return error.failure
    text = f"{type(error).__name__}: {error}"
    response = getattr(error, "response", None)
    status = int(_STATUS_OF_ERROR.get(type(error).__name__, getattr(response, "status_code", 0)))
    if not status and (found := _STATUS.search(text)):
        status = int(found[1])
    if status < HTTPStatus.BAD_REQUEST:
        known = (failure for pattern, failure in _FAILURES_BY_TEXT.items() if re.search(pattern, text))
        return next(known, RequestFailure(Outcome.TRANSIENT, "the connection broke"))
    code = _ERROR_CODE.search(text)
    words = f"status {status}, {code[1]}" if code else f"status {status}"
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or (code and code[1] in ("RequestTimeout", "SlowDown")):
        return RequestFailure(Outcome.TRANSIENT, words)
    if status == HTTPStatus.NOT_FOUND and not code and url.location.scheme in CLOUDS:
        # A store always sends an error code. A proxy whose store is down may send this status, with none.
        return RequestFailure(Outcome.TRANSIENT, f"{words}, from something that is not an object store")
    if _EXPIRED.search(text):
        return RequestFailure(Outcome.EXPIRED, words)
    if code and code[1] == "UnsupportedAlgorithm":  # rclone's answer to a request with no signature.
        return RequestFailure(Outcome.DENIED, words)
    if code and code[1] in ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException"):
        return RequestFailure(Outcome.WRONG_REGION, words)
    return RequestFailure(_OUTCOME_OF_STATUS.get(status, Outcome.REFUSED), words)


def store_error(url: Url, failure: RequestFailure, *, is_signed: bool, timeout: float) -> StoreError:
    """The error for a request that has failed for good, with its cure."""
    outcome, words = failure
    if outcome is Outcome.TRANSIENT:
        problem = (
            f"the store could not be read for {timeout:g} s (at the last try, {words}). Check the address and the "
            "network, or raise timeout to wait out longer outages"
        )
    elif outcome is Outcome.EXPIRED:
        problem = f"the credentials or the URL's signature have expired ({words}). Make a new loader with new ones"
    elif outcome is Outcome.DENIED:
        problem = f"access is denied ({words}). {_cure_for_denial(url, is_signed=is_signed)}"
    elif outcome is Outcome.NO_RANGES:
        problem = f"the server does not honour Range requests ({words}). Download the file, or use a server that does"
    elif outcome is Outcome.COMPRESSED:
        problem = f"the server sends it compressed ({words}), so ranges of it cannot be read. Serve the file as it is"
    elif outcome is Outcome.WRONG_REGION:
        problem = (
            f'the bucket is in another region ({words}). Name that, as in storage_options={{"region": "eu-west-1"}}'
        )
    else:
        problem = f"the request failed ({words})"
    return StoreError(f"{url}: {problem}.", path=str(url))


def _cure_for_denial(url: Url, *, is_signed: bool) -> str:
    if url.location.scheme == hub.SCHEME:
        token = "The token may not allow this" if is_signed else "No token was sent. Set HF_TOKEN"
        return f"{token}. The hub also denies a repository that is misspelled, or whose terms have not been accepted"
    if is_signed:
        return "The credentials may be wrong or have expired, or may not allow this"
    if url.location.scheme not in CLOUDS:
        return "No credentials were sent. Pass them in storage_options"
    return (
        "No keys were found, so the request was not signed. Put keys in the environment or in storage_options, or pass "
        f'storage_options={{"{INSTANCE_CREDENTIALS}": True}} to use the role of this cloud machine'
    )
