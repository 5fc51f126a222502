"""boto3's client, with its errors turned into those that a folder would raise."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator
from typing import Any

import boto3
import urllib3.exceptions
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from raykiln.errors import InputError, StorageError, StorageUnavailable
from raykiln.storage import aws_credentials
from raykiln.storage.outages import Server

_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
_RENEW = "Renew the credentials. For a long run, give the nodes a role, or use a profile that renews itself."
_ADVICE = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "InvalidAccessKeyId": _KEYS,
    "SignatureDoesNotMatch": _KEYS,
    "ExpiredToken": _RENEW,
    "AccessDenied": "The credentials must be allowed to list, get, put and delete there.",
}
_BUSY_CODES = ("SlowDown", "ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_BROKEN_LINE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,  # botocore lets some through while a body is read.
)


class Refused(StorageError):
    """`code` is S3's name for the reason."""

    code = ""


def server() -> Server:
    return _server(os.getpid(), os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"))


@functools.cache
def _server(process: int, endpoint: str | None) -> Server:
    return Server()


@contextlib.contextmanager
def one_try(place: object) -> Iterator[Any]:
    """The client. A fault that may pass is raised as StorageUnavailable."""
    try:
        aws_credentials.prefer_the_nodes()
        yield _client(os.getpid(), tuple(each for each in os.environ.items() if each[0].startswith("AWS_")))
    except exceptions.ClientError as error:
        raise _refusal(place, error.response) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise StorageError(f"There are no credentials for {place}. {_KEYS}") from None
    except exceptions.CredentialRetrievalError as error:
        advice = "Check the role or the profile that gives them."
        raise StorageUnavailable(f"No credentials came for {place} from {error.kwargs['provider']}. {advice}") from None
    except RuntimeError:  # botocore's error for keys that are past AWS_CREDENTIAL_EXPIRATION.
        raise StorageError(f"The AWS credentials have expired. {_RENEW}") from None
    except _BROKEN_LINE as error:
        certificates = ", AWS_CA_BUNDLE" * isinstance(error, exceptions.SSLError)
        advice = "Check the server and" if server().answered else f"Check AWS_ENDPOINT_URL{certificates} and"
        raise StorageUnavailable(f"{place} cannot be reached ({type(error).__name__}). {advice} the network.") from None
    except exceptions.BotoCoreError as error:
        advice = "Check AWS_ENDPOINT_URL and AWS_PROFILE, and log in again if the profile needs that."
        raise StorageError(f"{place} cannot be reached ({type(error).__name__}). {advice}") from None
    server().note_answer()


def _refusal(place: object, response: dict[str, Any]) -> OSError:
    code, message = (response["Error"].get(key) or "" for key in ("Code", "Message"))
    found = f"{place} was refused: {message.rstrip('.')} ({code})."
    if code in _BUSY_CODES or response.get("ResponseMetadata", {}).get("HTTPStatusCode") in _PASSING_STATUSES:
        server().answered |= code in _BUSY_CODES  # A bare 502 may be a proxy's word for a wrong address.
        return StorageUnavailable(f"{found} Check the server's health and its load.")
    server().note_answer()
    if code in ("NoSuchKey", "404"):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(place))
    refusal = Refused(f"{found} {_ADVICE.get(code, 'Check the quota and the policy of the bucket.')}")
    refusal.code = code
    return refusal


@functools.lru_cache(maxsize=4)
def _client(process: int, variables: tuple[tuple[str, str], ...]) -> Any:
    """One for each process and each set of AWS variables."""
    # Checkpoints have their own checksums, and many servers refuse the ones that boto3 would add.
    checksums = {"request_checksum_calculation": "when_required", "response_checksum_validation": "when_required"}
    # botocore's retries count tries and not time, and leave out a response's body. `Server.call` takes their place.
    retries = {"mode": "standard", "total_max_attempts": 1}
    config = Config(connect_timeout=5, read_timeout=30, retries=retries, max_pool_connections=32, **checksums)
    session = boto3.Session()
    try:
        client = session.client("s3", config=config)
    except ValueError:
        raise InputError("AWS_ENDPOINT_URL is not an address. Write it as in http://storage:9000.") from None
    if session.get_credentials() is None:
        raise exceptions.NoCredentialsError  # Kept, this client would never look for them again.
    return client
