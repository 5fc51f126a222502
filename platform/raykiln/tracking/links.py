"""Addresses of an MLflow server and its pages."""

import re
from urllib.parse import urlsplit

# By default MLflow's page opens in its view for LLM applications, which has no list of training runs.
_TRAINING_VIEW = "?workflowType=machine_learning"
_LOGIN = re.compile(r"//([^/\s]*)@")
_PASSWORD_OPTION = re.compile(r"(?<=[?&])(?:ssl)?(?:password|passwd|pwd|token)=([^&\s]*)&?", re.IGNORECASE)


def without_password(uri: str) -> str:
    """`uri` as it may be stored or shown."""
    parts = urlsplit(uri)
    uri = uri.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1) if "@" in parts.netloc else uri
    return _PASSWORD_OPTION.sub("", uri).rstrip("?&")


def without_passwords(message: str) -> str:
    """For any text that may quote such addresses."""
    return _PASSWORD_OPTION.sub("", _LOGIN.sub("//", message))


def run_page(tracking_uri: str, experiment_id: str | None, run_id: str | None) -> str | None:
    if not (run_id and tracking_uri.startswith("http")):
        return None
    return f"{tracking_uri.rstrip('/')}/#/experiments/{experiment_id}/runs/{run_id}{_TRAINING_VIEW}"


def experiments_page(tracking_uri: str) -> str:
    return f"{tracking_uri.rstrip('/')}/#/experiments{_TRAINING_VIEW}"
