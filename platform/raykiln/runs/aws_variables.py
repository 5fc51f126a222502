"""The variables of AWS's client that a job takes from the user's shell."""

import os

SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTINGS = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_MAX_ATTEMPTS",
    "AWS_EC2_METADATA_DISABLED",
)
_OF_THIS_MACHINE = ("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE")


def for_nodes(*, embedded: bool) -> dict[str, str]:
    names = (*SECRETS, *_SETTINGS, *(_OF_THIS_MACHINE if embedded else ()))
    return {name: os.environ[name] for name in names if name in os.environ}
