"""Streams, states, reports, shards, keys and the protocol are as the first release had them."""

import json
import os
import re

import pytest

from pins import commands, data, streams, wire
from pins.digests import RELEASED, digest, released

STREAMS = released("streams")
#: Workers map files and share the decoding, so each way of reading is also run with them.
WITH_WORKERS = [
    *(f"storage: {storage}" for storage in data.STORAGES),
    "part: contiguous",
    "files",
    "windows: episodes.h5",
    "windows: gzip_episodes.h5, pad=edge",
    "patches: volumes",
    "patches: gzip_volumes",
    "mix: with a transform",
    "on_error=replace: damage",
    "read: cached",
]


@pytest.fixture(scope="module")
def data_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    data.write_all(folder)
    wire.copy_keys(folder)
    return folder


@pytest.fixture(autouse=True)
def in_data_folder(data_folder, monkeypatch):
    monkeypatch.chdir(data_folder)


def test_every_case_is_recorded():
    assert list(streams.CASES) == list(STREAMS)
    assert list(commands.REPORTS) == list(released("reports"))


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_has_its_released_ids_batches_and_state(name):
    assert streams.stream(name) == STREAMS[name]


@pytest.mark.parametrize("name", WITH_WORKERS)
def test_workers_give_the_released_stream(name):
    assert streams.stream(name, num_workers=2) == STREAMS[name]


@pytest.mark.parametrize("name", STREAMS)
def test_a_released_state_resumes_with_the_batches_that_followed_it(name):
    with streams.loader_for(name) as loader:
        loader.load_state_dict(json.loads(STREAMS[name]["state"]))
        assert digest(list(loader.with_ids())) == STREAMS[name]["after_state"]


@pytest.mark.parametrize("arguments", commands.REPORTS)
def test_a_command_prints_its_released_report(arguments):
    assert commands.report(arguments) == released("reports")[arguments]


def test_a_profile_keeps_its_released_keys_when_compared_with_a_released_one():
    assert commands.key_paths(commands.compared_profile()) >= set(released("report_keys")["profile"])


def test_the_report_of_devices_keeps_its_released_keys():
    assert commands.devices_keys() == released("report_keys")["devices"]


@pytest.mark.parametrize("name", commands.KEPT_SHARDS)
def test_shards_that_the_release_repacked_open_whole(name):
    assert commands.read_kept_shards(RELEASED, name) == released("kept_shards")[name]


@pytest.mark.parametrize("recipe", wire.RECIPES)
def test_a_server_with_a_released_key_gives_the_released_answers(recipe):
    assert wire.answers(recipe) == released("answers")[recipe]


@pytest.mark.parametrize("recipe", wire.RECIPES)
def test_a_client_with_a_released_key_sends_the_released_requests_and_reads_the_answers(recipe):
    assert wire.client(released("answers")[recipe]) == released("clients")[recipe]


def test_new_key_files_have_the_released_form(data_folder):
    def form(path):
        return re.sub("[0-9a-f]{64}", "<key>", path.read_text())

    os.remove("server.key")
    try:
        with wire.serving("rows"):
            for name in "server.key", "server.key.client":
                assert form(data_folder / name) == form(RELEASED / name)
    finally:
        wire.copy_keys(data_folder)
