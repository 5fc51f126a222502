"""The Python face of Raykiln. Each command of the command line is a call here."""

from raykiln.api.catalogue import init, list_kinds, schema
from raykiln.api.comparison import Comparison, compare
from raykiln.api.jobs import Report, check, resume, run, submit, tune
from raykiln.api.models import export, load_model
from raykiln.api.registry import register
from raykiln.api.runs import Run, RunFailed, list_runs, open_run
from raykiln.api.services import down, ui, up
from raykiln.api.verification import Verification, verify

__all__ = [
    "Comparison",
    "Report",
    "Run",
    "RunFailed",
    "Verification",
    "check",
    "compare",
    "down",
    "export",
    "init",
    "list_kinds",
    "list_runs",
    "load_model",
    "open_run",
    "register",
    "resume",
    "run",
    "schema",
    "submit",
    "tune",
    "ui",
    "up",
    "verify",
]
