"""Why a call to MLflow failed, and what to do about it."""

from collections.abc import Iterator

import botocore.exceptions
import requests

from raykiln.errors import RaykilnError, ServiceError
from raykiln.tracking.links import without_passwords

_LONGEST_CAUSE = 300
_LOGIN_ADVICE = "Export MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."


class Fault(ServiceError):
    def __init__(self, cause: str, fix: str | None = None) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.fix}" if self.fix else self.cause

    def advising(self, if_down: str) -> str:
        """As whole sentences, with a command's own advice for a server that is down."""
        fix = self.fix or (if_down if isinstance(self, NoAnswer) else "")
        return f"{self.cause.rstrip('.')}. {fix}".rstrip()


class NoAnswer(Fault):
    """The next call would only wait as long."""


class Deleted(Fault):
    """Somebody deleted the run or its experiment in MLflow."""


def fault_of(error: Exception) -> Fault:
    """MLflow lets through the errors of requests, boto3, SQLAlchemy and the OS, or raises its own over them."""
    for each in _chain(error):
        match each:
            case Fault():
                return each
            case RaykilnError():
                return Fault(str(each))
            case requests.exceptions.RetryError():
                return Fault(f"the server fails: {_words(list(_chain(each))[-1])}")
            case requests.exceptions.SSLError():
                fix = (
                    "Set MLFLOW_TRACKING_SERVER_CERT_PATH to the certificate of the server's authority, and "
                    "MLFLOW_TRACKING_CLIENT_CERT_PATH to yours if it asks for one."
                )
                return NoAnswer(f"TLS failed: {_words(list(_chain(each))[-1])}", fix)
            case requests.ConnectionError() | requests.Timeout():
                return NoAnswer("the server does not answer")
            case botocore.exceptions.ConnectionError() | botocore.exceptions.ReadTimeoutError():
                fix = "Set MLFLOW_S3_ENDPOINT_URL to the S3 server that holds MLflow's artifacts."
                return NoAnswer(f"the artifacts go straight to S3: {_words(each)}", fix)
            case botocore.exceptions.NoCredentialsError() | botocore.exceptions.ClientError():
                fix = "Export AWS keys that may write there, and MLFLOW_S3_ENDPOINT_URL if it is not Amazon's."
                return Fault(f"the artifacts go straight to S3: {_words(each)}", fix)
            case requests.HTTPError() if each.response is not None:
                status = each.response.status_code
                cause = f"the server answered {status} {each.response.reason}"
                return Fault(cause, _LOGIN_ADVICE if status == 401 else None)
    code = getattr(error, "error_code", None)
    if code in ("UNAUTHENTICATED", "CUSTOMER_UNAUTHORIZED"):
        return Fault("the server refused the login", _LOGIN_ADVICE)
    if code == "PERMISSION_DENIED":
        return Fault(_words(error), "Ask its administrator for the right to write there, or set another `experiment`.")
    return Fault(_words(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _words(error: BaseException) -> str:
    return without_passwords(" ".join(str(error).split()))[:_LONGEST_CAUSE]
