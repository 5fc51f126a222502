"""A script's processes: their variables, their failures, and that none is left behind."""

import json
import os
import shlex
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch

import raykiln
from raykiln.errors import TrainingError, WorkerLost
from raykiln.kinds.script.endings import explain
from raykiln.kinds.script.environment import Seat, torchrun_variables
from raykiln.runs.attempt import Attempt
from raykiln.runs.folder import RunFolder
from raykiln.spec.placement import Node as MachineNode
from raykiln.spec.placement import Placement
from raykiln.storage.store import Store
from support.cli import eventually
from support.scripts import is_alive

STUBBORN = """
        child = "import signal, time; signal.signal(15, signal.SIG_IGN); print(flush=True); time.sleep(600)"
        children = [
            subprocess.Popen([sys.executable, "-c", child], stdout=subprocess.PIPE, start_new_session=apart)
            for apart in (False, True)
        ]
        [each.stdout.readline() for each in children]
        (OUT / "new").write_text(json.dumps([os.getcwd(), os.getpid(), *(each.pid for each in children)]))
        (OUT / "new").rename(OUT / "started")
"""


def started():
    runs = raykiln.list_runs()
    return runs and runs[0].folder.outputs.read_json("started")


def stopped_once_started(file, **options):
    stopper = threading.Thread(
        target=lambda: eventually(started) and raykiln.list_runs()[0].stop(wait=False, **options)
    )
    stopper.start()
    run = raykiln.run(file, local=True)
    stopper.join()
    assert run.status == "stopped"
    return run


def test_each_rank_gets_what_torchrun_gives_it_and_the_rendezvous_is_on_loopback(job, two_ranks, monkeypatch):
    monkeypatch.setattr("raykiln.driver.local.this_machine", lambda: MachineNode(6))
    file = job(
        """
        import psutil
        port = int(os.environ["MASTER_PORT"])
        listening = [each.laddr.ip for each in psutil.net_connections() if each.laddr[1] == port and not each.raddr]
        (OUT / f"{RANK}.json").write_text(json.dumps([dict(os.environ), listening]))
        """
    )
    variables, listening = raykiln.run(file, local=True).folder.outputs.read_json("1.json")
    # Its store would listen on every interface, so only the variables that it gives are taken from torchrun's code.
    source = Path(torch.__file__).parent / "distributed/elastic/agent/server"
    theirs = (source / "local_elastic_agent.py").read_text().partition("worker_env = {")[2].partition("}")[0]
    assert {line.split('"')[1] for line in theirs.splitlines() if '":' in line} <= variables.keys()
    wanted = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "3"}
    wanted |= {"GOMP_SPINCOUNT": "1000"}
    assert variables.items() >= (wanted | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}).items()
    assert listening in (["127.0.0.1"], ["::1"])


def test_a_rank_sees_all_of_the_jobs_gpus_on_its_node_and_its_local_rank_picks_one(job, tmp_path):
    attempt = Attempt(raykiln.check(job("")).job, RunFolder(Store(tmp_path)), 1, Placement(3, 1, 1))
    variables = torchrun_variables(attempt, Seat(1, (1, 2), ("5", "2"), "10.0.0.2"), 2, ("10.0.0.1", 7))
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES")
    assert [variables[name] for name in names] == ["2", "1", "1", "2", "3", "5,2"]


def test_one_ranks_failure_ends_the_others_and_shows_its_last_lines(job, two_ranks):
    file = job(
        """
        if RANK == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            (OUT / "pid").write_text(str(os.getpid()))
            time.sleep(600)
        wait_for((OUT / "pid").exists)
        print(*range(100), sep="\\n")
        raise ValueError("bad batch")
        """,
        stop_timeout="0.2s",
    )
    with pytest.raises(raykiln.RunFailed):
        raykiln.run(file, local=True)
    [run] = raykiln.list_runs()
    assert run.reason.startswith("rank 1 exited with code 1.\nIts last lines:\n")
    assert '\n  99\n  Traceback (most recent call last):\n    File "train.py", line' in run.reason
    assert run.reason.endswith("ValueError: bad batch") and "\n  50\n" not in run.reason
    assert len(run.record.attempts) == 1 and not is_alive(run.folder.outputs.read("pid"))
    assert "[rank 1] 50" in run.logs()


@pytest.mark.parametrize(
    ("codes", "kind", "words"),
    [
        ({0: 1, 1: 1}, TrainingError, "rank 1 exited with code 1"),
        ({0: 1, 1: -9}, WorkerLost, "rank 1 got SIGKILL"),
        ({1: 137}, WorkerLost, "rank 1 got SIGKILL"),
        ({1: -11}, TrainingError, "Segmentation fault"),
        ({0: 1}, WorkerLost, "rank 0 lost its connection"),
        ({1: 0, 0: 1}, TrainingError, "rank 0 exited with code 1"),
    ],
)
def test_the_rank_that_was_the_cause_is_blamed_and_not_the_one_that_it_took_down(codes, kind, words):
    tails = {0: ["RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"], 1: ["KeyError: 'x'"]}
    assert type(error := explain(codes, tails)) is kind and words in str(error)


def test_a_rank_whose_gpu_failed_is_tried_again():
    error = explain({0: 1, 1: 1}, {0: ["KeyError: 'x'"], 1: ["CUDA error: uncorrectable ECC error encountered"]})
    assert isinstance(error, WorkerLost) and str(error) == "the GPU of rank 1 failed (uncorrectable ECC error)"


def test_stop_sends_sigterm_waits_and_then_kills_all_that_is_left(job):
    script = f"""
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), (CHECKPOINTS / "saved").write_text("in time")))
        {STUBBORN}
        while True:
            time.sleep(1)
        """
    run = stopped_once_started(job(script, stop_timeout="2s"))
    assert not any(map(is_alive, started()[1:])) and not os.path.exists(started()[0])
    assert run.folder.checkpoints.newest_whole().store.read("files/saved") == b"in time"


def test_a_stop_that_cannot_wait_does_not(job):
    script = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        {STUBBORN}
        time.sleep(600)
        """
    stopped_once_started(job(script, stop_timeout="1h"), now=True)
    assert not any(map(is_alive, started()[1:]))


def test_a_trainer_under_a_shell_hears_of_a_stop_and_its_data_loader_serves_it_until_it_has_saved(job):
    script = """
        import torch
        stops = []
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2))
        signal.signal(signal.SIGTERM, lambda *_: stops.append(True))
        next(batches)
        (OUT / "new").write_text("1")
        (OUT / "new").rename(OUT / "started")
        wait_for(lambda: stops)
        (OUT / "sum").write_text(str(int(sum(batches))))
        """
    run = stopped_once_started(job(script, command="sh -c 'python train.py; echo not reached'"))
    assert run.folder.outputs.read("sum") == b"4950"


def test_what_a_finished_script_leaves_running_is_ended(run):
    assert run(STUBBORN, stop_timeout="1h").status == "succeeded"
    assert not any(map(is_alive, started()[1:]))


def test_a_worker_that_is_killed_outright_leaves_no_process_and_its_checkpoint_folder_as_it_was(job):
    script = f"""
        AGAIN and sys.exit(raykiln.log({{"found": int((CHECKPOINTS / "state").read_text())}}))
        (CHECKPOINTS / "state").write_text("7")
        {STUBBORN}
        time.sleep(600)
        """
    file = job(script)
    with subprocess.Popen([sys.executable, "-m", "raykiln", "run", file, "--local"]) as it:
        folder, *pids = eventually(started)
        pids += [each.pid for each in psutil.Process(it.pid).children()]
        it.kill()
    eventually(lambda: not any(map(is_alive, pids)) and not os.path.exists(folder), seconds=30)
    run = raykiln.resume("job", local=True)
    assert run.result == {"found": 7} and run.folder.checkpoints.newest_whole().store.read("files/state") == b"7"


def test_a_quiet_script_is_no_hang_and_a_frozen_one_is(run):
    done = run("time.sleep(1.2) if AGAIN else os.kill(os.getpid(), signal.SIGSTOP)", hang_timeout="0.4s")
    assert [each.outcome for each in done.record.attempts] == ["rank 0 was frozen for 0.4 s", "succeeded"]


def test_a_debugger_works_with_local(job):
    file = job("x = 41\nbreakpoint()\nraykiln.log({'x': x})")
    words = [sys.executable, "-m", "raykiln", "run", file, "--local", "--json"]
    ended = subprocess.run(words, input="x = x + 1\ncontinue\n", capture_output=True, text=True, timeout=120)
    assert "(Pdb)" in ended.stderr and json.loads(ended.stdout)["result"] == {"x": 42}


def test_the_first_advice_after_a_failure_runs_the_mended_script(job):
    def cli(*words):
        return subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, timeout=120)

    failed = cli("raykiln", "run", job("1 / 0"), "--local")
    job("raykiln.log({'x': 42})")
    advice = shlex.split(failed.stderr.split("Next:\n")[1].splitlines()[0], comments=True)
    assert json.loads(cli(*advice, "--json").stdout)["result"] == {"x": 42}
