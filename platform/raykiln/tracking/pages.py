"""What `rm` asks of MLflow: which page is a run's own, which registered models came from it, and to delete it."""

import contextlib
import re
from dataclasses import dataclass

from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
from raykiln.runs.record import Record
from raykiln.tracking.mirror import Mirror
from raykiln.tracking.registry import quietly
from raykiln.tracking.server import Server


@dataclass(frozen=True)
class Found:
    page: str | None
    """The id of its MLflow run. A copy of a run's folder has no share in the original's."""
    versions: list[str]
    """As `models:/NAME/3`."""


def look_up(server: Server, folder: RunFolder, record: Record | None) -> Found:
    noted = folder.mirror_state().run_id
    with server.client() as client, quietly():
        page = run = server.find_run(client, noted)
        if record:
            page = None
            with contextlib.suppress(InputError):  # Without its job.yaml, there is no experiment to search.
                page = Mirror(folder, server.uri).own_run(client, record)
        # A version outlives a page that `mlflow gc` has removed.
        run_id = page.info.run_id if page else None if run else noted
        may_have_model = record is None or record.status == "succeeded"
        asks = may_have_model and run_id and re.fullmatch(r"\w+", run_id)
        versions = client.search_model_versions(f"run_id = '{run_id}'") if asks else []
    return Found(page and page.info.run_id, sorted(f"models:/{each.name}/{each.version}" for each in versions))


def mark_deleted(server: Server, page: str) -> None:
    with server.client() as client:
        if (run := server.find_run(client, page)) and run.info.lifecycle_stage != "deleted":
            client.delete_run(page)
