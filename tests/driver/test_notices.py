"""`notify:`, against a receiver on loopback."""

import logging
import os
import socket

import pytest

import raykiln
from raykiln.checks.job import load_job
from raykiln.cluster.environment import runtime_env
from raykiln.driver.record_writer import RecordWriter
from raykiln.errors import InputError
from raykiln.runs.folder import MirrorState, RunFolder
from raykiln.tracking import notices
from support.cli import PLUGIN, eventually
from support.receiver import PATH, receiving
from support.runs import make_run

JOB = {"kind": "counter", "name": "count", "notify": "HOOK"}


@pytest.fixture(autouse=True)
def receiver(monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    with receiving(monkeypatch) as state:
        yield state


def stored(run):
    return b"".join(path.read_bytes() for path in run.dir.rglob("*") if path.is_file()).decode(errors="replace")


@pytest.mark.parametrize("written", ["HOOK", "${HOOK}"])
def test_the_end_is_posted_once_it_is_recorded_and_no_file_has_the_address(receiver, written):
    run = raykiln.run(JOB | {"notify": written}, local=True)
    [message] = receiver.messages
    assert message["text"] == f"Run count ({run.id}) succeeded: count 3"
    expected = {"event": "succeeded", "id": run.id, "step": 3, "result": {"count": 3}, "reason": None}
    assert expected.items() <= message.items() and receiver.statuses == [[True]]
    assert PATH not in stored(run) and "WARNING" not in run.logs()


def test_each_restart_and_the_failure_are_posted(receiver):
    with pytest.raises(raykiln.RunFailed):
        raykiln.run(JOB | {"fault": "loss", "retries": 2}, local=True)
    told = sorted((each["attempt"], each["event"], each["reason"][:13]) for each in receiver.messages)
    assert told == [
        (2, "restarted", "a worker died"),
        (3, "failed", "a worker died"),
        (3, "restarted", "a worker died"),
    ]


def test_a_sweep_speaks_for_its_trials(receiver):
    sweep = raykiln.tune(JOB, ["stride=grid(1, 2)"], local=True)
    assert [each["id"] for each in receiver.messages] == [sweep.id]
    with pytest.raises(InputError, match="notify: cannot be tuned"):
        raykiln.tune(JOB, ["notify=grid(A, B)"], local=True)


def test_a_resume_may_add_it(receiver):
    with pytest.raises(raykiln.RunFailed) as failure:
        raykiln.run(JOB | {"fault": "bug", "notify": None}, local=True)
    assert not receiver.messages
    with pytest.raises(raykiln.RunFailed):
        raykiln.resume(failure.value.run, ["notify=HOOK"], local=True)
    assert [each["reason"] for each in receiver.messages] == ["ZeroDivisionError: a bug in the kind"]


@pytest.mark.parametrize("answer", ["dead", "silence", "trickle", 307, 500])
def test_a_bad_receiver_costs_one_warning_without_the_address(receiver, monkeypatch, request, answer):
    receiver.answer = answer
    if answer == "dead":
        request.addfinalizer((deaf := socket.socket()).close)
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{deaf.getsockname()[1]}{PATH}")
    elif isinstance(answer, str):
        monkeypatch.setattr(notices, "WAIT_SECONDS", 0.1)
    run = raykiln.run(JOB, local=True)
    assert run.status == "succeeded" and run.logs().count("WARNING") == run.logs().count("not delivered") == 1
    assert PATH not in stored(run)
    assert answer == "dead" or eventually(lambda: len(receiver.messages) == 1)


def writer_of(tmp_path):
    folder = make_run(tmp_path, load_job(JOB).job, status="running")
    folder.leases.claim(1)
    return RecordWriter(folder, give_up=pytest.fail)


def test_a_restart_does_not_wait_for_its_notice_and_the_reason_is_masked(receiver, tmp_path, monkeypatch):
    receiver.answer, writer = "silence", writer_of(tmp_path)
    monkeypatch.setattr(notices.Notice, "wait", pytest.fail)
    writer.open_next_attempt(f"POST {PATH} failed")
    assert eventually(lambda: receiver.messages)[0]["reason"] == "POST *** failed"
    writer.release()


def test_an_end_that_the_storage_does_not_take_is_posted(receiver, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError

    writer = writer_of(tmp_path)
    monkeypatch.setattr("raykiln.driver.record_writer._LAST_WORD_TRIES", 1)
    monkeypatch.setattr(RunFolder, "write_record", refuse)
    writer.end("failed", "the disk is gone")
    writer.release()
    assert [(each["status"], each["reason"]) for each in receiver.messages] == [("failed", "the disk is gone")]


def test_a_name_and_a_reason_stay_text_beside_the_link(receiver, tmp_path, monkeypatch):
    name, reason = "<!channel> *a* & @here", "see\n<http://127.0.0.1/x|this>"
    folder = make_run(tmp_path, load_job(JOB | {"name": name}).job, "r1", status="failed", reason=reason)
    folder.write_mirror_state(MirrorState("abc", "7"))
    monkeypatch.delenv("HOOK")
    record = folder.record().but(result={"loss": float("nan")})
    notices.send_notice(folder, record, "failed", env={"HOOK": receiver.address}).wait(60)
    [message] = receiver.messages
    assert (message["name"], message["reason"], message["mrkdwn"]) == (name, reason, False)
    assert message["text"].splitlines() == [
        "Run &lt;!channel&gt; *a* &amp; @\u200bhere (r1) failed: see &lt;http://127.0.0.1/x|this&gt;",
        message["mlflow_url"],
    ]
    assert message["mlflow_url"].startswith("http://127.0.0.1:1/#/experiments/7/runs/abc")


def test_a_process_without_the_variable_says_so(tmp_path, monkeypatch, caplog):
    folder = make_run(tmp_path, load_job(JOB).job)
    with caplog.at_level(logging.WARNING):
        notices.send_notice(folder, folder.record(), notices.RESTARTED, env={}).wait(60)
    assert caplog.messages == ["The notice that the run restarted was not delivered: HOOK is not set where the run is."]


def test_the_address_travels_as_a_secret(receiver):
    env = runtime_env(load_job(JOB).job, "code", "http://127.0.0.1:1", embedded=False)
    assert env.private["variables"]["HOOK"] == receiver.address and receiver.address in env.private["hidden"]
    assert PATH not in str(env.env_vars) + raykiln.emit(JOB, scheduler="slurm")
    assert raykiln.check(JOB).travels["secrets"] == ["HOOK"]


@pytest.mark.parametrize(
    "line", ["notify: URL", "notify: [URL]", "notify: {url: URL}", "notify: HOOK\nenv: {vars: {HOOK: URL}}"]
)
def test_an_address_in_the_job_is_refused_and_not_repeated(receiver, tmp_path, line):
    (file := tmp_path / "job.yaml").write_text(f"kind: counter\n{line.replace('URL', receiver.address)}\n")
    with pytest.raises(InputError, match=r"job.yaml:\d .*`export \w+=...` in your shell") as refusal:
        raykiln.check(file)
    assert "127.0.0.1" not in str(refusal.value)


@pytest.mark.parametrize(("value", "words"), [(None, "is not set"), (PATH, "holds no address")])
def test_a_variable_without_an_address_is_refused_before_the_run(monkeypatch, value, words):
    monkeypatch.setenv("HOOK", value) if value else os.environ.pop("HOOK")
    with pytest.raises(InputError, match=f"notify: HOOK {words}") as refusal:
        raykiln.run(JOB, local=True)
    assert PATH not in str(refusal.value) and not raykiln.list_runs()
