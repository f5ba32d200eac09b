"""What is sent to authenticate, and where secrets may not go. No test here contacts anything but its own server."""

import json
import logging
import traceback

import pytest

from bench.object_server import ObjectServer
from support import labels, loader_of, samples_of, write_shards
from tensorgen import ConfigError, DataError
from tensorgen.storage.remote.clients import target_of
from tensorgen.storage.remote.credentials import bucket_arguments
from tensorgen.util.urls import Access, as_url, without_secrets

pytestmark = pytest.mark.usefixtures("store")

ACCOUNT = {"az": {"account_name": "lab"}}


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize("options", [{}, {"skip_signature": False}, {"anon": False}, {"instance_credentials": False}])
def test_with_no_keys_the_client_that_is_built_never_asks_for_any(scheme, options, monkeypatch):
    for name in "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_WEB_IDENTITY_TOKEN_FILE", "AZURE_CLIENT_ID":
        monkeypatch.setenv(name, "/incomplete")
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "false")
    client = target_of(as_url(f"{scheme}://bucket/a.h5", Access.checked(options | ACCOUNT.get(scheme, {}))), 1).client
    assert str(client.config["skip_signature"]).lower() == "true"


@pytest.mark.parametrize(
    ("scheme", "options", "variables"),
    [
        ("s3", {"instance_credentials": True}, {}),
        ("s3", {"key": "a", "secret": "b"}, {}),
        ("s3", {"AWS_ACCESS_KEY_ID": "a", "aws_secret_access_key": "b"}, {}),
        ("s3", {}, {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}),
        ("gs", {}, {"GOOGLE_APPLICATION_CREDENTIALS": "keys.json"}),
        ("az", {"sas_token": "sig=a"}, {}),
        ("az", {}, {"AZURE_CLIENT_ID": "a", "AZURE_CLIENT_SECRET": "b", "AZURE_TENANT_ID": "c"}),
    ],
)
def test_requests_are_signed_with_keys_or_on_request(scheme, options, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert bucket_arguments(scheme, options)["skip_signature"] is False
    assert bucket_arguments(scheme, options | {"anon": True})["skip_signature"] is True


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_read_named_objects_unsigned(store, scheme):
    write_shards(store.folder)
    options = {"endpoint": store.address} | ACCOUNT.get(scheme, {})
    with loader_of(f"{scheme}://bucket/s0.h5", storage_options=options) as loader:
        assert labels(loader) == list(range(40))


def test_secrets_are_sent_and_appear_nowhere_else(store, cache_folder, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    write_shards(store.folder)
    address = store.address.replace("//", "//me:hunter2@")
    urls = [f"{address}/bucket/s{number}.h5?X-Amz-Signature=hunter3{number}&a=%2F" for number in range(4)]
    arguments = {"storage_options": {"headers": {"X-Key": "hunter4"}}, "on_error": "skip", "max_errors": None}
    with loader_of(urls, disk_cache=tmp_path / "pages", **arguments) as loader:
        shown = [list(loader.with_ids()), loader.state_dict(), loader, loader.stats, loader.samples]
    assert all("Signature=hunter3" in each.target and each.target.endswith("&a=%2F") for each in store.log)
    assert {(each.headers["authorization"], each.headers["x-key"]) for each in store.log} == {
        ("Basic bWU6aHVudGVyMg==", "hunter4")
    }
    for answer in 403, 418, 500:
        store.intercept = lambda request, status=answer: request.reply(status, request.path)
        with pytest.raises(DataError) as raised:
            loader_of(urls, timeout=0.2, **arguments)
        shown += [traceback.format_exception(raised.value), vars(raised.value), raised.value.__context__]
    files = [path for folder in (cache_folder, tmp_path / "pages") for path in folder.rglob("*") if path.is_file()]
    text = json.dumps(shown, default=repr) + caplog.text + str(files) + str([path.read_bytes() for path in files])
    assert "s0.h5" in text
    assert "hunter" not in text


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("s3://key:hunter/2@bucket/a.h5", None, "takes no login or query"),
        ("az://container/a.h5?sv=1&sig=hunter", None, "takes no login or query"),
        ("ftp://me:hunter@127.0.0.1/a.h5", None, "none of the kinds"),
        ("s3://bucket/a.h5", {"pasword": "hunter", "endpoint": "http://127.0.0.1:9"}, "pasword"),
        ("http://127.0.0.1:9/a.h5", {"secret": "hunter"}, "take only 'headers'"),
        ("s3://bucket/a.h5", "hunter", "must be a dict"),
    ],
)
def test_wrong_arguments_are_refused_without_repeating_a_secret(url, options, words):
    with pytest.raises(ConfigError, match=words) as raised:
        samples_of(url, storage_options=options)
    assert "hunter" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:hun/ter@host/a.csv", "https://host/a.csv"),
        ("https://me:hun#ter@host/a.csv", "https://host/a.csv"),
        ("https://host/a.csv?hunter", "https://host/a.csv"),
        ("https://host:8000/me@2/a.csv", "https://host:8000/me@2/a.csv"),
        ("hf://datasets/lab/scans@v1/a?.h5", "hf://datasets/lab/scans@v1/a?.h5"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    ("url", "words"),
    [("https://me:hunter/2@host/a.h5", "%2F"), ("az://container/a.h5?sig=hunter/2", "no login or query")],
)
def test_a_secret_with_a_slash_does_not_become_part_of_a_name(url, words):
    with pytest.raises(ConfigError, match=words) as raised:
        as_url(url)
    assert "hunter" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "options", "words"),
    [
        ("s3://bucket/a.h5", {"endpoint": "127.0.0.1:9"}, "must begin with https://"),
        ("hf://datasets/lab/scans/a.h5", {"endpoint": "127.0.0.1:9"}, "must begin with https://"),
        ("s3://bucket/a.h5", {"prefix": "train"}, "Put a prefix in the URL"),
        ("s3://bucket/a.h5", {"retry_config": {}}, "pass timeout"),
        ("s3://bucket/a.h5", {"client_options": "hunter"}, "client_options must be a dict"),
        ("http://127.0.0.1:9/a.h5", {"headers": "X-Key: hunter"}, "headers must be a dict"),
        ("s3://bucket/a.h5", {"key": "a", "secret": "s", "pasword": "hunter"}, "'pasword' is not valid for store"),
        ("az://container/a.h5", {"account_name": "lab", "credential_type": "managed_identity"}, "instance_credentials"),
    ],
)
def test_no_client_is_built_from_wrong_options(url, options, words):
    with pytest.raises(ConfigError, match=words) as raised:
        target_of(as_url(url, Access.checked(options)), 1)
    assert "hunter" not in str(raised.value)


def test_keys_in_the_config_option_sign_requests(store):
    write_shards(store.folder)
    assert len(samples_of("s3://bucket", storage_options={"config": store.storage_options})) == 100
    assert all("the-key-id" in request.headers["authorization"] for request in store.log)


def test_the_endpoint_that_is_given_comes_before_that_of_the_environment(store, monkeypatch):
    write_shards(store.folder)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{store.address}/elsewhere")
    assert len(samples_of("s3://bucket", storage_options=store.storage_options)) == 100


@pytest.mark.parametrize(
    ("key_id", "options", "sent"),
    [("the-key-id", {}, "theirs"), ("another", {}, None), ("another", {"token": "ours"}, "ours")],
)
def test_a_session_token_is_sent_only_with_its_own_keys(store, monkeypatch, key_id, options, sent):
    write_shards(store.folder)
    for name, value in {"ACCESS_KEY_ID": key_id, "SECRET_ACCESS_KEY": "b", "SESSION_TOKEN": "theirs"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    samples_of("s3://bucket", storage_options=store.storage_options | options)
    assert {request.headers.get("x-amz-security-token") for request in store.log} == {sent}
    assert all("the-key-id" in request.headers["authorization"] for request in store.log)


def test_a_credential_provider_that_fails_is_named(store):
    def provider():
        raise RuntimeError("hunter")

    options = {"endpoint": store.address, "credential_provider": provider}
    with pytest.raises(DataError, match="the credential_provider raised an error") as raised:
        samples_of("s3://bucket/a.h5", storage_options=options)
    assert "hunter" not in str(raised.value)


def test_a_worker_that_cannot_make_a_client_skips_no_sample(store, monkeypatch):
    write_shards(store.folder)
    samples = samples_of("s3://bucket", storage_options=store.storage_options)
    monkeypatch.setenv("AWS_UNSIGNED_PAYLOAD", "neither true nor false")
    with pytest.raises(DataError, match=r"^No client for s3://bucket/ can be made"):
        with loader_of(samples, on_error="skip", max_errors=None, timeout=7) as loader:
            list(loader)


def test_a_redirect_to_another_server_carries_no_login(store):
    write_shards(store.folder)
    with ObjectServer(store.root) as front:
        front.intercept = lambda request: request.reply(307, Location=f"{store.address}/bucket/s0.h5?sig=hunter")
        with loader_of(front.address.replace("//", "//me:hunter@") + "/latest.h5") as loader:
            assert labels(loader) == list(range(40))
    assert all("authorization" in request.headers for request in front.log)
    assert not any("authorization" in request.headers for request in store.log)


def test_requests_to_azures_emulator_are_signed(store, monkeypatch):
    write_shards(store.root / "devstoreaccount1/container")
    monkeypatch.setenv("AZURITE_BLOB_STORAGE_URL", store.address)
    options = {"use_emulator": True, "endpoint": store.address, "account_name": "devstoreaccount1"}
    assert len(samples_of("az://container/s0.h5", storage_options=options)) == 40
    assert all("authorization" in request.headers for request in store.log)
