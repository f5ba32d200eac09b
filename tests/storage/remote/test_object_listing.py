"""Prefixes and globs, in buckets and on the Hugging Face hub."""

import json
from urllib.parse import urlsplit

import pytest

from support import labels, loader_of, write_shards
from tensorgen import ConfigError, DataError
from tensorgen.storage.paths import find_files
from tensorgen.util.urls import Access

NAMES = ["a2.h5", "a10.h5", "b [1]+%é.h5", "c.dat", ".hidden.h5", "sub/d.h5", "sub/e.nc", "grids/f.nc", "sub2/x/g.hdf5"]


def listed(store, pattern):
    found = find_files(f"s3://bucket/{pattern}", Access.checked(store.storage_options))
    return [url.removeprefix("s3://bucket/") for url in found]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(b"0")


@pytest.mark.parametrize(
    "pattern", ["", "*.h5", "a?.h5", "*", "sub", "sub/", "grids", "sub*", "**/*.h5", "*/*/*", "c.dat", "b [1]+%é.h5"]
)
def test_a_pattern_finds_what_it_finds_on_a_disk(store, pattern):
    fill(store.folder, NAMES)
    on_disk = [path.removeprefix(f"{store.folder}/") for path in find_files(f"{store.folder}/{pattern}")]
    assert listed(store, pattern) == on_disk


def test_a_listing_of_several_pages_is_whole(store):
    names = [f"{number}.h5" for number in range(2050)]
    fill(store.folder, names)
    assert listed(store, "") == listed(store, "*.h5") == names


@pytest.mark.parametrize(
    ("pattern", "words"),
    [("*.nwb", "No object matches"), ("absent", "There is no object"), ("absent.h5", "There is no file"), ("", "glob")],
)
def test_a_pattern_that_finds_nothing_says_so(store, pattern, words):
    fill(store.folder, ["c.dat"])
    with pytest.raises(ConfigError, match=words):
        listed(store, pattern)


def test_a_web_server_cannot_be_searched(store):
    with pytest.raises(ConfigError, match="list of the files' URLs"):
        find_files(f"{store.address}/bucket/*.h5")


def test_the_hub_is_listed_and_read_through_its_addresses(store, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    paths = write_shards(store.folder / "train")
    tree, files = "/api/datasets/lab/scans/tree/v1/train", "/datasets/lab/scans/resolve/v1/"

    def as_hub(request):
        if request.path.startswith(("/api", "/datasets")) and request.headers["Authorization"] != "Bearer the-token":
            return request.reply(401)
        if request.path.startswith(files):
            return request.reply(302, Location=f"/bucket/{request.path.removeprefix(files)}")
        if urlsplit(request.path).path != tree:
            return False
        is_first = "cursor" not in request.path
        page = [{"type": "file", "path": f"train/{path.name}", "size": 1, "oid": "0"} for path in paths]
        link = {"Link": f'<{store.address}{tree}?cursor=1>; rel="next"'} if is_first else {}
        return request.reply(200, json.dumps(page[:2] if is_first else page[2:]), **link)

    store.intercept = as_hub
    options = {"endpoint": store.address, "token": "the-token"}
    with loader_of("hf://datasets/lab/scans@v1/train/*.h5", storage_options=options) as loader:
        assert labels(loader) == list(range(100))


def test_an_offline_hub_is_named_at_once(store, monkeypatch, request):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    # Before version 1, the library keeps HTTP sessions that are online or offline for good.
    if reset_sessions := getattr(pytest.importorskip("huggingface_hub.utils._http"), "reset_sessions", None):
        reset_sessions()
        request.addfinalizer(reset_sessions)
    with pytest.raises(DataError, match="HF_HUB_OFFLINE"):
        find_files("hf://datasets/lab/scans/*.h5", Access.checked({"endpoint": store.address, "token": False}, 2))


@pytest.mark.parametrize("path", ["", "a.h5"])
@pytest.mark.parametrize(("token", "words"), [(False, "Set HF_TOKEN"), ("the-token", "The token may not allow")])
def test_a_denial_by_the_hub_names_its_causes(store, path, token, words):
    pytest.importorskip("huggingface_hub")
    store.intercept = lambda request: request.reply(401)
    with pytest.raises(DataError, match=f"{words}.*misspelled"):
        find_files(f"hf://datasets/lab/scans/{path}", Access.checked({"endpoint": store.address, "token": token}))
