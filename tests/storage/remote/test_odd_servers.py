"""Web servers and proxies that answer in unusual ways, and addresses that are spelled in unusual ways."""

import itertools
import os
import time

import pytest

from support import labels, loader_of, write_shards
from tensorgen import DataError
from tensorgen.storage.remote import requests
from tensorgen.storage.remote.objects import content_key
from tensorgen.util.urls import ObjectVersion, as_url, told_apart


def opened(store, **arguments):
    usual = {"storage_options": store.storage_options, "on_error": "skip", "max_errors": None}
    return loader_of("s3://bucket", **usual | arguments)


@pytest.mark.parametrize(
    "path", ["a%2Bb.h5", "a%2Fb.h5", "a%09b.h5", "caf%E9.h5", "a//b.h5", "a%3Db%2C%28c%29~.h5?Signature=a%2Bb"]
)
def test_an_address_is_sent_as_it_was_typed(store, path):
    write_shards(store.folder)
    targets = set()

    def as_first_shard(request):
        targets.add(request.path)
        request.path = "/bucket/s0.h5"

    store.intercept = as_first_shard
    with loader_of(f"{store.address}/{path}", timeout=1) as loader:
        assert labels(loader) == list(range(40))
    assert targets == {f"/{path}"}


def test_files_of_one_size_and_time_that_only_a_token_tells_apart_share_no_pages(store, tmp_path):
    for path in write_shards(store.folder, rows=(4, 4)):
        os.utime(path, (10**9, 10**9))

    def by_query(request):
        request.path = f"/bucket/s{request.path[-1]}.h5"

    store.intercept, store.validators = by_query, ("Last-Modified",)
    for number, expected in enumerate([[0, 1, 2, 3], [4, 5, 6, 7]]):
        with loader_of(f"{store.address}/download?token={number}", disk_cache=tmp_path / "pages") as loader:
            assert labels(loader) == expected


def test_a_new_signature_keeps_the_content_key_unless_both_urls_are_listed():
    urls = [as_url(f"https://host/a.h5?token={number}") for number in range(2)]
    for url in urls:
        url.version = ObjectVersion(100, "size-and-time", 1)
    assert len(set(map(content_key, urls))) == 1
    assert len(set(map(content_key, told_apart(urls)))) == 2


@pytest.mark.parametrize("range_status", [206, 200])
@pytest.mark.parametrize("status", [404, 200])
def test_the_page_of_a_proxy_whose_store_is_down_is_an_outage(store, status, range_status):
    write_shards(store.folder)
    store.range_status = range_status
    with opened(store, timeout=0.5) as loader:
        store.intercept = lambda request: request.reply(status, "<html>No backend</html>", ETag='"page"')
        with pytest.raises(DataError, match="the store could not be read"):
            list(loader)


def test_a_status_404_that_is_not_the_buckets_own_leaves_no_file_out(store):
    write_shards(store.folder)
    store.intercept = lambda request: "s1.h5" in request.path and request.reply(404, "<html>No backend</html>")
    urls = [f"s3://bucket/s{number}.h5" for number in range(3)]
    with pytest.raises(DataError, match=r"s1\.h5: the store could not be read.*status 404"):
        loader_of(urls, storage_options=store.storage_options, on_error="skip", timeout=0.3)


def test_a_server_that_compresses_its_answers_is_named(store):
    headers = {"Content-Range": "bytes 0-0/100", "Content-Encoding": "gzip"}
    store.intercept = lambda request: request.reply(206, "x", **headers)
    with pytest.raises(DataError, match="sends it compressed"):
        loader_of(f"{store.address}/a.h5", on_error="skip", timeout=1)


def test_a_loop_of_redirects_is_named(store):
    store.intercept = lambda request: request.reply(302, Location="/a.h5")
    with pytest.raises(DataError, match="redirected too many times"):
        loader_of(f"{store.address}/a.h5", timeout=4)


def test_a_key_with_a_line_end_is_named(store):
    with pytest.raises(DataError, match="a line end"):
        loader_of("s3://bucket/a.h5", storage_options=store.storage_options | {"access_key_id": "a\n"}, timeout=4)


def test_a_server_without_tls_is_named(store):
    store.RequestHandlerClass = lambda connection, *_: connection.recv(9999) and connection.sendall(b"HTTP/1.1 400\r\n")
    with pytest.raises(DataError, match="does not use TLS"):
        loader_of(store.address.replace("http", "https") + "/a.h5", timeout=4)


def test_a_web_page_in_place_of_a_listing_is_named(store):
    store.intercept = lambda request: request.reply(200, "Please log in")
    with pytest.raises(DataError, match="not a listing"):
        opened(store, timeout=0.3)


def test_a_range_that_trickles_in_is_asked_for_again(store):
    write_shards(store.folder, rows=[40])
    numbers = itertools.count()

    def trickle(request):
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        headers = {"Content-Range": f"bytes {first}-{last}/{request.file.stat().st_size}"}
        request._begin(206, headers | {"Content-Length": str(last + 1 - first)}, 0)
        while True:  # It ends once the client gives up.
            request.wfile.write(b"0")
            time.sleep(0.05)

    with opened(store, timeout=2) as loader:
        store.intercept = lambda request: next(numbers) == 0 and trickle(request)
        assert labels(loader) == list(range(40))


def test_a_long_wait_is_logged_once_with_its_cause(store, monkeypatch, caplog):
    monkeypatch.setattr(requests, "_QUIET_SECONDS", 0)
    store.intercept = lambda request: request.reply(503)
    with pytest.raises(DataError):
        loader_of(f"{store.address}/a.h5?sig=hunter", timeout=0.5)
    assert caplog.messages == [f"{store.address}/a.h5 cannot be read (status 503). It is tried again for up to 0.5 s."]
