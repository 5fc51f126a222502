"""Secrets reach the job and nothing else, and the embedded services serve only their owner."""

import hashlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
import requests

import raykiln
from raykiln.cluster.worker_setup import variables_key
from raykiln.services.embedded import Embedded
from raykiln.storage.store import open_store
from support.leaks import command_lines, files_that_hold, holds
from support.package_index import behind_login, write_wheel

pytestmark = pytest.mark.timeout(300)


def session_folder(cluster):
    return Path(json.loads((cluster.home / "services/state.json").read_text())["ray_temp"])


def has_variables(run):
    """Whether the head still holds them."""
    jobs, name = Embedded().jobs(), variables_key(raykiln.open_run(run).record.submission.job_id).removeprefix("gcs://")
    headers = {"Authorization": f"Bearer {jobs.token}"}
    return requests.get(f"{jobs.address}/api/packages/gcs/{name}", headers=headers, timeout=30).ok


def test_a_secret_reaches_the_job_and_pip_and_is_kept_nowhere(cluster, tmp_path, bucket, s3_server):
    mark, plain = f"mark{secrets.token_hex(12)}", f"plain{secrets.token_hex(12)}"
    values = {"PLAIN": f"{plain}; $HOME ${{X}} 'é'", "SECRET": f'{mark}-$PATH-"x"'}
    write_wheel(tmp_path / "index", "kiln_extra", "VALUE = 42\n")
    env = {"vars": {"PLAIN": values["PLAIN"]}, "secrets": ["SECRET", "PIP_INDEX_URL"], "pip": ["kiln-extra"]}
    job = cluster.job("secret", kind="counter", env=env, echo=list(values), imports="kiln_extra", dump=True)
    with behind_login(tmp_path / "index", f"me:{values['SECRET']}") as host, command_lines() as lines:
        # The head was started without these, as a team's is. A cache in a bucket brings the AWS keys along.
        shell = {
            "SECRET": values["SECRET"],
            "PIP_INDEX_URL": f"http://me:{quote(values['SECRET'])}@{host}/simple",
            "MLFLOW_TRACKING_URI": cluster.services["tracking_uri"].replace("//", f"//me:{mark}@"),
            "RAYKILN_CACHE": bucket,
        }
        result = cluster("run", job, "--json", env=shell)
    run = json.loads(result.stdout)
    digests = {name: hashlib.sha256(value.encode()).hexdigest() for name, value in values.items()}
    assert run["result"]["driver"] == run["result"]["worker"] == digests
    assert (run["result"]["imported"], run["result"]["imported_by_worker"], run["mlflow"]["error"]) == (42, 42, None)
    assert "SECRET is ***" in cluster("logs", "secret").stdout

    assert any(b"--serialized-runtime-env-context" in line and b"RAY_DEDUP_LOGS" in line for line in lines)
    assert any(b"pip\0install" in line for line in lines)
    scripts = [cluster("submit", job, "--emit", each, env=shell).stdout for each in ("slurm", "kuberay")]
    jobs = Embedded().jobs()
    record = requests.get(f"{jobs.address}/api/jobs/", headers={"Authorization": f"Bearer {jobs.token}"}, timeout=30)
    texts = [*lines, record.content, *(text.encode() for text in (result.stdout, result.stderr, *scripts))]
    for secret in (mark, s3_server["AWS_SECRET_ACCESS_KEY"]):
        assert not [text for text in texts if holds(text, secret)]
        assert not files_that_hold(secret, cluster.home)
        assert not [name for name in open_store(bucket).files() if holds(open_store(bucket).read(name), secret)]
    assert not has_variables(run["id"])
    assert holds((Path(run["dir"]) / "job.yaml").read_bytes(), plain)
    # The kind prints the variable too, and the end of the log goes to MLflow.
    assert not [path for path in files_that_hold(plain, cluster.home / "mlflow") if path.suffix != ".log"]


def test_a_failure_of_pip_names_the_line_and_not_the_login(cluster, tmp_path):
    mark = f"mark{secrets.token_hex(12)}"
    with behind_login(tmp_path, "another:login") as host:
        wanted = f"kiln @ http://{host}/kiln-1-py3-none-any.whl?token=${{WRONG}}"
        job = cluster.job("refused", kind="counter", env={"secrets": ["WRONG"], "pip": [wanted]})
        error = cluster("run", job, code=2, env={"WRONG": mark}).stderr
    assert f"{job}:5 env.pip: pip failed." in error and "401" in error and mark not in error
    assert not files_that_hold(mark, cluster.home, session_folder(cluster))
    assert not has_variables("refused")


VISIT = """
import http.client, json, os, socket, sys
mlflow, ray, *folders = sys.argv[1:]
socket.getaddrinfo("127.0.0.1", 0)  # Imports what it needs while it may.
os.setgroups([]), os.setgid(65534), os.setuid(65534)

def status(uri, path, **headers):
    (link := http.client.HTTPConnection(uri.removeprefix("http://"), timeout=60)).request("GET", path, None, headers)
    return link.getresponse().status

# It is gone before the server asks who it was.
body = b'{"name": "left by a stranger"}'
with socket.create_connection(("127.0.0.1", int(mlflow.rpartition(":")[2]))) as link:
    head = f"POST /api/2.0/mlflow/experiments/create HTTP/1.1\\r\\nHost: localhost\\r\\nContent-Length: {len(body)}"
    link.sendall(f"{head}\\r\\nContent-Type: application/json\\r\\n\\r\\n".encode() + body)
paths = ["/", "/api/2.0/mlflow/experiments/get?experiment_id=0", "/api/2.0/mlflow-artifacts/artifacts"]
answers = [status(mlflow, path) for path in paths] + [status(ray, "/api/jobs/")]
print(json.dumps([answers, [os.access(folder, os.X_OK) for folder in folders]]))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the right to become another account")
def test_another_account_is_refused_by_both_services_and_their_folders(cluster, mlflow_client):
    cluster.cwd.chmod(0o755)
    folders = [".", cluster.home.name, session_folder(cluster), session_folder(cluster) / "ray/session_latest"]
    assert folders[-1].is_dir()
    words = [sys.executable, "-c", VISIT, cluster.services["tracking_uri"], cluster.services["ray_address"], *folders]
    answers, entered = json.loads(subprocess.check_output(words, cwd=cluster.cwd))
    assert (answers, entered) == ([403, 403, 403, 401], [True, False, False, False])
    assert requests.get(cluster.services["tracking_uri"], timeout=60).ok
    assert mlflow_client.get_experiment_by_name("left by a stranger") is None
