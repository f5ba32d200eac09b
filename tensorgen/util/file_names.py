"""The spelling of a data file's name, which is a path or a URL. Nothing here touches a file."""

from __future__ import annotations

import os
import re

_URL = re.compile(r"(\w+)://")


def url_scheme(name: str) -> str:
    """A URL's scheme, or "" for a path."""
    url = _URL.match(name)
    return url[1] if url else ""


def full_name(name: str, folder: str = "") -> str:
    """A name that means the same file from any working directory. A relative one is taken from `folder`."""
    joined = name if url_scheme(name) else os.path.join(folder, name)
    return joined if url_scheme(joined) else os.path.abspath(joined)
