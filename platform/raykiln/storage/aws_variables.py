"""The variables of AWS's client that a job takes from the user's shell."""

import os

KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
SHELL_KEYS = tuple(f"RAYKILN_SHELL_{name}" for name in KEYS)
"""The shell's keys travel under these names, where they outrank nothing. See `aws_credentials`."""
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
