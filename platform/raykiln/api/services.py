"""The embedded Ray head and MLflow server."""

import contextlib
import os
import time
import webbrowser

from raykiln.api.jobs import log_notice
from raykiln.api.runs import Run, open_run
from raykiln.client.submission import Notify
from raykiln.client.target import Target
from raykiln.cluster.jobs_client import RayJob
from raykiln.errors import RaykilnError
from raykiln.runs.lookup import PathLike
from raykiln.services.embedded import BOTH, Embedded
from raykiln.tracking.links import experiments_page, run_page, without_password

_CHECKPOINT_SECONDS = 300


def up(*, cpus: int | None = None, notify: Notify = log_notice) -> dict[str, str]:
    """Start both, to stay until `down`. `cpus` may exceed the cores."""
    embedded = Embedded()
    embedded.start(BOTH, keep=True, cpus=cpus, notify=notify)
    return {"ray_address": embedded.ray_address, "tracking_uri": embedded.tracking_uri}


def down(*, notify: Notify = log_notice) -> dict[str, list[str]]:
    """Stop the embedded cluster's runs at a checkpoint, then end the processes that Raykiln started."""
    embedded = Embedded()
    runs: list[Run] = []
    jobs: list[RayJob] = []
    if embedded.running("ray"):
        with contextlib.suppress(RaykilnError):
            jobs = [job for job in embedded.jobs().active_jobs() if job.busy()]
    for job in jobs:
        try:
            runs += [Run(job.folder)] if job.folder else []
        except RaykilnError:
            # Its folder is out of this shell's reach. The driver takes Ray's signal as a request to stop.
            notify(f"Stopping Ray job {job.id} at a checkpoint.")
            embedded.jobs().stop(job.id)
            while (left := embedded.jobs().job(job.id)) and left.active:
                time.sleep(0.5)
    for run in runs:
        notify(f"Stopping run {run.id} at a checkpoint.")
        run.stop(wait=False, reason="the embedded cluster was taken down")
    deadline = time.monotonic() + _CHECKPOINT_SECONDS
    for run in runs:
        with contextlib.suppress(TimeoutError):
            run.wait(max(0, deadline - time.monotonic()))
    return {"services": list(embedded.stop()), "runs": [run.id for run in runs]}


def ui(
    run: Run | PathLike | None = None,
    *,
    browser: bool = True,
    storage: PathLike | None = None,
    notify: Notify = log_notice,
) -> dict[str, str | None]:
    """Start MLflow if it is the embedded one, and open its page, or a run's. Ray's opens too if it is up."""
    opened = open_run(run, storage=storage) if run else None
    target, embedded = Target.choose("local", opened.record.submission if opened else None), Embedded()
    if target.tracking_uri is None:
        embedded.start(["mlflow"], keep=True, notify=notify)
    uri = without_password(target.tracking())
    page = (opened and run_page(uri, opened.mirror.experiment_id, opened.mirror.run_id)) or experiments_page(uri)
    ray_address = embedded.ray_address if embedded.running("ray") else None
    # Without a display, `webbrowser` would start a text browser in this terminal.
    if browser and any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        for url in filter(None, (ray_address, page)):
            webbrowser.open(url)
    token_file = str(embedded.token_path) if ray_address else None
    return {"tracking_uri": uri, "mlflow_url": page, "ray_address": ray_address, "ray_token_file": token_file}
