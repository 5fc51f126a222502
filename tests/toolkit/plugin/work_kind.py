"""The kind `work` returns what the function that its job names gives. `guess` is another kind, for a baseline."""

from typing import Any

from raykiln import sdk


class WorkJob(sdk.Job):
    do: sdk.ImportPath
    given: dict[str, Any] = {}  # noqa: RUF012
    file: sdk.FilePath | None = None
    against: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    shows: sdk.ImportPath | None = None
    in_driver: bool = False

    def import_paths(self):
        return [self.do, *filter(None, [self.shows])]


def run(attempt):
    return sdk.import_named(attempt.job.do, "do")(attempt, None) if attempt.job.in_driver else _on_workers(attempt)


@sdk.on_workers
def _on_workers(attempt, journal):
    return sdk.import_named(attempt.job.do, "do")(attempt, journal, **attempt.job.given)


def report(run, result):
    shows = run.resolved_job()["shows"]
    return sdk.import_named(shows, "shows")(run, result) if shows else sdk.Report()


class GuessJob(sdk.Job):
    error: float = 2.0
    file: sdk.FilePath | None = None


def guess(attempt):
    if attempt.job.error < 0:
        raise sdk.TrainingError("No error is below 0.")
    return {"val_rmse": attempt.job.error + attempt.job.seed, "own_figure": 7, "words": "no number"}


WORK = sdk.Kind(
    name="work",
    summary="Call a function.",
    job=WorkJob,
    template="kind: work\n",
    run="work_kind:run",
    objective=sdk.Objective("val_rmse"),
    baselines=lambda job: job.against,
    report="work_kind:report",
)
GUESS = sdk.Kind(name="guess", summary="Guess.", job=GuessJob, template="kind: guess\n", run="work_kind:guess")
