"""The batch script on a real Slurm of two nodes that share one folder."""

import json
import subprocess

import pytest

from support.cli import PLUGIN, eventually
from support.hosts import Host

CONFIG = """
ClusterName=test
SlurmctldHost=slurm1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ReturnToService=2
NodeName=slurm[1-2] CPUs=3
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(network, tmp_path):
    """Runs a command on the first node, in the shared folder."""
    (tmp_path / "slurm.conf").write_text(CONFIG)
    env = {
        "SLURM_CONF": str(tmp_path / "slurm.conf"),
        "PYTHONPATH": str(PLUGIN),
        "RAYKILN_HOME": str(tmp_path / "home"),
    }
    hosts = [
        Host(network, name, prepare="mkdir /run/state /run/spool; mount -o remount,exec /run")
        for name in ("slurm1", "slurm2")
    ]
    hosts[0].start("slurmctld", "slurmctld", "-D", env=env)
    for host in hosts:
        host.start("slurmd", "slurmd", "-D", env=env)

    def run(*words, check=True):
        return hosts[0].run("env", "-C", tmp_path, *words, env=env, check=check).stdout

    eventually(lambda: run("sinfo", "-h", "-o", "%D %t", check=False).strip() == "2 idle")
    yield run
    for host in hosts:
        host.kill()


def test_a_run_checkpoints_before_the_time_limit_and_ends_after_its_requeue(slurm, tmp_path):
    job = {"kind": "counter", "name": "it's $(touch pwned)", "resources": {"workers": 6}, "on_workers": True}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"steps": 150, "pause": 0.2}))
    (tmp_path / "job.sh").write_text(slurm("raykiln", "submit", "job.yaml", "--emit", "slurm"))
    subprocess.run(["shellcheck", tmp_path / "job.sh"], check=True)
    number = slurm("sbatch", "--parsable", "job.sh").strip()

    def runs():
        return json.loads(slurm("raykiln", "ls", "--json"))

    def state():
        return slurm("squeue", "-h", "--states=all", "-j", number, "-o", "%T").strip()

    eventually(lambda: any(run["step"] for run in runs()) or state() == "FAILED", seconds=300)
    slurm("scancel", "--batch", "--signal=USR1", number)
    eventually(lambda: state() in ("PENDING", "FAILED", "COMPLETED"))
    [stopped] = runs()
    assert (state(), stopped["status"]) == ("PENDING", "stopped")
    slurm("scontrol", "update", f"JobId={number}", "StartTime=now")  # Slurm holds a requeued job for two minutes.
    eventually(lambda: state() in ("COMPLETED", "FAILED"), seconds=400)
    [run] = runs()
    assert (state(), run["status"], run["name"]) == ("COMPLETED", "succeeded", job["name"])
    assert [attempt["from_step"] for attempt in run["history"]] == [0, stopped["step"]]
    assert not (tmp_path / "pwned").exists()
