"""Which credentials a job's processes use: the node's own, and else the keys of the shell that submitted the job.

This holds for every botocore client in the process, such as MLflow's.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
SHELL_KEYS = tuple(f"RAYKILN_SHELL_{name}" for name in KEYS)
"""The shell's keys travel under these names, where they outrank nothing."""
SECRETS = (*KEYS, *SHELL_KEYS, "AWS_SECURITY_TOKEN", "AWS_CONTAINER_AUTHORIZATION_TOKEN")
EXPIRY = "AWS_CREDENTIAL_EXPIRATION"
_WITH_KEYS = (*KEYS, "AWS_SECURITY_TOKEN", EXPIRY)
_SETTINGS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_MAX_ATTEMPTS",
    "AWS_EC2_METADATA_DISABLED",
)
_REFUSALS = ("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired", "400")
"""Besides the statuses 401 and 403. The answer to a HEAD has no body, so its code is its status."""
_SIGNING = "raykiln_signing"

_choosing = threading.Lock()
_chosen = False


def for_nodes(*, embedded: bool) -> dict[str, str]:
    """The embedded cluster is this machine, so it also gets the variables that lead to a profile or a role."""
    names = (
        [name for name in os.environ if name.startswith("AWS_") and name not in _WITH_KEYS] if embedded else _SETTINGS
    )
    variables = {name: os.environ[name] for name in names if name in os.environ}
    key_id, _, token = keys = [os.environ.get(name, "") for name in KEYS]
    if key_id:
        # On this machine, keys that last are the user's choice. Temporary ones give way to what can renew itself.
        variables |= dict(zip(KEYS if embedded and not token else SHELL_KEYS, keys, strict=True))
    return variables


def prefer_the_nodes() -> None:
    """Call it before a client is made. Outside a job it does nothing."""
    global _chosen
    with _choosing:
        if _chosen or not os.environ.get(SHELL_KEYS[0]):
            return
        from botocore.handlers import BUILTIN_HANDLERS

        if not os.environ.get(KEYS[0]) and _renewing_credentials() is None:
            os.environ.update({name: os.environ[shells] for name, shells in zip(KEYS, SHELL_KEYS, strict=True)})
        # Past that time botocore would raise before it sends a request, and no other credentials would be tried.
        os.environ.pop(EXPIRY, None)
        fallback = _Fallback()
        BUILTIN_HANDLERS.append(("before-sign.s3", fallback.choose))
        BUILTIN_HANDLERS.append(("needs-retry.s3", fallback.try_others))
        _chosen = True


def warnings() -> list[str]:
    """For a driver that has used its storage."""
    token = os.environ.get(KEYS[2])
    if not token or token != os.environ.get(SHELL_KEYS[2]):
        return []
    return [
        "The run uses your shell's temporary AWS keys, and cannot save once they expire. "
        "Give the nodes a role, or a profile that renews itself."
    ]


def _renewing_credentials() -> Any:
    """What botocore finds beyond the variables: a profile, a web identity, a container's or a machine's role."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    with contextlib.suppress(BotoCoreError, ClientError, OSError, RuntimeError):
        resolver = Session().get_component("credential_provider")
        resolver.remove("env")
        if _needs_no_machine_role():
            resolver.remove("iam-role")
        if credentials := resolver.load_credentials():
            credentials.get_frozen_credentials()  # Some are fetched only when they are first used.
            return credentials
    return None


def _needs_no_machine_role() -> bool:
    """With keys that last for a server other than Amazon's, no node should call, and wait for, EC2's address."""
    host = urlsplit(os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")).hostname
    other_server = host is not None and ".amazonaws." not in host
    return other_server and not (os.environ.get(SHELL_KEYS[2]) or os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT"))


@dataclass
class _Signing:
    """One request's."""

    bucket: str | None
    own: Any
    """The credentials that its client found."""
    current: Any
    refused_key_ids: list[str] = field(default_factory=list)


class _Fallback:
    """When a bucket refuses a request, signs it with the other credentials, and keeps to those that it takes."""

    def __init__(self) -> None:
        self._by_bucket: dict[str | None, Any] = {}

    def choose(self, request: Any, request_signer: Any, **_: Any) -> None:
        context, own = request.context, request_signer._credentials
        # A client that was given its keys keeps them, and S3 Express signs with a session's.
        if own is None or own.method == "explicit" or "identity_cache" in context.get("signing", {}):
            return
        bucket = context.get("input_params", {}).get("Bucket")
        signing = context.setdefault(_SIGNING, _Signing(bucket, own, self._by_bucket.get(bucket, own)))
        context.setdefault("signing", {})["request_credentials"] = None if signing.current is own else signing.current

    def try_others(self, response: Any, request_dict: dict[str, Any], **_: Any) -> int | None:
        """The seconds until the next try, or None for no try."""
        if response is None or (signing := request_dict["context"].get(_SIGNING)) is None:
            return None
        status, code = response[0].status_code, response[1].get("Error", {}).get("Code")
        if status not in (401, 403) and code not in _REFUSALS:
            if signing.refused_key_ids and status < 500:
                self._by_bucket[signing.bucket] = signing.current
            return None
        signing.refused_key_ids.append(signing.current.access_key)
        for credentials in _candidates(signing.own):
            if credentials and credentials.access_key not in signing.refused_key_ids:
                signing.current = credentials
                return 0
        return None


def _candidates(own: Any) -> Iterator[Any]:
    from botocore.credentials import Credentials

    yield own
    yield Credentials(*(os.environ[name] or None for name in SHELL_KEYS))
    if own.method == "env" and own.token:
        yield _renewing_credentials()
