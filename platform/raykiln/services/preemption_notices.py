"""Ask a cloud's metadata server whether this machine is about to be taken away."""

import json
import os
import re
import time
from datetime import datetime
from typing import Literal
from urllib.parse import urlsplit

from raykiln.connections import cause_of
from raykiln.errors import InputError, ServiceError

Cloud = Literal["aws", "gcp"]

METADATA_VARIABLE = "RAYKILN_METADATA_URL"
ANSWER_SECONDS = 2.0
_USUAL_URL = "http://169.254.169.254"
"""On both clouds."""
_GCP_NOTICE_SECONDS = 30
_TOKEN_SECONDS = 6 * 3600
_LONGEST_ANSWER = 4096


class MetadataServer:
    """Making one contacts nothing."""

    def __init__(self, cloud: Cloud, url: str | None = None) -> None:
        self.cloud = cloud
        self.url = (os.environ.get(METADATA_VARIABLE, _USUAL_URL) if url is None else url).rstrip("/")
        self._token: str | None = None
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            given = METADATA_VARIABLE if url is None else "--metadata-url"
            raise InputError(f"{given} is {self.url!r}. Write it as http://host:port, or leave it out.")

    def deadline(self) -> float | None:
        """When the machine goes, if there is a notice. Any answer but a clear yes or no is a `ServiceError`."""
        return self._ask_aws() if self.cloud == "aws" else self._ask_gcp()

    def _ask_aws(self) -> float | None:
        # Only a token that has just worked is kept, as one lapses, and is void once the machine has been stopped.
        token, self._token = self._token or self._new_token(), None
        status, text = self._request(
            "GET", "/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token}
        )
        if status not in (200, 404):
            raise _unexpected(status, text)
        self._token = token
        if status == 404:
            return None
        try:
            notice = json.loads(text)
            moment = datetime.fromisoformat(notice["time"])
            if notice["action"] in ("terminate", "stop", "hibernate") and moment.tzinfo:
                return moment.timestamp()
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        raise _unexpected(status, text)

    def _new_token(self) -> str:
        try:
            lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_SECONDS)}
            status, text = self._request("PUT", "/latest/api/token", lifetime)
        except ServiceError as error:
            advice = "In a container, use the host's network, or set the instance's HttpPutResponseHopLimit to 2"
            raise ServiceError(f"{error}, and so gave no token. {advice}") from None
        if status != 200 or not re.fullmatch(r"[!-~]+", text):
            raise ServiceError(f"it gave no token, and answered {status}. Check that this machine is on AWS")
        return text

    def _ask_gcp(self) -> float | None:
        status, text = self._request("GET", "/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
        if status != 200 or text not in ("TRUE", "FALSE"):
            raise _unexpected(status, text)
        return time.time() + _GCP_NOTICE_SECONDS if text == "TRUE" else None

    def _request(self, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
        import requests

        try:
            with requests.Session() as session:
                session.trust_env = False  # A proxy would answer for its own machine.
                with session.request(
                    method, self.url + path, headers=headers, timeout=ANSWER_SECONDS, allow_redirects=False, stream=True
                ) as response:
                    body = next(response.iter_content(_LONGEST_ANSWER), b"")
        except (OSError, ValueError) as error:
            raise ServiceError(f"it did not answer ({cause_of(error)})") from None
        return response.status_code, body.decode(errors="replace").strip()


def _unexpected(status: int, text: str) -> ServiceError:
    return ServiceError(f"it answered {status} {text[:80]!r}")
