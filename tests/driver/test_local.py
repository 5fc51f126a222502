"""`--local`: the whole life cycle in the calling process."""

import bdb
import gc
import json
import logging
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

import raykiln
from support.cli import PLUGIN, eventually
from support.controlling import Tank
from support.pretraining import reference, tiny_job

ENDLESS = {"kind": "counter", "steps": 100_000, "pause": 0.01}


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)


def going():
    return eventually(lambda: next((run for run in raykiln.list_runs() if run.step), None))


def state_of_the_process():
    logger = logging.getLogger("raykiln")
    return {
        "variables": {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
        "threads": set(threading.enumerate()),
        "sockets": len(psutil.Process().net_connections()),
        "places": (os.getcwd(), sys.path[:]),
        "streams": (sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        "hooks": (sys.excepthook, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "logging": (logger.handlers[:], logger.level, logger.propagate),
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.distributed.is_initialized(), torch.nn.functional.linear),
        "garbage": (gc.isenabled(), gc.get_freeze_count() > 0),
        "ray": "ray" in sys.modules and sys.modules["ray"].is_initialized(),
    }


@pytest.mark.parametrize("zero", [2, 3])
def test_a_job_for_many_workers_matches_a_plain_loop_and_leaves_the_process_as_it_was(prose, tmp_path, zero):
    job = tiny_job(prose) | {"resources": {"workers": 3}, "env": {"vars": {"PLAIN": "1"}}}
    job["train"]["zero"] = zero
    gc.freeze()
    before = state_of_the_process()
    run = raykiln.run(job, local=True)
    assert state_of_the_process() == before
    assert [loss for _, loss in run.metrics()["train/loss"]] == pytest.approx(reference(job)["losses"], abs=1e-5)
    assert run.warnings() == [
        "The job asks for 3 workers with 1 CPU each. With --local it runs on 1 worker with 1 CPU."
    ]
    assert run.folder.resolved_job()["resources"]["workers"] == 3 and f"ZeRO-{zero}" in run.logs()
    assert not (tmp_path / "home/services").exists()


def test_ppo_runs_without_ray_and_on_the_users_module_as_it_is_now(tmp_path, monkeypatch):
    """A notebook imports the module once, and its user goes on editing the file."""
    module = tmp_path / "tank_of_mine.py"
    source = "from support.controlling import Tank\nimport gymnasium\n\ndef make():\n"
    source += "    return gymnasium.wrappers.TransformReward(Tank(), lambda reward: reward + {})\n"
    module.write_text(source.format(0))
    monkeypatch.syspath_prepend(tmp_path)
    imported = __import__("tank_of_mine")
    module.write_text(source.format(1000))
    job = {
        "kind": "robust-rl",
        "env": {"id": f"{module}:make", "failure_penalty": 5},
        "uncertainty": {"set": "double-sampling", "radius": 0.1},
        "learner": {"name": "ppo", "steps": 200, "batch": 200, "minibatch": 100},
        "evaluation": {"steps": 20, "burn_in": 0, "episodes": 2},
    }
    before = state_of_the_process()
    assert raykiln.run(job, local=True).result["nominal_gain"] > 900
    assert state_of_the_process() == before
    assert sys.modules.pop("tank_of_mine") is imported and isinstance(imported.make().unwrapped, Tank)


def test_a_breakpoint_in_a_kind_stops_in_the_callers_debugger(tmp_path):
    module = shutil.copytree(PLUGIN, tmp_path / "plugin") / "counter_kind.py"
    module.write_text(module.read_text().replace("    result = {", "    breakpoint()\n    result = {"))
    (tmp_path / "job.yaml").write_text("kind: counter\nsteps: 7\n")
    command = [sys.executable, "-m", "raykiln", "run", tmp_path / "job.yaml", "--local"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(module.parent), *sys.path])}
    answered = subprocess.run(command, input="p job.steps * 6\ncontinue\n", env=env, capture_output=True, text=True)
    assert answered.returncode == 0 and "(Pdb) 42" in answered.stdout
    left = subprocess.run(command, input="quit\n", env=env, capture_output=True, text=True)
    assert left.returncode == 130 and "stopped: the user interrupted it" in left.stdout


def test_a_bug_is_not_retried_and_its_exception_is_the_cause():
    with pytest.raises(raykiln.RunFailed, match="ZeroDivisionError: a bug in the kind") as caught:
        raykiln.run({"kind": "counter", "fault": "bug"}, local=True)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert len(caught.value.run.record.attempts) == 1 and "Traceback" in caught.value.run.logs()


def test_a_loss_is_retried_until_the_retries_run_out():
    with pytest.raises(raykiln.RunFailed, match=r"2 retries are used up.*ran out of memory") as caught:
        raykiln.run({"kind": "counter", "fault": "loss", "retries": 2}, local=True)
    assert len(caught.value.run.record.attempts) == 3


def test_a_kind_that_calls_ray_itself_does_not_start_one():
    with pytest.raises(raykiln.RunFailed, match="Ray has not been started"):
        raykiln.run({"kind": "counter", "on_workers": True}, local=True)
    assert not sys.modules["ray"].is_initialized() and sys.modules["ray._private.auto_init_hook"].enable_auto_connect


def test_a_mistake_that_the_preflight_finds_exits_2_with_its_line(cli):
    job = cli.job("late", kind="counter", fault="input")
    assert f"error: {job}:2 fault: the preflight found it." in cli("run", job, "--local", code=2).stderr
    assert cli.json("wait", "late", code=2)["status"] == "failed"


@pytest.mark.parametrize("words", [["run", "--address", "http://127.0.0.1:1"], ["tune", "seed=grid(1,2)", "--detach"]])
def test_options_for_a_cluster_are_refused(cli, words):
    assert "Remove one" in cli(words[0], cli.job("x", kind="counter"), *words[1:], "--local", code=2).stderr
    assert not raykiln.list_runs()


def test_the_time_limit_stops_at_a_checkpoint():
    run = raykiln.run(ENDLESS | {"time_limit": "1s"}, local=True)
    assert (run.status, run.reason) == ("stopped", "it reached its time limit")
    assert run.folder.checkpoints.newest_whole().step == run.step


def test_ctrl_c_stops_at_a_checkpoint_and_tells_how_to_go_on(cli):
    client = cli.start("run", cli.job("interrupted", **ENDLESS), "--local")
    run = going()
    assert "still going" in cli("sync", run.id, code=2).stderr
    client.send_signal(signal.SIGINT)
    assert f"raykiln resume {run.id} --local" in client.communicate()[1]
    assert (client.returncode, run.refresh().status) == (130, "stopped")
    assert run.folder.checkpoints.newest_whole().step == run.step


@pytest.mark.parametrize("fault", ["deaf", "slow input"])
def test_ctrl_c_ends_a_preflight_at_once_and_a_second_one_any_work(fault):
    pressed = []

    def press(run):
        ready = run.step if fault == "deaf" else run.reason == "checking the data"
        if ready and len(pressed) < 1 + (fault == "deaf") and bool(pressed) == bool(run.folder.stop_request()):
            pressed.append(run)
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        raykiln.run({"kind": "counter", "fault": fault}, local=True, watch=press)
    assert (pressed[0].refresh().status, pressed[0].reason) == ("stopped", "the user interrupted it")


def test_stop_now_from_elsewhere_ends_the_run_and_not_the_caller():
    run = raykiln.run(
        {"kind": "counter", "fault": "deaf"},
        local=True,
        watch=lambda run: run.step and raykiln.open_run(run.id).stop(now=True, wait=False),
    )
    assert (run.status, run.reason) == ("stopped", "the user stopped it")


def test_it_runs_and_stops_outside_the_main_thread():
    thread = threading.Thread(target=raykiln.run, args=[ENDLESS], kwargs={"local": True})
    thread.start()
    assert going().stop(now=True).status == "stopped"
    thread.join()


def test_a_killed_process_is_reported_and_run_with_its_id_goes_on(cli):
    job = cli.job("killed", **ENDLESS, checkpoint={"every": 2}, time_limit="1h")
    client = cli.start("run", job, "--local", "--id", "nightly")
    eventually(lambda: going().folder.checkpoints.newest_whole())
    client.kill()
    client.communicate()
    assert cli.json("status", "nightly")["reason"] == "its process died"
    first, second = raykiln.run(job, ["time_limit=1s"], run_id="nightly", local=True).history()
    assert first["outcome"] == "its process died" and second["from_step"] >= 2


def test_a_resume_runs_the_stored_code_unless_it_is_told_to_take_the_new(cli, tmp_path):
    module = shutil.copytree(PLUGIN, tmp_path / "plugin") / "counter_kind.py"
    env = {"PYTHONPATH": str(module.parent)}
    run = cli.json("run", cli.job("edited", **ENDLESS, time_limit="1s"), "--local", code=130, env=env)
    module.write_text(module.read_text().replace('{"count": step * job', '{"count": -step * job'))

    result = cli("resume", run["id"], "--local", "--json", code=130, env=env)
    assert "counter_kind.py differs" in result.stderr and "--new-code" in result.stderr
    step = json.loads(result.stdout)["step"]
    history = cli.json("resume", run["id"], "--local", "--new-code", code=130, env=env)["history"]
    assert [each["new_code"] for each in history] == [[], [], ["counter_kind.py differs"]]
    counts = raykiln.open_run(run["id"]).metrics()["count"]
    assert run["step"] < step < len(counts)
    assert counts == [(each, each if each <= step else -each) for each in range(1, len(counts) + 1)]


def test_verify_passes_a_kind_that_resumes_and_fails_one_that_forgets(cli):
    job = cli.job("proof", kind="counter", steps=8)
    assert "Passed" in cli("verify", job, "--local").stdout
    found = raykiln.verify(job, ["fault=amnesia"], local=True)
    assert not found.passed and found.largest[0] == "count" and found.broken.record.attempts[1].from_step == 4


def test_a_sweep_runs_its_trials_in_turn_and_asha_stops_the_laggard():
    job = {"kind": "counter", "steps": 5, "tune": {"scheduler": "asha", "grace": 2}}
    space = ["stride=grid(3,1)", "fault=grid(null,bug)"]
    result = raykiln.tune(job | {"laggard_waits": True}, space, local=True).result
    assert [trial["status"] for trial in result["trials"]] == ["succeeded", "failed", "stopped", "stopped"]
    assert "ASHA" in result["trials"][2]["reason"] and all(trial["local"] for trial in result["trials"])
    assert (result["best"]["id"], result["best"]["result"]) == (result["trials"][0]["id"], {"count": 15})


def test_a_stopped_sweep_reruns_no_finished_trial():
    def stop_in_the_second(sweep):
        if len(trials := sweep.trials()) == 2 and trials[1][1].step:
            raykiln.open_run(sweep.id).stop(wait=False)

    job = {"kind": "counter", "steps": 5, "laggard_waits": True}
    sweep = raykiln.tune(job, ["stride=grid(3,1,2)"], local=True, watch=stop_in_the_second)
    assert [(sweep.status, run.status) for _, run in sweep.trials()] == [("stopped", "succeeded"), ("stopped",) * 2]
    trials = raykiln.resume(sweep, local=True).result["trials"]
    assert [(trial["result"]["count"], trial["attempts"]) for trial in trials] == [(15, 1), (5, 2), (10, 1)]


def test_quitting_the_debugger_in_a_trial_stops_the_sweep_and_keeps_the_trial(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("counter_kind.count", Mock(side_effect=bdb.BdbQuit))
        sweep = raykiln.tune({"kind": "counter"}, ["stride=grid(1,2)"], local=True)
    assert (sweep.status, sweep.reason, len(sweep.trials())) == ("stopped", "the user interrupted it", 1)
    assert [trial["status"] for trial in raykiln.resume(sweep, local=True).result["trials"]] == ["succeeded"] * 2


def test_the_work_ends_once_another_driver_has_the_run(monkeypatch):
    monkeypatch.setattr("raykiln.driver.record_writer._RENEW_SECONDS", 0.01)
    with pytest.raises(raykiln.RaykilnError, match="resumed elsewhere"):
        raykiln.run(ENDLESS, local=True, run_id="taken", watch=lambda run: run.step and run.folder.leases.claim(2))
    run = raykiln.open_run("taken")
    assert run.step < ENDLESS["steps"] and run.folder.record().active and run.folder.leases.newest().alive()


def test_a_run_that_was_never_driven_can_be_resumed_while_its_process_lives():
    with pytest.raises(KeyError):
        raykiln.run({"kind": "counter"}, local=True, run_id="left", watch=Mock(side_effect=KeyError))
    assert raykiln.resume("left", local=True).status == "succeeded"
