"""The Hugging Face hub, whose files are read from their HTTPS addresses."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from tensorgen.errors import ConfigError
from tensorgen.storage.remote.credentials import check_endpoint
from tensorgen.util.libraries import require_library
from tensorgen.util.urls import Location

SCHEME = "hf"

_FORM = re.compile(
    r"(?:(?P<kind>dataset|space|model)s/)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[\w.-]+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)


class HubPath(NamedTuple):
    """A file or a folder in a repository of the hub."""

    #: "dataset", "space" or "model".
    kind: str
    repository: str
    revision: str
    path: str

    @classmethod
    def of(cls, location: Location) -> HubPath:
        parts = _FORM.fullmatch(f"{location.host}/{location.path}")
        if parts is None:
            raise ConfigError(
                f"{location.name} must have the form hf://datasets/OWNER/NAME/PATH, or NAME@REVISION for a revision."
            )
        revision = unquote(parts["revision"] or "main")
        return cls(parts["kind"] or "model", parts["repository"], revision, parts["path"] or "")

    def repository_address(self, options: Mapping[str, Any]) -> str:
        """The address below which the repository's files lie."""
        folder = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{_endpoint(options)}/{folder}{self.repository}/resolve/{quote(self.revision, safe='')}"

    def list_folder(self, options: Mapping[str, Any]) -> list[str]:
        """The paths in the repository of all files below this folder. It blocks, with no timeout of its own."""
        hub = _library()
        entries = hub.HfApi(_endpoint(options), token=token(options) or False).list_repo_tree(
            self.repository, self.path.strip("/") or None, recursive=True, revision=self.revision, repo_type=self.kind
        )
        return [entry.path for entry in entries if hasattr(entry, "size")]


def token(options: Mapping[str, Any]) -> str | None:
    """The token that was given, or else the one of `HF_TOKEN` or of a login. `token=False` sends none."""
    given = options.get("token")
    return _library().get_token() if given in (None, True) else given or None


def _endpoint(options: Mapping[str, Any]) -> str:
    if endpoint := options.get("endpoint"):
        check_endpoint(endpoint)
    return str(endpoint or _library().constants.ENDPOINT).rstrip("/")


def _library() -> Any:
    return require_library("huggingface_hub", "Reading hf:// URLs")
