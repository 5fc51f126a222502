"""The variables of MLflow's client that a job takes from the user's shell."""

import os

SECRETS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN")
_SETTINGS = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_INSECURE_TLS", "DATABRICKS_HOST")


def for_nodes(*, embedded: bool) -> dict[str, str]:
    return {name: os.environ[name] for name in (*SECRETS, *_SETTINGS) if name in os.environ}


def needs_aws() -> bool:
    return False
