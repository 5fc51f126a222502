from raykiln.api import Run
from raykiln.cli.progress import ProgressView
from raykiln.runs.journal import Progress
from support.runs import make_run


def test_a_log_shows_the_last_step_once_even_if_no_look_fell_among_the_steps(tmp_path, capsys):
    folder = make_run(tmp_path, status="running")
    folder.leases.claim(1)
    folder.leases.renew(1)
    with ProgressView() as view:
        view.watch(run := Run(folder))
        with folder.journal(1) as journal:
            journal.set_progress(Progress(30, 30, shown={"loss": 2.5}))
        folder.write_record(folder.record().ended("succeeded", None, 2000.0))
        view.watch(run.refresh())
    assert capsys.readouterr().err.splitlines()[1:] == [
        "Starting the workers...",
        "step 30/30  loss 2.5000",
        "Finishing...",
    ]


def test_a_log_does_not_repeat_the_line_of_a_slow_step(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("raykiln.cli.progress._LINE_SECONDS", 0)
    folder = make_run(tmp_path, status="running")
    folder.leases.claim(1)
    folder.leases.renew(1)
    view = ProgressView()
    for step in (1, 1, 2):
        with folder.journal(1) as journal:
            journal.set_progress(Progress(step, 30))
        view.watch(Run(folder))
    assert capsys.readouterr().err.splitlines()[1:] == ["step 1/30", "step 2/30"]
