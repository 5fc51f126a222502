"""The batch script on a real Slurm of two nodes that share one folder."""

import json
import re
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import raykiln
from support import listeners
from support.cli import PLUGIN, eventually
from support.hosts import Host

# This process tracking is the hard case: Slurm's SIGTERM reaches every process of a job, not only the first.
CONFIG = """
ClusterName=test
SlurmctldHost=slurm1
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
NodeName=slurm[1-2] CPUs=3 RealMemory=64000
PartitionName=all Nodes=ALL Default=YES
PartitionName=grace Nodes=ALL GraceTime=600
PartitionName=urgent Nodes=ALL PriorityTier=9
"""
ENDED = ("COMPLETED", "FAILED", "CANCELLED")


class Slurm:
    def __init__(self, network, folder):
        self.folder = folder
        (folder / "slurm.conf").write_text(CONFIG)
        self.env = {"SLURM_CONF": f"{folder}/slurm.conf", "PYTHONPATH": str(PLUGIN), "RAYKILN_HOME": f"{folder}/home"}
        prepare = "mkdir /run/state /run/spool; mount -o remount,exec /run"
        self.hosts = [Host(network, name, prepare=prepare) for name in ("slurm1", "slurm2")]
        self.hosts[0].start("slurmctld", "slurmctld", "-D", env=self.env)
        for host in self.hosts:
            host.start("slurmd", "slurmd", "-D", env=self.env)
        eventually(lambda: self("sinfo", "-h", "-p", "all", "-o", "%D %t", check=False) == "2 idle")

    def __call__(self, *words, check=True):
        """Runs a command on the first node, in the shared folder."""
        return self.hosts[0].run("env", "-C", self.folder, *words, env=self.env, check=check).stdout.strip()

    def submit(self, job, run_id, *options):
        (self.folder / "job.yaml").write_text(json.dumps({"kind": "counter", **job}))
        script = self.folder / "job.sh"
        script.write_text(self("raykiln", "submit", "job.yaml", "--emit", "slurm", "--id", run_id))
        subprocess.run(["shellcheck", script], check=True)
        self.number, self.run_id = self("sbatch", "--parsable", *options, script), run_id

    def field(self, letter="T"):
        return self("squeue", "-h", "--states=all", "-j", self.number, "-o", f"%{letter}")

    def output(self):
        return (self.folder / f"slurm-{self.number}.out").read_text()

    def run(self):
        found = [run for run in raykiln.list_runs(storage=self.folder / "home/runs") if run.id == self.run_id]
        return found[0] if found else None

    def wait_until(self, condition):
        eventually(lambda: ((run := self.run()) and condition(run)) or self.field() in ENDED, seconds=300)
        assert self.field() == "RUNNING", self.story()

    def require(self, state):
        eventually(lambda: self.field() in ("PENDING", *ENDED), seconds=300)
        assert self.field() == state, self.story()

    def story(self):
        """A job that Slurm itself fails prints nothing."""
        return self.output() + "".join(log.read_text() for host in self.hosts for log in host.disk.glob("slurm*.log"))

    def preempt(self):
        self("sbatch", "--partition=urgent", "--nodes=2", "--cpus-per-task=3", "--mem=1G", "--wrap=true")

    def skip_the_hold(self, *changes):
        """Slurm holds a requeued job for two minutes, so that its new credential is younger than the old one's end.

        slurmd compares whole seconds. Within the same one it logs "already killed, do not launch batch job".
        """
        second = int(time.time())
        eventually(lambda: int(time.time()) > second)
        self("scontrol", "update", f"JobId={self.number}", "StartTime=now", *changes)
        eventually(lambda: self.field() != "PENDING")


@pytest.fixture(scope="module")
def slurm(network, tmp_path_factory):
    yield (slurm := Slurm(network, tmp_path_factory.mktemp("slurm")))
    for host in slurm.hosts:
        host.kill()


def require_closed_to_neighbours(slurm):
    for host in slurm.hosts:
        found = json.loads(host.run("python", listeners.__file__).stdout)
        assert len(found) > 3 and [each for each in found if each["answer"] != "refused"] == []
    # The hosts' processes descend from this one.
    own = set(psutil.Process().children(recursive=True))
    processes = [each for each in psutil.process_iter(["name", "cmdline"]) if each in own]
    raylets = [each.environ() for each in processes if each.info["name"] == "raylet"]
    raylets = [each for each in raylets if "SLURM_JOB_ID" in each]  # Other tests' clusters are up too.
    [(token, home)] = {(each["RAY_AUTH_TOKEN"], Path(each["RAYKILN_HOME"])) for each in raylets}
    assert len(raylets) == 2 and not any(token in " ".join(each.info["cmdline"] or ()) for each in processes)
    sessions = [session for host in slurm.hosts for session in host.disk.glob("raykiln-*/ray/session_2*")]
    private = [home, *(session.parents[1] for session in sessions)]
    assert [folder.stat().st_mode & 0o077 for folder in private] == [0, 0, 0]
    search = subprocess.run(["grep", "-rlFsf-", *private, slurm.folder], input=token, text=True, capture_output=True)
    assert search.stdout == ""
    return home


def test_a_run_loses_no_step_to_preemptions_a_time_limit_or_scancel(slurm):
    job = {"name": "it's $(touch pwned)", "resources": {"workers": 6}, "on_workers": True}
    job |= {"steps": 150, "pause": 0.2, "checkpoint": {"every": 1000}}
    stops = []

    def train_a_little():
        slurm.wait_until(lambda run: run.step > max(stops, default=0))

    def require_a_stop(state, reason):
        slurm.require(state)
        run = slurm.run()
        assert (run.status, run.reason) == ("stopped", reason), slurm.story()
        stops.append(run.step)

    slurm.submit(job, "long", "--partition=grace")
    assert slurm.field("m") == "20G"
    train_a_little()
    home = require_closed_to_neighbours(slurm)
    slurm.preempt()
    require_a_stop("PENDING", "Slurm preempted its job")
    assert not home.exists() and not any(list(host.disk.glob("raykiln-*")) for host in slurm.hosts)

    slurm.skip_the_hold("Partition=all")
    train_a_little()
    slurm("scancel", "--batch", "--signal=USR1", slurm.number)
    require_a_stop("PENDING", "its Slurm allocation reached its time limit")

    slurm.skip_the_hold()
    train_a_little()
    slurm.preempt()
    require_a_stop("PENDING", "Slurm preempted its job")

    slurm.skip_the_hold()
    train_a_little()
    slurm("scancel", slurm.number)
    require_a_stop("CANCELLED", "Slurm ended its job")
    assert "Traceback" not in slurm.output()

    slurm.submit(job, "long")
    eventually(lambda: slurm.field() != "PENDING")
    slurm.require("COMPLETED")
    run = slurm.run()
    assert (run.status, run.name) == ("succeeded", job["name"])
    assert [attempt["from_step"] for attempt in run.history()] == [0, *stops]
    assert not (slurm.folder / "pwned").exists()


def test_an_allocation_that_ends_while_the_data_is_prepared_is_not_requeued(slurm):
    slurm.submit({"fault": "slow input"}, "slow")
    slurm.wait_until(lambda run: run.reason == "checking the data")
    slurm("scancel", "--batch", "--signal=USR1", slurm.number)
    slurm.require("FAILED")
    assert re.search(r"error: .* not requeued\. .* --id slow, .* longer --time", slurm.output())
