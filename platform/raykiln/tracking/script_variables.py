"""Lead the MLflow client of a user's script to the run that the script belongs to. See `script_store`."""

import json
from collections.abc import Mapping
from pathlib import Path

TRACKING_URI = "MLFLOW_TRACKING_URI"
OWN_URI, RUN_FILE = "RAYKILN_SCRIPT_TRACKING_URI", "RAYKILN_MLFLOW_RUN_FILE"
NO_SERVER = "raykiln://run"

_RUN_FILE = "mlflow-run.json"


def leading_to_the_run(variables: Mapping[str, str], modules: Path, *, server: str | None) -> dict[str, str]:
    """`modules` is on the script's path. MLflow finds a plug-in there, whether or not Raykiln is installed."""
    uri = server if server and server.startswith(("http://", "https://")) else NO_SERVER
    (package := modules / "raykiln_script_store-1.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: raykiln-script-store\nVersion: 1\n")
    entry = f"{uri.partition(':')[0]} = raykiln.tracking.script_store:store_for"
    (package / "entry_points.txt").write_text(f"[mlflow.tracking_store]\n{entry}\n")
    # A run or a workspace that the user's shell names is not the script's.
    foreign = ("MLFLOW_RUN_ID", *("MLFLOW_WORKSPACE", "MLFLOW_ENABLE_WORKSPACES") * (uri == NO_SERVER))
    kept = {name: value for name, value in variables.items() if name not in foreign}
    return kept | {TRACKING_URI: uri, OWN_URI: uri, RUN_FILE: str(modules / _RUN_FILE)}


def name_run(modules: Path, run_id: str, experiment_id: str) -> None:
    """Once the mirror has made the run in MLflow."""
    (new := modules / f"{_RUN_FILE}.new").write_text(json.dumps([run_id, experiment_id]))
    new.replace(modules / _RUN_FILE)
