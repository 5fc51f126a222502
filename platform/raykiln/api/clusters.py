"""Saved clusters, and the embedded Ray head and MLflow server."""

import contextlib
import os
import time
import webbrowser
from dataclasses import replace

from raykiln.api.jobs import log_notice
from raykiln.api.runs import Run, open_run
from raykiln.client.submission import Notify
from raykiln.client.target import Target
from raykiln.cluster.jobs_client import RayJob, require_well_formed
from raykiln.cluster.profiles import Profile, find_profile, profile_variables, read_profiles, write_profile
from raykiln.errors import InputError, RaykilnError
from raykiln.runs.lookup import PathLike
from raykiln.services.embedded import BOTH, Embedded
from raykiln.storage.store import open_store
from raykiln.tracking.links import experiments_page, run_page, without_password
from raykiln.tracking.variables import swap

_before: dict[str, str | None] = {}
_CHECKPOINT_SECONDS = 300
_TAKEN_DOWN = "the embedded cluster was taken down"


def use_cluster(name: str | None) -> None:
    """Take the address, storage and tracking of this process's later calls from a profile. None undoes that."""
    variables = profile_variables(name) if name else {}
    swap(_before)
    _before.clear()
    _before.update(swap(variables))


def add_cluster(name: str, **settings: str | None) -> dict[str, str]:
    """Save a profile, or change the given keys of one. An empty text removes a key."""
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        if value and key in ("storage", "cache", "token_file"):
            given[key] = str(open_store(value))
        elif value:
            require_well_formed(value, key)
    if given.get("token_file") and not os.path.isfile(given["token_file"]):
        raise InputError("--token-file names no file. Put the cluster's token in one, and give its path.")
    profile = replace(read_profiles().get(name, Profile()), **given)
    if not profile.values():
        raise InputError("A cluster needs at least one of --address, --storage and --tracking-uri.")
    write_profile(name, profile)
    return list_clusters()[name]


def remove_cluster(name: str) -> None:
    find_profile(name)
    write_profile(name, None)


def list_clusters() -> dict[str, dict[str, str]]:
    """Each profile's settings, without passwords."""
    return {
        name: {key: without_password(value) for key, value in profile.values().items()}
        for name, profile in read_profiles().items()
    }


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
    # Those that wait go first, or each would start as the one before it stops.
    for folder in embedded.queue.runs():
        with contextlib.suppress(RaykilnError, OSError):
            if folder.state().status == "queued" and (run := Run(folder)).record.active:
                runs.append(run.stop(wait=False, reason=_TAKEN_DOWN))
    if runs:
        notify(
            f"Stopped {len(runs):,} waiting run{'s' * (len(runs) > 1)}. `raykiln resume` puts one back in the queue."
        )
    waiting = {run.folder for run in runs}
    if embedded.running("ray"):
        with contextlib.suppress(RaykilnError):
            jobs = [job for job in embedded.jobs().active_jobs() if job.folder not in waiting and job.busy()]
    for job in jobs:
        try:
            runs += [Run(job.folder)] if job.folder else []
        except RaykilnError:
            # Its folder is out of this shell's reach. The driver takes Ray's signal as a request to stop.
            notify(f"Stopping Ray job {job.id} at a checkpoint.")
            embedded.jobs().stop(job.id)
            while (left := embedded.jobs().job(job.id, seconds=None)) and left.active:
                time.sleep(0.5)
    for run in runs[len(waiting) :]:
        notify(f"Stopping run {run.id} at a checkpoint.")
        run.stop(wait=False, reason=_TAKEN_DOWN)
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
    target = Target.of_tracking(opened.record.submission if opened else None, keep=True, notify=notify)
    uri, embedded = without_password(target.tracking()), Embedded()
    page = (opened and run_page(uri, opened.mirror.experiment_id, opened.mirror.run_id)) or experiments_page(uri)
    ray_address = embedded.ray_address if embedded.running("ray") else None
    # Without a display, `webbrowser` would start a text browser in this terminal.
    if browser and any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        for url in filter(None, (ray_address, page)):
            webbrowser.open(url)
    token_file = str(embedded.token_path) if ray_address else None
    return {"tracking_uri": uri, "mlflow_url": page, "ray_address": ray_address, "ray_token_file": token_file}
