"""The MLflow of the Compose stack, and that of the Kubernetes manifest, each by its own command and variables."""

import re
import shlex

import boto3
import pytest
import requests
import yaml
from botocore.exceptions import ClientError
from mlflow import MlflowClient

from raykiln.cluster.jobs_client import answers
from raykiln.offline import SWITCHES
from support.cli import eventually
from support.hosts import Host
from support.stack import ROOT


def secrets_of_the_readme(values):
    """The Secrets that its commands make, with `values` for what the reader fills in."""
    text = (ROOT / "cluster/kuberay/README.md").read_text().replace("\\\n", "")
    secrets = {}
    for name, options in re.findall(r"kubectl create secret generic (\S+) +(--from-literal.*)", text):
        given = dict(word.split("=", 2)[1:] for word in shlex.split(options))
        secrets[name] = {key: values[name].get(key, value) for key, value in given.items()}
    return secrets


def variables_of(container, secrets):
    env = {
        key: value for each in container.get("envFrom", ()) for key, value in secrets[each["secretRef"]["name"]].items()
    }
    for each in container["env"]:
        source = each.get("valueFrom", {}).get("secretKeyRef")
        env[each["name"]] = secrets[source["name"]][source["key"]] if source else each.get("value", "default")
    return env


def on_compose(stack):
    # `docker compose up` runs these again each time.
    stack.run_to_its_end("bucket")
    stack.run_to_its_end("mlflow-login")
    return stack.url(5000), stack.services["mlflow"]["environment"], stack.services["head"]["environment"]


def on_kubernetes(stack):
    manifest = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "cluster/kuberay/mlflow.yaml").read_text())}
    [server], [login] = (manifest[kind]["spec"]["template"]["spec"]["containers"] for kind in ("Deployment", "Job"))
    s3 = {name: value for name, value in stack.services["mlflow"]["environment"].items() if name.startswith("AWS_")}
    nodes = stack.services["head"]["environment"]
    secrets = secrets_of_the_readme({"raykiln": nodes, "raykiln-mlflow": s3 | stack.create_database("kubernetes")})

    pod = Host(stack.network, "pod")
    (pod.disk / "auth.ini").write_text(manifest["ConfigMap"]["data"]["auth.ini"])
    env = variables_of(server, secrets) | {"MLFLOW_AUTH_CONFIG_PATH": f"{pod.inside}/auth.ini"}
    command = [
        word.replace("$(NAMESPACE)", "default").replace("--workers=2", "--workers=1") for word in server["command"]
    ]
    # The tests call it by its address, as the Compose stack has the name.
    command[-1] += f",{pod.ip}:*"
    pod.start("mlflow", *command, env=SWITCHES | env | {"AWS_ENDPOINT_URL": s3["AWS_ENDPOINT_URL"]})
    eventually(lambda: answers(f"http://{pod.ip}:5000/health"), seconds=300)
    pod.run(
        *(word.replace("//mlflow:", "//localhost:") for word in login["command"]),
        env=SWITCHES | variables_of(login, secrets),
    )
    return f"http://{pod.ip}:5000", env, secrets["raykiln"]


@pytest.mark.parametrize("deploy", [on_compose, on_kubernetes])
def test_mlflow_refuses_strangers_serves_jobs_and_has_keys_for_its_own_prefix_alone(deploy, stack, monkeypatch):
    uri, servers, nodes = deploy(stack)
    login = nodes["MLFLOW_TRACKING_USERNAME"], nodes["MLFLOW_TRACKING_PASSWORD"]
    for path in ("", "api/2.0/mlflow/experiments/get?experiment_id=0", "api/2.0/mlflow-artifacts/artifacts?path=0"):
        logins = (None, (login[0], "not the password"), ("admin", "password1234"), login)
        assert [requests.get(f"{uri}/{path}", auth=each).status_code for each in logins] == [401, 401, 401, 200]
    newcomer = {"username": "another", "password": "long enough to pass"}
    assert requests.post(f"{uri}/api/2.0/mlflow/users/create", json=newcomer, auth=login).status_code == 403

    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", login[0])
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", login[1])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    client = MlflowClient(uri)
    # Nobody owns this experiment, like those from before the server had a login.
    run_id = client.create_run("0").info.run_id
    client.log_metric(run_id, "loss", 0.5)
    client.log_text(run_id, "kept", "note.txt")
    assert client.get_run(run_id).data.metrics == {"loss": 0.5}
    assert [each.path for each in client.list_artifacts(run_id)] == ["note.txt"]

    def s3(env):
        keys = {name.lower(): env[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
        return boto3.client("s3", "us-east-1", endpoint_url=stack.url(9000), **keys)

    assert (
        s3(servers).get_object(Bucket="raykiln", Key=f"mlflow/0/{run_id}/artifacts/note.txt")["Body"].read() == b"kept"
    )
    s3(nodes).put_object(Bucket="raykiln", Key="runs/.probe", Body=b"")
    for call in (s3(servers).get_object, s3(servers).put_object, s3(servers).delete_object):
        with pytest.raises(ClientError, match="AccessDenied"):
            call(Bucket="raykiln", Key="runs/.probe")
    for prefix in ("", "runs/", "mlflow"):
        with pytest.raises(ClientError, match="AccessDenied"):
            s3(servers).list_objects_v2(Bucket="raykiln", Prefix=prefix)
    s3(nodes).delete_object(Bucket="raykiln", Key="runs/.probe")
    assert nodes["AWS_SECRET_ACCESS_KEY"] not in servers.values()
