"""Runs with files to remove, and a kill at a chosen step."""

import hashlib
import itertools
import os
import sys
import time
import traceback
from unittest import mock

from botocore.client import BaseClient

import raykiln
from raykiln.runs.checkpoints import BEST
from raykiln.runs.record import NOWHERE
from support.runs import make_run

DAY = 86400
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link"}


def ended_run(storage, run_id, status="succeeded", steps=(), best=None, **changes):
    """It has been in no MLflow."""
    run = make_run(storage, run_id=run_id, status=status, **{"submission": NOWHERE, **changes})
    run.leases.release(1)
    run.append_log(1, b"a line\n")
    for step in steps:
        run.checkpoints.folder(step, 1).write("weights", data := bytes([step]) * 1000)
        state = {BEST: {"step": min(step, best), "attempt": 1}} if best else {}
        run.checkpoints.commit(step, 1, {"weights": hashlib.sha256(data).hexdigest()}, state, keep=9)
    return run


def live_run(storage, run_id, **changes):
    run = ended_run(storage, run_id, "running", **{"created_at": time.time() - DAY, **changes})
    run.leases.store.remove("000001.json")
    assert run.leases.claim(1) and run.leases.renew(1)
    return run


def sweep(storage, run_id="sweep", status="succeeded", **changes):
    """With the trials `<id>-1`, which is its best, and `<id>-2`."""
    result = {"best": f"{run_id}-1"} if status == "succeeded" else None
    parent = ended_run(storage, run_id, status, sweep=True, result=result, **changes)
    for number in (1, 2):
        ended_run(storage, f"{run_id}-{number}", steps=[1], parent=run_id, **changes)
        parent.add_child(f"{run_id}-{number}")
    return parent


def naming(run, **settings):
    run.control.write_json("resolved.json", run.resolved_job() | settings)
    return run


def contents(store):
    """Without the leases, of which a killed command may leave a lapsed one."""
    return {name: store.read(name) for name in store.usage() if "leases/" not in name}


def listed(storage):
    return {run.id: run.status for run in raykiln.list_runs(storage=str(storage))}


def age(path, days):
    """Everything under the path was last written then."""
    then = time.time() - days * DAY
    for each in (path, *path.rglob("*")):
        os.utime(each, (then, then), follow_symlinks=False)


def killed_at(step, work):
    """Do the work in a process that dies, with no clean-up, before its change of that number. Whether it did die."""
    if pid := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, 9)
        return code == 9
    changes, call = itertools.count(), BaseClient._make_api_call

    def count(is_change):
        if is_change and next(changes) == step:
            os._exit(9)

    def counted(client, operation, parameters):
        count(operation.startswith(("Put", "Delete")))
        return call(client, operation, parameters)

    try:
        # Raykiln asks for its home to be made at every use of it.
        sys.addaudithook(
            lambda event, on: count(event in _CHANGES and not (event == "os.mkdir" and os.path.isdir(on[0])))
        )
        with mock.patch.object(BaseClient, "_make_api_call", counted):
            work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
