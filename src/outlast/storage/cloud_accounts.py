"""Using the accounts that `aws` and `az` have signed in to. By itself, obstore reads only the environment."""

import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

from outlast.errors import InputError

ClientOptions = dict[str, Any]
"""Keyword arguments for obstore's `from_url`."""

_S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_AZURE_CREDENTIAL_VARIABLE = re.compile(
    r"AZURE_\w*(KEY|TOKEN|TOKEN_FILE|CLIENT_ID|OBJECT_ID|RESOURCE_ID|CLI|SIGNATURE|EMULATOR|CREDENTIAL_TYPE)"
    r"|(AZURE_)?(MSI|IDENTITY)_ENDPOINT"
)


def account_for(url: str) -> tuple[str, ClientOptions]:
    """Return the endpoint that serves a storage URL, and the options that make obstore use the user's account.

    The endpoint is an empty string where it is the service's default. This uses no network.
    """
    scheme, _, rest = url.lower().partition("://")
    host = rest.partition("/")[0]
    if scheme in ("s3", "s3a"):
        options = _aws_options(url)
        return options.get("endpoint") or _first_variable(*_S3_ENDPOINT_VARIABLES), options
    if scheme == "https" and host.endswith((".amazonaws.com", ".r2.cloudflarestorage.com")):
        # Such a URL names its own endpoint and region.
        return "", {name: value for name, value in _aws_options(url).items() if name == "credential_provider"}
    if scheme in ("az", "azure", "adl", "abfs", "abfss") or host.endswith((".windows.net", ".microsoft.com")):
        endpoint = _first_variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
        return endpoint, {"use_azure_cli": True} if _should_use_az_login() else {}
    return "", {}


def forget_credentials() -> None:
    """Make the next request read the AWS credentials again, since another program may have renewed them."""
    _aws_provider.cache_clear()


def _aws_options(url: str) -> ClientOptions:
    """Return the credentials, region and endpoint to take from the AWS profile. As for `aws`, the environment wins."""
    has_keys = bool(_first_variable("AWS_ACCESS_KEY_ID")) or _is_variable_true("AWS_SKIP_SIGNATURE")
    has_region = bool(_first_variable("AWS_REGION", "AWS_DEFAULT_REGION"))
    has_profile = _has_aws_profile()
    options: ClientOptions = {}
    # obstore can find a machine's role by itself, but it would ask the metadata service even where that is turned off.
    if not has_keys and (has_profile or _is_variable_true("AWS_EC2_METADATA_DISABLED")):
        options["credential_provider"] = _aws_credentials
    if has_profile and not (has_keys and has_region):
        region, endpoint = _read_aws_profile(url)
        if region and not has_region:
            options["region"] = region
        # Keys from the environment may well be for another service than the profile's endpoint.
        if endpoint and not has_keys and not _first_variable(*_S3_ENDPOINT_VARIABLES):
            options["endpoint"] = endpoint
    return options


def _has_aws_profile() -> bool:
    """Return whether the environment names an AWS profile, or the user has a file that may hold the default one."""
    if _first_variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE"):
        return True
    config = _first_variable("AWS_CONFIG_FILE") or "~/.aws/config"
    credentials = _first_variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"
    return bool(_existing_file(config) or _existing_file(credentials))


def _read_aws_profile(url: str) -> tuple[str | None, str | None]:
    """Return the region and the S3 endpoint of the current AWS profile. `url` is named in the error message."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        session = Session()
        profile = session.get_scoped_config()
    except BotoCoreError as error:
        raise InputError(f"{url}: {error}. Check AWS_PROFILE and the files in ~/.aws.") from None
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    endpoint = services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")
    return profile.get("region"), endpoint


def _aws_credentials() -> object:
    """Return the current AWS keys, from boto3. obstore calls this whenever it needs keys."""
    environment = frozenset((name, value) for name, value in os.environ.items() if name.startswith(("AWS_", "HOME")))
    provider = _aws_provider(environment)
    return provider()


@lru_cache(maxsize=1)
def _aws_provider(environment: frozenset[tuple[str, str]]) -> Callable[[], object]:
    """Return a source of AWS keys that all stores share, since signing in may take a request or run a program.

    `environment` is only the key of the cache: a change to the variables that boto3 reads gives a new provider.
    """
    from boto3 import Session
    from botocore.exceptions import NoCredentialsError
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = Session()
    if not session.get_credentials():
        raise NoCredentialsError
    # boto3 hands out keys with as little as 10 minutes left, and by default the provider would keep them for 30.
    return Boto3CredentialProvider(session, ttl=timedelta(minutes=10))


def _should_use_az_login() -> bool:
    """Return whether the user has signed in with `az login`, and the environment gives no other Azure credentials."""
    if any(value and _AZURE_CREDENTIAL_VARIABLE.fullmatch(name) for name, value in os.environ.items()):
        return False
    config_folder = _first_variable("AZURE_CONFIG_DIR") or "~/.azure"
    profile = _existing_file(f"{config_folder}/azureProfile.json")
    if not profile or not shutil.which("az"):
        return False
    try:
        return bool(json.loads(profile.read_bytes())["subscriptions"])
    except (OSError, ValueError, KeyError):
        return False


def _existing_file(name: str) -> Path | None:
    """Return the file of that name, with `~` expanded, or None if it is not there."""
    with suppress(OSError, RuntimeError):  # A container's user may have no home folder, or one that it cannot enter.
        path = Path(name).expanduser()
        if path.is_file():
            return path
    return None


def _first_variable(*names: str) -> str:
    """Return the value of the first of these environment variables that is not empty, or an empty string."""
    for name in names:
        if value := os.environ.get(name):
            return value
    return ""


def _is_variable_true(name: str) -> bool:
    return _first_variable(name).lower() in ("true", "1", "on", "yes", "y")
