"""The settings for keys that AWS's own tools follow, and obstore does not."""

import os
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from asyncloader._util.exceptions import require, summary
from asyncloader.errors import DownloadError

# With any of these options or variables, obstore knows how to sign without asking the machine.
_SOURCES = {
    "access_key_id",
    "container_credentials_full_uri",
    "container_credentials_relative_uri",
    "credential_provider",
    "skip_signature",
    "web_identity_token_file",
}
_KEYS_LAST = timedelta(minutes=10)  # boto3 renews keys that have less time left than this.


def for_s3(path: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The further arguments of an `S3Store`, which are the keys of `AWS_PROFILE` if it has none."""
    variables = [pair for pair in os.environ.items() if pair[0].startswith("AWS_")]
    for name, value in [*variables, *settings.items()]:
        is_set = str(value).lower() not in ("", "0", "false")
        if is_set and name.lower().removeprefix("aws_") in _SOURCES:
            return {}
    if profile := os.environ.get("AWS_PROFILE"):
        try:
            auth = require("obstore.auth.boto3", purpose="Reading a profile", install="boto3")
            return {"credential_provider": auth.Boto3CredentialProvider(ttl=_KEYS_LAST)}
        except Exception as error:  # The machine's own keys may still work.
            warnings.warn(f"AWS_PROFILE={profile!r} is not used: {summary(error)}", stacklevel=1)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise missing(path, "AWS_EC2_METADATA_DISABLED forbids asking the machine for its own")
    return {}


def missing(path: str, reason: str) -> DownloadError:
    return DownloadError(
        f"There are no keys for {path!r}, and {reason}. Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or "
        "give keys or a credential_provider in storage_options. For a public bucket, pass "
        'storage_options={"skip_signature": True}.'
    )
