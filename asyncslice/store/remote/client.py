"""Making an obstore client."""

import os
from collections.abc import Mapping
from configparser import RawConfigParser
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from asyncslice import forks
from asyncslice.errors import UsageError
from asyncslice.store.remote.address import WEB_SCHEMES, Address
from asyncslice.store.remote.failures import describe

_CLASSES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
# With any of these, as an option or as an AWS_ variable, the user has said how to sign in.
_AWS_SIGN_INS = ("access_key_id", "skip_signature", "web_identity_token_file")
_PROFILE_SIGN_INS = ("sso_", "login_session", "credential_process", "role_arn", "aws_access_key_id")


def connect(address: Address, arguments: Mapping[str, Any]) -> Any:
    """A client whose keys are relative to the store's root. It makes no request yet."""
    # obstore's first request starts threads that all later ones depend on, time-outs included. A
    # forked child has none of them, and would hang.
    if _first_generation() != forks.generation:
        raise UsageError(
            f"{address.public} cannot be read in this process: it was forked from one that had "
            "already used obstore, which does not survive a fork. Start processes afresh: give "
            'torch\'s DataLoader multiprocessing_context="spawn", or use AsyncSliceLoader without '
            "a multiprocessing_context."
        )
    if find_spec("obstore") is None:
        raise UsageError(
            f"Reading {address.public} takes obstore, which is in the `remote` extra: "
            "pip install obstore"
        )
    from obstore import store

    try:
        if address.scheme in WEB_SCHEMES:
            query = f"?{address.query}" if address.query else ""
            return store.HTTPStore(address.public + query, **arguments)
        resolved = _with_aws_profile(arguments) if address.scheme == "s3" else arguments
        kind = getattr(store, _CLASSES[address.scheme])
        return kind(address.host, prefix=address.path or None, **resolved)
    except Exception as error:
        problem = describe(error, address, arguments)
    # Outside the handler, so that the original, which may quote a secret, is not chained.
    raise UsageError(
        f"Cannot set up access to {address.public}: {problem}. Check storage_options and the "
        "environment's credentials."
    )


@cache
def _first_generation() -> int:
    """The `forks.generation` of the process that connected first."""
    return forks.generation


def _with_aws_profile(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Add what the profile in ~/.aws says, which boto3 reads and obstore does not."""
    resolved = dict(arguments)
    profile = resolved.pop("profile", None)
    given = {name.lower().removeprefix("aws_") for name, value in resolved.items() if value}
    variables = {name.lower()[4:] for name in os.environ if name.startswith("AWS_")}
    if given & {"credential_provider", *_AWS_SIGN_INS}:
        return resolved
    implied = not variables & {*_AWS_SIGN_INS} and (
        "profile" in variables or _has_default_profile()
    )
    if not (profile or implied):
        return resolved
    if find_spec("boto3") is None:
        raise UsageError("reading an AWS profile takes boto3 (pip install boto3)")
    import boto3  # type: ignore[import-untyped, import-not-found, unused-ignore]
    import botocore.session  # type: ignore[import-untyped, import-not-found, unused-ignore]
    from obstore.auth.boto3 import Boto3CredentialProvider

    settings = botocore.session.Session(profile=profile)
    region = resolved.get("region") or os.environ.get("AWS_REGION")
    session = boto3.Session(botocore_session=settings, region_name=region)
    # boto3 hands out keys that may have only ten minutes left.
    provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
    provider()  # An ended SSO session shows now, before any request.
    # Without its endpoint, a profile for a site's own server would read from Amazon's.
    endpoint = _profile_endpoint(settings)
    if endpoint and not any(name.startswith("endpoint") for name in given | variables):
        client = {"allow_http": endpoint.startswith("http://"), **resolved["client_options"]}
        resolved |= {"endpoint": endpoint, "client_options": client}
    return {**resolved, "credential_provider": provider}


def _profile_endpoint(settings: Any) -> str | None:
    profile = settings.get_scoped_config()
    services = settings.full_config.get("services", {}).get(profile.get("services"), {})
    endpoint: str | None = services.get("s3", {}).get("endpoint_url", profile.get("endpoint_url"))
    return endpoint


def _has_default_profile() -> bool:
    """Whether ~/.aws says how to sign in. A region alone leaves that to the machine's role."""
    keys = Path(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")).expanduser()
    config = RawConfigParser(strict=False)
    config.read(Path(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")).expanduser(), "latin-1")
    sections = [config[name] for name in ("default", "profile default") if name in config]
    names = [name for section in sections for name in section]
    return keys.is_file() or any(name.startswith(_PROFILE_SIGN_INS) for name in names)
