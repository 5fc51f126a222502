import subprocess
import sys
import time
from dataclasses import asdict, replace

import pytest

import raykiln
from raykiln import InputError
from raykiln.runs.folder import StopRequest
from support.runs import make_run


def test_a_run_is_found_by_id_prefix_name_or_folder(tmp_path):
    make_run(tmp_path, run_id="abc111", name="books", created_at=1.0, status="stopped")
    make_run(tmp_path, run_id="abd222", name="books", created_at=2.0, status="stopped")
    found = [raykiln.open_run(each, storage=tmp_path).id for each in ("abc111", "abc", "books", tmp_path / "abc111")]
    assert found == ["abc111", "abc111", "abd222", "abc111"]
    assert [run.id for run in raykiln.list_runs(storage=tmp_path)] == ["abd222", "abc111"]
    with pytest.raises(InputError, match="starts several runs"):
        raykiln.open_run("ab", storage=tmp_path)
    with pytest.raises(InputError, match="Did you mean books"):
        raykiln.open_run("boks", storage=tmp_path)


def test_a_newer_format_is_refused_and_does_not_break_the_list(tmp_path):
    make_run(tmp_path, run_id="future", format=99)
    make_run(tmp_path, run_id="present", status="stopped")
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        raykiln.open_run("future", storage=tmp_path)
    assert [run.id for run in raykiln.list_runs(storage=tmp_path)] == ["present"]


def test_a_dead_driver_on_this_machine_is_seen_at_once(tmp_path):
    folder = make_run(tmp_path, status="running")
    folder.leases.claim(1)
    code = "import sys; from raykiln.runs.lookup import *; find_run(sys.argv[1], default_storage()).leases.renew(1)"
    code += "; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, folder.store.root], stdin=-1, stdout=-1) as driver:
        driver.stdout.readline()
        assert folder.leases.newest().pid == driver.pid
        assert folder.state().status == "running"
        driver.kill()
    assert (folder.state().status, folder.state().reason) == ("failed", "the driver died, or its cluster did")


@pytest.mark.parametrize(("seconds_left", "status"), [(30, "running"), (-1, "failed")])
def test_a_driver_on_another_machine_lives_as_long_as_its_lease(tmp_path, seconds_left, status):
    folder = make_run(tmp_path, status="running")
    folder.leases.claim(1)
    lease = replace(folder.leases.newest(), machine="elsewhere", pid=1, expires_at=time.time() + seconds_left)
    folder.leases.store.write_json("000001.json", asdict(lease))
    assert folder.state().status == status


def test_one_claim_wins_and_a_stale_driver_cannot_renew(tmp_path):
    leases = make_run(tmp_path).leases
    assert [leases.claim(1), leases.renew(1), leases.claim(2), leases.claim(2)] == [True, True, True, False]
    assert not leases.renew(1)
    leases.release(2)
    assert not leases.renew(2)


def test_a_stop_request_can_only_grow_more_urgent(tmp_path):
    folder = make_run(tmp_path)
    for request in (StopRequest("first"), StopRequest("second", now=True), StopRequest("third")):
        folder.request_stop(request)
    assert folder.stop_request() == StopRequest("second", now=True)
