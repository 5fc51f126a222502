"""What can be checked of `cluster/` and `dashboards/` without Docker, Kubernetes or a cloud."""

import json
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest
import ray
import yaml

import raykiln
from raykiln.offline import SWITCHES
from raykiln.tracking.gauges import GAUGES
from support.kuberay import require_valid
from support.stack import ROOT, compose, copy_of_compose

DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text()
MLFLOW = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "cluster/kuberay/mlflow.yaml").read_text())}


def test_the_image_has_every_switch_and_copies_only_what_is_there():
    variables = dict(re.findall(r"^(?:ENV| +) *([A-Z_]+)=(\S+)", DOCKERFILE, re.MULTILINE))
    assert {name: variables[name].strip('"') for name in SWITCHES} == SWITCHES
    kept = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    for source in " ".join(re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE)).split():
        assert (ROOT / source).exists() and any(each.startswith(source) for each in kept)


def test_the_cuda_image_has_the_rdma_libraries_and_does_not_stay_root():
    stage = DOCKERFILE.partition(" AS cuda\n")[2].partition("\nFROM ")[0]
    assert {"libibverbs1", "ibverbs-providers"} <= set(re.search("apt-get install (.*)", stage)[1].split())
    assert re.findall(r"^USER (\w+)", stage, re.MULTILINE) == ["root", "1000"]


def test_one_group_of_the_raycluster_has_rdma_and_starts_no_pod_until_it_is_switched_on():
    groups = yaml.safe_load((ROOT / "cluster/kuberay/cluster.yaml").read_text())["spec"]["workerGroupSpecs"]
    [group] = [each for each in groups if "rdma/" in str(each) or "IPC_LOCK" in str(each)]
    [container] = group["template"]["spec"]["containers"]
    assert any(name.startswith("rdma/") for name in container["resources"]["limits"])
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert group["maxReplicas"] == 0


def test_the_files_name_this_release_and_its_ray():
    texts = "\n".join(path.read_text() for path in (ROOT / "cluster").rglob("*") if path.suffix in (".yaml", ".md"))
    assert set(re.findall(r"raykiln:([\d.]+)-", texts + DOCKERFILE)) == {raykiln.__version__}
    assert re.findall(r'rayVersion: "(.*)"', texts) == [ray.__version__]


def test_compose_has_no_default_password_and_listens_on_loopback_unless_told(tmp_path):
    folder = copy_of_compose(tmp_path)
    if compose(folder, "version").returncode:
        pytest.skip("needs Docker Compose")
    assert "run ./new-secrets" in compose(folder, "config").stderr
    subprocess.run([folder / "new-secrets"], check=True)
    secrets = (folder / ".env").read_text()
    # A stack from before MLflow had a login keeps its passwords, and gets the new ones.
    (folder / ".env").write_text(earlier := secrets[: secrets.index("\nMLFLOW_")])
    assert "run ./new-secrets" in compose(folder, "config").stderr
    subprocess.run([folder / "new-secrets"], check=True)
    secrets = (folder / ".env").read_text()
    assert secrets.startswith(f"{earlier}\n")
    assert f"RAY_TOKEN={(folder / 'token').read_text()}\n" in secrets
    assert [(folder / name).stat().st_mode & 0o077 for name in (".env", "token")] == [0, 0]

    for variables, listens in (({}, "127.0.0.1"), ({"LISTEN": "0.0.0.0"}, "0.0.0.0")):
        config = compose(folder, "-f", "compose.yaml", "-f", "gpu.yaml", "config", "--format=json", **variables)
        services = (by_name := json.loads(config.stdout)["services"]).values()
        assert {port["host_ip"] for each in services for port in each.get("ports", ())} == {listens}
    assert {name for name, each in by_name.items() if "database" in each["networks"]} == {"mlflow", "postgres"}
    assert by_name["postgres"]["networks"].keys() == {"database"}
    for service in services:
        for name, value in service.get("environment", {}).items():
            assert not re.search("PASSWORD|SECRET|TOKEN|KEY", name) or f"={value}\n" in secrets
        assert "build" not in service or f" AS {service['build']['target']}\n" in DOCKERFILE


def test_the_raycluster_fits_kuberays_schema(test_data):
    cluster = yaml.safe_load((ROOT / "cluster/kuberay/cluster.yaml").read_text())
    require_valid(cluster, test_data)
    cluster["spec"]["workerGroupSpecs"][1]["maxReplica"] = 1
    with pytest.raises(jsonschema.ValidationError):
        require_valid(cluster, test_data)


def test_mlflow_on_kubernetes_allows_its_own_names_and_no_others(test_data):
    from mlflow.server.security_utils import is_allowed_host_header

    pod = MLFLOW["Deployment"]["spec"]["template"]
    require_valid({"kind": "RayCluster", "spec": {"headGroupSpec": {"template": pod}}}, test_data)
    allowed = pod["spec"]["containers"][0]["command"][-1].partition("=")[2].replace("$(NAMESPACE)", "ml").split(",")
    for host in ("mlflow", "mlflow:5000", "mlflow.ml:5000", "mlflow.ml.svc.cluster.local:5000", "localhost:5001"):
        assert is_allowed_host_header(allowed, host)
    assert not is_allowed_host_header(allowed, "mlflow.example.com:5000")


def test_mlflow_on_kubernetes_is_shut_to_other_pods_and_has_nothing_of_the_runs(test_data):
    server, login, policy = (MLFLOW[kind]["spec"] for kind in ("Deployment", "Job", "NetworkPolicy"))
    # KubeRay's schema has Kubernetes' own types for a pod and for a policy's rules.
    cluster = {"headGroupSpec": {"template": login["template"]}}
    cluster["networkPolicy"] = {"head": {"ingressRules": policy["ingress"]}}
    require_valid({"kind": "RayCluster", "spec": cluster}, test_data)

    [rule] = policy["ingress"]
    assert policy["podSelector"] == server["selector"] and "Ingress" in policy["policyTypes"]

    def admits(labels):
        return any(peer["podSelector"]["matchLabels"].items() <= labels.items() for peer in rule["from"])

    assert admits(login["template"]["metadata"]["labels"]) and admits({"ray.io/is-ray-node": "yes"})
    assert not admits({"app": "another"})
    pod = server["template"]["spec"]
    assert pod["serviceAccountName"] == MLFLOW["ServiceAccount"]["metadata"]["name"]
    assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "raykiln-mlflow"}}]


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_a_launcher_file_fits_rays_schema(cloud):
    config = yaml.safe_load((ROOT / f"cluster/cloud/{cloud}.yaml").read_text())
    jsonschema.validate(config, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    assert config["head_node_type"] in config["available_node_types"] and config["auth_mode"] == "token"


def test_each_gauge_is_used_and_documented_and_no_other_is_asked_for():
    files = [*(ROOT / "dashboards").rglob("*.json"), ROOT / "dashboards/prometheus/alerts.yml"]
    assert {name for path in files for name in re.findall(r"ray_raykiln_(\w+)", path.read_text())} == set(GAUGES)
    assert [name for name in GAUGES if f"`{name}`" not in (ROOT / "dashboards/README.md").read_text()] == []
