"""The check goes on after a part that raises, crashes or hangs."""

import os
import time

import psutil
import pytest

from gpu_check import bundle
from gpu_check.processes import Part, Stage, Supervisor

PARTS = """
import os, pathlib, subprocess, time

def pid(): return os.getpid()
def raises(): raise RuntimeError("CUDA error: misaligned address")
def crashes(): os.kill(os.getpid(), 11)
def hangs(): time.sleep(1000)
def starts_a_helper(): return subprocess.Popen(["sleep", "1000"]).pid

def meets(own, other):
    pathlib.Path(own).touch()
    while not os.path.exists(other): time.sleep(0.01)
"""


@pytest.fixture
def outcomes(tmp_path):
    def run(*stages):
        (tmp_path / "parts.py").write_text(PARTS)
        variables, found = os.environ | {"PYTHONPATH": f"{tmp_path}:{bundle.ROOT / 'benchmarks'}"}, {}
        Supervisor(variables, found.__setitem__, time.monotonic()).run(stages, at_once=2)
        return found

    return run


def part(name, function="pid", seconds=60, **arguments):
    return Part(name, f"parts:{function}", seconds, arguments)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "seconds", "error"),
    [("raises", 60, "RuntimeError: CUDA error"), ("crashes", 60, "code -11"), ("hangs", 2, "ended after 2 s")],
)
def test_parts_share_a_process_until_one_fails_and_a_new_one_takes_the_rest(outcomes, fault, seconds, error):
    later = [part("second"), part("helper", "starts_a_helper"), part("fault", fault, seconds), part("last")]
    found = outcomes(Stage({"a": [part("first")]}, 200), Stage({"a": later}, 200))
    assert [name for name, each in found.items() if not each["passed"]] == ["fault"]
    assert error in found["fault"]["error"] and f"in {fault}" in found["fault"]["output"]
    assert found["first"]["figures"] == found["second"]["figures"] != found["last"]["figures"]
    while not all(is_gone(found[name]["figures"]) for name in ("first", "helper", "last")):
        time.sleep(0.01)


def test_a_hang_uses_up_only_its_own_stage(outcomes):
    found = outcomes(Stage({"a": [part("hang", "hangs"), part("behind")]}, 1), Stage({"a": [part("later")]}, 200))
    assert "ended after" in found["hang"]["error"] and "not run" in found["behind"]["error"]
    assert found["later"]["passed"]


def test_the_processes_of_a_stage_run_side_by_side(outcomes, tmp_path):
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    found = outcomes(Stage({a: [part(a, "meets", own=a, other=b)], b: [part(b, "meets", own=b, other=a)]}, 200))
    assert found[a]["passed"] and found[b]["passed"]
