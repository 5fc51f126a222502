import os
import shlex
import subprocess

import pytest
import yaml

import raykiln
from raykiln.checks.job import load_job
from raykiln.client.bundle import Bundle
from raykiln.errors import InputError
from raykiln.runs.folder import RunFolder
from raykiln.schedulers.templates import Nodes
from raykiln.spec.job import Job
from raykiln.storage.store import open_store
from support.kuberay import require_valid

NAME = "9 it's $(touch x) `y` @JOB@ é"


@pytest.fixture
def cli(cli):
    return cli.in_process()


@pytest.fixture
def job(cli, prose):
    return cli.job("job", kind="llm.pretrain", name=NAME, data={"files": str(prose)}, resources={"workers": 12})


@pytest.mark.parametrize(
    ("resources", "gpus_per_node", "nodes"),
    [
        ({"workers": 6, "cpus_per_worker": 2}, None, Nodes(2, 6, 0)),
        ({"workers": [2, 12]}, 8, Nodes(2, 6, 6)),
        ({"workers": 3, "gpus_per_worker": 2}, 4, Nodes(2, 2, 4)),
    ],
)
def test_the_nodes_hold_the_most_workers(resources, gpus_per_node, nodes):
    assert Nodes.of(Job(kind="any", resources=resources), gpus_per_node) == nodes


@pytest.mark.parametrize(("overrides", "cpus"), [([], 24), (["resources.cpus_per_worker=2"], 12)])
def test_a_node_with_gpus_asks_for_cores_and_memory_to_feed_them(job, overrides, cpus):
    script, manifest = (
        raykiln.emit(job, overrides, scheduler=each, gpus_per_node=8, storage="/mnt/runs")
        for each in ("slurm", "kuberay")
    )
    assert f"--cpus-per-task={cpus}\n#SBATCH --mem=200G\n#SBATCH --gpus-per-node=6\n" in script
    [group] = yaml.safe_load(manifest)["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    size = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (size["cpu"], size["memory"]) == (str(cpus), "192Gi")


def test_a_rayjob_fits_the_schema_carries_the_job_and_holds_no_secret(cli, job, test_data):
    env = {"MLFLOW_TRACKING_URI": "http://me:hunter2@mlflow:5000"}
    gpus = ["--gpus-per-node", 8, "--rdma", "rdma/ib"]
    result = cli("submit", job, "--emit", "kuberay", *gpus, "--storage", "/mnt/$(HOME)", env=env)
    require_valid(manifest := yaml.safe_load(result.stdout), test_data)
    assert "hunter2" not in result.stdout + result.stderr and "same paths" in result.stderr
    cluster = manifest["spec"]["rayClusterSpec"]
    head, [group] = cluster["headGroupSpec"]["template"], cluster["workerGroupSpecs"]
    assert load_job(yaml.safe_load(head["metadata"]["annotations"]["raykiln/job"])).job == load_job(job).job
    variables = {each["name"]: each["value"] for each in head["spec"]["containers"][0]["env"]}
    assert variables.pop("RAYKILN_SCHEDULER_JOB") and variables == {"RAYKILN_STORAGE": "/mnt/$$(HOME)"}
    assert (
        group["replicas"] * int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
        == 12
    )
    assert shlex.split(manifest["spec"]["entrypoint"])[4:6] == ["--id", manifest["metadata"]["name"]]
    assert not (cli.home / "runs").exists()


@pytest.mark.parametrize(("rdma", "asked"), [(None, {}), ("rdma/ib", {"rdma/ib": "1"}), ("a.io/b=8", {"a.io/b": "8"})])
def test_gpu_pods_ask_for_rdma_only_when_told_and_else_tcp_is_announced(cli, job, rdma, asked):
    result = cli("submit", job, "--emit", "kuberay", "--gpus-per-node", 8, *["--rdma", rdma] * bool(rdma))
    [group] = yaml.safe_load(result.stdout)["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    [container] = group["template"]["spec"]["containers"]
    for size in container["resources"].values():
        assert {name: size[name] for name in size.keys() - {"cpu", "memory", "nvidia.com/gpu"}} == asked
    assert container.get("securityContext") == ({"capabilities": {"add": ["IPC_LOCK"]}} if rdma else None)
    assert ("over TCP" in result.stderr) == (not rdma)


def test_a_rayjob_names_no_loopback_server(job, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://localhost:5000")
    assert "localhost" not in raykiln.emit(job, scheduler="kuberay", notify=(notes := []).append)
    assert "No pod reaches http://localhost:5000" in "\n".join(notes)


@pytest.mark.parametrize("scheduler", ["kuberay", "slurm"])
def test_nothing_emitted_holds_a_secret(job, bucket, monkeypatch, scheduler):
    with pytest.raises(InputError, match=r"secrets: \[HF_TOKEN\]"):
        raykiln.emit(job, ["env.vars.HF_TOKEN=hunter2"], scheduler=scheduler)
    with pytest.raises(InputError, match="AWS_SECRET_ACCESS_KEY"):
        raykiln.emit(job, scheduler=scheduler, storage="s3://me:hunter2@runs/x")
    addresses = {
        "MLFLOW_TRACKING_URI": "https://mlflow/?api_key=hunter2",
        "MLFLOW_REGISTRY_URI": "postgresql://me:hunter2@db/mlflow",
        "MLFLOW_S3_ENDPOINT_URL": "https://hunter2@s3",
        "RAYKILN_NODES_S3_ENDPOINT": "https://me:hunter2@s3",
    }
    for name, value in (addresses | {"MLFLOW_TRACKING_PASSWORD": "hunter2", "PASSED": "hunter2"}).items():
        monkeypatch.setenv(name, value)
    text = raykiln.emit(job, ["env.secrets=[PASSED]"], scheduler=scheduler, storage=bucket, notify=(notes := []).append)
    assert "hunter2" not in text + "".join(notes) and os.environ["AWS_SECRET_ACCESS_KEY"] not in text
    assert sum("holds a secret" in note for note in notes) == len(addresses)


def test_a_rayjobs_files_wait_for_it_in_the_bucket(job, prose, bucket):
    raykiln.emit(job, scheduler="kuberay", storage=bucket, run_id="mine")
    assert list(Bundle.kept_in(RunFolder(open_store(bucket) / "mine")).manifest.digests) == [str(prose)]
    assert raykiln.list_runs(storage=bucket) == []


def test_a_batch_script_gives_the_job_back_unchanged(job, tmp_path):
    script = raykiln.emit(job, scheduler="slurm", gpus_per_node=4)
    assert "#SBATCH --nodes=3\n" in script and "#SBATCH --gpus-per-node=4\n" in script
    assert "#SBATCH --mem=136G\n" in script
    start = script.partition("\nexec ")[0] + '\nprintf %s "$job"'
    text = subprocess.check_output(["bash", "-c", start], env={"SLURM_JOB_ID": "7"}, cwd=tmp_path)
    assert load_job(yaml.safe_load(text)).job == load_job(job).job
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--image", "x"], "only with --emit"),
        (["--emit", "slurm", "--image", "x"], "only to --emit kuberay"),
        (["--rdma", "rdma/ib"], "only with --emit"),
        (["--emit", "slurm", "--rdma", "rdma/ib"], "only to --emit kuberay"),
        (["--emit", "kuberay", "--rdma", "rdma/ib"], "is for GPUs"),
        (["--emit", "kuberay", "--gpus-per-node", "8", "--rdma", "rdma/ib=0"], "kubectl describe node"),
        (["--emit", "kuberay", "--id", "7up"], "start with a letter"),
        (["--emit", "slurm", "--from", "x"], "do not apply"),
        (["--emit", "slurm", "--id", "../x"], "small letters"),
        (["--emit", "kuberay", "resources.gpus_per_worker=1", "--gpus-per-node", "0"], "Raise --gpus-per-node"),
    ],
)
def test_options_that_would_be_ignored_are_refused(cli, job, words, advice):
    assert advice in cli("submit", job, *words, code=2).stderr
