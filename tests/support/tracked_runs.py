"""Run folders for the tests of MLflow."""

import shutil
from pathlib import Path

import yaml
from mlflow import MlflowClient

from raykiln.engines.tasks.saved import Saved
from raykiln.runs.folder import RunFolder
from raykiln.runs.trained import model_folder
from raykiln.storage.store import Store

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1/runs"
MARKS = ("pg-4711", "tok3n-4711", "/private/4711")


def tracked_at(folder, uri, **submission):
    """As if the run had been submitted from a shell that names a team's server."""
    record = folder.record()
    changes = {"tracking_uri": uri, "embedded_mlflow": False, **submission}
    folder.write_record(record.but(submission=record.submission.model_copy(update=changes)))
    return folder


def page_of(uri, folder):
    return MlflowClient(uri).get_run(folder.mirror_state().run_id)


def released_run(storage, uri):
    """A finished game that release 0.1.0 stored, with each of `MARKS` in its job, its record and its log."""
    folder = RunFolder(Store(shutil.copytree(FIXTURES / "c29e9476b8", storage / "c29e9476b8")))
    saved = Saved.read(folder.checkpoints.newest_whole().store)
    Saved(saved.values, saved.arrays).write(model_folder(folder))
    job = yaml.safe_load(folder.store.read("job.yaml"))
    job["env"] |= {
        "vars": {"PGPASSWORD": MARKS[0], "CORPUS": MARKS[2]},
        "pip": [f"own @ https://{MARKS[1]}@packages.invalid/own.whl"],
    }
    folder.store.write("job.yaml", yaml.safe_dump(job).encode())
    record, text = folder.record(), " ".join(MARKS)
    places = record.places | dict.fromkeys(("env.vars", "env.vars.PGPASSWORD", "env.pip"), "job.yaml:1")
    folder.write_record(record.but(status="succeeded", reason=None, places=places).with_attempt(outcome=text))
    folder.append_log(1, f"it printed {text}\n".encode())
    return tracked_at(folder, uri)
