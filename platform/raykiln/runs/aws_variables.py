"""The variables of AWS's client that a job takes from the user's shell."""

import os

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
SHELL_KEYS = tuple(f"RAYKILN_SHELL_{name}" for name in KEYS)
"""The shell's keys travel under these names, where they outrank nothing. See `aws_credentials`."""
SECRETS = (*KEYS, *SHELL_KEYS)
EXPIRY = "AWS_CREDENTIAL_EXPIRATION"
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
    names = (*_SETTINGS, *(_OF_THIS_MACHINE if embedded else ()))
    variables = {name: os.environ[name] for name in names if name in os.environ}
    key_id, _, token = keys = [os.environ.get(name, "") for name in KEYS]
    if embedded:
        # The head may have an earlier shell's keys. To botocore, an empty variable is one that is not set.
        variables |= dict.fromkeys((*KEYS, "AWS_SECURITY_TOKEN", EXPIRY), "")
    if key_id:
        # On this machine, keys that last are the user's choice. Temporary ones give way to what can renew itself.
        variables |= dict(zip(KEYS if embedded and not token else SHELL_KEYS, keys, strict=True))
    return variables
