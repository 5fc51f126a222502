"""Run a peer's script as a Ray job on the embedded cluster, with none of Raykiln's set-up."""

import shlex
import sys
import time

import requests

from raykiln.offline import SWITCHES
from raykiln.services.embedded import Embedded


def run_plain_job(*arguments: object) -> str:
    """Its log."""
    jobs, name = Embedded().jobs(), f"by-hand-{time.time_ns()}"
    command = shlex.join([sys.executable, *map(str, arguments)])
    body = {"submission_id": name, "entrypoint": command, "runtime_env": {"env_vars": SWITCHES}}
    headers = {"Authorization": f"Bearer {jobs.token}"}
    requests.post(f"{jobs.address}/api/jobs/", json=body, headers=headers, timeout=60).raise_for_status()
    while (job := jobs.job(name)).active:
        time.sleep(0.25)
    assert "finished successfully" in job.message, job.message
    return jobs.log(name)
