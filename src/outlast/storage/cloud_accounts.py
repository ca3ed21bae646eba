"""The accounts that `aws` and `az` have signed in to. obstore by itself reads only the environment."""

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

_S3_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_AZURE_SIGN_IN = re.compile(
    r"AZURE_\w*(KEY|TOKEN|TOKEN_FILE|CLIENT_ID|OBJECT_ID|RESOURCE_ID|CLI|SIGNATURE|EMULATOR|CREDENTIAL_TYPE)"
    r"|(AZURE_)?(MSI|IDENTITY)_ENDPOINT"
)


def account_for(url: str) -> tuple[str, dict[str, Any]]:
    """The endpoint, if it is not the service's own, and more arguments for obstore's `from_url`. Uses no network."""
    scheme, _, rest = url.lower().partition("://")
    host = rest.partition("/")[0]
    if scheme in ("s3", "s3a"):
        settings = _aws(url)
        return settings.get("endpoint") or _variable(*_S3_ENDPOINTS), settings
    if scheme == "https" and host.endswith((".amazonaws.com", ".r2.cloudflarestorage.com")):
        return "", {name: value for name, value in _aws(url).items() if name == "credential_provider"}
    if scheme in ("az", "azure", "adl", "abfs", "abfss") or host.endswith((".windows.net", ".microsoft.com")):
        endpoint = _variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")
        return endpoint, {"use_azure_cli": True} if _uses_az_login() else {}
    return "", {}


def forget_credentials() -> None:
    """The next request reads them anew: another program may have renewed the profile's keys."""
    _aws_provider.cache_clear()


def _aws(url: str) -> dict[str, Any]:
    """The environment comes before the profile, as it does for `aws`."""
    has_keys = bool(_variable("AWS_ACCESS_KEY_ID")) or _is_true("AWS_SKIP_SIGNATURE")
    has_region = bool(_variable("AWS_REGION", "AWS_DEFAULT_REGION"))
    config = _variable("AWS_CONFIG_FILE") or "~/.aws/config"
    files = config, _variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials"
    has_profile = _variable("AWS_PROFILE", "AWS_DEFAULT_PROFILE") or any(_user_file(name) for name in files)
    settings: dict[str, Any] = {}
    # obstore finds a machine's role too, but would ask the metadata service where that is switched off.
    if not has_keys and (has_profile or _is_true("AWS_EC2_METADATA_DISABLED")):
        settings["credential_provider"] = _aws_credentials
    if has_profile and not (has_keys and has_region):
        region, endpoint = _aws_profile(url)
        if region and not has_region:
            settings["region"] = region
        # Keys from the environment may well be for another service than the profile's.
        if endpoint and not has_keys and not _variable(*_S3_ENDPOINTS):
            settings["endpoint"] = endpoint
    return settings


def _aws_profile(url: str) -> tuple[str | None, str | None]:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        session = Session()
        profile = session.get_scoped_config()
    except BotoCoreError as error:
        raise InputError(f"{url}: {error}. Check AWS_PROFILE and the files in ~/.aws.") from None
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    return profile.get("region"), services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url")


def _aws_credentials() -> Any:
    return _aws_provider(frozenset(item for item in os.environ.items() if item[0].startswith(("AWS_", "HOME"))))()


@lru_cache(maxsize=1)
def _aws_provider(environment: frozenset[tuple[str, str]]) -> Callable[[], Any]:
    """One for all stores, since signing in may take a request or a program."""
    from boto3 import Session
    from botocore.exceptions import NoCredentialsError
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = Session()
    if not session.get_credentials():
        raise NoCredentialsError
    # boto3 hands out keys with as little as 10 minutes left, and the provider's default would keep them for 30.
    return Boto3CredentialProvider(session, ttl=timedelta(minutes=10))


def _uses_az_login() -> bool:
    if any(value and _AZURE_SIGN_IN.fullmatch(name) for name, value in os.environ.items()):
        return False
    if shutil.which("az") and (
        profile := _user_file(f"{_variable('AZURE_CONFIG_DIR') or '~/.azure'}/azureProfile.json")
    ):
        with suppress(OSError, ValueError, KeyError):
            return bool(json.loads(profile.read_bytes())["subscriptions"])
    return False


def _user_file(name: str) -> Path | None:
    with suppress(OSError, RuntimeError):  # a container's user may have no home, or one that it cannot enter
        if (path := Path(name).expanduser()).is_file():
            return path
    return None


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _is_true(name: str) -> bool:
    return _variable(name).lower() in ("true", "1", "on", "yes", "y")
