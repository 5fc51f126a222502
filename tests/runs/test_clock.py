import raykiln
from raykiln.runs import clock
from raykiln.runs.journal import Progress
from raykiln.runs.record import AttemptRecord
from support.runs import make_run


def test_time_is_split_by_activity_and_redone_steps_count_apart(tmp_path, monkeypatch):
    attempts = [
        AttemptRecord(number=1, queued_at=0, started_at=7, ended_at=50, outcome="a worker died"),
        AttemptRecord(number=2, queued_at=50, started_at=51, ended_at=100, from_step=4, outcome="succeeded"),
    ]
    folder, now = make_run(tmp_path, status="succeeded", attempts=attempts), [0.0]
    monkeypatch.setattr(clock, "time", type("Time", (), {"monotonic": lambda: now[0]}))
    for attempt, steps in ((1, range(8)), (2, range(4, 11))):
        with folder.journal(attempt) as journal:
            for step in steps:
                now[0] += 3
                journal.set_progress(Progress(step, 10))
                with journal.saving():
                    now[0] += step == 4

    run = raykiln.open_run(folder.store.root).to_json()
    assert run["seconds"] == {"queued": 8, "starting": 21 + 30, "training": 30, "saving": 2, "redoing": 9}
    assert [(each["cause"], each["seconds"]["redoing"]) for each in run["history"]] == [
        ("submitted", 0),
        ("a worker died", 9),
    ]
