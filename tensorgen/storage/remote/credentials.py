"""The arguments for a bucket's client, from `storage_options` and the environment.

With no credentials, obstore would ask the cloud's metadata service for some. So a client that has none is made to send
its requests unsigned, unless the user passes `instance_credentials`.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorgen.errors import ConfigError
from tensorgen.settings import flag
from tensorgen.util.urls import WEB_SCHEMES, url_scheme

INSTANCE_CREDENTIALS = "instance_credentials"


class Cloud(NamedTuple):
    """What one cloud's options and environment variables are called."""

    #: The class in `obstore.store`.
    store_class: str
    #: What a variable's name begins with. An option may have that too, in lower case.
    prefixes: tuple[str, ...]
    #: Each way to authenticate with no metadata service, as the options that it needs together.
    credentials: tuple[tuple[str, ...], ...]
    #: For options that fsspec names otherwise, obstore's names.
    aliases: Mapping[str, str]
    #: A file of credentials that obstore finds by itself.
    usual_file: str | None = None


CLOUDS = {
    "s3": Cloud(
        "S3Store",
        ("aws_",),
        (("access_key_id",), ("secret_access_key",), ("web_identity_token_file", "role_arn")),
        {
            "key": "access_key_id",
            "secret": "secret_access_key",
            "token": "session_token",
            "endpoint_url": "endpoint",
            "region_name": "region",
        },
    ),
    "gs": Cloud(
        "GCSStore",
        ("google_",),
        (
            ("service_account",),
            ("service_account_path",),
            ("service_account_key",),
            ("application_credentials",),
            ("bearer_token",),
        ),
        {"endpoint_url": "base_url", "endpoint": "base_url"},
        "~/.config/gcloud/application_default_credentials.json",
    ),
    "az": Cloud(
        "AzureStore",
        ("azure_storage_", "azure_"),
        (
            ("account_key",),
            ("access_key",),
            ("master_key",),
            ("sas_key",),
            ("sas_token",),
            ("token",),
            ("bearer_token",),
            ("client_id", "client_secret", "tenant_id"),
            ("client_id", "federated_token_file", "tenant_id"),
            ("use_azure_cli",),
            ("use_emulator",),
        ),
        {},
    ),
}
# The variables from which obstore takes credentials.
_VARIABLES = {
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_ROLE_ARN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "GOOGLE_BEARER_TOKEN",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_ACCESS_KEY",
    "AZURE_STORAGE_MASTER_KEY",
    "AZURE_STORAGE_SAS_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_STORAGE_TOKEN",
    "AZURE_CLIENT_ID",
    "AZURE_CLIENT_SECRET",
    "AZURE_TENANT_ID",
    "AZURE_STORAGE_CLIENT_ID",
    "AZURE_STORAGE_CLIENT_SECRET",
    "AZURE_STORAGE_TENANT_ID",
    "AZURE_FEDERATED_TOKEN_FILE",
    "AZURE_USE_AZURE_CLI",
    "AZURE_STORAGE_USE_EMULATOR",
}
_SWITCHES = "use_azure_cli", "use_emulator"
_TRUE = "true", "1", "yes", "on", "y"


def bucket_arguments(scheme: str, storage_options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of obstore's store for a scheme. They always say whether requests are signed."""
    cloud = CLOUDS[scheme]
    given = nested_options(storage_options, "config") | dict(storage_options)
    options = {_option_name(cloud, name): value for name, value in given.items() if value is not None}
    options.pop("config", None)
    for name in options.keys() & {"endpoint", "base_url"}:
        check_endpoint(options[name])
    may_ask_instance = flag(f"storage_options' {INSTANCE_CREDENTIALS}", options.pop(INSTANCE_CREDENTIALS, False))
    is_anonymous = _is_true(options.pop("anon", False)) or _is_true(options.pop("skip_signature", False))
    is_anonymous |= _is_true(os.environ.get(f"{cloud.prefixes[-1].upper()}SKIP_SIGNATURE"))
    can_sign = may_ask_instance or "credential_provider" in options or _has_credentials(cloud, options)
    if scheme == "az" and not (may_ask_instance or is_anonymous):
        _refuse_managed_identity(options)
    if scheme == "s3":
        options |= _over_aws_variables(options)
    return options | {"skip_signature": is_anonymous or not can_sign}


def nested_options(options: Mapping[str, Any], name: str) -> dict[str, Any]:
    """An option that is itself a dict. It is empty if the option is absent."""
    nested = options.get(name) or {}
    if not isinstance(nested, Mapping):
        raise ConfigError(f"storage_options' {name} must be a dict, not this {type(nested).__name__}.")
    return dict(nested)


def check_endpoint(endpoint: object) -> None:
    if url_scheme(str(endpoint)).lower() not in WEB_SCHEMES:
        raise ConfigError("storage_options' endpoint must begin with https:// or http://.")


def _refuse_managed_identity(options: Mapping[str, Any]) -> None:
    """With that type of credential, obstore asks the metadata service even if it has been given keys."""
    if options.get("credential_type", os.environ.get("AZURE_CREDENTIAL_TYPE")) == "managed_identity":
        raise ConfigError(
            "credential_type or AZURE_CREDENTIAL_TYPE is managed_identity, which contacts Azure's metadata service. "
            f'To allow that, pass storage_options={{"{INSTANCE_CREDENTIALS}": True}}.'
        )


def _over_aws_variables(options: Mapping[str, Any]) -> dict[str, Any]:
    """Further arguments, without which obstore would mix in variables that are meant for another store."""
    arguments: dict[str, Any] = {}
    if "endpoint" in options and "AWS_ENDPOINT_URL_S3" in os.environ:
        arguments["aws_endpoint_url_s3"] = options["endpoint"]
    keys = {
        name: options.get(name, os.environ.get(f"AWS_{name.upper()}"))
        for name in ("access_key_id", "secret_access_key")
    }
    token = os.environ.get("AWS_SESSION_TOKEN", os.environ.get("AWS_TOKEN"))
    if token is None or not all(keys.values()) or options.keys() & {"session_token", "credential_provider"}:
        return arguments
    if not token or keys["access_key_id"] != os.environ.get("AWS_ACCESS_KEY_ID"):
        # The token does not belong to these keys, and only a provider can say that there is none.
        arguments["credential_provider"] = lambda: keys | {"token": None, "expires_at": None}
    return arguments


def _option_name(cloud: Cloud, name: str) -> str:
    name = name.lower()
    name = name.removeprefix(next((prefix for prefix in cloud.prefixes if name.startswith(prefix)), ""))
    return cloud.aliases.get(name, name)


def _has_credentials(cloud: Cloud, options: Mapping[str, Any]) -> bool:
    variables = (name for name in _VARIABLES if name.lower().startswith(cloud.prefixes))
    given = {_option_name(cloud, name): os.environ[name] for name in variables if name in os.environ} | dict(options)
    given |= {name: _is_true(given.get(name)) for name in _SWITCHES}
    if any(all(given.get(name) for name in names) for names in cloud.credentials):
        return True
    return (
        cloud.usual_file is not None and "HOME" in os.environ and os.path.isfile(os.path.expanduser(cloud.usual_file))
    )


def _is_true(value: object) -> bool:
    return str(value).lower() in _TRUE
