"""The spelling of a data file's name, which is a path or a URL. Nothing here touches a file."""

from __future__ import annotations

import os

from tensorgen.util.urls import Access, as_url, url_scheme

#: The endings of the files that a folder is searched for.
SUFFIXES = (".h5", ".hdf5", ".hd5", ".hdf", ".he5", ".h5ad")
#: Those that it is searched for if it has none of the first, beside which they often hold other things.
OTHER_SUFFIXES = (".nc", ".nc4", ".nwb", ".mat")


def full_name(name: str, folder: str = "", access: Access | None = None) -> str:
    """A name that means the same file from any working directory. A relative one is taken from `folder`."""
    if url_scheme(name):
        return as_url(name, access)
    if not url_scheme(folder) or os.path.isabs(name):
        return os.path.abspath(os.path.join(folder, name))
    address, mark, query = folder.partition("?")
    return as_url(os.path.join(address, name) + mark + query, access)
